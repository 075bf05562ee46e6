"""Simulate a schedule, to find how long it takes and how many activations each stage holds."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning_pp.schedule.actions import Cost, DeadlockError, Kind, Placement, Schedule, Span, splits_backward


@dataclass(frozen=True)
class Simulation:
    time: float
    busy: tuple[float, ...]  # for each stage
    peak_activations: tuple[float, ...]


class Arrivals:
    """Records when each action's input arrives. A chunk takes its micro-batches in order, so the lists only grow."""

    def __init__(self, placement: Placement, costs: Sequence[Cost], micro_batches: int) -> None:
        self.times: list[list[list[float]]] = [[[] for _ in placement] for _ in Kind]  # by kind and chunk
        self.times[Kind.FORWARD][0] = [0.0] * micro_batches
        self._placement = placement
        self._latencies = [cost.latency * (placement[c] != placement[c - 1]) for c, cost in enumerate(costs)]

    def note_end(self, kind: Kind, chunk: int, time: float) -> int:
        """Record the end of an action, and return the stage that it may have unblocked."""
        forwards, backwards, weights = self.times
        if kind is Kind.FORWARD and chunk + 1 < len(forwards):
            forwards[chunk + 1].append(time + self._latencies[chunk + 1])
            return self._placement[chunk + 1]
        if kind is Kind.FORWARD:
            backwards[chunk].append(time)
        elif kind is Kind.BACKWARD:
            weights[chunk].append(time)
            if chunk:
                backwards[chunk - 1].append(time + self._latencies[chunk])
                return self._placement[chunk - 1]
        return self._placement[chunk]


def simulate(
    schedule: Schedule, placement: Placement, costs: Sequence[Cost], log: list[Span] | None = None
) -> Simulation:
    """Simulate the schedule. Messages that skip chunks are left out: they arrive before those from the neighbour.

    Each action is added to `log`, after all those that it depends on.
    """
    split = splits_backward(schedule)
    durations = [cost[:3] if split else (cost.forward, cost.backward + cost.weights) for cost in costs]
    freeing = Kind.WEIGHTS if split else Kind.BACKWARD
    arrivals = Arrivals(placement, costs, 1 + max(action.micro_batch for action in schedule[placement[0]]))
    clocks, busy, held, peaks = ([0.0] * len(schedule) for _ in range(4))
    done, unblocked = [0] * len(schedule), {placement[0]}
    while unblocked:
        stage = unblocked.pop()
        while done[stage] < len(schedule[stage]):
            kind, chunk, index = schedule[stage][done[stage]]
            if index >= len(known := arrivals.times[kind][chunk]):
                break
            start = max(clocks[stage], known[index])
            clocks[stage] = start + durations[chunk][kind]
            if log is not None:
                log.append(Span(schedule[stage][done[stage]], start, clocks[stage]))
            busy[stage] += durations[chunk][kind]
            done[stage] += 1
            unblocked.add(arrivals.note_end(kind, chunk, clocks[stage]))
            if kind is Kind.FORWARD:
                held[stage] += costs[chunk].activations
                peaks[stage] = max(peaks[stage], held[stage])
            elif kind is freeing:
                held[stage] -= costs[chunk].activations
    if stuck := [f"stage {s} waits for its {own[done[s]]}" for s, own in enumerate(schedule) if done[s] < len(own)]:
        raise DeadlockError("; ".join(stuck))
    return Simulation(max(clocks), tuple(busy), tuple(peaks))
