"""The syntax of a dataset source: `[hf::|ms::]path_or_id[:a/b][#N]`."""

import os
import re
from dataclasses import dataclass
from typing import Literal

from swift_rl.errors import UsageError

type Hub = Literal["hf", "ms"]

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_HUBS: dict[str, Hub] = {"hf": "hf", "ms": "ms"}


@dataclass(frozen=True)
class Source:
    hub: Hub | None
    """The hub that the text names, if it names one."""
    path: str
    """A file, a folder or a hub id."""
    subsets: tuple[str, ...] = ()
    count: int | None = None
    """How many rows to draw; None means each row once."""


def parse_source(text: str) -> Source:
    """Split a source into its parts. A path that exists is never split, whatever characters it has."""
    rest = os.path.expanduser(text)  # noqa: PTH111  (Path would also rewrite the rest of the text)
    hub, count = None, None
    subsets: tuple[str, ...] = ()
    if not exists(rest) and "#" in rest:
        rest, _, digits = rest.rpartition("#")
        if not (digits.isdecimal() and len(digits) < 19 and int(digits) > 0):
            raise UsageError(f"dataset {text!r}: no such path, and what follows '#' is not a row count above 0")
        count = int(digits)
    if not exists(rest) and "::" in rest:
        prefix, _, rest = rest.partition("::")
        if (hub := _HUBS.get(prefix.lower())) is None:
            raise UsageError(f"dataset {text!r}: the hub before '::' must be hf or ms")
    if "://" in rest:
        raise UsageError(f"dataset {text!r}: a URL cannot be read; give a file, a folder or a hub id")
    if not exists(rest) and ":" in rest:
        rest, _, names = rest.rpartition(":")
        subsets = tuple(names.split("/"))
        if not all(subsets):
            raise UsageError(f"dataset {text!r}: no such path, and a subset name after ':' is empty")
    if not rest:
        raise UsageError(f"dataset {text!r} names no path or hub id")
    return Source(hub, rest, subsets, count)


def exists(path: str) -> bool:
    """Unlike `Path.exists`, false for an empty, over-long or forbidden path."""
    return os.path.exists(path)  # noqa: PTH110
