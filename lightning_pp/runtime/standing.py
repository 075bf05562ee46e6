"""Where one kind of step stands on the ladder, and when it is next checked. Every rank keeps the same."""

from dataclasses import dataclass, field

from lightning_pp.microbatch.verdict import Rung, Verdict

_GROWTH, _LARGE_GROWTH = 8, 64  # of the intervals between checks. A large model's weights must be fetched for each.
_PATIENCE = 8  # unplanned checks, before their share of the batches is looked at
_MOST_DOUBTFUL = 0.25


@dataclass
class Standing:
    verdict: Verdict | None = None  # None until a batch with several micro-batches has been checked
    why_whole: Verdict | None = None  # for the latest batch that has been kept whole
    idle_share: float | None = None  # as predicted for micro-batches
    is_surveyed: bool = False
    batches: int = 0
    doubts: int = 0
    said: set[str] = field(default_factory=set)
    _next_check: int = 0

    @property
    def is_whole(self) -> bool:
        return self.verdict is not None and self.verdict.rung is Rung.WHOLE

    @property
    def is_due(self) -> bool:
        """A first batch can be lucky, so joins are checked again at growing intervals."""
        return self.verdict is None or (self.verdict.joining.joins is not None and self.batches >= self._next_check)

    @property
    def is_restless(self) -> bool:
        """Whether checks have become so frequent that whole batches would be faster."""
        return self.doubts >= _PATIENCE and self.doubts > _MOST_DOUBTFUL * self.batches

    def note_check(self, is_large: bool, was_planned: bool) -> None:
        self.doubts += not was_planned
        if self.batches >= self._next_check:
            is_soon = not self.batches and self.verdict is not None and self.verdict.is_tentative
            self._next_check = 1 if is_soon else max(1, self.batches) * (_LARGE_GROWTH if is_large else _GROWTH)
