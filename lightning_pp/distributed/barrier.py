"""Put a barrier before each collective in the user's step, so that no replica waits for one that will not join."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from lightning_pp.distributed.hang_report import waits_for
from lightning_pp.distributed.world import World


class ReplicaBarrier:
    def __init__(self, world: World) -> None:
        self._group = world.peers_for("meeting", "gloo")
        self._are_over = False
        self._farewell: Any = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Enter this around a schedule."""
        self._are_over = False
        yield
        self.leave()
        if self._farewell is not None:
            self._farewell.wait()
            self._farewell = None

    @waits_for("the other replicas to come to a collective of the step")
    def attend(self) -> bool:
        """Wait at the barrier, and return whether this stage of every other replica has reached it too."""
        if self._group is not None and not self._are_over:
            staying = torch.tensor(1)
            dist.all_reduce(staying, dist.ReduceOp.MIN, group=self._group)
            self._are_over = not staying.item()
        return not self._are_over

    def leave(self) -> None:
        """Tell the other replicas, at their next barrier, that this one has failed or finished."""
        if self._group is not None and not self._are_over:
            self._farewell = dist.all_reduce(torch.tensor(0), dist.ReduceOp.MIN, self._group, async_op=True)
            self._are_over = True
