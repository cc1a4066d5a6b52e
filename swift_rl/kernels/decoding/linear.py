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

_ROWS = 64
"""Of the weights, for each program."""
_EARLY_BYTES = tl.constexpr(256)
"""Of each row, fetched while the kernel before still runs. More slows that kernel down."""
_MOST_PARTS = 8
_SMALL_BYTES = 2**23
"""Such a matrix is read in less time than a kernel takes to start and to end."""


class _Tiling(NamedTuple):
    depth: int
    """The inputs that a program takes at a time."""
    stages: int
    parts: int


@triton.jit(do_not_specialize=["tokens"])
def _product(
    x,
    weight,
    out,
    tokens,
    outputs,
    inputs,
    stretch,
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
    prefetch(weight + start, tl.minimum(_EARLY_BYTES, 2 * (end - start)))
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


def product_parts(x: Tensor, weight: Tensor) -> Tensor:
    """[parts, tokens, outputs], whose sum is `x @ weight.T`."""
    if not (tiling := _tiling(x, weight)):
        return (x @ weight.T)[None]
    stretch = triton.cdiv(triton.cdiv(x.shape[1], tiling.depth), tiling.parts) * tiling.depth
    out = x.new_empty(triton.cdiv(x.shape[1], stretch), len(x), len(weight), dtype=torch.float32)
    _launch(x, weight, out, stretch, tiling, gated=False)
    return out


def gated_product(x: Tensor, weight: Tensor) -> Tensor:
    """`silu(gate) * up`, for the two halves of `x @ weight.T`."""
    if not (tiling := _tiling(x, weight)):
        return swiglu(x @ weight.T)
    out = x.new_empty(1, len(x), len(weight) // 2)
    _launch(x, weight, out, x.shape[1], tiling, gated=True)
    return out[0]


def _launch(x: Tensor, weight: Tensor, out: Tensor, stretch: int, tiling: _Tiling, gated: bool) -> None:
    parts, tokens, outputs = out.shape
    _product[triton.cdiv(len(weight), _ROWS), parts](
        *(x.contiguous(), weight, out, tokens, outputs, x.shape[1], stretch),
        *(gated, _ROWS, tiling.depth, _token_block(tokens)),
        num_stages=tiling.stages,
        launch_pdl=True,
    )


def _token_block(tokens: int) -> int:
    return max(triton.next_power_of_2(tokens), 16)


def _tiling(x: Tensor, weight: Tensor) -> _Tiling | None:
    """None where cuBLAS is faster. The rules come from timing the shapes of models from 135M to 7B on an H200."""
    tokens, card, is_small = _token_block(len(x)), processors(x.device), weight.nbytes <= _SMALL_BYTES
    if tokens > (128 if is_small else 64) or x.shape[1] % 16:
        return None
    tiles = triton.cdiv(len(weight), _ROWS)
    if tiles > card:  # Several programs share a processor's memory.
        return _Tiling(128, 3, 1) if tokens <= 32 else _Tiling(64, 4, 1)
    parts = min(max((card // 2 if is_small and tokens < 128 else card) // tiles, 1), _MOST_PARTS)
    return {16: _Tiling(256, 3, parts), 128: _Tiling(64, 6, parts)}.get(tokens, _Tiling(128, 5, parts))
