"""Find out, on a loader's first batch, whether the step gives other results on micro-batches than on their union.

A function of the whole batch, such as an F1 score or a contrastive loss, cannot be put together from its parts.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_pp.errors import PipelineError
from lightning_pp.partition.microbatches import MicroBatch, SplitBatch, Splitter
from lightning_pp.partition.trees import data_children
from lightning_pp.plugin import logs, losses, outputs
from lightning_pp.runtime.task import Tried, TryOut

_MOST_MICRO_BATCHES = 16  # that are run together
_FEWEST_MICRO_BATCHES = 2  # where memory may be short
_TRAINING_TOLERANCE, _EVALUATION_TOLERANCE = 1e-2, 1e-4
_Results = Callable[[Sequence[Tried], list[int]], dict[str, Any]]  # by description, from tries and their samples


class NeedsWholeBatchesError(PipelineError):
    """An evaluation step's results depend on how a batch is split."""


class Examination:
    def __init__(self, batch: Any, step: Callable[[Any], Any], custom: SplitBatch | None) -> None:
        self._batch, self._step, self._custom = batch, step, custom

    def of_training(
        self, root: nn.Module, factors: Mapping[str, float], try_out: TryOut, micro_batches: list[MicroBatch]
    ) -> None:
        def step(data: Any) -> Any:
            # No dropout, and no batch statistics. `eval` may be overridden to do more.
            training = [module for module in root.modules() if module.training]
            try:
                for module in training:
                    module.training = False
                with torch.no_grad():
                    return self._step(data)
            finally:
                for module in training:
                    module.training = True

        def results(tries: Sequence[Tried], samples: list[int]) -> dict[str, Any]:
            values = [float(losses.trained_loss(tried.output, factors)) for tried in tries]
            return {"its loss": losses.weighted_mean(zip(values, _weights(tries, samples), strict=True))[0]}

        # In that mode the step may not work at all.
        with contextlib.suppress(Exception):
            whole, parts = self._some_of(micro_batches, _FEWEST_MICRO_BATCHES)
            found = _difference(lambda *given: try_out(step, *given), whole, parts, results, _TRAINING_TOLERANCE)
            if found is None:
                return
            warnings.warn(
                f"`training_step` depends on how a batch is split: {found}. Return a mean over samples, or a "
                "`loss_weight` for a mean over tokens. A loss that mixes samples, such as a contrastive one, needs "
                "`PPAlignStrategy(micro_batches=1)`, and a batch whose samples are not in its first dimension needs "
                "`split_batch`.",
                stacklevel=1,
            )

    def of_evaluation(self, name: str, must_split: bool, try_out: TryOut, micro_batches: list[MicroBatch]) -> None:
        try:
            whole, parts = self._some_of(micro_batches, _FEWEST_MICRO_BATCHES if must_split else _MOST_MICRO_BATCHES)
            found = _difference(
                lambda *given: try_out(self._step, *given), whole, parts, _logged_and_returned, _EVALUATION_TOLERANCE
            )
        except Exception:  # the survey will meet it again, unless only the union has caused it
            return
        if found is None:
            return
        message = f"`{name}` depends on how a batch is split: {found}."
        if not must_split:
            raise NeedsWholeBatchesError(message)
        warnings.warn(
            f"{message} For the results of whole batches, set `PPAlignStrategy(evaluation_micro_batches=1)`.",
            stacklevel=1,
        )

    def _some_of(self, micro_batches: list[MicroBatch], most: int) -> tuple[MicroBatch, list[MicroBatch]]:
        if len(micro_batches) <= most:
            (whole,) = Splitter(1, None, self._custom).split(self._batch)  # raises if `split_batch` leaves no whole
            return whole, micro_batches
        whole = Splitter(len(micro_batches) // most, None, self._custom).split(self._batch)[0]
        return whole, Splitter(most, None, self._custom).split(whole.data)


def _difference(
    run: Callable[[Any, int], Tried], whole: MicroBatch, parts: list[MicroBatch], results: _Results, least: float
) -> str | None:
    if len(parts) < 2:
        return None
    sizes = f"{whole.samples} samples together", f"{len(parts)} micro-batches"
    tried = run(whole.data, 0)
    expected, tolerance = results([tried], [whole.samples]), max(least, 4 * tried.rounding)
    try:
        tries = [run(part.data, 0) for part in parts]
    except Exception as error:
        return f"it works on {sizes[0]}, and raises {error!r} on {sizes[1]}"
    actual = results(tries, [part.samples for part in parts])
    differing = [name for name, value in expected.items() if not _is_close(actual.get(name), value, tolerance)]
    again = results([run(whole.data, 1)], [whole.samples]) if differing else {}
    for name in (name for name in differing if _is_close(again.get(name), expected[name], 0)):  # the rest is noise
        if isinstance(expected[name], float) and isinstance(actual.get(name), float):
            return f"{name} is {expected[name]:.4g} for {sizes[0]}, and {actual[name]:.4g} for {sizes[1]}"
        return f"{name} differs between {sizes[0]} and {sizes[1]}"
    return None


def _weights(tries: Sequence[Tried], samples: list[int]) -> list[float]:
    stated = (losses.stated_weight(tried.output) for tried in tries)
    return [count if weight is None else weight for weight, count in zip(stated, samples, strict=True)]


def _logged_and_returned(tries: Sequence[Tried], samples: list[int]) -> dict[str, Any]:
    calls = logs.to_plain({(index, 0): tried.notes for index, tried in enumerate(tries)}, samples)
    found: dict[str, Any] = {}
    for name in dict.fromkeys(call.name for call in calls if call.metric is None):
        found[f"the logged value {name!r}"] = logs.merged([call for call in calls if call.name == name])[0]
    returned = [tried.output for tried in tries]
    merged = losses.with_total_weight(outputs.merge(returned, samples), returned)
    if not (isinstance(merged, Mapping) and all(isinstance(output, Mapping) for output in returned)):
        return found | {"what it returns": merged}
    scores = map(losses.Score, _weights(tries, samples), map(losses.losses_in, returned))
    means = {name: mean for name, (mean, _) in losses.means(losses.to_floats(list(scores))[0]).items()}
    return found | {f"its output {name!r}": value for name, value in {**merged, **means}.items()}


def _is_close(actual: Any, expected: Any, tolerance: float) -> bool:
    """What is neither a number nor a container is taken to agree."""
    if isinstance(expected, (Tensor, np.ndarray, np.number, int, float)):
        if not isinstance(actual, (Tensor, np.ndarray, np.number, int, float)):
            return False
        if isinstance(expected, np.ndarray) and expected.dtype.kind not in "biufc":
            return True
        first, second = (torch.as_tensor(v).detach().to_dense().cpu().to(torch.complex128) for v in (actual, expected))
        if first.shape != second.shape:
            return False
        alike = (first == second) | (first.isnan() & second.isnan())
        distance, size = (first - second)[~alike].norm().item(), second[second.isfinite()].norm().item()
        return math.isfinite(distance) and distance <= tolerance * size
    wanted, found = data_children(expected), data_children(actual)
    if wanted is None or found is None:
        return wanted is None and found is None
    return wanted.keys() == found.keys() and all(_is_close(found[key], wanted[key], tolerance) for key in wanted)
