"""Check that a module trains on each pipeline layout as it does in one process.

A difference can come from the pipeline or from splitting the batch, so there are two comparisons. The pipeline must
match one process that takes the same pieces as batches: each replica's batch, or the micro-batches if each is a batch
of its own. Those pieces are then compared with whole global batches, which they match only if the step does not depend
on how a batch is split.
"""

import dataclasses
import functools
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule

from lightning_pp.options import parsing
from lightning_pp.tools.verification import causes, runs
from lightning_pp.tools.verification.isolation import RunError, choose_start_method, run_isolated
from lightning_pp.tools.verification.job import Job, Layout
from lightning_pp.tools.verification.report import Comparison, Report, Result
from lightning_pp.tools.verification.traces import compare

_RUNS = 5  # runs for each layout


def verify(
    module: LightningModule,
    data: Iterable[Any] | LightningDataModule | None = None,
    *,
    layouts: Sequence[Mapping[str, Any]] = ({"stages": 2},),
    steps: int = 3,
    trainer: Mapping[str, Any] | None = None,
    timeout: float | str | timedelta = 1800,
    start_method: str | None = None,
    **options: Any,
) -> Report:
    """Train a few steps in one process and on each layout, and report where they diverge.

    Everything runs in processes of its own, so the module, the data and the random state stay as they are.

    Args:
        module: The module to check.
        data: A loader, a list of batches or a data module. By default the module's own ``train_dataloader``. Each
            batch is a global batch, which the replicas share.
        layouts: For each layout its ``stages``, its ``replicas``, and any other options of ``PPAlignStrategy``.
        steps: Optimizer steps to compare.
        trainer: Arguments for the ``Trainer``, such as ``precision``, ``accumulate_grad_batches`` or ``accelerator``.
        timeout: How long each run may take: seconds, a timedelta, or as in ``"10min"``.
        start_method: ``"fork"`` or ``"spawn"``. By default ``"fork"`` on Linux without GPUs.
        **options: Options of ``PPAlignStrategy`` that all layouts share.

    Returns:
        A report to print, which is true if every layout agrees.

    """
    if isinstance(layouts, Mapping) or not layouts:
        raise ValueError(f"`layouts` must be a list of one or more dicts, such as [{{'stages': 2}}], not {layouts!r}.")
    chosen = [Layout.of(layout, options) for layout in layouts]
    seconds = parsing.as_duration("timeout", timeout).total_seconds()
    with tempfile.TemporaryDirectory(prefix="verify-") as folder:
        job = Job(module, data, steps, dict(trainer or {}), Path(folder))
        job.check(chosen)
        if choose_start_method(start_method) == "fork":
            return _try_layouts(job, chosen, seconds)
        # Importing torch takes seconds, so one fresh interpreter forks all the runs.
        return run_isolated((_RUNS * len(chosen) + 1) * seconds, "spawn", _try_layouts, job, chosen, seconds)


def _try_layouts(job: Job, layouts: Sequence[Layout], seconds: float) -> Report:
    return Report(job.steps, tuple(_try_layout(job, layout, seconds) for layout in layouts))


def _try_layout(job: Job, layout: Layout, seconds: float) -> Result:
    run = functools.partial(run_isolated, seconds, "fork")
    try:
        is_noisy = run(runs.on_whole_batches, job, layout)
    except RunError as error:
        raise RunError(f"The module does not train in one process, so there is nothing to compare. {error}") from None
    try:
        found = run(runs.finding_rung, job, layout) if layout.may_climb else runs.Found()
    except RunError as error:
        return Result(layout.given, Comparison("failed", cause=str(error)), Comparison("not compared"))
    noise = causes.RANDOM
    if is_noisy and found.pieces.is_joined:  # only a micro-batch can be given the same draws in both runs
        layout, noise = layout.keeping_apart(), f"{noise} {causes.KEPT_APART}"
    else:
        layout = dataclasses.replace(layout, pieces=found.pieces)
    result = functools.partial(
        Result, layout.given, rung=found.rung, _verdict=found.verdict, _pieces=layout.name_of_pieces
    )
    try:
        observations, clues = run(runs.accumulating_after_whole_batches, job, layout)
        if clues.draws_random_numbers:
            batching = Comparison("not compared", cause=noise)
        else:
            batching = compare([observations], lambda parting: causes.of_batching(parting, clues))
        run(runs.accumulating, job, layout)
    except RunError as error:
        return result(Comparison("not compared"), Comparison("failed", cause=str(error)))
    try:
        pipeline = compare(run(runs.pipelined, job, layout), lambda parting: causes.of_pipeline(parting, clues))
    except RunError as error:
        pipeline = Comparison("failed", cause=str(error))
    return result(pipeline, batching)
