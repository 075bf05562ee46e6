"""Run the training, validation, test and prediction steps of one Trainer run through the pipeline.

Lightning expects one call of a step for each batch, with one output and one set of logs. The pipeline may call it many
times: for each micro-batch, and for each chunk (a piece of the model on one stage). `Steps` wraps each batch in a task
for the pipeline, and turns the results into the output, losses and logs that Lightning expects.
"""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info

from lightning_pp._compat import lightning_internals
from lightning_pp._compat.attention import unfused
from lightning_pp._compat.patching import patched
from lightning_pp.errors import PipelineError
from lightning_pp.microbatch.splitting import Splitter
from lightning_pp.microbatch.verdict import Policy
from lightning_pp.runtime.pipeline import Pipeline
from lightning_pp.runtime.task import Outcome
from lightning_pp.runtime.timeline import Stopwatch
from lightning_pp.trainer.coordination.data_fetchers import SharedIterator
from lightning_pp.trainer.optimization.window import Window
from lightning_pp.trainer.reporting.logs import Recorder
from lightning_pp.trainer.reporting.losses import trained_loss
from lightning_pp.trainer.reporting.outputs import Positions
from lightning_pp.trainer.reporting.timeline import Timeline
from lightning_pp.trainer.steps import lazy_layers
from lightning_pp.trainer.steps.batch_losses import BatchLosses
from lightning_pp.trainer.steps.calling import Setting, StepCall
from lightning_pp.trainer.steps.predictions import Experience, Prediction, UnjoinableError
from lightning_pp.trainer.steps.tasks import Evaluation, ManualTraining, Training


