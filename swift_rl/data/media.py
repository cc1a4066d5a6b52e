"""Reads a row's images, audio and video."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Collection
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from swift_rl.data.limits import DOWNLOAD_SECONDS, MAX_IMAGE_PIXELS, MAX_MEDIA_BYTES, BadRow
from swift_rl.data.messages import as_list
from swift_rl.errors import UsageError
from swift_rl.media import KINDS, MAX_SECONDS, Item, Picture, Sound, Video, open_stream
from swift_rl.threads import in_background

MEDIA_COLUMNS = tuple(f"{kind}s" for kind in KINDS)


def parse_media(value: Any, column: str) -> list[Any]:
    """Always a list; images as `{bytes, path}`, where `path` may also be a URL or base64."""
    single = isinstance(value, bytes) or (isinstance(value, str) and value.strip() and not value.startswith("["))
    items = [value] if single else as_list(value, column)
    files = [_as_file(item, column.removesuffix("s")) for item in items]
    return files if column == "images" else items


def _as_file(item: Any, kind: str) -> dict[str, Any]:
    if isinstance(item, str):
        return {"bytes": None, "path": item}
    if isinstance(item, bytes):
        return {"bytes": item, "path": None}
    if isinstance(item, dict) and (item.get("bytes") or isinstance(item.get("path"), str)):
        return {"bytes": item.get("bytes"), "path": item.get("path")}
    raise BadRow(f"{_READERS[kind][1]} is not a path, a URL, base64 or {{bytes, path}}")


def media_marks(columns: dict[str, Any]) -> int:
    """A bit for each kind of media that a row has, and one more if it names a file that does not exist."""
    marks = 0
    for bit, column in enumerate(MEDIA_COLUMNS, 1):
        for item in columns.get(column, ()):
            marks |= 1 << bit | _is_missing(item.get("bytes") or item.get("path") if isinstance(item, dict) else item)
    return marks


def _is_missing(source: Any) -> bool:
    """Base64 holds no full stop, and a file's name nearly always does."""
    is_path = isinstance(source, str) and "." in source and not source.startswith(("http:", "https:", "data:"))
    return is_path and _local_file(source) is None


def read_media(row_id: str, columns: dict[str, Any], kinds: Collection[str]) -> list[Item]:
    """A row's items as their files have them. Other `kinds` are refused: leaving them out would be silently wrong."""
    given = {kind: columns[f"{kind}s"] for kind in KINDS if columns.get(f"{kind}s")}
    for kind in given:
        if kind not in kinds:
            taken = ", ".join(["text", *(f"{own}s" for own in kinds)])
            raise UsageError(f"{row_id}: the row has {kind}s, and this model is trained on {taken} only")
    return [
        _read_item(kind, f"{row_id}: {kind} {number}", _as_file(item, kind))
        for kind, items in given.items()
        for number, item in enumerate(items, 1)
    ]


def _read_item(kind: str, name: str, given: dict[str, Any]) -> Item:
    source = given["bytes"] or given["path"]
    describe, noun = _READERS[kind]
    try:
        if len(file := _read_file(name, source)) > MAX_MEDIA_BYTES:
            raise UsageError(f"{name} is larger than {MAX_MEDIA_BYTES >> 20} MiB")
        return describe(name, file)
    except UsageError:
        raise
    except Exception as error:  # Each format's reader raises its own kinds.
        raise UsageError(f"{name} is missing or is not {noun}: {given['path'] or source!r:.80}") from error


def _picture(name: str, file: bytes) -> Picture:
    """Reads no further than the image's header."""
    from PIL import Image

    try:
        quietly = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
        with quietly, Image.open(io.BytesIO(file)) as image:
            return Picture(name, file, _checked_size(name, *image.size))
    except Image.DecompressionBombError:
        raise _too_many_pixels(name) from None


def _sound(name: str, file: bytes) -> Sound:
    with open_stream(file, Sound.kind) as stream:
        return Sound(name, file, stream.codec_context.sample_rate)


def _video(name: str, file: bytes) -> Video:
    """Counts the frames without decoding them, since many files do not say how many they have."""
    with open_stream(file, Video.kind) as stream:
        size = _checked_size(name, stream.codec_context.width, stream.codec_context.height)
        length, rate = 0, stream.average_rate or stream.guessed_rate
        for packet in stream.container.demux(stream):
            if packet.is_corrupt:
                raise UsageError(f"{name} is damaged after {length} frames")
            length += packet.size > 0 and not packet.is_discard
    if not (length and min(size)):
        raise UsageError(f"{name} has no frames")
    if length > MAX_SECONDS * rate:
        raise UsageError(f"{name} is longer than {MAX_SECONDS} s")
    return Video(name, file, size, float(rate), length, shown=length)


_READERS: dict[str, tuple[Callable[[str, bytes], Item], str]] = {
    Picture.kind: (_picture, "an image"),
    Sound.kind: (_sound, "a sound"),
    Video.kind: (_video, "a video"),
}


def _checked_size(name: str, width: int, height: int) -> tuple[int, int]:
    if width * height > MAX_IMAGE_PIXELS:
        raise _too_many_pixels(name)
    return width, height


def _too_many_pixels(name: str) -> UsageError:
    return UsageError(f"{name} has more than {MAX_IMAGE_PIXELS:,} pixels")


def _local_file(source: str) -> Path | None:
    path = Path(os.environ.get("ROOT_IMAGE_DIR", ""), os.path.expanduser(source)).expanduser()  # noqa: PTH111
    return path if os.path.isfile(path) else None  # noqa: PTH113 (Path.is_file raises on a name as long as base64)


def _read_file(name: str, source: str | bytes) -> bytes:
    """No more than one byte beyond the limit."""
    if not isinstance(source, str):
        return source
    if source.startswith(("http://", "https://")):
        return _download(name, source)
    if path := _local_file(source):
        with path.open("rb") as file:
            return file.read(MAX_MEDIA_BYTES + 1)
    return base64.b64decode(source.rpartition("base64,")[2])


def _download(name: str, url: str) -> bytes:
    """In a thread, because a socket's time limit starts afresh with every byte that arrives."""

    def fetch() -> bytes:
        with urlopen(url, timeout=DOWNLOAD_SECONDS) as response:
            return response.read(MAX_MEDIA_BYTES + 1)

    try:
        return in_background(fetch, "download").result(DOWNLOAD_SECONDS)
    except TimeoutError:
        raise UsageError(f"{name} did not arrive within {DOWNLOAD_SECONDS} s: {url:.200}") from None
    except (OSError, ValueError, HTTPException) as error:
        raise UsageError(f"{name} cannot be fetched from {url:.200}: {error}") from error
