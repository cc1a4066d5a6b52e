"""The `vision` workload's pictures, and Qwen2.5-VL's processor around the benchmark's tokenizer."""

import json
from pathlib import Path

import numpy as np

FIRST_MARKER = 50_000
"""Among the tokenizer's made-up words."""
_MARKERS = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_picture(path: Path, side: int, seed: int) -> str:
    from PIL import Image

    path.parent.mkdir(exist_ok=True)
    blotches = np.random.default_rng(seed).integers(256, size=(side // 8, side // 8, 3), dtype=np.uint8)
    Image.fromarray(blotches).resize((side, side)).save(path)
    return str(path)


def write_processor(folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for number, marker in enumerate(_MARKERS, FIRST_MARKER):
        tokenizer["model"]["vocab"][marker] = tokenizer["model"]["vocab"].pop(f"Ġzq{number}")
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": number, "content": marker})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": _TEMPLATE}))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    pictures = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen2_5_VLProcessor"}
    (folder / "preprocessor_config.json").write_text(
        json.dumps(pictures | {"min_pixels": 3136, "max_pixels": 12845056})
    )
