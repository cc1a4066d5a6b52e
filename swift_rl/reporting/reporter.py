"""Hands a run's events to every destination. None of them can end the run."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TextIO

import numpy as np

from swift_rl.config import Config
from swift_rl.config.secrets import hide
from swift_rl.errors import SwiftRLError
from swift_rl.records import Sample
from swift_rl.reporting.dashboards import TensorBoard, Wandb
from swift_rl.reporting.ending import append_failure
from swift_rl.reporting.files import AlarmsFile, CompletionsFile, EvaluationCompletionsFile, MetricsFile, write_args
from swift_rl.reporting.oddities import Excerpt
from swift_rl.reporting.progress import ProgressBar, ProgressLines
from swift_rl.reporting.report.live import Report
from swift_rl.reporting.sink import Columns, Pace, Sink
from swift_rl.reporting.transcript import transcript

logger = logging.getLogger(__name__)


class Reporter:
    """For one rank. Steps count from 1; `first_step` is the number that earlier launches finished."""

    def __init__(
        self,
        config: Config,
        run_dir: Path,
        *,
        total_steps: int,
        first_step: int,
        console: TextIO,
        before_writing: Callable[[], object] = lambda: None,
    ) -> None:
        """`before_writing` comes before each event, and may call `reopen`."""
        self._config, self._flags, self._before_writing = config.logging, config.flat(), before_writing
        self._window: defaultdict[str, list[float]] = defaultdict(list)
        self._sinks: dict[str, Sink] = {}
        self._closed: dict[str, Sink] = {}
        self._has_failed = False
        self._open_files(run_dir, first_step, is_new_run=not (first_step or config.checkpoint.resume_from_checkpoint))
        if "wandb" in self._config.report_to:
            self._open("wandb", lambda: Wandb(config, run_dir))
        self._open(
            "the console",
            lambda: ProgressBar(console, first_step, total_steps) if console.isatty() else ProgressLines(console),
        )
        self._progress = Pace(first_step, total_steps, elapsed=0.0, seconds_per_step=0.0)
        self._first: Pace | None = None
        self.write_report()  # An earlier launch's page may show steps that no longer count.
        self._started = time.monotonic()

    def step(self, step: int, metrics: Mapping[str, float]) -> None:
        """Call after every step."""
        elapsed, first = time.monotonic() - self._started, self._first
        # The first step also warms kernels up, so it sets the pace only until there is another.
        pace = elapsed if first is None else (elapsed - first.elapsed) / max(step - first.step, 1)
        self._progress = Pace(step, self._progress.total_steps, elapsed, pace)
        self._first = first or self._progress

        values = {name: float(value) for name, value in metrics.items()}
        for name, value in values.items():
            self._window[name].append(value)
        self._each(lambda sink: sink.every_step(self._progress, values))
        if step in (1, self._progress.total_steps) or step % self._config.logging_steps == 0:
            self._log_window()
        if step == 1:
            self.write_report()

    def evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        progress = Pace(step, self._progress.total_steps, self._progress.elapsed, self._progress.seconds_per_step)
        values = {name: float(value) for name, value in metrics.items()}
        self._each(lambda sink: sink.evaluation(progress, values))

    def completions(
        self, step: int, samples: Sequence[Sample], reward_names: Sequence[str], excerpt: Excerpt | None = None
    ) -> None:
        """Record a rollout, or only its `excerpt`. `step` is the first that trains on it."""
        if not samples:
            return
        columns = shown = completion_columns(step, samples, reward_names)
        if excerpt and len(samples) > len(excerpt.places):
            samples = [samples[place] for place in excerpt.places]
            shown = completion_columns(step, samples, reward_names)
        self._each(lambda sink: sink.rollout(shown, len(reward_names), [each.prompt for each in samples], excerpt))
        if self._config.log_completions:
            self._each(lambda sink: sink.completions(step, columns))

    def evaluation_completions(self, step: int, samples: Sequence[Sample], reward_names: Sequence[str]) -> None:
        columns = completion_columns(step, samples, reward_names)
        self._each(lambda sink: sink.evaluation_completions(step, columns))

    def alarm(self, step: int, text: str) -> None:
        self._each(lambda sink: sink.alarm(step, text))
        self.write_report()

    def rewind(self, step: int) -> None:
        """The steps after this one are about to be run again."""
        if self._window:
            self._log_window()
        self._open_files(self._run_dir, step)
        self._progress = replace(self._progress, step=step)
        self._first = replace(self._progress, elapsed=time.monotonic() - self._started)

    def end_with(self, cause: str, was_raised: bool) -> None:
        """For the watchdog, which may call it from another thread, and whether or not the run has been closed."""
        if not (was_raised and self._has_failed):
            _attempt("logging.jsonl", append_failure, self._run_dir, cause := hide(cause), not was_raised)
            self.write_report(cause)

    def write_report(self, error: str | None = None) -> None:
        """Call at each save."""
        sinks = self._closed or self._sinks
        if (report := sinks.get("report.html")) and not _attempt("report.html", report.snapshot, error):
            sinks.pop("report.html", None)

    def reopen(self, run_dir: Path) -> None:
        """Goes on in a folder that has taken the place of the run's, and keeps whatever lines are there."""
        self._open_files(run_dir, self._progress.step + 1)

    def close(self, summary: Mapping[str, Any], *, failed: bool = False) -> None:
        """Log the steps that are still waiting, then the summary. Later calls do nothing."""
        if self._sinks:
            self._before_writing()
        if self._window:
            self._log_window()
        self._closed |= self._sinks
        sinks, self._sinks = self._sinks, {}
        # The bar was opened last, and ends first so that a dashboard's parting words come below it.
        for name, sink in reversed(sinks.items()):
            _attempt(name, sink.close, dict(summary), failed)
        self._has_failed |= failed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close({} if error is None else {"error": _describe(error)}, failed=error is not None)

    def _log_window(self) -> None:
        metrics = {name: _combine(name, values) for name, values in self._window.items()}
        self._window.clear()
        self._each(lambda sink: sink.logged_step(self._progress, metrics))

    def _open_files(self, run_dir: Path, first_step: int, is_new_run: bool = False) -> None:
        self._run_dir = run_dir
        _attempt("args.json", lambda: write_args(run_dir / "args.json", self._flags))
        # Opened first, the report closes last, and so reads the summary.
        self._open("report.html", lambda: Report(run_dir, self._flags, first_step))
        self._open("logging.jsonl", lambda: MetricsFile(run_dir / "logging.jsonl", first_step))
        self._open("alarms.jsonl", lambda: AlarmsFile(run_dir / "alarms.jsonl", is_new_run))
        if self._config.log_completions:
            self._open("completions.jsonl", lambda: CompletionsFile(run_dir / "completions.jsonl", first_step))
            self._open(name := "eval_completions.jsonl", lambda: EvaluationCompletionsFile(run_dir / name, first_step))
        if "tensorboard" in self._config.report_to:
            folder = Path(self._config.tensorboard_dir or run_dir / "runs").expanduser()
            self._open("TensorBoard", lambda: TensorBoard(folder, first_step))

    def _open(self, name: str, create: Callable[[], Sink]) -> None:
        _attempt(name, lambda: self._sinks.update({name: create()}))

    def _each(self, event: Callable[[Sink], None]) -> None:
        self._before_writing()
        self._sinks = {name: sink for name, sink in self._sinks.items() if _attempt(name, event, sink)}


