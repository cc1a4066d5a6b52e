"""Our draw in place of the last stage of vLLM's sampler. Penalties, the temperature, top-k and top-p stay vLLM's."""

from typing import Any

from torch import Tensor
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p


def draw_in_two_stages(sampler: Any) -> None:
    from swift_rl.kernels.decoding import draw

    def sample(logits: Tensor, seats: Tensor, _: Any, positions: Tensor, top_k: Any, top_p: Any, __: bool) -> Any:
        logits, states = apply_top_k_top_p(logits, top_k, top_p), sampler.sampling_states
        return draw(logits, seats, states.temperature.gpu, states.seeds.gpu, positions), logits

    sampler._sample_random = sample
