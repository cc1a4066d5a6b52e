"""The flags on both sides of a server, and the commands' first answers."""

import shlex
import socket
from dataclasses import replace

import pytest

from swift_rl import cli
from swift_rl.config import RewardConfig, check_launch, parse_server
from swift_rl.config.server import KEY_VARIABLE
from swift_rl.errors import UsageError
from swift_rl.rollout.remote import adoption, calls
from swift_rl.rollout.remote.protocol import Info
from tests.config.commands import MINIMAL, parse

SERVER = "--vllm_mode server --vllm_server_host 127.0.0.1"


@pytest.mark.parametrize(
    ("flags", "urls"),
    [
        ("--vllm_server_host a", ["http://a:8000"]),
        ("--vllm_server_host a b --vllm_server_port 1", ["http://a:1", "http://b:1"]),
        ("--vllm_server_host a a --vllm_server_port 1 2", ["http://a:1", "http://a:2"]),
        ("--vllm_server_host ::1", ["http://[::1]:8000"]),
        ("--vllm_server_host a --vllm_server_base_url b:1/ https://c", ["http://b:1", "https://c"]),
    ],
)
def test_addresses(flags, urls):
    assert parse(f"--vllm_mode server {flags}").generation.urls == urls


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--vllm_mode server", "needs --vllm_server_host"),
        (f"{SERVER} --vllm_server_port 1 2", "one port for each host"),
        (f"{SERVER} 127.0.0.1", "twice"),
        ("--vllm_mode server --vllm_server_host a:1", "not the address"),
        ("--vllm_mode server --vllm_server_base_url ftp://a", "not the address"),
        ("--async_generate --max_staleness 0", "contradicts"),
        ("--async_generate --multi_turn_scheduler tool_scheduler", "rollouts of one turn"),
        ("--max_staleness 1 --router_replay_mode R2", "use R3"),
    ],
)
def test_mistakes(flags, cause):
    with pytest.raises(UsageError, match=cause):
        check_launch(parse(flags), 1)


def test_a_dry_run_starts_no_server():
    with pytest.raises(UsageError, match="--dry_run: a server has none"):
        parse_server(["--model", "org/tiny", "--dry_run", "true"])


def test_a_dry_run_says_that_it_cannot_know_a_servers_environment():
    config = parse(f"{SERVER} --dry_run true")
    with pytest.raises(UsageError, match="a server's environment named here too"):
        check_launch(replace(config, reward=RewardConfig()), 1)


def test_staleness():
    given = ["", "--async_generate", "--async_generate --max_staleness 3"]
    assert [parse(flags).generation.max_staleness for flags in given] == [0, 1, 3]


def test_flags_of_the_other_mode_are_set_aside_with_a_notice():
    config = parse(f"{SERVER} --vllm_tensor_parallel_size 8 --offload_model true --port 1")
    assert (config.vllm.vllm_tensor_parallel_size, config.vllm.offload_model) == (1, False)
    assert sorted(notice.partition(":")[0] for notice in config.notices) == [
        *("--offload_model", "--port", "--vllm_tensor_parallel_size")
    ]
    assert parse("--vllm_server_port 99999").notices[0].startswith("--vllm_server_port: not used")
    assert parse_server(["--model", "org/tiny", "--temperature", "1"]).notices[0].startswith("--temperature: not used")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "node7"])
def test_any_address_but_loopback_needs_a_key(host, monkeypatch):
    flags = shlex.split(f"--model org/tiny --host {host}")
    with pytest.raises(UsageError, match="needs a key"):
        parse_server(flags)
    monkeypatch.setenv(KEY_VARIABLE, "a-key-for-tests")
    assert parse_server(flags).generation.key == "a-key-for-tests"


def test_a_trainer_takes_its_servers_scheduler_and_shortest_context(monkeypatch):
    offers = [{"vllm_max_model_len": 900, "max_turns": 3}, {"vllm_max_model_len": 700, "gym_env": "game"}]
    infos = (Info(protocol=1, flags=flags, engines=None, silence=0) for flags in [*offers, {"max_turns": 2}, offers[0]])
    monkeypatch.setattr(calls.Calls, "call", lambda *_: next(infos))
    argv = [*MINIMAL, *shlex.split(f"{SERVER} 127.0.0.1 --vllm_server_port 1 2 --vllm_max_model_len 800 --max_turns 9")]
    words, notices = adoption.flags_of_servers(argv)
    assert words == ["--vllm_max_model_len", "700", "--gym_env=game", "--max_turns=3"] and len(notices) == 3
    with pytest.raises(UsageError, match="differ in --max_turns: 2 and 3"):
        adoption.flags_of_servers(argv)
    assert adoption.flags_of_servers([*argv, "--dry_run"]) == ([], [])


def test_a_trainer_corrects_for_any_server_that_samples_in_fp8(monkeypatch):
    infos = (Info(protocol=1, flags=flags, engines=None, silence=0) for flags in [{}, {"vllm_kv_cache_dtype": "fp8"}])
    monkeypatch.setattr(calls.Calls, "call", lambda *_: next(infos))
    flags = f"{SERVER} 127.0.0.1 --vllm_server_port 1 2"
    (word,), _ = adoption.flags_of_servers([*MINIMAL, *shlex.split(flags)])
    config = parse(f"{flags} {word}")
    assert config.vllm.uses_fp8 and config.grpo.rollout_importance_sampling_mode == "token_truncate"


def test_a_trainer_s_own_fp8_flags_loosen_no_guard(monkeypatch):
    monkeypatch.setattr(calls.Calls, "call", lambda *_: Info(protocol=1, flags={}, engines=None, silence=0))
    flags = f"{SERVER} --vllm_quantization fp8 --vllm_kv_cache_dtype fp8"
    words, notices = adoption.flags_of_servers([*MINIMAL, *shlex.split(flags)])
    assert not parse(" ".join([flags, *words])).vllm.uses_fp8 and len(notices) == 2


def test_one_server_under_two_names_is_refused(monkeypatch):
    monkeypatch.setattr(calls.Calls, "call", lambda *_: Info(protocol=1, flags={}, engines=None, silence=0, launch="a"))
    with pytest.raises(UsageError, match=r"127\.0\.0\.1:8000 and http://localhost:8000 are the same server"):
        adoption.flags_of_servers([*MINIMAL, *shlex.split(f"{SERVER} localhost")])


def test_a_server_that_never_starts_is_named(capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        status = cli.main(["rlhf", *MINIMAL, *f"{SERVER} --vllm_server_port {port} --vllm_server_timeout 0.3".split()])
    assert status == 1
    assert (
        f"(--vllm_server_timeout), the server at http://127.0.0.1:{port} cannot be reached" in capsys.readouterr().err
    )


def test_the_swift_command(capsys):
    assert cli.swift(["infer", "--model", "m"]) == 2
    assert "`swift infer` is not a command" in (said := capsys.readouterr().err) and "megatron rlhf" in said
    assert cli.swift(["rollout", "--help"]) == 0
    assert "--vllm_data_parallel_size" in (shown := capsys.readouterr().out) and "--loss_type" not in shown
