"""Before a collective in the user's step, the replicas meet, so that none waits in it for one that will not come."""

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
        """Around a schedule."""
        self._are_over = False
        yield
        self.leave()
        if self._farewell is not None:
            self._farewell.wait()
            self._farewell = None

    @waits_for("the other replicas to come to a collective of the step")
    def attend(self) -> bool:
        """Whether every peer has come too."""
        if self._group is not None and not self._are_over:
            staying = torch.tensor(1)
            dist.all_reduce(staying, dist.ReduceOp.MIN, group=self._group)
            self._are_over = not staying.item()
        return not self._are_over

    def leave(self) -> None:
        """Having failed or finished, answer the peers' next meeting."""
        if self._group is not None and not self._are_over:
            self._farewell = dist.all_reduce(torch.tensor(0), dist.ReduceOp.MIN, self._group, async_op=True)
            self._are_over = True
