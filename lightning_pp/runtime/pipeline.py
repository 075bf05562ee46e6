"""Take a batch through the pipeline: share it, run the schedule, and agree on what came of it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from torch import nn
from torch.optim import Optimizer

from lightning_pp.errors import CutError, PipelineError, UnplannedError
from lightning_pp.partition.bitwise import BitwiseChunks
from lightning_pp.partition.chunks import Chunks, Packet, Start
from lightning_pp.partition.intercept import Interceptor
from lightning_pp.partition.microbatches import MicroBatch
from lightning_pp.partition.plan import Request
from lightning_pp.partition.state import ModuleState
from lightning_pp.partition.streams import Streams
from lightning_pp.runtime.actor import Actor
from lightning_pp.runtime.batch_norms import BatchNorms
from lightning_pp.runtime.bucket_sums import BucketSums
from lightning_pp.runtime.executor import execute
from lightning_pp.runtime.failures import AbandonedError, Failure
from lightning_pp.runtime.gradients import Gradients
from lightning_pp.runtime.lending import Lender
from lightning_pp.runtime.ordered_sums import OrderedSums
from lightning_pp.runtime.ranks import Ranks
from lightning_pp.runtime.router import Course, Router
from lightning_pp.runtime.sharing import Sharing
from lightning_pp.runtime.sums import Sums, Tally
from lightning_pp.runtime.task import Outcome, Task
from lightning_pp.runtime.timeline import Stopwatch, TimedActor
from lightning_pp.runtime.transport import Transport
from lightning_pp.runtime.weights import Weights
from lightning_pp.runtime.whereabouts import waits_for
from lightning_pp.schedule.actions import Kind


class _Status(NamedTuple):
    """What each rank tells all others when its part of an attempt is over."""

    failure: Failure | None = None
    repairable: bool = False
    report: Any = None
    summary: Any = None
    tally: Tally | None = None
    has_news: bool = False  # whether the last stage has an output or changed attributes for the others
    edits: Set[str] = frozenset()  # of weights, by hooks before the batch
    has_samples: bool = True


@dataclass
class _Batch:
    """The work of one batch, over as many attempts as it takes."""

    task: Task
    micro_batches: list[MicroBatch] = field(default_factory=list)
    failure: Failure | None = None
    error: Exception | None = None
    finished: set[int] = field(default_factory=set)
    slots: int = 0  # micro-batches in the schedule
    output: Any = None
    news: Packet | None = None

    def data(self, index: int) -> Any:
        return self.micro_batches[index].data

    def seed(self, index: int) -> int:
        return self.task.seed(index)

    def step(self, data: Any) -> Any:
        return self.task.step(data)

    def finish(self, index: int, output: Any) -> Start | None:
        # A second attempt repeats every forward, since their side effects were undone, but no finished backward.
        start, repeated = self.task.finish(index, output), index in self.finished
        self.finished.add(index)
        return None if repeated else start


class Pipeline:
    def __init__(
        self,
        root: nn.Module,
        ranks: Ranks,
        request: Request,
        optimizers: Callable[[], Sequence[Optimizer]],
    ) -> None:
        self.ranks, self.interceptor = ranks, Interceptor(root)
        self._streams = Streams(ranks.device)
        self._transport = Transport(ranks)
        self._sharing = Sharing(root, ranks, self._transport)
        self.weights = Weights(root, ranks, self._transport)
        self.lender = Lender(self.weights, ranks, self._transport, request.memory)
        self.stopwatch: Stopwatch | None = None
        self.gradients = Gradients(root, ranks, self.weights)
        self._sums = (OrderedSums if request.bitwise else BucketSums)(root, ranks, self.weights)
        self._sums_in_lockstep = request.bitwise and ranks.replicas > 1
        self._batch_norms = BatchNorms(root, ranks)
        self.router = Router(
            request,
            self.interceptor,
            self._streams,
            ranks,
            self._transport,
            self.weights,
            self.lender,
            self._batch_norms,
            optimizers,
        )

    def run(self, task: Task, batch: Any) -> Outcome:
        """Collective over the world. If any rank fails, all raise."""
        self.weights.check_names()
        self.ranks.in_batch = True
        work = self._share(task, batch)
        work.slots = len(work.micro_batches)
        self._batch_norms.begin_batch()
        if self._batch_norms.are_synced or (task.training and self._sums_in_lockstep):
            work.slots = max(self.ranks.exchange(work.slots))
        if task.name not in self.router.courses:
            statuses = self._compare(_Status(work.failure, has_samples=bool(work.micro_batches)))
            self._find_cause(work, statuses)
            replica = next((rank for rank, status in enumerate(statuses) if status.has_samples), None)
            if replica is None:
                message = "The first batch has no samples to plan from. Drop empty batches in the loader."
                self._give_up(work, Failure(PipelineError, message, f"in `{task.name}`", 0, 0))
            self._survey(work, replica, None)
        while (outcome := self._attempt(work)) is None:
            pass
        self.ranks.in_batch = False
        return outcome

    @waits_for("every rank to finish its part of the batch")
    def _compare(self, own: _Status) -> list[_Status]:
        return self.ranks.exchange(own)

    def _share(self, task: Task, batch: Any) -> _Batch:
        """The stages' loaders may shuffle and augment differently, so the last stage's batch is the truth."""
        work, packet = _Batch(task), None
        if not self.ranks.is_last:
            work.micro_batches = self._sharing.receive_batch(task.name, batch)
            return work
        try:
            micro_batches = task.split(batch)
            work.micro_batches, packet = micro_batches, self._sharing.wrap_batch(micro_batches)
        except Exception as error:
            self._note_failure(work, error, "while splitting the batch")
        self._sharing.send(task.name, "batch", packet)
        return work

    def _attempt(self, work: _Batch) -> Outcome | None:
        """None if the route had to be repaired, and the batch must be run again."""
        sums, replicas = self._sums if work.task.training else Sums(), self.ranks.replicas
        statuses = self._run_route(work, self.router.courses[work.task.name], sums)
        self._transport.finish()
        if any(status.failure for status in statuses):
            self._repair(work, statuses, sums)
            return None
        sums.collect([status.tally for status in statuses if status.tally])
        if lost_edit := self.lender.edits.compare([status.edits for status in statuses]):
            self._give_up(work, lost_edit)
        reports = [[status.report for status in statuses[replica::replicas]] for replica in range(replicas)]
        return Outcome(work.output, [status.summary for status in statuses[:replicas]], reports)

    def _run_route(self, work: _Batch, course: Course, sums: Sums) -> list[_Status]:
        """The step's side effects last only if no rank has failed."""
        route = course.route
        own_chunk = max((chunk for chunk, stage in enumerate(route.placement) if stage == self.ranks.stage), default=0)
        with (
            self._lent_if(not route.is_cut and not self.weights.is_whole),
            self.interceptor.installed(course.layers),
            self._streams.preserved(),
        ):
            state = ModuleState(course.outline, route.glue_writes)
            chunks = Chunks(route, work, self.interceptor, state, self._streams)
            repairable = self._execute(work, course, chunks, sums)
            summary = report = work.output = work.news = None
            try:
                if self.ranks.is_last and len(work.finished) == len(work.micro_batches) and not work.failure:
                    summary = self._conclude(work, state, own_chunk)
                report = work.task.report(chunks.notes)
            except Exception as error:
                self._note_failure(work, error, "while merging the micro-batches' results")
                repairable = False
            own = _Status(work.failure, repairable, report, summary, sums.tally(), work.news is not None)
            statuses = self._compare(own._replace(edits=self.lender.edits.made()))
            if any(status.failure for status in statuses):
                state.undo()
            else:
                self._commit(work, state, own_chunk, statuses[self.ranks.rank_of(self.ranks.last_stage)].has_news)
        return statuses

    @contextlib.contextmanager
    def _lent_if(self, needed: bool) -> Iterator[None]:
        """For a step that the last stage runs alone."""
        with contextlib.ExitStack() as stack:
            if needed:
                stack.enter_context(self.ranks.wants.allowed())
                stack.enter_context(self.lender.lending(in_step=True))
            yield

    def _execute(self, work: _Batch, course: Course, chunks: Chunks, sums: Sums) -> bool:
        """Run this stage's program. Return whether a survey might repair its failure."""
        ranks, task, route, failure = self.ranks, work.task, course.route, None
        worker = BitwiseChunks(chunks, route.homes, self.interceptor.root) if route.bitwise else chunks
        parts = worker, len(work.micro_batches), ranks, sums, self._batch_norms
        actor = Actor(*parts) if self.stopwatch is None else TimedActor(self.stopwatch, *parts)
        if self.stopwatch is not None:
            self.stopwatch.samples = sum(micro_batch.samples for micro_batch in work.micro_batches)
        # Batch norm ties the replicas' backwards together, so one replica's failure breaks off those of the others.
        with sums.adding(route, task.closes_window, must_undo=self._batch_norms.are_synced), ranks.meetings.held():
            task.begin(work.micro_batches)
            if work.slots:
                program = course.program(work.slots, ranks.stage)
                failure = execute(program, actor, len(work.micro_batches), self._transport, task.name)
        if failure is None:
            return False
        error, action = failure
        self._note_failure(work, error, f"in the {action}", action.micro_batch)
        if isinstance(error, AbandonedError):
            return route.is_cut and (action.kind is Kind.FORWARD or self._batch_norms.are_synced)
        unplanned = isinstance(error, UnplannedError if task.training else CutError)
        return route.is_cut and action.kind is Kind.FORWARD and unplanned

    def _conclude(self, work: _Batch, state: ModuleState, chunk: int) -> Any:
        """On the last stage. Return the task's summary."""
        with state.view(chunk):
            work.output, sendable, summary = work.task.conclude(self._sharing.can_send)
        if self.ranks.stages > 1:
            work.news = self._sharing.wrap_news(sendable, state.patch(chunk, self._sharing.can_send))
        return summary

    def _commit(self, work: _Batch, state: ModuleState, chunk: int, has_news: bool) -> None:
        if self.ranks.is_last:
            if has_news:
                self._sharing.send(work.task.name, "news", work.news)
            state.commit(chunk)
        elif has_news:
            work.output, patch = self._sharing.receive_news(work.task.name)
            state.apply(patch, chunk)

    def _repair(self, work: _Batch, statuses: list[_Status], sums: Sums) -> None:
        if sums.drop():
            work.finished.clear()
        self._batch_norms.begin_batch()
        cause = self._find_cause(work, statuses)
        assert cause is not None
        self._survey(work, cause.rank % self.ranks.replicas, cause)

    def _find_cause(self, work: _Batch, statuses: list[_Status]) -> Failure | None:
        """Raise the failure that explains the others, unless a survey might repair it: then return it."""
        failed = [status for status in statuses if status.failure]
        if not failed:
            return None
        first = min(failed, key=lambda s: (s.failure and s.failure.is_a(AbandonedError), s.repairable))
        assert first.failure is not None
        if not all(status.repairable for status in failed) or first.failure.is_a(AbandonedError):
            self._give_up(work, first.failure)
        return first.failure

    def _survey(self, work: _Batch, replica: int, cause: Failure | None) -> None:
        failure, error = self.router.survey(work.task, work.micro_batches, replica, cause)
        if failure is not None:
            work.error = error or work.error
            self._give_up(work, failure)
        work.failure = work.error = None

    def _give_up(self, work: _Batch, failure: Failure) -> NoReturn:
        self._transport.finish()
        self.ranks.in_batch = False
        raise self.ranks.agree_on(failure.as_error(work.error if failure.rank == self.ranks.rank else None))

    def _note_failure(self, work: _Batch, error: Exception, place: str, micro_batch: int = 0) -> None:
        place = f"stage {self.ranks.stage}, {place}"
        work.failure, work.error = Failure.of(error, place, self.ranks.rank, micro_batch), error
