"""The runner's part of a burst needs CUDA graphs, so a GPU. cases/bursts.py tests the scheduler's part."""

import numpy as np
import pytest

from swift_rl.config import GuardConfig, SamplingConfig, VllmConfig
from tests import tiny

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

CONTEXT = 160
KV_BYTES_PER_TOKEN = 2 * 2 * 64 * 2 * 2


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    from swift_rl.rollout import Engine

    model = tiny.save_model(tmp_path_factory.mktemp("model"), hidden_size=256, head_dim=64, initializer_range=0.05)
    # The cache holds a few sequences only, and fewer run at a time than are asked for: requests wait and are preempted.
    config = VllmConfig(vllm_max_model_len=CONTEXT, vllm_max_num_seqs=16, sleep_level=0)
    return Engine(model, config, GuardConfig(stop_repetition=False), kv_cache_bytes=1024 * KV_BYTES_PER_TOKEN)


def requests():
    from swift_rl.rollout import Request

    rng = np.random.default_rng(0)
    prompts = [rng.integers(4, 46, length) for length in (1, 5, 15, 16, 17, 60, 100, 140, CONTEXT - 2, CONTEXT - 1)]
    return [Request(prompt, seed=seed, logprobs=seed % 3 > 0) for prompt in prompts for seed in range(6)]


def test_every_token_of_a_burst_was_sampled_in_its_own_context(engine):
    batch, steps = requests(), []
    step = engine._core.step
    engine._core.step = lambda: steps.append(outputs := step()) or outputs
    completions = engine.generate(batch, SamplingConfig(max_completion_length=70, temperature=1.0))
    del engine._core.step
    assert max(len(output.new_token_ids) for outputs, _ in steps for output in outputs) == 16

    plain = tiny.load_plain(engine._core.config.model_config.model).cuda()
    for request, done in zip(batch, completions, strict=True):
        limit = min(70, CONTEXT - len(request.token_ids))
        stops = np.isin(done.token_ids, list(engine.stop_token_ids))
        assert not stops[:-1].any()
        assert done.finish_reason == ("stop" if stops[-1] else "length")
        assert len(done.token_ids) <= limit if stops[-1] else len(done.token_ids) == limit
        if request.logprobs:
            expected = tiny.plain_logprobs(plain, request.token_ids, done.token_ids, banned=engine.banned_token_ids)
            np.testing.assert_allclose(done.logprobs, expected.detach().cpu(), atol=0.1)


@pytest.mark.parametrize("options", [{}, {"top_k": 8, "top_p": 0.9, "repetition_penalty": 1.5}])
def test_bursts_sample_what_single_steps_sample(engine, options):
    sampling = SamplingConfig(max_completion_length=40, temperature=0.7, **options)
    in_bursts = engine.generate(requests(), sampling)
    engine._core.bursts.scheduling.length = 1
    singly = engine.generate(requests(), sampling)
    engine._core.bursts.scheduling.length = 16
    # Batches of another shape round differently, which now and then flips a close draw.
    same = [np.array_equal(one.token_ids, other.token_ids) for one, other in zip(in_bursts, singly, strict=True)]
    print("FOUND equal completions:", sum(same), "of", len(same))
    assert np.mean(same) > 0.75
