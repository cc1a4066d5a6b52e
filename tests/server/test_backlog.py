"""Which groups a rollout with stale samples waits for."""

import numpy as np
import pytest

from swift_rl.trainers.backlog import Dealing, choose


@pytest.mark.parametrize(
    ("whole", "slack", "expected"),
    [
        ("1100", [0, 0, 1, 1], [0, 1]),
        ("0111", [0, 1, 1, 1], None),
        ("0111", [1, 1, 1, 1], [1, 2]),
        ("000111", [1, 1, 1, 2, 2, 2], None),  # The next rollout could take only two of the three.
        ("000111", [1, 1, 2, 2, 2, 2], [3, 4]),
        ("1000", [1, 1, 1, 1], None),
        ("1100", [0, 0, 0, 0], [0, 1]),
    ],
)
def test_worked_cases(whole, slack, expected):
    assert choose([mark == "1" for mark in whole], slack, 2) == expected


@pytest.mark.parametrize("seed", range(60))
def test_however_groups_finish_none_is_lost_outlives_the_bound_or_changes_its_engine(seed):
    random = np.random.default_rng(seed)
    bound, engines, seats = random.integers(1, 5, 3).tolist()
    dealing, pool, drawn, trained = Dealing(int(random.integers(1, 9)), engines), [], 0, []

    def arranged(places, by):
        return [pool[place] for place in dealing.arranged(np.array(places, np.int64), np.array(by))]

    for rollout in range(12):
        while len(pool) < min(bound + 1, 12 - rollout) * dealing.per_rollout:
            pool.append({"id": (drawn := drawn + 1), "left": int(random.pareto(1) * 3) % 60 + 1})
        pool = arranged(range(len(pool)), [group.get("began", rollout) for group in pool])
        if resumes := seed % 2 and rollout == 6:
            dealing = Dealing(dealing.per_rollout, engines % 4 + 1)
        for engine in range(dealing.engines):
            own = [group for place, group in enumerate(pool) if dealing.engine_of(place) == engine]
            assert resumes or all(group.get("engine", engine) == engine for group in own)
            slack = [bound - rollout + group.get("began", rollout) for group in own]
            while (chosen := choose([not group["left"] for group in own], slack, dealing.quota(engine))) is None:
                for group in [group for group in own if group["left"]][: seats * dealing.quota(engine)]:
                    group.update(left=group["left"] - 1, began=group.get("began", rollout))
            for number, group in enumerate(own):
                group.update(engine=engine, is_chosen=number in chosen)
        assert all(not group["left"] and rollout - group["began"] <= bound for group in pool if group["is_chosen"])
        trained += [group["id"] for group in pool if group["is_chosen"]]
        left = [place for place, group in enumerate(pool) if not group["is_chosen"]]
        pool = arranged(left, left)
    assert sorted(trained) == list(range(1, 12 * dealing.per_rollout + 1))
