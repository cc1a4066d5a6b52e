"""Where a run stands, apart from its tensors, and its form in a checkpoint."""

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from swift_rl.checkpoints.folder import PROGRESS, Checkpoint, DamagedCheckpoint
from swift_rl.cluster.share import Share
from swift_rl.records import Group, Sample


@dataclass
class Progress:
    reference_model: str
    """The folder or hub id that the KL term is measured against, which must outlast a resume.

    Under LoRA it may be an adapter's folder, or empty for the base.
    """
    step: int = 0
    """Finished optimizer steps."""
    prompts: dict[str, Any] | None = None
    """The prompt stream's state after the last rollout that was kept."""
    pending: Share[Sample] = field(default_factory=Share)
    """What is left of that rollout for the coming steps. It has files of its own."""
    unfinished: Share[Group] = field(default_factory=Share)
    """The groups that were drawn for later rollouts, under --max_staleness. They have files of their own."""
    looping_streak: int = 0
    """Rollouts in a row, up to that one, in which most completions looped."""
    evaluation_due: bool = False
    """Whether this step's evaluation has yet to finish."""
    best_reward: float | None = None
    best_checkpoint: str | None = None
    vitals: dict[str, Any] = field(default_factory=dict)
    """The recent curves, against which a blow-up shows."""
    saved_steps: list[int] = field(default_factory=list)
    """Other checkpoints in the folder may be another run's."""
    restore_points: list[int] = field(default_factory=list)
    """The steps that were saved under --rollbacks."""
    rollbacks: int = 0
    skips: list[dict[str, Any]] = field(default_factory=list)
    """After which steps the data jumps over the batches at fault, and to which place."""

    def write(self, state_folder: Path, run_dir: Path) -> Path:
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        values |= {"pending": self.pending.total, "unfinished": self.unfinished.total}
        if self.best_checkpoint and (best := Path(self.best_checkpoint)).parent == run_dir:
            values["best_checkpoint"] = best.name  # So that the run's folder can be moved.
        (path := state_folder / PROGRESS).write_text(json.dumps(values))
        return path

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        """Without `pending` and `unfinished`."""
        try:
            values = json.loads((checkpoint.state_folder / PROGRESS).read_text(encoding="utf-8"))
            progress = cls(**{name: values[name] for name in values.keys() - {"pending", "unfinished", "media"}})
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise DamagedCheckpoint(f"{checkpoint.folder} is damaged: cannot read {PROGRESS} ({error})") from error
        if progress.best_checkpoint:
            progress.best_checkpoint = str(checkpoint.folder.parent / progress.best_checkpoint)
        return progress
