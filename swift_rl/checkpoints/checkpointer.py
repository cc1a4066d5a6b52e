"""What goes into a checkpoint, and when it counts as saved."""

import json
import logging
import math
from collections import deque
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from swift_rl.backends.backend import Adapters, Backend
from swift_rl.checkpoints import optimizer_state
from swift_rl.checkpoints.folder import (
    LATEST_STEP,
    MERGED,
    Checkpoint,
    bytes_written,
    clear_scratch,
    is_whole,
    prune,
    set_aside,
    state_folder_name,
    step_of,
)
from swift_rl.checkpoints.pending import write_pending
from swift_rl.checkpoints.progress import Progress
from swift_rl.checkpoints.run_folder import RunFolder
from swift_rl.checkpoints.save import Save
from swift_rl.checkpoints.unfinished import write_unfinished
from swift_rl.cluster.ranks import Ranks
from swift_rl.cluster.run_lock import LOCK_FILE, this_process
from swift_rl.cluster.watchdog import Watchdog, paging
from swift_rl.config import Config
from swift_rl.errors import SwiftRLError, UsageError
from swift_rl.models import WeightStream

logger = logging.getLogger(__name__)

_MOST_ATTEMPTS = 3


def _choose_best(progress: Progress, folder: Path, reward: float | None, sign: int) -> None:
    if (best := progress.best_checkpoint) and best != str(folder) and not Path(best).exists():
        logger.warning("The best checkpoint, %s, is gone; the best of the coming ones takes its place", best)
        progress.best_reward = progress.best_checkpoint = None
    if reward is not None and (progress.best_reward is None or sign * reward > sign * progress.best_reward):
        progress.best_reward, progress.best_checkpoint = reward, str(folder)


