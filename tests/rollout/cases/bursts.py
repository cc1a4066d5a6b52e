"""Bursts in vLLM's real scheduler. The model is a formula that reads its context from the cache that it was given."""

import zlib
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from vllm import EngineArgs, SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec, ManagerConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from swift_rl.rollout.vllm.bursts import BurstScheduling, has_known_cache
from tests import tiny

BLOCK, CONTEXT, BURST, STOP, VOCABULARY = 16, 200, 16, 0, 60
WINDOW = 20


def next_token(context, seed):
    return zlib.crc32(bytes(context), seed) % VOCABULARY


def plain_completion(prompt, seed, limit):
    tokens = list(prompt)
    while len(tokens) < min(CONTEXT, len(prompt) + limit) and tokens[-1] != STOP:
        tokens.append(next_token(tokens, seed))
    return tokens[len(prompt) :]


class Runner:
    """Keeps each request's state, as vLLM's runner does, and takes the further steps that `book` grants."""

    def __init__(self, scheduling, blocks, kinds):
        self.scheduling, self.kinds, self.cache = scheduling, kinds, np.zeros((blocks, CONTEXT), np.uint8)
        self.tokens, self.blocks, self.computed, self.prefill = {}, {}, {}, {}
        self.steps = self.steps_in_bursts = 0

    def run(self, turn):
        for new in turn.scheduled_new_reqs:
            self.tokens[new.req_id] = list(new.prefill_token_ids)
            self.blocks[new.req_id] = [list(blocks) for blocks in new.block_ids]
            self.computed[new.req_id], self.prefill[new.req_id] = new.num_computed_tokens, len(new.prefill_token_ids)
        cached = turn.scheduled_cached_reqs
        for name, new, computed in zip(cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True):
            assert computed == self.computed[name]
            for blocks, more in zip(self.blocks[name], new or (), strict=False):
                blocks += more
        for source, target in turn.kv_cache_block_copies or ():
            self.cache[target] = self.cache[source]
        names = list(turn.num_scheduled_tokens)
        sampled, further = [self._forward(name, turn.num_scheduled_tokens[name]) for name in names], 0
        if names and all(self.computed[name] > self.prefill[name] for name in names):
            slots = [BLOCK * min(map(len, self.blocks[name])) for name in names]
            further = self.scheduling.book(names, np.array(slots))
        for _ in range(further):
            for name, tokens in zip(names, sampled, strict=True):
                tokens += self._forward(name, 1)
        self.steps += 1 + further
        self.steps_in_bursts += further and 1 + further
        return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)

    def _forward(self, name, count):
        """A recurrent state is the whole context, in the block of its last token."""
        tokens, start, end = self.tokens[name], self.computed[name], self.computed[name] + count
        assert end < CONTEXT
        for kind, blocks in zip(self.kinds, self.blocks[name], strict=True):
            if kind == "state":
                earlier = self.cache[blocks[(start - 1) // BLOCK], :start].tolist()
                assert earlier == tokens[:start]
                self.cache[blocks[(end - 1) // BLOCK]] = tokens[:end] + [STOP] * (CONTEXT - end)
                continue
            for position in range(start, end):
                self.cache[blocks[position // BLOCK], position % BLOCK] = tokens[position]
            first = max(0, start + 1 - WINDOW) if kind == "window" else 0
            assert self.cache[blocks, :BLOCK].ravel()[first:end].tolist() == tokens[first:end]
        self.computed[name] = end
        if end < len(tokens):
            return []
        tokens.append(next_token(tokens, int(name)))
        return tokens[-1:]


def cache_group(kind):
    if kind == "state":
        spec = MambaSpec(block_size=BLOCK, shapes=((1,),), dtypes=(torch.float32,))
        return KVCacheGroup({kind: spec}, ManagerConfig(MambaManager, MambaManager.Params(True)), BLOCK)
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
    manager = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    if kind == "window":
        manager = ManagerConfig(SlidingWindowManager, SlidingWindowManager.Params(sliding_window=WINDOW))
    return KVCacheGroup({kind: spec}, manager, BLOCK)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("model"))
    config = EngineArgs(str(folder), max_model_len=CONTEXT, block_size=BLOCK, enable_prefix_caching=True)
    kv_cache_utils.init_none_hash(sha256)
    return config.create_engine_config()


def generate(config, requests, *, blocks, seats, budget=2048, kinds=("full",)):
    """Each turn is scheduled before the last one's output is read, as on a GPU."""
    config.cache_config.num_gpu_blocks = blocks
    cache = KVCacheConfig(blocks, [], list(map(cache_group, kinds)), hash_block_size=BLOCK)
    assert has_known_cache(cache)
    scheduler = AsyncScheduler(config, cache, StructuredOutputManager(config), BLOCK)
    scheduler.max_num_active_reqs, scheduler.max_num_scheduled_tokens = seats, budget
    runner = Runner(BurstScheduling(scheduler, BURST), blocks, kinds)
    hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
    submitted = []
    for seed, (prompt, limit) in enumerate(requests):
        sampling = SamplingParams(max_tokens=limit, stop_token_ids=[STOP])
        submitted.append(Request(str(seed), prompt, sampling, None, block_hasher=hasher))
        scheduler.add_request(submitted[-1])
    under_way, completions = deque(), defaultdict(list)
    while scheduler.has_requests() or under_way:
        if scheduler.has_requests():
            under_way.append((turn := scheduler.schedule(False), runner.run(turn)))
            assert runner.steps < 100_000
            if len(under_way) < 2:
                continue
        for outputs in scheduler.update_from_output(*under_way.popleft()).values():
            for output in outputs.outputs:
                completions[int(output.request_id)] += output.new_token_ids
    assert completions == {seed: plain_completion(prompt, seed, limit) for seed, (prompt, limit) in enumerate(requests)}
    assert scheduler.kv_cache_manager.usage == 0
    return runner, sum(request.num_preemptions for request in submitted)


def groups(random, lengths, limits):
    prompts = [random.integers(1, VOCABULARY, length).tolist() for length in lengths]
    return [(prompt, int(random.choice(limits))) for prompt in prompts for _ in range(4)]


@pytest.mark.parametrize("kinds", [("full",), ("full", "window"), ("full", "state")], ids="+".join)
def test_bursts_give_what_single_steps_give_whatever_runs_short(config, kinds):
    preemptions = in_bursts = 0
    for seed in range(150):
        random = np.random.default_rng(seed)
        lengths = random.choice([1, 2, 15, 16, 17, 32, 60, 150, CONTEXT - 2, CONTEXT - 1], 8)
        room = {"blocks": [15 * len(kinds), 30 * len(kinds), 500], "seats": [1, 5, 64], "budget": [64, 2048]}
        requests = groups(random, lengths, [1, 2, 16, 17, 18, 70, CONTEXT])
        runner, preempted = generate(
            config, requests, kinds=kinds, **{key: int(random.choice(room[key])) for key in room}
        )
        preemptions, in_bursts = preemptions + preempted, in_bursts + runner.steps_in_bursts
    assert preemptions > 50
    assert in_bursts > 1000


def test_requests_that_wait_for_a_seat_do_not_prevent_bursts(config):
    runner, _ = generate(config, groups(np.random.default_rng(0), [40] * 400, [150]), blocks=2000, seats=128)
    assert runner.steps_in_bursts > 0.8 * runner.steps


def test_short_completions_do_not_hold_their_seats_through_long_bursts(config):
    requests = groups(np.random.default_rng(0), [40] * 400, [3, 6, 18])
    runner, _ = generate(config, requests, blocks=2000, seats=64)
    with_full_seats = sum(limit for _, limit in requests) / 64
    assert runner.steps < 1.3 * with_full_seats
