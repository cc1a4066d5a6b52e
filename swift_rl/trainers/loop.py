"""The training loop, for any source of samples and any objective. Every rank runs it in step."""

import logging
import math
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from swift_rl.checkpoints.checkpointer import Checkpointer
from swift_rl.checkpoints.progress import Progress
from swift_rl.cluster.phases import Phases
from swift_rl.cluster.ranks import Ranks
from swift_rl.cluster.share import Share
from swift_rl.config import Config
from swift_rl.errors import SharedFailure, SwiftRLError
from swift_rl.reporting import Reporter
from swift_rl.trainers.policy import NotFinite, Policy
from swift_rl.trainers.recovery import Recovery
from swift_rl.trainers.schedule import learning_rate
from swift_rl.trainers.source import Collapse, Interrupted, Looping, Source

logger = logging.getLogger(__name__)


@dataclass
class Loop:
    config: Config
    world: Ranks
    source: Source
    policy: Policy
    checkpointer: Checkpointer
    reporter: Reporter | None
    """On rank 0 only."""
    phases: Phases
    progress: Progress
    total_steps: int
    stop_requested: Callable[[], bool]
    recovery: Recovery

    def __post_init__(self) -> None:
        pending = self.progress.pending
        if pending.total % self._samples_per_step or not self.policy.can_train_on(pending):
            logger.warning(
                "The rest of the checkpoint's rollout does not fit the new flags, so a new one is drawn; "
                "its %d samples are not trained on",
                pending.total,
            )
            self.progress.pending = Share()

    def run(self) -> bool:
        """Trains to the last step. Returns False if it was asked to stop before that."""
        with self.reporter or nullcontext():
            finished = self._train()
            if self.reporter:
                last, progress = self.checkpointer.last_saved, self.progress
                self.reporter.close(
                    {
                        "last_model_checkpoint": last and str(last),
                        "best_model_checkpoint": progress.best_checkpoint,
                        "best_metric": progress.best_reward,
                        "global_step": progress.step,
                    }
                )
        outcome = "Finished" if finished else "Stopped by SIGTERM"
        logger.info("%s at step %d. The checkpoint is %s", outcome, self.progress.step, self.checkpointer.last_saved)
        return finished

    def step(self) -> None:
        progress, recovery, step = self.progress, self.recovery, self.progress.step + 1
        recovery.skip_batches()
        self.phases.start_step()
        try:
            metrics = self._draw_and_update()
        except Looping:
            if not recovery.is_on:
                raise
            recovery.respond(step, recovery.loops(), is_fatal=True)
            return
        signs = recovery.observe(step, metrics)
        metrics |= self.phases.finish_step(self.world) | ({"guard/alarms": 1} if signs else {})
        progress.step = step
        progress.evaluation_due = self._is_due(self.config.logging.eval_steps) and self.source.can_evaluate
        if self.reporter:
            self.reporter.step(step, metrics)
        if signs:
            recovery.respond(step, signs, is_fatal=not math.isfinite(metrics["grad_norm"]))

    def _draw_and_update(self) -> dict[str, float]:
        progress, size = self.progress, self._samples_per_step
        drawn: dict[str, float] = {}
        if not progress.pending.total:
            progress.pending, drawn = self.source.draw(progress)
        with self.phases("train"):
            rate = learning_rate(self.config.optimizer, progress.step, self.total_steps)
            try:
                metrics = self.policy.update(progress.pending.select(slice(size)), rate)
            except NotFinite as failure:
                metrics = failure.metrics
        progress.pending = progress.pending.select(slice(size, None))
        return metrics | drawn

    @property
    def _samples_per_step(self) -> int:
        """Bins hold any number, and are drawn for one step at a time."""
        if self.config.supervised.packing:
            return sys.maxsize
        return self.config.batch.global_batch_size * self.policy.objective.group_size

    def _train(self) -> bool:
        progress, first_step = self.progress, self.progress.step
        try:
            self.recovery.begin()
            if progress.evaluation_due:
                self._evaluate_and_save()
            while progress.step < self.total_steps:
                if self.world.any(self.stop_requested()):
                    raise Interrupted
                before = progress.step
                self.step()
                if progress.step > before:
                    self._evaluate_and_save()
        except Interrupted:
            self.checkpointer.save(progress)
            return False
        except Collapse as collapse:  # The earlier checkpoints are the ones to go back to.
            raise SwiftRLError(f"{collapse} Saved {self.checkpointer.save(progress, keep_others=True)}") from None
        except SharedFailure as failure:
            if progress.step > first_step:
                self._save_after(failure)
            raise
        return True

    def _save_after(self, failure: SharedFailure) -> None:
        """A reward or a row has failed, and the weights are sound."""
        try:
            logger.warning("The run has failed; its steps so far are in %s", self.checkpointer.save(self.progress))
        except SwiftRLError as error:
            raise SwiftRLError(f"{error}. It was saving after this failure: {failure}") from error

    def _is_due(self, interval: int) -> bool:
        return self.progress.step % interval == 0 or self.progress.step == self.total_steps

    def _evaluate_and_save(self) -> None:
        merit = self._evaluate() if self.progress.evaluation_due and self.source.can_evaluate else None
        self.progress.evaluation_due = False
        flags = self.config.checkpoint
        if not self._is_due(flags.save_steps):
            return self.checkpointer.poll(self.progress)
        goes_on = flags.async_save and self.progress.step < self.total_steps
        (self.checkpointer.begin_saving if goes_on else self.checkpointer.save)(self.progress, merit)
        if self.reporter:
            self.reporter.write_report()

    def _evaluate(self) -> float | None:
        evaluation = self.source.evaluate(self.progress.step)
        if evaluation and self.reporter:
            self.reporter.evaluation(self.progress.step, evaluation.metrics)
        return evaluation.merit if evaluation else None
