"""Let a rank fetch another rank's weights, although the others do not know that it needs them.

The other ranks may be heading for any exchange, which is an all-gather of small objects. So the rank sends a
`FetchRequest` as its object. The others serve it, and repeat their exchange until no request is left.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lightning_pp.distributed.hang_report import waits_for


class FetchRequest(NamedTuple):
    """A rank sends this in an exchange to ask for the weights at `indices`. An empty request waits for all others.

    The rank with the least `progress` through its hook goes first, whether to fetch or, with no indices, to edit.
    """

    indices: tuple[int, ...] = ()
    progress: float = math.inf
    note: Any = None  # for the others to read


class FetchRequests:
    def __init__(self, rank: int, all_gather: Callable[[Any], list[Any]]) -> None:
        self.hand_over: Callable[[dict[int, FetchRequest]], None] | None = None
        self.horizon: float = 0  # the progress at which the other stages wait until the next exchange
        self.are_allowed = False
        self._may_be_pending = False
        self._rank, self._all_gather = rank, all_gather

    def exchange(self, item: Any) -> list[Any]:
        """Return every rank's item. A rank that sends a `FetchRequest` is served first, and then awaited again."""
        self.horizon = 0
        while True:
            everyone = self._all_gather(item)
            fetch_requests = {rank: other for rank, other in enumerate(everyone) if type(other) is FetchRequest}
            busy = {
                rank: request
                for rank, request in fetch_requests.items()
                if request.indices or request.progress < math.inf
            }
            least = min((request.progress for request in busy.values()), default=0)
            least_far = {rank: request for rank, request in busy.items() if request.progress == least}
            if borrowers := {rank: request for rank, request in least_far.items() if request.indices}:
                assert self.hand_over is not None
                self.hand_over(borrowers)
            elif not busy:
                self._may_be_pending = self.are_allowed
            if (
                (self._rank in (borrowers or least_far) or not busy)
                if type(item) is FetchRequest
                else not fetch_requests
            ):
                return everyone

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Enter this around code that may fetch. Until the next exchange after it, collectives must `settle` first."""
        self.are_allowed = self._may_be_pending = True
        try:
            yield
        finally:
            self.are_allowed = False

    def settle(self) -> None:
        if self._may_be_pending:
            self.serve()

    @waits_for("every rank to be done with the model's weights")
    def serve(self, note: Any = None) -> list[Any]:
        return self.exchange(FetchRequest(note=note))
