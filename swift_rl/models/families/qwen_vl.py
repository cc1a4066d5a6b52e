"""Qwen2-VL to Qwen3.5: Qwen's text models behind an image encoder, with positions in three dimensions (M-RoPE)."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from swift_rl.errors import UsageError
from swift_rl.media import Item, Sound, Video
from swift_rl.models.families.qwen2 import QWEN2
from swift_rl.models.families.qwen3 import QWEN3, QWEN3_MOE
from swift_rl.models.families.qwen3_5 import QWEN3_5_MOE_TEXT, QWEN3_5_TEXT
from swift_rl.models.towers import Towers, build_encoder

logger = logging.getLogger(__name__)

_PATCHES_IN_A_PASS = 8192


class _QwenTowers(Towers):
    interleaves: ClassVar[bool] = False
    """Whether transformers has the axes take turns. vLLM goes by `mrope_interleaved`."""

    def __init__(self, config: Any, model_dir: Path) -> None:
        super().__init__(config, model_dir)
        self.visual = build_encoder(self._encoder_class(), deepcopy(config.vision_config))
        self.windowed = [self.visual.config]
        self._rope = config.text_config.rope_parameters

    def forward(self, item: Item) -> Tensor:
        return self._encode([self._patches(item)])[0]

    def encode_all(self, items: Sequence[Item]) -> dict[Item, Tensor]:
        """A pass over one small picture takes longer to launch than to run."""
        encoded = super().encode_all([item for item in items if isinstance(item, Sound)])
        together: dict[Item, tuple[Tensor, Tensor]] = {}
        seen = [item for item in items if item not in encoded]
        for item in seen:
            together[item] = self._patches(item)
            if item is seen[-1] or sum(len(patches) for patches, _ in together.values()) >= _PATCHES_IN_A_PASS:
                encoded |= zip(together, self._encode(list(together.values())), strict=True)
                together = {}
        return encoded

    def _patches(self, item: Item) -> tuple[Tensor, Tensor]:
        """Their pixels, and the grid of frames, rows and columns that they form."""
        if isinstance(item, Video):
            as_it_is = dict.fromkeys(("do_resize", "do_sample_frames", "cap_pixels_per_frame"), False)
            inputs = self._process(self._processor.video_processor, item, **as_it_is)
            return inputs.pixel_values_videos, inputs.video_grid_thw
        inputs = self._process(self._processor.image_processor, item, do_resize=False)
        return inputs.pixel_values, inputs.image_grid_thw

    def _encode(self, items: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, ...]:
        pixels, grids = zip(*items, strict=True)
        output = self.visual(torch.cat(pixels), grid_thw=torch.cat(grids))
        features = torch.stack([output.pooler_output, *output.get("deepstack_features", ())])
        return features.split([len(own) // self.visual.spatial_merge_size**2 for own in pixels], dim=1)

    @classmethod
    def check_rope(cls, rope: dict[str, Any], pairs: int, path: Path) -> None:
        if len(sections := rope.get("mrope_section") or ()) != 3 or sum(sections) != pairs:
            raise UsageError(f"{path}: RoPE needs an mrope_section of three numbers that add up to {pairs}")
        if bool(rope.get("mrope_interleaved")) != cls.interleaves:
            logger.warning(
                "%s: this family's mrope_interleaved is %s, but vLLM goes by the file, and the run follows vLLM",
                path,
                str(cls.interleaves).lower(),
            )

    def rotary_axes(self, pairs: int) -> list[int]:
        sections = self._rope["mrope_section"]
        if self._rope.get("mrope_interleaved"):
            return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]
        return [axis for axis, count in enumerate(sections) for _ in range(count)]

    def _encoder_class(self) -> Any:
        raise NotImplementedError


class Qwen2Towers(_QwenTowers):
    text_prefix, prefix = "model.", ""
    aligner: ClassVar[tuple[str, ...]] = ("visual.merger.",)

    def _encoder_class(self) -> Any:
        from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel

        return Qwen2VisionTransformerPretrainedModel


class Qwen25Towers(Qwen2Towers):
    def _encoder_class(self) -> Any:
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

        return Qwen2_5_VisionTransformerPretrainedModel


class Qwen3Towers(_QwenTowers):
    text_prefix, prefix = "model.language_model.", "model."
    aligner: ClassVar[tuple[str, ...]] = ("visual.merger.", "visual.deepstack_merger_list.")
    interleaves = True

    def __init__(self, config: Any, model_dir: Path) -> None:
        super().__init__(config, model_dir)
        self.deep_layers = len(config.vision_config.deepstack_visual_indexes)

    def _encoder_class(self) -> Any:
        from transformers import Qwen3VLVisionModel

        return Qwen3VLVisionModel


class Qwen3MoeTowers(Qwen3Towers):
    def _encoder_class(self) -> Any:
        from transformers import Qwen3VLMoeVisionModel

        return Qwen3VLMoeVisionModel


class Qwen35Towers(_QwenTowers):
    text_prefix, prefix, aligner = "model.language_model.", "model.", ("visual.merger.",)
    interleaves = True

    def _encoder_class(self) -> Any:
        from transformers import Qwen3_5VisionModel

        return Qwen3_5VisionModel


class Qwen35MoeTowers(Qwen35Towers):
    def _encoder_class(self) -> Any:
        from transformers import Qwen3_5MoeVisionModel

        return Qwen3_5MoeVisionModel


QWEN2_VL = replace(QWEN2, model_type="qwen2_vl", towers=Qwen2Towers)
QWEN2_5_VL = replace(QWEN2, model_type="qwen2_5_vl", towers=Qwen25Towers)
QWEN3_VL = replace(QWEN3, model_type="qwen3_vl", towers=Qwen3Towers)
QWEN3_VL_MOE = replace(QWEN3_MOE, model_type="qwen3_vl_moe", towers=Qwen3MoeTowers, stacks_adapters=True)
QWEN3_5 = replace(QWEN3_5_TEXT, model_type="qwen3_5", towers=Qwen35Towers)
QWEN3_5_MOE = replace(QWEN3_5_MOE_TEXT, model_type="qwen3_5_moe", towers=Qwen35MoeTowers)
