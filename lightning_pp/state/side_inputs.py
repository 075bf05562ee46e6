"""Find the Python state, outside a module's own attributes, that its layers could read: globals, mainly.

A step may hand a layer a mask or a switch through a global, a class attribute or a closure. The fast path does not run
the lines that set it, so it must know when they exist. A function can read only the names that its code mentions.
"""

import contextlib
import functools
import operator
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.autograd import Function

from lightning_pp._compat.torch_internals import MODULE_INTERNALS
from lightning_pp.state import cells
from lightning_pp.state.cells import Reach
from lightning_pp.state.snapshots import ATOMS, Snapshot
from lightning_pp.utilities.call_sites import Author, author_of, is_users_module

CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, staticmethod, classmethod, property)


class SideInputs:
    """This lists the places where the given modules, or any autograd Function, may look. It serves many batches."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._spaces: list[Mapping[str, Any]] = []
        self._names: list[str] = []
        self._variables: list[types.CellType] = []
        self._seen: set[Any] = set()
        self._objects: dict[int, Any] = {}  # attributes and default arguments, such as a configuration
        self.functions = set(subclasses(Function))
        for function in self.functions:
            self._follow_class(function)
        for module in modules:
            self._follow_class(type(module))
            for name, value in vars(module).items():
                if name in MODULE_INTERNALS or type(value) in ATOMS or isinstance(value, (Tensor, nn.Module)):
                    continue
                self._objects[id(value)] = value
                self._follow(value, (), type(module).__module__)

    def watch(self) -> "Watch":
        return Watch(self)

    def values(self) -> list[Any]:
        found = [space.get(name) for space, name in zip(self._spaces, self._names, strict=True)]
        for variable in self._variables:
            with contextlib.suppress(ValueError):  # it is not assigned yet
                found.append(variable.cell_contents)
        return found

    def contents(self, values: list[Any]) -> Snapshot:
        seen: set[int] = set()
        objects = [value for value in values if type(value) not in ATOMS and not isinstance(value, CODE)]
        walks = (cells.walk(each, (), Reach.OBJECTS, seen) for each in (*objects, *self._objects.values()))
        return Snapshot(part for walk in walks for part in walk)

    def _is_new(self, *key: Any) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _follow_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if _author_of_module(base.__module__) >= Author.LIBRARY and self._is_new(id(base)):
                names = [name for name in vars(base) if not name.startswith("__") or name == "__call__"]
                self._note(vars(base), names, (), base.__module__)

    def _follow(self, value: Any, names: Iterable[str], package: str) -> None:
        """Follow the user's code wherever it leads, and a library's within that library."""
        if isinstance(value, (staticmethod, classmethod, types.MethodType)):
            self._follow(value.__func__, names, package)
        elif isinstance(value, (property, functools.partial)):
            self._follow(value.fget if isinstance(value, property) else value.func, names, package)
        elif isinstance(value, types.FunctionType):
            self._follow_function(value, package)
        elif isinstance(value, types.ModuleType):
            if "__file__" in vars(value) and is_users_module(value.__name__):
                self._note(vars(value), names, names, package)
        elif type(value) not in ATOMS:
            kind = value if isinstance(value, type) else type(value)
            if is_users_module(kind.__module__):
                self._follow_class(kind)

    def _follow_function(self, function: types.FunctionType, package: str) -> None:
        if not self._is_new(id(function)):
            return
        author, home = author_of(function.__code__.co_filename), function.__globals__.get("__name__", "")
        if (wrapped := getattr(function, "__wrapped__", None)) is not None:
            self._follow(wrapped, (), package)
        is_near = home.partition(".")[0] == package.partition(".")[0] or is_users_module(package)
        if author is Author.USER or (author is Author.LIBRARY and is_near):
            names = set(names_in(function.__code__))
            self._note(function.__globals__, names, names, home)
            imported = [sys.modules[name] for name in names if name in sys.modules]
            for value in (*imported, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
                if type(value) not in ATOMS and not isinstance(value, CODE):
                    self._objects[id(value)] = value
                self._follow(value, names, home)
            for variable in function.__closure__ or ():
                self._variables.append(variable)
                with contextlib.suppress(ValueError):
                    self._follow(variable.cell_contents, names, home)

    def _note(self, space: Mapping[str, Any], keys: Iterable[str], names: Iterable[str], package: str) -> None:
        owner = id(space) if isinstance(space, dict) else object()  # a class gives a new proxy each time
        for key in [key for key in keys if self._is_new(owner, key) or isinstance(space.get(key), types.ModuleType)]:
            value = space.get(key)
            if isinstance(value, types.ModuleType) and not self._is_new(id(value), frozenset(names)):
                continue
            self._spaces.append(space)
            self._names.append(key)
            self._follow(value, names, package)


class Watch:
    """A watch tells whether those places, and the objects in them, are still as they were when it began."""

    def __init__(self, inputs: SideInputs) -> None:
        self._inputs, self._values = inputs, inputs.values()
        self._contents = inputs.contents(self._values)

    def is_current(self) -> bool:
        now = self._inputs.values()
        is_same = len(now) == len(self._values) and all(map(operator.is_, now, self._values))
        return is_same and self._contents.is_current()


def subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from subclasses(subclass)


def _author_of_module(name: str) -> Author:
    file = getattr(sys.modules.get(name), "__file__", None)
    return Author.TORCH if name == "builtins" else author_of(file or "")


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)
