"""Exchange small objects between all ranks, and let them agree on whether one of them has failed."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_pp.distributed.barrier import ReplicaBarrier
from lightning_pp.distributed.failures import Failure
from lightning_pp.distributed.fetch_requests import FetchRequests
from lightning_pp.distributed.gathering import begin_exchange
from lightning_pp.distributed.hang_report import waits_for
from lightning_pp.distributed.world import World

Error = TypeVar("Error", bound=BaseException)

_SHARDS_APART = timedelta(seconds=20)  # their collectives keep shards much closer than this


class Ranks(World):
    """All ranks must call each method that communicates."""

    def __init__(self, stages: int, device: torch.device, timeout: timedelta | None, shards: int = 1) -> None:
        super().__init__(stages, device, timeout, shards)
        self._in_batch = False
        self.agreed: BaseException | None = None  # the exception that every rank has raised
        self.fetch_requests = FetchRequests(self.rank, lambda item: begin_exchange(item, self.host)())
        self.barrier = ReplicaBarrier(self)
        self.lone_failure: BaseException | None = None  # an exception that the other shards of this stage have not had
        self._failing = self.shards_for("failures", "gloo") if shards > 1 else None

    @property
    def in_batch(self) -> bool:
        """Whether a batch is running, or has broken off. The ranks may then be anywhere, so none may wait for all."""
        return self._in_batch

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        self._in_batch = True
        try:
            yield
        except BaseException as error:
            self._in_batch = error is not self.agreed
            raise
        self._in_batch = False

    def break_off(self) -> None:
        """Record that an update is half made, so that no checkpoint is saved."""
        self._in_batch = True

    def raise_if_alone(self, error: BaseException) -> None:
        """Call this after an exception in a step. Tensor-parallel shards can recover only if all of them have one."""
        if self._failing is not None:
            try:
                self._failing.allreduce([torch.zeros(1, device="cpu")]).wait(
                    min(_SHARDS_APART, self.timeout or _SHARDS_APART)
                )
            except RuntimeError:  # the others wait in a layer's collective
                self.lone_failure = error
                raise error from error.__cause__

    def settle(self) -> None:
        """Serve the fetch requests of hooks before a collective, at which a waiting rank would miss them."""
        if not self._in_batch:
            self.fetch_requests.settle()

    def agree_on(self, error: Error) -> Error:
        """Record that every rank is about to raise this error, so that they can still reassemble the model."""
        self.agreed = error
        return error

    def exchange(self, item: Any) -> list[Any]:
        """Return every rank's small object. Pending fetch requests for weights are served first."""
        return self.fetch_requests.exchange(item)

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
        """Return every rank's object on rank 0, and an empty list elsewhere."""
        if self.host is None:
            return [item]
        everyone = [None] * self.size if self.rank == 0 else []
        dist.gather_object(item, everyone or None, 0, group=self.host)
        return everyone

    @waits_for("a message from rank {source}")
    def broadcast(self, item: Any, source: int) -> Any:
        box = [item]
        if self.host is not None:
            dist.broadcast_object_list(box, source, group=self.host)
        return box[0]
