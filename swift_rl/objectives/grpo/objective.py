"""GRPO as the loop's objective: which passes a rollout needs before its first step, and each step's loss."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from swift_rl.cluster.share import Share
from swift_rl.config import Config
from swift_rl.errors import SwiftRLError
from swift_rl.objectives.grpo.advantages import assign_advantages
from swift_rl.objectives.grpo.step import StepObjective, needs_preview, needs_rollout_logprobs
from swift_rl.objectives.objective import Scoring
from swift_rl.records import Sample, TokenScores
from swift_rl.warn_once import WarnOnce

logger = logging.getLogger(__name__)

_ALL_MASKED = (
    "Every completion of this step was masked, so it has no gradient. With --overlong_filter, raise "
    "--max_completion_length, or if they loop give a --repetition_reward; with empty completions, raise "
    "--rollout_timeout."
)


class Grpo:
    group_size = 1
    """Advantages are fixed beforehand, so each sample is priced alone."""

    def __init__(self, config: Config, reward_names: Sequence[str]) -> None:
        self._config, self._reward_names = config, reward_names
        self._warn_once = WarnOnce(logger)
        self.needs_reference = config.grpo.kl_term is not None
        self.needs_engine_logprobs = needs_rollout_logprobs(config.grpo) or config.logging.log_rollout_offpolicy_metrics
        self.scores_every_sample = config.logging.log_entropy or config.logging.log_rollout_offpolicy_metrics

    def prepare(self, samples: Share[Sample], policy: Scoring) -> dict[str, float]:
        config, reward = self._config, self._config.reward
        self._note_stale(samples, policy.version)
        (needs_old,) = samples.join([sample.old_logprobs is None for sample in samples])
        if config.grpo.kl_term != "reward":
            needs_old[: config.batch.global_batch_size] = 0  # The first step meets the very policy that wrote them.
        policy.score_as_old(samples.select(np.flatnonzero(needs_old)))
        if config.teacher.enabled:
            for sample, logprobs in zip(samples, policy.score_by_teacher(samples), strict=True):
                sample.teacher_logprobs = logprobs
        group_size, weights = config.batch.num_generations, reward.reward_weights
        return assign_advantages(
            samples, group_size, self._reward_names, weights, config.grpo, reward.repetition_reward
        )

    def accepts(self, samples: Iterable[Sample]) -> bool:
        return not any(
            (self.needs_engine_logprobs and sample.completion.logprobs is None)
            or (self._config.teacher.enabled and sample.teacher_logprobs is None)
            for sample in samples
        )

    def start_step(self, samples: Share[Sample], policy: Scoring) -> StepObjective:
        config = self._config
        self._note_stale(samples, policy.version)
        step = StepObjective(
            samples,
            config.grpo,
            config.sampling.max_completion_length,
            group_size=config.batch.num_generations,
            keep_overlong_loops=config.reward.repetition_reward is not None,
            preview=self._preview(samples, policy),
            teacher_weight=config.teacher.teacher_kl_coef if config.teacher.enabled else None,
            log_entropy=config.logging.log_entropy,
            log_offpolicy=config.logging.log_rollout_offpolicy_metrics,
        )
        if step.is_all_masked:
            self._warn_once("masked", _ALL_MASKED)
        return step

    def _preview(self, samples: Share[Sample], policy: Scoring) -> list[TokenScores] | None:
        return policy.score(samples) if needs_preview(self._config.grpo) else None

    def _note_stale(self, samples: Iterable[Sample], version: int) -> None:
        """Without importance weights, a stale sample's old policy must be the engine's, or its ratio would be 1."""
        for sample in samples:
            is_unnoticed = sample.old_logprobs is None and set(sample.policy_versions) - {version}
            if not (sample.is_stale or is_unnoticed) or not len(sample.completion.token_ids):
                continue
            if sample.completion.logprobs is None:
                raise SwiftRLError(
                    f"A completion of {sample.prompt.id} comes from version {sample.policy_versions[0]} of the "
                    f"weights, not {version}, and lacks the engine's log-probabilities that would correct for that"
                )
            if self._config.grpo.rollout_importance_sampling_mode is None:
                sample.old_logprobs = sample.completion.logprobs
