"""Decodes several tokens for each turn of vLLM's scheduler, because that turn's Python outlasts a small model's step.

vLLM's model runner keeps each request's state on the GPU. After an ordinary decode step, we advance that state
and replay the same CUDA graph and sampler, without reading anything back. The scheduler then gets all the tokens at
once, as it does with speculation, and drops those after a stop token.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

_BURSTS_PER_COMPLETION = 8
"""At least, while requests wait. One that ends within a burst keeps its seat for the rest of it, and for the next."""


def can_burst(config: Any, runner: Any) -> bool:
    """Whether a step is a graph, and a request needs nothing from the host as long as its cache has room."""
    return (
        not config.model_config.enforce_eager
        and config.scheduler_config.async_scheduling
        and config.parallel_config.pipeline_parallel_size == config.parallel_config.decode_context_parallel_size == 1
        and not (config.speculative_config or config.lora_config or config.kv_transfer_config)
        and not (config.aux_output_config.enabled or config.model_config.return_sampling_mask)
        and type(runner.model_state) in (DefaultModelState, MambaHybridModelState)
        and has_known_cache(runner.kv_cache_config)
    )


def has_known_cache(cache: Any) -> bool:
    """Each of these kinds is freed, and shared with other requests, only up to the tokens that have landed."""
    known = FullAttentionManager, SlidingWindowManager, MambaManager
    return all(group.manager_config.manager_cls in known for group in cache.kv_cache_groups)


class BurstScheduling:
    """What vLLM's scheduler does differently, so that a turn can be `length` tokens."""

    def __init__(self, scheduler: Any, length: int) -> None:
        self._scheduler, self.length = scheduler, length
        self._turn: Any = None
        self._is_decode_turn, self._turn_length = False, length
        self._tokens = self._stops = 0  # Since no request was waiting.
        scheduler.num_lookahead_tokens = length - 1  # Reserves cache slots for the further tokens.
        self._schedule_freely, scheduler.schedule = scheduler.schedule, self._schedule
        self._take_singly = scheduler._update_request_with_output
        scheduler._update_request_with_output = self._take_tokens

    def book(self, request_ids: list[str], slots: np.ndarray) -> int:
        """How many further steps these decoding requests take in this turn, given the cache slots that each has."""
        requests = [self._scheduler.requests[request_id] for request_id in request_ids]
        computed = np.array([request.num_computed_tokens for request in requests])
        ends = np.array([request.num_prompt_tokens + request.max_tokens for request in requests])
        room = np.minimum(slots, self._scheduler.max_model_len - 1) - computed
        steps = max(0, int(min(self._turn_length - 1, room.min(), (ends - 1 - computed).max())))
        for request in requests:
            request.num_computed_tokens += steps
            request.num_output_placeholders += steps
            request.num_in_flight_tokens += steps
            self._turn.num_scheduled_tokens[request.request_id] += steps  # So many land when the output comes.
        return steps

    def _schedule(self, *args: Any) -> Any:
        """A turn with a prefill has no burst. So requests that wait for room join on every other turn, not on each."""
        scheduler, seats = self._scheduler, self._scheduler.max_num_active_reqs
        if self._is_decode_turn and scheduler.running:
            scheduler.max_num_active_reqs = len(scheduler.running)
        self._turn = turn = self._schedule_freely(*args)
        scheduler.max_num_active_reqs = seats
        if not scheduler.waiting:
            self._tokens = self._stops = 0
        affordable = self._tokens // (self._stops * _BURSTS_PER_COMPLETION) if self._stops else self.length
        self._turn_length = max(1, min(self.length, affordable))
        # A turn that spends its whole token budget has left requests behind for which there is room.
        requests, tokens = len(turn.num_scheduled_tokens), turn.total_num_scheduled_tokens
        self._is_decode_turn = self._turn_length > 1 and requests < tokens < scheduler.max_num_scheduled_tokens
        return turn

    def _take_tokens(self, request: Any, tokens: list[int], is_stale: bool) -> tuple[list[int], bool]:
        taken, stopped = self._take_singly(request, tokens, True) if is_stale else self._take_at_once(request, tokens)
        self._tokens += len(taken)
        self._stops += stopped
        return taken, stopped

    def _take_at_once(self, request: Any, tokens: list[int]) -> tuple[list[int], bool]:
        """vLLM would append and check each token in turn. It now gets them from the first that may be the last."""
        room = min(request.max_tokens - request.num_output_tokens, self._scheduler.max_model_len - request.num_tokens)
        if (most := min(len(tokens), room) - 1) < 1:
            return self._take_singly(request, tokens)
        stops = request.sampling_params.stop_token_ids_set
        plain = tokens[: next((place for place in range(most) if tokens[place] in stops), most)]
        request.append_output_token_ids(plain)
        request.num_output_placeholders -= len(plain)
        rest, stopped = self._take_singly(request, tokens[len(plain) :])
        return plain + rest, stopped


