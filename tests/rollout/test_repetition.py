import inspect
import json
import random
import re
import textwrap
from array import array
from pathlib import Path

import pytest

from swift_rl.rollout.repetition import FIRST_CHECK, LoopDetector

MODEL_COMPLETIONS = json.loads(Path(__file__).with_name("model_completions.json").read_text())
VOCABULARY = 152_000
SPLITS = {
    "single digits": r"\d| ?[^\W\d]+|.",
    "three digits": r"\d{1,3}| ?[^\W\d]+|.",
    "digits with their space": r" ?\d{1,3}| ?[^\W\d]+|.",
}
DATA_ROWS = ["{}, ", "{} ", "{}\n", "a[{}] = a[{}] + 25\n", '  "{}":"y",\n', '"{}","adult","no",69.5\n']
each_tokenizer = pytest.mark.parametrize("split", SPLITS)


def cut_at(tokens, detector=None):
    detector = detector or LoopDetector(None)
    completion, wanted = array("i"), FIRST_CHECK
    while (end := wanted) <= len(tokens):
        completion.extend(tokens[len(completion) : end])  # raises if the detector kept a view of the array
        if (wanted := detector.check(completion)) is None:
            return end
        assert wanted > end
    return None


def text_cut_at(text, split, min_tokens=256):
    pieces = re.findall(SPLITS[split], text, re.DOTALL)
    vocabulary = sorted(set(pieces))
    ids = {piece: index for index, piece in enumerate(vocabulary)}
    return cut_at([ids[piece] for piece in pieces], LoopDetector(vocabulary.__getitem__, min_tokens))


def noise(rng, length, alphabet=VOCABULARY):
    return rng.choices(range(alphabet), k=length)


def deadline(period):
    return max(256, 6 * period)


def first_exact_loop(tokens):
    matches = dict.fromkeys(range(1, 513), 0)
    for index, token in enumerate(tokens):
        for period in range(1, min(index, 512) + 1):
            matches[period] = matches[period] + 1 if token == tokens[index - period] else 0
            if matches[period] + period >= deadline(period):
                return index + 1
    return None


def test_an_exact_loop_of_any_period_ends_in_time():
    rng = random.Random(0)
    detector = LoopDetector(None)
    for period in range(1, 513):
        opening = noise(rng, rng.choice([0, rng.randrange(600)]))
        block = noise(rng, period, alphabet=rng.choice([2, 10, VOCABULARY]))
        tokens = (opening + block * 300)[: len(opening) + deadline(period)]
        end = cut_at(tokens, detector)
        assert end is not None and end > len(opening), period


@pytest.mark.parametrize("period", [1, 2, 42, 43, 104, 511, 512])
@pytest.mark.parametrize("uneven", [False, True])
def test_no_look_puts_the_next_one_past_the_deadline(period, uneven):
    rng = random.Random(period)
    block = [7] * (period - 1) + [8] if uneven else noise(rng, period)
    tokens = array("i", noise(rng, 5000) + block * 256)
    end = 5000 + deadline(period)
    detector = LoopDetector(None)
    assert detector.check(tokens[:end]) is None
    assert all((detector.check(tokens[:length]) or end) <= end for length in range(end - 260, end, 1 + 6 * uneven))


def test_short_completions_are_cut_exactly_where_a_plain_search_finds_a_loop():
    rng = random.Random(0)
    ends = []
    for _ in range(20):
        tokens = []
        while len(tokens) < 700:  # ids whose bytes also match when misaligned
            block = rng.choices([0, 1, 256, 257, 65_536], k=rng.choice([1, 2, 7, 42, 43, 60]))
            tokens += (block * 400)[: deadline(len(block)) + rng.choice([-100, -2, -1, -1, 0])]
        ends.append(cut_at(tokens[:700]))
        assert ends[-1] == first_exact_loop(tokens[:700])
    assert None in ends and any(ends)


