"""Completions end, hold only usable ids, and come back to the request that asked for them."""

import json
import re
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from swift_rl.config import GuardConfig, SamplingConfig
from swift_rl.errors import UsageError
from swift_rl.records import Completion
from swift_rl.rollout import EngineError, Request
from tests import tiny
from tests.rollout.helpers import (
    build,
    check_embeddings,
    gaps,
    greedy,
    guards,
    ids,
    random_prompts,
    reference,
    scripted,
    tokens_of,
    without_stop_ids,
)

CONTEXT, PREFILL_BUDGET = 2048, 64
(CONFIG_STOP,), (GENERATION_STOP,), (IMAGE,) = ids("?"), ids("+"), ids("q")
UNUSABLE = [tiny.PAD, IMAGE, 46, 47]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each of the model's files names another stop token."""
    folder = tiny.save_model(
        tmp_path_factory.mktemp("llama"),
        max_position_embeddings=CONTEXT,
        eos_token_id=CONFIG_STOP,
        image_token_id=IMAGE,
    )
    tiny.save_tokenizer(folder, eos="<|endoftext|>")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [GENERATION_STOP], "top_k": 1}))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return tiny.load_plain(folder)


@pytest.fixture(scope="module")
def engine(folder):
    return build(folder, engine_kwargs={"max_num_batched_tokens": PREFILL_BUDGET, "enable_prompt_embeds": True})


@pytest.fixture(scope="module")
def unguarded(folder):
    guard = GuardConfig(stop_repetition=False, ban_unusable_tokens=False, stop_on_template_tokens=False)
    return build(folder, guard, vllm_enable_prefix_caching=False)


def say(engine, script, length=CONTEXT, **sampling):
    with scripted(engine, [0, *script]):
        return engine.generate([Request(ids("a"))], greedy(length, **sampling))[0]


PARAGRAPH = "a long walk by the river, then tea at noon, and a letter to a friend who lives far away.\n"


@pytest.mark.parametrize(
    ("text", "most"),
    [
        ("a" * CONTEXT, 256),
        ("and so on, " * 100, 256),
        (PARAGRAPH * 12, 6 * len(PARAGRAPH)),
        ("".join(f"step {number}\n" for number in range(1, 300)), 1800),
    ],
    ids=["character", "phrase", "paragraph", "counter"],
)
def test_a_loop_is_ended(engine, unguarded, text, most):
    guarded = say(engine, ids(text))
    assert (guarded.finish_reason, guarded.truncated) == ("repetition", True)
    assert len(guarded.token_ids) <= most
    assert guarded.token_ids.tolist() == ids(text)[: len(guarded.token_ids)]

    # Unguarded, it goes on past that point. A resumed completion is guarded like any other, and saves the steps before.
    begun, cap = Completion(guarded.token_ids[:-32], "timeout"), len(guarded.token_ids) + 32
    with scripted(unguarded, [0, *ids(text)]):
        (runaway,) = unguarded.generate([Request(ids("a"), resumed=begun)], greedy(cap))
    assert (runaway.finish_reason, runaway.token_ids.tolist()) == ("length", ids(text)[:cap])


def test_a_long_run_that_is_meant_can_be_allowed(engine, folder):
    script, lenient = [*ids("0" * 300), tiny.TURN_END], build(folder, GuardConfig(repetition_min_tokens=400))
    assert say(engine, script).finish_reason == "repetition"
    assert say(lenient, script).token_ids.tolist() == script
    assert len(say(lenient, ids("0" * CONTEXT)).token_ids) == 400


@pytest.mark.parametrize("stop", [tiny.TEXT_END, CONFIG_STOP, GENERATION_STOP, tiny.TURN_END])
@pytest.mark.parametrize("length", [3, 16], ids=["at the cap", "before the cap"])
def test_every_source_of_stop_ids_counts(engine, stop, length):
    completion = say(engine, [*ids("hi"), stop, *ids("more")], length)
    assert (completion.token_ids.tolist(), completion.finish_reason) == ([*ids("hi"), stop], "stop")


def test_stop_ids_may_be_many_and_beyond_the_vocabulary(tmp_path):
    engine = build(tiny.save_model(tmp_path, vocab_size=1024), GuardConfig(ban_unusable_tokens=False))
    with patch.object(engine, "stop_token_ids", frozenset(range(500, 2000))):
        assert say(engine, [*ids("hi"), 1000, *ids("more")], 16).token_ids.tolist() == [*ids("hi"), 1000]


