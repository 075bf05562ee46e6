"""Keep the plan and each step's route, alike on every rank, and survey when they fall short."""

import dataclasses
import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_pp.errors import CutError
from lightning_pp.partition.chunks import SingleStep, Start
from lightning_pp.partition.intercept import Interceptor
from lightning_pp.partition.microbatches import MicroBatch
from lightning_pp.partition.plan import Plan, Request, Route
from lightning_pp.partition.state import Outline
from lightning_pp.partition.streams import Streams
from lightning_pp.partition.survey import Surveyor
from lightning_pp.partition.table import summarise
from lightning_pp.runtime.batch_norms import BatchNorms
from lightning_pp.runtime.failures import Failure
from lightning_pp.runtime.lending import Lender
from lightning_pp.runtime.ranks import Ranks
from lightning_pp.runtime.task import Task, Tried
from lightning_pp.runtime.transport import Transport
from lightning_pp.runtime.weights import Weights
from lightning_pp.schedule.generators import GENERATORS, Generator, forward_only
from lightning_pp.schedule.programs import Program, write_programs
from lightning_pp.schedule.proof import prove_deadlock_free

log = logging.getLogger("lightning.pytorch.lightning_pp")  # so that it is shown, and silenced, with Lightning's

# An evaluation step that comes back to a segment more often is generating, which a pipeline only slows down.
_MOST_EVALUATION_VISITS = 4


@dataclass
class Course:
    """A route, with what this rank derives from it."""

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
        streams: Streams,
        ranks: Ranks,
        transport: Transport,
        weights: Weights,
        lender: Lender,
        batch_norms: BatchNorms,
        optimizers: Callable[[], Sequence[Optimizer]],
    ) -> None:
        self.courses: dict[str, Course] = {}
        self.surveying = False
        self._lender, self._batch_norms = lender, batch_norms
        self._request, self._interceptor, self._streams = request, interceptor, streams
        self._ranks, self._transport, self._weights, self._optimizers = ranks, transport, weights, optimizers

    def survey(
        self, task: Task, micro_batches: list[MicroBatch], replica: int, cause: Failure | None
    ) -> tuple[Failure | None, Exception | None]:
        """Survey the micro-batch that failed, or else the first, on the replica's last stage.

        Return the failure that remains, and on the rank that did the survey the exception that it met.
        """
        ranks, weights = self._ranks, self._weights
        self._interceptor.look_for_aliases()  # a hook may have added one
        index = cause.micro_batch if cause else 0
        before = weights.plan, self.courses[task.name].route if task.name in self.courses else None
        surveyor, own = ranks.rank_of(ranks.last_stage, replica), None
        answer: Any = None
        if ranks.rank == surveyor:
            self.surveying = True
            try:
                with self._lender.for_survey(), self._batch_norms.alone() as batch_norms_called:
                    if cause is None:
                        task.examine(self._try_out, micro_batches)
                    decision = self._decide(task, _Trial(task, micro_batches, index), *before, cause)
                answer = *decision, task.calibration(), batch_norms_called
            except Exception as error:
                answer, own = Failure.of(error, _place(task, micro_batches, index), ranks.rank), error
            finally:
                self.surveying = False
        ranks.wants.serve()
        answer = ranks.broadcast(answer, surveyor)
        if isinstance(answer, Failure):
            return answer, own
        plan, route, calibration, batch_norms_called = answer
        self._batch_norms.expect(batch_norms_called)
        task.calibrate(calibration)
        if plan is not None:
            if weights.plan is None and ranks.rank == 0 and ranks.stages > 1:
                log.info("\n%s", summarise(plan, self._interceptor.root))
            weights.spread(plan, self._optimizers())
        edges = {*route.shortcuts, *((chunk, chunk + 1) for chunk in range(len(route.placement) - 1))}
        pairs = {(route.placement[first], route.placement[second]) for first, second in edges}
        self._transport.connect(pairs | {(second, first) for first, second in pairs})
        root = self._interceptor.root
        layers = {path: root.get_submodule(path) for path in route.layers} if route.is_cut else {}
        generate = GENERATORS[plan.schedule] if task.training else forward_only
        self.courses[task.name] = Course(route, layers, route.outline(root), generate)
        return cause if (plan, route) == before else None, None

    def _try_out(self, step: Callable[[Any], Any], data: Any, seed: int) -> Tried:
        work = SingleStep(step, data, seed)
        findings = Surveyor(work, self._interceptor, self._streams, self._request).try_out()
        return Tried(work.output, findings.notes, findings.rounding)

    def _decide(
        self, task: Task, trial: "_Trial", plan: Plan | None, route: Route | None, cause: Failure | None
    ) -> tuple[Plan | None, Route]:
        request = dataclasses.replace(self._request, micro_batches=len(trial.micro_batches))
        surveyor = Surveyor(trial, self._interceptor, self._streams, request)
        if not task.pipelined:
            return plan, surveyor.whole()
        if task.training:
            return surveyor.repair(plan, route) if plan and route else surveyor.cut(plan, route)
        try:
            found = surveyor.cut(plan, route, _MOST_EVALUATION_VISITS)
            if cause is None or found != (plan, route):
                return found
            reason = cause.text
        except CutError as error:
            reason = str(error)
        warnings.warn(
            f"`{task.name}` cannot be pipelined, so the last stage runs it alone, with the whole model. {reason}",
            stacklevel=1,
        )
        return plan, surveyor.whole()


def _place(task: Task, micro_batches: list[MicroBatch], index: int) -> str:
    share = f"{micro_batches[index].samples} of the batch's {sum(each.samples for each in micro_batches)} samples"
    return f"in the trial run of `{task.name}`, on {share}"


@dataclass
class _Trial:
    """One micro-batch, as the work of a survey."""

    task: Task
    micro_batches: list[MicroBatch]
    index: int

    def data(self, index: int) -> Any:
        return self.micro_batches[self.index].data

    def seed(self, index: int) -> int:
        return self.task.seed(self.index)

    def step(self, data: Any) -> Any:
        return self.task.step(data)

    def finish(self, index: int, output: Any) -> Start | None:
        return self.task.rehearse(self.micro_batches[self.index], output)
