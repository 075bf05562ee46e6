"""Define the runs that verify a layout. Each has its own process, so it may change the module and the data."""

import contextlib
import functools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from typing_extensions import override

from lightning_pp._compat import lightning_internals
from lightning_pp.errors import PipelineError
from lightning_pp.microbatch.splitting import MicroBatch, SplitError, Splitter
from lightning_pp.microbatch.verdict import Rung, verdict_line
from lightning_pp.options.validation import Options, loss_factors
from lightning_pp.strategy import PPAlignStrategy, seed_every_batch, standing_of
from lightning_pp.tools.verification import causes
from lightning_pp.tools.verification.accumulation import Accumulation, Split
from lightning_pp.tools.verification.dropout import without_dropout
from lightning_pp.tools.verification.fitting import accelerator_of, fit
from lightning_pp.tools.verification.job import Job, Layout, Pieces
from lightning_pp.tools.verification.traces import Follower, Leader, Losses, Observations
from lightning_pp.trainer.optimization.window import position_of
from lightning_pp.utilities.trees import fresh_copy

# The tolerances, as powers of the dtype's epsilon. A whole batch runs through other kernels than its
# micro-batches, and a rounding error that flips one ReLU changes a gradient by far more than its own size.
_SAME_KERNELS, _OTHER_KERNELS = 1 / 2, 1 / 3


class Found(NamedTuple):
    """This tuple records how the strategy runs the step."""

    rung: int | None = None
    verdict: str = ""
    pieces: Pieces = Pieces.MICRO_BATCHES


def on_whole_batches(job: Job, layout: Layout) -> bool:
    """Read the user's data, and keep the batches for the other runs. Return whether the step draws noise."""
    batches: list[Any] = []
    whole = Splitter(1)

    def keep(batch: Any) -> list[list[MicroBatch]]:
        batches.append(fresh_copy(batch))
        return [whole.split_in_one(batch)]

    strategy = _accumulation(job, layout, keep)
    with without_dropout(job.module):
        fit(job, strategy, [Leader(_new_trace(job), strategy.take_losses)])
    if len(batches) < job.batches:
        raise PipelineError(f"{job.steps} steps need {job.batches} batches, and the data has {len(batches)}.")
    torch.save(batches, job.folder / "batches")
    return strategy.draws_random_numbers


def finding_rung(job: Job, layout: Layout) -> Found:
    strategy = PPAlignStrategy(**layout.options)

    def hand_in(trainer: Trainer, module: LightningModule) -> None:
        standing = standing_of(strategy, "training_step")
        verdict, pieces = standing.verdict or standing.why_whole, Pieces.MICRO_BATCHES
        if verdict and verdict.rung is Rung.WHOLE:
            pieces = Pieces.UNSPLIT
        elif verdict and verdict.rung and verdict.joining.joins:
            pieces = Pieces.POOLED if verdict.joining.joins.pooling else Pieces.JOINED
        if trainer.is_global_zero:
            torch.save(Found(*verdict_line(verdict), pieces), job.folder / "rung")

    _fit_pipeline(job, layout, strategy, [LambdaCallback(on_train_end=hand_in)])
    return torch.load(job.folder / "rung", weights_only=False)


