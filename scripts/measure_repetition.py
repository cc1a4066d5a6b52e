"""Measure the loop detector: real texts cut, loops caught, tokens saved and cost.

docs/repetition.md has the figures, and repetition/corpus.py the texts, their sources and what it takes to fetch them.
Two tokenizers are tried. SmolLM2's writes numbers digit by digit. GPT-2's joins digits, and spends a token on every
space of padding.

Real texts: the held-out ones were chosen before any was measured, and set no threshold; `--corpus tuning` gives those
that did. Some of the maths is written by language models, and some of that really is stuck. So cut texts that hold an
exact loop are model-labelled in repetition/labels.json, as `honest` or `stuck model output`. Only a model's answer can
be stuck, and a text without a label counts as honest. The share of honest texts that are cut follows the mix of
sources: most are RSA test vectors padded with zeros, and sparse lists of factors with hundreds of commas in a row.

Loops: each kind has 100 constructed completions, which are up to 511 tokens of real text and then a loop up to 4,096
tokens. A slip drops, replaces or inserts a token. Tokens saved is the share of all their tokens that is never
generated. The model-labelled greedy completions of SmolLM2-135M-Instruct and distilgpt2 in
tests/rollout/model_completions.json are tried too; some reach their length cap before a rule could apply.

Cost: the CPU time of all checks for 256 completions of real text, with geometric lengths of mean 285 and at most 1,024.
"""

import argparse
import hashlib
import json
import random
import tempfile
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from statistics import median

import numpy as np
from repetition.corpus import HELD_OUT, Text, held_out_texts, tuning_texts
from tokenizers import Tokenizer

from swift_rl.rollout.repetition import FIRST_CHECK, LoopDetector

TOKENIZERS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
MODEL_COMPLETIONS = Path(__file__).parents[1] / "tests/rollout/model_completions.json"
LABELS = Path(__file__).parent / "repetition/labels.json"  # model-labelled, by the start of a text's SHA-256
CORPORA = {"held-out": held_out_texts, "tuning": tuning_texts}

LOOPS_PER_KIND = 100
LENGTH_CAP = 4_096

Encode = Callable[[str], list[int]]


def exact_loop(rng: random.Random, source: list[int], periods: tuple[int, int]) -> list[int]:
    return (source[: rng.randint(*periods)] * LENGTH_CAP)[:LENGTH_CAP]


def loop_with_slips(rng: random.Random, source: list[int], periods: tuple[int, int], rate: float) -> list[int]:
    """Each token is dropped, replaced or followed by a stray one with probability `rate`."""
    loop = []
    for token in exact_loop(rng, source, periods):
        stray = rng.choice(source)
        loop += rng.choice([[], [stray], [token, stray]]) if rng.random() < rate else [token]
    return loop


