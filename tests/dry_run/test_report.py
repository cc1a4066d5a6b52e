"""Dry runs of a tiny model, in this process."""

import json
import logging
import os
import re
import shlex
import shutil
import sys
from unittest.mock import Mock, patch

import pytest

from swift_rl.cli import main
from swift_rl.cluster.watchdog import Watchdog
from swift_rl.config import parse_args
from swift_rl.conversations import tools
from swift_rl.dry_run import dry_run
from swift_rl.errors import SwiftRLError
from tests import tiny

PLUGIN = """
from swift_rl.conversations import tools
from swift_rl.rewards import orms


def in_groups(completions, solution):
    assert len(completions) % 4 == 0
    return [len(text) if right in text else None for text, right in zip(completions, solution)]


orms.update(in_groups=in_groups, silent=lambda completions: [None] * len(completions), broken=lambda completions: 1 / 0)
tools["shout"] = lambda text: text.upper()
orms["tips"] = lambda completions, rollout_infos: [infos["tips"] for infos in rollout_infos]
orms["needs_label"] = lambda completions, label: []
"""
USUAL = "--rlhf_type grpo --model model --dataset rows.jsonl --reward_funcs format --external_plugins tried.py"
TEMPLATE_TOKENS = 19
"""<|im_start|>, `user` and a line break; <|im_end|> and one; <|im_start|>, `assistant` and one."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    tiny.save_model(folder / "model")
    shutil.copytree(folder / "model", folder / "damaged")
    (folder / "damaged/model.safetensors").write_bytes(b"cut short")
    rows = [{"query": "a" * length, "solution": "7"} for length in range(1, 41)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + "[]\n")
    (folder / "tried.py").write_text(PLUGIN)
    return folder


@pytest.fixture
def report(folder, monkeypatch, capsys):
    """Leaves the process as it found it."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    logger = logging.getLogger("swift_rl")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    level, watchdog = logger.level, Watchdog(0, 0, [sys.stderr])

    def run(flags="", ranks=1, status=0):
        assert dry_run(parse_args(shlex.split(f"{USUAL} {flags}")), watchdog, ranks) == status
        return re.sub(" +", " ", capsys.readouterr().out)

    with patch.dict(os.environ), patch.dict("swift_rl.rewards.orms"), patch.dict(tools):
        os.environ.pop("RANK", None)
        yield run
    sys.modules.pop("tried", None)
    watchdog.stop()
    logger.setLevel(level)


def test_lengths_and_lost_rows(report):
    limit = TEMPLATE_TOKENS + 30
    text = report(
        f"--max_length {limit} --truncation_strategy delete --vllm_max_model_len 52 --max_completion_length 8"
    )
    assert "all 40 rows" in text and "Dropped 1 of 41 rows" in text
    assert re.search(rf"shortest {TEMPLATE_TOKENS + 1}, median 3[45], .* longest {limit}\n", text)
    assert f"over {limit} tokens: none cut, 10 (25.0%) dropped" in text
    assert "5 (12.5%) leave less than --max_completion_length 8 in the context of 52" in text
    assert "10 (25.0%) cut, none dropped" in report(f"--max_length {limit}")


