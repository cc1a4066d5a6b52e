"""Adam with less state on the device: in fewer bits, on the host, or both. Megatron's own needs Transformer Engine.

It relies on how Megatron divides gradient buffers among ranks, and on PyTorch's fused AdamW operator.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from swift_rl.backends.backend import MOMENTS
from swift_rl.backends.megatron.model import PackedModel
from swift_rl.backends.megatron.optimizer import MegatronAdam
from swift_rl.backends.offload import host_tensor
from swift_rl.config import OptimizerConfig

_CHUNK_ELEMENTS = 2**24
"""How much of the state is on the device in float32 at a time."""


@dataclass
class _Part:
    """The elements of one parameter that this rank updates, flattened."""

    elements: slice
    weights: Tensor
    gradient: Tensor
    decays: bool
    counts_in_norm: bool
    state: dict[str, Tensor]
    """`master` holds only the 16 bits by which the float32 master differs from the bfloat16 weight."""

    def read(self, kind: str, chunk: slice = slice(None)) -> Tensor:
        if kind == "master" and kind not in self.state:
            return self.weights[chunk]
        stored = self.state[kind][chunk].to(self.weights.device, non_blocking=True)
        return (_bits(self.weights[chunk]) + stored).view(torch.float32) if kind == "master" else stored.float()

    def write(self, kind: str, values: Tensor, chunk: slice = slice(None)) -> None:
        """A master must round to the weights as they are."""
        if kind not in self.state:
            self.weights[chunk] = values
            return
        if kind == "master":  # A tie that was rounded down is the one difference that does not fit, by its last bit.
            values = (_bits(values) - _bits(self.weights[chunk])).clamp_(max=2**15 - 1)
        stored = self.state[kind][chunk]
        stored.copy_(values.to(stored.dtype), non_blocking=True)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.float().view(torch.int32)


class LeanAdam(MegatronAdam):
    def __init__(self, config: OptimizerConfig, model: PackedModel, data_parallel_model: Any) -> None:
        super().__init__(config, model, data_parallel_model)
        self._config = config
        self._buffers = data_parallel_model.buffers + data_parallel_model.expert_parallel_buffers
        dtypes = {kind: torch.float32 if config.moment_bytes[kind] == 4 else torch.bfloat16 for kind in MOMENTS}
        dtypes |= {"master": torch.int16} if model.config.bf16 else {}
        zeros: Any = host_tensor if config.optimizer_cpu_offload else torch.zeros

        owned = dict(self._owned_elements())
        sizes = [elements.stop - elements.start for elements in owned.values()]
        self._pools = {kind: zeros(sum(sizes), dtype=dtype, device=model.device) for kind, dtype in dtypes.items()}
        states = zip(*(pool.split(sizes) for pool in self._pools.values()), strict=True) if sizes else ()
        counted = self._counted_parameters()
        self._parts = {
            parameter: _Part(
                elements,
                weights=parameter.detach().view(-1)[elements],
                gradient=parameter.main_grad.view(-1)[elements],
                decays=parameter.ndim > 1,
                counts_in_norm=parameter in counted,
                # A float32 weight is its own master.
                state={k: own for k, own in zip(dtypes, state, strict=True) if k in MOMENTS or parameter.itemsize < 4},
            )
            for (parameter, elements), state in zip(owned.items(), states, strict=True)
        }

    def tensors(self) -> list[Tensor]:
        return [] if self._config.optimizer_cpu_offload else list(self._pools.values())

    @torch.no_grad()
    def step(self, learning_rate: float) -> float:
        config, norm = self._config, self._gradient_norm()
        scale = min(1.0, config.clip_grad / (norm + 1e-6)) if config.clip_grad else 1.0
        self.steps_taken += 1
        step = torch.full((), self.steps_taken, dtype=torch.float32, device=self._model.device)
        for part in self._parts.values():
            for start in range(0, len(part.weights), _CHUNK_ELEMENTS):
                chunk = slice(start, start + _CHUNK_ELEMENTS)
                values = {kind: part.read(kind, chunk) for kind in ("master", *MOMENTS)}
                torch._fused_adamw_(
                    [values["master"]],
                    [part.gradient[chunk] * scale],
                    [values["exp_avg"]],
                    [values["exp_avg_sq"]],
                    [],
                    [step],
                    lr=learning_rate,
                    beta1=config.adam_beta1,
                    beta2=config.adam_beta2,
                    weight_decay=config.weight_decay * part.decays,
                    eps=config.adam_eps,
                    amsgrad=False,
                    maximize=False,
                )
                part.weights[chunk] = values["master"]
                for kind in part.state:
                    part.write(kind, values[kind], chunk)
        self.adopt_masters()
        return norm

    def _owned_elements(self) -> Iterator[tuple[Any, slice]]:
        """Megatron's reduce-scatter leaves each data-parallel rank an equal run of every bucket of gradients."""
        for buffer in self._buffers:
            group = buffer.data_parallel_group
            rank, ranks = (group.rank(), group.size()) if self._sharded else (0, 1)
            for parameter, (start, end, index) in buffer.param_index_map.items():
                bucket = buffer.buckets[index]
                size = bucket.grad_data.numel() // ranks
                first, last = max(start, bucket.offset + rank * size), min(end, bucket.offset + (rank + 1) * size)
                if first < last:
                    yield parameter, slice(first - start, last - start)

    def _counted_parameters(self) -> set[Any]:
        """Those whose gradient this rank adds to the norm, so that all ranks together add each element once."""
        model, is_first = self._model, parallel_state.get_tensor_model_parallel_rank() == 0
        divided = {model.shards.parameter(e) for e in model.trained if e.by_expert or e.split_dim is not None}
        return {
            parameter
            for buffer in self._buffers
            if self._sharded or buffer.data_parallel_group.rank() == 0
            for parameter in buffer.param_index_map
            # Megatron calls the last stage's copy of a tied embedding `shared`.
            if (is_first or parameter in divided) and not getattr(parameter, "shared", False)
        }

    def _gradient_norm(self) -> float:
        squares = torch.zeros(1, device=self._model.device)
        if gradients := [part.gradient for part in self._parts.values() if part.counts_in_norm]:
            squares += torch.stack(torch._foreach_norm(gradients)).square().sum()
        dist.all_reduce(squares)
        return float(squares.sqrt())

    def _elements(self, parameter: Tensor) -> slice | None:
        return self._parts[parameter].elements if parameter in self._parts else None

    def _read(self, parameter: Tensor, kind: str) -> Tensor:
        return self._parts[parameter].read(kind)

    def _write(self, parameter: Tensor, kind: str, values: Tensor) -> None:
        part, values = self._parts[parameter], values.to(self._model.device)
        if kind == "master":
            part.weights.copy_(values)
        part.write(kind, values)
