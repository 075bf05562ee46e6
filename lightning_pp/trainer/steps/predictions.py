"""Run prediction steps. Independent micro-batches are used only if their outputs concatenate into the batch's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lightning_pp.errors import PipelineError
from lightning_pp.microbatch.splitting import MicroBatch
from lightning_pp.microbatch.verdict import Policy
from lightning_pp.trainer.reporting.losses import Score
from lightning_pp.trainer.reporting.outputs import lists_samples, merge
from lightning_pp.trainer.steps.tasks import Evaluation
from lightning_pp.utilities.trees import data_children


class UnjoinableError(PipelineError):
    """Some part of the output is not one row for each sample."""


@dataclass
class Experience:
    """This records what a loader's earlier batches have shown about concatenating the micro-batches' outputs."""

    has_been_uneven: bool = False
    is_unjoinable: bool = False


@dataclass(kw_only=True)
class Prediction(Evaluation):
    experience: Experience

    def split(self, batch: Any) -> list[MicroBatch]:
        """Split unevenly the first time, because an output may match the length of equal micro-batches by chance."""
        experience, splitter = self.experience, self.splitter
        micro_batches = splitter.split_in_one(batch) if experience.is_unjoinable else splitter.split(batch)
        if self.policy is Policy.FREE or experience.has_been_uneven or len(micro_batches) <= 1:
            return micro_batches
        samples = sum(micro_batch.samples for micro_batch in micro_batches)
        if _are_equal(micro_batches):
            size = next((size for size in range(micro_batches[0].samples, samples) if samples % size), samples)
            micro_batches = splitter.into(1, size).split(batch)
        experience.has_been_uneven = not _are_equal(micro_batches)
        return micro_batches if experience.has_been_uneven else splitter.split_in_one(batch)

    def _losses_in(self, output: Any) -> None:
        return None

    def _merged(self) -> tuple[Any, list[Score | None]]:
        parts = [self._outputs[index] for index in range(len(self._samples))]
        if len(parts) > 1 and not _is_by_sample(parts, self._samples):
            raise UnjoinableError
        return merge(parts, self._samples), [None] * len(parts)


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
