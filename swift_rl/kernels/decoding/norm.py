"""The residual sum and the RMS norm after it."""

# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202  (Triton gives annotations a meaning of its own)

import torch
import triton
import triton.language as tl
from torch import Tensor

from swift_rl.kernels.decoding.chain import release, total, wait


@triton.jit
def _add_and_norm(
    parts, residual, weight, summed, normed, part_stride, width, epsilon, count: tl.constexpr, block: tl.constexpr
):
    column = tl.arange(0, block)
    inside, at = column < width, tl.program_id(0) * width + column
    release()
    scale = tl.load(weight + column, inside, 0.0).to(tl.float32)
    wait()
    stream = total(parts + at, part_stride, inside, count)
    if residual is not None:
        stream += tl.load(residual + at, inside, 0.0)
    stream = stream.to(summed.dtype.element_ty)
    tl.store(summed + at, stream, inside)
    stream = stream.to(tl.float32)
    tl.store(normed + at, stream * tl.rsqrt(tl.sum(stream * stream) / width + epsilon) * scale, inside)


def add_and_norm(parts: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The normed sum, and the sum, of `parts` [parts, tokens, width] and the residual stream."""
    count, tokens, width = parts.shape
    summed, normed = torch.empty(2, tokens, width, dtype=weight.dtype, device=weight.device)
    block = triton.next_power_of_2(width)
    _add_and_norm[(tokens,)](
        *(parts.contiguous(), residual, weight, summed, normed, tokens * width, width, epsilon, count, block),
        num_warps=min(max(block // 256, 1), 16),
        launch_pdl=True,
    )
    return normed, summed
