"""A lazy weight is a placeholder with a source on this rank: a file, or a deferred initialisation."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_pp.placeholders.sources import Derived, InFile, Source
from lightning_pp.placeholders.tensors import Placeholder
from lightning_pp.placeholders.weights import WeightPlaceholder, fill, make_placeholder, with_values
from lightning_pp.utilities.torch_functions import GET_DATA


class LazyWeight(WeightPlaceholder):
    source: Source
    has_source = True

    @classmethod
    def needing_values(cls, function: Any, args: Any, kwargs: Any) -> Any:
        # Nothing would tell us of `other.data = lazy.data`, so reading `.data` materializes the weight.
        return (with_values if function == GET_DATA else super().needing_values)(function, args, kwargs)

    def answer_for(self: Any, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        """Loading a checkpoint overwrites all values, so the old ones are never made."""
        if function is not Tensor.copy_ or args[1].shape != self.shape:
            return None
        if source := source_of(args[1]) or InFile.of(args[1]):
            self.source = source
        else:
            fill(self, torch.empty(self.shape, dtype=self.dtype, device=self.device).copy_(args[1].detach()))
        return args[0]

    def materialize(self: Any) -> None:
        with torch.inference_mode(False):
            fill(self, values_of(self).to(self.device))


def make_lazy(tensor: Tensor, source: Source, device: torch.device, name: str = "a weight") -> None:
    make_placeholder(tensor, name, device, LazyWeight)
    vars(tensor)["source"] = source


def lazy_tensor(shape: torch.Size, dtype: torch.dtype, source: Source, name: str = "a weight") -> Tensor:
    tensor = torch.empty((), dtype=dtype, device="cpu").expand(shape)
    make_lazy(tensor, source, tensor.device, name)
    return tensor


def source_of(tensor: Tensor) -> Source | None:
    return tensor.source if isinstance(tensor, LazyWeight) else None


def values_of(tensor: Tensor) -> Tensor:
    """Return the tensor's values. A lazy tensor stays lazy."""
    source = source_of(tensor)
    return source().to(tensor.dtype) if source else tensor.detach()


def derive(tensor: Tensor, function: Callable[[Tensor], Tensor]) -> None:
    """Replace a weight's values by `function(values)`. A placeholder only takes on the result's shape and type."""
    if not isinstance(tensor, Placeholder):
        tensor.grad = None
        fill(tensor, function(tensor.detach()))
        return
    source, name, device, dtype = source_of(tensor), tensor.origin, tensor.device, tensor.dtype
    like = function(torch.empty(tensor.shape, dtype=dtype, device="meta"))
    fill(tensor, torch.empty((), dtype=like.dtype, device=device).expand(like.shape))
    if source is None:
        make_placeholder(tensor, name, device)
    else:
        make_lazy(tensor, Derived(Derived(source, cast_to(dtype)), function), device, name)


def cast_to(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return operator.methodcaller("to", dtype)
