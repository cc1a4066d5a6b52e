"""vLLM's CPU worker, with stand-ins for its compiled helpers and a sleep that loses what a GPU's loses."""

from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.v1.sample import rejection_sampler
from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler
from vllm.v1.worker.cpu_worker import CPUWorker

from swift_rl.cpu import vllm_delta_net, vllm_routes, vllm_speculation


def _compute_slots(starts: Tensor, positions: Tensor, block_table: Tensor, slots: Tensor, block_size: int) -> None:
    count = int(starts[-1])
    positions = positions[:count]
    request = torch.repeat_interleave(starts.diff().long())
    slots[:count] = block_table[request, positions // block_size].long() * block_size + positions % block_size


_STAND_INS = {
    "compute_slot_mapping_kernel_impl": _compute_slots,
    "init_cpu_memory_env": lambda nodes: None,
    **vllm_speculation.KERNELS,
    # Layers look these up when they are built, and never call them while custom ops are off.
    **dict.fromkeys(("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_new", "gelu_fast", "gelu_quick")),
}
for _name, _stand_in in _STAND_INS.items():
    setattr(torch.ops._C, _name, _stand_in)
_custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
# vLLM's CPU route casts to integers here, and so would lose temperatures and top-p.
rejection_sampler.expand_batch_to_tokens = vllm_speculation.expand
# vLLM's CPU route ignores every seed in a batch once one request has none.
TopKTopPSampler.forward_cpu = TopKTopPSampler.forward_native
vllm_routes.report_routes()
gdn_attention.register_cpu_gdn_attention_ops = lambda: None
torch.ops.vllm.cpu_gdn_attention_core = vllm_delta_net.attend  # type: ignore[attr-defined]
torch.cpu._is_amx_tile_supported = lambda: False  # vLLM's kernels for it are among the compiled ones.


class TorchCpuWorker(CPUWorker):
    def determine_available_memory(self) -> int:
        """Skips the warm-up pass, which only serves compilation, when the cache's size is given."""
        return self.cache_config.kv_cache_memory_bytes or super().determine_available_memory()

    def sample_tokens(self, grammar_output: Any) -> Any:
        """A request still in prefill must leave its seed unspent. vLLM would rewind it, which only a GPU's allows."""
        generators, is_discarded = self.model_runner.input_batch.generators, self.model_runner.discard_request_mask.np
        unspent = {row: generators.pop(row) for row in list(generators) if is_discarded[row]}
        try:
            return super().sample_tokens(grammar_output)
        finally:
            generators.update(unspent)

    def sleep(self, level: int = 1) -> None:
        """Level 2 keeps only registered buffers. The rest becomes NaN, so that a missed restore shows."""
        if level < 2:
            return
        for module in self.model_runner.model.modules():
            attributes = [value for name, value in vars(module).items() if name != "kv_cache"]
            for tensor in (*module.parameters(recurse=False), *attributes):
                if isinstance(tensor, Tensor) and tensor.is_floating_point():
                    tensor.data.fill_(torch.nan)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Host memory was never given up."""
