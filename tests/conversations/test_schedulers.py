"""Plugins as users of ms-swift write them, the built-in schedulers, and the limits of a conversation."""

import sqlite3
import sys
import threading
import time

import numpy as np
import pytest

from swift_rl.conversations import (
    Env,
    MultiTurnScheduler,
    RolloutOutput,
    conversation_metrics,
    envs,
    last_reply,
    multi_turns,
)
from swift_rl.errors import UsageError
from swift_rl.records import Completion, Sample, Trajectory
from swift_rl.rewards import Scorer
from swift_rl.rewards.math_pool import math_pool
from tests.conversations.helpers import (
    END,
    as_sampled,
    config_of,
    contents,
    play,
    predictions,
    prompt_of,
    smol_template,
    spelt,
)
from tests.rewards.helpers import score

MINE = "--multi_turn_scheduler mine"
IMPORTS = {
    "3.x": """
        from swift.llm.infer.protocol import RolloutInferRequest, RolloutOutput
        from swift.plugin import MultiTurnScheduler, multi_turns
        from swift.plugin.context_manager import ContextManager, context_managers
        from swift.plugin.env import Env, envs
    """,
    "4.x": """
        from swift.infer_engine.protocol import RolloutInferRequest, RolloutOutput
        from swift.rollout.gym_env import ContextManager, Env, context_managers, envs
        from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns
    """,
}
generations = pytest.mark.parametrize("imports", IMPORTS.values(), ids=IMPORTS)

INLINE_RESULTS = """
        class Calculator(MultiTurnScheduler):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)

            def check_finished(self, request, choice, turn):
                return "=" not in choice.message.content or super().check_finished(request, choice, turn)

            def step(self, request, choice, turn):
                result = f" {request.data_dict['result']}"
                request.messages[-1]["content"] += result
                assert self.tokenizer is self.infer_engine.default_template.tokenizer
                ids, added = choice.token_ids, self.tokenizer.encode(result, add_special_tokens=False)
                mask = [0] + [1] * (len(ids) - 1) + [0] * len(added)
                ids.extend(added)
                return {
                    "infer_request": request,
                    "response_token_ids": ids,
                    "response_loss_mask": mask,
                    "rollout_logprobs": self._extract_logprobs_from_choice(choice),
                    "rollout_infos": {"uuid": request.uuid},
                }

        multi_turns["mine"] = Calculator
"""
GAME = """
        closed = []

        class Guess(Env):
            async def reset(self, request):
                return f"guess {request.data_dict['hint']}", {"at": 0}, "play"

            async def step(self, messages):
                reply = messages.pop()["content"]
                if reply == "hang":
                    await __import__("asyncio").sleep(60)
                return "no", 1.0 if reply == self.env_config["word"] else -0.25, reply == self.env_config["word"], {}

            async def close(self):
                closed.append(self)

        class LastOnly(ContextManager):
            def manage_context(self, history, trajectory_id):
                return [history[0], history[-1]]

        class LastLater(LastOnly):
            async def manage_context(self, history, trajectory_id):
                return super().manage_context(history, trajectory_id)

        envs["guess"] = Guess
        context_managers.update(last=LastOnly, later=LastLater)
"""
OWN_RUN = """
        from swift.utils import remove_response

        class Own(MultiTurnScheduler):
            async def run(self, request, config, **kwargs):
                remove_response(request.messages)
                config.max_tokens, ids = 12 / 2, []  # A user's arithmetic may give a float.
                while len(ids) < request.data_dict["rounds"]:
                    try:
                        response = await self.infer_engine.infer_async(request, config, **kwargs)
                    except Exception:
                        continue
                    ids.append(response.choices[0].token_ids)
                    request.messages.append({"role": "assistant", "content": response.choices[0].message.content})
                    request.messages.append({"role": "user", "content": f"again {len(ids)}"})
                masks = [[number % 2] * len(each) for number, each in enumerate(ids)]
                return RolloutOutput(
                    response=response,
                    messages=request.messages[:-1],
                    response_token_ids=ids,
                    response_loss_mask=masks,
                    rollout_infos={"own": True},
                )

        multi_turns["mine"] = Own
"""


def register(**methods):
    def again(self, request, choice, turn):
        request.messages.append({"role": "user", "content": f"again {turn}"})
        return {"infer_request": request}

    multi_turns["mine"] = type("Mine", (MultiTurnScheduler,), {"step": again} | methods)


