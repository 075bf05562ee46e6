"""Remember, across batches, how the fast path has fared in each chunk."""

from collections import Counter
from collections.abc import Hashable

_LONGEST_PAUSE = 256  # batches
_GROWTH = 8  # of the intervals between two tests of a script
_MOST_PATHS = 1024


class Setbacks:
    def __init__(self) -> None:
        self._batches = 0
        self._counts: Counter[int] = Counter()
        self._next_try: dict[int, int] = {}
        self._next_test: dict[Hashable, int] = {}

    def begin_batch(self) -> None:
        self._batches += 1

    def allows(self, chunk: int) -> bool:
        return self._batches >= self._next_try.get(chunk, 0)

    def note(self, chunk: int) -> None:
        """Leave the chunk to replay for the rest of this batch, and for twice as many batches as the last time."""
        self._next_try[chunk] = self._batches + min(2 ** self._counts[chunk], _LONGEST_PAUSE)
        self._counts[chunk] += 1

    def forgive(self, chunk: int) -> None:
        del self._counts[chunk]

    def trusts(self, path: Hashable) -> bool:
        """Return whether a script with these calls has given replay's results, and recently enough."""
        return self._batches < self._next_test.get(path, 0)

    def note_passed_test(self, path: Hashable) -> None:
        if len(self._next_test) == _MOST_PATHS:
            self._next_test.clear()
        self._next_test[path] = self._batches * _GROWTH + 1
