"""Our layers on vLLM's own modules, in Triton's interpreter, against transformers. A GPU adds only the graphs."""

import inspect
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl, FlashAttentionMetadata
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from swift_rl.kernels.decoding import stretches
from swift_rl.rollout.vllm import fused_layers
from tests import tiny
from tests.rollout.helpers import build
from tests.vision import models

BLOCK, TOKENS = 2, 3
PROCESSORS = 4
"""The interpreter runs one program at a time, and a real card would get hundreds."""
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 16}
TEXT = {
    "qwen3_moe": {},  # Only the first engine of a process makes the group that experts need.
    "llama": {"rope_parameters": LLAMA_3, "attention_bias": True, "mlp_bias": True},
    "qwen2": {},
    "qwen3": {},
}


def layers_of(engine):
    with patch.object(fused_layers, "_has_plain_cache", lambda attention: attention.sliding_window is None):
        return fused_layers.fused_layers(engine._core.model)


def decode(engine, token_ids, positions):
    """The logits after each token, of requests that have the blocks of a paged cache in turn."""
    model, layers, requests = engine._core.model, layers_of(engine), len(token_ids)
    assert layers
    blocks, caches, logits = torch.arange(2 * requests, dtype=torch.int32).view(2, requests).T.contiguous(), {}, []
    for layer in layers:
        attention = layer.original.self_attn
        shape = blocks.numel(), attention.num_kv_heads, BLOCK, 2 * attention.head_dim
        caches[attention.attn.layer_name] = torch.full(shape, torch.nan)
    for step in range(TOKENS):
        batch = SimpleNamespace(block_table=blocks, seq_lens=torch.full((requests,), step + 1, dtype=torch.int32))
        slots = blocks[:, step // BLOCK].long() * BLOCK + step % BLOCK
        contexts = {name: (batch, None, cache, slots) for name, cache in caches.items()}
        with (
            fused_layers.standing_in(layers),
            patch.object(stretches, "processors", lambda device: PROCESSORS),
            patch.object(fused_layers, "get_attention_context", contexts.get),
            set_forward_context(None, engine._core.config, num_tokens=requests),
        ):
            embeds = model.embed_input_ids(token_ids[:, step])
            hidden = model(None, positions[..., step].contiguous(), None, inputs_embeds=embeds)
        logits.append(model.compute_logits(hidden))
    return torch.stack(logits, dim=1)


@pytest.mark.parametrize("family", [*TEXT, "qwen2_5_vl", "qwen3_vl"])
@torch.inference_mode()
def test_fused_layers_compute_what_transformers_does(family, tmp_path):
    if family in TEXT:
        plain = tiny.load_plain(tiny.save_model(tmp_path, family, head_dim=32, **TEXT[family]))
        positions = torch.arange(TOKENS) + torch.tensor([[0], [40]])
    else:
        plain, positions = models.load_plain(models.save_model(tmp_path, family)), torch.randint(50, (3, 2, TOKENS))
    token_ids = torch.randint(4, 46, (2, TOKENS))
    expected = plain(token_ids, position_ids=positions, attention_mask=torch.ones_like(token_ids)).logits
    torch.testing.assert_close(decode(build(tmp_path), token_ids, positions), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen2", {"head_dim": 80}),
        ("mistral", {"sliding_window": None}),
    ],
)
def test_other_layers_keep_vllms_kernels(family, settings, tmp_path):
    assert not layers_of(build(tiny.save_model(tmp_path, family, **{"head_dim": 32} | settings)))


def test_fused_layers_rely_on_where_graphs_are_captured():
    assert list(inspect.signature(ModelCudaGraphManager.capture).parameters)[:2] == ["self", "model"]
    assert "self.cudagraph_manager.capture(" in inspect.getsource(GPUModelRunner.capture_model)


def test_fused_layers_rely_on_flash_attentions_cache():
    assert {"block_table", "seq_lens"} <= FlashAttentionMetadata.__annotations__.keys()
    layout = "key_cache, value_cache = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)"
    assert layout in inspect.getsource(FlashAttentionImpl.do_kv_cache_update)
