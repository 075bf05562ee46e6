"""Make sure that all ranks have a batch, or none has, before any of them starts on it.

Each rank reads its own loader. If one loader ended early or raised, the other ranks would wait for that rank in the
schedule. So the ranks compare what they fetched, and raise the same error if they disagree.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import DataLoader, IterableDataset
from typing_extensions import Self, override

from lightning_pp._compat import lightning_internals
from lightning_pp.distributed.failures import Failure
from lightning_pp.distributed.hang_report import waits_for
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.errors import PipelineError
from lightning_pp.lockstep.session import Lockstep
from lightning_pp.utilities.trees import reachable_tensors


class _Fetched(NamedTuple):
    activity: str
    what: str = ""
    loader: int | None = None
    done: bool = True
    epoch_length: float | None = None
    failure: Failure | None = None
    fingerprint: str = ""


class Ahead(NamedTuple):
    """A training batch that was read before the Trainer asked for it."""

    item: Any
    fetched: _Fetched
    loader_states: list[Any]  # from before it was read
    on_turn: Callable[[], None] = lambda: None


class AgreeingFetcher(lightning_internals.DataFetcher):
    def __init__(
        self, trainer: Trainer, ranks: Ranks, between_batches: Callable[[], None], sit_out: Callable[[int], None]
    ) -> None:
        """`sit_out(loader)` takes part in a prediction batch that only other replicas have."""
        super().__init__()
        self._trainer, self._ranks, self._between_batches, self._sit_out = trainer, ranks, between_batches, sit_out
        self._error_at_start: Exception | None = None
        self._is_first = True
        self.ahead: deque[Ahead] = deque()
        self.around_loading: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    @override
    def __iter__(self) -> Self:
        """Defer any error to `__next__`: this reads an iterable's first batch, but not all ranks call it together."""
        self._error_at_start = None
        try:
            super().__iter__()
        except Exception as error:
            self._error_at_start = error
        return self

    @override
    def __next__(self) -> Any:
        self._between_batches()
        if not self.ahead:
            return self._fetch()
        entry = self.ahead.popleft()
        _compare(self._ranks, entry.fetched, None, False)
        self.done = entry.fetched.done
        entry.on_turn()
        return entry.item

    @override
    def reset(self) -> None:
        loaders = self.combined_loader.flattened if self.ahead else ()
        if any(_reads_a_stream(loader) or hasattr(loader, "state_dict") for loader in loaders):
            rank_zero_warn(
                f"The epoch has ended {len(self.ahead)} batches before the place to which `overlap_accumulation` had "
                "read. A loader that goes on from there skips them."
            )
        self.ahead.clear()
        super().reset()

    def read_ahead(self) -> Ahead | None:
        """Read the batch after those in `ahead`, unless the data ends. Collective over the world."""
        done, states = self.done, lightning_internals.loader_states(self._trainer)
        try:
            item = self._fetch()
            length = self._trainer.num_training_batches
            return Ahead(item, _Fetched("asks for a train batch", _describe(item), item[2], self.done, length), states)
        except StopIteration:
            return None
        finally:
            self.done = done

    def _fetch(self) -> Any:
        trainer, ranks, item, error, failure = self._trainer, self._ranks, None, None, None
        try:
            if self._error_at_start is not None:
                raise self._error_at_start
            with self.around_loading():
                item = super().__next__()
        except StopIteration:
            pass
        except Exception as caught:
            error, failure = caught, Failure.of(caught, "while loading a batch", ranks.rank)
        # The training loop counts batches itself, and leaves without asking for one more.
        length = trainer.num_training_batches if trainer.training else None
        activity = f"asks for a {trainer.state.stage.value} batch" if trainer.state.stage else "asks for a batch"
        own = _Fetched(activity, _describe(item), item and item[2], self.done, length, failure)
        if self._is_first and item and any(map(_reads_a_stream, self.combined_loader.flattened)):
            own = own._replace(fingerprint=_fingerprint(item[0]))
        everyone = _compare(ranks, own, error, trainer.predicting)
        if self._is_first:
            self._is_first = False
            _warn_if_stages_differ(everyone, ranks)
        # Lightning does not pad predictions, so a replica may come to a loader's end before the others.
        while (current := min((f.loader for f in everyone if f.loader is not None), default=None)) != own.loader:
            assert current is not None
            self._sit_out(current)
            self._between_batches()
            everyone = _compare(ranks, own, None, True)
        # A loader that ends early does no harm if one of the Trainer's limits ends the others there too.
        self.done = self.done if trainer.predicting else all(other.done for other in everyone)
        if item is None:
            raise StopIteration
        return item


