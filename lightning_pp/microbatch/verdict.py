"""Record a step's *rung*, which is how its batches run, from micro-batches to lockstep, and explain it to users."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

from lightning_pp.microbatch.splitting import SplitError
from lightning_pp.planning.step_planner import Joining


class Policy(Enum):
    """A policy says how free the library is to choose a step's micro-batches."""

    FREE = auto()  # a batch is split where that changes nothing
    STATED = auto()  # the user has said how to split, so that holds even where it changes the results
    WARNED = auto()  # each micro-batch is a batch of its own, with a warning if that changes the gradient
    APART = auto()  # each micro-batch is a batch of its own

    @property
    def has_whole_batches(self) -> bool:
        return self in (Policy.FREE, Policy.STATED)


class Rung(IntEnum):
    APART = 0  # not a true rung: each micro-batch is a batch of its own
    MEAN = 1
    SUMS = 2
    TAIL = 3
    WHOLE = 4


_TITLES = {
    Rung.MEAN: "a mean over samples",
    Rung.SUMS: "sums with known denominators",
    Rung.TAIL: "a tail that needs all samples",
    Rung.WHOLE: "lockstep on the whole batch",
}
DECLARE = "To let them overlap, say how to cut a batch with `PPAlignStrategy(split_batch=...)`."
_NO_REMEDY = "The results are the same."
KEEP_APART = "`PPAlignStrategy(whole_batch=False)` makes each micro-batch a batch of its own, which trains differently"


@dataclass(frozen=True)
class Verdict:
    rung: Rung
    reason: str = ""
    remedy: str = ""  # what would let the stages overlap
    joining: Joining = field(default_factory=Joining)
    warnings: tuple[str, ...] = ()
    is_tentative: bool = False  # whether the next batch must be checked too, since it may show more

    def __str__(self) -> str:
        title = f"Rung {self.rung}, {_TITLES[self.rung]}" if self.rung else "Each micro-batch is a batch of its own"
        return f"{title}: {self.reason}." if self.reason else f"{title}."


def unsplit(error: SplitError) -> Verdict:
    return Verdict(Rung.WHOLE, f"it cannot be split: {error.reason}", DECLARE)


def uncuttable(error: str, stays_apart: bool) -> Verdict:
    """Make a verdict from the text of a `CutError`, whose first sentence is the cause."""
    reason, _, remedy = error.partition(". ")
    reason = reason[:1].lower() + reason[1:] if reason.startswith(("The", "Two", "An ")) else reason
    return Verdict(Rung.APART if stays_apart else Rung.WHOLE, reason.rstrip("."), remedy or _NO_REMEDY)


def lost_overlap(step: str, verdict: Verdict, stages: int, idle_share: float | None, is_once: bool) -> str:
    """Return the warning that stages will take turns. `idle_share` is the idle time predicted with micro-batches."""
    usual = "" if idle_share is None else f", against {idle_share:.0%} with micro-batches"
    how = "whole" if verdict.rung else "in lockstep"
    batches = f"this batch {how}, and any like it" if is_once else f"its batches {how}"
    return (
        f"`{step}` runs {batches}, because {verdict.reason}. The stages take turns, so each is predicted to be idle "
        f"{1 - 1 / stages:.0%} of the time{usual}. {verdict.remedy}"
    )


def advice_to_overlap(verdict: Verdict | None, micro_batches: int, window: int, stages: int) -> str:
    """Return the plan's sentence on `overlap_accumulation`, or "" if a `window` of batches would gain little."""
    is_cuttable = not (verdict and verdict.rung in (Rung.APART, Rung.WHOLE) and verdict.reason) or any(
        remedy in verdict.remedy for remedy in (DECLARE, KEEP_APART) if verdict
    )
    if not is_cuttable or micro_batches >= min(window, 2 * stages):
        return ""
    now, then = ((stages - 1) / (count + stages - 1) for count in (micro_batches, window))
    return (
        f"The stages wait for each other in each of a window's {window} batches, about {now:.0%} of the time. "
        f"`PPAlignStrategy(overlap_accumulation=True)` lets those batches overlap, which leaves about {then:.0%}."
    )


def does_not_fit(step: str, verdict: Verdict, detail: str) -> str:
    return (
        f"`{step}` must run on whole batches, because {verdict.reason}, and a whole batch does not fit: {detail}. The "
        f"choices are these. {verdict.remedy} A smaller `batch_size` with `accumulate_grad_batches` needs less memory, "
        "and so do more stages. If `memory_limit` is too low, raise it."
    )


def verdict_line(verdict: Verdict | None) -> tuple[int | None, str]:
    """Return the rung and the sentence that a plan's table shows."""
    return (int(verdict.rung) or None, str(verdict)) if verdict else (None, "")
