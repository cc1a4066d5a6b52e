import json
from pathlib import Path

import numpy as np
import pytest

from swift_rl.config import BatchConfig, GrpoConfig, RewardConfig, SamplingConfig, parse_args
from swift_rl.errors import UsageError
from tests.config.commands import parse


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"output_dir": "megatron_output/tiny", "report_to": ["tensorboard"], "reward_weights": [1.0]}),
        ("--model /models/big/", {"output_dir": "megatron_output/big"}),
        ("--vllm_quantization fp8", {"rollout_importance_sampling_mode": "token_truncate"}),
        (
            """--vllm_engine_kwargs '{"kv_cache_dtype": "fp8_e4m3"}'""",
            {"rollout_importance_sampling_mode": "token_truncate"},
        ),
        ("--vllm_kv_cache_dtype fp8", {"rollout_importance_sampling_mode": "token_truncate"}),
        ("--vllm_quantization fp8 --rollout_importance_sampling_mode none", {"rollout_importance_sampling_mode": None}),
        ("--max_staleness 2", {"rollout_importance_sampling_mode": "token_truncate"}),
        ("--async_generate true", {"rollout_importance_sampling_mode": "token_truncate"}),
        ("--max_staleness 0", {"rollout_importance_sampling_mode": None}),
        ("--epsilon 0.1", {"epsilon_high": 0.1}),
        ("--epsilon 0.1 --epsilon_high 0.3", {"epsilon_high": 0.3}),
        ("--steps_per_generation 4", {"generation_batch_size": 64}),
        ("--generation_batch_size 48", {"steps_per_generation": 3}),
        ("--num_generations 4", {"num_generations_eval": 4}),
        ("--max_completion_length 99", {"cosine_max_len": 99, "soft_max_length": 99}),
        ("--max_completion_length 99 --cosine_max_len 512", {"cosine_max_len": 512}),
        ("--save_interval 7", {"eval_steps": 7}),
        ("--wandb_project p", {"report_to": ["tensorboard", "wandb"]}),
        ("--wandb_project p --report_to none", {"report_to": []}),
        ("--loss_type real", {"scale_rewards": "none"}),
        ("--recompute_granularity full", {"recompute_method": "uniform", "recompute_num_layers": 1}),
        ("--load old", {"mcore_model": "old", "finetune": False}),
        ("--load old --finetune", {"finetune": True}),
        ("--mcore_model old", {"finetune": True}),
        (r"--system 'a\nb' --response_prefix '<think>\n'", {"system": "a\nb", "response_prefix": "<think>\n"}),
    ],
)
def test_defaults_that_follow_other_flags(flags, expected):
    config = parse(flags)
    assert {name: config.flat()[name] for name in expected} == expected
    assert config.notices == ()


@pytest.mark.parametrize(
    ("flags", "name", "final"),
    [
        ("--loss_type real --scale_rewards batch", "scale_rewards", "none"),
        ("--scale_rewards gdpo --kl_in_reward", "kl_in_reward", False),
        ("--val_dataset v --split_dataset_ratio 0.1", "split_dataset_ratio", 0.0),
        ("--sequence_parallel", "sequence_parallel", False),
        ("--recompute_num_layers 2", "recompute_num_layers", None),
        ("--micro_batch_size 2", "micro_batch_size", 2),
        ("--lr_warmup_iters 5 --lr_warmup_fraction 0.1", "lr_warmup_iters", 5),
        ("--loss_type cispo", "epsilon_high", 0.2),
        ("--finetune false", "finetune", False),
    ],
)
def test_a_flag_that_will_not_do_what_it_says_gets_a_notice(flags, name, final):
    config = parse(flags)
    assert config.flat()[name] == final
    assert [notice.partition(":")[0] for notice in config.notices] == [f"--{name}"]


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [
        ("", None),
        ("--fp16 false", None),
        ("--bf16", "bfloat16"),
        ("--bf16 false", "float32"),
        ("--torch_dtype float32", "float32"),
        ("--torch_dtype float32 --bf16 true", "bfloat16"),
        ("--torch_dtype bfloat16 --bf16 false", "bfloat16"),
    ],
)
def test_dtype(flags, dtype):
    assert parse(flags).model.dtype == dtype


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_system_file_is_read_as_written(encoding):
    Path("system.txt").write_bytes("思考\r\nUse \\neq.".encode(encoding))
    assert parse("--system system.txt").template.system == "思考\nUse \\neq."
    assert parse(r"--system 'One\nUse \neq, $\nu$\nequal'").template.system == "One\nUse \\neq, $\\nu$\nequal"


def test_use_hf_variable(monkeypatch):
    assert parse().model.use_hf
    monkeypatch.setenv("USE_HF", "0")
    assert not parse().model.use_hf
    assert parse("--use_hf").model.use_hf
    monkeypatch.setenv("USE_HF", "maybe")
    with pytest.raises(UsageError, match="USE_HF"):
        parse()


