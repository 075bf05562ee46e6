"""The accounts of one optimizer step: what its micro-batches weighed, and what their losses were."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from lightning_pp.plugin.losses import Score


@dataclass
class Window:
    # Backward runs on the loss times its weight over this unit. It is a power of two, so it costs no precision, and it
    # is near a micro-batch's weight, so that gradients have the size that they would have without micro-batches.
    unit: float | None = None
    unit_is_stated: bool = False  # whether it comes from a `loss_weight`, which a resumed run could not find again
    scores: list[Score | None] = field(default_factory=list)  # of all replicas, by index in the window
    own_micro_batches: int = 0

    def calibrate(self, weight: float, stated: bool) -> None:
        if self.unit is None:
            self.unit, self.unit_is_stated = 2.0 ** round(math.log2(weight)), stated

    def open(self) -> None:
        self.scores, self.own_micro_batches = [], 0

    def add(self, by_replica: Sequence[Sequence[Score | None]], replica: int) -> None:
        self.own_micro_batches += len(by_replica[replica])
        for index in range(max(map(len, by_replica))):
            self.scores += [scores[index] for scores in by_replica if index < len(scores)]

    @property
    def weight(self) -> float:
        return sum(score.weight for score in self.scores if score)
