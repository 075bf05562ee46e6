"""Find the tensors that a call has kept alive from Python, wherever it has put them.

A layer may store a tensor in a global or a closure, where no walk of the module finds it. The garbage collector lists
its youngest objects in order of creation, so while it is paused, all that a call made and kept follows a marker in that
list. A tensor there has been kept if it has more references than the call's result and autograd account for.
"""

import contextlib
import functools
import gc
import itertools
import operator
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_pp._compat.sharding_internals import local_of
from lightning_pp._compat.torch_internals import references_by_torch, saves_through_hooks
from lightning_pp.placeholders.tensors import PlaceholderTensor
from lightning_pp.state import cells
from lightning_pp.utilities.memory import is_for_a_thread

_MOST_YOUNG = 300
_LETTING_GO = 0.002  # seconds
_FIRST_SWEEP = 256  # references, before the dead ones are dropped
_is_tensor = functools.partial(type.__instancecheck__, Tensor)


class _Marker:
    pass


class WatchedCall:
    """Runs a call and finds what it kept. Take no other reference to `result` before calling `kept`."""

    def __init__(self, call: Callable[[], Any], given: list[Tensor]) -> None:
        self._given = list({id(tensor): tensor for tensor in given}.values())
        self._before = _references(self._given)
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
        if was_enabled and len(young) > _MOST_YOUNG:  # or the next call would list them all again
            del young
            gc.collect(0)

    def kept(self) -> list[Tensor]:
        kept = self._kept_now()
        if kept and any(type(made) is DTensor for made in self._made):
            del kept
            time.sleep(_LETTING_GO)  # a collective's thread may be waiting for the GIL to drop its reference
            return self._kept_now()
        return kept

    def _kept_now(self) -> list[Tensor]:
        tensors = [*self._given, *filter(_is_tensor, self._made)]
        # The `- 1` below is the reference in `_given` or `_made`.
        expected = [*self._before, *[0] * (len(tensors) - len(self._given))]
        found = [
            (t, n - old - 1) for t, n, old in zip(tensors, _references(tensors), expected, strict=True) if n - old > 1
        ]
        returned = Counter(self._references_in_result())
        returned.update(id(local_of(made)) for made in self._made if type(made) is DTensor)  # which autograd may hold
        kept = [
            tensor for tensor, count in found if count > returned.get(id(tensor), 0) and not is_for_a_thread(tensor)
        ]
        # Hooks for saved tensors keep copies with no graph, and a checkpoint keeps the generators' states.
        return [t for t in kept if t.grad_fn is not None or not (saves_through_hooks() or t.dtype is torch.uint8)]

    def take_back(self, tensors: list[Tensor]) -> None:
        new = set(map(id, self._made))
        _take_back([tensor for tensor in tensors if id(tensor) in new], new, (tensors, self._made, self, vars(self)))

    def _references_in_result(self) -> dict[int, int]:
        counts, pending = {id(self.result): 1}, [] if isinstance(self.result, Tensor) else [self.result]
        new = set(map(id, self._made)) if pending else ()
        while pending:
            for part in gc.get_referents(holder) if id(holder := pending.pop()) in new else ():
                counts[id(part)] = counts.get(id(part), 0) + 1
                pending += [part] * (counts[id(part)] == 1 and not isinstance(part, Tensor))
        return counts


class Leftovers:
    """Tracks the tensors of passes that ended early, before the lines that would remove them from a global."""

    def __init__(self) -> None:
        self._tensors: list[Callable[[], Tensor | None]] = []  # weak references
        self._most = _FIRST_SWEEP

    def note(self, references: Iterable[Callable[[], Tensor | None]]) -> None:
        self._tensors += references
        if len(self._tensors) > self._most:
            self._tensors = [reference for reference in self._tensors if reference() is not None]
            self._most = _FIRST_SWEEP + 2 * len(self._tensors)

    def take_back(self) -> None:
        """Remove the surviving tensors from their containers. Call this before the step runs again."""
        tensors = [tensor for reference in self._tensors if (tensor := reference()) is not None]
        self._tensors.clear()
        _take_back(
            [tensor for count, tensor in zip(_references(tensors), tensors, strict=True) if count], (), (tensors,)
        )


def _take_back(tensors: list[Tensor], new: Collection[int], ours: tuple[Any, ...]) -> None:
    """Remove the tensors that have a graph from their containers, or a second try would count them twice.

    Tuples and `new` containers are removed along with them. This searches the whole heap.
    """
    found: dict[int, Any] = {id(tensor): tensor for tensor in tensors if _is_term(tensor)}
    passed, searched = set(map(id, (*ours, ours, tensors, found))), 0
    while len(found) > searched:
        searched = len(found)
        for holder in [each for each in _holders_of(found) if id(each) not in passed]:
            # An old dict looks new if it has held only numbers so far.
            if (id(holder) in new and not isinstance(holder, dict)) or type(holder) is tuple:
                found[id(holder)] = holder
            elif isinstance(holder, cells.CONTAINERS) and not isinstance(holder, dict):
                cells.write(holder, [item for item in holder if id(item) not in found])
            else:
                _zero_in(holder, found)


def _holders_of(found: dict[int, Any]) -> list[Any]:
    with thawed():
        return gc.get_referrers(*found.values())


@contextlib.contextmanager
def thawed() -> Iterator[None]:
    """Let the garbage collector see the objects that `gc.freeze` has set aside."""
    is_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    try:
        yield
    finally:
        if is_frozen:
            gc.freeze()


def _is_term(tensor: Tensor) -> bool:
    """Return whether the tensor is a result with a graph. Any other may be a cache that the step relies on."""
    return (
        tensor.requires_grad
        and not isinstance(tensor, nn.Parameter)
        and (type(tensor) is PlaceholderTensor or not tensor.is_leaf)
    )


def _references(tensors: list[Tensor]) -> list[int]:
    """Count each tensor's references from Python, apart from the one in `tensors`."""
    by_torch = list(map(references_by_torch, tensors))
    *counts, unheld = map(sys.getrefcount, [*tensors, *(marker := [_Marker()])])
    del marker
    return [count - unheld - own for count, own in zip(counts, by_torch, strict=True)]


def _zero_in(holder: Any, found: Collection[int]) -> None:
    """Replace the `found` tensors in a dict or an object by zeros, since a running total would be read again."""
    with contextlib.suppress(TypeError):  # it has no attributes
        slots = holder if isinstance(holder, dict) else vars(holder)
        for key in [key for key, value in slots.items() if id(value) in found and isinstance(value, Tensor)]:
            slots[key] = torch.zeros(slots[key].shape, dtype=slots[key].dtype, device=slots[key].device)