def test_home_is_expanded(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    config = parse("--output_dir=~/out --external_plugins=~/p.py")
    assert (config.checkpoint.output_dir, config.reward.external_plugins) == ("/home/me/out", ("/home/me/p.py",))


def test_secrets_are_never_shown():
    config = parse("--hub_token hunter2 --api_key hunter2")
    assert config.model.hub_token == "hunter2"
    assert "hunter2" not in repr(config) + json.dumps(config.flat())


@pytest.mark.parametrize("flag", ["--mcore_model", "--resume_from_checkpoint"])
def test_a_checkpoint_names_the_model(flag):
    argv = ["--rlhf_type", "grpo", flag, "."]
    with pytest.raises(UsageError, match=r"--model is not given.*args\.json"):
        parse_args(argv)
    for broken in ("{", "[]", '{"model": 3}'):
        Path("args.json").write_text(broken)
        with pytest.raises(UsageError, match="--model is not given"):
            parse_args(argv)
    Path("args.json").write_text('{"model": "org/base", "model_revision": "v2", "lr": 1}')
    config = parse_args(argv)
    assert (config.model.model, config.model.model_revision, config.optimizer.lr) == ("org/base", "v2", 1e-5)
    assert parse_args([*argv, "--model", "other"]).model.model_revision is None


@pytest.mark.parametrize(
    ("argv", "missing"),
    [
        ("--model m --reward_funcs format", "--rlhf_type grpo"),
        ("--rlhf_type grpo --resume_from_checkpoint auto", "--model"),
    ],
)
def test_required_flags(argv, missing):
    with pytest.raises(UsageError, match=f"^{missing} is required"):
        parse_args(argv.split())


@pytest.mark.parametrize(
    ("length", "rows", "steps"),
    [
        ({}, 100, 25),
        ({}, 103, 25),
        ({}, 1, 1),
        ({"num_train_epochs": 3}, 103, 77),
        ({"train_iters": 500}, 2, 500),
        ({"train_iters": 10, "num_train_epochs": 1}, 100, 10),
        ({"train_iters": 500, "num_train_epochs": 2}, 100, 50),
    ],
)
def test_total_steps(length, rows, steps):
    batch = BatchConfig(global_batch_size=32, num_generations=8, steps_per_generation=2, **length)
    assert batch.prompts_per_rollout == 8
    assert batch.total_steps(rows) == steps


def test_sections_built_in_python_settle_and_check_themselves():
    assert GrpoConfig(epsilon=0.1).epsilon_high == 0.1
    assert RewardConfig(reward_funcs=("a", "b")).reward_weights == (1.0, 1.0)
    with pytest.raises(UsageError, match="--top_p"):
        SamplingConfig(top_p=2)
    with pytest.raises(UsageError, match="did you mean dapo"):
        GrpoConfig(loss_type="DAPO")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_completion_length": None}, "--max_completion_length takes a whole number, not None"),
        ({"max_completion_length": 64.5}, "--max_completion_length takes a whole number, not 64.5"),
        ({"max_completion_length": True}, "--max_completion_length takes a whole number, not True"),
        ({"temperature": "1"}, "--temperature takes a number, not '1'"),
        ({"stop_words": "END"}, "--stop_words takes a list or tuple, not 'END'"),
        ({"stop_words": (7,)}, "--stop_words takes a string, not 7"),
    ],
)
def test_a_section_built_in_python_refuses_the_wrong_type(options, message):
    with pytest.raises(UsageError, match=message):
        SamplingConfig(**options)


def test_a_section_built_in_python_takes_what_stands_for_its_types():
    sampling = SamplingConfig(max_completion_length=np.int64(8), temperature=1, stop_words=["END"])
    assert (sampling.max_completion_length, sampling.temperature, *sampling.stop_words) == (8, 1, "END")


def test_any_file_that_exists_is_a_system_prompt():
    assert parse("--system rules.md").template.system == "rules.md"
    Path("rules.md").write_text("# Be brief")
    assert parse("--system rules.md").template.system == "# Be brief"


def test_tensorboard_stands_in_for_swanlab():
    config = parse("--report_to swanlab wandb tensorboard")
    assert config.logging.report_to == ("tensorboard", "wandb")
    assert "in place of SwanLab" in config.notices[0]


def test_a_completion_cap_that_fills_the_context_gets_a_note():
    assert not parse("--vllm_max_model_len 65 --max_completion_length 64").notices
    assert "of the 64 tokens" in parse("--vllm_max_model_len 64 --max_completion_length 64").notices[0]


def test_an_environments_weight_comes_before_the_reward_models():
    reward = parse("--reward_funcs format --gym_env game --reward_model org/ranker --reward_weights 1 2 3").reward
    assert (reward.reward_funcs, reward.reward_weights) == (("format", "gym_reward"), (1, 2, 3))
