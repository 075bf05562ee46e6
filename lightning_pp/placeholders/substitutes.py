"""Give weights made-up values that take next to no memory or time, so that planning need not load a large model.

Planning runs the step a dozen times, to learn what it calls and whether it mixes samples. Any ordinary weights show
that. Each substitute is a window into a pool of random numbers, with the scale that keeps activations near 1.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_pp._compat.torch_internals import storage_at
from lightning_pp.utilities.memory import Geometry

_PERIOD = 262_147  # random numbers before a pool repeats; a prime, so that rows do not repeat
_SHIFT = 64  # elements between the starts of two windows
_POOL = "pool"


def can_substitute(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1 and tensor.ndim > 1


def substitutes_for(tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each tensor with its substitute. Their storages share memory, so do not write to them."""
    alike = defaultdict(list)
    for tensor in tensors:
        alike[tensor.dtype, tensor.device, round(math.log(tensor.numel() / len(tensor), 4))].append(tensor)
    for (dtype, device, scale), members in alike.items():
        pool = torch.empty(max(map(Tensor.numel, members)) + _SHIFT * len(members), dtype=dtype, device=device)
        pattern = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(scale), device="cpu") / 2**scale
        for part in pool.split(_PERIOD):
            part.copy_(pattern[: len(part)])
        for position, tensor in enumerate(members):
            window = pool[_SHIFT * position :][: tensor.numel()].view(tensor.shape)
            storage = storage_at(window.data_ptr(), device, window.nbytes)
            vars(storage)[_POOL] = pool
            yield tensor, Geometry.of(window).over(storage)


def is_substitute(tensor: Tensor) -> bool:
    return _POOL in vars(tensor.untyped_storage())
