"""Colocated rollouts with stale samples, through the command."""

import re
import shutil
from itertools import chain

import numpy as np
import pytest

from tests import tiny
from tests.command.runs import tensors, without_clocks
from tests.server.servers import PLUGINS
from tests.server.spying import (
    assert_sound,
    clipped_loss,
    gaps_by_version,
    gradient,
    save_rows,
    spied,
    trained_rows,
    weighted_loss,
)
from tests.trainers import steps

pytestmark = pytest.mark.slow

STEPS, GROUP, ROWS = 6, 4, 24
EVERY_ROW = sorted(list(range(ROWS)) * GROUP)


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    rows = save_rows(tmp_path_factory.mktemp("rows"), ROWS)
    return {"dataset": rows, "max_staleness": 2, "max_completion_length": 64, "train_iters": STEPS, "sleep_level": 2}


@pytest.fixture(scope="module")
def unbroken(megatron, flags, tmp_path_factory):
    return spied(megatron, tmp_path_factory.mktemp("spy") / "seen", **flags).expect(0)


def test_tokens_and_gradient_are_those_of_plain_transformers(unbroken, model):
    assert_sound(unbroken, model, bound=2)
    assert any(len(sample["versions"]) > 1 for samples in unbroken.samples.values() for sample in samples)
    assert max(unbroken.column("guard/logprob_gap")) < 1e-4


def test_without_importance_weights_the_clipped_ratio_corrects(megatron, flags, model, tmp_path):
    run = spied(megatron, tmp_path / "seen", **flags | {"rollout_importance_sampling_mode": "none", "train_iters": 3})
    assert_sound(run.expect(0), model, bound=2, loss=clipped_loss)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_kept_kv_cache_serves_only_paused_completions_and_is_corrected_for(megatron, flags, model, tmp_path, ranks):
    kept = {"keep_paused_kv_cache": True, "sleep_level": 0, "vllm_engine_kwargs": '{"block_size": 32}', "ranks": ranks}
    run = spied(megatron, tmp_path / "seen", **flags | kept).expect(0)
    models = [tiny.load_plain(folder) for folder in (model, *map(run.checkpoint, range(1, STEPS)))]
    gaps = {True: [], False: []}
    for sample in chain(*run.samples.values()):
        gaps[len(sample["versions"]) > 1].append(gaps_by_version(models, sample).min(0).values.max())
    assert max(gaps[False]) < 1e-4 and max(gaps[True]) > 1e-2 and max(run.column("guard/logprob_gap")) < 1e-4
    expected = steps.plain_gradient(models[-1], weighted_loss(models[-1], run.samples[STEPS - 1]))
    steps.assert_same_tensors(gradient(run, STEPS), expected, 1e-3)
    assert trained_rows(*run.samples.values()) == EVERY_ROW


def test_a_sleeping_engine_says_that_it_keeps_no_kv_cache(megatron, flags, model, tmp_path):
    run = spied(megatron, tmp_path / "seen", **flags | {"keep_paused_kv_cache": True, "sleep_level": 1}).expect(0)
    assert "--keep_paused_kv_cache: not used: the engine sleeps" in run.console
    assert_sound(run, model, bound=2)


def assert_staleness_is_logged(run):
    for version, samples in run.samples.items():
        ages = version - np.reshape([sample["versions"][0] for sample in samples], (-1, GROUP)).min(1)
        line = run.steps[version]
        assert (line["staleness/mean"], line["staleness/max"]) == (ages.mean(), ages.max())


def test_every_prompt_is_trained_once_and_staleness_is_logged(unbroken):
    assert trained_rows(*unbroken.samples.values()) == EVERY_ROW
    assert_staleness_is_logged(unbroken)


def test_a_resumed_run_is_the_unbroken_one(megatron, flags, unbroken, tmp_path):
    run = spied(megatron, tmp_path / "seen", **flags, resume_from_checkpoint=unbroken.checkpoint(2)).expect(0)
    assert without_clocks(run.steps) == without_clocks(unbroken.steps[2:])
    np.testing.assert_equal(tensors(run.checkpoint(4)), tensors(unbroken.checkpoint(4)))


@pytest.mark.parametrize(
    "changes",
    [{"ranks": 2, "vllm_tensor_parallel_size": 2}, {"ranks": 2, "max_staleness": 0, "max_completion_length": 20}],
    ids=["another engine", "another bound and cap"],
)
def test_every_prompt_is_trained_once_across_a_resume_with(changes, megatron, flags, unbroken, tmp_path):
    run = spied(megatron, tmp_path / "seen", **flags | changes, resume_from_checkpoint=unbroken.checkpoint(2)).expect(0)
    assert trained_rows(unbroken.samples[0], unbroken.samples[1], *run.samples.values()) == EVERY_ROW
    assert max(run.column("staleness/max")) == (flags | changes)["max_staleness"]
    assert max(run.column("completions/max_length")) <= (flags | changes)["max_completion_length"]


