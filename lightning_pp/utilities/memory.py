"""Describe how a tensor lies in memory, and read its bytes."""

from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from lightning_pp._compat.sharding_internals import local_of
from lightning_pp._compat.torch_internals import no_subclass_overrides

_FOR_A_THREAD = "is_for_a_thread"


class Geometry(NamedTuple):
    dtype: torch.dtype
    device: str  # the type alone: each rank has its own index
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def of(tensor: Tensor, offset: int = 0) -> "Geometry":
        device = "cpu" if tensor.is_cpu else tensor.device.type
        return Geometry(tensor.dtype, device, tuple(tensor.shape), tensor.stride(), offset)

    @property
    def span(self) -> int:
        """Return the number of bytes from the first element to the end of the last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if all(self.shape) else 0

    def over(self, storage: UntypedStorage, start: int = 0) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, start + self.offset, self.shape, self.strides)


def is_dense(tensor: Tensor) -> bool:
    """Return whether this is an ordinary strided tensor with values."""
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)


def is_plain(tensor: Tensor) -> bool:
    """Return whether the tensor is dense and of no subclass, so that its bytes and geometry say everything."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and is_dense(tensor)


def overlap(first: Tensor, second: Tensor) -> bool:
    if not all(tensor.layout is torch.strided and tensor.numel() for tensor in (first, second)):
        return False
    earlier, later = sorted((first, second), key=Tensor.data_ptr)
    return later.data_ptr() < earlier.data_ptr() + Geometry.of(earlier).span


def flat_bytes(tensor: Tensor) -> Tensor:
    """Return a flat copy of the tensor's bytes. NumPy would keep the tensor's own memory from being resized."""
    return tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def host_bytes(tensor: Tensor) -> memoryview:
    return flat_bytes(tensor.cpu()).numpy().data


def own_values(tensor: Tensor) -> Tensor:
    """Return what this rank has of a tensor that tensor parallelism may have divided, as a plain one with no graph."""
    with no_subclass_overrides():
        return (local_of(tensor) if isinstance(tensor, DTensor) else tensor).detach()


def copy_for_a_thread(tensor: Tensor) -> Tensor:
    """Return a copy on the host, marked so that the views which another thread makes are not taken for a step's."""
    copy = tensor.detach().to("cpu", copy=True)
    vars(copy.untyped_storage())[_FOR_A_THREAD] = True
    return copy


def is_for_a_thread(tensor: Tensor) -> bool:
    return is_plain(tensor) and _FOR_A_THREAD in vars(tensor.untyped_storage())
