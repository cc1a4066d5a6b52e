"""From a command line to a `Config` in which every default is settled."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from swift_rl.config.arguments import Arguments, read_arguments
from swift_rl.config.by_objective import settle_for_evaluation, settle_objective
from swift_rl.config.checkpoint_flags import TRANSLATED, saved_model, translate_checkpoint_flags
from swift_rl.config.checks import evaluation_problems, launch_problems, server_problems
from swift_rl.config.conversations import add_gym_reward, conversation_remarks, settle_loss_scale
from swift_rl.config.documents import read_file
from swift_rl.config.evaluation import EvalCommandConfig
from swift_rl.config.findings import Findings
from swift_rl.config.objective import LOSS_TYPES
from swift_rl.config.options import Section, flag_names, set_aside
from swift_rl.config.other_flags import OTHER_FLAGS, Treatment
from swift_rl.config.rollout import fp8_flags
from swift_rl.config.secrets import MASK, VERBATIM_FLAGS
from swift_rl.config.sections import OPTIONS, PATH_LISTS, PATHS, SECTIONS, Config
from swift_rl.config.server import SCHEDULER_FLAGS, settle_for_server, settle_for_trainer
from swift_rl.config.values import BOOLEANS, names_a_file
from swift_rl.errors import UsageError

type Command = Literal["train", "serve", "eval"]

_LINE_BREAK = re.compile(r"\\n(?!(abla|eg|eq|ot|otin|mid|leq|geq)\b|[eu][ $_^])")
"""But not the start of a LaTeX command."""
_LORA_LEARNING_RATE = 1e-4
_ADAPTER_SETTINGS = ("lora_rank", "lora_alpha", "use_rslora", "target_modules")
_MS_SWIFT_DEFAULTS: dict[str, dict[str, Any]] = {
    "rloo": {"kl_in_reward": True, "scale_rewards": "none"},
    "reinforce_plus_plus": {"kl_in_reward": True, "scale_rewards": "batch"},
}
"""ms-swift 4.6 ties these to the estimator. Ours are the same for all, as they were in its 3.x."""

# Why a section may set aside a value that the user gave.
_OTHER_OBJECTIVES = {"orpo": "dpo", "cpo": "dpo", "simpo": "dpo", "ppo": "grpo"}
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
    config, findings = _build_config(arguments), arguments.findings
    if findings.problems:
        findings.problems += config.unsupported
    findings.raise_problems()
    return config


def parse_launch(argv: Sequence[str], world_size: Callable[[], int]) -> Config:
    """`parse_args` and `check_launch`, with one error for the problems of both. Sets a config file's ENV."""
    arguments = read_arguments(argv)
    config, findings = _build_config(arguments), arguments.findings
    for name, value in config.env.items():
        os.environ.setdefault(name, value)
    findings.problems += config.unsupported
    ranks = None
    with findings.reading():
        ranks = world_size()
    if any(name.endswith("_parallel_size") for name in findings.unsettled):
        ranks = None  # Nor is the data-parallel size known.
    if arguments.complete:
        findings.add_checks(launch_problems(config, ranks))
    findings.raise_problems()
    return config


def parse_server(argv: Sequence[str]) -> Config:
    """`parse_launch` for what follows `swift rollout`."""
    return _parse_for("serve", argv, server_problems)


def parse_evaluation(argv: Sequence[str], world_size: Callable[[], int]) -> Config:
    """`parse_launch` for what follows `megatron eval`."""
    return _parse_for("eval", argv, lambda config: evaluation_problems(config, world_size()))


def _parse_for(command: Command, argv: Sequence[str], problems: Callable[[Config], Iterator[str]]) -> Config:
    arguments = read_arguments(argv)
    for name, value in arguments.env.items():
        os.environ.setdefault(name, value)
    config, findings = _build_config(arguments, command), arguments.findings
    findings.problems += config.unsupported
    if arguments.complete:
        findings.add_checks(problems(config))
    findings.raise_problems()
    return config


