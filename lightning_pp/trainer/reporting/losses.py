"""Read the losses out of a step's output, and average them."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor

from lightning_pp.errors import PipelineError, nearest
from lightning_pp.utilities.trees import tensors_in

WEIGHT = "loss_weight"


class OutputError(PipelineError, MisconfigurationException):
    """A step returns no loss to train on. The second base is what the stock Trainer raises."""


class Score(NamedTuple):
    """This holds one micro-batch's raw losses. If the loss is computed on the whole batch, `trained` is that loss."""

    weight: float
    losses: dict[str, Any]  # detached tensors until the batch ends, then floats
    trained: Any = None  # the loss that was trained on
    of_batch: dict[str, Any] | None = None  # the whole batch's losses, if the step computed them

    @property
    def counting(self) -> dict[str, Any]:
        """The losses that go into means."""
        return self.losses if self.of_batch is None else self.of_batch


def is_loss(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() and value.ndim == 0
    return isinstance(value, (float, np.floating))


def losses_in(output: Any, chosen: Iterable[str] = ()) -> dict[str, Any]:
    """Return every floating-point scalar. A chosen loss may also have the shape (1,), as `backward` allows."""
    entries = output if isinstance(output, Mapping) else {"loss": output}
    losses = {name: value for name, value in entries.items() if isinstance(name, str) and is_loss(value)}
    for name in chosen:
        value = entries.get(name)
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel() == 1 and value.ndim:
            losses[name] = value.reshape(())
    losses.pop(WEIGHT, None)
    return {name: value if isinstance(value, Tensor) else float(value) for name, value in losses.items()}


def trained_loss(output: Any, factors: Mapping[str, float]) -> Tensor:
    if not isinstance(output, (Tensor, Mapping)):
        raise OutputError(f"`training_step` must return a Tensor, a dict, or None, not a {type(output).__name__}.")
    entries, losses = output if isinstance(output, Mapping) else {"loss": output}, losses_in(output, factors)
    for name in factors:
        if not isinstance(losses.get(name), Tensor):
            found = entries.get(name)
            problem = "does not return it." + nearest(name, losses)
            if name in entries:
                what = f"{found.dtype} of shape {tuple(found.shape)}" if isinstance(found, Tensor) else repr(found)
                problem = f"returns it as {what}, where a floating-point scalar tensor is needed."
            raise OutputError(
                f"The loss to train on is {name!r}, but `training_step` {problem} Its losses are {list(losses)}. "
                f"Either the {name!r} key needs to be present, or choose with `PPAlignStrategy(backward_loss=...)`."
            )
    terms = [losses[name] if factor == 1 else losses[name] * factor for name, factor in factors.items()]
    return sum(terms[1:], terms[0])


def stated_weight(output: Any) -> float | None:
    weight = output.get(WEIGHT) if isinstance(output, Mapping) else None
    if weight is None:
        return None
    single = isinstance(weight, numbers.Real) or (isinstance(weight, Tensor) and weight.numel() == 1)
    number = float(weight.detach() if isinstance(weight, Tensor) else weight) if single else math.nan
    if not 0 <= number < math.inf:
        raise PipelineError(f"`{WEIGHT}` must be one finite number of 0 or more, such as a token count, not {weight}.")
    return number


def with_total_weight(merged: Any, outputs: Iterable[Any]) -> Any:
    """Set the merged output's `loss_weight` to the sum of the parts. Merging alone would average floats."""
    weights = [weight for o in outputs if isinstance(o, Mapping) and (weight := o.get(WEIGHT)) is not None]
    return {**merged, WEIGHT: sum(weights)} if weights and isinstance(merged, Mapping) else merged


def dtype_of(scores: list[Score | None]) -> torch.dtype:
    """Return the dtype in which to report the losses, which is at least float32."""
    tensors = tensors_in([(score.counting, score.trained) for score in scores if score])
    return torch.float64 if any(tensor.dtype is torch.float64 for tensor in tensors) else torch.float32


def weighted_mean(pairs: Iterable[tuple[float, float]]) -> tuple[float, float]:
    """Return the mean and total weight of (value, weight) pairs. A value of weight 0 is ignored, even a NaN."""
    counted = sorted(pair for pair in pairs if pair[1])  # so that the sum is the same in every layout
    total = sum(weight for _, weight in counted)
    return (sum(value * weight for value, weight in counted) / total if total else math.nan), total


def means(scores: Iterable[Score | None]) -> dict[str, tuple[float, float]]:
    """Return each loss's mean and total weight, over the micro-batches that have it."""
    present = [score for score in scores if score]
    names = dict.fromkeys(name for score in present for name in score.counting)
    return {name: weighted_mean((s.counting[name], s.weight) for s in present if name in s.counting) for name in names}
