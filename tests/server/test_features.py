"""Media, conversations, loops, routes and deadlines, through a server."""

import pytest

from tests import tiny
from tests.command.runs import PLUGINS
from tests.command.test_runaway import LOOPING, parrot  # noqa: F401
from tests.conversations.test_command import FORGETFUL
from tests.server.servers import Server, flags_for
from tests.vision import models
from tests.vision.files import save_rows

pytestmark = pytest.mark.slow


def test_pictures_and_videos(megatron, tmp_path):
    model = models.save_model(tmp_path / "model", "qwen3_vl")
    flags = {"model": model, "dataset": save_rows(tmp_path, 4, ("image", "video")), "max_pixels": 9000}
    flags |= {"max_staleness": 1, "max_completion_length": 48, "global_batch_size": 8, "lr": 1e-7}
    with Server(tmp_path, model, "--vllm_max_model_len", 256) as server, server.faulty("slow"):
        run = megatron(**flags, **flags_for(server), log_rollout_offpolicy_metrics=True).expect(0)
    assert max(run.column("guard/logprob_gap")) < 1e-3 and max(run.column("staleness/max")) == 1


def test_loops_are_cut_unless_the_trainer_says_otherwise(megatron, parrot, tmp_path):  # noqa: F811
    with Server(tmp_path, parrot) as server:
        flags = LOOPING | flags_for(server) | {"model": parrot, "train_iters": 1}
        guarded, unguarded = (megatron(**flags, stop_repetition=is_on).expect(0) for is_on in (True, False))
    assert guarded.column("guard/repetition_share") == [1] and guarded.column("completions/max_length")[0] < 300
    assert unguarded.column("completions/min_length") == [300]


def test_a_scheduler_that_the_server_names_with_routes_and_a_deadline(megatron, tmp_path):
    (plugin := tmp_path / "forgetful.py").write_text(FORGETFUL)
    model = tiny.save_model(tmp_path / "model", "qwen3_moe")
    flags = {"model": model, "external_plugins": [PLUGINS / "rewards_3x.py", plugin], "router_replay_mode": "R3"}
    named = "--multi_turn_scheduler", "forgetful", "--max_turns", 3, "--router_replay_mode", "R3"
    with Server(tmp_path, model, *named) as server, server.faulty("slow", 1):
        run = megatron(**flags, **flags_for(server), max_completion_length=31, rollout_timeout=4, train_iters=2)
    assert run.expect(0).column("turns/max")[0] == 3
    assert run.column("guard/timeout_share")[1] > 0 and run.column("time/rollout")[1] < 8
    assert run.column("router_replay/changed_share")[0] < 0.01
