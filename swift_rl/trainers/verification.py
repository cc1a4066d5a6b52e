"""Holds the engine to the trainer: each rollout includes a few probes, whose log-probabilities both must agree on."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched

import numpy as np
import torch

from swift_rl.cluster.ranks import Ranks
from swift_rl.cluster.share import Share
from swift_rl.config import Config, SamplingConfig
from swift_rl.planning.footprint import PROBES
from swift_rl.records import Prompt, Sample
from swift_rl.rollout import EngineError
from swift_rl.rollout.generator import Generator
from swift_rl.trainers.policy import Policy

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 32
TOLERANCES = {torch.float32: 0.005, torch.bfloat16: 0.15}
_FP8_TOLERANCE = 0.5
_NO_CULPRIT = (
    "Loading the tensors once more changes none, so the cause is a stale cache, vLLM's loader or the computation. Try "
    "--vllm_enable_prefix_caching false or --vllm_enforce_eager true; if the gap is noise, --verify_tolerance"
)


class Verifier:
    def __init__(self, config: Config, world: Ranks, policy: Policy, generator: Generator) -> None:
        self._config, self._world, self._policy, self._generator = config, world, policy, generator
        self._gaps: list[float] = []
        temperature = config.sampling.temperature
        usual = _FP8_TOLERANCE if config.vllm.uses_fp8 and torch.cuda.is_available() else TOLERANCES[policy.dtype]
        # A low temperature magnifies rounding errors in the logits along with everything else.
        self._tolerance = config.guard.verify_tolerance or usual / min(temperature, 1)
        # Without top-k, top-p and penalties, a probe's log-probabilities are the ones that the trainer computes.
        self.sampling = SamplingConfig(
            max_completion_length=min(_PROBE_TOKENS, config.sampling.max_completion_length), temperature=temperature
        )

    def choose(self, prompts: Sequence[Prompt]) -> list[tuple[Prompt, int]]:
        """A prompt and an engine for each probe. They are among the rollout's, so that probes share their cache."""
        if not prompts or not self._config.guard.verify_weights:
            return []
        chosen = [prompts[0], self._moved_to_the_end(prompts[len(prompts) // 2])] * (PROBES // 2)
        return [(prompt, engine) for engine in self._generator.probed_engines for prompt in chosen]

    def _moved_to_the_end(self, prompt: Prompt) -> Prompt:
        """Filled up so that its probes end where the longest completion could, since some faults only begin late."""
        tokens = prompt.token_ids
        room = min(self._config.sampling.max_completion_length, self._generator.context_length - len(tokens))
        if prompt.media or room <= _PROBE_TOKENS:
            return prompt
        filler = np.random.default_rng(0).choice(tokens, room - _PROBE_TOKENS)
        return replace(prompt, token_ids=np.concatenate([tokens, filler]))

    def passes(self, probes: list[Sample], last_chance: bool) -> bool:
        """Every rank calls this with its engine's probes, and gets the same answer. The last chance raises instead."""
        if not self._config.guard.verify_weights:
            return True
        gap = self._largest_gap(probes)
        if gap <= self._tolerance:
            self._gaps.append(gap)
            return True
        finding = f"The engine's log-probabilities differ from the trainer's by {gap:.3g}"
        finding += f" (the limit is {self._tolerance:.3g})"
        if last_chance:
            causes = dict.fromkeys(filter(None, self._world.gather(self._generator.explain_mismatch()))) or [
                _NO_CULPRIT
            ]
            raise EngineError(f"{finding}, also after a second sync. No update was applied. {'. '.join(causes)}")
        logger.warning("%s; syncing and generating again", finding)
        return False

    def take_metrics(self) -> dict[str, float]:
        gaps, self._gaps = self._gaps, []
        return {"guard/logprob_gap": max(gaps)} if gaps else {}

    def _largest_gap(self, probes: list[Sample]) -> float:
        """The mean difference of a token's log-probability, for the engine where it is largest."""
        own = [] if self._world.rank % self._generator.ranks else probes
        differences, gaps = [], [0.0]
        for probe, scores in zip(own, self._policy.score(Share.in_rank_order(own, self._world)), strict=True):
            assert probe.completion.logprobs is not None
            differences.append(np.abs(scores.logprobs - probe.completion.logprobs))
        for of_engine in batched(differences, PROBES):
            if len(joined := np.concatenate(of_engine)):
                gaps.append(np.nan_to_num(joined.mean(), nan=math.inf, posinf=math.inf))
        return float(self._world.max(float(max(gaps))))
