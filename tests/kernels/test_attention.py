from itertools import accumulate

import pytest
import torch

from swift_rl.kernels import Scoring, Segments, attention, packed_attention, window_attention

SHARED = [(130, [70, 1, 257]), (1, [3, 140]), (33, [5])]
"""Prompts' lengths, each with the lengths of its completions."""
UNSHARED = [(130, [70]), (1, [0]), (33, [260])]


def lay_out(trees, device):
    """The segments, and the same layout as a matrix of which token sees which."""
    queries, keys, end = [], [], 0
    for prompt_length, lengths in trees:
        prompt, end = list(range(end, end + prompt_length)), end + prompt_length
        for number, length in enumerate(lengths):
            own, end = list(range(end, end + length)), end + length
            queries.append(own if number else prompt + own)
            keys.append(prompt + own)
    visible = torch.zeros(end, end, dtype=torch.bool)
    for own, seen in zip(queries, keys, strict=True):
        visible[torch.tensor(own)[:, None], torch.tensor(seen)] = True

    def bounds(runs):
        return torch.tensor([0, *accumulate(map(len, runs))], dtype=torch.int32, device=device)

    key_tokens = None if keys == queries else torch.tensor([token for run in keys for token in run], device=device)
    segments = Segments(bounds(queries), bounds(keys), key_tokens, max(map(len, queries)), max(map(len, keys)))
    return segments, visible.tril().to(device)


def attend(function, joined, upstream, *others):
    """As in Megatron, the queries, keys and values are cut from one tensor of [tokens, key heads, width]."""
    joined, width = joined.clone().requires_grad_(), upstream.shape[-1]
    query, key, value = joined.split([joined.shape[-1] - 2 * width, width, width], dim=-1)
    query = query.reshape(upstream.shape)
    mixed = function(query, key, value)
    return [mixed, *torch.autograd.grad(mixed, (query, key, value, *others), upstream)]


@pytest.mark.parametrize("trees", [SHARED, UNSHARED], ids=["shared", "unshared"])
def test_attending_in_turn_equals_one_masked_softmax(trees):
    torch.manual_seed(0)
    segments, visible = lay_out(trees, "cpu")
    joined, upstream = torch.randn(len(visible), 2, 4 * 8), torch.randn(len(visible), 4, 8)

    def masked(query, key, value):
        key, value = key.repeat_interleave(2, dim=1), value.repeat_interleave(2, dim=1)
        scores = torch.einsum("qhw,khw->hqk", query, key).div(8**0.5).masked_fill(~visible, -torch.inf)
        return torch.einsum("hqk,khw->qhw", scores.softmax(-1), value)

    found = attend(lambda *parts: packed_attention(*parts, segments), joined, upstream)
    torch.testing.assert_close(found, attend(masked, joined, upstream), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("device", "least_work"),
    [
        pytest.param("cpu", 0, marks=pytest.mark.slow),
        *(pytest.param("cuda", work, marks=pytest.mark.gpu) for work in (0, float("inf"))),
    ],
)
@pytest.mark.parametrize("trees", [SHARED, UNSHARED], ids=["shared", "unshared"])
@pytest.mark.parametrize(("heads", "key_heads", "width"), [(12, 2, 128), (9, 3, 64), (2, 2, 128), (4, 4, 16)])
def test_bfloat16_equals_attending_in_turn(monkeypatch, device, least_work, trees, heads, key_heads, width):
    """On a GPU, bfloat16 takes FlashAttention, or on Hopper our kernels if there is work enough. float32 does not."""
    torch.manual_seed(0)
    monkeypatch.setattr(attention, "_HOPPER_WORK", least_work)
    segments, visible = lay_out(trees, device)
    joined = torch.randn(len(visible), key_heads, (heads // key_heads + 2) * width, device=device).bfloat16()
    upstream = torch.randn(len(visible), heads, width, device=device).bfloat16()

    def packed(*parts):
        return packed_attention(*parts, segments)

    found, exact = attend(packed, joined, upstream), attend(packed, joined.float(), upstream.float())
    for name, rounded, tensor in zip(("output", "query", "key", "value"), found, exact, strict=True):
        errors, sizes = (rounded - tensor).flatten(1).norm(dim=1), tensor.flatten(1).norm(dim=1)
        assert (errors < 0.03 * (sizes + 0.3 * sizes.mean())).all(), name


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize(("scale", "window"), [(0.2, None), (None, 1), (None, 40), (0.2, 1000)])
def test_scales_windows_and_sinks_equal_one_masked_softmax(device, has_sinks, scale, window):
    torch.manual_seed(0)
    segments, visible = lay_out(SHARED, device)
    dtype, tolerance = (torch.bfloat16, 0.02) if device == "cuda" else (torch.float32, 1e-5)
    joined, upstream = (torch.randn(len(visible), *shape, device=device) for shape in ((2, 4 * 64), (4, 64)))
    sinks = (2 + torch.randn(4, device=device)).to(dtype).requires_grad_()
    positions = visible.sum(1)
    visible = visible & (positions[:, None] - positions < (window or len(visible)))

    def masked(query, key, value):
        key, value = key.repeat_interleave(2, dim=1), value.repeat_interleave(2, dim=1)
        scores = torch.einsum("qhw,khw->hqk", query, key).mul(scale or 64**-0.5).masked_fill(~visible, -torch.inf)
        sums = scores.exp().sum(-1, keepdim=True) + has_sinks * sinks.float().exp()[:, None, None]
        return torch.einsum("hqk,khw->qhw", scores.exp() / sums, value)

    def packed(*parts):
        return packed_attention(*parts, segments, Scoring(scale, window, sinks if has_sinks else None))

    joined, more = joined.to(dtype), [sinks] * has_sinks
    found, exact = attend(packed, joined, upstream.to(dtype), *more), attend(masked, joined.float(), upstream, *more)
    for name, own, tensor in zip(("output", "query", "key", "value", "sinks"), found, exact, strict=False):
        assert (own - tensor).norm() < tolerance * max(tensor.norm(), exact[0].norm()), name


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("width", [72, 80, 20])
def test_windows_equal_one_masked_softmax(device, width):
    torch.manual_seed(0)
    sizes = torch.tensor([64, 1, 300, 16])
    joined = torch.randn(int(sizes.sum()), 3, 2, width).bfloat16()
    upstream, window = torch.randn(len(joined), 2, width), torch.arange(len(sizes)).repeat_interleave(sizes)
    query, key, value = (exact := joined.float().requires_grad_()).unbind(1)
    scores = (0.2 * torch.einsum("qhc,khc->hqk", query, key)).masked_fill(window[:, None] != window, -torch.inf)
    expected = torch.einsum("hqk,khc->qhc", scores.softmax(2), value)
    bounds = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    found = window_attention(*(rounded := joined.to(device).requires_grad_()).unbind(1), bounds, 300, 0.2).float().cpu()
    gradients = torch.autograd.grad([found, expected], [rounded, exact], [upstream, upstream])
    for ours, theirs in ((found, expected), gradients):
        assert (ours.cpu() - theirs).norm() < 0.02 * theirs.norm()
