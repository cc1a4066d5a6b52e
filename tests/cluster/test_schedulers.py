"""What each scheduler sets, and what the command makes of it."""

import os
import re
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml

from swift_rl.cluster import launch
from swift_rl.cluster.schedulers import leaves_gpus_idle
from swift_rl.errors import UsageError

EXAMPLES = Path(__file__).parents[2] / "examples/cluster"
MASTER = "MASTER_ADDR=127.0.0.1 MASTER_PORT=23456"
SRUN = "SLURM_STEP_NUM_NODES=2 SLURM_NODEID=1 SLURM_STEP_NUM_TASKS="


def started(variables):
    """As a node: its number, and the nodes. As a rank: its number, and its GPU. Then the ranks of the run."""
    with patch.dict(os.environ, dict(entry.split("=") for entry in variables.split()), clear=True):
        size = launch.world_size()
        assert launch.world_size() == size
        if launch.wants_torchrun():
            return f"node {launch.read_rendezvous()[2]} of {os.environ.get('NNODES', 1)}, {size} ranks"
        return f"rank {os.environ.get('RANK', 0)} on GPU {os.environ.get('LOCAL_RANK', 0)}, {size} ranks"


CASES = {
    "nothing": ("", "rank 0 on GPU 0, 1 ranks"),
    "by hand": (f"{MASTER} NNODES=2 NODE_RANK=1 NPROC_PER_NODE=8", "node 1 of 2, 16 ranks"),
    "PAI-DLC": (f"{MASTER} WORLD_SIZE=4 RANK=3 NPROC_PER_NODE=8", "node 3 of 4, 32 ranks"),
    "PAI-DLC, as ms-swift's scripts pass it on": (
        f"{MASTER} WORLD_SIZE=4 RANK=3 NNODES=4 NODE_RANK=3 NPROC_PER_NODE=8",
        "node 3 of 4, 32 ranks",
    ),
    "Kubeflow, counting ranks": (
        f"{MASTER} WORLD_SIZE=16 RANK=1 PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=8",
        "node 1 of 2, 16 ranks",
    ),
    "Kubeflow, with the user's count": (
        f"{MASTER} WORLD_SIZE=2 RANK=1 PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=auto NPROC_PER_NODE=4",
        "node 1 of 2, 8 ranks",
    ),
    "Kubeflow Trainer": (
        "PET_MASTER_ADDR=127.0.0.1 PET_NNODES=3 PET_NODE_RANK=2 PET_NPROC_PER_NODE=8",
        "node 2 of 3, 24 ranks",
    ),
    "torchrun": ("RANK=11 LOCAL_RANK=3 WORLD_SIZE=16 NPROC_PER_NODE=8 PET_NNODES=2", "rank 11 on GPU 3, 16 ranks"),
    "a launcher of single ranks": (f"{MASTER} RANK=1 WORLD_SIZE=2", "rank 1 on GPU 0, 2 ranks"),
    "srun, a task for each node": (f"{MASTER} {SRUN}2 NPROC_PER_NODE=8", "node 1 of 2, 16 ranks"),
    "srun, with a script that counts ranks": (
        f"{MASTER} {SRUN}2 NPROC_PER_NODE=8 WORLD_SIZE=16 RANK=1",
        "node 1 of 2, 16 ranks",
    ),
    "Kubeflow, elastic": (f"{MASTER} PET_NNODES=2:2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=8", "node 1 of 2, 16 ranks"),
    "srun, a task for each GPU": (f"{MASTER} {SRUN}16 SLURM_PROCID=11 SLURM_LOCALID=3", "rank 11 on GPU 3, 16 ranks"),
    "srun, binding each task to its GPU": (
        f"{MASTER} {SRUN}16 SLURM_PROCID=11 SLURM_LOCALID=3 CUDA_VISIBLE_DEVICES=3",
        "rank 11 on GPU 0, 16 ranks",
    ),
    "a batch script without srun": ("SLURM_NNODES=2 SLURM_NTASKS=16 NPROC_PER_NODE=8", "node 0 of 1, 8 ranks"),
}


@pytest.mark.parametrize("case", CASES)
def test_who_a_process_is(case, capsys):
    variables, expected = CASES[case]
    assert started(variables) == expected and not capsys.readouterr().err


def test_kubeflow_s_auto_means_every_gpu():
    with patch("torch.cuda.device_count", return_value=8):
        assert started(f"{MASTER} WORLD_SIZE=2 RANK=1 PET_NPROC_PER_NODE=auto") == "node 1 of 2, 16 ranks"


def test_tasks_that_would_not_make_one_run(capsys):
    with pytest.raises(UsageError, match="16 tasks on 2 node.*--ntasks-per-node 1"):  # noqa: RUF043
        started(f"{MASTER} {SRUN}16 NPROC_PER_NODE=8")
    assert started(f"{SRUN}2 NPROC_PER_NODE=8") == "node 0 of 1, 8 ranks"
    assert "without MASTER_ADDR each is a run of its own" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        (f"{SRUN}2 NNODES=2 NPROC_PER_NODE=8", "MASTER_ADDR must name the first node"),
        (f"{MASTER} PET_NNODES=1:4 PET_NPROC_PER_NODE=8", "PET_NNODES=1:4: a run cannot grow"),
        (f"{MASTER} NNODES=2 NODE_RANK=2", "less than NNODES=2"),
    ],
)
def test_nodes_that_could_never_meet(variables, cause):
    with pytest.raises(UsageError, match=cause):
        started(variables)


@pytest.mark.parametrize(
    ("variables", "is_idle"),
    [
        ("RANK=1 WORLD_SIZE=16", True),
        ("RANK=1 LOCAL_RANK=0 WORLD_SIZE=2 NPROC_PER_NODE=8", True),
        (f"{MASTER} {SRUN}2 SLURM_PROCID=1", True),
        (f"{MASTER} {SRUN}16 SLURM_PROCID=8", False),
        ("RANK=8 LOCAL_RANK=0 WORLD_SIZE=16", False),
        ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none", False),
        ("", False),
    ],
)
def test_idle_gpus_are_noticed(variables, is_idle):
    with patch.dict(os.environ, dict(entry.split("=") for entry in variables.split()), clear=True):
        launch.world_size()
        assert leaves_gpus_idle(8) == is_idle


def test_the_slurm_example(tmp_path):
    stand_ins = {"scontrol": "printf '127.0.0.1\\nsecond\\n'", "srun": f"export {SRUN}2; env", "megatron": ""}
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "any", "SLURM_JOB_ID": "7"}
    seen = subprocess.run(["bash", EXAMPLES / "slurm.sh"], env=env, capture_output=True, text=True, check=True).stdout
    assert started(" ".join(re.findall(r"^(?:SLURM|MASTER|NPROC)\w+=\S+$", seen, re.M))) == "node 1 of 2, 16 ranks"


def test_the_kubernetes_example():
    service, job = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    env = {entry["name"]: entry.get("value", "1") for entry in container["env"]}
    assert env["MASTER_ADDR"] == f"{job['metadata']['name']}-0.{pod['subdomain']}"
    assert pod["subdomain"] == service["metadata"]["name"]
    nodes, gpus = job["spec"]["completions"], container["resources"]["limits"]["nvidia.com/gpu"]
    assert started(" ".join(map("=".join, env.items()))) == f"node 1 of {nodes}, {nodes * gpus} ranks"
