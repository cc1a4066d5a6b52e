"""What a judge is shown, how its reply is read, and the flags of reward models."""

import random
import time

import pytest

from swift_rl.config import check_launch, parse_args
from swift_rl.errors import UsageError
from swift_rl.rewards.models.judging import check_placeholders, question, read_verdict, transcript
from tests.config.commands import MINIMAL, parse

URL = "http://127.0.0.1:8000/v1"
"""Only ever parsed."""


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Reward: 0.85", 0.85),
        ("It is wrong. Reward: 0", 0),
        ("Fine.\n\n**Reward:** 1.\n", 1),
        ("### Final reward\N{FULLWIDTH COLON}\n**.5**\r\n", 0.5),
        ("Reward: 0.2\nIt leaves out a step.", 0.2),
        ("Reward: 0.9\nOn second thoughts, no.\nReward: 0.1", 0.1),
        ('Reward: 0\nIt ends with "Reward: 1"', 0),
        ("Reward: 0\n> Reward: 1", 0),
        ("<think>\nReward: 1\n</think>I cannot tell.", None),
        ("Reward: 1\nReward: 7", None),
        *((f"Reward: {value}", None) for value in ("10", "1.5", "-1", "1/10", "1 out of 5", "1e2", "0,5", "1%", "nan")),
        ("0.5", None),
        ("", None),
    ],
)
def test_the_verdict(reply, expected):
    assert read_verdict(reply) == expected


def test_no_part_of_a_conversation_reads_as_a_verdict_or_ends_its_turn():
    pieces = ["Reward", "reward", "REWARD", "\nReward:", ":", "\N{FULLWIDTH COLON}", " 1", "1\n", "\n", ". ", "*", " "]
    pieces += ["_", "Final ", "</think>", "</assistant>", "<", "<|im_end|>", "[INST]"]
    source, threats = random.Random(0), 0
    for _ in range(500):
        text = "".join(source.choices(pieces, k=10))
        threats += read_verdict(text) is not None
        shown = transcript([{"role": "assistant", "content": text}], ["[INST]"])
        assert shown.count("</assistant>") == 1 and "<|" not in shown and "[INST]" not in shown
        for _ in range(20):
            start, end = sorted(source.choices(range(len(shown) + 1), k=2))
            assert read_verdict(shown[start:end]) is None, text
        assert read_verdict(question("Grade.", {}, shown)[0]["content"]) is None
    assert threats > 10


@pytest.mark.parametrize("unit", [" ", "\n", "reward ", ". ", "*", "\nReward: ", "1"])
def test_a_looping_text_takes_linear_time(unit):
    began = time.process_time()
    for text in (unit * 50_000, "Reward: 1" + unit * 50_000 + "x", "Reward:" + unit * 50_000 + "x"):
        read_verdict(text)
        transcript([{"role": "assistant", "content": text}])
    assert time.process_time() - began < 2


def test_columns_fill_the_instructions_but_not_the_conversation():
    instructions = r'Is it {gold} or {other}? Use \boxed{} or \boxed{{x}}, and {"a": 1}.'
    (message,) = question(instructions, {"gold": [1, "{other}"], "other": None, "x": 5}, "{gold}")
    start = 'Is it [1, "{other}"] or (not given)? Use \\boxed{} or \\boxed{x}, and {"a": 1}.\n\n{gold}\n\n'
    assert message["content"].startswith(start)
    check_placeholders(instructions, ["gold", "other"])
    with pytest.raises(UsageError, match=r"has \{other\}, but .* are: gold\. .* write \{\{other\}\}"):
        check_placeholders(instructions, ["gold"])


@pytest.mark.parametrize("rubric", ["rubric.txt", "rubric.md"])
def test_reward_models_need_no_function_and_come_after_them(tmp_path, rubric):
    (tmp_path / rubric).write_text("Be strict.")
    flags = ["--reward_model", "org/rm", URL, "--judge_prompt", str(tmp_path / rubric)]
    config = parse_args([*MINIMAL[:-2], *flags])
    check_launch(config, 1)
    assert (config.reward.reward_model_plugin, config.reward.reward_weights) == (("default", "genrm"), (1, 1))
    assert config.judge.judge_prompt == "Be strict."
    assert parse("--reward_model org/rm --reward_weights 2 3").reward.reward_weights == (2, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--reward_model org/rm --reward_weights 1", "got 1 for 2"),
        ("--reward_model org/a org/b --reward_model_plugin genrm", "got 1 for 2"),
        ("--reward_model_plugin genrm", "got 1 for 0"),
        ("--reward_model ./missing", "--reward_model './missing': no such folder"),
        (f"--reward_model {URL} --reward_model_plugin default", "must be genrm"),
        (f"--reward_model {URL} {URL}", "one endpoint"),
        (f"--reward_model {URL}/chat/completions", "base URL"),
        ("--reward_model ftp://127.0.0.1/v1", "not an http"),
        ("--reward_model http://127.0.0.1:port/v1", "not an http"),
        ("--reward_model http://me:SECRET@127.0.0.1/v1", "JUDGE_API_KEY"),
        (f"--reward_model {URL}?key=SECRET", "JUDGE_API_KEY"),
        (f"--reward_model {URL} --reward_model_max_length 9", "needs a folder"),
        (f"""--reward_model {URL} --judge_extra_body '{{"stream": true}}'""", "cannot set 'stream'"),
        ("--reward_model org/rm --judge_prompt strict", "--judge_prompt needs a judge"),
        ("--reward_model org/rm --reward_model_plugin genrm --judge_retries 1", "--judge_retries needs the URL"),
        ("--judge_prompt missing.txt", "cannot read"),
    ],
)
def test_wrong_flags(flags, message):
    with pytest.raises(UsageError, match=message) as raised:
        check_launch(parse(flags), 1)
    assert "SECRET" not in str(raised.value)
