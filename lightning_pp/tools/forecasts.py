"""Predict a layout's throughput for `plan`, in the Trainer's precision, and rank the layouts of some devices by it."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_pp._compat.patching import switched
from lightning_pp.errors import NoRoomError, PipelineError
from lightning_pp.microbatch.splitting import MicroBatch
from lightning_pp.microbatch.verdict import Rung
from lightning_pp.options import parsing
from lightning_pp.options.validation import Options
from lightning_pp.planning.table import Layout, Summary, ranking_table
from lightning_pp.replay.plan import Plan, Request
from lightning_pp.utilities.trees import reachable_tensors


class Precision(NamedTuple):
    stored: torch.dtype | None = None  # the type to which weights and inputs are cast
    mixed: torch.dtype | None = None  # autocast's type

    def type_of(self, tensor: Tensor) -> torch.dtype:
        return self.stored if self.stored and tensor.is_floating_point() else tensor.dtype

    def cast(self, array: Any) -> Any:
        return array.to(self.type_of(array)) if isinstance(array, Tensor) else array

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        if self.mixed:
            return torch.autocast("cpu", self.mixed)
        return switched(torch.get_default_dtype, torch.set_default_dtype, self.stored or torch.get_default_dtype())


_PRECISIONS = {
    "32-true": Precision(),
    "64-true": Precision(torch.float64),
    "16-true": Precision(torch.float16),
    "bf16-true": Precision(torch.bfloat16),
    "16-mixed": Precision(mixed=torch.float16),
    "bf16-mixed": Precision(mixed=torch.bfloat16),
}
_SHORT = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}  # as the Trainer reads them


def precision_named(name: str | int) -> Precision:
    return _PRECISIONS[parsing.one_of("precision", _SHORT.get(str(name), name), list(_PRECISIONS))]


def with_speed(summary: Summary, plan: Plan, root: nn.Module, request: Request, batch: Sequence[MicroBatch]) -> Summary:
    """Add the layout and its throughput. The replicas' traffic is taken to overlap with nothing."""
    parameters = list(root.parameters())
    trained = sum(p.nbytes for p in parameters if p.requires_grad) / max(1, sum(map(Tensor.numel, parameters)))
    fullest, replicas = trained * max(stage.parameters for stage in summary.stages), request.replicas
    passes = request.gradient_bytes + (1 if request.shards_optimizer else request.gradient_bytes)  # round a ring
    traffic = fullest * passes * (replicas - 1) / replicas * request.machine.message_byte
    seconds = traffic + (plan.forecast.alone if summary.rung == Rung.WHOLE else plan.forecast.time)
    ids = [t for t in reachable_tensors(batch[0].data) if t.ndim == 2 and t.dtype in (torch.int32, torch.int64)]
    count = replicas * sum(each.samples for each in batch) * (ids[0].shape[1] if ids else 1)
    memory, unit = max(stage.memory for stage in summary.stages), "tokens" if ids else "samples"
    recomputes = bool(plan.recomputed) or any(map(request.recomputes, range(len(plan.placement))))
    layout = Layout(plan.stages, replicas, request.shards, recomputes, count / seconds, unit, memory)
    return dataclasses.replace(summary, layout=layout._replace(fits=memory <= request.memory))


def best_layout(planned: Callable[[Options, int, float], Summary], options: Options, pipeline_ranks: int) -> Summary:
    """Plan each way to arrange the ranks in stages and replicas."""
    found, errors, limit = list[Any](), list[PipelineError](), options.memory_limit or math.inf
    for stages in (count for count in range(1, pipeline_ranks + 1) if pipeline_ranks % count == 0):
        # As the device's memory, the limit gives a warning and the nearest plan, where it would raise.
        chosen = dataclasses.replace(options, stages=stages, memory_limit=None)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                found.append(planned(chosen, pipeline_ranks // stages, limit))
        except PipelineError as error:  # `cuts` or `chunks` may suit only some
            errors.append(error)
    if not found:
        raise errors[-1]
    found.sort(key=lambda each: -each.layout.throughput if each.layout.fits else each.layout.memory)
    ranking = tuple(summary.layout for summary in found)
    if not ranking[0].fits:
        detail = f"No layout fits in {limit / 2**30:,.1f} GiB a device"
        remedy = "Use more devices, `shard_optimizer`, tensor parallelism or smaller micro-batches."
        raise NoRoomError(f"{detail}. {remedy}\n{ranking_table(ranking)}", detail)
    return dataclasses.replace(found[0], ranking=ranking)
