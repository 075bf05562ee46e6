"""A source gives a lazy weight its values on demand. `InFile` reads them from a memory-mapped checkpoint."""

import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from lightning_pp._compat.torch_internals import no_overrides, unobserved
from lightning_pp.errors import PipelineError
from lightning_pp.utilities.memory import Geometry, is_plain

Source = Callable[[], Tensor]
_BLOCK = 2**22  # bytes that are compared at a time
_files: weakref.WeakValueDictionary[tuple[str, int], BinaryIO] = weakref.WeakValueDictionary()  # by path and inode


class InFile:
    """Reads a memory-mapped tensor from its file, since the mapping itself may be written to in the meantime."""

    def __init__(self, tensor: Tensor, file: BinaryIO, offset: int) -> None:
        self._file, self._offset, self._stamp, self._geometry = file, offset, _stamp(file), Geometry.of(tensor)

    @staticmethod
    def of(tensor: Tensor) -> "InFile | None":
        """Return None unless the tensor maps a file and is unchanged. Torch cannot resize such a storage."""
        if not (is_on_host(tensor) and tensor.numel()) or tensor.untyped_storage().resizable():
            return None
        try:
            found = InFile(tensor, *place) if (place := _mapped_at(tensor.data_ptr())) else None
            return found if found and found.matches(tensor) else None
        except OSError:  # the system does not tell, or the file is gone
            return None

    def matches(self, tensor: Tensor) -> bool:
        """Compare the bytes, since a write through `.data` or NumPy leaves no other trace."""
        size, start = self._geometry.span, int(tensor.storage_offset()) * tensor.element_size()
        with unobserved(), no_overrides():
            mapped = Geometry(torch.uint8, "cpu", (size,), (1,)).over(tensor.untyped_storage(), start).numpy()
        blocks = ((mapped[at : at + _BLOCK].tobytes(), self._offset + at) for at in range(0, size, _BLOCK))
        return all(os.pread(self._file.fileno(), len(block), offset) == block for block, offset in blocks)

    def __call__(self) -> Tensor:
        data, done = torch.empty(self._geometry.span, dtype=torch.uint8, device="cpu"), 0
        while count := os.preadv(self._file.fileno(), [data.numpy()[done:].data], self._offset + done):
            done += count
        if done < len(data) or _stamp(self._file) != self._stamp:
            raise PipelineError(
                f"{self._file.name} has been written to since weights were loaded from it, and reading them had been "
                "put off to save memory. Save to another path."
            )
        return self._geometry.over(data.untyped_storage()).contiguous()


def is_on_host(tensor: Tensor) -> bool:
    """Return whether the tensor's values are just the bytes in host memory."""
    return is_plain(tensor) and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())


def _stamp(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _mapped_at(address: int) -> tuple[BinaryIO, int] | None:
    """Return the file and offset behind an address, from Linux's list of mappings. Torch does not record them."""
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        span, permissions, offset, _, inode, *path = line.split(maxsplit=5)
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address < end and inode != "0" and permissions.endswith("p"):  # others may write to a shared one
            key = path[0], int(inode)
            file = _files.get(key) or _files.setdefault(key, open(path[0], "rb", buffering=0))  # noqa: SIM115
            return file, int(offset, 16) + address - start
    return None
