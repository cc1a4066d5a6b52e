"""Checks every row of every source, then samples and splits them. Needs no tokenizer."""

import hashlib
import json
import logging
import math
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swift_rl.config import DataConfig, parse_source
from swift_rl.data.formats import RowFormat
from swift_rl.data.limits import MAX_DRAWN_ROWS, BadRow
from swift_rl.data.media import media_marks
from swift_rl.data.messages import Message
from swift_rl.data.registered import open_registered
from swift_rl.data.registry import find_registered, read_dataset_info
from swift_rl.data.replies import Replies
from swift_rl.data.sources import Access, open_source, preset_of
from swift_rl.data.tables import Table
from swift_rl.errors import UsageError

logger = logging.getLogger(__name__)

type Picks = NDArray[np.int64]
"""[rows, 6]: the number of a part, an index in its table, the row's `media_marks`, whether its messages hold a
bracket, the bytes that it gives the template, and its checksum."""
type CheckRow = Callable[[Mapping[str, Any]], None]
"""Gets a row's columns, and raises `UsageError` if the run must not start with them."""

_PART, _INDEX, _MEDIA, _BRACKETS, _BYTES, _CHECKSUM = range(6)
_TURN_BYTES = 32
"""More than the tokens that a template puts around a turn."""
_FOR_TEMPLATES = ("tools", "chat_template_kwargs")
_AS_JSON = json.JSONEncoder(
    skipkeys=True, default=lambda value: zlib.crc32(value) if isinstance(value, bytes) else type(value).__name__
)


@dataclass(frozen=True)
class Row:
    id: str
    messages: list[Message]
    """Without the trailing assistant turn, unless replies are trained on."""
    columns: dict[str, Any]


@dataclass(frozen=True)
class _Part:
    table: Table
    format: RowFormat
    source: str


class Rows:
    """Checked rows in file order. Each look-up builds a new `Row`, which the caller may change."""

    def __init__(self, parts: Sequence[_Part], picks: Picks, strict: bool) -> None:
        self._parts = parts
        self._picks = picks
        self.strict = strict

    def __len__(self) -> int:
        return len(self._picks)

    def __getitem__(self, index: int) -> Row:
        number, position = self._picks[index, [_PART, _INDEX]].tolist()
        part = self._parts[number]
        place, record = part.table.read(position)
        messages, columns = part.format.parse(record, part.table.pads_objects)
        columns.setdefault("dataset", part.source)
        return Row(f"{part.table.name}:{place}", messages, columns)

    def media_trials(self) -> list[Row]:
        """The first row of each mix of media, found and missing. If these encode, the others are likely to."""
        marks, firsts = np.unique(self._picks[:, _MEDIA], return_index=True)
        return [self[index] for index in firsts[marks > 0].tolist()]

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def distinct(self, *, with_brackets: bool = False) -> "Rows":
        """Each row once, however often `#N` repeats it. Only rows `with_brackets` can hold a control token's name."""
        picks = self._picks[self._picks[:, _BRACKETS] > 0] if with_brackets else self._picks
        _, firsts = np.unique(picks[:, _PART] << 40 | picks[:, _INDEX], return_index=True)
        return Rows(self._parts, picks[firsts], self.strict)

    @property
    def has_media(self) -> bool:
        return bool(self._picks[:, _MEDIA].any())

    def largest(self, count: int, above: int) -> tuple[list[Row], int]:
        """Up to `count` rows that give the template more than `above` bytes, and the most bytes of any other."""
        rows = self.distinct()
        sizes = rows._picks[:, _BYTES]
        order, count = np.argsort(-sizes), min(count, int((sizes > above).sum()))
        return [rows[index] for index in order[:count].tolist()], int(sizes[order[count:]].max(initial=0))

    @property
    def fingerprint(self) -> str:
        """Depends on what the rows hold and on their order, but not on where their files are."""
        return hashlib.sha256(self._picks[:, _CHECKSUM].tobytes()).hexdigest()[:16]

    @property
    def column_names(self) -> frozenset[str]:
        """Every column that some row of these sources gives to rewards."""
        formats = (self._parts[number].format for number in np.unique(self._picks[:, _PART]))
        return frozenset({"dataset"}.union(*(row_format.column_names for row_format in formats)))


@dataclass(frozen=True)
class Splits:
    train: Rows
    validation: Rows | None

    def __iter__(self) -> Iterator[Rows]:
        return filter(None, (self.train, self.validation))

    def media_trials(self) -> list[Row]:
        return [row for split in self for row in split.media_trials()]


