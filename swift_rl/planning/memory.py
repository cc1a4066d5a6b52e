"""What a GPU holds in each phase of a step, and the fastest settings with which that fits. Arithmetic only."""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from swift_rl.backends.packing import PackBudget
from swift_rl.config import Config
from swift_rl.planning.footprint import GIB, LOGIT_CHUNK_BYTES, Footprint

_RUNTIME_BYTES = 2 * GIB
"""CUDA graphs and libraries' workspaces."""
# A plan keeps two margins beyond the estimate: one beside the engine, and one in the activations.
_LEAST_WORKSPACE_BYTES = 3 * GIB
_USABLE_SHARE = 0.92
_FULL_SPEED_TOKENS = 8192
"""A pack of this size keeps a GPU nearly busy."""
_MOST_TOKENS = 16384
_FEWEST_TOKENS = 1024
_AMPLE_CACHE = 16
"""Times the engine's weights. Decoding then mostly reads the cache, so a larger batch is hardly faster."""
_KEPT_LOGITS_SHARE = 0.25
"""Of what is left beside a full pack."""
_CPU_PACK_TOKENS = 2048
_CPU_KV_CACHE_BYTES = 4 * GIB
_KV_BLOCK_SLACK = 64


@dataclass(frozen=True)
class MemoryPlan:
    sleep_level: int
    offload_model: bool
    offload_optimizer: bool
    kv_cache_bytes: int | None
    """None where --vllm_gpu_memory_utilization decides."""
    pack: PackBudget
    recompute_above: float
    """The most tokens whose activations fit; a longer pack is recomputed in the backward pass."""
    kept_logit_chunks: int = 1
    """As in `LogitOptions`."""


class Gpu(NamedTuple):
    """Bytes. Ours are what is free at the start, but vLLM takes its share of the total."""

    free: int
    total: int


@dataclass(frozen=True)
class Estimate:
    phases: dict[str, dict[str, int]]
    """The bytes of each item at each phase's peak. Every phase lists the same items."""
    available: int
    spare_kv: int
    """What the KV cache has beyond one sequence of full length. vLLM does not start if this is negative."""
    kv_is_measured: bool
    """vLLM sizes the cache by what it finds left of its share, which other processes on the GPU upset."""
    host: int
    """What a rank parks in the host's memory."""

    def peak(self, phase: str) -> int:
        return sum(self.phases[phase].values())

    @property
    def highest_peak(self) -> int:
        return max(map(self.peak, self.phases))

    @property
    def shortfall(self) -> int:
        """0 if the job fits."""
        return sum(max(0, self.peak(phase) - self.available) for phase in self.phases) + max(0, -self.spare_kv)

    @property
    def problems(self) -> list[str]:
        problems = [
            f"{phase} needs {self.peak(phase) / GIB:.1f} GiB of {self.available / GIB:.1f}"
            for phase in self.phases
            if self.peak(phase) > self.available
        ]
        if self.spare_kv < 0:
            lack = f"{-self.spare_kv / GIB:.1f} GiB"
            problems.append(f"--vllm_gpu_memory_utilization leaves the engine {lack} short of holding one sequence")
        return problems


