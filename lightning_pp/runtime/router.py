"""Keep each step's route (how it runs over the stages) equal on all ranks, and plan again when it falls short."""

import contextlib
import logging
import warnings
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from lightning_pp.distributed.failures import Failure
from lightning_pp.microbatch.verdict import Verdict, advice_to_overlap, lost_overlap, verdict_line
from lightning_pp.parameters.moving import why_unmovable
from lightning_pp.planning.freezing import FreezeWatch
from lightning_pp.planning.table import summarise
from lightning_pp.replay.plan import Plan, Route
from lightning_pp.runtime.decision import Decider, Decision
from lightning_pp.runtime.stage import Stage
from lightning_pp.runtime.standing import CompiledRoute, Standing
from lightning_pp.runtime.task import Task
from lightning_pp.runtime.work import BatchWork
from lightning_pp.schedule.generators import GENERATORS, Generator, forward_only, gpipe
from lightning_pp.state.cells import tensor_name

log = logging.getLogger("lightning.pytorch.lightning_pp")  # so that it is shown, and silenced, with Lightning's
_OF_A_WINDOW = "The micro-batches are the batches of an accumulation window. Each stays whole."


class Answer(NamedTuple):
    failure: Failure | None  # the failure that planning could not repair
    error: Exception | None  # the exception that planning raised, only on the rank that planned
    whole: Verdict | None = None  # why this batch must run in lockstep
    has_checked: bool = False


