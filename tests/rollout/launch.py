"""Runs the tests under cases/ in processes of their own, since vLLM takes over the one that it starts in."""

import os

from tests import warm


def run_cases(target, folder, ranks=1, cold=False, keyword=""):
    """Runs pytest on `cases/TARGET` in each rank, prints what they print, and fails unless all of them pass.

    Only a cold process can use a GPU, or Triton's interpreter.
    """
    shared = {"PYTHONPATH": os.pathsep.join(filter(None, [str(warm.ROOT), os.getenv("PYTHONPATH")]))}
    if ranks > 1:
        shared |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "CASES_STORE": folder / "store"}
    envs = [
        shared
        | {"PYTEST_ADDOPTS": f"--basetemp={folder / str(rank)}"}
        | ({"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {})
        for rank in range(ranks)
    ]
    options = ["-rP", "--durations=5", f"-k={keyword}", *(["-x"] if ranks > 1 else [])]
    print(warm.run([*warm.PYTEST, f"tests/rollout/cases/{target}", *options], envs, cold=cold))
