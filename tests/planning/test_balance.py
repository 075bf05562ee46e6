import itertools
import random

import pytest

from lightning_pp.planning.balance import balance


def squares(costs, starts):
    return sum(sum(costs[a:b]) ** 2 for a, b in itertools.pairwise([0, *starts, len(costs)]))


def test_balance_finds_what_trying_every_cut_finds():
    for rng in map(random.Random, range(100)):
        costs = [rng.choice([0, 1, 5, 40]) * rng.random() for _ in range(rng.randint(2, 10))]
        allowed = sorted(rng.sample(range(1, len(costs)), rng.randint(1, len(costs) - 1)))
        parts = rng.randint(1, len(allowed) + 1)
        starts = balance(costs, allowed, parts)
        assert tuple(starts) in set(itertools.combinations(allowed, parts - 1))
        best = min(squares(costs, choice) for choice in itertools.combinations(allowed, parts - 1))
        assert squares(costs, starts) == pytest.approx(best)
