"""Generate schedules that fill a stage's idle time with weight gradients, which no other stage waits for.

They follow Qi et al., "Zero Bubble Pipeline Parallelism" and "Pipeline Parallelism with Controllable Memory", whose
tables assume equal chunks. Here the batch is simulated with the real costs: each stage does the most urgent thing that
it can, and the order is recorded. That works for any placement.
"""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from lightning_pp.schedule.actions import Action, Cost, Kind, Placement, Schedule
from lightning_pp.schedule.simulator import Arrivals


class _Habit(NamedTuple):
    """A stage chooses its next action by this heuristic. No single one is the best for all costs."""

    first: Kind | None  # what it prefers; None to alternate
    patience: float  # the share of a weight backward for which it would rather wait, if it knows that input is coming
    makes_room: bool = False  # whether it frees memory at once for a forward that has none


_HABITS = (
    _Habit(None, 0.5, makes_room=True),
    _Habit(Kind.FORWARD, 0.5),
    _Habit(None, 1, makes_room=True),
    _Habit(None, 0),
    _Habit(Kind.BACKWARD, 0),
)
_MOST_TRIED = 100_000  # actions simulated to compare the heuristics


def zero_bubble(placement: Placement, micro_batches: int, costs: Sequence[Cost], effort: int = _MOST_TRIED) -> Schedule:
    """Return the fastest schedule found. As in 1F1B, the memory cap is `stages` micro-batches of the fullest stage."""
    return _fastest(placement, micro_batches, costs, len(set(placement)), effort)


def v_half(placement: Placement, micro_batches: int, costs: Sequence[Cost], effort: int = _MOST_TRIED) -> Schedule:
    """Do the same with about half that memory, which suffices where a stage has an early and a late chunk."""
    return _fastest(placement, micro_batches, costs, (len(set(placement)) + 1) / 2, effort)


def _fastest(placement: Placement, micro_batches: int, costs: Sequence[Cost], held: float, effort: int) -> Schedule:
    tried = min(micro_batches, max(32, 2 * len(set(placement))))
    habits = _HABITS[: max(1, effort // (3 * len(placement) * tried))]
    results = {habit: _play(placement, tried, costs, held, habit) for habit in habits}
    habit = min(results, key=lambda habit: results[habit][0])
    return (results[habit] if tried == micro_batches else _play(placement, micro_batches, costs, held, habit))[1]


def _play(
    placement: Placement, micro_batches: int, costs: Sequence[Cost], held: float, habit: _Habit
) -> tuple[float, Schedule]:
    arrivals = Arrivals(placement, costs, micro_batches)
    stages = [_Stage(stage, placement, costs, arrivals, habit) for stage in range(max(placement) + 1)]
    room = held * max(stage.activations for stage in stages) * (1 + 1e-9)
    for stage in stages:
        stage.room = room
    alarms = [(0.0, placement[0])]
    while alarms:
        now, number = heapq.heappop(alarms)
        stage = stages[number]
        if now < stage.free_at:
            continue
        choice, upcoming = stage.choose(now)
        if choice is not None:
            stage.do(*choice, now)
            heapq.heappush(alarms, (stage.free_at, number))
            if (other := arrivals.note_end(*choice, stage.free_at)) != number:
                heapq.heappush(alarms, (stage.free_at, other))
        elif upcoming < math.inf:
            heapq.heappush(alarms, (upcoming, number))
    return max(stage.free_at for stage in stages), tuple(tuple(stage.order) for stage in stages)


class _Stage:
    def __init__(
        self, stage: int, placement: Placement, costs: Sequence[Cost], arrivals: Arrivals, habit: _Habit
    ) -> None:
        self.order: list[Action] = []
        self.free_at = 0.0
        self._costs, self._times, self._habit = costs, arrivals.times, habit
        chunks = [chunk for chunk, holder in enumerate(placement) if holder == stage]
        # Prefer the latest chunk among forwards, and the earliest among backwards.
        forwards, backwards = [(Kind.FORWARD, c) for c in reversed(chunks)], [(Kind.BACKWARD, c) for c in chunks]
        self._wishes = {Kind.FORWARD: forwards + backwards, Kind.BACKWARD: backwards + forwards}
        self._first = Kind.FORWARD if habit.first is None else habit.first
        self._done = [dict.fromkeys(chunks, 0) for _ in Kind]
        self._owed: deque[int] = deque()  # the chunks whose weight backwards are pending
        # A forward must leave room for one in each of the stage's later chunks, so the oldest micro-batch can go on.
        self._needs = {c: sum(costs[later].activations for later in chunks if later >= c) for c in chunks}
        self.room = 0.0
        self.activations = max(self._needs.values(), default=0.0)  # of one micro-batch

    def choose(self, now: float) -> tuple[tuple[Kind, int] | None, float]:
        """Return the action to begin now, if any, and the time at which the next pending input arrives."""
        upcoming, is_cramped = math.inf, False
        for kind, chunk in self._wishes[self._first]:
            index, known = self._done[kind][chunk], self._times[kind][chunk]
            if index == len(known):
                continue
            if kind is Kind.FORWARD and self._needs[chunk] > self.room:
                is_cramped |= known[index] <= now
                if is_cramped and self._habit.makes_room and self._owed:
                    break
            elif known[index] <= now:
                return (kind, chunk), now
            else:
                upcoming = min(upcoming, known[index])
        if self._owed and (is_cramped or upcoming - now >= self._habit.patience * self._costs[self._owed[0]].weights):
            return (Kind.WEIGHTS, self._owed[0]), upcoming
        return None, upcoming

    def do(self, kind: Kind, chunk: int, now: float) -> None:
        self.order.append(Action(kind, chunk, self._done[kind][chunk]))
        self._done[kind][chunk] += 1
        self.free_at = now + self._costs[chunk][kind]
        if kind is Kind.FORWARD:
            self.room -= self._costs[chunk].activations
        elif kind is Kind.BACKWARD:
            self._owed.append(chunk)
        else:
            self.room += self._costs[self._owed.popleft()].activations
        if self._habit.first is None and kind is not Kind.WEIGHTS:
            self._first = Kind(1 - kind)
