"""All-gather small Python objects, with less overhead than `torch.distributed` has."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_LENGTH = np.dtype(np.int64).itemsize
_START, _REST = 8, 9  # tags, which differ from the transport's


def begin_exchange(item: Any, group: Any, capacity: int = 2048) -> Callable[[], list[Any]]:
    """Start an all-gather on a gloo group. Call the result, before the next exchange, to get every rank's object.

    Gloo hands a collective to a worker thread, which takes twice as long as these sends from the calling thread.
    """
    if group is None:
        return lambda: [item]
    content, peers = pickle.dumps(item), [peer for peer in range(group.size()) if peer != group.rank()]
    starts = {peer: np.empty(_LENGTH + capacity, np.uint8) for peer in peers}
    receives = {peer: group.recv([torch.from_numpy(starts[peer])], peer, _START) for peer in peers}
    parts = {
        _START: (len(content).to_bytes(_LENGTH, "little") + content[:capacity]).ljust(_LENGTH + capacity),
        _REST: content[capacity:],
    }
    tensors = {tag: torch.frombuffer(bytearray(part), dtype=torch.uint8) for tag, part in parts.items() if part}
    sends = [group.send([tensor], peer, tag) for tag, tensor in tensors.items() for peer in peers]

    def received(peer: int) -> Any:
        receives[peer].wait()
        if (missing := int.from_bytes(starts[peer][:_LENGTH].data, "little") - capacity) <= 0:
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
