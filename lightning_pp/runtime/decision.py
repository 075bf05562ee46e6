"""Decide, on one rank, how a step runs: pipelined or in lockstep, and in micro-batches or unsplit.

Splitting a batch can change the loss, and some steps cannot be cut into stages. The split check picks a rung, which
says how the micro-batches' results are combined, and planning finds a route, which says how the step runs over the
stages. Each can invalidate the other, so the two repeat until they agree. Lockstep is the fallback if either fails.
"""

import dataclasses
import operator
from collections.abc import Sequence
from typing import NamedTuple

from lightning_pp.distributed.failures import Failure
from lightning_pp.errors import (
    OUT_OF_MEMORY,
    CutError,
    NoRoomError,
    PipelineError,
    StateError,
    UncheckedError,
    UncuttableError,
)
from lightning_pp.microbatch.doubts import Doubt
from lightning_pp.microbatch.ladder import MOST_EVALUATION_VISITS, Climb, Ladder, OneMicroBatch
from lightning_pp.microbatch.splitting import MicroBatch
from lightning_pp.microbatch.verdict import KEEP_APART, Policy, Rung, Verdict, does_not_fit, uncuttable
from lightning_pp.planning.step_planner import MOST_VISITS, Joining, StepPlanner
from lightning_pp.replay.intercept import Interceptor
from lightning_pp.replay.plan import Plan, Request, Route
from lightning_pp.runtime.work import BatchWork
from lightning_pp.state.rest import TO_A_HOOK
from lightning_pp.utilities.call_sites import described
from lightning_pp.utilities.rng_state import RngState

_MOST_CHECKS = 8  # split checks of one batch
_CHANGES = operator.attrgetter("watched", "glue_writes", "layer_writes")
_SENT = operator.attrgetter("joined", "parameters", "timing", "only_logs")


class Decision(NamedTuple):
    plan: Plan | None
    route: Route | None  # None if the step runs in lockstep
    verdict: Verdict | None  # for this batch and later ones
    whole: Verdict | None = None  # why this batch must stay whole, if it must
    has_checked: bool = False
    idle_share: float | None = None  # predicted for a run in micro-batches
    warnings: tuple[str, ...] = ()
    keeps_route: bool = False  # true if there was no dry run, so only the route's joins can have changed


