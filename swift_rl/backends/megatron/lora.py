"""LoRA on Megatron's linear layers. The base weights are only ever read.

A and B keep PEFT's shapes, a pair for each Hugging Face projection, and every tensor-parallel rank holds them whole.
A rank uses the rows of B, or the columns of A, that go with its shard of the base, and Megatron sums the gradients.
Those of experts are stacked as the experts are, and live on their ranks.

It relies on `_forward_impl`, the method in which Megatron's linear layers multiply.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
)
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import linear

from swift_rl.backends.low_rank import AdapterSwitch, expert_factors, merge
from swift_rl.backends.megatron.experts import GroupedExperts
from swift_rl.backends.megatron.model import PackedModel
from swift_rl.backends.megatron.modules import WholeLinear
from swift_rl.kernels import grouped_linear
from swift_rl.models import Adapter, Architecture, TensorMap, adapted_modules, factor_names


@dataclass
class _Update:
    """What one adapter adds to one Megatron weight."""

    entry: TensorMap
    pairs: list[tuple[Tensor, Tensor]]
    """A and B for each of the entry's sources. One without an adapter has a pair of rank 0."""
    scale: float

    def factors(self) -> tuple[Tensor, Tensor]:
        """One A and one B, whose product is laid out as this rank's shard of the weight."""
        group = parallel_state.get_tensor_model_parallel_group()
        downs, ups = zip(*self.pairs, strict=True)
        if self.entry.split_dim == 1:
            return downs[0].chunk(group.size(), dim=1)[group.rank()], ups[0]
        blocks = torch.block_diag(*ups).split([len(up) for up in ups])
        return torch.cat(downs), self.entry.shard(blocks, group.rank(), group.size(), ups[0].device)


@dataclass
class _ExpertUpdate:
    """What one adapter adds to a weight that holds this rank's experts."""

    down: Tensor
    up: Tensor
    experts: int
    scale: float

    def factors(self) -> tuple[Tensor, Tensor]:
        return expert_factors(self.down, self.up, self.experts)


type _Updates = dict[Tensor, _Update | _ExpertUpdate]
"""By the weight that each is for."""


class Lora(AdapterSwitch[_Updates]):
    """Freezes `model` and gives it an adapter to train. `reference` stands in for that inside `as_reference`."""

    def __init__(
        self, model: PackedModel, architecture: Architecture, adapter: Adapter, reference: Adapter | None, seed: int
    ) -> None:
        self.adapter, self._model, self._architecture = adapter, model, architecture
        model.requires_grad_(False)
        model.adapters = torch.nn.ParameterList()
        self._trained, parameters = self._build(adapter, seed)
        self._reference = self._build(reference, seed)[0] if reference else {}
        self._active = self._trained

        model.trained = []
        for entry, factor in self._factors(adapter):
            if (parameter := parameters.get(factor.megatron)) is not None:
                reduction = {"allreduce": False} if factor.by_expert else {"sum_gradients_across_tp_domain": True}
                vars(parameter.requires_grad_()).update(reduction)
            model.shards.add_beside(entry, factor, parameter)
            model.trained.append(factor)
        if adapter.head_width:
            self._train_head()
        for module in model.modules():
            if isinstance(module, ColumnParallelLinear | RowParallelLinear | WholeLinear) and (
                module.weight in self._trained or module.weight in self._reference
            ):
                # This is the multiplication alone, so a row-parallel layer sums our part over the ranks with its own.
                vars(module)["_forward_impl"] = partial(self._multiply, module._forward_impl)
            elif isinstance(module, GroupedExperts):
                vars(module)["multiply"] = partial(self._multiply_experts, module.multiply)

    def export_adapter(self) -> Iterator[tuple[str, Tensor]]:
        """Under PEFT's names. Every rank must consume this."""
        model = self._model
        wholes = model.shards.gather(model.trained, lambda factor: factor)
        return (factor for entry, whole in wholes for factor in entry.split(whole))

    @torch.no_grad()
    def merged(self, weight: Tensor) -> Tensor:
        """A shard of the base with the adapter added."""
        update = self._trained.get(weight)
        return weight if update is None else merge(weight, *update.factors(), update.scale)

    def _train_head(self) -> None:
        model = self._model
        model.trained.append(entry := model.shards.entries[-1])
        if (head := model.shards.parameter(entry)) is not None:
            if (saved := self.adapter.saved_head()) is not None:
                head.copy_(saved)
            head.requires_grad_()

    def _factors(self, adapter: Adapter) -> Iterator[tuple[TensorMap, TensorMap]]:
        """For each of the adapter's parameters, on any stage: the base's tensor, and its own."""
        shapes = adapter.shapes
        for entry in self._model.shards.entries:
            pairs = [pair for pair in self._factor_names(entry) if pair[0] in shapes]
            groups = zip(*pairs, strict=True) if entry.by_expert else [(name,) for pair in pairs for name in pair]
            for names in groups:
                rows, columns = shapes[names[0]]
                yield entry, TensorMap(names[0], names, (rows,) * len(names), (columns,), by_expert=entry.by_expert)

    def _build(self, adapter: Adapter, seed: int) -> tuple[_Updates, dict[str, Parameter]]:
        """This stage's updates, and their parameters, still frozen, each by the first of its PEFT names."""
        shards, parameters = self._model.shards, {}
        own = [(entry, factor) for entry, factor in self._factors(adapter) if shards.parameter(entry) is not None]
        values = adapter.first_values(seed, {name for _, factor in own for name in shards.own_sources(factor)})
        for _, factor in own:
            joined = torch.cat([values[name] for name in shards.own_sources(factor)])
            parameters[factor.megatron] = Parameter(
                joined.to(self._model.device, self._model.config.params_dtype), False
            )
        self._model.adapters.extend(parameters.values())

        updates: _Updates = {}
        for entry in dict.fromkeys(entry for entry, _ in own):
            weight, names = shards.parameter(entry), self._factor_names(entry)
            assert weight is not None
            if entry.by_expert:
                experts = self._architecture.experts // self._model.config.expert_model_parallel_size
                updates[weight] = _ExpertUpdate(
                    parameters[names[0][0]], parameters[names[0][1]], experts, adapter.scale
                )
                continue
            pairs: list[tuple[Tensor, Tensor]] = [
                (parameters[down], parameters[up])
                if down in parameters
                else (weight.new_empty(0, weight.shape[1]), weight.new_empty(entry.rows[place], 0))
                for place, (down, up) in enumerate(names)
            ]
            updates[weight] = _Update(entry, pairs, adapter.scale)
        return updates, parameters

    def _multiply(self, base: Any, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
        if (update := self._active.get(weight)) is None:
            return base(input, weight, **options)
        if options["allreduce_dgrad"]:  # One reduction of the input's gradient serves the base and the adapter.
            input, options["allreduce_dgrad"] = copy_to_tensor_model_parallel_region(input), False
        down, up = update.factors()
        narrow = linear(input, down)
        if options["sequence_parallel"]:
            narrow = gather_from_sequence_parallel_region(narrow)
        output = base(input, weight, **options)
        return torch.addmm(output.flatten(0, -2), narrow.flatten(0, -2), up.T, alpha=update.scale).view_as(output)

    def _multiply_experts(self, base: Any, rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        output = base(rows, weight, counts)
        if (update := self._active.get(weight)) is None:
            return output
        down, up = update.factors()
        return output.add(grouped_linear(grouped_linear(rows, down, counts), up, counts), alpha=update.scale)

    def _factor_names(self, entry: TensorMap) -> list[tuple[str, str]]:
        return [factor_names(module) for module in adapted_modules(entry, self._architecture)]