class Bursts:
    """The model runner's part: the further steps themselves."""

    def __init__(self, runner: Any, scheduling: BurstScheduling, plans_attention: bool) -> None:
        """vLLM's attention kernels need a plan for each step. Ours read only the lengths."""
        self._runner, self.scheduling, self._plans_attention = runner, scheduling, plans_attention
        self._graph: Any = None
        self._replay, self._sample_once = runner.cudagraph_manager.run_fullgraph, runner.sample_tokens
        runner.cudagraph_manager.run_fullgraph, runner.sample_tokens = self._note_graph, self._sample_tokens

    def _note_graph(self, graph: Any) -> Tensor:
        self._graph = graph
        return self._replay(graph)

    @torch.inference_mode()
    def _sample_tokens(self, grammar: Any) -> Any:
        state, graph, self._graph = self._runner.execute_model_state, self._graph, None
        first = self._sample_once(grammar)
        if state is None or graph is None:
            return first
        batch, tables = state.input_batch, self._runner.block_tables
        if batch.num_tokens != batch.num_reqs or batch.is_prefilling_np.any() or batch.has_structured_output_reqs:
            return first
        # A recurrent state gets no block in advance, so a burst ends where one has to move to its next.
        slots = (tables.num_blocks.np[:, batch.idx_mapping_np].T * tables.block_sizes).min(axis=1)
        steps = self.scheduling.book(batch.req_ids, slots)
        return _BurstOutput(first, self._decode(batch, graph, steps)) if steps else first

    def _decode(self, batch: Any, graph: Any, steps: int) -> list[Any]:
        runner, count = self._runner, batch.num_reqs
        token_ids, positions, lengths = batch.input_ids[:count], batch.positions[:count], batch.seq_lens[:count]
        blocks = tuple(table[: batch.num_reqs_after_padding] for table in runner.block_tables.input_block_tables)
        batch.seq_lens_cpu_upper_bound[:count] += steps
        sampled, outputs = runner.req_states.last_sampled_tokens[batch.idx_mapping], []
        for _ in range(steps):
            token_ids.copy_(sampled.view(-1))
            positions.add_(1)
            lengths.add_(1)
            slots = runner.block_tables.compute_slot_mappings(
                batch.idx_mapping, batch.query_start_loc, batch.positions, batch.num_tokens_after_padding
            )
            self._refresh_inputs(batch, blocks, slots)
            output, *_ = runner.sample(self._replay(graph), batch, None)
            sampled = output.sampled_token_ids
            runner.postprocess_sampled(
                batch.idx_mapping, sampled, output.num_sampled, output.num_rejected, batch.query_start_loc
            )
            outputs.append(output)
        return outputs

    def _refresh_inputs(self, batch: Any, blocks: tuple[Tensor, ...], slots: Tensor) -> None:
        """The other buffers that the graph reads: attention's, M-RoPE's positions, and embeddings in place of ids."""
        runner, state = self._runner, self._runner.model_state
        state.preprocess_state(batch, blocks, runner.kv_cache_config, runner.req_states.num_computed_tokens.gpu)
        if self._plans_attention:
            state.prepare_attn(batch, CUDAGraphMode.FULL, blocks, slots, runner.attn_groups, runner.kv_cache_config)
        if runner.uses_inputs_embeds:
            state.prepare_inputs_embeds({}, batch, runner.req_states)
        state.prepare_inputs(batch, runner.req_states)


class _BurstOutput(AsyncModelRunnerOutput):
    """The ordinary step's output, extended by the further steps' once they have reached the host."""

    def __init__(self, first: Any, further: list[Any]) -> None:
        def to_host(steps: list[Tensor]) -> Tensor:
            return torch.stack(steps, dim=1).to("cpu", non_blocking=True)

        self._first = first
        self._tokens = to_host([step.sampled_token_ids.view(-1) for step in further])
        self._logprobs = None
        if further[0].logprobs_tensors is not None:
            self._logprobs = [to_host([step.logprobs_tensors[part] for step in further]) for part in range(3)]
        self._arrived = torch.cuda.Event()
        self._arrived.record()

    def get_kv_connector_output(self) -> Any:
        return self._first.get_kv_connector_output()

    def get_output(self) -> Any:
        output = self._first.get_output()
        self._arrived.synchronize()
        for tokens, further in zip(output.sampled_token_ids, self._tokens.tolist(), strict=True):
            tokens += further
        if self._logprobs is not None:
            requests, length = len(self._tokens), 1 + self._tokens.shape[1]
            parts = [
                np.concatenate([first[:, None], further.numpy()], axis=1).reshape(-1, *first.shape[1:])
                for first, further in zip(output.logprobs, self._logprobs, strict=False)
            ]
            output.logprobs = LogprobsLists(*parts, list(range(0, (requests + 1) * length, length)))
        return output
