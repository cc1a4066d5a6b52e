"""Runs workloads on swift_rl and its peers, one after the other on one GPU, and prints the ratios and our phase times.

Each RUN is WORKLOAD:CONTENDER:STEPS. Results add up in the scratch folder, so several calls give one table. A
framework's first run in a scratch folder has empty compiler caches; later ones are warm. The peers need an
environment with `trl` and `liger-kernel`, or with ms-swift and Transformer Engine; see --peer_python.
"""

import argparse
import json
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from counting import prepare_counting
from workloads import WORKLOADS, Workload, prepare

from swift_rl.config import ModelConfig
from swift_rl.environment import configure_libraries
from swift_rl.hub import resolve_model
from swift_rl.models import load_architecture

HERE = Path(__file__).parent.resolve()
GIB = 2**30
DEFAULT_RUNS = [
    *("ragged:ours:12", "ragged:ours-unguarded:12", "ragged:ours-sleep2:3", "ragged:ours-x10:2"),
    *("ragged:trl:3", "ragged:trl-tuned:3", "ragged:trl-liger:3"),
    *("sums:ours:40", "sums:trl:40", "long:ours:3", "long:trl:2"),
]
GUARDS = ("stop_repetition", "ban_unusable_tokens", "verify_weights")
OURS = {
    "ours": [],
    "ours-sleep2": ["--sleep_level=2"],
    "ours-offload": ["--sleep_level=2", "--offload_model=true", "--offload_optimizer=true"],
    "ours-unguarded": [*(f"--{guard}=false" for guard in GUARDS), "--watchdog_timeout=0"],
    "ours-unshared": ["--share_prompts=false"],
    "ours-lora": ["--tuner_type=lora"],
    "ours-stale2": ["--max_staleness=2"],
    "ours-stale2-kept": ["--max_staleness=2", "--keep_paused_kv_cache=true"],
    "ours-fp8": ["--vllm_quantization=fp8", "--vllm_kv_cache_dtype=fp8"],
    "ours-plain-vllm": ["--vllm_decode_burst=1", "--vllm_fused_decoding=false"],
    "ours-x10": [],
    "ours-profile": ["--external_plugins", str(HERE / "plugin.py"), str(HERE / "profile_probe.py")],
}
TUNED = {
    "gradient_checkpointing": False,
    "vllm_importance_sampling_correction": False,
    "per_device_train_batch_size": 8,
    "vllm_gpu_memory_utilization": 0.15,  # Still room for a whole rollout, and the trainer does not fill the card.
}
TRL: dict[str, dict[str, Any]] = {"trl": {}, "trl-tuned": TUNED, "trl-liger": TUNED | {"use_liger_kernel": True}}
TRL_DEFAULTS: dict[str, Any] = {"adam_beta2": 0.999, "weight_decay": 0, "lr_decay_style": "constant"}
TRL_MICRO_BATCH = {"ragged": 16, "reason": 2, "sums": 128, "hundreds": 64, "long": 8}
SWIFT: dict[str, dict[str, Any]] = {
    "ragged": {"micro_batch_size": 16, "sleep_level": 0, "vllm_gpu_memory_utilization": 0.17},
    "reason": {"micro_batch_size": 8, "sleep_level": 2, "vllm_gpu_memory_utilization": 0.45},
}
"""ms-swift's fastest known settings that fit an H200."""
CONTENDERS = dict.fromkeys(OURS, WORKLOADS) | dict.fromkeys(TRL, TRL_MICRO_BATCH) | {"swift": SWIFT}


class Run(NamedTuple):
    workload: str
    contender: str
    steps: int


