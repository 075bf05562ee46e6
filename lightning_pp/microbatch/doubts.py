"""Notice, on every batch, when a step does something that no split check has seen."""

from collections.abc import Collection, Hashable
from typing import Any

from lightning_pp.errors import PipelineError
from lightning_pp.replay.joins import Share, Timing
from lightning_pp.replay.tape import CallKey, ValueKey

_SAMPLES, _CALL, _ONLY_PART, _ONLY_WHOLE, _READ = "samples", "call", "only in a part", "only in the whole", "read"
_GIVEN, FEEDS = "given", "feeds"


class Doubt(PipelineError):
    """Joining micro-batches may not give this batch's results, so the split check must run on it first."""

    def __init__(
        self,
        reason: str,
        *,
        unchecked: Collection[Hashable] = (),
        micro_batches: Collection[int] = (),
        wanted: Collection[ValueKey] = (),
        mixing: Collection[CallKey] = (),
        timing: Timing = Timing.EARLY,
    ) -> None:
        super().__init__(reason)
        self.unchecked = set(unchecked)  # observations that the check must make too
        self.micro_batches = list(micro_batches)  # those that it must try, if it cannot try all
        self.wanted, self.mixing, self.timing = set(wanted), set(mixing), timing


def observations_of(share: Share, samples: int) -> set[Hashable]:
    """Return what a micro-batch shows by itself: its size and the call sites that it reached."""
    return {(_SAMPLES, samples), *((_CALL, site) for _, site in share.path)}


def differences(share: Share, whole: Share, path_before_tail: set[tuple[Any, str]]) -> set[Hashable]:
    """Return the lines at which a micro-batch and the whole batch read or pass different numbers, or branch apart."""
    found: set[Hashable] = {(_ONLY_PART, site) for _, site in share.path - whole.path}
    found.update((_ONLY_WHOLE, site) for _, site in path_before_tail - share.path)
    for key in share.reads.keys() & whole.reads.keys():
        if (value := whole.reads[key]) != share.reads[key]:
            found.add((_READ, key[1], value if isinstance(value, bool) else None))
    found.update((_GIVEN, key[1]) for key, given in share.numbers.items() if whole.numbers.get(key, given) != given)
    return found


def disagreements(share: Share, first: Share) -> set[Hashable]:
    """Return the lines inside layers at which two micro-batches read different numbers. A whole pass skips layers."""
    places = share.inner_reads.keys() | first.inner_reads.keys()
    return {(_READ, place[1], None) for place in places if share.inner_reads.get(place) != first.inner_reads.get(place)}


def may_be_a_loggers(observation: Any) -> bool:
    """Loggers are muted in a check, so it cannot see the calls that they make for the whole batch."""
    return observation[0] == _ONLY_WHOLE


def describe(observation: Any) -> str:
    kind, subject, *rest = observation
    if kind == _SAMPLES:
        return f"a micro-batch has {subject} samples, which no check has tried"
    if kind == _CALL:
        return f"the step has come to {subject}, which no check has seen"
    if kind == FEEDS:
        return f"the result of {subject} mixes samples, and goes into {rest[0]}"
    return f"micro-batches differ from the whole batch in {subject}"
