"""Builds the trainer and the loop for a job."""

import logging
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TextIO

import torch

from swift_rl.backends.backend import Backend
from swift_rl.backends.layout import trainer_groups
from swift_rl.backends.megatron import MegatronBackend
from swift_rl.backends.megatron.groups import create_groups, own_groups
from swift_rl.backends.transformers import TransformersBackend
from swift_rl.checkpoints.checkpointer import Checkpointer
from swift_rl.checkpoints.folder import Checkpoint
from swift_rl.checkpoints.optimizer_state import load_state
from swift_rl.checkpoints.pending import read_pending
from swift_rl.checkpoints.progress import Progress
from swift_rl.checkpoints.run_folder import RunFolder
from swift_rl.checkpoints.serving import model_files, serving_advice
from swift_rl.checkpoints.unfinished import read_unfinished
from swift_rl.cluster.phases import ROLLOUT_PHASES, Phases
from swift_rl.cluster.watchdog import Watchdog, paging
from swift_rl.cluster.world import World
from swift_rl.config import Config
from swift_rl.kernels.compilation import after_each_compilation
from swift_rl.models import Architecture
from swift_rl.objectives.dpo import Dpo
from swift_rl.objectives.gkd import Gkd
from swift_rl.objectives.grpo import Grpo
from swift_rl.objectives.kto import Kto
from swift_rl.objectives.objective import Objective
from swift_rl.objectives.rm import Rm
from swift_rl.objectives.sft import Sft
from swift_rl.planning.forecast import Forecast
from swift_rl.planning.memory import MemoryPlan
from swift_rl.reporting import Reporter, capture_library_output, console_output
from swift_rl.rollout.remote.teacher import ServedTeacher
from swift_rl.run.job import Job
from swift_rl.trainers.datasets import Dataset
from swift_rl.trainers.loop import Loop
from swift_rl.trainers.policy import Policy
from swift_rl.trainers.recovery import Recovery
from swift_rl.trainers.source import Source

logger = logging.getLogger(__name__)


def connect_ranks(job: Job, world: World) -> None:
    """So that the trainer's communicators have their memory before what is free is measured."""
    names = trainer_groups(job.config, job.architecture, world.size)
    if isinstance(job.architecture, Architecture):
        create_groups(job.config, world)
    for name, group in own_groups(names).items():
        world.connect(group, all_to_all=name == "experts")
    if names and world.device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def assemble(
    job: Job,
    forecast: Forecast,
    world: World,
    watchdog: Watchdog,
    *,
    run_dir: Path,
    console: TextIO,
    stop_requested: Callable[[], bool],
) -> Loop:
    config, inputs, plan = job.config, job.inputs, forecast.plan
    on_gpu = world.device.type == "cuda"
    if on_gpu:
        after_each_compilation(watchdog.beat)
    if on_gpu and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # The host's tensors are small, and waking a thread pool for each costs milliseconds.

    files = model_files(config, inputs.model_dir, inputs.template, job.dtype) if world.is_main else {}
    if config.rolls_out and (advice := serving_advice(config, inputs.template)):
        logger.info("note: to serve the checkpoints as they are trained, pass %s", "; ".join(advice))

    device = torch.cuda.get_device_name() if on_gpu else "CPU"
    libraries = f"{'vLLM and ' * config.colocates}{job.architecture.library}"
    logger.info("Starting %s on %d x %s in %s", libraries, world.size, device, job.dtype)
    sampling = teacher = None
    if config.teacher.teacher_model_server:
        with watchdog.phase("waiting for the teacher"), world.failing_together():
            teacher = ServedTeacher(config, inputs.template.tokenizer, watchdog.beat)
    if config.rolls_out:
        from swift_rl.run.sampling import Sampling

        sampling = Sampling(job, forecast, world, watchdog, stop_requested)
    with watchdog.phase("loading the trainer", gauge=paging):
        backend = _load_backend(job, plan, world, sampling.banned_token_ids if sampling else [], watchdog)
        policy = Policy(config, _objective(job, forecast), backend, plan.pack, world, teacher)
        if inputs.resumed:
            _with_samples(job.progress, inputs.resumed, job, world)
            if not config.checkpoint.no_load_optim:
                load_state(policy.backend.optimizer, inputs.resumed, watchdog.beat)
        unused = {}
        if world.is_main and isinstance(job.architecture, Architecture):
            unused = job.architecture.unused_weights(job.weights)
        elif world.is_main and isinstance(policy.backend, TransformersBackend):
            unused = policy.backend.model.unused_weights(job.weights)
    phases = Phases(watchdog, (ROLLOUT_PHASES if sampling else ("train",)) + ("data",) * config.reads_replies)
    total_steps = job.total_steps
    resumed_folder = inputs.resumed.folder if inputs.resumed else None
    run_folder, reporter = RunFolder(run_dir), None
    if world.is_main:
        reporter = _start_reporter(job, run_folder, total_steps, console)
        watchdog.before_ending(reporter.end_with)
    dataset = None
    if config.reads_replies:
        validation = job.stream(inputs.rows.validation) if inputs.rows.validation else None
        dataset = Dataset(config, job.prompts, validation, policy, phases, world)
    source: Source | None = dataset
    if sampling:
        source = sampling.source(policy, phases, reporter, dataset, partial(console_output, console))
    assert source is not None
    provenance = asdict(job.provenance)
    checkpointer = Checkpointer(
        config, world, watchdog, policy.backend, inputs.model_dir, run_folder, provenance, resumed_folder, files, unused
    )

    def read_progress(checkpoint: Checkpoint) -> Progress:
        return _with_samples(Progress.read(checkpoint), checkpoint, job, world)

    return Loop(
        config=config,
        world=world,
        source=source,
        policy=policy,
        checkpointer=checkpointer,
        recovery=Recovery(config, source, policy, checkpointer, reporter, job.progress, read_progress),
        reporter=reporter,
        phases=phases,
        progress=job.progress,
        total_steps=total_steps,
        stop_requested=stop_requested,
    )


