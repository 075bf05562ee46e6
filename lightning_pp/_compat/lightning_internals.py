"""These are the private names of Lightning's and torchmetrics' that the package relies on. Tests watch each."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import _is_local_file_protocol
from lightning.fabric.utilities.imports import _IS_INTERACTIVE
from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops import evaluation_loop, fit_loop, prediction_loop
from lightning.pytorch.loops.fetchers import _DataFetcherWrapper, _DataLoaderIterDataFetcher, _PrefetchDataFetcher
from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult, _AutomaticOptimization
from lightning.pytorch.loops.utilities import _select_data_fetcher
from lightning.pytorch.strategies.launchers import multiprocessing
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.data import _extract_batch_size
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_pp._compat.patching import Patch, patched

__all__ = ["Closure", "ClosureResult"]

AutomaticOptimization = _AutomaticOptimization
DataFetcher = _PrefetchDataFetcher
IteratorFetcher = _DataLoaderIterDataFetcher
BatchIterator = _DataFetcherWrapper
optimizers_to_device = _optimizers_to_device
call_strategy_hook = call._call_strategy_hook
is_local_path = _is_local_file_protocol
IS_INTERACTIVE = _IS_INTERACTIVE
CACHED_RESULT = "_computed"  # where a metric keeps what `compute` has returned
_OUR_HOOK = "lightning_pp"  # what our own logged values are filed under, so that they never collide with the user's


def call_hook(trainer: Trainer, name: str, *args: Any) -> None:
    call._call_callback_hooks(trainer, name, *args)
    call._call_lightning_module_hook(trainer, name, *args)


def closes_window(trainer: Trainer) -> bool:
    return not trainer.fit_loop._should_accumulate()


def skips_backward(trainer: Trainer) -> bool:
    """`StochasticWeightAveraging` sets this for its last epoch, which only takes batch norm's statistics."""
    return trainer.fit_loop._skip_backward


def position(trainer: Trainer, later: int = 0, is_last: bool | None = None) -> Any:
    """Return the training loop's counters as they will be `later` batches from now."""
    progress = copy.copy(trainer.fit_loop.epoch_loop.batch_progress)
    progress.total, progress.current = copy.copy(progress.total), copy.copy(progress.current)
    progress.increment_by(later, progress.is_last_batch if is_last is None else is_last)
    return progress


def at_position(trainer: Trainer, progress: Any) -> AbstractContextManager[None]:
    return patched([(trainer.fit_loop.epoch_loop, "batch_progress", progress)])


def training_fetcher(trainer: Trainer) -> Any:
    return trainer.fit_loop._data_fetcher


def training_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def current_batch(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop._results.batch


def _is_validation_timed(trainer: Trainer) -> bool:
    return vars(trainer)["_val_check_time_interval"] is not None


def pauses_after_batch(trainer: Trainer) -> bool:
    """Return whether validation or the end of the run is known to follow. A timed validation is not."""
    loop = trainer.fit_loop.epoch_loop
    if trainer.should_stop and trainer.fit_loop._can_stop_early:
        return True
    return not _is_validation_timed(trainer) and loop._should_check_val_fx(training_fetcher(trainer))


def timed_validation_waits(trainer: Trainer, must_wait: Callable[[], bool]) -> list[Patch]:
    loop = trainer.fit_loop.epoch_loop
    is_due = loop._should_check_val_fx

    def later(fetcher: Any) -> bool:
        return is_due(fetcher) and (not must_wait() or pauses_after_batch(trainer))

    return [(loop, "_should_check_val_fx", later)] * _is_validation_timed(trainer)


def transferred(trainer: Trainer, batch: Any, progress: Any) -> Any:
    """Do to a training batch what the loop does before `on_train_batch_start`. `progress` is that of its step."""
    before = copy.deepcopy(progress)
    for tracker in (before.total, before.current):
        tracker.ready, tracker.started = tracker.ready - 1, tracker.started - 1
    with at_position(trainer, before):
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)


