"""Record and repeat the calls of closed layers, with the objects that they are given, such as a key-value cache."""

import contextvars
import itertools
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_pp._compat.torch_internals import in_backward, nodes_made, version_of
from lightning_pp.replay.fast.draft import Draft, UnrecordableError, pickled
from lightning_pp.replay.fast.script import Build, Line, MissError
from lightning_pp.replay.intercept import Call
from lightning_pp.replay.tape import split_result
from lightning_pp.state.guards import Filled, Guard
from lightning_pp.utilities.trees import reachable_tensors, tensors_in


class LayerCall:
    """This stands for a layer in a script. It misses if the layer seems to take another path than it was seen to."""

    def __init__(self, guard: Callable[[], Guard], forward: Call, is_watched: bool, args: Any, kwargs: Any) -> None:
        """Construct it just before the recorded call. If it `is_watched`, each call gets the guard's whole search."""
        self._guard, self._forward, self._is_watched = guard, forward, is_watched
        self._context = contextvars.copy_context()
        self._holders = _references_to_containers(args, kwargs)
        self._start = nodes_made(), RemovableHandle.next_id

    def end_recording(self, args: Any, kwargs: Any, usual: contextvars.Context) -> None:
        self._marks = self._since(*self._start, args, kwargs)
        if _references_to_containers(args, kwargs) != self._holders:
            raise UnrecordableError("a layer keeps a container that it is given")
        if reachable_tensors([value for name, value in self._context.items() if usual.get(name) is not value]):
            raise UnrecordableError("the step puts a tensor in a context variable")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if in_backward():  # a recomputation only repeats a call that has been compared
            return self._context.copy().run(self._forward, *args, **kwargs)
        guard, nodes, hooks = self._guard(), nodes_made(), RemovableHandle.next_id
        if self._is_watched:
            result = self._context.copy().run(guard.call, self._forward, args, kwargs, True, [])
        else:
            result = self._context.copy().run(guard.call_again, self._forward, args, kwargs)
        if self._since(nodes, hooks, args, kwargs) != self._marks:
            raise MissError
        return result.result if type(result) is Filled else result

    def _since(self, nodes: int, hooks: int, args: Any, kwargs: Any) -> tuple[Any, ...]:
        versions = [version_of(tensor) for tensor in tensors_in(*args, kwargs) if type(tensor) is Tensor]
        return nodes_made() - nodes, RemovableHandle.next_id - hooks, versions


def containers_in(values: tuple[Any, ...]) -> list[Any]:
    nested = (containers_in(value) for value in values if isinstance(value, tuple))
    return [*(value for value in values if type(value) in (list, dict)), *itertools.chain(*nested)]


def _references_to_containers(args: Any, kwargs: Any) -> list[int]:
    return list(map(sys.getrefcount, containers_in((*args, *kwargs.values()))))


class Carriers:
    """A carrier is an object that layers are given and may fill. A script builds it once, for the first of them."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._given: list[Any] = []  # to the call that is being recorded
        self._latest: dict[int, tuple[bytes, list[weakref.ref[Any]]]] = {}  # by slot: the contents after its last call
        self._checks: dict[int, Line] = {}  # by slot: the last line that compares it

    def template(self, carrier: Any) -> Build:
        draft = self._draft
        if draft.checkpoint:
            raise UnrecordableError(f"a checkpointed layer is given a {type(carrier).__name__}")
        if (slot := draft.find(carrier)) is None:
            read, draft.read = draft.read, set()
            copy = draft.copy_of(carrier)
            try:
                slot = draft.new(carrier)
            except TypeError:  # it takes no weak reference
                raise UnrecordableError(f"a layer is given a {type(carrier).__name__}") from None
            self._draft.add(Line(_itself, lambda slots: (copy(slots),), None, target=slot))
            draft.read = read | {slot}
        elif slot in self._latest:
            (skeleton, parts), (before, references) = pickled(carrier, by_value=True), self._latest[slot]
            if skeleton != before or any(part is not held() for part, held in zip(parts, references, strict=True)):
                raise UnrecordableError(f"the step changes a {type(carrier).__name__} between two layers")
        self._given.append(carrier)
        return operator.itemgetter(slot)

    def is_superseded(self, line: Line) -> bool:
        """Return whether the line compares a carrier that a later line compares too."""
        return type(line.function) is _Comparison and not any(line is last for last in self._checks.values())

    def after_call(self) -> None:
        """Add lines that compare what the call has left in its carriers, and number the tensors there."""
        given, self._given = self._given, []
        for carrier in given:
            slot, (skeleton, parts) = self._draft.find(carrier), pickled(carrier, by_value=True)
            assert slot is not None
            self._latest[slot] = skeleton, list(map(weakref.ref, parts))
            line = self._checks[slot] = Line(_Comparison(_contents(skeleton, parts)), _alone(slot), None)
            line.skeleton, line.parts = split_result(parts, [])[0], self._draft.parts(parts)
            self._draft.add(line)


class _Comparison:
    def __init__(self, expected: tuple[Any, ...]) -> None:
        self._expected = expected

    def __call__(self, carrier: Any) -> list[Any]:
        skeleton, parts = pickled(carrier, by_value=True)
        if _contents(skeleton, parts) != self._expected:
            raise MissError
        return parts


def _contents(skeleton: bytes, parts: list[Any]) -> tuple[Any, ...]:
    return skeleton, [version_of(part) for part in parts if type(part) is Tensor]


def _alone(slot: int) -> Build:
    return lambda slots: (slots[slot],)


def _itself(value: Any) -> Any:
    return value
