"""Merge the outputs of micro-batches into the output of their batch."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pp.utilities.trees import data_children, rebuild


class Positions:
    """Recognise integer outputs that track the batch index, step or epoch, so that they are not summed as counts."""

    def __init__(self) -> None:
        self.now: dict[str, int] = {}  # such as the batch's index
        self._equalled: dict[tuple[Any, ...], tuple[int, set[str]]] = {}  # by place in the output, with its first value

    def include(self, place: tuple[Any, ...], values: list[Any]) -> bool:
        if not all(type(value) is int for value in values):
            return False
        equal = {name for name, position in self.now.items() if all(value == position for value in values)}
        first, before = self._equalled.get(place, (values[0], equal))
        self._equalled[place] = first, equal & before
        return bool(equal & before) and values[0] != first


def merge(
    outputs: Sequence[Any], samples: Sequence[int], positions: Positions | None = None, place: tuple[Any, ...] = ()
) -> Any:
    """Concatenate rows, average floats by samples, and add counts. Return what cannot be merged as a list."""
    present = [(output, count) for output, count in zip(outputs, samples, strict=True) if output is not None]
    if len(present) <= 1:
        return present[0][0] if present else None
    values, samples = [output for output, _ in present], [count for _, count in present]
    first = values[0]
    if positions is not None and positions.include(place, values):
        return first
    if all(isinstance(value, (Tensor, np.ndarray, numbers.Real)) for value in values):
        return _merge_numbers(values, samples)
    if any(type(value) is not type(first) for value in values):
        return values
    if isinstance(first, list) and (lists_samples(values, samples) or len(set(map(len, values))) > 1):
        return [item for value in values for item in value]
    entries = [data_children(value) for value in values]
    if entries[0] is None:
        return first if isinstance(first, (str, bytes, torch.device, torch.dtype)) and len(set(values)) == 1 else values
    if isinstance(first, tuple) and all(isinstance(item, str) for item in first) and lists_samples(values, samples):
        return sum(values, ())
    keys = dict.fromkeys(key for own in entries for key in own or ())
    columns = {key: [(own or {}).get(key) for own in entries] for key in keys}
    return rebuild(first, {key: merge(column, samples, positions, (*place, key)) for key, column in columns.items()})


def lists_samples(values: list[Any], samples: Sequence[int]) -> bool:
    """Return whether each list has an item per sample, and is not `[predictions, targets]` of the same length."""
    if any(len(value) != count for value, count in zip(values, samples, strict=True)):
        return False
    batched = all(np.shape(item)[:1] == (len(value),) for value in values for item in value if hasattr(item, "shape"))
    return not (batched and samples[0] > 1 and all(hasattr(item, "shape") for item in values[0]))


def _merge_numbers(values: list[Any], samples: Sequence[int]) -> Any:
    first = values[0]
    shapes = [getattr(value, "shape", ()) for value in values]
    if all(shapes) and len({shape[1:] for shape in shapes}) == 1:
        return torch.cat(values) if isinstance(first, Tensor) else np.concatenate(values)
    if any(shapes):
        # `.squeeze()` makes a scalar of the one row of a small micro-batch.
        squeezed = all(len(shape) == (count > 1) for shape, count in zip(shapes, samples, strict=True))
        return torch.cat([value.reshape(-1) for value in values]) if squeezed and isinstance(first, Tensor) else values
    if any(v.is_floating_point() if isinstance(v, Tensor) else np.asarray(v).dtype.kind == "f" for v in values):
        return sum(value * (count / sum(samples)) for value, count in zip(values, samples, strict=True))
    if all(isinstance(value, bool) for value in values):
        return first if len(set(values)) == 1 else values
    return sum(values)
