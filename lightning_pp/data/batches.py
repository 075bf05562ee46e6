"""Read and collate one replica's batches. This is the part that runs in the loader's workers."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset, IterableDataset

from lightning_pp.data.order import Share
from lightning_pp.microbatch.splitting import emptied
from lightning_pp.utilities.rng_state import RngState, derive_seed

_STREAMS = RngState(torch.device("cpu"))


class Position(NamedTuple):
    """Identifies a global batch."""

    epoch: int
    batch: int


class Loaded(NamedTuple):
    data: Any
    repeats: int  # samples of padding, on all replicas


@dataclass(frozen=True)
class Feed:
    """Holds everything that decides a dataset's batches."""

    name: str
    dataset: Any
    share: Share
    collate: Callable[[list[Any]], Any]
    seed: int
    shuffle: bool
    drop_last: bool

    def seed_generators(self, *place: int | str) -> None:
        _STREAMS.seed(derive_seed(self.seed, self.name, *place))

    def assemble(self, position: Position, samples: int, sample: Callable[[int], Any]) -> Loaded:
        """Collate this replica's share of a global batch whose samples are `sample(0)` to `sample(samples - 1)`."""
        own = self.share.positions(samples)
        with _STREAMS.preserved():
            items = [sample(index) for index in own or [0]]
            self.seed_generators("collate", *position, self.share.replica)
            data = self.collate(items)
        return Loaded(data if own else emptied(data), self.share.repeats(samples))

    def check_enough(self, samples: int) -> None:
        if samples == 0:
            raise ValueError(
                f"The `{self.name}` dataset is empty. Check its source and filters. An iterable dataset must start "
                "again each time it is iterated."
            )
        if self.drop_last and samples < self.share.global_batch_size:
            raise ValueError(
                f"The `{self.name}` dataset has {samples} samples, so `drop_last=True` leaves no global batch of "
                f"{self.share.global_batch_size}. Turn `drop_last` off, or lower `global_batch_size`."
            )


class IndexSampler:
    """Samples a map-style dataset. Its keys carry the epoch, so persistent workers need not be told of a new one."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self.start = Position(0, 0)

    def __iter__(self) -> Iterator[tuple[Position, list[int]]]:
        feed, (epoch, first) = self._feed, self.start
        samples, size = len(feed.dataset), feed.share.global_batch_size
        # Shuffle as DistributedSampler does, so that a run under stock DDP has the same global batches.
        generator = torch.Generator().manual_seed(feed.seed + epoch)
        shuffled = torch.randperm(samples, generator=generator, device="cpu") if feed.shuffle else None
        for batch in range(first, count_batches(feed)):
            span = slice(batch * size, (batch + 1) * size)
            yield Position(epoch, batch), list(range(samples)[span]) if shuffled is None else shuffled[span].tolist()


class IndexedBatches(Dataset[Loaded]):
    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def __getitem__(self, key: tuple[Position, list[int]]) -> Loaded:
        feed, (position, indices) = self._feed, key

        def sample(place: int) -> Any:
            feed.seed_generators(position.epoch, indices[place])
            return feed.dataset[indices[place]]

        return feed.assemble(position, len(indices), sample)


class StreamedBatches(IterableDataset[Loaded]):
    """An iterable dataset has no random access, so each replica reads all of it and keeps its share."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self.start = Position(0, 0)

    def __iter__(self) -> Iterator[Loaded]:
        feed, (epoch, first) = self._feed, self.start
        stream, size = self._samples(epoch), feed.share.global_batch_size
        for batch in itertools.count():
            with _STREAMS.preserved():
                samples = list(itertools.islice(stream, size))
            if batch == 0:
                feed.check_enough(len(samples))
            if len(samples) < (size if feed.drop_last else 1):
                return
            if batch >= first:
                yield feed.assemble(Position(epoch, batch), len(samples), samples.__getitem__)

    def _samples(self, epoch: int) -> Iterator[Any]:
        feed = self._feed
        feed.seed_generators(epoch, 0)
        if feed.name == "train" and hasattr(feed.dataset, "set_epoch"):
            feed.dataset.set_epoch(epoch)
        for following, sample in enumerate(feed.dataset, 1):
            yield sample
            feed.seed_generators(epoch, following)


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or (
        isinstance(dataset, Iterable) and not hasattr(dataset, "__getitem__")
    )


def count_batches(feed: Feed) -> int:
    full, rest = divmod(len(feed.dataset), feed.share.global_batch_size)
    return full + bool(rest and not feed.drop_last)


def known_length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):  # a chain of streams has a `__len__` that raises
        return None
