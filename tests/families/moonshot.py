"""A small tokenizer in the layout that Moonshot AI publishes, and tiktoken as its reference."""

import base64
import json
import random

import tiktoken
from tiktoken._educational import bpe_train

PUBLISHED_PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PIECES = ["a", "Be", "XY", "'s", "'T", " ", "  ", "\n", "\r\n", "/", "}", "12", "世界", "\u3007", "の", "e\u0301", "🙂"]
SPECIAL = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 4: "<|im_assistant|>", 9: "[PAD]", 10: "[UNK]"}
WORDS = 400
VOCAB_SIZE = 416
TEMPLATE = "{% for m in messages %}<|im_user|>{{ m.content }}<|im_end|>{% endfor %}<|im_assistant|>"


def text(seed, pieces=PIECES):
    return "".join(random.Random(seed).choices(pieces, k=30))


def save_tokenizer(folder):
    """Its words span the pattern's boundaries, so that any other split gives other ids."""
    ranks = bpe_train("".join(map(text, range(40))), WORDS, r"(?s).{1,12}", visualise=None)
    lines = [f"{base64.b64encode(word).decode()} {rank}\n" for word, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    special = {token: WORDS + place for place, token in SPECIAL.items()}
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_moonshot.TikTokenTokenizer", None]},
        "added_tokens_decoder": {number: {"content": token, "special": True} for token, number in special.items()},
        "additional_special_tokens": ["<|im_end|>", "<|im_user|>", "<|im_assistant|>"],
        "chat_template": TEMPLATE,
        **{f"{role}_token": f"[{role.upper()}]" for role in ("bos", "eos", "pad", "unk")},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenization_moonshot.py").write_text("raise SystemExit")
    (folder / "tokenizer.json").unlink(missing_ok=True)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    return tiktoken.Encoding("moonshot", pat_str=PUBLISHED_PATTERN, mergeable_ranks=ranks, special_tokens=special)


def assert_tokenises_like(reference, tokenizer):
    for seed in range(300):
        words = text(seed, [*PIECES, "<|im_end|>", "[UNK]"])
        assert tokenizer.encode(words) == (ids := reference.encode(words, allowed_special="all")), words
        assert tokenizer.decode(ids) == words
