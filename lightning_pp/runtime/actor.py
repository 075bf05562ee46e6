"""Perform the actions of a stage's program, and keep the stage in step with the other replicas."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_pp.distributed.failures import AbandonedError
from lightning_pp.parameters.reducer import GradientReducer
from lightning_pp.replay.chunks import Packet, Worker
from lightning_pp.runtime.stage import Stage
from lightning_pp.runtime.work import BatchWork
from lightning_pp.schedule.actions import Action, Kind


class Actor:
    def __init__(self, chunks: Worker, work: BatchWork, stage: Stage, reducer: GradientReducer) -> None:
        self.micro_batches = len(work.micro_batches)
        self._chunks, self._reducer, self._ranks, self._batch_norms = chunks, reducer, stage.ranks, stage.batch_norms
        self._task, self._history = work.task, work.history
        self.timing: Any = work.stopwatch.timing if work.stopwatch else contextlib.nullcontext

    def perform(self, action: Action, inbox: Mapping[int, Packet], targets: Sequence[int]) -> list[Packet]:
        kind, chunk, index = action
        self._reducer.before(action, index == self.micro_batches - 1)
        if kind is Kind.WEIGHTS:
            self._chunks.weights(chunk, index)
            return []
        with self._batch_norms.during(action) as roots:
            self._task.chunk = chunk
            try:
                if kind is Kind.FORWARD:
                    packets = self._chunks.forward(chunk, index, inbox, targets)
                    if self._history:
                        self._history.note(chunk, index)
                    return packets
                return self._chunks.backward(chunk, index, inbox, targets, roots)
            except Exception:
                # Leave first: a peer that waits at the barrier cannot enter batch norm's collective.
                self._ranks.barrier.leave()
                raise
            finally:
                self._task.chunk = None

    def sit_out(self, action: Action) -> None:
        """Take part in batch norm's collectives for a micro-batch that only other replicas have."""
        self._ranks.barrier.leave()
        with self._batch_norms.during(action):
            pass

    def abandon(self, action: Action) -> None:
        self._ranks.barrier.leave()
        self._batch_norms.abandon(action)
        self._chunks.discard(action.chunk, action.micro_batch)

    def raise_if_alone(self, error: Exception) -> None:
        self._ranks.raise_if_alone(error)

    def only_follows(self, error: Exception) -> bool:
        """Return whether the error only echoes a peer's, in a batch that would be run again from its start."""
        return isinstance(error, AbandonedError) and self._batch_norms.are_synced

    def end_transfers(self) -> None:
        self._reducer.after_transfers()

    def follow_up(self, action: Action) -> None:
        """Do the gradient reducer's work, which can wait until the action's messages have been sent."""
        self._reducer.after(action, self._chunks)
