"""Notice a step that keeps a record in a list outside the module: in a global, a closure or a class attribute.

Each run of the step would add to it, so such a step must run once a batch. A list that the step empties and fills
again, to pass tensors between its layers, is no record. The two differ from the second run on.
"""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence

from lightning_pp.state import cells
from lightning_pp.state.cells import Reach
from lightning_pp.trainer.steps.variables import Variable


class Records:
    """An instance watches the trial runs of one batch."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self.growing: str | None = None  # the name of a list that each run adds to
        seen: set[int] = set()
        found = (part for name, read in variables for part in cells.walk(read(), (name,), Reach.CONTAINERS, seen))
        self._lists = [(path[0], cell, len(cell)) for path, cell in found if isinstance(cell, (list, deque))]

    @contextlib.contextmanager
    def on_trial(self) -> Iterator[None]:
        before = [len(cell) for _, cell, _ in self._lists]
        try:
            yield
        except BaseException:
            self._cut_to(before)
            raise
        for (name, cell, first), earlier in zip(self._lists, before, strict=True):
            if first < earlier < len(cell):
                self.growing = name

    def restore(self) -> None:
        """Take back what the trial runs have added."""
        self._cut_to([first for _, _, first in self._lists])

    def _cut_to(self, lengths: list[int]) -> None:
        for (_, cell, _), length in zip(self._lists, lengths, strict=True):
            while len(cell) > length:
                cell.pop()
