"""`AlignedDataModule` gives these loaders to Lightning.

They wrap a DataLoader and are not one. Lightning rebuilds a DataLoader around a sampler of its own, for several
replicas, for prediction and for `overfit_batches`, and leaves any other iterable alone.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import DataLoader

from lightning_pp._compat import loader_internals
from lightning_pp.data.batches import (
    Feed,
    IndexedBatches,
    IndexSampler,
    Loaded,
    Position,
    StreamedBatches,
    count_batches,
    is_stream,
    known_length,
)
from lightning_pp.data.cursor import Cursor


class Loader(loader_internals.OwnsWorkers):
    """Yields one replica's batches, the same ones on every iteration."""

    def __init__(self, feed: Feed, options: Mapping[str, Any]) -> None:
        self.dataset, self._feed = feed.dataset, feed
        # Without a generator of its own, a DataLoader draws its workers' seed from the global one.
        options = {**options, "batch_size": None, "collate_fn": _unchanged, "generator": torch.Generator()}
        self._source: StreamedBatches | IndexSampler
        if is_stream(self.dataset):
            # Several workers would each repeat the stream, or shard it in an order that depends on their number.
            options.update(num_workers=min(options["num_workers"], 1), persistent_workers=False)
            self._source = StreamedBatches(feed)
            self._inner = DataLoader(self._source, **options)
        else:
            self._source = IndexSampler(feed)
            self._inner = DataLoader(IndexedBatches(feed), sampler=self._source, **options)
            if feed.name == "predict":
                own = [[indices[p] for p in feed.share.positions(len(indices))] for _, indices in self._source]
                self.batch_sampler = loader_internals.SeenIndices(own)
        if (samples := known_length(self.dataset)) is not None:
            feed.check_enough(samples)

    def __len__(self) -> int:
        """Raises TypeError for a stream of unknown length, as a DataLoader does."""
        return count_batches(self._feed)

    def __iter__(self) -> Iterator[Any]:
        return self._from(Position(0, 0))

    def _from(self, start: Position) -> Iterator[Any]:
        feed, self._source.start = self._feed, start
        for data, repeats in self._inner:
            if repeats:
                way_round = "Set `drop_last=True`" if feed.name == "train" else "Use one device"
                rank_zero_warn(
                    f"The last `{feed.name}` batch is padded with {repeats} of its own samples, which count twice: "
                    f"this strategy needs equal batches on all {feed.share.replicas} replicas. {way_round}, or "
                    "`strategy='pp_align'`, which needs no padding."
                )
            yield data


class TrainingLoader(Loader):
    """Each iteration yields the next epoch, or the rest of a resumed one."""

    def __init__(self, feed: Feed, options: Mapping[str, Any], owner: LightningDataModule, cursor: Cursor) -> None:
        super().__init__(feed, options)
        self._owner, self._cursor = owner, cursor

    def __iter__(self) -> Iterator[Any]:
        # As a generator, this looks at the Trainer only at the first fetch. Lightning calls `iter` earlier, and twice.
        trainer, cursor = self._owner.trainer, self._cursor
        start = cursor.begin(trainer)
        if start is None:
            return
        for data in self._from(start):
            cursor.hand_out(trainer)
            yield data
        cursor.finish(trainer)

    # Lightning warns of a mid-epoch resume unless the loader itself has these two.
    def state_dict(self) -> dict[str, Any]:
        return self._owner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._owner.load_state_dict(state_dict)


def _unchanged(loaded: Loaded) -> Loaded:
    return loaded
