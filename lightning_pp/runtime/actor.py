"""What a stage does for each action of its program: run its chunks, and keep in step with the other replicas."""

from collections.abc import Mapping, Sequence

from lightning_pp.partition.chunks import Packet, Worker
from lightning_pp.partition.exact import ExactChunks
from lightning_pp.runtime.failures import AbandonedError
from lightning_pp.runtime.gradients import Gradients
from lightning_pp.runtime.norms import Norms
from lightning_pp.runtime.ordered_sums import OrderedSums
from lightning_pp.runtime.ranks import Ranks
from lightning_pp.schedule.actions import Action, Kind


class Actor:
    def __init__(
        self, chunks: Worker, micro_batches: int, ranks: Ranks, sums: Gradients | OrderedSums, norms: Norms
    ) -> None:
        self._chunks, self._last, self._ranks, self._sums, self._norms = chunks, micro_batches - 1, ranks, sums, norms

    def perform(self, action: Action, inbox: Mapping[int, Packet], targets: Sequence[int]) -> list[Packet]:
        kind, chunk, index = action
        if isinstance(self._sums, Gradients):
            self._sums.watch_for_last(kind is not Kind.FORWARD and index == self._last)
        if kind is Kind.WEIGHTS:
            self._chunks.weights(chunk, index)
            return []
        with self._norms.during(action) as roots:
            try:
                if kind is Kind.FORWARD:
                    return self._chunks.forward(chunk, index, inbox, targets)
                return self._chunks.backward(chunk, index, inbox, targets, roots)
            except Exception:
                self._ranks.leave()  # first, since a peer that waits in a meeting cannot come to the norms' round
                raise

    def sit_out(self, action: Action) -> None:
        """For a micro-batch that only other replicas have."""
        self._ranks.leave()
        with self._norms.during(action):
            pass

    def abandon(self, action: Action) -> None:
        self._ranks.leave()
        self._norms.abandon(action)
        self._chunks.discard(action.chunk, action.micro_batch)

    def only_follows(self, error: Exception) -> bool:
        """Whether the error just echoes a peer's, in a batch that would be run again from its start."""
        return isinstance(error, AbandonedError) and self._norms.are_synced

    def follow_up(self, action: Action) -> None:
        """What can wait until the action's messages have left."""
        if action.kind is Kind.BACKWARD and isinstance(self._sums, OrderedSums):
            assert isinstance(self._chunks, ExactChunks)
            self._sums.add(action.chunk, self._chunks.gradients)
            self._chunks.gradients = {}
