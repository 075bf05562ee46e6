"""Every call in a forward needs a collective in the backward, on every rank, even one that never uses its output.

`PendingCollectives` records which of those this rank still owes for one forward, and whether that forward has failed.
Graph nodes hold the record, so it must hold no tensor of the graph: such a cycle would never be collected.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_pp._compat.batchnorm_internals import after_backward
from lightning_pp.batchnorm.channel import Header, Kind, channel_of
from lightning_pp.batchnorm.errors import BatchNormError, PeerFailedError
from lightning_pp.batchnorm.kernels import Statistics
from lightning_pp.batchnorm.registry import Registry


class Reach(IntEnum):
    """This says how far a rank's backward came with a call."""

    NO_PART = 0  # the rank gave no samples, or gave them without autograd
    MISSED = 1
    UNUSED = 2
    USED = 3


@dataclass
class Call:
    """At least one rank has made this call of a layer."""

    layer: int
    statistics: Statistics
    turn: int | None  # among the calls that have a backward round. None if no rank's input needs a gradient.
    has_node: bool = False  # with samples, on this rank


_END = -1  # in place of a turn
_in_backward: list["PendingCollectives"] = []


class PendingCollectives:
    def __init__(self, registry: Registry, group: Any, device: torch.device) -> None:
        self.registry, self.group, self.device = registry, group, device
        self.calls: list[Call] = []  # those that have a backward round
        self.is_closed = self.has_begun_backward = False
        self._channel = channel_of(group)
        self._number = 0
        self._owed = 0  # rounds of the running backward
        self._failure: tuple[type[Exception], str] | None = None

    def open(self) -> None:
        self._number = self._channel.passes + 1
        _in_backward[:] = [other for other in _in_backward if other.group is not self.group]  # these raised

    def round(self, header: Header, rows: Tensor | None = None) -> tuple[list[Header], Tensor]:
        self.raise_if_failed()
        header = header._replace(model=self.registry.fingerprint, number=self._number)
        self._failure = BatchNormError, "A collective of batch norm failed earlier in this pass."
        headers, gathered = self._channel.round(self.group, self.device, header, rows)
        self._failure = None
        if failed := [rank for rank, other in enumerate(headers) if other.kind == Kind.FAILED]:
            self.stop(f"Replica {failed[0]} failed, so batch norm cannot go on. See its error.", PeerFailedError)
        backward = header.kind == Kind.BACKWARD
        if any((other.kind == Kind.BACKWARD) != backward for other in headers):
            self.stop(
                "Some replicas are in a backward through batch norm while others are in a forward. Every replica "
                "must call the model and `backward` equally often, and in the same order."
            )
        if any(other.model != header.model for other in headers):
            self.stop(
                "The replicas are running different models, or batch norms of different names or widths. Convert the "
                "same modules in the same order on every rank, or better the one module that holds them all."
            )
        if not backward:
            self._number = self._channel.passes = max(other.number for other in headers)
        return headers, gathered

    def stop(self, message: str, kind: type[Exception] = BatchNormError) -> NoReturn:
        """Raise an error that all ranks have read from one round. None of them comes to another round of this pass."""
        self._fail(kind, message)
        raise kind(message)

    def raise_if_failed(self) -> None:
        if self._failure is not None:
            raise self._failure[0](self._failure[1])

    def give_up(self) -> None:
        """Tell the peers, who are in a round or will come to one, unless the pass has failed already."""
        if self._failure is None:
            self._fail(BatchNormError, "This pass failed earlier, so batch norm cannot go on with it.")
            self._channel.round(self.group, self.device, Header(Kind.FAILED), None)

    def give_up_backward(self) -> None:
        if self._owed or (self.calls and not self.has_begun_backward):
            self.give_up()

    def leave_to_user(self) -> None:
        """No driver will see to it that every rank runs this pass's backward, or none."""
        self._channel.loose.add(self._number)

    def begin_backward(self) -> None:
        """Any node may call this. Rounds that no node asks for are held before the next one, or at the end."""
        self.raise_if_failed()
        if not self.is_closed:
            raise BatchNormError(
                "A backward reached a batch norm before the converted model had returned. With manual optimisation, "
                "pass each network to `OrderedSyncBatchNorm.convert`, and not the module that calls `backward`."
            )
        if self not in _in_backward:
            self.has_begun_backward, self._owed = True, len(self.calls)
            _in_backward.append(self)
            self._channel.loose.discard(self._number)
            after_backward(self._after_backward)

    def share(self, turn: int, sums: Tensor | None) -> Tensor | None:
        """Return all ranks' gradient sums for a call, or None if no rank has used its output."""
        self.begin_backward()
        if turn >= self._owed:
            self.give_up_backward()
            raise BatchNormError(
                f"The backward of `{self._name(turn)}` came after that of an earlier batch norm. If it is in a "
                "checkpoint, pass `use_reentrant=False`."
            )
        self._catch_up(turn + 1)
        return self._backward_round(Reach.UNUSED if sums is None else Reach.USED, sums)

    def _fail(self, kind: type[Exception], message: str) -> None:
        self._failure = kind, message
        self._channel.loose.clear()  # the ranks may no longer agree on them

    def _after_backward(self) -> None:
        for collectives in self._running():
            collectives.end_backward()
        # A peer's loss may also come from an earlier pass. It must not be left waiting there.
        if earlier := {number for number in self._channel.loose if number < self._number}:
            self._channel.loose -= earlier
            self._agreed_round(Header(Kind.BACKWARD, turn=_END), None)

    def _running(self) -> list["PendingCollectives"]:
        """Return the group's passes that this backward has reached, the latest first."""
        sound = [
            collectives
            for collectives in _in_backward
            if collectives.group is self.group and collectives._failure is None
        ]
        return sorted(sound, key=lambda collectives: -collectives._number)

    def end_backward(self) -> None:
        if self in _in_backward:
            _in_backward.remove(self)
            self._catch_up(0)

    def _catch_up(self, owed: int) -> None:
        # One loss may come from several passes. Autograd is through with the later ones.
        for other in self._running():
            if other._number > self._number:
                other.end_backward()
        while self._owed > owed:
            self._backward_round(Reach.MISSED if self.calls[self._owed - 1].has_node else Reach.NO_PART, None)

    def _backward_round(self, reach: Reach, sums: Tensor | None) -> Tensor | None:
        turn = self._owed = self._owed - 1
        call = self.calls[turn]
        width = len(call.statistics.mean)
        header = Header(Kind.BACKWARD, layer=call.layer, width=width, turn=turn, gradient=reach)
        headers, rows = self._agreed_round(header, sums)
        reaches = [other.gradient for other in headers]
        if Reach.MISSED in reaches and max(reaches) > Reach.MISSED:
            self.stop(
                f"Replica {reaches.index(Reach.MISSED)} gave samples to `{self._name(turn)}`, but its backward did not "
                "come there, while another's did. Compute the loss from what the converted model returns, and ask "
                "for the same gradients on every replica."
            )
        return rows[:, :, :width].sum(0) if Reach.USED in reaches else None

    def _agreed_round(self, header: Header, sums: Tensor | None) -> tuple[list[Header], Tensor]:
        headers, rows = self.round(header, sums)
        if len({(other.number, other.turn) for other in headers}) > 1:
            places = ", ".join(
                "the end" if other.turn == _END else f"`{self.registry.names[other.layer]}` of forward {other.number}"
                for other in headers
            )
            self.stop(
                f"The replicas have come to different places in the backward: {places}. All replicas must use the "
                "results of the same calls of the model, and run their backwards in the same order."
            )
        return headers, rows

    def _name(self, turn: int) -> str:
        return self.registry.names[self.calls[turn].layer]
