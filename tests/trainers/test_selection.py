"""What decides on a back end, and what the transformers one refuses or plans, before any training."""

import json
import logging
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from swift_rl.backends.packing import PackBudget, plan_packs
from swift_rl.backends.transformers.batches import plan_batches
from swift_rl.backends.transformers.model import PaddedModel
from swift_rl.config import LoraConfig, parse_args
from swift_rl.config.backends import check_backend
from swift_rl.errors import UsageError
from swift_rl.models import Adapter, Architecture, CausalModel, load_causal_model
from swift_rl.models.lora_start import LoraStart
from swift_rl.planning.causal_footprint import causal_footprint
from swift_rl.run.lora import start_lora
from swift_rl.run.selection import describe_model, settle_for_transformers
from tests.trainers import causal_models, steps


def described(folder, settings, **flags):
    (folder / "config.json").write_text(json.dumps({"num_hidden_layers": 2} | settings))
    return describe_model(steps.make_config(**flags), folder)


@pytest.mark.parametrize(
    ("settings", "flags", "kind", "has_notice"),
    [
        ({"model_type": "llama"}, {}, Architecture, False),
        ({"model_type": "llama"}, {"train_backend": "transformers"}, CausalModel, False),
        ({"model_type": "llama"}, {"deepspeed": "zero1"}, CausalModel, False),
        ({"model_type": "llama", "mlp_bias": True}, {}, CausalModel, True),
        ({"model_type": "gpt2"}, {}, CausalModel, True),
        ({"model_type": "mistral"}, {"freeze_parameters": ("model.layers.0.self_attn",)}, Architecture, False),
        ({"model_type": "mistral"}, {"freeze_parameters": ("model.layers.0.self_attn.q_proj",)}, CausalModel, True),
    ],
)
def test_megatron_comes_first(tmp_path, caplog, settings, flags, kind, has_notice):
    with caplog.at_level(logging.INFO, "swift_rl"):
        assert isinstance(described(tmp_path, settings, **flags), kind)
    assert ("--train_backend transformers" in caplog.text) == has_notice


