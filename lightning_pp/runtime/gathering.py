"""Give every rank of a group each rank's small object."""

import pickle
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

_LENGTH = np.dtype(np.int64).itemsize


def all_gather_objects(item: Any, group: Any, capacity: int) -> tuple[list[Any], int]:
    """Unlike torch's, it takes one collective if each object fits in `capacity` bytes. Also gives the largest size."""
    if group is None:
        return [item], 0
    content = np.frombuffer(pickle.dumps(item), np.uint8)
    while True:
        mine = np.zeros(_LENGTH + capacity, np.uint8)
        mine[:_LENGTH].view(np.int64)[0] = len(content)
        mine[_LENGTH:][: len(content)] = content[:capacity]
        gathered = np.empty((group.size(), len(mine)), np.uint8)
        dist.all_gather(list(torch.from_numpy(gathered)), torch.from_numpy(mine), group=group)
        lengths = [int(row[:_LENGTH].view(np.int64)[0]) for row in gathered]
        if max(lengths) <= capacity:
            rows = zip(gathered, lengths, strict=True)
            return [pickle.loads(row[_LENGTH:][:length].tobytes()) for row, length in rows], max(lengths)
        capacity = max(lengths)
