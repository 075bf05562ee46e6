"""Plan from one micro-batch: probe the uncut step, choose the cuts, and check them in a dry run.

The result is a plan, which places the layers on stages, and a route, which says how one kind of step runs over them.
One micro-batch shows only one path through the step, so planning runs on the first batch of each kind of step, and
again whenever a micro-batch takes a path that the route does not cover. Later planning only adds to what is known, and
leaves the layers where they are.
"""

import bisect
import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from lightning_pp._compat.old_torch import SHOWS_SAVING_HOOKS
from lightning_pp._compat.torch_internals import NEEDS_VALUES
from lightning_pp.errors import CutError, LeakError, PipelineError, UncuttableError
from lightning_pp.placeholders.hoisting import Hoisting, TermFinder
from lightning_pp.placeholders.terms import Terms, combined, has_any, ruled_out
from lightning_pp.planning.by_weights import plan_by_weights
from lightning_pp.planning.cuts import Row, canonical_path
from lightning_pp.planning.dry_run import DryRunner, Lessons, own_gradients
from lightning_pp.planning.holders import assign_holders, find_homes, holders_by_layer
from lightning_pp.planning.probe import Findings, probe
from lightning_pp.planning.search import Planner
from lightning_pp.planning.visits import chunks_of, merge_visits, segment_of, visits_of, with_synchronised_chunks
from lightning_pp.replay.batch_draws import BatchDraws
from lightning_pp.replay.chunks import Work
from lightning_pp.replay.intercept import Interceptor, Layers
from lightning_pp.replay.joins import Joins
from lightning_pp.replay.plan import LayerMap, Plan, Request, Route
from lightning_pp.schedule.generators import SPLITTING_BACKWARD
from lightning_pp.state.cells import tensor_name
from lightning_pp.state.views import STATISTICS
from lightning_pp.utilities.layers import find_layers, is_synchronised, lineage, openable
from lightning_pp.utilities.rng_state import RngState

MOST_VISITS = 32  # visits to each segment in one step; each visit replays all the earlier ones


class Joining(NamedTuple):
    """A route needs these settings to give the whole batch's results. By default micro-batches stay apart."""

    joins: Joins | None = None
    draws: BatchDraws = BatchDraws()
    opened: frozenset[str] = frozenset()  # the joins' keys are valid only if exactly these layers are opened
    recomputes: bool = False  # whether all chunks recompute, so that every micro-batch can wait for its backward
    # The keys depend on these weight terms too. With None, planning looks for none.
    terms: Terms | None = None

    def fits(self, layers: LayerMap) -> bool:
        """Return whether the step's calls have the same keys with these layers as in the joins."""
        return (self.opened, self.terms) == (layers.opened, layers.terms)


class Exploration(NamedTuple):
    plan: Plan
    opened: set[str]
    findings: Findings
    terms: Terms | None = None


