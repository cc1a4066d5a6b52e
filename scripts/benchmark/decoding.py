"""Milliseconds for a decoding step of a workload's model, by the number of requests, and the kernels that it runs."""

import argparse
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile
from workloads import WORKLOADS, prepare

from swift_rl.config import GuardConfig, ModelConfig, SamplingConfig, VllmConfig
from swift_rl.hub import resolve_model
from swift_rl.rollout import Engine, Request

SHORT, LONG = 17, 145


def seconds(engine: Engine, requests: list[Request], tokens: int) -> float:
    start = time.perf_counter()
    engine.generate(requests, SamplingConfig(max_completion_length=tokens, temperature=1.0))
    return time.perf_counter() - start


def print_kernels(engine: Engine, requests: list[Request]) -> None:
    """A chained kernel starts early and waits, so each is charged from the end of the one before."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        seconds(engine, requests, 2 * SHORT)
    kernels = sorted((e.time_range.end, e.name) for e in profiler.events() if e.device_type.name == "CUDA")
    samplings = [number for number, (_, name) in enumerate(kernels) if "gumbel_sample" in name]
    first, last = samplings[10], samplings[11]  # A step in the middle of a burst.
    times, counts = Counter[str](), Counter[str]()
    for (before, _), (end, name) in zip(kernels[first:last], kernels[first + 1 :], strict=False):
        times[name[:70]] += end - before
        counts[name[:70]] += 1
    print(f"  {counts.total()} kernels in {times.total():.0f} microseconds")
    for name, microseconds in times.most_common(12):
        print(f"  {microseconds:6.0f} = {counts[name]:3} x {microseconds / counts[name]:5.1f}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=[name for name in WORKLOADS if name != "counting"])
    parser.add_argument("--scratch", type=Path, required=True, help="a folder for the model")
    parser.add_argument("--smollm", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its folder or hub id")
    parser.add_argument("--requests", type=int, nargs="+", default=[8, 16, 32, 64, 128, 256])
    parser.add_argument("--profiled", type=int, nargs="*", default=[16, 128], help="numbers of requests")
    parser.add_argument("--prompt", type=int, default=512, help="tokens, which no two requests share")
    parser.add_argument("--fused", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    smollm = resolve_model(arguments.smollm, ModelConfig())
    model, _ = prepare(arguments.workload, smollm, arguments.scratch.resolve(), tiny=not torch.cuda.is_available())
    config = VllmConfig(
        vllm_max_model_len=arguments.prompt + LONG,
        vllm_max_num_seqs=max(arguments.requests),
        vllm_fused_decoding=arguments.fused,
        sleep_level=0,
    )
    cache = torch.cuda.mem_get_info()[0] // 3 if torch.cuda.is_available() else None
    engine = Engine(model, config, GuardConfig(stop_repetition=False), kv_cache_bytes=cache)
    engine.stop_token_ids = frozenset()
    prompts = np.random.default_rng(0).integers(100, 40_000, (max(arguments.requests), arguments.prompt))
    for count in arguments.requests:
        requests = [Request(prompt) for prompt in prompts[:count]]
        seconds(engine, requests, SHORT)  # Fills the prefix cache.
        step = (seconds(engine, requests, LONG) - seconds(engine, requests, SHORT)) / (LONG - SHORT)
        print(f"{count} requests: {1000 * step:.2f} ms", flush=True)
        if count in arguments.profiled and torch.cuda.is_available():
            print_kernels(engine, requests)


if __name__ == "__main__":
    main()