@pytest.mark.parametrize(("row", "tokens"), [("b" * 3000, 3000), ("<|endoftext|>" * 9000, 9000)], ids=["short", "long"])
def test_without_a_limit_the_context_is_sized_by_the_longest_row(report, folder, row, tokens):
    """It is far behind the prompts that are measured."""
    shutil.copytree(folder / "model", folder / "roomy", dirs_exist_ok=True)
    settings = json.loads((path := folder / "roomy/config.json").read_text())
    path.write_text(json.dumps(settings | {"max_position_embeddings": 262144}))
    rows = [{"query": text} for text in ["a"] * 200 + [row]]
    (folder / "uneven.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    text = report("--model roomy --dataset uneven.jsonl --dataset_shuffle false --max_completion_length 100")
    context = int(re.search(r"Context ([\d,]+) tokens", text)[1].replace(",", ""))
    assert tokens + 100 + TEMPLATE_TOKENS <= context < tokens + 5000


def test_a_node_s_host_memory_decides_too(report, monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", "8")
    assert "Peak 48.0\n Left of 64.0 16.0" in report("--node_memory_gb 64", ranks=8)
    assert "a node needs 48 GiB of host memory and has 40" in report("--node_memory_gb 40", ranks=8, status=1)


def test_the_prompt_is_shown_as_it_is_cut(report):
    text = report("--max_length 14 --dataset_shuffle false --split_dataset_ratio 0.1")
    assert "(rows.jsonl:1, 14 tokens)\n | a<|im_end|>\n | <|im_start|>assistant\n | [the reply begins here]\n" in text
    assert "Validation prompts\n Measured all 4 rows" in text


def test_rewards_are_weighted_and_a_mute_one_is_named(report):
    text = report("--reward_funcs format in_groups silent --reward_weights 2 0.5 1 --num_generations 4")
    assert "Completion Format x 2 in_groups x 0.5 silent Total" in text
    assert '"<think>Hm.</think><answer>7</answer>" 1 36 None 20\n' in text
    assert '"I do not know." 0 None None 0\n' in text
    assert "silent scored none of these" in text and "Format gave" not in text


def test_a_reward_model_is_sized_without_its_weights(report, folder):
    shutil.copytree(folder / "model", folder / "ranker", ignore=shutil.ignore_patterns("*.safetensors"))
    text = report("--reward_model ranker")
    assert "may have no classification head" in " ".join(text.split())
    assert "ranker is counted in the memory, but not loaded" in text
    assert re.search(r"reward models - - - [\d<]", text)
    assert '"<think>Hm.</think><answer>7</answer>" 1 None 1\n' in text


def test_a_reward_that_needs_a_real_conversation_is_no_mistake(report):
    text = report("--multi_turn_scheduler math_tip_trick --reward_funcs tips")
    assert "scheduler is built but not run" in text and "KeyError" in text
    with pytest.raises(SwiftRLError, match="ZeroDivisionError"):
        report("--multi_turn_scheduler math_tip_trick --reward_funcs broken")


def test_zero3_loads_the_whole_model_first(report):
    assert "GiB start-up rollout" in report("--deepspeed zero3", ranks=2)
    assert "start-up" not in report("--deepspeed zero2", ranks=2)


def test_registered_tools_count_towards_a_prompts_length(report):
    text = report("--multi_turn_scheduler tool_scheduler --max_length 64")
    assert "40 (100.0%) cut" in text


def test_stages_and_the_other_back_end(report):
    text = report("--pipeline_model_parallel_size 2 --tuner_type lora --vllm_tensor_parallel_size 2", ranks=4)
    assert "Stages ranks 0-1 | 2-3, with 1, 1 layers" in text and "2 on ranks 0-1 | 2-3, with 8 completions" in text
    assert "a LoRA adapter of rank 8 by Megatron-Core in bfloat16, no reference model" in text
    assert "by transformers in float32" in report("--train_backend transformers --bf16 false")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--reward_funcs acuracy", "no reward is called 'acuracy'"),
        ("--reward_funcs needs_label", "needs the column 'label'"),
        ("--reward_funcs broken", "Reward broken failed"),
        ("--strict", "rows.jsonl:41"),
        ("--max_length 5 --truncation_strategy delete", "none of the 40 rows"),
        ("--model damaged", "missing or damaged"),
        ("--ref_model damaged", "missing or damaged"),
        ("--pipeline_model_parallel_size 3", "more than the model's 2 layers"),
        ("--vllm_tensor_parallel_size 3", "must divide the model's 4 attention heads"),
        ("--tuner_type lora --target_modules nothing", "cannot take an adapter"),
        ("--resume_from_checkpoint model", "no checkpoint that swift_rl wrote"),
        ("""--vllm_engine_kwargs '{"dtype": "half"}'""", "cannot set dtype"),
    ],
)
def test_what_a_run_would_refuse_is_refused(report, flags, cause):
    with pytest.raises(SwiftRLError, match=cause):
        report(flags, ranks=3)


def test_a_bad_port_is_refused(report, monkeypatch, capsys):
    monkeypatch.setenv("NNODES", "2")
    monkeypatch.setenv("MASTER_PORT", "70000")
    monkeypatch.setattr("swift_rl.run.rank.run_rank", Mock(side_effect=AssertionError))
    assert main(["rlhf", *USUAL.split(), "--dry_run"]) == 2
    assert "MASTER_PORT=70000" in capsys.readouterr().err


@pytest.mark.parametrize("hub", ["huggingface_hub", "modelscope"])
def test_only_small_files_are_fetched(report, folder, monkeypatch, hub):
    download = Mock(return_value=str(folder / "damaged"))  # As a cache is after a download that was interrupted.
    monkeypatch.setitem(sys.modules, "modelscope", Mock())
    monkeypatch.setattr(sys.modules[hub], "snapshot_download", download)
    assert "It fits" in report(f"--model owner/policy --ref_model owner/other --use_hf {hub != 'modelscope'}")
    assert [call.args for call in download.call_args_list] == [("owner/policy",), ("owner/other",)]
    for call in download.call_args_list:
        patterns = call.kwargs["allow_patterns"]
        fetched = {path.name for pattern in patterns for path in (folder / "model").glob(pattern)}
        assert {"config.json", "tokenizer.json"} <= fetched and "model.safetensors" not in fetched
