"""Find, read, compare and write back the cells of a module's Python state.

A step can change state anywhere below its module, and undoing or sending that change needs one way to treat it all. A
*cell* is one mutable object: a container, an object's `__dict__`, a small array, a random generator or the `Flags`.
"""

import dataclasses
import enum
import functools
import operator
import pickle
import random
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_pp._compat.torch_internals import BUFFERS, PARAMETERS, no_overrides
from lightning_pp.utilities.call_sites import is_users_module
from lightning_pp.utilities.trees import children

Address = tuple[Any, ...]  # a module's name, then an attribute's name and the keys below it

RANDOM_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
CONTAINERS = (dict, list, set, deque)
_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_FOREIGN_PACKAGES = (*_LIGHTNING, "lightning_pp", "torch", "logging", "threading", "unittest")
_NAMESPACES = ("types", "argparse")  # their objects only hold attributes
_TRAINING, _REQUIRES_GRAD = operator.attrgetter("training"), operator.attrgetter("requires_grad")
_DEEPEST, _WIDEST = 6, 256  # how far the walk looks for containers within containers


class Reach(enum.Enum):
    """Says how far a walk goes. An installed library's object may have threads, whose work must not be undone."""

    CONTAINERS = enum.auto()
    USERS_OBJECTS = enum.auto()
    OBJECTS = enum.auto()


class LargeArray(NamedTuple):
    """Marks an array that is too large to be a cell: comparing it after each pass would cost more than the pass."""

    array: np.ndarray


class Slots(NamedTuple):
    """The fields of a dataclass with `slots=True` lie in no dict, so this stands for them."""

    owner: Any

    def read(self) -> dict[str, Any]:
        return {field.name: getattr(self.owner, field.name, None) for field in dataclasses.fields(self.owner)}


class Flags:
    """Holds each module's `training` and each parameter's `requires_grad`, which steps often switch briefly."""

    def __init__(self, modules: list[nn.Module], parameters: list[nn.Parameter]) -> None:
        self._modules, self._parameters = modules, parameters

    def read(self) -> tuple[list[bool], list[bool]]:
        with no_overrides():
            return list(map(_TRAINING, self._modules)), list(map(_REQUIRES_GRAD, self._parameters))

    def write(self, content: tuple[list[bool], list[bool]]) -> None:
        for module, training in zip(self._modules, content[0], strict=True):
            if module.training != training:
                module.training = training
        for parameter, requires_grad in zip(self._parameters, content[1], strict=True):
            parameter.requires_grad = requires_grad


def walk(
    node: Any, path: Address, reach: Reach, seen: set[int] | None = None, with_large_arrays: bool = False
) -> Iterator[tuple[Address, Any]]:
    """Yield the cells and tensors at and below `node`, each with its address."""
    seen = set() if seen is None else seen
    if isinstance(node, random.SystemRandom):  # it has no state
        return
    if isinstance(node, (Tensor, *RANDOM_GENERATORS)):
        yield path, node
        return
    if type(node) is np.ndarray and node.flags.writeable and not node.dtype.hasobject:
        if node.nbytes <= (2**22 if reach is Reach.OBJECTS else 2**14):
            yield path, node
        elif with_large_arrays:
            yield path, LargeArray(node)
        return
    if id(node) in seen:
        return
    seen.add(id(node))
    if not isinstance(node, (*CONTAINERS, tuple)):
        has_slots = dataclasses.is_dataclass(node) and not hasattr(node, "__dict__")
        if not _opens(type(node).__module__, reach) or (not has_slots and children(node) is None):
            return
        yield path, Slots(node) if has_slots else vars(node)
        node = Slots(node).read() if has_slots else vars(node)
    elif not isinstance(node, tuple):
        yield path, node
    if len(path) < _DEEPEST and len(node) <= _WIDEST and not isinstance(node, set):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            if not isinstance(child, (int, float, str)) and isinstance(key, (int, str)):
                yield from walk(child, (*path, key), reach, seen, with_large_arrays)


def tensor_name(path: Address) -> str:
    """Return the name that `named_parameters` or `named_buffers` would give."""
    return ".".join(str(key) for key in path if key not in ("", PARAMETERS, BUFFERS))


