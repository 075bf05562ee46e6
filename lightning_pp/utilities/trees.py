"""Walk and rebuild the nested containers that batches, arguments and outputs come in."""

import copy
import dataclasses
import enum
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

_NEVER_OPENED = (Tensor, np.ndarray, nn.Module, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)


def children(node: Any) -> dict[Any, Any] | None:
    """Return the entries of a container or the attributes of an object, or None for a leaf."""
    if isinstance(node, dict):
        return dict(node.items())
    if isinstance(node, (list, tuple)):
        return dict(enumerate(node))
    if isinstance(node, _NEVER_OPENED):
        return None
    if dataclasses.is_dataclass(node) and not hasattr(node, "__dict__"):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return dict(vars(node)) if hasattr(node, "__dict__") else None


def rebuild(node: Any, entries: dict[Any, Any]) -> Any:
    """Return a new container like `node` that holds `entries`."""
    if isinstance(node, (list, tuple)):
        return type(node)(*entries.values()) if hasattr(node, "_fields") else type(node)(entries.values())  # type: ignore[arg-type]
    fresh = copy.copy(node)
    for key, value in entries.items():
        if isinstance(node, dict):
            fresh[key] = value
        else:
            object.__setattr__(fresh, key, value)
    return fresh


def reachable(node: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """Yield `node` and everything inside it once each, following objects' attributes too."""
    seen = set() if seen is None else seen
    if id(node) not in seen:
        seen.add(id(node))
        yield node
        for child in (children(node) or {}).values():
            yield from reachable(child, seen)


def graph_of(tensors: list[Tensor]) -> Iterator[Any]:
    """Yield each autograd node that the tensors depend on."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [earlier for earlier, _ in node.next_functions]


def named_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def reachable_tensors(node: Any) -> list[Tensor]:
    return [item for item in reachable(node) if isinstance(item, Tensor)]


def tensors_by_path(node: Any, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor with its place. A key that is no string may print differently elsewhere, so it is counted."""
    seen = set() if seen is None else seen
    if isinstance(node, Tensor):
        yield path, node
    elif id(node) not in seen and (entries := children(node)):
        seen.add(id(node))
        for position, (key, child) in enumerate(entries.items()):
            yield from tensors_by_path(child, f"{path}/{key if isinstance(key, str) else position}", seen)


def data_children(node: Any) -> dict[Any, Any] | None:
    """Like `children`, but an object that holds no array is a leaf: a path or a tokenizer is not data."""
    entries = children(node)
    if entries is None or isinstance(node, (dict, list, tuple)) or dataclasses.is_dataclass(node):
        return entries
    holds_data = hasattr(node, "keys") or any(isinstance(item, (Tensor, np.ndarray)) for item in reachable(node))
    return entries if holds_data else None


def map_arrays(function: Callable[[Any], Any], node: Any) -> Any:
    """Rebuild the containers, with `function` applied to each tensor and NumPy array."""
    if isinstance(node, (Tensor, np.ndarray)):
        return function(node)
    entries = data_children(node)
    return node if entries is None else rebuild(node, {k: map_arrays(function, v) for k, v in entries.items()})


def fresh_copy(node: Any) -> Any:
    """Copy the containers, tensors and arrays, so that the step may edit them."""
    return map_arrays(lambda array: array.clone() if isinstance(array, Tensor) else array.copy(), node)


def detached(node: Any) -> Any:
    return map_arrays(lambda array: array.detach() if isinstance(array, Tensor) else array, node)


def tensors_in(*items: Any) -> list[Tensor]:
    """Return the tensors in plain nested containers. This is the quick walk, for the arguments of each operator."""
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (tuple, list, dict)) and item:
            found += tensors_in(*(item.values() if isinstance(item, dict) else item))
        elif type(item) is slice:
            found += tensors_in(item.start, item.stop)
    return found
