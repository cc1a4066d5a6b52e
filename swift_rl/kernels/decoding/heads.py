"""From the joined product to attention's inputs: bias, the heads' norms, RoPE, and the write into the KV cache."""

# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202  (Triton gives annotations a meaning of its own)

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from swift_rl.kernels.decoding.attention import PagedCache
from swift_rl.kernels.decoding.chain import release, total, wait

_HEADS_AT_ONCE = 8


class Rope(NamedTuple):
    table: Tensor
    """For each position, its cosines and then its sines. A head's first half is paired with its second."""
    sections: tuple[int, ...] = (0, 0, 0)
    """M-RoPE: how many pairs turn by the time, the height and the width."""
    interleaved: bool = False


class HeadNorms(NamedTuple):
    query: Tensor | None = None
    key: Tensor | None = None
    epsilon: float = 0.0


@triton.jit
def _normed(first, second, weight, channel, half: tl.constexpr, epsilon):
    scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * half) + epsilon)
    return first * scale * tl.load(weight + channel), second * scale * tl.load(weight + half + channel)


@triton.jit
def _split_heads(
    parts,
    bias,
    query_norm,
    key_norm,
    positions,
    table,
    slots,
    queries,
    keys,
    values,
    part_stride,
    axis_stride,
    block_stride,
    token_stride,
    head_stride,
    epsilon,
    count: tl.constexpr,
    query_heads: tl.constexpr,
    key_heads: tl.constexpr,
    half: tl.constexpr,
    block_size: tl.constexpr,
    heights: tl.constexpr,
    widths: tl.constexpr,
    interleaved: tl.constexpr,
    at_once: tl.constexpr,
):
    token, channel = tl.program_id(0), tl.arange(0, half)[None, :]
    head = tl.program_id(1) * at_once + tl.arange(0, at_once)[:, None]
    heads: tl.constexpr = query_heads + 2 * key_heads
    inside, is_query, is_value = head < heads, head < query_heads, head >= query_heads + key_heads
    at = head * 2 * half + channel
    release()
    if interleaved:
        axis = tl.where(channel // 3 < tl.where(channel % 3 == 1, heights, widths), channel % 3, 0)
    else:
        axis = (channel >= half - heights - widths).to(tl.int32) + (channel >= half - widths)
    angles = table + tl.load(positions + axis * axis_stride + token) * 2 * half + channel
    cos, sin, slot = tl.load(angles).to(tl.float32), tl.load(angles + half).to(tl.float32), tl.load(slots + token)
    first, second = tl.zeros((at_once, half), tl.float32), tl.zeros((at_once, half), tl.float32)
    if bias is not None:
        first, second = first + tl.load(bias + at, inside, 0.0), second + tl.load(bias + at + half, inside, 0.0)
    wait()

    parts += token * heads * 2 * half + at
    first += total(parts, part_stride, inside, count)
    second += total(parts + half, part_stride, inside, count)
    target = slot // block_size * block_stride + slot % block_size * token_stride + channel
    is_kept = inside & (slot >= 0)  # A batch is padded with tokens that have no slot.
    value = values + target + (head - query_heads - key_heads) * head_stride
    tl.store(value, first, is_kept & is_value)
    tl.store(value + half, second, is_kept & is_value)
    if query_norm is not None:
        first, second = _normed(first, second, tl.where(is_query, query_norm, key_norm), channel, half, epsilon)
    first, second = first * cos - second * sin, second * cos + first * sin
    query, key = queries + token * query_heads * 2 * half + at, keys + target + (head - query_heads) * head_stride
    turned, is_wanted = tl.where(is_query, query, key), is_query | (is_kept & ~is_value)
    tl.store(turned, first, is_wanted)
    tl.store(turned + half, second, is_wanted)


def split_heads(
    parts: Tensor, bias: Tensor | None, norms: HeadNorms, rope: Rope, positions: Tensor, cache: PagedCache
) -> Tensor:
    """The queries [tokens, heads, width], from the `product_parts` of queries, keys and values.

    `positions` is [tokens], or [3, tokens]. They and the cache's slots are read before the product ends.
    """
    (count, tokens, joined), (_, block_size, key_heads, width) = parts.shape, cache.keys.shape
    queries = cache.keys.new_empty(tokens, joined // width - 2 * key_heads, width)
    _split_heads[tokens, triton.cdiv(joined // width, _HEADS_AT_ONCE)](
        *(parts, bias, norms.query, norms.key, positions, rope.table, cache.slots, queries, cache.keys, cache.values),
        *(parts.stride(0), positions.stride(0) if positions.ndim == 2 else 0, *cache.keys.stride()[:3], norms.epsilon),
        *(count, queries.shape[1], key_heads, width // 2, block_size, *rope.sections[1:], rope.interleaved),
        _HEADS_AT_ONCE,
        launch_pdl=True,
    )
    return queries
