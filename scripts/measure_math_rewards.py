"""Measure how `accuracy` and `math` score right answers and near misses. See docs/math_rewards.md.

Each answer is tried in a box and in answer tags, against the bare answer and against the worked solution. The other
spellings and the near misses are made by editing text, with no help from the code that is measured. An answer without
its unit or its `x =` counts as right, and one that has no other spelling here is tried unchanged.

GSM8K is by Cobbe et al. (2021). MATH-500 is Lightman et al.'s (2023) subset of MATH, by Hendrycks et al. (2021).
"""

import argparse
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from swift_rl.rewards import MathAccuracy, MathORM

FORMS = ["So the result is $\\boxed{%s}$.", "<think>Let me see.</think>\n<answer>%s</answer>"]
RIGHT, NEAR_MISSES = ("right", "respelt"), ("fragment", "changed digit", "changed sign")
LEAST_RIGHT, MOST_NEAR_MISSES = 0.995, 0.002

# What an answer means the same without: a unit, a currency sign, or the name of the unknown.
DECORATION = re.compile(r"\^\\circ|(?<=[\d}]) ?\\(?:text|mbox)\{.*\}(?:\^2)?$|^\\\$|^[a-z] ?(?:=|\\in) ?")
SEPARATOR = re.compile(r"(?<=\d),(?:\\! ?)?(?=\d{3}\b(?![)\]]))")


class Problem(NamedTuple):
    answer: str
    worked: str


def read_problems(path: Path) -> list[Problem]:
    with path.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    return [
        Problem(row["answer"], row["solution"])
        if "solution" in row
        else Problem(row["answer"].rpartition("####")[2].strip(), row["answer"])
        for row in rows
    ]


def respelt(answer: str) -> str:
    """The same value in other characters."""
    value = SEPARATOR.sub("", DECORATION.sub("", answer))
    if re.fullmatch(r"-?\d+", value):
        return f"{int(value):,}.0"
    value = re.sub(r"^(-?)\\d?frac\{(\d+)\}\{(\d+)\}$", r"\1\2/\3", value)
    value = re.sub(r"^([^-+=()\\,]+) ?\+ ?([^-+=()\\,]+)$", r"\2 + \1", value)
    value = re.sub(r"^(\d+) ?\\sqrt\{(\d+)\}$", lambda root: rf"\sqrt{{{int(root[1]) ** 2 * int(root[2])}}}", value)
    value = re.sub(r"^\\text\{\(?(\w+)\)?\}$", r"\1", value)
    return re.sub(r"\\left|\\right", "", value).replace(r"\frac", r"\dfrac").replace("pmatrix", "bmatrix")


def near_misses(answer: str, source: random.Random) -> Iterator[tuple[str, str]]:
    """The kind of each, and its text."""
    value = SEPARATOR.sub("", DECORATION.sub("", answer))
    numbers = re.findall(r"-?\d*\.?\d+", value)
    parts = [*numbers[:1], *numbers[-1:], *re.split(r" [-+] |\\cup|\\pm|(?<=\d),(?![^(]*[)\]])", value)]
    if re.fullmatch(r"-?[\d.]{2,}", value):
        parts += [value[:-1], value[1:]]
    for part in dict.fromkeys(part.strip() for part in parts):
        if re.search(r"\w", part) and part != value and not same_number(part, value):
            yield "fragment", part
    if digits := [match.start() for match in re.finditer(r"\d", re.sub(r"(?<=\})\^2$", "", answer))]:
        place = source.choice(digits)
        digit = source.choice([digit for digit in "123456789" if digit != answer[place]])
        yield "changed digit", answer[:place] + digit + answer[place + 1 :]
    if sign := re.search(r"[-+]", answer):
        yield "changed sign", answer[: sign.start()] + {"-": "+", "+": "-"}[sign[0]] + answer[sign.end() :]
    elif (number := re.search(r"\\d?frac|\\sqrt|\\pi|[\d.]+", answer)) and not same_number(number[0], "0"):
        yield "changed sign", f"{answer[: number.start()]}-{answer[number.start() :]}"


def same_number(one: str, other: str) -> bool:
    return all(re.fullmatch(r"-?(\d+\.?\d*|\.\d+)", text) for text in (one, other)) and float(one) == float(other)


def measure(path: Path, seed: int) -> bool:
    """Prints a file's rows of the table, and every case that is scored wrongly. Returns whether the targets are met."""
    source, cases = random.Random(seed), []
    for problem in read_problems(path):
        for kind, answer in [
            ("right", problem.answer),
            ("respelt", respelt(problem.answer)),
            *near_misses(problem.answer, source),
        ]:
            cases += [(kind, form % answer, gold) for form in FORMS for gold in problem]
    kinds, completions, solutions = zip(*cases, strict=True)
    met = True
    for name, reward in (("accuracy", MathAccuracy()), ("math", MathORM())):
        scores: dict[str, list[float]] = {kind: [] for kind in (*RIGHT, *NEAR_MISSES)}
        for kind, text, gold, score in zip(kinds, completions, solutions, reward(completions, solutions), strict=True):
            scores[kind].append(score or 0)
            if score != (kind in RIGHT):
                print(f"  {name} gives {score} to {text!r} against {gold[-60:]!r}")
        cells = [f"{kind} {sum(values):,.0f} of {len(values):,}" for kind, values in scores.items()]
        print(f"{path.name}, {name}, scored 1: {'; '.join(cells)}")
        right, wrong = ([score for kind in group for score in scores[kind]] for group in (RIGHT, NEAR_MISSES))
        met &= sum(right) >= LEAST_RIGHT * len(right) and sum(wrong) <= MOST_NEAR_MISSES * len(wrong)
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="GSM8K or MATH-500, as JSON lines")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    results = [measure(path, options.seed) for path in options.files]
    raise SystemExit(0 if all(results) else "A target is missed.")
