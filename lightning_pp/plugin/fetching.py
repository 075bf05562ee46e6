"""Make sure that all ranks have a batch, or none has, before any of them starts on it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from typing_extensions import override

from lightning_pp.errors import PipelineError
from lightning_pp.plugin import private
from lightning_pp.runtime.failures import Failure
from lightning_pp.runtime.ranks import Ranks


class _Fetched(NamedTuple):
    what: str
    done: bool
    failure: Failure | None


class AgreeingFetcher(private.DataFetcher):
    def __init__(self, ranks: Ranks, on_agreed_failure: Callable[[Exception], None]) -> None:
        super().__init__()
        self._ranks, self._on_agreed_failure = ranks, on_agreed_failure

    @override
    def __next__(self) -> Any:
        ranks, item, error, failure = self._ranks, None, None, None
        try:
            item = super().__next__()
        except StopIteration:
            pass
        except Exception as caught:
            error, failure = caught, Failure.of(caught, "while loading a batch", ranks.rank)
        everyone = ranks.exchange(_Fetched(_describe(item), self.done, failure))
        if first := next((other.failure for other in everyone if other.failure), None):
            self._fail(first.as_error(error if first.rank == ranks.rank else None))
        for rank, other in enumerate(everyone):
            if other.what != everyone[0].what:
                self._fail(
                    PipelineError(
                        f"The loaders are out of step: rank 0 (replica 0) got {everyone[0].what}, and rank {rank} "
                        f"(replica {rank % ranks.replicas}) got {other.what}. Give every rank the same number of "
                        "batches, with `AlignedDataModule` or the Trainer's `limit_*_batches`."
                    )
                )
        # A loader that ends early does no harm if one of the Trainer's limits ends the others there too.
        self.done = all(other.done for other in everyone)
        if item is None:
            raise StopIteration
        return item

    def _fail(self, error: Exception) -> None:
        self._on_agreed_failure(error)
        raise error


def _describe(item: Any) -> str:
    if item is None:
        return "the end of the data"
    batch, _, loader = item
    return ("None" if batch is None else "a batch") + (f" from loader {loader}" if loader else "")
