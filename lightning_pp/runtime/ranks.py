"""Small objects between all ranks, and agreement on whether one of them has failed."""

import contextlib
import pickle
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from lightning_pp.runtime.failures import Failure
from lightning_pp.runtime.meetings import Meetings
from lightning_pp.runtime.wants import Wants
from lightning_pp.runtime.whereabouts import waits_for
from lightning_pp.runtime.world import World

Error = TypeVar("Error", bound=BaseException)

_LENGTH = np.dtype(np.int64).itemsize


class Ranks(World):
    """Every method that communicates is collective over the world."""

    def __init__(self, stages: int, device: torch.device, timeout: timedelta | None) -> None:
        super().__init__(stages, device, timeout)
        self.in_batch = False
        self.agreed: BaseException | None = None  # the exception that every rank has raised
        self.wants = Wants(self.rank, self._all_gather)
        self.meetings = Meetings(self, self.wants)
        self._capacity = 2048

    def agree_on(self, error: Error) -> Error:
        """Every rank is about to raise this, so they can still put the model together."""
        self.agreed = error
        return error

    def exchange(self, item: Any) -> list[Any]:
        """Every rank's small object. Ranks that want weights get them first."""
        return self.wants.exchange(item)

    @contextlib.contextmanager
    def all_or_none(self, place: str) -> Iterator[None]:
        """If the block raises on any rank, it raises on all."""
        error = None
        try:
            yield
        except Exception as caught:
            error = caught
        failures = self._compare(None if error is None else Failure.of(error, place, self.rank), place)
        if first := failures[self.rank] or next(filter(None, failures), None):
            raise self.agree_on(first.as_error(error))

    @waits_for("the other ranks, {place}")
    def _compare(self, failure: Failure | None, place: str) -> list[Failure | None]:
        return self.exchange(failure)

    @waits_for("a message from every rank")
    def gather(self, item: Any) -> list[Any]:
        """On rank 0 every rank's object, and elsewhere nothing."""
        if self.host is None:
            return [item]
        everyone = [None] * self.size if self.rank == 0 else []
        dist.gather_object(item, everyone or None, 0, group=self.host)
        return everyone

    def _all_gather(self, item: Any) -> list[Any]:
        """It takes one collective, unless an object is larger than all before it."""
        if self.host is None:
            return [item]
        content = np.frombuffer(pickle.dumps(item), np.uint8)
        while True:
            mine = np.zeros(_LENGTH + self._capacity, np.uint8)
            mine[:_LENGTH].view(np.int64)[0] = len(content)
            mine[_LENGTH:][: len(content)] = content[: self._capacity]
            gathered = np.empty((self.size, len(mine)), np.uint8)
            dist.all_gather(list(torch.from_numpy(gathered)), torch.from_numpy(mine), group=self.host)
            lengths = [int(row[:_LENGTH].view(np.int64)[0]) for row in gathered]
            if max(lengths) <= self._capacity:
                return [pickle.loads(row[_LENGTH:][:n].tobytes()) for row, n in zip(gathered, lengths, strict=True)]
            self._capacity = 2 * max(lengths)

    @waits_for("a message from rank {source}")
    def broadcast(self, item: Any, source: int) -> Any:
        box = [item]
        if self.host is not None:
            dist.broadcast_object_list(box, source, group=self.host)
        return box[0]
