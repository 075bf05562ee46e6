"""Where a dormant weight gets its values from."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from lightning_pp import torch_private
from lightning_pp.errors import PipelineError

Source = Callable[[], Tensor]
_MAPS = Path("/proc/self/maps")


def is_from_a_file(tensor: Tensor) -> bool:
    """Such memory is only lent to torch, which cannot resize it. So is NumPy's, but that may change unnoticed."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    if not (plain and tensor.is_cpu and not tensor.untyped_storage().resizable() and _MAPS.exists()):
        return False
    address = tensor.untyped_storage().data_ptr()
    with _MAPS.open() as mappings:
        for span, permissions, _, _, inode, *_ in map(str.split, mappings):
            start, end = (int(bound, 16) for bound in span.split("-"))
            if start <= address < end:
                return inode != "0" and permissions.endswith("p")  # others may write to a shared mapping
    return False


class Unchanged:
    """A tensor as a source. It is not copied: it may lie in a mapped file, and be larger than memory with its like."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor, torch_private.version_of(tensor)

    def __call__(self) -> Tensor:
        if torch_private.version_of(self._tensor) != self._version:
            raise PipelineError(
                "A tensor that was copied into a weight has been changed in place since, and the copy had been put "
                "off to save memory. Pass a `.clone()` of it."
            )
        return self._tensor.detach().clone()
