"""The command under each scheduler's variables, with every "node" on this machine, and SIGTERM during start-up."""

import json
import os
import signal
import socket
import time

import pytest

from tests import warm
from tests.command.conftest import dataset, megatron, model  # noqa: F401
from tests.command.runs import PLUGINS

pytestmark = pytest.mark.slow


@pytest.fixture
def command(model, dataset, tmp_path):  # noqa: F811
    flags = f"--model {model} --dataset {dataset} --external_plugins {PLUGINS / 'rewards_3x.py'} --reward_funcs format"
    flags += f" --output_dir {tmp_path} --add_version false --global_batch_size 8 --num_generations 2 --train_iters 1"
    return ["swift_rl", "rlhf", "--rlhf_type", "grpo", *flags.split(), "--max_completion_length", "4"]


def meeting():
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": warm.free_port(), "VLLM_HOST_IP": "127.0.0.1"} | {
        "GLOO_SOCKET_IFNAME": "lo"
    }


SCHEDULERS = {
    "a RANK for each node": (4, lambda n: {"RANK": n, "WORLD_SIZE": 2, "NPROC_PER_NODE": 2}),
    "srun": (2, lambda n: {"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": n, "SLURM_LOCALID": n}),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_two_processes_of_a_scheduler_make_one_run(command, tmp_path, scheduler):
    (ranks, variables), common = SCHEDULERS[scheduler], meeting()
    console = warm.run(command, [common | variables(n) for n in range(2)])
    assert console.count(f"on {ranks} x CPU") == 1 and len(list(tmp_path.glob("logs/rank*.log"))) == ranks
    files = json.loads((tmp_path / "checkpoint-1/swift_rl_checkpoint.json").read_text())["files"]
    assert sum(name.endswith(".distcp") for name in files) == ranks


def test_under_torchrun_a_script_s_own_count_starts_no_more_ranks(command):
    torchrun = ["torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    console = warm.run([*torchrun, f"--master_port={warm.free_port()}", "-m", *command], [{"NPROC_PER_NODE": 2}])
    assert console.count("on 2 x CPU") == 1


@pytest.mark.parametrize("ranks", [None, 2])
def test_sigterm_while_the_main_thread_is_in_c_code(megatron, ranks):  # noqa: F811
    run = megatron(faults="terminate_in_start_up", ranks=ranks).expect(143)
    assert run.console.count("Stopped by SIGTERM during start-up") == 1 and not run.saved_steps
    assert "Traceback" not in run.console and "died" not in run.console


@pytest.mark.parametrize("evicted", [0, 1])
def test_sigterm_to_one_node_during_start_up_is_no_crash_of_the_other(command, tmp_path, evicted):
    (tmp_path / "slow.py").write_text(f"import os, time\nopen('{tmp_path}/' + os.environ['RANK'], 'w')\ntime.sleep(60)")
    command[command.index("--external_plugins") + 1] = str(tmp_path / "slow.py")
    common = meeting() | {"NNODES": 2, "NPROC_PER_NODE": 1}
    with (tmp_path / "console").open("w") as console:
        nodes = [warm.start(command, console.fileno(), common | {"NODE_RANK": node}) for node in range(2)]
    deadline = time.monotonic() + 120
    while not all((tmp_path / rank).exists() for rank in "01") and time.monotonic() < deadline:
        time.sleep(0.1)
    os.kill(nodes[evicted].pid, signal.SIGTERM)
    assert [node.wait(20) for node in nodes] == [143, 143]
    assert "SIGTERM during start-up" in (said := (tmp_path / "console").read_text()) and "Watchdog" not in said


def test_a_port_in_use_is_named(command, tmp_path):
    common = meeting() | {"NNODES": 2, "NODE_RANK": 0}
    with socket.create_server(("127.0.0.1", int(common["MASTER_PORT"]))), (tmp_path / "console").open("w") as console:
        assert warm.start(command, console.fileno(), common).wait(60) == 2
    assert "cannot meet at MASTER_ADDR" in (said := (tmp_path / "console").read_text()) and "Traceback" not in said


def test_sigterm_while_a_node_waits_for_the_others(command, tmp_path):
    with (tmp_path / "console").open("w") as console:
        launcher = warm.start(command, console.fileno(), meeting() | {"NNODES": 2, "NODE_RANK": 1})
    time.sleep(4)
    os.kill(launcher.pid, signal.SIGTERM)
    assert launcher.wait(10) == 143 and "Stopped by SIGTERM during start-up" in (tmp_path / "console").read_text()
