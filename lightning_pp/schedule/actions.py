"""The vocabulary of schedules."""

from enum import IntEnum
from typing import NamedTuple


class Kind(IntEnum):
    FORWARD = 0
    BACKWARD = 1


class Action(NamedTuple):
    kind: Kind
    chunk: int
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.kind.name.lower()} of chunk {self.chunk}, micro-batch {self.micro_batch}"


class Message(NamedTuple):
    """Activations on their way to a later chunk, or gradients on their way to an earlier one."""

    kind: Kind
    source: int
    target: int
    micro_batch: int


Placement = tuple[int, ...]  # chunk -> stage
Edge = tuple[int, int]  # a chunk, and a later chunk that it sends to
Schedule = tuple[tuple[Action, ...], ...]  # stage -> its actions, in order