def test_ids_that_the_user_masks_are_among_the_banned(folder):
    engine = build(folder, engine_kwargs={"masked_token_ids": ids("z")})
    assert engine.banned_token_ids == sorted(UNUSABLE + ids("z"))
    assert say(engine, ids("z"), 1).token_ids[0] != ids("z")[0]


def test_without_the_template_s_stop_id_the_model_talks_on(unguarded):
    assert say(unguarded, [*ids("hi"), tiny.TURN_END, *ids("more")], 16).finish_reason == "length"


def test_a_stop_word_ends_the_completion_and_stays_in_it(engine):
    completion = say(engine, ids("one two. three"), 32, stop_words=("never", "o. t"))
    assert (completion.token_ids.tolist(), completion.finish_reason) == (ids("one two. t"), "stop")


@pytest.mark.parametrize(
    ("text", "sampling", "reason"),
    [
        ("and so on, " * 100, {}, "repetition"),
        ("one two. three", {"stop_words": ("o. t",)}, "stop"),
        (PARAGRAPH, {}, "length"),
    ],
)
def test_a_resumed_completion_ends_where_an_unbroken_one_does(engine, text, sampling, reason):
    cap = len(text) - 2
    unbroken = say(engine, ids(text), cap, **sampling)
    paused = Completion(unbroken.token_ids[:-2], "timeout", np.full(len(unbroken.token_ids) - 2, -7, np.float32))
    with scripted(engine, [0, *ids(text)]):
        (resumed,) = engine.generate([Request(ids("a"), logprobs=True, resumed=paused)], greedy(cap, **sampling))
    assert tokens_of([resumed]) == tokens_of([unbroken]) and resumed.finish_reason == unbroken.finish_reason == reason
    assert resumed.logprobs.tolist() == [*paused.logprobs, 0, 0]


def test_prompt_and_completion_stay_within_the_context(engine):
    prompts = random_prompts([CONTEXT - 1, CONTEXT - 5, 10])
    with without_stop_ids(engine):
        completions = engine.generate([Request(prompt) for prompt in prompts], greedy(20))
    assert [(len(c.token_ids), c.finish_reason) for c in completions] == [(1, "length"), (5, "length"), (20, "length")]


def test_padding_and_placeholders_are_never_sampled(engine, unguarded):
    def sampled(engine):
        hot = SamplingConfig(max_completion_length=32, temperature=2.0)
        return set(np.concatenate(tokens_of(engine.generate([Request(ids("a"))] * 128, hot))).tolist())

    assert sampled(unguarded) == set(range(tiny.VOCAB_SIZE))
    engine.score([ids("score lifts the ban, and must restore it")])
    assert sampled(engine) == set(range(tiny.VOCAB_SIZE)) - set(UNUSABLE)
    for token in UNUSABLE:
        assert say(unguarded, [token], 1).token_ids[0] == token != say(engine, [token], 1).token_ids[0]


def test_logprobs_follow_temperature_and_top_p(engine, model):
    prompts = random_prompts(range(1, 33))
    sampling = SamplingConfig(max_completion_length=1, temperature=0.6, top_p=0.8)
    completions = engine.generate([Request(prompt, logprobs=True) for prompt in prompts], sampling)
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = model(torch.tensor([prompt])).logits[0, -1].detach() / 0.6
        chances = logits.index_fill(0, torch.tensor(UNUSABLE), -torch.inf).softmax(0)
        ranked = chances.sort(descending=True).values
        kept = ranked[ranked.cumsum(0) - ranked < 0.8].sum()
        assert completion.logprobs[0] == pytest.approx((chances[completion.token_ids[0]] / kept).log().item(), abs=1e-4)


@pytest.mark.parametrize("temperature", [0.6, 1.0])
def test_the_policy_s_logprobs_leave_out_top_k_top_p_and_penalties_which_still_act(engine, folder, model, temperature):
    prompts, own = random_prompts(range(1, 17)), build(folder, policy_temperature=temperature)
    requests = [Request(prompt, seed=seed, logprobs=True) for seed, prompt in enumerate(prompts)]
    shaping = {"top_k": 5, "top_p": 0.8, "repetition_penalty": 1.3}
    sampling = SamplingConfig(max_completion_length=8, temperature=temperature, **shaping)
    as_sampled, as_trained = engine.generate(requests, sampling), own.generate(requests, sampling)
    assert tokens_of(as_trained) == tokens_of(as_sampled)
    assert gaps(engine, model, prompts, as_sampled, temperature).mean() > 0.1
    assert gaps(own, model, prompts, as_trained, temperature).max() < 1e-4
    np.testing.assert_allclose(own.score(prompts)[-1], reference(model, prompts[-1][:1], prompts[-1][1:]), atol=1e-4)


