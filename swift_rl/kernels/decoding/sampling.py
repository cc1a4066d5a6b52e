"""Draws a token by Gumbel's trick in two stages: a block of the vocabulary by its mass, then a token within it.

That is the softmax's very distribution, for a few hundred random numbers a request instead of one for every token.
"""

# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202  (Triton gives annotations a meaning of its own)

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _summarise(logits, summaries, stride, size, block: tl.constexpr):
    """Each block's largest logit, and the logarithm of its mass."""
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    values = tl.load(logits + row * stride + token, token < size, -float("inf")).to(tl.float32)
    peak, summary = tl.max(values), summaries + 2 * (row * tl.num_programs(1) + tl.program_id(1))
    tl.store(summary, peak)
    tl.store(summary + 1, peak + tl.log(tl.sum(tl.exp(values - tl.maximum(peak, -1e30)))))


@triton.jit
def _likeliest_after_noise(values, seed, counters, is_greedy):
    # The winners come from near 0, where a float is fine. There 1 - u would round, so a series stands in.
    u = (tl.randint(seed, counters).to(tl.uint32, bitcast=True).to(tl.float32) + 0.5) * (0.99999994 / 2**32)
    noise = -tl.log(tl.where(u < 2**-8, u + u * u / 2, -tl.log(1 - u)))
    return tl.argmax(tl.where(values == values, values + tl.where(is_greedy, 0.0, noise), -float("inf")), 0)


@triton.jit
def _draw(
    logits, summaries, seats, temperatures, seeds, positions, out, stride, size, block: tl.constexpr, most: tl.constexpr
):
    row, number, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, most), tl.cdiv(size, block)
    seat = tl.load(seats + row)
    seed, is_greedy = tl.load(seeds + seat), tl.load(temperatures + seat) == 0
    counter = tl.load(positions + row).to(tl.int64) * (most + block)
    mass = tl.load(summaries + 2 * (row * blocks + number) + tl.where(is_greedy, 0, 1), number < blocks, -float("inf"))
    first, within = _likeliest_after_noise(mass, seed, counter + number, is_greedy) * block, tl.arange(0, block)
    values = tl.load(logits + row * stride + first + within, first + within < size, -float("inf")).to(tl.float32)
    tl.store(out + row, first + _likeliest_after_noise(values, seed, counter + most + within, is_greedy))


@triton.jit
def _score(logits, summaries, tokens, out, stride, blocks, most: tl.constexpr):
    row, number = tl.program_id(0).to(tl.int64), tl.arange(0, most)
    mass = tl.load(summaries + 2 * (row * blocks + number) + 1, number < blocks, -float("inf"))
    logit = tl.load(logits + row * stride + tl.load(tokens + row)).to(tl.float32)
    tl.store(out + row, logit - tl.max(mass) - tl.log(tl.sum(tl.exp(mass - tl.max(mass)))))


def _summaries(logits: Tensor) -> Tensor:
    (rows, size), blocks = logits.shape, triton.cdiv(logits.shape[1], _BLOCK)
    summaries = logits.new_empty(rows, blocks, 2, dtype=torch.float32)
    _summarise[rows, blocks](logits, summaries, logits.stride(0), size, _BLOCK, num_warps=1)
    return summaries


def logprobs_of(logits: Tensor, tokens: Tensor) -> Tensor:
    """Of one token for each row, in float32."""
    summaries, out = _summaries(logits), torch.empty_like(tokens, dtype=torch.float32)
    rows, blocks, _ = summaries.shape
    _score[(rows,)](
        logits, summaries, tokens.contiguous(), out, logits.stride(0), blocks, triton.next_power_of_2(blocks)
    )
    return out


def draw(logits: Tensor, seats: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """A token for each row, which depends only on its logits, its seed and its position.

    `seats` says where a row's seed and temperature are. The logits are already divided by it, and 0 means greedy.
    """
    (rows, size), summaries = logits.shape, _summaries(logits)
    out, most = logits.new_empty(rows, dtype=torch.int64), triton.next_power_of_2(summaries.shape[1])
    _draw[(rows,)](logits, summaries, seats, temperatures, seeds, positions, out, logits.stride(0), size, _BLOCK, most)
    return out
