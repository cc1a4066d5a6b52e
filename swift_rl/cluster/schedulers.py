"""Turns what a cluster's scheduler says about a process into the variables that users set by hand.

Afterwards RANK is set only if this process is a rank. Otherwise NPROC_PER_NODE, NNODES and NODE_RANK describe a node.
"""

import os
import sys

from swift_rl.errors import UsageError

_DEFAULT_PORT = "29500"


def read_count(name: str, default: int = 1, least: int = 1) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not text.isdecimal() or int(text) < least:
        raise UsageError(f"{name}={text} must be a whole number, {least} or more")
    return int(text)


def adopt_scheduler_variables() -> None:
    """What the user has set always wins."""
    if "LOCAL_RANK" in os.environ and "RANK" in os.environ:  # Only a launcher of ranks sets both.
        return
    _adopt_kubeflow()
    by_srun = read_count("SLURM_STEP_NUM_TASKS") > 1
    if "RANK" in os.environ:
        if not os.environ.get("NPROC_PER_NODE"):
            return
        # PAI-DLC and Kubeflow count nodes in these. Batch scripts often count ranks, so Slurm's own word is better.
        node, nodes = os.environ.pop("RANK"), os.environ.pop("WORLD_SIZE", "1")
        if not by_srun:
            _default(NODE_RANK=node, NNODES=nodes)
    if by_srun and not (os.environ.get("NNODES") and os.environ.get("NODE_RANK")):
        _adopt_srun()
    if read_count("NNODES") > 1 and read_count("SLURM_STEP_NUM_NODES") > 1 and not os.environ.get("MASTER_ADDR"):
        raise UsageError("MASTER_ADDR must name the first node: `scontrol show hostnames | head -n 1` gives it")


def _adopt_kubeflow() -> None:
    """It also sets torchrun's own variables. Its WORLD_SIZE counts ranks in some versions and nodes in others."""
    for name in ("NPROC_PER_NODE", "NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"):
        if (value := os.environ.get(f"PET_{name}")) and not os.environ.get(name):
            least, _, most = value.partition(":") if name == "NNODES" else (value, "", "")
            if most not in ("", least):
                raise UsageError(f"PET_NNODES={value}: a run cannot grow or shrink; make minReplicas equal maxReplicas")
            os.environ[name] = str(_gpus()) if value in ("auto", "gpu", "cpu") else least


def _adopt_srun() -> None:
    tasks, nodes = read_count("SLURM_STEP_NUM_TASKS"), read_count("SLURM_STEP_NUM_NODES")
    if not os.environ.get("MASTER_ADDR") and not os.environ.get("NNODES"):
        note = f"srun started {tasks} tasks, but without MASTER_ADDR each is a run of its own"
        print(f"warning: {note}", file=sys.stderr)
    elif os.environ.get("NPROC_PER_NODE") or os.environ.get("NNODES"):
        if tasks != nodes:
            raise UsageError(
                f"srun started {tasks} tasks on {nodes} node(s), and each would start NPROC_PER_NODE ranks. "
                "Give srun --ntasks-per-node 1, or unset NPROC_PER_NODE and NNODES to make each task a rank"
            )
        _default(NNODES=str(nodes), NODE_RANK=str(read_count("SLURM_NODEID", 0, 0)))
    else:
        has_own_gpu = len(os.environ.get("CUDA_VISIBLE_DEVICES", ",").split(",")) == 1  # As by --gpus-per-task 1.
        _default(
            RANK=str(read_count("SLURM_PROCID", 0, 0)),
            WORLD_SIZE=str(tasks),
            LOCAL_RANK="0" if has_own_gpu else str(read_count("SLURM_LOCALID", 0, 0)),
            LOCAL_WORLD_SIZE=str(tasks // nodes),
            MASTER_PORT=_DEFAULT_PORT,
        )


def leaves_gpus_idle(gpus: int) -> bool:
    """Whether a scheduler made this process a rank, on a node that has more GPUs than ranks."""
    if "RANK" not in os.environ or "TORCHELASTIC_RUN_ID" in os.environ or read_count("LOCAL_RANK", 0, 0):
        return False
    most = read_count("WORLD_SIZE") if "LOCAL_RANK" in os.environ else 1
    return min(most, read_count("LOCAL_WORLD_SIZE", most)) < gpus


def _default(**values: str) -> None:
    for name, value in values.items():
        os.environ[name] = os.environ.get(name) or value


def _gpus() -> int:
    import torch

    return max(1, torch.cuda.device_count())
