"""Says which samples carried a step's gradient, from what its passes gave. It runs none of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
import torch

from swift_rl.cluster.share import Share
from swift_rl.objectives.objective import StepLoss
from swift_rl.records import Sample, TokenScores

_NAMED = 3
_PRICED_AT_ONCE = 64


@dataclass(frozen=True)
class Attribution:
    """Every rank makes the same calls."""

    samples: Share[Sample]
    loss: StepLoss[Any]
    scores: Mapping[int, TokenScores]
    are_logprobs: bool

    def entropy(self) -> float:
        """The mean over the tokens that had a pass, or NaN without any."""
        parts = [each.entropy for each in self.scores.values() if each.entropy is not None]
        own = [sum(float(part.sum()) for part in parts), sum(map(len, parts))]
        total, tokens = self.samples.ranks.sum(np.array(own, np.float64)).tolist()
        return total / tokens if tokens else np.nan

    def carriers(self) -> str:
        """The few with the largest shares, or nothing if no sample had any."""
        sizes = self._sizes()
        total = float(self.samples.ranks.sum(float(sum(sizes.values()))))
        largest = sorted(sizes, key=lambda index: -sizes[index])[:_NAMED]
        own = [(sizes[index], _describe(self.samples.items[index])) for index in largest if sizes[index]]
        named = sorted((each for part in self.samples.ranks.gather(own) for each in part), reverse=True)[:_NAMED]
        if np.isinf(total):
            return ", ".join(f"{text}, not finite)" for size, text in named if np.isinf(size))
        return ", ".join(f"{text}, {size / total:.0%} of it)" for size, text in named if size >= total / 200)

    def _sizes(self) -> dict[int, float]:
        """Of the gradient at the logits, where a token's is about 1 - p times the loss's slope."""
        sizes = {}
        for indices in batched(sorted(self.scores), _PRICED_AT_ONCE):
            parts = [self.scores[index].logprobs for index in indices]
            values = torch.from_numpy(np.concatenate(parts)).requires_grad_()
            (slopes,) = torch.autograd.grad(self.loss.price(list(map(self.loss.terms, indices)), values), values)
            reach = values.expm1() if self.are_logprobs else values if self.loss.distillation else 1 + 0 * values
            for index, own in zip(indices, (slopes * reach).detach().split(list(map(len, parts))), strict=True):
                sizes[index] = float(own.double().abs().sum().nan_to_num(torch.inf, torch.inf))
        return sizes


def _describe(sample: Sample) -> str:
    completion = sample.completion
    facts = [f"length {len(completion.token_ids)}", *[f"cut by {completion.finish_reason}"] * completion.truncated]
    facts += [f"advantage {sample.advantage:+.2g}"] * bool(sample.advantage)
    return f"{sample.prompt.id} ({', '.join(facts)}"
