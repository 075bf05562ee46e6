"""The errors that the package raises, and help with wording them."""

import difflib
from collections.abc import Iterable
from typing import ClassVar

import torch

OUT_OF_MEMORY = torch.OutOfMemoryError, MemoryError


class PipelineError(RuntimeError):
    """The module, its data or the options cannot be pipelined as they are."""


class NoRoomError(PipelineError):
    """No plan fits in the memory that the user has allowed."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail  # a clause with the figures


class CutError(PipelineError):
    """The cut step would not do what the uncut step does."""

    # These are raised inside the user's code, which may swallow them. A pass looks here when it ends.
    latest: ClassVar["CutError | None"] = None

    def __init__(self, message: str) -> None:
        super().__init__(message)
        CutError.latest = self


class UnplannedError(CutError):
    """A micro-batch took a path that the plan does not cover. A survey of that micro-batch may repair it."""


class LeakError(UnplannedError):
    """A closed layer has done more than return a result. Opening it would make that visible."""

    def __init__(self, message: str, layer: str = "") -> None:
        super().__init__(message)
        self.layer = layer


class StateError(UnplannedError):
    """The step has changed state that no probe has seen it change."""


class UncheckedError(UnplannedError):
    """A layer works in a way that no split check has seen."""


class UncuttableError(CutError):
    """No other cuts would help."""


def require_whole_number(name: str, value: object, least: int = 1, or_none: bool = False) -> None:
    if (isinstance(value, bool) or not isinstance(value, int) or value < least) and not (or_none and value is None):
        raise ValueError(f"`{name}` must be a whole number of {least} or more{', or None' * or_none}, not {value!r}.")


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known name, or nothing."""
    matches = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
