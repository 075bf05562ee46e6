"""Label what a call is given, in a way that is the same in every process.

A call's key says only where it comes from and how often that line has come up. Python orders a set of strings
differently in each process, so in a loop over one, the same key stands for different calls. Their arguments show that.
"""

import enum
import functools
import types
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pp.utilities import torch_functions
from lightning_pp.utilities.trees import tensors_by_path, tensors_in

Label = Hashable  # None stands for a tensor of which nothing is known, and agrees with any label


class Labels:
    def __init__(self, name_of: Callable[[Tensor], Label]) -> None:
        """`name_of` labels the tensors that the caller knows by itself, such as parameters."""
        self._name_of = name_of
        self._by_id: dict[int, tuple[weakref.ref[Tensor], int | None]] = {}

    def note_batch(self, batch: Any) -> None:
        for path, tensor in tensors_by_path(batch):
            self._by_id[id(tensor)] = weakref.ref(tensor), checksum(path)

    def of_call(self, args: Any, kwargs: Any) -> list[Label]:
        return self.of((*args, *(value for name, value in kwargs.items() if name != "device")) if kwargs else args)

    def of(self, arguments: Iterable[Any]) -> list[Label]:
        found: list[Label] = []
        for argument in arguments:
            kind = type(argument)
            if isinstance(argument, Tensor):
                found.append(self._name_of(argument) or self._derived(argument))
            elif kind is str:
                found.append("cuda" if argument.startswith("cuda") else argument)  # each stage has its own device
            elif kind is int or kind is bool or (kind is float and argument == argument):  # NaN differs from itself
                found.append(argument)
            elif kind is slice:
                found += self.of((argument.start, argument.stop, argument.step))
            elif isinstance(argument, (tuple, list, dict)):
                found += self.of(argument.values() if isinstance(argument, dict) else argument)
            elif kind is types.FunctionType or kind is types.BuiltinFunctionType:
                found.append(argument.__name__)
            elif isinstance(argument, (enum.Enum, torch.dtype, np.generic)):
                found.append(argument.name if isinstance(argument, enum.Enum) else str(argument))
        return found

    def derive(self, site: str, function: Any, given: list[Label], result: Any, inputs: list[Tensor]) -> None:
        """Label the tensors that a call has made or changed, from its site and the labels that it was `given`."""
        if function in torch_functions.MOVES:  # whether it copies, and to which device, may differ between the stages
            self._by_id.update({id(t): (weakref.ref(t), self._derived(inputs[0])) for t in tensors_in(result)})
            return
        parts = (site, getattr(function, "__name__", ""), *given)
        origin = None if None in given else hash(tuple(map(_number, parts)))
        writes = torch_functions.writes_first_argument(function)
        for position, tensor in enumerate(inputs[:1] if writes else tensors_in(result)):
            if writes or not any(tensor is other for other in inputs):
                self._by_id[id(tensor)] = weakref.ref(tensor), origin and hash((origin, position))

    def _derived(self, tensor: Tensor) -> int | None:
        reference, label = self._by_id.get(id(tensor), (None, None))
        return label if reference and reference() is tensor else None


def agree(first: Iterable[Label], second: Iterable[Label]) -> bool:
    """Labels of unlike types are not compared: one pass may find in a cache what another has to compute."""
    return all(own == other or type(own) is not type(other) for own, other in zip(first, second, strict=False))


def _number(label: Label) -> Any:
    return label if type(label) in (int, float) else checksum(label)


@functools.lru_cache(4096)
def checksum(label: Label) -> int:
    return zlib.crc32(ascii(label).encode())
