"""Runs the command with plugins/spy.py, and holds what it saw to plain transformers."""

import json
import os
from unittest.mock import patch

import numpy as np
import torch

from swift_rl.records import Completion, Prompt, Sample
from tests import tiny
from tests.command import runs
from tests.server.servers import PLUGINS
from tests.trainers import steps

THRESHOLD = 1.05
FLAGS = steps.GRADIENT_PROBE | {
    "external_plugins": [runs.PLUGINS / "rewards_3x.py", runs.PLUGINS / "faults.py", PLUGINS / "spy.py"],
    "temperature": steps.TEMPERATURE,
    "epsilon_high": steps.HIGH_CLIP,
    "rollout_importance_sampling_threshold": THRESHOLD,
    "beta": 0,
    "save_steps": 1,
    "lr": 3e-3,
}


def spied(megatron, folder, awaited=(), **flags):
    """The run, with `samples`: those of each step, by the version of the weights that it began with."""
    folder.mkdir()
    with patch.dict(os.environ, SPY=str(folder), AWAITED=" ".join(map(str, awaited))):
        run = megatron(**FLAGS | flags)
    run.samples = {}
    for path in sorted(folder.iterdir()):
        run.samples.setdefault(int(path.name.partition("-")[0]), []).extend(json.loads(path.read_text()))
    for samples in run.samples.values():
        samples.sort(key=lambda sample: sample["place"])
    return run


def gradient(run, step):
    saved = runs.plain_distributed_checkpoint(run.checkpoint(step) / f"iter_{step:07}" / "optimizer")
    moments = {name.removeprefix("exp_avg/"): each for name, each in saved.items() if name.startswith("exp_avg/")}
    return {name: matrix.squeeze(1) for name, matrix in moments.items()}


def weighted_loss(model, seen):
    """The policy gradient, with each token weighed by how much likelier it has become since it was sampled."""
    losses, weights = [], []
    for each in seen:
        new = tiny.plain_logprobs(model, each["prompt"], each["tokens"], steps.TEMPERATURE, steps.BANNED)
        weights.append((new.detach() - torch.tensor(each["logprobs"])).exp())
        losses.append(-each["advantage"] * (weights[-1].clamp(max=THRESHOLD) * new).mean())
    assert torch.cat(weights).min() < 0.99 and torch.cat(weights).max() > THRESHOLD
    return torch.stack(losses).mean()


def clipped_loss(model, seen):
    """Against the probabilities with which the tokens were sampled."""
    samples = [
        Sample(
            Prompt("", np.array(each["prompt"])),
            Completion(np.array(each["tokens"]), each["finish_reason"]),
            advantage=each["advantage"],
            old_logprobs=each["logprobs"],
        )
        for each in seen
    ]
    return steps.plain_loss(model, samples)


@torch.no_grad()
def gaps_by_version(models, sample):
    candidates = [
        tiny.plain_logprobs(models[version], sample["prompt"], sample["tokens"], steps.TEMPERATURE, steps.BANNED)
        for version in sample["versions"]
    ]
    return (torch.stack(candidates) - torch.tensor(sample["logprobs"])).abs()


def writers(models, sample):
    """For each token, the version of the weights whose log-probability it has."""
    gaps = gaps_by_version(models, sample)
    assert gaps.min(0).values.max() < 1e-4
    return [sample["versions"][index] for index in gaps.argmin(0)]


def assert_sound(run, model, bound, loss=weighted_loss):
    """Every token has the log-probability of its own weights, and the last gradient corrects for those."""
    models = [tiny.load_plain(folder) for folder in (model, *map(run.checkpoint, range(1, len(run.samples))))]
    for version, samples in run.samples.items():
        for sample in samples:
            assert list(dict.fromkeys(writers(models, sample))) == sample["versions"] == sorted(sample["versions"])
            assert version - bound <= sample["versions"][0] and sample["finish_reason"] != "timeout"
    last = max(run.samples)
    assert any(sample["versions"][0] < last for sample in run.samples[last])
    expected = steps.plain_gradient(models[last], loss(models[last], run.samples[last]))
    steps.assert_same_tensors(gradient(run, last + 1), expected, 1e-3)


def trained_rows(*sample_lists):
    return sorted(sample["row"] for samples in sample_lists for sample in samples)


def save_rows(folder, count):
    rows = [{"query": f"count to {row}" + " now" * (row % 3), "row": row} for row in range(count)]
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
