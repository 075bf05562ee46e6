"""Notice when the stages put different numbers into the model, as they do with an unseeded generator.

Each stage computes by itself what depends only on the batch and on Python's numbers. Such a tensor carries a hash of
those numbers, its *origin*. The stages compare that hash only once the tensor is combined with an activation or a
gradient, so a step may still measure the time and log it.
"""

import math
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_pp.utilities.memory import host_bytes, is_dense
from lightning_pp.utilities.trees import tensors_in


class Origins:
    """Track the hashes of one lockstep session. They are kept on the storages, tagged with this object."""

    def of(self, arguments: Iterable[Any]) -> int:
        """Return a hash that is the same in every process, or 0 if the arguments have no numbers."""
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
        for tensor in tensors_in(result) if origin else ():
            if is_dense(tensor):
                vars(tensor.untyped_storage())["origin"] = self, origin

    def read_from_values(self, tensor: Tensor) -> None:
        self.pass_on(zlib.crc32(host_bytes(tensor)), tensor)


def rounded(number: float) -> int:
    """Round to about four digits, since a number read from a sum on a GPU can differ in its last bits."""
    if not math.isfinite(number):
        return 0
    mantissa, exponent = math.frexp(number)
    return round(mantissa * 8192) + 16384 * exponent
