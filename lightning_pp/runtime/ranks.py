"""Which rank is which stage of which replica, and the process groups between them."""

import atexit
import contextlib
import math
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from lightning_pp.errors import PipelineError
from lightning_pp.runtime.failures import Failure
from lightning_pp.runtime.whereabouts import waits_for

Error = TypeVar("Error", bound=BaseException)

# Groups hold threads and sockets, so every Trainer in a process shares them. The key begins with the world group.
_groups: dict[tuple[Any, ...], Any] = {}
_LENGTH = np.dtype(np.int64).itemsize
_NEVER_SENT = 2**20  # a gloo tag


@atexit.register
def _let_gloo_finish() -> None:
    """gloo's threads need the GIL to free a finished collective's tensors, and abort the process if Python has gone."""
    if _groups:
        time.sleep(0.1)


class Want(NamedTuple):
    """In an exchange: the weights that a rank wishes to borrow. With none, it only waits until no rank wants any.

    A rank in a hook says how far it has come. The hindmost go first, whether to borrow or, with no indices, to edit.
    """

    indices: tuple[int, ...] = ()
    progress: float = math.inf


def count_replicas(world_size: int, stages: int) -> int:
    if world_size % stages:
        fits = ", ".join(str(count) for count in range(1, world_size + 1) if world_size % count == 0)
        raise PipelineError(
            f"`stages={stages}` does not divide the {world_size} ranks (devices times nodes) into whole pipelines. "
            f"Set `stages` to one of {fits}, or use a multiple of {stages} devices."
        )
    return world_size // stages


class Ranks:
    """Replica r's last stage is rank r, so rank 0 has the loss, and the ranks of one stage are neighbours.

    Making this, and asking for a group for the first time, are collective over the world.
    """

    def __init__(self, stages: int, device: torch.device, timeout: timedelta | None) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.stages, self.replicas = stages, count_replicas(self.size, stages)
        self.stage, self.replica = stages - 1 - self.rank // self.replicas, self.rank % self.replicas
        self.last_stage = stages - 1
        self.is_last = self.stage == self.last_stage
        self.device = device
        self.timeout = timeout
        self.in_batch = False
        self.agreed: BaseException | None = None  # the exception that every rank has raised
        self.serve: Callable[[dict[int, Want]], None] | None = None  # hands over what the ranks want
        self.horizon: float = 0  # the progress that the other stages have made, and wait at until the next exchange
        self._is_open_to_wants = self._may_be_wanted = False
        self._capacity = 2048
        self._met_for_the_last_time = False
        self.host = self.group(range(self.size), "host", "gloo")
        pipelines = [[self.rank_of(stage, replica) for stage in range(stages)] for replica in range(self.replicas)]
        self.pipeline = [self.group(members, "pipeline") for members in pipelines][self.replica]
        self.peers = self.peers_for("users")
        self._meeting = self.peers_for("meeting", "gloo")
        self._farewell: Any = None

    def rank_of(self, stage: int, replica: int | None = None) -> int:
        return (self.last_stage - stage) * self.replicas + (self.replica if replica is None else replica)

    def place_of(self, rank: int) -> str:
        stage = f"stage {self.last_stage - rank // self.replicas}"
        return stage if self.replicas == 1 else f"{stage} of replica {rank % self.replicas}"

    def agree_on(self, error: Error) -> Error:
        """Every rank is about to raise this, so they can still put the model together."""
        self.agreed = error
        return error

    def sever(self) -> None:
        """Make every wait on gloo fail, here and at the other end. Any thread may call it.

        gloo has no abort, but it closes a group's connections when a receive times out.
        """
        for group in (dist.group.WORLD, *(group for key, group in _groups.items() if key[0] is dist.group.WORLD)):
            if isinstance(group, dist.ProcessGroup) and "gloo" in dist.get_backend(group):
                for peer in set(dist.get_process_group_ranks(group)) - {self.rank}:
                    with contextlib.suppress(RuntimeError):
                        work: Any = dist.irecv(torch.zeros(1), peer, group, _NEVER_SENT)
                        work.wait(timedelta(milliseconds=1))

    def holding(self, stages: Iterable[int]) -> list[int]:
        return [self.rank_of(stage, replica) for stage in stages for replica in range(self.replicas)]

    def peers_for(self, purpose: str, backend: str | None = None) -> Any:
        """A group of the ranks that hold the same stage."""
        return [self.group(self.holding([stage]), purpose, backend) for stage in range(self.stages)][self.stage]

    def group(self, members: Iterable[int], purpose: Any, backend: str | None = None) -> Any:
        """A group for this purpose alone, so that no other traffic can come between. None for a single rank."""
        members = tuple(sorted(members))
        key = dist.group.WORLD, members, purpose, backend, self.timeout
        if key not in _groups and len(members) > 1:
            _groups[key] = dist.new_group(list(members), timeout=self.timeout, backend=backend)
        return _groups.get(key)

    def exchange(self, item: Any) -> list[Any]:
        """Every rank's small object. Ranks that come with a Want are served, and then awaited again."""
        self.horizon = 0
        while True:
            everyone = self._all_gather(item)
            wants = {rank: other for rank, other in enumerate(everyone) if type(other) is Want}
            busy = {rank: want for rank, want in wants.items() if want != Want()}
            least = min((want.progress for want in busy.values()), default=0)
            hindmost = {rank: want for rank, want in busy.items() if want.progress == least}
            if borrowers := {rank: want for rank, want in hindmost.items() if want.indices}:
                assert self.serve is not None
                self.serve(borrowers)
            elif not busy:
                self._may_be_wanted = self._is_open_to_wants
            if (self.rank in (borrowers or hindmost) or not busy) if type(item) is Want else not wants:
                return everyone

    @contextlib.contextmanager
    def open_to_wants(self) -> Iterator[None]:
        """Around code in which a rank may borrow. Until the next exchange after it, collectives `settle` first."""
        self._is_open_to_wants = self._may_be_wanted = True
        try:
            yield
        finally:
            self._is_open_to_wants = False

    def settle(self) -> None:
        if self._may_be_wanted:
            self.serve_wants()

    @waits_for("every rank to be done with the model's weights")
    def serve_wants(self) -> list[Any]:
        return self.exchange(Want())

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

    @contextlib.contextmanager
    def meetings(self) -> Iterator[None]:
        """Around a schedule, in which the user's step may call collectives."""
        self._met_for_the_last_time = False
        yield
        self.leave()
        if self._farewell is not None:
            self._farewell.wait()
            self._farewell = None

    @waits_for("the other replicas to come to a collective of the step")
    def meet(self) -> bool:
        """Whether every peer has come to join a collective of the user's step."""
        if self._is_open_to_wants:  # a peer may be waiting for weights, which only an exchange can bring
            everyone = self.serve_wants()
            return all(type(everyone[rank]) is Want for rank in self.holding([self.stage]))
        if self._meeting is not None and not self._met_for_the_last_time:
            staying = torch.tensor(1)
            dist.all_reduce(staying, dist.ReduceOp.MIN, group=self._meeting)
            self._met_for_the_last_time = not staying.item()
        return not self._met_for_the_last_time

    def leave(self) -> None:
        """Having failed or finished, answer the peers' next meeting, so that none waits for us in a collective."""
        if self._meeting is not None and not self._met_for_the_last_time and not self._is_open_to_wants:
            self._farewell = dist.all_reduce(torch.tensor(0), dist.ReduceOp.MIN, self._meeting, async_op=True)
            self._met_for_the_last_time = True
