"""Explains a blow-up, and under --rollbacks takes the run back to before it. Every rank makes the same calls."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from swift_rl.checkpoints.checkpointer import Checkpointer
from swift_rl.checkpoints.folder import Checkpoint
from swift_rl.checkpoints.progress import Progress
from swift_rl.cluster.share import Share
from swift_rl.config import Config
from swift_rl.errors import SwiftRLError
from swift_rl.reporting import Reporter
from swift_rl.trainers.policy import Policy
from swift_rl.trainers.source import Source
from swift_rl.trainers.vitals import Sign, Vitals

logger = logging.getLogger(__name__)

_KEPT_SUSPECTS = 16


@dataclass
class Recovery:
    config: Config
    source: Source
    policy: Policy
    checkpointer: Checkpointer
    reporter: Reporter | None
    progress: Progress
    read_progress: Callable[[Checkpoint], Progress]

    def __post_init__(self) -> None:
        self._vitals = Vitals(self.progress.vitals)
        self._last_step = 0
        self._suspects: list[tuple[float, int, str]] = []
        """The steps whose gradient stood out: its norm, the step, and the samples that carried it."""

    @property
    def is_on(self) -> bool:
        return bool(self.config.checkpoint.rollbacks)

    def begin(self) -> None:
        """The first step needs a checkpoint to go back to as well."""
        if self.is_on and not self._restore_point(self.progress.step):
            self._vitals.forget_alarms()  # The run cannot go back to before them.
            self.progress.vitals = self._vitals.state()
            self.progress.prompts = self.source.position()
            self.checkpointer.save(self.progress, keep_others=True, again=True)

    def skip_batches(self) -> None:
        """Call before each step."""
        progress = self.progress
        if skip := next((skip for skip in progress.skips if skip["step"] == progress.step), None):
            progress.pending, progress.unfinished = Share(), Share()
            progress.prompts = self.source.position() | skip["place"]
            self.source.go_to(progress)

    def observe(self, step: int, metrics: Mapping[str, float]) -> list[Sign]:
        attribution, norm, self._last_step = self.policy.attribution, metrics["grad_norm"], step
        assert attribution is not None
        if self._vitals.stands_out(norm):
            suspect = math.inf if math.isnan(norm) else norm, step, attribution.carriers()
            self._suspects = [*self._suspects, suspect][-_KEPT_SUSPECTS:]
        entropy = {"entropy": attribution.entropy()} if self.config.objective == "grpo" else {}
        signs = self._vitals.observe(step, {**metrics, **entropy})
        self.progress.vitals = self._vitals.state()
        self.checkpointer.sound_step = min(self._vitals.sound_step, self._before_loops(step))
        return signs

    def loops(self) -> list[Sign]:
        """For when the rollout that was just drawn has looped once too often."""
        step = self.progress.step + 1
        first = step - (self.progress.looping_streak - 1) * self.config.batch.steps_per_generation
        return self._vitals.alarm(step, [Sign(first, self._before_loops(step), "most completions loop")])

    def respond(self, step: int, signs: list[Sign], *, is_fatal: bool) -> None:
        """Warns, goes back, or raises. `is_fatal` if the weights cannot be trained on."""
        diagnosis, limit = self._diagnose(step, signs), self.config.checkpoint.rollbacks
        if not (limit or is_fatal):
            return self._announce(step, f"{diagnosis} Training goes on; --rollbacks N would go back instead.")
        sound, progress = max(min(sign.sound_step for sign in signs), 0), self.progress
        if not (folder := self._restore_point(sound) if limit else None) or progress.rollbacks >= limit:
            if self.reporter:
                self.reporter.alarm(step, diagnosis)
            raise SwiftRLError(f"{diagnosis} {self._way_on(sound, folder)}")
        skipped = f"step {step}" if sound + 1 == step else f"steps {sound + 1} to {step}"
        count = f"Rollback {progress.rollbacks + 1} of {limit}"
        self._announce(step, f"{diagnosis} {count}: restoring {folder.name}, and skipping the data of {skipped}.")
        return self._go_back(folder, sound)

    def _restore_point(self, step: int) -> Path | None:
        return self.checkpointer.newest(self.progress, self.progress.restore_points, step)

    def _way_on(self, sound_step: int, restore_point: Path | None) -> str:
        limit = self.config.checkpoint.rollbacks
        if restore_point:
            return f"--rollbacks {limit} is used up. The last healthy checkpoint is {restore_point}"
        remedy = "a lower --lr" if limit else "a lower --lr, or with --rollbacks N"
        if folder := self.checkpointer.newest(self.progress, self.progress.saved_steps, sound_step):
            return f"Resume with {remedy}, from the last healthy checkpoint: --resume_from_checkpoint {folder}"
        return f"There is no checkpoint from before that. Start again with {remedy}"

    def _before_loops(self, step: int) -> int:
        return max(step - 1 - self.progress.looping_streak * self.config.batch.steps_per_generation, 0)

    def _diagnose(self, step: int, signs: list[Sign]) -> str:
        first, since = signs[0], min(sign.sound_step for sign in signs)
        story = ", then ".join(f"{sign.text} at step {sign.step}" for sign in signs)
        sentences = [f"Alarm at step {step}: {'first ' * (len(signs) > 1)}{story}."]
        suspects = [each for each in self._suspects if each[1] > since]
        if suspect := max([each for each in suspects if each[1] <= first.step] or suspects, default=None):
            sentences.append(_blame(*suspect[1:]))
        elif self.policy.attribution and any(sign.step == self._last_step for sign in signs):
            sentences.append(_blame(self._last_step, self.policy.attribution.carriers()))
        elif self._last_step:
            sentences.append("No step's gradient stood out, so look at the reward and the data first.")
        unchecked = "The engine was not compared with the trainer." * self.config.rolls_out
        return " ".join(filter(None, [*sentences, self._vitals.drift(since) or unchecked]))

    def _announce(self, step: int, text: str) -> None:
        logger.warning("%s", text)
        if self.reporter:
            self.reporter.alarm(step, text)

    def _go_back(self, folder: Path, sound_step: int) -> None:
        """The steps up to `sound_step` are trained again, and then the data goes on from where it is now."""
        progress, now = self.progress, self.source.position()
        checkpoint = self.checkpointer.restore(folder, progress)
        place = {key: now[key] for key in ("epoch", "position")} | {"queued": now.get("queued", [])}
        skips = [skip for skip in progress.skips if skip["step"] < sound_step]
        skips.append({"step": sound_step, "place": place})
        vars(progress).update(
            vars(replace(self.read_progress(checkpoint), rollbacks=progress.rollbacks + 1, skips=skips))
        )
        self.source.go_to(progress)
        self.__post_init__()
        if self.reporter:
            self.reporter.rewind(progress.step)
        self.checkpointer.save(progress, keep_others=True, again=True)  # So that a resume knows of this rollback.


def _blame(step: int, carriers: str) -> str:
    return carriers and f"The gradient of step {step} came most from {carriers}."