class StepPlanner:
    """The planner needs the whole model. It leaves the model and the RNG state as it found them."""

    def __init__(
        self, work: Work, interceptor: Interceptor, rng: RngState, request: Request, joining: Joining | None = None
    ) -> None:
        self._work, self._interceptor, self._rng, self._request = work, interceptor, rng, request
        self._root, self._joining = interceptor.root, joining or Joining()
        self._terms = self._joining.terms
        if self._joining.recomputes:
            self._request = dataclasses.replace(request, recompute=True)

    def cut(
        self, plan: Plan | None, route: Route | None, most_visits: int = MOST_VISITS, also_open: Iterable[str] = ()
    ) -> tuple[Plan, Route]:
        opened = self._opened_so_far(plan, route) | openable(self._root, also_open)
        # A layer may leak in a way that the probe cannot see. With every op on the tape, none can.
        everything = openable(self._root, dict(self._root.named_modules()))
        errors = []
        with on_trial(self._root, self._rng):
            while True:
                try:
                    return self._attempt(plan, route, opened, most_visits)
                except UncuttableError:
                    raise
                except CutError as error:
                    errors.append(error)
                    leaking = openable(self._root, [error.layer] if isinstance(error, LeakError) else ()) - opened
                    if has_any(self._terms) and not leaking:
                        self._terms = ruled_out(self._terms)
                        continue
                    if opened >= everything:
                        raise errors[0] from errors[0].__cause__
                    opened = opened | (leaking or everything)

    def explore(self, plan: Plan | None, route: Route | None, most_visits: int = MOST_VISITS) -> Exploration:
        """Return what probes alone can tell. There is no dry run, so the weights need no values."""
        with on_trial(self._root, self._rng):
            return self._explore(plan, self._opened_so_far(plan, route), most_visits)

    def can_improve(self, plan: Plan, route: Route) -> bool:
        """Return whether other cuts would be clearly better for the model as it is now."""
        _, opened, findings, _ = self.explore(None, route)
        row = Row(find_layers(self._root, opened), opened, findings)
        return Planner(row, self._request).improves_on(plan, self._root)

    def generalise(self, plan: Plan, route: Route, leaking: str) -> tuple[Plan, Route]:
        """Trade speed for generality, after a micro-batch left the route in the real run but not during planning."""
        if not leaking and route.sending_everything() != route:
            return plan, route.sending_everything()
        if not leaking and has_any(route.layers.terms):
            self._terms = ruled_out(route.layers.terms)
            return self.cut(plan, route)
        return self.cut(plan, route, also_open=[leaking] if leaking else dict(self._root.named_modules()))

    def for_lockstep(self, can_probe: bool, is_training: bool) -> Plan:
        """Make a first plan for lockstep. If the step fails in the probe, plan by weights and let the run raise."""
        root, request = self._root, self._request
        try:
            if can_probe:
                plan, _, findings, _ = self.explore(None, None)
                return holders_by_layer(root, plan, set(map(tensor_name, findings.effects.layer_writes)))
        except Exception as error:
            if isinstance(error, (PipelineError, *NEEDS_VALUES)) and not isinstance(error, CutError):
                raise
        statistics = {name for name, _ in root.named_buffers() if name.rpartition(".")[2] in STATISTICS}
        return holders_by_layer(root, plan_by_weights(root, request, is_training), statistics)

    def _probe(self, layers: Mapping[str, nn.Module], opened: set[str]) -> Findings:
        with own_gradients(self._root, ()):  # the step may run a backward of its own
            return probe(self._work, self._interceptor, self._rng, layers, opened, self._request, self._joining.draws)

    def _with_terms(self, layers: Mapping[str, nn.Module], opened: set[str], findings: Findings) -> Findings:
        """Look for weight terms, and return the findings with the work of each term counted at its layer."""
        is_possible = self._request.stages > 1 and self._request.shards == 1 and not self._request.bitwise
        if self._terms is None or not is_possible or not (findings.reads_weights or has_any(self._terms)):
            return findings
        if findings.writes_weights:  # a term could then come before the write, and not after it
            self._terms = ruled_out(self._terms)
            return findings
        finder = TermFinder()
        self._probe(Layers(layers, opened, lambda: finder), opened)
        self._terms = terms = combined(self._terms, finder.found())
        if not has_any(terms):
            return findings
        try:
            moved = self._probe(Layers(layers, opened, lambda: Hoisting(terms)), opened)
        except CutError:
            self._terms = ruled_out(terms)
        else:
            findings.profile = moved.profile
        return findings

    def _opened_so_far(self, plan: Plan | None, route: Route | None) -> set[str]:
        return (
            set(route.layers.opened if route else plan.opened if plan else self._around_cuts()) | self._joining.opened
        )

    def _around_cuts(self) -> set[str]:
        targets = [canonical_path(self._root, cut) for cut in self._request.cuts or ()]
        return openable(self._root, (parent for target in targets for parent in list(lineage(target))[1:]))

    def _explore(self, plan: Plan | None, opened: set[str], most_visits: int) -> Exploration:
        """Probe until no more layers need opening."""
        while True:
            layers = find_layers(self._root, opened)
            findings = self._probe(layers, opened)
            if plan is not None:
                visits_of(self._root, plan, findings.calls, most_visits)
            more = openable(self._root, findings.leaks) - opened
            findings = findings if more else self._with_terms(layers, opened, findings)
            if not more and plan is None:
                row = Row(layers, opened, findings)
                if not (more := row.to_open(self._request)):
                    plan = Planner(row, self._request).plan(self._root)
            if not more:
                assert plan is not None
                return Exploration(plan, opened, findings, self._terms)
            opened = opened | more

    def _attempt(self, plan: Plan | None, old: Route | None, opened: set[str], most_visits: int) -> tuple[Plan, Route]:
        plan, opened, findings, _ = self._explore(plan, opened, most_visits)
        layers, visits = find_layers(self._root, opened), visits_of(self._root, plan, findings.calls, most_visits)
        old = old or Route(visits, ())
        route = self._draft(plan, old, merge_visits(old.segments, visits), opened, layers, findings)
        if not route.is_followed:
            return plan, route
        dry_runner = DryRunner(self._work, self._interceptor, self._rng, findings.rounding, findings.unshared)
        route, lessons = _dry_run(dry_runner, route)
        route = _informed(route, old, lessons)
        if lagging := dry_runner.lagging_state(route):
            cause = f"An early chunk of the step reads state that a later one changes, among {lagging}"
            remedy = "Change it before the first layer, or in a hook such as `on_train_batch_end`."
            if not route.bitwise:
                raise UncuttableError(f"{cause}, and would see an older value if micro-batches overlapped. {remedy}")
            result = "Micro-batches overlap, so it sees an older value, and results differ from one process's."
            warnings.warn(f"{cause}. {result} {remedy}", stacklevel=1)
        plan = assign_holders(self._root, plan, route, lessons)
        if route.bitwise and torch.is_grad_enabled():
            known = old.homes if old.segments == route.segments else {}
            route = dataclasses.replace(route, homes=find_homes(self._root, plan, route, lessons, known))
        return plan, route

    def _draft(
        self,
        plan: Plan,
        old: Route,
        segments: tuple[int, ...],
        opened: set[str],
        layers: Mapping[str, nn.Module],
        findings: Findings,
    ) -> Route:
        """Build as much of the route as a probe can tell."""
        probed, request, has_backward = old.layers.probed | set(findings.calls), self._request, torch.is_grad_enabled()
        layer_map = LayerMap(
            {path: segment_of(plan, path, module) for path, module in layers.items()},
            frozenset(opened),
            probed,
            frozenset(path for path in layers.keys() - probed if request.bitwise or is_synchronised(layers[path])),
            old.layers.not_before if old.segments == segments else {},
            self._terms,
        )
        chunks = chunks_of(findings.calls, segments, layer_map)
        route = Route(
            segments,
            tuple(map(plan.stage_of, segments)),
            with_synchronised_chunks(layer_map, dict(zip(findings.calls[::-1], chunks[::-1], strict=True)), layers),
            old.effects.plus(findings.effects),
            joins=self._joining.joins,
            batch_draws=self._joining.draws,
            recomputed=frozenset(
                c for c, s in enumerate(segments) if has_backward and (request.recomputes(s) or s in plan.recomputed)
            ),
            bitwise=request.bitwise,
        )
        split = plan.schedule in SPLITTING_BACKWARD and not route.waits_for_all
        first_calls = [bisect.bisect_left(chunks, chunk) for chunk in range(len(segments))]
        # With `bitwise`, a gradient is added up in autograd's own order.
        defers = split and route.is_cut and not route.bitwise and has_backward and (old.defers or not old.placement)
        costs = findings.profile.costs(first_calls, split, [c in route.recomputed for c in range(len(segments))])
        return dataclasses.replace(route, costs=costs, defers=defers and SHOWS_SAVING_HOOKS)