def _attempt(name: str, action: Callable[..., object], *args: object) -> bool:
    try:
        action(*args)
    except Exception as error:
        logger.warning("Training goes on without logging to %s, which failed: %s", name, _describe(error))
        logger.debug("Where %s failed:", name, exc_info=True)
        return False
    return True


def _describe(error: BaseException) -> str:
    kind = [] if type(error) is SwiftRLError else [f"{type(error).__name__}:"]
    return " ".join([*kind, *hide(str(error)).split()]).rstrip(":")


def _combine(name: str, values: list[float]) -> float:
    """One value for a metric, from the steps that reported it."""
    words = name.rpartition("/")[2].split("_")
    if "max" in words or name == "memory(GiB)":
        return float(np.max(values))
    if "min" in words:
        return float(np.min(values))
    if name == "learning_rate":
        return values[-1]
    if name.startswith("guard/") and words[-1] not in ("gap", "share"):
        return sum(values)
    return sum(values) / len(values)


def completion_columns(step: int, samples: Sequence[Sample], reward_names: Sequence[str]) -> Columns:
    columns: Columns = {
        "gen_step": [step] * len(samples),
        "prompt_id": [sample.prompt.id for sample in samples],
        "prompt": [transcript(sample.prompt.messages) for sample in samples],
        "completion": [sample.text for sample in samples],
        "completion_tokens": [len(sample.completion.token_ids) for sample in samples],
        "finish_reason": [sample.completion.finish_reason for sample in samples],
        "advantages": [sample.advantage for sample in samples],
    }
    if trajectories := [sample.completion.trajectory for sample in samples if sample.completion.trajectory]:
        columns["messages"] = [trajectory.messages for trajectory in trajectories]
        columns["rollout_infos"] = [trajectory.infos for trajectory in trajectories]
    for index, name in enumerate(reward_names):
        columns[f"rewards/{name}" if name in columns else name] = [float(sample.rewards[index]) for sample in samples]
    return columns