@generations
def test_a_scheduler_that_writes_into_the_reply_and_masks_it(plugin, imports, make_scorer):
    plugin(imports + INLINE_RESULTS)
    (sample,), turns = play(f"{MINE} --loss_scale last_round", ["2+2=", ", so"], result="four")
    assert contents(sample) == [("user", "question"), ("assistant", "2+2= four, so")]
    assert predictions(sample) == as_sampled(turns)[1:]
    assert sample.completion.logprobs.tolist() == (-sample.completion.token_ids).tolist()

    seen = {}
    sample.text = last_reply(sample.completion.trajectory.messages)
    scorer = make_scorer(
        lambda **kwargs: seen.update(kwargs) or [0], "soft_overlong", soft_cache_length=8, soft_max_length=10
    )
    assert score(scorer, [sample]) == [[0], [-1]]
    assert seen["completions"] == ["2+2= four, so"] and seen["messages"][0][-1]["content"] == "2+2= four, so"
    assert seen["response_token_ids"] == [[spelt(smol_template(), text + END) for text in ("2+2=", ", so")]]
    assert seen["rollout_infos"] == [{"uuid": seen["request_id"][0], "num_turns": 2}]


@generations
@pytest.mark.parametrize("manager", ["", "--context_manager last", "--context_manager later"])
def test_an_environment(plugin, imports, manager, make_scorer):
    module = plugin(imports + GAME)
    row = {"hint": "a pet", "env_config": '{"word": "cat"}'}
    (sample,), turns = play(f"--gym_env guess {manager}", [*["dog"] * 5, "cat"], **row)
    assert contents(sample)[:2] == [("system", "play"), ("user", "no" if manager else "guess a pet")]
    assert len(contents(sample)) == (3 if manager else 13)
    assert predictions(sample) == as_sampled(turns)
    assert len(sample.completion.trajectory.passages) == (6 if manager else 1)
    infos = sample.completion.trajectory.infos
    assert (infos["step_rewards"], infos["trajectory_info"][0]) == ([-0.25] * 5 + [1], {"at": 0})

    (cut,), _ = play("--gym_env guess --max_turns 2", ["dog"], **row)
    (slow,), _ = play("--gym_env guess --trajectory_timeout 0.3", ["dog", "hang"], **row)
    (late,), _ = play("--gym_env guess", ["hang"], seconds=0.3, **row)
    assert [each.completion.finish_reason for each in (cut, slow, late)] == ["stop", "timeout", "timeout"]
    assert [conversation_metrics([each])["guard/time_limit_share"] for each in (cut, slow, late)] == [0, 1, 0]
    assert len(module.closed) == 4
    score(make_scorer("gym_reward"), [sample, cut, slow])
    assert [str(each.rewards[0]) for each in (sample, cut, slow)] == ["-0.25", "-0.5", "nan"]


@generations
def test_a_scheduler_with_its_own_run(plugin, imports):
    plugin(imports + OWN_RUN)
    (sample,), turns = play(MINE, ["one", "two", "far too long"], rounds=3)
    assert [len(ids) for _, _, ids in turns] == [4, 4, 6]
    assert predictions(sample) == as_sampled(turns[1:2])
    assert sample.completion.trajectory.infos == {"own": True, "num_turns": 3}
    (endless,), turns = play(f"{MINE} --max_turns 5", ["one"], rounds=10**9)
    assert len(turns) == 5 and contents(endless)[-1] == ("assistant", "one")


def test_the_hooks_come_in_order_and_the_start_comes_once():
    calls = []

    async def start(self, requests):
        calls.append(len({request.uuid for request in requests}))
        for request in requests:
            request.messages[-1]["content"] = "changed"

    def turn_end(self, request, choice, turn):
        return {"rollout_infos": {"last": turn}} | ({"done": False} if turn == 1 else {})

    def finished(self, request, choice, turn):
        calls.append(turn)
        return True

    register(on_trajectory_start=start, on_turn_end=turn_end, check_finished=finished)
    samples, turns = play(MINE, ["a", "b"], prompts=[prompt_of(smol_template())] * 3)
    assert calls == [3, 2, 2, 2]
    assert [content for _, content in contents(samples[0])] == ["changed", "a", "again 1", "b"]
    assert samples[0].prompt.messages[-1]["content"] == "question"
    assert samples[0].completion.trajectory.infos == {"last": 2, "num_turns": 2}
    assert len({seed for _, seed, _ in turns}) == 6


