"""vLLM's own CPU platform, with PyTorch in place of the compiled kernels that its published wheel lacks."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform

from swift_rl.errors import UsageError

_BLOCK_SIZE = 32


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        """There are none to import."""

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def get_attn_backend_cls(cls, *_: Any, **__: Any) -> str:
        return "swift_rl.cpu.vllm_attention.TorchAttentionBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.parallel_config.enable_expert_parallel:
            raise UsageError("enable_expert_parallel needs GPUs")
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "swift_rl.cpu.vllm_worker.TorchCpuWorker"
        cache = vllm_config.cache_config
        if not cache.user_specified_block_size:
            cache.block_size, cache.user_specified_block_size = _BLOCK_SIZE, True
        vllm_config.compilation_config.custom_ops = ["none"]
        super().check_and_update_config(vllm_config)
