"""Each test starts one small engine, so they can share a card. With `-s`, lines that start with FOUND are the findings.

The hybrid model needs vLLM's mixture-of-experts kernels.
"""

import pytest

from tests.rollout.launch import run_cases

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def test_ngram_on_a_dense_model(tmp_path):
    run_cases("gpu.py::test_ngram_on_a_dense_model", tmp_path, cold=True)


@pytest.mark.usefixtures("untuned_kernels")
def test_hybrid_model_without_the_probe(tmp_path):
    run_cases("gpu.py::test_hybrid_model_without_the_probe", tmp_path, cold=True)


@pytest.mark.usefixtures("untuned_kernels")
def test_hybrid_model_with_the_probe(tmp_path):
    run_cases("gpu.py::test_hybrid_model_with_the_probe", tmp_path, cold=True)


def test_default_engine(tmp_path):
    run_cases("gpu.py::test_default_engine", tmp_path, cold=True)
