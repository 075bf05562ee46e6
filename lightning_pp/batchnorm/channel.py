"""Batch norm uses one kind of collective, called a round, whatever a rank has to say.

Every round gathers messages of one size, so any two ranks' rounds fit together, and a disagreement can be read from
the headers. Whatever the ranks decide, they decide from the gathered headers, and so they decide alike.
"""

import weakref
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_pp._compat.batchnorm_internals import unobserved


class Kind(IntEnum):
    CALL = 0
    CLOSE = 1
    BACKWARD = 2
    FAILED = 3


class Header(NamedTuple):
    kind: int
    model: int = 0  # the registry's fingerprint
    number: int = 0  # of the pass
    layer: int = 0
    width: int = 0
    samples: int = 0
    turn: int = 0  # forward: the call's place in the planned order, negative if it has none; backward: in the pass
    gradient: int = 0  # forward: whether the input needs one; backward: a `Reach`


_FIELDS = len(Header._fields)


class Channel:
    """The ranks of one process group keep these counts alike."""

    def __init__(self) -> None:
        self.passes = 0
        self.loose: set[int] = set()  # the passes whose backward is up to the user, and has not come
        self._capacity = 512  # channels

    def round(
        self, group: Any, device: torch.device, header: Header, rows: Tensor | None
    ) -> tuple[list[Header], Tensor]:
        """Gather every rank's header and two rows. A layer that is wider than all before it takes a second try."""
        while True:
            mine = torch.zeros(_FIELDS + 2 * self._capacity, dtype=torch.float64, device=device)
            with unobserved():  # stages count their passes differently, which lockstep would take for a disagreement
                mine[:_FIELDS] = torch.tensor(header, dtype=torch.float64)
            if rows is not None and header.width <= self._capacity:
                mine[_FIELDS:].view(2, -1)[:, : header.width] = rows
            gathered = mine.new_empty((group.size(), len(mine)))
            dist.all_gather(list(gathered), mine, group=group)
            headers = [Header(*fields) for fields in gathered[:, :_FIELDS].long().tolist()]
            widest = max(other.width for other in headers)
            if widest <= self._capacity:
                return headers, gathered[:, _FIELDS:].unflatten(1, (2, -1))
            self._capacity = widest


_channels: weakref.WeakKeyDictionary[Any, Channel] = weakref.WeakKeyDictionary()


def channel_of(group: Any) -> Channel:
    return _channels.setdefault(group, Channel())
