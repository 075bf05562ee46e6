"""Find the variables outside a module that its steps can reach."""

import types
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from lightning_pp.state.side_inputs import names_in
from lightning_pp.utilities.call_sites import is_users_module

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
HOOKS = ("on_", "configure_", "__init__", "setup", "teardown")
EVALUATION = ("validation_", "test_", "predict_")


class Variable(NamedTuple):
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], None]


def variables_of(root: nn.Module, skipped: tuple[str, ...] = HOOKS) -> list[Variable]:
    """Return the globals, closures' variables and class attributes that the user's code in the module names.

    Methods whose names begin with one of `skipped` are left out, except the transfer hooks.
    """
    variables: dict[tuple[int, str], Variable] = {}
    pending: list[Any] = [kind for module in root.modules() for kind in type(module).__mro__]
    pending += [value for module in root.modules() for value in vars(module).values() if callable(value)]
    seen = set()

    def add(owner: Any, name: str, read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        variables[id(owner), name] = Variable(name, read, write)
        pending.append(read())

    for item in pending:
        if isinstance(item, (property, types.MethodType, staticmethod, classmethod)):
            pending.append(item.fget if isinstance(item, property) else item.__func__)
        if id(item) in seen or not isinstance(item, (type, types.FunctionType)):
            continue
        seen.add(id(item))
        if not is_users_module(item.__module__):
            continue
        if isinstance(item, type):
            for name in (name for name in vars(item) if name in TRANSFER_HOOKS or not name.startswith(skipped)):
                add(item, f"{item.__name__}.{name}", partial(vars(item).get, name), partial(setattr, item, name))
            continue
        pending.append(getattr(item, "__wrapped__", None))
        names = set(names_in(item.__code__))
        imported = (item.__globals__.get(name) for name in names)
        modules = [m for m in imported if isinstance(m, types.ModuleType) and is_users_module(m.__name__)]
        for space in (item.__globals__, *map(vars, modules)):
            for name in names & space.keys():
                add(space, name, partial(space.get, name), partial(space.__setitem__, name))
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
            add(cell, name, partial(_content, cell), partial(setattr, cell, "cell_contents"))
    return [variable for variable in variables.values() if not variable.name.endswith("__")]


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is not assigned yet
        return None