def accumulating_after_whole_batches(job: Job, layout: Layout) -> tuple[Observations, causes.Clues]:
    strategy = _accumulation(job, layout, _split(job, layout))
    trace = job.folder / "trace"
    # Only the window's mean loss has a counterpart in a whole batch.
    follower = Follower(trace, lambda: {(None, "loss"): strategy.take_losses()[None, "loss"]}, _OTHER_KERNELS, False)
    repeater = _Repeater(strategy, job.batches - 1)
    with without_dropout(job.module):
        fit(job, strategy, [follower, repeater], _batches(job))
    wholes = [torch.load(trace / f"{step}-loss")[None, "loss"] for step in range(job.steps)]
    pairs = list(zip(strategy.windows, wholes, strict=True))
    return follower.observations, causes.Clues(
        has_micro_batches=layout.pieces is Pieces.MICRO_BATCHES,
        has_batch_norm=lightning_internals.has_batch_norm_in_training(job.module),
        carries_state=repeater.differs,
        draws_random_numbers=strategy.draws_random_numbers,
        summed=[causes.is_summed(window, whole, job.batches // job.steps) for window, whole in pairs],
        token_mean=[causes.is_token_mean(window, whole) for window, whole in pairs],
    )


def accumulating(job: Job, layout: Layout) -> None:
    strategy = _accumulation(job, layout, _split(job, layout))
    with _comparable(job, layout):
        fit(job, strategy, [Leader(_new_trace(job), strategy.take_losses)], _batches(job))


def pipelined(job: Job, layout: Layout) -> list[Observations]:
    strategy = PPAlignStrategy(**layout.options)
    ranks, losses = layout.stages * layout.replicas, _ReplicaLosses(layout)
    # Each replica has buffers of its own, which one process has no counterpart for.
    follower = Follower(job.folder / "trace", losses.take, _SAME_KERNELS, buffers=layout.replicas == 1)
    hand_in = LambdaCallback(
        teardown=lambda trainer, *_, **__: torch.save(follower.observations, job.folder / f"rank-{trainer.global_rank}")
    )
    with _comparable(job, layout):
        _fit_pipeline(job, layout, strategy, [losses, follower, hand_in])
    return [torch.load(job.folder / f"rank-{rank}", weights_only=False) for rank in range(ranks)]


def _comparable(job: Job, layout: Layout) -> contextlib.AbstractContextManager[Any]:
    """Switch dropout off if micro-batches are joined, since they get other masks than the whole batch does."""
    return without_dropout(job.module) if layout.pieces.is_joined else contextlib.nullcontext()


def _fit_pipeline(job: Job, layout: Layout, strategy: PPAlignStrategy, callbacks: list[Callback]) -> None:
    def own_shares() -> list[Any]:
        replica = strategy.distributed_sampler_kwargs["rank"]
        return [_shares(batch, layout)[replica] for batch in _batches(job)()]

    seed_every_batch(strategy)
    fit(job, strategy, callbacks, own_shares, layout.stages * layout.replicas)


class _ReplicaLosses(Callback):
    def __init__(self, layout: Layout) -> None:
        self._replicas, self._is_joined, self._seen = layout.replicas, layout.pieces.is_joined, 0
        self._losses: Losses = {}

    @override
    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *args: Any) -> None:  # type: ignore[override]
        if self._is_joined:  # one process has no counterpart for the micro-batches' losses
            is_window = outputs and trainer.accumulate_grad_batches == 1
            self._losses = {(None, "loss"): outputs["loss"].item()} if is_window else {}
            return
        count = 0
        for name, values in (outputs or {}).get("micro_batch_losses", {}).items():
            count = len(values)
            for index, value in enumerate(values.tolist(), self._seen):
                self._losses[position_of(index, trainer.global_rank % self._replicas, self._replicas), name] = value
        self._seen += count

    def take(self) -> Losses:
        losses, self._losses, self._seen = self._losses, {}, 0
        return losses


class _Repeater(Callback):
    """This callback runs one micro-batch twice after the last batch. Only a step with state gives two losses."""

    def __init__(self, strategy: Accumulation, last_batch: int) -> None:
        self.differs = False
        self._strategy, self._last_batch = strategy, last_batch

    @override
    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        strategy = self._strategy
        if batch_idx == self._last_batch and strategy.windows[-1]:
            vars(module).update(log=_ignore, log_dict=_ignore)  # Lightning allows them only in the real step
            first, second = (strategy.run_again(strategy.windows[-1][0].data) for _ in range(2))
            self.differs = first is not None and second is not None and not first.allclose(second, equal_nan=True)


def _accumulation(job: Job, layout: Layout, split: Split) -> Accumulation:
    device = "cpu" if accelerator_of(job) == "cpu" else "cuda:0"
    factors = loss_factors(layout.options.get("backward_loss", "loss"))
    return Accumulation(device, split, factors, layout.options.get("delay_loss_scaling", True))


def _shares(batch: Any, layout: Layout) -> list[Any]:
    if layout.replicas == 1:
        return [batch]
    shares = Splitter(layout.replicas, None, layout.options.get("split_batch")).split(batch)
    if len(shares) != layout.replicas:
        raise PipelineError(f"A batch falls into {len(shares)} parts, which is not one for each of the replicas.")
    return [share.data for share in shares]


def _split(job: Job, layout: Layout) -> Split:
    options = Options.among(layout.options).agreeing_with(job.data, layout.replicas)
    splitter = options.splitter(layout.stages)

    def split(batch: Any) -> list[list[MicroBatch]]:
        smallest = options.fewest_samples(job.module)
        shares = [batch] if layout.pieces is Pieces.POOLED else _shares(batch, layout)
        with contextlib.suppress(SplitError) if layout.may_climb else contextlib.nullcontext():
            if layout.pieces is Pieces.MICRO_BATCHES:
                return [splitter.split(share, smallest) for share in shares]
        return [splitter.split_in_one(share) for share in shares]

    return split


def _batches(job: Job) -> Callable[[], list[Any]]:
    return functools.partial(torch.load, job.folder / "batches", map_location="cpu", weights_only=False)


def _new_trace(job: Job) -> Path:
    folder = job.folder / "trace"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
