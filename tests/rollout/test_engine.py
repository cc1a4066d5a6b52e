"""The engine on real vLLM. The tests themselves are under cases/; each file there runs in a process of its own."""

import pytest

from tests.rollout.launch import run_cases

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "cases",
    [
        "generation.py",
        "weights.py",
        "kept_cache.py",
        "media.py",
        "speculation.py",
        "bursts.py",
        "as_served.py",
        "patches.py",
        "cpu_patches.py",
    ],
)
def test_one_rank(cases, tmp_path):
    run_cases(cases, tmp_path)


def test_fused_layers(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    run_cases("fused_layers.py", tmp_path, cold=True)


@pytest.mark.parametrize("cases", ["tensor_parallel.py", "replicas.py"])
def test_two_ranks(cases, tmp_path):
    run_cases(cases, tmp_path, ranks=2)
