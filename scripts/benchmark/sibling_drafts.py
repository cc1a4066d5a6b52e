"""How many decoding steps a rollout would save if each completion drafted from its group's other live completions.

Samples groups of answers with transformers, and replays them in step. A draft is what followed the longest match of a
completion's last tokens, in its prompt, itself or a sibling as far as that has got. A drafted token is accepted if it
is the one that was sampled, which has the very probability that rejection sampling would give it.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

type Group = tuple[list[int], list[list[int]]]
"""A prompt and its completions."""

LONGEST_MATCH = 8


def sample(model_name: str, questions: list[str], size: int, cap: int) -> list[Group]:
    tokenizer, model = AutoTokenizer.from_pretrained(model_name), AutoModelForCausalLM.from_pretrained(model_name)
    model, end, groups = model.cuda() if torch.cuda.is_available() else model.float(), tokenizer.eos_token_id, []
    settings = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": cap}
    torch.manual_seed(0)
    for question in questions:
        turns = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt").to(model.device)
        prompt = inputs["input_ids"][0].tolist()
        rows = model.generate(**inputs, num_return_sequences=size, **settings)[:, len(prompt) :].tolist()
        groups.append((prompt, [row[: row.index(end) + 1] if end in row else row for row in rows]))
    return groups


def draft(own: list[int], texts: list[list[int]], shortest_match: int, length: int) -> list[int]:
    for match in range(LONGEST_MATCH, shortest_match - 1, -1):
        for text in texts:
            for end in range(len(text) - 1, match - 1, -1):
                if text[end - match : end] == own[-match:]:
                    return text[end : end + length]
    return []


def replay(group: Group, shortest_match: int, length: int) -> tuple[list[int], int]:
    """The steps that each completion takes, and how many tokens are drafted."""
    prompt, completions = group
    known, steps, drafted = [0] * len(completions), [0] * len(completions), 0
    while running := [member for member, tokens in enumerate(completions) if known[member] < len(tokens)]:
        texts = [prompt + tokens[:count] for tokens, count in zip(completions, known, strict=True)]
        for member in running:
            guess, rest = draft(texts[member], texts, shortest_match, length), completions[member][known[member] :]
            pairs = zip(guess, rest, strict=False)
            accepted = next((place for place, (a, b) in enumerate(pairs) if a != b), min(len(guess), len(rest)))
            known[member] += accepted + 1
            steps[member] += 1
            drafted += len(guess)
    return steps, drafted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path, help="JSON lines with a `question`, such as GSM8K's")
    parser.add_argument("samples", type=Path, help="keeps the sampled groups, and is read if it exists")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--group", type=int, default=8)
    parser.add_argument("--cap", type=int, default=384)
    arguments = parser.parse_args()
    if not arguments.samples.exists():
        rows = arguments.questions.read_text().splitlines()[: arguments.prompts]
        questions = [json.loads(row)["question"] for row in rows]
        arguments.samples.write_text(json.dumps(sample(arguments.model, questions, arguments.group, arguments.cap)))
    groups: list[Group] = json.loads(arguments.samples.read_text())
    lengths = [len(tokens) for _, completions in groups for tokens in completions]
    print(f"{len(lengths)} completions of {sum(lengths) / len(lengths):.0f} tokens, at most {max(lengths)}")
    for shortest_match, length in ((1, 1), (1, 3), (2, 3), (3, 3), (2, 7)):
        replays = [replay(group, shortest_match, length) for group in groups]
        steps, drafted = [count for counts, _ in replays for count in counts], sum(count for _, count in replays)
        print(
            f"matches of {shortest_match}+ tokens, drafts of {length}: "
            f"{(sum(lengths) - sum(steps)) / drafted:.0%} accepted, {sum(lengths) / sum(steps):.2f} tokens a step, "
            f"{(sum(steps) + drafted) / sum(lengths):.2f} times the tokens computed, "
            f"and the last completion ends {1 - max(steps) / max(lengths):.0%} of the steps earlier"
        )


if __name__ == "__main__":
    main()