def loop_with_choices(rng: random.Random, source: list[int]) -> list[int]:
    """One place in the block takes one of three words, drawn afresh each round."""
    block, words = source[: rng.randint(8, 64)], rng.sample(source, 3)
    return [token for _ in range(LENGTH_CAP // len(block)) for token in (*block, rng.choice(words))]


def counter(rng: random.Random, encode: Encode, template: str) -> list[int]:
    numbers = count(rng.choice([0, 1, 41, 95, 990, 2019, 99_950]), rng.choice([1, 1, 1, 2, 10]))
    text = "".join(template.replace("{}", str(number)) for number in islice(numbers, 2 * LENGTH_CAP // len(template)))
    while len(tokens := encode(text)) < LENGTH_CAP:
        text += "".join(template.replace("{}", str(number)) for number in islice(numbers, len(tokens) // 4))
    return tokens


def made_loops(texts: list[list[int]], encode: Encode) -> Iterator[tuple[str, list[tuple[list[int], int]]]]:
    """For each kind of loop, completions that start as real text and then loop up to the cap, and where they turn."""
    rng = random.Random(0)
    sources = [text for text in texts if len(text) >= 512]
    counters = ["{}, ", "{} ", "{}\n", "Step {}: check again. ", "第{}步：再检查一次。", "x_{} = x_{} + 1\n"]  # noqa: RUF001
    kinds: dict[str, Callable[[list[int]], list[int]]] = {
        "exact, period 1-42": lambda source: exact_loop(rng, source, (1, 42)),
        "exact, period 43-512": lambda source: exact_loop(rng, source, (43, 512)),
        "counter in a phrase or alone": lambda source: counter(rng, encode, rng.choice(counters)),
        "one word of three choices": lambda source: loop_with_choices(rng, source),
        "1% slips, period 4-64": lambda source: loop_with_slips(rng, source, (4, 64), 0.01),
        "3% slips, period 4-64": lambda source: loop_with_slips(rng, source, (4, 64), 0.03),
        "5% slips, period 4-64": lambda source: loop_with_slips(rng, source, (4, 64), 0.05),
        "1% slips, period 65-400": lambda source: loop_with_slips(rng, source, (65, 400), 0.01),
    }
    for kind, make in kinds.items():
        openings = [rng.choice(sources)[: rng.randrange(512)] for _ in range(LOOPS_PER_KIND)]
        yield kind, [((opening + make(rng.choice(sources)))[:LENGTH_CAP], len(opening)) for opening in openings]


def cut_at(detector: LoopDetector, tokens: Sequence[int]) -> int | None:
    """Ask as the engine does, and return the length at which the completion would be stopped."""
    completion, end = array("i"), FIRST_CHECK
    while end <= len(tokens):
        completion.extend(tokens[len(completion) : end])
        if (next_check := detector.check(completion)) is None:
            return end
        end = next_check
    return None


def holds_exact_loop(tokens: list[int]) -> bool:
    """Whether the guarantee obliges any detector to cut this text. Shares no code with ours."""
    ids = np.array(tokens)
    for period in range(1, min(513, len(ids))):
        breaks = np.flatnonzero(np.concatenate(([True], ids[period:] != ids[:-period], [True])))
        if np.diff(breaks).max() - 1 + period >= max(256, 6 * period):
            return True
    return False


def report_cuts(detector: LoopDetector, corpus: dict[str, list[tuple[Text, list[int]]]]) -> None:
    """A cut text counts as honest unless its label says that a model was stuck."""
    labels = json.loads(LABELS.read_text())
    cuts = []
    for kind, texts in corpus.items():
        for (source, text), tokens in texts:
            if end := cut_at(detector, tokens):
                digest = hashlib.sha256(text.encode()).hexdigest()[:16]
                label, is_exact = labels.get(digest, "unlabelled"), holds_exact_loop(tokens)
                print(f"cut after {end} tokens, {digest}, {label}{', exact loop' * is_exact}: {source}")
                cuts.append((kind, label == "stuck model output", is_exact))
    print("\n| Kind | Texts | Median tokens | All cuts | Cuts of honest text | Of those, with an exact loop |")
    print("|---|---|---|---|---|---|")
    everything = [text for texts in corpus.values() for text in texts]
    for kind, texts in (corpus | {"all": everything}).items():
        found = [(stuck, is_exact) for cut_kind, stuck, is_exact in cuts if kind in (cut_kind, "all")]
        honest = [is_exact for stuck, is_exact in found if not stuck]
        honest_texts = len(texts) - (len(found) - len(honest))
        print(
            f"| {kind} | {len(texts)} | {median(len(tokens) for _, tokens in texts):.0f} "
            f"| {len(found)}: {len(found) / len(texts):.2%} "
            f"| {len(honest)}: {len(honest) / honest_texts:.2%} | {sum(honest)} |"
        )


def report_loops(detector: LoopDetector, kind: str, loops: list[tuple[list[int], int]]) -> None:
    ends = [(cut_at(detector, tokens), start, len(tokens)) for tokens, start in loops]
    delays = [end - start for end, start, _ in ends if end]
    saved = sum(length - end for end, _, length in ends if end) / sum(length for *_, length in ends)
    print(f"| {kind} | {len(delays)} of {len(loops)} | {median(delays or [np.nan]):.0f} | {saved:.0%} |")


def report_cost(token_text: Callable[[int], str], texts: list[list[int]]) -> None:
    rng = np.random.default_rng(0)
    sources = [text for text in texts if len(text) >= 1024]
    detector = LoopDetector(token_text)
    milliseconds = []
    for _ in range(21):
        lengths = rng.geometric(1 / 294, 256).clip(max=1024)  # a mean of 285 after the cap
        batch = [array("i", sources[rng.integers(len(sources))][:length]) for length in lengths]
        start = time.process_time()
        for tokens in batch:
            cut_at(detector, tokens)
        milliseconds.append(1000 * (time.process_time() - start))
    print(f"\n256 completions: {milliseconds[0]:.0f} ms at first, then a median of {median(milliseconds[1:]):.0f} ms")
    joined = array("i", [token for text in rng.permutation(len(sources))[:64] for token in sources[text]])
    for length in (1024, 4096, 32_768):
        completions = [joined[offset : offset + length] for offset in range(0, 32_000, 100)]
        start = time.process_time()
        for completion in completions:
            detector.check(completion)
        print(f"one call at {length} tokens: {1e6 * (time.process_time() - start) / len(completions):.0f} us")


def measure(name: str, texts: dict[str, list[Text]], min_tokens: int) -> None:
    print(f"\n## {name}")
    tokenizer = Tokenizer.from_pretrained(name)

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    def token_text(token: int) -> str:
        return tokenizer.decode([token])

    detector = LoopDetector(token_text, min_tokens)
    corpus = {kind: [(text, encode(text[1])) for text in found] for kind, found in texts.items()}
    report_cuts(detector, corpus)

    print("\n| Loop | Caught | Median tokens until cut | Tokens saved |\n|---|---|---|---|")
    sources = [tokens for kind in ("code", "maths", "Chinese") for _, tokens in corpus[kind]]
    for kind, loops in made_loops(sources, encode):
        report_loops(detector, kind, loops)
    written = json.loads(MODEL_COMPLETIONS.read_text())
    for label in sorted({row["label"] for row in written}):
        completions = [(encode(row["completion"]), 0) for row in written if row["label"] == label]
        report_loops(detector, f"written by a model: {label}", completions)
    report_cost(token_text, [tokens for found in corpus.values() for _, tokens in found])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", choices=CORPORA, default="held-out")
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "swift_rl_repetition")
    parser.add_argument("--no-file-cap", action="store_true", help="let a file give any number of texts")
    parser.add_argument("--min-tokens", type=int, default=FIRST_CHECK, help="as --repetition_min_tokens")
    args = parser.parse_args()
    root = args.cache.resolve()
    root.mkdir(parents=True, exist_ok=True)
    texts = {kind: CORPORA[args.corpus](root, kind, not args.no_file_cap) for kind in HELD_OUT}
    for name in TOKENIZERS:
        measure(name, texts, args.min_tokens)


if __name__ == "__main__":
    main()