def test_sampling_far_hotter_than_the_policy(engine, folder):
    requests = [Request(prompt, seed=seed) for seed, prompt in enumerate(random_prompts(range(1, 17)))]
    sampled = {
        (own, temperature): tokens_of(
            own.generate(requests, SamplingConfig(max_completion_length=8, temperature=temperature))
        )
        for own in (engine, build(folder, policy_temperature=0.4))
        for temperature in (0.8, 1.0, 2.0, 2.5)
    }
    plain, tempered = list(sampled.values())[:4], list(sampled.values())[4:]
    assert tempered == plain and plain[0] != plain[1] and plain[2] != plain[3]


def test_a_seeded_request_gets_the_same_in_any_batch(engine):
    """Its prefill is cut into other chunks there."""
    requests = [Request(prompt, seed=seed) for seed, prompt in enumerate(random_prompts([150, 40, 200, 3]))]
    sampling = SamplingConfig(max_completion_length=12)
    together = tokens_of(engine.generate(requests, sampling))
    assert together == [tokens_of(engine.generate([request], sampling))[0] for request in requests]


def test_the_timeout_ends_stragglers_and_keeps_what_finished(engine):
    requests, heard = [Request(ids("slow"), logprobs=True), Request(ids("fast"), sampling=greedy(2))], []
    with without_stop_ids(engine), patch.object(engine, "_progress", lambda: time.sleep(0.02)):
        with guards(engine, rollout_timeout=0):
            whole = engine.generate(requests, greedy(60))
        with guards(engine, rollout_timeout=0.3):
            cut = engine.generate(requests, greedy(60), on_finished=lambda index, completion: heard.append(index))
    assert [completion.finish_reason for completion in (*whole, *cut)] == ["length", "length", "timeout", "length"]
    assert heard == [1, 0]
    assert 0 < len(cut[0].logprobs) < 60
    assert tokens_of(cut) == [tokens_of(whole)[0][: len(cut[0].logprobs)], tokens_of(whole)[1]]
    engine.clear_caches()  # Fails if a request were left behind.


