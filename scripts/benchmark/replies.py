"""Times SFT and DPO of the 1.5B shape on swift_rl and on TRL, one after the other on one GPU.

Each RUN is OBJECTIVE:CONTENDER. A step has 64 rows of a 255-token prompt and replies of 256 to 1,280 tokens.
"""

import argparse
import json
import os
import random
import shutil
import sys
from itertools import product
from pathlib import Path

from run import HERE, TRL_DEFAULTS, measure, steady
from workloads import prepare, words

from swift_rl.config import ModelConfig
from swift_rl.environment import configure_libraries
from swift_rl.hub import resolve_model
from swift_rl.models import load_architecture

ROWS_IN_A_STEP = 64
TUNED = {"gradient_checkpointing": False, "per_device_train_batch_size": 4}
TRL = {"trl": {"per_device_train_batch_size": 8}, "trl-tuned": TUNED, "trl-liger": TUNED | {"use_liger_kernel": True}}
RUNS = [":".join(run) for run in product(("sft", "dpo"), ("ours", *TRL))]


def write_rows(path: Path, count: int) -> None:
    choose = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            row = {"prompt": [{"role": "user", "content": words(choose, 128, 320)}]}
            row |= {
                name: [{"role": "assistant", "content": words(choose, 256, 1280)}] for name in ("chosen", "rejected")
            }
            print(json.dumps(row), file=file)


def command(objective: str, contender: str, model: Path, data: Path, steps: int, out: Path) -> list[str]:
    if contender == "ours":
        flags = TRL_DEFAULTS | {"rlhf_type": objective, "model": model, "dataset": data, "lr": 1e-6}
        flags |= {"global_batch_size": ROWS_IN_A_STEP, "train_iters": steps, "logging_steps": 1}
        flags |= {"report_to": "none", "output_dir": out, "add_version": False}
        return ["-m", "swift_rl", "rlhf", *(f"--{name}={value}" for name, value in flags.items())]
    options = {"output_dir": str(out), "max_steps": steps, "learning_rate": 1e-6, "max_length": 2048, "bf16": True}
    options |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True} | TRL[contender]
    options["gradient_accumulation_steps"] = ROWS_IN_A_STEP // TRL[contender]["per_device_train_batch_size"]
    return [*map(str, (HERE / "trl_peer.py", model, data, objective, out / "logging.jsonl")), json.dumps(options)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", metavar="RUN", choices=RUNS, help=", ".join(RUNS))
    parser.add_argument("--scratch", type=Path, required=True, help="a folder for the model and the logs")
    parser.add_argument("--smollm", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its folder or hub id")
    parser.add_argument(
        "--steps", type=int, default=6, choices=range(2, 101), metavar="N", help="with an untimed first"
    )
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each run")
    parser.add_argument("--peer_python", default=sys.executable, help="the interpreter that has TRL")
    parser.add_argument("--tiny", action="store_true", help="shrink the model, to try this script on a CPU")
    arguments = parser.parse_args()
    configure_libraries()
    os.environ.update(MASTER_ADDR="127.0.0.1", WANDB_MODE="disabled")
    (scratch := arguments.scratch.resolve()).mkdir(parents=True, exist_ok=True)
    model, _ = prepare("ragged", resolve_model(arguments.smollm, ModelConfig()), scratch, arguments.tiny)
    write_rows(data := scratch / "replies.jsonl", ROWS_IN_A_STEP * arguments.steps)

    complete = True
    for run in arguments.runs:
        objective, contender = run.split(":")
        shutil.rmtree(out := scratch / f"{objective}.{contender}", ignore_errors=True)
        out.mkdir()
        launch = command(objective, contender, model, data, arguments.steps, out)
        caches, python = scratch / f"caches.{contender.split('-')[0]}", arguments.peer_python
        result = measure(
            launch, out, caches, arguments.steps, arguments.timeout, python if contender in TRL else sys.executable
        )
        complete &= len(result["steps"]) == arguments.steps
        if len(result["steps"]) < 2:
            continue
        seconds = steady(result, "time/step")
        parts = [f"{run:16}{seconds:6.2f} s/step", f"peak {result['peak_gib']:.0f} GiB"]
        if run == "sft:ours":
            operations = 6 * load_architecture(model).parameter_count * steady(result, "trained_tokens")
            parts.append(f"{operations / seconds / 1e12:.0f} TFLOP/s over the whole step")
        print(" | ".join(parts), flush=True)
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
