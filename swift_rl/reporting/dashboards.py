"""TensorBoard and Weights & Biases. Each library is imported only by a run that reports to it."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from swift_rl.config import Config
from swift_rl.reporting.files import strict
from swift_rl.reporting.sink import Columns, Metrics, Pace, Sink
from swift_rl.threads import in_background

logger = logging.getLogger(__name__)

_WANDB_TIMEOUT = 60.0


class Dashboard(Sink):
    def logged_step(self, progress: Pace, metrics: Metrics) -> None:
        self._plot(progress.step, _tagged("train", metrics | {"train_speed(s/it)": progress.seconds_per_step}))

    def evaluation(self, progress: Pace, metrics: Metrics) -> None:
        self._plot(progress.step, _tagged("eval", metrics))

    def _plot(self, step: int, values: Metrics) -> None:
        raise NotImplementedError


class TensorBoard(Dashboard):
    """Writes events itself: the usual writers need torch, or a thread whose failure would surface late."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._write(file_version="brain.Event:2")
        # This makes TensorBoard forget what earlier launches wrote about the steps that will be run again.
        self._write(step=first_step + 1 if first_step else 0, session_log={"status": "START"})

    def _plot(self, step: int, values: Metrics) -> None:
        self._write(step=step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in values.items()]})

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


@contextmanager
def _command_line_hidden() -> Iterator[None]:
    """wandb would record it, tokens included. The run's config has every flag."""
    whole, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = whole


class Wandb(Dashboard):
    @_command_line_hidden()
    def __init__(self, config: Config, run_dir: Path) -> None:
        os.environ["WANDB_ERROR_REPORTING"] = "false"  # There is no setting for it.
        import wandb

        settings = wandb.Settings(console="off", init_timeout=_WANDB_TIMEOUT)
        if wandb.setup().settings.mode in ("online", "shared") and not wandb.login(prompt=False, verify=False):
            logger.warning("wandb is not logged in, so it writes to %s; `wandb sync` uploads that.", run_dir / "wandb")
            settings.mode = "offline"
        self._wandb = wandb
        self._run = wandb.init(
            project=config.logging.wandb_project,
            name=config.logging.wandb_exp_name or str(run_dir),
            dir=run_dir,
            config=config.flat(),
            settings=settings,
        )
        # wandb's own step counter would drop a second record for a step, such as its evaluation.
        self._run.define_metric("*", step_metric="step")
        if not (self._run.offline or self._run.disabled):
            logger.info("wandb: %s", self._run.url)

    def _plot(self, step: int, values: Metrics) -> None:
        self._call(lambda: self._run.log({"step": step, **values}))

    def completions(self, step: int, columns: Columns) -> None:
        rows = [list(row) for row in zip(*strict(columns).values(), strict=True)]
        table = self._wandb.Table(columns=list(columns), data=rows, allow_mixed_types=True)
        self._call(lambda: self._run.log({"step": step, "completions": table}))

    def close(self, summary: dict[str, Any], failed: bool) -> None:
        self._call(lambda: self._run.summary.update(strict(summary)))
        self._call(lambda: self._run.finish(exit_code=int(failed)))

    def _call(self, action: Callable[[], object]) -> None:
        """Gives `action` a deadline, because wandb waits for ever for a service process that has stalled."""
        outcome = in_background(action, "wandb")
        try:
            outcome.exception(_WANDB_TIMEOUT)
        except TimeoutError:
            # Starting the teardown removes wandb's exit hook, which would wait too.
            in_background(lambda: self._wandb.teardown(exit_code=1), "wandb")
            raise TimeoutError(f"no answer in {_WANDB_TIMEOUT:g} s") from None
        outcome.result()


def _tagged(section: str, metrics: Metrics) -> Metrics:
    return {f"{section}/{name.replace('/', '_')}": value for name, value in metrics.items()}
