"""Reads the tokenizer of Moonlight and Kimi, which is published as a tiktoken vocabulary and code that we never run."""

import base64
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from swift_rl.data.model_files import read_json

_CLASSES = ("tokenization_moonshot.TikTokenTokenizer", "tokenization_kimi.TikTokenTokenizer")
_UPPER, _LOWER = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
)
_SPLIT = "|".join((r"\p{Han}+", *_WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+|\s+(?!\S)|\s+"))
"""GPT-4o's way of splitting text, with Chinese characters kept apart. transformers' conversion would use GPT-4's."""


def has_moonshot_tokenizer(model_dir: Path) -> bool:
    if (model_dir / "tokenizer.json").is_file() or not (model_dir / "tiktoken.model").is_file():
        return False
    return any(name in str(read_json(model_dir / "tokenizer_config.json").get("auto_map")) for name in _CLASSES)


def load_moonshot_tokenizer(model_dir: Path) -> Any:
    from tokenizers import AddedToken
    from transformers import TokenizersBackend
    from transformers.convert_slow_tokenizer import TikTokenConverter

    lines = (model_dir / "tiktoken.model").read_bytes().splitlines()
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, filter(None, lines))}
    converter: Any = TikTokenConverter(pattern=_SPLIT)
    converter.load_tiktoken_bpe = lambda _: ranks  # tiktoken's reader caches by path, and would miss a changed file.
    backend = converter.converted()
    settings = read_json(model_dir / "tokenizer_config.json")["added_tokens_decoder"]
    added = {int(token_id): token for token_id, token in settings.items()}
    for token_id in range(len(ranks), max(added) + 1):
        token = added.get(token_id, {"content": f"<|reserved_token_{token_id}|>"})
        backend.add_tokens([AddedToken(token["content"], normalized=False, special=token.get("special", True))])
    with NamedTemporaryFile() as file:  # Given the object instead, transformers would convert the vocabulary again.
        backend.save(file.name)
        return TokenizersBackend.from_pretrained(model_dir, tokenizer_file=file.name)
