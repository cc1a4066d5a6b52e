"""The decoding kernels against plain PyTorch: in bfloat16 on a Hopper GPU, or in float32 in Triton's interpreter."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.functional import rms_norm, silu

from tests.kernels.test_fused import DEVICE, DTYPE, INTERPRETED, assert_rounds_to, normal

pytestmark = [] if INTERPRETED else [pytest.mark.gpu]
TOKENS = [1, 17, 300] if INTERPRETED else [1, 8, 17, 64, 100, 300]
SHAPES = [(200, 336), (72, 1104), (520, 4112)]
SHAPES += [] if INTERPRETED else [(2048, 1536), (1536, 8960), (17920, 1536), (96, 72)]
BLOCK = 16


@pytest.fixture
def decoding():
    if not INTERPRETED and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("The kernels are for Hopper")
    from swift_rl.kernels import decoding

    torch.manual_seed(0)
    return decoding


def paged_cache(decoding, lengths, heads, width):
    """In vLLM's layout, with blocks in any order, and NaN wherever no token is."""
    most = -(-max(lengths) // BLOCK)
    blocks = 1 + torch.randperm(len(lengths) * most, device=DEVICE, dtype=torch.int32).view(-1, most)
    memory = torch.full((1 + blocks.numel(), heads, BLOCK, 2 * width), torch.nan, dtype=DTYPE, device=DEVICE)
    slots = [
        int(own[(n - 1) // BLOCK]) * BLOCK + (n - 1) % BLOCK if n else -1
        for own, n in zip(blocks, lengths, strict=True)
    ]
    lengths, slots = torch.tensor(lengths, dtype=torch.int32, device=DEVICE), torch.tensor(slots, device=DEVICE)
    return decoding.PagedCache(*memory.transpose(1, 2).split(width, dim=-1), blocks, lengths, slots)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
def test_products(decoding, tokens, outputs, inputs):
    x, weight = normal(tokens, inputs), normal(outputs, inputs) / inputs**0.5
    exact = x.double() @ weight.double().T
    torch.testing.assert_close(decoding.product_parts(x, weight).sum(0).double(), exact, rtol=2**-7, atol=1e-4)
    gate, up = exact.float().chunk(2, dim=1)
    torch.testing.assert_close(decoding.gated_product(x, weight).float(), silu(gate) * up, rtol=2**-5, atol=1e-3)


@pytest.mark.parametrize(("parts", "width", "is_first"), [(1, 64, True), (1, 1536, False), (5, 8192, False)])
def test_add_and_norm(decoding, parts, width, is_first):
    pieces, weight = normal(parts, 3, width, dtype=DTYPE if parts == 1 else torch.float32), normal(width)
    residual = None if is_first else normal(3, width)
    normed, summed = decoding.add_and_norm(pieces, residual, weight, 0.1)
    assert_rounds_to(summed, pieces.float().sum(0) + (0 if is_first else residual))
    assert_rounds_to(normed, rms_norm(summed.float(), [width], weight.float(), 0.1))


@pytest.mark.parametrize(
    ("heads", "has_bias", "has_norms", "sections", "axes"),
    [
        ((12, 2), True, False, None, [0] * 16),
        ((3, 1), False, True, ((4, 6, 6), False), [0] * 4 + [1] * 6 + [2] * 6),
        ((9, 3), True, True, ((9, 4, 3), True), [0, 1, 2] * 3 + [0, 1] + [0] * 5),
    ],
)
def test_split_heads(decoding, heads, has_bias, has_norms, sections, axes):
    (query_heads, key_heads), width, lengths = heads, 32, [1, 16, 0, 17]
    cache, joined = paged_cache(decoding, lengths, key_heads, width), (query_heads + 2 * key_heads) * width
    parts, bias = normal(3, len(lengths), joined, dtype=torch.float32), normal(joined) if has_bias else None
    norms = decoding.HeadNorms(normal(width), normal(width), 0.1) if has_norms else decoding.HeadNorms()
    table, positions = normal(50, width), torch.randint(50, (3, 9), device=DEVICE)[:, : len(lengths)]
    rope = decoding.Rope(table, *sections or ())
    queries = decoding.split_heads(parts, bias, norms, rope, positions if sections else positions[0], cache)

    whole = (parts.sum(0) + (bias if has_bias else 0)).unflatten(1, (-1, width))
    query, key, value = whole.split([query_heads, key_heads, key_heads], dim=1)
    cos, sin = table[positions[axes * 2].T, range(width)].float()[:, None].chunk(2, dim=2)

    def turned(x, weight):
        first, second = (rms_norm(x, [width], weight.float(), 0.1) if has_norms else x).chunk(2, dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)

    assert_rounds_to(queries, turned(query, norms.query))
    real = cache.slots >= 0
    for written, expected in ((cache.keys, turned(key, norms.key)), (cache.values, value)):
        assert_rounds_to(written[cache.slots[real] // BLOCK, cache.slots[real] % BLOCK], expected[real])
        assert written.isfinite().sum() == expected[real].numel()


@pytest.mark.parametrize(("heads", "key_heads", "width"), [(12, 2, 128), (3, 3, 64), (20, 1, 32), (16, 8, 128)])
@pytest.mark.parametrize("copies", [1] if INTERPRETED else [1, 10, 30, 200])
@pytest.mark.parametrize("stretches", [None, 1, 2])
def test_attend(decoding, heads, key_heads, width, copies, stretches):
    lengths = [1, 0, 64, 65, 300 if INTERPRETED else 2500] * copies
    cache, queries = paged_cache(decoding, lengths, key_heads, width), 2 * normal(len(lengths), heads, width)
    exact = torch.zeros(queries.shape, device=DEVICE)
    for request, length in enumerate(lengths):
        position = torch.arange(length, device=DEVICE)
        at = cache.blocks[request, position // BLOCK], position % BLOCK
        cache.keys[at], cache.values[at] = pair = normal(2, length, key_heads, width)
        keys, values = pair.float().repeat_interleave(heads // key_heads, dim=2)
        weights = (0.2 * torch.einsum("hc,thc->ht", queries[request].float(), keys)).softmax(1)
        exact[request] = torch.einsum("ht,thc->hc", weights, values)
    tiling = stretches and decoding.stretches.Tiling(32, 5, 1, stretches * len(lengths), 4)
    cuts = decoding.cut(cache.lengths, key_heads, tiling)
    found = decoding.attend(queries.clone(), cache, 0.2, cuts)  # The copy is a kernel that waits for the cuts.
    assert_rounds_to(found, exact.flatten(1), atol=1e-5 if INTERPRETED else 2**-6)


@pytest.mark.parametrize("seed", range(20))
def test_stretches_cover_each_request_and_none_could_be_shorter(decoding, seed):
    random = np.random.default_rng(seed)
    lengths = (random.lognormal(5, 1.5, random.choice([1, 7, 100, 600])) * (random.random() < 0.9)).astype(int)
    tiling = decoding.stretches.Tiling(32, 5, 1, int(len(lengths) * random.choice([1, 1.3, 2, 9])), 8)
    _, spans, bounds = decoding.cut(torch.tensor(lengths, dtype=torch.int32, device=DEVICE), 2, tiling)
    spans, bounds = spans.cpu().numpy(), bounds.tolist()
    for request, (first, last) in enumerate(pairwise(bounds)):
        owners, starts, ends = spans[first:last].T.tolist()
        assert 1 <= last - first <= 8 and set(owners) == {request} and [0, *ends] == [*starts, lengths[request]]
    assert bounds[0] == 0 and bounds[-1] <= len(spans) and not spans[bounds[-1] :].any()
    if shorter := max(np.diff(spans[:, 1:]).max() - 1, 0) // 32 * 32:
        needed = np.maximum(-(-lengths // shorter), 1)
        assert needed.sum() > len(spans) or needed.max() > 8


@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_draws_follow_the_softmax(decoding, varied):
    """A block with one likely token must weigh as much as one with many unlikely ones."""
    draws, size = 400 if INTERPRETED else 200_000, 3100
    shares = torch.zeros(size, device=DEVICE)
    shares[[5, 6, 3099]], shares[1024:2048] = torch.tensor([0.3, 0.1, 0.2], device=DEVICE), 0.4 / 1024
    logits, counting = (shares.log() + 7).to(DTYPE), torch.arange(draws, device=DEVICE)
    seats, positions = (counting, 0 * counting) if varied == "seeds" else (0 * counting, counting)
    tokens = decoding.draw(
        logits.expand(draws, -1), seats, torch.ones(draws, device=DEVICE), counting - 2**62, positions
    )
    found, expected = tokens.bincount(minlength=size), draws * logits.double().softmax(0)
    assert not found[shares == 0].any()
    for part in (5, 6, 3099, slice(1024, 1280), slice(1280, 2048)):
        assert abs(found[part].sum() - expected[part].sum()) < 4 * expected[part].sum().sqrt()


def test_logprobs_with_a_whole_block_banned(decoding):
    logits, tokens = (5 * normal(3, 3200))[:, :3100], torch.tensor([[0], [3099], [1500]], device=DEVICE)
    logits[:, 1024:2048] = -torch.inf
    torch.testing.assert_close(decoding.logprobs_of(logits, tokens), logits.float().log_softmax(1).gather(1, tokens))


def test_a_draw_depends_on_its_own_row_alone_and_is_greedy_at_0(decoding):
    logits, seats = normal(6, 5000), torch.tensor([3, 0, 5, 1, 2, 4], device=DEVICE)
    logits[:2, 1500:1502] = 9  # The first of a tie wins, though the second row has more mass elsewhere.
    logits[1, 2048:3072] = 8
    temperatures, seeds = torch.tensor([0.0, 1, 1, 0, 1, 1], device=DEVICE), torch.arange(6, device=DEVICE)
    together = decoding.draw(logits, seats, temperatures, seeds, seats).tolist()
    assert together[:2] == [1500, 1500]
    assert together[2:] != logits[2:].argmax(1).tolist()
    assert together[4:] == decoding.draw(logits[4:], seats[4:], temperatures, seeds, seats[4:]).tolist()


@pytest.mark.gpu
def test_no_kernel_of_a_chain_reads_or_writes_before_its_turn(decoding):
    """In a graph they overlap and reuse each other's memory. Waiting after each one must give the very same bits."""
    width, tokens = 1024, 24
    cache, scale = paged_cache(decoding, [200] * tokens, 2, 128), normal(width)
    cache.keys.normal_(), cache.values.normal_()
    rope, positions = decoding.Rope(normal(1, 128).cos()), torch.zeros(tokens, dtype=torch.int64, device=DEVICE)
    sizes = (1536, width), (width, width), (8192, width), (width, 4096)
    qkv, out, gate_up, down = (normal(*size) / size[1] ** 0.5 for size in sizes)
    start = normal(1, tokens, width)

    def layers(then):
        parts, residual, cuts = start, None, then(decoding.cut(cache.lengths, cache.keys.shape[2]))
        for _ in range(8):
            hidden, residual = then(decoding.add_and_norm(parts, residual, scale, 1e-6))
            parts = then(decoding.product_parts(hidden, qkv))
            hidden = then(decoding.split_heads(parts, None, decoding.HeadNorms(), rope, positions, cache))
            parts = then(decoding.product_parts(then(decoding.attend(hidden, cache, 0.1, cuts)), out))
            hidden, residual = then(decoding.add_and_norm(parts, residual, scale, 1e-6))
            parts = then(decoding.product_parts(then(decoding.gated_product(hidden, gate_up)), down))
        return parts

    layers(lambda result: result)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chained = layers(lambda result: result)
    for _ in range(50):
        start.normal_()
        graph.replay()
        assert torch.equal(chained, layers(lambda result: torch.cuda.synchronize() or result))
