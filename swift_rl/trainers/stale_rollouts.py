"""Rollouts that do not wait for their slowest completions, which go on under the next weights."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swift_rl.checkpoints.progress import Progress
from swift_rl.cluster.share import Share
from swift_rl.errors import UsageError
from swift_rl.plugins.isolation import isolation
from swift_rl.records import Completion, Group, Prompt, Sample
from swift_rl.rollout import Request
from swift_rl.trainers.backlog import Backlog, Dealing
from swift_rl.trainers.rollouts import Rollouts
from swift_rl.trainers.sampler import Listener


@dataclass
class StaleRollouts(Rollouts):
    """The engines get the prompts of `max_staleness` further rollouts too, and begin them as they find room."""

    unfinished: Share[Group] = field(default_factory=Share)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sampler.scheduling:  # The flags alone are refused earlier.
            raise UsageError("The checkpoint has paused groups from --max_staleness, which a scheduler cannot take up")
        self.unfinished = replace(self.unfinished, items=list(map(self._fitted, self.unfinished)))
        self._followed: list[tuple[Backlog, int]] = []
        """Where each own group of `unfinished` is kept up to date, while a server goes on with it."""
        self._ages: dict[Sample, int] = {}
        engines = self.sampler.world.size // self.sampler.generator.ranks
        self._dealing = Dealing(self.config.batch.prompts_per_rollout, engines)

    def draw(self, progress: Progress) -> tuple[Share[Sample], dict[str, float]]:
        self._ages.clear()
        samples, metrics = super().draw(progress)
        progress.unfinished = self.unfinished
        (ages,) = samples.join([self._ages[sample] for sample in samples])
        return samples, metrics | {"staleness/mean": float(ages.mean()), "staleness/max": float(ages.max())}

    def position(self) -> dict[str, Any]:
        (rows,) = self.unfinished.join([group.prompt.row or 0 for group in self.unfinished])
        return super().position() | {"queued": rows.astype(int).tolist()}

    def go_to(self, progress: Progress) -> None:
        """A rollback keeps only the rows of what was queued, since their tokens are from abandoned weights."""
        super().go_to(progress)
        if not progress.unfinished.total and progress.prompts:
            world, rows = self.sampler.world, progress.prompts.get("queued", [])
            prompts = filter(None, map(self.prompts.again, np.array_split(rows, world.size)[world.rank].tolist()))
            progress.unfinished = Share.in_rank_order(list(map(self._new, prompts)), world)
        self.unfinished, self._followed = progress.unfinished, []

    def roll_out(self, step: int, draw: int) -> Share[Sample]:
        sampler, world, size = self.sampler, self.sampler.world, self.config.batch.num_generations
        isolation.restore()
        with sampler.phases("rollout"):
            pool = self._top_up(step)
            places, groups, quota = self._deal(pool)
            sampler.decode_media(group.prompt for group in groups)
            prompts = self._prompts_to_probe(groups)
        slack = [self.config.generation.max_staleness - self._age(group, step) for group in groups]
        own = list(range(world.rank % sampler.generator.ranks, len(groups), sampler.generator.ranks))
        attempts: list[tuple[Backlog, set[int]]] = []

        def attempt(version: int, score: Listener) -> tuple[list[Sample], list[Sample]]:
            backlog, seeds = Backlog(groups, slack, quota, step, version), sampler.seed(pool.total * size, step, draw)
            scored: dict[int, list[Sample]] = {}

            def score_groups(is_trained: Callable[[int], bool]) -> None:
                for number in own:
                    if number not in scored and is_trained(number):
                        scored[number] = self._samples(backlog.groups[number], step)
                        sampler.add_texts(scored[number])
                        score(scored[number])

            probes = self._generate(backlog, places, prompts, seeds, meanwhile=lambda: score_groups(backlog.is_sure))
            attempts.append((backlog, chosen := set(backlog.choose_in_any_case())))
            score_groups(chosen.__contains__)
            return probes, [sample for number in sorted(scored) for sample in scored[number]]

        samples = sampler.roll_out(attempt, step)
        backlog, chosen = attempts[-1]
        pool = Share([backlog.groups[number] for number in own], places[own], pool.total, world)
        (are_chosen,) = pool.join([number in chosen for number in own])
        left = np.flatnonzero(are_chosen == 0)
        self.unfinished = pool.select(self._dealing.arranged(left, by=left))
        self._followed = [(backlog, number) for number in own if number not in chosen]
        trained = pool.select(np.flatnonzero(are_chosen))
        return Share(samples, (trained.places[:, None] * size + np.arange(size)).ravel(), trained.total * size, world)

    def _top_up(self, step: int) -> Share[Group]:
        """The unfinished groups and new ones, each engine's oldest first. None is drawn that would not be trained."""
        batch, bound, pool = self.config.batch, self.config.generation.max_staleness, self.unfinished
        self.sampler.generator.pause()
        groups = [backlog.groups[number] for backlog, number in self._followed] or pool.items
        # Only a resume under other flags lets a group outlive the bound.
        groups = [self._new(each.prompt) if self._age(each, step) > bound else each for each in groups]
        rollouts = min(bound + 1, math.ceil((self.sampler.total_steps - step) / batch.steps_per_generation))
        prompts = self.prompts.take_share(rollouts * batch.prompts_per_rollout - pool.total, self.sampler.world)
        fresh = Share(list(map(self._new, prompts)), prompts.places, prompts.total, self.sampler.world)
        pool = replace(pool, items=groups) + fresh
        (began,) = pool.join([step if group.began is None else group.began for group in pool])
        return pool.select(self._dealing.arranged(np.arange(pool.total), by=began))

    def _deal(self, pool: Share[Group]) -> tuple[NDArray[np.int64], list[Group], int]:
        """The places and the groups of this rank's engine, and how many of them it owes to a rollout."""
        world, ranks, sent = self.sampler.world, self.sampler.generator.ranks, defaultdict(list)
        for place, group in zip(pool.places.tolist(), pool, strict=True):
            engine = self._dealing.engine_of(place)
            for rank in range(engine * ranks, (engine + 1) * ranks):
                sent[rank].append((place, group))
        by_place = dict(world.scatter(sent))
        places = sorted(by_place)
        quota = self._dealing.quota(world.rank // ranks)
        return np.array(places, np.int64), [by_place[place] for place in places], quota

    def _prompts_to_probe(self, groups: list[Group]) -> list[Prompt]:
        """A rank without groups may still have a server's engine to check."""
        prompts, world = [group.prompt for group in groups], self.sampler.world
        spare = world.first(next(iter(prompts), None)) if world.any(not prompts) else None
        return [spare] if spare and not prompts else prompts

    def _generate(
        self,
        backlog: Backlog,
        places: NDArray[np.int64],
        prompts: list[Prompt],
        seeds: NDArray[np.int64],
        meanwhile: Callable[[], None],
    ) -> list[Sample]:
        """Until the backlog has enough whole groups. Returns the probes."""
        sampler, size, request_of = self.sampler, self.config.batch.num_generations, cache(Request.of)
        probed, requests = sampler.probes(prompts, seeds)
        paused, probes = list(backlog.paused()), dict[int, Sample]()
        for number, member in paused:
            group, seed = backlog.groups[number], int(seeds[places[number] * size + member])
            resumed = group.completions[member] if len(group.completions[member].token_ids) else None
            request, first = request_of(group.prompt), min(group.policy_versions[member], default=None)
            requests.append(replace(request, seed=seed, logprobs=True, resumed=resumed, began_under=first))

        def on_finished(index: int, completion: Completion) -> None:
            if index < len(probed):
                probes[index] = Sample(probed[index], completion)
            else:
                backlog.advance(*paused[index - len(probed)], completion)

        def has_enough() -> bool:
            return backlog.chosen is not None and len(probes) == len(probed)

        def between_steps() -> bool:
            meanwhile()
            return sampler.between_steps() or has_enough()

        sampler.generator.begin(requests, self.config.sampling, on_finished=on_finished, until=between_steps)
        if not has_enough():
            sampler.generator.pause()
        return [probes[index] for index in range(len(probed))]

    def _samples(self, group: Group, step: int) -> list[Sample]:
        age = self._age(group, step)
        samples = [
            Sample(group.prompt, completion, policy_versions=versions, is_stale=age > 0)
            for completion, versions in zip(group.completions, group.policy_versions, strict=True)
        ]
        self._ages |= dict.fromkeys(samples, age)
        return samples

    def _age(self, group: Group, step: int) -> int:
        """In rollouts."""
        return 0 if group.began is None else math.ceil((step - group.began) / self.config.batch.steps_per_generation)

    def _new(self, prompt: Prompt) -> Group:
        return Group.new(prompt, self.config.batch.num_generations)

    def _fitted(self, group: Group) -> Group:
        """A checkpoint's group begins again if this launch could not have sampled it."""
        config, context = self.config, self.sampler.generator.context_length
        room = min(config.sampling.max_completion_length, context - len(group.prompt.token_ids))
        begun = [each for each in group.completions if len(each.token_ids)]
        fits = all(len(each.token_ids) + (each.finish_reason == "timeout") <= room for each in begun)
        lacks_routes = config.trainer.router_replay_mode == "R3" and any(each.routes is None for each in begun)
        is_same_size = len(group.completions) == config.batch.num_generations
        return group if fits and is_same_size and not lacks_routes else self._new(group.prompt)
