"""Define the types from which schedules are built. A chunk is a consecutive part of the step, run by one stage."""

from enum import IntEnum
from typing import NamedTuple

from lightning_pp.errors import PipelineError


class Kind(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    WEIGHTS = 2  # the weight gradients that a split backward left for later; nobody waits for them


class Action(NamedTuple):
    kind: Kind
    chunk: int
    micro_batch: int

    def __str__(self) -> str:
        name = "weight backward" if self.kind is Kind.WEIGHTS else self.kind.name.lower()
        return f"{name} of chunk {self.chunk}, micro-batch {self.micro_batch}"


class Span(NamedTuple):
    action: Action
    start: float
    end: float


class DeadlockError(PipelineError):
    """The stages would wait for each other for ever."""


class Message(NamedTuple):
    """Identifies activations sent to a later chunk, or gradients sent to an earlier one."""

    kind: Kind
    source: int
    target: int
    micro_batch: int


class Cost(NamedTuple):
    """Holds one chunk's costs for one micro-batch. The first three are durations, and can be indexed by `Kind`."""

    forward: float = 1.0
    backward: float = 1.0  # without the weight gradients
    weights: float = 1.0
    latency: float = 0.0  # of a message to or from the chunk before, if that is on another stage
    activations: float = 1.0  # held from the forward until the last part of the backward


Placement = tuple[int, ...]  # chunk -> stage
Edge = tuple[int, int]  # a chunk, and a later chunk that it sends to
Schedule = tuple[tuple[Action, ...], ...]  # stage -> its actions, in order


def splits_backward(schedule: Schedule) -> bool:
    return any(actions[-1].kind is Kind.WEIGHTS for actions in schedule if actions)
