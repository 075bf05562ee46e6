"""Make sure that all ranks have a batch, or none has, before any of them starts on it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_pp.errors import PipelineError
from lightning_pp.plugin import private
from lightning_pp.runtime.failures import Failure
from lightning_pp.runtime.ranks import Ranks


class _Fetched(NamedTuple):
    what: str
    done: bool
    epoch_length: float | None
    failure: Failure | None


class AgreeingFetcher(private.DataFetcher):
    def __init__(self, trainer: Trainer, ranks: Ranks, on_agreed_failure: Callable[[Exception], None]) -> None:
        super().__init__()
        self._trainer, self._ranks, self._on_agreed_failure = trainer, ranks, on_agreed_failure
        self._error_at_start: Exception | None = None

    @override
    def __iter__(self) -> Self:
        """This reads a stream's first batch, but is not called on all ranks alike, so its error must wait."""
        self._error_at_start = None
        try:
            super().__iter__()
        except Exception as error:
            self._error_at_start = error
        return self

    @override
    def __next__(self) -> Any:
        ranks, item, error, failure = self._ranks, None, None, None
        try:
            if self._error_at_start is not None:
                raise self._error_at_start
            item = super().__next__()
        except StopIteration:
            pass
        except Exception as caught:
            error, failure = caught, Failure.of(caught, "while loading a batch", ranks.rank)
        # The training loop counts batches itself, and leaves without asking for one more.
        length = self._trainer.num_training_batches if self._trainer.training else None
        everyone = ranks.exchange(_Fetched(_describe(item), self.done, length, failure))
        if first := failure or next((other.failure for other in everyone if other.failure), None):
            self._fail(first.as_error(error))
        for rank, other in enumerate(everyone):
            if other.epoch_length != everyone[0].epoch_length:
                self._out_of_step(rank, *(f"an epoch of {one.epoch_length} batches" for one in (everyone[0], other)))
            if other.what != everyone[0].what:
                self._out_of_step(rank, everyone[0].what, other.what)
        # A loader that ends early does no harm if one of the Trainer's limits ends the others there too.
        self.done = all(other.done for other in everyone)
        if item is None:
            raise StopIteration
        return item

    def _out_of_step(self, rank: int, first: str, other: str) -> None:
        self._fail(
            PipelineError(
                f"The loaders are out of step: rank 0 (replica 0) got {first}, and rank {rank} "
                f"(replica {rank % self._ranks.replicas}) got {other}. Give every rank the same number of "
                "batches, with `AlignedDataModule` or the Trainer's `limit_*_batches`."
            )
        )

    def _fail(self, error: Exception) -> None:
        self._on_agreed_failure(error)
        raise error


def _describe(item: Any) -> str:
    if item is None:
        return "the end of the data"
    batch, _, loader = item
    return ("None" if batch is None else "a batch") + (f" from loader {loader}" if loader else "")