class AgreeingIteratorFetcher(lightning_internals.IteratorFetcher):
    """This fetcher serves a step that takes `dataloader_iter`."""

    def __init__(self, ranks: Ranks, between_batches: Callable[[], None]) -> None:
        super().__init__()
        self._ranks, self._between_batches = ranks, between_batches

    @override
    def __next__(self) -> Any:  # type: ignore[override]
        self._between_batches()
        what = "the end of the data" if self.done else "a batch"
        _compare(self._ranks, _Fetched("asks for a batch", what, epoch_length=self.length), None, False)
        return super().__next__()


class SharedIterator(lightning_internals.BatchIterator):
    """This iterator gives every stage the batches of the last stage's loader."""

    def __init__(self, own: lightning_internals.BatchIterator, lockstep: Lockstep) -> None:
        super().__init__(own.data_fetcher)
        self._lockstep = lockstep

    @override
    def __next__(self) -> Any:
        return self._lockstep.from_last_stage(super().__next__)


@waits_for("every rank to finish the run")
def agree_on_the_end(ranks: Ranks) -> None:
    _check(ranks, ranks.exchange(_Fetched("has finished")), None, False)


@waits_for("every rank to have its next batch")
def _compare(ranks: Ranks, own: _Fetched, error: Exception | None, replicas_may_differ: bool) -> list[_Fetched]:
    everyone = ranks.exchange(own)
    _check(ranks, everyone, error, replicas_may_differ)
    return everyone


def _check(ranks: Ranks, everyone: list[_Fetched], error: Exception | None, replicas_may_differ: bool) -> None:
    if first := everyone[ranks.rank].failure or next((other.failure for other in everyone if other.failure), None):
        raise ranks.agree_on(first.as_error(error))
    for rank, other in enumerate(everyone):
        if other.activity != everyone[0].activity:
            raise ranks.agree_on(
                PipelineError(
                    f"The ranks are out of step: rank 0 {everyone[0].activity}, and rank {rank} {other.activity}. A "
                    "hook that sets `trainer.should_stop` or ends an epoch must do so on every rank."
                )
            )
        reference = ranks.head_of(ranks.replica_of(rank)) if replicas_may_differ else 0
        if other.epoch_length != everyone[0].epoch_length:
            _out_of_step(ranks, {r: f"an epoch of {everyone[r].epoch_length} batches" for r in (0, rank)})
        if other.what != everyone[reference].what:
            _out_of_step(ranks, {r: everyone[r].what for r in (reference, rank)})


def _out_of_step(ranks: Ranks, got: dict[int, str]) -> NoReturn:
    both = ", and ".join(f"rank {rank} (replica {ranks.replica_of(rank)}) got {what}" for rank, what in got.items())
    raise ranks.agree_on(
        PipelineError(
            f"The loaders are out of step: {both}. Give every rank the same number of batches, with "
            "`AlignedDataModule` or the Trainer's `limit_*_batches`."
        )
    )


def _reads_a_stream(loader: Any) -> bool:
    return isinstance(loader.dataset if isinstance(loader, DataLoader) else loader, (IterableDataset, Iterator))


def _fingerprint(batch: Any) -> str:
    try:
        return repr([(tensor.shape, tensor.detach().double().sum().item()) for tensor in reachable_tensors(batch)])
    except RuntimeError:  # an exotic kind of tensor is no reason to fail
        return ""


def _warn_if_stages_differ(everyone: list[_Fetched], ranks: Ranks) -> None:
    heads = ranks.of_heads(everyone)
    if any(other.fingerprint != heads[ranks.replica_of(rank)].fingerprint for rank, other in enumerate(everyone)):
        rank_zero_warn(
            "The stages of a replica got different batches from an iterable dataset, and only the last stage's are "
            "used. That is harmless if it is random. If it is sharded by `global_rank`, data is lost: shard it by "
            "`trainer.strategy.distributed_sampler_kwargs`."
        )


def _describe(item: Any) -> str:
    if item is None:
        return "the end of the data"
    batch, _, loader = item
    return ("None" if batch is None else "a batch") + (f" from loader {loader}" if loader else "")
