"""From a command line to a `Config` in which every default is settled."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from swift_rl.config.arguments import Arguments, read_arguments
from swift_rl.config.conversations import add_gym_reward, conversation_remarks
from swift_rl.config.other_flags import OTHER_FLAGS, Treatment
from swift_rl.config.sections import OPTIONS, PATH_LISTS, PATHS, SECTIONS, Config
from swift_rl.config.values import BOOLEANS, names_a_file, read_text
from swift_rl.errors import UsageError

_LORA_LEARNING_RATE = 1e-4
_ADAPTER_SETTINGS = ("lora_rank", "lora_alpha", "use_rslora", "target_modules")

# Why a section may set aside a value that the user gave.
_OVERRULED = {
    "tuner_type": "an adapter is trained, because --adapters is given",
    "split_dataset_ratio": "no rows are held out, because --val_dataset is given",
    "scale_rewards": "advantages are not scaled under --loss_type real",
    "kl_in_reward": "the KL term stays in the loss under --scale_rewards gdpo",
    "sequence_parallel": "there is nothing to split without tensor parallelism",
    "recompute_method": "whole layers are computed again only under --recompute_granularity full",
    "recompute_num_layers": "whole layers are computed again only under --recompute_granularity full",
}


def parse_args(argv: Sequence[str]) -> Config:
    """Parse what follows `megatron rlhf`. Reads the files that hold settings, but prints and changes nothing."""
    arguments = read_arguments(argv)
    if refusals := _other_flag_lines(arguments, "refused"):
        raise UsageError(refusals[0])
    values = {name: value for name, value in arguments.values.items() if name in OPTIONS}
    if "rlhf_type" not in values:
        raise UsageError("--rlhf_type grpo is required (left out, it would mean dpo to ms-swift)")
    if values["rlhf_type"] != "grpo":
        values.pop("loss_type", None)  # Another algorithm's loss: `check_supported` has the better message.
    if values.get("loss_type") == "gspo":
        raise UsageError("--loss_type gspo: GSPO is --loss_type grpo with --importance_sampling_level sequence")

    _settle_paths(values)
    _settle_prompt_text(values)
    _settle_defaults(values, arguments)
    add_gym_reward(values)
    sections = _build_sections(values)
    final = {name: value for section in sections.values() for name, value in vars(section).items()}
    overruled = [(name, why) for name, why in _OVERRULED.items() if values.get(name) not in (None, final[name])]
    notices = (
        arguments.notices + _other_flag_lines(arguments, "accepted") + _merge([*overruled, *_remarks(values, final)])
    )
    return Config(
        **sections,
        notices=tuple(notices),
        unsupported=tuple(_other_flag_lines(arguments, "unsupported")),
        other_flags={name: flag.option.default for name, flag in OTHER_FLAGS.items() if flag.harmless}
        | {name: value for name, value in arguments.values.items() if name in OTHER_FLAGS},
        given=frozenset(arguments.values),
        env=arguments.env,
    )


def _build_sections(values: dict[str, Any]) -> dict[str, Any]:
    sections: dict[str, Any] = {}
    earlier: dict[str, Any] = {}
    for name, section in SECTIONS.items():
        followed = {option.name: earlier[option.follows] for option in section.options() if option.follows in earlier}
        given = {option.name: values[option.name] for option in section.options() if option.name in values}
        sections[name] = section(**followed | given)
        earlier |= vars(sections[name])
    return sections


def _settle_paths(values: dict[str, Any]) -> None:
    # No shell has expanded a `~` that comes from a config file or follows an `=`.
    expand = os.path.expanduser
    values |= {name: expand(values[name]) for name in PATHS if name in values}
    for name in PATH_LISTS:
        values[name] = tuple(map(expand, values.get(name, ())))
    if "model" not in values:
        values |= _model_of_checkpoint(values) | values
    values.setdefault("output_dir", f"megatron_output/{Path(os.path.normpath(Path.cwd() / values['model'])).name}")


def _model_of_checkpoint(values: dict[str, Any]) -> dict[str, str]:
    folders = [values.get("resume_from_checkpoint"), values.get("mcore_model"), *values["adapters"]]
    folder = next((folder for folder in folders if folder not in (None, "auto")), None)
    if folder is None:
        raise UsageError("--model is required: a folder or a hub id")
    path, context = f"{folder}/args.json", "--model is not given, so the checkpoint must name it"
    try:
        saved = json.loads(read_text(path, context))
    except json.JSONDecodeError as error:
        raise UsageError(f"{context}: {path!r} is not valid JSON: {error}") from error
    if not (isinstance(saved, dict) and saved.get("model") and isinstance(saved["model"], str)):
        raise UsageError(f"{context}: {path!r} names no model")
    return {name: saved[name] for name in ("model", "model_revision") if saved.get(name)}


def _settle_prompt_text(values: dict[str, Any]) -> None:
    for name in values.keys() & {"system", "response_prefix"}:
        from_file = name == "system" and names_a_file(values[name])
        values[name] = read_text(values[name], "--system") if from_file else values[name].replace(r"\n", "\n")


def _settle_defaults(values: dict[str, Any], arguments: Arguments) -> None:
    if "use_hf" not in values and (word := os.environ.get("USE_HF") or arguments.env.get("USE_HF")):
        if word.lower() not in BOOLEANS:
            raise UsageError(f"the USE_HF variable must be 1 or 0, not {word!r}")
        values["use_hf"] = BOOLEANS[word.lower()]
    if values.get("tuner_type") == "lora" or values["adapters"]:
        values.setdefault("lr", _LORA_LEARNING_RATE)
    # In 3.x, naming a project turned wandb on, and loading a checkpoint continued its run.
    if "wandb_project" in values:
        values.setdefault("report_to", ("tensorboard", "wandb"))
    if arguments.spellings.get("mcore_model") == "load":
        values.setdefault("finetune", False)


def _remarks(given: dict[str, Any], final: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Flags that work, but here not as the user is likely to expect."""
    yield from conversation_remarks(final)
    if "micro_batch_size" in given:
        yield "micro_batch_size", "--max_tokens_per_pack sizes each pass instead; the gradient is the same"
    for name in (name for name in _ADAPTER_SETTINGS if final[name] != OPTIONS[name].default):
        if final["tuner_type"] == "full":
            yield name, "not used: the weights themselves are trained, without --tuner_type lora"
        elif final["adapters"]:
            yield name, "not used: --adapters brings its own settings"
    if final["tuner_type"] == "lora" and final["freeze_parameters"]:
        yield "freeze_parameters", "not used: under LoRA, --target_modules decides what is trained"
    if final["train_iters"] and final["num_train_epochs"]:
        for name in ("train_iters", "num_train_epochs"):
            yield name, "the run ends at whichever comes first"
    if final["lr_warmup_iters"] and final["lr_warmup_fraction"] is not None:
        yield "lr_warmup_iters", "--lr_warmup_fraction sets the warm-up instead"
    if final["loss_type"] == "cispo" and final["epsilon_high"] < 1:
        yield "epsilon_high", f"cispo caps the ratio at {final['epsilon_high']}, not at 1 plus that; 5 is usual"
    if (context := final["vllm_max_model_len"]) and final["max_completion_length"] >= context:
        yield (
            "max_completion_length",
            f"a completion gets only what its prompt leaves of the {context} tokens of context",
        )
    yield from _loop_remarks(final)
    if any(final["moe_aux_loss_coeff"]) and set(final["moe_router_load_balancing_type"]) == {"none"}:
        yield "moe_aux_loss_coeff", "not used: --moe_router_load_balancing_type is none"
    if "swanlab" in given.get("report_to", ()):
        yield "report_to", "TensorBoard's files are written in place of SwanLab's"
    if not (final["finetune"] or final["mcore_model"] or final["resume_from_checkpoint"]):
        yield "finetune", "there is no checkpoint to continue, so the run starts at step 0"


