"""These are the private names of Lightning's and torch's that the data module relies on. Tests watch each."""

from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader


class Progress(NamedTuple):
    """This says where the fit loop stands."""

    epoch: int = 0
    trained: int = 0  # batches, in all epochs
    in_epoch: int = 0  # batches, in the epoch that began last
    at_end: bool = False  # that epoch's last batch is trained
    resuming: bool = False
    continues: bool = False  # the resumed loop will count its next batch as part of that epoch


def progress(trainer: Trainer) -> Progress:
    # The data module is restored before the loops are, and `estimated_stepping_batches` starts the loader in between.
    loading = trainer._checkpoint_connector._loaded_checkpoint.get("loops", {}).get("fit_loop")
    loading = loading if trainer.state.fn is TrainerFn.FITTING else None
    loop = trainer.fit_loop
    epochs = (loading["epoch_progress"] if loading else loop.epoch_progress.state_dict())["current"]
    batches = loading["epoch_loop.batch_progress"] if loading else loop.epoch_loop.batch_progress.state_dict()
    current, is_last, resuming = batches["current"], batches["is_last_batch"], bool(loading) or loop.is_resuming
    restarts = epochs["ready"] != epochs["processed"] or trainer.max_steps != -1
    rolls_over = is_last and current["completed"] < current["processed"]
    return Progress(
        epoch=epochs["processed"],
        trained=batches["total"]["processed"],
        in_epoch=current["processed"],
        at_end=is_last and current["ready"] == current["processed"],
        resuming=resuming,
        continues=resuming and restarts and current["processed"] > 0 and not rolls_over,
    )


def count_epoch_as_begun(trainer: Trainer) -> None:
    """Put Lightning's counters right after a resume from the end of an epoch's last batch.

    It goes on to the next epoch without counting it as begun. From then on it would take every checkpoint from the
    middle of an epoch for one from the end. If the loader has no length, `batch_idx` would not start at 0 either.
    """
    loop: Any = trainer.fit_loop
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    uncounted = loop.restarted_mid_epoch and epochs.current.ready == epochs.current.processed
    if uncounted and batches.current.completed == batches.current.processed and loop._data_fetcher is not None:
        epochs.increment_ready()
        epochs.increment_started()
        batches.reset_on_run()
        loop._data_fetcher.fetched = 0


class SeenIndices(_IndexBatchSamplerWrapper):
    """As a loader's `batch_sampler`, this is where `BasePredictionWriter` gets its `batch_indices`."""

    def __init__(self, indices: list[list[int]]) -> None:
        super().__init__(_Batches(indices))  # type: ignore[arg-type]
        self.seen_batch_indices = indices


class _Batches(list[list[int]]):
    """The wrapper copies the `__dict__` of what it wraps, and a plain list has none."""


class OwnsWorkers:
    """This mixin lets Lightning end persistent workers at teardown, as it does a DataLoader's."""

    _inner: DataLoader[Any]

    @property
    def _iterator(self) -> Any:
        return self._inner._iterator

    @_iterator.setter
    def _iterator(self, value: Any) -> None:
        self._inner._iterator = value
