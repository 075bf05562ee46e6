"""Run one batch through the pipeline: share it, execute the schedule, and agree on the outcome.

Any rank can fail, and a batch can take a path through the user's step that planning has not seen. So every attempt at
a batch ends with an exchange of statuses between all ranks. They then keep the results, raise together, or undo the
attempt, plan the step again and retry. A step that cannot be pipelined runs in lockstep: every stage runs all its code.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_pp.distributed.failures import AbandonedError, Failure
from lightning_pp.distributed.hang_report import waits_for
from lightning_pp.distributed.pooling import Pooling
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.distributed.transport import Transport
from lightning_pp.errors import OUT_OF_MEMORY, CutError, PipelineError, UncheckedError
from lightning_pp.lockstep.session import Lockstep, PeerFailure
from lightning_pp.microbatch.doubts import Doubt
from lightning_pp.microbatch.splitting import MicroBatch, SplitError
from lightning_pp.microbatch.trial import WHOLE
from lightning_pp.microbatch.verdict import Policy, Verdict, does_not_fit, unsplit
from lightning_pp.parameters.agreement import Agreement, News
from lightning_pp.parameters.batch_gradient import BatchGradient
from lightning_pp.parameters.bucket_reducer import BucketReducer
from lightning_pp.parameters.fetching import WeightFetcher
from lightning_pp.parameters.ordered_reducer import OrderedReducer
from lightning_pp.parameters.placement import Weights
from lightning_pp.parameters.reducer import GradientReducer, Tally
from lightning_pp.replay.bitwise import BitwiseChunks
from lightning_pp.replay.chunks import Chunks
from lightning_pp.replay.intercept import Interceptor
from lightning_pp.replay.joins import Timing
from lightning_pp.replay.plan import Request, Route
from lightning_pp.runtime.actor import Actor
from lightning_pp.runtime.batch_norms import BatchNorms
from lightning_pp.runtime.executor import execute
from lightning_pp.runtime.gradients import Gradients
from lightning_pp.runtime.lockstep_batch import LockstepBatch
from lightning_pp.runtime.router import Course, Router
from lightning_pp.runtime.sharing import Sharing
from lightning_pp.runtime.task import Outcome, Task
from lightning_pp.runtime.timeline import Stopwatch, TimedActor
from lightning_pp.runtime.work import BatchWork
from lightning_pp.schedule.actions import Kind
from lightning_pp.state.views import ModuleState
from lightning_pp.utilities.rng_state import RngState


class _Status(NamedTuple):
    """Each rank sends this to all others when its part of an attempt is over."""

    failure: Failure | None = None
    repairable: bool = False
    report: Any = None
    summary: Any = None
    tally: Tally | None = None
    has_news: bool = False  # whether the last stage has an output or changed attributes for the others
    edits: Set[str] = frozenset()  # the weights that hooks changed before the batch
    pieces: int = 0  # micro-batches available to a split check
    refusal: Verdict | None = None  # why the batch could not be split
    backwards: int = 0  # micro-batches that have added to the gradients
    can_drop: bool = True  # whether those gradients are stored apart from those of earlier batches
    factor: float = 1.0  # the factor that those gradients still need
    has_rough_logs: bool = False


def _with_gradient_dropped(status: _Status) -> _Status:
    """Mark a rank that a peer abandoned in a collective as repairable, since its gradients can be dropped."""
    return status._replace(repairable=True) if status.failure and status.failure.is_a(AbandonedError) else status


class Pipeline:
    def __init__(
        self,
        root: nn.Module,
        ranks: Ranks,
        request: Request,
        optimizers: Callable[[], Sequence[Optimizer]],
    ) -> None:
        self.ranks, self.interceptor = ranks, Interceptor(root)
        self._rng = RngState(ranks.device)
        self._transport = Transport(ranks)
        self._sharing = Sharing(root, ranks, self._transport)
        self.weights = Weights(root, ranks, self._transport)
        self.fetcher = WeightFetcher(self.weights, ranks, self._transport, request.memory)
        self.stopwatch: Stopwatch | None = None
        self.repeats_the_step = False  # whether this attempt runs the step more than once per micro-batch
        self._agreement = Agreement(self.weights, ranks, optimizers)
        self._buffers_differ = False  # between the replicas
        self.lockstep = Lockstep(ranks, self.weights, self._rng)
        self.gradients = Gradients(ranks, self.weights, self.lockstep, optimizers)
        self._reducer = (OrderedReducer if request.bitwise else BucketReducer)(root, ranks, self.weights)
        self._reduces_in_order = request.bitwise and ranks.replicas > 1
        self._batch_norms = BatchNorms(root, ranks)
        self.router = Router(
            request,
            self.interceptor,
            self._rng,
            ranks,
            self._transport,
            self.weights,
            self.fetcher,
            self._batch_norms,
            optimizers,
        )

    def run(self, task: Task, batch: Any) -> Outcome:
        """Run one batch. Every rank must call this, and if any rank fails, all raise."""
        self.weights.check_names()
        self.ranks.in_batch = True
        try:
            standing = self.router.standings[task.name]
            work = BatchWork(task, batch)
            news = self._share(work, standing.is_whole or task.why_lockstep is not None, self._agreement.read())
            with self._agreement.following(news):
                if task.training or self._buffers_differ:
                    self.weights.follow_first_replica()
                self._buffers_differ = task.training
                is_due = not standing.is_planned or (task.policy is not Policy.APART and standing.is_due)
                if is_due and not task.precedes_plan:
                    self._plan_ahead(work)
                outcome = None
                while outcome is None:
                    is_pipelined = task.name in self.router.courses and not (work.is_whole or work.needs_lockstep)
                    outcome = self._attempt(work) if is_pipelined else self._in_lockstep(work)
        except BaseException as error:
            self.ranks.in_batch = error is not self.ranks.agreed
            raise
        standing.batches += 1
        self.ranks.in_batch = False
        return outcome

    @waits_for("every rank to finish its part of the batch")
    def _compare(self, own: _Status) -> list[_Status]:
        return self.ranks.exchange(own)

    def _share(self, work: BatchWork, whole: bool, news: News | None = None) -> News | None:
        """Give every stage the last stage's batch, since the stages' loaders may shuffle and augment differently.

        The last stage's `news`, its changes to the module's attributes, travel with it. Every stage returns them.
        """
        task, packet, work.is_whole = work.task, None, whole
        if task.takes_iterator:  # the iterator shares each batch when the step asks for it
            work.micro_batches = [MicroBatch(work.batch, 1)]
        if self.ranks.is_last:
            try:
                if not task.takes_iterator:
                    work.micro_batches = self._split(work)
                    packet = self._sharing.wrap_batch(work.micro_batches)
            except Exception as error:
                work.micro_batches = []
                self._note_failure(work, error, "while splitting the batch")
            self._sharing.send_batch(task.name, packet, news)
        else:
            micro_batches, news = self._sharing.receive_batch(task.name, work.batch)
            work.micro_batches = work.micro_batches if task.takes_iterator else micro_batches
        work.slots = len(work.micro_batches)
        self._batch_norms.begin_batch()
        if self._batch_norms.are_synced or (task.training and self._reduces_in_order):
            work.slots = max(self.ranks.exchange(work.slots))
        return news

    def _split(self, work: BatchWork) -> list[Any]:
        task = work.task
        try:
            return task.splitter.split_in_one(work.batch) if work.is_whole else task.split(work.batch)
        except SplitError as error:
            if task.policy in (Policy.APART, Policy.WARNED):
                raise
            work.refusal = unsplit(error)
            return task.splitter.split_in_one(work.batch)

    def _plan_ahead(self, work: BatchWork) -> None:
        """Plan the step's first batch, or run a split check that is due. Prefer a replica whose batch can be split."""
        task, ranks = work.task, self.ranks
        pieces = (
            task.pieces_to_check(work.batch, work.micro_batches)
            if ranks.is_last and not work.refusal
            else work.micro_batches
        )
        statuses = self._compare(_Status(work.failure, pieces=min(2, len(pieces))))
        self._find_cause(work, statuses)
        replica = max(range(ranks.replicas), key=lambda replica: statuses[replica].pieces)
        is_new = not self.router.standings[task.name].is_planned
        if not task.training and self.weights.plan is not None and task.policy.has_whole_batches:
            is_new = task.why_lockstep is not None  # a batch in one piece runs in lockstep, which needs no dry run
        if is_new and not statuses[replica].pieces:
            message = "The first batch has no samples to plan from. Drop empty batches in the loader."
            self._give_up(work, Failure(PipelineError, message, f"in `{task.name}`", 0, 0))
        if (is_new or statuses[replica].pieces > 1) and self._plan_step(work, replica, None):
            self._transport.finish()
            self._share(work, whole=True)

    def _attempt(self, work: BatchWork) -> Outcome | None:
        """Run the batch pipelined. Return None if the step had to be planned anew and the batch must run again."""
        task = work.task
        course, reducer = self.router.courses[task.name], self._reducer if task.training else GradientReducer()
        joins = course.route.joins if task.training else None
        has_late_factor = joins is not None and joins.timing is Timing.UP_TO_A_FACTOR
        gradient = BatchGradient(self.interceptor.root, has_late_factor) if joins else None
        statuses = self._run_route(work, course, reducer, gradient, task.closes_window and not has_late_factor)
        self._transport.finish()
        if any(status.failure for status in statuses):
            if joins and not joins.only_logs and all(status.can_drop for status in statuses):
                statuses = list(map(_with_gradient_dropped, statuses))
            self._repair(work, course, statuses, reducer, gradient)
            return None
        tallies = [status.tally for status in statuses]
        if gradient is not None and has_late_factor:
            gradient.add(statuses[self.ranks.replica].factor)
            with reducer.adding(course.route, task.closes_window, must_undo=False):  # each replica has its own factor
                pass
            tallies = self.ranks.exchange(reducer.tally())
        reducer.collect([tally for tally in tallies if tally])
        return self._outcome(work, statuses)

    def _in_lockstep(self, work: BatchWork) -> Outcome:
        task, ranks = work.task, self.ranks
        self._transport.finish()
        self.interceptor.leftovers.take_back()
        batch = LockstepBatch(work, self.lockstep, self.interceptor, self._rng, self._batch_norms)
        reducer = self._reducer if task.training and not task.optimizes else GradientReducer()
        summary = report = None
        with ranks.barrier.held():
            try:
                batch.run(ranks.barrier.leave)
                if not work.failure:
                    work.output, _, summary = task.conclude(lambda item: True, None)
                    is_whole = len(work.micro_batches) == 1
                    report = task.report(batch.notes if ranks.is_last else {}, batch.notes[0, 0] if is_whole else None)
            except PeerFailure as stopped:
                work.failure = stopped.failure
            except Exception as error:
                self._note_failure(work, error, f"in `{task.name}`")
        with reducer.adding(Route((), ()), task.closes_window, must_undo=False):
            pass
        edits = self.fetcher.edits.made()
        own = _Status(work.failure, False, report, summary, reducer.tally(), edits=edits, refusal=work.refusal)
        statuses = self._compare(own)
        if failures := [status.failure for status in statuses if status.failure]:
            reducer.drop()
            first = min(failures, key=lambda failure: failure.is_a(AbandonedError))
            is_own = work.failure is not None and (first.rank == ranks.rank or not work.failure.is_a(AbandonedError))
            raise ranks.agree_on(
                (work.failure if is_own and work.failure else first).as_error(work.error if is_own else None)
            )
        reducer.collect([status.tally for status in statuses if status.tally])
        return self._outcome(work, statuses)

    def _outcome(self, work: BatchWork, statuses: list[_Status]) -> Outcome:
        task, replicas = work.task, self.ranks.replicas
        if lost_edit := self.fetcher.edits.compare([status.edits for status in statuses]):
            self._give_up(work, lost_edit)
        if refusal := next((status.refusal for status in statuses if status.refusal), None):
            self.router.say_batch_is_whole(task, refusal)
        reports = [[status.report for status in statuses[replica::replicas]] for replica in range(replicas)]
        summaries = [status.summary for status in statuses[:replicas]]
        return Outcome(work.output, summaries, reports, any(status.has_rough_logs for status in statuses))

    def _run_route(
        self, work: BatchWork, course: Course, reducer: GradientReducer, gradient: BatchGradient | None, sums_up: bool
    ) -> list[_Status]:
        """Run one attempt and return every rank's status. Keep the step's side effects only if no rank has failed."""
        route, ranks = self._route_for(work, course.route), self.ranks
        own_chunk = max((chunk for chunk, stage in enumerate(route.placement) if stage == ranks.stage), default=0)
        pools = course.route.joins is not None and course.route.joins.pooling
        pooling = Pooling(ranks) if pools and not work.is_taking_back else None
        signatures = self.router.signatures[work.task.name] if route.joins and not route.joins.only_logs else None
        if signatures:
            signatures.is_checked = work.is_checked
        self.repeats_the_step = route.is_followed
        with self.interceptor.installed(course.layers), self._rng.preserved(), contextlib.ExitStack() as stack:
            state = ModuleState(course.outline, route.glue_writes, signatures)
            stack.enter_context(state.guarded() if route.is_followed else contextlib.nullcontext())
            if not work.is_taking_back:
                work.joins, work.joined = route.joins, None
                if ranks.is_last and route.joins and work.micro_batches:
                    work.join(route, state, self.interceptor, self._rng, pooling.gather if pooling else None)
            chunks = Chunks(route, work, self.interceptor, state, self._rng)
            # Batch norm couples the replicas' backwards, so a failure on one replica interrupts the others.
            with (
                reducer.adding(route, sums_up, must_undo=self._batch_norms.are_synced),
                ranks.barrier.held(),
                pooling.held() if pooling else contextlib.nullcontext(),
            ):
                repairable = self._execute(work, course, route, chunks, reducer)
            try:
                if not (work.failure or work.is_taking_back):
                    state.audit()
            except PipelineError as error:
                self._note_failure(work, error, f"in `{work.task.name}`")
                repairable = isinstance(error, CutError)
            view = WHOLE if ranks.is_last and work.is_joined else own_chunk
            own = (
                _Status(work.failure, repairable)
                if work.is_taking_back
                else self._status(work, state, view, chunks, repairable)
            )
            can_drop = gradient is not None and gradient.is_separate
            statuses = self._compare(own._replace(tally=reducer.tally(), can_drop=can_drop))
            if work.is_taking_back or any(status.failure for status in statuses):
                state.undo()
            else:
                stack.close()
                self._commit(work, state, view, statuses[ranks.rank_of(ranks.last_stage)].has_news)
        return statuses

    def _route_for(self, work: BatchWork, route: Route) -> Route:
        """Drop the route's joins if one micro-batch is the whole batch and is not pooled with other replicas'."""
        if work.is_taking_back:
            is_joined = work.joins is not None
        else:
            is_pooled = route.joins is not None and route.joins.pooling
            is_joined = len(work.micro_batches) > 1 or bool(is_pooled and work.micro_batches)
        return route if is_joined or route.joins is None else dataclasses.replace(route, joins=None)

    def _status(self, work: BatchWork, state: ModuleState, view: int, chunks: Chunks, repairable: bool) -> _Status:
        summary = report = work.output = work.news = None
        joined, is_done = work.joined, len(work.finished) == len(work.micro_batches) and not work.failure
        whole = joined.whole if joined else None
        try:
            if self.ranks.is_last and is_done:
                summary = self._conclude(work, state, view)
            report = work.task.report({} if work.is_joined else chunks.notes, whole.notes if whole else None)
        except Exception as error:
            self._note_failure(work, error, "while merging the micro-batches' results")
            repairable = False
        return _Status(
            work.failure,
            repairable,
            report,
            summary,
            has_news=work.news is not None,
            edits=self.fetcher.edits.made(),
            refusal=work.refusal,
            backwards=work.backwards,
            factor=joined.factor if joined else 1.0,
            has_rough_logs=self.ranks.is_last and work.joins is not None and whole is None,
        )

    def _execute(self, work: BatchWork, course: Course, route: Route, chunks: Chunks, reducer: GradientReducer) -> bool:
        """Run this stage's program. Return whether it failed in a way that planning again might repair."""
        ranks, task, failure = self.ranks, work.task, None
        worker = BitwiseChunks(chunks, route.homes, self.interceptor.root) if route.bitwise else chunks
        parts = worker, len(work.micro_batches), ranks, reducer, self._batch_norms
        actor = Actor(*parts) if self.stopwatch is None else TimedActor(self.stopwatch, *parts)
        if self.stopwatch is not None:
            self.stopwatch.samples = sum(micro_batch.samples for micro_batch in work.micro_batches)
        task.begin(work.micro_batches)
        if work.slots:
            program = course.program(work.slots, ranks.stage)
            failure = execute(program, actor, len(work.micro_batches), self._transport, task.name)
        if failure is None:
            return False
        error, action = failure
        self._note_failure(work, error, f"in the {action}", action.micro_batch)
        if isinstance(error, AbandonedError):
            return route.is_followed and (action.kind is Kind.FORWARD or self._batch_norms.are_synced)
        if isinstance(error, PipelineError):
            is_mendable = isinstance(error, (Doubt, CutError))
        else:  # the step may still work on the whole batch
            is_mendable = work.is_joined and not isinstance(error, OUT_OF_MEMORY)
        is_followed = route.is_followed or isinstance(error, CutError)
        return is_followed and action.kind is Kind.FORWARD and is_mendable and not work.is_taking_back

    def _conclude(self, work: BatchWork, state: ModuleState, view: int) -> Any:
        """Build the batch's output and the news for the other stages, on the last stage. Return the task's summary."""
        with state.view(view):
            joined = work.joined if work.is_joined else None
            work.output, sendable, summary = work.task.conclude(self._sharing.can_send, joined)
        if self.ranks.stages > 1:
            work.news = self._sharing.wrap_news(sendable, state.patch(view, self._sharing.can_send))
        return summary

    def _commit(self, work: BatchWork, state: ModuleState, view: int, has_news: bool) -> None:
        if self.ranks.is_last:
            if has_news:
                self._sharing.send_news(work.task.name, work.news)
            state.commit(view)
        elif has_news:
            work.output, patch = self._sharing.receive_news(work.task.name)
            state.apply(patch, view)

    def _repair(
        self,
        work: BatchWork,
        course: Course,
        statuses: list[_Status],
        reducer: GradientReducer,
        gradient: BatchGradient | None,
    ) -> None:
        is_dropped = reducer.drop()
        # Gradients stay valid for the next attempt only if each micro-batch has a loss of its own.
        is_stale = gradient is not None and not (course.route.joins and course.route.joins.only_logs)
        if is_stale and all(status.can_drop for status in statuses):
            assert gradient is not None
            gradient.drop()
            is_dropped = True
        self._batch_norms.begin_batch()
        self.interceptor.leftovers.take_back()
        cause = self._find_cause(work, statuses)
        assert cause is not None
        needs_whole_batch = self._plan_step(work, cause.rank % self.ranks.replicas, cause)
        starts_anew = work.needs_lockstep or work.task.name not in self.router.courses
        is_stale = work.task.training and (starts_anew or is_stale or (gradient is not None and cause.is_a(Doubt)))
        if is_stale and not is_dropped and any(status.backwards for status in statuses):
            self._take_back(work, course, statuses[self.ranks.replica].backwards)
        if is_stale or is_dropped or not work.task.training:
            work.finished.clear()
        if needs_whole_batch:
            self._share(work, whole=True)

    def _take_back(self, work: BatchWork, course: Course, backwards: int) -> None:
        """Subtract what the first micro-batches have added to the accumulated gradients, by running them again.

        A copy of the gradients would cost memory in every batch, for a case that is rare.
        """
        micro_batches, slots = work.micro_batches, work.slots
        work.micro_batches, work.slots, work.is_taking_back = micro_batches[:backwards], backwards, True
        statuses = self._run_route(work, course, GradientReducer(), None, sums_up=False)
        self._transport.finish()
        work.micro_batches, work.slots, work.is_taking_back = micro_batches, slots, False
        if failure := next((status.failure for status in statuses if status.failure), None):
            self._give_up(work, failure)

    def _find_cause(self, work: BatchWork, statuses: list[_Status]) -> Failure | None:
        """Find the failure that explains the others. Return it if planning again might repair it, or else raise it."""
        failed = [status for status in statuses if status.failure]
        if not failed:
            return None
        first = min(failed, key=lambda s: (s.failure and s.failure.is_a(AbandonedError), s.repairable))
        assert first.failure is not None
        if not all(status.repairable for status in failed) or first.failure.is_a(AbandonedError):
            self._give_up(work, first.failure)
        return first.failure

    def _plan_step(self, work: BatchWork, replica: int, cause: Failure | None) -> bool:
        """Plan the step, and return whether the batch must run unsplit."""
        failure, error, whole, has_checked = self.router.plan_step(work, replica, cause)
        if failure is not None:
            work.error = error or work.error
            self._give_up(work, failure)
        work.failure = work.error = None
        work.checks += cause is not None and (cause.is_a(Doubt) or cause.is_a(UncheckedError))
        work.needs_lockstep, work.is_checked = whole is not None, work.is_checked or has_checked
        return whole is not None and bool(whole.rung)

    def _give_up(self, work: BatchWork, failure: Failure) -> NoReturn:
        self._transport.finish()
        raise self.ranks.agree_on(failure.as_error(work.error if failure.rank == self.ranks.rank else None))

    def _note_failure(self, work: BatchWork, error: Exception, place: str, micro_batch: int = 0) -> None:
        name, place = work.task.name, f"stage {self.ranks.stage}, {place}"
        why_whole = work.refusal or (self.router.standings[name].why_whole if work.is_whole else None)
        if isinstance(error, torch.OutOfMemoryError) and why_whole:
            error.add_note(does_not_fit(name, why_whole, "the device has run out of memory"))
        work.failure, work.error = Failure.of(error, place, self.ranks.rank, micro_batch), error
