"""Builds what a job needs if the policy writes its own samples. Importing this imports vLLM."""

from collections.abc import Callable
from dataclasses import replace

from swift_rl.cluster.phases import Phases
from swift_rl.cluster.watchdog import Watchdog, paging
from swift_rl.cluster.world import World
from swift_rl.planning.forecast import Forecast
from swift_rl.planning.memory import MemoryPlan
from swift_rl.reporting import Reporter
from swift_rl.rollout import Engine
from swift_rl.rollout.colocation import Colocation
from swift_rl.rollout.generator import Generator
from swift_rl.rollout.remote.generator import Remote
from swift_rl.rollout.remote.servers import Needs, Servers
from swift_rl.run.engines import has_videos, settings_to_agree_on, vllm_settings
from swift_rl.run.inputs import AroundUserCode
from swift_rl.run.job import Job
from swift_rl.trainers.datasets import Dataset
from swift_rl.trainers.distillation import Mixture
from swift_rl.trainers.policy import Policy
from swift_rl.trainers.rollouts import Rollouts
from swift_rl.trainers.sampler import Sampler
from swift_rl.trainers.source import Source
from swift_rl.trainers.stale_rollouts import StaleRollouts
from swift_rl.trainers.verification import Verifier


class Sampling:
    """Starts the engine, or attaches to the servers. That comes before the trainer is loaded, and `source` after."""

    def __init__(
        self, job: Job, forecast: Forecast, world: World, watchdog: Watchdog, stop_requested: Callable[[], bool]
    ) -> None:
        self._stop_requested = stop_requested
        self._job, self._plan, self._world = job, forecast.plan, world
        self._engines: Engine | Servers
        if job.config.generation.is_remote:
            with watchdog.phase("attaching to the servers"):
                self._engines = _attach_servers(job, forecast, world, watchdog, stop_requested)
        else:
            with watchdog.phase("starting the engine", gauge=paging):
                self._engines = _start_engine(job, forecast, watchdog)
                self._engines.sleep(self._plan.sleep_level)
        self.banned_token_ids = self._engines.banned_token_ids or []

    def source(
        self,
        policy: Policy,
        phases: Phases,
        reporter: Reporter | None,
        dataset: Dataset | None,
        user_code: AroundUserCode,
    ) -> Source:
        """`dataset` is the one to take turns with."""
        job, world, generator = self._job, self._world, self._generator(policy, phases, self._plan)
        config, inputs = job.config, job.inputs
        sampler = Sampler(
            config=config,
            world=world,
            template=inputs.template,
            generator=generator,
            verifier=Verifier(config, world, policy, generator),
            scorer=inputs.scorer,
            phases=phases,
            user_code=user_code,
            stop_requested=self._stop_requested,
            total_steps=job.total_steps,
            needs_logprobs=policy.objective.needs_engine_logprobs,
            scheduling=inputs.scheduling,
        )
        prompts = job.bare_prompts(inputs.rows.train) if dataset else job.prompts
        validation = job.bare_prompts(inputs.rows.validation) if inputs.rows.validation else None
        if config.generation.max_staleness or job.progress.unfinished.total:
            return StaleRollouts(config, prompts, validation, sampler, policy, reporter, job.progress.unfinished)
        rollouts = Rollouts(config, prompts, validation, sampler, policy, reporter)
        return Mixture(config, rollouts, dataset) if config.objective == "gkd" else rollouts

    def _generator(self, policy: Policy, phases: Phases, plan: MemoryPlan) -> Generator:
        guard = self._job.config.guard
        if isinstance(self._engines, Servers):
            return Remote(self._engines, policy.backend, guard, phases, self._world)
        colocation = Colocation(self._engines, policy.backend, plan, phases, self._world)
        if guard.verify_weights:
            colocation.prove_sleep()
        return colocation


def _attach_servers(
    job: Job, forecast: Forecast, world: World, watchdog: Watchdog, stop_requested: Callable[[], bool]
) -> Servers:
    stop_token_ids = job.inputs.template.stop_token_ids(job.config.guard.stop_on_template_tokens)
    needs = Needs(
        settings_to_agree_on(job.config, job.architecture, job.dtype), forecast.context, sorted(stop_token_ids)
    )
    return Servers(job.config, needs, world, watchdog.beat, stop_requested)


def _start_engine(job: Job, forecast: Forecast, watchdog: Watchdog) -> Engine:
    sampling = job.config.sampling
    vllm = replace(
        vllm_settings(job.config, job.architecture, job.weights, with_videos=has_videos(job.inputs.rows)),
        sleep_level=forecast.plan.sleep_level,
        vllm_max_model_len=forecast.context,
        vllm_max_num_seqs=forecast.sequences,
    )
    return Engine(
        job.inputs.model_dir,
        vllm,
        job.config.guard,
        dtype=job.dtype,
        seed=job.config.trainer.seed,
        load_weights=False,
        kv_cache_bytes=forecast.plan.kv_cache_bytes,
        template=job.inputs.template,
        progress=watchdog.beat,
        policy_temperature=sampling.temperature if sampling.reshapes_policy else None,
        keep_paused_kv_cache=job.config.generation.keep_paused_kv_cache,
    )
