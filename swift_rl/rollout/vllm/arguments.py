"""Our flags as vLLM's arguments."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from swift_rl.config import VllmConfig
from swift_rl.rollout.vllm.kernels import FP8_WEIGHTS

_CPU_KV_CACHE_BYTES = 2**30
_SPECULATION = ("speculative_config", "spec_method", "spec_model", "spec_tokens")
"""The arguments that turn on speculative decoding."""


def engine_arguments(model_dir: Path, config: VllmConfig, **settings: Any) -> dict[str, Any]:
    """`settings` are further arguments, which --vllm_engine_kwargs may override."""
    arguments = {
        "model": str(model_dir),
        "distributed_executor_backend": "external_launcher",
        "logprobs_mode": "processed_logprobs",
        "disable_log_stats": True,
        "enable_sleep_mode": config.sleep_level != 0,
        "sleep_preserve_parameter_names": ["draft.*"],  # No sync reaches a draft model.
        "tensor_parallel_size": config.vllm_tensor_parallel_size,
        "gpu_memory_utilization": config.vllm_gpu_memory_utilization,
        "max_model_len": config.vllm_max_model_len,
        "max_num_seqs": config.vllm_max_num_seqs,
        "enable_prefix_caching": config.vllm_enable_prefix_caching,
        "enforce_eager": config.vllm_enforce_eager or not torch.cuda.is_available(),
        "limit_mm_per_prompt": config.vllm_limit_mm_per_prompt,
        "mm_processor_cache_gb": config.vllm_mm_processor_cache_gb,
        "speculative_config": config.vllm_speculative_config,
        **settings,
    }
    if torch.cuda.is_available():
        arguments["quantization"] = FP8_WEIGHTS if config.vllm_quantization else None
        arguments["kv_cache_dtype"] = config.vllm_kv_cache_dtype
    if (model_dir / "params.json").exists():  # vLLM would prefer Mistral's own formats to what the trainer reads.
        arguments |= {"config_format": "hf", "tokenizer_mode": "hf"}
    if not torch.cuda.is_available():
        arguments["kv_cache_memory_bytes"] = arguments.get("kv_cache_memory_bytes") or _CPU_KV_CACHE_BYTES
    elif not arguments["enforce_eager"]:
        # Graphs of vLLM's own kernels, without the half minute that torch.compile adds to a cold start.
        arguments["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
        if config.vllm_max_num_seqs and not config.vllm_speculative_config:
            arguments["compilation_config"]["max_cudagraph_capture_size"] = min(config.vllm_max_num_seqs, 1024)
    if arguments.get("kv_cache_memory_bytes") and not config.vllm_gpu_memory_utilization:
        arguments["gpu_memory_utilization"] = 0.01  # Unused then, but vLLM still insists that this much is free.
    arguments = {name: value for name, value in arguments.items() if value is not None} | config.vllm_engine_kwargs
    return arguments | {"weight_transfer_config": {"backend": "inproc"}}


def speculates(config: VllmConfig) -> bool:
    return bool(config.vllm_speculative_config or any(map(config.vllm_engine_kwargs.get, _SPECULATION)))


def without_speculation(config: VllmConfig) -> VllmConfig:
    others = {name: value for name, value in config.vllm_engine_kwargs.items() if name not in _SPECULATION}
    return replace(config, vllm_speculative_config=None, vllm_engine_kwargs=others)
