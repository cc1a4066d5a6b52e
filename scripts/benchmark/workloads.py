"""The benchmark's workloads: a model, a dataset and the sizes of a step."""

import json
import random
import shutil
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from pictures import FIRST_MARKER, write_picture, write_processor

_VOCABULARY = 151_936
_WORDS = ["apple", "river", "stone", "cloud", "paper", "green", "seven", "north", "light", "table"]
_TEMPLATE_TOKENS = 30
"""What SmolLM2's chat template adds to a question."""
_SHAPES: dict[str, dict[str, Any]] = {
    "1.5B": {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12},
    "1.7B": {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16},
    "3B": {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "num_attention_heads": 16},
    "7B": {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28},
    "tiny": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4},
}
_USUAL: dict[str, Any] = {"num_key_value_heads": 2, "tie_word_embeddings": True, "vocab_size": _VOCABULARY}
_USUAL |= {"max_position_embeddings": 32768, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 8, "norm_topk_prob": True}
_SHAPES["1.7B"] |= {"num_key_value_heads": 8}
_SHAPES["7B"] |= {"num_key_value_heads": 4, "tie_word_embeddings": False}
_SHAPES["MoE"] = _SHAPES["3B"] | _EXPERTS | {"num_hidden_layers": 12, "moe_intermediate_size": 768}
_DELTA_NETS = {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "head_dim": 256, "vocab_size": 248_320}
_SHAPES["Qwen3.5-2B"] = _DELTA_NETS | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24}
_SHAPES["Qwen3.5-2B"] |= {"num_attention_heads": 8}
_SHAPES["tiny-Qwen3.5-2B"] = _SHAPES["tiny"] | {"num_hidden_layers": 4, "head_dim": 32, "linear_key_head_dim": 16}
_SHAPES["tiny-Qwen3.5-2B"] |= {"linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_SHAPES["VL-3B"] = _SHAPES["3B"] | {"rope_parameters": {"rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
_SHAPES["tiny-VL-3B"] = _SHAPES["tiny"] | {"rope_parameters": {"rope_theta": 1e6, "mrope_section": [2, 3, 3]}}
_SHAPES["tiny-MoE"] = _SHAPES["tiny"] | _EXPERTS | {"moe_intermediate_size": 16}


@dataclass(frozen=True)
class Workload:
    shape: str | None
    """One of `_SHAPES`, with random weights, or None for a model with its real weights."""
    prompts: int
    cap: int
    context: int
    learning_rate: float = 1e-6
    reward: str = "checksum"
    words: tuple[int, int] = (0, 0)
    """The range of a prompt's length; each word is one token."""
    mean_length: int | None = None
    """One id in this many ends a completion, so random weights give geometric lengths."""
    group: int = 8
    beta: float = 0.0
    picture: int = 0
    """The side of each prompt's picture, in pixels."""
    digits: int = 2
    """Of the numbers that a model with its real weights adds."""
    smollm: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """That model. A shape takes its tokenizer."""


WORKLOADS = {
    "ragged": Workload("1.5B", prompts=32, cap=1024, context=2048, words=(128, 320), mean_length=300),
    "reason": Workload("1.7B", 16, cap=4096, context=4608, words=(64, 192), mean_length=1024, group=16, beta=0.001),
    "hybrid": Workload("Qwen3.5-2B", prompts=32, cap=1024, context=2048, words=(128, 320), mean_length=300),
    "sums": Workload(None, prompts=16, cap=64, context=2048, learning_rate=1e-5, reward="last_number"),
    "hundreds": Workload(
        None,
        prompts=16,
        cap=256,
        context=512,
        learning_rate=1e-5,
        reward="last_number",
        digits=3,
        smollm="HuggingFaceTB/SmolLM2-360M-Instruct",
    ),
    "long": Workload("1.5B", prompts=32, cap=256, context=2560, words=(2048 - _TEMPLATE_TOKENS,) * 2, mean_length=64),
    "memory": Workload("3B", prompts=2, cap=256, context=8448, words=(7936 - _TEMPLATE_TOKENS,) * 2),
    "large": Workload("7B", prompts=16, cap=512, context=2048, words=(128, 320), mean_length=300),
    "counting": Workload(None, prompts=16, cap=16, context=512, learning_rate=1e-5, reward="last_number"),
    "experts": Workload("MoE", prompts=16, cap=512, context=2048, words=(128, 320), mean_length=300),
    "vision": Workload("VL-3B", prompts=16, cap=512, context=2048, words=(16, 64), mean_length=300, picture=448),
}


def words(choose: random.Random, fewest: int, most: int) -> str:
    return " ".join(choose.choices(_WORDS, k=choose.randint(fewest, most)))


def prepare(name: str, smollm: Path, scratch: Path, tiny: bool) -> tuple[Path, Path]:
    """The workload's model folder and dataset file."""
    workload, choose = WORKLOADS[name], random.Random(0)
    rows: list[dict[str, Any]] = []
    numbers = range(10 ** (workload.digits - 1), 10**workload.digits)
    for first, second in random.Random(0).sample(list(product(numbers, repeat=2)), 4096):
        if workload.shape:
            question, extra = words(choose, *workload.words), {}
        else:
            question, extra = f"What is {first} + {second}?", {"solution": str(first + second)}
        rows.append({"messages": [{"role": "user", "content": question}], **extra})
    rows = rows[: 256 if workload.picture else 1024] if workload.shape else rows
    for number, row in enumerate(rows if workload.picture else ()):
        row["images"] = [write_picture(scratch / f"{name}-pictures/{number}.jpg", workload.picture, number)]
    dataset = scratch / f"{name}.jsonl"
    dataset.write_text("".join(json.dumps(row) + "\n" for row in rows))
    if workload.shape is None:
        return smollm, dataset

    shape = workload.shape
    if tiny:
        shape = f"tiny-{shape}" if f"tiny-{shape}" in _SHAPES else "tiny"
    vocabulary = _SHAPES[shape].get("vocab_size", _VOCABULARY)
    weights, model = scratch / shape, scratch / (f"tiny-{name}" if tiny else name)
    if not weights.exists():
        (_write_vision_model if workload.picture else _write_text_model)(weights)
        _write_tokenizer(weights, smollm, vocabulary)
        if workload.picture:
            write_processor(weights)
    if not model.exists():
        model.mkdir()
        for path in weights.iterdir():
            (model / path.name).symlink_to(path)
        stops = vocabulary // workload.mean_length if workload.mean_length else 0
        settings = {"eos_token_id": [2, *range(vocabulary - stops, vocabulary)], "pad_token_id": 2}
        (model / "generation_config.json").write_text(json.dumps(settings))
    return model, dataset


def _write_text_model(folder: Path) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = _SHAPES[folder.name]
    family = "qwen3_moe" if "num_experts" in shape else "qwen3_5_text" if "linear_num_key_heads" in shape else "qwen2"
    _write_weights(folder, AutoModelForCausalLM, AutoConfig.for_model(family, **_USUAL | shape))


def _write_vision_model(folder: Path) -> None:
    from transformers import AutoModelForImageTextToText, Qwen2_5_VLConfig

    text = _USUAL | _SHAPES[folder.name]
    tower = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": text["hidden_size"]}
    if folder.name.startswith("tiny"):
        tower |= {"hidden_size": 64, "intermediate_size": 64, "depth": 2, "num_heads": 2, "fullatt_block_indexes": [1]}
    names = "vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"
    markers: dict[str, Any] = {name: number for number, name in enumerate(names, FIRST_MARKER)}
    config = Qwen2_5_VLConfig(text_config=text, vision_config=tower, tie_word_embeddings=True, **markers)
    _write_weights(folder, AutoModelForImageTextToText, config)


def _write_weights(folder: Path, kind: Any, config: Any) -> None:
    import torch

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        kind.from_config(config).bfloat16().save_pretrained(folder)
    torch.cuda.empty_cache()
    (folder / "generation_config.json").unlink()


def _write_tokenizer(folder: Path, smollm: Path, size: int) -> None:
    """SmolLM2's, filled up with made-up words so that every id can be decoded."""
    tokenizer = json.loads((smollm / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġzq{token}": token for token in range(len(vocabulary), size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copy(smollm / "tokenizer_config.json", folder)
