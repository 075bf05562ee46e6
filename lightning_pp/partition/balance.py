"""Divide a row of costs into even runs."""

from collections.abc import Sequence

import numpy as np


def balance(costs: Sequence[float], allowed: Sequence[int], parts: int) -> list[int]:
    """The `parts - 1` positions, among the allowed, at which runs begin so that their squared costs sum to least."""
    positions = [0, *allowed, len(costs)]
    totals = np.concatenate([[0.0], np.cumsum(costs)])[positions]
    squares = (totals[None, :] - totals[:, None]) ** 2  # of the run from one position to another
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
