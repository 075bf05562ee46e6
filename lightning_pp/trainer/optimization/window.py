"""Track the weights and losses of a window: all the micro-batches of one optimizer step, on all replicas."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from lightning_pp.trainer.reporting.losses import Score


@dataclass
class Window:
    # Backward runs on the loss times its weight over this unit. It is a power of two, so it costs no precision, and it
    # is near a micro-batch's weight, so that gradients have the size that they would have without micro-batches.
    unit: float | None = None
    has_stated_weights: bool = False
    is_open: bool = False
    scores: list[Score | None] = field(default_factory=list)  # of all replicas, by index in the window
    own_micro_batches: int = 0

    def calibrate(self, weight: float, is_stated: bool) -> None:
        self.has_stated_weights |= is_stated
        if self.unit is None:
            self.unit = power_of_two(weight)

    def open(self) -> None:
        self.is_open, self.scores, self.own_micro_batches = True, [], 0

    def add(self, by_replica: Sequence[Sequence[Score | None]], replica: int) -> None:
        self.own_micro_batches += len(by_replica[replica])
        for index in range(max(map(len, by_replica))):
            self.scores += [scores[index] for scores in by_replica if index < len(scores)]

    def close(self) -> float:
        """Return what the gradients must be divided by, and choose the next window's unit.

        The first micro-batch may have been nearly empty, so the unit rises to a window's mean weight. It never falls,
        or a light window would make a normal one after it overflow.
        """
        assert self.unit is not None
        divisor, self.is_open = self.weight / self.unit, False
        weighty = [score for score in self.scores if score and score.weight]
        typical = power_of_two(self.weight / len(weighty)) if weighty else 0.0
        self.unit = max(self.unit, typical)
        return divisor

    @property
    def weight(self) -> float:
        return math.fsum(score.weight for score in self.scores if score)  # exact, so the same in any order


def position_of(index: int, replica: int, replicas: int) -> int:
    """Return the position of a replica's micro-batch among those of all replicas."""
    return index * replicas + replica


def power_of_two(weight: float) -> float:
    return 2.0 ** round(math.log2(weight))
