"""One rank's run from start to exit. The cheap checks come first, and the slow imports only after them."""

import faulthandler
import json
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TextIO

from swift_rl.checkpoints.folder import Checkpoint, find_checkpoint
from swift_rl.checkpoints.run_folder import open_run_dir
from swift_rl.cluster import children, sigterm
from swift_rl.cluster.watchdog import Watchdog, cpu_time, paging
from swift_rl.config import Config
from swift_rl.config.backends import zero_stage
from swift_rl.config.secrets import hide
from swift_rl.environment import configure_libraries, may_have_gpu
from swift_rl.errors import SwiftRLError, UsageError
from swift_rl.plugins.isolation import isolation
from swift_rl.plugins.time_limit import expire_all
from swift_rl.reporting import capture_library_output, console_output
from swift_rl.reporting.ending import begin_record, command_for, record_failure
from swift_rl.run.inputs import read_inputs

logger = logging.getLogger(__name__)


def run_rank(config: Config, work: Callable[[Config, Watchdog], int] | None = None) -> NoReturn:
    """Trains, unless there is other `work`."""
    rank = int(os.environ.get("RANK", "0"))
    faulthandler.enable(os.dup(sys.stderr.fileno()))  # A crash in C code shows its stacks on the console.
    watchdog = Watchdog(config.guard.watchdog_timeout, rank, [sys.stderr])
    children.supervise()  # After the watchdog, whose sentry must outlive a killed rank to tell of it.
    sigterm.on_sigterm_at_once(watchdog.stop_start_up)
    try:
        status = (work or train)(config, watchdog)
    except KeyboardInterrupt:
        watchdog.fail("Interrupted", 128 + signal.SIGINT)
    except SwiftRLError as error:
        logger.debug("The run failed", exc_info=True)
        watchdog.fail(f"error: {error}", error.exit_status)
    except BaseException:  # noqa: BLE001  (whatever it is, the other ranks must not be left waiting)
        watchdog.fail(f"{traceback.format_exc()}error: rank {rank} failed in phase '{watchdog.phase_name}'.")
    # An ordinary exit would wait for any thread that a plugin or a library has left running.
    with watchdog.phase("running exit hooks"), isolation.users_code():
        children.run_exit_hooks()
        with suppress(AttributeError, ValueError):  # What a plugin left there need not be an open file.
            sys.stdout.flush()
    watchdog.stop()
    children.kill_all()
    sys.stdout.flush()
    os._exit(status)


def train(config: Config, watchdog: Watchdog) -> int:
    """Returns the exit status."""
    configure_libraries()
    rank = int(os.environ.get("RANK", "0"))
    store = connect_watchdog(watchdog)
    resumed = find_checkpoint(config.checkpoint)
    if store is not None:
        _check_same_job(config, resumed, store, rank)
    run_dir = open_run_dir(config, resumed, store, rank)
    log_file = run_dir / "logs" / f"rank{rank}.log"
    console = capture_library_output(log_file, logging.INFO if rank == 0 else logging.ERROR)
    watchdog.report_to([console, sys.stderr])
    inputs = read_inputs(config, resumed, watchdog, user_code=partial(in_users_code, console))
    logger.info("Writing to %s; the libraries' output goes to logs/ there", run_dir)

    with watchdog.phase("importing the libraries", gauge=cpu_time):
        from swift_rl.cluster.world import World
        from swift_rl.run.assembly import assemble, connect_ranks
        from swift_rl.run.job import prepare_job
        from swift_rl.run.memory import out_of_memory_explained, plan_run

        if config.rolls_out:
            import swift_rl.run.sampling  # noqa: F401

    world = World(store, config.parallel.ddp_timeout, watchdog.waiting)
    if store is not None:
        rows = [split.fingerprint for split in inputs.rows]
        _check_same({"The fingerprint of the datasets' rows": rows}, "rows", store, rank)
    with watchdog.phase("checking the model", gauge=lambda: (cpu_time(), paging())):
        job = prepare_job(inputs, on_gpu=world.device.type == "cuda", ranks=world)
    _record_any_ending(config, run_dir, job.progress.step, rank, watchdog)
    with console_output(console), watchdog.phase("loading the reward models", gauge=lambda: (cpu_time(), paging())):
        inputs.scorer.models.load(world.device, job.dtype)
    with watchdog.phase("connecting the ranks"):
        connect_ranks(job, world)
    forecast, stop = plan_run(job, world), threading.Event()
    with out_of_memory_explained(forecast, rank, watchdog):
        loop = assemble(job, forecast, world, watchdog, run_dir=run_dir, console=console, stop_requested=stop.is_set)
        sigterm.on_sigterm(partial(_request_stop, stop))
        isolation.freeze()
        with watchdog.phase("the training loop"):
            finished = loop.run()
    with watchdog.phase("finishing"):
        inputs.scorer.close()
        world.barrier()
        watchdog.connect(None)  # The store may end with the first rank that leaves.
        world.barrier()
    return 0 if finished else sigterm.STATUS


def _record_any_ending(config: Config, run_dir: Path, first_step: int, rank: int, watchdog: Watchdog) -> None:
    """Up to here a failure is a mistake in the command, which must leave a used folder as it is."""
    watchdog.after_death(command_for(run_dir))
    if rank == 0:
        with suppress(OSError):  # The reporter meets the same obstacle, and warns of it.
            begin_record(run_dir, config.flat(), first_step)
        watchdog.before_ending(lambda cause, was_raised: record_failure(run_dir, hide(cause), not was_raised))


def connect_watchdog(watchdog: Watchdog) -> Any:
    """Returns the ranks' store, or None for a process on its own. Also chooses the rank's GPU."""
    store: Any = None  # PyTorch's stubs lack `clone`.
    if "RANK" in os.environ or may_have_gpu():
        with watchdog.phase("importing the libraries", gauge=cpu_time):
            from swift_rl.cluster.world import connect_store, use_local_device
        if "RANK" in os.environ:
            store = connect_store()
            watchdog.connect(store.clone())
        use_local_device()  # Before a plugin can put anything on a GPU.
    return store


def _request_stop(stop: threading.Event) -> None:
    stop.set()
    expire_all()  # A reward may be waiting for a worker that the same signal has ended.


@contextmanager
def in_users_code(console: TextIO) -> Iterator[None]:
    """Around reading the inputs, which calls plugins and preprocessors."""
    with console_output(console), isolation.our_code(), children.forks_end_here():
        yield


def _check_same_job(config: Config, resumed: Checkpoint | None, store: Any, rank: int) -> None:
    """With a stale script on one node, the ranks would hang, or quietly train different things."""
    facts = {f"--{name}": value for name, value in config.common().items()}
    facts["The ZeRO stage"] = zero_stage(config) or None
    _check_same(facts, "job", store, rank)
    step = {"The step to start from": resumed.manifest["step"] if resumed else 0}
    _check_same(step, "step", store, rank, ". Without a shared file system, copy the checkpoint to every node")


def _check_same(facts: dict[str, Any], key: str, store: Any, rank: int, advice: str = "") -> None:
    own = {name: json.dumps(value, sort_keys=True) for name, value in facts.items()}
    if rank == 0:
        store.set(key, json.dumps(own))
    for name, value in json.loads(store.get(key)).items():
        if own.get(name) != value:
            raise UsageError(
                f"{name} is {own.get(name)} on rank {rank}, but {value} on rank 0; they must agree{advice}"
            )