def skip_next_transfer(trainer: Trainer) -> None:
    """Let the loop's next batch through as it is, since it has been `transferred`."""
    stack = contextlib.ExitStack()

    def unchanged(batch: Any, **kwargs: Any) -> Any:
        return batch

    def last(batch: Any, **kwargs: Any) -> Any:
        stack.close()
        return batch

    patches: list[Patch] = [
        (trainer.precision_plugin, "convert_input", unchanged),
        (trainer.lightning_module, "_on_before_batch_transfer", unchanged),
        (trainer.strategy, "batch_to_device", last),
    ]
    stack.enter_context(patched(patches))


def loader_states(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else copy.deepcopy(combined._state_dicts())


def saving_loader_states(trainer: Trainer, choose: Callable[[list[Any]], list[Any]]) -> Patch:
    stock = trainer.fit_loop.on_save_checkpoint

    def save() -> dict[str, Any]:
        state = stock()
        chosen = choose(state.get("combined_loader", []))
        return {**state, "combined_loader": chosen} if chosen else state

    return trainer.fit_loop, "on_save_checkpoint", save


def batch_size_of(batch: Any) -> int | None:
    """Return the weight that `self.log` would give a value, without its warning about an ambiguous batch."""
    with contextlib.suppress(RecursionError):
        return next(filter(None, _extract_batch_size(batch)), None)
    return None


def logs_this_batch(trainer: Trainer) -> bool:
    return closes_window(trainer) and trainer._logger_connector.should_update_logs


def write_to_loggers(trainer: Trainer, values: dict[str, float]) -> int:
    """Return the step under which they were written."""
    trainer._logger_connector.log_metrics(values)  # type: ignore[arg-type]
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def log_unless_user_does(trainer: Trainer, name: str, value: Tensor, weight: float, on_step: bool) -> None:
    results = trainer._results
    if results is None or trainer.barebones:
        return
    same_name = {
        key: logged.meta.fx.startswith(_OUR_HOOK) for key, logged in results.items() if logged.meta.name == name
    }
    if all(same_name.values()):
        results.log(_OUR_HOOK, name, value, on_step=on_step, on_epoch=not on_step, batch_size=weight, sync_dist=True)  # type: ignore[arg-type]
        return
    for key in (key for key, ours in same_name.items() if ours):
        del results[key]


def withdraw_our_step_values(trainer: Trainer) -> None:
    """Lightning would write a key's last value again at a step that lacks it. Logging the key brings it back."""
    for logged in (trainer._results or {}).values():
        if logged.meta.fx == _OUR_HOOK:
            logged.has_reset = True


def set_step_value(metric: Metric, value: Any) -> None:
    """Set what `self.log(name, metric, on_step=True)` shows."""
    metric._forward_cache = value


def make_local(metric: Metric) -> None:
    metric.sync_on_compute = metric._to_sync = False


@contextlib.contextmanager
def trainer_adjusted(trainer: Trainer, replicas: int, make_fetcher: Callable[[bool], Any]) -> Iterator[None]:
    """`make_fetcher` is told whether the step takes `dataloader_iter`."""

    def select(asking: Trainer, stage: Any) -> Any:
        stock = _select_data_fetcher(asking, stage)
        return make_fetcher(isinstance(stock, IteratorFetcher)) if asking is trainer else stock

    # Replay finds in-place writes by version counters, which inference tensors do not have.
    changes: list[Patch] = [
        (loop, "inference_mode", False) for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop)
    ]
    changes += [(module, "_select_data_fetcher", select) for module in (fit_loop, evaluation_loop, prediction_loop)]
    if _is_validation_timed(trainer):  # each rank would go by its own clock
        loop = trainer.fit_loop.epoch_loop
        is_due = loop._should_check_val_fx
        changes.append((loop, "_should_check_val_fx", lambda fetcher: trainer.strategy.broadcast(is_due(fetcher))))
    if replicas == 1:  # the injected sampler would shuffle, whatever the user's loader says
        changes.append((trainer._accelerator_connector, "use_distributed_sampler", False))
    with patched(changes):
        yield


