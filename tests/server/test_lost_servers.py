"""Servers that die or freeze."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.servers import Server, flags_for
from tests.server.spying import spied

pytestmark = pytest.mark.slow

DEADLINE = {"vllm_server_timeout": 4}


def test_others_take_over_and_those_that_return_get_the_weights(megatron, model, tmp_path):
    expected = spied(megatron, tmp_path / "colocated", train_iters=4).expect(0)
    (hold := tmp_path / "hold").touch()
    with (
        Server(tmp_path / "a", model) as sound,
        Server(tmp_path / "b", model) as stuck,
        Server(tmp_path / "c", model) as stopped,
        Server(tmp_path / "d", model) as dying,
        stuck.faulty("engine_freezes", 1) as first,
        stopped.faulty("server_freezes", 1) as second,
        dying.faulty("dies_in_sync", 1),
        ThreadPoolExecutor() as pool,
    ):
        flags = flags_for(sound, stuck, stopped, dying) | DEADLINE
        future = pool.submit(spied, megatron, tmp_path / "seen", [first, second, hold], **flags, train_iters=4)
        while not future.done() and dying.process.poll() is None:
            time.sleep(0.1)
        with Server(tmp_path / "e", model, port=dying.url.rpartition(":")[2]) as restarted:
            assert restarted.url == dying.url
            hold.unlink()
            run = future.result().expect(0)
    assert "error: rank 0 of the server was ended by SIGKILL" in dying.console and "Traceback" not in dying.console
    assert f"{stuck.url} has made no progress for" in run.console
    assert f"{stopped.url} has not answered for 4 s" in run.console
    assert all(f"{each.url} is back" in run.console for each in (stuck, stopped, dying))
    assert sum(run.column("guard/lost_servers")) == 3 and run.column("time/step")[1] < 10
    tokens = [[[each["tokens"] for each in step] for step in one.samples.values()] for one in (run, expected)]
    assert tokens[0] == tokens[1]


def test_with_no_server_left_the_trainer_saves_and_exits(megatron, model, tmp_path):
    with Server(tmp_path, model, "--vllm_tensor_parallel_size", 2) as server, server.faulty("dies", 2):
        run = megatron(**flags_for(server), ranks=2, max_staleness=1, train_iters=6).expect(1)
        assert server.process.wait(15) == 1
    assert "No rollout server is left" in run.errors[0] and server.url in run.errors[0]
    assert run.saved_steps == [2] and (run.checkpoint(2) / "iter_0000002/unfinished").exists()


def test_sigterm_does_not_wait_for_a_frozen_server(megatron, model, tmp_path):
    with Server(tmp_path, model) as server, server.faulty("engine_hangs", 1):
        run = megatron(**flags_for(server), faults="terminate_at_server:2").expect(143)
    assert run.saved_steps == [1] and run.seconds_after_fault < 15