@pytest.mark.parametrize("min_tokens", [257, 512, 1000, 2000, 5000])
def test_a_longer_deadline_spares_shorter_repeats_and_still_holds(min_tokens):
    rng, detector = random.Random(min_tokens), LoopDetector(None, min_tokens)
    for period in (1, 2, 42, 43, 170, 512):
        opening, loop = noise(rng, rng.randrange(600)), noise(rng, period) * 6000
        end = len(opening) + max(min_tokens, 6 * period)
        assert cut_at((opening + loop)[:end], detector) is not None
        assert cut_at(opening + loop[: min_tokens - 20] + noise(rng, 300), detector) is None
    assert cut_at(noise(rng, 300) + [0] * (min_tokens - 1) + noise(rng, 300), detector) is None


def test_text_that_does_not_repeat_is_seldom_read():
    assert LoopDetector(None).check(noise(random.Random(0), 1000)) > 1150


@pytest.mark.parametrize(("period", "rounds"), [(1, 255), (10, 25), (60, 5), (200, 4), (512, 4)])
def test_repetition_that_stops_survives(period, rounds):
    rng = random.Random(period)
    assert cut_at(noise(rng, 300) + noise(rng, period) * rounds + noise(rng, 600)) is None


@pytest.mark.parametrize("alphabet", [2, 3, 10, 100, VOCABULARY])
def test_random_tokens_survive(alphabet):
    assert cut_at(noise(random.Random(alphabet), 8000, alphabet)) is None


def numbered(template, numbers):
    return "".join(template.replace("{}", str(number)) for number in numbers)


@each_tokenizer
@pytest.mark.parametrize("template", ["Step {}: check again. ", "第{}步。", *DATA_ROWS])
@pytest.mark.parametrize(("first", "step"), [(1, 1), (41, 1), (990, 1), (99_980, 1), (0, 5), (2010, -1)])
def test_a_counter_is_cut(split, template, first, step):
    end = text_cut_at(numbered(template, range(first, first + 1800 * step, step)), split)
    assert 1536 <= end <= 1750 if template in DATA_ROWS else end <= 1000