def test_the_rest_of_a_stale_rollout_is_corrected_after_a_resume_without_staleness(megatron, flags, tmp_path):
    flags = flags | {"steps_per_generation": 2, "global_batch_size": 8, "train_iters": 4}
    first = spied(megatron, tmp_path / "first", **flags).expect(0)
    changes = {"max_staleness": 0, "resume_from_checkpoint": first.checkpoint(3)}
    run = spied(megatron, tmp_path / "seen", **flags | changes).expect(0)
    (seen,), plain = run.samples.values(), tiny.load_plain(first.checkpoint(3))
    assert any(sample["versions"][0] == 0 for sample in seen)
    steps.assert_same_tensors(gradient(run, 4), steps.plain_gradient(plain, clipped_loss(plain, seen)), 1e-3)


def test_turning_staleness_on_in_the_middle_of_a_rollout_loses_no_prompt(megatron, flags, tmp_path):
    flags = flags | {"steps_per_generation": 2, "global_batch_size": 8, "train_iters": 4, "dataset_shuffle": False}
    first = spied(megatron, tmp_path / "first", **flags | {"max_staleness": 0, "train_iters": 2}).expect(0)
    run = spied(megatron, tmp_path / "seen", **flags, resume_from_checkpoint=first.checkpoint(1)).expect(0)
    assert [sample["tokens"] for sample in run.samples[1]] == [sample["tokens"] for sample in first.samples[1]]
    assert trained_rows(*first.samples.values(), run.samples[2], run.samples[3]) == EVERY_ROW[:32]
    steps.assert_same_tensors(gradient(run, 2), gradient(first, 2), 1e-5)
    assert re.search(r"step 3/4: .*, staleness \d", run.console)


def test_rewards_begin_before_the_rollout_ends(megatron, flags):
    run = megatron(**flags, external_plugins=PLUGINS / "early.py", reward_funcs="early").expect(0)
    assert max(run.column("reward")) > 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_rollback_skips_only_the_faulty_steps_prompts(megatron, flags, tmp_path, ranks):
    rollback = {"rollbacks": 1, "save_steps": 2, "faults": "nan_once:4", "dataset": save_rows(tmp_path, ROWS + 4)}
    run = megatron(**flags | rollback, ranks=ranks, log_completions=True).expect(0)
    trained, abandoned = (run.lines(name) for name in ("completions.jsonl", "completions.jsonl.superseded"))
    prompts = [prompt for line in (*trained, abandoned[-1]) for prompt in line["prompt_id"][::GROUP]]
    assert "skipping the data of step 4" in run.console and len(set(prompts)) == len(prompts) == ROWS + 4


def test_staleness_counts_only_the_groups_that_dynamic_sampling_keeps(megatron, flags, tmp_path):
    run = spied(megatron, tmp_path / "seen", **flags, dynamic_sample=True, reward_funcs="even_rows").expect(0)
    assert max(run.column("dynamic_sample/extra_rollouts")) > 0
    assert_staleness_is_logged(run)


def test_lost_groups_are_named(megatron, flags, unbroken, tmp_path):
    damaged = shutil.copytree(unbroken.checkpoint(2), tmp_path / "checkpoint-2")
    shutil.rmtree(damaged / "iter_0000002/unfinished")
    (error,) = megatron(**flags, resume_from_checkpoint=damaged).errors
    assert "unfinished" in error


def test_a_timeout_cuts_only_the_groups_that_are_due(megatron, flags, tmp_path):
    slow = {"faults": "slow_engine", "rollout_timeout": 0.1, "train_iters": 3}
    run = spied(megatron, tmp_path / "seen", **flags | slow, split_dataset_ratio=0.1).expect(0)
    assert re.search(r"warning: A time limit cut \d of this evaluation's 8 completions", run.console)
    assert min(run.column("guard/timeout_share")) > 0
    assert len(set(trained_rows(*run.samples.values()))) == 3 * 4
    assert max(len(sample["versions"]) for sample in run.samples[2]) > 1


def test_routes_steps_per_generation_dynamic_sampling_and_evaluation(megatron, flags, tmp_path):
    others = {"router_replay_mode": "R3", "steps_per_generation": 2, "global_batch_size": 8, "dynamic_sample": True}
    others |= {"model": tiny.save_model(tmp_path, "qwen3_moe"), "split_dataset_ratio": 0.1, "eval_steps": 3}
    run = megatron(**flags | others, reward_funcs="even_rows").expect(0)
    assert len(run.evaluations) == 2 and 0 < max(run.column("staleness/max")) <= 2
    assert max(run.column("dynamic_sample/extra_rollouts")) > 0
