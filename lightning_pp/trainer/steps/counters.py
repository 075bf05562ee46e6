"""Notice a step that keeps a *counter* outside the module: a number or a list that each run of it advances.

Such a step must run once a batch. Other things that steps leave in globals, closures and class attributes do no harm: a
cache is filled once, and a value for a later layer is overwritten. A counter moves the same way in each run.
"""

import contextlib
import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_pp._compat.torch_internals import no_overrides, version_of
from lightning_pp.errors import PipelineError
from lightning_pp.state import cells
from lightning_pp.state.backups import Backups
from lightning_pp.state.cells import Address, Reach
from lightning_pp.state.rest import require_undoable
from lightning_pp.state.snapshots import Snapshot, is_long
from lightning_pp.state.variables import Variable

_NUMBERS = int, float, np.integer, np.floating


class _Entries(NamedTuple):
    """This stands for a sequence. Of a long one, it has only the ends."""

    length: int
    items: list[Any]


class _Move(NamedTuple):
    direction: int
    is_step: bool  # by exactly one, or by entries at a sequence's end. Two in a row show a counter that wraps round.


class _Reading:
    """A reading is the state of the variables, and of what they hold, at one time."""

    def __init__(self, variables: Sequence[Variable], excluded: Collection[int]) -> None:
        self._variables, self._values = variables, [variable.read() for variable in variables]
        named, seen = [((each.name,), value) for each, value in zip(variables, self._values, strict=True)], {*excluded}
        parts = [part for path, value in named for part in cells.walk(value, path, Reach.USERS_OBJECTS, seen)]
        with no_overrides():
            parts = [(path, part) for path, part in parts if not (isinstance(part, Tensor) and part.requires_grad)]
        self._snapshot, self.long = Snapshot(parts), [(path, part, len(part)) for path, part in parts if is_long(part)]
        self.tensors = self._snapshot.tensors
        self._versions = self._read_versions()
        self._amounts = dict(itertools.chain(_numbers(named), *itertools.starmap(_amounts_in, parts)))

    def is_current(self) -> bool:
        is_bound_alike = all(map(operator.is_, (variable.read() for variable in self._variables), self._values))
        return is_bound_alike and self._snapshot.is_current() and self._read_versions() == self._versions

    def moves_since(self, earlier: "_Reading") -> dict[Address, _Move]:
        if earlier is self:
            return {}
        moves = {path: _move(earlier._amounts.get(path), amount) for path, amount in self._amounts.items()}
        written = {key for key, version in self._versions.items() if earlier._versions.get(key, version) != version}
        moves.update((path, _Move(1, is_step=True)) for path, tensor in self.tensors if id(tensor) in written)
        return {path: move for path, move in moves.items() if move is not None}

    def restore(self) -> None:
        for variable, value in zip(self._variables, self._values, strict=True):
            if variable.read() is not value:
                variable.write(value)
        self._snapshot.restore()

    def _read_versions(self) -> dict[int, int]:
        with no_overrides():
            return {id(tensor): version_of(tensor) for _, tensor in self.tensors}


class Counters:
    """An instance watches one kind of step, a batch at a time. It looks into no object whose id is `excluded`."""

    def __init__(self, variables: Sequence[Variable], excluded: Collection[int]) -> None:
        self.is_first_batch = True
        self._variables, self._excluded = variables, excluded
        self._latest = _Reading(variables, excluded)
        self._start: tuple[_Reading, Backups] | None = None
        self._copies: list[tuple[Any, Any]] = []  # of the long containers, which only the rare trial runs can afford
        self._moves: dict[Address, list[_Move]] = defaultdict(list)
        self._overwritten: set[Address] = set()  # what has been seen to move both ways, in any batch

    @property
    def found(self) -> str | None:
        """The name of a variable with a counter that this batch's runs have advanced more than once."""
        for path, moves in self._moves.items():
            for first, second in itertools.pairwise(moves):
                if path not in self._overwritten or (first == second and first.is_step):
                    return str(path[0])
        return None

    @property
    def have_moved(self) -> bool:
        """Whether anything that might be a counter differs from what it was before the batch."""
        return self._start is not None and bool(self._read().moves_since(self._start[0]))

    @contextlib.contextmanager
    def watching(self, on_trial: bool) -> Iterator[None]:
        """Enter this around a run. One that leaves the step early may not have tidied up, and so does not count."""
        before = self._read()
        if self._start is None:
            self._start = before, Backups(before.tensors)
            self._copies = [(cell, cells.read(cell)) for _, cell, _ in before.long if on_trial]
        yield
        for path, move in self._read().moves_since(before).items():
            self._moves[path].append(move)
            if move.direction != self._moves[path][0].direction:
                self._overwritten.add(path)

    def undo(self) -> None:
        """Take back all that the batch's runs have done. A counter may have an index or a flag in another variable."""
        if self._start:
            reading, backups = self._start
            for cell, content in self._copies:
                if not cells.holds(cell, content):
                    cells.write(cell, content)
            reading.restore()
            require_undoable(backups.changed(undo=True))
            for name in (path[0] for path, cell, length in reading.long if len(cell) != length):
                raise PipelineError(f"The step has begun to take items out of `{name}`. Take them in a hook.")
        self._forget()

    def end_batch(self) -> None:
        self.is_first_batch &= self._start is None
        self._forget()

    def _forget(self) -> None:
        if self._start:
            self._start[1].release()
        self._start, self._copies = None, []
        self._moves.clear()

    def _read(self) -> _Reading:
        if not self._latest.is_current():
            self._latest = _Reading(self._variables, self._excluded)
        return self._latest


def _numbers(named: Any) -> Iterator[tuple[Address, Any]]:
    return ((path, value) for path, value in named if isinstance(value, _NUMBERS))


def _amounts_in(path: Address, cell: Any) -> Iterator[tuple[Address, Any]]:
    if isinstance(cell, np.ndarray) and cell.dtype.kind in "iuf":
        yield path, cell.sum()
    if isinstance(cell, (list, deque)):
        yield path, _Entries(len(cell), [cell[0], cell[-1]] if is_long(cell) else list(cell))
    if isinstance(cell, (dict, list)) and not is_long(cell):
        items = cell.items() if isinstance(cell, dict) else enumerate(cell)
        yield from _numbers(((*path, key), value) for key, value in items)


def _move(old: Any, new: Any) -> _Move | None:
    if isinstance(new, _Entries):
        old = old if isinstance(old, _Entries) else _Entries(0, [])
        return _Move(1 if new.length >= old.length else -1, is_step=True) if _continues(old, new) else None
    old = old if isinstance(old, _NUMBERS) else 0  # a `Counter` begins with no entry
    direction = int(new > old) - int(new < old)
    return _Move(direction, is_step=bool(new == old + direction)) if direction else None


def _continues(old: _Entries, new: _Entries) -> bool:
    """Return whether a sequence has gained or lost entries at an end, as opposed to being the same or filled anew."""
    if new.length == old.length:  # a full ring keeps its length, while its newest entry moves inwards
        ends = (end for end in (0, -1) if new.length and old.items[end] is not new.items[end])
        return any(item is old.items[end] for end in ends for item in new.items)
    is_whole = len(old.items) == old.length and len(new.items) == new.length
    return not is_whole or any(all(map(operator.is_, way(old.items), way(new.items))) for way in (iter, reversed))
