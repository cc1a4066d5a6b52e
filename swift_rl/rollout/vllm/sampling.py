"""Our kernels for the last stage of vLLM's sampler. Penalties, the temperature, top-k and top-p stay vLLM's."""

from typing import Any

from torch import Tensor
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.sample import logprob

_logprobs_of_several = logprob.compute_token_logprobs


def draw_in_two_stages(sampler: Any) -> None:
    from swift_rl.kernels.decoding import draw, logprobs_of

    def sample(logits: Tensor, seats: Tensor, _: Any, positions: Tensor, top_k: Any, top_p: Any, __: bool) -> Any:
        logits, states = apply_top_k_top_p(logits, top_k, top_p), sampler.sampling_states
        return draw(logits, seats, states.temperature.gpu, states.seeds.gpu, positions), logits

    def score(logits: Tensor, token_ids: Tensor) -> Tensor:
        """vLLM's kernel walks a row twice with one program, which takes a tenth as long as a small model's step."""
        return (logprobs_of if token_ids.shape[1] == 1 else _logprobs_of_several)(logits, token_ids)

    sampler._sample_random = sample
    vars(logprob)["compute_token_logprobs"] = score
