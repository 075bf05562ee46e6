"""Adapt the Lightning callbacks that walk the whole model, or that rely on the world size, to a pipeline."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    BasePredictionWriter,
    StochasticWeightAveraging,
    ThroughputMonitor,
    WeightAveraging,
)
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pp._compat import lightning_internals
from lightning_pp._compat.patching import Patch, patched
from lightning_pp.placeholders.tensors import Placeholder
from lightning_pp.runtime.stage import Stage
from lightning_pp.trainer.checkpointing import whole_on_rank_zero

_AVERAGING_HOOKS = (
    *("on_train_epoch_start", "on_train_batch_end", "on_train_epoch_end", "on_train_end"),
    *("on_validation_epoch_start", "on_validation_epoch_end"),
)


@contextlib.contextmanager
def callbacks_adapted(trainer: Trainer, stage: Stage) -> Iterator[None]:
    ranks, callbacks = stage.ranks, trainer.callbacks  # type: ignore[attr-defined]
    devices = ranks.size // ranks.replicas  # of a replica
    heads = ranks.of_heads(range(ranks.size))
    with contextlib.ExitStack() as stack:
        for callback in callbacks:
            if isinstance(callback, (WeightAveraging, StochasticWeightAveraging)):
                stack.enter_context(patched(_averaging_by_stage(callback, trainer, stage)))
            elif isinstance(callback, BaseFinetuning):
                stack.enter_context(patched([(BaseFinetuning, "filter_on_optimizer", staticmethod(_not_yet_in))]))
            elif isinstance(callback, ThroughputMonitor):
                for throughput in lightning_internals.throughputs_of(callback):
                    if throughput.world_size == ranks.size:  # so its "device" is a replica
                        throughput.world_size = ranks.replicas
                        throughput.available_flops = (throughput.available_flops or 0) * devices or None
            elif isinstance(callback, BasePredictionWriter) and trainer.predicting and devices > 1:
                rank_zero_warn(
                    f"{type(callback).__name__} is called on all {devices} ranks of a replica, with the same "
                    f"predictions. To write each once, write only where `trainer.global_rank` is in {heads}."
                )
        yield


def _averaging_by_stage(callback: Any, trainer: Trainer, stage: Stage) -> list[Patch]:
    """Return patches that shard the averaged model like the model, so that each stage updates its own part."""
    holder, average = lightning_internals.average_of(callback, stage.ranks.device)
    if average is None:
        return []
    stage.weights.copies.append(average)
    models = dict.fromkeys([trainer.lightning_module, average, holder])

    def on_own_part(hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        stage.fetcher.return_all()
        walks = [(model, name, getattr(model, name)) for model in models for name in ("parameters", "buffers")]
        present = [(model, name, functools.partial(_present, walk)) for model, name, walk in walks]
        with patched(present), stage.fetcher.edits.by_stage():
            hook(*args, **kwargs)

    def on_the_whole(hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with whole_on_rank_zero(stage):
            return hook(*args, **kwargs)

    saving = "on_save_checkpoint" if isinstance(callback, WeightAveraging) else "state_dict"
    wrappers = {**dict.fromkeys(_AVERAGING_HOOKS, on_own_part), saving: on_the_whole}
    return [(callback, name, functools.partial(wrap, getattr(callback, name))) for name, wrap in wrappers.items()]


def _present(walk: Callable[..., Iterable[Tensor]], *args: Any, **kwargs: Any) -> Iterator[Tensor]:
    return (tensor for tensor in walk(*args, **kwargs) if not isinstance(tensor, Placeholder))


def _not_yet_in(optimizer: Optimizer, params: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    """Find the parameters that the optimizer lacks by identity. BaseFinetuning compares values, which a stage lacks."""
    known, given = {id(p) for group in optimizer.param_groups for p in group["params"]}, list(params)
    new = [parameter for parameter in given if id(parameter) not in known]
    if len(new) < len(given):
        rank_zero_warn("Some parameters to unfreeze are in the optimizer already, and stay in their groups.")
    return new
