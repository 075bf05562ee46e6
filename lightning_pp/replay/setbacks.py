"""Remember, across batches, which chunks gain nothing from the fast path, and try them again at growing intervals."""

from collections import Counter

_LONGEST_PAUSE = 1024  # batches


class Setbacks:
    def __init__(self) -> None:
        self._batches = 0
        self._counts: Counter[int] = Counter()
        self._next_try: dict[int, int] = {}

    def begin_batch(self) -> None:
        self._batches += 1

    def allows(self, chunk: int) -> bool:
        return self._batches >= self._next_try.get(chunk, 0)

    def note(self, chunk: int) -> None:
        """Leave the chunk to replay for the rest of this batch, and for twice as many batches as the last time."""
        self._next_try[chunk] = self._batches + min(2 ** self._counts[chunk], _LONGEST_PAUSE)
        self._counts[chunk] += 1
