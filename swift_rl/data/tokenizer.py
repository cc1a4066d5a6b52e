"""Loads a model's tokenizer as its tokenizer.json defines it, and refuses one that loses text."""

import hashlib
import json
import logging
import random
from pathlib import Path
from typing import Any

from swift_rl.data.model_files import read_json
from swift_rl.data.moonshot import has_moonshot_tokenizer, load_moonshot_tokenizer
from swift_rl.errors import UsageError, one_line

logger = logging.getLogger(__name__)

_GENERIC_CLASS = "PreTrainedTokenizerFast"
"""It takes tokenizer.json as it is, in transformers 4 and 5. In 5, the other classes keep only its vocabulary."""
_NEEDS_CODE = (
    "it is code in the model's folder, which is never run. Convert it to a tokenizer.json, and in "
    "tokenizer_config.json remove auto_map and set tokenizer_class to PreTrainedTokenizerFast"
)
_WORDS = "what is two plus two? It's 4 , isn't it . \\frac{1}{20} café Привет 你好 🙂"
_LAYOUT = "\n\n    x\nx"
_SPLITS = "I'LL  1234567 3.14,\r\n\n\t  (camelCase_name) => {}\n e\u0301 \ufb01 \u0928\u092e\u0938\u094d\u0924\u0947  "
"""Where tokenizers' rules for splitting and normalising differ."""


def load_tokenizer(model_dir: Path, *, decodes: bool = True) -> Any:
    """Without `decodes`, as for a classifier, it may lose case and layout."""
    tokenizer, settings = _load(model_dir)
    if settings:
        logger.debug("%s: its tokenizer_class gives other ids than its tokenizer.json, which is used", model_dir)
    if not set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens):
        # Given only a config.json, transformers builds a tokenizer with no vocabulary.
        raise UsageError(f"{model_dir}: the tokenizer's files are missing")
    tokenizer.clean_up_tokenization_spaces = False  # It would drop the space of `4 , 5` wherever text is decoded.
    text = _spellable_text(tokenizer)
    ids = _encode(tokenizer, text)
    if decodes and (decoded := tokenizer.decode(ids)).strip(" ") != text:
        raise _loses_text(model_dir, f"{text!r} comes back as {decoded!r}")
    if " " in text and ids == _encode(tokenizer, text.replace(" ", "")):
        raise _loses_text(model_dir, "it drops the spaces between words")
    return tokenizer


def vocabulary_digest(tokenizer: Any) -> str:
    """Without the added tokens, in which the models of one family differ."""
    words = tokenizer.get_vocab().items() - tokenizer.get_added_vocab().items()
    return hashlib.sha256(json.dumps(sorted(words)).encode()).hexdigest()[:16]


def corrected_tokenizer_files(model_dir: Path) -> dict[str, str]:
    """The files, by name, that transformers and vLLM need instead of the model's own to tokenise as we do."""
    if has_moonshot_tokenizer(model_dir):
        config = read_json(model_dir / "tokenizer_config.json") | {"tokenizer_class": _GENERIC_CLASS}
        del config["auto_map"]
        vocabulary = _load(model_dir)[0].backend_tokenizer.to_str()
        return {"tokenizer.json": vocabulary, "tokenizer_config.json": json.dumps(config, indent=2)}
    if not (model_dir / "tokenizer.json").is_file() or not (settings := _load(model_dir)[1]):
        return {}
    return {"tokenizer_config.json": json.dumps(read_json(model_dir / "tokenizer_config.json") | settings, indent=2)}


def _load(model_dir: Path) -> tuple[Any, dict[str, Any]]:
    """The tokenizer, and the settings that tokenizer_config.json lacks to describe it."""
    from transformers import AutoTokenizer, TokenizersBackend

    try:
        if has_moonshot_tokenizer(model_dir):
            return load_moonshot_tokenizer(model_dir), {}
        # Beside a tekken.json, transformers would take Mistral's own library, which has no use for a chat template.
        named = AutoTokenizer.from_pretrained(model_dir, trust_remote_code=False, mistral_format=False)
        if TokenizersBackend not in type(named).__mro__[1:] or not (model_dir / "tokenizer.json").is_file():
            return named, {}
        generic = TokenizersBackend.from_pretrained(model_dir)
    except Exception as error:  # `tokenizers` raises a bare Exception for a damaged file.
        cause = _NEEDS_CODE if "trust_remote_code" in str(error) else one_line(error)
        raise UsageError(f"{model_dir}: cannot load the tokenizer: {cause}") from error
    if _agree(named, generic):
        return named, {}
    # The class's defaults, such as its end token, still hold.
    added = generic.get_added_vocab()
    settings = {role: token for role, token in named.special_tokens_map.items() if token in added}
    settings |= {"padding_side": named.padding_side, "model_input_names": named.model_input_names}
    for name, value in settings.items():
        setattr(generic, name, value)
    return generic, settings | {"tokenizer_class": _GENERIC_CLASS}


def _agree(named: Any, generic: Any) -> bool:
    """On awkward text, around each special token, and on a sample of the vocabulary in whatever languages it has."""
    sample = random.Random(0).choices(range(len(generic)), k=4000)
    around = [f"{token}x {token} x{token}\n" for token in {*named.all_special_tokens, *generic.all_special_tokens}]
    for text in (_WORDS + _LAYOUT, _SPLITS, generic.backend_tokenizer.decode(sample), *around):
        try:
            ids = generic.encode(text, verbose=False)
            if named.encode(text, verbose=False) != ids:
                return False
        except Exception:  # noqa: BLE001  (a bare one, where the class expects a token that the vocabulary lacks)
            return False
        if named.backend_tokenizer.decode(ids) != generic.backend_tokenizer.decode(ids):
            return False
    return True


def _spellable_text(tokenizer: Any) -> str:
    """A vocabulary need not have every script. One of whole words has no layout either."""
    if type(getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)).__name__ == "WordLevel":
        return " ".join([word for word in sorted(tokenizer.get_vocab()) if word.isalpha()][:8])

    def knows(character: str) -> bool:
        ids = _encode(tokenizer, character)
        return bool(ids) and tokenizer.unk_token_id not in ids and bool(tokenizer.decode(ids).strip())

    text = " ".join(word for word in _WORDS.split() if all(map(knows, word)))
    return text + _LAYOUT if knows("x") else text


def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _loses_text(model_dir: Path, how: str) -> UsageError:
    return UsageError(
        f"{model_dir}: the tokenizer loses text: {how}. Take the tokenizer's files from the model that this one was "
        "made from; transformers 5 damages some as it saves them"
    )