def test_code_that_needs_signals_runs_on_the_main_thread_within_its_limit(plugin):
    alarm = "SIG" + "ALRM"  # Or this file's own schedulers would run there too.
    source = f"""
        import signal, time

        class Timed(MultiTurnScheduler):
            async def on_turn_end(self, request, choice, turn):
                signal.signal(signal.{alarm}, signal.getsignal(signal.{alarm}))

            def step(self, request, choice, turn):
                signal.signal(signal.{alarm}, signal.getsignal(signal.{alarm}))
                time.sleep(60 * (turn == 2))
                request.messages.append({{"role": "user", "content": "more"}})
                return request

        multi_turns["mine"] = Timed
    """
    plugin(IMPORTS["3.x"] + source)
    (sample,), turns = play(f"{MINE} --trajectory_timeout 0.5", ["a"])
    assert (sample.completion.finish_reason, len(turns)) == ("timeout", 2)


@pytest.mark.parametrize(
    ("flags", "context", "lengths", "reason", "guard"),
    [
        ("--max_turns 2", 4096, [5, 5], "stop", "turn_limit"),
        ("--max_trajectory_length 20", 4096, [5, 2], "length", "token_limit"),
        ("--max_trajectory_length 10", 4096, [5], "length", "token_limit"),
        ("", 52, [5, 3], "length", "token_limit"),
        ("", 20, [], "length", "token_limit"),
        ("--max_completion_length 12 --completion_length_limit_scope total", 4096, [5, 5, 2], "length", None),
        ("--max_completion_length 4", 4096, [4], "length", None),
    ],
)
def test_limits_on_turns_and_tokens(flags, context, lengths, reason, guard):
    """The prompt has 31 tokens, and the scheduler adds 13 after each turn."""
    register()
    (sample,), turns = play(f"{MINE} {flags}", ["abcd"], context_length=context)
    assert [len(context.token_ids) for context, _, _ in turns] == [31, 49, 67][: len(lengths)]
    assert ([len(ids) for _, _, ids in turns], sample.completion.finish_reason) == (lengths, reason)
    acted = [name for name, value in conversation_metrics([sample]).items() if name.startswith("guard/") and value]
    assert acted == ([f"guard/{guard}_share"] if guard else [])
    assert contents(sample)[-1] == ("assistant", "abcd"[: lengths[-1]] if lengths else "")
    assert predictions(sample) == as_sampled(turns)


def test_any_scheduler_s_repeated_exchange_is_a_loop_and_last_round_trains_one_reply():
    def same(self, request, choice, turn):
        request.messages.append({"role": "tool_response", "content": "nothing found"})
        return {"infer_request": request}

    register(step=same)
    (sample,), turns = play(f"{MINE} --loss_scale last_round", ["search"])
    assert (sample.completion.finish_reason, len(turns)) == ("repetition", 4)
    assert predictions(sample) == as_sampled(turns[-1:])


def test_a_step_that_blocks_for_ever_holds_up_only_its_own_conversation():
    release = threading.Event()

    def finished(self, request, choice, turn):
        return release.wait() if request.data_dict["stuck"] else turn == 3

    register(check_finished=finished)
    prompts = [prompt_of(smol_template(), stuck=stuck) for stuck in (True, False)]
    began = time.monotonic()
    samples, _ = play(f"{MINE} --trajectory_timeout 1", ["a"], prompts=prompts)
    release.set()
    assert [(s.completion.finish_reason, len(s.completion.token_ids)) for s in samples] == [("timeout", 2), ("stop", 6)]
    assert time.monotonic() - began < 10


def test_the_maths_schedulers_give_one_second_try():
    wrong, right = "hm</think><answer>3</answer>", "<answer>4</answer>"
    try:
        (sample,), turns = play("--multi_turn_scheduler math_tip_trick", [wrong, wrong], solution="4")
        assert contents(sample)[1:] == [("assistant", f"hm{multi_turns['math_tip_trick'].tips_prompt}{wrong}")]
        assert predictions(sample) == as_sampled(turns[:1])[:2] + as_sampled(turns[1:])
        assert len(sample.completion.trajectory.passages) == 1
        flags = "--multi_turn_scheduler thinking_tips_scheduler --loss_scale last_round"
        (sample,), turns = play(flags, [wrong, wrong], solution="4")
        assert [role for role, _ in contents(sample)] == ["user", "assistant"] * 2
        assert contents(sample)[1][1] == "<answer>3</answer>" and predictions(sample) == as_sampled(turns)
        assert len(play(flags, [right], solution="4")[1]) == 1
    finally:
        math_pool.close()


def broken(self, request, choice, turn):
    return request.data_dict["missing"]


