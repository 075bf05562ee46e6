"""Keep each step's route (how it runs over the stages) equal on all ranks, and plan again when it falls short."""

import contextlib
import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from lightning_pp.distributed.failures import Failure
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.distributed.transport import Transport
from lightning_pp.microbatch.verdict import Verdict, lost_overlap, verdict_line
from lightning_pp.parameters.fetching import WeightFetcher
from lightning_pp.parameters.placement import Weights
from lightning_pp.planning.table import summarise
from lightning_pp.replay.intercept import Interceptor
from lightning_pp.replay.plan import Plan, Request, Route
from lightning_pp.runtime.batch_norms import BatchNorms
from lightning_pp.runtime.decision import Decider, Decision
from lightning_pp.runtime.standing import Standing
from lightning_pp.runtime.task import Task
from lightning_pp.runtime.work import BatchWork
from lightning_pp.schedule.generators import GENERATORS, Generator, forward_only, gpipe
from lightning_pp.schedule.programs import Program, write_programs
from lightning_pp.schedule.proof import prove_deadlock_free
from lightning_pp.state.guards import Signatures
from lightning_pp.state.views import Outline
from lightning_pp.utilities.rng_state import RngState

log = logging.getLogger("lightning.pytorch.lightning_pp")  # so that it is shown, and silenced, with Lightning's


class Answer(NamedTuple):
    failure: Failure | None  # the failure that planning could not repair
    error: Exception | None  # the exception that planning raised, only on the rank that planned
    whole: Verdict | None = None  # why this batch must run in lockstep
    has_checked: bool = False


@dataclass
class Course:
    """A course holds a route and what this rank derives from it, such as its programs."""

    route: Route
    layers: dict[str, nn.Module]
    outline: Outline
    generate: Generator
    programs: dict[int, Program] = field(default_factory=dict)  # by number of micro-batches

    def program(self, micro_batches: int, stage: int) -> Program:
        if micro_batches not in self.programs:
            placement = self.route.placement
            programs = write_programs(
                self.generate(placement, micro_batches, self.route.costs), placement, self.route.shortcuts
            )
            prove_deadlock_free(programs)
            self.programs[micro_batches] = programs[stage]
        return self.programs[micro_batches]


class Router:
    def __init__(
        self,
        request: Request,
        interceptor: Interceptor,
        rng: RngState,
        ranks: Ranks,
        transport: Transport,
        weights: Weights,
        fetcher: WeightFetcher,
        batch_norms: BatchNorms,
        optimizers: Callable[[], Sequence[Optimizer]],
    ) -> None:
        self.courses: dict[str, Course] = {}
        self.standings: dict[str, Standing] = defaultdict(Standing)
        self.signatures: dict[str, Signatures] = defaultdict(Signatures)
        self.is_planning = False
        self._fetcher, self._batch_norms = fetcher, batch_norms
        self._request, self._interceptor, self._rng = request, interceptor, rng
        self._ranks, self._transport, self._weights, self._optimizers = ranks, transport, weights, optimizers

    def plan_step(self, work: BatchWork, replica: int, cause: Failure | None) -> Answer:
        """Plan from the failed micro-batch, or else the first, on the replica's last stage. All ranks call this."""
        ranks, weights, task = self._ranks, self._weights, work.task
        self._interceptor.look_for_aliases()  # a hook may have added one
        standing = self.standings[task.name]
        before = weights.plan, self.courses[task.name].route if task.name in self.courses else None
        planning_rank, own = ranks.rank_of(ranks.last_stage, replica), None
        answer: Any = None
        if ranks.rank == planning_rank:
            decider = Decider(work, standing, self._interceptor, self._rng, self._request, weights.is_large)
            self.is_planning = True
            try:
                fetched = self._fetcher.for_planning() if task.why_lockstep is None else contextlib.nullcontext()
                with fetched, self._batch_norms.alone() as batch_norms_called:
                    decision = decider.decide(*before, cause)
                answer = decision, task.calibration(), batch_norms_called
            except Exception as error:
                samples = (decider.planned_from or work.micro_batches[0]).samples
                share = f"{samples} of the batch's {sum(each.samples for each in work.micro_batches)} samples"
                answer, own = Failure.of(error, f"in the trial run of `{task.name}`, on {share}", ranks.rank), error
            finally:
                self.is_planning = False
        ranks.fetch_requests.serve()
        answer = ranks.broadcast(answer, planning_rank)
        if isinstance(answer, Failure):
            return Answer(answer, own)
        decision, calibration, batch_norms_called = answer
        self._batch_norms.expect(batch_norms_called)
        task.calibrate(calibration)
        self._follow(task, decision, standing, was_planned=cause is None)
        is_stuck = (decision.plan, decision.route) == before and not (decision.whole or decision.has_checked)
        return Answer(cause if is_stuck else None, None, decision.whole, decision.has_checked)

    def say_batch_is_whole(self, task: Task, verdict: Verdict) -> None:
        """Warn that a batch runs unsplit, without repeating the warning for that step. Every rank must call this."""
        standing, stages = self.standings[task.name], self._ranks.stages
        standing.why_whole = verdict if verdict.reason else None
        if stages > 1 and verdict.remedy:
            message = lost_overlap(task.name, verdict, stages, standing.idle_share, is_once=task.name in self.courses)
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
        ranks, weights, root = self._ranks, self._weights, self._interceptor.root
        plan, route = decision.plan, decision.route
        is_new_rung = decision.verdict and decision.verdict.rung > (standing.verdict.rung if standing.verdict else -1)
        standing.verdict, standing.idle_share = decision.verdict, decision.idle_share or standing.idle_share
        standing.is_planned = True
        if decision.has_checked:
            standing.note_check(weights.is_large, was_planned)
        if ranks.rank == 0 and ranks.stages > 1:
            if plan is not None and weights.plan is None:
                log.info("\n%s", summarise(plan, root, *verdict_line(decision.verdict)))
                if idle := ranks.holding(set(range(ranks.stages)) - set(plan.placement)):
                    log.info("These ranks hold no layer, and idle: %s.", ", ".join(map(str, sorted(idle))))
            elif is_new_rung and task.training and not standing.is_whole:
                log.info("%s", decision.verdict)
        if plan is not None:
            weights.spread(plan, self._optimizers())
        if route is None:
            self.courses.pop(task.name, None)
        else:
            self._set_course(task, plan, route, decision.keeps_route)
        for message in decision.warnings:
            self.warn(task, message)
        if decision.whole is not None:
            self.say_batch_is_whole(task, decision.whole)

    def _set_course(self, task: Task, plan: Plan | None, route: Route, keeps_route: bool) -> None:
        edges = {*route.shortcuts, *((chunk, chunk + 1) for chunk in range(len(route.placement) - 1))}
        pairs = {(route.placement[first], route.placement[second]) for first, second in edges}
        self._transport.connect(pairs | {(second, first) for first, second in pairs})
        known, root = self.courses.get(task.name), self._interceptor.root
        if known and keeps_route:
            self.courses[task.name] = replace(known, route=route)
            return
        layers = {path: root.get_submodule(path) for path in route.layers} if route.is_followed else {}
        generate: Generator = forward_only
        if task.training and plan is not None:
            # Nothing watches a step that is not followed, so each backward must come before the next forward.
            generate = gpipe if route.waits_for_all else GENERATORS[plan.schedule if route.is_followed else "1f1b"]
        self.courses[task.name] = Course(route, layers, route.outline(root), generate)
