"""Pace on the console: a bar on a terminal, and plain lines where the output is kept in a file."""

from collections.abc import Sequence
from typing import Any, TextIO

from swift_rl.reporting.console import Bar
from swift_rl.reporting.sink import Metrics, Pace, Sink, format_duration

_HEADLINES = ("reward", "completions/mean_length", "rewards/accuracies", "teacher_kl", "staleness/mean")
_LABELS = {"completions/mean_length": "length", "rewards/accuracies": "accuracy", "staleness/mean": "staleness"}


class ProgressLines(Sink):
    def __init__(self, console: TextIO) -> None:
        self._console = console

    def logged_step(self, progress: Pace, metrics: Metrics) -> None:
        figures = _figures(metrics, (*_HEADLINES, "loss", "kl", "grad_norm"))
        self._write(f"step {progress.iteration}: " + ", ".join([*figures, *_pace(progress)]))

    def evaluation(self, progress: Pace, metrics: Metrics) -> None:
        figures = _figures(metrics, (*_HEADLINES, "loss"))
        self._write(f"evaluation at step {progress.step}: " + ", ".join(figures))

    def _write(self, line: str) -> None:
        Bar.write(line, file=self._console)
        self._console.flush()


class ProgressBar(ProgressLines):
    def __init__(self, console: TextIO, first_step: int, total_steps: int) -> None:
        super().__init__(console)
        self._latest: Metrics = {}  # Only a rollout's first step brings rewards.
        self._bar = Bar(
            file=console,
            initial=first_step,
            total=total_steps,
            bar_format="step {n_fmt}/{total_fmt} |{bar}| {desc}",
            dynamic_ncols=True,
            disable=False,  # TQDM_DISABLE is for the libraries' bars.
        )

    def every_step(self, progress: Pace, metrics: Metrics) -> None:
        self._latest |= metrics
        figures = _figures(self._latest, _HEADLINES if "reward" in self._latest else (*_HEADLINES, "loss"))
        self._bar.n = progress.step
        self._bar.set_description_str(", ".join([*figures, *_pace(progress)]))

    def logged_step(self, progress: Pace, metrics: Metrics) -> None:
        """The bar has said it already."""

    def close(self, summary: dict[str, Any], failed: bool) -> None:
        self._bar.close()


def _figures(metrics: Metrics, names: Sequence[str]) -> list[str]:
    return [f"{_LABELS.get(name, name)} {metrics[name]:.4g}" for name in names if name in metrics]


def _pace(progress: Pace) -> list[str]:
    return [f"{progress.seconds_per_step:.2f} s/step", f"ETA {format_duration(progress.remaining)}"]
