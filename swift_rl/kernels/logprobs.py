"""The output layer and the log-softmax in one, a chunk of tokens at a time, so that the full logits need not exist."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from swift_rl.kernels.elementwise import add_product, kernels_for


@dataclass(frozen=True)
class LogitOptions:
    temperature: float = 1.0
    banned: Tensor | None = None
    """The columns of this rank's shard that the engine never samples; they take no part in the softmax."""
    group: dist.ProcessGroup | None = None
    """The ranks that each hold an equal, consecutive shard of the vocabulary."""
    chunk_elements: int = 2**29
    kept_chunks: int = 1
    """So many stay for the backward pass, which computes the others again."""


def token_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, options: LogitOptions) -> tuple[Tensor, Tensor]:
    """The log-probability of each target and the entropy (without a gradient) at its position, in float32."""
    kept = options.kept_chunks if torch.is_grad_enabled() else 1
    return _TokenLogprobs.apply(hidden, weight, targets, options, deque(maxlen=kept))


def _logits(hidden: Tensor, weight: Tensor, options: LogitOptions) -> Tensor:
    logits = hidden @ weight.T
    return logits if options.banned is None else logits.index_fill_(1, options.banned, -torch.inf)


def _chunks(count: int, weight: Tensor, options: LogitOptions) -> list[slice]:
    if not count:  # A context-parallel rank may hold nothing but a prompt.
        return []
    most_rows = max(1, options.chunk_elements // len(weight))
    rows = -(-count // -(-count // most_rows))  # Even chunks: a short last one would waste a pass over the weights.
    return [slice(start, start + rows) for start in range(0, count, rows)]


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, options: LogitOptions, kept: deque[Tensor]
    ) -> tuple[Tensor, Tensor]:
        scale, group = 1 / options.temperature, options.group
        if group is not None:
            targets = targets - group.rank() * len(weight)
        columns = targets.clamp(0, len(weight) - 1)
        statistics = hidden.new_empty(3, len(hidden), dtype=torch.float32)
        normaliser, mean, chosen = statistics
        for rows in _chunks(len(hidden), weight, options):
            if len(kept) == kept.maxlen:
                kept.popleft()  # Before the next one takes its memory.
            kept.append(logits := _logits(hidden[rows], weight, options))
            normaliser[rows], mean[rows] = kernels_for(logits).softmax_statistics(logits, scale)
            chosen[rows] = logits.gather(1, columns[rows, None])[:, 0]
            del logits
        chosen.mul_(scale).masked_fill_(columns != targets, 0)
        if group is not None:
            shards = [torch.empty_like(statistics) for _ in range(group.size())]
            dist.all_gather(shards, statistics, group=group)
            normalisers, means, chosens = torch.stack(shards, dim=1)
            normaliser, chosen = normalisers.logsumexp(0), chosens.sum(0)
            mean = (normalisers.softmax(0) * means).sum(0)
        ctx.save_for_backward(hidden, weight, targets, normaliser)
        ctx.options, ctx.kept, ctx.main_grad = options, kept, getattr(weight, "main_grad", None)
        entropy = normaliser - mean
        ctx.mark_non_differentiable(entropy)
        return chosen - normaliser, entropy

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        (hidden, weight, targets, normaliser), options = ctx.saved_tensors, ctx.options
        hidden_gradient = torch.empty_like(hidden)
        total = weight_gradient = None
        if ctx.needs_input_grad[1] and (total := ctx.main_grad) is None:  # Megatron sums the gradient there.
            total = weight_gradient = torch.zeros_like(weight, dtype=torch.float32)
        for rows in reversed(_chunks(len(hidden), weight, options)):
            logits = ctx.kept.pop() if ctx.kept else _logits(hidden[rows], weight, options)
            gradient = kernels_for(logits).logit_gradient(
                logits, 1 / options.temperature, normaliser[rows], targets[rows], upstream[rows]
            )
            hidden_gradient[rows] = gradient @ weight
            if total is not None:
                add_product(total, gradient.T, hidden[rows])
            del logits, gradient
        if options.group is not None:
            dist.all_reduce(hidden_gradient, group=options.group)
        return hidden_gradient, weight_gradient, None, None, None