def returning(**result):
    return lambda self, request, choice, turn: {"infer_request": request, **result}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (broken, r"Scheduler Mine failed on rows.jsonl:1 at .*test_schedulers.py:\d+: KeyError: 'missing'"),
        (lambda *_: sys.exit(), "Scheduler Mine failed .* SystemExit"),
        (lambda *_: next(iter(())), "Scheduler Mine failed .* StopIteration"),
        (lambda *_: None, "step must return a dict with 'infer_request', not None"),
        (MultiTurnScheduler.step, "needs a method step"),
        (returning(response_loss_mask=[1]), "without response_token_ids"),
        (returning(response_token_ids=[1, 2], response_loss_mask=[1]), "a 0 or a 1 for each of its 2 ids"),
        (returning(rollout_infos=[1]), "rollout_infos must be a dict"),
        (lambda self, r, *_: r.messages.append({"role": "user", "content": 7}) or r, "turn 2 .* content is not text"),
    ],
)
def test_a_scheduler_s_mistake_ends_the_run_with_its_cause(step, message):
    register(step=step)
    with pytest.raises(UsageError, match=message):
        play(MINE, ["a"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--multi_turn_scheduler tool_schedular", "did you mean tool_scheduler"),
        ("--multi_turn_scheduler tool_scheduler", "has no tools"),
        ("--multi_turn_scheduler gym_scheduler", "rows.jsonl:1: its env_config has no `name`"),
        ("--gym_env maze", "--gym_env: nothing is registered as 'maze'"),
        ("--multi_turn_scheduler math_tip_trick", "needs the column 'solution'"),
        ("--multi_turn_scheduler math_tip_trick --context_manager dummyContextManager", "needs gym_scheduler"),
        ("--use_gym_env", "needs --gym_env or --multi_turn_scheduler"),
        ("--gym_env maze --reward_funcs format --reward_weights 1", "one weight for each of format, gym_reward"),
    ],
)
def test_wrong_flags(flags, message):
    with pytest.raises(UsageError, match=message):
        play(flags, ["a"])


def test_an_environment_s_reward_comes_last_and_idle_flags_get_a_note():
    assert config_of("--gym_env maze").reward.reward_funcs == ("gym_reward",)
    assert config_of("--gym_env maze --reward_funcs format").reward.reward_funcs == ("format", "gym_reward")
    assert config_of("--gym_env maze --reward_funcs format --use_gym_env false").reward.reward_funcs == ("format",)
    (notice,) = config_of("--max_turns 3").notices
    assert notice.startswith("--max_turns: not used")


def test_a_reply_s_tool_calls_are_read_for_the_scheduler():
    seen = []
    register(check_finished=lambda self, request, choice, turn: seen.append(choice.message.tool_calls) or True)
    for reply in ('<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>', "<tool_call>{", "no call"):
        play(MINE, [reply])
    (call,), *others = seen
    assert (call.function.name, call.function.arguments, others) == ("add", '{"a": 1}', [None, None])


@pytest.mark.parametrize(
    ("replies", "masks", "trained"),
    [
        (["", "masked", "last"], [1, 0, 1], f"{END}last{END}"),
        (["It is 3", "It is 47"], [1], f"It is 47{END}"),
        (["It is 3", "It is 4", "It is 5"], [1, 0], f"It is 4{END}"),
    ],
)
def test_the_masks_of_a_run_belong_to_its_last_replies(replies, masks, trained):
    async def run(self, request, settings):
        ids = []
        for _ in replies:
            (choice,) = (await self.infer_engine.infer_async(request, settings)).choices
            ids.append(choice.token_ids)
            request.messages += [{"role": "assistant", "content": choice.message.content}]
            request.messages += [{"role": "user", "content": "again"}]
        ids = ids[-len(masks) :]
        mask = [[value] * len(own) for value, own in zip(masks, ids, strict=True)]
        return RolloutOutput(messages=request.messages[:-1], response_token_ids=ids, response_loss_mask=mask)

    register(run=run)
    (sample,), _ = play(f"{MINE} --loss_scale last_round", replies)
    assert smol_template().decode([sample.completion.token_ids]) == [trained]


def test_an_environment_is_built_where_its_methods_run():
    class Table(Env):
        def __init__(self, env_config):
            self.database = sqlite3.connect(":memory:")

        async def reset(self, request):
            return "go", {}, ""

        async def step(self, messages):
            return "", self.database.execute("select 7").fetchone()[0], True, {}

    envs["table"] = Table
    (sample,), _ = play("--gym_env table", ["a"])
    assert sample.completion.trajectory.infos["total_reward"] == 7


def test_an_episode_that_ran_out_of_time_earns_nothing_from_other_rewards():
    scorer = Scorer(config_of("--gym_env any --reward_funcs format").reward, {}, None)
    talk = Trajectory((), infos={"total_reward": -1.0})
    samples = [
        Sample(prompt_of(smol_template()), Completion(np.ones(1, np.int32), reason, trajectory=talk))
        for reason in ("stop", "timeout")
    ]
    assert score(scorer, samples) == [[0, None], [-1, None]]
