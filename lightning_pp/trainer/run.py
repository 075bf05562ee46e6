"""Put together the parts that one call of `fit`, `validate`, `test` or `predict` works with."""

import contextlib
from collections.abc import Iterator

from lightning.pytorch import Trainer

from lightning_pp.options.validation import Options
from lightning_pp.runtime.pipeline import Pipeline
from lightning_pp.trainer.checkpointing import Checkpoints
from lightning_pp.trainer.coordination.collectives import Collectives
from lightning_pp.trainer.coordination.counting import Counting
from lightning_pp.trainer.coordination.hooks import weights_fetched_for_hooks
from lightning_pp.trainer.coordination.supervision import Supervisor
from lightning_pp.trainer.optimization.loop import pipeline_loop
from lightning_pp.trainer.optimization.precision import clipping_by_whole_norm
from lightning_pp.trainer.optimization.window import Window
from lightning_pp.trainer.reporting.digests import Digests
from lightning_pp.trainer.reporting.metrics import synced_over_replicas
from lightning_pp.trainer.steps.runner import Steps


class Run:
    def __init__(
        self, trainer: Trainer, pipeline: Pipeline, options: Options, supervisor: Supervisor, counting: Counting
    ) -> None:
        """Collective over the world."""
        self._trainer, self._options, self._supervisor, self._window = trainer, options, supervisor, Window()
        self.pipeline, self._counting = pipeline, counting
        self.steps = Steps(trainer, pipeline, options, self._window, supervisor.signals, counting)
        self.collectives = Collectives(pipeline.ranks, counting, pipeline)
        self.checkpoints = Checkpoints(pipeline, self.steps, self._window, options.state_dict_type == "sharded")

    @contextlib.contextmanager
    def attached(self, fitting: bool) -> Iterator[None]:
        """Patch the Trainer's hooks and metrics for the run and, when fitting, its optimization loop and clipping."""
        trainer, pipeline, digest = self._trainer, self.pipeline, self._options.digest
        with contextlib.ExitStack() as stack:
            stack.enter_context(weights_fetched_for_hooks(trainer, pipeline, self._counting, self._supervisor.settle))
            stack.enter_context(synced_over_replicas(trainer, self.collectives.gather_metric_state))
            stack.callback(pipeline.interceptor.leftovers.take_back)
            if fitting:
                digests = Digests(trainer, pipeline, digest == "all") if digest else None
                stack.enter_context(pipeline_loop(trainer, pipeline, self._window, digests))
                stack.enter_context(clipping_by_whole_norm(trainer.precision_plugin, pipeline.gradients))
            yield
