"""From the words that follow a flag to its typed value."""

import codecs
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from swift_rl.config.options import Option
from swift_rl.errors import UsageError

BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)

_EXPECTED = {bool: "true or false", int: "a whole number", float: "a finite number"}
_MAY_BE_EMPTY = ("system", "response_prefix")


def convert(option: Option, flag: str, words: Sequence[str] | None, notices: list[str]) -> Any:
    """The value of `option`, which the user spelt `flag`. `words` is None for a flag with nothing after it."""
    if words is None:
        if option.kind is bool:
            return True
        raise UsageError(f"{flag} needs a value")
    if option.many:
        return tuple(_convert_word(option, flag, word, notices) for word in words)
    if len(words) != 1:
        raise UsageError(f"{flag} takes one value, not {len(words)}: check the quotes and dashes that follow it")
    free_text = option.kind is str and not option.choices
    if option.optional and not free_text and words[0].lower() in ("none", "null"):
        return None
    return _convert_word(option, flag, words[0], notices)


def _convert_word(option: Option, flag: str, word: str, notices: list[str]) -> Any:
    if not word and option.name not in _MAY_BE_EMPTY:
        raise UsageError(f"{flag} has an empty value; is a shell variable unset?")
    if "\0" in word:
        raise UsageError(f"{flag} has a NUL character in its value")
    if option.kind is str:
        return word
    if option.kind is dict:
        return _json_object(flag, word, notices)
    try:
        value = BOOLEANS[word.lower()] if option.kind is bool else option.kind(word)
        if math.isfinite(value):
            return value
    except (KeyError, ValueError, OverflowError):
        pass
    raise UsageError(f"{flag} takes {_EXPECTED[option.kind]}, not {word!r}")


def _json_object(flag: str, word: str, notices: list[str]) -> dict[str, Any]:
    inline = word.lstrip().startswith(("{", "["))
    text = word if inline else read_text(word, f"{flag} takes a JSON object or a file that holds one")
    try:
        try:
            value = json.loads(text)
        except json.JSONDecodeError:
            import json_repair  # The shell has usually eaten the quotes.

            value = json_repair.loads(text) or None
            notices.append(f"{flag}: not valid JSON, so it was read as {json.dumps(value)}")
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{flag}: cannot read its JSON: {error}") from error
    if not isinstance(value, dict):
        raise UsageError(f'{flag} takes a JSON object such as {{"key": "value"}}, not {word!r}')
    return value


def names_a_file(value: str) -> bool:
    """Of a flag that takes either text or a file."""
    return value.endswith(".txt") or os.path.isfile(os.path.expanduser(value))  # noqa: PTH111, PTH113  (any length)


def read_text(path: str, context: str) -> str:
    """A small text file, however an editor saved it. `context` opens the message if it cannot be read."""
    try:
        data = Path(path).expanduser().read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if utf16 else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise UsageError(f"{context}: {path!r} is not UTF-8 or UTF-16 text") from error
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"{context}: cannot read {path!r}: {getattr(error, 'strerror', error)}") from error
