"""A KV cache that outlasts a sync, against transformers with a cache that the earlier weights wrote."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from swift_rl.config import GuardConfig
from swift_rl.rollout import Request
from tests import tiny
from tests.rollout.helpers import build, greedy, random_prompts, weights, without_stop_ids
from tests.vision import gradients, models

(PROMPT,), BLOCK, PAUSE, CAP = random_prompts([40]), 32, 35, 60
KEPT = (len(PROMPT) + PAUSE - 1) // BLOCK * BLOCK
CLOSE = 0.05 if torch.cuda.is_available() else 1e-4
SIZES = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.05}


def keeping(folder, **engine_kwargs):
    guard, engine_kwargs = GuardConfig(stop_repetition=False), {"block_size": BLOCK} | engine_kwargs
    return build(folder, guard, keep_paused_kv_cache=True, engine_kwargs=engine_kwargs, vllm_max_model_len=256)


def generate(engine, request, cap=CAP):
    with without_stop_ids(engine):
        return engine.generate([replace(request, logprobs=True)], greedy(cap))[0]


def pause(engine, request, folder, version):
    """Under the weights of this folder. Returns the request that goes on."""
    engine.weights_version = None
    engine.sync(weights(folder), version)
    return replace(request, resumed=generate(engine, request, PAUSE), began_under=version)


@torch.no_grad()
def gap(engine, request, folders, kept):
    """Of the new tokens, if the first of `folders` computed `kept` tokens' keys and values, and the second the rest."""
    done, (earlier, later) = generate(engine, request), map(tiny.load_plain, folders)
    tokens = torch.tensor([[*PROMPT, *done.token_ids.tolist()]])
    cache = earlier(tokens[:, :kept], use_cache=True).cache if kept else None
    logits = later(tokens[:, kept:-1], cache=cache).logits[0]
    logits[:, engine.banned_token_ids] = -torch.inf
    expected = logits.log_softmax(-1).gather(1, tokens[0, kept + 1 :, None])[:, 0].numpy()
    new = CAP - PAUSE * bool(request.resumed)
    return np.abs(done.logprobs[-new:] - expected[-new:]).mean()


def test_routes_go_on_from_a_kept_cache(tmp_path):
    """First, because only the first engine of a process makes the group that experts need."""
    first, second = (tiny.save_model(tmp_path / str(seed), "qwen3_moe", seed=seed, **SIZES) for seed in range(2))
    engine = keeping(first, enable_return_routed_experts=True)
    paused = pause(engine, Request(PROMPT), first, 0)
    engine.sync(weights(second), 1)
    done, earlier = generate(engine, paused), paused.resumed.routes
    np.testing.assert_array_equal(done.routes[: len(earlier)], earlier)
    assert len(done.routes) == len(PROMPT) + CAP - 1


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [tiny.save_model(tmp_path_factory.mktemp("model"), seed=seed, **SIZES) for seed in range(2)]


@pytest.fixture(scope="module")
def engine(folders):
    return keeping(folders[0])


def test_only_a_paused_request_reads_what_earlier_weights_wrote(engine, folders):
    paused = pause(engine, Request(PROMPT), folders[0], 3)
    engine.sync(weights(folders[1]), 4)
    assert gap(engine, paused, folders, KEPT) < CLOSE < gap(engine, paused, folders, 0) / 2
    assert gap(engine, Request(PROMPT), folders, 0) < CLOSE
    assert gap(engine, replace(paused, began_under=None), folders, 0) < CLOSE


@pytest.mark.parametrize(("version", "sleep_level"), [(3, 0), (2, 0), (4, 1), (4, 2)])
def test_nothing_is_kept_by_a_second_sync_a_rollback_or_sleep(engine, folders, version, sleep_level):
    paused = pause(engine, Request(PROMPT), folders[0], 3)
    engine.sleep(sleep_level)
    engine.sync(weights(folders[1]), version)
    engine.wake()
    assert gap(engine, paused, folders, 0) < CLOSE


def test_a_request_from_before_a_rollback_leaves_nothing_for_its_version(engine, folders):
    generate(engine, replace(pause(engine, Request(PROMPT), folders[0], 3), began_under=4))
    engine.sync(weights(folders[1]), 4)
    assert gap(engine, Request(PROMPT), folders, 0) < CLOSE


def test_pictures_are_encoded_anew_and_keep_their_positions(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGE_MAX_TOKEN_NUM", "12")
    first, second = (models.save_model(tmp_path / str(seed), "qwen2_5_vl", seed=seed) for seed in range(2))
    engine, ((sample, *_), (inputs, *_)) = keeping(first), gradients.make_case(first, slice(1))
    paused = pause(engine, Request.of(sample.prompt), first, 0)
    for version, (folder, request) in enumerate([(first, paused), (second, Request.of(sample.prompt))], 1):
        engine.sync(weights(folder), version)
        done = generate(engine, request)
        logits = gradients.plain_logits(models.load_plain(folder), inputs, done.token_ids).detach()
        logits[:, engine.banned_token_ids] = -torch.inf
        assert (
            np.abs(done.logprobs - logits.log_softmax(-1)[range(CAP), done.token_ids.tolist()].numpy()).mean() < CLOSE
        )
