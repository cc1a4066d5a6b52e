"""Products of a few tokens with a weight matrix, whose time goes into reading the weights."""

# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202  (Triton gives annotations a meaning of its own)

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from swift_rl.kernels.decoding.chain import prefetch, processors, release, wait
from swift_rl.kernels.elementwise import swiglu

_MOST_PARTS = 8
_SMALL_BYTES = 2**23
"""Such a matrix is read in less time than a kernel takes to start and to end."""


class Tiling(NamedTuple):
    rows: int
    """Of the weights, for each program."""
    depth: int
    """The inputs that it takes at a time."""
    stages: int
    parts: int
    ahead: int
    """The bytes of each row that it fetches while its predecessor runs."""


@triton.jit(do_not_specialize=["tokens"])
def _product(
    x,
    weight,
    out,
    tokens,
    outputs,
    inputs,
    stretch,
    ahead,
    gated: tl.constexpr,
    rows: tl.constexpr,
    depth: tl.constexpr,
    token_block: tl.constexpr,
):
    tile, part, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, rows)
    if gated:  # A gate's row is followed by the row that it gates.
        row = tl.minimum(tile * (rows // 2) + lane // 2, outputs - 1) + lane % 2 * outputs
    else:
        row = tl.minimum(tile * rows + lane, outputs - 1)
    start = part * stretch
    end = tl.minimum(start + stretch, inputs)
    weight += row.to(tl.int64) * inputs
    prefetch(weight + start, tl.minimum(ahead, 2 * (end - start)))
    wait()
    release()

    token, result = tl.arange(0, token_block)[:, None], tl.zeros((rows, token_block), tl.float32)
    for at in range(start, end, depth):
        column = at + tl.arange(0, depth)[None, :]
        weights = tl.load(weight[:, None] + column, column < inputs, 0.0)
        values = tl.load(x + token * inputs + column, (column < inputs) & (token < tokens), 0.0)
        result = tl.dot(weights, values.T, result)
    if gated:
        gate, up = tl.split(result.T.reshape(token_block, rows // 2, 2))
        output = tile * (rows // 2) + tl.arange(0, rows // 2)[None, :]
        tl.store(out + token * outputs + output, gate * tl.sigmoid(gate) * up, (token < tokens) & (output < outputs))
    else:
        output = tile * rows + lane[None, :]
        tl.store(out + (part * tokens + token) * outputs + output, result.T, (token < tokens) & (output < outputs))


def product_parts(x: Tensor, weight: Tensor, tiling: Tiling | None = None) -> Tensor:
    """[parts, tokens, outputs], whose sum is `x @ weight.T`."""
    if not (tiling := tiling or _tiling(x, weight)):
        return (x @ weight.T)[None]
    stretch = triton.cdiv(triton.cdiv(x.shape[1], tiling.depth), tiling.parts) * tiling.depth
    out = x.new_empty(triton.cdiv(x.shape[1], stretch), len(x), len(weight), dtype=torch.float32)
    _launch(x, weight, out, stretch, tiling, gated=False)
    return out


def gated_product(x: Tensor, weight: Tensor, tiling: Tiling | None = None) -> Tensor:
    """`silu(gate) * up`, for the two halves of `x @ weight.T`."""
    if not (tiling := tiling or _tiling(x, weight)):
        return swiglu(x @ weight.T)
    out = x.new_empty(1, len(x), len(weight) // 2)
    _launch(x, weight, out, x.shape[1], tiling, gated=True)
    return out[0]


def _launch(x: Tensor, weight: Tensor, out: Tensor, stretch: int, tiling: Tiling, gated: bool) -> None:
    parts, tokens, outputs = out.shape
    _product[triton.cdiv(len(weight), tiling.rows), parts](
        *(x.contiguous(), weight, out, tokens, outputs, x.shape[1], stretch, tiling.ahead),
        *(gated, tiling.rows, tiling.depth, _token_block(tokens)),
        num_stages=tiling.stages,
        launch_pdl=True,
    )


def _token_block(tokens: int) -> int:
    return max(triton.next_power_of_2(tokens), 16)


def _tiling(x: Tensor, weight: Tensor) -> Tiling | None:
    """None where cuBLAS is faster. The rules come from timing the shapes of models from 135M to 7B on an H200."""
    tokens, card = _token_block(len(x)), processors(x.device)
    if tokens > 128 or x.shape[1] % 16:
        return None
    is_small, tiles = weight.nbytes <= _SMALL_BYTES, triton.cdiv(len(weight), 64)
    parts = min(max((card // 2 if is_small and tokens < 128 else card) // tiles, 1), _MOST_PARTS)
    if tiles <= card:
        if is_small or tokens == 128:
            return Tiling(64, 64, 8, parts, 4096 if is_small else 256)
        return Tiling(64, 256, 3, parts, 256) if tokens == 16 else Tiling(64, 128, 5, parts, 256)
    if tokens <= 32:
        return Tiling(64, 128, 3, 1, 256)
    # Each program reads all the tokens, so with many of them there must be fewer programs.
    if tiles <= 2 * card:
        return Tiling(128, 64, 6, 1, 256)
    return Tiling(128, 64, 4, 1, 256) if tokens == 64 and tiles <= 4 * card else None