@pytest.mark.parametrize(
    ("saved", "flags", "kind"),
    [
        ("transformers", {}, CausalModel),
        ("transformers", {"train_backend": "megatron"}, Architecture),
        ("transformers", {"tensor_model_parallel_size": 2}, Architecture),
        (None, {}, Architecture),
    ],
)
def test_a_resumed_run_keeps_its_back_end_unless_the_flags_need_the_other(tmp_path, saved, flags, kind):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral", "num_hidden_layers": 2}))
    (tmp_path / "args.json").write_text(json.dumps({"train_backend": saved}))
    assert isinstance(describe_model(steps.make_config(**flags), tmp_path, resumed=tmp_path), kind)


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        ({"model_type": "gpt2"}, {"train_backend": "megatron"}, "gpt2"),
        ({"model_type": "gpt2"}, {"tensor_model_parallel_size": 2}, "only data parallelism"),
        ({"model_type": "gpt2"}, {"context_parallel_size": 2}, "only data parallelism"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "awq"}}, {}, "quantised"),
        ({"model_type": "llama", "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, {}, "dynamic RoPE"),
        ({"model_type": "gpt2"}, {"moe_aux_loss_coeff": (0.1,)}, "no balancing loss"),
        ({"model_type": "gpt2"}, {"router_replay_mode": "R2"}, "cannot replay"),
        ({"model_type": "phi4_multimodal"}, {}, "apart from its towers"),
        ({"model_type": "t5"}, {}, "not a causal"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, {}, "not a causal"),
        ({"model_type": "unheard_of"}, {}, "unheard_of"),
    ],
)
def test_refusals(tmp_path, settings, flags, message):
    with pytest.raises(UsageError, match=message) as refusal:
        described(tmp_path, settings, **flags)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (None, {}, "zero1, zero2, zero3 or a JSON file"),
        ("{", {}, "not valid JSON"),
        ("[]", {}, "stage of 1, 2 or 3"),
        ('{"zero_optimization": {"stage": 0}}', {}, "stage of 1, 2 or 3"),
        (None, {"train_backend": "megatron"}, "needs --train_backend transformers"),
        (None, {"pipeline_model_parallel_size": 2}, "only data parallelism"),
        ('{"zero_optimization": {"stage": 2}}', {}, "not installed"),
    ],
)
def test_deepspeed_is_checked_before_launch(tmp_path, monkeypatch, text, flags, message):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    if text:
        (tmp_path / "zero.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        check_backend(steps.make_config(deepspeed=str(tmp_path / "zero.json"), **flags))


@pytest.mark.parametrize("stage", [None, "zero2"])
def test_offload_flags_work_or_get_a_notice(caplog, stage):
    config = steps.make_config(deepspeed=stage, offload_model=True, optimizer_cpu_offload=True)
    with caplog.at_level(logging.INFO, "swift_rl"):
        settled = settle_for_transformers(config)
    assert "--optimizer_cpu_offload: not used" in caplog.text
    assert settled.vllm.offload_model == ("--offload_model: not used" not in caplog.text) == (stage is None)


@pytest.mark.parametrize("flags", ["", "--share_prompts true", "--no_use_distributed_optimizer"])
def test_a_flag_that_is_on_by_default_gets_a_notice_only_if_it_is_given(caplog, flags):
    with caplog.at_level(logging.INFO, "swift_rl"):
        settle_for_transformers(parse_args(f"--rlhf_type grpo --model m {flags}".split()))
    for name in ("share_prompts", "use_distributed_optimizer"):
        assert (f"--{name}: not used" in caplog.text) == (name in flags)


def test_experts_that_peft_could_not_load_take_no_adapter(tmp_path, caplog):
    model = described(tmp_path, {"model_type": "gpt_oss"}, train_backend="transformers")
    lora = start_lora(steps.make_config(tuner_type="lora"), model, tmp_path, tmp_path, "")
    assert lora.adapter.targets == ("q_proj", "k_proj", "v_proj", "o_proj")
    assert "the experts of gpt_oss take no adapter" in caplog.text


def test_lora_needs_no_second_model_and_only_its_own_state(tmp_path):
    model = described(tmp_path, {"model_type": "gpt2"})
    adapter = Adapter.new(LoraConfig(), model)
    size = causal_footprint(steps.make_config(beta=0.04), model, 2, 1, 200, LoraStart(adapter))
    count = 2 * 8 * 768 * (4 + 2 + 5 + 5)
    assert (size.weights, size.gradients, size.optimizer) == (
        2 * (model.parameter_count + count),
        4 * count,
        12 * count,
    )


@pytest.mark.parametrize(
    ("tensor", "message"),
    [(None, "has no tensor"), (torch.zeros(3), "has the shape"), (torch.zeros(64, dtype=torch.int8), "quantised")],
)
def test_no_weight_is_made_up(tmp_path, tensor, message):
    file = causal_models.save_model(tmp_path, "gpt2") / "model.safetensors"
    tensors = load_file(file) | {"ln_f.weight": tensor}
    save_file({name: value.clone() for name, value in tensors.items() if value is not None}, file, {"format": "pt"})
    with pytest.raises(UsageError, match=message):
        PaddedModel(load_causal_model(tmp_path), tmp_path, torch.float32, 1.0, ())


@pytest.mark.parametrize("seed", range(12))
def test_each_sample_gets_a_row_of_its_own(seed):
    samples, tokens = steps.make_samples(seed), (1, 25, 60)[seed % 3]
    indices = [index for index, sample in enumerate(samples) if len(sample.completion.token_ids)]
    batches = plan_batches(plan_packs(samples, indices, PackBudget(tokens, share_prompts=seed % 2 == 0)), tokens)
    assert sorted(index for batch in batches for index in batch.samples) == indices
    for batch in batches:
        assert batch.token_ids.size <= tokens or len(batch.samples) == 1
        places = []
        for row, sample in enumerate(samples[index] for index in batch.samples):
            sequence = [*sample.prompt.token_ids, *sample.completion.token_ids[:-1]]
            assert list(batch.token_ids[row, : len(sequence)]) == sequence
            places += [(row, column) for column in range(len(sample.prompt.token_ids) - 1, len(sequence))]
        assert [divmod(place, batch.token_ids.shape[1]) for place in batch.predictors] == places
        assert list(batch.targets) == list(np.concatenate([samples[i].completion.token_ids for i in batch.samples]))


@pytest.mark.parametrize("kind", causal_models.SETTINGS)
def test_the_memory_plan_covers_what_a_pass_keeps(tmp_path, kind):
    description = load_causal_model(causal_models.save_model(tmp_path, kind))
    model = PaddedModel(description, tmp_path, torch.float32, 1.0, ())
    samples = steps.make_samples(longest=100)
    (batch,) = plan_batches(plan_packs(samples, [1], PackBudget(1)), 1)
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(batch, torch.device("cpu"))
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    per_token = sum(storage.nbytes() for key, storage in kept.items() if key not in weights) / batch.token_ids.size
    planned = causal_footprint(steps.make_config(), description, 4, 1, context=200).activations_per_token
    assert per_token < planned < 8 * per_token


@pytest.mark.parametrize(("kind", "key_heads"), [("gpt2", 4), ("gemma3_text", 2)])
def test_the_kv_cache_follows_the_heads_that_the_model_has(tmp_path, kind, key_heads):
    description = load_causal_model(causal_models.save_model(tmp_path, kind))
    assert causal_footprint(steps.make_config(), description, 4, 1, 200).kv_per_token == 2 * key_heads * 16 * 2 * 4


def test_a_missing_expert_is_refused(tmp_path):
    file = causal_models.save_model(tmp_path, "qwen3_next") / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(file).items() if "experts.3.up_proj" not in name}
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(UsageError, match="cannot load"):
        PaddedModel(load_causal_model(tmp_path), tmp_path, torch.float32, 1.0, ())


def test_a_reward_model_is_no_language_model(tmp_path):
    settings = {"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]}
    with pytest.raises(UsageError, match="scores text and cannot write it"):
        described(tmp_path, settings)
    assert described(tmp_path, settings, rlhf_type="rm").is_reward_model