def _settle_command(arguments: Arguments, command: Command) -> dict[str, Any]:
    """The given values that the command and the objective have a use for, and their own defaults."""
    given, notices = arguments.values, arguments.findings.notices
    if command == "train" and "rlhf_type" not in given:
        if given.keys() & {"reward_funcs", "reward_model"} and arguments.complete:
            arguments.findings.add_checks(["--rlhf_type grpo is required (left out, it means dpo, as in ms-swift)"])
        kind = "grpo" if given.keys() & {"reward_funcs", "reward_model"} or not arguments.complete else "dpo"
    else:
        kind = given["rlhf_type"] if command == "train" else "grpo"
    use_vllm = True
    if kind != "grpo":
        use_vllm = given.pop("use_vllm", True) is not False
        if given.pop("calculate_per_token_loss", None) is False:
            notices.append("--calculate_per_token_loss: not used: a loss is a mean over the whole step")
    values = {name: value for name, value in given.items() if name in OPTIONS or name in TRANSLATED}
    values["rlhf_type"] = kind
    settle_loss_scale(values, notices)
    if command == "serve":
        del values["rlhf_type"]
        unused = list(settle_for_server(values))
    elif command == "eval":
        unused = list(settle_for_evaluation(values))
    else:
        unused = [*settle_for_trainer(values), *settle_objective(values, use_vllm)]
    if command == "train":
        unused += set_aside(values, flag_names(EvalCommandConfig), "not used: it is a flag of `megatron eval`")
    if "rlhf_type" not in given and kind == "dpo":
        unused.append(("rlhf_type", "not given, so it is dpo, as in ms-swift"))
    # A run's args.json has every flag, and may come back as a config file.
    notices += _merge([(name, why) for name, why in unused if not _is_default(name, given)])
    return values


def _is_default(name: str, given: dict[str, Any]) -> bool:
    return name in given and name in OPTIONS and given[name] == OPTIONS[name].default


def _build_config(arguments: Arguments, command: Command = "train") -> Config:
    """Defaults stand in for the values that are wrong, which the findings list."""
    findings, values = arguments.findings, _settle_command(arguments, command)
    findings.problems += _other_flag_lines(arguments, "refused")
    passed_on = {name: values.pop(name) for name in SCHEDULER_FLAGS if name in values and command == "serve"}
    kind = values.get("rlhf_type")
    for name in list(values):
        with findings.reading():
            values[name] = _checked(name, values.pop(name), kind, findings)
    if "rlhf_type" in findings.unsettled:  # Only the stand-in needs rewards.
        findings.unsettled.add("reward_funcs")

    _expand_paths(values)
    # In 3.x, loading a checkpoint continued its run.
    if {"load", "adapter_load"} & set(arguments.spellings.values()):
        values.setdefault("finetune", False)
    translate_checkpoint_flags(values, findings)
    if values.get("completions") and "model" not in values:
        values["model"] = ""
    elif arguments.complete and not findings.unsettled & {"model", "mcore_model", "mcore_adapter"}:
        with findings.reading():
            _settle_model(values)
    else:
        findings.unsettled |= {"model"} - values.keys()
    with findings.reading():
        _settle_defaults(values, arguments.env)
    with findings.reading():
        add_gym_reward(values)
    sections = _build_sections(values, findings)
    final = {name: value for section in sections.values() for name, value in vars(section).items()}
    overruled = [(name, why) for name, why in _OVERRULED.items() if values.get(name) not in (None, final[name])]
    remarks = _remarks(values, final) if command != "serve" else ()
    notices = findings.notices + _other_flag_lines(arguments, "accepted") + _merge([*overruled, *remarks])
    return Config(
        **sections,
        notices=tuple(dict.fromkeys(notices)),
        other_defaults=tuple(_merge(list(_other_defaults(values, final)))) if command == "train" else (),
        unsupported=tuple(_other_flag_lines(arguments, "unsupported")),
        other_flags={name: flag.option.default for name, flag in OTHER_FLAGS.items() if flag.harmless}
        | {name: value for name, value in arguments.values.items() if name not in OPTIONS}
        | passed_on,
        given=frozenset(arguments.values),
        env=arguments.env,
    )


def _checked(name: str, value: Any, kind: str | None, findings: Findings) -> Any:
    if (name, value) == ("loss_type", "gspo"):
        raise UsageError("--loss_type gspo: GSPO is --loss_type grpo with --importance_sampling_level sequence")
    if name == "loss_type" and kind in LOSS_TYPES:
        replace(OPTIONS[name], choices=LOSS_TYPES[kind]).check(value)
    if name == "rlhf_type" and value in _OTHER_OBJECTIVES:
        raise UsageError(f"--rlhf_type {value} is not supported; the nearest is {_OTHER_OBJECTIVES[value]}")
    (OPTIONS.get(name) or TRANSLATED[name]).check(value)
    if name in ("system", "response_prefix"):
        return (
            read_file(value, "--system") if name == "system" and names_a_file(value) else _LINE_BREAK.sub("\n", value)
        )
    return value if name in VERBATIM_FLAGS else _without_masks(f"--{name}", value, findings)


