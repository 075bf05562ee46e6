"""Find where the model can be cut, and the work between those places, from a probe of the uncut step."""

import bisect
import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from torch import nn

from lightning_pp.errors import PipelineError, UncuttableError, nearest
from lightning_pp.planning.balance import balance
from lightning_pp.planning.probe import Findings
from lightning_pp.replay.plan import Forecast, Plan, Request
from lightning_pp.schedule.actions import Placement
from lightning_pp.schedule.generators import WITH_TWO_CHUNKS
from lightning_pp.utilities.layers import has_state, is_sealed, lineage

_MOST_CROSSINGS = 16  # a cut that the step crosses more often lies inside a loop, such as an RNN's
_TOLERATED_IMBALANCE = 1.25
# The segments on each side of a heavy one that may share its load. Opening every layer would slow down replay.
_NEIGHBOURS = 4


class Row:
    """A row lists the layers that can begin a segment, the run of layers between two cuts, in order of first call."""

    def __init__(self, layers: Mapping[str, nn.Module], opened: Collection[str], findings: Findings) -> None:
        self._layers, self._opened = layers, opened
        self._calls = calls = Counter(findings.calls)
        # One activation module often serves a whole model. Such a layer runs wherever it is called.
        placed = [path for path, module in layers.items() if has_state(module) or calls[path] == 1]
        self.paths = [path for path in calls if has_state(layers[path]) or calls[path] == 1]
        for earlier, path in itertools.pairwise([None, *placed]):
            if path is not None and path not in calls:  # by order of registration
                self.paths.insert(self.paths.index(earlier) + 1 if earlier else 0, path)
        index = {path: position for position, path in enumerate(self.paths)}
        self._stateful = np.array([has_state(layers[path]) for path in self.paths], dtype=bool)
        own = [list(layers[path].parameters(recurse=path not in opened)) for path in self.paths]
        self.weighty = sum(1 for path, parameters in zip(self.paths, own, strict=True) if parameters and path in calls)
        self.bytes = np.array([sum(p.nbytes for p in parameters) for parameters in own], dtype=float)
        self.trained_bytes = np.array([sum(p.nbytes * p.requires_grad for p in each) for each in own], dtype=float)
        # Each call's position in the row. A layer that runs wherever it is called counts with the call before it.
        self._positions = np.fromiter(
            itertools.accumulate(findings.calls, lambda last, path: index.get(path, last), initial=0), int
        )[1:]
        self.profile = findings.profile
        self.times, self.activations = (
            np.bincount(self._positions, by_call, len(self.paths))
            for by_call in (self.profile.times, self.profile.activations)
        )
        # While a layer's backward runs, it holds a weight's new gradient and those of an operator's input and output.
        self.workspace = np.zeros(len(self.paths))
        if self.paths:
            np.maximum.at(self.workspace, self._positions, 2 * self.profile.largest)
        self.workspace += [max((p.nbytes * p.requires_grad for p in each), default=0) for each in own]
        self._crossings: Counter[int] = Counter()
        for pair in itertools.pairwise(index[path] for path in findings.calls if path in index):
            self._crossings.update(range(min(pair) + 1, max(pair) + 1))
        self._undividable: set[int] = set()
        for region in findings.regions:
            inside = [index[path] for path in region if path in index]
            self._undividable.update(range(min(inside, default=0) + 1, max(inside, default=0) + 1))

    def to_open(self, request: Request) -> set[str]:
        """Return the layers that are too coarse for a balanced plan, and so must be opened into their submodules."""
        parts = request.stages * (request.chunks or 1)
        if request.cuts is not None or parts == 1:
            return set()
        openable = {
            path: time
            for path, time in zip(self.paths, self.times, strict=True)
            if path not in self._opened and can_be_divided(self._layers[path], 1 if len(self.paths) < parts else 2)
        }
        allowed = self.allowed(parts)
        if len(allowed) + 1 < parts:
            return set(openable)
        if request.chunks is None and request.stages > 1 and self.weighty >= 2 * request.stages:
            several = request.schedule == "auto" or request.schedule in WITH_TWO_CHUNKS
            parts = request.stages * min(1 + several, self.most_chunks(request.stages))
        ideal = self.times.sum() / parts
        bounds = [0, *balance(self.times, self.allowed(parts), parts), len(self.paths)]
        loads = np.add.reduceat(self.times, bounds[:-1])
        heavy = [at for at, load in enumerate(loads) if load > _TOLERATED_IMBALANCE * ideal]
        reaches = ((bounds[max(0, at - _NEIGHBOURS)], bounds[min(parts, at + 1 + _NEIGHBOURS)]) for at in heavy)
        near = {path for first, end in reaches for path in self.paths[first:end]}
        return {path for path, time in openable.items() if time > ideal / 2 and path in near}

    def plan(
        self, starts: Sequence[int], placement: Placement, schedule: str, forecast: Forecast, recomputed: frozenset[int]
    ) -> Plan:
        segment_of: dict[str, int | None] = dict.fromkeys(self._layers)
        for position, path in enumerate(self.paths):
            if self._stateful[position] or position in starts:
                segment_of[path] = bisect.bisect_right(starts, position)
        cuts = tuple(self.paths[start] for start in starts)
        return Plan(placement, schedule, forecast, cuts, frozenset(self._opened), segment_of, recomputed)

    def starts_of(self, plan: Plan) -> list[int]:
        """Return the positions of a plan's cuts, whose layers may have been opened since."""
        return sorted(min(at for at, path in enumerate(self.paths) if cut in lineage(path)) for cut in plan.cuts)

    def visits(self, starts: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the segment and the first call of each chunk that these cuts would make."""
        called = np.searchsorted(starts, self._positions, side="right")
        bound = np.flatnonzero(self._stateful[self._positions] | np.isin(self._positions, starts))
        turns = bound[np.diff(called[bound], prepend=0) != 0]
        segments, first_calls = np.append(0, called[turns]), np.append(0, turns)
        if len(missed := np.setdiff1d(np.arange(len(starts) + 1), segments)) or segments[-1] != len(starts):
            missed = np.append(missed[missed != len(starts)], len(starts))
            return np.append(segments, missed), np.append(first_calls, [len(called)] * len(missed))
        return segments, first_calls

    def allowed(self, parts: int) -> list[int]:
        """Return the positions at which to allow cuts: the most suitable kind that has enough for `parts` segments."""
        possible = [position for position in range(1, len(self.paths)) if position not in self._undividable]
        first = next((position for position, path in enumerate(self.paths) if path in self._calls), 0)
        called = [position for position in possible if position > first and self.paths[position] in self._calls]
        outside_loops = [position for position in called if self._crossings[position] <= _MOST_CROSSINGS]
        stateful = [position for position in outside_loops if self._stateful[position]]
        return next((found for found in (stateful, outside_loops, called) if len(found) + 1 >= parts), possible)

    def most_chunks(self, stages: int) -> int:
        pieces = len(self.allowed(len(self.paths) + 1)) + 1
        if pieces < stages:
            fits = max(count for count in range(1, pieces + 1) if stages % count == 0)
            raise UncuttableError(
                f"There are more stages ({stages}) than layers to place on them ({pieces}). Use "
                f"`PPAlignStrategy(stages={fits})`, which makes replicas of the other ranks, or build the model from "
                "more submodules. What is compiled or checkpointed in one piece counts as one layer."
            )
        return pieces // stages

    def given_starts(self, request: Request, root: nn.Module) -> list[int]:
        starts: dict[int, str] = {}
        for cut in request.cuts or ():
            target = canonical_path(root, cut)
            inside = [position for position, path in enumerate(self.paths) if target in lineage(path)]
            if not inside:
                raise PipelineError(
                    f"No chunk can begin at {cut!r}: it is a metric, part of a compiled layer, or a module without "
                    f"weights that is not called exactly once. Choose among {_listing(self.paths)}."
                )
            if inside[0] in starts:
                raise PipelineError(f"The cuts {starts[inside[0]]!r} and {cut!r} are the same place. Drop one.")
            if inside[0] in self._undividable:
                raise PipelineError(f"The cut {cut!r} divides a checkpointed region. Move it to the region's start.")
            starts[inside[0]] = cut
        if len(starts) % request.stages == 0:  # the user may have named the start of the first chunk too
            starts.pop(0, None)
        segments = len(starts) + 1
        if segments % request.stages or request.chunks not in (None, segments // request.stages):
            chunks = request.chunks or max(1, round(segments / request.stages))
            raise PipelineError(
                f"`cuts` makes {segments} chunks, but {request.stages} stages with {chunks} each need "
                f"{request.stages * chunks}. Give {request.stages * chunks - 1} cuts after the first layer."
            )
        return sorted(starts)


def can_be_divided(layer: nn.Module, parts: int = 2) -> bool:
    """Return whether opening can give so many layers with state. A wrapper such as a skip connection is looked into."""
    inner = [] if is_sealed(layer) else list(filter(has_state, layer.children()))
    return len(inner) >= parts or any(can_be_divided(child, parts) for child in inner)


def canonical_path(root: nn.Module, cut: str) -> str:
    """Return the name under which the module at `cut` is first registered."""
    modules = dict(root.named_modules(remove_duplicate=False))
    if not cut or cut not in modules:
        raise PipelineError(
            f"The cut {cut!r} is not the path of a submodule.{nearest(cut, modules)} Paths are those of "
            f"`named_modules()`: {_listing([path for path in modules if path])}."
        )
    return next(path for path, module in modules.items() if module is modules[cut])


def _listing(paths: list[str]) -> str:
    return ", ".join(map(repr, paths[:12])) + (", ..." if len(paths) > 12 else "")
