"""Each family through the whole command. Qwen3.5's runs on a CPU are those of its example scripts."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from swift_rl.data.tokenizer import load_tokenizer
from swift_rl.models import load_architecture
from tests import tiny, warm
from tests.families import checks, models, moonshot

pytestmark = pytest.mark.slow


def assert_trains(model, kind, largest_gap, cold=False):
    task = tiny.save_task((folder := model.parent) / "task")
    flags = f"""
        --rlhf_type grpo --model {model} --dataset {task}/train.jsonl --external_plugins {task}/plugin.py
        --reward_funcs digits --global_batch_size 16 --max_completion_length 8 --lr 1e-3 --lr_decay_style constant
        --logging_steps 1 --output_dir {folder}/out --add_version false --train_iters 3 --sleep_level 2
        --train_backend megatron --router_replay_mode {"R3" if kind in models.WITH_EXPERTS else "disabled"}"""
    warm.rlhf(flags.split(), cold=cold)
    lines = map(json.loads, (folder / "out" / "logging.jsonl").read_text().splitlines())
    steps = [line for line in lines if "grad_norm" in line]
    assert len(steps) == 3
    for step in steps:
        assert step["grad_norm"] > 0 and step["guard/logprob_gap"] < largest_gap and step["guard/resyncs"] == 0
    start, end = checks.stored(model), checks.stored(folder / "out" / "checkpoint-3")
    assert start.keys() == end.keys()
    assert all(torch.equal(start[name], end[name]) for name in load_architecture(model).unused_weights(model))


@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss"])
def test_on_a_cpu(tmp_path, kind):
    assert_trains(models.save_model(tmp_path / kind, kind), kind, 1e-4)


def test_moonlight_with_its_published_kind_of_tokenizer(tmp_path):
    sizes = {"vocab_size": moonshot.VOCAB_SIZE, "eos_token_id": moonshot.WORDS + 2}
    reference = moonshot.save_tokenizer(model := models.save_model(tmp_path / "model", "moonlight", **sizes))
    moonshot.assert_tokenises_like(reference, load_tokenizer(model))
    assert_trains(model, "moonlight", 1e-4)
    saved = AutoTokenizer.from_pretrained(tmp_path / "out" / "checkpoint-3", trust_remote_code=False)
    moonshot.assert_tokenises_like(reference, saved)
    moonshot.assert_tokenises_like(reference, load_tokenizer(tmp_path / "out" / "checkpoint-3"))


@pytest.mark.gpu
@pytest.mark.usefixtures("untuned_kernels")
@pytest.mark.parametrize("kind", models.SETTINGS)
def test_on_a_gpu(tmp_path, kind):
    model = models.save_model(tmp_path / kind, kind, initializer_range=0.04, **models.published_widths(kind))
    assert_trains(model, kind, 0.15, cold=True)
