"""Products of a few tokens with a weight matrix, whose time goes into reading the weights."""

# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202  (Triton gives annotations a meaning of its own)

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from swift_rl.kernels.decoding.chain import processors, release, wait
from swift_rl.kernels.elementwise import swiglu

_MOST_PARTS = 8
_SMALL_BYTES = 2**23
"""Such a matrix is read in less time than a kernel takes to start and to end."""


class _Tiling(NamedTuple):
    """One program's work."""

    tokens: int
    parts: int
    early: int
    """The inputs whose weights it loads while the kernel before still runs."""
    depth: int
    """The further inputs that it takes at a time."""
    stages: int
    rows: int = 64


@triton.jit
def _weights(tiles, column):
    """This program's rows. If they are gated, the gates come first."""
    tile = tiles.load([0, tl.program_id(1) * tiles.block_shape[1], column])
    return tile.reshape(tile.shape[0] * tile.shape[1], tile.shape[2])


@triton.jit(do_not_specialize=["tokens"])
def _product(
    early_x,
    early_weight,
    x,
    weight,
    out,
    tokens,
    outputs,
    inputs,
    stretch,
    token_block: tl.constexpr,
    width: tl.constexpr,
    halves: tl.constexpr,
    early: tl.constexpr,
    depth: tl.constexpr,
):
    first, part = tl.program_id(0) * token_block, tl.program_id(2)
    start = part * stretch
    if early:
        early_weights = _weights(early_weight, start)
    wait()
    release()

    result = tl.zeros((halves * width, token_block), tl.float32)
    if depth:
        for column in range(start + early, tl.minimum(start + stretch, inputs), depth):
            result = tl.dot(_weights(weight, column), x.load([first, column]).T, result)
    if early:  # Last, so that the loop's loads need not wait for it.
        result = tl.dot(early_weights, early_x.load([first, start]).T, result)
    result = result.T
    if halves == 2:
        gate, up = tl.split(result.reshape(token_block, 2, width).permute(0, 2, 1))
        result = gate * tl.sigmoid(gate) * up
    token, output = first + tl.arange(0, token_block)[:, None], tl.program_id(1) * width + tl.arange(0, width)
    tl.store(out + (part * tokens + token) * outputs + output, result, (token < tokens) & (output < outputs))


def product_parts(x: Tensor, weight: Tensor) -> Tensor:
    """[parts, tokens, outputs], whose sum is `x @ weight.T`."""
    if not (tiling := _tiling(x, weight, may_part=True)):
        return (x @ weight.T)[None]
    return _launch(x, weight[None], tiling, torch.float32)


def gated_product(x: Tensor, weight: Tensor) -> Tensor:
    """`silu(gate) * up`, for the two halves of `x @ weight.T`."""
    if not (tiling := _tiling(x, weight, may_part=False)):
        return swiglu(x @ weight.T)
    return _launch(x, weight.unflatten(0, (2, -1)), tiling, x.dtype)[0]


def _launch(x: Tensor, weight: Tensor, tiling: _Tiling, dtype: torch.dtype) -> Tensor:
    x, (halves, outputs, inputs) = x.contiguous(), weight.shape
    rows, stretch = tiling.rows // halves, tiling.early
    if tiling.depth:
        stretch += max(triton.cdiv(triton.cdiv(inputs, tiling.parts) - tiling.early, tiling.depth), 0) * tiling.depth

    def tiles(depth: int) -> tuple[TensorDescriptor | None, ...]:
        blocks = (x, [tiling.tokens, depth]), (weight, [halves, rows, depth])
        return tuple(TensorDescriptor.from_tensor(*block) if depth else None for block in blocks)

    out = x.new_empty(triton.cdiv(inputs, stretch), len(x), outputs, dtype=dtype)
    _product[triton.cdiv(len(x), tiling.tokens), triton.cdiv(outputs, rows), len(out)](
        *(*tiles(tiling.early), *tiles(tiling.depth), out, len(x), outputs, inputs, stretch),
        *(tiling.tokens, rows, halves, tiling.early, tiling.depth),
        num_stages=tiling.stages,
        num_warps=tiling.rows // 16,
        launch_pdl=True,
    )
    return out


def _tiling(x: Tensor, weight: Tensor, may_part: bool) -> _Tiling | None:
    """None where cuBLAS is faster. The rules come from timing the shapes of models from 360M to 8B on an H200."""
    (outputs, inputs), card, is_small = weight.shape, processors(x.device), weight.nbytes <= _SMALL_BYTES

    def programs(tokens: int, rows: int = 64) -> int:
        return triton.cdiv(len(x), tokens) * triton.cdiv(outputs, rows)

    def parts(tokens: int, rows: int = 64) -> int:
        return min(max(card // programs(tokens, rows), 1), _MOST_PARTS) if may_part else 1

    if inputs % 16:
        return None
    if len(x) <= 64:
        tokens = max(triton.next_power_of_2(len(x)), 16)
        if is_small and may_part and inputs <= 512 * _MOST_PARTS:
            return _Tiling(tokens, triton.cdiv(inputs, 512), early=512, depth=0, stages=1)
        if programs(tokens) <= card:
            return _Tiling(tokens, parts(tokens), early=256, depth=128, stages=5)
        if tokens <= 32 or programs(tokens) <= 2 * card:  # Here on, several programs share a processor's memory.
            return _Tiling(tokens, 1, early=256, depth=128, stages=3)
        return _Tiling(tokens, 1, early=128, depth=64, stages=4)
    if is_small and programs(64) <= card:
        return _Tiling(64, parts(64), early=0, depth=128, stages=5)
    if len(x) > 128 and inputs >= 4 * outputs and parts(128, 128) > 2:
        return _Tiling(128, parts(128, 128), early=0, depth=64, stages=5, rows=128)
    return None
