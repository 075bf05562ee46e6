"""Lay a packet out as bytes: one frame for the host, and one block for the device.

The frame holds its own length, the header (left out when it repeats) and the host's tensors.
"""

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_pp.placeholders.tensors import local_device
from lightning_pp.replay.chunks import Packet
from lightning_pp.utilities.pickling import UNPICKLABLE, put_together, take_apart

PREFIX = 16  # two int64: the length of the frame, and that of the header
_ALIGNMENT = 16


class _Slot(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: str
    sparse_dims: int | None
    in_block: bool
    offset: int


class Packing(NamedTuple):
    header: Any
    slots: tuple[_Slot, ...]
    frame_bytes: int
    block_bytes: int


def packing_of(packet: Packet, in_block: Callable[[Tensor], bool]) -> Packing:
    slots, ends = [], [0, 0]
    for tensor in packet.tensors:
        sparse_dims = tensor.sparse_dim() if tensor.layout is not torch.strided else None
        # Kernels round differently for different strides, so a dense tensor keeps its own.
        plain = sparse_dims is None and tensor.is_contiguous()
        strides = tensor.stride() if plain else torch.empty_like(tensor, device="meta", layout=torch.strided).stride()
        lane = in_block(tensor)
        slots.append(
            _Slot(tuple(tensor.shape), strides, tensor.dtype, tensor.device.type, sparse_dims, lane, ends[lane])
        )
        ends[lane] += _aligned(tensor.numel() * tensor.element_size())
    return Packing(packet.header, tuple(slots), *ends)


def write(
    packet: Packet, packing: Packing, repeats: bool, least: int, device: torch.device
) -> tuple[Tensor, int, Tensor | None]:
    """Return the frame padded to `least` bytes, its length without the padding, and the block."""
    header = b"" if repeats else pickle.dumps(packing)
    start = _aligned(PREFIX + len(header))
    length = start + packing.frame_bytes
    frame = torch.empty(max(length, least), dtype=torch.uint8)
    raw = frame.numpy()
    raw[:PREFIX].view(np.int64)[:] = length, len(header)
    raw[PREFIX : PREFIX + len(header)] = np.frombuffer(header, np.uint8)
    raw[length:] = 0
    block = torch.empty(packing.block_bytes, dtype=torch.uint8, device=device) if packing.block_bytes else None
    for tensor, place in zip(packet.tensors, _places(packing, frame, start, block), strict=True):
        place.copy_(tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense())
    return frame, length, block


def length_of(frame: Tensor) -> int:
    return int(frame.numpy()[:PREFIX].view(np.int64)[0])


def read_packing(frame: Tensor, previous: Packing | None) -> Packing:
    raw = frame.numpy()
    size = int(raw[:PREFIX].view(np.int64)[1])
    packing = pickle.loads(raw[PREFIX : PREFIX + size].tobytes()) if size else previous
    assert packing is not None
    return packing


def read(frame: Tensor, packing: Packing, block: Tensor | None) -> Packet:
    """Rebuild the packet. Its tensors are views of the frame and the block where possible."""
    tensors = []
    places = _places(packing, frame, length_of(frame) - packing.frame_bytes, block)
    for slot, place in zip(packing.slots, places, strict=True):
        tensor = place if slot.in_block or slot.device == "cpu" else place.to(local_device(slot.device))
        tensors.append(tensor if slot.sparse_dims is None else tensor.to_sparse(slot.sparse_dims))
    return Packet(packing.header, tensors)


def wrap(item: Any, names: Mapping[int, str] | None = None) -> Packet:
    """Turn any object into a packet. Parts whose id is in `names` are sent by name, since the receiver has its own."""
    names = names or {}
    skeleton, parts = take_apart(item, lambda part: _is_plain_tensor(part) or id(part) in names)
    kinds = tuple(
        names.get(id(part), isinstance(part, Tensor) and part.requires_grad and part.is_leaf) for part in parts
    )
    return Packet((skeleton, kinds), [part for part in parts if id(part) not in names])


def unwrap(packet: Packet, look_up: Callable[[str], Any] = str) -> Any:
    (skeleton, kinds), tensors = packet.header, iter(packet.tensors)
    parts = [look_up(kind) if isinstance(kind, str) else next(tensors).clone().requires_grad_(kind) for kind in kinds]
    return put_together(skeleton, parts)


def can_wrap(item: Any, names: Mapping[int, str]) -> bool:
    try:
        wrap(item, names)
    except UNPICKLABLE:
        return False
    return True


def _is_plain_tensor(part: Any) -> bool:
    """Exclude subclasses and sparse tensors, which pickle themselves in terms of plain tensors."""
    return type(part) in (Tensor, nn.Parameter) and part.layout is torch.strided and not part.is_nested


def _places(packing: Packing, frame: Tensor, start: int, block: Tensor | None) -> Sequence[Tensor]:
    places = []
    for shape, strides, dtype, _, _, in_block, offset in packing.slots:
        memory, offset = (block, offset) if in_block and block is not None else (frame, start + offset)
        places.append(memory.view(dtype).as_strided(shape, strides, offset // dtype.itemsize))
    return places


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
