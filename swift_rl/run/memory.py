"""The forecast in a real run: it sets the defaults, warns at the start, and explains running out of memory."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from swift_rl.backends.layout import trainer_groups
from swift_rl.cluster.launch import node_ranks
from swift_rl.cluster.watchdog import Watchdog
from swift_rl.cluster.world import World
from swift_rl.errors import SwiftRLError
from swift_rl.planning.footprint import GIB
from swift_rl.planning.forecast import Forecast, gpu_of_size
from swift_rl.planning.host_memory import HOST_REMEDY, host_problem, node_memory
from swift_rl.planning.memory import Estimate, Gpu
from swift_rl.planning.remedies import NO_REMEDY, Remedy, find_remedies
from swift_rl.run.job import Job

logger = logging.getLogger(__name__)

_CACHE_TOO_SMALL = ("no available memory for the cache blocks", "larger than the available kv cache memory")
_OUT_OF_MEMORY = ("out of memory", "_alloc_failed", "less than desired gpu memory utilization", *_CACHE_TOO_SMALL)
"""How PyTorch, CUDA's libraries and vLLM say it."""
_ESTIMATED_AS = {"starting the engine": "rollout", "rollout": "rollout", "sync": "sync"}
"""The watchdog's phases that are not the trainer's."""
_RELIEF = 0.1
"""The share of a phase's peak that a remedy must save, when the estimate has turned out too low."""


def plan_run(job: Job, world: World) -> Forecast:
    gpus = world.gather(Gpu(*torch.cuda.mem_get_info())) if world.device.type == "cuda" else []
    gpu = min(gpus, default=None)
    if gigabytes := job.config.dry_run.gpu_memory_gb:
        named = gpu_of_size(gigabytes)
        gpu = Gpu(min(gpu.free, named.free), gpu.total) if gpu else named
    forecast = job.forecast(world.size, gpu)
    if gpu in gpus:  # Otherwise --gpu_memory_gb has set the limit, and as in a dry run, all must fit within it.
        forecast = replace(forecast, connected=len(trainer_groups(job.config, job.architecture, world.size)))
    kv_bytes = forecast.plan.kv_cache_bytes
    logger.info(
        "Memory: %s%s%s",
        " ".join(f"--{name} {value}" for name, value in forecast.settings.items()),
        f", with a KV cache of {kv_bytes / GIB:.1f} GiB" if kv_bytes and gpu else "",
        f"; expecting up to {forecast.estimate.highest_peak / GIB:.1f} GiB of {gpu.free / GIB:.1f}" if gpu else "",
    )
    for note in forecast.notes if world.is_main else ():
        logger.info("note: %s", note)
    if gpu and world.is_main and forecast.estimate.shortfall:
        problems, advice = "; ".join(forecast.estimate.problems), _advice(find_remedies(forecast))
        logger.warning("By the estimate this run will not fit: %s. %s", problems, advice)
    if gpus and (problem := host_problem(forecast, node_ranks(), node_memory(job.config, is_node=True))):
        logger.warning("By the estimate %s. %s", problem, HOST_REMEDY)
    return forecast


@contextmanager
def out_of_memory_explained(forecast: Forecast, rank: int, watchdog: Watchdog) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if forecast.gpu is None or not (cause := _memory_error(error)):
            raise
        phase = watchdog.phase_name
        raise SwiftRLError(
            f"rank {rank} ran out of GPU memory in phase '{phase}': {cause}\n{_explain(forecast, phase, cause)}"
        ) from error


def _memory_error(error: BaseException | None) -> str | None:
    """The first line of the innermost error that is about memory. Others may have wrapped it."""
    if error is None:
        return None
    lines = (line for line in str(error).splitlines() if any(sign in line.lower() for sign in _OUT_OF_MEMORY))
    return _memory_error(error.__cause__) or next(lines, None)


def _explain(forecast: Forecast, watchdog_phase: str, cause: str) -> str:
    estimate = forecast.estimate
    if estimate.shortfall:
        return f"By the estimate, {'; '.join(estimate.problems)}. {_advice(find_remedies(forecast))}"
    if any(sign in cause.lower() for sign in _CACHE_TOO_SMALL):

        def cache_shortfall(other: Estimate) -> int:
            if estimate.kv_is_measured and not other.kv_is_measured:
                return other.shortfall  # vLLM takes a cache of a given size, however small, without measuring.
            return other.shortfall + max(0, estimate.spare_kv + GIB - other.spare_kv)

        return f"The engine needs more than was estimated. {_advice(find_remedies(forecast, cache_shortfall))}"

    is_reward = watchdog_phase.startswith("reward") and "reward" in estimate.phases
    phase = "reward" if is_reward else _ESTIMATED_AS.get(watchdog_phase, "training")
    goal = int(estimate.peak(phase) * (1 - _RELIEF))
    remedies = find_remedies(forecast, lambda other: other.shortfall + max(0, other.peak(phase) - goal))
    return (
        f"The estimate for {phase} was {estimate.peak(phase) / GIB:.1f} GiB of {estimate.available / GIB:.1f}, so it "
        f"is too low, or a plugin or another process took memory. {_advice(remedies)}"
    )


def _advice(remedies: list[Remedy]) -> str:
    if not remedies:
        return NO_REMEDY
    lines = (f"\n  {remedy} ({'; '.join(remedy.costs)})" for remedy in remedies)
    return "Try one of these, the least costly first:" + "".join(lines)
