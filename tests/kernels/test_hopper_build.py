"""The decoding kernels compile for Hopper. That takes no GPU, and the interpreter accepts more than the compiler."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from swift_rl.kernels import decoding

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="test_decoding.py runs them")]
SHARED_BYTES = 227 * 1024


@pytest.fixture
def built(monkeypatch):
    """A launch only compiles its kernel, and adds it to this list."""
    kernels, run = [], JITFunction.run
    hopper = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=int, get_current_stream=int
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", hopper)
    monkeypatch.setattr(
        JITFunction, "run", lambda *args, warmup, **options: kernels.append(run(*args, warmup=True, **options))
    )
    return kernels


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


@pytest.mark.parametrize("requests", [8, 64, 160, 256])
def test_a_step_of_qwen_1_5b_fits_a_processors_memory(built, requests):
    hidden, counting, scale = empty(requests, 1536), torch.arange(requests), empty(1536)
    blocks = empty(requests, 64, dtype=torch.int32)
    cache = decoding.PagedCache(*empty(4, 16, 2, 256).split(128, dim=-1), blocks, counting.int(), counting)
    parts = decoding.product_parts(hidden, empty(2048, 1536))
    queries = decoding.split_heads(parts, None, decoding.HeadNorms(), decoding.Rope(empty(1, 128)), counting, cache)
    decoding.attend(queries, cache, 0.1, decoding.cut(cache.lengths, 2))
    if requests <= 64:  # Beyond that it is PyTorch's.
        decoding.gated_product(hidden, empty(17920, 1536))
    decoding.add_and_norm(decoding.product_parts(empty(requests, 8960), empty(1536, 8960)), hidden, scale, 1e-6)
    decoding.draw(hidden, counting, counting.float(), counting, counting)
    decoding.logprobs_of(hidden, counting)
    assert {"_product", "_cut", "_attend", "_join", "_score"} <= {kernel.name for kernel in built}
    assert max(kernel.metadata.shared for kernel in built) <= SHARED_BYTES
