"""Starts a node's ranks through torchrun."""

import json
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from tempfile import NamedTemporaryFile
from typing import Any, NoReturn

import psutil

from swift_rl.cluster import children, sigterm
from swift_rl.cluster.schedulers import adopt_scheduler_variables, read_count
from swift_rl.cluster.sentry import execute_will
from swift_rl.errors import UsageError, one_line

_LOOPBACK = "127.0.0.1"
_LAST_PORT = 65535
_BY_SIGTERM = (sigterm.STATUS, -signal.SIGTERM)


def wants_torchrun() -> bool:
    return "RANK" not in os.environ and bool(os.environ.get("NPROC_PER_NODE") or os.environ.get("NNODES"))


def world_size() -> int:
    """Also settles the variables that the other functions here read."""
    adopt_scheduler_variables()
    return read_count("WORLD_SIZE") if "RANK" in os.environ else read_count("NPROC_PER_NODE") * read_count("NNODES")


def read_rendezvous() -> tuple[str, int, int]:
    """The address and the port at which the nodes meet, and this node's number."""
    nodes, node = read_count("NNODES"), read_count("NODE_RANK", default=0, least=0)
    port = read_count("MASTER_PORT", default=29500 if nodes > 1 else 0, least=0)
    if node >= nodes:
        raise UsageError(f"NODE_RANK={node} counts from 0, so it must be less than NNODES={nodes}")
    if port > _LAST_PORT:
        raise UsageError(f"MASTER_PORT={port} cannot be used: the last port is {_LAST_PORT}")
    return os.environ.get("MASTER_ADDR", _LOOPBACK) if nodes > 1 else _LOOPBACK, port, node


def run_torchrun(arguments: Sequence[str]) -> int:
    """Runs `megatron ARGUMENTS` on each rank, and returns the exit status."""
    nodes, ranks = read_count("NNODES"), read_count("NPROC_PER_NODE")
    address, port, node = read_rendezvous()
    listener = _listen(port) if nodes == 1 else None
    sigterm.on_sigterm_at_once(_pass_to_ranks)

    import torch
    from torch.distributed import DistNetworkError, TCPStore, run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if listener is not None:
        # torchrun's own store would listen on every interface. It shares this one instead, which has the same port.
        port = listener.getsockname()[1]
        _store = TCPStore(address, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    threads = 1 if torch.cuda.device_count() else max(1, len(os.sched_getaffinity(0)) // ranks)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)  # The ranks report their own failures.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    os.environ[children.LAUNCHER] = str(os.getpid())
    options = [
        f"--nnodes={nodes}",
        f"--nproc-per-node={ranks}",
        f"--node-rank={node}",
        f"--master-addr={address}",
        f"--master-port={port}",
        # On SIGTERM torchrun would kill the ranks after 30 seconds, perhaps in the middle of their last save.
        "--signals-to-handle=SIGINT,SIGHUP,SIGQUIT",
        "--no-python",
    ]
    will = NamedTemporaryFile(prefix="swift_rl-")  # noqa: SIM115  (it goes with the launcher)
    os.environ[children.WILL] = will.name
    try:
        # -P keeps the working directory, where a folder may be called `datasets` or `wandb`, off the import path.
        run.run(run.parse_args([*options, "--", sys.executable, "-P", "-m", "swift_rl", *arguments]))
    except SignalException as error:
        return 128 + error.sigval
    except DistNetworkError as error:
        raise UsageError(
            f"The nodes cannot meet at MASTER_ADDR={address} MASTER_PORT={port}: {one_line(error)}"
        ) from error
    except ChildFailedError as error:
        return _report(error.failures, json.loads(will.read() or b"[]"))
    return 0


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise UsageError(f"MASTER_PORT={port} cannot be used: {error}. Unset it to get a free port") from error


def _pass_to_ranks() -> None:
    for rank in psutil.Process().children() or _stop_before_ranks():
        with suppress(psutil.NoSuchProcess):
            rank.terminate()


def _stop_before_ranks() -> NoReturn:
    print(sigterm.DURING_START_UP, file=sys.stderr, flush=True)
    os._exit(sigterm.STATUS)


def _report(failures: dict[int, Any], will: list[str]) -> int:
    """A rank that a signal ended had no chance to say so itself."""
    for rank, failure in failures.items():
        if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
            hint = ", for lack of memory unless the watchdog ended it" if failure.exitcode == -signal.SIGKILL else ""
            print(f"error: {(cause := f'rank {rank} was ended by {failure.signal_name()}{hint}')}", file=sys.stderr)
            execute_will(will, cause)
    if all(failure.exitcode == -signal.SIGTERM for failure in failures.values()):  # Before they had a handler.
        _stop_before_ranks()
    # torchrun sends SIGTERM to the ranks that outlive a failure. A scheduler must not take that for its own.
    causes = [code for failure in failures.values() if (code := failure.exitcode) not in _BY_SIGTERM]
    return max(1, *causes) if causes else sigterm.STATUS


def node_ranks() -> int:
    return read_count("LOCAL_WORLD_SIZE" if "RANK" in os.environ else "NPROC_PER_NODE")
