"""Give every rank of a group each rank's small object."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

_LENGTH = np.dtype(np.int64).itemsize


def all_gather_objects(item: Any, group: Any, capacity: int) -> tuple[list[Any], int]:
    """Unlike torch's, it takes one collective if each object fits in `capacity` bytes. Also gives the largest size."""
    return ([item], 0) if group is None else begin_gathering(item, group, capacity)()


def begin_gathering(item: Any, group: Any, capacity: int) -> Callable[[], tuple[list[Any], int]]:
    """Call the result before the group's next collective, to get what `all_gather_objects` gives."""
    content = np.frombuffer(pickle.dumps(item), np.uint8)

    def send(capacity: int) -> tuple[Any, Any]:
        mine = np.zeros(_LENGTH + capacity, np.uint8)
        mine[:_LENGTH].view(np.int64)[0] = len(content)
        mine[_LENGTH:][: len(content)] = content[:capacity]
        gathered = np.empty((group.size(), len(mine)), np.uint8)
        return dist.all_gather(list(map(torch.from_numpy, gathered)), torch.from_numpy(mine), group, True), gathered

    def finish(work: Any, gathered: Any) -> tuple[list[Any], int]:
        work.wait()
        lengths = [int(row[:_LENGTH].view(np.int64)[0]) for row in gathered]
        if max(lengths) > gathered.shape[1] - _LENGTH:
            return finish(*send(max(lengths)))
        rows = zip(gathered, lengths, strict=True)
        return [pickle.loads(row[_LENGTH:][:length].tobytes()) for row, length in rows], max(lengths)

    sent = send(capacity)
    return lambda: finish(*sent)
