"""Divide the work of the optimizer among the replicas: each updates some rows of every parameter."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_pp._compat.old_torch import ALL_GATHER
from lightning_pp.distributed.hang_report import waits_for
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.sharding.boxes import Box

BUCKET_BYTES = 25 * 2**20  # as in DDP


class Shares:
    """A parameter with fewer rows than there are replicas is not divided, and every replica updates all of it."""

    def __init__(self, ranks: Ranks, is_sharded: bool) -> None:
        """All ranks must call this."""
        self.count, self.own = (ranks.replicas, ranks.replica) if is_sharded else (1, 0)
        self.group: Any = ranks.peers_for("shares") if is_sharded else None
        self.scatters_gradients = False  # if so, a gradient is summed over the replicas only in this replica's rows

    def divides(self, shape: Sequence[int]) -> bool:
        return self.count > 1 and len(shape) > 0 and shape[0] >= self.count

    def of(self, tensor: Tensor, replica: int | None = None) -> Tensor:
        """Return a view of a replica's rows, by default this one's."""
        if not self.divides(tensor.shape):
            return tensor
        rows = self._rows(len(tensor), self.own if replica is None else replica)
        return tensor[rows.start : rows.stop]

    def within(self, box: Box) -> Box:
        return box.narrow(0, self._rows(box.shape[0], self.own)) if self.divides(box.shape) else box

    def packed(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return a matrix with one row for each replica, which lists its shares of the tensors."""
        matrix = tensors[0].new_zeros(self.count, sum(map(self._room_for, tensors)))
        for replica, row in enumerate(matrix):
            for tensor, place in zip(tensors, self.places(row, tensors, replica), strict=True):
                place.copy_(self.of(tensor, replica))
        return matrix

    def places(self, row: Tensor, tensors: Sequence[Tensor], replica: int) -> list[Tensor]:
        """Return the views of a row of `packed` that hold the tensors' shares."""
        shapes = (self.of(tensor, replica).shape for tensor in tensors)
        parts = row.split(list(map(self._room_for, tensors)))
        return [part[: math.prod(shape)].view(shape) for part, shape in zip(parts, shapes, strict=True)]

    @waits_for("the other replicas' share of the updated weights")
    def gather(self, tensors: Sequence[Tensor]) -> None:
        """Fill in the other replicas' rows, in place. Every replica must call this with the same tensors."""
        buckets: list[list[Tensor]] = []
        size = 0
        for tensor in sorted((t for t in tensors if self.divides(t.shape)), key=lambda tensor: str(tensor.dtype)):
            if not buckets or size >= BUCKET_BYTES or buckets[-1][0].dtype != tensor.dtype:
                buckets.append([])
                size = 0
            buckets[-1].append(tensor)
            size += tensor.nbytes
        for bucket in buckets:
            matrix = bucket[0].new_empty(self.count, sum(map(self._room_for, bucket)))
            for tensor, place in zip(bucket, self.places(matrix[self.own], bucket, self.own), strict=True):
                place.copy_(self.of(tensor))
            self._all_gather(matrix)
            for replica in set(range(self.count)) - {self.own}:
                for tensor, place in zip(bucket, self.places(matrix[replica], bucket, replica), strict=True):
                    self.of(tensor, replica).copy_(place)

    def _all_gather(self, matrix: Tensor) -> None:
        if not matrix.is_cpu:
            getattr(dist, ALL_GATHER)(matrix.view(-1), matrix[self.own].clone(), self.group)
            return
        # gloo's all-gather copies everything twice more, in a thread that competes for the core.
        others = [replica for replica in range(self.count) if replica != self.own]
        works = [self.group.recv([matrix[replica]], replica, 0) for replica in others]
        for work in [*works, *(self.group.send([matrix[self.own]], replica, 0) for replica in others)]:
            work.wait()

    def _rows(self, rows: int, replica: int) -> range:
        return range(rows * replica // self.count, rows * (replica + 1) // self.count)

    def _room_for(self, tensor: Tensor) -> int:
        if not self.divides(tensor.shape):
            return tensor.numel()
        return -(-len(tensor) // self.count) * math.prod(tensor.shape[1:])


def gradient_type(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype
