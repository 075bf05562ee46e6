"""Let the replicas' last stages exchange their totals, so that a loss's counts span the global batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from lightning_pp.distributed.hang_report import waits_for
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.utilities.trees import map_arrays


class Pooling:
    def __init__(self, ranks: Ranks) -> None:
        """Create the process group. All ranks must call this."""
        self._ranks, self._group = ranks, ranks.peers_for("totals", "gloo")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Enter this around a schedule. A replica that failed or has no samples answers the rest until all are done."""
        yield
        while self._ranks.is_last and self.gather(None):
            pass

    @waits_for("the other replicas' totals")
    def gather(self, item: Any) -> list[Any]:
        """Return the items of the other replicas, leaving out those that are None."""
        everyone: list[Any] = [None] * self._ranks.replicas
        dist.all_gather_object(everyone, map_arrays(lambda tensor: tensor.cpu(), item), self._group)
        return [other for replica, other in enumerate(everyone) if other is not None and replica != self._ranks.replica]
