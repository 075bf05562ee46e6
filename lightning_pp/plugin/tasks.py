"""One batch of a LightningModule's step, as a task for the pipeline."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_pp.errors import PipelineError
from lightning_pp.partition.chunks import Start
from lightning_pp.partition.microbatches import MicroBatch
from lightning_pp.partition.trees import detached
from lightning_pp.plugin import logs, losses, outputs, precision
from lightning_pp.plugin.losses import Score
from lightning_pp.plugin.metrics import StepValues
from lightning_pp.plugin.signals import Signals
from lightning_pp.plugin.window import Window
from lightning_pp.runtime.task import TryOut


class ReplicaSummary(NamedTuple):
    scores: list[Score | None]
    dtype: torch.dtype
    returns_dict: bool


class StageReport(NamedTuple):
    calls: list[logs.LogCall]
    should_stop: bool
    signals: tuple[int, ...]


class Evaluation:
    training = closes_window = False

    def __init__(
        self,
        name: str,
        trainer: Trainer,
        step: Callable[[Any], Any],
        split: Callable[[Any], list[MicroBatch]],
        seed: Callable[[int], int],
        step_values: StepValues,
        signals: Signals,
        pipelined: bool = True,
        examine: Callable[[TryOut, list[MicroBatch]], None] = lambda try_out, micro_batches: None,
    ) -> None:
        self.name, self.split, self.seed, self.pipelined, self.examine = name, split, seed, pipelined, examine
        self._trainer, self._step, self._step_values, self._signals = trainer, step, step_values, signals
        self._samples: list[int] = []
        self._scores: dict[int, Score | None] = {}
        self._outputs: dict[int, Any] = {}

    def step(self, data: Any) -> Any:
        self._step_values.begin_pass()
        return self._step(data)

    def begin(self, micro_batches: list[MicroBatch]) -> None:
        self._samples, self._scores, self._outputs = [micro_batch.samples for micro_batch in micro_batches], {}, {}
        self._step_values.begin_batch()

    def finish(self, index: int, output: Any) -> Start | None:
        # A bare tensor from an evaluation step may be anything, so it is no loss.
        self._keep(index, output, losses.losses_in(output) if isinstance(output, Mapping) else None)
        return None

    def rehearse(self, micro_batch: MicroBatch, output: Any) -> Start | None:
        return None

    def calibration(self) -> Any:
        return None

    def calibrate(self, calibration: Any) -> None:
        pass

    def conclude(self, can_send: Callable[[Any], bool]) -> tuple[Any, Any, Any]:
        order = range(len(self._samples))
        if len(order) > 1:
            self._step_values.end_batch()
        parts = [self._outputs[index] for index in order]
        output = sendable = losses.with_total_weight(outputs.merge(parts, self._samples), parts)
        if output is not None and not can_send(output):
            sendable = {k: v for k, v in output.items() if can_send(v)} if isinstance(output, Mapping) else None
        scores, dtype = losses.to_floats([self._scores[index] for index in order])
        return output, sendable, ReplicaSummary(scores, dtype, isinstance(output, Mapping))

    def report(self, notes: dict[tuple[int, int], list[Any]]) -> StageReport:
        return StageReport(logs.to_plain(notes, self._samples), self._trainer.should_stop, self._signals.received)

    def _keep(self, index: int, output: Any, named: dict[str, Any] | None, trained: Tensor | None = None) -> float:
        """Return the micro-batch's weight."""
        if len(self._samples) > 1:
            self._step_values.count_pass()
        stated = losses.stated_weight(output)
        weight = float(self._samples[index]) if stated is None else stated
        score = None if named is None else Score(weight, detached(named), detached(trained))
        self._scores[index] = score
        self._outputs[index] = detached(output)
        return weight


class Training(Evaluation):
    training = True

    def __init__(
        self,
        *args: Any,
        window: Window,
        closes_window: bool,
        factors: Mapping[str, float],
        delayed: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.closes_window = closes_window
        self._window, self._factors, self._delayed = window, factors, delayed
        self._calibration: float | None = None

    def finish(self, index: int, output: Any) -> Start | None:
        if output is None:
            self._keep(index, None, None)
            return None
        loss, named = losses.trained_loss(output, self._factors), losses.losses_in(output, self._factors)
        if not self._delayed and losses.stated_weight(output) is not None:
            raise PipelineError(
                "`loss_weight` needs the division at the end of the window. Set `delay_loss_scaling=True`, or do not "
                "return a `loss_weight`."
            )
        rest = {k: v for k, v in output.items() if k not in named} if isinstance(output, Mapping) else {}
        weight = self._keep(index, rest or None, named, loss)
        if not weight:  # its loss may well be NaN
            return None
        assert self._window.unit is not None
        divisor = self._window.unit if self._delayed else sum(self._samples) * self._trainer.accumulate_grad_batches
        plugin, module, optimizer = (
            self._trainer.precision_plugin,
            self._trainer.lightning_module,
            self._trainer.optimizers[0],
        )
        scaled = precision.scaled(plugin, loss if weight == divisor else loss * (weight / divisor))
        return Start(scaled, lambda root: plugin.backward(root, module, optimizer))

    def rehearse(self, micro_batch: MicroBatch, output: Any) -> Start | None:
        stated = losses.stated_weight(output)
        self._calibration = stated or micro_batch.samples
        if output is None or stated == 0:
            return None
        loss = losses.trained_loss(output, self._factors)
        return Start(loss, Tensor.backward) if loss.requires_grad else None

    def calibration(self) -> Any:
        return self._calibration

    def calibrate(self, calibration: Any) -> None:
        self._window.calibrate(calibration)