class Steps:
    def __init__(self, setting: Setting, window: Window) -> None:
        trainer, stage, options = setting.trainer, setting.stage, setting.options
        self._setting, self._trainer, self._ranks, self._window = setting, trainer, stage.ranks, window
        self.pipeline, self._windows = Pipeline(stage), 0
        self.seed: int = self._ranks.broadcast(torch.initial_seed(), 0)
        self._training_splitter = options.splitter(self._ranks.stages)
        self._splitters: dict[str, Splitter] = defaultdict(lambda: options.evaluation_splitter(self._ranks.stages))
        self._experiences: dict[str, Experience] = defaultdict(Experience)
        self._positions: dict[str, Positions] = defaultdict(Positions)
        self._recorder = Recorder(stage.interceptor, self._ranks.device, self._ranks.replicas)
        self._has_lazy_layers = bool(lazy_layers.lazy_layers_of(stage.root))
        self._timeline = Timeline(trainer, self._ranks) if options.timeline else None

    def optimize(self, batch: Any, rest: tuple[Any, ...]) -> Any:
        """Run a training step under manual optimization."""
        common = self._common("training_step", rest, self._trainer.fit_loop.total_batch_idx)
        return self._run(ManualTraining(*common, why_lockstep="it optimizes manually"), batch).output

    def forward_only(self, batch: Any, rest: tuple[Any, ...], factors: Mapping[str, float]) -> Any:
        """Run a training step that no backward follows."""
        task = ManualTraining(*self._common("training_step", rest, self._trainer.fit_loop.total_batch_idx))
        task.name, task.why_lockstep = "training_step with no backward", "it only takes statistics"
        output = self._run(task, batch).output
        return {**output, "loss": trained_loss(output, factors)} if isinstance(output, Mapping) else output

    def plan_anew(self) -> None:
        """Forget how the steps run, since the module's layers have changed. Collective over the world."""
        earlier, self.pipeline = self.pipeline.router.standings, Pipeline(self._setting.stage)
        for name, standing in earlier.items():
            self.pipeline.router.standings[name].said = standing.said

    def train(self, batch: Any, rest: tuple[Any, ...], factors: Mapping[str, float]) -> dict[str, Any] | None:
        task = self.training_task(StepCall(self._setting, "training_step", rest), factors)
        with self.measuring() as stopwatch:
            outcome = self._run(task, batch, stopwatch)
        return self.count(task, outcome)

    def training_task(self, call: StepCall, factors: Mapping[str, float]) -> Training:
        splitter, seed_parts = self._training_splitter, (self.seed, self._trainer.global_step)
        return Training("training_step", call, splitter, seed_parts, window=self._window, factors=factors)

    def measuring(self) -> contextlib.AbstractContextManager[Stopwatch | None]:
        return self._timeline.measuring() if self._timeline else contextlib.nullcontext()

    def count(self, task: Training, outcome: Outcome) -> dict[str, Any] | None:
        """Add a training batch to its window, log its losses, and return its output."""
        trainer, ranks, window, options = self._trainer, self._ranks, self._window, self._setting.options
        window.add([summary.scores for summary in outcome.summaries], ranks.replica)
        if task.closes_window:
            divisor, gradients = window.close(), self._setting.stage.gradients
            gradients.divide(divisor if task.delayed or not divisor else ranks.replicas)
            self._windows += 1
            if ranks.shards > 1 and self._windows.bit_count() == 1:  # at doubling intervals
                gradients.compare_shards()
        losses = BatchLosses(trainer, outcome.summaries, ranks.replica)
        losses.warn_if_not_finite(f"step {trainer.global_step}")
        losses.log_training(window.scores, options.log_micro_batch_losses)
        trained = losses.trained()
        return None if trained is None else {**losses.add_to(outcome.output), "loss": trained}

    def evaluate(self, hook: str, batch: Any, rest: tuple[Any, ...]) -> Any:
        trainer, ranks, weights = self._trainer, self._ranks, self._setting.stage.weights
        batch_index, loader = lightning_internals.evaluation_position(trainer)
        task = Evaluation(*self._common(hook, rest, batch_index, loader))
        name = task.name
        # The sanity check comes before training has made the plan, and is no basis for cuts.
        if trainer.state.fn is TrainerFn.FITTING and weights.plan is None:
            task.name, task.precedes_plan = f"{name} before training", True
            if task.policy is Policy.FREE and not weights.is_large and self._setting.options.memory_limit is None:
                task.splitter = task.splitter.into(1)
        outcome = self._run(task, batch)
        losses = BatchLosses(trainer, outcome.summaries, ranks.replica)
        losses.warn_if_not_finite(f"batch {batch_index} of `{name}` at step {trainer.global_step}")
        losses.log_evaluation("test" if hook == "test_step" else "val")
        # A replica that returned nothing still gets the losses of the others.
        deciding = outcome.summaries if outcome.output is None else [outcome.summaries[ranks.replica]]
        return losses.add_to(outcome.output) if any(summary.returns_dict for summary in deciding) else outcome.output

    def predict(self, batch: Any, rest: tuple[Any, ...], loader: int | None = None) -> Any:
        if self._ranks.replicas > 1:  # a replica with no batch has skipped the hooks that the others ran
            self._ranks.exchange(None)
        batch_index, own_loader = lightning_internals.evaluation_position(self._trainer)
        common = self._common("predict_step", rest, batch_index, own_loader if loader is None else loader)
        task = Prediction(*common, experience=self._experiences[common[0]])
        with contextlib.suppress(UnjoinableError):  # every rank gets it, and the step's side effects are undone
            return self._run(task, batch).output
        rank_zero_info(f"The output of `{task.name}` is not one row for each sample, so its batches are not split.")
        task.experience.is_unjoinable = True
        return self._run(task, batch).output

    def _common(self, hook: str, rest: tuple[Any, ...], batch_index: int, loader: int = 0) -> tuple[Any, Any, Any, Any]:
        """Return the first fields of a task of evaluation, prediction or manual training."""
        name = hook + (f" on loader {loader}" if loader else "")
        seed_parts = self.seed, name, self._trainer.global_step, batch_index
        return name, StepCall(self._setting, hook, rest), self._splitters[name], seed_parts

    def _run(self, task: Evaluation, batch: Any, stopwatch: Stopwatch | None = None) -> Outcome:
        if isinstance(batch, lightning_internals.BatchIterator):
            batch, task.takes_iterator = SharedIterator(batch, self._setting.stage.lockstep), True
            task.why_lockstep = task.why_lockstep or "it takes `dataloader_iter`"
        task.positions, trainer = self._positions[task.name], self._trainer
        index = trainer.fit_loop.batch_idx if task.training else lightning_internals.evaluation_position(trainer)[0]
        task.positions.now = {"batch": index, "step": trainer.global_step, "epoch": trainer.current_epoch}
        outcome = self.execute(task, batch, stopwatch)
        self.report(task, outcome)
        return outcome

    def execute(self, task: Evaluation, batch: Any, stopwatch: Stopwatch | None) -> Outcome:
        if self._has_lazy_layers:
            self._initialise_lazy_layers(task, batch)
        # A step that is never replayed can log for itself.
        logging = self._recorder.direct() if task.why_lockstep else self._recorder.replacements()
        with contextlib.closing(task.call), patched(logging + task.step_values.replacements()), unfused():
            return self.pipeline.run(task, batch, stopwatch)

    def _initialise_lazy_layers(self, task: Evaluation, batch: Any) -> None:
        stage, self._has_lazy_layers = self._setting.stage, False
        if not any(self._ranks.exchange(lazy_layers.lazy_layers_of(stage.root))):  # a model summary has called them
            return
        batch = batch[0] if task.overlaps else batch
        with self._ranks.all_or_none("while initialising the lazy layers"):
            if task.takes_iterator:
                raise PipelineError("Lazy layers need a step that takes a batch. Call the module once beforehand.")
            lazy_layers.initialise(self._trainer.lightning_module, task.call.on_a_copy(batch), stage.rng)
        stage.weights.start_alike()

    def report(self, task: Evaluation, outcome: Outcome) -> None:
        """Make the step's calls of `self.log`, and act on its requests to stop."""
        counting = [reports[:1] if reports[0].is_whole else reports for reports in outcome.reports]
        calls = [[call for report in reports for call in report.calls] for reports in counting]
        rough = {call.name for own in calls for call in own if call.metric is None} if outcome.has_rough_logs else ()
        for key in sorted(rough):
            message = f"logs {key!r} as a mean over micro-batches, which may not be the whole batch's value."
            self.pipeline.router.warn(task, f"`{task.name}` {message}")
        # A replica with no samples logs another's values. Otherwise a callback that monitors one would fail only there.
        candidates = [self._ranks.replica, *range(self._ranks.replicas)]
        self._recorder.log(calls, next((r for r in candidates if outcome.summaries[r].scores), 0))
        everyone = [report for reports in outcome.reports for report in reports]
        for name in sorted({report.counter for report in everyone if report.counter}):
            message = (
                f"`{task.name}` advances `{name}` each time that it runs, which is several times for a batch, and not "
                "equally often on all stages. Keep that count in an attribute of the module, or advance it in a hook."
            )
            self.pipeline.router.warn(task, message)
        self._trainer.should_stop = any(report.should_stop for report in everyone)
        self._setting.signals.agree(report.signals for report in everyone)
