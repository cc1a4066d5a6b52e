"""Ends a run that has stopped making progress, and ends every rank when one fails.

A thread on each rank watches that rank's main thread, and a sentry process watches the thread. The threads talk through
the rendezvous store, which works while collectives are stuck. Any rank's progress counts for all, since the others may
be waiting for it; a rank that has stalled soon holds them all up.
"""

import faulthandler
import json
import math
import os
import resource
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TextIO

from swift_rl.cluster import children, sigterm
from swift_rl.cluster.sentry import GRACE, TICK, Sentry

_NO_LAUNCHER = "lost its connection to the launcher"
_PAGES_OF_PROGRESS = 64
"""More than idle threads touch."""


@dataclass(frozen=True)
class _Phase:
    name: str
    timeout: float
    gauge: Callable[[], object] = lambda: None
    has_own_limit: bool = False
    waiting: bool = False


def cpu_time() -> float:
    """A gauge for long work in libraries that report nothing: the processor time of every thread but the watchdog's."""
    return round(time.process_time() - time.thread_time(), 1)


def paging() -> int:
    """A gauge for reading from slow storage, which takes next to no processor time: the pages and blocks that have
    come in for every thread but the watchdog's. A rank that spins in a collective has none."""
    counts = []
    for scope in (resource.RUSAGE_THREAD, resource.RUSAGE_SELF):
        usage = resource.getrusage(scope)
        counts.append(usage.ru_minflt + usage.ru_majflt + usage.ru_inblock)
    return (counts[1] - counts[0]) // _PAGES_OF_PROGRESS


