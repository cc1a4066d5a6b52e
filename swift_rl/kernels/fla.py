"""flash-linear-attention's versions of the delta net's functions in `plain`."""

from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from swift_rl.kernels.compilation import compile_variants_together

compile_variants_together()


def convolve(rows: Tensor, filters: Tensor) -> Tensor:
    return causal_conv1d(rows[None], filters, activation="silu")[0][0]


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    strength: Tensor,
    decay: Tensor,
    bounds: tuple[Tensor, Tensor],
    states: Tensor | None,
) -> tuple[Tensor, Tensor]:
    read, last_states = chunk_gated_delta_rule(
        query[None],
        key[None],
        value[None],
        g=decay[None],
        beta=strength[None],
        initial_state=states,
        output_final_state=states is None,  # Nothing goes on from a branch.
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=bounds[0],
        cu_seqlens_cpu=bounds[1],
    )
    return read[0], last_states


def gated_rms_norm(values: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm_gated(values, gate, weight, None, eps=eps)
