"""One query of each request attends to a paged KV cache, a stretch of it in each program."""

# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202  (Triton gives annotations a meaning of its own)

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from swift_rl.kernels.decoding.chain import release, wait
from swift_rl.kernels.decoding.stretches import Stretches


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


@triton.jit
def _attend(
    queries,
    keys,
    values,
    blocks,
    spans,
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
    head, stretch = tl.program_id(0), tl.program_id(1)
    span = spans + 3 * stretch
    request, start, end = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    start = tl.multiple_of(start, tile)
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
    mass = tl.maximum(mass, 1.0)  # It is below 1 only without any token.
    row = (stretch * tl.num_programs(0) + head) * group + member
    tl.store(out + row[:, None] * width + channel, mixed / mass[:, None], is_member[:, None])
    tl.store(masses + row, peak + tl.log2(mass), is_member)


@triton.jit
def _join(
    parts, masses, bounds, out, heads: tl.constexpr, width: tl.constexpr, most: tl.constexpr, at_once: tl.constexpr
):
    request, head = tl.program_id(0), tl.program_id(1) * at_once + tl.arange(0, at_once)[:, None]
    stretch, channel = tl.load(bounds + request) + tl.arange(0, most)[None, :], tl.arange(0, width)
    inside, at = (head < heads) & (stretch < tl.load(bounds + request + 1)), stretch * heads + head
    release()
    wait()
    mass = tl.load(masses + at, inside, -2e30)  # Less than an empty stretch's.
    part = tl.load(parts + at[:, :, None] * width + channel, inside[:, :, None], 0.0)
    share = tl.exp2(mass - tl.max(mass, 1, keep_dims=True))
    joined = tl.sum(part * share[:, :, None], 1) / tl.sum(share, 1, keep_dims=True)
    tl.store(out + (request * heads + head) * width + channel, joined, head < heads)


def attend(queries: Tensor, cache: PagedCache, scale: float, stretches: Stretches) -> Tensor:
    """[requests, heads x width]. The cache already holds the new tokens.

    `stretches` can serve all layers. They are read before the wait, so they must be cut before the layer's norm.
    """
    (requests, heads, width), (_, block_size, key_heads, _) = queries.shape, cache.keys.shape
    (tiling, spans, bounds), group = stretches, heads // key_heads
    out = queries.new_empty(requests, heads * width)
    parts = queries.new_empty(len(spans), heads, width, dtype=torch.float32)
    masses = parts.new_empty(len(spans), heads)
    _attend[key_heads, len(spans)](
        *(queries, cache.keys, cache.values, cache.blocks, spans, parts, masses, scale * math.log2(math.e)),
        *(cache.blocks.stride(0), *cache.keys.stride()[:3]),
        *(group, width, block_size, max(triton.next_power_of_2(group), 16), tiling.tokens),
        num_stages=tiling.stages,
        num_warps=tiling.warps,
        launch_pdl=True,
    )
    at_once = max(16 // tiling.most, 1)
    _join[requests, triton.cdiv(heads, at_once)](
        *(parts, masses, bounds, out, heads, width, tiling.most, at_once),
        num_warps=max(tiling.most * at_once // 8, 1),
        launch_pdl=True,
    )
    return out
