import json

import pytest

from swift_rl.config import check_launch, parse_args
from swift_rl.errors import UsageError


def parse(flags):
    return parse_args(f"--model org/tiny --dataset org/rows {flags}".split())


@pytest.mark.parametrize(
    ("flags", "beta", "scale", "has_reference", "rolls_out"),
    [
        ("", 0.1, "last_round", True, False),
        ("--reference_free", 0.1, "last_round", False, False),
        ("--rlhf_type kto", 0.1, "last_round", True, False),
        ("--rlhf_type rm", 0, "last_round", False, False),
        ("--rlhf_type sft --calculate_per_token_loss true", 0, "default", False, False),
        ("--rlhf_type gkd --teacher_model org/big", 0.5, "last_round", False, True),
        ("--rlhf_type gkd --teacher_model org/big --use_vllm false", 0.5, "last_round", False, False),
        ("--rlhf_type grpo --teacher_model org/big --num_generations 1", 0.04, "default", True, True),
    ],
)
def test_defaults(flags, beta, scale, has_reference, rolls_out):
    check_launch(config := parse(flags), 2)
    found = config.grpo.beta, config.conversation.loss_scale, config.needs_reference, config.rolls_out
    assert found == (beta, scale, has_reference, rolls_out)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--loss_type dapo", "takes one of sigmoid, hinge, ipo, not 'dapo'"),
        ("--loss_type bco_pair", "takes one of sigmoid, hinge, ipo, not"),
        ("--rlhf_type orpo", "^--rlhf_type orpo is not supported; the nearest is dpo$"),
        ("--rlhf_type grpo --reward_funcs format --loss_type ipo", "fipo, real, not 'ipo'"),
        ("--loss_type ipo --label_smoothing 0.1", "needs --loss_type sigmoid"),
        ("--loss_scale all", "for sft alone"),
        ("--rlhf_type kto --global_batch_size 1", "at least 2"),
        ("--rlhf_type gkd --self_distill false", "needs --teacher_model"),
        ("--rlhf_type gkd --self_distill --teacher_model org/big", "give one"),
        ("--rlhf_type gkd --teacher_model_server 127.0.0.1:1", "takes a URL"),
        ('--rlhf_type gkd --teacher_model_server [{"tags":["a"]}]', "takes a URL"),
        (
            '--rlhf_type gkd --teacher_model_server [{"url":"http://127.0.0.1:1"},{"url":"http://127.0.0.1:2"}]',
            "needs tags",
        ),
        ("--rlhf_type gkd --teacher_model_server http://127.0.0.1:1", "needs --gkd_logits_topk"),
        ("--rlhf_type gkd --teacher_model org/big --seq_kd", "the teacher writes nothing"),
        ("--rlhf_type grpo --teacher_model org/big --loss_type fipo", "cannot take a teacher's"),
        ("--rlhf_type grpo --teacher_model org/big --dynamic_sample", "need --reward_funcs"),
        ("--reward_funcs format", "--rlhf_type grpo is required"),
    ],
)
def test_mistakes(flags, cause):
    with pytest.raises(UsageError, match=cause):
        check_launch(parse(flags), 1)


def test_a_tag_picks_one_server():
    tags = [["maths", "data/sums.jsonl"], ["org/code", "7"]]
    servers = json.dumps([{"url": "http://127.0.0.1:1", "tags": own} for own in tags], separators=(",", ":"))
    flags = parse(f"--rlhf_type grpo --teacher_model_server {servers}").teacher
    assert list(map(flags.server_for, ["maths", "data/sums.jsonl", "org/code", "7"])) == [0, 0, 1, 1]
    with pytest.raises(UsageError, match="no server for the tag 'math'"):
        flags.server_for("math")


def test_another_objectives_flags_are_set_aside_with_a_notice():
    config = parse("--rlhf_type sft --temperature 0.5 --beta 0.3 --teacher_model org/big")
    assert (config.sampling.temperature, config.grpo.beta, config.teacher.enabled) == (1, 0, False)
    assert config.notices == ("--temperature, --beta, --teacher_model: not used: --rlhf_type is sft",)
