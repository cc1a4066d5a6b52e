"""Puts a pack's media into Megatron's language model. Every rank of the first pipeline stage has whole towers."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from swift_rl.backends.packing import PackMedia
from swift_rl.errors import UsageError
from swift_rl.kernels import window_attention
from swift_rl.media import Item
from swift_rl.models import Vision


@dataclass
class DeepFeatures:
    """What Qwen3-VL adds to the output of its first layers, at the tokens of images and videos.

    A recomputed layer runs a backward pass of its own, which must not reach into the towers. So the features go in
    detached, and their gradients are handed on when the backward pass arrives at the embeddings.
    """

    places: Tensor
    values: Tensor
    gradients: dict[int, Tensor] = field(default_factory=dict)

    def add(self, layer: int, hidden: Tensor) -> Tensor:
        hidden = hidden.index_add(0, self.places, self.values[layer])
        if hidden.requires_grad:
            hidden.register_hook(partial(self._note_gradient, layer))
        return hidden

    def _note_gradient(self, layer: int, gradient: Tensor) -> None:
        self.gradients[layer] = gradient[self.places]


class _HandOnGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, embeddings: Tensor, _features: Tensor, gradients: dict[int, Tensor]) -> Tensor:
        context.gradients = gradients
        return embeddings.clone()

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        return upstream[0], torch.stack([context.gradients[layer] for layer in sorted(context.gradients)]), None


class VisionInput(torch.nn.Module):
    def __init__(self, vision: Vision, config: Any, layers: torch.nn.ModuleList) -> None:
        super().__init__()
        self.towers = vision.build()
        for encoder_config in self.towers.windowed:
            _attend_to_all_windows_at_once(encoder_config)
        self._sequence_parallel = config.sequence_parallel
        for parameter in self.towers.parameters():  # Rotary frequencies stay in float32.
            parameter.data = parameter.data.to(config.params_dtype)
            # Has Megatron sum the gradient over ranks that each see some tokens.
            vars(parameter)["sequence_parallel"] = config.sequence_parallel
        for number, layer in enumerate(layers[: self.towers.deep_layers]):
            layer.register_forward_hook(partial(_add_deep_features, number), with_kwargs=True)
        self._encoded: WeakKeyDictionary[Item, Tensor] = WeakKeyDictionary()
        """What frozen towers made of an item. It stays on the host for as long as the item's rollout does."""

    def forward(
        self, embeddings: Tensor, media: PackMedia, to_device: Callable[[np.ndarray], Tensor]
    ) -> tuple[Tensor, DeepFeatures | None]:
        """`embeddings` is [tokens, 1, hidden size], for this rank's tokens."""
        rows = media.feature_rows
        if self._sequence_parallel:
            rows = rows.reshape(-1, len(embeddings))[parallel_state.get_tensor_model_parallel_rank()]
        if not len(own := np.flatnonzero(rows >= 0)):
            return embeddings, None
        features = []
        for (item, tokens), encoded in zip(
            media.items.items(), self._encode(media.items, embeddings.device), strict=True
        ):
            if (found := encoded.shape[1]) != tokens:
                raise UsageError(f"{item.name} has {tokens} tokens in its prompt, but the encoder gives {found}")
            features.append(pad(encoded, (0, 0, 0, 0, 0, 1 + self.towers.deep_layers - len(encoded))))
        places, values = to_device(own), torch.cat(features, dim=1)[:, to_device(rows[own]), None]
        embeddings = embeddings.index_copy(0, places, values[0])
        if len(values) == 1:
            return embeddings, None
        deep = DeepFeatures(places, values[1:].detach())
        if values.requires_grad:
            embeddings = _HandOnGradients.apply(embeddings, values[1:], deep.gradients)
        return embeddings, deep

    def _encode(self, items: Collection[Item], device: torch.device) -> list[Tensor]:
        if any(parameter.requires_grad for parameter in self.towers.parameters()):
            # Recomputed, so that only one item's activations exist at a time.
            return [checkpoint(self.towers, item, use_reentrant=False, preserve_rng_state=False) for item in items]
        new = self.towers.encode_all([item for item in items if item not in self._encoded])
        self._encoded.update({item: encoded.cpu() for item, encoded in new.items()})
        return [new[item] if item in new else self._encoded[item].to(device) for item in items]


def _attend_to_all_windows_at_once(config: Any) -> None:
    """transformers calls attention once for each window, unless the implementation has "flash" in its name."""
    from transformers import AttentionInterface

    def attend(_: Any, *heads: Tensor, scaling: float, cu_seq_lens_q: Tensor, max_length_q: int, **__: Any) -> Any:
        query, key, value = (tensor[0].transpose(0, 1) for tensor in heads)
        return window_attention(query, key, value, cu_seq_lens_q, int(max_length_q), scaling)[None], None

    AttentionInterface.register("swift_rl_flash_windows", attend)
    config._attn_implementation = "swift_rl_flash_windows"


def _add_deep_features(number: int, _layer: Any, _inputs: Any, options: dict[str, Any], output: Any) -> Any:
    deep = options["packed_seq_params"].deep_features
    return output if deep is None else (deep.add(number, output[0]), *output[1:])
