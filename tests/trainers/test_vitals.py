"""The signs of a blow-up, on curves that are made up, and on those of real runs that learnt."""

import json
from pathlib import Path

import numpy as np
import pytest

from swift_rl.trainers.vitals import Vitals

HEALTHY = json.loads((Path(__file__).parent / "healthy_curves.json").read_text())
LENGTH = "completions/mean_length"


def alarms(curves, resumed=False):
    vitals, found = Vitals({}), {}
    for step, values in enumerate(zip(*curves.values(), strict=True), 1):
        metrics = {name: value for name, value in zip(curves, values, strict=True) if value is not None}
        if signs := vitals.observe(step, metrics):
            found[step] = signs
        if resumed:
            vitals = Vitals(json.loads(json.dumps(vitals.state())))
    return found


def learning(seed, steps=60, prompts=32, start=0.5, end=0.8):
    """Each prompt is solved or not, which is the most noise that a mean reward can have."""
    random, rise = np.random.default_rng(seed), 1 - np.exp(-np.arange(steps) / (steps / 5))
    return {
        "reward": random.binomial(prompts, start + (end - start) * rise) / prompts,
        "entropy": (1.5 - 1.4 * rise) * random.lognormal(0, 0.2, steps),
        LENGTH: (300 + 500 * rise) * random.lognormal(0, 0.2, steps),
        "grad_norm": random.lognormal(0, 0.5, steps) * (random.random(steps) > 0.1),
    }


@pytest.mark.parametrize("run", HEALTHY)
def test_a_real_run_that_learnt_raises_no_alarm(run):
    assert len(HEALTHY[run]["grad_norm"]) > 12 and not alarms(HEALTHY[run])


@pytest.mark.parametrize(("prompts", "start", "end"), [(8, 0.1, 0.3), (16, 0.5, 0.5), (4, 0.2, 1.0), (128, 0.02, 0.6)])
def test_noise_raises_no_alarm(prompts, start, end):
    assert not any(alarms(learning(seed, 500, prompts, start, end)) for seed in range(3))


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_a_collapse_is_one_alarm_that_says_when_it_began(seed, resumed):
    curves = learning(seed)
    curves["reward"][40:] = 0.05
    ((step, (sign,)),) = alarms(curves, resumed).items()
    assert step == 44 and sign.text.startswith("the reward collapses") and 39 <= sign.step <= 41
    assert sign.sound_step == sign.step - 2


def test_a_reward_of_nothing_cannot_collapse_by_next_to_nothing():
    def rewards(fall):
        return {"reward": [0.0] * 14 + [-fall] * 10, "grad_norm": [1.0] * 24}

    assert not alarms(rewards(0.001)) and alarms(rewards(0.5))


def test_skipping_solved_prompts_is_no_collapse():
    curves = {"reward": [0.76] * 20 + [0.29] * 10, "grad_norm": [1.0] * 30}
    assert alarms(curves) and not alarms(curves | {"reward_reweighted": [0.76] * 30})


def test_a_slow_decline_is_measured_from_the_peak():
    curves = learning(0, 300, prompts=256)
    curves["reward"][100:] *= np.linspace(1, 0, 200)
    (sign,) = next(iter(alarms(curves).values()))
    assert 100 < sign.step < 160


def test_signs_come_in_the_order_in_which_they_began():
    curves = learning(0, prompts=256)
    curves["grad_norm"][37], curves["reward"][39:], curves[LENGTH][40:], curves["entropy"][41:] = 500, 0, 3, 9
    found = alarms(curves)
    assert [(sign.step, sign.text.split()[1]) for sign in found[43]] == [
        (38, "gradient's"),
        (40, "reward"),
        (41, "length"),
        (42, "entropy"),
    ]
    assert min(found) == 38 and "soars" in found[43][-1].text


@pytest.mark.parametrize("name", ["entropy", LENGTH])
def test_entropy_and_length_may_fall_only_if_the_reward_has_risen(name):
    for start, end, is_alarm in ((0.2, 0.9, False), (0, 0, True)):
        curves = learning(0, prompts=4096, start=start, end=end)
        curves[name][30:] /= 50
        assert list(alarms(curves)) == [34] * is_alarm


def test_a_saturated_loss_may_meet_a_hard_batch():
    assert not alarms({"grad_norm": [*np.geomspace(5, 1e-6, 100), 4.0]})
    assert list(alarms({"grad_norm": [*np.geomspace(5, 1e-6, 100), 400.0, np.nan]})) == [101, 102]


@pytest.mark.parametrize(("last", "verdict"), [(0.03, "had not drifted"), (0.12, "from 0.02 to 0.12 at step 9")])
def test_drift(last, verdict):
    vitals = Vitals({})
    for step, gap in enumerate([0.02] * 8 + [last, 0.02], 1):
        vitals.observe(step, {"grad_norm": 1, "guard/logprob_gap": gap})
    assert verdict in vitals.drift(8)
