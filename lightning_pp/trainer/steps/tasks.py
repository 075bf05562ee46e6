"""Describe one batch of a LightningModule's step as a task for the pipeline. `runtime/task.py` has the protocol."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_pp._compat import lightning_internals
from lightning_pp._compat.patching import patched
from lightning_pp.errors import PipelineError
from lightning_pp.microbatch.joined_batch import JoinedBatch
from lightning_pp.microbatch.splitting import MicroBatch, Splitter
from lightning_pp.microbatch.verdict import Policy
from lightning_pp.replay.chunks import Start
from lightning_pp.runtime.task import Mode
from lightning_pp.trainer.optimization import precision
from lightning_pp.trainer.optimization.stock_scale import may_be_nonlinear, own_backwards, weights_gradients_times
from lightning_pp.trainer.optimization.window import Window, position_of
from lightning_pp.trainer.reporting import logs, losses, outputs
from lightning_pp.trainer.reporting.losses import Score
from lightning_pp.trainer.steps.calling import StepCall
from lightning_pp.utilities.rng_state import derive_seed
from lightning_pp.utilities.trees import detached


class ReplicaSummary(NamedTuple):
    scores: list[Score | None]
    dtype: torch.dtype
    returns_dict: bool


class StageReport(NamedTuple):
    calls: list[logs.LogCall]
    is_whole: bool  # whether the calls come from a run of the step on the whole batch
    should_stop: bool
    signals: tuple[int, ...]
    counter: str | None  # a variable outside the module that the batch has advanced more than once


@dataclass
class Evaluation:
    name: str
    call: StepCall
    splitter: Splitter
    seed_parts: tuple[int | str, ...]  # what the batch's seeds are derived from
    why_lockstep: str | None = None

    training = optimizes = precedes_plan = takes_iterator = pools = closes_window = False
    overlaps = could_overlap = 0

    def __post_init__(self) -> None:
        setting = self.call.setting
        self.trainer, self.step_values, self._ranks = setting.trainer, setting.step_values, setting.stage.ranks
        self.policy, self.is_seeded = setting.options.evaluation_policy, setting.options.is_seeded
        self.batch_seed = derive_seed(*self.seed_parts, "batch")
        self.chunk: int | None = None
        self.positions: outputs.Positions | None = None
        self._fewest_samples = 1  # in a micro-batch
        self._samples: list[int] = []
        self._whole: Any = None  # the batch, if it has not been split
        self._scores: dict[int, Score | None] = {}
        self._outputs: dict[int, Any] = {}

    @property
    def effect(self) -> str | None:
        return self.call.effect

    @property
    def needs_second_trial(self) -> bool:
        return self.call.counters.is_in_doubt

    def take_back_counters(self) -> None:
        names = set().union(*self._ranks.exchange(self.call.counters.to_take_back()))
        with self._ranks.all_or_none(f"in `{self.name}`") if names else contextlib.nullcontext():
            self.call.counters.take_back(names)

    def seed(self, index: int) -> int:
        return derive_seed(*self.seed_parts, position_of(index, self._ranks.replica, self._ranks.replicas))

    def split(self, batch: Any) -> list[MicroBatch]:
        return self.splitter.split(batch, self._fewest_samples)

    def step(self, data: Any, mode: Mode = Mode.TRIAL, muted: bool = True) -> Any:
        self.step_values.begin_pass()
        return self.call(data, mode, muted)

    def begin(self, micro_batches: list[MicroBatch]) -> None:
        self._samples, self._scores, self._outputs = [micro_batch.samples for micro_batch in micro_batches], {}, {}
        self._whole = micro_batches[0].data if len(micro_batches) == 1 and not self.takes_iterator else None
        self.step_values.begin_batch()

    def finish(self, index: int, output: Any) -> Start | None:
        self._keep(index, output, self._losses_in(output))
        return None

    def score(self, index: int, output: Any, split_metrics: Collection[str]) -> None:
        self.step_values.count_pass(split_metrics)
        self._scores[index] = Score(self._samples[index], detached(self._losses_in(output) or {}))

    def loss(self, output: Any) -> Tensor | None:
        return None

    def objective(self, output: Any) -> Tensor | None:
        return None

    def backward(self, loss: Tensor) -> None:
        raise NotImplementedError

    def stated_weight(self, output: Any) -> float | None:
        return losses.stated_weight(output)

    def logged(self, notes: list[logs.LogCall]) -> dict[str, Any]:
        return {call.name: call.value for call in notes if call.metric is None}

    def dry_run(self, micro_batch: MicroBatch, output: Any) -> Start | None:
        return None

    def calibration(self) -> Any:
        return None

    def calibrate(self, calibration: Any) -> None:
        pass

    def conclude(self, can_send: Callable[[Any], bool], joined: JoinedBatch | None) -> tuple[Any, Any, Any]:
        self.step_values.end_batch()
        output, scores = self._merged() if joined is None else self._joined(joined)
        sendable = output
        if output is not None and not can_send(output):
            sendable = {k: v for k, v in output.items() if can_send(v)} if isinstance(output, Mapping) else None
        return output, sendable, ReplicaSummary(scores, losses.dtype_of(scores), isinstance(output, Mapping))

    def agrees(self, summary: ReplicaSummary, other: ReplicaSummary) -> bool:
        first, second = ([v for score in s.scores if score for v in score.losses.values()] for s in (summary, other))
        tolerance = max(1e-4, 4 * torch.finfo(summary.dtype).eps)  # some GPU kernels add in a varying order
        return len(first) == len(second) and np.allclose(first, second, tolerance, tolerance, equal_nan=True)

    def report(self, notes: dict[tuple[int, int], list[Any]], whole_notes: list[Any] | None) -> StageReport:
        size = lightning_internals.batch_size_of(self._whole) if whole_notes or any(notes.values()) else None
        if whole_notes is None:
            calls = logs.placed(notes, [size] if size else self._samples)
        else:
            calls = logs.placed({(0, 0): whole_notes}, [size or sum(self._samples)])
        signals, counter = self.call.setting.signals.received, self.call.counters.found
        return StageReport(calls, whole_notes is not None, self.trainer.should_stop, signals, counter)

    def _merged(self) -> tuple[Any, list[Score | None]]:
        order = range(len(self._samples))
        parts = [self._outputs[index] for index in order]
        output = losses.with_total_weight(outputs.merge(parts, self._samples, self.positions), parts)
        return output, [self._scores[index] for index in order]

    def _joined(self, joined: JoinedBatch) -> tuple[Any, list[Score | None]]:
        """Return the output and scores. Each micro-batch shows its own losses, but means use the whole batch's."""
        assert joined.whole is not None
        output = joined.whole.output
        counting = output if joined.pooled_output is None else joined.pooled_output
        named, trained, stated = self._losses_in(counting), self.loss(counting), losses.stated_weight(output)
        scale = 1.0 if stated is None else stated / sum(self._samples)
        scores = [
            Score(score.weight * scale, score.losses, detached(trained), detached(named))
            if score and named is not None
            else None
            for score in map(self._scores.get, range(len(self._samples)))
        ]
        return detached(self._rest_of(output)), scores

    def _losses_in(self, output: Any) -> dict[str, Any] | None:
        # A bare tensor from an evaluation step may be anything, so it is no loss.
        return losses.losses_in(output) if isinstance(output, Mapping) else None

    def _rest_of(self, output: Any) -> Any:
        """Return what the hooks get besides the losses."""
        return output

    def _keep(self, index: int, output: Any, named: dict[str, Any] | None, trained: Tensor | None = None) -> float:
        """Store a micro-batch's score and output, and return its weight."""
        if len(self._samples) > 1:
            self.step_values.count_pass()
        stated = losses.stated_weight(output)
        weight = float(self._samples[index]) if stated is None else stated
        self._scores[index] = None if named is None else Score(weight, detached(named), detached(trained))
        self._outputs[index] = detached(self._rest_of(output))
        return weight


