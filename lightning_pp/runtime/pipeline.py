"""Run one batch through the pipeline: share it, execute the schedule, and agree on the outcome.

Any rank can fail, and a batch can take a path through the user's step that planning has not seen. So every attempt at
a batch ends with an exchange of statuses between all ranks. They then keep the results, raise together, or undo the
attempt, plan the step again and retry. A step that cannot be pipelined runs in lockstep: every stage runs all its code.
"""

from typing import Any, NoReturn

from lightning_pp.distributed.failures import AbandonedError, Failure
from lightning_pp.errors import PipelineError, UncheckedError
from lightning_pp.lockstep.session import PeerFailure
from lightning_pp.microbatch.doubts import Doubt
from lightning_pp.microbatch.splitting import MicroBatch
from lightning_pp.microbatch.verdict import Policy
from lightning_pp.parameters.agreement import Agreement, News
from lightning_pp.parameters.batch_gradient import BatchGradient
from lightning_pp.parameters.bucket_reducer import BucketReducer
from lightning_pp.parameters.ordered_reducer import OrderedReducer
from lightning_pp.parameters.reducer import GradientReducer
from lightning_pp.replay.joins import Timing
from lightning_pp.replay.plan import Route
from lightning_pp.runtime.attempt import Attempt, Status, compare
from lightning_pp.runtime.lockstep_batch import LockstepBatch
from lightning_pp.runtime.router import Router
from lightning_pp.runtime.sharing import Sharing
from lightning_pp.runtime.stage import Stage
from lightning_pp.runtime.standing import CompiledRoute
from lightning_pp.runtime.task import NoOverlapError, Outcome, Task
from lightning_pp.runtime.timeline import Stopwatch
from lightning_pp.runtime.work import BatchWork
from lightning_pp.utilities.readout import as_numbers

_SHARDS_DIFFER = (
    "The tensor-parallel shards of a replica got different losses. They must compute the same from the same batch, so "
    "let nothing in the step depend on the process, the time or an unseeded generator."
)


