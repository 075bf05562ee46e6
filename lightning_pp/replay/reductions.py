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
    """Return a mean's denominator, up to a factor that is the same for every part of a batch.

    A count of labels stays a tensor, since reading it would make the host wait for the device.
    """
    labels = counted_labels(function, args)
    if labels is None:
        return max(tensor.numel() for tensor in tensors_in(args[:2] or kwargs))
    counts, weights = labels != kwargs["ignore_index"], kwargs["weight"]
    if weights is None:
        return counts.sum()
    # This one is read at once. If the weights add up to 0, the backward gives NaNs, and must not even start.
    return float((weights.detach()[(labels * counts).long()].double() * counts).sum())


def divided(value: Any, count: Count, if_empty: float) -> Any:
    """Return `value / count`, or the constant `if_empty` for a count of 0."""
    if isinstance(count, Tensor):
        quotient = value / count.masked_fill(count == 0, 1)
        return torch.where(count > 0, quotient.to(getattr(value, "dtype", quotient.dtype)), if_empty)
    return value / count if count else value + if_empty if math.isnan(if_empty) else if_empty


def zero_if_empty(mean: Tensor, count: Count) -> Tensor:
    """Replace the NaN that the mean of nothing gives."""
    if isinstance(count, Tensor):
        return torch.where(count > 0, mean, 0)
    return mean if count else torch.zeros_like(mean)


def may_count(count: Count) -> bool:
    return isinstance(count, Tensor) or count > 0


def combine(reduction: Reduction, values: Sequence[Tensor], count: Count) -> Tensor:
    """Return the whole batch's result. For a mean, each of `values` is a micro-batch's mean times its count."""
    stacked = torch.stack(list(values))
    if reduction == "norm":
        return torch.linalg.vector_norm(stacked, dim=0)
    if reduction == "mean":
        return divided(stacked.sum(0), count, math.nan)
    return {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "logsumexp": torch.logsumexp}[reduction](stacked, 0)  # type: ignore[operator]
