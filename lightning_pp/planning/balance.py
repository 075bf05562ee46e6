"""Divide a sequence of costs into consecutive runs with similar totals."""

from collections.abc import Sequence

import numpy as np

ArrayLike = Sequence[float] | np.ndarray


def balance(costs: ArrayLike, allowed: Sequence[int], parts: int) -> list[int]:
    """Choose `parts - 1` of the `allowed` positions to begin runs, minimising the sum of the runs' squared costs."""
    positions = [0, *allowed, len(costs)]
    totals = np.concatenate([[0.0], np.cumsum(costs)])[positions]
    squares = (totals[None, :] - totals[:, None]) ** 2  # the squared cost of the run between two positions
    squares[np.tril_indices(len(positions))] = np.inf
    best, choices = squares[0], []
    for _ in range(parts - 1):
        candidates = best[:, None] + squares
        choices.append(candidates.argmin(axis=0))
        best = candidates.min(axis=0)
    starts, end = [], len(positions) - 1
    for choice in reversed(choices):
        end = choice[end]
        starts.append(positions[end])
    return starts[::-1]


def level(costs: ArrayLike, allowed: Sequence[int], starts: Sequence[int], placement: Sequence[int]) -> list[int]:
    """Move the cuts until the stages' totals are even, which matters more than even runs."""
    positions = [0, *allowed, len(costs)]
    totals = np.concatenate([[0.0], np.cumsum(costs)])[positions]
    places = np.searchsorted(positions, [0, *starts, len(costs)])
    loads = np.bincount(placement, np.diff(totals[places]))
    moved = True
    while moved:
        moved = False
        for cut in range(1, len(placement)):
            before, after = placement[cut - 1], placement[cut]
            options = np.arange(places[cut - 1] + 1, places[cut + 1])
            shifts = totals[options] - totals[places[cut]]
            gains = shifts * (loads[after] - loads[before] - shifts)  # half the fall in the sum of squares
            best = gains.argmax()
            if before != after and gains[best] > 1e-9 * loads.max() ** 2:
                loads[before] += shifts[best]
                loads[after] -= shifts[best]
                places[cut], moved = options[best], True
    return [positions[place] for place in places[1:-1]]
