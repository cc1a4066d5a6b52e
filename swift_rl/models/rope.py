"""RoPE as vLLM reads it from config.json. The trainer follows vLLM, since that is what samples and serves the model.

This mirrors vLLM's `get_rope` and transformers' `ROPE_INIT_FUNCTIONS`, so read both again when either is upgraded.
"""

import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from swift_rl.data.model_files import read_json
from swift_rl.errors import UsageError

logger = logging.getLogger(__name__)

type Rope = dict[str, Any]

_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
_OLD_TYPES = {"su": "longrope", "mrope": "default"}
_ROPE_KEY = re.compile(r"(^|_)(m?rope|rotary)(_|$)|original_max_position")
_UNREAD_BY_YARN = {"attn_factor": 1, "apply_yarn_scaling": True, "extrapolation_factor": 1}
"""Settings of published models that neither library reads, and the values at which that makes no difference."""
_PLAIN_M_ROPE_TABLES = ("qwen3_vl_text", "qwen3_vl_moe_text", "qwen3_5_text", "qwen3_5_moe_text")


def rope_settings(config: Any) -> list[Rope]:
    """Some models have a set for each kind of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [entry for entry in (rope, *rope.values()) if isinstance(entry, dict) and "rope_type" in entry]


def settle_rope(config: Any, path: Path, is_native: Callable[[], bool]) -> None:
    """Restates a transformers configuration so that transformers computes vLLM's tables, or refuses it.

    `is_native` tells whether the engine runs a class of vLLM's own for the model. Any other is as in transformers.
    """
    if not rope_settings(config):
        return
    for alias in ("rotary_pct", "rotary_emb_fraction"):
        if (share := getattr(config, alias, None)) is not None:
            config.rope_parameters.setdefault("partial_rotary_factor", share)
    config.standardize_rope_params()  # vLLM does so once more, which takes in the settings at the top level.
    _check_theta_survives(config, path)
    for rope in rope_settings(config):
        if (kind := rope["rope_type"]) not in _TYPES:
            raise _refusal(path, f"{kind} RoPE scaling")
        if (unmatched := next(_unmatched(rope, config), None)) and is_native():
            raise _refusal(path, unmatched)
        if not unmatched and (changes := _changes(rope, config)) and is_native():
            logger.warning(
                "%s: vLLM and transformers read this %s RoPE differently, and the run follows vLLM. To run the model "
                "alike in transformers, give it the rope_parameters %s",
                path,
                kind,
                changes,
            )
            rope.update(changes)
        if kind == "yarn":
            _report_unread(rope, path)


def check_overrides(overrides: Mapping[str, Any], config: Any) -> None:
    """vLLM's `hf_overrides` reach neither the trainer nor a checkpoint."""
    for key, value in overrides.items():
        if key.endswith("_config") and isinstance(value, dict) and not _ROPE_KEY.search(key):
            check_overrides(value, config)
        elif value != getattr(config, key, None):
            is_longrope = any(rope["rope_type"] == "longrope" for rope in rope_settings(config))
            problem = f"--vllm_engine_kwargs: hf_overrides changes {key} for the engine alone, not for the trainer"
            if _ROPE_KEY.search(key) or (is_longrope and key == "max_position_embeddings"):
                raise UsageError(f"{problem}. Put it in the model's config.json instead")
            logger.warning(
                "%s or the checkpoints. If it changes what the model computes, put it in config.json", problem
            )


def _check_theta_survives(config: Any, path: Path) -> None:
    """Both libraries let `rope_scaling` replace the whole of `rope_parameters`, and fall back on a default base."""
    settings = read_json(path)
    for section in ("thinker_config", "text_config"):
        settings = settings.get(section) or settings
    theta = (settings.get("rope_parameters") or {}).get("rope_theta")
    if settings.get("rope_scaling") and theta and theta != config.rope_parameters.get("rope_theta", theta):
        raise UsageError(f"{path}: rope_scaling hides the rope_theta of rope_parameters; move its entries there")


