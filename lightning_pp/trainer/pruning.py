"""Let `ModelPruning` work. It ranks the weights of all layers together, and renames those that it prunes."""

import functools
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelPruning

from lightning_pp._compat import lightning_internals
from lightning_pp._compat.patching import Patch
from lightning_pp.errors import PipelineError
from lightning_pp.runtime.stage import Stage
from lightning_pp.trainer.checkpointing import whole_on_rank_zero
from lightning_pp.trainer.optimization.window import Window
from lightning_pp.trainer.steps.runner import Steps


def on_the_whole_model(trainer: Trainer, stage: Stage, steps: Steps, window: Window) -> list[Patch]:
    """Return patches that give every rank the whole model for each pruning. The next batch then plans anew."""
    callbacks = [each for each in trainer.callbacks if isinstance(each, ModelPruning)]  # type: ignore[attr-defined]

    def pruning(method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        stage.ranks.fetch_requests.settle()
        stage.fetcher.return_all()
        if stage.weights.is_spread and window.is_open and trainer.validating:
            message = (
                "ModelPruning prunes in the middle of an accumulation window, while the stages hold parts of its "
                "gradient. Make `val_check_interval` a multiple of `accumulate_grad_batches`."
            )
            raise stage.ranks.agree_on(PipelineError(message))
        with stage.fetcher.edits.by_stage():
            for callback in callbacks if stage.weights.is_spread else ():
                _share_originals(callback, stage)
            stage.weights.give_up_plan(stage.optimizers())
            steps.plan_anew()
        method(*args, **kwargs)

    def saving(hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with whole_on_rank_zero(stage):
            if stage.ranks.rank == 0:
                hook(*args, **kwargs)

    wrappers = {"apply_pruning": pruning, "make_pruning_permanent": pruning, "on_save_checkpoint": saving}
    return [
        (callback, name, functools.partial(wrap, getattr(callback, name)))
        for callback in callbacks
        for name, wrap in wrappers.items()
    ]


def _share_originals(callback: ModelPruning, stage: Stage) -> None:
    """A reset on the CPU makes a weight share its original's memory, so its holder has changed that too."""
    weights, names = stage.weights, {id(tensor): name for name, tensor in stage.weights.tensors()}
    for parameter, original in lightning_internals.lottery_originals(callback):
        holders = weights.holders_of(names[id(parameter)])
        for target in (each for each in range(stage.ranks.stages) if each not in holders):
            if (values := weights.pass_on(original.data, holders[0], target)) is not None:
                original.data.copy_(values)
