"""Plan from one micro-batch: probe the step, cut it, and rehearse it.

A survey runs on the first batch of each kind of step, and again whenever a micro-batch takes a path that the route does
not cover. A later survey only adds to what earlier ones learned, and leaves the layers where they are.
"""

import bisect
import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from lightning_pp.batchnorm import OrderedSyncBatchNorm
from lightning_pp.errors import CutError
from lightning_pp.partition.chunks import Work
from lightning_pp.partition.cuts import Row, canonical_path
from lightning_pp.partition.intercept import Interceptor
from lightning_pp.partition.layers import METRICS, find_layers, has_state, is_sealed, lineage
from lightning_pp.partition.plan import Plan, Request, Route
from lightning_pp.partition.planner import Planner
from lightning_pp.partition.probe import Findings, probe
from lightning_pp.partition.rehearsal import Lessons, lagging_state, rehearse
from lightning_pp.partition.state import tensor_name
from lightning_pp.partition.streams import Streams
from lightning_pp.schedule.generators import SPLIT

_MOST_VISITS = 32  # to each segment in one step; each visit replays all the earlier ones


class Surveyor:
    """Needs the whole model. Leaves it, and the random generators, as it found them."""

    def __init__(self, work: Work, interceptor: Interceptor, streams: Streams, request: Request) -> None:
        self._work, self._interceptor, self._streams, self._request = work, interceptor, streams, request
        self._root = interceptor.root

    def cut(self, plan: Plan | None, route: Route | None, most_visits: int = _MOST_VISITS) -> tuple[Plan, Route]:
        opened = set(route.opened if route else plan.opened if plan else self._around_cuts())
        # A layer may leak in a way that the probe cannot see. With every op on the tape, none can.
        everything = self._openable(dict(self._root.named_modules()))
        errors = []
        with self._streams.preserved(), torch.compiler.set_stance("force_eager"):
            for tried in (opened, everything):
                try:
                    return self._attempt(plan, route, tried, most_visits)
                except _TooLongError:
                    raise
                except CutError as error:
                    errors.append(error)
        raise errors[0]

    def sketch(self) -> Plan:
        """The plan alone. It is not rehearsed, so the weights need no values."""
        with self._streams.preserved(), torch.compiler.set_stance("force_eager"):
            return self._explore(None, self._around_cuts(), _MOST_VISITS)[0]

    def repair(self, plan: Plan, route: Route) -> tuple[Plan, Route]:
        """After a micro-batch has left the route. If it keeps to it in a survey, trade speed for generality."""
        found = self.cut(plan, route)
        if found == (plan, route):
            found = plan, route.sending_everything()
        if found == (plan, route):
            everything = frozenset(self._openable(dict(self._root.named_modules())))
            found = self.cut(plan, dataclasses.replace(route, opened=everything))
        return found

    def whole(self) -> Route:
        """The route of a step that the last stage runs alone."""
        with self._streams.preserved(), torch.compiler.set_stance("force_eager"):
            findings = probe(self._work, self._interceptor, self._streams, {}, (), self._request)
        watched, written = frozenset(findings.watched), frozenset(findings.glue_writes)
        return Route((0,), (self._request.stages - 1,), watched=watched, glue_writes=written)

    def _around_cuts(self) -> set[str]:
        targets = [canonical_path(self._root, cut) for cut in self._request.cuts or ()]
        return self._openable(parent for target in targets for parent in list(lineage(target))[1:])

    def _openable(self, paths: Iterable[str]) -> set[str]:
        modules = dict(self._root.named_modules())
        return {path for path in paths if path and not any(is_sealed(modules[p]) for p in lineage(path))}

    def _explore(self, plan: Plan | None, opened: set[str], most_visits: int) -> tuple[Plan, set[str], Findings]:
        """Probe until no more layers need opening."""
        while True:
            layers = find_layers(self._root, opened)
            findings = probe(self._work, self._interceptor, self._streams, layers, opened, self._request)
            if plan is not None:
                self._visits(plan, findings, most_visits)
            more = self._openable(findings.leaks) - opened
            if not more and plan is None:
                row = Row(layers, opened, findings)
                if not (more := row.to_open(self._request)):
                    plan = Planner(row, self._request).plan(self._root)
            if not more:
                assert plan is not None
                return plan, opened, findings
            opened = opened | more

    def _attempt(self, plan: Plan | None, old: Route | None, opened: set[str], most_visits: int) -> tuple[Plan, Route]:
        plan, opened, findings = self._explore(plan, opened, most_visits)
        layers = find_layers(self._root, opened)
        segments = self._visits(plan, findings, most_visits)
        old = old or Route(segments, ())
        segments = _merge(old.segments, segments)
        route = Route(
            segments,
            tuple(map(plan.stage_of, segments)),
            frozenset(opened),
            {path: _segment(plan, path, module) for path, module in layers.items()},
            old.probed | set(findings.calls),
            watched=old.watched | findings.watched,
            glue_writes=old.glue_writes | findings.glue_writes,
            layer_writes=(old.layer_writes | findings.layer_writes) - old.glue_writes - findings.glue_writes,
            exact=self._request.exact,
            unshared=frozenset(findings.unshared),
            recomputed=frozenset(
                c for c, s in enumerate(segments) if self._request.recomputes(s) and torch.is_grad_enabled()
            ),
        )
        chunks, split = _chunks_of(findings.calls, route, old), plan.schedule in SPLIT
        route = dataclasses.replace(
            route,
            not_before=_meeting_places(dict(zip(findings.calls[::-1], chunks[::-1], strict=True)), route, old, layers),
            costs=findings.profile.costs(
                [bisect.bisect_left(chunks, chunk) for chunk in range(len(segments))],
                split,
                [chunk in route.recomputed for chunk in range(len(segments))],
            ),
            # With `exact`, a gradient is added up in autograd's own order.
            defers=split
            and route.is_cut
            and not route.exact
            and torch.is_grad_enabled()
            and (old.defers or not old.placement),
        )
        if not route.is_cut:
            return plan, route
        route, lessons = self._rehearse(route, layers, findings.rounding)
        same_chunks = old.segments == segments
        readers = dict(old.readers) if same_chunks else {}
        for offer, found in lessons.readers.items():
            readers[offer] = readers.get(offer, frozenset()) | found
        route = dataclasses.replace(
            route,
            readers=readers,
            watched=route.watched.union(*lessons.attributes.values()),
            carried=frozenset(lessons.carried | (old.carried if same_chunks else set())),
            has_strays=old.has_strays or lessons.has_strays,
        )
        if lagging := lagging_state(route, self._work, self._interceptor, self._streams, layers, findings.rounding):
            warnings.warn(
                f"An early chunk of the step reads state that a later one changes, among {lagging}. Micro-batches "
                "overlap, so it sees an older value, and results differ from one process's. "
                "Change it before the first layer, or in a hook such as `on_train_batch_end`.",
                stacklevel=1,
            )
        plan = self._assign(plan, route, lessons)
        if route.exact and torch.is_grad_enabled():
            route = dataclasses.replace(
                route, homes=self._homes(plan, route, lessons, old.homes if same_chunks else {})
            )
        return plan, route

    def _rehearse(self, route: Route, layers: Mapping[str, nn.Module], rounding: float) -> tuple[Route, Lessons]:
        if route.defers:
            # A hook on a weight's transpose, say, cannot be seen in the graph. Such a model keeps its backward whole.
            with contextlib.suppress(RuntimeError):
                return route, rehearse(route, self._work, self._interceptor, self._streams, layers, rounding)
        route = dataclasses.replace(route, defers=False)
        return route, rehearse(route, self._work, self._interceptor, self._streams, layers, rounding)

    def _homes(self, plan: Plan, route: Route, lessons: Lessons, before: Mapping[str, int]) -> dict[str, int]:
        """For each parameter, the first chunk that is known to use it, or that could call its layer."""
        names = {parameter: name for name, parameter in self._root.named_parameters()}
        users = {
            name: {*lessons.users.get(name, ()), *([before[name]] if name in before else ())} for name in names.values()
        }
        for path, segment in route.layers.items():
            for parameter in self._root.get_submodule(path).parameters(recurse=path not in route.opened):
                users[names[parameter]].add(route.segments.index(segment or 0))
        return {
            name: min(
                (chunk for chunk in chunks if route.placement[chunk] in plan.holders[name]),
                default=route.placement.index(plan.holders[name][0]),
            )
            for name, chunks in users.items()
        }

    def _visits(self, plan: Plan, findings: Findings, most_visits: int) -> tuple[int, ...]:
        """The segments in the order in which the step comes to them. It starts at the first and ends at the last."""
        modules = dict(self._root.named_modules())
        called = (_segment(plan, path, modules[path]) for path in findings.calls)
        visits = [segment for segment, _ in itertools.groupby(s for s in called if s is not None)]
        segments = _merge(tuple(range(len(plan.cuts) + 1)), tuple(visits))
        if segments[-1] != len(plan.cuts):
            segments += (len(plan.cuts),)
        if len(segments) > most_visits * (len(plan.cuts) + 1):
            raise _TooLongError(
                f"The step goes back and forth between the stages {len(segments)} times. Choose "
                "`PPAlignStrategy(cuts=[...])` outside the loop that does this."
            )
        return segments

    def _assign(self, plan: Plan, route: Route, lessons: Lessons) -> Plan:
        """Decide which stages hold each parameter and buffer. A stage never gives up what it held before."""
        names = {id(tensor): name for name, tensor in (*self._root.named_parameters(), *self._root.named_buffers())}
        parameters = dict(self._root.named_parameters())
        used: dict[str, list[int]] = {name: [] for name in names.values()}
        homes: dict[str, int] = {}
        for path, segment in route.layers.items():
            layer, closed = self._root.get_submodule(path), path not in route.opened
            for tensor in (*layer.parameters(recurse=closed), *layer.buffers()) if segment is not None else ():
                if closed or isinstance(tensor, nn.Parameter):
                    homes.setdefault(names[id(tensor)], plan.stage_of(segment or 0))
                    used[names[id(tensor)]] += [plan.stage_of(segment or 0)] * (closed and path in route.probed)
        everywhere = {tensor_name(path) for path in route.glue_writes}
        everywhere.update(names[id(p)] for m in self._root.modules() if isinstance(m, METRICS) for p in m.parameters())
        ghosted = plan.ghosted | parameters.keys() | ({tensor_name(path) for path in route.layer_writes} & used.keys())
        holders = dict(plan.holders)
        for name, stages in used.items():
            readers = [route.placement[chunk] for chunk in sorted(lessons.users.get(name, ()))]
            if name in everywhere:
                stages = list(range(plan.stages))
            elif name in parameters:
                stages = stages + readers
            elif name not in homes:
                continue
            elif name in ghosted and set(readers) - {homes[name]}:
                raise CutError(f"The step reads `{name}` outside the layer that keeps it. Read it inside that layer.")
            stages = [*holders.get(name, ()), *stages] or [homes.get(name, plan.stages - 1)]
            holders[name] = tuple(dict.fromkeys(stages))
        return dataclasses.replace(plan, holders=holders, ghosted=frozenset(ghosted))


