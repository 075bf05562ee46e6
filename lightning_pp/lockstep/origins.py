"""Notice when the stages put different numbers into the model, as they do from a generator that has no seed.

Each stage computes by itself what depends only on the batch and on Python's numbers. Such a tensor carries a hash of
those numbers. The hash counts, and is compared between the stages, once the tensor meets an activation or a gradient.
So a step may still measure the time and log it.
"""

import math
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_pp.lockstep.places import is_dense
from lightning_pp.utilities.trees import tensors_in


class Origins:
    """For one stretch of lockstep. Its hashes are kept on the storages, under this object's name."""

    def of(self, arguments: Iterable[Any]) -> int:
        """A hash that is the same in every process, or 0 if the arguments have no numbers."""
        parts: list[Any] = []
        for argument in arguments:
            kind = type(argument)
            if kind is float:
                parts.append(rounded(argument))
            elif kind is int:
                parts.append(argument)
            elif kind is list or kind is tuple:
                parts.append(self.of(argument))
            elif isinstance(argument, Tensor) and is_dense(argument):
                owner, origin = vars(argument.untyped_storage()).get("origin", (None, 0))
                parts += [origin] * (owner is self)
            elif kind is torch.Generator:
                parts.append(argument.initial_seed())
        return hash(tuple(parts)) if parts else 0

    def pass_on(self, origin: int, result: Any) -> None:
        for tensor in tensors_in([result], []) if origin else ():
            if is_dense(tensor):
                vars(tensor.untyped_storage())["origin"] = self, origin

    def read_from_values(self, tensor: Tensor) -> None:
        dense = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        self.pass_on(zlib.crc32(dense.flatten().view(torch.uint8).numpy().data), tensor)


def rounded(number: float) -> int:
    """To four digits or so: a GPU's sums, from which a number may have been read, can differ in the last bits."""
    if not math.isfinite(number):
        return 0
    mantissa, exponent = math.frexp(number)
    return round(mantissa * 8192) + 16384 * exponent
