"""What the pipeline needs to know about the step that it runs, and what it gives back."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from lightning_pp.partition.chunks import Start
from lightning_pp.partition.microbatches import MicroBatch


class Tried(NamedTuple):
    output: Any
    notes: list[Any]
    rounding: float  # the machine epsilon of the coarsest type in use


TryOut = Callable[[Callable[[Any], Any], Any, int], Tried]  # runs a step on data with a seed, with no lasting effect


class Task(Protocol):
    """One batch of one kind of step."""

    name: str  # steps of one name share a route
    training: bool
    closes_window: bool
    pipelined: bool  # if not, the last stage runs the step alone

    def split(self, batch: Any) -> list[MicroBatch]: ...
    def seed(self, index: int) -> int: ...
    def step(self, data: Any) -> Any: ...
    def begin(self, micro_batches: list[MicroBatch]) -> None:
        """Start an attempt at the batch."""

    def finish(self, index: int, output: Any) -> Start | None:
        """Take a micro-batch's output, on the last stage. Return what starts its backward, if it has one."""

    def examine(self, try_out: TryOut, micro_batches: list[MicroBatch], /) -> None:
        """Before the first survey, on the rank that does it."""

    def rehearse(self, micro_batch: MicroBatch, output: Any) -> Start | None:
        """The same in a survey, where nothing counts."""

    def calibration(self) -> Any:
        """What a survey taught the task. Every rank's task is then given it through `calibrate`."""

    def calibrate(self, calibration: Any) -> None: ...
    def conclude(self, can_send: Callable[[Any], bool]) -> tuple[Any, Any, Any]:
        """On the last stage: the batch's output, as much of it as the other stages can have, and a summary for all."""

    def report(self, notes: dict[tuple[int, int], list[Any]]) -> Any:
        """On every stage: something small for every rank, from the notes of its passes by micro-batch and chunk."""


class Outcome(NamedTuple):
    output: Any
    summaries: list[Any]  # by replica
    reports: list[list[Any]]  # by replica, then from the last stage to the first