def _without_masks(flag: str, value: Any, findings: Findings) -> Any:
    """A run's args.json has masks in place of secrets, and may come back as a config file."""
    if isinstance(value, dict):
        for key in (key for key, item in value.items() if item == MASK):
            findings.notices.append(f"{flag}: {key!r} is left out, because args.json keeps no secret; give it again")
        return {key: _without_masks(flag, item, findings) for key, item in value.items() if item != MASK}
    if MASK in str(value):
        raise UsageError(f"{flag} holds {MASK}, which args.json has in place of a secret; give the flag again")
    return value


def _build_sections(values: dict[str, Any], findings: Findings) -> dict[str, Any]:
    sections: dict[str, Any] = {}
    earlier: dict[str, Any] = {}
    for name, section in SECTIONS.items():
        followed = {option.name: earlier[option.follows] for option in section.options() if option.follows in earlier}
        given = {option.name: values[option.name] for option in section.options() if option.name in values}
        sections[name] = _build_section(section, followed | given, findings)
        earlier |= vars(sections[name])
    return sections


def _build_section(section: type[Section], values: dict[str, Any], findings: Findings) -> Section:
    """Without the flags that it refuses, which open its messages."""
    try:
        return section(**values)
    except UsageError as error:
        findings.add_checks([str(error)])
        refused = {name for name in values if re.match(rf"--{name}\b", str(error))} or set(values)
        findings.unsettled |= refused
        return _build_section(section, {name: values[name] for name in values.keys() - refused}, findings)


def _expand_paths(values: dict[str, Any]) -> None:
    # No shell has expanded a `~` that comes from a config file or follows an `=`.
    expand = os.path.expanduser
    values |= {name: expand(values[name]) for name in (*PATHS, *TRANSLATED) if name in values}
    for name in PATH_LISTS:
        values[name] = tuple(map(expand, values.get(name, ())))


def _settle_model(values: dict[str, Any]) -> None:
    if "model" not in values:
        folders = [values.get("resume_from_checkpoint"), values.get("mcore_model"), *values["adapters"]]
        folders.append(values.get("checkpoint"))
        folder = next((folder for folder in folders if folder not in (None, "auto")), None)
        if folder is None:
            raise UsageError("--model is required: a folder or a hub id")
        values |= saved_model(folder, "--model is not given, so the checkpoint must name it") | values
    values.setdefault("output_dir", f"megatron_output/{Path(os.path.normpath(Path.cwd() / values['model'])).name}")


def _settle_defaults(values: dict[str, Any], env: dict[str, str]) -> None:
    if values.get("tuner_type") == "lora" or values["adapters"]:
        values.setdefault("lr", _LORA_LEARNING_RATE)
    is_stale = values.get("max_staleness") or values.get("async_generate")
    if values.get("rlhf_type") == "grpo" and (is_stale or fp8_flags(values)):
        values.setdefault("rollout_importance_sampling_mode", "token_truncate")
    if "wandb_project" in values:  # In 3.x, naming a project turned wandb on.
        values.setdefault("report_to", ("tensorboard", "wandb"))
    if "use_hf" not in values and (word := os.environ.get("USE_HF") or env.get("USE_HF")):
        if word.lower() not in BOOLEANS:
            raise UsageError(f"the USE_HF variable must be 1 or 0, not {word!r}")
        values["use_hf"] = BOOLEANS[word.lower()]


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
    if final["rlhf_type"] == "grpo" and not any(
        map(final.get, ("teacher_model", "teacher_model_server", "self_distill"))
    ):
        for name in ("teacher_kl_coef", "offload_teacher_model"):
            if final[name] != OPTIONS[name].default:
                yield name, "not used: there is no teacher"
    if final["packing_length"] and not final["packing"]:
        yield "packing_length", "not used: --packing is false"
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


def _other_defaults(given: dict[str, Any], final: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if final["multi_turn_scheduler"] and "loss_scale" not in given:
        yield "loss_scale", "every reply carries loss; for ms-swift 4.6's default, add --loss_scale last_round"
    estimator = final["advantage_estimator"]
    moot = {
        "kl_in_reward": final["beta"] == 0 or final["scale_rewards"] == "gdpo",
        "scale_rewards": final["loss_type"] == "real",
    }
    theirs = _MS_SWIFT_DEFAULTS.get(estimator, {})
    if names := [name for name in theirs if name not in given and not moot[name]]:
        here, there = (" ".join(f"--{name} {str(each[name]).lower()}" for name in names) for each in (final, theirs))
        yield "advantage_estimator", f"{estimator} runs with {here}; for ms-swift 4.6's default, add {there}"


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
