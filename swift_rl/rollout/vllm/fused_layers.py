"""Our decoding kernels in place of vLLM's, in the CUDA graphs of layers like Llama's and Qwen3's.

The layers are replaced only while vLLM captures. Prefills, which have no graph, run its own code on the same weights.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding
from vllm.model_executor.models.llama import LlamaAttention, LlamaDecoderLayer, LlamaMLP, LlamaModel
from vllm.model_executor.models.qwen3 import Qwen3Attention, Qwen3DecoderLayer, Qwen3MLP, Qwen3Model
from vllm.model_executor.models.qwen3_moe import Qwen3MoeAttention, Qwen3MoeDecoderLayer, Qwen3MoeModel
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

from swift_rl.kernels import decoding

_STACKS = LlamaModel, Qwen3Model, Qwen3MoeModel
_LAYERS = LlamaDecoderLayer, Qwen3DecoderLayer, Qwen3MoeDecoderLayer
_ATTENTIONS = LlamaAttention, Qwen3Attention, Qwen3MoeAttention
_ROPES = RotaryEmbedding, MRotaryEmbedding


@contextmanager
def captured_with_fused_layers(config: Any) -> Iterator[list["FusedLayer"]]:
    """For an engine that starts inside. The list gets the layers that were replaced."""
    capture, replaced = ModelCudaGraphManager.capture, list[FusedLayer]()

    def capture_fused(manager: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        replaced[:] = fused_layers(model) if _decodes_plainly(config) else ()
        with standing_in(replaced):
            capture(manager, model, *args, **kwargs)

    with patch.object(ModelCudaGraphManager, "capture", capture_fused):
        yield replaced


@contextmanager
def standing_in(layers: list["FusedLayer"]) -> Iterator[None]:
    with ExitStack() as patches:
        for layer in layers:
            patches.enter_context(patch.object(layer.original, "forward", layer))
        yield


def fused_layers(model: nn.Module) -> list["FusedLayer"]:
    """For all of the model's layers, or none."""
    stack: Any = next((module for module in model.modules() if isinstance(module, _STACKS)), None)
    if stack is None or not all(_is_plain(layer) and _has_plain_cache(layer.self_attn.attn) for layer in stack.layers):
        return []
    # A stack that adds a picture's features between its layers needs a finished sum to add them to.
    is_bare, step = _runs_one_of(stack, _STACKS), _Step()
    return [FusedLayer(layer, step, hands_on_parts=is_bare and layer is not stack.layers[-1]) for layer in stack.layers]


class _Step:
    """What the first layer works out for all."""

    stretches: decoding.Stretches


class FusedLayer:
    def __init__(self, original: Any, step: _Step, hands_on_parts: bool) -> None:
        self.original, self._step, self._hands_on_parts = original, step, hands_on_parts

    def __call__(self, positions: Tensor, hidden: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        layer, attention, mlp = self.original, self.original.self_attn, self.original.mlp
        cache = _cache(attention)
        if residual is None:
            self._step.stretches = decoding.cut(cache.lengths, attention.num_kv_heads)
        hidden, residual = _add_and_norm(layer.input_layernorm, hidden, residual)
        queries = _queries(attention, positions, hidden, cache)
        hidden = decoding.attend(queries, cache, attention.scaling, self._step.stretches)
        hidden = _row_product(attention.o_proj, hidden)
        hidden, residual = _add_and_norm(layer.post_attention_layernorm, hidden, residual)
        if not _runs_one_of(mlp, (LlamaMLP, Qwen3MLP)) or mlp.gate_up_proj.bias is not None:
            return mlp(hidden), residual
        hidden = decoding.gated_product(hidden, mlp.gate_up_proj.weight)
        return _row_product(mlp.down_proj, hidden) if self._hands_on_parts else mlp.down_proj(hidden)[0], residual


def _add_and_norm(norm: Any, hidden: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    return decoding.add_and_norm(hidden.view(-1, *hidden.shape[-2:]), residual, norm.weight, norm.variance_epsilon)


def _row_product(linear: Any, hidden: Tensor) -> Tensor:
    """In parts, unless a bias or other ranks' shares have to be added."""
    if linear.bias is None and linear.tp_size == 1:
        return decoding.product_parts(hidden, linear.weight)
    return linear(hidden)[0]


def _cache(module: Any) -> decoding.PagedCache:
    batch, _, kv_cache, slots = get_attention_context(module.attn.layer_name)
    keys, values = kv_cache.transpose(1, 2).split(module.head_dim, dim=-1)
    return decoding.PagedCache(keys, values, batch.block_table, batch.seq_lens, slots)


def _queries(module: Any, positions: Tensor, hidden: Tensor, cache: decoding.PagedCache) -> Tensor:
    """The new keys and values go to the cache."""
    norms, turning = decoding.HeadNorms(), module.rotary_emb
    if hasattr(module, "q_norm") and getattr(module, "qk_norm", True):
        norms = decoding.HeadNorms(module.q_norm.weight, module.k_norm.weight, module.q_norm.variance_epsilon)
    rope = decoding.Rope(turning.cos_sin_cache)
    if positions.ndim == 2:
        rope = decoding.Rope(turning.cos_sin_cache, tuple(turning.mrope_section), turning.mrope_interleaved)
    parts = decoding.product_parts(hidden, module.qkv_proj.weight)
    return decoding.split_heads(parts, module.qkv_proj.bias, norms, rope, positions, cache)


def _decodes_plainly(config: Any) -> bool:
    """Whether each graph is of one token for each request, in a precision that the kernels are for."""
    parallel = config.parallel_config
    return (
        config.model_config.dtype in (torch.bfloat16, torch.float16)
        and config.compilation_config.mode == 0
        and config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL_DECODE_ONLY
        and not (config.speculative_config or config.lora_config or config.kv_transfer_config)
        and not (config.offload_config.uva.cpu_offload_gb or config.offload_config.prefetch.offload_group_size)
        and parallel.pipeline_parallel_size == parallel.decode_context_parallel_size == 1
    )


def _is_plain(layer: Any) -> bool:
    if not (_runs_one_of(layer, _LAYERS) and _runs_one_of(attention := layer.self_attn, _ATTENTIONS)):
        return False
    rope, linears = attention.rotary_emb, [module for module in layer.modules() if isinstance(module, LinearBase)]
    return (
        _runs_one_of(rope, _ROPES)
        and _runs_one_of(rope, _ROPES, "forward_cuda")
        and rope.is_neox_style
        and rope.rotary_dim == attention.head_dim
        and attention.head_dim in (32, 64, 128)
        and all(type(linear.quant_method) is UnquantizedLinearMethod for linear in linears)
    )


def _has_plain_cache(attention: Any) -> bool:
    """FlashAttention's layout, unquantised and without a window."""
    return (
        attention.attn_backend.get_name() == "FLASH_ATTN"
        and attention.attn_type == "decoder"
        and attention.kv_cache_dtype == "auto"
        and attention.sliding_window is None
    )


def _runs_one_of(module: nn.Module, classes: tuple[Any, ...], method: str = "forward") -> bool:
    """A subclass may change how it is built, but not what it computes."""
    return any(
        isinstance(module, known) and getattr(type(module), method) is getattr(known, method) for known in classes
    )
