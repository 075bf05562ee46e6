"""Recognise the torch calls that reduce over samples, and combine the micro-batches' results of such calls."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_pp.utilities.trees import tensors_in

Reduction = Literal["sum", "mean", "max", "min", "norm", "logsumexp"]
Count = Tensor | float

_NAMES: dict[Reduction, str] = {
    "sum": "sum nansum count_nonzero matmul __matmul__ mm dot einsum tensordot bincount",
    "mean": "mean",
    "max": "max amax any",
    "min": "min amin all",
    "norm": "norm linalg_norm linalg_vector_norm",
    "logsumexp": "logsumexp",
}
_BY_NAME = {name: reduction for reduction, names in _NAMES.items() for name in names.split()}
_LOSS_REDUCTIONS: dict[Any, Reduction] = {"sum": "sum", "mean": "mean", "batchmean": "mean"}
_WEIGHTED_BY_CLASS = (F.cross_entropy, F.nll_loss)


def reduction_of(function: Any, args: Any, kwargs: Any) -> Reduction | None:
    """Return how the results of micro-batches combine, if the call reduces over their samples."""
    if getattr(function, "__module__", None) == F.__name__ and "reduction" in kwargs:
        is_modern = kwargs.get("size_average") is None and kwargs.get("reduce") is None
        has_own_weights = kwargs.get("weight") is not None and function in (F.mse_loss, F.l1_loss, F.huber_loss)
        return _LOSS_REDUCTIONS.get(kwargs["reduction"]) if is_modern and not has_own_weights else None
    name = getattr(function, "__name__", "")
    if _BY_NAME.get(name) == "norm":
        order = args[1] if len(args) > 1 else kwargs.get("p", kwargs.get("ord"))
        is_spectral = order == 2 and name == "linalg_norm"
        return "norm" if order in (None, 2, "fro") and not is_spectral else None
    return _BY_NAME.get(name)


def counted_labels(function: Any, args: Any) -> Tensor | None:
    """Return the class indices on which a mean's denominator depends, or None if it just counts elements."""
    return args[1] if function in _WEIGHTED_BY_CLASS and not args[1].is_floating_point() else None


def count_of(function: Any, args: Any, kwargs: Any) -> Count:
    """Return a mean's denominator, up to a factor that is the same for every part of a batch."""
    labels = counted_labels(function, args)
    if labels is None:
        return max(tensor.numel() for tensor in tensors_in(args[:2] or kwargs))
    counts, weights = labels != kwargs["ignore_index"], kwargs["weight"]
    return counts.sum() if weights is None else (weights.detach()[(labels * counts).long()].double() * counts).sum()


def combine(reduction: Reduction, values: Sequence[Tensor], count: float) -> Tensor:
    """Return the whole batch's result. For a mean, each of `values` is a micro-batch's mean times its count."""
    stacked = torch.stack(list(values))
    if reduction == "norm":
        return torch.linalg.vector_norm(stacked, dim=0)
    if reduction == "mean":
        return stacked.sum(0) / count if count else stacked.sum(0) + math.nan
    return {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "logsumexp": torch.logsumexp}[reduction](stacked, 0)  # type: ignore[operator]
