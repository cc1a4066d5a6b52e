from dataclasses import replace
from itertools import product

import pytest

from swift_rl.config import LoraConfig
from swift_rl.models import Adapter
from swift_rl.models.lora_start import LoraStart
from swift_rl.planning.footprint import GIB, Footprint
from swift_rl.planning.memory import plan_memory
from tests.models.shapes import QWEN2_5_1_5B, QWEN2_5_3B, QWEN2_5_7B, architecture_of
from tests.trainers.steps import make_config

FREE_BYTES = 78 * GIB
"""Of an 80 GB card."""


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return architecture_of(tmp_path_factory.mktemp("1.5b"), QWEN2_5_1_5B)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return architecture_of(tmp_path_factory.mktemp("3b"), QWEN2_5_3B)


def plan(architecture, *, context=1024, free=FREE_BYTES, ranks=1, lora=None, **flags):
    config = make_config(**{"beta": 0.0, "global_batch_size": 256} | flags)
    size = Footprint.of(config, architecture, 2, ranks, lora)
    tokens = config.batch.generation_batch_size * context // ranks
    return size, plan_memory(config, size, device_bytes=free, rollout_tokens=tokens, context_length=context)


def settings(chosen):
    return chosen.sleep_level, chosen.offload_model, chosen.offload_optimizer


def test_the_footprint_of_a_worked_case(small):
    size, _ = plan(small)
    parameters = 1_543_569_408
    assert (size.weights, size.gradients, size.optimizer) == (2 * parameters, 4 * parameters, 12 * parameters)
    assert size.kv_per_token == 28 * 2 * 2 * 128 * 2  # Layers, key and value, heads, width, bytes.
    assert plan(small, beta=0.04)[0].weights == 4 * parameters
    assert plan(small, ranks=4)[0].optimizer == 3 * parameters
    assert plan(small, ranks=4, use_distributed_optimizer=False)[0].optimizer == 12 * parameters
    assert plan(small, use_precision_aware_optimizer=True)[0].optimizer == 10 * parameters
    assert plan(small, use_precision_aware_optimizer=True, exp_avg_dtype="bf16")[0].optimizer == 8 * parameters
    assert plan(small, optimizer_cpu_offload=True)[0].optimizer == 0


def test_logits_are_kept_only_in_memory_that_full_packs_leave(small):
    size, roomy = plan(small, free=138 * GIB)
    assert roomy.kept_logit_chunks == 5  # 16,384 tokens have 4.6 GiB of them.
    without = plan_memory(
        make_config(beta=0.0, global_batch_size=256),
        replace(size, logits_per_token=0),
        device_bytes=138 * GIB,
        rollout_tokens=256 * 1024,
        context_length=1024,
    )
    given_up = (without.recompute_above - roomy.recompute_above) * size.activations_per_token
    assert without.kept_logit_chunks == 1 and given_up == pytest.approx(4 * GIB, rel=0.001)
    for free in range(30, 90):
        _, chosen = plan(small, free=free * GIB)
        assert chosen.kept_logit_chunks == 1 or chosen.recompute_above > chosen.pack.tokens == 16384
    assert plan(small, free=60 * GIB)[1].kept_logit_chunks == 1


def test_a_sync_of_small_tensors_needs_room_for_its_buckets(tmp_path):
    narrow = architecture_of(tmp_path, QWEN2_5_1_5B | {"vocab_size": 1024, "intermediate_size": 1024})
    assert plan(narrow)[0].in_transit == 3 * sum(narrow.layer_parameter_counts[0]) * 2 < GIB // 4
    assert plan(narrow, ranks=2, tensor_model_parallel_size=2)[0].in_transit == GIB // 4


