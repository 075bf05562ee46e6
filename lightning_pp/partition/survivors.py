"""Find the tensors that a call leaves behind with Python, wherever it has put them.

The garbage collector lists its youngest objects in the order of their making. So while it is paused, all that a call
has made and not freed stands behind a marker in that list. A tensor there has been kept if it has more references than
the call's result and autograd account for.
"""

import contextlib
import functools
import gc
import itertools
import operator
import sys
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from lightning_pp.partition import cells
from lightning_pp.torch_private import is_held_by_torch, saves_through_hooks


class _Marker:
    pass


class WatchedCall:
    """Until `kept` has been asked, the result must have no other reference than this object's."""

    def __init__(self, call: Callable[[], Any], given: list[Tensor]) -> None:
        self._given, self._before = given, _references(given)
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            marker = _Marker()
            self.result = call()
            young = gc.get_objects(0)
        finally:
            if was_enabled:
                gc.enable()
        # No closure may hold `young`: it would be among those objects, and keep them all alive.
        self._made = list(itertools.takewhile(functools.partial(operator.is_not, marker), reversed(young)))

    def kept(self) -> list[Tensor]:
        returned, are_packed = self._references_in_result(), saves_through_hooks()
        counts = [now - before for now, before in zip(_references(self._given), self._before, strict=True)]
        made = [item for item in self._made if isinstance(item, Tensor)]
        counts += [count - 1 for count in _references(made)]  # one is that of `_made`
        kept = [t for t, count in zip(self._given + made, counts, strict=True) if count > returned[id(t)]]
        # Hooks for saved tensors keep copies with no graph, and a checkpoint keeps the generators' states.
        return [t for t in kept if t.grad_fn is not None or not (are_packed or t.dtype is torch.uint8)]

    def take_back(self, tensors: list[Tensor]) -> None:
        """Remove those with a graph from older containers that hold them, or a second try would count them twice."""
        new = set(map(id, self._made))
        found: dict[int, Any] = {id(t): t for t in tensors if t.grad_fn is not None and id(t) in new}
        ours, searched = {id(tensors), id(self._made), id(found), id(self), id(vars(self))}, 0
        while len(found) > searched:  # each round goes up through the new containers
            searched = len(found)
            for holder in [each for each in gc.get_referrers(*found.values()) if id(each) not in ours]:
                if id(holder) in new:
                    found[id(holder)] = holder
                elif isinstance(holder, cells.CONTAINERS) and not isinstance(holder, dict):
                    cells.write(holder, [item for item in holder if id(item) not in found])
                else:
                    _zero_in(holder, found)

    def _references_in_result(self) -> Counter[int]:
        counts, pending = Counter([id(self.result)]), [] if isinstance(self.result, Tensor) else [self.result]
        new = set(map(id, self._made)) if pending else ()
        while pending:
            for part in gc.get_referents(holder) if id(holder := pending.pop()) in new else ():
                counts[id(part)] += 1
                pending += [part] * (counts[id(part)] == 1 and not isinstance(part, Tensor))
        return counts


def _references(tensors: list[Tensor]) -> list[int]:
    """From Python, besides that of the list."""
    *counts, unheld = map(sys.getrefcount, [*tensors, *(marker := [_Marker()])])
    del marker
    return [count - unheld - is_held for count, is_held in zip(counts, map(is_held_by_torch, tensors), strict=True)]


def _zero_in(holder: Any, found: Collection[int]) -> None:
    """A slot may be read again, as a running total is."""
    with contextlib.suppress(TypeError):  # it has no attributes
        slots = holder if isinstance(holder, dict) else vars(holder)
        for key in [key for key, value in slots.items() if id(value) in found and isinstance(value, Tensor)]:
            slots[key] = torch.zeros_like(slots[key])
