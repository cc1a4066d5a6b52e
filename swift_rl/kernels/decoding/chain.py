"""Hopper's programmatic dependent launch: a kernel starts before its predecessor ends, and waits only for its inputs.

Every kernel must `wait` before it writes, or reads what an earlier one wrote. The large ones `release` their successor
after that, so at most three kernels are on the card at once, and all before them have ended.
"""

# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN201  (Triton gives annotations a meaning of its own)

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

_ON_GPU = tl.constexpr(not triton.knobs.runtime.interpret)


@cache
def processors(device: torch.device) -> int:
    """Triton's interpreter is given an H100's."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132


@triton.jit
def wait():
    if _ON_GPU:
        cuda.gdc_wait()


@triton.jit
def release():
    if _ON_GPU:
        cuda.gdc_launch_dependents()


@triton.jit
def total(parts, stride, inside, count: tl.constexpr):
    """The sum of a product's parts, in float32."""
    result = tl.load(parts, inside, 0.0).to(tl.float32)
    for part in tl.static_range(1, count):
        result += tl.load(parts + part * stride, inside, 0.0)
    return result
