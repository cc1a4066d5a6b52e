"""Causal attention over packed sequences, some of which share a prefix."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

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


def packed_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    """All of shape [tokens, heads, width]."""
    if _suits_hopper(query, segments):
        from swift_rl.kernels.hopper_attention import attend

        return attend(query, key, value, segments)
    if segments.key_tokens is not None:
        key, value = key.index_select(0, segments.key_tokens), value.index_select(0, segments.key_tokens)
    if not query.is_cuda or query.dtype == torch.float32:  # FlashAttention has no float32.
        return _attend_in_turn(query, key, value, segments)
    # FlashAttention aligns the causal mask with the last key, which is what lets a segment have a prefix.
    # This is the operator behind `varlen_attn`, whose Python wrappers take longer than a small model's attention.
    return torch.ops.aten._flash_attention_forward.default(
        query,
        key,
        value,
        segments.query_bounds,
        segments.key_bounds,
        segments.longest_query,
        segments.longest_key,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
    )[0]


def _suits_hopper(query: Tensor, segments: Segments) -> bool:
    return (
        query.is_cuda
        and query.dtype == torch.bfloat16
        and query.shape[2] in _HOPPER_WIDTHS
        and len(query) * segments.longest_key >= _HOPPER_WORK
        and torch.cuda.get_device_capability(query.device)[0] == 9
    )


def _attend_in_turn(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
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
        mixed.append(scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True))
    return torch.cat(mixed, dim=2)[0].transpose(0, 1)
