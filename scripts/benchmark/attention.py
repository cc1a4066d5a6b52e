"""Times our Hopper attention against PyTorch's FlashAttention, forward and backward, with the heads of `ragged`."""

import math
from unittest.mock import patch

import numpy as np
import torch
from torch.profiler import profile
from workloads import WORKLOADS

from swift_rl.backends.packing import Pack, PackBudget, plan_packs
from swift_rl.kernels import Segments, attention, packed_attention
from swift_rl.records import Completion, Prompt, Sample

HEADS, KEY_HEADS, WIDTH = 12, 2, 128
PACK_TOKENS = 16_384
REPEATS = 20


def first_pack(prompts: np.ndarray, completions: np.ndarray) -> Pack:
    """`completions` has a row of lengths for each prompt's length."""
    samples = []
    for number, (length, lengths) in enumerate(zip(prompts, completions, strict=True)):
        prompt = Prompt(f"row {number}", np.full(length, number, np.int32))
        samples += (Sample(prompt, Completion(np.zeros(own, np.int32), "stop")) for own in lengths)
    return plan_packs(samples, range(len(samples)), PackBudget(PACK_TOKENS))[0]


def milliseconds(pack: Pack) -> float:
    """Of the GPU's own work. In training, Python runs ahead of it."""
    arrays = (pack.query_bounds, pack.key_bounds, pack.key_tokens)
    queries, keys, key_tokens = (None if array is None else torch.from_numpy(array).cuda() for array in arrays)
    segments = Segments(queries, keys, key_tokens, int(queries.diff().max()), int(keys.diff().max()))
    query, upstream, key, value = (
        torch.randn(len(pack.token_ids), heads, WIDTH, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for heads in (HEADS, HEADS, KEY_HEADS, KEY_HEADS)
    )
    for _ in range(2):  # The first round compiles.
        with profile() as profiler:
            for _ in range(REPEATS):
                torch.autograd.grad(packed_attention(query, key, value, segments), (query, key, value), upstream)
            torch.cuda.synchronize()
    kernels = (event for event in profiler.key_averages() if event.device_type.name == "CUDA")
    return sum(kernel.self_device_time_total for kernel in kernels) / REPEATS / 1000


def packs() -> dict[str, Pack]:
    random, group = np.random.default_rng(0), WORKLOADS["ragged"].group
    return {
        "ragged": first_pack(random.integers(158, 351, 32), random.geometric(1 / 300, (32, group)).clip(max=1024)),
        "long": first_pack(np.full(32, 2048), random.geometric(1 / 64, (32, group)).clip(max=256)),
        "one sequence": first_pack(np.array([7936]), np.array([[256]])),
    }


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This comparison needs a GPU")
    print(torch.cuda.get_device_name())
    for name, pack in packs().items():
        ours = milliseconds(pack)
        with patch.object(attention, "_HOPPER_WORK", math.inf):
            flash = milliseconds(pack)
        print(f"{name}, {len(pack.token_ids)} tokens: {ours:.2f} ms against {flash:.2f} ms, {flash / ours:.2f}x")


if __name__ == "__main__":
    main()
