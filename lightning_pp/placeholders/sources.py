"""A source gives a lazy weight its values on demand. `InFile` reads them from a memory-mapped checkpoint."""

import contextlib
import itertools
import os
import pickle
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pp._compat.torch_internals import no_overrides, unobserved
from lightning_pp.errors import PipelineError
from lightning_pp.utilities.memory import Geometry, is_plain

Source = Callable[[], Tensor]
Stamp = tuple[int, int]  # a file's size, and the time of its last change
_BLOCK = 2**22  # bytes that are compared at a time


class _OpenFile:
    """Keeps a file readable, even if it is replaced, for as long as a source needs it."""

    def __init__(self, path: str) -> None:
        self.name, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


_files: weakref.WeakValueDictionary[tuple[str, int], _OpenFile] = weakref.WeakValueDictionary()  # by path and inode


class Portable:
    """This is the base of the sources that another rank can use too, once it has unpickled them."""

    @property
    def is_portable(self) -> bool:
        return True


def pack(source: Source | None) -> bytes | None:
    return pickle.dumps(source) if isinstance(source, Portable) and source.is_portable else None


def unpack(packed: bytes | None) -> Source | None:
    """Return another rank's source, or None if this rank does not see the same files."""
    with contextlib.suppress(OSError, EOFError):
        return pickle.loads(packed) if packed else None
    return None


@dataclass
class Derived(Portable):
    """Applies a function, such as a cast, to another source's values."""

    source: Source
    function: Callable[[Tensor], Tensor]

    @property
    def is_portable(self) -> bool:
        return isinstance(self.source, Portable) and self.source.is_portable

    def __call__(self) -> Tensor:
        return self.function(self.source())


class InFile(Portable):
    """Reads a memory-mapped tensor from its file, since the mapping itself may be written to in the meantime."""

    def __init__(self, geometry: Geometry, path: str, offset: int, stamp: Stamp | None = None) -> None:
        self._file, self._offset, self._geometry = _opened(path), offset, geometry
        self._stamp = stamp_of(self._file.descriptor, stamp)

    def __reduce__(self) -> Any:
        return InFile, (self._geometry, self._file.name, self._offset, self._stamp)

    @staticmethod
    def of(tensor: Tensor) -> "InFile | None":
        """Return None unless the tensor maps a file and is unchanged. Torch cannot resize such a storage."""
        if not (is_on_host(tensor) and tensor.numel()) or tensor.untyped_storage().resizable():
            return None
        try:
            if (place := _mapped_at(tensor.data_ptr())) is None:
                return None
            found = InFile(Geometry.of(tensor), place.path, place.offset)
            return None if place.has_writes and not found.matches(tensor) else found
        except OSError:  # the system does not tell, or the file is gone
            return None

    def matches(self, tensor: Tensor) -> bool:
        """Compare the bytes, since a write through `.data` or NumPy leaves no other trace."""
        size, start = self._geometry.span, int(tensor.storage_offset()) * tensor.element_size()
        with unobserved(), no_overrides():
            mapped = Geometry(torch.uint8, "cpu", (size,), (1,)).over(tensor.untyped_storage(), start).numpy()
        blocks = ((mapped[at : at + _BLOCK].tobytes(), self._offset + at) for at in range(0, size, _BLOCK))
        return all(os.pread(self._file.descriptor, len(block), offset) == block for block, offset in blocks)

    def __call__(self) -> Tensor:
        data, done = torch.empty(self._geometry.span, dtype=torch.uint8, device="cpu"), 0
        while count := os.preadv(self._file.descriptor, [data.numpy()[done:].data], self._offset + done):
            done += count
        if done < len(data) or stamp_of(self._file.descriptor) != self._stamp:
            raise PipelineError(
                f"{self._file.name} has been written to since weights were loaded from it, and reading them had been "
                "put off to save memory. Save to another path."
            )
        return self._geometry.over(data.untyped_storage()).contiguous()


def is_on_host(tensor: Tensor) -> bool:
    """Return whether the tensor's values are just the bytes in host memory."""
    return is_plain(tensor) and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())


def stamp_of(file: int | Path, expected: Stamp | None = None) -> Stamp:
    status = os.stat(file)
    if expected not in (None, stamp := (status.st_size, status.st_mtime_ns)):
        raise FileNotFoundError("This rank sees another file at that path.")
    return stamp


def _opened(path: str) -> _OpenFile:
    key = path, os.stat(path).st_ino
    return _files.get(key) or _files.setdefault(key, _OpenFile(path))


class _Mapped(NamedTuple):
    path: str
    offset: int
    has_writes: bool  # anywhere in the mapping


def _mapped_at(address: int) -> _Mapped | None:
    """Find the file behind an address in Linux's list of mappings. Torch does not record it."""
    with open("/proc/self/smaps", errors="surrogateescape") as lines:
        for line in (line for line in lines if not line[0].isupper()):  # the others are figures of a mapping
            span, permissions, offset, _, inode, *path = line.rstrip("\n").split(maxsplit=5)
            start, end = (int(bound, 16) for bound in span.split("-"))
            if start <= address < end and inode != "0" and permissions.endswith("p"):  # a shared one may change
                figures = itertools.takewhile(lambda figure: figure[0].isupper(), lines)
                copied = [int(figure.split()[1]) for figure in figures if figure.startswith(("Anonymous:", "Swap:"))]
                return _Mapped(path[0], int(offset, 16) + address - start, not copied or any(copied))
    return None
