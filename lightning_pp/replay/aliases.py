"""Intercept aliases such as `reverse = Reverse.apply`, which bypass our patch where torch implements `apply` in C."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lightning_pp._compat.patching import patched
from lightning_pp._compat.torch_internals import function_behind
from lightning_pp.state.side_inputs import subclasses
from lightning_pp.utilities.call_sites import is_users_module


def find_aliases(root: nn.Module) -> list[tuple[Any, str]]:
    """Return the owner and name of each alias among the globals and attributes that the step is likely to use."""
    modules = list(root.modules())
    classes = {kind: _names_in(kind) for kind in {kind for module in modules for kind in type(module).__mro__}}
    names = {kind.__module__ for kind in (*classes, *subclasses(torch.autograd.Function))}
    names.update(name for name in list(sys.modules) if is_users_module(name))
    files = [sys.modules[name] for name in names if name in sys.modules and name.partition(".")[0] != "torch"]
    places: list[tuple[Any, str]] = [(file, name) for file in files for name in _names_in(file)]
    for module in modules:
        places += [(module, name) for name in _names_in(module).union(*map(classes.__getitem__, type(module).__mro__))]
    return places


@contextlib.contextmanager
def late_bound(places: list[tuple[Any, str]]) -> Iterator[None]:
    """Make each alias look `apply` up when it is called. An alias that is reassigned meanwhile keeps its new value."""
    functions = [(owner, name, function_behind(getattr(owner, name, None))) for owner, name in places]
    replacements = [(owner, name, _late(function)) for owner, name, function in functions if function]
    changed = []
    try:
        with patched(replacements):
            try:
                yield
            finally:
                changed = [(o, n, now) for o, n, ours in replacements if (now := vars(o).get(n, ours)) is not ours]
    finally:
        for owner, name, value in changed:
            vars(owner)[name] = value


def _names_in(owner: Any) -> set[str]:
    entries = list(getattr(owner, "__dict__", {}).items())
    return {
        name for name, value in entries if function_behind(value.__func__ if type(value) is staticmethod else value)
    }


@functools.cache  # a new wrapper would make a compiled layer recompile
def _late(function: Any) -> Callable[..., Any]:
    return functools.partial(_apply, function)


def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function.apply(*args, **kwargs)