def load_rows(
    config: DataConfig,
    *,
    use_hf: bool = True,
    hub_token: str | None = None,
    check_row: CheckRow | None = None,
    replies: Replies | None = None,
) -> Splits:
    """The result depends only on the files and `config`, so every rank gets the same one."""
    if not config.dataset:
        raise UsageError("--dataset is required")
    parts: list[_Part] = []
    described = [meta for path in config.custom_dataset_info for meta in read_dataset_info(path)]
    unused_renames = set(config.columns)

    def load(text: str, ratio: float) -> tuple[Picks, Picks]:
        source = parse_source(text)
        row_format = RowFormat(config.columns, instruction=preset_of(source).instruction, replies=replies)
        access, rename = Access(row_format.is_header, use_hf, hub_token), row_format.rename
        if meta := find_registered(source.path, described):
            tables, row_format = open_registered(meta, source, access, rename, config), RowFormat({}, replies=replies)
        else:
            tables = open_source(source, access)
        picks = _check_rows(text, tables, row_format, check_row, config.strict, first_part=len(parts))
        parts.extend(_Part(table, row_format, source.path) for table in tables)
        unused_renames.intersection_update(rename.unused)
        kept, held_out = _draw(text, len(picks), source.count, ratio, config.data_seed)
        logger.info("%s: using %d rows%s", text, len(kept), f", and {len(held_out)} for validation" if ratio else "")
        return picks[kept], picks[held_out]

    train, validation = zip(*(load(text, config.split_dataset_ratio) for text in config.dataset), strict=True)
    validation += tuple(load(text, 0.0)[0] for text in config.val_dataset)
    for old in sorted(unused_renames):
        logger.warning("--columns renames %r, but no row has that column", old)
    held_out = Rows(parts, np.concatenate(validation), config.strict)
    return Splits(Rows(parts, np.concatenate(train), config.strict), held_out or None)


def _check_rows(
    source: str, tables: list[Table], row_format: RowFormat, check_row: CheckRow | None, strict: bool, first_part: int
) -> Picks:
    usable = array("q")
    dropped: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for number, table in enumerate(tables, first_part):
        for index, (place, record) in enumerate(table.scan()):
            try:
                if isinstance(record, BadRow):
                    raise record
                messages, columns = row_format.parse(record, table.pads_objects)
                if check_row:
                    check_row(columns)
                text = "\0".join([turn["content"] for turn in messages])
                checksum = zlib.crc32((text + _AS_JSON.encode(columns)).encode())
                size = _prompt_bytes(text, messages, columns)
                usable.extend((number, index, media_marks(columns), "<" in text or "[" in text, size, checksum))
            except UsageError as error:
                raise UsageError(f"{table.name}:{place}: {error}") from None
            except BadRow as problem:
                example = f"{table.name}:{place}: {problem}"
                if strict:
                    raise UsageError(example) from None
                dropped[problem.reason] += 1
                examples.setdefault(problem.reason, example)
    if not usable:
        if not dropped:
            raise UsageError(f"{source}: the dataset is empty")
        raise UsageError(f"{examples[dropped.most_common(1)[0][0]]}; no row of this dataset can be used")
    picks = np.frombuffer(usable, dtype=np.int64).reshape(-1, _CHECKSUM + 1)
    for reason, count in dropped.most_common():
        logger.warning("Dropped %d of %d rows, the first at %s", count, len(picks) + dropped.total(), examples[reason])
    return picks


def _prompt_bytes(text: str, messages: list[Message], columns: Mapping[str, Any]) -> int:
    """Templates may indent what is JSON, or write it twice."""
    structured = [value for name in _FOR_TEMPLATES if (value := columns.get(name))]
    structured += (turn for turn in messages if len(turn) > 2)  # Such as one with tool calls.
    size = len(text.encode()) + _TURN_BYTES * len(messages)
    return size + 2 * len(_AS_JSON.encode(structured)) if structured else size


def _draw(source: str, size: int, count: int | None, ratio: float, seed: int) -> tuple[Picks, Picks]:
    """Indices to use and to hold out. Rows are held out before any is repeated, so the two never overlap."""
    if count and count > max(size, MAX_DRAWN_ROWS):
        raise UsageError(f"{source}: #N can repeat rows up to {MAX_DRAWN_ROWS:,}; use more epochs instead")
    count = count or size
    held = max(1, math.floor(min(count, size) * ratio)) if ratio else 0
    if held >= min(count, size):
        raise UsageError(f"{source}: --split_dataset_ratio {ratio} leaves no row to train on")
    held_out, rest = np.split(np.random.default_rng(seed).permutation(size), [held])
    copies, remainder = divmod(count - held, len(rest))
    return np.concatenate([np.tile(np.sort(rest), copies), np.sort(rest[:remainder])]), np.sort(held_out)
