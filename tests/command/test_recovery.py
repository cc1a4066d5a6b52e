"""Runs that blow up, with and without --rollbacks, and prompts that are drawn less often."""

import numpy as np
import pytest

from tests.command.runs import tensors, without_clocks
from tests.command.test_runaway import LOOPING, parrot  # noqa: F401
from tests.reporting.pages import report_of

pytestmark = pytest.mark.slow


def prompts(run):
    return [line["prompt_id"][::4] for line in run.rollouts]


def test_a_nan_ends_the_run_with_a_diagnosis_that_the_report_shows(megatron):
    run = megatron(faults="nan_gradient:2", logging_steps=5).expect(1)
    (error,) = run.errors
    assert "the gradient's norm is nan at step 2" in error and "had not drifted apart" in error
    page = report_of(run.folder)
    assert page["events"]["guard/not_finite"]["first"] == 2 and "norm is nan" in page["summary"]["error"]
    assert run.saved_steps == [] and "no checkpoint from before that" in error
    assert run.lines("alarms.jsonl")[0]["alarm"] in error


def test_the_advice_after_a_nan_works(megatron):
    flags = {"train_iters": 5, "save_steps": 2}
    failed = megatron(faults="nan_gradient:4", **flags).expect(1)
    assert failed.errors[0].endswith(f"--resume_from_checkpoint {failed.checkpoint(2)}")
    flags |= {"resume_from_checkpoint": failed.checkpoint(2), "rollbacks": 1}
    assert "restoring checkpoint-2" in megatron(failed.output_dir, faults="nan_once:4", **flags).expect(0).console


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_rollback_is_the_run_without_the_batch_at_fault(megatron, ranks):
    flags = {"train_iters": 6, "save_steps": 2, "steps_per_generation": ranks, "global_batch_size": 8, "ranks": ranks}
    flags |= {"rollbacks": 1, "async_save": ranks == 2, "save_total_limit": 1}
    run = megatron(faults="nan_once:4", **flags).expect(0)
    (alarm,) = run.lines("alarms.jsonl")
    assert alarm["alarm"] in run.console and "restoring checkpoint-2, and skipping the data of step 4" in run.console
    assert report_of(run.folder)["alarms"] == [alarm["alarm"]]
    assert run.column("step") == [1, 2, 3, 4, 5, 6] and all(run.column("grad_norm"))
    abandoned = [line for line in run.lines("logging.jsonl.superseded") if "loss" in line]
    assert without_clocks(abandoned[:1]) == without_clocks(run.steps[2:3]) and abandoned[1]["grad_norm"] is None
    at_fault = run.lines("completions.jsonl.superseded")[-1]["prompt_id"]
    assert next(line for line in run.rollouts if line["gen_step"][0] == 4)["prompt_id"] != at_fault
    assert max(run.column("guard/logprob_gap")) < 1e-4 and not any(run.column("guard/resyncs"))


def test_a_spike_names_its_sample_and_the_collapse_after_it(megatron):
    flags = {"train_iters": 22, "save_steps": 5, "lr": 5e-3, "global_batch_size": 32}
    warned = megatron(faults="poisoned_batch:17", **flags).expect(0)
    spike, collapse, *_ = (line["alarm"] for line in warned.lines("alarms.jsonl"))
    culprit = warned.rollouts[16]["prompt_id"][5]
    for alarm in (spike, collapse):
        assert f"The gradient of step 17 came most from {culprit} (" in alarm and "advantage +1e+04" in alarm
    assert "first the gradient's norm spikes" in collapse and "the reward collapses" in collapse
    saved = megatron(faults="poisoned_batch:17", rollbacks=2, **flags).expect(0)
    assert len(saved.lines("alarms.jsonl")) == 1 and saved.column("reward")[-1] > 0.5 > warned.column("reward")[-1]


def test_the_count_of_rollbacks_and_their_skips_outlast_a_resume(megatron):
    flags = {"train_iters": 4, "save_steps": 1, "rollbacks": 2, "resume_from_checkpoint": "auto", "tuner_type": "lora"}
    flags |= {"merge_lora": False}
    failed = megatron(faults="nan_gradient:3", **flags).expect(1)
    assert "--rollbacks 2 is used up" in failed.errors[0] and failed.errors[0].endswith("checkpoint-2")
    tried = [line["prompt_id"][::4] for line in failed.lines("completions.jsonl.superseded")] + prompts(failed)[2:]
    assert len(set(map(tuple, tried))) == 3
    before = tensors(failed.checkpoint(2))
    again = megatron(failed.output_dir, faults="nan_gradient:3", **flags).expect(1)
    assert "Rollback" not in again.console and prompts(again)[2] == tried[-1] and len(again.lines("alarms.jsonl")) == 4
    np.testing.assert_equal(tensors(again.checkpoint(2)), before)


def test_loops_are_rolled_back_and_later_checkpoints_set_aside(megatron, parrot):  # noqa: F811
    run = megatron(model=parrot, rollbacks=1, save_steps=1, max_staleness=1, **LOOPING).expect(1)
    assert "most completions loop at step 1" in run.errors[0] and run.errors[0].endswith("checkpoint-0")
    assert sorted(path.name for path in (run.folder / "rollback-1").iterdir()) == ["checkpoint-1", "checkpoint-2"]


def test_rewards_that_stay_down_are_not_taken_for_loops(megatron):
    run = megatron(faults="judge_down_after_one_loop", rollbacks=1).expect(1)
    assert "the judge is down" in run.errors[0] and not run.lines("alarms.jsonl")


def test_solved_prompts_are_drawn_less_often_and_that_resumes(megatron):
    flags = {"reward_funcs": "even_rows", "skip_solved_prompts": True, "train_iters": 20, "lr": 1e-6, "save_steps": 10}
    run = megatron(**flags, ranks=2).expect(0)
    rows = np.array([int(name.rpartition(":")[2]) - 1 for names in prompts(run)[5:] for name in names])
    assert 0 < np.mean(rows % 2) < 0.25 and run.column("prompts/skipped")[-1] > 30
    plain, reweighted = (np.array(run.column(name)) for name in ("reward", "reward_reweighted"))
    assert reweighted[0] == pytest.approx(plain[0]) and (reweighted < plain + 1e-9).all()
    assert (reweighted < plain / 2).any()  # An odd row scores 0, and stands for up to eight.
    resumed = megatron(**flags, resume_from_checkpoint=run.checkpoint(10)).expect(0)
    assert list(map(sorted, prompts(resumed))) == list(map(sorted, prompts(run)[10:]))


def test_a_failure_in_the_first_sync_leaves_a_report(megatron):
    run = megatron(faults="broken_sync").expect(1)
    page = report_of(run.folder)
    assert page["summary"]["failed"] and "the link is down" in page["summary"]["error"] and page["args"]["lr"] == 0.01