def _with_samples(progress: Progress, checkpoint: Checkpoint, job: Job, world: World) -> Progress:
    progress.pending = read_pending(checkpoint, world)
    for sample in progress.pending if job.config.generation.max_staleness else ():
        if sample.completion.logprobs is None:  # Saved without staleness, so its old policy wrote it.
            sample.completion = replace(sample.completion, logprobs=sample.old_logprobs)
    progress.unfinished = read_unfinished(checkpoint, world, job.prompts.again)
    return progress


def _objective(job: Job, forecast: Forecast) -> Objective:
    objectives: dict[str, Callable[[Config], Objective]] = {
        "grpo": partial(Grpo, reward_names=job.inputs.scorer.names),
        "gkd": Gkd,
        "sft": Sft,
        "dpo": Dpo,
        "kto": partial(Kto, max_length=forecast.context),
        "rm": Rm,
    }
    return objectives[job.config.objective](job.config)


def _start_reporter(job: Job, folder: RunFolder, total_steps: int, console: TextIO) -> Reporter:
    """It and rank 0's log follow the folder if that has to be made again."""
    folder.on_remade.append(lambda path: capture_library_output(path / "logs" / "rank0.log"))
    folder.keep()
    reporter = Reporter(
        job.config,
        folder.path,
        total_steps=total_steps,
        first_step=job.progress.step,
        console=console,
        before_writing=folder.keep,
    )
    folder.on_remade.append(reporter.reopen)
    return reporter


def _load_backend(job: Job, plan: MemoryPlan, world: World, banned_token_ids: list[int], watchdog: Watchdog) -> Backend:
    build: Callable[..., Backend]
    if isinstance(job.architecture, Architecture):
        build = partial(MegatronBackend, job.config, job.architecture, world, kept_logit_chunks=plan.kept_logit_chunks)
    else:
        build = partial(TransformersBackend, job.config, job.architecture, world, batch_tokens=plan.pack.tokens)
    return build(
        dtype=getattr(torch, job.dtype),
        weights=job.weights,
        reference_weights=job.reference,
        lora=job.lora,
        teacher=job.teacher,
        temperature=job.config.sampling.temperature,
        banned_token_ids=banned_token_ids,
        recompute_above=plan.recompute_above,
        progress=watchdog.beat,
    )
