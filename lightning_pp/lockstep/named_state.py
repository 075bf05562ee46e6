"""List the state that a layer's code can reach by a name."""

import contextlib
import inspect
import types
from typing import Any

from torch import nn

from lightning_pp.state import cells
from lightning_pp.utilities.call_sites import is_users_module


def global_state(layer: nn.Module) -> list[Any]:
    """List what the user's classes in the layer can reach by name, with its contents, to compare by identity."""
    kinds = {type(part) for part in layer.modules() if is_users_module(type(part).__module__)}
    named = [item for kind in kinds for item in _named_by(kind)]
    named += [value for item in named if isinstance(item, type) for value in vars(item).values()]
    found = [cell for item in named for _, cell in cells.walk(item, (), cells.Reach.USERS_OBJECTS)]
    containers = (cell for cell in found if isinstance(cell, cells.CONTAINERS))
    return named + [item for cell in containers for item in (cell.values() if isinstance(cell, dict) else cell)]


def _named_by(layer_type: Any) -> list[Any]:
    """List what the class's own code can reach by name: class attributes, globals and closures."""
    pending = [
        value
        for kind in layer_type.__mro__
        if not kind.__module__.startswith(("torch", "builtins"))
        for name, value in vars(kind).items()
        if not name.startswith("__")
    ]
    found: dict[int, Any] = {}
    while pending:
        item = pending.pop()
        if id(item) in found:
            continue
        found[id(item)] = item
        if isinstance(item, types.FunctionType) and is_users_module(item.__module__ or ""):
            with contextlib.suppress(ValueError):  # a closure that is not filled yet
                names = inspect.getclosurevars(item)
                pending += [*names.globals.values(), *names.nonlocals.values()]
    return list(found.values())
