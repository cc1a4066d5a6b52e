"""Tells a completion that is stuck in a loop from one that repeats itself for a reason.

Three rules look at the end of the completion. The exact rule finds a block of tokens that repeats unchanged. In prose,
the near rule finds counters and loops with small variations. In data, where numbers outnumber words, only a long and
unbroken counter is a loop.

- Exact: a block of 1 to 512 tokens repeats for `min_tokens` or six periods, whichever is more.
- The other two rules read the last 768 tokens, or 4/3 of `min_tokens` or the last six rounds if either is longer. They
  read each number as its step from the number in the same place a round earlier, so a counter with any constant step
  repeats however it is tokenised. A word is a token that starts with a space and a letter, or with a character outside
  ASCII, so most JSON keys and CSV cells are not words.
- Near: the text is cut into overlapping phrases of 8 symbols. It is a loop if 75% of them occur at least five times,
  60% are followed by their usual sequel, and none leads into a field: a place that differs on most rounds, as a name
  or a value does in a table. An exact loop with a long period may meet this rule first, after about five rounds.
- Data: the steps and everything between them repeat exactly over 1,536 tokens.

The engine checks exactly the prefix that `check` asks for and cuts there, also when tokens arrive several at a time.
scripts/measure_repetition.py measures the rules, and docs/repetition.md has its figures and the limits.
"""

import re
from array import array
from collections.abc import Callable, Sequence

import numpy as np

FIRST_CHECK = 256  # no shorter stretch is ever a loop

_MAX_PERIOD = 512
_ROUNDS = 6
_PROBE = 32  # a period is followed once this many tokens have come round again
# The fewest tokens that a period which is not followed yet needs to become a loop.
_CHECK_INTERVAL = FIRST_CHECK - FIRST_CHECK // _ROUNDS - _PROBE

_NEAR_TOKENS = 768  # the shortest window
_NEAR_SYMBOLS = 64  # fewer are no evidence, as in one long number
_PHRASE = 8  # symbols; a power of two
_FAMILIAR_COUNT = 5
_FAMILIAR_SHARE = 0.75
_PREDICTABLE_SHARE = 0.6
_FIELD_VARIETY = 0.6

_DATA_TOKENS = 1536  # numbered rows of honest data often stay the same for a thousand tokens
_LEAD = 4  # the symbols before a number that tell its place in a round

_TAIL_TOKENS = (_ROUNDS + 2) * _MAX_PERIOD
_TOKEN_BYTES = 4
_MIX = np.int64(0x2545F4914F6CDD1D)
_NUMBER_TOKEN = re.compile(r"(\s*)([0-9]{1,18})")
_WORD_TOKEN = re.compile(r" [A-Za-z]|[^\x00-\x7f]")  # a cell or a key follows punctuation, not a space
_POWERS_OF_TEN = 10 ** np.arange(19, dtype=np.int64)
_UNREAD, _WORD, _OTHER, _SPACE, _SPACED_DIGITS, _DIGITS = range(6)


