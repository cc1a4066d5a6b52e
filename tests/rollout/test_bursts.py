import pytest

from tests.rollout.launch import run_cases

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.usefixtures("untuned_kernels")
@pytest.mark.parametrize("model", ["hybrid", "experts", "dense", "window", "qwen2_5_vl", "qwen3_vl"])
def test_on_a_gpu(model, tmp_path):
    run_cases("graphs.py", tmp_path, cold=True, keyword=model)


def test_a_kept_cache_on_a_gpu(tmp_path):
    run_cases("kept_cache.py", tmp_path, cold=True)
