"""One query of each request attends to a paged KV cache. Requests are cut into stretches, to fill the card."""

# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202  (Triton gives annotations a meaning of its own)

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from swift_rl.kernels.decoding.chain import processors, release, wait

_MOST_STRETCHES = 32


class PagedCache(NamedTuple):
    keys: Tensor
    """[blocks, tokens of a block, heads, width]. The values have the same strides."""
    values: Tensor
    blocks: Tensor
    """[requests, blocks]"""
    lengths: Tensor
    """With the new token, and 0 for the requests that pad a batch."""
    slots: Tensor
    """Where each new token goes, or -1."""


class Tiling(NamedTuple):
    tokens: int
    stages: int
    """Of the pipeline. The blocks' numbers take half of them, so 5 has two tiles under way."""
    warps: int
    stretches: int


@triton.jit
def _attend(
    queries,
    keys,
    values,
    blocks,
    lengths,
    out,
    masses,
    scale,
    request_stride,
    block_stride,
    token_stride,
    head_stride,
    group: tl.constexpr,
    width: tl.constexpr,
    block_size: tl.constexpr,
    rows: tl.constexpr,
    tile: tl.constexpr,
):
    head, stretch, request = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    length, stretches = tl.load(lengths + request), tl.num_programs(1)
    size = tl.cdiv(length, stretches * tile) * tile
    start, end = stretch * size, tl.minimum((stretch + 1) * size, length)
    member, channel = tl.arange(0, rows), tl.arange(0, width)[None, :]
    row, is_member = (request * tl.num_programs(0) + head) * group + member, member < group
    wait()
    release()

    query = tl.load(queries + row[:, None] * width + channel, is_member[:, None], 0.0)
    peak, mass = tl.full((rows,), -1e30, tl.float32), tl.zeros((rows,), tl.float32)
    mixed = tl.zeros((rows, width), tl.float32)
    for first in range(start, end, tile):
        position = first + tl.arange(0, tile)
        inside = position < end
        block = tl.load(blocks + request * request_stride + position // block_size, inside, 0).to(tl.int64)
        at = (block * block_stride + position % block_size * token_stride + head * head_stride)[:, None] + channel
        key, value = tl.load(keys + at, inside[:, None], 0.0), tl.load(values + at, inside[:, None], 0.0)
        scores = tl.where(inside[None, :], tl.dot(query, key.T) * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * shrink[:, None])
        peak, mass = new_peak, mass * shrink + tl.sum(weights, 1)
    mass, row = tl.maximum(mass, 1.0), row * stretches + stretch  # It is below 1 only without any token.
    tl.store(out + row[:, None] * width + channel, mixed / mass[:, None], is_member[:, None])
    if masses is not None:
        tl.store(masses + row, peak + tl.log2(mass), is_member)


@triton.jit(do_not_specialize=["rows", "stretches"])
def _join(parts, masses, out, rows, stretches, width: tl.constexpr, most: tl.constexpr, at_once: tl.constexpr):
    row, stretch = tl.program_id(0) * at_once + tl.arange(0, at_once)[:, None], tl.arange(0, most)[None, :]
    inside, at, channel = (row < rows) & (stretch < stretches), row * stretches + stretch, tl.arange(0, width)
    release()
    wait()
    mass = tl.load(masses + at, inside, -2e30)  # Less than an empty stretch's.
    part = tl.load(parts + at[:, :, None] * width + channel, inside[:, :, None], 0.0)
    share = tl.exp2(mass - tl.max(mass, 1, keep_dims=True))
    joined = tl.sum(part * share[:, :, None], 1) / tl.sum(share, 1, keep_dims=True)
    tl.store(out + row * width + channel, joined, row < rows)


def _tiling(pairs: int, device: torch.device) -> Tiling:
    """For so many pairs of a request and a key head. The rules come from timings on an H200.

    Programs that start after the others have ended leave most of the card idle, so all run at once or each is short.
    """
    card = processors(device)
    if pairs <= 2 * card:
        return Tiling(64, stages=7, warps=4, stretches=min(2 * card // pairs, _MOST_STRETCHES))
    if pairs <= 3 * card:
        return Tiling(64, stages=5, warps=4, stretches=1)
    if pairs <= 4 * card:  # Two rounds.
        return Tiling(64, stages=7, warps=4, stretches=1)
    return Tiling(32, stages=5, warps=1, stretches=2)


def attend(queries: Tensor, cache: PagedCache, scale: float, tiling: Tiling | None = None) -> Tensor:
    """[requests, heads x width]. The cache already holds the new tokens."""
    (requests, heads, width), (_, block_size, key_heads, _) = queries.shape, cache.keys.shape
    tiling, group = tiling or _tiling(requests * key_heads, queries.device), heads // key_heads
    rows, stretches = requests * heads, tiling.stretches
    parts = out = queries.new_empty(requests, heads * width)
    masses = None
    if stretches > 1:
        parts = queries.new_empty(rows, stretches, width, dtype=torch.float32)
        masses = parts.new_empty(rows, stretches)
    _attend[key_heads, stretches, requests](
        *(queries, cache.keys, cache.values, cache.blocks, cache.lengths, parts, masses, scale * math.log2(math.e)),
        *(cache.blocks.stride(0), *cache.keys.stride()[:3]),
        *(group, width, block_size, max(triton.next_power_of_2(group), 16), tiling.tokens),
        num_stages=tiling.stages,
        num_warps=tiling.warps,
        launch_pdl=True,
    )
    if stretches > 1:
        most = next(size for size in (4, 8, _MOST_STRETCHES) if stretches <= size)
        at_once = 4 if most == 4 and requests > 32 else 1
        _join[(triton.cdiv(rows, at_once),)](
            *(parts, masses, out, rows, stretches, width, most, at_once),
            num_warps=max(most * at_once // 8, 1),
            launch_pdl=True,
        )
    return out
