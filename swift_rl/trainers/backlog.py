"""The groups that each engine works on during a rollout with stale samples, and which of them are trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swift_rl.records import Completion, Group


@dataclass(frozen=True)
class Dealing:
    """Which engine has the group at each place of a queue that holds several rollouts' groups."""

    per_rollout: int
    engines: int

    def engine_of[Place: (int, NDArray[np.int64])](self, place: Place) -> Place:
        return place % self.per_rollout % self.engines

    def quota(self, engine: int) -> int:
        """The groups that it owes to each rollout."""
        return len(range(engine, self.per_rollout, self.engines))

    def arranged(self, places: NDArray[np.int64], by: NDArray[Any]) -> NDArray[np.int64]:
        """These places as a new queue, sorted for each engine. A group keeps its engine, which may hold its cache."""
        queue, new_places = np.empty_like(places), np.argsort(self.engine_of(np.arange(len(places))), kind="stable")
        queue[new_places] = places[np.lexsort((by, self.engine_of(places)))]
        return queue


def choose(are_whole: Sequence[bool], slack: Sequence[int], quota: int) -> list[int] | None:
    """The `quota` oldest whole groups, if every other can still be trained in time. None if more must be waited for.

    The groups come oldest first. A group's `slack` is how many more rollouts it may wait.
    """
    chosen = [number for number, is_whole in enumerate(are_whole) if is_whole][:quota]
    if len(chosen) < quota:
        return None
    if chosen == list(range(quota)):
        return chosen
    taken = set(chosen)
    others = (waits for number, waits in enumerate(slack) if number not in taken)
    return chosen if all(waits > ahead // quota for ahead, waits in enumerate(others)) else None


class Backlog:
    """Follows `groups`, oldest first, while the weights of `version` write in the rollout of `step`."""

    def __init__(self, groups: Sequence[Group], slack: Sequence[int], quota: int, step: int, version: int) -> None:
        self.groups, self._slack, self._quota = list(groups), slack, quota
        self._step, self._version = step, version
        self._are_whole = [group.is_whole for group in groups]
        self.chosen = choose(self._are_whole, slack, quota)

    def paused(self) -> Iterator[tuple[int, int]]:
        """The group and the member of each completion that must go on."""
        for number, group in enumerate(self.groups):
            for member, completion in enumerate(group.completions):
                if completion.finish_reason == "timeout":
                    yield number, member

    def is_sure(self, number: int) -> bool:
        """Whether the group will be chosen, however the others go on."""
        return number < self._quota and self._are_whole[number]

    def advance(self, number: int, member: int, completion: Completion) -> None:
        group = self.groups[number]
        completions, versions = list(group.completions), list(group.policy_versions)
        if len(completion.token_ids) > len(completions[member].token_ids):
            versions[member] = tuple(dict.fromkeys((*versions[member], self._version)))
            group = replace(group, began=self._step) if group.began is None else group
        completions[member] = completion
        self.groups[number] = group = replace(group, completions=tuple(completions), policy_versions=tuple(versions))
        if group.is_whole:
            self._are_whole[number] = True
            self.chosen = choose(self._are_whole, self._slack, self._quota)

    def choose_in_any_case(self) -> list[int]:
        """After a timeout: the oldest groups count as whole, cut as they are, until enough do."""
        are_whole = list(self._are_whole)
        while (chosen := choose(are_whole, self._slack, self._quota)) is None:
            are_whole[are_whole.index(False)] = True
        return chosen
