"""vLLM's internals, behind the few calls that we need.

Requests go straight to the engine core, which runs in this process, and its outputs come straight back. That skips
vLLM's output processor, which builds text and objects for every token.
"""

import gc
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from pydantic import ValidationError
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.distributed import get_tp_group
from vllm.exceptions import VLLMClientError
from vllm.usage.usage_lib import UsageContext

from swift_rl.config import SamplingConfig, VllmConfig
from swift_rl.errors import UsageError, one_line
from swift_rl.kernels.compilation import compile_variants_together
from swift_rl.records import Floats, Likeliest, Routes, TokenIds
from swift_rl.rollout.vllm import allocator, kernels, media, models, routes
from swift_rl.rollout.vllm.bursts import Bursts, BurstScheduling, can_burst
from swift_rl.rollout.vllm.logprobs import Tempering
from swift_rl.rollout.vllm.sampling import draw_in_two_stages
from swift_rl.rollout.vllm.weights import Weights

logger = logging.getLogger(__name__)

_HOTTEST = 2.0
"""The highest temperature that passes vLLM's checks. Its sampler takes any."""


class Output(NamedTuple):
    """What a step adds to one request."""

    request_id: str
    token_ids: list[int]
    finish_reason: str | None
    logprobs: list[float]
    prompt_logprobs: Floats | None
    routes: Routes | None
    likeliest: Likeliest | None = None
    """For a prompt: the token that follows, and then as many of the likeliest as were asked for."""


@dataclass(frozen=True)
class Scoring:
    """Asks for the log-probability, after each token of a prompt but the last, of the next or of all `candidates`."""

    candidates: TokenIds | None = None
    likeliest: int = 0

    def options(self, prompt: dict[str, Any]) -> dict[str, Any]:
        if self.candidates is None:
            return {"prompt_logprobs": self.likeliest}
        return {"prompt_logprob_token_ids": np.tile(self.candidates, (len(prompt["prompt_token_ids"]) - 1, 1))}


