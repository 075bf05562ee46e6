"""Hand a batch's losses to the hooks and the loggers."""

import bisect
import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_pp._compat import lightning_internals
from lightning_pp.trainer.reporting.losses import Score, means, weighted_mean
from lightning_pp.trainer.steps.tasks import ReplicaSummary
from lightning_pp.utilities.readout import uploaded

_BINS = 30  # as many as TensorBoard draws


class BatchLosses:
    """The losses of one batch on all replicas. Every rank has the same ones."""

    def __init__(self, trainer: Trainer, summaries: Sequence[ReplicaSummary], replica: int) -> None:
        self._trainer, self._summaries, self._own = trainer, summaries, summaries[replica]
        self._scores = [score for summary in summaries for score in summary.scores if score]
        self._means = means(self._scores)
        self._dtype = functools.reduce(torch.promote_types, (summary.dtype for summary in summaries))

    def add_to(self, output: Mapping[str, Any] | None) -> dict[str, Any]:
        """Return the step's merged output, with each loss replaced by its mean over the batch."""
        losses = {name: self._tensor(mean) for name, (mean, _) in self._means.items()}
        raw = {
            name: self._tensor([score.losses.get(name, math.nan) if score else math.nan for score in self._own.scores])
            for name in losses
        }
        # If the user's output has entries with these two names, they are kept.
        return {"losses": losses, "micro_batch_losses": raw, **(output or {}), **losses}

    def trained(self) -> Tensor | None:
        if not self._scores:
            return None
        return self._tensor(weighted_mean((score.trained, score.weight) for score in self._scores)[0])

    def log_evaluation(self, prefix: str) -> None:
        self._log(prefix, self._means, on_step=False)

    def log_training(self, window: Sequence[Score | None], each_micro_batch: bool) -> None:
        """Log the losses of the whole accumulation window, because loggers are written once per optimizer step."""
        overall = means(window)
        lightning_internals.withdraw_our_step_values(self._trainer)
        self._log("train", overall, on_step=True)
        if not (each_micro_batch and lightning_internals.logs_this_batch(self._trainer)):
            return
        series = {
            f"micro_batch/train_{name}": {i: s.losses[name] for i, s in enumerate(window) if s and name in s.losses}
            for name in overall
        }
        scalars = {f"{tag}/{index}": value for tag, values in series.items() for index, value in values.items()}
        step = lightning_internals.write_to_loggers(self._trainer, scalars)
        for logger in self._trainer.loggers:
            for tag, values in series.items() if isinstance(logger, TensorBoardLogger) else ():
                if finite := [value for value in values.values() if math.isfinite(value)]:
                    logger.experiment.add_histogram_raw(tag, **_histogram(finite), global_step=step)  # type: ignore[attr-defined]

    def warn_if_not_finite(self, where: str) -> None:
        found = list(
            dict.fromkeys(
                f"{name!r} is {value} in {'the batch' if score.of_batch else f'micro-batch {index}'} "
                f"of replica {replica}"
                for replica, summary in enumerate(self._summaries)
                for index, score in enumerate(summary.scores)
                if score and score.weight
                for name, value in score.counting.items()
                if not math.isfinite(value)
            )
        )
        if found:
            more = f", and {len(found) - 4} more" if len(found) > 4 else ""
            rank_zero_warn(f"A loss is not finite in {where}: {', '.join(found[:4])}{more}.", category=RuntimeWarning)

    def _log(self, prefix: str, values: Mapping[str, tuple[float, float]], on_step: bool) -> None:
        for name, (mean, weight) in values.items():
            if weight:
                lightning_internals.log_unless_user_does(
                    self._trainer, f"{prefix}_{name}", self._tensor(mean), weight, on_step
                )

    def _tensor(self, values: float | list[float]) -> Tensor:
        return uploaded(values, self._dtype, self._trainer.strategy.root_device)


def _histogram(values: list[float]) -> dict[str, Any]:
    """Bin the values evenly. TensorBoard's default bins are 10% wide, which hides their spread, and end at 1e20."""
    low, high = min(values), max(values)
    limits = [min(high, low + (high / _BINS - low / _BINS) * index) for index in range(1, _BINS) if low < high] + [high]
    counts = Counter(bisect.bisect_left(limits, value) for value in values)
    return {
        "min": low,
        "max": high,
        "num": len(values),
        "sum": sum(values),
        "sum_squares": sum(value * value for value in values),
        "bucket_limits": limits,
        "bucket_counts": [counts[index] for index in range(len(limits))],
    }