def _report_unread(rope: Rope, path: Path) -> None:
    if unread := [key for key, neutral in _UNREAD_BY_YARN.items() if rope.get(key, neutral) != neutral]:
        logger.warning(
            "%s: vLLM, transformers and the run all ignore YaRN's %s. They take the factor on RoPE's cosines and sines "
            "from attention_factor",
            path,
            " and ".join(unread),
        )


def _unmatched(rope: Rope, config: Any) -> Iterator[str]:
    """What one library applies and the other cannot be told to, or what vLLM fails on."""
    kind, old = rope["rope_type"], rope.get("type", rope["rope_type"])
    if kind not in (old, _OLD_TYPES.get(str(old))):
        yield f"RoPE whose type is {old} and whose rope_type is {kind}"
    yield from (f"RoPE's {key}" for key in ("rope_dim", "use_fope") if rope.get(key))
    if "mrope_section" in rope and kind not in ("default", "yarn"):
        yield f"{kind} RoPE scaling with an mrope_section"
    if _has_latent_attention(config) and kind in ("linear", "llama3"):
        yield f"{kind} RoPE scaling with latent attention"
    if kind == "linear" and not isinstance(rope["factor"], float):
        yield f"a linear RoPE factor of {rope['factor']!r} without a decimal point"
    if kind != "yarn":
        return
    for key in ("factor", "beta_fast", "beta_slow"):
        if not isinstance(value := rope.get(key, 1), int | float) or value <= 0:
            yield f"a YaRN {key} of {value!r}"
    if not rope.get("truncate", True) and (rope is not config.rope_parameters or _has_latent_attention(config)):
        yield "YaRN's truncate in this model"
    if _has_latent_attention(config) and rope.get("mscale_all_dim") and rope.get("attention_factor") == 1:
        yield "YaRN's mscale_all_dim with an attention_factor of 1"


def _changes(rope: Rope, config: Any) -> Rope:
    """The settings with which transformers computes what vLLM does, where it would not already."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind, changes = rope["rope_type"], {}
    if kind == "yarn" and "mrope_section" in rope and config.model_type not in _PLAIN_M_ROPE_TABLES:
        # vLLM lengthens other M-RoPE tables fourfold, and takes that length for the original context.
        changes = {"beta_fast": rope.get("beta_fast", 32) / 4, "beta_slow": rope.get("beta_slow", 1) / 4}
    beta = (getattr(config, "llama_4_scaling", None) or {}).get("beta", 0.0)  # Where vLLM looks for Ministral 3's.
    if rope.get("llama_4_scaling_beta", beta) != beta:
        changes["llama_4_scaling_beta"] = beta
    if (scale := _own_scale(rope, config)) is not None:
        layer_type = next((name for name, own in config.rope_parameters.items() if own is rope), None)
        if not math.isclose(scale, ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)[1], rel_tol=1e-6):
            changes["attention_factor"] = scale
    return changes


def _own_scale(rope: Rope, config: Any) -> float | None:
    """vLLM's factor on the cosines and sines, where it never reads `attention_factor`."""

    def growth(weight: float = 1) -> float:
        return 1 + 0.1 * weight * math.log(max(rope["factor"], 1))

    if rope["rope_type"] == "longrope":  # Within the original context, which a run never leaves.
        original = rope["original_max_position_embeddings"]
        stretch = max(config.max_position_embeddings / original, 1)
        return rope.get("short_mscale") or math.sqrt(1 + math.log(stretch) / math.log(original))
    if rope["rope_type"] == "yarn" and config.model_type == "gpt_oss":
        return growth()
    if rope["rope_type"] == "yarn" and _has_latent_attention(config):
        return growth(rope.get("mscale", 1)) / growth(rope.get("mscale_all_dim", 0))
    return None


def _has_latent_attention(config: Any) -> bool:
    """vLLM gives these models DeepSeek's kind of YaRN."""
    return hasattr(type(config), "kv_lora_rank")


def _refusal(path: Path, setting: str) -> UsageError:
    return UsageError(f"{path}: {setting} cannot be trained, as transformers and vLLM disagree on it")
