"""Detect and undo writes to tensors that a step was not expected to change.

A version counter misses a write through `.data`, and shows any other only when it is too late for a copy. Copying all
weights for each batch would double their memory. So a backup shares its tensor's memory, and torch's copy-on-write
separates the two when something asks to write.
"""

import contextlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pp._compat import torch_internals
from lightning_pp._compat.torch_internals import is_copied_on_write, storage_of, version_of
from lightning_pp.placeholders.paging import is_big_parameter
from lightning_pp.utilities.memory import is_plain

_LARGEST_COPY = 2**16  # elements; the limit for copying a tensor that cannot share memory with its backup
_SAMPLE = 4096  # elements of a larger one that are compared
_ASKS_TO_WRITE = "asks_to_write"  # marks a storage that would be copied for each batch
_HAS_WITNESS = "has_witness"  # marks a storage that must go on sharing its memory


class Suspect(NamedTuple):
    name: Any
    can_undo: bool
    has_changed: Tensor | bool


@dataclass(slots=True)
class _Backup:
    name: Any
    tensor: Tensor
    data: Tensor  # keeps the original storage in case `.data` is set
    version: int
    values: Tensor | None = None
    is_shared: bool = False
    is_read_seldom: bool = False  # whether comparing it after each pass would hold up a GPU or a compiled layer
    sample: Tensor | None = None  # compared instead if `values` is None


class Witness:
    """A witness tells whether a small tensor may have been written to, without reading it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = None
        with contextlib.suppress(RuntimeError):  # shared and mapped memory has no copy-on-write
            self._copy = torch_internals.lazy_clone(tensor.data)
            vars(tensor.untyped_storage())[_HAS_WITNESS] = True

    def vouches_for(self, tensor: Tensor) -> bool:
        copy = self._copy
        if copy is None or (tensor.dtype, tensor.shape, tensor.stride()) != (copy.dtype, copy.shape, copy.stride()):
            return False
        is_in_place = torch_internals.memory_of(tensor) == torch_internals.memory_of(copy)
        return is_in_place and tensor.storage_offset() == copy.storage_offset()


class Backups:
    """Call `release` before the tensors are meant to change, or they will be copied then."""

    def __init__(self, tensors: Iterable[tuple[Any, Tensor]], compiled: Collection[int] = ()) -> None:
        """Back up each (name, tensor). `compiled` has the ids of the tensors that lie in compiled layers."""
        # A dispatch mode may page weights in and out.
        may_share, found = not torch_internals.is_observed(), {id(tensor): (name, tensor) for name, tensor in tensors}
        with torch_internals.unobserved(), torch_internals.no_overrides():
            real = [(name, t) for name, t in found.values() if is_plain(t) and t.untyped_storage().nbytes()]
            self._backups = [_back_up(name, tensor, may_share) for name, tensor in real]
            for backup in self._backups:
                backup.is_read_seldom = id(backup.tensor) in compiled or not backup.data.is_cpu
        self._watch(self._backups)

    def changed(self, undo: bool) -> list[tuple[Any, bool]]:
        """Return the names of the tensors changed since the last call, each with whether that can be undone."""
        with torch_internals.no_overrides():
            if all(map(is_copied_on_write, self._shared)) and not any(map(_looks_changed, self._unshared)):
                return []
            suspects = [
                backup
                for backup in self._watched
                if (not is_copied_on_write(backup.tensor) if backup.is_shared else _looks_changed(backup))
            ]
            changed = [backup for backup in suspects if _has_changed(backup)]
        gone = set(map(id, changed))
        self._watch([backup for backup in self._watched if id(backup) not in gone])
        for backup in changed if undo else ():  # at once, since the backwards of earlier micro-batches go on
            _restore(backup)
        return [(backup.name, backup.values is not None) for backup in changed]

    def compare_unshared(self) -> list[Suspect]:
        """Compare values, to find writes through `.data` to tensors without copy-on-write. This reads no device."""
        with torch_internals.unobserved(), torch_internals.no_overrides():
            copied = [Suspect(b.name, True, _differ(b.data, b.values)) for b in self._unshared if b.values is not None]
            sampled = [b for b in self._unshared if b.sample is not None]
            return copied + [Suspect(b.name, False, _differ(_sample(b.data), b.sample)) for b in sampled]

    def undo(self) -> None:
        for backup in self._backups:
            _restore(backup)

    def release(self) -> None:
        shared = [b.data for b in self._backups if b.is_shared and _HAS_WITNESS not in vars(b.data.untyped_storage())]
        self._backups = []
        self._watch([])
        for data in shared:
            torch_internals.address_of(data)  # asking for the address ends copy-on-write, with no copy

    def _watch(self, backups: list[_Backup]) -> None:
        self._watched, self._unshared = backups, [backup for backup in backups if not backup.is_shared]
        self._shared = [backup.tensor for backup in backups if backup.is_shared]


def _differ(first: Tensor, second: Any) -> Tensor | bool:
    if first.is_cpu or first.shape != second.shape or first.dtype != second.dtype:
        return not are_same(first, second)
    return ~((first == second) | (first.isnan() & second.isnan())).all()


def are_same(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def _back_up(name: Any, tensor: Tensor, may_share: bool) -> _Backup:
    backup, storage = _Backup(name, tensor, tensor.data, version_of(tensor)), tensor.untyped_storage()
    # NumPy holds the address of memory that is not resizable, and the tensor would move away from there.
    if may_share and storage.resizable() and _ASKS_TO_WRITE not in vars(storage):
        with contextlib.suppress(RuntimeError):  # shared and mapped memory has no copy-on-write
            backup.values, backup.is_shared = torch_internals.lazy_clone(backup.data), True
    if not backup.is_shared and tensor.numel() <= _LARGEST_COPY and not (is_big_parameter(tensor) and not may_share):
        backup.values = backup.data.clone()
    elif not backup.is_shared and may_share:
        backup.sample = _sample(backup.data).clone()
    return backup


def _sample(tensor: Tensor) -> Tensor:
    each = round(_SAMPLE ** (1 / tensor.ndim))
    return tensor[tuple(slice(None, None, size // each + 1) for size in tensor.shape)]


def _restore(backup: _Backup) -> None:
    with torch_internals.unobserved(), torch_internals.no_overrides():
        if not _has_its_storage(backup):
            backup.tensor.data = backup.data
        if backup.values is None or (backup.is_shared and is_copied_on_write(backup.data)):
            return
        if not are_same(backup.data, backup.values):  # it may be an expanded constant
            backup.data.copy_(backup.values)
        torch_internals.set_version(backup.tensor, backup.version)


def _has_its_storage(backup: _Backup) -> bool:
    return storage_of(backup.tensor) == storage_of(backup.data)


def _looks_changed(backup: _Backup) -> bool:
    if version_of(backup.tensor) != backup.version or not _has_its_storage(backup):
        return True
    return not backup.is_read_seldom and _has_other_values(backup)


def _has_other_values(backup: _Backup) -> bool:
    with torch_internals.unobserved():
        return backup.values is not None and not are_same(backup.data, backup.values)


def _has_changed(backup: _Backup) -> bool:
    if _looks_changed(backup) or (backup.is_read_seldom and _has_other_values(backup)):
        return True
    # Some kernels ask to write to what they only read, as the LSTM's and compiled ones do.
    vars(backup.data.untyped_storage())[_ASKS_TO_WRITE] = True
    backup.is_shared, backup.values = False, backup.values if backup.tensor.numel() <= _LARGEST_COPY else None
    return False
