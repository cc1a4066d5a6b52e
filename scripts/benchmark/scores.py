"""The benchmark's rewards, for every contender."""

import re
import zlib


def checksum(completions: list[str], **_: object) -> list[float]:
    """As good as random, so that every group has an advantage and none can be skipped."""
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]


def last_number(completions: list[str], solution: list[str], **_: object) -> list[float]:
    return [float(re.findall(r"\d+", text)[-1:] == [right]) for text, right in zip(completions, solution, strict=True)]
