"""The part of a model that turns a picture, a sound or a video into embeddings. Its modules are transformers' own."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from swift_rl.media import Item


class Towers(nn.Module):
    """A family's encoders and aligners, and where its published checkpoints keep them."""

    text_prefix: ClassVar[str]
    """What stands for the `model.` of a text model's tensors."""
    head_prefix: ClassVar[str] = ""
    """What comes before `lm_head`."""
    prefix: ClassVar[str]
    """What comes before the names of this module's tensors."""
    aligner: ClassVar[tuple[str, ...]]
    """The modules that --freeze_aligner governs. The rest are --freeze_vit's."""
    deep_layers = 0
    """How many of the language model's first layers get features added to their output."""

    def __init__(self, config: Any, model_dir: Path) -> None:
        super().__init__()
        self._model_dir = model_dir
        self.windowed: list[Any] = []
        """The configs, which are their own, of the encoders that attend within windows or frames."""

    def forward(self, item: Item) -> Tensor:
        """[1 + deep_layers, the item's tokens, hidden size]. A sound has no deep features."""
        raise NotImplementedError

    def encode_all(self, items: Sequence[Item]) -> dict[Item, Tensor]:
        """As `forward` for each. A family may take several in one pass."""
        return {item: self(item) for item in items}

    @classmethod
    def check_rope(cls, rope: dict[str, Any], pairs: int, path: Path) -> None:
        """Raises `UsageError` unless the engine can share the channels out as `rotary_axes` does."""

    def rotary_axes(self, pairs: int) -> list[int]:
        """For each pair of a head's channels, whether it turns with time (0), the row (1) or the column (2)."""
        return [0] * pairs

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoProcessor

        return AutoProcessor.from_pretrained(self._model_dir, trust_remote_code=False)

    def _process(self, processor: Any, item: Item, **options: Any) -> Any:
        """The processor's tensors, on this module's device and in its precision."""
        weight = next(self.parameters())
        inputs = processor([item.content], return_tensors="pt", **options)
        return inputs.to(device=weight.device, dtype=weight.dtype)


def encode_spectrum(encoder: Any, spectrum: Tensor) -> Tensor:
    """Of one sound, through an Omni model's encoder."""
    length = torch.tensor([spectrum.shape[1]], device=spectrum.device)
    return encoder(spectrum, feature_lens=length).last_hidden_state[None]


def build_encoder(kind: Any, config: Any) -> Any:
    return kind._from_config(config, dtype=torch.float32)
