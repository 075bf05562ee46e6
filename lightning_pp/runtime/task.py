"""Define what the pipeline needs to know about the step that it runs, and what it returns."""

from collections.abc import Callable, Collection
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from lightning_pp.microbatch.joined_batch import JoinedBatch
from lightning_pp.microbatch.ladder import Step
from lightning_pp.microbatch.splitting import MicroBatch
from lightning_pp.replay.chunks import Start
from lightning_pp.state.history import History


class NoOverlapError(Exception):
    """A window's batches cannot be pipelined, and have left no trace. Every rank gets this, with the reason."""


class Mode(Enum):
    """A mode says why the step is being called, and so what it may do."""

    TRIAL = auto()  # for planning or a split check: nothing of it lasts
    REPLAYED = auto()  # as one of several runs for a micro-batch
    ONCE = auto()  # as the only run for a micro-batch, on a single stage
    LOCKSTEP = auto()


class Task(Step, Protocol):
    """A task is one batch of one kind of step, such as `training_step`. Tasks of the same name share a route."""

    closes_window: bool
    why_lockstep: str | None  # the reason, as a clause, if the step always needs lockstep
    precedes_plan: bool  # if true, the step runs in lockstep and no plan is made from it
    optimizes: bool  # whether the step runs its own backwards and optimizers
    takes_iterator: bool  # whether the step takes an iterator in place of a batch
    is_seeded: bool  # whether the step gets its own seed in lockstep too. If not, it uses the global RNG state.
    overlaps: int  # if the micro-batches are the batches of a window, how many a full one has; otherwise 0
    chunk: int | None  # the chunk whose forward or backward is running, which the pipeline sets
    could_overlap: int  # what `overlaps` would be under `overlap_accumulation=True`, if that is off and would apply

    @property
    def effect(self) -> str | None:
        """Return a clause that says what a dry run has changed outside the module, or None."""

    @property
    def needs_second_trial(self) -> bool:
        """Return whether a single trial run has left it open if the step has such an effect."""

    def take_back_counters(self) -> None:
        """Undo what the runs so far have counted outside the module. All ranks must call this."""

    def split(self, batch: Any) -> list[MicroBatch]: ...
    def step(self, data: Any, mode: Mode = Mode.TRIAL, muted: bool = True) -> Any:
        """Run the user's step. If it is `muted`, nothing is logged."""

    def begin(self, micro_batches: list[MicroBatch]) -> None:
        """Start an attempt at the batch."""

    def finish(self, index: int, output: Any) -> Start | None:
        """Take the output of a micro-batch that is a batch of its own. Return what starts its backward."""

    def score(self, index: int, output: Any, split_metrics: Collection[str]) -> None:
        """Take the output of a micro-batch that is joined with the others."""

    def objective(self, output: Any) -> Tensor | None:
        """Return the loss in the whole batch's `output`. The joined micro-batches' backwards sum to its gradient."""

    def backward(self, loss: Tensor) -> None: ...
    def calibration(self) -> Any:
        """Return what the task learnt during planning. Every rank's task then receives it through `calibrate`."""

    def calibrate(self, calibration: Any) -> None: ...
    def conclude(self, can_send: Callable[[Any], bool], joined: JoinedBatch | None) -> tuple[Any, Any, Any]:
        """Return the batch's output, the part of it that can be sent, and a summary. Only the last stage calls this.

        The pipeline turns the tensors in a summary or a report into Python numbers, all in one read of the device.
        """

    def agrees(self, summary: Any, other: Any) -> bool:
        """Return whether two summaries of one batch are the same, to rounding."""

    def report(self, notes: dict[tuple[int, int], list[Any]], whole_notes: list[Any] | None) -> Any:
        """Return this stage's small report for all ranks, built from its `notes` by micro-batch and chunk.

        `whole_notes` come from a run of the step on the whole batch, and replace all other notes of the replica.
        """


class Outcome(NamedTuple):
    output: Any
    summaries: list[Any]  # by replica
    reports: list[list[Any]]  # by replica, then from the last stage to the first
    has_rough_logs: bool = False  # whether the logs could not be computed on the whole batch
    history: History | None = None  # if the micro-batches are batches: the module's state after each
