"""The flags of sampling, the engine and the guards."""

# ruff: noqa: RUF009  (`option` returns a dataclass field)

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from swift_rl.config.options import Section, option
from swift_rl.errors import UsageError

FP8_FLAGS = ("vllm_quantization", "vllm_kv_cache_dtype")


def fp8_flags(values: Mapping[str, Any]) -> list[str]:
    """Which of `FP8_FLAGS` are on, by themselves or through --vllm_engine_kwargs."""
    engine = values.get("vllm_engine_kwargs") or {}
    return [name for name in FP8_FLAGS if "fp8" in str(engine.get(name.removeprefix("vllm_"), values.get(name)))]


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(Section):
    """Sampling"""

    max_completion_length: int = option(512, "Most tokens in a completion; fewer where the context is full.", ge=1)
    temperature: float = option(0.9, "Divides the logits, in the engine and in the trainer alike.", ge=0)
    top_k: int = option(-1, "Sample among this many of the likeliest tokens; -1 and 0 mean all.", ge=-1)
    top_p: float = option(1.0, "Sample among the likeliest tokens that add up to this probability.", gt=0, le=1)
    repetition_penalty: float = option(1.0, "Above 1, tokens that have appeared become less likely.", gt=0)
    stop_words: tuple[str, ...] = option((), "Strings that end a completion, besides the model's stop tokens.")

    @property
    def reshapes_policy(self) -> bool:
        """Whether sampling departs from the distribution that the trainer computes."""
        return self.top_k > 0 or self.top_p < 1 or self.repetition_penalty != 1

    def _resolve(self) -> None:
        if 0 < self.temperature < 0.01:
            raise UsageError(f"--temperature {self.temperature} is below 0.01, which vLLM would use in its place")
        if not all(self.stop_words):
            raise UsageError(f"--stop_words must be a list of strings that are not empty, not {self.stop_words!r}")


@dataclass(frozen=True, kw_only=True)
class VllmConfig(Section):
    """vLLM and memory"""

    vllm_gpu_memory_utilization: float | None = option(
        None, "Share of a GPU's memory that the engine may take.", gt=0, le=1, shown="chosen to fit"
    )
    vllm_tensor_parallel_size: int = option(1, "Ranks that share one engine.", ge=1)
    vllm_max_model_len: int | None = option(
        None, "Most tokens in a prompt and its completion together.", ge=2, shown="chosen to fit"
    )
    vllm_max_num_seqs: int | None = option(
        None,
        "Most completions that an engine generates at a time.",
        ge=1,
        shown="its share of a rollout; half as many again with --max_staleness",
    )
    vllm_enable_prefix_caching: bool = option(True, "Compute a prefix that several requests share only once.")
    vllm_enforce_eager: bool = option(False, "Run without CUDA graphs: a quicker start and slower rollouts.")
    vllm_decode_burst: int = option(16, "Tokens to decode for each turn of vLLM's scheduler, with CUDA graphs.", ge=1)
    vllm_fused_decoding: bool = option(
        True, "On an H100 or H200, sample, and decode layers like Llama's and Qwen3's, with our kernels, not vLLM's."
    )
    vllm_quantization: Literal["fp8"] | None = option(
        None, "Round the engine's weights and activations to 8 bits. The loss then corrects for the difference."
    )
    vllm_kv_cache_dtype: Literal["auto", "fp8"] = option("auto", "fp8 does the same for the engine's KV cache.")
    vllm_limit_mm_per_prompt: dict[str, Any] | None = option(None, 'Most media in a prompt, as `{"image": 2}`.')
    vllm_mm_processor_cache_gb: float = option(4.0, "GiB of processed media to keep; 0 keeps none.", ge=0)
    vllm_engine_kwargs: dict[str, Any] = option({}, "Further arguments for the vLLM engine.")
    vllm_speculative_config: dict[str, Any] | None = option(None, "Speculative decoding, in vLLM's own terms.")
    sleep_level: int | None = option(
        None,
        "What the engine gives up during training: 0 nothing, 1 its KV cache with the weights moved to the host, "
        "2 its KV cache and its weights.",
        ge=0,
        le=2,
        shown="the fastest that fits",
    )
    offload_model: bool | None = option(
        None, "Keep the trainer's weights on the host during rollouts.", shown="the fastest that fits"
    )
    offload_optimizer: bool | None = option(
        None, "Keep the optimizer's state on the host during rollouts.", shown="the fastest that fits"
    )

    @property
    def uses_fp8(self) -> bool:
        return bool(fp8_flags(vars(self)))

    def _resolve(self) -> None:
        # What the guards and the weight sync rely on.
        own = {"model", "dtype", "distributed_executor_backend", "logprobs_mode", "tensor_parallel_size"}
        if taken := sorted(self.vllm_engine_kwargs.keys() & own):
            raise UsageError(f"--vllm_engine_kwargs cannot set {taken[0]}, which swift_rl sets itself")


@dataclass(frozen=True, kw_only=True)
class GuardConfig(Section):
    """Guards"""

    stop_repetition: bool = option(True, "End a completion as soon as it is seen to loop.")
    repetition_min_tokens: int = option(
        256, "The shortest repeat that is a loop. Raise it if right answers hold long runs, such as of zeros.", ge=256
    )
    ban_unusable_tokens: bool = option(True, "Never sample padding ids or media placeholders.")
    stop_on_template_tokens: bool = option(True, "Also stop at the token with which the chat template ends a turn.")
    rollout_timeout: float = option(
        3600.0, "Seconds after which a rollout's unfinished completions are cut; 0 means never.", ge=0
    )
    warn_on_length_cap: bool = option(True, "Warn once if most completions reach --max_completion_length.")
    collapse_patience: int = option(
        3,
        "Save and stop after this many rollouts in a row in which most completions loop, or a judge or an environment "
        "leaves all unscored; 0 means never.",
        ge=0,
    )
    verify_weights: bool = option(True, "Check that the engine holds the trainer's weights, at start and every step.")
    verify_tolerance: float | None = option(
        None, "Gap between engine and trainer log-probabilities that fails that check.", gt=0, shown="by precision"
    )
    retry_mm_cache: bool = option(True, "If vLLM's media caches disagree, clear them and try once more.")
    probe_speculation: bool = option(True, "Test speculative decoding at start, and turn it off if it fails.")
    watchdog_timeout: float = option(
        900.0, "Seconds without progress after which every rank prints its stacks and exits; 0 means never.", ge=0
    )
