"""One workload on TRL: trl_peer.py MODEL DATASET TASK METRICS_FILE OPTIONS_AS_JSON. TASK is sft, dpo or a reward."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import scores
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer


def _wait_for_gpu() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


class StepLog(TrainerCallback):
    """Writes the lines that swift_rl's logging.jsonl would have."""

    def __init__(self, path: Path) -> None:
        self._path, self._start = path, 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        _wait_for_gpu()
        self._start = time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs:
            _wait_for_gpu()
            line = {name: float(logs[name]) for name in ("loss", "reward", "completions/mean_length") if name in logs}
            with self._path.open("a") as file:
                print(json.dumps(line | {"time/step": time.perf_counter() - self._start}), file=file)


def main(model: str, dataset: str, task: str, metrics_file: str, options: str) -> None:
    def reward(completions: list[list[dict[str, str]]], **columns: Any) -> list[float]:
        return getattr(scores, task)([turns[0]["content"] for turns in completions], **columns)

    rows = Dataset.from_list([json.loads(line) for line in Path(dataset).read_text().splitlines()])
    flags, usual = json.loads(options), {"model": model, "callbacks": [StepLog(Path(metrics_file))]}
    if task == "sft":
        rows = rows.rename_column("chosen", "completion").remove_columns("rejected")
        SFTTrainer(args=SFTConfig(**flags), train_dataset=rows, **usual).train()
    elif task == "dpo":
        DPOTrainer(args=DPOConfig(**flags), train_dataset=rows, **usual).train()
    else:
        rows = rows.rename_column("messages", "prompt")
        GRPOTrainer(reward_funcs=reward, args=GRPOConfig(**flags), train_dataset=rows, **usual).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
