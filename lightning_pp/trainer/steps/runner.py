"""Run the training, validation, test and prediction steps of one Trainer run through the pipeline.

Lightning expects one call of a step for each batch, with one output and one set of logs. The pipeline may call it many
times: for each micro-batch, and for each chunk (a piece of the model on one stage). `Steps` wraps each batch in a task
for the pipeline, and turns the results into the output, losses and logs that Lightning expects.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only
from torch import Tensor

from lightning_pp._compat import lightning_internals
from lightning_pp._compat.attention import unfused
from lightning_pp._compat.patching import patched, shadowed
from lightning_pp._compat.torch_internals import in_backward
from lightning_pp.errors import UncuttableError
from lightning_pp.microbatch.splitting import Splitter
from lightning_pp.microbatch.verdict import Policy
from lightning_pp.options.validation import Options
from lightning_pp.replay.bitwise import casting_each_use
from lightning_pp.runtime.pipeline import Pipeline
from lightning_pp.runtime.task import Outcome
from lightning_pp.trainer.coordination.counting import Counting
from lightning_pp.trainer.coordination.data_fetchers import SharedIterator
from lightning_pp.trainer.coordination.rank_zero import output_on_rank_zero
from lightning_pp.trainer.coordination.signals import Signals
from lightning_pp.trainer.optimization.window import Window, position_of
from lightning_pp.trainer.reporting.logs import Recorder
from lightning_pp.trainer.reporting.metrics import StepValues
from lightning_pp.trainer.reporting.outputs import Positions
from lightning_pp.trainer.reporting.timeline import Timeline
from lightning_pp.trainer.steps.batch_losses import BatchLosses
from lightning_pp.trainer.steps.predictions import Experience, Prediction, UnjoinableError
from lightning_pp.trainer.steps.surroundings import Surroundings
from lightning_pp.trainer.steps.tasks import Evaluation, ManualTraining, Training
from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.outermost_calls import generate_methods
from lightning_pp.utilities.rng_state import derive_seed


class Steps:
    def __init__(
        self,
        trainer: Trainer,
        pipeline: Pipeline,
        options: Options,
        window: Window,
        signals: Signals,
        counting: Counting,
    ) -> None:
        self._signals, self._counting = signals, counting
        self._trainer, self._pipeline, self._options, self._window = trainer, pipeline, options, window
        self._ranks, self._module = pipeline.ranks, trainer.lightning_module
        self.seed: int = self._ranks.broadcast(torch.initial_seed(), 0)
        self._training_splitter = options.splitter(self._ranks.stages)
        self._splitters: dict[str, Splitter] = defaultdict(lambda: options.evaluation_splitter(self._ranks.stages))
        self._experiences: dict[str, Experience] = defaultdict(Experience)
        self._positions: dict[str, Positions] = defaultdict(Positions)
        self._recorder = Recorder(pipeline.interceptor, self._ranks.device, self._ranks.replicas)
        self._step_values = StepValues(pipeline.interceptor.metrics)
        self._timeline = Timeline(trainer, pipeline) if options.timeline else None
        self._surroundings: Surroundings | None = None  # of the current batch
        modules = self._module.modules()
        self._generators = generate_methods(module for module in modules if hasattr(module, "generation_config"))

    def optimize(self, batch: Any, rest: tuple[Any, ...]) -> Any:
        """Run a training step under manual optimization."""
        trainer = self._trainer
        step = self._step("training_step", rest, trainer.precision_plugin.train_step_context)
        task = ManualTraining(*self._common("training_step", step, trainer.fit_loop.total_batch_idx))
        task.why_lockstep, task.is_seeded = "it optimizes manually", self._options.is_seeded
        return self._run(task, batch).output

    def train(self, batch: Any, rest: tuple[Any, ...], factors: Mapping[str, float]) -> dict[str, Any] | None:
        trainer, ranks, window, options = self._trainer, self._ranks, self._window, self._options

        def seed(index: int) -> int:
            in_window = position_of(window.own_micro_batches + index, ranks.replica, ranks.replicas)
            return derive_seed(self.seed, trainer.global_step, in_window)

        task = Training(
            "training_step",
            trainer,
            self._step("training_step", rest, trainer.precision_plugin.train_step_context),
            self._training_splitter,
            options.training_policy,
            seed,
            derive_seed(self.seed, trainer.global_step, "batch", len(window.scores)),
            self._step_values,
            self._signals,
            lambda: self._surroundings,
            is_seeded=options.is_seeded or window.has_stated_weights or not options.training_policy.has_whole_batches,
            fewest_samples=options.fewest_samples(lightning_internals.has_batch_norm_in_training(self._module)),
            pools=options.is_aligned and ranks.replicas > 1 and options.training_policy is Policy.STATED,
            closes_window=lightning_internals.closes_window(trainer),
            window=window,
            factors=factors,
            delayed=options.delay_loss_scaling,
            in_lockstep=lambda: self._pipeline.lockstep.is_running,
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
        batch_index, loader = lightning_internals.evaluation_position(trainer)
        name = hook + (f" on loader {loader}" if loader else "")
        prefix, context = (
            ("test", plugin.test_step_context) if hook == "test_step" else ("val", plugin.val_step_context)
        )
        outcome = self._run(self._evaluation(name, self._step(hook, rest, context), batch_index), batch)
        losses = BatchLosses(trainer, outcome.summaries, ranks.replica)
        losses.warn_if_not_finite(f"batch {batch_index} of `{name}` at step {trainer.global_step}")
        losses.log_evaluation(prefix)
        # A replica that returned nothing still gets the losses of the others.
        deciding = outcome.summaries if outcome.output is None else [outcome.summaries[ranks.replica]]
        return losses.add_to(outcome.output) if any(summary.returns_dict for summary in deciding) else outcome.output

    def _evaluation(self, name: str, step: Callable[[Any, bool], Any], batch_index: int) -> Evaluation:
        options, weights = self._options, self._pipeline.weights
        task = Evaluation(*self._common(name, step, batch_index))
        # The sanity check comes before training has made the plan, and is no basis for cuts.
        if self._trainer.state.fn is TrainerFn.FITTING and weights.plan is None:
            task.name, task.precedes_plan = f"{name} before training", True
            if task.policy is Policy.FREE and not weights.is_large and options.memory_limit is None:
                task.splitter = task.splitter.into(1)
        return task

    def predict(self, batch: Any, rest: tuple[Any, ...], loader: int | None = None) -> Any:
        trainer = self._trainer
        if self._ranks.replicas > 1:  # a replica with no batch has skipped the hooks that the others ran
            self._ranks.exchange(None)
        batch_index, own_loader = lightning_internals.evaluation_position(trainer)
        loader = own_loader if loader is None else loader
        name = "predict_step" + (f" on loader {loader}" if loader else "")
        step = self._step("predict_step", rest, trainer.precision_plugin.predict_step_context)
        task = Prediction(*self._common(name, step, batch_index), experience=self._experiences[name])
        with contextlib.suppress(UnjoinableError):  # every rank gets it, and the step's side effects are undone
            return self._run(task, batch).output
        rank_zero_info(f"The output of `{name}` is not one row for each sample, so its batches are not split.")
        task.experience.is_unjoinable = True
        return self._run(task, batch).output

    def _common(self, name: str, step: Callable[[Any, bool], Any], batch_index: int) -> tuple[Any, ...]:
        """Return the fields that the tasks of evaluation, prediction and manual training share."""
        ranks, batch = self._ranks, (self.seed, name, self._trainer.global_step, batch_index)

        def seed(index: int) -> int:
            return derive_seed(*batch, position_of(index, ranks.replica, ranks.replicas))

        how = self._splitters[name], self._options.evaluation_policy, seed, derive_seed(*batch, "batch")
        return (
            name,
            self._trainer,
            step,
            *how,
            self._step_values,
            self._signals,
            lambda: self._surroundings,
            self._options.is_seeded,
        )

    def _step(
        self, hook: str, rest: tuple[Any, ...], context: Callable[[], contextlib.AbstractContextManager[Any]]
    ) -> Callable[[Any, bool], Any]:
        unregistered = self._pipeline.gradients.unregistered() if hook == "training_step" else []

        def step(data: Any, muted: bool) -> Any:
            # Loggers do nothing outside rank 0, so a muted step pretends to be on rank 1.
            with (
                context(),
                casting_each_use() if self._options.bitwise else contextlib.nullcontext(),
                shadowed([(rank_zero_only, "rank", 1)] * muted),
                self._in_lockstep() if self._pipeline.lockstep.is_running else self._replayed(unregistered),
            ):
                return getattr(self._module, hook)(data, *rest)

        return step

    @contextlib.contextmanager
    def _in_lockstep(self) -> Iterator[None]:
        with self._counting.step(in_lockstep=True), output_on_rank_zero(self._trainer, self._pipeline):
            yield

    @contextlib.contextmanager
    def _replayed(self, unregistered: list[Tensor]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            on_trial = self._pipeline.router.is_planning
            if on_trial or (self._pipeline.repeats_the_step and not self._options.bitwise and not in_backward()):
                self._surroundings = self._surroundings or Surroundings(self._trainer)
                stack.enter_context(self._surroundings.kept(on_trial))
            for kind, name in self._generators if self._ranks.stages > 1 and not self._options.bitwise else ():
                stack.enter_context(patched(kind, name, _refuse_generation))
            stack.enter_context(self._counting.step(in_lockstep=False))
            yield
        if unregistered:  # raised after the step, so that planning has seen the layers
            raise UncuttableError(
                f"The optimizer trains a tensor of shape {tuple(unregistered[0].shape)} that is no parameter of the "
                "module. Make it an `nn.Parameter` of the module."
            )

    def _run(self, task: Evaluation, batch: Any) -> Outcome:
        if isinstance(batch, lightning_internals.BatchIterator):
            batch, task.takes_iterator = SharedIterator(batch, self._pipeline.lockstep), True
            task.why_lockstep = task.why_lockstep or "it takes `dataloader_iter`"
        task.positions, trainer = self._positions[task.name], self._trainer
        index = trainer.fit_loop.batch_idx if task.training else lightning_internals.evaluation_position(trainer)[0]
        task.positions.now = {"batch": index, "step": trainer.global_step, "epoch": trainer.current_epoch}
        # A step that is never replayed can log for itself.
        logging = self._recorder.direct() if task.why_lockstep else self._recorder.replacements()
        try:
            with shadowed(logging + self._step_values.replacements()), unfused():
                outcome = self._pipeline.run(task, batch)
        finally:
            if self._surroundings:
                self._surroundings.close()
            self._surroundings = None
        counting = [reports[:1] if reports[0].is_whole else reports for reports in outcome.reports]
        calls = [[call for report in reports for call in report.calls] for reports in counting]
        for key in sorted(
            {call.name for own in calls for call in own if call.metric is None} if outcome.has_rough_logs else ()
        ):
            message = (
                f"`{task.name}` logs {key!r} as a mean over micro-batches, which may not be the whole batch's value."
            )
            self._pipeline.router.warn(task, message)
        # A replica with no samples logs another's values. Otherwise a callback that monitors one would fail only there.
        candidates = [self._ranks.replica, *range(self._ranks.replicas)]
        self._recorder.log(calls, next((r for r in candidates if outcome.summaries[r].scores), 0))
        everyone = [report for reports in outcome.reports for report in reports]
        self._trainer.should_stop = any(report.should_stop for report in everyone)
        self._signals.agree(report.signals for report in everyone)
        return outcome


def _refuse_generation(*args: Any, **kwargs: Any) -> None:
    raise UncuttableError(f"{call_site()} calls `generate`, which needs every stage for each token.")
