"""This module defines the package's errors, and helpers that word their messages."""

import contextlib
import difflib
import sys
from collections.abc import Iterable, Iterator

import torch

OUT_OF_MEMORY = torch.OutOfMemoryError, MemoryError
ORDER_OF_SETS = (
    "A set of strings has another order in each process: loop over `sorted(...)`, or launch with `PYTHONHASHSEED=0`."
)
_raised: list[list[Exception]] = []


class PipelineError(RuntimeError):
    """The module, its data or the options cannot be pipelined as they are."""


class NoRoomError(PipelineError):
    """No plan fits in the memory that the user has allowed."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail  # a clause that gives the memory figures


class CutError(PipelineError):
    """Once it is cut into stages, the step would not do what it does on one device."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        for raised in _raised[-1:]:
            raised.append(self)


class UnplannedError(CutError):
    """A micro-batch took a path that the plan does not cover. Planning with that micro-batch may repair it."""


class LeakError(UnplannedError):
    """A layer that is replayed as one unit had a side effect. Opening it, to follow its code, would show that."""

    def __init__(self, message: str, layer: str = "") -> None:
        super().__init__(message)
        self.layer = layer


class StateError(UnplannedError):
    """The step changed state that it did not change during planning."""


class UncheckedError(UnplannedError):
    """A layer behaves in a way that no split check (a comparison of a batch with its micro-batches) has seen."""


class UncuttableError(CutError):
    """The step cannot be cut into stages, wherever the cuts are placed."""


@contextlib.contextmanager
def unswallowed() -> Iterator[None]:
    """Raise the latest `CutError` of the block when it ends, even if the user's code has caught that error."""
    _raised.append([])
    try:
        yield
    finally:
        errors = _raised.pop()
        if errors and not isinstance(sys.exc_info()[1], (KeyboardInterrupt, SystemExit)):
            raise errors[-1]


def require_whole_number(name: str, value: object, least: int = 1, or_none: bool = False) -> None:
    if (isinstance(value, bool) or not isinstance(value, int) or value < least) and not (or_none and value is None):
        raise ValueError(f"`{name}` must be a whole number of {least} or more{', or None' * or_none}, not {value!r}.")


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known name, or an empty string."""
    matches = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