class LoopDetector:
    """Judges completions one call at a time, and keeps nothing about them.

    `token_text` gives the text of one token id. Without it numbers cannot be read, so counters are not found.
    An exact loop ends after `min_tokens` or `_ROUNDS` periods, whichever is more. The other rules wait as long.
    """

    def __init__(self, token_text: Callable[[int], str] | None, min_tokens: int = FIRST_CHECK) -> None:
        self._token_text, self._min_tokens = token_text, min_tokens
        self._near_tokens = max(_NEAR_TOKENS, int(min_tokens / _FAMILIAR_SHARE))
        self._data_tokens = max(_DATA_TOKENS, self._near_tokens)
        # By token id, filled as ids are met: its kind, how many digits it has, and their value.
        self._vocabulary = np.full((3, 0), _UNREAD, dtype=np.int64)

    def check(self, token_ids: Sequence[int]) -> int | None:
        """None if the completion ends in a loop, or else the length at which to ask again. Start at `FIRST_CHECK`."""
        length = len(token_ids)
        if length < self._min_tokens:
            return self._min_tokens
        tail = array("i", token_ids[-max(_TAIL_TOKENS, self._near_tokens) :]).tobytes()
        wait = _tokens_until_exact_loop(tail, self._min_tokens)
        if wait == 0 or (length >= self._near_tokens and self._ends_in_near_loop(tail)):
            return None
        return length + wait

    def _ends_in_near_loop(self, tail: bytes) -> bool:
        tokens = np.frombuffer(tail, dtype=np.intc)
        before, *rounds = tail.rsplit(tail[-_PHRASE * _TOKEN_BYTES :], _ROUNDS)
        # Most text stops here: in a loop, the last phrase has come round before unless it holds the counter.
        if len(rounds) < _FAMILIAR_COUNT and self._read(tokens[-_PHRASE:])[0].max() < _SPACED_DIGITS:
            return False
        span_of_rounds = (len(tail) - len(before)) // _TOKEN_BYTES if len(rounds) == _ROUNDS else 0
        symbols, sizes, is_data = self._symbols(tokens[-max(self._near_tokens, span_of_rounds) :])
        if len(symbols) < _NEAR_SYMBOLS:
            return False
        if not is_data:
            return _stale_tokens(symbols, sizes) >= self._min_tokens
        if len(tokens) < self._data_tokens:
            return False
        symbols, sizes, _ = self._symbols(tokens[-max(self._data_tokens, span_of_rounds) :])
        return _unbroken_tokens(symbols[:-1], sizes[:-1]) >= self._min_tokens  # the last number may be half written

    def _symbols(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
        """The text as symbols, the tokens in each, and whether it is data: more numbers than words."""
        kinds, widths, values = self._read(tokens)
        symbols, sizes, numbers = _to_symbols(tokens.astype(np.int64), kinds, widths, values)
        return symbols, sizes, numbers > int((kinds == _WORD).sum())

    def _read(self, tokens: np.ndarray) -> np.ndarray:
        missing = tokens.max() + 1 - self._vocabulary.shape[1]
        if missing > 0:
            self._vocabulary = np.pad(self._vocabulary, ((0, 0), (0, missing)), constant_values=_UNREAD)
        for token in set(tokens[self._vocabulary[0].take(tokens) == _UNREAD].tolist()):
            self._vocabulary[:, token] = _classify(self._token_text(token) if self._token_text else "")
        return self._vocabulary.take(tokens, axis=1)


def _classify(text: str) -> tuple[int, int, int]:
    if match := _NUMBER_TOKEN.fullmatch(text):
        return _SPACED_DIGITS if match[1] else _DIGITS, len(match[2]), int(match[2])
    if text.isspace():
        return _SPACE, 0, 0
    return _WORD if _WORD_TOKEN.match(text) else _OTHER, 0, 0


def _tokens_until_exact_loop(tail: bytes, min_tokens: int) -> int:
    """How soon the end could be an exact loop. Every earlier copy of the last tokens proposes a period."""
    wait = _CHECK_INTERVAL
    probe = tail[-_PROBE * _TOKEN_BYTES :]
    probe_start = copy_start = len(tail) - len(probe)
    earliest = max(0, probe_start - _MAX_PERIOD * _TOKEN_BYTES)
    while wait and (copy_start := tail.rfind(probe, earliest, copy_start + len(probe) - 1)) >= 0:
        period, misaligned = divmod(probe_start - copy_start, _TOKEN_BYTES)
        if not misaligned:
            backwards = np.frombuffer(tail, dtype=np.intc)[::-1]
            first_break = int(np.append(backwards[period:] != backwards[:-period], True).argmax())
            wait = min(wait, max(0, max(min_tokens, _ROUNDS * period) - period - first_break))
    return wait


def _to_symbols(
    tokens: np.ndarray, kinds: np.ndarray, widths: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """Make one symbol of each run of padding, and one of each number: its step from the last in the same place.

    A counter then repeats like any other loop, however it is tokenised, while a column of data stays varied.
    Also returns the tokens in each symbol, and how many of the symbols are numbers.
    """
    symbols = np.where(widths > 0, -1, tokens)
    starts_symbol = _changes(symbols)
    starts_symbol[:-1] |= (kinds != _SPACE) & (kinds != _DIGITS)
    edges = starts_symbol.nonzero()[0]
    starts, ends = edges[:-1], edges[1:]
    symbols = symbols[starts]

    digits_so_far = widths.cumsum()
    places = digits_so_far[ends - 1].repeat(ends - starts) - digits_so_far
    numbers = np.add.reduceat(values * _POWERS_OF_TEN.take(places, mode="clip"), starts)

    # Sorting by the symbols that lead up to a number puts it next to its value of the round before.
    leads = (symbols[_LEAD:] < 0).nonzero()[0]
    positions = leads[_hash_phrases(symbols, _LEAD)[leads].argsort(kind="stable")] + _LEAD
    symbols[positions[1:]] = (numbers[positions[1:]] - numbers[positions[:-1]]) * _MIX - 1
    return symbols, ends - starts, len(positions)


def _unbroken_tokens(symbols: np.ndarray, sizes: np.ndarray) -> int:
    """The tokens that repeat if every round equals the one before, or else 0.

    The first round is left out: its numbers have none to step from.
    """
    phrases = _hash_phrases(symbols, _PHRASE)[::-1]
    periods = (phrases[1 : len(symbols) // _FAMILIAR_COUNT] == phrases[0]).nonzero()[0] + 1
    symbols, sizes = symbols[_LEAD + 1 :], sizes[_LEAD + 1 :]  # the window may start within a number
    unbroken = (period for period in periods if np.array_equal(symbols[2 * period :], symbols[period:-period]))
    return int(sizes[next(unbroken, len(sizes)) :].sum())


def _stale_tokens(symbols: np.ndarray, sizes: np.ndarray) -> int:
    """The tokens in familiar phrases. 0 unless most are familiar, most go on as usual, and none leads into a field.

    Records and table rows are mostly familiar too, but they differ in the same place every time: some phrase is
    followed by something else on most of its rounds. The slips of a loop are scattered, or drawn from a few choices.
    """
    phrases = (_hash_phrases(symbols, _PHRASE) * _MIX) >> 32
    pairs = np.sort((phrases[:-_PHRASE] << 32) | (phrases[_PHRASE:] & 0xFFFFFFFF))  # each phrase with its sequel
    edges = _changes(pairs >> 32).nonzero()[0]
    rounds = edges[1:] - edges[:-1]
    familiar = rounds >= _FAMILIAR_COUNT
    if rounds[familiar].sum() < _FAMILIAR_SHARE * len(pairs):
        return 0
    new_pair = _changes(pairs)
    copies = np.diff(new_pair.nonzero()[0])
    usual = np.maximum.reduceat(copies.repeat(copies), edges[:-1])
    sequels = np.add.reduceat(new_pair[:-1], edges[:-1])
    has_field = (sequels > _FIELD_VARIETY * rounds)[familiar].any()
    if has_field or usual[familiar].sum() < _PREDICTABLE_SHARE * len(pairs):
        return 0
    # The shares count symbols, so one long number can fill most of the window and hardly lower them.
    return int(sizes[: len(phrases)][np.isin(phrases, pairs[edges[:-1][familiar]] >> 32)].sum())


def _hash_phrases(symbols: np.ndarray, length: int) -> np.ndarray:
    """One hash for every run of `length` symbols, made by joining halves."""
    if length == 1:
        return symbols
    half = length // 2
    halves = _hash_phrases(symbols, half)
    return halves[:-half] * (_MIX >> length | 1) + halves[half:]


def _changes(values: np.ndarray) -> np.ndarray:
    """True where a run of equal values starts, and once more past the end."""
    return np.concatenate(([True], values[1:] != values[:-1], [True]))
