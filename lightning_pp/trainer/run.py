"""Put together the parts that one call of `fit`, `validate`, `test` or `predict` works with."""

import contextlib
import weakref
from collections.abc import Iterator

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_pp._compat.patching import patched
from lightning_pp._compat.sorted_sets import sets_sorted
from lightning_pp.options.validation import Options
from lightning_pp.runtime.stage import Stage
from lightning_pp.trainer import pruning
from lightning_pp.trainer.checkpointing import Checkpoints
from lightning_pp.trainer.coordination.collectives import Collectives
from lightning_pp.trainer.coordination.counting import Counting
from lightning_pp.trainer.coordination.hooks import weights_fetched_for_hooks
from lightning_pp.trainer.coordination.supervision import Supervisor
from lightning_pp.trainer.optimization import sharded_steps
from lightning_pp.trainer.optimization.loop import PipelineLoop
from lightning_pp.trainer.optimization.precision import clipping_by_whole_norm
from lightning_pp.trainer.optimization.window import Window
from lightning_pp.trainer.overlap.windows import Overlap
from lightning_pp.trainer.reporting.digests import Digests
from lightning_pp.trainer.reporting.metrics import synced_over_replicas
from lightning_pp.trainer.steps.calling import Setting
from lightning_pp.trainer.steps.runner import Steps


class Run:
    def __init__(
        self, trainer: Trainer, stage: Stage, options: Options, supervisor: Supervisor, counting: Counting
    ) -> None:
        """Collective over the world."""
        self._trainer, self._options, self._supervisor, self._window = trainer, options, supervisor, Window()
        self.stage, self._counting = stage, counting
        self._optimizer_hooks, self._followed = contextlib.ExitStack(), weakref.WeakSet[Optimizer]()
        self._setting = Setting(trainer, stage, options, counting, supervisor.signals)
        self.steps = Steps(self._setting, self._window)
        self.train = self.steps.train  # runs a batch under automatic optimization
        self.collectives = Collectives(stage.ranks, counting, stage)
        self.checkpoints = Checkpoints(stage, self.steps, self._window, options.state_dict_type)

    @contextlib.contextmanager
    def attached(self, fitting: bool) -> Iterator[None]:
        """Patch the Trainer's hooks and metrics for the run and, when fitting, its optimization loop and clipping."""
        trainer, stage, digest = self._trainer, self.stage, self._options.digest
        with contextlib.ExitStack() as stack:
            stack.enter_context(weights_fetched_for_hooks(trainer, stage, self._counting, self._supervisor.settle))
            stack.enter_context(synced_over_replicas(trainer, self.collectives.gather_metric_state))
            stack.callback(stage.interceptor.leftovers.take_back)
            stack.enter_context(sets_sorted(stage.root))
            if fitting:
                digests = Digests(trainer, stage, digest == "all") if digest else None
                loop = PipelineLoop(trainer, stage, self._window, digests)
                stack.enter_context(patched([(trainer.fit_loop.epoch_loop, "automatic_optimization", loop)]))
                stack.enter_context(clipping_by_whole_norm(trainer.precision_plugin, stage.gradients))
                stack.enter_context(patched(pruning.on_the_whole_model(trainer, stage, self.steps, self._window)))
            if fitting and self._options.overlap_accumulation:
                overlap = Overlap(self._setting, self.steps, self._window)
                stack.enter_context(overlap.attached())
                stack.enter_context(patched([(self, "train", overlap.train)]))
            yield

    @contextlib.contextmanager
    def optimizing(self) -> Iterator[None]:
        """Shard the optimizers, or give them master weights, as the options ask. Collective over the world."""
        stage, options = self.stage, self._options
        if stage.shares.count > 1 and not options.bitwise and options.digest != "all":
            stage.shares.scatters_gradients = sharded_steps.may_scatter_gradients(self._trainer, stage)
        with self._optimizer_hooks:
            self._optimizer_hooks.callback(stage.updates.narrow_gradients)
            with stage.ranks.all_or_none("while setting up the optimizer"):
                self.follow_optimizers()
            yield

    def follow_optimizers(self) -> None:
        """Check and adapt the optimizers that are new. A hook may replace them between batches."""
        for optimizer in (each for each in self.stage.optimizers() if each not in self._followed):
            sharded_steps.check_optimizer(optimizer, self.stage)
            self._followed.add(optimizer)
            if not self.stage.updates.are_plain:
                self._optimizer_hooks.enter_context(sharded_steps.stepping_on_own_part(optimizer, self.stage))
