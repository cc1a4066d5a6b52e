"""PyTorch's fused operations in place of apex's and Transformer Engine's. Megatron's fallbacks go step by step."""

from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.optimizer import clip_grads
from megatron.core.tensor_parallel import layers
from torch import Tensor
from torch.nn.functional import linear

from swift_rl.kernels import add_product


def _accumulate_weight_gradient(inputs: Tensor, upstream: Tensor, total: Tensor) -> None:
    add_product(total, upstream.T, inputs)


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    """Adds the bias inside the multiplication."""
    return linear(inputs, weight, bias).to(dtype or inputs.dtype)


def _norm(_chunk_size: int, _flag: Tensor, tensor_lists: list[list[Tensor]], *_: Any) -> tuple[Tensor, None]:
    return torch.stack(torch._foreach_norm(tensor_lists[0])).norm()[None], None


def _scale_in_place(_chunk_size: int, _flag: Tensor, tensor_lists: list[list[Tensor]], factor: float) -> None:
    if tensor_lists[0]:
        torch._foreach_mul_(tensor_lists[0], float(factor))


def stand_in_for_apex() -> None:
    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_accumulate_weight_gradient)
    layers._grad_accum_fusion_available, layers._linear_forward = True, _linear
    clip_grads.l2_norm_impl, clip_grads.multi_tensor_scale_impl = _norm, _scale_in_place
    clip_grads.multi_tensor_applier = lambda operation, *arguments: operation(0, *arguments)
