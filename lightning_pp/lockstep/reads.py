"""Give a tensor its values on every stage before Python reads its memory, which the dispatch mode does not see."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_pp._compat.patching import patched
from lightning_pp._compat.torch_internals import unobserved
from lightning_pp.lockstep.places import Places, place_of
from lightning_pp.utilities.trees import tensors_in

# `torch.tensor([a, b])` switches the dispatch modes off, and then reads its numbers through these methods.
_NUMBERS = ("__float__", "__int__", "__index__", "__bool__", "__complex__")
_MEMORY = ("tolist", "numpy", "data_ptr", "__repr__", "__deepcopy__", "__reduce_ex__", "__dlpack__")


def read_everywhere(places: Places, items: Any) -> None:
    """Give every stage the values of the tensors in `items`, including those in plain containers."""
    if placed := [tensor for tensor in tensors_in(items) if place_of(tensor)]:
        with unobserved():
            for tensor in placed:
                places.spread(tensor, places.everywhere)


def reads_followed(places: Places) -> contextlib.AbstractContextManager[None]:
    def reading(function: Callable[..., Any]) -> Callable[..., Any]:
        def read(*args: Any, **kwargs: Any) -> Any:
            read_everywhere(places, args[:1])
            return function(*args, **kwargs)

        return read

    methods = [(Tensor, name, reading(getattr(Tensor, name))) for name in (*_NUMBERS, *_MEMORY)]
    return patched([*methods, (torch, "tensor", reading(torch.tensor))])  # it copies a tensor with the modes off