class Router:
    def __init__(self, stage: Stage) -> None:
        self.standings: dict[str, Standing] = defaultdict(Standing)
        self._stage, self._ranks = stage, stage.ranks
        self._freezing = FreezeWatch(stage.root)

    def plan_step(self, work: BatchWork, replica: int, cause: Failure | None) -> Answer:
        """Plan from the failed micro-batch, or else the first, on the replica's last stage. All ranks call this."""
        stage, ranks, task, compiled = self._stage, self._ranks, work.task, work.standing.compiled
        stage.interceptor.look_for_aliases()  # a hook may have added one
        before = stage.weights.plan, compiled.route if compiled else None
        planning_rank, own = ranks.head_of(replica), None
        answer: Any = None
        if ranks.rank == planning_rank:
            decider = self._decider(work)
            try:
                answer = self._without_weights(work) or self._decide(decider, task, before, cause)
            except Exception as error:
                samples = (decider.planned_from or work.micro_batches[0]).samples
                share = f"{samples} of the batch's {sum(each.samples for each in work.micro_batches)} samples"
                answer, own = Failure.of(error, f"in the trial run of `{task.name}`, on {share}", ranks.rank), error
        ranks.fetch_requests.serve()
        answer = ranks.broadcast(answer, planning_rank)
        if isinstance(answer, Failure):
            return Answer(answer, own)
        decision, calibration, batch_norms_called = answer
        stage.batch_norms.expect(batch_norms_called)
        task.calibrate(calibration)
        if task.overlaps and decision.whole:  # the batches will run one by one, and be planned for that
            work.standing.why_whole = decision.whole
            return Answer(None, None, decision.whole)
        self._follow(task, decision, work.standing, was_planned=cause is None)
        is_stuck = (decision.plan, decision.route) == before and not (decision.whole or decision.has_checked)
        return Answer(cause if is_stuck else None, None, decision.whole, decision.has_checked)

    def follow_freezing(self, work: BatchWork, has_own_values: bool) -> None:
        """Move the cuts if other parameters are trained now. All ranks call this before each training batch.

        A stage `has_own_values` if it keeps attributes of its layers that the other stages do not have.
        """
        stage, ranks, task, compiled = self._stage, self._ranks, work.task, work.standing.compiled
        plan, request = stage.weights.plan, stage.request
        if ranks.stages == 1 or request.cuts is not None or request.bitwise or task.why_lockstep is not None:
            return
        if not self._freezing.is_due(task.closes_window) or plan is None or compiled is None or work.is_whole:
            return
        own = "a hook has changed a layer on its stage alone" if has_own_values else None
        own = own or why_unmovable(stage.weights, stage.optimizers())
        is_typical = not work.failure and len(work.micro_batches) >= plan.forecast.micro_batches
        obstacles, are_typical = zip(*ranks.exchange((own, is_typical)), strict=True)
        if not all(are_typical):  # such as an epoch's short last batch
            return
        self._freezing.note_look()
        obstacle, answer = next(filter(None, obstacles), None), None
        stage.interceptor.look_for_aliases()
        if ranks.rank == ranks.head_of(0):
            with contextlib.suppress(Exception):  # the present plan still works, or else the batch will say why not
                answer = self._decide_anew(work, plan, compiled.route, obstacle)
        ranks.fetch_requests.serve()
        answer = ranks.broadcast(answer, ranks.head_of(0))
        if isinstance(answer, str) and ranks.rank == 0:
            log.info("Other parameters are trained now, and other cuts would be faster. They stay, since %s.", answer)
        elif isinstance(answer, tuple):
            self._start_anew(work, *answer)

    def _decide_anew(self, work: BatchWork, plan: Plan, route: Route, obstacle: str | None) -> Any:
        """Decide as for a first batch if the cuts should move, or return the obstacle to that. Else return None."""
        with self._stage.planning(True, ()):
            if not self._decider(work).can_improve(plan, route):
                return None
        if obstacle:
            return obstacle
        answer = self._decide(self._decider(replace(work, standing=Standing())), work.task, (None, None), None)
        decision = answer[0]
        is_pipelined = decision.plan and decision.route and decision.whole is None
        return answer if is_pipelined else None

    def _start_anew(self, work: BatchWork, decision: Decision, calibration: Any, batch_norms_called: list[str]) -> None:
        """Follow a plan with other cuts. Every step's route was made for the old ones, so each is planned again."""
        stage, plan = self._stage, decision.plan
        assert plan is not None
        if self._ranks.rank == 0:
            table = summarise(plan, stage.root, *verdict_line(decision.verdict))
            log.info("\nOther parameters are trained now, so the cuts move.\n%s", table)
        for standing in self.standings.values():
            vars(standing).update(vars(Standing(said=standing.said)))
        stage.weights.leave_for(plan, stage.optimizers())
        stage.batch_norms.expect(batch_norms_called)
        work.task.calibrate(calibration)
        work.standing.verdict, work.is_checked = decision.verdict, decision.has_checked
        self._follow(work.task, decision, work.standing, was_planned=True)

    def _decider(self, work: BatchWork) -> Decider:
        stage = self._stage
        return Decider(work, stage.interceptor, stage.rng, stage.request, stage.weights.is_large)

    def _decide(
        self, decider: Decider, task: Task, before: Any, cause: Failure | None, substituted: Collection[str] = ()
    ) -> tuple[Decision, Any, list[str]]:
        plan, route = before
        with self._stage.planning(task.why_lockstep is None, substituted) as batch_norms_called:
            decision = decider.decide(plan, route, cause)
        return decision, task.calibration(), batch_norms_called

    def _without_weights(self, work: BatchWork) -> tuple[Decision, Any, list[str]] | None:
        """Make a large model's first plan on made-up weights. Return None if they may be to blame for a setback."""
        names = self._stage.fetcher.substitutable()
        if not names or self._stage.request.bitwise or work.task.why_lockstep is not None:
            return None
        with contextlib.suppress(Exception):  # planning on the real weights will raise it again, if it is real
            answer = self._decide(self._decider(work), work.task, (None, None), None, names)
            decision, route = answer[0], answer[0].route
            if route is None:  # lockstep is a setback only if the batch could have been split
                return answer if decision.verdict is None else None
            written = set(map(tensor_name, route.effects.glue_writes | route.effects.layer_writes))
            return None if decision.warnings or decision.whole or written & names else answer
        return None

    def say_batch_is_whole(self, task: Task, verdict: Verdict) -> None:
        """Warn that a batch runs unsplit, without repeating the warning for that step. Every rank must call this."""
        standing, stages = self.standings[task.name], self._ranks.stages
        standing.why_whole = verdict if verdict.reason else None
        if stages > 1 and verdict.remedy:
            message = lost_overlap(task.name, verdict, stages, standing.idle_share, is_once=bool(standing.compiled))
            self.warn(task, message, topic=f"whole {standing.is_whole}")

    def warn(self, task: Task, message: str, topic: str | None = None) -> None:
        """Warn on rank 0, once per topic. Every rank must call this, and all raise if warnings are errors."""
        said = self.standings[task.name].said
        if (topic or message) not in said:
            said.add(topic or message)
            with self._ranks.all_or_none(f"in `{task.name}`"):
                if self._ranks.rank == 0:
                    warnings.warn(message, stacklevel=1)

    def _follow(self, task: Task, decision: Decision, standing: Standing, was_planned: bool) -> None:
        ranks, weights, root = self._ranks, self._stage.weights, self._stage.root
        plan, route = decision.plan, decision.route
        is_new_rung = decision.verdict and decision.verdict.rung > (standing.verdict.rung if standing.verdict else -1)
        standing.verdict, standing.idle_share = decision.verdict, decision.idle_share or standing.idle_share
        standing.is_planned = True
        if decision.has_checked:
            standing.note_check(weights.is_large, was_planned)
        if ranks.rank == 0 and ranks.stages > 1:
            if plan is not None and weights.plan is None:
                rung, line = (None, _OF_A_WINDOW) if task.overlaps else verdict_line(decision.verdict)
                pieces, verdict = plan.forecast.micro_batches if route else 1, decision.verdict or decision.whole
                advice = advice_to_overlap(verdict, pieces, task.could_overlap, ranks.stages)
                log.info("\n%s", summarise(plan, root, rung, "\n".join(filter(None, (line, advice)))))
                if idle := ranks.holding(set(range(ranks.stages)) - set(plan.placement)):
                    log.info("These ranks hold no layer, and idle: %s.", ", ".join(map(str, sorted(idle))))
            elif is_new_rung and task.training and not standing.is_whole:
                log.info("%s", decision.verdict)
        if plan is not None and weights.plan is None:
            self._freezing.note_plan()
        if plan is not None:
            weights.spread(plan, self._stage.optimizers())
        kept = standing.compiled if decision.keeps_route else None
        standing.compiled = None if route is None else self._compile(task, plan, route, kept)
        for message in decision.warnings:
            self.warn(task, message)
        if decision.whole is not None:
            self.say_batch_is_whole(task, decision.whole)

    def _compile(self, task: Task, plan: Plan | None, route: Route, kept: CompiledRoute | None) -> CompiledRoute:
        edges = {*route.shortcuts, *((chunk, chunk + 1) for chunk in range(len(route.placement) - 1))}
        pairs = {(route.placement[first], route.placement[second]) for first, second in edges}
        self._stage.transport.connect(pairs | {(second, first) for first, second in pairs})
        if kept:
            return replace(kept, route=route)
        root = self._stage.root
        layers = route.layers.modules(root) if route.is_followed else {}
        generate: Generator = forward_only
        if task.training and plan is not None:
            # Nothing watches a step that is not followed, so each backward must come before the next forward.
            generate = gpipe if route.waits_for_all else GENERATORS[plan.schedule if route.is_followed else "1f1b"]
        return CompiledRoute(route, layers, route.outline(root), generate)
