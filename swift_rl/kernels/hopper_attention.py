"""FlashAttention's algorithm for segments, in Triton. PyTorch's own kernel predates Hopper's matrix instructions.

The query heads that share a key head are laid out as the rows of one matrix, token after token. A block of rows then
spans few tokens, so that little of it falls beyond a short segment's end or behind the causal mask.
"""

# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202  (Triton gives annotations a meaning of its own)

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from swift_rl.kernels.attention import Segments

_FORWARD = {"row_block": 64, "key_block": 64, "num_warps": 4, "num_stages": 3}
_QUERY_GRADIENT = {"row_block": 128, "key_block": 64, "num_warps": 8, "num_stages": 3}
_KEY_GRADIENT = {"row_block": 64, "key_block": 64, "num_warps": 4, "num_stages": 2}
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _segment(bounds):
    """The first token and the length of this program's segment."""
    start = tl.load(bounds + tl.program_id(1))
    return start.to(tl.int64), tl.load(bounds + tl.program_id(1) + 1) - start


@triton.jit
def _places(start, rows, key_heads: tl.constexpr, group: tl.constexpr):
    """Where rows of this program's key head lie in [tokens, heads]. Keys are rows with a group of 1."""
    return (start * key_heads + tl.program_id(0)) * group + (rows // group * (key_heads * group) + rows % group)


@triton.jit
def _at(tensor, places, width: tl.constexpr):
    return tensor + places[:, None] * width + tl.arange(0, width)[None, :]


@triton.jit
def _load_rows(query, first_query, queries, rows, key_heads: tl.constexpr, group: tl.constexpr, width: tl.constexpr):
    """Some rows of a segment's queries, their places, and which of them exist. The others are zero."""
    places, inside = _places(first_query, rows, key_heads, group), rows < queries * group
    return tl.load(_at(query, places, width), inside[:, None], 0.0), places, inside


@triton.jit
def _forward(
    query, key, value, out, normalisers, query_bounds, key_bounds,
    key_heads: tl.constexpr, group: tl.constexpr, width: tl.constexpr, row_block: tl.constexpr, key_block: tl.constexpr,
):  # fmt: skip
    first_query, queries = _segment(query_bounds)
    first_row = tl.program_id(2) * row_block
    if first_row >= queries * group:
        return
    first_key, keys = _segment(key_bounds)
    rows = first_row + tl.arange(0, row_block)
    q, places, inside = _load_rows(query, first_query, queries, rows, key_heads, group, width)
    last_seen = keys - queries + rows // group
    peak, mass = tl.full([row_block], -float("inf"), tl.float32), tl.zeros([row_block], tl.float32)
    total = tl.zeros([row_block, width], tl.float32)
    for start in range(0, tl.minimum(keys, keys - queries + tl.cdiv(first_row + row_block, group)), key_block):
        columns = start + tl.arange(0, key_block)
        key_places, exists = _places(first_key, columns, key_heads, 1), (columns < keys)[:, None]
        scores = tl.dot(q, tl.load(_at(key, key_places, width), exists, 0.0).T) * (_LOG2_E * width**-0.5)
        scores = tl.where(columns[None, :] <= last_seen[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        v = tl.load(_at(value, key_places, width), exists, 0.0)
        total = tl.dot(weights.to(v.dtype), v, total * shrink[:, None])
        peak, mass = new_peak, mass * shrink + tl.sum(weights, 1)
    tl.store(_at(out, places, width), total / mass[:, None], inside[:, None])
    tl.store(normalisers + places, peak + tl.log2(mass), inside)


@triton.jit
def _query_gradient(
    query, key, value, out, upstream, normalisers, baselines, gradient, query_bounds, key_bounds,
    key_heads: tl.constexpr, group: tl.constexpr, width: tl.constexpr, row_block: tl.constexpr, key_block: tl.constexpr,
):  # fmt: skip
    """Also leaves `baselines`, the weighted mean of each row's gradient over its keys, for `_key_gradient`."""
    first_query, queries = _segment(query_bounds)
    first_row = tl.program_id(2) * row_block
    if first_row >= queries * group:
        return
    first_key, keys = _segment(key_bounds)
    rows = first_row + tl.arange(0, row_block)
    q, places, inside = _load_rows(query, first_query, queries, rows, key_heads, group, width)
    last_seen = keys - queries + rows // group
    up = tl.load(_at(upstream, places, width), inside[:, None], 0.0)
    baseline = tl.sum(up.to(tl.float32) * tl.load(_at(out, places, width), inside[:, None], 0.0).to(tl.float32), 1)
    tl.store(baselines + places, baseline, inside)
    normaliser = tl.load(normalisers + places, inside, 0.0)
    total = tl.zeros([row_block, width], tl.float32)
    for start in range(0, tl.minimum(keys, keys - queries + tl.cdiv(first_row + row_block, group)), key_block):
        columns = start + tl.arange(0, key_block)
        key_places, exists = _places(first_key, columns, key_heads, 1), (columns < keys)[:, None]
        k, v = tl.load(_at(key, key_places, width), exists, 0.0), tl.load(_at(value, key_places, width), exists, 0.0)
        weights = tl.exp2(tl.dot(q, k.T) * (_LOG2_E * width**-0.5) - normaliser[:, None])
        weights = tl.where(columns[None, :] <= last_seen[:, None], weights, 0.0)
        total = tl.dot((weights * (tl.dot(up, v.T) - baseline[:, None])).to(k.dtype), k, total)
    tl.store(_at(gradient, places, width), total * width**-0.5, inside[:, None])


@triton.jit
def _key_gradient(
    query, key, value, upstream, normalisers, baselines, key_gradient, value_gradient, key_tokens,
    query_bounds, key_bounds,
    key_heads: tl.constexpr, group: tl.constexpr, width: tl.constexpr, row_block: tl.constexpr, key_block: tl.constexpr,
):  # fmt: skip
    first_key, keys = _segment(key_bounds)
    first_column = tl.program_id(2) * key_block
    if first_column >= keys:
        return
    first_query, queries = _segment(query_bounds)
    columns = first_column + tl.arange(0, key_block)
    key_places, exists = _places(first_key, columns, key_heads, 1), (columns < keys)[:, None]
    k, v = tl.load(_at(key, key_places, width), exists, 0.0), tl.load(_at(value, key_places, width), exists, 0.0)
    first_seeing = (columns - (keys - queries)) * group
    of_keys, of_values = tl.zeros([key_block, width], tl.float32), tl.zeros([key_block, width], tl.float32)
    for start in range(tl.maximum(0, first_column - (keys - queries)) * group, queries * group, row_block):
        rows = start + tl.arange(0, row_block)
        q, places, inside = _load_rows(query, first_query, queries, rows, key_heads, group, width)
        up = tl.load(_at(upstream, places, width), inside[:, None], 0.0)
        normaliser, baseline = tl.load(normalisers + places, inside, 0.0), tl.load(baselines + places, inside, 0.0)
        weights = tl.exp2(tl.dot(k, q.T) * (_LOG2_E * width**-0.5) - normaliser[None, :])
        weights = tl.where(rows[None, :] >= first_seeing[:, None], weights, 0.0)
        of_values = tl.dot(weights.to(up.dtype), up, of_values)
        of_keys = tl.dot((weights * (tl.dot(v, up.T) - baseline[None, :])).to(q.dtype), q, of_keys)
    if key_tokens is None:
        tl.store(_at(key_gradient, key_places, width), of_keys * width**-0.5, exists)
        tl.store(_at(value_gradient, key_places, width), of_values, exists)
    else:  # The segments that share a token each add their part.
        owners = _places(0, tl.load(key_tokens + first_key + columns, columns < keys, 0), key_heads, 1)
        tl.atomic_add(_at(key_gradient, owners, width), of_keys * width**-0.5, exists, sem="relaxed")
        tl.atomic_add(_at(value_gradient, owners, width), of_values, exists, sem="relaxed")


def _launch(kernel: Any, options: dict[str, int], segments: Segments, *tensors: Any) -> None:
    """A program for each key head, segment and block. `tensors` start with the queries and the keys."""
    (_, heads, width), key_heads = tensors[0].shape, tensors[1].shape[1]
    group = heads // key_heads
    if kernel is _key_gradient:
        blocks = -(-segments.longest_key // options["key_block"])
    else:
        blocks = -(-segments.longest_query * group // options["row_block"])
    kernel[key_heads, len(segments.query_bounds) - 1, blocks](
        *tensors, segments.query_bounds, segments.key_bounds, key_heads, group, width, **options
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
        ctx.segments, ctx.key_shape = segments, key.shape
        if segments.key_tokens is not None:
            key, value = key.index_select(0, segments.key_tokens), value.index_select(0, segments.key_tokens)
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        out, normalisers = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        _launch(_forward, _FORWARD, segments, query, key, value, out, normalisers)
        ctx.save_for_backward(query, key, value, out, normalisers)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        *inputs, out, normalisers = ctx.saved_tensors
        of_query, key_tokens = torch.empty_like(out), ctx.segments.key_tokens
        if key_tokens is None:
            of_keys = out.new_empty(2, *ctx.key_shape)
        else:
            of_keys = out.new_zeros(2, *ctx.key_shape, dtype=torch.float32)
        shared = upstream.contiguous(), normalisers, torch.empty_like(normalisers)
        _launch(_query_gradient, _QUERY_GRADIENT, ctx.segments, *inputs, out, *shared, of_query)
        _launch(_key_gradient, _KEY_GRADIENT, ctx.segments, *inputs, *shared, *of_keys, key_tokens)
        of_key, of_value = of_keys.to(out.dtype)
        return of_query, of_key, of_value, None


def attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    return _Attention.apply(query, key, value, segments)
