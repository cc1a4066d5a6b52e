"""The policy as the loop sees it: a rank's own samples go in, and the results for those come out."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from swift_rl.backends.backend import Backend
from swift_rl.backends.packing import PackBudget
from swift_rl.backends.replay import has_routes_for, routes_to_replay, whole_routes
from swift_rl.cluster.ranks import Ranks
from swift_rl.cluster.share import Share
from swift_rl.config import Config
from swift_rl.data.teachers_view import as_teacher_sees, teacher_tag
from swift_rl.errors import SwiftRLError
from swift_rl.objectives.objective import Objective, StepLoss
from swift_rl.plugins.isolation import isolation
from swift_rl.records import Distillation, Floats, Likeliest, Routes, Sample, TokenScores
from swift_rl.trainers.attribution import Attribution
from swift_rl.trainers.passes import Pass, bare

_NO_TOKENS = TokenScores(np.empty(0, np.float32), np.empty(0, np.float32))


class NotFinite(SwiftRLError):
    """The gradient was not finite, and so the weights may not be."""

    def __init__(self, metrics: dict[str, float]) -> None:
        super().__init__(f"The gradient's norm is {metrics['grad_norm']}")
        self.metrics = metrics


class _Extra(NamedTuple):
    """What goes into a pass with a sample."""

    routes: Routes | None
    terms: Any = None
    is_unmasked: bool = False
    likeliest: Likeliest | None = None
    view: Sample | None = None


class RemoteTeacher(Protocol):
    def logprobs(self, samples: Sequence[Sample]) -> list[Floats]: ...

    def likeliest(self, samples: Sequence[Sample], count: int) -> list[Likeliest]: ...


class Policy:
    def __init__(
        self,
        config: Config,
        objective: Objective,
        backend: Backend,
        budget: PackBudget,
        ranks: Ranks,
        remote_teacher: RemoteTeacher | None = None,
    ) -> None:
        self._remote_teacher = remote_teacher
        self.attribution: Attribution | None = None
        """Of the last gradient."""
        self.objective, self.backend, self.dtype = objective, backend, backend.dtype
        self._config, self._budget, self._ranks = config, budget, ranks
        self._replicas: list[list[int]] = [[] for _ in range(backend.ranks)]
        for rank, replica in enumerate(ranks.gather(backend.rank)):
            self._replicas[replica].append(rank)

    @property
    def version(self) -> int:
        """Changes whenever the weights do."""
        return self.backend.optimizer.steps_taken

    def prepare(self, samples: Share[Sample]) -> dict[str, float]:
        """Readies new samples for their steps, and returns their metrics."""
        if self.objective.needs_reference:
            for sample, scores in zip(samples, self.score(samples, reference=True), strict=True):
                sample.ref_logprobs = scores.logprobs
        for sample in samples if self._config.teacher.enabled else ():
            sample.teacher_view = as_teacher_sees(sample)
            sample.teacher_tag = teacher_tag(self._config.teacher, sample.prompt)
        return self.objective.prepare(samples, self)

    def can_train_on(self, samples: Share[Sample]) -> bool:
        """Whether an earlier launch prepared them as this one would."""
        lacks_reference = self.objective.needs_reference and any(sample.ref_logprobs is None for sample in samples)
        fit = has_routes_for(samples, self._config.trainer.router_replay_mode) and self.objective.accepts(samples)
        return not self._ranks.any(lacks_reference or not fit)

    def score(self, samples: Share[Sample], *, reference: bool = False) -> list[TokenScores]:
        """The log-probabilities of the completions under the current weights, or under the reference model's."""
        return self._score(samples, reference)[0]

    def score_by_teacher(self, samples: Share[Sample]) -> list[Floats]:
        if self._remote_teacher:
            with self._ranks.failing_together():
                return self._remote_teacher.logprobs(samples.items)
        is_student = self._config.teacher.self_distill
        asked = [index for index, sample in enumerate(samples) if sample.teacher_view or not is_student]
        seen = replace(samples, items=[sample.teacher_view or sample for sample in samples])
        run = Pass(seen, dict.fromkeys(asked), self._replicas, self._budget)
        scores = dict(run.send_back(self.backend.score_by_teacher(run.packs).items()))
        nothing = (np.full(len(sample.completion.token_ids), np.inf, np.float32) for sample in samples)
        return [scores[index].logprobs if index in scores else own for index, own in enumerate(nothing)]

    def evaluate(self, samples: Share[Sample]) -> dict[str, float]:
        """The metrics of new samples as one step, without a gradient."""
        metrics = self.prepare(samples)
        step = self.objective.start_step(samples, self)
        run, distillation = self._plan(step, samples)
        with self._replaying(run.extras):
            scores = dict(run.send_back(self.backend.score(run.packs, distillation=distillation).items()))
        return metrics | step.metrics(scores)

    def score_as_old(self, samples: Share[Sample]) -> None:
        """Gives the samples what their updates need to know of the current policy."""
        replay = self.backend.replay if self._config.trainer.router_replay_mode == "R2" else None
        if not samples.total:
            return
        with replay.recording() if replay else nullcontext([]) as recorded:
            scores, run = self._score(samples, reference=False)
        pieces = defaultdict(list)
        for index, piece in run.send_back(recorded) if replay else ():
            pieces[index].append(piece)
        for index, sample in enumerate(samples):
            sample.old_logprobs = scores[index].logprobs
            sample.old_routes = whole_routes(pieces[index]) if index in pieces else None

    def accumulate_gradients(self, samples: Share[Sample]) -> dict[str, float]:
        """Computes the gradient of one step's loss, and returns the loss's metrics."""
        return self._accumulate(samples)[0]

    def update(self, samples: Share[Sample], learning_rate: float) -> dict[str, float]:
        """One optimizer step."""
        with self.backend.optimizer_memory.reloading():
            metrics, expects_gradient = self._accumulate(samples)
        norm = self.backend.optimizer.step(learning_rate)
        isolation.restore()
        metrics |= {"grad_norm": norm, "learning_rate": learning_rate}
        if not math.isfinite(norm):
            raise NotFinite(metrics)
        if norm == 0 and expects_gradient() and not self._may_train_only_media(samples):
            raise SwiftRLError(
                "This step has no gradient, though its loss depends on the policy's tokens. The trained weights do "
                "not reach the loss: check --freeze_parameters, and any plugin that patches the model or PyTorch"
            )
        return metrics

    def _may_train_only_media(self, samples: Share[Sample]) -> bool:
        """With the language model frozen, samples without media reach nothing that is trained."""
        flags = self._config.trainer
        trains_towers = not (flags.freeze_vit and flags.freeze_aligner)
        return bool(flags.freeze_parameters and trains_towers and samples.count(lambda each: not each.prompt.media))

    def _score(self, samples: Share[Sample], reference: bool) -> tuple[list[TokenScores], Pass[_Extra]]:
        isolation.restore()
        routes = [None] * len(samples.items) if reference else self._routes(samples)
        run = Pass(samples, dict(enumerate(map(_Extra, routes))), self._replicas, self._budget)
        with self._replaying(run.extras):
            scores = dict(run.send_back(self.backend.score(run.packs, reference=reference).items()))
        return [scores.get(index, _NO_TOKENS) for index in range(len(samples.items))], run

    def _accumulate(self, samples: Share[Sample]) -> tuple[dict[str, float], Callable[[], bool]]:
        """The metrics, and a way to find out whether the gradient must differ from 0."""
        isolation.restore()
        if not torch.is_grad_enabled():  # On one rank among several, the norm would not show it.
            raise SwiftRLError("This step has no gradient: something has turned PyTorch's grad mode off")
        step = self.objective.start_step(samples, self)
        run, distillation = self._plan(step, samples)
        if balancing := self.backend.balancing:
            balanced = [number for number, extra in enumerate(run.extras) if extra.is_unmasked]
            balancing.start_step(balanced, int(self._ranks.sum(len(step.unmasked))))

        def loss(numbers: list[int], logprobs: Tensor) -> Tensor:
            return step.price([run.extras[number].terms for number in numbers], logprobs)

        with self._replaying(run.extras):
            scores = dict(run.send_back(self.backend.accumulate_gradients(run.packs, loss, distillation).items()))
        self.attribution = Attribution(samples, step, scores, not distillation and self._config.objective != "rm")
        tokens = int(self._ranks.sum(sum(len(pack.token_ids) for pack in run.packs)))
        metrics = step.metrics(scores) | {"trained_tokens": tokens // len(self._replicas[0])}
        if replay := self.backend.replay:
            changed, seen = self._ranks.sum(replay.changed_and_seen()).tolist()
            metrics["router_replay/changed_share"] = changed / max(seen, 1)
        if balancing:
            metrics["load_balancing_loss"] = float(self._ranks.sum(balancing.own_loss()))
        return metrics, partial(step.expects_gradient, scores)

    def _plan(self, step: StepLoss[Any], samples: Share[Sample]) -> tuple[Pass[_Extra], Distillation | None]:
        routes, unmasked, distillation = self._routes(samples), set(step.unmasked), step.distillation
        likeliest: Sequence[Likeliest | None] = [None] * len(samples.items)
        if distillation and self._remote_teacher:
            with self._ranks.failing_together():
                likeliest = self._remote_teacher.likeliest(samples.items, distillation.top_k or 0)
        has_views = bool(distillation and not self._remote_teacher and samples.count(lambda each: each.teacher_view))
        views = [bare(sample.teacher_view or sample) if has_views else None for sample in samples]
        wanted = {
            i: _Extra(routes[i], step.terms(i), i in unmasked, likeliest[i], views[i])
            for i in self._needed(step, samples)
        }
        run = Pass(samples, wanted, self._replicas, self._budget, self.objective.group_size)
        if distillation and self._remote_teacher:
            distillation = replace(distillation, likeliest=[each.likeliest for each in run.extras if each.likeliest])
        if distillation and has_views:
            distillation = replace(distillation, views=[each.view for each in run.extras if each.view])
        return run, distillation

    def _needed(self, step: StepLoss[Any], samples: Share[Sample]) -> Iterable[int]:
        if self.objective.scores_every_sample or not self._config.trainer.skip_zero_advantage:
            return range(len(samples.items))
        return step.unmasked if self.backend.balancing else step.active  # That loss always has a gradient.

    def _routes(self, samples: Share[Sample]) -> list[Routes | None]:
        if not self.backend.replay:
            return [None] * len(samples.items)
        return routes_to_replay(samples, self._config.trainer.router_replay_mode)

    @contextmanager
    def _replaying(self, extras: list[_Extra]) -> Iterator[None]:
        replay = self.backend.replay
        with replay.replaying([extra.routes for extra in extras]) if replay else nullcontext():
            yield
