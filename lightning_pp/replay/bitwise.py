"""Run a step's chunks, the parts between its cuts, so that its gradients equal the uncut step's bit for bit.

Autograd adds the gradients of a tensor's readers from the last reader to the first. So each value visits every chunk
between its maker and its last reader, and the gradient that comes back is a running sum, which each chunk continues. A
parameter that several chunks use is handed back in the same way, to its *home*: the first of them. And since kernels
round differently for different strides and alignments, tensors keep both.
"""

import contextlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from lightning_pp._compat.patching import switched
from lightning_pp.errors import CutError
from lightning_pp.placeholders.tensors import Placeholder
from lightning_pp.replay.chunks import Chunks, Packet, Root
from lightning_pp.utilities.memory import Geometry

_ALIGNMENT = 64  # the alignment of a newly allocated tensor, in bytes


class BitwiseChunks:
    def __init__(self, chunks: Chunks, homes: Mapping[str, int], root: nn.Module) -> None:
        self.gradients: dict[str, Tensor] = {}  # from the latest backward, for parameters whose home is its chunk
        self._chunks, self._homes = chunks, homes
        self._held = {name: p for name, p in root.named_parameters() if not isinstance(p, Placeholder)}

    def forward(self, chunk: int, index: int, inbox: Mapping[int, Packet], targets: Sequence[int]) -> list[Packet]:
        inbox = {source: _restored(packet) for source, packet in inbox.items()}
        return [_flattened(packet) for packet in self._chunks.forward(chunk, index, inbox, targets)]

    def backward(
        self, chunk: int, index: int, inbox: Mapping[int, Packet], targets: Sequence[int], roots: Sequence[Root] = ()
    ) -> list[Packet]:
        sums: dict[str, Tensor] = {}
        ordinary = {}
        for source, packet in inbox.items():
            (header, names), tensors = _restored(packet)
            sums.update(zip(names, tensors, strict=False))
            ordinary[source] = Packet(header, tensors[len(names) :])
        roots = [*roots, *((self._held[name], sums.pop(name)) for name in list(sums) if name in self._held)]
        packets = self._chunks.backward(chunk, index, ordinary, targets, roots)
        for name, parameter in self._held.items():
            if parameter.grad is not None:
                sums[name], parameter.grad = parameter.grad, None
        self.gradients = {name: sums.pop(name) for name in list(sums) if self._homes.get(name, 0) == chunk}
        for name in (name for name in sums if self._homes.get(name, 0) > chunk):
            raise CutError(
                f"Chunk {chunk} has begun to use `{name}`, which it did not in the first batch, so `bitwise=True` "
                "cannot keep the order of its gradient's terms. Use it there from the start, if only times zero."
            )
        outbox = []
        for target, (header, tensors) in zip(targets, packets, strict=True):
            onward = sums if target == chunk - 1 else {}
            outbox.append(_flattened(Packet((header, tuple(onward)), [*onward.values(), *tensors])))
        return outbox

    def weights(self, chunk: int, index: int) -> None:
        self._chunks.weights(chunk, index)

    def discard(self, chunk: int, index: int) -> None:
        self._chunks.discard(chunk, index)


def casting_each_use() -> contextlib.AbstractContextManager[object]:
    """Enter this inside autocast to turn off its cache, since the cuts would decide which uses share a cast."""
    return switched(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled, False)


def _flattened(packet: Packet) -> Packet:
    """Replace each tensor with the flat stretch of memory that it lies in, starting at an aligned address."""
    geometries: list[Geometry | None] = []
    stretches = []
    for tensor in packet.tensors:
        if tensor.layout is not torch.strided or not tensor.numel():
            geometries.append(None)
            stretches.append(tensor)
            continue
        start = int(tensor.storage_offset())
        geometries.append(geometry := Geometry.of(tensor, start % max(1, _ALIGNMENT // tensor.element_size())))
        length = geometry.offset + geometry.span // tensor.element_size()
        stretches.append(tensor.as_strided((length,), (1,), start - geometry.offset))
    return Packet((packet.header, tuple(geometries)), stretches)


def _restored(packet: Packet) -> Packet:
    """Undo `_flattened`, and give each tensor memory of its own."""
    header, geometries = packet.header
    pairs = zip(geometries, map(Tensor.clone, packet.tensors), strict=True)
    # These are no views to autograd, since the step could not write to one that an autograd Function has returned.
    return Packet(
        header, [own if geometry is None else geometry.over(own.untyped_storage()) for geometry, own in pairs]
    )
