"""Megatron's Adam, with a state that is saved under Hugging Face's tensor names and so fits any parallel layout.

It relies on how the distributed optimizer shards its state.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.optimizer import OptimizerConfig as MegatronOptimizerConfig
from megatron.core.optimizer import get_megatron_optimizer
from torch import Tensor

from swift_rl.backends.backend import MOMENTS
from swift_rl.backends.megatron.model import PackedModel
from swift_rl.backends.state import StatePart
from swift_rl.config import OptimizerConfig
from swift_rl.models import TensorMap


def _ranks_with_a_copy(entry: TensorMap) -> dist.ProcessGroup:
    if entry.by_expert:
        return parallel_state.get_expert_data_parallel_group()
    return parallel_state.get_data_parallel_group(with_context_parallel=True)


class MegatronAdam(ABC):
    """Offers Adam's state in float32, however a rank keeps its part of it."""

    def __init__(self, config: OptimizerConfig, model: PackedModel, data_parallel_model: Any) -> None:
        self._model, self._data_parallel = model, data_parallel_model
        self._sharded = config.use_distributed_optimizer
        self.steps_taken = 0

    @property
    def state_kinds(self) -> tuple[str, ...]:
        """A float32 model is its own master copy."""
        return (*MOMENTS, "master") if self._model.config.bf16 else MOMENTS

    def state_parts(self) -> Iterator[StatePart]:
        shards = self._model.shards
        for number, entry in enumerate(self._model.trained):
            parameter, copies = shards.parameter(entry), _ranks_with_a_copy(entry)
            if parameter is None or (own := self._elements(parameter)) is None:
                continue
            yield StatePart(
                size=own.stop - own.start,
                blocks=[piece for block in shards.blocks(entry) for piece in block.cut(own.start, own.stop)],
                read=partial(self._read, parameter),
                write=partial(self._write, parameter),
                saves=shards.is_original(entry) and (self._sharded or number % copies.size() == copies.rank()),
            )

    def resume_after(self, steps_taken: int) -> None:
        self.steps_taken = steps_taken

    def adopt_masters(self) -> None:
        if self._sharded:
            self._data_parallel.start_param_sync(force_sync=True)

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """The state on the device."""

    @abstractmethod
    def step(self, learning_rate: float) -> float:
        """Applies the gradients, and returns their norm before clipping."""

    @abstractmethod
    def _elements(self, parameter: Tensor) -> slice | None:
        """Those of the flattened parameter that this rank keeps state for."""

    @abstractmethod
    def _read(self, parameter: Tensor, kind: str) -> Tensor: ...

    @abstractmethod
    def _write(self, parameter: Tensor, kind: str, values: Tensor) -> None: ...


class Adam(MegatronAdam):
    def __init__(self, config: OptimizerConfig, model: PackedModel, data_parallel_model: Any) -> None:
        super().__init__(config, model, data_parallel_model)
        self._optimizer = get_megatron_optimizer(
            MegatronOptimizerConfig(
                lr=config.lr,
                weight_decay=config.weight_decay,
                clip_grad=config.clip_grad,
                adam_beta1=config.adam_beta1,
                adam_beta2=config.adam_beta2,
                adam_eps=config.adam_eps,
                bf16=model.config.bf16,
                params_dtype=model.config.params_dtype,
                use_distributed_optimizer=config.use_distributed_optimizer,
            ),
            [data_parallel_model],
        )
        # Experts have a part of their own.
        self._parts = [part for part in self._optimizer.chained_optimizers if part.optimizer is not None]
        self._groups = [(part.optimizer, group) for part in self._parts for group in part.optimizer.param_groups]
        self._states: dict[Tensor, dict[str, Tensor]] = {}
        for adam, group in self._groups:
            # Megatron marks norms and biases as exempt, but leaves it to its scheduler to act on that.
            group.update(fused=True, weight_decay=config.weight_decay * group["wd_mult"])
            # The state exists from the start, so that it can be loaded and offloaded before the first step.
            for master in group["params"]:
                moments = {name: torch.zeros_like(master) for name in MOMENTS}
                self._states[master] = adam.state[master] = {"step": master.new_zeros(()), **moments}

    def tensors(self) -> list[Tensor]:
        return [*self._states, *(state[kind] for state in self._states.values() for kind in MOMENTS)]

    def step(self, learning_rate: float) -> float:
        for _, group in self._groups:
            group["lr"] = learning_rate
        _, norm, _ = self._optimizer.step()
        norm = norm or self._optimizer.get_grad_norm()  # Megatron measures it only in order to clip.
        self._optimizer.zero_grad()
        self.steps_taken += 1
        return float(norm)

    def resume_after(self, steps_taken: int) -> None:
        super().resume_after(steps_taken)
        for state in self._states.values():
            state["step"].fill_(steps_taken)

    def adopt_masters(self) -> None:
        for part in self._parts if self._sharded or self._model.config.bf16 else ():
            part._copy_main_params_to_model_params()
        super().adopt_masters()

    def _owner(self, parameter: Tensor) -> Any:
        return next((part for part in self._parts if parameter in part.model_param_group_index_map), None)

    def _elements(self, parameter: Tensor) -> slice | None:
        if not self._sharded:
            return slice(0, parameter.numel())
        if (part := self._owner(parameter)) is None:
            return None
        owned = part._get_model_param_range_map(parameter)["param"]
        return slice(owned.start, owned.end)

    def _read(self, parameter: Tensor, kind: str) -> Tensor:
        master = getattr(parameter, "main_param", parameter)
        if self._sharded:
            group, place = (part := self._owner(parameter)).model_param_group_index_map[parameter]
            master = part.optimizer.param_groups[group]["params"][place]
        return (master if kind == "master" else self._states[master][kind]).detach().view(-1)

    def _write(self, parameter: Tensor, kind: str, values: Tensor) -> None:
        self._read(parameter, kind).copy_(values)
