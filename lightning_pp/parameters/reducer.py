"""What the pipeline asks of a way to add up gradients over micro-batches, replicas and tied copies."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lightning_pp.replay.chunks import Worker
from lightning_pp.replay.plan import Route
from lightning_pp.schedule.actions import Action


class Tally(NamedTuple):
    """What a rank tells the others about the gradients that it put into the sums."""

    present: dict[Any, int | None]  # parameter -> sparse dimensions. Absent everywhere means None.
    outdated: bool  # whether a gradient changed after its bucket had left


def sparse_everywhere(tallies: Sequence[Tally]) -> dict[Any, int | None]:
    """The parameters that have a gradient on any rank, with its sparse dimensions if it is sparse on all."""
    present: dict[Any, int | None] = {}
    for tally in tallies:
        present.update({key: present.get(key, dims) and dims for key, dims in tally.present.items()})
    return present


class GradientReducer:
    """This base serves steps that have no gradients. All ranks call these methods alike."""

    @contextlib.contextmanager
    def adding(self, route: Route, closes_window: bool, must_undo: bool) -> Iterator[None]:
        """Around an attempt at a batch. With `must_undo`, `drop` has to take back its backwards."""
        yield

    def before(self, action: Action, is_last_micro_batch: bool) -> None:
        pass

    def after(self, action: Action, worker: Worker) -> None:
        """Also for an action that was skipped."""

    def tally(self) -> Tally | None:
        return None

    def drop(self) -> bool:
        """The attempt has failed. Return whether the gradients are back at the start of the batch."""
        return False

    def collect(self, tallies: Sequence[Tally]) -> None:
        """The attempt has succeeded."""
