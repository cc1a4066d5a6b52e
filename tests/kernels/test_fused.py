"""The Triton kernels against the plain ones: in bfloat16 on a GPU, or in float32 in Triton's interpreter."""

import os

import pytest
import torch

from swift_rl.kernels import packed_attention, plain
from tests.kernels.test_attention import attend, lay_out

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE, DTYPE = ("cpu", torch.float32) if INTERPRETED else ("cuda", torch.bfloat16)
TOKENS = 3 if INTERPRETED else 301
pytestmark = [] if INTERPRETED else [pytest.mark.gpu]


@pytest.fixture
def fused():
    from swift_rl.kernels import fused

    torch.manual_seed(0)
    return fused


def normal(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_rounds_to(found, exact, atol=1e-5):
    assert found.dtype == DTYPE
    torch.testing.assert_close(found.float(), exact, rtol=1e-4 if INTERPRETED else 2**-7, atol=atol)


def assert_same_function(found, exact, argument):
    """Forward and backward. The exact one computes in float32."""
    argument, wide = argument.requires_grad_(), argument.detach().float().requires_grad_()
    result, expected = found(argument), exact(wide)
    assert_rounds_to(result, expected)
    upstream = normal(*result.shape[::-1]).permute(2, 1, 0)  # Autograd promises no layout.
    result.backward(upstream)
    expected.backward(upstream.float())
    assert_rounds_to(argument.grad, wide.grad)


@pytest.mark.parametrize("width", [8960, 1027])
def test_swiglu(fused, width):
    gate_up = 3 * normal(TOKENS, 1, 2 * width)
    gate_up[0, 0, :2] = torch.tensor([-200, 200])
    assert_same_function(fused.swiglu, plain.swiglu, gate_up)


@pytest.mark.parametrize(("heads", "width", "gap"), [(12, 128, 0), (2, 128, 896), (9, 80, 160)])
def test_rotate(fused, heads, width, gap):
    """Megatron's keys are views into the joined queries, keys and values, with a gap between heads."""
    angles = 100 * normal(TOKENS, width // 2, dtype=torch.float32)
    cos, sin = angles.cos(), angles.sin()
    assert_same_function(
        lambda joined: fused.rotate(joined[..., gap // 2 : gap // 2 + width], cos, sin),
        lambda joined: plain.rotate(joined[..., gap // 2 : gap // 2 + width], cos, sin),
        normal(TOKENS, heads, width + gap),
    )


@pytest.fixture(params=[151_936, 8193])
def logits(request):
    """Some columns are banned, among them the whole of the kernel's first block in one row."""
    logits = 4 * normal(TOKENS, request.param)
    logits[:, 5] = logits[:, -271:-1] = logits[1, :8192] = -torch.inf
    logits[2] -= 300
    return logits


def test_softmax_statistics(fused, logits):
    logits[0] = -torch.inf  # A shard of the vocabulary may be all padding.
    found, exact = fused.softmax_statistics(logits, 1 / 0.7), plain.softmax_statistics(logits, 1 / 0.7)
    torch.testing.assert_close(found, exact, rtol=1e-4, atol=1e-4)


def test_logit_gradient(fused, logits):
    width = logits.shape[1]
    normaliser, _ = plain.softmax_statistics(logits, 1 / 0.7)
    targets = torch.randint(6, width - 271, (TOKENS,), device=DEVICE)
    targets[:3] = torch.tensor([-3, width + 1, width - 1])  # The first two are another shard's.
    upstream = normal(TOKENS, 2, dtype=torch.float32)[:, 0]
    exact = plain.logit_gradient(logits.float(), 1 / 0.7, normaliser, targets, upstream)
    assert_rounds_to(fused.logit_gradient(logits, 1 / 0.7, normaliser, targets, upstream), exact)


@pytest.mark.skipif(not INTERPRETED, reason="test_attention.py has these kernels on a GPU")
@pytest.mark.parametrize("trees", [[(70, [3, 1, 66]), (1, [2])], [(1, [0]), (30, [45])]], ids=["shared", "unshared"])
@pytest.mark.parametrize("group", [1, 3])
def test_attention_on_hopper(trees, group):
    from swift_rl.kernels import hopper_attention

    torch.manual_seed(0)
    segments, visible = lay_out(trees, DEVICE)
    joined, upstream = normal(len(visible), 2, (group + 2) * 16), normal(len(visible), 2 * group, 16)
    found = attend(lambda *parts: hopper_attention.attend(*parts, segments), joined, upstream)
    exact = attend(lambda *parts: packed_attention(*parts, segments), joined, upstream)
    torch.testing.assert_close(found, exact, rtol=1e-4, atol=1e-5)
