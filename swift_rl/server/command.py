"""Starts a server's ranks, and answers HTTP for them until one of them ends or a signal comes."""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
import sys
import time
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import uvicorn

from swift_rl.cluster import sigterm
from swift_rl.config import Config
from swift_rl.config.rollout import fp8_flags
from swift_rl.config.server import SCHEDULER_FLAGS, is_loopback, url_of
from swift_rl.environment import allow_other_hosts
from swift_rl.errors import SwiftRLError, UsageError
from swift_rl.reporting.console import log_to_console
from swift_rl.rollout.remote.protocol import Engines
from swift_rl.server.dispatcher import Dispatcher
from swift_rl.server.orders import Mail
from swift_rl.server.rank import run_server_rank
from swift_rl.server.routes import create_app
from swift_rl.threads import in_background

logger = logging.getLogger(__name__)

START_METHOD = "spawn"
_EXIT_SECONDS = 3.0
_KEEP_ALIVE_SECONDS = 60
"""Longer than a client keeps a connection, so that none is closed under a request."""


def serve(config: Config, teaches: bool) -> int:
    """One that `teaches` keeps the model's own weights, and only scores. Returns the exit status."""
    log_to_console(logging.INFO)
    for notice in config.notices:
        logger.info("note: %s", notice)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    host, replicas = config.serving.host, config.serving.vllm_data_parallel_size
    if not is_loopback(host):
        allow_other_hosts()
    context: Any = multiprocessing.get_context(START_METHOD)
    mail = Mail.create(context, replicas, replicas * config.vllm.vllm_tensor_parallel_size)
    with TemporaryDirectory(prefix="swift_rl-server-") as folder:
        ranks = [
            context.Process(target=run_server_rank, args=(config, mail, rank, Path(folder, "store"), teaches))
            for rank in range(len(mail.beats))
        ]
        try:
            for rank in ranks:
                rank.start()
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(sigterm.STATUS))
            with _listen(host, config.serving.port) as listener:
                return asyncio.run(_answer(config, mail, ranks, listener))
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        finally:
            _end(ranks)


def _end(ranks: list[BaseProcess]) -> None:
    for rank in filter(BaseProcess.is_alive, ranks):
        rank.terminate()
    deadline = time.monotonic() + _EXIT_SECONDS
    for rank in filter(BaseProcess.is_alive, ranks):
        rank.join(max(deadline - time.monotonic(), 0))
        rank.kill()


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(f"Cannot listen at --host {host} --port {port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each answer waits 40 ms between head and body.
    return listener


async def _answer(config: Config, mail: Mail, ranks: list[BaseProcess], listener: socket.socket) -> int:
    loop, dispatcher = asyncio.get_running_loop(), Dispatcher(mail)
    url = url_of(*listener.getsockname()[:2])
    given = config.other_flags | {"vllm_max_model_len": config.vllm.vllm_max_model_len}
    flags = {name: given[name] for name in (*SCHEDULER_FLAGS, "vllm_max_model_len") if given.get(name) is not None}
    flags |= dict.fromkeys(fp8_flags(vars(config.vllm)), "fp8")
    app = create_app(dispatcher, flags, config.generation.key)
    server = uvicorn.Server(
        uvicorn.Config(app, log_level="warning", timeout_keep_alive=_KEEP_ALIVE_SECONDS, timeout_graceful_shutdown=1)
    )

    # At the end, uvicorn would print a traceback for each call that it cuts short.
    logging.getLogger("uvicorn.error").addFilter(lambda record: not server.should_exit)

    def pass_on_reports() -> None:
        while True:
            loop.call_soon_threadsafe(dispatcher.hear, report := mail.reports.get())
            if isinstance(report, Engines):
                logger.info("Ready at %s", url)

    def first_to_end() -> int:
        sentinels = [rank.sentinel for rank in ranks]
        return sentinels.index(wait(sentinels)[0])  # type: ignore[arg-type]

    logger.info("Starting %d engine(s) on %d rank(s), to serve at %s", len(mail.inboxes), len(ranks), url)
    reports, ended = in_background(pass_on_reports), in_background(first_to_end)
    for future in (reports, ended):
        future.add_done_callback(lambda _: setattr(server, "should_exit", True))
    await server.serve([listener])
    if not ended.done():
        reports.result()
    ranks[number := ended.result()].join()
    if (status := ranks[number].exitcode or 1) < 0:
        raise SwiftRLError(f"rank {number} of the server was ended by {signal.Signals(-status).name}")
    return status
