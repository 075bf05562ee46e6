"""Pickle an object while its tensors, and other chosen parts, stay outside."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

# Pickling an arbitrary object can raise any of these.
UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, RuntimeError, NotImplementedError)


def take_apart(value: Any, stays_outside: Callable[[Any], bool], by_value: bool = False) -> tuple[bytes, list[Any]]:
    """`by_value` gives equal objects equal bytes, whichever of their parts are shared. It cannot take a cycle."""
    stream = io.BytesIO()
    pickler = _Pickler(stream, stays_outside)
    pickler.fast = by_value
    pickler.dump(value)
    return stream.getvalue(), pickler.parts


def put_together(skeleton: bytes, parts: Sequence[Any]) -> Any:
    return _Unpickler(io.BytesIO(skeleton), parts).load()


def _part(index: int) -> Any:
    raise pickle.UnpicklingError(f"Part {index} was kept outside this pickle; load it with put_together.")


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, stays_outside: Callable[[Any], bool]) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.parts: list[Any] = []
        self._stays_outside = stays_outside

    def reducer_override(self, value: Any) -> Any:
        if not self._stays_outside(value):
            return NotImplemented
        self.parts.append(value)
        return _part, (len(self.parts) - 1,)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, parts: Sequence[Any]) -> None:
        super().__init__(stream)
        self._parts = parts

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _part.__name__):
            return self._parts.__getitem__
        return super().find_class(module, name)
