"""From a model's description to Megatron's configuration and layers.

It relies on the layer specifications that `GPTModel` takes.
"""

from functools import partial
from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from swift_rl.backends.megatron.attention import PackedAttention, PackedLatentAttention
from swift_rl.backends.megatron.delta_net import PackedDeltaNet
from swift_rl.backends.megatron.experts import expert_layer
from swift_rl.backends.megatron.modules import GatedMlp, RMSNorm
from swift_rl.models import Architecture
from swift_rl.models.mixers import Attention, DeltaNet, LatentAttention
from swift_rl.models.mlps import Experts

_MIXERS = {Attention: PackedAttention, LatentAttention: PackedLatentAttention, DeltaNet: PackedDeltaNet}


def model_options(architecture: Architecture) -> dict[str, Any]:
    """The fields of TransformerConfig that Megatron's own modules read. Ours take their sizes from the layer."""
    config = architecture.config
    options = {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "layernorm_zero_centered_gamma": architecture.family.centres_norms,
        "add_bias_linear": False,
    }
    if experts := next(iter(architecture.expert_layers.values()), None):
        options |= {
            "num_moe_experts": experts.count,
            "moe_ffn_hidden_size": experts.width,
            "moe_shared_expert_intermediate_size": experts.shared and experts.shared.width,
            "moe_router_topk": experts.visits,
            "moe_router_pre_softmax": True,  # Or Megatron refuses a single visit, for the sake of its own router.
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
        }
    return options


def decoder_spec(architecture: Architecture, own_layers: range) -> TransformerBlockSubmodules:
    specs = []
    for number in own_layers:
        layer, spec = architecture.layers[number], get_gpt_layer_local_spec(normalization="RMSNorm")
        parts, options = spec.submodules, {"norms_output": layer.norms_outputs}
        parts.input_layernorm = parts.pre_mlp_layernorm = RMSNorm
        parts.self_attention = ModuleSpec(_MIXERS[type(layer.mixer)], {"part": layer.mixer, **options})
        if isinstance(layer.mlp, Experts):
            parts.mlp = expert_layer(layer.mlp, list(architecture.expert_layers).index(number))
        else:
            parts.mlp = partial(GatedMlp, part=layer.mlp, **options)
        specs.append(spec)
    return TransformerBlockSubmodules(layer_specs=specs, layer_norm=RMSNorm)
