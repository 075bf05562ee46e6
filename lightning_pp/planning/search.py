"""Choose the schedule, the number of chunks and the cuts together, by simulating candidates."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import nn

from lightning_pp.errors import NoRoomError, PipelineError
from lightning_pp.planning.balance import balance, level
from lightning_pp.planning.cuts import Row
from lightning_pp.replay.plan import Forecast, Plan, Request
from lightning_pp.schedule.generators import GENERATORS, SPLITTING_BACKWARD, WITH_TWO_CHUNKS, place
from lightning_pp.schedule.simulator import simulate
from lightning_pp.utilities import fingerprints

_CHUNKS = (1, 2, 4, 8)
_MOST_SEGMENTS = 128  # applies only with more than two chunks on a stage
_REFINED = 4  # candidates whose cuts are then moved one by one
_BUDGET = 15_000  # simulated actions for each refined candidate; a time limit would make plans vary between runs
_EFFORT = 1_000  # the search budget for each zero-bubble schedule that is tried
_UNEVENNESS = 0.02  # the share of time worth giving up to halve the weights of the fullest stage
_LARGE, _LARGE_UNEVENNESS = 2**29, 0.15  # the same for a model of more bytes, whose memory is the reason to cut it
# Penalise a stage that has nearly all of the model, which would be fastest where overhead outweighs the work.
_STEEPNESS = 16
_CLEARLY = 0.995  # a more intricate candidate must be this much faster
_WORTH_A_MOVE = 0.95  # and new cuts this much faster than those in use


class _Shape(NamedTuple):
    schedule: str
    chunks: int
    recomputed: frozenset[int] = frozenset()  # segments, beside those that the user has chosen


@dataclass(frozen=True)
class _Candidate:
    shape: _Shape
    starts: tuple[int, ...]
    forecast: Forecast
    excess: float  # bytes over the limit
    score: float
    actions: int

    def beats(self, other: "_Candidate", margin: float = 1.0) -> bool:
        return (self.excess, self.score) < (other.excess, other.score * margin)


class Planner:
    def __init__(self, row: Row, request: Request) -> None:
        self._row, self._request, self._profile = row, request, row.profile
        self._limit = request.memory
        self._unevenness = _LARGE_UNEVENNESS if row.bytes.sum() > _LARGE else _UNEVENNESS
        self._too_full: dict[_Shape, _Candidate] = {}  # for each shape, the fastest cuts tried that do not fit

    def plan(self, root: nn.Module) -> Plan:
        request, row = self._request, self._row
        if request.cuts is not None:
            starts = row.given_starts(request, root)
            candidates = [self._try(shape, starts) for shape in self._shapes([(len(starts) + 1) // request.stages])]
        else:
            candidates = [self._first_try(shape) for shape in self._shapes(self._chunk_counts())]
            hopeful = sorted(candidates, key=lambda candidate: (candidate.excess, candidate.score))[:_REFINED]
            candidates = [self._refine(candidate) if candidate in hopeful else candidate for candidate in candidates]
        best = _best_of(candidates)
        is_held_back = any(best.excess or other.score < _CLEARLY * best.score for other in self._too_full.values())
        if is_held_back and request.schedule == "auto" and request.stages > 1 and self._profile.has_backward:
            best = _best_of([best, *self._leaner(candidates)])
        if best.excess:
            self._report_excess(best)
        if not isinstance(request.recompute, bool) and max(request.recompute, default=0) > len(best.starts):
            raise PipelineError(
                f"`recompute` names chunk {max(request.recompute)}, but the plan has chunks 0 to {len(best.starts)}. "
                "Fix their number with `chunks` or `cuts`, or set `recompute=True`."
            )
        placement = place(best.shape.schedule, request.stages, best.shape.chunks)
        return row.plan(best.starts, placement, best.shape.schedule, best.forecast, best.shape.recomputed)

    def improves_on(self, old: Plan, root: nn.Module) -> bool:
        """Return whether a new plan would be clearly faster than the old one, or would need less excess memory."""
        return self._tried_again(self.plan(root)).beats(self._tried_again(old), _WORTH_A_MOVE)

    def _tried_again(self, plan: Plan) -> _Candidate:
        shape = _Shape(plan.schedule, len(plan.placement) // plan.stages, plan.recomputed)
        return self._try(shape, self._row.starts_of(plan))

    def _leaner(self, candidates: Sequence[_Candidate]) -> Iterator[_Candidate]:
        """Yield candidates that give up time for memory: half the activations, and recomputation."""
        halves = [c.shape._replace(schedule="v_half") for c in candidates if c.shape == _Shape("zero_bubble_v", 2)]
        starts = next(c.starts for c in candidates if c.shape.chunks == 2) if halves else ()
        is_free = self._request.cuts is None
        leaner = [self._refine(self._first_try(shape)) if is_free else self._try(shape, starts) for shape in halves]
        yield from leaner
        fastest = sorted(self._too_full.values(), key=lambda candidate: candidate.score)
        nearest = sorted([*candidates, *leaner], key=lambda candidate: candidate.excess)
        if self._request.micro_batches > 1:
            yield from map(self._with_recomputation, [*fastest[:_REFINED], *nearest[:_REFINED]])

    def _with_recomputation(self, candidate: _Candidate) -> _Candidate:
        """Keep adding the earliest segment of each stage that is too full, which holds its activations the longest."""
        placement = place(candidate.shape.schedule, self._request.stages, candidate.shape.chunks)
        while True:
            shape, memory = candidate.shape, candidate.forecast.memory
            left = [
                s for s in range(len(placement)) if s not in shape.recomputed and memory[placement[s]] > self._limit
            ]
            if not left:
                return candidate
            earliest = {placement[segment]: segment for segment in reversed(left)}
            candidate = self._try(
                shape._replace(recomputed=shape.recomputed.union(earliest.values())), candidate.starts
            )

    def _chunk_counts(self) -> list[int]:
        request, most = self._request, self._row.most_chunks(self._request.stages)
        if request.chunks is not None:
            if most < request.chunks:
                warnings.warn(f"The model has layers for only {most} of `chunks={request.chunks}`.", stacklevel=1)
            return [min(request.chunks, most)]
        most = max(1, min(most, self._row.weighty // request.stages)) if request.stages > 1 else 1
        if request.schedule != "auto":
            return [min(most, 2 if request.schedule in WITH_TWO_CHUNKS else 1)]
        return [
            count for count in _CHUNKS if count <= most and (count <= 2 or count * request.stages <= _MOST_SEGMENTS)
        ]

    def _shapes(self, chunk_counts: Sequence[int]) -> Iterator[_Shape]:
        """Yield the schedules and chunk counts to try, simplest first."""
        request = self._request
        for chunks in chunk_counts:
            if request.schedule != "auto":
                yield _Shape(request.schedule, chunks)
                continue
            yield _Shape("1f1b" if chunks == 1 else "interleaved", chunks)
            if request.stages > 1 and self._profile.has_backward:
                yield from [_Shape("zero_bubble", chunks)] * self._profile.can_split
                yield from [_Shape("zero_bubble_v", chunks)] * (chunks > 1)

    def _first_try(self, shape: _Shape) -> _Candidate:
        row, placement = self._row, place(shape.schedule, self._request.stages, shape.chunks)
        if len(placement) == 1:
            return self._try(shape, ())
        allowed = row.allowed(len(placement))

        def by(costs: np.ndarray) -> _Candidate:
            return self._try(shape, level(costs, allowed, balance(costs, allowed, len(placement)), placement))

        by_time = by(row.times + self._profile.update_time(row.trained_bytes) / self._request.micro_batches)
        if not by_time.excess and by_time.score < 1.1 * by_time.forecast.time:
            return by_time
        in_flight = min(self._request.stages, self._request.micro_batches)
        by_memory = by(
            self._profile.resting_bytes(row.bytes, row.trained_bytes, self._request) + in_flight * row.activations
        )
        return by_memory if by_memory.beats(by_time) else by_time

    def _refine(self, best: _Candidate) -> _Candidate:
        allowed = self._row.allowed(len(best.starts) + 1)
        tried, spent = {best.starts}, best.actions
        while True:
            before = best
            for move in _moves(len(best.starts)):
                places = np.searchsorted(allowed, best.starts) + move
                if places[0] < 0 or places[-1] >= len(allowed) or (np.diff(places) < 1).any():
                    continue
                if (starts := tuple(allowed[index] for index in places)) in tried:
                    continue
                if (spent := spent + best.actions) > _BUDGET:
                    return best
                tried.add(starts)
                best = candidate if (candidate := self._try(best.shape, starts)).beats(best) else best
            if best is before:
                return best

    def _try(self, shape: _Shape, starts: Sequence[int]) -> _Candidate:
        row, profile, stages, count = self._row, self._profile, self._request.stages, self._request.micro_batches
        stage_of = np.array(place(shape.schedule, stages, shape.chunks))
        segments, first_calls = row.visits(starts)
        recomputed = [self._request.recomputes(segment) or segment in shape.recomputed for segment in segments]
        placement = tuple(stage_of[segments].tolist())
        costs = profile.costs(first_calls, shape.schedule in SPLITTING_BACKWARD, recomputed)
        # Once the pipeline is full, each further micro-batch adds the busiest stage's work.
        played = min(count, max(8, 2 * stages)) if shape.schedule != "gpipe" else min(count, 2)
        effort = {"effort": _EFFORT} if shape.schedule in SPLITTING_BACKWARD else {}
        schedule = GENERATORS[shape.schedule](placement, played, costs, **effort)
        result = simulate(schedule, placement, costs)
        busy = np.array(result.busy) * count / played
        owners = stage_of[np.searchsorted(starts, np.arange(len(row.paths)), side="right")]
        held, trained = (np.bincount(owners, by_layer, stages) for by_layer in (row.bytes, row.trained_bytes))
        time = result.time + busy.max() * (1 - played / count) + profile.update_time(trained.max())
        time += profile.recording_time(first_calls)
        activations = np.array(result.peak_activations) * (count / played if shape.schedule == "gpipe" else 1)
        passing = np.zeros(stages)  # the activations that a recomputation holds briefly
        np.maximum.at(passing, stage_of[segments], profile.activations_of(first_calls) * recomputed)
        busy += profile.update_time(trained)
        crossing = profile.crossing(first_calls)[1:] * (np.diff(placement) != 0)
        sent = np.bincount(placement, np.append(crossing, 0) + np.append(0, crossing), stages)
        working = (activations + passing) * profile.has_backward
        resting = profile.resting_bytes(held, trained, self._request)
        memory = resting + self._transient_bytes(working, trained, sent, owners)
        alone = count * row.times.sum() + profile.update_time(trained.sum())
        forecast = Forecast(
            float(time), tuple(busy.tolist()), tuple(memory.tolist()), tuple(sent.tolist()), float(alone), count
        )
        fullest = float((resting + 1).max() / (resting + 1).sum())
        score = time * (1 + self._unevenness * fullest * stages + fullest**_STEEPNESS)
        excess = float(np.maximum(memory - self._limit, 0).sum())
        found = _Candidate(shape, tuple(starts), forecast, excess, score, sum(map(len, schedule)) + 50)
        if excess and score <= self._too_full.get(shape, found).score:
            self._too_full[shape] = found
        return found

    def _transient_bytes(
        self, activations: np.ndarray, trained: np.ndarray, sent: np.ndarray, owners: np.ndarray
    ) -> np.ndarray:
        """Return each stage's peak beyond its weights, gradients and optimizer state."""
        request, profile = self._request, self._profile
        # After the backwards, the buckets for the replicas copy the gradients. On a GPU, so does the optimizer's step.
        copies = (
            trained
            * request.gradient_bytes
            * (profile.has_backward and (request.replicas > 1 or not profile.machine.is_host))
        )
        if profile.machine.is_host:
            return np.maximum(activations, copies)
        workspace = np.zeros(request.stages)
        np.maximum.at(workspace, owners, self._row.workspace)
        # A stage has its own loader's batch and the last stage's. Messages stay until they are known to have arrived.
        batches, messages = (
            2 * request.micro_batches * profile.input_bytes,
            sent * min(request.stages, request.micro_batches),
        )
        workspace[-1] += min(fingerprints.WORKSPACE, 10 * workspace.max())  # the last stage also plans
        return batches + np.maximum(activations + workspace + messages, copies)

    def _report_excess(self, best: _Candidate) -> None:
        message = (
            f"No plan fits in {self._limit / 2**20:,.1f} MiB a stage. The nearest needs about "
            f"{max(best.forecast.memory) / 2**20:,.1f} MiB, counting an optimizer such as Adam. Use more stages, "
            + (
                "sharding or smaller micro-batches"
                if self._request.schedule == "auto"
                else "smaller micro-batches or `recompute=True`"
            )
        )
        if self._request.memory_limit:
            detail = (
                f"a stage would need about {max(best.forecast.memory) / 2**20:,.1f} of {self._limit / 2**20:,.1f} MiB"
            )
            raise NoRoomError(f"{message}, or raise `memory_limit`.", detail)
        warnings.warn(f"{message}.", stacklevel=1)


def _best_of(candidates: Sequence[_Candidate]) -> _Candidate:
    """The simplest come first, and stay unless a later one is clearly better."""
    return functools.reduce(lambda best, other: other if other.beats(best, _CLEARLY) else best, candidates)


def _moves(cuts: int) -> Iterator[np.ndarray]:
    """Yield each shift of a run of neighbouring cuts by one place, shortest runs first."""
    for length in range(1, cuts + 1):
        for first in range(cuts - length + 1):
            for direction in (1, -1):
                yield direction * ((np.arange(cuts) >= first) & (np.arange(cuts) < first + length))
