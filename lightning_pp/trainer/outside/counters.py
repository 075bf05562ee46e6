"""Notice a step that keeps a *counter* outside the module: a number or a list that each run of it advances.

Such a step must run once a batch. Other things that steps leave in globals, closures and class attributes do no harm: a
cache is filled once, and a value for a later layer is overwritten. A counter moves the same way in most runs.

What has changed only once is never taken back, since it may be a flag for work that cannot be undone.
"""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from lightning_pp.errors import PipelineError
from lightning_pp.state import cells
from lightning_pp.state.backups import Backups
from lightning_pp.state.cells import Address
from lightning_pp.state.rest import require_undoable
from lightning_pp.state.side_inputs import CODE
from lightning_pp.state.snapshots import parts_of
from lightning_pp.trainer.outside.readings import Move, Reading, parts_in
from lightning_pp.trainer.outside.variables import variables_of


@dataclass
class _Course:
    """This follows one variable through the runs of one batch."""

    start: Reading
    backups: Backups | None
    copies: list[tuple[Any, Any]]  # of the long containers, which only the rare trial runs can afford
    changes: int = 0
    moves: dict[Address, tuple[int, Counter[Move]]] = field(default_factory=dict)  # with the run of the first

    @classmethod
    def beginning_with(cls, start: Reading, on_trial: bool) -> "_Course":
        copies = [(cell, cells.read(cell)) for cell, _ in start.long if on_trial]
        return cls(start, Backups(start.tensors) if start.tensors else None, copies)

    def undo(self) -> None:
        for cell, content in self.copies:
            if not cells.holds(cell, content):
                cells.write(cell, content)
        self.start.restore()
        require_undoable(self.backups.changed(undo=True) if self.backups else [])
        if any(len(cell) < length for cell, length in self.start.long):
            name = self.start.variable.name
            raise PipelineError(f"The step has begun to take items out of `{name}`. Take them in a hook.")

    def release(self) -> None:
        if self.backups:
            self.backups.release()


class Counters:
    """An instance watches one kind of step, a batch at a time."""

    def __init__(self, root: nn.Module, others: Iterable[Any]) -> None:
        """It looks neither into the `others` nor at the module's own state, which are watched in other ways."""
        self.is_first_batch = True
        self._variables = [each for each in variables_of(root) if not isinstance(each.read(), CODE)]
        self._excluded = {*map(id, (*root.modules(), *others))}
        reached, own = {*self._excluded}, set[int]()
        parts = {id(part) for each in self._variables for _, part in parts_in(each.read(), reached)}
        if parts:
            own_parts = {id(part) for _, part in parts_of(dict(root.named_modules()), own)}
            self._excluded |= (parts | reached) & (own_parts | own)
        self._latest: dict[int, Reading] = {}  # this and the next two go by the variable's position
        self._courses: dict[int, _Course] = {}
        self._overwritten: set[tuple[int, Address]] = set()  # what has been seen to move both ways, in any batch
        self._taken: set[str] = set()  # back in this batch
        self._runs = 0

    @property
    def found(self) -> str | None:
        """The name of a variable with a counter that this batch's runs have advanced more than once."""
        for index, course in self._courses.items():
            for path, (first_run, moves) in course.moves.items():
                steps = max(moves[Move(direction, is_step=True)] for direction in (1, -1))  # it may wrap round
                alike = steps if (index, path) in self._overwritten else moves.total()
                if alike > max(1, (self._runs - first_run) / 2):
                    return course.start.variable.name
        return None

    @property
    def is_in_doubt(self) -> bool:
        """Whether the only run so far has moved something, so that a second must show if that is a counter."""
        return self._runs == 1 and any(course.moves for course in self._courses.values())

    def to_take_back(self) -> set[str]:
        """If there is a counter, name all that has changed repeatedly, since it may be an index into another."""
        courses = self._courses.values() if self.found else ()
        return self._taken | {course.start.variable.name for course in courses if course.changes > 1}

    @contextlib.contextmanager
    def watching(self, on_trial: bool) -> Iterator[None]:
        """Enter this around a run. One that leaves the step early may not have tidied up, and so does not count."""
        before = list(map(self._read, range(len(self._variables))))
        for index, reading in enumerate(before):
            if index not in self._courses:
                self._courses[index] = _Course.beginning_with(reading, on_trial)
        yield
        for index, earlier in enumerate(before):
            if (reading := self._read(index)) is not earlier:
                self._note(index, reading.moves_since(earlier))
        self._runs += 1

    def take_back(self, names: Collection[str]) -> None:
        """Make these variables what they were before the batch."""
        self._taken.update(names)
        for index in [index for index, course in self._courses.items() if course.start.variable.name in names]:
            course = self._courses.pop(index)
            try:
                course.undo()
            finally:
                course.release()

    def empty_new_caches(self) -> None:
        """Take the batch's runs back if all that they have done is to store tensors."""
        changed = [(each.start, self._read(index)) for index, each in self._courses.items()]
        changed = [(start, now) for start, now in changed if now is not start]
        if all(len(now.tensors) > len(start.tensors) and not now.moves_since(start) for start, now in changed):
            for start, _ in changed:
                start.restore()

    def end_batch(self) -> None:
        was_watched = bool(self._courses or self._runs)
        for course in self._courses.values():
            course.release()
        self._courses, self._taken, self._runs = {}, set(), 0
        self.is_first_batch &= not was_watched
        if not was_watched:  # old readings would keep alive what the variables have let go
            self._latest.clear()

    def _note(self, index: int, moves: dict[Address, Move]) -> None:
        course = self._courses[index]
        course.changes += 1
        for path, move in moves.items():
            _, counts = course.moves.setdefault(path, (self._runs, Counter()))
            counts[move] += 1
            if any(other.direction != move.direction for other in counts):
                self._overwritten.add((index, path))

    def _read(self, index: int) -> Reading:
        if index not in self._latest or not self._latest[index].is_current():
            self._latest[index] = Reading(self._variables[index], self._excluded)
        return self._latest[index]
