"""Describe an operator's result, so that the stages that do not run it can make placeholders for it.

The description comes from the stage that runs the operator. So no operator needs a kernel for the meta device, whose
strides would not always be the real ones.
"""

import pickle
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pp.errors import PipelineError
from lightning_pp.lockstep.places import without_memory
from lightning_pp.placeholders.tensors import local_device
from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.memory import Geometry, is_dense

_PLAIN = (int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_LONGEST_INDEX = 1024


class _Input(NamedTuple):
    position: int


class _Alias(NamedTuple):
    position: int
    geometry: Geometry  # with its offset counted from the input's


class New(NamedTuple):
    storage: int  # an index into the result's new storages
    size: int
    geometry: Geometry


class _Value(NamedTuple):
    """This part of a result is sent to all stages by value."""

    value: Any
    device: str | None = None


def signature(arguments: Sequence[Any]) -> Hashable:
    """Return all that a result's description can depend on, besides values. Raise TypeError for an unknown type."""
    parts: list[Any] = []
    for argument in arguments:
        kind = type(argument)
        if isinstance(argument, Tensor):
            parts += (argument.shape, argument.stride(), argument.dtype, argument.is_cpu)
        elif kind is list or kind is tuple:
            parts.append(signature(argument) if argument and isinstance(argument[0], Tensor) else tuple(argument))
        elif kind is float or kind is complex:
            parts.append(kind)  # not the value, which may change on every call, as a learning rate does
        elif kind in _PLAIN:
            parts += (kind, argument)
        else:
            raise TypeError
    return tuple(parts)


def describe(result: Any, inputs: Sequence[Tensor], storages: list[Any]) -> Any:
    """Describe the result, and add its new storages to `storages`."""
    if type(result) in (list, tuple):
        return type(result)(describe(part, inputs, storages) for part in result)
    if not isinstance(result, Tensor):
        return None if result is None else _Value(result)
    if not is_dense(result):
        return _Value(result, None) if result.is_meta else _Value(result.cpu(), result.device.type)
    storage = result.untyped_storage()
    for position, tensor in enumerate(inputs):
        if tensor is result:
            return _Input(position)
    for position, tensor in enumerate(inputs):
        if tensor.layout is torch.strided and tensor.untyped_storage() is storage:
            return _Alias(position, Geometry.of(result, int(result.storage_offset() - tensor.storage_offset())))
    # Some of torch's C++ reads such tensors without an operator, as an RNN does a packed sequence's batch sizes.
    if result.dtype is torch.int64 and result.is_cpu and result.ndim <= 1 and result.numel() <= _LONGEST_INDEX:
        return _Value(result, "cpu")
    if not any(storage is known for known in storages):
        storages.append(storage)
    number = next(number for number, known in enumerate(storages) if known is storage)
    return New(number, storage.nbytes(), Geometry.of(result, int(result.storage_offset())))


def has_values(description: Any) -> bool:
    return any(map(has_values, description)) if type(description) in (list, tuple) else type(description) is _Value


def stand_in(description: Any, inputs: Sequence[Tensor], storages: list[Any]) -> Any:
    """Rebuild a result from its description, with placeholders for its new tensors."""
    kind = type(description)
    if kind is New:
        if description.storage == len(storages):
            storages.append(without_memory(description.size, description.geometry.device))
        return description.geometry.over(storages[description.storage])
    if kind is _Input:
        return inputs[description.position]
    if kind is _Alias:
        base = inputs[description.position]
        return description.geometry.over(base.untyped_storage(), base.storage_offset())
    if kind is _Value:
        return description.value.to(local_device(description.device)) if description.device else description.value
    return None if description is None else kind(stand_in(part, inputs, storages) for part in description)


def portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def unexpected(op: Any) -> PipelineError:
    return PipelineError(
        f"{call_site()} calls {op}, whose result has another shape or layout than it had for inputs of the same "
        "shapes, so the other stages cannot follow. Use `stages=1` for this model."
    )