@functools.cache
def _opens(module: str, reach: Reach) -> bool:
    if reach is Reach.CONTAINERS or module.partition(".")[0] in _FOREIGN_PACKAGES:
        return False
    return reach is Reach.OBJECTS or module in _NAMESPACES or is_users_module(module)


def read(cell: Any) -> Any:
    if isinstance(cell, dict):
        return dict(cell)
    if isinstance(cell, CONTAINERS):
        return list(cell)
    if isinstance(cell, (Flags, Slots)):
        return cell.read()
    if isinstance(cell, np.ndarray):
        return cell.tobytes()
    if isinstance(cell, np.random.Generator):
        return pickle.dumps(cell.bit_generator.state)
    if isinstance(cell, torch.Generator):
        return pickle.dumps(cell.get_state().numpy())
    return pickle.dumps(cell.getstate() if isinstance(cell, random.Random) else cell.get_state())


def holds(cell: Any, content: Any) -> bool:
    if isinstance(cell, dict):
        return len(cell) == len(content) and all(map(operator.is_, cell.values(), content.values()))
    if isinstance(cell, CONTAINERS):
        return len(cell) == len(content) and all(map(operator.is_, cell, content))
    return holds(cell.read(), content) if isinstance(cell, Slots) else read(cell) == content


def write(cell: Any, content: Any) -> None:
    if isinstance(cell, dict):
        cell.clear()
        for key, value in content.items():  # not `update`, which adds in a Counter
            cell[key] = value
    elif isinstance(cell, set):
        cell.clear()
        cell.update(content)
    elif isinstance(cell, (list, deque)):
        cell.clear()
        cell.extend(content)
    elif isinstance(cell, Slots):
        for name, value in content.items():
            object.__setattr__(cell.owner, name, value)
    elif isinstance(cell, Flags):
        cell.write(content)
    elif isinstance(cell, np.ndarray):
        cell[...] = np.frombuffer(content, cell.dtype).reshape(cell.shape)
    elif isinstance(cell, np.random.Generator):
        cell.bit_generator.state = pickle.loads(content)
    elif isinstance(cell, torch.Generator):
        cell.set_state(torch.from_numpy(pickle.loads(content)))
    else:
        (cell.setstate if isinstance(cell, random.Random) else cell.set_state)(pickle.loads(content))


def difference(before: Any, after: Any) -> tuple[Any, Any]:
    """Return what became of the old content (a dict's removed keys, or whether a list kept it), and what is new."""
    if isinstance(after, dict):
        new = {key: value for key, value in after.items() if key not in before or before[key] is not value}
        return [key for key in before if key not in after], new
    if isinstance(after, list):
        kept = len(before) if len(before) <= len(after) and all(map(operator.is_, before, after)) else 0
        return kept > 0, after[kept:]
    return None, after


def with_equals_of(before: Any, after: Any) -> Any:
    """Return the content `after`, with the very objects of `before` in place of numbers that equal them."""

    def chosen(old: Any, new: Any) -> Any:
        return old if type(old) is type(new) and isinstance(new, (int, float, str)) and old == new else new

    if isinstance(after, dict):
        return {key: chosen(before.get(key), value) for key, value in after.items()}
    return list(map(chosen, before, after)) if isinstance(after, list) and len(before) == len(after) else after


def with_difference(before: Any, old: Any, new: Any) -> Any:
    """Apply the result of `difference` to `before`."""
    if isinstance(before, dict):
        return {key: value for key, value in before.items() if key not in old} | new
    return before + new if old else new


def sketch(node: Any, depth: int = _DEEPEST) -> Any:
    """Return a summary that two passes can compare, though their tensors and functions are different objects."""
    if isinstance(node, (*RANDOM_GENERATORS, Flags)):
        return read(node)
    if isinstance(node, (int, float, str)):
        return repr(node)
    if isinstance(node, np.ndarray):
        return node.tobytes()
    entries = dict(enumerate(node)) if isinstance(node, (set, deque)) else children(node)
    if entries is None or not depth:
        return "tensor" if isinstance(node, Tensor) else type(node).__name__
    return [sketch(child, depth - 1) for child in entries.values()]