class _TooLongError(CutError):
    """Opening layers cannot help with this one."""


def _chunks_of(calls: list[str], route: Route, old: Route) -> list[int]:
    """The chunk in which each call runs."""
    not_before, chunks, chunk = old.not_before if old.segments == route.segments else {}, [], 0
    for path in calls:
        earliest = max(chunk, not_before.get(path, 0))
        if route.layers[path] in route.segments[earliest:]:
            chunk = route.segments.index(route.layers[path], earliest)
        chunks.append(chunk)
    return chunks


def _meeting_places(
    first_called_in: Mapping[str, int], route: Route, old: Route, layers: Mapping[str, nn.Module]
) -> dict[str, int]:
    """A micro-batch that skips a detour would reach a layer in an earlier chunk than one that takes it."""
    places = dict(old.not_before) if old.segments == route.segments else {}
    for path, chunk in first_called_in.items():
        if route.layers[path] is not None and any(isinstance(m, OrderedSyncBatchNorm) for m in layers[path].modules()):
            places[path] = chunk
    return places


def _segment(plan: Plan, path: str, module: nn.Module) -> int | None:
    if path in plan.segment_of:
        return plan.segment_of[path]
    # Its parent was opened after the plan was made.
    segment = next((plan.segment_of[parent] for parent in lineage(path) if parent in plan.segment_of), None)
    begins_chunk = any(parent in plan.cuts for parent in lineage(path))
    return segment if has_state(module) or begins_chunk else None


def _merge(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    """The shortest sequence that holds both in order; `first` itself, if that will do."""
    lengths = [[row + column for column in range(len(second) + 1)] for row in range(len(first) + 1)]
    for row, column in itertools.product(range(len(first)), range(len(second))):
        same = first[row] == second[column]
        lengths[row + 1][column + 1] = 1 + (
            lengths[row][column] if same else min(lengths[row][column + 1], lengths[row + 1][column])
        )
    merged, row, column = [], len(first), len(second)
    while row or column:
        same = row > 0 and column > 0 and first[row - 1] == second[column - 1]
        from_first = row > 0 and (same or not column or lengths[row - 1][column] <= lengths[row][column - 1])
        merged.append(first[row - 1] if from_first else second[column - 1])
        row, column = row - from_first, column - (same or not from_first)
    return tuple(merged[::-1])
