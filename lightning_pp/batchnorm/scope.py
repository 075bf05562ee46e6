"""The innermost open scope decides what a layer in training mode does when it is called."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from lightning_pp._compat.batchnorm_internals import in_backward

# Given the layer and its input, a scope returns the output, or None to have the layer act as a plain batch norm.
Scope = Callable[[Any, Tensor], Tensor | None]

# Not local to a thread: on CUDA, recomputation runs in one of autograd's own.
_scopes: list[Scope | None] = []


def current() -> Scope | None:
    return _scopes[-1] if _scopes else None


@contextlib.contextmanager
def entered(scope: Scope | None) -> Iterator[None]:
    """None hides the scopes that are open."""
    _scopes.append(scope)
    try:
        yield
    finally:
        _scopes.pop()


def alone(calls: list[nn.Module] | None = None) -> AbstractContextManager[None]:
    """Make every layer a plain batch norm that talks to no rank. Those that are called are added to `calls`."""

    def note(layer: nn.Module, x: Tensor) -> None:
        if calls is not None and not in_backward():
            calls.append(layer)

    return entered(note)
