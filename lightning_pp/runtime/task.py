"""What the pipeline needs to know about the step that it runs, and what it gives back."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.optim import Optimizer

from lightning_pp.microbatch.joined_batch import JoinedBatch
from lightning_pp.microbatch.ladder import Step
from lightning_pp.microbatch.splitting import MicroBatch
from lightning_pp.replay.chunks import Start


class Task(Step, Protocol):
    """One batch of one kind of step. Steps of one name share a route."""

    closes_window: bool
    why_lockstep: str | None  # a clause, if the step needs lockstep whatever it does
    precedes_plan: bool  # if so, it runs in lockstep, and is no basis for a plan
    optimizes: bool  # whether the step runs its own backwards and optimizers
    takes_iterator: bool  # in place of a batch

    @property
    def is_seeded(self) -> bool:
        """Whether it has a random stream of its own in lockstep too. If not, it goes on with the global one."""

    @property
    def optimizers(self) -> Sequence[Optimizer]: ...
    @property
    def effect(self) -> str | None:
        """A clause, if a trial run has changed something outside the module."""

    def split(self, batch: Any) -> list[MicroBatch]: ...
    def pieces_to_check(self, batch: Any, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """The micro-batches, or smaller ones if a single one must be joined with other replicas'."""

    def step(self, data: Any, muted: bool = True) -> Any:
        """Loggers take nothing from a `muted` step."""

    def begin(self, micro_batches: list[MicroBatch]) -> None:
        """Start an attempt at the batch."""

    def finish(self, index: int, output: Any) -> Start | None:
        """Take the output of a micro-batch that is a batch of its own. Return what starts its backward."""

    def score(self, index: int, output: Any, split_metrics: Collection[str]) -> None:
        """Take the output of a micro-batch that is joined with the others."""

    def objective(self, output: Any) -> Tensor | None:
        """What the backwards of joined micro-batches add up to the gradient of, given the whole batch's output."""

    def backward(self, loss: Tensor) -> None: ...
    def calibration(self) -> Any:
        """What a survey taught the task. Every rank's task is then given it through `calibrate`."""

    def calibrate(self, calibration: Any) -> None: ...
    def conclude(self, can_send: Callable[[Any], bool], joined: JoinedBatch | None) -> tuple[Any, Any, Any]:
        """On the last stage: the batch's output, as much of it as the other stages can have, and a summary for all."""

    def report(self, notes: dict[tuple[int, int], list[Any]], whole_notes: list[Any] | None) -> Any:
        """On every stage: something small for every rank, from the notes of its passes by micro-batch and chunk.

        The notes of a whole pass take the place of all others of the replica.
        """


class Outcome(NamedTuple):
    output: Any
    summaries: list[Any]  # by replica
    reports: list[list[Any]]  # by replica, then from the last stage to the first
    has_rough_logs: bool = False  # whether a whole pass for the logs has failed
