"""The command with a real server, of two replicas, which all tests here share in turn."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests import tiny
from tests.command.runs import is_alive
from tests.server.servers import Server, flags_for
from tests.server.spying import assert_sound, gradient, save_rows, spied, trained_rows
from tests.trainers import steps

pytestmark = pytest.mark.slow

KEY = "a-key-for-tests"


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    flags = "--vllm_data_parallel_size", 2, "--vllm_max_num_seqs", 8, "--vllm_max_model_len", 128, "--api_key", KEY
    with Server(tmp_path_factory.mktemp("server"), model, *flags) as server:
        yield server


@pytest.fixture
def remote(server):
    return flags_for(server) | {"api_key": KEY}


def test_samples_and_gradient_are_the_colocated_ones(megatron, server, remote, tmp_path):
    flags = {"top_k": 20, "log_rollout_offpolicy_metrics": True, "split_dataset_ratio": 0.2, "eval_steps": 2}
    colocated = spied(megatron, tmp_path / "colocated", **flags).expect(0)
    with server.faulty("media_caches_disagree", 1):
        run = spied(megatron, tmp_path / "remote", **flags, **remote, ranks=2, sleep_level=2).expect(0)
    for version, samples in colocated.samples.items():
        for expected, found in zip(samples, run.samples[version], strict=True):
            assert found == expected | {"logprobs": pytest.approx(expected["logprobs"], abs=1e-3)}
    steps.assert_same_tensors(gradient(run, 3), gradient(colocated, 3), 1e-3)
    assert [each["eval_reward"] for each in run.evaluations] == [each["eval_reward"] for each in colocated.evaluations]
    assert run.column("guard/mm_cache_retries") == [0, 1, 0]
    assert "--sleep_level: not used" in run.console
    assert {address.ip for address in run.listening} <= {"127.0.0.1", "::ffff:127.0.0.1"}
    written = b"".join(path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
    assert KEY.encode() not in written and KEY not in run.console + server.console


def test_generation_goes_on_during_training_and_a_second_trainer_is_refused(megatron, model, server, remote, tmp_path):
    (hold := tmp_path / "hold").touch()
    flags = {"dataset": save_rows(tmp_path, 20), "async_generate": True, "max_completion_length": 64, "train_iters": 5}
    with ThreadPoolExecutor() as pool:
        first = pool.submit(spied, megatron, tmp_path / "seen", [hold], **flags, **remote)
        while not (first.done() or (tmp_path / "seen/2-0.json").exists()):
            time.sleep(0.1)
        second = megatron(**remote)
        hold.unlink()
    assert second.status == 2 and "another trainer is using it" in second.errors[0]
    run = first.result().expect(0)
    assert_sound(run, model, bound=1)
    assert trained_rows(*run.samples.values()) == sorted(list(range(20)) * 4)
    assert all(sample["versions"] == [2] for sample in run.samples[3])  # All written while step 3 was held up.


def test_after_a_rollback_the_server_gets_weights_whose_version_it_has_had(megatron, remote):
    flags = {"max_staleness": 1, "rollbacks": 1, "save_steps": 2, "train_iters": 5}
    run = megatron(faults="nan_once:4", **flags, **remote).expect(0)
    assert "restoring checkpoint-2" in run.console and run.column("step") == [1, 2, 3, 4, 5]
    assert max(run.column("guard/logprob_gap")) < 1e-4 and not any(run.column("guard/resyncs"))


def test_a_missed_tensor_is_sent_again_and_wrong_weights_in_one_replica_end_the_run(megatron, server, remote, tmp_path):
    with server.faulty("skipped_once", 1) as fault, ThreadPoolExecutor() as pool:
        (hold := tmp_path / "hold").touch()
        future = pool.submit(spied, megatron, tmp_path / "seen", [hold], **remote, train_iters=5)
        while not (future.done() or (tmp_path / "seen/2-0.json").exists()):
            time.sleep(0.1)
        fault.write_text("transposed_tensor 3")
        hold.unlink()
        run = future.result().expect(1)
    assert run.column("guard/resyncs") == [0, 1, 0]
    assert "unwritten: model.layers.1.mlp.down_proj.weight" in run.console
    assert "these tensors differ: model.layers.0.self_attn.o_proj.weight" in run.errors[0]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [({"api_key": "another-key"}, "The key is missing or wrong"), ({"bf16": True}, "--torch_dtype is bfloat16 for")],
)
def test_a_trainer_that_does_not_fit_is_told_why(megatron, remote, flags, cause):
    assert cause in megatron(**remote | flags).expect(2).errors[0]


def test_a_model_of_another_shape_is_refused(megatron, remote, tmp_path):
    run = megatron(**remote, model=tiny.save_model(tmp_path, intermediate_size=128)).expect(2)
    assert "intermediate_size is 128 for the trainer, but 96 for the server" in run.errors[0]


def test_only_health_is_open_and_sigterm_ends_every_process(server):
    with httpx.Client(base_url=server.url, trust_env=False) as http:
        assert http.get("/health/").json() == {"status": "ok"}
        assert http.get("/info/").status_code == 401
        assert min(http.get("/health/").elapsed.total_seconds() for _ in range(20)) < 0.03
    family = server.family
    listening = {each.laddr.ip for p in family for each in p.net_connections() if each.status == psutil.CONN_LISTEN}
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
    family[0].send_signal(signal.SIGTERM)
    assert server.process.wait(15) == 143
    psutil.wait_procs(family, 2)
    assert not list(filter(is_alive, family)) and "died" not in server.console