class VllmCore:
    """`ban` gives the ids that must never be sampled, for a vocabulary's size. With a `policy_temperature`,
    log-probabilities are the model's at that temperature, whatever else shapes the sampling."""

    def __init__(
        self,
        arguments: dict[str, Any],
        ban: Callable[[int], Sequence[int]],
        *,
        decode_burst: int = 1,
        fused_decoding: bool = False,
        policy_temperature: float | None = None,
    ) -> None:
        if policy_temperature:
            arguments = arguments | {"logprobs_mode": "raw_logprobs"}
        compile_variants_together()
        fused_decoding &= kernels.is_hopper()
        self._reads_prefix_cache = arguments["enable_prefix_caching"]
        with (
            allocator.engine_start_up(),
            kernels.untested_kernels_hidden(arguments),
            kernels.plain_sampler_warm_up(arguments),
        ):
            models.register_classes(Path(arguments["model"]))
            self.config = _engine_config(kernels.with_tested_kernels(routes.with_route_settings(arguments)))
            model = self.config.model_config
            self.banned_token_ids = sorted({*ban(model.get_vocab_size()), *(model.masked_token_ids or ())})
            model.masked_token_ids = self.banned_token_ids or None
            with _fusing(self.config) if fused_decoding else nullcontext([]) as self.fused_layers:
                self._engine = LLMEngine.from_vllm_config(
                    self.config, UsageContext.LLM_CLASS, disable_log_stats=arguments["disable_log_stats"]
                )
        gc.freeze()  # Sleeping collects garbage, which takes long over everything that start-up created.

        self._core = self._engine.engine_core
        self._core._finalizer.detach()  # It would destroy the process groups, the trainer's too, once we are garbage.
        self._worker = self._engine.model_executor.driver_worker
        self._trainer_cache = allocator.TrainerCache()
        self._tasks = self._engine.get_supported_tasks()
        self.model: torch.nn.Module = self._worker.get_model()
        media.mend(self.model)
        self.weights = Weights(self._engine, self.model)
        self.tempering = Tempering(self.model, policy_temperature or 1.0)
        self.dtype: torch.dtype = model.dtype
        self.context_length: int = model.max_model_len
        self.vocab_size: int = model.get_vocab_size()
        self.embedding_width: int = model.get_inputs_embeds_size()
        self.can_sleep: bool = model.enable_sleep_mode
        self.block_size: int = self.config.cache_config.block_size
        self.tokens_per_step: int = self.config.scheduler_config.max_num_batched_tokens
        self.drafts_per_step: int = self.config.num_speculative_tokens
        if self.drafts_per_step and (model.is_hybrid or model.has_inner_state):
            models.never_pad_prompts_with_drafts(self._core.engine_core.scheduler)
        runner, self.bursts = self._worker.model_runner, None
        if fused_decoding and not self.drafts_per_step:
            draw_in_two_stages(runner.sampler)
        if decode_burst > 1 and can_burst(self.config, runner):
            scheduling = BurstScheduling(self._core.engine_core.scheduler, decode_burst)
            self.bursts = Bursts(runner, scheduling, plans_attention=not self.fused_layers)
        elif decode_burst not in (1, VllmConfig().vllm_decode_burst):
            logger.info(
                "note: --vllm_decode_burst: not used: it takes CUDA graphs, without speculation or routing replay"
            )

    def placeholder_id(self, kind: str) -> int | None:
        """For an image, a video or an audio."""
        return getattr(self.config.model_config.hf_config, f"{kind}_token_id", None)

    def prepare(
        self,
        prompt: dict[str, Any],
        sampling: SamplingConfig,
        stop_token_ids: Collection[int] = (),
        positions: np.ndarray | None = None,
        *,
        expanded_ids: TokenIds | None = None,
        logprobs: bool = False,
        scoring: Scoring | None = None,
    ) -> Any:
        """A checked request for `submit`, which can take it many times. Raises ValueError for one that is wrong."""
        temperature = sampling.temperature / self.tempering.temperature
        try:
            with media.translated_errors():
                params = SamplingParams(
                    max_tokens=sampling.max_completion_length,
                    temperature=min(temperature, _HOTTEST),
                    top_k=max(sampling.top_k, 0),
                    top_p=sampling.top_p,
                    repetition_penalty=sampling.repetition_penalty,
                    # vLLM refuses an id beyond the vocabulary, which some tokenizers have.
                    stop_token_ids=[int(token) for token in stop_token_ids if 0 <= token < self.vocab_size],
                    ignore_eos=True,
                    logprobs=0 if logprobs else None,
                    skip_reading_prefix_cache=scoring is not None or not self._reads_prefix_cache,
                    detokenize=False,
                    skip_clone=True,
                    **scoring.options(prompt) if scoring else {},
                )
                (rendered,) = self._engine.renderer.render_cmpl([prompt])
                if "multi_modal_data" in prompt:
                    media.make_room(self._engine, rendered)
                request = self._engine.input_processor.process_inputs("prepared", rendered, params, self._tasks)
        except VLLMClientError as error:
            raise ValueError(str(error)) from error
        request.sampling_params.temperature = max(request.sampling_params.temperature, temperature)
        if expanded_ids is not None and request.prompt_token_ids != expanded_ids.tolist():
            raise ValueError(
                f"its media expand to other tokens ({len(request.prompt_token_ids)}) than the trainer's "
                f"({len(expanded_ids)}); leave mm_processor_kwargs out of --vllm_engine_kwargs"
            )
        if positions is not None:
            media.set_positions(request, positions)
        return request

    def submit(self, request_id: str, prepared: Any, seed: int | None = None, cache_salt: str | None = None) -> None:
        request = copy(prepared)
        request.request_id, request.sampling_params = request_id, copy(prepared.sampling_params)
        request.sampling_params.seed, request.cache_salt = seed, cache_salt
        vars(request.sampling_params).pop("sampling_type", None)  # Cached, and derived from the seed.
        with media.translated_errors():
            self._core.add_request(request)

    def step(self) -> tuple[list[Output], bool]:
        """An output for each request that has new tokens, and whether the model ran at all."""
        batch = self._core.get_output()
        logprobs, starts = [], [0] * len(batch.outputs)
        if packed := batch.packed_logprobs:
            logprobs, starts = packed.logprobs[:, 0].tolist(), packed.cu_num_generated_tokens
        outputs = [
            Output(
                own.request_id,
                own.new_token_ids,
                None if own.finish_reason is None else str(own.finish_reason),
                logprobs[start:end],
                _prompt_scores(own),
                own.routed_experts,
                _likeliest(tensors) if (tensors := own.new_prompt_logprobs_tensors) else None,
            )
            for own, start, end in zip(batch.outputs, starts, [*starts[1:], len(logprobs)], strict=False)
        ]
        return outputs, self._core.last_step_model_executed

    def land(self) -> list[Output]:
        """The outputs of the steps that are already on the GPU. No further one is started."""
        core, outputs = self._core.engine_core, list[Output]()
        with patch.object(core.scheduler, "should_schedule", lambda: False):
            while core.batch_queue:
                outputs += self.step()[0]
        return outputs

    @property
    def is_busy(self) -> bool:
        core = self._core.engine_core
        return core.scheduler.has_requests() or bool(core.batch_queue)

    @property
    def is_paused(self) -> bool:
        return self._engine.is_sleeping()

    def abort(self, request_ids: list[str]) -> None:
        self._core.abort_requests(request_ids)

    def any_rank(self, condition: bool) -> bool:
        """The ranks of one engine schedule on their own, so they must take every decision together."""
        group = get_tp_group()
        if group.world_size == 1:
            return condition
        votes = torch.tensor(int(condition))
        dist.all_reduce(votes, group=group.cpu_group)
        return bool(votes)

    def from_all_ranks[T](self, value: T) -> list[T]:
        """Each rank's value; this rank's is the very object."""
        group = get_tp_group()
        values = [value] * group.world_size
        if group.world_size > 1:
            dist.all_gather_object(values, value, group=group.cpu_group)
            values[group.rank_in_group] = value
        return values

    def clear_caches(self) -> bool:
        """False if the prefix cache is in use."""
        self.clear_media_caches()
        return self._engine.reset_prefix_cache()

    def clear_media_caches(self) -> None:
        """Those of sender and receiver, and the encoder's outputs."""
        self._engine.reset_mm_cache()
        self._engine.reset_encoder_cache()

    def sleep(self, level: int) -> None:
        with self._trainer_cache.while_falling_asleep():
            self._engine.sleep(level)

    def wake(self, part: str) -> None:
        with self._trainer_cache.while_waking():
            self._engine.wake_up([part])


def _fusing(config: Any) -> AbstractContextManager[list[Any]]:
    """Imported late, because vLLM's models choose some kernels when they are imported."""
    from swift_rl.rollout.vllm.fused_layers import captured_with_fused_layers

    return captured_with_fused_layers(config)


def _likeliest(tensors: Any) -> Likeliest:
    return Likeliest(tensors.logprob_token_ids.cpu().numpy(), tensors.logprobs.cpu().numpy())


def _prompt_scores(output: Any) -> Floats | None:
    if next_tokens := output.new_prompt_logprobs_tensors:
        return next_tokens.logprobs[:, 0].cpu().numpy()
    return None if output.prompt_token_id_logprobs is None else output.prompt_token_id_logprobs.cpu().numpy()


def _engine_config(arguments: dict[str, Any]) -> Any:
    try:
        parsed = EngineArgs(**arguments)
    except TypeError as error:
        raise UsageError(f"--vllm_engine_kwargs: {error}") from error
    try:
        return parsed.create_engine_config(UsageContext.LLM_CLASS)
    except (ValidationError, VLLMClientError) as error:
        raise UsageError(f"vLLM refused its settings: {one_line(error)}") from error
