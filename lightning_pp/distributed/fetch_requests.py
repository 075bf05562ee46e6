"""How a rank that needs another's weights is heard, though the others are on their way to some other exchange.

An exchange is repeated until no rank wants anything. So whatever the others have come for, they serve first.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lightning_pp.distributed.hang_report import waits_for


class FetchRequest(NamedTuple):
    """In an exchange: the weights that a rank wishes to borrow. With none, it only waits until no rank wants any.

    A rank in a hook says how far it has come. The hindmost go first, whether to borrow or, with no indices, to edit.
    """

    indices: tuple[int, ...] = ()
    progress: float = math.inf
    note: Any = None  # for the others to read


class FetchRequests:
    def __init__(self, rank: int, all_gather: Callable[[Any], list[Any]]) -> None:
        self.hand_over: Callable[[dict[int, FetchRequest]], None] | None = None
        self.horizon: float = 0  # the progress that the other stages have made, and wait at until the next exchange
        self.are_allowed = False
        self._may_be_pending = False
        self._rank, self._all_gather = rank, all_gather

    def exchange(self, item: Any) -> list[Any]:
        """Every rank's item. Ranks that come with a Want are served, and then awaited again."""
        self.horizon = 0
        while True:
            everyone = self._all_gather(item)
            fetch_requests = {rank: other for rank, other in enumerate(everyone) if type(other) is FetchRequest}
            busy = {rank: want for rank, want in fetch_requests.items() if want.indices or want.progress < math.inf}
            least = min((want.progress for want in busy.values()), default=0)
            hindmost = {rank: want for rank, want in busy.items() if want.progress == least}
            if borrowers := {rank: want for rank, want in hindmost.items() if want.indices}:
                assert self.hand_over is not None
                self.hand_over(borrowers)
            elif not busy:
                self._may_be_pending = self.are_allowed
            if (
                (self._rank in (borrowers or hindmost) or not busy)
                if type(item) is FetchRequest
                else not fetch_requests
            ):
                return everyone

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Around code in which a rank may borrow. Until the next exchange after it, collectives `settle` first."""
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