class Watchdog:
    """A timeout of 0 never expires. Reports go to each of `outputs`; the first is the console."""

    def __init__(self, timeout: float, rank: int, outputs: Sequence[TextIO]) -> None:
        self._timeout, self._rank, self._outputs = timeout or math.inf, rank, list(outputs)
        self._phase = _Phase("start-up", self._timeout)
        self._last_beat = self._silent_since = time.monotonic()
        self._silences: dict[str, float] = {}
        self._store: Any = None
        self._last_words: Callable[[str, bool], None] = lambda cause, was_raised: None
        self._work_seen = 0
        self._ending = threading.Lock()
        self._stopped = threading.Event()
        self._sentry = Sentry(rank, outputs[0]) if timeout else None
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def connect(self, store: Any) -> None:
        """Joins the other ranks' watchdogs, through a store client that nothing else uses. None leaves them."""
        self._store = store

    def report_to(self, outputs: Sequence[TextIO]) -> None:
        self._outputs = list(outputs)

    def before_ending(self, last_words: Callable[[str, bool], None]) -> None:
        """`last_words` gets a few seconds when this rank fails, with the cause and whether the rank raised it."""
        self._last_words = last_words

    def after_death(self, command: Sequence[str]) -> None:
        """If this rank is killed, its sentry and its launcher each run `command`, with the cause appended."""
        if self._sentry:
            self._sentry.leave_will(command)
        if path := os.environ.get(children.WILL):
            Path(path).write_text(json.dumps(command))

    @property
    def phase_name(self) -> str:
        return self._phase.name

    def beat(self) -> None:
        """Notes progress. Cheap enough for an inner loop."""
        self._last_beat = self._end_silence()

    def take_silences(self) -> dict[str, float]:
        """For each phase since the last call, the longest time in it without progress."""
        silences, self._silences = self._silences, {}
        return dict(silences)

    @contextmanager
    def phase(self, name: str, allow: float = 0.0, gauge: Callable[[], object] = lambda: None) -> Iterator[None]:
        """Names what the rank is doing.

        `allow` is for work with a time limit of its own, which must come first. `gauge` is for work that cannot call
        `beat`: the watchdog's thread reads it, and takes any change for progress.
        """
        yield from self._within(_Phase(name, max(self._timeout, allow and allow + GRACE), gauge, allow > 0))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        yield from self._within(_Phase(f"{self._phase.name}, waiting for the other ranks", self._timeout, waiting=True))

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        if self._sentry:
            self._sentry.dismiss()

    def fail(self, message: str, status: int = 1) -> NoReturn:
        """Ends this rank, and through the store the others. Only the first cause reaches the console."""
        self._ending.acquire()
        is_first = self._claim("error")
        self._write(message, self._outputs if is_first else self._outputs[1:])
        cause = " ".join(message.splitlines()[-2:] if message.startswith("Traceback") else message.split("\n"))
        self._leave(
            cause.replace("error: ", "", 1) if is_first else "Another rank failed; see logs/", status, was_raised=True
        )

    def stop_start_up(self) -> NoReturn:
        """Ends every rank with SIGTERM's status, so that a scheduler does not take the others for crashed."""
        self._ending.acquire()
        self._write(sigterm.DURING_START_UP, self._outputs if self._claim("sigterm") else self._outputs[1:])
        if self._store is not None:
            time.sleep(4 * TICK)  # The others must read of it before the store goes with this node's launcher.
        self._leave(sigterm.DURING_START_UP, sigterm.STATUS, was_raised=True)

    def _end_silence(self) -> float:
        now, phase, silences = time.monotonic(), self._phase, self._silences
        if not phase.waiting:
            silences[phase.name] = max(silences.get(phase.name, 0.0), now - self._silent_since)
        self._silent_since = now
        return now

    def _within(self, phase: _Phase) -> Iterator[None]:
        outer = self._phase
        self._enter(phase)
        yield  # After an exception the phase stays, so that the error can name it.
        self._enter(outer)

    def _enter(self, phase: _Phase) -> None:
        self.beat()
        self._phase = phase
        self._tell_sentry()

    def _tell_sentry(self) -> None:
        if self._sentry:
            self._sentry.report(self._phase.name, self._phase.timeout)

    def _claim(self, kind: str) -> bool:
        """Tells the other ranks to end; true if none of them has said so before."""
        if self._store is None:
            return True
        try:
            return self._store.compare_set("end", "", f"{kind} {self._rank}").decode() == f"{kind} {self._rank}"
        except RuntimeError:  # The launcher, which keeps the store, is gone: there is no one left to tell.
            return True

    def _watch(self) -> None:
        last_tick, last_beat, last_reading = time.monotonic(), self._last_beat, None
        own_silence = others_silence = 0.0
        while not self._stopped.wait(TICK):
            if children.is_orphaned():
                self._end_with_stacks(_NO_LAUNCHER)
            self._tell_sentry()
            phase, now = self._phase, time.monotonic()
            if (reading := phase.gauge()) != last_reading:
                self.beat()
            elapsed = min(now - last_tick, 4 * TICK)  # A job that was suspended has not been idle.
            own_silence = own_silence + elapsed if self._last_beat == last_beat else 0.0
            last_tick, last_beat, last_reading = now, self._last_beat, reading

            within_allowance = phase.timeout > self._timeout and own_silence < phase.timeout
            others_work = self._hear_from_others(working=not own_silence or within_allowance)
            others_silence = 0.0 if others_work else others_silence + elapsed
            if others_work and not phase.has_own_limit:
                self._end_silence()
            # A rank that only waits leaves the first word to the one that holds it up, or to that one's sentry.
            patience = self._timeout + (2 * GRACE if phase.waiting else 0)
            if own_silence > phase.timeout and others_silence > patience:
                self._claim("hang")
                self._end_with_stacks(f"made no progress for {own_silence:.0f} s (--watchdog_timeout)")

    def _hear_from_others(self, working: bool) -> bool:
        """Whether another rank has been working since the last tick. Ends this one if another has ended."""
        if (store := self._store) is None:
            return False
        try:
            end = store.get("end").decode() if store.check(["end"]) else None
            expected = self._work_seen + working
            self._work_seen = store.add("work", int(working))
        except RuntimeError:
            if self._store is None:
                return False
            self._end_with_stacks(_NO_LAUNCHER)
        if end is None:
            return self._work_seen != expected
        kind, rank = end.split()
        if kind == "hang":
            self._end_with_stacks(f"ends because rank {rank} made no progress")
        self._ending.acquire()
        time.sleep(2 * TICK)  # Leaves the failed rank time to print its cause.
        on_other_node = int(rank) >= int(os.environ.get("LOCAL_WORLD_SIZE", int(rank) + 1))
        if kind == "sigterm":
            self._write(
                sigterm.DURING_START_UP, self._outputs if self._rank == 0 and on_other_node else self._outputs[1:]
            )
            self._leave(sigterm.DURING_START_UP, sigterm.STATUS, was_raised=True)
        if self._rank == 0 and on_other_node:
            self._write(f"error: rank {rank} failed; its node's console says why", self._outputs[:1])
        self._leave(f"Rank {rank} failed; see logs/rank{rank}.log")

    def _end_with_stacks(self, reason: str) -> NoReturn:
        self._ending.acquire()
        for output in self._outputs:
            self._write(f"Watchdog: rank {self._rank}, in phase '{self._phase.name}', {reason}. Its threads:", [output])
            faulthandler.dump_traceback(output, all_threads=True)
        if self._store is not None:
            time.sleep(2 * TICK)  # The others print theirs before the launcher ends them.
        self._leave(f"Watchdog: rank {self._rank}, in phase '{self._phase.name}', {reason}")

    def _leave(self, cause: str, status: int = 1, was_raised: bool = False) -> NoReturn:
        speaker = threading.Thread(target=self._last_words, args=(cause, was_raised), daemon=True)
        speaker.start()
        speaker.join(GRACE / 2)
        _exit(status)

    @staticmethod
    def _write(message: str, outputs: Sequence[TextIO]) -> None:
        for output in outputs:
            with suppress(OSError):  # A full disk or a closed pipe must not keep the rank alive.
                output.write(("\n" if output.isatty() else "") + message + "\n")
                output.flush()


def _exit(status: int) -> NoReturn:
    """Leaves at once, with every child: an orderly shutdown would wait for the very collectives that are stuck."""
    children.kill_all()
    os._exit(status)
