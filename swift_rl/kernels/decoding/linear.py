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
    if ahead > 0:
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
    if not (tiling := tiling or _tiling(x, weight, gated=False)):
        return (x @ weight.T)[None]
    stretch = triton.cdiv(triton.cdiv(x.shape[1], tiling.depth), tiling.parts) * tiling.depth
    out = x.new_empty(triton.cdiv(x.shape[1], stretch), len(x), len(weight), dtype=torch.float32)
    _launch(x, weight, out, stretch, tiling, gated=False)
    return out


def gated_product(x: Tensor, weight: Tensor, tiling: Tiling | None = None) -> Tensor:
    """`silu(gate) * up`, for the two halves of `x @ weight.T`."""
    if not (tiling := tiling or _tiling(x, weight, gated=True)):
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


def _tiling(x: Tensor, weight: Tensor, gated: bool) -> Tiling | None:
    """None where cuBLAS is faster."""
    if len(x) > 64 or x.shape[1] % 16:
        return None
    rows = 128 if gated and len(weight) >= 128 * 0.7 * processors(x.device) else 64
    parts = min(max(processors(x.device) // triton.cdiv(len(weight), rows), 1), _MOST_PARTS)
    return Tiling(rows, 64 if rows == 128 else 128, 4, parts, 1024)
