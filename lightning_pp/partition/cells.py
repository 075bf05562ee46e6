"""The mutable places in a module's Python state, each of which can be read, compared and written back."""

import operator
import pickle
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_pp.partition.trees import children
from lightning_pp.torch_private import no_overrides

Path = tuple[Any, ...]  # a module's name, then an attribute's name and the keys below it

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_CONTAINERS = (dict, list, set, deque)
_FOREIGN_PACKAGES = ("lightning", "lightning_pp", "pytorch_lightning", "torch", "logging", "threading", "unittest")
_DEEPEST, _WIDEST = 6, 64  # how far the walk looks for containers within containers


class Flags:
    """Each module's `training` and each parameter's `requires_grad`, which steps like to switch for a moment."""

    def __init__(self, modules: list[nn.Module], parameters: list[nn.Parameter]) -> None:
        self._modules, self._parameters = modules, parameters

    def read(self) -> tuple[list[bool], list[bool]]:
        with no_overrides():
            return [module.training for module in self._modules], [p.requires_grad for p in self._parameters]

    def write(self, content: tuple[list[bool], list[bool]]) -> None:
        for module, training in zip(self._modules, content[0], strict=True):
            vars(module)["training"] = training
        for parameter, requires_grad in zip(self._parameters, content[1], strict=True):
            parameter.requires_grad = requires_grad


def walk(node: Any, path: Path, objects: bool) -> Iterator[tuple[Path, Any]]:
    """The cells and tensors at and below `node`. With `objects`, the attributes of the user's objects count too."""
    if isinstance(node, (Tensor, *GENERATORS)):
        yield path, node
        return
    if not isinstance(node, (*_CONTAINERS, tuple)):
        foreign = type(node).__module__.partition(".")[0] in _FOREIGN_PACKAGES
        if not objects or foreign or not hasattr(node, "__dict__") or children(node) is None:
            return
        node = vars(node)
    if not isinstance(node, tuple):
        yield path, node
    if len(path) < _DEEPEST and len(node) <= _WIDEST and not isinstance(node, set):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            if not isinstance(child, (int, float, str)) and isinstance(key, (int, str)):
                yield from walk(child, (*path, key), objects)


def read(cell: Any) -> Any:
    if isinstance(cell, dict):
        return dict(cell)
    if isinstance(cell, _CONTAINERS):
        return list(cell)
    if isinstance(cell, Flags):
        return cell.read()
    if isinstance(cell, np.random.Generator):
        return pickle.dumps(cell.bit_generator.state)
    if isinstance(cell, torch.Generator):
        return pickle.dumps(cell.get_state().numpy())
    return pickle.dumps(cell.getstate() if isinstance(cell, random.Random) else cell.get_state())


def holds(cell: Any, content: Any) -> bool:
    if isinstance(cell, dict):
        return len(cell) == len(content) and all(map(operator.is_, cell.values(), content.values()))
    if isinstance(cell, _CONTAINERS):
        return len(cell) == len(content) and all(map(operator.is_, cell, content))
    return read(cell) == content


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
    elif isinstance(cell, Flags):
        cell.write(content)
    elif isinstance(cell, np.random.Generator):
        cell.bit_generator.state = pickle.loads(content)
    elif isinstance(cell, torch.Generator):
        cell.set_state(torch.from_numpy(pickle.loads(content)))
    else:
        (cell.setstate if isinstance(cell, random.Random) else cell.set_state)(pickle.loads(content))


def difference(before: Any, after: Any) -> tuple[Any, Any]:
    """What stays of a cell's content and what is new, so that a growing list is not sent whole each time."""
    if isinstance(after, dict):
        new = {key: value for key, value in after.items() if key not in before or before[key] is not value}
        return [key for key in before if key not in after], new
    if isinstance(after, list):
        kept = len(before) if len(before) <= len(after) and all(map(operator.is_, before, after)) else 0
        return kept > 0, after[kept:]
    return None, after


def patched(before: Any, stays: Any, new: Any) -> Any:
    """The inverse of `difference`."""
    if isinstance(before, dict):
        return {key: value for key, value in before.items() if key not in stays} | new
    return before + new if stays else new


def sketch(node: Any, depth: int = _DEEPEST) -> Any:
    """A likeness that two passes can compare, though their tensors and functions are different objects."""
    if isinstance(node, (*GENERATORS, Flags)):
        return read(node)
    if isinstance(node, (int, float, str)):
        return repr(node)
    entries = dict(enumerate(node)) if isinstance(node, (set, deque)) else children(node)
    if entries is None or not depth:
        return "tensor" if isinstance(node, Tensor) else type(node).__name__
    return [sketch(child, depth - 1) for child in entries.values()]
