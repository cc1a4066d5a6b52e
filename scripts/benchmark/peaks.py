"""Runs a few steps of several configurations, and prints each phase's estimated memory beside its measured peak.

It needs an idle GPU of 80 GB or more. With NPROC_PER_NODE, and parallel sizes in --flags, it takes several, and shows
the fullest. The status is 1 if a run fails, or if on a GPU an estimate of a run's highest peak is off by over 15%.

A measured peak is the card's used memory, sampled during the phase, so it includes what PyTorch's allocator caches. The
range in docs/dry_run.md is over `resident offloaded recomputed lora experts`.
"""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

import torch
from run import GIB, HERE, measure, our_command, shared_flags
from workloads import WORKLOADS, prepare

from swift_rl.config import ModelConfig
from swift_rl.environment import configure_libraries
from swift_rl.hub import resolve_model

CONFIGURATIONS = {
    "resident": ("ragged", ""),
    "offloaded": ("ragged", "--sleep_level 2 --offload_model --offload_optimizer --vllm_gpu_memory_utilization 0.5"),
    "recomputed": ("long", "--recompute_granularity full --beta 0.04 --use_precision_aware_optimizer"),
    "tight": ("memory", "--gpu_memory_gb 76 --share_prompts false"),
    "lora": ("ragged", "--tuner_type lora --sleep_level 1"),
    "experts": ("experts", "--sleep_level 2"),
}
ON_CPU = "--gpu_memory_gb 80 --global_batch_size 8 --max_completion_length 8 --max_length 256"
STEPS = 2
TOLERANCE = 0.15


def read_peaks(out: Path) -> dict[str, tuple[int, int]]:
    """Each phase's estimated and measured bytes, and those of the whole run."""
    ranks = [json.loads(file.read_text()) for file in out.glob("peaks.*.json")]
    peaks = {phase: max(tuple(rank[phase]) for rank in ranks) for phase in ranks[0]}
    estimates, measurements = zip(*peaks.values(), strict=True)
    return peaks | {"highest": (max(estimates), max(measurements))}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CONFIGURATIONS)}; by default all")
    parser.add_argument("--scratch", type=Path, required=True, help="a folder for models and logs")
    parser.add_argument("--smollm", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each run")
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[], help="further flags for swift_rl")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - CONFIGURATIONS.keys():
        parser.error(f"there is no configuration called {min(unknown)}")
    configure_libraries()
    os.environ.update(MASTER_ADDR="127.0.0.1", WANDB_MODE="disabled")
    scratch, on_gpu = arguments.scratch.resolve(), torch.cuda.is_available()
    scratch.mkdir(parents=True, exist_ok=True)
    smollm = resolve_model(arguments.smollm, ModelConfig(), weights=False)

    print(torch.cuda.get_device_name() if on_gpu else "CPU: a rehearsal with tiny models, whose figures mean nothing")
    print(f"{'GiB':22}{'estimate':>10}{'measured':>10}{'error':>8}", flush=True)
    passed = True
    for name in arguments.names or CONFIGURATIONS:
        workload, flags = CONFIGURATIONS[name]
        model, data = prepare(workload, smollm, scratch, tiny=not on_gpu)
        out = scratch / f"peaks.{name}"
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        command = our_command("ours", shared_flags(WORKLOADS[workload], model, data, STEPS, out))
        command += ["--external_plugins", str(HERE / "plugin.py"), str(HERE / "peak_probe.py")]
        command += [*([] if on_gpu else ON_CPU.split()), *flags.split(), *arguments.flags]
        if len(measure(command, out, scratch / "caches.ours", STEPS, arguments.timeout)["steps"]) < STEPS:
            passed = False
            continue
        peaks = read_peaks(out)
        errors = {phase: estimate / max(measured, 1) - 1 for phase, (estimate, measured) in peaks.items()}
        for phase, (estimate, measured) in peaks.items():
            print(f"{name:12}{phase:10}{estimate / GIB:10.1f}{measured / GIB:10.1f}{errors[phase]:+8.0%}", flush=True)
        passed &= not on_gpu or abs(errors["highest"]) <= TOLERANCE
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