@contextlib.contextmanager
def on_trial(root: nn.Module, rng: RngState) -> Iterator[None]:
    # TorchScript keeps a module's buffers where the views of its state do not look.
    scripted = (module for module in root.modules() if isinstance(module, torch.jit.ScriptModule))
    backups = [(buffer, buffer.clone()) for module in scripted for buffer in module.buffers(recurse=False)]
    try:
        with rng.preserved(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for buffer, backup in backups:
            if not torch.equal(buffer, backup):  # it may be an expanded constant
                buffer.data.copy_(backup)


def _dry_run(dry_runner: DryRunner, route: Route) -> tuple[Route, Lessons]:
    if route.defers:
        # A hook on a weight's transpose, say, cannot be seen in the graph. Such a model keeps its backward whole.
        with contextlib.suppress(RuntimeError):  # a CutError is one
            return route, dry_runner.dry_run(route)
    route = dataclasses.replace(route, defers=False)
    return route, dry_runner.dry_run(route)


def _informed(route: Route, old: Route, lessons: Lessons) -> Route:
    """Return the route with the lessons of this dry run added to those of earlier ones."""
    same_chunks = old.segments == route.segments
    readers = dict(old.readers) if same_chunks else {}
    for offer, found in lessons.readers.items():
        readers[offer] = readers.get(offer, frozenset()) | found
    carried = frozenset(lessons.carried | (old.effects.carried if same_chunks else set()))
    watched = route.effects.watched.union(*lessons.attributes.values())
    effects = dataclasses.replace(route.effects, watched=watched, carried=carried)
    return dataclasses.replace(route, readers=readers, effects=effects, has_strays=old.has_strays or lessons.has_strays)