class Decider:
    def __init__(
        self, work: BatchWork, interceptor: Interceptor, rng: RngState, request: Request, is_large: bool = False
    ) -> None:
        self.planned_from: MicroBatch | None = None  # the micro-batch of the latest dry run
        self._work, self._task, self._standing = work, work.task, work.standing
        self._interceptor, self._rng, self._request = interceptor, rng, request
        self._is_large = is_large

    def decide(self, plan: Plan | None, route: Route | None, cause: Failure | None) -> Decision:
        """Decide how the batch runs. `cause` is the failure that stopped the last attempt at it, if any."""
        task = self._task
        try:
            decision = self._decide(plan, route, cause)
        except CutError as error:
            if task.training and self._request.bitwise:
                raise
            decision = self._uncuttable(plan, route, str(error))
        if task.effect and decision.route is not None and decision.whole is None:
            decision = self._with_effect(plan, decision, task.effect)
        return decision._replace(keeps_route=self.planned_from is None)

    def can_improve(self, plan: Plan, route: Route) -> bool:
        """Return whether other cuts would be clearly better now. This takes only probes, and no split check."""
        verdict = self._standing.verdict
        if route.waits_for_all:
            self._request = dataclasses.replace(self._request, schedule="gpipe")
        step_planner = self._step_planner(self._work.micro_batches, 0, verdict.joining if verdict else Joining())
        return step_planner.can_improve(plan, route)

    def _decide(self, plan: Plan | None, route: Route | None, cause: Failure | None) -> Decision:
        work, task, verdict = self._work, self._task, self._standing.verdict
        joining, index = verdict.joining if verdict else Joining(), cause.micro_batch if cause else 0
        if task.why_lockstep is not None:
            return self._in_lockstep(plan, Verdict(Rung.WHOLE, task.why_lockstep), can_probe=False)
        if plan is not None and len(set(plan.placement)) < plan.stages:  # a pipeline needs a layer on every stage
            return self._in_lockstep(plan, Verdict(Rung.APART if self._stays_apart else Rung.WHOLE))
        if cause is not None and cause.is_a(UncuttableError):
            raise UncuttableError(cause.text)
        may_check = task.policy is not Policy.APART and (verdict is None or joining.joins is not None)
        pieces = work.micro_batches if work.is_whole or not may_check else work.pieces_to_check()
        if len(pieces) < 2 and verdict is None and task.policy.has_whole_batches:
            return self._in_lockstep(plan, None)._replace(whole=work.refusal)
        if not may_check or len(pieces) < 2:
            return self._uncheckable(plan, route, cause, index)
        if cause and cause.is_a(CutError) and not cause.is_a(UncheckedError):
            try:
                found = self._cut(work.micro_batches, index, joining, plan, route, cause)
            except (PipelineError, *OUT_OF_MEMORY):
                raise
            except Exception as error:  # the step may still work on the whole batch
                return Decision(plan, route, verdict, _once(error, cause), has_checked=True)
            if joining.fits(found[1].layers) and route and _changes_alike(route, found[1]):
                return Decision(*found, verdict)
            (plan, route), cause = found, None
            if route.layers.terms != joining.terms:  # probes may not show why one has been ruled out
                joining = Joining(None, joining.draws, joining.opened, terms=route.layers.terms)
        return self._checked(pieces, plan, route, joining, cause, min(index, len(pieces) - 1))

    def _uncheckable(self, plan: Plan | None, route: Route | None, cause: Failure | None, index: int) -> Decision:
        """Decide only the route, for a batch that gets no split check."""
        verdict, whole = self._standing.verdict, None
        joining = verdict.joining if verdict else Joining()
        # Only a check could explain such a failure. It comes from another replica, whose batch has been split.
        if cause is not None and (cause.is_a(UncheckedError) or not cause.is_a(CutError)):
            assert route is not None
            return Decision(plan, route, verdict, _once(self._work.error, cause))
        try:
            plan, route = self._cut(self._work.micro_batches, index, joining, plan, route, cause)
        except NoRoomError as error:
            if self._work.refusal is None:
                raise
            raise PipelineError(does_not_fit(self._task.name, self._work.refusal, error.detail)) from None
        if joining.joins is not None and not joining.fits(route.layers):
            verdict, whole = None, Verdict(Rung.WHOLE)  # until the next check, since the calls have other keys now
            route = dataclasses.replace(route, joins=None)
        return Decision(plan, route, verdict, whole)

    def _checked(
        self,
        pieces: Sequence[MicroBatch],
        plan: Plan | None,
        route: Route | None,
        joining: Joining,
        cause: Failure | None,
        index: int,
    ) -> Decision:
        work, task = self._work, self._task
        request = dataclasses.replace(self._request, micro_batches=len(work.micro_batches))
        ladder = Ladder(task, work.batch, pieces, self._interceptor, self._rng, request, self._is_large)
        doubt = work.error if cause and isinstance(work.error, Doubt) else None
        is_first = plan is None
        while True:
            climb = ladder.climb(plan, route, joining, doubt, index)
            verdict = climb.verdict
            is_answered = doubt is not None or (cause is not None and cause.is_a(UncheckedError))
            if cause and verdict.joining.joins and (not is_answered or work.checks >= _MOST_CHECKS):
                climb = Climb(_once(work.error, cause), climb.exploration, is_lasting=False)
            if climb.verdict.rung is Rung.WHOLE:
                return self._whole(ladder, climb, None if is_first else plan, route, cause)
            is_opened_alike = verdict.joining._replace(joins=None) == joining._replace(joins=None)
            if route and is_opened_alike and joining.fits(route.layers) and _sends_alike(route, verdict):
                found = plan, dataclasses.replace(route, joins=verdict.joining.joins)
            else:
                found = self._cut_for(climb, None if is_first else plan, route, min(index, len(work.micro_batches) - 1))
            if verdict.joining.joins is None or verdict.joining.fits(found[1].layers):
                return Decision(*found, verdict, None, True, _idle_share(climb), verdict.warnings)
            plan, route = found
            joining = Joining(None, verdict.joining.draws, route.layers.opened, terms=route.layers.terms)

    def _cut_for(self, climb: Climb, plan: Plan | None, route: Route | None, index: int) -> tuple[Plan | None, Route]:
        micro_batches, verdict = self._work.micro_batches, climb.verdict
        if plan is None and verdict.rung is Rung.TAIL:
            self._request = dataclasses.replace(self._request, schedule="gpipe")
        elif plan is None and verdict.joining.joins is not None and climb.exploration is not None:
            plan = climb.exploration.plan  # so that opening a loss's layer moves no cut
        return self._cut(micro_batches, index, verdict.joining, plan, route, None)

    def _whole(
        self, ladder: Ladder, climb: Climb, plan: Plan | None, route: Route | None, cause: Failure | None
    ) -> Decision:
        task, verdict, standing = self._task, climb.verdict, self._standing
        if task.training and self._request.bitwise:
            raise PipelineError(f"`bitwise=True` needs micro-batches, but {verdict.reason}.") from self._work.error
        ladder.require_room_for_whole(verdict, self._work.error)
        # A problem that was caught at run time will be caught again, so later batches may still be split.
        if route is None or standing.is_restless or (climb.is_lasting and cause is None):
            return self._in_lockstep(plan, verdict)._replace(idle_share=_idle_share(climb))
        return Decision(plan, route, standing.verdict, verdict, True, _idle_share(climb))

    @property
    def _stays_apart(self) -> bool:
        """Return whether the user wants each micro-batch to be a batch of its own, also in lockstep."""
        return not self._task.policy.has_whole_batches

    def _uncuttable(self, plan: Plan | None, route: Route | None, error: str) -> Decision:
        verdict = uncuttable(error, self._stays_apart)
        if route is None or self._standing.is_restless:
            return self._in_lockstep(plan, verdict)
        return Decision(plan, route, self._standing.verdict, verdict, True)

    def _with_effect(self, plan: Plan | None, decision: Decision, effect: str) -> Decision:
        if not self._request.bitwise or not self._stays_apart:
            return self._in_lockstep(plan, Verdict(Rung.APART if self._stays_apart else Rung.WHOLE, effect, TO_A_HOOK))
        message = (
            f"`{self._task.name}` runs several times for a batch, and not equally often on all stages, but {effect}. "
            "Make that change in a hook such as `on_train_batch_end`, or leave out `bitwise`."
        )
        return decision._replace(warnings=(*decision.warnings, message))

    def _in_lockstep(self, plan: Plan | None, verdict: Verdict | None, can_probe: bool = True) -> Decision:
        work, task = self._work, self._task
        pieces = work.micro_batches if self._stays_apart or not can_probe else task.splitter.split_in_one(work.batch)
        if task.calibration() is None:
            task.dry_run(pieces[0], None)
        if plan is None:
            # Nothing overlaps, so further chunks and recomputation would gain nothing.
            self._request = dataclasses.replace(self._request, recompute=False)
            try:
                step_planner = self._step_planner(pieces[:1], 0, Joining())
                plan = step_planner.for_lockstep(can_probe, task.training)
                if task.needs_second_trial:
                    step_planner.for_lockstep(can_probe, task.training)
            except NoRoomError as error:
                if not (why := verdict or work.refusal) or not why.remedy:
                    raise
                raise PipelineError(does_not_fit(task.name, why, error.detail)) from None
        if verdict and len(set(plan.placement)) < plan.stages:
            verdict = Verdict(verdict.rung, "the model has fewer layers than there are stages")
        return Decision(plan, None, verdict, verdict, verdict is not None)

    def _cut(
        self,
        micro_batches: Sequence[MicroBatch],
        index: int,
        joining: Joining,
        plan: Plan | None,
        route: Route | None,
        cause: Failure | None,
    ) -> tuple[Plan | None, Route]:
        step_planner = self._step_planner(micro_batches, index, joining)
        most_visits = MOST_VISITS if self._task.training else MOST_EVALUATION_VISITS
        found = step_planner.cut(plan, route, most_visits)
        if plan and route and cause and found == (plan, route) and not cause.is_a(StateError):
            found = step_planner.generalise(plan, route, cause.layer) if self._task.training or cause.layer else found
        if cause is not None and found == (plan, route):
            raise CutError(cause.text)
        return found

    def _step_planner(self, micro_batches: Sequence[MicroBatch], index: int, joining: Joining) -> StepPlanner:
        self.planned_from = micro_batches[index]
        window = self._task.overlaps
        request = dataclasses.replace(self._request, micro_batches=window or len(micro_batches), are_batches=window > 0)
        work = OneMicroBatch(self._task, self.planned_from, index)
        return StepPlanner(work, self._interceptor, self._rng, request, joining)


def _once(error: Exception | None, cause: Failure) -> Verdict:
    """Return the verdict for a batch that failed in micro-batches, for a reason that no split check found."""
    reason = f"on micro-batches {described(error)}" if error else cause.text
    return Verdict(Rung.WHOLE, reason, f"To let them overlap, make it work on any part of a batch. Or {KEEP_APART}.")


def _changes_alike(first: Route, second: Route) -> bool:
    """Return whether the step changes the same state on both routes, so that no new split check is needed."""
    return _CHANGES(first.effects) == _CHANGES(second.effects)


def _sends_alike(route: Route, verdict: Verdict) -> bool:
    """Return whether the route already sends what the verdict's joins need, so that no new dry run is needed."""
    old, new = route.joins, verdict.joining.joins
    return old is not None and new is not None and _SENT(old) == _SENT(new)


def _idle_share(climb: Climb) -> float | None:
    forecast = climb.exploration.plan.forecast if climb.exploration else None
    return forecast.idle_share if forecast and forecast.micro_batches > 1 else None