def plan_memory(
    config: Config,
    size: Footprint,
    *,
    device_bytes: int | None,
    rollout_tokens: int,
    context_length: int,
    total_bytes: int | None = None,
) -> MemoryPlan:
    """`rollout_tokens` is what an engine holds if all completions reach the cap. `device_bytes` is what is free of the
    GPU's `total_bytes`, and None on a CPU."""
    flags, least_kv = config.vllm, _least_kv(size, context_length)
    most_kv = max(least_kv, rollout_tokens * size.kv_per_token)

    def plan(level: int, model: bool, optimizer: bool, kv: int | None, tokens: int, fitting: float) -> MemoryPlan:
        trainer = config.trainer
        pack = PackBudget(
            trainer.max_tokens_per_pack or tokens, trainer.share_prompts, size.shared_key_cost, size.sequence_cost
        )
        return MemoryPlan(level, model, optimizer, kv, pack, fitting)

    if device_bytes is None:
        kv = max(least_kv, min(most_kv, _CPU_KV_CACHE_BYTES))
        offload = bool(flags.offload_model), bool(flags.offload_optimizer)
        return plan(flags.sleep_level or 0, *offload, kv, _CPU_PACK_TOKENS, float("inf"))

    if config.colocates:
        size = replace(size, engine_workspace=max(2 * size.engine_workspace, _LEAST_WORKSPACE_BYTES))
    share = flags.vllm_gpu_memory_utilization

    def room(level: int, model: bool, optimizer: bool, kv: int, pack_tokens: int) -> dict[str, int]:
        activations = math.ceil(pack_tokens * size.activations_per_token / _USABLE_SHARE)
        phases = _holdings(config, size, level, model, optimizer, kv, activations)
        return {phase: device_bytes - sum(items.values()) for phase, items in phases.items()}

    # Fastest first. If none fits, the last and thriftiest is still worth a try.
    choices = product(
        _choices(flags.sleep_level, (0, 2)),
        _choices(flags.offload_model, (False, True)),
        _choices(flags.offload_optimizer, (False, True)),
    )
    for level, model, optimizer in choices if config.rolls_out else [(0, False, False)]:
        left = room(level, model, optimizer, 0, _FULL_SPEED_TOKENS)
        kv_room = left["rollout"] if level else min(left.values())
        kv = _kv_of_share(size, share, total_bytes or device_bytes) if share else max(least_kv, min(most_kv, kv_room))
        # Few completions reach the cap, so half of the worst case seldom makes a request wait.
        if left["sync"] >= 0 and kv <= kv_room and (share or kv >= most_kv / 2):
            break
    if not (level or share):  # Beyond that half, an ample cache gains less than larger packs do.
        left = room(level, model, optimizer, 0, config.trainer.max_tokens_per_pack or _MOST_TOKENS)
        kv = min(kv, max(left["training"], most_kv // 2, _AMPLE_CACHE * size.engine_weights, least_kv))
    fitting = int(_USABLE_SHARE * room(level, model, optimizer, kv, 0)["training"] / size.activations_per_token)
    tokens = min(max(fitting, _FEWEST_TOKENS), _MOST_TOKENS)
    return _with_kept_logits(plan(level, model, optimizer, None if share else kv, tokens, fitting), size)


def _with_kept_logits(plan: MemoryPlan, size: Footprint) -> MemoryPlan:
    """They save a few percent of training, so they get only memory that nothing else wants."""
    spare = _KEPT_LOGITS_SHARE * (plan.recompute_above - plan.pack.tokens) * size.activations_per_token
    further = max(0, int(min(spare, plan.pack.tokens * size.logits_per_token) // LOGIT_CHUNK_BYTES))
    fitting = plan.recompute_above - math.ceil(further * LOGIT_CHUNK_BYTES / size.activations_per_token)
    return replace(plan, recompute_above=fitting, kept_logit_chunks=1 + further)


def estimate_memory(
    config: Config, size: Footprint, plan: MemoryPlan, gpu: Gpu, *, packs: tuple[int, int], context_length: int
) -> Estimate:
    """`packs` is the fewest and the most tokens that a pack can have."""
    smallest, largest = packs
    kept = int(min(largest, plan.recompute_above)) if smallest <= plan.recompute_above else 0
    recomputed = largest if largest > plan.recompute_above else 0
    activations = max(kept * size.flagged_per_token, recomputed * size.recomputed_per_token)
    logits = min(plan.kept_logit_chunks * LOGIT_CHUNK_BYTES, largest * size.logits_per_token)
    activations += max(0, logits - LOGIT_CHUNK_BYTES)  # The first chunk counts as the output layer's.
    kv = plan.kv_cache_bytes or _kv_of_share(size, config.vllm.vllm_gpu_memory_utilization or 0, gpu.total)
    least_kv = _least_kv(size, context_length)
    host = size.weights * plan.offload_model + size.optimizer * plan.offload_optimizer + size.host_optimizer
    host += size.teacher * config.teacher.offload_teacher_model
    phases = _holdings(
        config, size, plan.sleep_level, plan.offload_model, plan.offload_optimizer, max(kv, 0), activations
    )
    if not config.rolls_out:  # A save still gathers the weights, as a sync does.
        del phases["rollout"]
        phases["saving"] = phases.pop("sync")
    return Estimate(
        phases,
        available=gpu.free,
        spare_kv=kv - least_kv,
        kv_is_measured=plan.kv_cache_bytes is None,
        host=host + 2 * size.engine_weights * (plan.sleep_level == 1),  # PyTorch may round vLLM's copy up to that.
    )


def _holdings(
    config: Config, size: Footprint, level: int, offload_model: bool, offload_optimizer: bool, kv: int, activations: int
) -> dict[str, dict[str, int]]:
    """What `Colocation.turn` leaves on the GPU in each phase."""
    phases = ("rollout", "sync", "training", *(["reward"] if size.reward_models else []))
    parks_teacher = bool(size.teacher and config.teacher.offload_teacher_model)
    phases += ("teaching",) * parks_teacher
    trainers_turn = ("training", "reward", "teaching")
    with_weights = ("sync", *trainers_turn) if offload_model else phases
    awake = ("rollout",) if level else phases
    items = {
        "weights": (size.weights - size.reference, with_weights),
        "reference model": (size.reference, with_weights),
        "teacher": (size.teacher, ("teaching",) if parks_teacher else phases),
        "teacher's outputs": (size.teacher_outputs, phases),
        "gradients": (size.gradients, trainers_turn if level or offload_model else phases),
        "optimizer state": (size.optimizer, trainers_turn if offload_optimizer else phases),
        "activations": (activations, ("training",)),
        "output layer": (size.output_layer, ("training", "teaching")),
        "reward models": (size.reward_models, ("reward",)),
        "tensors in transit": (size.in_transit, ("sync",)),
        "engine weights": (size.engine_weights, ("sync", *awake)),
        "KV cache": (kv, awake),
        "engine workspace": (size.engine_workspace, awake),
        "CUDA": (_RUNTIME_BYTES, phases),
        "NCCL": (size.communicators, phases),
    }
    holdings = {phase: {name: amount * (phase in held) for name, (amount, held) in items.items()} for phase in phases}
    if size.whole_weights:
        loading = {"weights": size.whole_weights, "reference model": size.reference}
        loading |= {name: items[name][0] for name in ("CUDA", "NCCL")}
        engine = {} if level else {name: items[name][0] for name in ("engine weights", "KV cache")}
        holdings = {"start-up": dict.fromkeys(items, 0) | loading | engine} | holdings
    return holdings


def _least_kv(size: Footprint, context_length: int) -> int:
    return (max(context_length, size.least_tokens) + size.state_tokens + _KV_BLOCK_SLACK) * size.kv_per_token


def _kv_of_share(size: Footprint, share: float, total_bytes: int) -> int:
    return int(share * total_bytes) - size.engine_weights - size.engine_workspace


def _choices[T](given: T | None, fastest_first: tuple[T, ...]) -> tuple[T, ...]:
    return fastest_first if given is None else (given,)
