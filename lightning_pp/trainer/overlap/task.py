"""Describe several batches of an accumulation window as one task, whose micro-batches they are."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_pp._compat import lightning_internals
from lightning_pp.microbatch.joined_batch import JoinedBatch
from lightning_pp.microbatch.splitting import MicroBatch
from lightning_pp.microbatch.verdict import Policy
from lightning_pp.replay.chunks import Start
from lightning_pp.runtime.task import Mode, Outcome
from lightning_pp.trainer.steps.tasks import Evaluation, Training

NAME = "training_step over a window"


class Member(NamedTuple):
    """One batch of a window."""

    batch: Any
    rest: tuple[Any, ...]  # the step's other arguments
    position: Any  # the training loop's counters during its step
    task: Training


class _Numbered(NamedTuple):
    """Planning and recomputation hand a step only its data, so the data says which batch it is.

    The number also keeps the fast path from giving one batch the calls of another, whose position was different.
    """

    number: int
    batch: Any


class WindowTraining(Evaluation):
    """Each batch has a task of its own, which scales its loss and keeps its results. This one routes to them."""

    training = True

    def __init__(self, members: Sequence[Member]) -> None:
        first = self._first = members[0].task
        super().__init__(NAME, first.call, first.splitter, first.seed_parts)
        self.members, self.policy = members, Policy.APART
        self.batch_seed, self.closes_window = first.batch_seed, members[-1].task.closes_window
        self.overlaps = int(min(self.trainer.accumulate_grad_batches, self.trainer.num_training_batches))
        self._was_stopping = self.trainer.should_stop
        self._stops: dict[int, bool] = {}

    def seed(self, index: int) -> int:
        return self._first.seed(index)

    def split(self, batch: Any) -> list[MicroBatch]:
        """An empty batch has no piece, and is in no group with others."""
        pieces = (piece for each in batch for piece in self.splitter.split_in_one(each))
        return [MicroBatch(_Numbered(number, piece.data), piece.samples) for number, piece in enumerate(pieces)]

    def step(self, data: Any, mode: Mode = Mode.TRIAL, muted: bool = True) -> Any:
        member = self.members[data.number]
        self.call.rest = member.rest
        with self._as(member):
            output = member.task.step(data.batch, mode, muted)
            self._stops[data.number] = self.trainer.should_stop and not self._was_stopping
        return output

    def begin(self, micro_batches: list[MicroBatch]) -> None:
        self._stops = {}
        for number, member in enumerate(self.members):
            member.task.begin([MicroBatch(each.data.batch, each.samples) for each in micro_batches[number:][:1]])

    def finish(self, index: int, output: Any) -> Start | None:
        member = self.members[index]
        start = member.task.finish(0, output)

        def backward(loss: Tensor) -> None:
            assert start is not None
            with self._as(member):
                start.run(loss)

        return start and Start(start.loss, backward)

    def dry_run(self, micro_batch: MicroBatch, output: Any) -> Start | None:
        return self._first.dry_run(micro_batch, output)

    def calibration(self) -> Any:
        return self._first.calibration()

    def calibrate(self, calibration: Any) -> None:
        self._first.calibrate(calibration)

    def conclude(self, can_send: Callable[[Any], bool], joined: JoinedBatch | None) -> tuple[Any, Any, Any]:
        outputs, sendable, summaries = zip(*(m.task.conclude(can_send, None) for m in self.members), strict=True)
        return outputs, sendable, summaries

    def agrees(self, summary: Any, other: Any) -> bool:
        return all(map(self._first.agrees, summary, other))

    def report(self, notes: dict[tuple[int, int], list[Any]], whole_notes: list[Any] | None) -> Any:
        reports = []
        for number, member in enumerate(self.members):
            own = {(0, chunk): calls for (index, chunk), calls in notes.items() if index == number}
            reports.append(member.task.report(own, None)._replace(should_stop=self._stops.get(number, False)))
        return reports

    @contextlib.contextmanager
    def _as(self, member: Member) -> Iterator[None]:
        """Show the Trainer as it is for that batch. A request to stop takes effect when the batch's turn comes."""
        try:
            with lightning_internals.at_position(self.trainer, member.position):
                yield
        finally:
            self.trainer.should_stop = self._was_stopping


def outcome_of(number: int, outcome: Outcome) -> Outcome:
    """Return one batch's part of a `WindowTraining`'s outcome."""
    reports = [[report[number] for report in replica] for replica in outcome.reports]
    return Outcome(outcome.output[number], [summaries[number] for summaries in outcome.summaries], reports)
