"""Make `self.log` work inside a pipelined step.

The step runs for each micro-batch and on several stages, but Lightning expects the calls of one whole batch on every
rank. So the calls are only recorded during the schedule. Afterwards every rank merges them by key and makes the real
calls.
"""

import functools
import inspect
import numbers
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from lightning_pp._compat.patching import Patch
from lightning_pp.errors import PipelineError
from lightning_pp.replay.intercept import Interceptor
from lightning_pp.sharding.forms import gathered
from lightning_pp.trainer.reporting.losses import weighted_mean
from lightning_pp.utilities.readout import uploaded

# This is passed as the process group of a value that is already merged over the replicas, so that `reduce` skips it.
MERGED = "merged over the replicas"
_POSITIONAL = list(inspect.signature(LightningModule.log).parameters)[3:]
_REDUCTIONS: dict[str, Callable[[list[float]], float]] = {"sum": sum, "max": max, "min": min}


class LogCall(NamedTuple):
    owner: str  # the path of the LightningModule whose `log` was called
    name: str
    value: Any  # None for a metric
    metric: str | None
    options: dict[str, Any]
    order: tuple[int, int] = (0, 0)  # micro-batch and chunk
    samples: int = 0
    dtype: torch.dtype | None = None
    is_whole: bool = False  # whether the step had its whole batch


class Recorder:
    def __init__(self, interceptor: Interceptor, device: torch.device, replicas: int) -> None:
        self._interceptor, self._device, self._replicas = interceptor, device, replicas
        self._owners = {path: m for path, m in interceptor.root.named_modules() if isinstance(m, LightningModule)}
        self._metric_paths = {id(metric): path for path, metric in interceptor.metrics.items()}

    def replacements(self) -> list[Patch]:
        return [(module, "log", functools.partial(self._note, path)) for path, module in self._owners.items()]

    def direct(self) -> list[Patch]:
        """Return the patches for a step that logs for itself. With one replica, they mute the `sync_dist` advice."""
        merged = {"sync_dist": True, "sync_dist_group": MERGED}
        owners = self._owners.values() if self._replicas == 1 else ()
        return [(m, "log", lambda *args, log=m.log, **options: log(*args, **(options | merged))) for m in owners]

    def log(self, calls: list[list[LogCall]], replica: int) -> None:
        """Make the real calls, given those of every replica."""
        by_key: dict[tuple[str, str, int], list[LogCall]] = defaultdict(list)
        for source, own in enumerate(calls):
            repeats: Counter[tuple[str, str]] = Counter()  # an unsplit step's calls with one key stay separate
            for call in sorted(own, key=lambda call: call.order):
                repeats[call.owner, call.name] += call.is_whole
                shared = call.options.get("sync_dist") and not call.options.get("rank_zero_only")
                if source == replica or shared or call.metric is not None:  # a metric syncs, so all must log it
                    by_key[call.owner, call.name, max(1, repeats[call.owner, call.name])].append(call)
        for (owner, name, _), same in by_key.items():
            first = same[0]
            options = dict(first.options)
            if first.metric is not None:
                self._owners[owner].log(name, self._interceptor.metrics[first.metric], **options)  # type: ignore[arg-type]
                continue
            value, options["batch_size"] = merged(same)
            if not options["batch_size"] and not _reduction_of(first):
                continue
            if options.get("sync_dist") or len(calls) == 1:
                options.update(sync_dist=True, sync_dist_group=MERGED)
            self._owners[owner].log(name, uploaded(value, first.dtype, self._device), **options)

    def _note(self, owner: str, /, name: str, value: Any, *args: Any, **options: Any) -> None:
        options.update(zip(_POSITIONAL, args, strict=False))
        if options.pop("sync_dist_group", None) not in (None, dist.group.WORLD):
            raise PipelineError(f"`self.log({name!r})` has a `sync_dist_group`. Leave it out to reduce over replicas.")
        if callable(options.get("reduce_fx")):
            options["reduce_fx"] = getattr(options["reduce_fx"], "__name__", "a custom function")
        if isinstance(value, Metric):
            if id(value) not in self._metric_paths:
                raise PipelineError(f"The metric logged as {name!r} must be a submodule of the LightningModule.")
            self._interceptor.note(LogCall(owner, name, None, self._metric_paths[id(value)], options))
        elif isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1):
            self._interceptor.note(LogCall(owner, name, gathered(value), None, options))
        else:
            LightningModule.log(self._owners[owner], name, value)  # it refuses the value, in its own words


def merged(calls: list[LogCall]) -> tuple[float, float]:
    """Return the merged value and the weight of calls that log a number under one name."""
    weights = [call.samples if (size := call.options.get("batch_size")) is None else size for call in calls]
    mean, weight = weighted_mean(zip((call.value for call in calls), weights, strict=True))
    reduction = _reduction_of(calls[0])
    return reduction(sorted(call.value for call in calls)) if reduction else mean, weight


def _reduction_of(call: LogCall) -> Callable[[list[float]], float] | None:
    return _REDUCTIONS.get(str(call.options.get("reduce_fx")).lower())


def placed(notes: dict[tuple[int, int], list[LogCall]], samples: list[int]) -> list[LogCall]:
    """Return the calls, each with its place in the batch and the dtype in which to log it."""
    found = []
    for order, calls in notes.items():
        for call in calls:
            dtype = torch.float64 if getattr(call.value, "dtype", None) is torch.float64 else torch.float32
            value = call.value if call.value is None or isinstance(call.value, Tensor) else float(call.value)
            where = {"order": order, "samples": samples[order[0]], "is_whole": len(samples) == 1}
            found.append(call._replace(value=value, dtype=dtype, **where))  # type: ignore[arg-type]
    return found