def test_the_model_starts_before_a_large_batch_is_prepared(engine):
    requests, events = [Request(prompt) for prompt in random_prompts([PREFILL_BUDGET // 2] * 4)], []
    alone, prepare = [engine.generate([request], greedy(1))[0] for request in requests], engine._core.prepare
    engine.clear_caches()
    with (
        patch.object(engine._core, "prepare", lambda *args, **more: events.append("prepare") or prepare(*args, **more)),
        engine._core.model.register_forward_hook(lambda *_: events.append("pass")),
    ):
        assert tokens_of(engine.generate(requests, greedy(1))) == tokens_of(alone)
    assert events == ["prepare", "prepare", "pass"] * 2
    with pytest.raises(UsageError, match="request 4"):
        engine.generate([*requests, Request([])], greedy(1))
    engine.clear_caches()  # Fails if a request were left behind.


def test_a_group_s_prompt_is_prefilled_once(engine, unguarded):
    def tokens_computed(engine):
        counts = []

        def count(_module, _args, kwargs):
            counts.append(len(kwargs["positions"]))

        engine.clear_caches()
        with engine._core.model.register_forward_pre_hook(count, with_kwargs=True):
            engine.generate([Request(random_prompts([260])[0])] * 8, greedy(1))
        return sum(counts)

    assert tokens_computed(unguarded) == 8 * 260
    assert tokens_computed(engine) == 260 + 7 * 4  # Only whole blocks of the cache are shared.


def test_scores_of_512_random_prompts_match_transformers(engine, model):
    sequences = torch.randint(tiny.VOCAB_SIZE, (512, 25), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = model(sequences).logits[:, :-1].log_softmax(-1).gather(2, sequences[:, 1:, None])[..., 0]
    np.testing.assert_allclose(np.stack(engine.score(sequences.tolist())), expected, atol=1e-4)


def test_scores_at_the_edges_and_of_cached_prompts(engine, model):
    sequences = random_prompts([1, 2, PREFILL_BUDGET, PREFILL_BUDGET + 1, 1, CONTEXT - 1])
    for batch in (sequences, sequences, *([sequence] for sequence in sequences)):
        for sequence, scores in zip(batch, engine.score(batch), strict=True):
            np.testing.assert_allclose(scores, reference(model, sequence[:1], sequence[1:]), atol=1e-4)
    assert engine.score([]) == engine.generate([]) == []
    with pytest.raises(UsageError, match=f"request 1: .*maximum model length of {CONTEXT}"):
        engine.score(random_prompts([5, CONTEXT]))


def test_a_score_that_runs_out_of_time_is_an_error(engine):
    with guards(engine, rollout_timeout=1e-6), pytest.raises(EngineError, match="--rollout_timeout ran out"):
        engine.score(random_prompts([1000]))


def test_batched_embeddings_get_what_they_get_alone(engine, model):
    check_embeddings(engine, model)


def test_embeddings_need_an_engine_built_for_them(unguarded):
    with pytest.raises(UsageError, match=r"enable.prompt.embeds"):
        unguarded.generate([Request(prompt_embeds=torch.zeros(3, 64))])


BAD_REQUESTS = {
    "nothing": (Request(), "either token_ids or prompt_embeds"),
    "both": (Request([5], torch.zeros(1, 64)), "either token_ids or prompt_embeds"),
    "empty": (Request([]), "one or more ids"),
    "text": (Request("hello"), "flat list"),
    "nested": (Request([[5, 6]]), "flat list"),
    "negative": (Request([5, -1]), "negative"),
    "unknown id": (Request([5, tiny.VOCAB_SIZE]), "out of vocabulary"),
    "too long": (Request([5] * (CONTEXT + 1)), str(CONTEXT)),
    "fractional seed": (Request([5], seed=1.5), "seed"),
    "huge seed": (Request([5], seed=2**70), "seed"),
    "narrow embeddings": (Request(prompt_embeds=torch.zeros(3, 63)), r"\[tokens, 64\], not \[3, 63\]"),
    "no embeddings": (Request(prompt_embeds=torch.zeros(0, 64)), r"not \[0, 64\]"),
    "nan embeddings": (Request(prompt_embeds=torch.full((3, 64), torch.nan)), "finite"),
    "media for a text model": (Request([5], media={"image": [np.zeros((8, 8, 3), np.uint8)]}), "text-only"),
}


@pytest.mark.parametrize(("bad", "cause"), BAD_REQUESTS.values(), ids=BAD_REQUESTS)
def test_a_bad_request_is_named_and_leaves_the_engine_usable(engine, model, bad, cause):
    good = Request(ids("fine"), logprobs=True)
    with pytest.raises(UsageError, match=f"request 1: .*{cause}"):
        engine.generate([good, bad, good], greedy(4))
    assert gaps(engine, model, [ids("fine")], engine.generate([good], greedy(4))).max() < 1e-4


def test_a_callback_that_raises_leaves_the_engine_usable(engine):
    requests = [Request(ids("a"), sampling=greedy(1)), Request(ids("b"))]
    with without_stop_ids(engine):
        with pytest.raises(ZeroDivisionError):
            engine.generate(requests, greedy(50), on_finished=lambda index, completion: 1 / 0)
        engine.clear_caches()
        assert [len(tokens) for tokens in tokens_of(engine.generate(requests, greedy(5)))] == [1, 5]


def test_the_manual_s_example(tmp_path, capsys):
    page = (Path(__file__).parents[3] / "docs" / "rollout.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    names = {}
    exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny.save_model(tmp_path))), names)
    assert len(names["completions"]) == 4
    assert len(names["scores"]) == len(names["prompt"]) - 1
    assert names["engine"].weights_version == 1
    assert names["completions"][0].finish_reason in capsys.readouterr().out


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [([5, 6], "a list, not a Request"), (Request(prompt_embeds=np.zeros((2, 64))), "a torch.Tensor, not a ndarray")],
)
def test_a_request_of_the_wrong_type_is_named(engine, wrong, cause):
    with pytest.raises(UsageError, match=f"request 1: .*{cause}"):
        engine.generate([Request(ids("a")), wrong], greedy(2))
