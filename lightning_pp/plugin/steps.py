"""The training, validation, test and prediction steps of one run of the Trainer."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only, rank_zero_warn

from lightning_pp.partition.attention import unfused
from lightning_pp.partition.bitwise import casting_each_use
from lightning_pp.partition.microbatches import MicroBatch, Splitter
from lightning_pp.partition.streams import derive_seed
from lightning_pp.plugin import private
from lightning_pp.plugin.examination import Examination, NeedsWholeBatchesError
from lightning_pp.plugin.logs import Recorder
from lightning_pp.plugin.metrics import StepValues
from lightning_pp.plugin.options import Options
from lightning_pp.plugin.predictions import Prediction, PredictionSplitter, UnjoinableError
from lightning_pp.plugin.reporting import BatchLosses
from lightning_pp.plugin.signals import Signals
from lightning_pp.plugin.tasks import Evaluation, Training
from lightning_pp.plugin.timeline import Timeline
from lightning_pp.plugin.window import Window, position_of
from lightning_pp.runtime.pipeline import Pipeline
from lightning_pp.runtime.task import Outcome
from lightning_pp.shadowing import shadowed


class Steps:
    def __init__(
        self, trainer: Trainer, pipeline: Pipeline, options: Options, window: Window, signals: Signals
    ) -> None:
        self._signals = signals
        self._trainer, self._pipeline, self._options, self._window = trainer, pipeline, options, window
        self._ranks, self._module = pipeline.ranks, trainer.lightning_module
        self.seed: int = self._ranks.broadcast(torch.initial_seed(), 0)
        self._training_splitter = options.splitter(self._ranks.stages)
        self._splitters: dict[str, Splitter] = defaultdict(lambda: options.evaluation_splitter(self._ranks.stages))
        self._prediction_splitters: dict[str, PredictionSplitter] = defaultdict(
            lambda: PredictionSplitter(options.evaluation_splitter(self._ranks.stages), options.split_batch)
        )
        self._recorder = Recorder(pipeline.interceptor, self._ranks.device)
        self._step_values = StepValues(pipeline.interceptor.metrics.values())
        self._timeline = Timeline(trainer, pipeline) if options.timeline else None
        self._buffers_differ = self._warned_of_batch_norm = False

    def train(self, batch: Any, rest: tuple[Any, ...], factors: Mapping[str, float]) -> dict[str, Any] | None:
        trainer, ranks, window, options = self._trainer, self._ranks, self._window, self._options

        def seed(index: int) -> int:
            in_window = position_of(window.own_micro_batches + index, ranks.replica, ranks.replicas)
            return derive_seed(self.seed, trainer.global_step, in_window)

        step = self._step("training_step", rest, trainer.precision_plugin.train_step_context)
        task = Training(
            *("training_step", trainer, step, self._split_for_training, seed, self._step_values, self._signals),
            window=window,
            closes_window=private.closes_window(trainer),
            factors=factors,
            delayed=options.delay_loss_scaling,
            examine=functools.partial(Examination(batch, step, options.split_batch).of_training, self._module, factors),
        )
        with self._timeline.measuring() if self._timeline else contextlib.nullcontext():
            outcome = self._run(task, batch)
        window.add([summary.scores for summary in outcome.summaries], ranks.replica)
        if task.closes_window:
            divisor = window.close()
            self._pipeline.gradients.divide(divisor if options.delay_loss_scaling or not divisor else ranks.replicas)
        losses = BatchLosses(trainer, outcome.summaries, ranks.replica)
        losses.warn_if_not_finite(f"step {trainer.global_step}")
        losses.log_training(window.scores, options.log_micro_batch_losses)
        trained = losses.trained()
        return None if trained is None else {**losses.add_to(outcome.output), "loss": trained}

    def evaluate(self, hook: str, batch: Any, rest: tuple[Any, ...]) -> Any:
        trainer, ranks, plugin = self._trainer, self._ranks, self._trainer.precision_plugin
        batch_index, loader = private.evaluation_position(trainer)
        name = hook + (f" on loader {loader}" if loader else "")
        seed = self._evaluation_seed(name, batch_index)
        prefix, context = (
            ("test", plugin.test_step_context) if hook == "test_step" else ("val", plugin.val_step_context)
        )
        outcome = self._run_evaluation(name, self._step(hook, rest, context), seed, batch)
        losses = BatchLosses(trainer, outcome.summaries, ranks.replica)
        losses.warn_if_not_finite(f"batch {batch_index} of `{name}` at step {trainer.global_step}")
        losses.log_evaluation(prefix)
        # A replica that returned nothing still learns the losses of the others.
        deciding = outcome.summaries if outcome.output is None else [outcome.summaries[ranks.replica]]
        return losses.add_to(outcome.output) if any(summary.returns_dict for summary in deciding) else outcome.output

    def _run_evaluation(self, name: str, step: Callable[[Any], Any], seed: Callable[[int], int], batch: Any) -> Outcome:
        trainer, options, pipeline = self._trainer, self._options, self._pipeline
        # Until training has made the plan, the sanity check runs whole: it is no basis for cutting the model.
        pipelined = trainer.state.fn is not TrainerFn.FITTING or pipeline.weights.plan is not None
        route_name, split = name if pipelined else f"{name} before training", self._splitters[name].split
        task = Evaluation(route_name, trainer, step, split, seed, self._step_values, self._signals, pipelined)
        if options.evaluation_micro_batches is not None:
            return self._run(task, batch)
        must_split = pipeline.weights.is_large or options.memory_limit is not None or options.bitwise
        task.examine = functools.partial(Examination(batch, step, options.split_batch).of_evaluation, name, must_split)
        try:
            outcome = self._run(task, batch)
        except NeedsWholeBatchesError as error:  # every rank gets it, before the step has had any effect
            rank_zero_info(f"{error} So its batches are not split.")
            self._splitters[name] = Splitter(1, None, options.split_batch)
            return self._run_evaluation(name, step, seed, batch)
        is_our_choice = not (must_split or options.micro_batches or options.micro_batch_size or options.split_batch)
        if is_our_choice and pipelined and self._ranks.stages > 1 and not pipeline.router.courses[name].route.is_cut:
            self._splitters[name] = Splitter(1)  # on one stage, splitting would only slow it down
        return outcome

    def predict(self, batch: Any, rest: tuple[Any, ...], loader: int | None = None) -> Any:
        trainer = self._trainer
        batch_index, own_loader = private.evaluation_position(trainer)
        loader = own_loader if loader is None else loader
        name = "predict_step" + (f" on loader {loader}" if loader else "")
        step = self._step("predict_step", rest, trainer.precision_plugin.predict_step_context)
        splitter, seed = self._prediction_splitters[name], self._evaluation_seed(name, batch_index)
        task = Prediction(name, trainer, step, splitter.split, seed, self._step_values, self._signals)
        with contextlib.suppress(UnjoinableError):  # every rank gets it, and the step's side effects are undone
            return self._run(task, batch).output
        rank_zero_info(f"The output of `{name}` is not one row for each sample, so its batches are not split.")
        splitter.stop_splitting()
        return self._run(task, batch).output

    def _evaluation_seed(self, name: str, batch_index: int) -> Callable[[int], int]:
        ranks, batch = self._ranks, (name, self._trainer.global_step, batch_index)
        return lambda index: derive_seed(self.seed, *batch, position_of(index, ranks.replica, ranks.replicas))

    def _step(
        self, hook: str, rest: tuple[Any, ...], context: Callable[[], contextlib.AbstractContextManager[Any]]
    ) -> Callable[[Any], Any]:
        def step(data: Any) -> Any:
            # Loggers do nothing on other ranks than 0, and a trial should leave no images or text behind.
            muted = [(rank_zero_only, "rank", 1)] if self._pipeline.router.surveying else []
            with context(), casting_each_use() if self._options.bitwise else contextlib.nullcontext(), shadowed(muted):
                return getattr(self._module, hook)(data, *rest)

        return step

    def _run(self, task: Evaluation, batch: Any) -> Outcome:
        if task.training or self._buffers_differ:
            self._pipeline.weights.follow_first_replica()
        self._buffers_differ = task.training
        with shadowed(self._recorder.replacements() + self._step_values.replacements()), unfused():
            outcome = self._pipeline.run(task, batch)
        calls = [[call for report in reports for call in report.calls] for reports in outcome.reports]
        # A replica with no samples shows another's values, or a callback that monitors one would fail there alone.
        candidates = [self._ranks.replica, *range(self._ranks.replicas)]
        self._recorder.log(calls, next((r for r in candidates if outcome.summaries[r].scores), 0))
        everyone = [report for reports in outcome.reports for report in reports]
        self._trainer.should_stop = any(report.should_stop for report in everyone)
        self._signals.agree(report.signals for report in everyone)
        return outcome

    def _split_for_training(self, batch: Any) -> list[MicroBatch]:
        normalises = private.has_batch_norm_in_training(self._module)
        micro_batches = self._training_splitter.split(batch, self._options.fewest_samples(normalises))
        if normalises and len(micro_batches) > 1 and not self._warned_of_batch_norm:
            self._warned_of_batch_norm = True
            rank_zero_warn(
                f"Batch norm takes its statistics from micro-batches of {micro_batches[0].samples} samples, not from "
                "the whole batch. Set `PPAlignStrategy(micro_batch_size=...)` to give it more."
            )
        return micro_batches