def hooks_wrapped(trainer: Trainer, around: Callable[[str, Callable[[], Any]], Any]) -> AbstractContextManager[None]:
    """`around(name, call)` makes the calls of all callbacks' hooks of that name, or of the module's."""

    def wrapped(stock: Callable[..., Any], asking: Trainer, name: str, /, *args: Any, **kwargs: Any) -> Any:
        hook = functools.partial(stock, asking, name, *args, **kwargs)
        return around(name, hook) if asking is trainer else hook()

    names = ("_call_callback_hooks", "_call_lightning_module_hook", "_call_lightning_datamodule_hook")
    return patched([(call, name, functools.partial(wrapped, getattr(call, name))) for name in names])


def resuming_from(trainer: Trainer, choose: Callable[[Any], Any]) -> Patch:
    connector = trainer._checkpoint_connector
    stock = connector.resume_start
    return connector, "resume_start", lambda path=None, **kwargs: stock(choose(path), **kwargs)


def checkpoint_folders(trainer: Trainer) -> list[Any]:
    """Return the folders in which `ckpt_path="last"` looks. The callbacks themselves settle that only later."""
    savers: list[Any] = [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]
    return [saver._ModelCheckpoint__resolve_ckpt_dir(trainer) for saver in savers]


def loop_wrapped(trainer: Trainer, around: Callable[[Callable[[], Any]], Any]) -> Patch:
    return trainer, "_run_stage", functools.partial(around, trainer._run_stage)


def signals_redirected(trainer: Trainer, handler: Callable[[int, Any], None]) -> list[Patch]:
    """This also spares the broadcast by which Lightning looks for SIGTERM before each batch."""
    return [
        (trainer._signal_connector, "_sigterm_notifier_fn", handler),
        (trainer._signal_connector, "_slurm_sigusr_handler_fn", handler),
        (trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None),
    ]


def requeue_handler(trainer: Trainer) -> Callable[[int, Any], None]:
    return trainer._signal_connector._slurm_sigusr_handler_fn


def set_received_sigterm(trainer: Trainer) -> None:
    trainer._signal_connector.received_sigterm = True


def average_of(callback: Any, device: torch.device) -> tuple[Any, nn.Module | None]:
    """Return the module that an averaging callback keeps, and the copy of the LightningModule in it."""
    kept = callback._average_model
    if isinstance(kept, LightningModule):
        return kept, kept.to(callback._device or device)  # SWA would move it later, when it has placeholders
    return kept, None if kept is None else kept.module


def lottery_originals(pruning: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each parameter that a `ModelPruning` resets, with the tensor that it is reset to."""
    for layer in (pruning._original_layers or {}).values():
        for index, name in layer["names"]:
            module = pruning._parameters_to_prune[index][0]
            yield getattr(module, f"{name}_orig", getattr(module, name)), getattr(layer["data"], name)


def throughputs_of(monitor: Any) -> Iterable[Any]:
    return monitor._throughputs.values()


def trainer_of(module: LightningModule) -> Trainer | None:
    return module._trainer


def layer_sync_of(strategy: Any) -> Any:
    return strategy._layer_sync


def has_batch_norm_in_training(module: LightningModule) -> bool:
    return any(isinstance(inner, nn.modules.batchnorm._BatchNorm) and inner.training for inner in module.modules())


def forking_without_cuda() -> AbstractContextManager[None]:
    """Lightning refuses to fork from a fork of a process that has so much as asked for CUDA, even to run on CPUs."""
    return patched([(multiprocessing, "_check_bad_cuda_fork", lambda: None)])


def is_compiled_whole(module: LightningModule) -> bool:
    return module._compiler_ctx is not None


def evaluation_position(trainer: Trainer) -> tuple[int, int]:
    """Return the indices of the current batch and of its loader."""
    if trainer.predicting:
        fetcher: Any = trainer.predict_loop._data_fetcher
        return trainer.predict_loop.batch_progress.current.ready - 1, fetcher.iterator._iterator._iterator_idx
    results = trainer._results
    return (
        trainer._evaluation_loop.batch_progress.current.ready - 1,
        0 if results is None else results.dataloader_idx or 0,
    )


def loaders_of(trainer: Trainer) -> list[Any]:
    loops = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop
    combined = (loop._combined_loader for loop in (*loops, trainer.predict_loop))
    return [loader for each in combined if each is not None for loader in each.flattened]
