"""A source gives a lazy weight its values on demand. `InFile` reads them from a memory-mapped checkpoint."""

import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor, nn

from lightning_pp.errors import PipelineError

Source = Callable[[], Tensor]
_MAPS, _PAGES = Path("/proc/self/maps"), Path("/proc/self/pagemap")
_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))  # in an entry of the page map
_files: weakref.WeakValueDictionary[tuple[str, int], BinaryIO] = weakref.WeakValueDictionary()  # by path and inode


class InFile:
    """Reads a memory-mapped tensor from its file, since the mapping itself may be written to in the meantime."""

    def __init__(self, tensor: Tensor, file: BinaryIO, offset: int) -> None:
        self._file, self._offset, self._stamp = file, offset, _stamp(file)
        self._dtype, self._shape, self._strides, self._size = (
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
            span_of(tensor),
        )

    @staticmethod
    def of(tensor: Tensor) -> "InFile | None":
        """Return None unless the tensor maps a file and is unchanged. Torch cannot resize such a storage."""
        plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and tensor.is_cpu
        if not plain or tensor.is_conj() or tensor.is_neg() or not tensor.numel():
            return None
        if tensor.untyped_storage().resizable():
            return None
        try:
            place = _mapped_at(tensor.data_ptr())
            return InFile(tensor, *place) if place and not _was_written(tensor.data_ptr(), span_of(tensor)) else None
        except OSError:  # the system does not tell, or the file is gone
            return None

    def __call__(self) -> Tensor:
        data, done = torch.empty(self._size, dtype=torch.uint8, device="cpu"), 0
        while count := os.preadv(self._file.fileno(), [data.numpy()[done:].data], self._offset + done):
            done += count
        if done < self._size or _stamp(self._file) != self._stamp:
            raise PipelineError(
                f"{self._file.name} has been written to since weights were loaded from it, and reading them had been "
                "put off to save memory. Save to another path."
            )
        return data.view(self._dtype).as_strided(self._shape, self._strides).contiguous()


def span_of(tensor: Tensor) -> int:
    """Return the number of bytes from the tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def overlap(first: Tensor, second: Tensor) -> bool:
    if not all(tensor.layout is torch.strided and tensor.numel() for tensor in (first, second)):
        return False
    earlier, later = sorted((first, second), key=Tensor.data_ptr)
    return later.data_ptr() < earlier.data_ptr() + span_of(earlier)


def _stamp(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _mapped_at(address: int) -> tuple[BinaryIO, int] | None:
    for line in _MAPS.read_text(errors="surrogateescape").splitlines():
        span, permissions, offset, _, inode, *path = line.split(maxsplit=5)
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address < end and inode != "0" and permissions.endswith("p"):  # others may write to a shared one
            key = path[0], int(inode)
            file = _files.get(key) or _files.setdefault(key, open(path[0], "rb", buffering=0))  # noqa: SIM115
            return file, int(offset, 16) + address - start
    return None


def _was_written(address: int, size: int) -> bool:
    """Return whether a page in the range was written to, which makes it the process's private copy."""
    page = os.sysconf("SC_PAGE_SIZE")
    first, last = address // page, (address + size - 1) // page
    with _PAGES.open("rb", buffering=0) as pages:
        entries = np.frombuffer(os.pread(pages.fileno(), 8 * (last - first + 1), 8 * first), np.uint64)
    return bool(((entries & (_PRESENT | _SWAPPED) != 0) & (entries & _OF_A_FILE == 0)).any())
