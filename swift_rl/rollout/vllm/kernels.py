"""The kernels that we test, on every card and whatever else is installed. A user's own choice always wins.

Left alone, vLLM prefers FlashInfer's and CuTe's kernels wherever it can import them. They compile on first use, some
with nvcc. The choices that vLLM reads from the environment are in `swift_rl.environment`.
"""

import ctypes
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from swift_rl.data.model_files import read_json

FP8_WEIGHTS = "fp8_per_channel"
"""vLLM's name for a scale for each row of the weights, and for each token of the activations."""
_UNTESTED_LIBRARIES = ("flashinfer", "cutlass")
_THEIR_BACKENDS = re.compile("flashinfer|trtllm_ragged|cake|cutedsl|b12x|tokenspeed", re.IGNORECASE)
_THEIR_SWITCHES = re.compile(r"VLLM_(\w+_)?USE_FLASHINFER\w*")
_WARM_UPS = ("enable_jit_warmup", "enable_cutedsl_warmup", "enable_flashinfer_autotune")
_BLOCK_SIZE = 16
"""With vLLM's 64, a group shares less of its prompt, and short sequences overflow the KV cache that is planned."""
_FLASH_ATTENTION_CUDA = (13, 2)
"""The release that built vLLM's FlashAttention 2."""


def with_tested_kernels(arguments: dict[str, Any]) -> dict[str, Any]:
    """The keywords of EngineArgs, with our defaults for what they leave open."""
    if not torch.cuda.is_available():
        return arguments
    # vLLM sizes that cache by running all its warm-ups, and by default lets it fill the card.
    keywords: dict[str, Any] = {"enable_extensible_kv_cache": False}
    kernels: dict[str, Any] = {} if _is_quantised(arguments) else {"moe_backend": "triton"}
    attention = {}
    if not _needs_untested_kernels(arguments):
        # They compile kernels for every sampling option. Those that a run uses compile when it first does.
        kernels |= dict.fromkeys(_WARM_UPS, False)
        keywords["block_size"] = _BLOCK_SIZE
        if not _can_load_flash_attention():
            keywords["mm_encoder_attn_backend"] = attention["backend"] = "TRITON_ATTN"
    sections = {
        "kernel_config": kernels,
        "attention_config": {} if arguments.get("attention_backend") else attention,
        "additional_config": {"gdn_prefill_backend": "triton"},
    }
    keywords |= arguments
    for name, ours in sections.items():
        if isinstance(theirs := arguments.get(name) or {}, dict):
            # vLLM also takes some of these keys as keywords, and may refuse to be given both.
            keywords[name] = {key: value for key, value in ours.items() if arguments.get(key) is None} | theirs
    return keywords


@contextmanager
def untested_kernels_hidden(arguments: Mapping[str, Any]) -> Iterator[None]:
    """Inside, FlashInfer and CuTe seem not to be installed. vLLM must import the model, and start, in there.

    No setting governs its use of them for Qwen3.5's norms and all-reduce, for small matrix products on Blackwell, or
    for the warm-up of routers. One that names an attention back end would refuse the layers that it cannot serve.
    """
    if not torch.cuda.is_available() or _needs_untested_kernels(arguments):
        yield
        return
    from vllm.utils.flashinfer import has_flashinfer
    from vllm.vllm_flash_attn import flash_attn_interface

    imported = {name: sys.modules[name] for name in _UNTESTED_LIBRARIES if name in sys.modules}
    sys.modules.update(dict.fromkeys(_UNTESTED_LIBRARIES))  # type: ignore[arg-type]  # None makes an import fail.
    has_flashinfer.cache_clear()
    try:
        # FlashAttention 4 is written in CuTe, but vLLM looks only for its own files.
        with patch.object(flash_attn_interface, "FA4_AVAILABLE", False), _routers_without_cute():
            yield
    finally:
        for name in _UNTESTED_LIBRARIES:
            del sys.modules[name]
        sys.modules.update(imported)
        has_flashinfer.cache_clear()


def _routers_without_cute() -> AbstractContextManager[object]:
    """vLLM imports CuTe for a router in float32, such as GLM-4.5's, without asking whether it is there."""
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

    switch = "allow_bf16x3_router_gemm"
    always_off = property(lambda _: False, lambda router, _: vars(router).update({switch: False}))
    return patch.object(GateLinear, switch, always_off, create=True)


def plain_sampler_warm_up(arguments: Mapping[str, Any]) -> AbstractContextManager[object]:
    """To measure its peak memory, vLLM compiles every sampling option. A KV cache of a given size needs no measure."""
    from vllm import SamplingParams

    if not arguments.get("kv_cache_memory_bytes") or _needs_untested_kernels(arguments):
        return nullcontext()
    return patch.object(SamplingParams, "for_sampler_warmup", SamplingParams)


def _can_load_flash_attention() -> bool:
    """After Hopper, vLLM has it only as PTX, which the driver must be new enough to compile."""
    return torch.cuda.get_device_capability() < (10, 0) or _driver_cuda_version() >= _FLASH_ATTENTION_CUDA


def _driver_cuda_version() -> tuple[int, int]:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def _needs_untested_kernels(arguments: Mapping[str, Any]) -> bool:
    """The user asks for one, or the model is of a kind whose kernels we leave to vLLM."""
    return (
        any(_THEIR_SWITCHES.fullmatch(name) and value == "1" for name, value in os.environ.items())
        or _names_untested_kernel(arguments)
        or _is_quantised(arguments)
        or arguments.get("kv_cache_dtype") not in (None, "auto", "bfloat16", "float16", *["fp8"] * is_hopper())
        or bool(_model_setting(arguments, "kv_lora_rank"))  # Latent attention.
    )


def _names_untested_kernel(setting: Any, path: str = "") -> bool:
    if is_dataclass(setting):
        setting = vars(setting)
    if isinstance(setting, Mapping):
        return any(_names_untested_kernel(value, f"{path}.{key}") for key, value in setting.items())
    if path.endswith(".flash_attn_version"):
        return setting == 4
    return "backend" in path and bool(_THEIR_BACKENDS.search(str(setting)))


def is_hopper() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9


def _is_quantised(arguments: Mapping[str, Any]) -> bool:
    """In a way that we do not test."""
    return bool(
        arguments.get("quantization") not in (None, *[FP8_WEIGHTS] * is_hopper())
        or arguments.get("quantization_config")
        or _model_setting(arguments, "quantization_config")
    )


def _model_setting(arguments: Mapping[str, Any], name: str) -> Any:
    """From config.json: vLLM's own reading of it imports the model, which by then has chosen some kernels."""
    config = read_json(Path(arguments["model"]) / "config.json")
    return config.get(name) or (config.get("text_config") or {}).get(name)
