"""Read what a variable holds, and tell how its numbers, sequences and tensors have moved since an earlier reading."""

import itertools
import operator
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from lightning_pp._compat.torch_internals import no_overrides, version_of
from lightning_pp.state import cells
from lightning_pp.state.cells import Address, Reach
from lightning_pp.state.snapshots import Snapshot, is_long
from lightning_pp.trainer.outside.variables import Variable

_MOST_PARTS = 256  # containers, arrays and tensors. A variable with more holds data, and the rest is not watched.
_NUMBERS = int, float, np.integer, np.floating


class Move(NamedTuple):
    direction: int
    is_step: bool  # by exactly one, by entries at a sequence's end, or by a write to a tensor


class _Entries(NamedTuple):
    """This stands for a sequence. Of a long one, it has only the ends."""

    length: int
    items: list[Any]


class Reading:
    def __init__(self, variable: Variable, excluded: Collection[int]) -> None:
        """Whatever has an id in `excluded` is left out, with all that it holds."""
        self.variable, self._value = variable, variable.read()
        with no_overrides():
            parts = [
                (path, part)
                for path, part in parts_in(self._value, {*excluded})
                if id(part) not in excluded and not (isinstance(part, Tensor) and _is_trainable(part))
            ]
        self._snapshot = Snapshot(parts)
        self.long = [(part, len(part)) for _, part in parts if is_long(part)]
        self.tensors = [((variable.name, *path), tensor) for path, tensor in self._snapshot.tensors]
        self._versions = self._read_versions()
        self._amounts = dict(itertools.chain(_numbers([((), self._value)]), *itertools.starmap(_amounts_in, parts)))

    def is_current(self) -> bool:
        is_alike = self.variable.read() is self._value and self._snapshot.is_current()
        return is_alike and (not self.tensors or self._read_versions() == self._versions)

    def moves_since(self, earlier: "Reading") -> dict[Address, Move]:
        moves = {path: _move(earlier._amounts.get(path), amount) for path, amount in self._amounts.items()}
        written = {key for key, version in self._versions.items() if earlier._versions.get(key, version) != version}
        moves.update((path, Move(1, is_step=True)) for path, tensor in self.tensors if id(tensor) in written)
        return {path: move for path, move in moves.items() if move is not None}

    def restore(self) -> None:
        """Put everything back, except the values of tensors and what a long container has lost."""
        if self.variable.read() is not self._value:
            self.variable.write(self._value)
        self._snapshot.restore()

    def _read_versions(self) -> dict[int, int]:
        with no_overrides():
            return {id(tensor): version_of(tensor) for _, tensor in self.tensors}


def parts_in(value: Any, seen: set[int]) -> list[tuple[Address, Any]]:
    return list(itertools.islice(cells.walk(value, (), Reach.USERS_OBJECTS, seen), _MOST_PARTS))


def _is_trainable(tensor: Tensor) -> bool:
    return tensor.requires_grad or isinstance(tensor, nn.Parameter)


def _numbers(named: Any) -> Iterator[tuple[Address, Any]]:
    found = ((path, value) for path, value in named if isinstance(value, _NUMBERS))
    return ((path, value.item() if isinstance(value, np.generic) else value) for path, value in found)


def _amounts_in(path: Address, cell: Any) -> Iterator[tuple[Address, Any]]:
    if isinstance(cell, np.ndarray) and cell.dtype.kind in "iuf":
        yield path, float(cell.sum(dtype=float))
    if isinstance(cell, (list, deque)):
        yield path, _Entries(len(cell), [cell[0], cell[-1]] if is_long(cell) else list(cell))
    if isinstance(cell, (dict, list)) and not is_long(cell):
        items = cell.items() if isinstance(cell, dict) else enumerate(cell)
        yield from _numbers(((*path, key), value) for key, value in items)


def _move(old: Any, new: Any) -> Move | None:
    if isinstance(new, _Entries):
        old = old if isinstance(old, _Entries) else _Entries(0, [])
        return Move(1 if new.length >= old.length else -1, is_step=True) if _continues(old, new) else None
    old = old if isinstance(old, _NUMBERS) else 0  # a `Counter` begins with no entry
    direction = (new > old) - (new < old)
    return Move(direction, is_step=new == old + direction) if direction else None


def _continues(old: _Entries, new: _Entries) -> bool:
    """Return whether a sequence has gained or lost entries at an end, as opposed to being the same or filled anew."""
    if new.length == old.length:  # a full ring keeps its length, while its newest entry moves inwards
        ends = (end for end in (0, -1) if new.length and old.items[end] is not new.items[end])
        return any(item is old.items[end] for end in ends for item in new.items)
    is_whole = len(old.items) == old.length and len(new.items) == new.length
    return not is_whole or any(all(map(operator.is_, way(old.items), way(new.items))) for way in (iter, reversed))
