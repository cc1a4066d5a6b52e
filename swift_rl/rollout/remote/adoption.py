"""The flags that a trainer takes over from its servers, before it settles its own."""

import os
import sys
from collections.abc import Sequence
from itertools import combinations

from swift_rl.config import GenerationConfig
from swift_rl.config.arguments import read_arguments
from swift_rl.config.rollout import FP8_FLAGS
from swift_rl.config.secrets import redact_text
from swift_rl.config.server import SCHEDULER_FLAGS, is_loopback
from swift_rl.environment import allow_other_hosts
from swift_rl.errors import UsageError


def flags_of_servers(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Flags to put after `argv`, and notices. There are none for a dry run, or for flags that cannot be read."""
    arguments = read_arguments(argv)
    given = arguments.values
    if given.get("vllm_mode") != "server" or given.get("dry_run") or arguments.findings.problems:
        return [], []
    from swift_rl.rollout.remote.calls import Calls

    for name, value in arguments.env.items():
        os.environ.setdefault(name, value)
    names = given.keys() & {each.name for each in GenerationConfig.options()}
    config = GenerationConfig(**{name: given[name] for name in names})

    def announce(message: str) -> None:
        if os.environ.get("RANK", "0") == "0":
            print(message, file=sys.stderr, flush=True)

    servers = [Calls(url, config) for url in config.urls]
    infos = [server.wait_for(False, server.timeout, announce=announce) for server in servers]
    for (url, info), (other_url, other) in combinations(zip(config.urls, infos, strict=True), 2):
        if info.launch and info.launch == other.launch:
            raise UsageError(redact_text(f"{url} and {other_url} are the same server; name it once"))
    offers = [info.flags for info in infos]
    if not all(is_loopback(server.host) for server in servers):
        allow_other_hosts()
    contexts = [int(length) for flags in (given, *offers) if (length := flags.get("vllm_max_model_len"))]
    words, notices = ["--vllm_max_model_len", str(min(contexts))] if contexts else [], []
    if contexts and (given.get("vllm_max_model_len") or 0) > min(contexts):
        notices.append(f"--vllm_max_model_len: a server has only {min(contexts)} tokens of context, so that is used")
    for name, off in zip(FP8_FLAGS, ("none", "auto"), strict=True):
        if (is_offered := any(name in flags for flags in offers)) and given.get(name) != "fp8":
            words.append(f"--{name}=fp8")
            notices.append(f"--{name} fp8: a server's, which the loss and the comparison with the trainer allow for")
        elif given.get(name) == "fp8" and not is_offered:
            words.append(f"--{name}={off}")
            notices.append(f"--{name}: not used: give it to `swift rollout`")
    for name in SCHEDULER_FLAGS:
        if len(values := {flags[name] for flags in offers if name in flags}) > 1:
            raise UsageError(f"The servers differ in --{name}: {' and '.join(sorted(map(str, values)))}")
        if values and (theirs := values.pop()) != given.get(name):
            words.append(f"--{name}={theirs}")
            notices.append(f"--{name} {theirs}: the server's, which runs in the trainer with its --external_plugins")
    return words, notices
