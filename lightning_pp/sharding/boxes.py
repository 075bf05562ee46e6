"""Describe which part of a whole tensor a rank has."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Box(NamedTuple):
    whole: tuple[int, ...]  # the whole tensor's shape
    starts: tuple[int, ...]
    shape: tuple[int, ...]

    @staticmethod
    def around(shape: Sequence[int]) -> "Box":
        return Box(tuple(shape), (0,) * len(shape), tuple(shape))

    def narrow(self, dim: int, part: range) -> "Box":
        starts, shape = list(self.starts), list(self.shape)
        starts[dim], shape[dim] = starts[dim] + part.start, len(part)
        return Box(self.whole, tuple(starts), tuple(shape))

    def view(self, whole: Tensor) -> Tensor:
        return whole[tuple(slice(start, start + size) for start, size in zip(self.starts, self.shape, strict=True))]

    def cut(self, whole: Tensor) -> Tensor:
        """Return a copy of this part, so that the whole can be freed."""
        return self.view(whole).clone(memory_format=torch.contiguous_format)


class Split(NamedTuple):
    """A split says how tensor parallelism divides a parameter among the shards."""

    shape: tuple[int, ...]  # of the whole parameter
    dim: int
    shards: int

    def box(self, shard: int) -> Box:
        size = -(-self.shape[self.dim] // self.shards)  # as DTensor has it, so only the last shards are smaller
        return Box.around(self.shape).narrow(self.dim, range(self.shape[self.dim])[shard * size :][:size])


class Piece(NamedTuple):
    """A piece is a rank's part of a tensor, with its place."""

    values: Tensor
    box: Box

    def put_into(self, whole: Tensor | None) -> Tensor:
        """Copy the values to their place in `whole`, or in a new tensor on the host."""
        whole = torch.empty(self.box.whole, dtype=self.values.dtype, device="cpu") if whole is None else whole
        self.box.view(whole).copy_(self.values)
        return whole
