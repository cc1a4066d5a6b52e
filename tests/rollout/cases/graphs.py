"""Bursts and fused layers in CUDA graphs. Without a GPU, bursts.py and fused_layers.py test their other parts."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from swift_rl.config import GuardConfig, SamplingConfig, VllmConfig
from swift_rl.rollout import Engine, Request
from swift_rl.rollout.vllm.kernels import is_hopper
from tests import tiny
from tests.rollout.helpers import accepted_drafts, build, random_prompts, save_hybrid, without_stop_ids
from tests.vision import gradients, models

CONTEXT = 160
KV_BYTES_PER_TOKEN = 2 * 2 * 64 * 2 * 2
# Every token visits every expert, so that rounding cannot change its route.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
WINDOW = {"use_sliding_window": True, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {"experts": ("qwen3_moe", EXPERTS), "dense": ("qwen2", {}), "window": ("qwen2", WINDOW)}
TEMPERATURE = 0.7


@pytest.fixture(scope="module", params=[*MODELS, "hybrid"])
def engine(request, tmp_path_factory):
    # The cache holds a few sequences only, and fewer run at a time than are asked for: requests wait and are preempted.
    if request.param == "hybrid":
        model, cache = save_hybrid(tmp_path_factory.mktemp("model")), 2**24
    else:
        family, more = MODELS[request.param]
        sizes = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.05} | more
        model, cache = tiny.save_model(tmp_path_factory.mktemp("model"), family, **sizes), 1024 * KV_BYTES_PER_TOKEN
    config = VllmConfig(vllm_max_model_len=CONTEXT, vllm_max_num_seqs=16, sleep_level=0)
    guard = GuardConfig(stop_repetition=False)
    engine = Engine(model, config, guard, kv_cache_bytes=cache, policy_temperature=TEMPERATURE)
    assert bool(engine._core.fused_layers) == (request.param in ("dense", "experts") and is_hopper())
    return engine


def requests():
    rng = np.random.default_rng(0)
    prompts = [rng.integers(4, 46, length) for length in (1, 5, 15, 16, 17, 60, 100, 140, CONTEXT - 2, CONTEXT - 1)]
    return [Request(prompt, seed=seed, logprobs=seed % 3 > 0) for prompt in prompts for seed in range(6)]


def test_every_token_of_a_burst_was_sampled_in_its_own_context(engine):
    batch, steps = requests(), []
    step = engine._core.step
    engine._core.step = lambda: steps.append(outputs := step()) or outputs
    completions = engine.generate(batch, SamplingConfig(max_completion_length=70, temperature=TEMPERATURE, top_p=0.9))
    del engine._core.step
    assert max(len(output.token_ids) for outputs, _ in steps for output in outputs) == 16

    plain = tiny.load_plain(engine._core.config.model_config.model)
    for request, done in zip(batch, completions, strict=True):
        limit = min(70, CONTEXT - len(request.token_ids))
        stops = np.isin(done.token_ids, list(engine.stop_token_ids))
        assert not stops[:-1].any()
        assert done.finish_reason == ("stop" if stops[-1] else "length")
        assert len(done.token_ids) <= limit if stops[-1] else len(done.token_ids) == limit
        if request.logprobs:
            expected = tiny.plain_logprobs(
                plain, request.token_ids, done.token_ids, TEMPERATURE, engine.banned_token_ids
            )
            np.testing.assert_allclose(done.logprobs, expected.detach().cpu(), atol=0.15)


def test_a_cancelled_batch_keeps_the_tokens_that_were_under_way(engine):
    runner = engine._core._worker.model_runner
    with without_stop_ids(engine), patch.object(runner, "sample", wraps=runner.sample) as sample:
        (cut,) = engine.generate([Request([5])], SamplingConfig(max_completion_length=150), cancelled=lambda: True)
    assert (cut.finish_reason, len(cut.token_ids)) == ("timeout", sample.call_count)


@pytest.mark.parametrize("options", [{}, {"top_k": 8, "top_p": 0.9, "repetition_penalty": 1.5}])
def test_bursts_sample_what_single_steps_sample(engine, options):
    """All requests start and end together, so that both runs have batches of the same shapes, which round alike."""

    batch = [Request(prompt, seed=seed, logprobs=True) for seed, prompt in enumerate(random_prompts(range(1, 24, 2)))]
    sampling, runs = SamplingConfig(max_completion_length=40, temperature=TEMPERATURE, **options), []
    for length in (1, 16):
        engine.clear_caches()
        engine._core.bursts.scheduling.length = length
        with without_stop_ids(engine), accepted_drafts(engine) as further:
            runs.append(engine.generate(batch, sampling))
        assert max(further) == length - 1
    for singly, in_bursts in zip(*runs, strict=True):
        np.testing.assert_array_equal(in_bursts.token_ids, singly.token_ids)
        np.testing.assert_array_equal(in_bursts.logprobs, singly.logprobs)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_bursts_go_on_from_pictures(family, tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGE_MAX_TOKEN_NUM", "12")
    folder = models.save_model(tmp_path / family, family)
    engine = build(folder, GuardConfig(stop_repetition=False), vllm_max_model_len=CONTEXT, sleep_level=0)
    assert bool(engine._core.fused_layers) == is_hopper()
    samples, inputs = gradients.make_case(folder, slice(4))
    batch = [replace(Request.of(sample.prompt), logprobs=True) for sample in samples]
    with without_stop_ids(engine), accepted_drafts(engine) as further:
        completions = engine.generate(batch, SamplingConfig(max_completion_length=40, temperature=1.0))
    assert max(further) == 15

    plain = models.load_plain(folder)
    for own, done in zip(inputs, completions, strict=True):
        logits = gradients.plain_logits(plain, own, done.token_ids).detach()
        logits[:, engine.banned_token_ids] = -torch.inf
        expected = logits.log_softmax(-1)[range(40), done.token_ids.tolist()]
        assert np.abs(done.logprobs - expected.numpy()).mean() < 0.04
