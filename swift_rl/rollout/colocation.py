"""Hands a rank's memory back and forth between the trainer and the engine, and the weights along with it."""

import logging
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from swift_rl.backends.backend import Backend
from swift_rl.cluster.phases import Phases
from swift_rl.cluster.ranks import Ranks
from swift_rl.config import SamplingConfig
from swift_rl.models import WeightStream
from swift_rl.planning.memory import MemoryPlan
from swift_rl.records import Completion
from swift_rl.rollout import Engine, EngineError, Request
from swift_rl.rollout.engine import IncompleteSync, summarise

logger = logging.getLogger(__name__)

_PROOF_TOKENS = 24
_SAME_RESULT = 1e-3
_SPARE_SHARE = 0.05


class Colocation:
    """The generator whose engine shares the trainer's device."""

    probed_engines = (0,)

    def __init__(self, engine: Engine, backend: Backend, plan: MemoryPlan, phases: Phases, world: Ranks) -> None:
        self.engine, self._backend, self._plan, self._phases = engine, backend, plan, phases
        self._world = world
        self.ranks, self.context_length = engine.ranks, engine.context_length
        self.stop_token_ids: Collection[int] = engine.stop_token_ids
        self._resyncs = 0
        self._offloads_late = False
        """Whether the engine starts while what is offloaded is still leaving, so that the copy costs no time."""

    @contextmanager
    def turn(self, *, resync: bool = False) -> Iterator[int]:
        """Inside, the engine is awake with the policy's weights and the trainer must not be used.

        The optimizer's state stays on the host afterwards, until an update or a checkpoint needs it.
        """
        backend, plan = self._backend, self._plan
        with self._phases("sync"):
            if plan.sleep_level or plan.offload_model:
                backend.gradient_memory.offload()
            if plan.offload_optimizer and not self._offloads_late:
                backend.optimizer_memory.offload()
            if resync or self.engine.weights_version != self._backend.optimizer.steps_taken:
                self._resyncs += resync
                self._sync()
            if plan.offload_model and not self._offloads_late:
                backend.weight_memory.offload()
            self.engine.wake()
        if plan.offload_optimizer:
            backend.optimizer_memory.offload(wait=False)
        if plan.offload_model:
            backend.weight_memory.offload(wait=False)
        yield backend.optimizer.steps_taken
        self._phases.note_gpu_memory()
        self._offloads_late = self._has_room_to_offload_late()
        with self._phases("sync"):
            self.engine.sleep(plan.sleep_level)
            backend.weight_memory.reload()
            backend.gradient_memory.reload()

    def generate(self, requests: Sequence[Request], sampling: SamplingConfig, **options: Any) -> list[Completion]:
        return self.engine.generate(requests, sampling, weights_version=self._backend.optimizer.steps_taken, **options)

    def begin(
        self,
        requests: Sequence[Request],
        sampling: SamplingConfig,
        *,
        on_finished: Callable[[int, Completion], None],
        until: Callable[[], bool],
    ) -> None:
        self.generate(requests, sampling, on_finished=on_finished, cancelled=until)

    def pause(self) -> None:
        """Nothing outlasts `begin`, since the trainer needs the device."""

    def take_metrics(self) -> dict[str, float]:
        names = "mm_cache_retries", "speculation_disabled"
        counts = self._world.sum([self.engine.events.pop(name, 0) for name in names]).tolist()
        resyncs, self._resyncs = self._resyncs, 0
        metrics = {f"guard/{name}": count for name, count in zip(names, counts, strict=True)}
        return metrics | {"guard/resyncs": resyncs, "guard/max_banned_ids": len(self.engine.banned_token_ids)}

    def forget_weights(self) -> None:
        self.engine.weights_version = None

    def forget_prompts(self) -> None:
        if self.engine.state == "awake":
            self.engine.clear_caches()

    def prove_sleep(self) -> None:
        """Shows that the engine is the same after a sleep and a sync as before."""
        sequence = [np.arange(min(_PROOF_TOKENS, self.engine.context_length - 1))]
        with self.turn():
            (before,) = self.engine.score(sequence)
        if not self._plan.sleep_level:
            return
        with self.turn():
            (after,) = self.engine.score(sequence)
        if not np.allclose(before, after, atol=_SAME_RESULT):
            raise EngineError(
                f"The engine computes something else after level-{self._plan.sleep_level} sleep and a sync, "
                "so sleep loses a tensor that nothing restores. Run with a lower --sleep_level"
            )

    def explain_mismatch(self) -> str | None:
        """Memory is not handed back after this."""
        backend = self._backend
        backend.gradient_memory.offload()
        if self._plan.offload_optimizer:
            backend.optimizer_memory.offload()
        with self._weights() as again, self._weights() as weights:  # What is left of `weights` is drained first.
            try:
                self.engine.sync(weights, self._backend.optimizer.steps_taken, prove=True)
                differing = self.engine.differing_tensors(again)
            except EngineError as error:
                return str(error)
        return f"After a sync these tensors differ: {summarise(differing)}" if differing else None

    def _has_room_to_offload_late(self) -> bool:
        """Measured at the end of a rollout, because offloading is also the remedy for an estimate that is too low."""
        backend, plan = self._backend, self._plan
        leaving = plan.offload_model * backend.weight_memory.nbytes
        leaving += plan.offload_optimizer * backend.optimizer_memory.nbytes
        if not (leaving and torch.cuda.is_available()):
            return False
        free, total = torch.cuda.mem_get_info()
        # After a late offload PyTorch still holds that memory.
        return free - leaving * (not self._offloads_late) > _SPARE_SHARE * total

    def _sync(self) -> None:
        """Proves each sync complete: in bfloat16, a few stale steps move log-probabilities less than rounding does."""
        for last_chance in (False, True):
            missed = None
            with self._weights() as weights:
                try:
                    self.engine.sync(weights, self._backend.optimizer.steps_taken)
                except IncompleteSync as error:
                    missed = str(error)
            if not (missed := self._world.first(missed)):
                return
            if last_chance:
                raise EngineError(f"{missed}, also after a second sync. No update was applied")
            logger.warning("%s; syncing again", missed)
            self._resyncs += 1

    @contextmanager
    def _weights(self) -> Iterator[WeightStream]:
        """The ranks gather the weights together, so each goes through all of them, even if its engine stops early."""
        weights = self._backend.export_weights()
        yield weights
        deque(weights, maxlen=0)
