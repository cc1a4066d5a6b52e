"""The source whose samples the policy writes itself."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from swift_rl.checkpoints.progress import Progress
from swift_rl.cluster.share import Share
from swift_rl.config import Config
from swift_rl.data import PromptStream
from swift_rl.data.solved import SolvedSkippingStream
from swift_rl.objectives.grpo import Outcomes, assign_advantages, informative_groups
from swift_rl.records import Sample
from swift_rl.reporting import Reporter
from swift_rl.reporting.gathering import gather_all, gather_for_logs
from swift_rl.trainers.dynamic_sampling import DynamicSampler
from swift_rl.trainers.health import Health
from swift_rl.trainers.policy import Policy
from swift_rl.trainers.sampler import Sampler
from swift_rl.trainers.source import Collapse, Evaluation, Looping

logger = logging.getLogger(__name__)

_FIRST_EVALUATION_DRAW = 2**20


@dataclass
class Rollouts:
    config: Config
    prompts: PromptStream
    validation: PromptStream | None
    sampler: Sampler
    policy: Policy
    reporter: Reporter | None
    """On rank 0 only."""

    def __post_init__(self) -> None:
        self._health = Health(self.config, self.policy.score)
        self._dynamic_sampler = DynamicSampler(self.config, self.sampler.scorer.weights)

    @property
    def can_evaluate(self) -> bool:
        return self.validation is not None

    def draw(self, progress: Progress) -> tuple[Share[Sample], dict[str, float]]:
        """The samples of the next `steps_per_generation` steps."""
        samples = first = self.roll_out(progress.step, 0)
        metrics = self._reweighted_reward(first)
        self._noted(first)
        if self.config.grpo.dynamic_sample:
            samples, refills = self._dynamic_sampler.refill(
                first, lambda draw: self._noted(self.roll_out(progress.step, draw))
            )
            metrics |= refills
        health, reason_to_stop = self._health.observe(first, progress)
        if reason_to_stop:
            self._report(progress.step + 1, first)
            has_looped = progress.looping_streak >= self.config.guard.collapse_patience
            raise (Looping if has_looped else Collapse)(reason_to_stop)
        with self.sampler.phases("train"):
            metrics |= self.policy.prepare(samples)
        self._report(progress.step + 1, samples)
        progress.prompts = self.prompts.state_dict()
        counts = {f"prompts/{kind}": count for kind, count in self.prompts.counts.items()}
        if isinstance(self.prompts, SolvedSkippingStream):
            counts["prompts/skipped"] = self.prompts.skipped
        return samples, metrics | health | self.sampler.take_metrics(first) | counts

    def position(self) -> dict[str, Any]:
        return self.prompts.state_dict()

    def go_to(self, progress: Progress) -> None:
        assert progress.prompts is not None
        self.prompts.load_state_dict(progress.prompts)
        self.sampler.generator.forget_weights()

    def roll_out(self, step: int, draw: int) -> Share[Sample]:
        batch = self.config.batch
        prompts = self.prompts.take_share(batch.prompts_per_rollout, self.sampler.world)
        return self.sampler.sample(prompts, batch.num_generations, step, draw)

    def evaluate(self, step: int) -> Evaluation | None:
        """The rewards on the validation prompts."""
        config, scorer, group = self.config, self.sampler.scorer, self.config.batch.num_generations_eval
        if not (samples := self._sample_validation(step)).total:
            return None
        without_kl = replace(config.grpo, kl_in_reward=False)
        metrics = assign_advantages(
            samples, group, scorer.names, scorer.weights, without_kl, config.reward.repetition_reward
        )
        self._report_evaluation(step, samples)
        return Evaluation(metrics | self.sampler.take_metrics(samples), metrics.get("reward"))

    def evaluation_samples(self, step: int) -> Share[Sample]:
        self._report_evaluation(step, samples := self._sample_validation(step))
        return samples

    def _reweighted_reward(self, samples: Share[Sample]) -> dict[str, float]:
        """What the mean would be if no prompt were skipped. The plain one falls as solved prompts become rare."""
        if not isinstance(self.prompts, SolvedSkippingStream):
            return {}
        totals, rows = self._totals_and_rows(samples)
        if not (is_scored := ~np.isnan(totals)).any():
            return {}
        weights = 1 / self.prompts.chances(rows[is_scored])
        return {"reward_reweighted": float(np.average(totals[is_scored], weights=weights))}

    def _totals_and_rows(self, samples: Share[Sample]) -> tuple[np.ndarray, np.ndarray]:
        weights = self.sampler.scorer.weights
        (rows,) = samples.join([sample.prompt.row or 0 for sample in samples])
        totals = Outcomes.of(samples, len(weights)).totals(weights, self.config.reward.repetition_reward)
        return totals, rows.astype(np.int64)

    def _noted(self, samples: Share[Sample]) -> Share[Sample]:
        """Tells the stream which groups scored alike. One that no reward scored says nothing of its prompt."""
        if isinstance(self.prompts, SolvedSkippingStream):
            weights, size = self.sampler.scorer.weights, self.config.batch.num_generations
            totals, rows = self._totals_and_rows(samples)
            is_scored = (~np.isnan(totals)).reshape(-1, size).sum(axis=1) > 1
            differ = np.array(informative_groups(samples, size, weights, self.config.reward.repetition_reward))
            self.prompts.note(rows[::size][is_scored], ~differ[is_scored])
        return samples

    def _sample_validation(self, step: int) -> Share[Sample]:
        assert self.validation
        samples: Share[Sample] = Share()
        for chunk in evaluation_rollouts(self.sampler, self.validation, step):
            samples += chunk
        if samples.total:
            self.sampler.generator.forget_prompts()
        if cut := samples.count(lambda sample: sample.completion.finish_reason == "timeout"):
            logger.warning("A time limit cut %d of this evaluation's %d completions", cut, samples.total)
        return samples

    def _report_evaluation(self, step: int, samples: Share[Sample]) -> None:
        if self.config.logging.log_completions:
            gathered = gather_all(samples)
            if self.reporter:
                self.reporter.evaluation_completions(step, gathered, self.sampler.scorer.names)

    def _report(self, step: int, samples: Share[Sample]) -> None:
        config, scorer = self.config, self.sampler.scorer
        outcomes = Outcomes.of(samples, len(scorer.weights))
        totals = outcomes.totals(scorer.weights, config.reward.repetition_reward)
        gathered, excerpt = gather_for_logs(samples, outcomes.scores, totals, outcomes.ended_by, config)
        if self.reporter:
            self.reporter.completions(step, gathered, scorer.names, excerpt)


def evaluation_rollouts(sampler: Sampler, prompts: PromptStream, step: int) -> Iterator[Share[Sample]]:
    """Of the prompts in file order, as far as --eval_iters goes."""
    config = sampler.config
    group, batches = config.batch.num_generations_eval, config.logging.eval_iters
    most = None if batches < 0 else -(-batches * config.batch.global_batch_size // group)
    chunks = prompts.one_pass(max(1, config.batch.generation_batch_size // group), most, sampler.world)
    for draw, chunk in enumerate(chunks, _FIRST_EVALUATION_DRAW):
        yield sampler.sample(chunk, group, step, draw, config.eval_sampling)
