"""Replace attributes and settings for a while. `unittest.mock.patch.object` is too slow for each layer and batch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

_MISSING = object()


@contextlib.contextmanager
def shadowed(replacements: list[tuple[Any, str, Any]]) -> Iterator[None]:
    """Each replacement is an instance or a Python module, a name and a value."""
    before = [vars(owner).get(name, _MISSING) for owner, name, _ in replacements]
    for owner, name, value in replacements:
        vars(owner)[name] = value
    try:
        yield
    finally:
        for (owner, name, _), value in zip(replacements, before, strict=True):
            if value is _MISSING:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = value


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Unlike `shadowed`, this works on classes."""
    before = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is None else setattr(owner, name, before)


@contextlib.contextmanager
def switched(read: Callable[[], Any], write: Callable[[Any], None], value: Any) -> Iterator[Any]:
    """Change a global setting that has a getter and a setter. Yield what it was."""
    before = read()
    write(value)
    try:
        yield before
    finally:
        write(before)
