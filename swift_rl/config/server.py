"""The flags of a rollout server, on both sides, and of stale samples."""

import ipaddress
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import urlsplit

from swift_rl.config.inputs import ModelConfig
from swift_rl.config.options import DERIVED, Section, flag_names, option, set_aside
from swift_rl.config.rollout import FP8_FLAGS, VllmConfig
from swift_rl.errors import UsageError

KEY_VARIABLE = "SWIFT_RL_API_KEY"
SCHEDULER_FLAGS = ("multi_turn_scheduler", "gym_env", "use_gym_env", "context_manager", "max_turns")
"""Those that a server passes on to its trainer."""
_PORT, _LAST_PORT = 8000, 65535
_COLOCATION_FLAGS = ("sleep_level", "offload_model", "offload_optimizer")
_PROMPT_LIMITS = ("vllm_max_model_len", "vllm_limit_mm_per_prompt")


@dataclass(frozen=True, kw_only=True)
class GenerationConfig(Section):
    """Where and when rollouts are generated"""

    vllm_mode: Literal["colocate", "server"] = option(
        "colocate", "Whether vLLM runs in the training processes, or behind `swift rollout`."
    )
    vllm_server_host: tuple[str, ...] = option((), "Each server's host.")
    vllm_server_port: tuple[int, ...] = option(
        (), "Each server's port, or one for all.", ge=1, le=_LAST_PORT, shown=str(_PORT)
    )
    vllm_server_base_url: tuple[str, ...] = option((), "Each server's URL, in place of hosts and ports.")
    vllm_server_timeout: float = option(
        240.0, "Seconds for a server to start, and later to show progress before it counts as lost.", gt=0
    )
    api_key: str | None = option(
        None, "What a server demands and a trainer sends.", shown=f"the variable {KEY_VARIABLE}", secret=True
    )
    max_staleness: int = option(
        DERIVED,
        "Train a sample up to this many rollouts after the one in which it began.",
        ge=0,
        shown="0, or 1 with --async_generate",
    )
    async_generate: bool = option(False, "Another way to give --max_staleness 1.")
    keep_paused_kv_cache: bool = option(
        False, "Paused completions go on from the KV cache that earlier weights wrote, which saves computing it again."
    )

    def _resolve(self) -> None:
        if self.max_staleness is DERIVED:
            self._set("max_staleness", int(self.async_generate))
        if self.async_generate and not self.max_staleness:
            raise UsageError("--async_generate true contradicts --max_staleness 0; give one of them")
        if not (self.key or "").isascii() or not (self.key or "").isprintable():
            raise UsageError(f"--api_key, or {KEY_VARIABLE}, must be printable ASCII")
        if self.is_remote:
            self._check_addresses()

    @property
    def is_remote(self) -> bool:
        return self.vllm_mode == "server"

    @property
    def key(self) -> str | None:
        return (self.api_key or os.environ.get(KEY_VARIABLE, "")).strip() or None

    @property
    def urls(self) -> list[str]:
        if self.vllm_server_base_url:
            return [(url if "://" in url else f"http://{url}").rstrip("/") for url in self.vllm_server_base_url]
        hosts, ports = self.vllm_server_host, self.vllm_server_port or (_PORT,)
        return [url_of(host, ports[number % len(ports)]) for number, host in enumerate(hosts)]

    def _check_addresses(self) -> None:
        hosts, ports, urls = self.vllm_server_host, self.vllm_server_port, self.urls
        if not urls:
            raise UsageError("--vllm_mode server needs --vllm_server_host or --vllm_server_base_url")
        if not self.vllm_server_base_url and len(ports) not in (0, 1, len(hosts)):
            raise UsageError(f"--vllm_server_port needs one port for each host: got {len(ports)} for {len(hosts)}")
        flag = "--vllm_server_base_url" if self.vllm_server_base_url else "--vllm_server_host"
        for url in urls:
            try:
                parts = urlsplit(url)
                is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            except ValueError:
                is_sound = False
            if not is_sound:
                raise UsageError(f"{flag}: {url!r} is not the address of an HTTP server")
            if urls.count(url) > 1:
                raise UsageError(f"{flag} names {url} twice")


@dataclass(frozen=True, kw_only=True)
class ServingConfig(Section):
    """`swift rollout` and `swift deploy` only"""

    host: str = option("127.0.0.1", "Where the server listens. Any address but loopback needs --api_key.")
    port: int = option(_PORT, "The server's port; 0 takes a free one.", ge=0, le=_LAST_PORT)
    vllm_data_parallel_size: int = option(1, "Engines, each on --vllm_tensor_parallel_size GPUs.", ge=1)


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if host.count(":") > 1 and "[" not in host else f"http://{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def settle_for_trainer(given: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Sets aside the flags that the trainer's mode has no use for, and gives each with its reason."""
    yield from set_aside(given, flag_names(ServingConfig), "not used: it is a flag of `swift rollout`")
    if given.get("vllm_mode") != "server":
        remote = {name for name in flag_names(GenerationConfig) if name.startswith("vllm_server_")} | {"api_key"}
        remote -= {"api_key", "vllm_server_timeout"} if given.get("teacher_model_server") else set()
        yield from set_aside(given, remote, "not used: vLLM runs inside the training processes, with no server")
        return
    yield from set_aside(given, set(_COLOCATION_FLAGS), "not used: the trainer has its GPUs to itself")
    yield from set_aside(
        given, flag_names(VllmConfig) - {*_PROMPT_LIMITS, *FP8_FLAGS}, "not used: give it to `swift rollout`"
    )
    given |= {"sleep_level": 0, "offload_model": False, "offload_optimizer": False}


def server_flags() -> set[str]:
    used = flag_names(ModelConfig, VllmConfig, ServingConfig) - {"ref_model", *_COLOCATION_FLAGS}
    used |= {
        *SCHEDULER_FLAGS,
        "api_key",
        "external_plugins",
        "router_replay_mode",
        "seed",
        "template",
        "agent_template",
    }
    return used | {"ban_unusable_tokens", "probe_speculation", "watchdog_timeout"}


def settle_for_server(given: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if given.get("dry_run"):  # Set aside, it would start the very server that it is meant to spare.
        raise UsageError("--dry_run: a server has none; give it to the trainer, which then needs no server")
    yield from set_aside(given, given.keys() - server_flags(), "not used: the trainer decides that, not the server")
