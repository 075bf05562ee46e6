"""Define the interface for adding up gradients over micro-batches, replicas and the copies of tied parameters."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lightning_pp.replay.chunks import Worker
from lightning_pp.replay.plan import Route
from lightning_pp.schedule.actions import Action


class Tally(NamedTuple):
    """A rank sends this to the others to describe the gradients that it has contributed."""

    present: dict[Any, int | None]  # parameter -> sparse dimensions. If no rank lists it, its `.grad` stays None.
    outdated: bool  # whether a gradient changed after its bucket's all-reduce had begun


def sparse_everywhere(tallies: Sequence[Tally]) -> dict[Any, int | None]:
    """Map each parameter with a gradient on any rank to its sparse dimensions, if it is sparse on all that have one."""
    present: dict[Any, int | None] = {}
    for tally in tallies:
        present.update({key: present.get(key, dims) and dims for key, dims in tally.present.items()})
    return present


class GradientReducer:
    """This base class serves steps that have no gradients. All ranks must call the same methods in the same order."""

    @contextlib.contextmanager
    def adding(self, route: Route, closes_window: bool, must_undo: bool) -> Iterator[None]:
        """Enter this around an attempt at a batch. With `must_undo`, `drop` has to undo the attempt's backwards."""
        yield

    def add_all(self, route: Route, closes_window: bool) -> None:
        """Call this in place of `adding` if the batch's gradients are already complete."""
        with self.adding(route, closes_window, must_undo=False):
            pass

    def before(self, action: Action, is_last_micro_batch: bool) -> None:
        pass

    def after(self, action: Action, worker: Worker) -> None:
        """Call this after each action, even one that was skipped."""

    def after_transfers(self) -> None:
        """Call this if actions remain when the stage has launched the last of its sends and receives."""

    def tally(self) -> Tally | None:
        return None

    def drop(self) -> bool:
        """Discard a failed attempt. Return whether the gradients are as they were at the start of the batch."""
        return False

    def collect(self, tallies: Sequence[Tally]) -> None:
        """Finish the reduction after a successful attempt."""
