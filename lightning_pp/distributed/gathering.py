"""All-gather small Python objects, with less overhead than `torch.distributed` has."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

_LENGTH = np.dtype(np.int64).itemsize
_START, _REST = 1, 2  # tags


def all_gather_objects(item: Any, group: Any, capacity: int) -> tuple[list[Any], int]:
    """Return every rank's object and the largest size. One collective is enough if each fits in `capacity` bytes."""
    if group is None:
        return [item], 0
    content = pickle.dumps(item)
    while True:
        gathered = np.empty((group.size(), _LENGTH + capacity), np.uint8)
        own = bytearray(_start_of(content, capacity).ljust(_LENGTH + capacity))
        dist.all_gather(list(map(torch.from_numpy, gathered)), torch.frombuffer(own, dtype=torch.uint8), group)
        if (largest := max(map(_length_in, gathered))) <= capacity:
            return [pickle.loads(row[_LENGTH:].data) for row in gathered], largest
        capacity = largest


def begin_exchange(item: Any, group: Any, capacity: int) -> Callable[[], list[Any]]:
    """Start an all-gather on a gloo group. Call the result, before the next exchange, to get every rank's object.

    Gloo hands a collective to a worker thread, which takes twice as long as these sends from the calling thread.
    """
    content, peers = pickle.dumps(item), [peer for peer in range(group.size()) if peer != group.rank()]
    starts = {peer: np.empty(_LENGTH + capacity, np.uint8) for peer in peers}
    receives = {peer: group.recv([torch.from_numpy(starts[peer])], peer, _START) for peer in peers}
    parts = {_START: _start_of(content, capacity).ljust(_LENGTH + capacity), _REST: content[capacity:]}
    tensors = {tag: torch.frombuffer(bytearray(part), dtype=torch.uint8) for tag, part in parts.items() if part}
    sends = [group.send([tensor], peer, tag) for tag, tensor in tensors.items() for peer in peers]

    def received(peer: int) -> Any:
        receives[peer].wait()
        if (missing := _length_in(starts[peer]) - capacity) <= 0:
            return pickle.loads(starts[peer][_LENGTH:].data)
        rest = np.empty(missing, np.uint8)
        group.recv([torch.from_numpy(rest)], peer, _REST).wait()
        return pickle.loads(starts[peer][_LENGTH:].tobytes() + rest.tobytes())

    def finish() -> list[Any]:
        everyone = [received(peer) if peer in starts else item for peer in range(group.size())]
        for send in sends:
            send.wait()
        return everyone

    return finish


def _start_of(content: bytes, capacity: int) -> bytes:
    return len(content).to_bytes(_LENGTH, "little") + content[:capacity]


def _length_in(start: Any) -> int:
    return int.from_bytes(start[:_LENGTH].data, "little")