def _loop_remarks(final: dict[str, Any]) -> Iterator[tuple[str, str]]:
    least = final["repetition_min_tokens"]
    for name in ("repetition_min_tokens", "repetition_reward"):
        if final[name] == OPTIONS[name].default:
            continue
        meets_repeated_calls = name == "repetition_reward" and final["multi_turn_scheduler"]
        if not final["stop_repetition"]:
            yield name, "not used: --stop_repetition is false"
        elif least > final["max_completion_length"] and not meets_repeated_calls:
            yield name, f"no completion is long enough for a loop, which takes {least} tokens"


def _other_flag_lines(arguments: Arguments, treatment: Treatment) -> list[str]:
    pairs = []
    for name, value in arguments.values.items():
        flag = OTHER_FLAGS.get(name)
        if flag is None or flag.treatment != treatment or flag.is_harmless(value):
            continue
        spelling = arguments.spellings[name]
        if treatment == "accepted":
            pairs.append((spelling, f"not used: {flag.reason}"))
        else:
            instead = f" or give --{name} {flag.harmless}" if flag.harmless else ""
            pairs.append((spelling, f"{flag.reason}; remove it{instead}"))
    return _merge(pairs)


def _merge(pairs: list[tuple[str, str]]) -> list[str]:
    """One line for each reason, headed by all the flags that share it."""
    flags: dict[str, list[str]] = {}
    for name, reason in pairs:
        flags.setdefault(reason, []).append(f"--{name}")
    return [f"{', '.join(names)}: {reason}" for reason, names in flags.items()]