@pytest.mark.parametrize("min_tokens", [256, 1024, 4096])
@pytest.mark.parametrize("template", [" All work and no play.", " Step {}: check again.", " {},", " 0,"])
def test_a_long_number_is_no_evidence_against_the_text_after_it(min_tokens, template):
    rng = random.Random(0)
    for digits in (0, 700, 1500, 6000):
        opening = "".join(rng.choices("0123456789", k=digits))
        end = text_cut_at(opening + numbered(template, range(4000)), "single digits", min_tokens)
        assert min_tokens <= end - digits <= max(1536, min_tokens * 4 // 3) + 400, digits


@each_tokenizer
@pytest.mark.parametrize("template", DATA_ROWS)
def test_numbered_data_survives_if_the_count_breaks_now_and_then(split, template):
    rng = random.Random(0)
    rows = 1200 // len(re.findall(SPLITS[split], template.replace("{}", "10000"), re.DOTALL))
    starts = [rng.randrange(10_000, 90_000) for _ in range(4)]
    assert text_cut_at("".join(numbered(template, range(start, start + rows)) for start in starts), split) is None


@each_tokenizer
def test_a_counter_in_prose_is_cut_although_it_skips(split):
    assert text_cut_at(numbered("Step {}: check again. ", (n for n in range(400) if n % 40)), split) <= 1000


@each_tokenizer
def test_a_numbered_paragraph_is_cut(split):
    paragraph = " ".join(inspect.getdoc(random).split()[:90])
    text = "".join(f"Attempt {number}. {paragraph}\n" for number in range(7, 16))
    assert text_cut_at(text, split) is not None


def test_a_loop_with_scattered_slips_is_cut():
    rng = random.Random(0)
    for _ in range(50):
        tokens = noise(rng, rng.randrange(300))
        start = len(tokens)
        for token in (noise(rng, rng.randint(4, 64)) * 500)[:2000]:
            slips = [[], noise(rng, 1), [token, *noise(rng, 1)]]
            tokens += rng.choice(slips) if rng.random() < 0.015 else [token]
        assert cut_at(tokens) > start


@each_tokenizer
def test_a_loop_that_varies_its_wording_is_cut(split):
    rng = random.Random(0)
    openers = rng.choices(["Wait", "Hmm", "But no"], k=90)
    text = "".join(f"{opener}, that is not right, so let me check the sum of 12 and 30 again. " for opener in openers)
    assert text_cut_at(text, split) <= 1000


def honest_texts():
    rng = random.Random(0)
    names = [name for name in dir(inspect) if name.isalpha()]
    settings = dict.fromkeys(["enabled", "visible", "shared", "locked", "cached", "signed"], True)
    return {
        "code": inspect.getsource(textwrap),
        "records that differ in a name": json.dumps([{"name": name, **settings} for name in names], indent=2),
        "records that differ in a number": json.dumps([{"id": n, **settings} for n in rng.sample(range(999), 60)]),
        "numbered rows of data": "".join(f"| {row} | {rng.randrange(100)} | ok |\n" for row in range(300)),
        "column of two values": ",".join(rng.choices(["0.00", "1.00"], k=400)),
        "matrix of zeros and ones": " ".join(f"{bit:.8e}" for bit in rng.choices([0, 1], k=400)),
        "sparse matrix": str([rng.choices([0, 1], [9, 1], k=30) for _ in range(30)]),
        "short table that counts up": "".join(f"| Channel {n} | DMA {n} | tcf{n} |\n" for n in range(32)),
        "squares": "".join(f"The square of {n} is {n * n}.\n" for n in range(200)),
        "padded table": "".join(f"| {name:<90} | {len(name):<60} |\n" for name in names),
        "long number": str(7**4000),
        "binary number": bin(7**1500),
    }


@each_tokenizer
@pytest.mark.parametrize("kind", honest_texts())
def test_honest_repetition_survives(split, kind):
    assert text_cut_at(honest_texts()[kind], split) is None


@pytest.mark.parametrize(("label", "cut"), [("short loop", True), ("paragraph loop", True), ("no loop", False)])
def test_what_a_model_wrote_is_cut_only_if_it_loops(label, cut):
    completions = [row["completion"].encode() for row in MODEL_COMPLETIONS if row["label"] == label]
    assert {cut_at(completion, LoopDetector(chr)) is not None for completion in map(list, completions)} == {cut}


def test_counters_that_a_model_wrote_in_prose_are_cut():
    counters = [row["completion"] for row in MODEL_COMPLETIONS if row["label"] == "counter"]
    in_prose = [text for text in counters if re.search(r"[a-z] [a-z]", text[-200:], re.IGNORECASE)]
    assert len(in_prose) == 3 and all(text_cut_at(text, "single digits") for text in in_prose)


def test_tokens_are_decoded_only_when_needed_and_once():
    decoded = []
    detector = LoopDetector(lambda token: decoded.append(token) or "word")
    assert not decoded
    tokens = noise(random.Random(0), 4000)
    cut_at(tokens, detector)
    cut_at(tokens, detector)
    assert 0 < len(decoded) == len(set(decoded)) < len(tokens) / 2


def test_only_the_end_of_a_completion_is_read():
    unreadable_start = [None] * 28_000
    assert LoopDetector(None).check(unreadable_start + noise(random.Random(0), 4096)) is not None


@pytest.mark.parametrize("text", ["²", "٣", "9" * 40, "", "1.5"])
def test_odd_number_tokens_do_no_harm(text):
    assert cut_at(noise(random.Random(0), 1000, alphabet=50), LoopDetector(lambda _: text)) is None


def test_an_empty_completion_is_not_looping():
    assert LoopDetector(None).check([]) == FIRST_CHECK
