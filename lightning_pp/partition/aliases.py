"""Find aliases such as `reverse = Reverse.apply`. Where torch has `apply` in C, they go round our interception."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lightning_pp.partition.cells import is_users_module
from lightning_pp.torch_private import function_behind


def late_bound_aliases(root: nn.Module) -> list[tuple[Any, str, Any]]:
    """Replacements that look `apply` up at each call, for the globals and attributes that are likely to be used."""
    modules = list(root.modules())
    classes = {kind for module in modules for kind in type(module).__mro__}
    names = {kind.__module__ for kind in (*classes, *_subclasses(torch.autograd.Function))}
    names.update(name for name in list(sys.modules) if is_users_module(name))
    files = [sys.modules[name] for name in names if name in sys.modules and name.partition(".")[0] != "torch"]
    of_classes = {kind: _aliases_in(kind) for kind in classes}
    found = [(owner, _aliases_in(owner)) for owner in (*files, *modules)]
    for module in modules:
        inherited = {name: function for kind in type(module).__mro__ for name, function in of_classes[kind].items()}
        found.append(
            (module, {n: f for n, f in inherited.items() if n not in vars(module) and getattr(module, n) == f})
        )
    return [
        (owner, name, functools.partial(_apply, function_behind(alias)))
        for owner, aliases in found
        for name, alias in aliases.items()
    ]


def _aliases_in(owner: Any) -> dict[str, Any]:
    return {name: value for name, value in list(getattr(owner, "__dict__", {}).items()) if function_behind(value)}


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function.apply(*args, **kwargs)
