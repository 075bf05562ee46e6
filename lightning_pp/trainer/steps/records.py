"""Notice a step that keeps a record in a list outside the module: in a global, a closure or a class attribute.

Each run of the step would add to it, so such a step must run once a batch. A list that the step fills only once, or
empties and fills again to pass tensors between its layers, is no record. They differ from the second run on.
"""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from lightning_pp.state import cells
from lightning_pp.state.cells import Reach
from lightning_pp.state.snapshots import Snapshot
from lightning_pp.trainer.steps.variables import Variable


class Records:
    """An instance watches the trial runs of one batch, and its first real run."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self.growing: str | None = None  # the name of a list that each run adds to
        seen: set[int] = set()
        found = [part for name, read in variables for part in cells.walk(read(), (name,), Reach.CONTAINERS, seen)]
        self._lists = [(path[0], cell, len(cell)) for path, cell in found if isinstance(cell, (list, deque))]
        self._start = Snapshot(part for part in found if isinstance(part[1], cells.CONTAINERS))

    @contextlib.contextmanager
    def on_trial(self) -> Iterator[None]:
        with self._grown_again() as grown:
            yield
        self.growing = next((name for name, *_ in grown), self.growing)

    @contextlib.contextmanager
    def in_earnest(self) -> Iterator[None]:
        """Take back the trial runs' entries. If there was only one trial, this run shows which those are."""
        self.restore()
        with self._grown_again() as grown:
            yield
        for _, cell, first, earlier in grown:
            entries = list(cell)
            cells.write(cell, entries[:first] + entries[earlier:])

    def restore(self) -> None:
        """If a list is a record, restore all the containers, since another may have an index into it."""
        if self.growing:
            self._start.restore()

    @contextlib.contextmanager
    def _grown_again(self) -> Iterator[list[tuple[str, Any, int, int]]]:
        """On exit, the yielded list has those that had grown and are longer again, with their two earlier lengths."""
        before = [(name, cell, first, len(cell), cell[-1]) for name, cell, first in self._lists if len(cell) > first]
        yield (grown := [])
        grown += [
            (name, cell, first, n) for name, cell, first, n, last in before if len(cell) > n and cell[n - 1] is last
        ]