def test_a_7b_model_fits_with_lora(tmp_path):
    architecture = architecture_of(tmp_path, QWEN2_5_7B)
    adapter = Adapter.new(LoraConfig(), architecture)
    size, chosen = plan(architecture, lora=LoraStart(adapter), beta=0.04)
    base, trained = architecture.parameter_count, 20_185_088
    assert (size.weights, size.gradients, size.optimizer) == (2 * (base + trained), 4 * trained, 12 * trained)
    assert settings(chosen) == (2, False, False)
    assert chosen.kv_cache_bytes == 256 * 1024 * size.kv_per_token and chosen.pack.tokens >= 8192
    assert size.weights + size.engine_weights + chosen.kv_cache_bytes < FREE_BYTES
    assert size.weights + chosen.pack.tokens * size.activations_per_token < FREE_BYTES
    assert plan(architecture, lora=LoraStart(adapter, has_reference_model=True))[0].weights == size.weights + 2 * base


def test_a_1_5b_model_stays_resident_with_full_packs(small):
    size, chosen = plan(small)
    assert settings(chosen) == (0, False, False)
    assert chosen.kv_cache_bytes == 256 * 1024 * size.kv_per_token
    assert 8192 <= chosen.pack.tokens <= chosen.recompute_above


def test_only_an_ample_cache_gives_up_to_half_of_its_worst_case_to_full_packs(small):
    def gib_and_pack(free, context=16384, **flags):
        _, chosen = plan(small, context=context, free=free * GIB, **flags)
        assert chosen.sleep_level == 0
        return chosen.kv_cache_bytes / GIB, chosen.pack.tokens

    assert gib_and_pack(200) == (112, 16384)
    gib, tokens = gib_and_pack(150)
    assert 56 < gib < 112 and tokens >= 16383
    gib, tokens = gib_and_pack(120)
    assert gib == 56 and 8192 < tokens < 16000
    assert gib_and_pack(120, max_tokens_per_pack=4096)[0] > 60
    gib, tokens = gib_and_pack(90, context=4096)
    assert gib == 28 and tokens < 16000


def test_a_3b_model_with_long_sequences_sleeps_and_recomputes_them(large):
    size, chosen = plan(large, context=8192, global_batch_size=64)
    assert settings(chosen) == (2, False, False)
    assert chosen.kv_cache_bytes == 64 * 8192 * size.kv_per_token
    assert 4096 < chosen.pack.tokens <= chosen.recompute_above < 8192


def test_both_phases_fit_the_card(small, large):
    for architecture, context, batch, beta in product((small, large), (512, 8192), (16, 256, 4096), (0.0, 0.04)):
        size, chosen = plan(architecture, context=context, global_batch_size=batch, beta=beta)
        engine = size.engine_weights + chosen.kv_cache_bytes
        weights, optimizer = size.weights * (not chosen.offload_model), size.optimizer * (not chosen.offload_optimizer)
        trainer = size.weights + size.gradients + size.optimizer + size.output_layer
        trainer += chosen.pack.tokens * size.activations_per_token
        assert engine + weights + optimizer < FREE_BYTES
        assert trainer + engine * (chosen.sleep_level == 0) < FREE_BYTES
        assert chosen.kv_cache_bytes >= context * size.kv_per_token


@pytest.mark.parametrize("free", [FREE_BYTES, 24 * GIB, None])
def test_the_users_flags_always_win(large, free):
    for given in product((None, 0, 1, 2), (None, False, True), (None, False, True)):
        flags = dict(zip(("sleep_level", "offload_model", "offload_optimizer"), given, strict=True))
        _, chosen = plan(large, free=free, max_tokens_per_pack=77, share_prompts=False, **flags)
        assert all(flag in (None, value) for flag, value in zip(given, settings(chosen), strict=True))
        assert (chosen.pack.tokens, chosen.pack.share_prompts) == (77, False)


def test_a_given_share_sizes_the_cache_and_the_trainer_makes_room(small):
    modest, greedy = (plan(small, vllm_gpu_memory_utilization=share)[1] for share in (0.2, 0.9))
    assert modest.kv_cache_bytes is greedy.kv_cache_bytes is None
    assert settings(modest) == (0, False, False)
    assert settings(greedy) == (2, False, True)


def test_the_trainers_memory_does_not_depend_on_the_batch(large):
    plans = [plan(large, global_batch_size=batch, sleep_level=2) for batch in (16, 256, 2560)]
    trainers = {(replace(size, engine_workspace=0), chosen.pack, chosen.recompute_above) for size, chosen in plans}
    assert len(trainers) == 1
