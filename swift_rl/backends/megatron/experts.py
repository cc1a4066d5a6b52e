"""The router and the experts of Megatron's MoE layer, which itself carries tokens to their experts' ranks and back.

They rely on how `MoELayer` calls its router and its experts.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import Router
from torch import Tensor

from swift_rl.backends.megatron.modules import GatedMlp, parameter
from swift_rl.backends.megatron.pack_layout import PackLayout
from swift_rl.backends.packing import Pack, idle_pack
from swift_rl.cluster.world import World
from swift_rl.kernels import grouped_linear, swiglu
from swift_rl.models.mlps import ClampedSwiGlu, Experts, SigmoidRouting, SoftmaxRouting


class _Router(Router):
    """Megatron's own would count padding in its balancing loss, and a shared prompt only once."""

    def __init__(self, config: Any, index: int, **options: Any) -> None:
        """`index` is the layer's place among those with experts."""
        super().__init__(config, **options)
        self._index = index

    def forward(
        self, hidden_states: Tensor, *_: Any, packed_seq_params: PackLayout, **__: Any
    ) -> tuple[Tensor, Tensor]:
        """Each token's weight for each expert, and which experts it visits."""
        logits = self.gating(hidden_states).flatten(0, 1)
        free, choose = (
            self.merits(logits.detach()).topk(self.config.moe_router_topk).indices,
            packed_seq_params.choose_experts,
        )
        experts = choose(self._index, free) if choose else free
        weights = torch.zeros_like(logits).scatter(1, experts, self.routing(logits, experts))
        # A recomputed layer runs twice, but only once with gradients.
        if packed_seq_params.balancing_loss and torch.is_grad_enabled():
            loss = packed_seq_params.balancing_loss(self.probabilities(logits), _visits(logits, free))
            weights = MoEAuxLossAutoScaler.apply(weights, loss)
        return weights.to(hidden_states.dtype), _visits(logits, experts)


def _visits(logits: Tensor, experts: Tensor) -> Tensor:
    return torch.zeros_like(logits, dtype=torch.bool).scatter(1, experts, True)


class SoftmaxRouter(_Router):
    def __init__(self, config: Any, part: SoftmaxRouting, **options: Any) -> None:
        super().__init__(config, **options)
        self._normalises = part.normalises
        if part.has_bias:
            self.bias = parameter(config, config.num_moe_experts, sequence_parallel=config.sequence_parallel)

    def merits(self, logits: Tensor) -> Tensor:
        return logits

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def routing(self, logits: Tensor, experts: Tensor) -> Tensor:
        return logits.gather(1, experts).softmax(-1) if self._normalises else logits.softmax(-1).gather(1, experts)


class SigmoidRouter(_Router):
    def __init__(self, config: Any, part: SigmoidRouting, **options: Any) -> None:
        super().__init__(config, **options)
        self._part = part
        self.expert_bias = parameter(config, config.num_moe_experts, in_float32=True).requires_grad_(False)

    def merits(self, logits: Tensor) -> Tensor:
        merits = logits.sigmoid() + self.expert_bias
        if not (closed := self._part.groups - self._part.open_groups):
            return merits
        grouped = merits.unflatten(1, (self._part.groups, -1))
        worst = grouped.topk(2).values.sum(-1).topk(closed, largest=False).indices
        return grouped.scatter(1, worst[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return _shares(logits.sigmoid())

    def routing(self, logits: Tensor, experts: Tensor) -> Tensor:
        weights = logits.gather(1, experts).sigmoid()
        return (_shares(weights) if self._part.normalises else weights) * self._part.scale


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


class GroupedExperts(torch.nn.Module):
    """This rank's experts. Each parameter holds the rows of one expert's matrix after another's."""

    def __init__(self, count: int, config: Any, clamped: ClampedSwiGlu | None, **_: Any) -> None:
        super().__init__()
        hidden, width, self._clamped = config.hidden_size, config.moe_ffn_hidden_size, clamped
        own = partial(parameter, config, allreduce=False)  # Gradients are summed over the ranks with these experts.
        self.gate_up, self.down = own(count * 2 * width, hidden), own(count * hidden, width)
        if clamped:
            self.gate_up_bias, self.down_bias = own(count * 2 * width), own(count * hidden)

    def forward(self, rows: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        gate_up = self.multiply(rows, self.gate_up, counts)
        if not self._clamped:
            return self.multiply(swiglu(gate_up) * weights[:, None], self.down, counts), None
        # As a product, a bias's gradient is summed in float32.
        owners = torch.eye(len(counts), dtype=rows.dtype, device=rows.device)
        owners = owners.repeat_interleave(counts.to(rows.device), 0, output_size=len(rows))
        gate, up = gate_up.addmm(owners, self.gate_up_bias.view(len(counts), -1)).unflatten(1, (-1, 2)).unbind(2)
        gate, up = gate.clamp(max=self._clamped.limit), up.clamp(-self._clamped.limit, self._clamped.limit)
        output = self.multiply(gate * (gate * self._clamped.sharpness).sigmoid() * (up + 1), self.down, counts)
        return output.addmm(owners, self.down_bias.view(len(counts), -1)) * weights[:, None], None

    def multiply(self, rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        """Where LoRA adds its part."""
        return grouped_linear(rows, weight.unflatten(0, (len(counts), -1)), counts)


class SharedExpert(GatedMlp):
    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Any:
        return super().forward(hidden)[0]


def expert_layer(part: Experts, index: int) -> partial[Any]:
    router: Any = SoftmaxRouter if isinstance(part.routing, SoftmaxRouting) else SigmoidRouter
    submodules = MoESubmodules(
        router=partial(router, part=part.routing, index=index),
        experts=partial(GroupedExperts, clamped=part.clamped),
        shared_experts=partial(SharedExpert, part=part.shared) if part.shared else None,
    )
    return partial(MoELayer, submodules=submodules)


def in_step(packs: Sequence[Pack], world: World) -> tuple[list[Pack], list[int]]:
    """This rank's packs, filled up to as many as any rank has, and the most tokens that any rank has in each pass.

    Ranks that split the experts exchange tokens in every layer, so they must run, and recompute, the same passes.
    """
    lengths = [len(pack.token_ids) for pack in packs]
    idle = int(world.max(len(packs))) - len(packs)
    return [*packs, *[idle_pack()] * idle], world.max(lengths + [0] * idle).tolist()
