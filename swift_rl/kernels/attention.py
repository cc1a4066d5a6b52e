"""Attention over packed sequences: causal ones, some of which share a prefix, and the windows of pictures."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

_HOPPER_WIDTHS = (64, 128)
_HOPPER_WORK = 2**22
"""Queries times the longest segment's keys. Below this, Triton's launches take longer than its kernels save."""


@dataclass(frozen=True)
class Segments:
    """Segment i has the queries between bounds i and i + 1, and likewise its keys.

    Its queries are the last of its keys; any keys before them are a prefix that all of its queries see.
    """

    query_bounds: Tensor
    key_bounds: Tensor
    key_tokens: Tensor | None
    """The token behind each key. None when nothing is shared, so that keys and tokens are the same."""
    longest_query: int
    longest_key: int


class Scoring(NamedTuple):
    scale: float | None = None
    """None for one over the square root of the width."""
    window: int | None = None
    """How many keys a query sees, its own among them."""
    sinks: Tensor | None = None
    """For each head, the score of a further key whose value is zero."""


_USUAL = Scoring()


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring = _USUAL
) -> Tensor:
    """All of shape [tokens, heads, width]."""
    if scoring.window and scoring.window >= segments.longest_key:
        scoring = scoring._replace(window=None)
    if all(setting is None for setting in scoring) and _suits_hopper(query, segments):
        from swift_rl.kernels.hopper_attention import attend

        return attend(query, key, value, segments)
    if segments.key_tokens is not None:
        key, value = key.index_select(0, segments.key_tokens), value.index_select(0, segments.key_tokens)
    if not query.is_cuda or query.dtype == torch.float32:  # FlashAttention has no float32.
        return _attend_in_turn(query, key, value, segments, scoring)
    if scoring.sinks is not None:
        return _WithSinks.apply(query, key, value, scoring.sinks, _flash_options(segments, scoring))
    # FlashAttention aligns the causal mask with the last key, which is what lets a segment have a prefix.
    # This is the operator behind `varlen_attn`, whose Python wrappers take longer than a small model's attention.
    options = _flash_options(segments, scoring)
    return torch.ops.aten._flash_attention_forward.default(query, key, value, return_debug_mask=False, **options)[0]


def window_attention(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float) -> Tensor:
    """Each token sees all those between the same two bounds, as a picture's patches do. [tokens, heads, width]."""
    if query.is_cuda and query.dtype != torch.float32 and query.shape[2] % 8 == 0:
        bounds = bounds.to(query.device, torch.int32)
        options = _flash_options(Segments(bounds, bounds, None, longest, longest), Scoring(scale))
        flash = torch.ops.aten._flash_attention_forward.default
        return flash(query, key, value, return_debug_mask=False, **options | {"is_causal": False})[0]
    windows = (tensor.transpose(0, 1)[None].split(bounds.diff().tolist(), dim=2) for tensor in (query, key, value))
    mixed = [scaled_dot_product_attention(q, k, v, scale=scale) for q, k, v in zip(*windows, strict=True)]
    return torch.cat(mixed, dim=2)[0].transpose(0, 1)


def _flash_options(segments: Segments, scoring: Scoring) -> dict[str, Any]:
    window = {"window_size_left": scoring.window - 1, "window_size_right": 0} if scoring.window else {}
    return {
        "cum_seq_q": segments.query_bounds,
        "cum_seq_k": segments.key_bounds,
        "max_q": segments.longest_query,
        "max_k": segments.longest_key,
        "dropout_p": 0.0,
        "is_causal": True,
        "scale": scoring.scale,
        **window,
    }


class _WithSinks(torch.autograd.Function):
    """A sink only enlarges the softmax's sum, and FlashAttention's backward pass takes that sum as an argument."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, options: dict[str, Any]) -> Tensor:
        flash = torch.ops.aten._flash_attention_forward.default
        mixed, of_keys, *ctx.random_state, _ = flash(query, key, value, return_debug_mask=False, **options)
        log_sums = torch.logaddexp(of_keys, sinks.float()[:, None])  # [heads, queries]
        mixed *= (of_keys - log_sums).exp().T[..., None]
        ctx.save_for_backward(query, key, value, mixed, log_sums, sinks)
        ctx.options = options
        return mixed

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mixed, log_sums, sinks = ctx.saved_tensors
        rng_state, unused = ctx.random_state
        gradients = torch.ops.aten._flash_attention_backward.default(
            upstream.contiguous(), query, key, value, mixed, log_sums, rng_state=rng_state, unused=unused, **ctx.options
        )
        absorbed = (sinks.float()[:, None] - log_sums).exp()
        return *gradients, -(absorbed * (upstream.float() * mixed).sum(-1).T).sum(1).to(sinks.dtype), None


def _suits_hopper(query: Tensor, segments: Segments) -> bool:
    return (
        query.is_cuda
        and query.dtype == torch.bfloat16
        and query.shape[2] in _HOPPER_WIDTHS
        and len(query) * segments.longest_key >= _HOPPER_WORK
        and torch.cuda.get_device_capability(query.device)[0] == 9
    )


def _attend_in_turn(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring) -> Tensor:
    def split(tensor: Tensor, bounds: Tensor) -> tuple[Tensor, ...]:
        return tensor.transpose(0, 1)[None].split([end - start for start, end in pairwise(bounds.tolist())], dim=2)

    mixed = []
    for queries, keys, values in zip(
        split(query, segments.query_bounds),
        split(key, segments.key_bounds),
        split(value, segments.key_bounds),
        strict=True,
    ):
        new, seen = queries.shape[2], keys.shape[2]
        visible = torch.ones(new, seen, dtype=torch.bool, device=query.device).tril_(seen - new)
        if scoring.window:
            visible.triu_(seen - new - scoring.window + 1)
        if scoring.sinks is not None:
            sinks = scoring.sinks[:, None, None].expand(-1, new, 1)
            visible = torch.cat([visible.to(sinks.dtype).log().expand(len(sinks), -1, -1), sinks], dim=2)
            keys, values = pad(keys, (0, 0, 0, 1)), pad(values, (0, 0, 0, 1))
        mixed.append(scaled_dot_product_attention(queries, keys, values, visible, scale=scoring.scale, enable_gqa=True))
    return torch.cat(mixed, dim=2)[0].transpose(0, 1)
