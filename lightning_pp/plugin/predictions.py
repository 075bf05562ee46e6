"""Split a batch for prediction only if the micro-batches' outputs are known to join into the whole batch's output."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lightning_pp.errors import PipelineError
from lightning_pp.partition.chunks import Start
from lightning_pp.partition.microbatches import MicroBatch, SplitBatch, Splitter
from lightning_pp.partition.trees import data_children
from lightning_pp.plugin.outputs import lists_samples
from lightning_pp.plugin.tasks import Evaluation


class UnjoinableError(PipelineError):
    """Some part of the output is not one row for each sample."""


class Prediction(Evaluation):
    def finish(self, index: int, output: Any) -> Start | None:
        self._keep(index, output, None)
        return None

    def conclude(self, can_send: Callable[[Any], bool]) -> tuple[Any, Any, Any]:
        parts = [self._outputs[index] for index in range(len(self._samples))]
        if len(parts) > 1 and not _is_by_sample(parts, self._samples):
            raise UnjoinableError
        return super().conclude(can_send)


class PredictionSplitter:
    """With equal micro-batches an output may have their length by chance. So a loader's first ones are unequal."""

    def __init__(self, usual: Splitter, custom: SplitBatch | None) -> None:
        self._usual, self._custom = usual, custom
        self._has_been_uneven = False

    def split(self, batch: Any) -> list[MicroBatch]:
        micro_batches = self._usual.split(batch)
        if self._has_been_uneven or len(micro_batches) <= 1:
            return micro_batches
        samples = sum(micro_batch.samples for micro_batch in micro_batches)
        if _are_equal(micro_batches):
            size = next((size for size in range(micro_batches[0].samples, samples) if samples % size), samples)
            micro_batches = Splitter(1, size, self._custom).split(batch)
        self._has_been_uneven = not _are_equal(micro_batches)
        return micro_batches if self._has_been_uneven else Splitter(1).split(batch)

    def stop_splitting(self) -> None:
        self._usual = Splitter(1)


def _are_equal(micro_batches: list[MicroBatch]) -> bool:
    return len({micro_batch.samples for micro_batch in micro_batches}) == 1


def _is_by_sample(outputs: list[Any], samples: Sequence[int]) -> bool:
    first = outputs[0]
    if any(type(output) is not type(first) for output in outputs):
        return False
    if isinstance(first, (Tensor, np.ndarray)):
        return all(output.shape == (count, *first.shape[1:]) for output, count in zip(outputs, samples, strict=True))
    entries = [data_children(output) for output in outputs]
    if entries[0] is None:
        return first is None or (isinstance(first, str) and len(set(outputs)) == 1)
    is_list = isinstance(first, list) or (isinstance(first, tuple) and all(isinstance(item, str) for item in first))
    if is_list and lists_samples(outputs, samples):
        return True
    return all(own is not None and own.keys() == entries[0].keys() for own in entries) and all(
        _is_by_sample([(own or {})[key] for own in entries], samples) for key in entries[0]
    )
