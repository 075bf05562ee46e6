"""Replace attributes and settings for a while. `unittest.mock.patch.object` is too slow for each layer and batch."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

Patch = tuple[Any, str, Any]  # an instance, a class or a Python module; a name; a value
_MISSING = object()


@contextlib.contextmanager
def patched(patches: list[Patch]) -> Iterator[None]:
    """Set the attributes for the block. An instance's `__setattr__` is bypassed, since nn.Module has its own."""
    before = [(owner, name, vars(owner).get(name, _MISSING)) for owner, name, _ in patches]
    _apply(patches)
    try:
        yield
    finally:
        _apply(before)


def _apply(patches: list[Patch]) -> None:
    for owner, name, value in patches:
        if isinstance(owner, type):
            delattr(owner, name) if value is _MISSING else setattr(owner, name, value)
        elif value is _MISSING:
            owner.__dict__.pop(name, None)
        else:
            owner.__dict__[name] = value


@contextlib.contextmanager
def switched(read: Callable[[], Any], write: Callable[[Any], None], value: Any) -> Iterator[Any]:
    """Change a global setting that has a getter and a setter. Yield what it was."""
    before = read()
    write(value)
    try:
        yield before
    finally:
        write(before)


def variable_set(name: str, value: str) -> contextlib.AbstractContextManager[Any]:
    """Set an environment variable for the block."""

    def write(new: str | None) -> None:
        os.environ.pop(name, None) if new is None else os.environ.update({name: new})

    return switched(lambda: os.environ.get(name), write, value)
