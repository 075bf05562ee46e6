"""`AlignedDataModule` checks its options, and builds loaders for the layout of the Trainer's strategy."""

from collections.abc import Callable, Sized
from typing import Any

import torch.distributed as dist
from lightning.pytorch import LightningDataModule
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import DataLoader, Dataset, default_collate
from typing_extensions import override

from lightning_pp.data.batches import Feed, is_stream, known_length
from lightning_pp.data.cursor import Cursor
from lightning_pp.data.loader import Loader, TrainingLoader
from lightning_pp.data.order import SPLITS, Share
from lightning_pp.errors import nearest, require_whole_number


class AlignedDataModule(LightningDataModule):
    """Load the same global batches on any layout, with seeded augmentation and exact resumption.

    The datasets are kept as the attributes ``train``, ``val``, ``test`` and ``predict``, which a subclass may set in
    ``setup`` instead.

    Args:
        train: A map-style or iterable dataset.
        val: A dataset, or a list of them.
        test: A dataset, or a list of them.
        predict: A dataset, or a list of them.
        global_batch_size: Samples in one batch over all replicas. Gradient accumulation multiplies it.
        micro_batch_size: Samples in a micro-batch.
        split: How a global batch is dealt to the replicas: ``"block"``, ``"strided"`` or ``"contiguous"``.
        shuffle: Whether a map-style training set gets a new order in each epoch.
        seed: Decides that order, and the random numbers that the datasets and ``collate_fn`` draw.
        drop_last: Whether training leaves out a last partial global batch.
        collate_fn: Makes a replica's batch from a list of samples. By default torch's ``default_collate``.
        num_workers: As in ``DataLoader``. An iterable dataset uses at most one.
        pin_memory: As in ``DataLoader``.
        persistent_workers: As in ``DataLoader``. An iterable dataset starts its worker anew for each epoch.
        prefetch_factor: As in ``DataLoader``.
        timeout: As in ``DataLoader``.
        worker_init_fn: As in ``DataLoader``.
        multiprocessing_context: How workers are started: ``"fork"``, ``"spawn"`` or ``"forkserver"``.

    """

    def __init__(
        self,
        train: Dataset | None = None,
        val: Dataset | list[Dataset] | None = None,
        test: Dataset | list[Dataset] | None = None,
        predict: Dataset | list[Dataset] | None = None,
        *,
        global_batch_size: int,
        micro_batch_size: int,
        split: str = "block",
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        persistent_workers: bool = False,
        prefetch_factor: int | None = None,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: str | None = None,
    ) -> None:
        super().__init__()
        require_whole_number("global_batch_size", global_batch_size, 1)
        require_whole_number("micro_batch_size", micro_batch_size, 1)
        require_whole_number("seed", seed, 0)
        require_whole_number("num_workers", num_workers, 0)
        if split not in SPLITS:
            raise ValueError(
                f"There is no split {split!r}.{nearest(str(split).lower(), SPLITS)} Choose one of "
                f"{', '.join(map(repr, SPLITS))}."
            )
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"`collate_fn` must be a function of a list of samples, not {collate_fn!r}.")
        Share(global_batch_size, micro_batch_size, split)  # sizes that no layout can divide are refused at once
        self.train, self.val, self.test, self.predict = train, val, test, predict
        self.global_batch_size, self.micro_batch_size, self.split = global_batch_size, micro_batch_size, split
        self.shuffle, self.seed, self.drop_last, self.collate_fn = shuffle, seed, drop_last, collate_fn
        self._loader_options = {
            "num_workers": num_workers,
            "pin_memory": pin_memory,
            "persistent_workers": persistent_workers,
            "prefetch_factor": prefetch_factor,
            "timeout": timeout,
            "worker_init_fn": worker_init_fn,
            "multiprocessing_context": multiprocessing_context,
        }
        self._cursor = Cursor()

    @override
    def train_dataloader(self) -> TrainingLoader:
        if _is_several(self.train):
            raise TypeError("`train` must be one dataset. Join several with `ConcatDataset` or `ChainDataset`.")
        return TrainingLoader(self._feed("train", self.train), self._loader_options, self, self._cursor)

    @property
    @override
    def val_dataloader(self) -> Callable[[], Any]:  # type: ignore[override]
        # Lightning takes an overridden hook to mean that there is validation data, and warns if there is no step.
        may_come_later = type(self).setup is not LightningDataModule.setup
        if self.val is None and self._fitting and not may_come_later:
            return super().val_dataloader
        return self._val_dataloader

    def _val_dataloader(self) -> Loader | list[Loader]:
        return [] if self.val is None and self._fitting else self._evaluation_loaders("val", self.val)

    @override
    def test_dataloader(self) -> Loader | list[Loader]:
        return self._evaluation_loaders("test", self.test)

    @override
    def predict_dataloader(self) -> Loader | list[Loader]:
        return self._evaluation_loaders("predict", self.predict)

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._cursor.save(self.trainer, self._order_settings())

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is None or self._fitting:
            self._cursor.restore(self.trainer, self._order_settings(), state_dict)

    @property
    def _fitting(self) -> bool:
        return self.trainer is not None and self.trainer.state.fn is TrainerFn.FITTING

    def _order_settings(self) -> dict[str, Any]:
        return {
            "global_batch_size": self.global_batch_size,
            "seed": self.seed,
            "shuffle": bool(self.shuffle),
            "samples": known_length(self.train),
        }

    def _evaluation_loaders(self, name: str, given: Any) -> Loader | list[Loader]:
        if _is_several(given):
            return [Loader(self._feed(name, dataset), self._loader_options) for dataset in given]
        return Loader(self._feed(name, given), self._loader_options)

    def _feed(self, name: str, dataset: Any) -> Feed:
        _check_dataset(name, dataset)
        training, overfits = name == "train", getattr(self.trainer, "overfit_batches", 0) > 0
        return Feed(
            name,
            dataset,
            self._share(),
            self.collate_fn or default_collate,
            self.seed,
            shuffle=training and self.shuffle and not overfits,
            drop_last=training and self.drop_last,
        )

    def _share(self) -> Share:
        if self.trainer is None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            rank_zero_warn(
                "This AlignedDataModule has no Trainer, so its loader gives every rank the whole global batch. Pass "
                "the data module itself, as in `trainer.fit(model, datamodule=data)`."
            )
        strategy = self.trainer and self.trainer.strategy
        place = getattr(strategy, "distributed_sampler_kwargs", None) or {"num_replicas": 1, "rank": 0}
        pads = not getattr(strategy, "takes_empty_batches", False)
        return Share(
            self.global_batch_size, self.micro_batch_size, self.split, place["num_replicas"], place["rank"], pads
        )


def _is_several(given: Any) -> bool:
    """Return whether `given` is a list of datasets. A list of samples is itself a dataset."""
    return isinstance(given, (list, tuple)) and bool(given) and isinstance(given[0], (Dataset, DataLoader))


def _check_dataset(name: str, dataset: Any) -> None:
    if dataset is None:
        raise ValueError(f"There is no `{name}` dataset. Give one with `AlignedDataModule({name}=...)`.")
    if isinstance(dataset, DataLoader):
        raise TypeError(f"`{name}` is a DataLoader. Give its dataset: AlignedDataModule builds the loader itself.")
    indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if isinstance(dataset, (str, bytes)) or not (indexed or is_stream(dataset)):
        raise TypeError(
            f"`{name}` is a {type(dataset).__name__}, not a dataset. Give an object with `__getitem__` and `__len__`, "
            "or one with `__iter__`."
        )