class Pipeline:
    def __init__(self, stage: Stage) -> None:
        """All ranks must call this."""
        root, ranks, weights = stage.root, stage.ranks, stage.weights
        self.stage, self.router, self._ranks = stage, Router(stage), ranks
        self._sharing = Sharing(root, ranks, stage.transport)
        self._agreement = Agreement(weights, ranks, stage.optimizers)
        self._reducer = (
            OrderedReducer(root, ranks, weights)
            if stage.request.bitwise
            else BucketReducer(root, ranks, weights, stage.shares)
        )
        self._buffers_differ = False  # between the replicas

    def run(self, task: Task, batch: Any, stopwatch: Stopwatch | None = None) -> Outcome:
        """Run one batch. Every rank must call this, and if any rank fails, all raise."""
        self.stage.weights.check_names()
        if task.training:
            self.stage.updates.widen_gradients()
        standing, outcome = self.router.standings[task.name], None
        work = BatchWork(task, batch, standing, stopwatch)
        with self._ranks.batch():
            news = self._share(work, standing.is_whole or task.why_lockstep is not None, self._agreement.read())
            with self._agreement.following(news):
                if task.training or self._buffers_differ:
                    self.stage.weights.follow_first_replica()
                self._buffers_differ = task.training
                if task.training:
                    self.router.follow_freezing(work, self._agreement.has_own_values)
                is_due = not standing.is_planned or (task.policy is not Policy.APART and standing.is_due)
                if is_due and not task.precedes_plan:
                    self._plan_ahead(work)
                while outcome is None:
                    compiled = None if work.is_whole or work.needs_lockstep else standing.compiled
                    if task.overlaps and not compiled:
                        self.stage.transport.finish()
                        raise self._ranks.agree_on(NoOverlapError(standing.why_whole and standing.why_whole.reason))
                    outcome = self._pipelined(work, compiled) if compiled else self._in_lockstep(work)
        standing.batches += 1
        return outcome

    def _share(self, work: BatchWork, whole: bool, news: News | None = None) -> News | None:
        """Give every stage the last stage's batch, since the stages' loaders may shuffle and augment differently.

        The last stage's `news`, its changes to the module's attributes, travel with it. Every stage returns them.
        """
        task, packet, work.is_whole = work.task, None, whole
        if task.takes_iterator:  # the iterator shares each batch when the step asks for it
            work.micro_batches = [MicroBatch(work.batch, 1)]
        if self._ranks.is_last:
            try:
                if not task.takes_iterator:
                    work.batch = self._sharing.from_first_shard(work.batch)
                    work.split()
                    packet = self._sharing.wrap_batch(work.micro_batches)
            except Exception as error:
                work.micro_batches = []
                work.note_failure(error, "while splitting the batch", self._ranks)
            self._sharing.send_batch(task.name, packet, news)
        else:
            micro_batches, news = self._sharing.receive_batch(task.name, work.batch)
            work.micro_batches = work.micro_batches if task.takes_iterator else micro_batches
        work.slots = len(work.micro_batches)
        self.stage.batch_norms.begin_batch()
        if self.stage.batch_norms.are_synced or (
            task.training and self.stage.request.bitwise and self._ranks.replicas > 1
        ):
            work.slots = max(self._ranks.exchange(work.slots))
        return news

    def _plan_ahead(self, work: BatchWork) -> None:
        """Plan the step's first batch, or run a split check that is due. Prefer a replica whose batch can be split."""
        task, ranks = work.task, self._ranks
        pieces = work.pieces_to_check() if ranks.is_last and not work.refusal else work.micro_batches
        statuses = compare(self._ranks, Status(work.failure, pieces=min(2, len(pieces))))
        self._find_cause(work, statuses)
        heads = ranks.of_heads(statuses)
        replica = max(range(ranks.replicas), key=lambda replica: heads[replica].pieces)
        is_new = not work.standing.is_planned
        if not task.training and self.stage.weights.plan is not None and task.policy.has_whole_batches:
            is_new = task.why_lockstep is not None  # a batch in one piece runs in lockstep, which needs no dry run
        if is_new and not heads[replica].pieces:
            message = "The first batch has no samples to plan from. Drop empty batches in the loader."
            self._give_up(work, Failure(PipelineError, message, f"in `{task.name}`", 0, 0))
        if (is_new or heads[replica].pieces > 1) and self._plan_step(work, replica, None):
            self.stage.transport.finish()
            self._share(work, whole=True)

    def _pipelined(self, work: BatchWork, compiled: CompiledRoute) -> Outcome | None:
        """Run the batch pipelined. Return None if the step had to be planned anew and the batch must run again."""
        task = work.task
        reducer = self._reducer if task.training else GradientReducer()
        joins = compiled.route.joins if task.training else None
        has_late_factor = joins is not None and joins.timing is Timing.UP_TO_A_FACTOR
        gradient = BatchGradient(self.stage.root, has_late_factor) if joins else None
        can_drop, sums_up = gradient is not None and gradient.is_separate, task.closes_window and not has_late_factor
        statuses = Attempt(self.stage, self._sharing, work, compiled).run(reducer, can_drop, sums_up)
        if any(status.failure for status in statuses):
            if joins and not joins.only_logs and all(status.can_drop for status in statuses):
                statuses = list(map(_with_gradient_dropped, statuses))
            self._repair(work, compiled, statuses, reducer, gradient)
            return None
        tallies = [status.tally for status in statuses]
        if gradient is not None and has_late_factor:
            gradient.add(statuses[self._ranks.head_of(self._ranks.replica)].factor)
            reducer.add_all(compiled.route, task.closes_window)  # only now, since each replica has its own factor
            tallies = self._ranks.exchange(reducer.tally())
        reducer.collect([tally for tally in tallies if tally])
        return self._outcome(work, statuses)

    def _in_lockstep(self, work: BatchWork) -> Outcome:
        task, ranks = work.task, self._ranks
        self.stage.transport.finish()
        self.stage.interceptor.leftovers.take_back()
        batch = LockstepBatch(work, self.stage)
        reducer = self._reducer if task.training and not task.optimizes else GradientReducer()
        summary = report = None
        with ranks.barrier.held():
            try:
                batch.run()
                if not work.failure:
                    work.output, _, summary = task.conclude(lambda item: True, None)
                    is_whole = len(work.micro_batches) == 1
                    report = task.report(batch.notes if ranks.is_last else {}, batch.notes[0, 0] if is_whole else None)
                    summary, report = as_numbers((summary, report))
            except PeerFailure as stopped:
                work.failure = stopped.failure
            except Exception as error:
                if error is ranks.lone_failure:
                    raise
                work.note_failure(error, f"in `{task.name}`", self._ranks)
        reducer.add_all(Route((), ()), task.closes_window)
        edits = self.stage.fetcher.edits.made()
        own = Status(work.failure, False, report, summary, reducer.tally(), edits=edits, refusal=work.refusal)
        statuses = compare(self._ranks, own)
        if failures := [status.failure for status in statuses if status.failure]:
            reducer.drop()
            first = min(failures, key=lambda failure: failure.is_a(AbandonedError))
            if work.failure and (first.rank == ranks.rank or not work.failure.is_a(AbandonedError)):
                raise ranks.agree_on(work.failure.as_error(work.error))
            raise ranks.agree_on(first.as_error(None))
        reducer.collect([status.tally for status in statuses if status.tally])
        return self._outcome(work, statuses)

    def _outcome(self, work: BatchWork, statuses: list[Status]) -> Outcome:
        task, ranks = work.task, self._ranks
        if lost_edit := self.stage.fetcher.edits.compare([status.edits for status in statuses]):
            self._give_up(work, lost_edit)
        if refusal := next((status.refusal for status in statuses if status.refusal), None):
            self.router.say_batch_is_whole(task, refusal)
        summaries = ranks.of_heads([status.summary for status in statuses])
        for rank, status in enumerate(statuses[: ranks.pipelines] if ranks.shards > 1 else ()):
            if not task.agrees(status.summary, summaries[ranks.replica_of(rank)]):
                self._give_up(work, Failure(PipelineError, _SHARDS_DIFFER, f"in `{task.name}`", rank, 0))
        heads = map(ranks.head_of, range(ranks.replicas))
        reports = [[status.report for status in statuses[head :: ranks.pipelines]] for head in heads]
        has_rough_logs = any(status.has_rough_logs for status in statuses)
        return Outcome(work.output, summaries, reports, has_rough_logs, work.history)

    def _repair(
        self,
        work: BatchWork,
        compiled: CompiledRoute,
        statuses: list[Status],
        reducer: GradientReducer,
        gradient: BatchGradient | None,
    ) -> None:
        is_dropped = reducer.drop()
        # Gradients stay valid for the next attempt only if each micro-batch has a loss of its own.
        is_stale = gradient is not None and not (compiled.route.joins and compiled.route.joins.only_logs)
        if is_stale and all(status.can_drop for status in statuses):
            assert gradient is not None
            gradient.drop()
            is_dropped = True
        self.stage.batch_norms.begin_batch()
        self.stage.interceptor.leftovers.take_back()
        cause = self._find_cause(work, statuses)
        assert cause is not None
        needs_whole_batch = self._plan_step(work, self._ranks.replica_of(cause.rank), cause)
        starts_anew = work.needs_lockstep or work.standing.compiled is None
        is_stale = work.task.training and (starts_anew or is_stale or (gradient is not None and cause.is_a(Doubt)))
        if is_stale and not is_dropped and any(status.backwards for status in statuses):
            self._take_back(work, compiled, statuses[self._ranks.head_of(self._ranks.replica)].backwards)
        if is_stale or is_dropped or not work.task.training:
            work.finished.clear()
        if needs_whole_batch:
            self._share(work, whole=True)

    def _take_back(self, work: BatchWork, compiled: CompiledRoute, backwards: int) -> None:
        """Subtract what the first micro-batches have added to the accumulated gradients, by running them again.

        A copy of the gradients would cost memory in every batch, for a case that is rare.
        """
        micro_batches, slots = work.micro_batches, work.slots
        work.micro_batches, work.slots, work.is_taking_back = micro_batches[:backwards], backwards, True
        statuses = Attempt(self.stage, self._sharing, work, compiled).run(GradientReducer(), False, sums_up=False)
        work.micro_batches, work.slots, work.is_taking_back = micro_batches, slots, False
        if failure := next((status.failure for status in statuses if status.failure), None):
            self._give_up(work, failure)
        work.task.take_back_counters()

    def _find_cause(self, work: BatchWork, statuses: list[Status]) -> Failure | None:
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
        work.task.take_back_counters()
        work.failure = work.error = None
        work.checks += cause is not None and (cause.is_a(Doubt) or cause.is_a(UncheckedError))
        work.needs_lockstep, work.is_checked = whole is not None, work.is_checked or has_checked
        return whole is not None and bool(whole.rung)

    def _give_up(self, work: BatchWork, failure: Failure) -> NoReturn:
        self.stage.transport.finish()
        raise self._ranks.agree_on(failure.as_error(work.error if failure.rank == self._ranks.rank else None))


def _with_gradient_dropped(status: Status) -> Status:
    """Mark a rank that a peer abandoned in a collective as repairable, since its gradients can be dropped."""
    return status._replace(repairable=True) if status.failure and status.failure.is_a(AbandonedError) else status