def parse_run(text: str) -> Run:
    if not (match := re.fullmatch(r"([^:]+):([^:]+):([0-9]+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not WORKLOAD:CONTENDER:STEPS")
    run = Run(match[1], match[2], int(match[3]))
    if run.contender not in CONTENDERS:
        raise argparse.ArgumentTypeError(f"{text!r}: the contenders are {', '.join(CONTENDERS)}")
    if run.workload not in (workloads := CONTENDERS[run.contender]):
        raise argparse.ArgumentTypeError(f"{text!r}: the workloads of {run.contender} are {', '.join(workloads)}")
    if run.steps < 2:
        raise argparse.ArgumentTypeError(f"{text!r}: a run needs 2 steps, since the first is not counted")
    return run


def shared_flags(workload: Workload, model: Path, data: Path, steps: int, out: Path) -> dict[str, Any]:
    return {
        "rlhf_type": "grpo",
        "model": model,
        "dataset": data,
        "external_plugins": HERE / "plugin.py",
        "reward_funcs": workload.reward,
        "num_generations": workload.group,
        "global_batch_size": workload.prompts * workload.group,
        "max_completion_length": workload.cap,
        "vllm_max_model_len": workload.context,
        "temperature": 1,
        "beta": workload.beta,
        "lr": workload.learning_rate,
        **TRL_DEFAULTS,
        "train_iters": steps,
        "logging_steps": 1,
        "report_to": "none",
        "output_dir": out,
        "add_version": False,
    }


def our_command(contender: str, flags: dict[str, Any]) -> list[str]:
    flags["global_batch_size"] *= 10 if contender == "ours-x10" else 1
    flags["train_iters"] += 2 * contender.startswith("ours-stale2")  # Its last rollouts only finish what has begun.
    return ["-m", "swift_rl", "rlhf", *(f"--{name}={value}" for name, value in flags.items()), *OURS[contender]]


def swift_command(name: str, flags: dict[str, Any], attention: str) -> list[str]:
    flags |= SWIFT[name] | {"external_plugins": HERE / "swift_peer.py", "output_dir": flags["output_dir"] / "swift"}
    flags["train_iters"] += 1  # Its last step ends at the next reward.
    flags |= {"tuner_type": "full", "bf16": True, "finetune": True, "use_vllm": True, "vllm_mode": "colocate"}
    flags |= {"model_type": "qwen2", "template": "qwen2_5", "check_model": False, "use_hf": True, "loss_type": "grpo"}
    flags |= {"attention_backend": attention, "padding_free": True, "recompute_granularity": "none"}
    flags |= {"gradient_accumulation_fusion": False, "dataloader_num_workers": 1, "report_to": "tensorboard"}
    flags |= {"max_length": flags["vllm_max_model_len"], "split_dataset_ratio": 0, "no_save_optim": True}
    launch = ["-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", "-m", "swift.cli._megatron.rlhf"]
    return [*launch, *(str(word) for flag, value in flags.items() for word in (f"--{flag}", value))]


def trl_command(contender: str, name: str, model: Path, data: Path, steps: int, out: Path) -> list[str]:
    workload = WORKLOADS[name]
    options = {
        "output_dir": str(out),
        "max_steps": steps,
        "num_generations": workload.group,
        "per_device_train_batch_size": TRL_MICRO_BATCH[name],
        "max_completion_length": workload.cap,
        "learning_rate": workload.learning_rate,
        "lr_scheduler_type": "constant",
        "loss_type": "grpo",
        "beta": workload.beta,
        "bf16": True,
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_max_model_length": workload.context,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | TRL[contender]
    options["gradient_accumulation_steps"] = workload.prompts * workload.group // options["per_device_train_batch_size"]
    paths = (HERE / "trl_peer.py", model, data, workload.reward, out / "logging.jsonl")
    return [*map(str, paths), json.dumps(options)]


def used_bytes() -> int:
    if not torch.cuda.is_available():
        return 0
    free, total = torch.cuda.mem_get_info()
    return total - free


def measure(
    command: list[str], out: Path, caches: Path, steps: int, timeout: float, python: str = sys.executable
) -> dict[str, Any]:
    """Runs until the last step is logged. The final checkpoint is no part of the measurement."""
    names = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    result: dict[str, Any] = {"caches": "warm" if caches.exists() else "cold", "steps": [], "peak_gib": 0.0}
    caches.mkdir(exist_ok=True)
    log, before, start = out / "logging.jsonl", used_bytes(), time.monotonic()
    with (out / "console.txt").open("w") as console:
        environment = os.environ | {name: str(caches / name) for name in names} | {"BENCHMARK_LOG": str(log)}
        process = psutil.Popen([python, *command], stdout=console, stderr=subprocess.STDOUT, env=environment)
    running = True
    while running and len(result["steps"]) < steps and time.monotonic() - start < timeout:
        time.sleep(0.1)
        running = process.poll() is None
        result["peak_gib"] = max(result["peak_gib"], (used_bytes() - before) / GIB)
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        result["steps"] = [line for line in map(json.loads, lines) if "time/step" in line]
        if result["steps"]:
            result.setdefault("first_step_done", time.monotonic() - start)
    for member in (*process.children(recursive=True), process) if process.poll() is None else ():
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    if result["caches"] == "cold" and not result["steps"]:
        shutil.rmtree(caches)  # Half filled, they would make the next run neither cold nor warm.
    if len(result["steps"]) < steps:
        how = "reached --timeout" if running else "ended"
        print(f"{out.name} {how} after {len(result['steps'])} of {steps} steps; from {console.name}:", file=sys.stderr)
        print((out / "console.txt").read_text()[-2500:], file=sys.stderr)
    return result


def steady(result: dict[str, Any], metric: str) -> float:
    """The mean over all steps but the first, which warms kernels up. A step may have no rollout."""
    steps = [step for step in result["steps"][1:] if metric in step or metric.startswith("time/")]
    return statistics.fmean([step.get(metric, 0) for step in steps] or [math.nan])


def accuracies(steps: list[dict[str, Any]]) -> list[float]:
    """In the first epoch, a step's reward is an accuracy on unseen prompts. Beside a teacher it may have no weight."""
    found = [step.get("reward", step.get("rewards/last_number/mean")) for step in steps]
    # A rollout may last for several steps, of which only the first logs its reward.
    return list(accumulate(found, lambda earlier, own: earlier if own is None else own))


def seconds_to_reach(accuracy: float, steps: list[dict[str, Any]]) -> str:
    """By the mean of 8 steps."""
    rewards = accuracies(steps)
    for end in range(8, len(steps) + 1):
        if statistics.fmean(rewards[end - 8 : end]) >= accuracy:
            return f"{accuracy} after {end} steps and {sum(step['time/step'] for step in steps[:end]):.1f} s"
    return f"{accuracy} not reached"


def guards_cost(guarded: dict[str, Any], unguarded: dict[str, Any]) -> str:
    """Training is left out: no guard acts in it, and its time follows the lengths that were drawn."""
    runs = [[step["time/step"] - step["time/train"] for step in run["steps"][1:]] for run in (guarded, unguarded)]
    cost, whole = statistics.fmean(runs[0]) - statistics.fmean(runs[1]), steady(guarded, "time/step")
    error = sum(statistics.pvariance(run) / max(len(run) - 1, 1) for run in runs) ** 0.5
    return f"guards cost {cost / whole:.1%} (standard error {error / whole:.1%})"


def print_table(results: dict[str, dict[str, Any]], accuracy: float) -> None:
    finished = {run: result for run, result in results.items() if len(result["steps"]) > 1}
    for run, result in finished.items():
        seconds, steps = steady(result, "time/step"), result["steps"]
        parts = [f"{run:22}{seconds:6.2f} s/step", f"length {steady(result, 'completions/mean_length'):.0f}"]
        parts.append(f"peak {result['peak_gib']:.0f} GiB")
        starts = result["first_step_done"] - steps[0]["time/step"]
        parts.append(f"first step from {starts:.0f} to {result['first_step_done']:.0f} s ({result['caches']})")
        if WORKLOADS[run.split(":")[0]].shape is None:
            rewards = accuracies(steps)
            eights = (statistics.fmean(rewards[start : start + 8]) for start in range(0, len(rewards), 8))
            parts.append("reward by 8 steps " + " ".join(f"{mean:.2f}" for mean in eights))
            parts.append(seconds_to_reach(accuracy, steps))
        if ":ours" in run:
            phases = ("sync", "rollout", "verify", "reward", "train")
            parts.append(" ".join(f"{phase} {steady(result, f'time/{phase}'):.3f}" for phase in phases))
            tokens = steady(result, "trained_tokens")
            parts.append(f"{tokens:.0f} tokens trained, {tokens / seconds:.0f} a second")
            if "lora" not in run and not run.startswith(
                ("experts", "vision")
            ):  # The count assumes that every weight is trained.
                teraflops = 6 * result["parameters"] * tokens / steady(result, "time/train") / 1e12
                parts[-1] += f", at {teraflops:.0f} TFLOP/s"
            if run.endswith("-unguarded") and (guarded := finished.get(run.removesuffix("-unguarded"))):
                parts.append(guards_cost(guarded, result))
        elif ours := finished.get(f"{run.split(':')[0]}:ours"):
            parts.append(f"swift_rl is {seconds / steady(ours, 'time/step'):.2f}x as fast")
        print(" | ".join(parts), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", metavar="RUN", type=parse_run, help=f"contenders: {[*CONTENDERS]}")
    parser.add_argument("--scratch", type=Path, required=True, help="a folder for models, logs and results")
    parser.add_argument("--smollm", help="a folder or hub id, in place of the workload's own SmolLM2")
    parser.add_argument("--smolvlm", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="the model of `counting`")
    parser.add_argument("--memory_gib", type=float, help="leave only this much of the GPU's memory free")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each run")
    parser.add_argument(
        "--tiny", action="store_true", help="shrink the steps and random models, to try this script on a CPU"
    )
    parser.add_argument("--accuracy", type=float, default=0.7, help="report the time to this reward, on real weights")
    parser.add_argument("--peer_python", default=sys.executable, help="the interpreter that has TRL or ms-swift")
    parser.add_argument("--swift_attention", default="flash", help="its --attention_backend; `fused` is cuDNN's")
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[], help="further flags for swift_rl")
    arguments = parser.parse_args()
    if arguments.memory_gib and not torch.cuda.is_available():
        parser.error("--memory_gib needs a GPU")
    configure_libraries()
    os.environ.update(MASTER_ADDR="127.0.0.1", WANDB_MODE="disabled")
    scratch = arguments.scratch.resolve()
    scratch.mkdir(parents=True, exist_ok=True)
    results_file = scratch / ("tiny-results.json" if arguments.tiny else "results.json")
    results = json.loads(results_file.read_text()) if results_file.exists() else {}

    complete = True
    for name, contender, steps in arguments.runs or map(parse_run, DEFAULT_RUNS):
        if name == "counting":
            model, data = prepare_counting(resolve_model(arguments.smolvlm, ModelConfig()), scratch)
        else:
            smollm = resolve_model(arguments.smollm or WORKLOADS[name].smollm, ModelConfig())
            model, data = prepare(name, smollm, scratch, arguments.tiny)
        if arguments.tiny:
            WORKLOADS[name] = replace(WORKLOADS[name], prompts=2, cap=16)
        out = scratch / f"{name}.{contender}"
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        flags, python = shared_flags(WORKLOADS[name], model, data, steps, out), arguments.peer_python
        if contender in OURS:
            command, python = our_command(contender, flags) + arguments.flags, sys.executable
        elif contender in TRL:
            command = trl_command(contender, name, model, data, steps, out)
        else:
            command = swift_command(name, flags, arguments.swift_attention)
        spare = torch.cuda.mem_get_info()[0] - int(arguments.memory_gib * GIB) if arguments.memory_gib else 0
        ballast = torch.empty(spare, dtype=torch.uint8, device="cuda") if spare > 0 else None
        caches = scratch / f"caches.{contender.split('-')[0]}"
        results[f"{name}:{contender}"] = result = measure(command, out, caches, steps, arguments.timeout, python)
        result["parameters"] = load_architecture(model).parameter_count
        del ballast
        torch.cuda.empty_cache()
        complete &= len(result["steps"]) == steps
        results_file.write_text(json.dumps(results))
    print((torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU") + ", with --tiny" * arguments.tiny)
    print_table(results, arguments.accuracy)
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
