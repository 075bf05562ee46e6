"""Watch what a closed layer does besides returning a result. Passes that skip the layer would never see it.

The probe opens the layers that leak on its micro-batch. A layer may begin to leak later, as when an auxiliary loss is
switched on after a warm-up, so each call is watched too, in a cheaper way.
"""

import contextlib
import functools
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_pp.errors import UnplannedError
from lightning_pp.partition import cells
from lightning_pp.partition.cells import Address
from lightning_pp.partition.streams import host_state
from lightning_pp.partition.trees import reachable_tensors
from lightning_pp.torch_private import BUFFERS, MODULE_INTERNALS, forward_hooks, is_compiled, version_of

_PLAIN = (Tensor, int, float, str, type(None))
_LARGEST_GLOBAL = 256  # a longer container is data


class Filled(NamedTuple):
    """The result of a layer that also changed an object that it was given, such as a key-value cache."""

    result: Any
    changes: list[tuple[Address, Any, Any]]

    def repeat_on(self, arguments: list[Any]) -> None:
        places = dict(_argument_cells(arguments, objects=True))
        for path, stays, new in self.changes:
            cells.write(places[path], cells.patched(cells.read(places[path]), stays, new))


class Guard:
    def __init__(self, path: str, layer: nn.Module, may_write: Collection[Address]) -> None:
        """`may_write` names the tensors that the layer is known to change in place."""
        inner = {} if is_compiled(layer) else dict(layer.named_modules(prefix=path))
        self._path = path
        self._hooks = inner_hooks(layer)
        self._namespaces = [space for module in inner.values() for space in (vars(module), vars(module)[BUFFERS])]
        self._globals = list(
            {id(found): found for part in inner.values() for found in _containers_named_by(part.__class__)}.values()
        )
        self._seen: list[dict[str, Any]] = [{} for _ in self._namespaces]
        self._seen_values: list[Any] = []
        self._attributes = [
            (space, key)
            for name, module in inner.items()
            for space, prefix in ((vars(module), (name,)), (vars(module)[BUFFERS], (name, BUFFERS)))
            for key, value in space.items()
            if key not in MODULE_INTERNALS and not isinstance(value, (int, float, str))
            if (*prefix, key) not in may_write
        ]

    def tensors(self) -> list[Tensor]:
        """The buffers, and the like, that the layer is expected to leave alone."""
        return [value for space, key in self._attributes if isinstance(value := space.get(key), Tensor)]

    def call(self, forward: Callable[..., Any], args: Any, kwargs: Any, replayed_later: bool) -> Any:
        if any(self._hooks):
            self._stop("has a forward hook on one of its parts")
        arguments = [*args, *kwargs.values()] if replayed_later else []
        own, given = [v for space, key in self._attributes if isinstance(v := space.get(key), cells.CONTAINERS)], []
        if not all(isinstance(argument, _PLAIN) for argument in arguments):
            own += [cell for _, cell in _argument_cells(arguments, objects=False)]
            given = [(path, cell, cells.read(cell)) for path, cell in _argument_cells(arguments, objects=True)]
        if not self._is_as_last_seen():
            self._seen = [dict(space) for space in self._namespaces]
            self._seen_values = list(_values(self._seen))
        contents, tensors = list(map(cells.read, own)), self.tensors()
        versions, draws = list(map(version_of, tensors)), replayed_later and host_state()
        outside = list(map(cells.read, self._globals))
        result = forward(*args, **kwargs)
        for cell, content in zip(self._globals, outside, strict=True):
            if not cells.holds(cell, content) and _gained_a_graph(cell, content):
                cells.write(cell, content)
                self._stop("leaves a tensor in a global container")
        if not (self._is_as_last_seen() and all(map(cells.holds, own, contents))):
            for cell, content in zip(own + self._namespaces, contents + self._seen, strict=True):
                cells.write(cell, content)
            self._stop("sets an attribute or fills a container")
        if versions != list(map(version_of, tensors)):
            self._stop("changes a buffer")
        if draws and draws != host_state():
            self._stop("draws from Python's or NumPy's generator")
        changes = [
            (path, *cells.difference(content, cells.read(cell)))
            for path, cell, content in given
            if not cells.holds(cell, content)
        ]
        return Filled(result, changes) if changes else result

    def _is_as_last_seen(self) -> bool:
        seen, spaces = self._seen_values, self._namespaces
        return sum(map(len, spaces)) == len(seen) and all(map(operator.is_, _values(spaces), seen))

    def _stop(self, deed: str) -> None:
        raise UnplannedError(f"`{self._path}` {deed}, which it did not for the same micro-batch in a probe.")


def inner_hooks(layer: nn.Module) -> list[dict[Any, Any]]:
    """Hooks belong to the glue, since carrying things out of a module is what they are for."""
    parts = [] if is_compiled(layer) else list(layer.modules())[1:]
    return [hooks for part in parts for hooks in forward_hooks(part)]


def global_state(layer: nn.Module) -> list[Any]:
    """What the user's classes in the layer can reach by a name, and what lies in it. Compare the items by identity."""
    kinds = {type(part) for part in layer.modules() if cells.is_users_module(type(part).__module__)}
    named = [item for kind in kinds for item in _named_by(kind)]
    named += [value for item in named if isinstance(item, type) for value in vars(item).values()]
    found = [cell for item in named for _, cell in cells.walk(item, (), cells.Reach.USERS_OBJECTS)]
    containers = (cell for cell in found if isinstance(cell, cells.CONTAINERS))
    return named + [item for cell in containers for item in (cell.values() if isinstance(cell, dict) else cell)]


@functools.cache
def _containers_named_by(layer_type: Any) -> list[Any]:
    return [
        item for item in _named_by(layer_type) if isinstance(item, cells.CONTAINERS) and len(item) <= _LARGEST_GLOBAL
    ]


def _named_by(layer_type: Any) -> list[Any]:
    """What the class's own code can reach by a name: class attributes, globals and closures."""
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
        if isinstance(item, types.FunctionType) and cells.is_users_module(item.__module__ or ""):
            with contextlib.suppress(ValueError):  # a closure that is not filled yet
                names = inspect.getclosurevars(item)
                pending += [*names.globals.values(), *names.nonlocals.values()]
    return list(found.values())


def _gained_a_graph(cell: Any, before: Any) -> bool:
    return any(tensor.grad_fn for tensor in reachable_tensors(cells.difference(before, cells.read(cell))[1]))


def _values(spaces: list[dict[str, Any]]) -> Iterator[Any]:
    return itertools.chain.from_iterable(map(dict.values, spaces))


def _argument_cells(arguments: list[Any], objects: bool) -> list[tuple[Address, Any]]:
    return [
        (path, found)
        for index, argument in enumerate(arguments)
        if not isinstance(argument, _PLAIN)
        for path, found in cells.walk(argument, (index,), cells.Reach.OBJECTS if objects else cells.Reach.CONTAINERS)
        if isinstance(found, cells.CONTAINERS)
    ]
