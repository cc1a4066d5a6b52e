"""Cuts the requests of a step into stretches of like length, one for each of attention's programs.

A step takes as long as its longest program, and requests differ in length by their prompts or by having been paused.
"""

# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202  (Triton gives annotations a meaning of its own)

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from swift_rl.kernels.decoding.chain import processors


class Tiling(NamedTuple):
    tokens: int
    stages: int
    """Of the pipeline. The blocks' numbers take half of them, so 5 has two tiles under way."""
    warps: int
    stretches: int
    """Of all requests together, each of which has at least one."""
    most: int
    """Of one request; a power of 2."""


class Stretches(NamedTuple):
    tiling: Tiling
    spans: Tensor
    """[stretches, 3]: the request, the first token and the end. Those that are left over are empty."""
    bounds: Tensor
    """[requests + 1]: where each request's stretches begin."""


@triton.jit(do_not_specialize=["requests", "stretches", "tile", "most"])
def _cut(lengths, spans, bounds, requests, stretches, tile, most, at_once: tl.constexpr):
    request = tl.arange(0, at_once)
    inside = request < requests
    length = tl.load(lengths + request, inside, 0)
    tiles = tl.where(inside, tl.maximum(tl.cdiv(length, tile), 1), 0)
    # Bisects for the fewest tiles in a stretch with which there are stretches enough.
    low, high = tl.cdiv(tl.max(tiles), most), tl.max(tiles)
    while low < high:
        middle = (low + high) // 2
        fits = tl.sum(tl.cdiv(tiles, middle)) <= stretches
        low, high = tl.where(fits, low, middle + 1), tl.where(fits, middle, high)
    count = tl.cdiv(tiles, high)
    size, end = tl.cdiv(tiles, tl.maximum(count, 1)) * tile, tl.cumsum(count)
    tl.store(bounds + 1 + request, end, inside)
    for number in range(tl.max(count)):
        span, is_there = spans + 3 * (end - count + number), number < count
        tl.store(span, request, is_there)
        tl.store(span + 1, number * size, is_there)
        tl.store(span + 2, tl.minimum((number + 1) * size, length), is_there)


def cut(lengths: Tensor, key_heads: int, tiling: Tiling | None = None) -> Stretches:
    requests = len(lengths)
    tiling = tiling or _tiling(requests, key_heads, lengths.device)
    spans, bounds = lengths.new_zeros(tiling.stretches, 3), lengths.new_zeros(requests + 1)
    at_once = max(triton.next_power_of_2(requests), 512)
    _cut[(1,)](lengths, spans, bounds, requests, tiling.stretches, tiling.tokens, tiling.most, at_once)
    return Stretches(tiling, spans, bounds)


def _tiling(requests: int, key_heads: int, device: torch.device) -> Tiling:
    """The rules come from timings on an H200.

    Programs that start after the others have ended leave most of the card idle, so all run at once or each is short.
    """
    card = processors(device) // key_heads  # Each key head has programs of its own.
    if 2 * requests <= card:
        return Tiling(64, stages=7, warps=4, stretches=2 * card, most=32)
    if 3 * requests <= 16 * card:
        return Tiling(32, stages=3, warps=1, stretches=8 * card, most=32 if requests <= 2 * card else 8)
    if requests <= 12 * card:
        return Tiling(32, stages=5, warps=1, stretches=3 * requests, most=8)
    return Tiling(32, stages=5, warps=1, stretches=3 * requests // 2, most=4)