class ManualTraining(Evaluation):
    """This task runs a training step under manual optimization. Only the hooks use what the step returns."""

    training = optimizes = True

    def _losses_in(self, output: Any) -> None:
        return None


@dataclass(kw_only=True)
class Training(Evaluation):
    window: Window
    factors: Mapping[str, float]
    training = True

    def __post_init__(self) -> None:
        super().__post_init__()
        options, window = self.call.setting.options, self.window
        self.policy, length = options.training_policy, self.trainer.accumulate_grad_batches
        self._is_as_stock = options.overlap_accumulation and length > 1 and not options.is_aligned
        is_free = self.policy is Policy.FREE or (self.policy is Policy.STATED and options.micro_batches == 1)
        self.could_overlap = length if is_free and not options.overlap_accumulation else 0
        self.is_seeded |= window.has_stated_weights or not self.policy.has_whole_batches
        self.pools = options.is_aligned and self._ranks.replicas > 1 and self.policy is Policy.STATED
        self.closes_window = lightning_internals.closes_window(self.trainer)
        self.batch_seed = derive_seed(*self.seed_parts, "batch", len(window.scores))
        self._fewest_samples = options.fewest_samples(self.trainer.lightning_module)
        self._calibration: tuple[float, bool] | None = None
        self._is_whole = self._has_made_hooks = False  # the first says that the batch runs in one piece, in lockstep
        self._earlier_micro_batches = window.own_micro_batches

    @property
    def delayed(self) -> bool:
        """Whether the window's batches are weighted by their samples or `loss_weight`, and divided at its end."""
        is_wanted = self.window.has_stated_weights or not self._is_as_stock
        return self.call.setting.options.delay_loss_scaling and is_wanted

    def seed(self, index: int) -> int:
        return super().seed(self._earlier_micro_batches + index)

    def step(self, data: Any, mode: Mode = Mode.TRIAL, muted: bool = True) -> Any:
        is_stock = self.policy.has_whole_batches and not self.window.has_stated_weights
        self._is_whole = is_stock and len(self._samples) == 1 and mode is Mode.LOCKSTEP
        if not self._is_whole:
            return super().step(data, mode, muted)
        hooks, is_first = RemovableHandle.next_id, not self.window.scores
        with own_backwards(1.0 if is_first else self._factor, self._weights) as backwards:
            output = super().step(data, mode, muted)
        if backwards and is_first:  # the stock loop zeroes the gradients between the step and its backward
            self.trainer.optimizers[0].zero_grad()
        self._has_made_hooks = RemovableHandle.next_id != hooks
        return output

    @property
    def _factor(self) -> float:
        """The factor by which a whole batch's gradient exceeds the stock Trainer's, until the optimizer's step."""
        assert self.window.unit is not None
        return self._samples[0] * self.trainer.accumulate_grad_batches / self.window.unit if self.delayed else 1.0

    def _weights(self) -> list[Tensor]:
        optimized = (p for each in self.trainer.optimizers for group in each.param_groups for p in group["params"])
        return list(dict.fromkeys((*self.trainer.lightning_module.parameters(), *optimized)))

    def finish(self, index: int, output: Any) -> Start | None:
        loss = self.loss(output)
        if not self.delayed and losses.stated_weight(output) is not None:
            is_late = self.call.setting.options.delay_loss_scaling
            way = "Return one from the first batch on" if is_late else "Set `delay_loss_scaling=True`"
            raise PipelineError(
                f"`loss_weight` needs the division at the end of the window. {way}, or do not return a `loss_weight`."
            )
        weight = self._keep(index, output, self._losses_in(output), loss)
        if loss is None or not weight:  # with no weight, its loss may well be NaN
            return None
        module = self.trainer.lightning_module
        if self._is_whole and self._factor != 1 and may_be_nonlinear(loss, module, self._has_made_hooks):
            return self._at_stock_scale(loss)
        scaled = self._scaled(loss, weight)
        return Start(lambda: scaled, self.backward)

    def _at_stock_scale(self, loss: Tensor) -> Start:
        scaled = precision.scaled(self.trainer.precision_plugin, loss / self.trainer.accumulate_grad_batches)

        def backward(loss: Tensor) -> None:
            with weights_gradients_times(self._factor, self._weights()):
                self.backward(loss)

        return Start(lambda: scaled, backward)

    def loss(self, output: Any) -> Tensor | None:
        return None if output is None else losses.trained_loss(output, self.factors)

    def objective(self, output: Any) -> Tensor | None:
        loss = self.loss(output)
        return None if loss is None else self._scaled(loss, sum(self._samples))

    def backward(self, loss: Tensor) -> None:
        # The loop calls the hooks around a backward once a batch, and the loss is scaled already.
        strategy = self.trainer.strategy
        hooks = (strategy.precision_plugin, "pre_backward"), (strategy.precision_plugin, "post_backward")
        with patched([(owner, name, lambda loss, *_: loss) for owner, name in (*hooks, (strategy, "post_backward"))]):
            strategy.backward(loss, self.trainer.optimizers[0])

    def dry_run(self, micro_batch: MicroBatch, output: Any) -> Start | None:
        stated = losses.stated_weight(output)
        self._calibration = stated or micro_batch.samples, stated is not None
        loss = None if stated == 0 else self.loss(output)
        return Start(lambda: loss, Tensor.backward) if loss is not None and loss.requires_grad else None

    def calibration(self) -> Any:
        return self._calibration

    def calibrate(self, calibration: Any) -> None:
        if calibration is not None:
            self.window.calibrate(*calibration)
        self.is_seeded |= self.window.has_stated_weights

    def _scaled(self, loss: Tensor, weight: float) -> Tensor:
        assert self.window.unit is not None
        divisor = self.window.unit if self.delayed else sum(self._samples) * self.trainer.accumulate_grad_batches
        return precision.scaled(self.trainer.precision_plugin, loss if weight == divisor else loss * (weight / divisor))

    def _losses_in(self, output: Any) -> dict[str, Any] | None:
        return None if output is None else losses.losses_in(output, self.factors)

    def _rest_of(self, output: Any) -> Any:
        named = self._losses_in(output) or {}
        return ({k: v for k, v in output.items() if k not in named} if isinstance(output, Mapping) else {}) or None