@dataclass
class Checkpointer:
    """Every rank makes the same calls."""

    config: Config
    world: Ranks
    watchdog: Watchdog
    backend: Backend
    model_dir: Path
    run_folder: RunFolder
    provenance: dict[str, Any]
    last_saved: Path | None = None
    model_files: dict[str, bytes] = field(default_factory=dict)
    """A model's folder without its weights. Only rank 0 needs them."""
    unused_weights: dict[str, Tensor] = field(default_factory=dict)
    """Tensors of the model that the trainer does not hold. Only rank 0 needs them."""

    def __post_init__(self) -> None:
        name = self.config.model.model
        self._base_model = str(self.model_dir) if Path(name).expanduser().is_dir() else name  # A hub id stays one.
        self.sound_step = math.inf
        """Under --rollbacks, the newest checkpoint up to this step is not removed."""
        self._is_apart = self._check_file_system()
        self._under_way: tuple[Save, dict[str, Any]] | None = None

    def save(
        self, progress: Progress, reward: float | None = None, *, keep_others: bool = False, again: bool = False
    ) -> Path:
        """Returns once the checkpoint is whole. `reward` is this step's evaluation, which picks the best one."""
        with self._saving():
            self._commit(progress)
            attempts, self.last_saved = 0, None if again else self.last_saved
            while folder := self.world.from_main(partial(self._folder_to_write, progress, reward)):
                if attempts == _MOST_ATTEMPTS:
                    raise SwiftRLError(f"Could not save {folder}: it vanished each of the {attempts} times")
                if attempts or folder == self.last_saved:
                    logger.warning("%s, or a part of it, has vanished; saving it again", folder)
                attempts += 1
                self._begin(folder, progress, hold_all=False)
                self._commit(progress, keep_others)
        assert self.last_saved
        return self.last_saved

    def begin_saving(self, progress: Progress, reward: float | None = None) -> None:
        """Returns once everything is in host memory. `poll` or the next save makes the checkpoint whole."""
        with self._saving():
            self._commit(progress)
            if folder := self.world.from_main(partial(self._folder_to_write, progress, reward)):
                self._begin(folder, progress, hold_all=True)

    def poll(self, progress: Progress) -> None:
        """Call between steps."""
        if not (self._under_way and (save := self._under_way[0]).is_written()):
            return
        with self._saving():
            self._commit(progress)
        if self.last_saved != save.folder:
            logger.warning("%s, or a part of it, has vanished; saving step %d instead", save.folder, progress.step)
            self.save(progress)

    def newest(self, progress: Progress, among: list[int], up_to: float) -> Path | None:
        """Of the whole checkpoints of those steps."""
        with self._saving():
            self._commit(progress, keep_others=True)
        return self.world.from_main(partial(self._newest, among, up_to))

    def restore(self, folder: Path, progress: Progress) -> Checkpoint:
        """Loads the weights and the optimizer, and moves the later checkpoints out of the way."""
        with self.watchdog.phase("rolling back", gauge=paging):
            checkpoint = Checkpoint.open(folder)
            self.backend.optimizer_memory.reload()
            optimizer_state.load_state(self.backend.optimizer, checkpoint, self.watchdog.beat, with_master=True)
            self.backend.optimizer.adopt_masters()
            later = [step for step in progress.restore_points if step > step_of(folder)]
            self.world.from_main(partial(set_aside, folder, later, f"rollback-{progress.rollbacks + 1}"))
        return checkpoint

    def _newest(self, among: list[int], up_to: float) -> Path | None:
        folders = (self.run_folder.path / f"checkpoint-{step}" for step in reversed(among) if step <= up_to)
        return next(filter(is_whole, folders), None)

    def _saving(self) -> AbstractContextManager[None]:
        if self.world.is_main or self._is_apart:  # One rank's progress counts for all.
            return self.watchdog.phase("saving", gauge=lambda: bytes_written(self.run_folder.path))
        return self.watchdog.phase("saving")

    def _check_file_system(self) -> bool:
        """Whether this rank cannot see rank 0's folder."""
        signature, is_apart = self.world.from_main(this_process), not self.world.is_main
        if is_apart:  # On rank 0, closing that file would end its lock.
            with suppress(OSError):
                is_apart = (self.run_folder.path / LOCK_FILE).read_text().strip() != signature
        count = int(self.world.sum(is_apart))
        if count and self.config.checkpoint.rollbacks:
            raise UsageError(f"--rollbacks needs --output_dir on a shared file system; {count} ranks cannot see it")
        if count:
            logger.warning(
                "%d of the %d ranks cannot see %s, so their part of each checkpoint goes through rank 0, which is "
                "slow, and a checkpoint must be copied to every node before it is resumed. Put --output_dir on a "
                "shared file system",
                count,
                self.world.size,
                self.run_folder.path,
            )
        return is_apart

    def _folder_to_write(self, progress: Progress, reward: float | None) -> Path | None:
        """None once the step is on the disk."""
        self.run_folder.keep()
        folder = self.run_folder.path / f"checkpoint-{progress.step}"
        _choose_best(progress, folder, reward, 1 if self.config.objective == "grpo" else -1)  # The others give a loss.
        if folder == self.last_saved and is_whole(folder):
            return None
        try:
            clear_scratch(folder.parent)
        except OSError as error:
            raise SwiftRLError(f"Could not save {folder}: {error}. Earlier checkpoints are untouched") from error
        return folder

    def _begin(self, folder: Path, progress: Progress, hold_all: bool) -> None:
        flags, optimizer, lora = self.config.checkpoint, self.backend.optimizer, self.backend.lora
        state = state_folder_name(progress.step)
        weights = "." if flags.save_safetensors else f"{state}/weights"
        progress.saved_steps = [*(step for step in progress.saved_steps if step < progress.step), progress.step]
        earlier = [step for step in progress.restore_points if step < progress.step]
        progress.restore_points = earlier + [progress.step] * bool(flags.rollbacks)
        apart = self.run_folder.path if self._is_apart else None
        save = Save(folder, self.world, self.watchdog.beat, apart=apart, hold_all=hold_all)
        if self.world.is_main:
            save.submit(lambda scratch: self._write_small_files(scratch, progress))
        save.submit(lambda scratch: write_pending(scratch / state, progress.pending))
        save.submit(lambda scratch: write_unfinished(scratch / state, progress.unfinished))
        save.wait()  # The next step changes `progress`.
        if lora:
            self._add_adapter(save, weights, lora)
        if not lora or flags.merge_lora:
            whole = self._watched(self.backend.export_weights())
            save.add_weights(MERGED if lora else weights, whole, self.unused_weights)
        if not flags.no_save_optim:
            self.backend.optimizer_memory.reload()
            save.add_state(f"{state}/{optimizer_state.FOLDER}", optimizer, bool(flags.rollbacks))
        kinds = () if flags.no_save_optim else optimizer_state.kinds_of(optimizer, bool(flags.rollbacks))
        details = {"weights": weights, "optimizer": kinds, "optimizer_steps": optimizer.steps_taken}
        self._under_way = save, details | {"provenance": self.provenance}

    def _add_adapter(self, save: Save, subfolder: str, lora: Adapters) -> None:
        tensors = self._watched(lora.export_adapter())
        if not self.world.is_main:
            deque(tensors, maxlen=0)  # Every rank takes part in the gathering, to its end.
            return
        copies = [(name, tensor.to("cpu", copy=True)) for name, tensor in tensors]
        save.submit(lambda scratch: lora.adapter.write(scratch / subfolder, copies, self._base_model))

    def _commit(self, progress: Progress, keep_others: bool = False) -> None:
        """Of the save that is under way, if any."""
        if not self._under_way:
            return
        (save, details), self._under_way = self._under_way, None
        self.last_saved = save.folder if save.commit(details, self.run_folder.keep) else None
        if self.world.is_main and self.last_saved and not keep_others:
            self._prune(progress, self.last_saved)

    def _prune(self, progress: Progress, newest: Path) -> None:
        if limit := self.config.checkpoint.save_total_limit:
            in_use = (progress.best_checkpoint, progress.reference_model, self.model_dir, *self.config.lora.adapters)
            sound = self._newest(progress.restore_points, self.sound_step) if self.config.checkpoint.rollbacks else None
            prune(newest.parent, step_of(newest), limit, [Path(path) for path in (*in_use, sound) if path])

    def _write_small_files(self, folder: Path, progress: Progress) -> list[Path]:
        (state := folder / state_folder_name(progress.step)).mkdir(parents=True, exist_ok=True)
        files = {"args.json": json.dumps(self.config.flat(), indent=2).encode(), LATEST_STEP: b"%d" % progress.step}
        files |= self.model_files
        if self.backend.lora:
            del files["config.json"]  # With it, transformers would look for a whole model here.
            if self.config.checkpoint.merge_lora:
                files |= {f"{MERGED}/{name}": content for name, content in self.model_files.items()}
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return [progress.write(state, folder.parent), *(folder / name for name in files)]

    def _watched(self, tensors: WeightStream) -> WeightStream:
        for entry in tensors:
            self.watchdog.beat()
            yield entry
