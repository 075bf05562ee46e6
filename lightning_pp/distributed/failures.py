"""Carry one rank's exception to all the others."""

import traceback
from typing import NamedTuple

from lightning_pp._compat.old_python import add_note
from lightning_pp.errors import PipelineError


class AbandonedError(PipelineError):
    """A replica did not join a collective. If that is because it failed, its error is the one to show."""


class Failure(NamedTuple):
    kind: type[PipelineError] | None  # None for an exception that is not ours
    text: str
    place: str
    rank: int
    micro_batch: int
    layer: str = ""  # the layer that leaked state, if that was the cause

    @staticmethod
    def of(error: Exception, place: str, rank: int, micro_batch: int = 0) -> "Failure":
        if isinstance(error, PipelineError):
            return Failure(type(error), str(error), place, rank, micro_batch, getattr(error, "layer", ""))
        return Failure(None, "".join(traceback.format_exception(error)).rstrip(), place, rank, micro_batch)

    def is_a(self, kind: type[PipelineError]) -> bool:
        return self.kind is not None and issubclass(self.kind, kind)

    def as_error(self, own: Exception | None) -> Exception:
        """Return the exception to raise: `own` on the rank that failed, and one with the same text on the others."""
        error = own or (self.kind(self.text) if self.kind else PipelineError(f"Rank {self.rank} failed:\n{self.text}"))
        add_note(error, f"This happened on rank {self.rank}, {self.place}.")
        return error
