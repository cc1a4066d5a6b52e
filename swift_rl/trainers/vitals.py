"""Reads a run's curves, step by step, for the signs of a blow-up. Each sign says when it began."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

_KEPT_POINTS = 48
_FEWEST_POINTS = 8
"""A curve has no usual level before it has this many."""
_POINTS_IN_A_ROW = 4
"""So many must be far from it to be a collapse."""
_PEAK_POINTS = 16
_FAR = 5
"""The factor by which entropy or length is then off."""
_LEAST_FALL = 0.02
"""Of the reward. Near a level of 0, any dip would be more than half of it."""
_CURVES = {"reward": "reward", "entropy": "entropy", "length": "completions/mean_length"}


class Sign(NamedTuple):
    step: int
    """The first that shows it."""
    sound_step: int
    """The weights after this step did not have it."""
    text: str
    is_alarm: bool = True
    """False while it has not lasted long enough."""


@dataclass
class Curve:
    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    start: float | None = None
    peak: float | None = None
    """The highest level that it has held for a while."""
    last_usual: int = 0
    first_unusual: int | None = None
    """The step after `last_usual`, if it has come."""

    def add(self, step: int, value: float) -> None:
        self.steps, self.values = [*self.steps, step][-_KEPT_POINTS:], [*self.values, value][-_KEPT_POINTS:]
        if len(self.values) <= 2:
            self.start = float(np.mean(self.values))

    def judge(self, is_usual: bool) -> None:
        if is_usual:
            self.last_usual, self.first_unusual = self.steps[-1], None
        else:
            self.first_unusual = self.first_unusual or self.steps[-1]

    def rise_to(self, level: float) -> float:
        self.peak = level if self.peak is None else max(self.peak, level)
        return self.peak

    @property
    def earlier(self) -> list[float]:
        return self.values[:-_POINTS_IN_A_ROW]

    @property
    def latest(self) -> list[float]:
        return self.values[-_POINTS_IN_A_ROW:]


class Vitals:
    """Every rank gives it the same figures, and so comes to the same verdict."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        names = *_CURVES, "gradient", "gap"
        self._curves = {name: Curve(**state.get(name, {})) for name in names}
        self._past = [Sign(*sign) for sign in state.get("past", ())]
        self._unusual: dict[str, Sign] = {}

    def state(self) -> dict[str, Any]:
        return {name: asdict(curve) for name, curve in self._curves.items()} | {"past": self._past}

    @property
    def sound_step(self) -> float:
        """A rollout vouches for the weights before its step."""
        return min(
            (self._curves[name].last_usual - 1 for name in _CURVES if self._curves[name].steps), default=math.inf
        )

    def stands_out(self, norm: float) -> bool:
        usual = self._curves["gradient"].values
        return bool(usual) and not norm <= 3 * np.median(usual)

    def observe(self, step: int, metrics: Mapping[str, float]) -> list[Sign]:
        """Nothing, or if this step raises an alarm, every recent sign in the order in which they began."""
        if "reward_reweighted" in metrics:
            metrics = {**metrics, "reward": metrics["reward_reweighted"]}
        if (gap := metrics.get("guard/logprob_gap")) is not None:
            self._curves["gap"].add(step, float(gap))
        for name, metric in _CURVES.items():
            if math.isfinite(value := metrics.get(metric, math.nan)) and (
                name == "reward" or self._curves["reward"].steps
            ):
                self._curves[name].add(step, float(value))
                self._unusual.pop(name, None)
                if sign := self._judge(name):
                    self._unusual[name] = sign
        signs = [*self._judge_gradient(step, metrics), *self._unusual.values()]
        return self.alarm(step, signs) if any(sign.is_alarm for sign in signs) else []

    def alarm(self, step: int, signs: list[Sign]) -> list[Sign]:
        """What has raised it starts afresh, so that one collapse is one alarm."""
        recent = [sign for sign in self._past if sign.step > step - _KEPT_POINTS]
        found = sorted({*recent, *signs, *self._unusual.values()})
        self._past = [sign for sign in found if sign.is_alarm]
        for name, sign in list(self._unusual.items()):
            if sign.is_alarm:
                self._curves[name] = Curve()
                del self._unusual[name]
        return found

    def forget_alarms(self) -> None:
        self._past = []

    def drift(self, since: int) -> str:
        """Whether the engine and the trainer agreed in the rollouts that led to a sign."""
        gap = self._curves["gap"]
        if not gap.steps:
            return ""
        before = min(int(np.searchsorted(gap.steps, since)), len(gap.steps) - 1)
        worst = before + int(np.argmax(gap.values[before:]))
        usual = np.median(gap.values[: before or 1])
        if gap.values[worst] <= max(3 * usual, 0.01):
            return f"The engine and the trainer had not drifted apart: their gap was at most {gap.values[worst]:.2g}."
        return (
            f"The engine and the trainer had drifted apart: their gap rose from {usual:.2g} to "
            f"{gap.values[worst]:.2g} at step {gap.steps[worst]}."
        )

    def _judge_gradient(self, step: int, metrics: Mapping[str, float]) -> Iterator[Sign]:
        curve, norm = self._curves["gradient"], float(metrics["grad_norm"])
        if not math.isfinite(norm):
            yield Sign(step, step - 1, f"the gradient's norm is {norm}")
        elif len(curve.values) >= _FEWEST_POINTS and norm > self._spike_above(curve):
            yield Sign(step, step - 1, f"the gradient's norm spikes from {np.median(curve.values):.3g} to {norm:.3g}")
        elif norm:  # A step without an advantage says nothing of the usual size.
            curve.add(step, norm)

    @staticmethod
    def _spike_above(curve: Curve) -> float:
        """The last term is for a loss that has saturated, after which an ordinary gradient dwarfs the recent ones."""
        usual = float(np.median(curve.values))
        return max(20 * usual, 5 * max(curve.values), 3 * curve.rise_to(usual))

    def _judge(self, name: str) -> Sign | None:
        curve = self._curves[name]
        if len(curve.earlier) < _FEWEST_POINTS:
            curve.judge(True)
            return None
        if name == "reward":
            # From one point to the next, so that learning does not count as noise.
            noise = float(np.diff(curve.earlier).std() / math.sqrt(2))
            level = curve.rise_to(float(np.mean(curve.earlier[-_PEAK_POINTS:])))
            curve.judge(curve.values[-1] >= level - max(1.5 * noise, 0.1 * abs(level)))
            far = [value < level - max(3 * noise, 0.5 * abs(level), _LEAST_FALL) for value in curve.latest]
        else:
            level, reward = float(np.median(curve.earlier[-_PEAK_POINTS:])), self._curves["reward"]
            # A policy that has learnt its task may well be sure of itself, and brief.
            has_learnt = not reward.first_unusual and reward.values and np.mean(reward.latest) > (reward.start or 0)
            may_rise = name == "length" or not reward.first_unusual
            factors = [
                max(level / max(value, 1e-9), 0 if may_rise else value / max(level, 1e-9)) for value in curve.latest
            ]
            curve.judge(bool(has_learnt or factors[-1] < 2))
            far = [factor > _FAR and not has_learnt for factor in factors]
        if not (far[-1] and curve.first_unusual):
            return None
        verb = "collapses" if curve.values[-1] < level else "soars"
        text = f"the {name} {verb} (from {level:.3g} to {curve.values[-1]:.3g} now), starting"
        has_lasted = all(far) and curve.first_unusual <= curve.steps[-_POINTS_IN_A_ROW]
        return Sign(curve.first_unusual, curve.last_usual - 1, text, has_lasted)
