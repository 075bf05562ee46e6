"""Decide, on one rank, how a step is to run: on which rung, and over which route."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_pp.errors import CutError, NoRoomError, PipelineError
from lightning_pp.microbatch.doubts import Doubt
from lightning_pp.microbatch.ladder import MOST_EVALUATION_VISITS, Climb, Ladder, OneMicroBatch, described
from lightning_pp.microbatch.verdict import KEEP_APART, Policy, Rung, Verdict, does_not_fit
from lightning_pp.partition.intercept import Interceptor
from lightning_pp.partition.microbatches import MicroBatch
from lightning_pp.partition.plan import Plan, Request, Route
from lightning_pp.partition.streams import Streams
from lightning_pp.partition.survey import Joining, Surveyor
from lightning_pp.runtime.failures import Failure
from lightning_pp.runtime.standing import Standing
from lightning_pp.runtime.work import BatchWork

_MOST_CHECKS = 8  # of one batch


class Decision(NamedTuple):
    plan: Plan | None
    route: Route
    verdict: Verdict | None  # for this batch and later ones
    whole: Verdict | None = None  # why this batch must stay whole, if it must
    has_checked: bool = False
    idle_share: float | None = None  # as predicted for micro-batches
    warnings: tuple[str, ...] = ()
    keeps_route: bool = False  # whether there has been no dry run, so that only the route's joins can be new


class Decider:
    def __init__(
        self,
        work: BatchWork,
        standing: Standing,
        interceptor: Interceptor,
        streams: Streams,
        request: Request,
        is_large: bool,
    ) -> None:
        self.surveyed: MicroBatch | None = None  # the micro-batch of the latest dry run
        self._work, self._task, self._standing = work, work.task, standing
        self._interceptor, self._streams, self._request = interceptor, streams, request
        self._is_large = is_large
        self._warnings: list[str] = []

    def decide(self, plan: Plan | None, route: Route | None, cause: Failure | None) -> Decision:
        """`cause` is what stopped the last attempt at this batch."""
        decision = self._decide(plan, route, cause)
        return decision._replace(warnings=(*self._warnings, *decision.warnings), keeps_route=self.surveyed is None)

    def _decide(self, plan: Plan | None, route: Route | None, cause: Failure | None) -> Decision:
        work, task, verdict = self._work, self._task, self._standing.verdict
        joining, index = verdict.joining if verdict else Joining(), cause.micro_batch if cause else 0
        if not task.pipelined:
            return Decision(plan, self._surveyor(work.micro_batches, 0, joining).whole(), verdict)
        may_check = task.policy is not Policy.APART and (verdict is None or joining.joins is not None)
        pieces = (
            work.micro_batches
            if work.is_whole or not may_check
            else task.pieces_to_check(work.batch, work.micro_batches)
        )
        if not may_check or len(pieces) < 2:
            return self._uncheckable(plan, route, cause, index)
        if cause and cause.is_a(CutError):
            plan, route = self._cut(work.micro_batches, index, joining, plan, route, cause)
            if route.joins is None and joining.joins is not None:
                return self._alone(plan, route)
            if route.opened == joining.opened and route.joins is not None:
                return Decision(plan, route, verdict)
            cause = None
        return self._checked(pieces, plan, route, joining, cause, min(index, len(pieces) - 1))

    def _uncheckable(self, plan: Plan | None, route: Route | None, cause: Failure | None, index: int) -> Decision:
        """Only the route is decided."""
        verdict, whole = self._standing.verdict, None
        joining = verdict.joining if verdict else Joining()
        if cause is not None and not cause.is_a(CutError):  # other replicas' batches have been split
            assert route is not None
            return Decision(plan, route, verdict, _once(self._work.error, cause))
        try:
            plan, route = self._cut(self._work.micro_batches, index, joining, plan, route, cause)
        except NoRoomError as error:
            if self._work.refusal is None:
                raise
            raise PipelineError(does_not_fit(self._task.name, self._work.refusal, error.detail)) from None
        if joining.joins is not None and (route.joins is None or route.opened != joining.opened):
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
        ladder = Ladder(task, work.batch, pieces, self._interceptor, self._streams, request, self._is_large)
        doubt = work.error if cause and isinstance(work.error, Doubt) else None
        is_first = plan is None
        while True:
            climb = self._climb(ladder, plan, route, joining, doubt, index)
            verdict = climb.verdict
            if cause and verdict.joining.joins and (doubt is None or work.checks >= _MOST_CHECKS):
                climb = Climb(_once(work.error, cause), climb.exploration, is_lasting=False)
            if climb.verdict.rung is Rung.WHOLE:
                return self._whole(ladder, climb, None if is_first else plan, route, cause)
            if (
                route
                and verdict.joining._replace(joins=None) == joining._replace(joins=None)
                and _sends_alike(route, verdict)
            ):
                found = plan, dataclasses.replace(route, joins=verdict.joining.joins)
            else:
                found = self._cut_for(climb, None if is_first else plan, route, min(index, len(work.micro_batches) - 1))
            if verdict.joining.joins is None or (found[1].joins and found[1].opened == verdict.joining.opened):
                return Decision(*found, verdict, None, True, _idle_share(climb), verdict.warnings)
            if found[1].joins is None:  # the last stage runs it alone
                return self._alone(*found)
            (plan, route), joining = found, Joining(None, verdict.joining.draws, found[1].opened)

    def _climb(self, ladder: Ladder, plan: Plan | None, route: Route | None, *rest: Any) -> Climb:
        try:
            return ladder.climb(plan, route, *rest)
        except CutError:
            if self._task.training:
                raise
            return Climb(Verdict(Rung.WHOLE if self._task.policy is Policy.FREE else Rung.APART), None)

    def _cut_for(self, climb: Climb, plan: Plan | None, route: Route | None, index: int) -> tuple[Plan | None, Route]:
        micro_batches, verdict = self._work.micro_batches, climb.verdict
        if plan is None and verdict.rung is Rung.TAIL:
            self._request = dataclasses.replace(self._request, schedule="gpipe")
        elif plan is None and verdict.joining.joins is not None and climb.exploration is not None:
            plan = climb.exploration.plan  # so that opening a loss's layer moves no cut
        return self._cut(micro_batches, index, verdict.joining, plan, route, None)

    def _alone(self, plan: Plan | None, route: Route) -> Decision:
        verdict = Verdict(Rung.WHOLE if self._task.policy is Policy.FREE else Rung.APART)
        return Decision(plan, route, verdict, verdict if verdict.rung else None, True)

    def _whole(
        self, ladder: Ladder, climb: Climb, plan: Plan | None, route: Route | None, cause: Failure | None
    ) -> Decision:
        task, verdict, standing = self._task, climb.verdict, self._standing
        # What the guards have caught once they will catch again, so later batches may still be split.
        is_lasting = route is None or standing.is_restless or (climb.is_lasting and cause is None)
        ladder.require_room_for_whole(verdict, self._work.error)
        if route is None or is_lasting:
            try:
                whole = task.splitter.split_in_one(self._work.batch)
                plan, route = self._cut(whole, 0, Joining(), plan, route, None)
            except NoRoomError as error:
                raise PipelineError(does_not_fit(task.name, verdict, error.detail)) from None
        lasting = verdict if is_lasting else standing.verdict
        return Decision(plan, route, lasting, verdict, True, _idle_share(climb))

    def _cut(
        self,
        micro_batches: Sequence[MicroBatch],
        index: int,
        joining: Joining,
        plan: Plan | None,
        route: Route | None,
        cause: Failure | None,
    ) -> tuple[Plan | None, Route]:
        surveyor = self._surveyor(micro_batches, index, joining)
        if self._task.training:
            return surveyor.repair(plan, route) if plan and route and cause else surveyor.cut(plan, route)
        try:
            found = surveyor.cut(plan, route, MOST_EVALUATION_VISITS)
            if cause is None or found != (plan, route):
                return found
            reason = cause.text
        except CutError as error:
            reason = str(error)
        self._warnings.append(
            f"`{self._task.name}` cannot be pipelined, so the last stage runs it alone, with the whole model. {reason}"
        )
        return plan, surveyor.whole()

    def _surveyor(self, micro_batches: Sequence[MicroBatch], index: int, joining: Joining) -> Surveyor:
        self.surveyed = micro_batches[index]
        request = dataclasses.replace(self._request, micro_batches=len(micro_batches))
        work = OneMicroBatch(self._task, self.surveyed, index)
        return Surveyor(work, self._interceptor, self._streams, request, joining)


def _once(error: Exception | None, cause: Failure) -> Verdict:
    """The verdict on a batch that has failed in micro-batches, for a reason that no check could find."""
    reason = f"on micro-batches {described(error)}" if error else cause.text
    return Verdict(Rung.WHOLE, reason, f"To let them overlap, make it work on any part of a batch. Or {KEEP_APART}.")


def _sends_alike(route: Route, verdict: Verdict) -> bool:
    """Whether the route carries what the verdict's joins need, so that no new dry run is called for."""
    old, new = route.joins, verdict.joining.joins
    if old is None or new is None:
        return False
    return (old.joined, old.parameters, old.timing, old.only_logs) == (
        new.joined,
        new.parameters,
        new.timing,
        new.only_logs,
    )


def _idle_share(climb: Climb) -> float | None:
    forecast = climb.exploration.plan.forecast if climb.exploration else None
    return forecast.idle_share if forecast and forecast.micro_batches > 1 else None
