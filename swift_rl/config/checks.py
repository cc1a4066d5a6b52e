"""What can be known to be wrong before any model loads."""

import os
import tempfile
from pathlib import Path

from swift_rl.config.backends import check_backend
from swift_rl.config.reward_models import is_endpoint
from swift_rl.config.sections import Config
from swift_rl.config.sources import HUB_ID, exists, parse_source
from swift_rl.errors import UsageError

_FILE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".txt", ".parquet", ".arrow", ".gz", ".safetensors")


def check_launch(config: Config, world_size: int) -> None:
    """Raise `UsageError` unless `config` can run on `world_size` ranks. Opens no model, dataset or connection."""
    check_supported(config)
    check_backend(config)
    _check_combinations(config)
    check_batch(config, world_size)
    _check_inputs(config)
    _check_adapters(config)
    _check_output(config.checkpoint.output_dir)


def check_supported(config: Config) -> None:
    if config.trainer.rlhf_type != "grpo":
        raise UsageError(f"--rlhf_type {config.trainer.rlhf_type}: only grpo is supported")
    if config.unsupported:
        raise UsageError(config.unsupported[0])


def check_batch(config: Config, world_size: int) -> None:
    batch, group = config.batch, config.batch.num_generations
    replica, engine = config.parallel.ranks_per_replica, config.vllm.vllm_tensor_parallel_size
    step, rollout = batch.global_batch_size, batch.generation_batch_size
    ranks = f"the number of ranks, {world_size} (NPROC_PER_NODE x NNODES)"

    if world_size % replica:
        raise UsageError(f"the tensor x pipeline x context parallel size, {replica}, must divide {ranks}")
    if world_size % (size := config.parallel.expert_model_parallel_size * config.parallel.pipeline_model_parallel_size):
        raise UsageError(f"the expert x pipeline parallel size, {size}, must divide {ranks}")
    if world_size % engine:
        raise UsageError(f"--vllm_tensor_parallel_size {engine} must divide {ranks}")
    if group < 2:
        raise UsageError("--num_generations must be at least 2, since a completion is compared with its group")
    if rollout % step:
        raise UsageError(f"--generation_batch_size {rollout} must be a multiple of --global_batch_size {step}")
    if rollout != step * batch.steps_per_generation:
        raise UsageError(
            f"--generation_batch_size {rollout} is not --global_batch_size {step} x "
            f"--steps_per_generation {batch.steps_per_generation}; give only one of the two generation flags"
        )
    if rollout % group:
        raise UsageError(
            f"--num_generations {group} must divide the {rollout} completions of a rollout "
            f"(--global_batch_size {step} x --steps_per_generation {batch.steps_per_generation})"
        )
    if step % (batch.micro_batch_size * (world_size // replica)):
        raise UsageError(
            f"--global_batch_size {step} must be a multiple of --micro_batch_size {batch.micro_batch_size} x "
            f"the data-parallel size {world_size // replica}"
        )
    if config.grpo.loss_type == "real" and step % group:
        raise UsageError(
            f"--loss_type real needs whole groups in each step: --num_generations {group} must divide "
            f"--global_batch_size {step}"
        )


def _check_combinations(config: Config) -> None:
    optimizer, reward = config.optimizer, config.reward
    if not config.data.dataset:
        raise UsageError("--dataset is required: a file, a folder or a hub id")
    if not (reward.reward_funcs or reward.reward_model):
        raise UsageError("--reward_funcs is required, or --reward_model: a built-in reward, a plugin's, or a model")
    if reward.reward_model_max_length and all(map(is_endpoint, reward.reward_model)):
        raise UsageError("--reward_model_max_length needs a folder or a hub id in --reward_model")
    config.judge.check_used(reward.reward_model, reward.reward_model_plugin)
    if config.sampling.temperature == 0:
        raise UsageError("--temperature must be above 0 to train, or a group's completions would all be the same")
    for name in ("min_lr", "lr_warmup_init"):
        if getattr(optimizer, name) > optimizer.lr:
            raise UsageError(f"--{name} {getattr(optimizer, name)} must not be above --lr {optimizer.lr}")
    if optimizer.lr_decay_style == "WSD" and optimizer.lr_wsd_decay_iters is None:
        raise UsageError("--lr_decay_style WSD needs --lr_wsd_decay_iters")
    for kind, size in optimizer.moment_bytes.items():
        if size < 4 and not optimizer.use_precision_aware_optimizer:
            raise UsageError(f"--{kind}_dtype needs --use_precision_aware_optimizer true")
    for name in ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"):
        if getattr(config.parallel, name) and config.parallel.pipeline_model_parallel_size == 1:
            raise UsageError(f"--{name} needs a --pipeline_model_parallel_size above 1")
    if "soft_overlong" in reward.reward_funcs and not 0 < (reward.soft_cache_length or 0) < reward.soft_max_length:
        raise UsageError(
            f"the soft_overlong reward needs a --soft_cache_length below --soft_max_length {reward.soft_max_length}"
        )


def _check_inputs(config: Config) -> None:
    reward_models = [("--reward_model", model) for model in config.reward.reward_model if not is_endpoint(model)]
    for flag, model in (("--model", config.model.model), ("--ref_model", config.model.ref_model), *reward_models):
        if model is None:
            continue
        if not exists(model) and not _looks_like_hub_id(model):
            raise UsageError(f"{flag} {model!r}: no such folder")
        if exists(model) and not exists(f"{model}/config.json"):
            if exists(f"{model}/adapter_config.json"):
                raise UsageError(f"{flag} {model!r} is an adapter: give its merged folder, or use --adapters")
            raise UsageError(f"{flag} {model!r} is not a model's folder: it holds no config.json")

    for flag, texts in (("--dataset", config.data.dataset), ("--val_dataset", config.data.val_dataset)):
        for source in map(parse_source, texts):
            if not (source.hub or exists(source.path) or _looks_like_hub_id(source.path)):
                raise UsageError(f"{flag} {source.path!r}: no such file or folder")

    for plugin in config.reward.external_plugins:
        if not os.path.isfile(plugin):  # noqa: PTH113  (Path raises on an over-long name)
            raise UsageError(f"--external_plugins {plugin!r}: no such file")

    resume = config.checkpoint.resume_from_checkpoint
    checkpoints = {
        "--mcore_model": config.checkpoint.mcore_model,
        "--resume_from_checkpoint": None if resume == "auto" else resume,
    }
    for flag, folder in checkpoints.items():
        if folder is not None and not exists(f"{folder}/"):
            raise UsageError(f"{flag} {folder!r}: no such folder")


def _check_adapters(config: Config) -> None:
    lora, checkpoint = config.lora, config.checkpoint
    if lora.ref_adapters and (config.model.ref_model or not lora.enabled):
        raise UsageError("--ref_adapters needs --tuner_type lora, and cannot be combined with --ref_model")
    if lora.adapters and checkpoint.mcore_model:
        raise UsageError("--adapters cannot be combined with --mcore_model; name the adapter's base with --model")
    for flag, folders in (("--adapters", lora.adapters), ("--ref_adapters", lora.ref_adapters)):
        if len(folders) > 1:
            raise UsageError(f"{flag} takes one folder, not {len(folders)}")
        if folders and not exists(f"{folders[0]}/adapter_config.json"):
            raise UsageError(f"{flag} {folders[0]!r} is not an adapter's folder: it holds no adapter_config.json")


def _looks_like_hub_id(text: str) -> bool:
    return bool(HUB_ID.fullmatch(text)) and not text.lower().endswith(_FILE_SUFFIXES)


def _check_output(output_dir: str) -> None:
    folder = Path(output_dir).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        # Permission bits say little to root, or about a read-only mount.
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UsageError(f"--output_dir {output_dir!r}: cannot write in {str(nearest)!r}: {error.strerror}") from error
