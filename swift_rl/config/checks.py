"""What can be known to be wrong before any model loads."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from swift_rl.config.backends import backend_problems, zero_stage
from swift_rl.config.findings import refuse
from swift_rl.config.reward_models import is_endpoint
from swift_rl.config.sections import Config
from swift_rl.config.server import KEY_VARIABLE, is_loopback
from swift_rl.config.sources import HUB_ID, exists, parse_source
from swift_rl.errors import UsageError

_NO_REWARD = "--reward_funcs is required, or --reward_model: a built-in reward, a plugin's, or a model"
_FILE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".txt", ".parquet", ".arrow", ".gz", ".safetensors")


def check_launch(config: Config, world_size: int) -> None:
    """Raise `UsageError` unless `config` can run on `world_size` ranks. Opens no model, dataset or connection."""
    refuse([*config.unsupported, *launch_problems(config, world_size)])


def check_batch(config: Config, world_size: int) -> None:
    refuse([*_rank_problems(config, world_size), *_batch_problems(config)])


def launch_problems(config: Config, world_size: int | None) -> Iterator[str]:
    """`world_size` is None if it is not known."""
    yield from _objective_problems(config)
    yield from backend_problems(config)
    yield from _combination_problems(config)
    if world_size:
        yield from _rank_problems(config, world_size)
    yield from _batch_problems(config)
    yield from _input_problems(config)
    yield from _dataset_problems(config)
    yield from _adapter_problems(config)
    yield from _output_problems(config.checkpoint.output_dir)


def server_problems(config: Config) -> Iterator[str]:
    yield from _input_problems(config)
    if not (is_loopback(config.serving.host) or config.generation.key):
        yield (
            f"--host {config.serving.host} lets other machines in, so it needs a key: "
            f"set {KEY_VARIABLE} or --api_key, here and for the trainer"
        )


def evaluation_problems(config: Config, world_size: int) -> Iterator[str]:
    flags = config.eval_command
    if not (config.data.dataset or config.data.val_dataset):
        yield "--val_dataset or --dataset is required: a file, a folder or a hub id"
    if not (config.reward.reward_funcs or config.reward.reward_model):
        yield _NO_REWARD
    if flags.checkpoint and flags.completions:
        yield "--completions scores what was saved, and takes no --checkpoint"
    if flags.checkpoint and not exists(f"{flags.checkpoint}/"):
        yield f"--checkpoint {flags.checkpoint!r}: no such folder"
    if flags.completions and not exists(flags.completions):
        yield f"--completions {flags.completions!r}: no such file"
    if world_size % (engine := config.vllm.vllm_tensor_parallel_size) and not flags.completions:
        yield f"--vllm_tensor_parallel_size {engine} must divide the number of ranks, {world_size} (NPROC_PER_NODE)"
    yield from _input_problems(config)
    yield from _dataset_problems(config)


def _objective_problems(config: Config) -> Iterator[str]:
    kind, loss, teacher = config.objective, config.grpo, config.teacher
    if config.conversation.loss_scale == "all" and kind != "sft":
        yield "--loss_scale all is for sft alone"
    if config.template.truncation_strategy == "right" and config.rolls_out:
        yield "--truncation_strategy right would cut off the end of a prompt; give left or delete"
    if kind in ("dpo", "kto") and not loss.beta:
        yield f"--beta must be above 0 for {kind}"
    if config.preference.label_smoothing and loss.loss_type != "sigmoid":
        yield "--label_smoothing needs --loss_type sigmoid"
    if kind == "kto" and config.batch.global_batch_size < 2:
        yield "--global_batch_size must be at least 2 for kto, whose rows borrow each other's replies"
    if kind == "gkd" and loss.beta > 1:
        yield "--beta must be at most 1 for gkd"
    if kind == "gkd" and not teacher.enabled:
        yield "--rlhf_type gkd needs --teacher_model, --teacher_model_server or --self_distill"
    if kind == "gkd" and teacher.teacher_model_server and not teacher.gkd_logits_topk:
        yield "--teacher_model_server needs --gkd_logits_topk, since a server sends only its likeliest tokens"
    if kind == "gkd" and teacher.self_distill and zero_stage(config) == 3:
        yield "--rlhf_type gkd needs a teacher of its own under ZeRO-3, where no rank has the student's whole weights"
    if kind == "gkd" and config.generation.max_staleness:
        yield "--max_staleness and --async_generate are for grpo, whose loss corrects for stale samples"
    if kind != "grpo" or not teacher.enabled:
        return
    if loss.skip_solved_prompts:
        yield "--skip_solved_prompts is for runs without a teacher, which teaches on any prompt"
    if loss.loss_type in ("real", "fipo") or loss.off_policy_sequence_mask_delta is not None:
        yield "--loss_type real and fipo, and --off_policy_sequence_mask_delta, cannot take a teacher's advantages"
    if not config.reward.reward_weights and (loss.dynamic_sample or loss.scale_rewards == "gdpo" or loss.kl_in_reward):
        yield "--dynamic_sample, --scale_rewards gdpo and --kl_in_reward need --reward_funcs or --reward_model"


def _rank_problems(config: Config, world_size: int) -> Iterator[str]:
    replica, engine = config.parallel.ranks_per_replica, config.vllm.vllm_tensor_parallel_size
    step, micro = config.batch.global_batch_size, config.batch.micro_batch_size
    ranks = f"the number of ranks, {world_size} (NPROC_PER_NODE x NNODES)"

    if world_size % replica:
        yield f"the tensor x pipeline x context parallel size, {replica}, must divide {ranks}"
    elif step % (micro * (world_size // replica)):
        yield (
            f"--global_batch_size {step} must be a multiple of --micro_batch_size {micro} x "
            f"the data-parallel size {world_size // replica}"
        )
    experts = config.parallel.expert_model_parallel_size
    if experts > 1 and world_size % (size := experts * config.parallel.pipeline_model_parallel_size):
        yield f"the expert x pipeline parallel size, {size}, must divide {ranks}"
    if world_size % engine:
        yield f"--vllm_tensor_parallel_size {engine} must divide {ranks}"


def _batch_problems(config: Config) -> Iterator[str]:
    batch, group = config.batch, config.batch.num_generations
    step, rollout = batch.global_batch_size, batch.generation_batch_size
    if group < 2 and config.objective == "grpo" and not config.teacher.enabled:
        yield "--num_generations must be at least 2, since a completion is compared with its group"
    if rollout % step:
        yield f"--generation_batch_size {rollout} must be a multiple of --global_batch_size {step}"
    elif rollout != step * batch.steps_per_generation:
        yield (
            f"--generation_batch_size {rollout} is not --global_batch_size {step} x "
            f"--steps_per_generation {batch.steps_per_generation}; give only one of the two generation flags"
        )
    elif rollout % group:
        yield (
            f"--num_generations {group} must divide the {rollout} completions of a rollout "
            f"(--global_batch_size {step} x --steps_per_generation {batch.steps_per_generation})"
        )
    elif config.grpo.loss_type == "real" and step % group:
        yield (
            f"--loss_type real needs whole groups in each step: --num_generations {group} must divide "
            f"--global_batch_size {step}"
        )


def _combination_problems(config: Config) -> Iterator[str]:
    optimizer, reward = config.optimizer, config.reward
    if not config.data.dataset:
        yield "--dataset is required: a file, a folder or a hub id"
    if config.objective == "grpo" and not (reward.reward_funcs or reward.reward_model or config.teacher.enabled):
        asks_no_server = config.generation.is_remote and config.dry_run.dry_run
        yield _NO_REWARD + ". A dry run needs a server's environment named here too" * asks_no_server
    if reward.reward_model_max_length and all(map(is_endpoint, reward.reward_model)):
        yield "--reward_model_max_length needs a folder or a hub id in --reward_model"
    yield from config.judge.unused(reward.reward_model, reward.reward_model_plugin)
    if config.generation.max_staleness and config.conversation.enabled:
        yield "--max_staleness and --async_generate need rollouts of one turn: an environment cannot be paused or saved"
    if config.generation.max_staleness and config.trainer.router_replay_mode == "R2":
        yield "--router_replay_mode R2 needs the weights that wrote a sample, which --max_staleness gives up; use R3"
    if config.sampling.temperature == 0:
        yield "--temperature must be above 0 to train, or a group's completions would all be the same"
    if config.checkpoint.rollbacks and config.checkpoint.no_save_optim:
        yield "--rollbacks needs the optimizer's state in its checkpoints; leave out --no_save_optim"
    for name in ("min_lr", "lr_warmup_init"):
        if getattr(optimizer, name) > optimizer.lr:
            yield f"--{name} {getattr(optimizer, name)} must not be above --lr {optimizer.lr}"
    if optimizer.lr_decay_style == "WSD" and optimizer.lr_wsd_decay_iters is None:
        yield "--lr_decay_style WSD needs --lr_wsd_decay_iters"
    for kind, size in optimizer.moment_bytes.items():
        if size < 4 and not optimizer.use_precision_aware_optimizer:
            yield f"--{kind}_dtype needs --use_precision_aware_optimizer true"
    for name in ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"):
        if getattr(config.parallel, name) and config.parallel.pipeline_model_parallel_size == 1:
            yield f"--{name} needs a --pipeline_model_parallel_size above 1"
    if "soft_overlong" in reward.reward_funcs and not 0 < (reward.soft_cache_length or 0) < reward.soft_max_length:
        yield (f"the soft_overlong reward needs a --soft_cache_length below --soft_max_length {reward.soft_max_length}")


def _input_problems(config: Config) -> Iterator[str]:
    reward_models = [("--reward_model", model) for model in config.reward.reward_model if not is_endpoint(model)]
    others = [("--ref_model", config.model.ref_model), ("--teacher_model", config.teacher.teacher_model)]
    for flag, model in (("--model", config.model.model), *others, *reward_models):
        if not model:
            continue
        if not exists(model) and not _looks_like_hub_id(model):
            yield f"{flag} {model!r}: no such folder"
        elif exists(model) and not exists(f"{model}/config.json"):
            if exists(f"{model}/adapter_config.json"):
                yield f"{flag} {model!r} is an adapter: give its merged folder, or use --adapters"
            else:
                yield f"{flag} {model!r} is not a model's folder: it holds no config.json"

    for name, paths in (
        ("external_plugins", config.reward.external_plugins),
        ("custom_dataset_info", config.data.custom_dataset_info),
    ):
        for path in paths:
            if not os.path.isfile(path):  # noqa: PTH113  (Path raises on an over-long name)
                yield f"--{name} {path!r}: no such file"

    resume = config.checkpoint.resume_from_checkpoint
    checkpoints = {
        "--mcore_model": config.checkpoint.mcore_model,
        "--resume_from_checkpoint": None if resume == "auto" else resume,
    }
    for flag, folder in checkpoints.items():
        if folder is not None and not exists(f"{folder}/"):
            yield f"{flag} {folder!r}: no such folder"


def _dataset_problems(config: Config) -> Iterator[str]:
    may_be_registered = config.reward.external_plugins or config.data.custom_dataset_info
    for flag, texts in (("--dataset", config.data.dataset), ("--val_dataset", config.data.val_dataset)):
        for text in texts:
            try:
                source = parse_source(text)
            except UsageError as error:
                yield str(error)
                continue
            is_name = not _looks_like_path(source.path) if may_be_registered else _looks_like_hub_id(source.path)
            if not (source.hub or is_name or exists(source.path)):
                yield f"{flag} {source.path!r}: no such file or folder"


def _adapter_problems(config: Config) -> Iterator[str]:
    lora, checkpoint = config.lora, config.checkpoint
    if lora.ref_adapters and (config.model.ref_model or not lora.enabled):
        yield "--ref_adapters needs --tuner_type lora, and cannot be combined with --ref_model"
    if lora.adapters and checkpoint.mcore_model:
        yield "--adapters cannot be combined with --mcore_model; name the adapter's base with --model"
    for flag, folders in (("--adapters", lora.adapters), ("--ref_adapters", lora.ref_adapters)):
        if len(folders) > 1:
            yield f"{flag} takes one folder, not {len(folders)}"
        elif folders and not exists(f"{folders[0]}/adapter_config.json"):
            yield f"{flag} {folders[0]!r} is not an adapter's folder: it holds no adapter_config.json"


def _looks_like_hub_id(text: str) -> bool:
    return bool(HUB_ID.fullmatch(text)) and not _looks_like_path(text)


def _looks_like_path(text: str) -> bool:
    return text.startswith(("/", "./", "../", "~")) or text.lower().endswith(("/", *_FILE_SUFFIXES))


def _output_problems(output_dir: str) -> Iterator[str]:
    folder = Path(output_dir).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        # Permission bits say little to root, or about a read-only mount.
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        yield f"--output_dir {output_dir!r}: cannot write in {str(nearest)!r}: {error.strerror}"
