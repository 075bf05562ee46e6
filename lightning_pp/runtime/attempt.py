"""Make one attempt at a pipelined batch: run this stage's program, and keep its results only if no rank has failed."""

import contextlib
import dataclasses
from collections.abc import Set
from typing import Any, NamedTuple

from lightning_pp.distributed.failures import AbandonedError, Failure
from lightning_pp.distributed.hang_report import waits_for
from lightning_pp.distributed.pooling import Pooling
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.errors import OUT_OF_MEMORY, CutError, PipelineError
from lightning_pp.microbatch.doubts import Doubt
from lightning_pp.microbatch.trial import WHOLE
from lightning_pp.microbatch.verdict import Verdict
from lightning_pp.parameters.reducer import GradientReducer, Tally
from lightning_pp.replay.bitwise import BitwiseChunks
from lightning_pp.replay.chunks import Chunks
from lightning_pp.replay.plan import Route
from lightning_pp.runtime.actor import Actor
from lightning_pp.runtime.executor import execute
from lightning_pp.runtime.sharing import Sharing
from lightning_pp.runtime.stage import Stage
from lightning_pp.runtime.standing import CompiledRoute
from lightning_pp.runtime.task import Mode
from lightning_pp.runtime.work import BatchWork
from lightning_pp.schedule.actions import Kind
from lightning_pp.state.history import History
from lightning_pp.state.rest import refuse_unseen_writes
from lightning_pp.state.views import ModuleState
from lightning_pp.utilities.layers import lineage
from lightning_pp.utilities.readout import as_numbers


class Status(NamedTuple):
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


@waits_for("every rank to finish its part of the batch")
def compare(ranks: Ranks, own: Status) -> list[Status]:
    return ranks.exchange(own)


class Attempt:
    def __init__(self, stage: Stage, sharing: Sharing, work: BatchWork, compiled: CompiledRoute) -> None:
        self._stage, self._ranks, self._sharing = stage, stage.ranks, sharing
        self._work, self._compiled, self._route = work, compiled, _route_for(work, compiled.route)

    def run(self, reducer: GradientReducer, can_drop: bool, sums_up: bool) -> list[Status]:
        """Return every rank's status. With `sums_up`, the gradients are reduced while the backwards run."""
        stage, ranks, work, route = self._stage, self._ranks, self._work, self._route
        own_chunk = max((chunk for chunk, holder in enumerate(route.placement) if holder == ranks.stage), default=0)
        pools = (joins := self._compiled.route.joins) is not None and joins.pooling
        pooling = Pooling(ranks) if pools and not work.is_taking_back else None
        signatures = work.standing.signatures if route.is_joined else None
        work.standing.signatures.is_checked = work.is_checked
        work.mode = Mode.REPLAYED if route.is_followed else Mode.ONCE
        with stage.interceptor.installed(self._compiled.layers), stage.rng.preserved(), contextlib.ExitStack() as stack:
            outline = self._compiled.outline
            work.history = History(outline, self._chunk_of, len(route.segments) - 1) if work.task.overlaps else None
            state = work.history or ModuleState(outline, signatures)
            stack.enter_context(state.guarded() if route.is_followed else contextlib.nullcontext())
            if not work.is_taking_back:
                work.joins, work.joined = route.joins, None
                if ranks.is_last and route.joins and work.micro_batches:
                    work.join(route, state, stage, pooling.gather if pooling else None)
            # The fast path may give up on a forward and repeat it, which peers in its collectives would not do.
            # And the steps of different batches can tell from the Trainer which one they have.
            may_be_fast = ranks.shards == 1 and not stage.batch_norms.are_synced and not work.task.overlaps
            setbacks = self._compiled.setbacks if may_be_fast else None
            chunks = Chunks(route, work, stage.interceptor, state, stage.rng, setbacks, len(work.micro_batches))
            # The reducer is innermost: a peer's device may be waiting for the sums that it launches on exit.
            with (
                ranks.barrier.held(),
                pooling.held() if pooling else contextlib.nullcontext(),
                # Batch norm couples the replicas' backwards, so a failure on one replica interrupts the others.
                reducer.adding(route, sums_up, must_undo=stage.batch_norms.are_synced),
            ):
                repairable = self._execute(chunks, reducer)
            view = WHOLE if ranks.is_last and work.is_joined else own_chunk
            own = Status(work.failure) if work.is_taking_back else self._status(state, view, chunks, repairable)
            statuses = compare(ranks, own._replace(tally=reducer.tally(), can_drop=can_drop))
            if work.is_taking_back or any(status.failure for status in statuses):
                state.undo()
            else:
                stack.close()
                self._commit(state, view, statuses[ranks.rank_of(ranks.last_stage)].has_news)
        stage.transport.finish()
        return statuses

    def _chunk_of(self, module: str) -> int:
        """Return the last of this stage's chunks that may run the module."""
        route, known = self._route, self._route.layers.segment_of
        segment = next((known[path] for path in lineage(module) if known.get(path) is not None), None)
        own = [chunk for chunk, stage in enumerate(route.placement) if stage == self._ranks.stage]
        return max([chunk for chunk in own if route.segments[chunk] == segment] or own, default=0)

    def _execute(self, chunks: Chunks, reducer: GradientReducer) -> bool:
        """Run this stage's program. Return whether it failed in a way that planning again might repair."""
        stage, work, route, failure = self._stage, self._work, self._route, None
        actor = Actor(BitwiseChunks(chunks, route.homes, stage.root) if route.bitwise else chunks, work, stage, reducer)
        if work.stopwatch is not None:  # a failed attempt may have left marks
            work.stopwatch.marks, work.stopwatch.samples = [], sum(each.samples for each in work.micro_batches)
        work.task.begin(work.micro_batches)
        if work.slots:
            program = self._compiled.program(work.slots, self._ranks.stage, self._ranks.has_device_lane)
            failure = execute(program, actor, stage.transport, work.task.name)
        if failure is None:
            return False
        error, action = failure
        work.note_failure(error, f"in the {action}", self._ranks, action.micro_batch)
        if isinstance(error, AbandonedError):
            return route.is_followed and (action.kind is Kind.FORWARD or stage.batch_norms.are_synced)
        if isinstance(error, PipelineError):
            is_mendable = isinstance(error, (Doubt, CutError))
        else:  # the step may still work on the whole batch
            is_mendable = work.is_joined and not isinstance(error, OUT_OF_MEMORY)
        is_followed = route.is_followed or isinstance(error, CutError)
        return is_followed and action.kind is Kind.FORWARD and is_mendable and not work.is_taking_back

    def _status(self, state: ModuleState, view: int, chunks: Chunks, repairable: bool) -> Status:
        work, ranks = self._work, self._ranks
        summary = report = work.output = work.news = None
        joined, whole, factor = work.joined, work.joined.whole if work.joined else None, 1.0
        place = "while merging the micro-batches' results"
        try:
            if ranks.is_last and len(work.finished) == len(work.micro_batches) and not work.failure:
                summary = self._conclude(state, view)
            report = work.task.report({} if work.is_joined else chunks.notes, whole.notes if whole else None)
            if not work.failure:
                # This is the batch's one read of the device.
                tests = state.unseen_writes(), joined.proportion if joined else 1.0
                summary, report, (writes, proportion) = as_numbers((summary, report, tests))
                place, repairable = f"in `{work.task.name}`", True
                refuse_unseen_writes(writes)
                factor = joined.confirmed(proportion) if joined else 1.0
        except Exception as error:
            work.note_failure(error, place, ranks, max(0, len(work.micro_batches) - 1) * isinstance(error, Doubt))
            repairable &= isinstance(error, (CutError, Doubt))
        summary, report = (None, None) if work.failure else (summary, report)
        return Status(
            work.failure,
            repairable,
            report,
            summary,
            has_news=work.news is not None,
            edits=self._stage.fetcher.edits.made(),
            refusal=work.refusal,
            backwards=work.backwards,
            factor=factor,
            has_rough_logs=ranks.is_last and work.joins is not None and whole is None,
        )

    def _conclude(self, state: ModuleState, view: int) -> Any:
        """On the last stage, build the output and pack it with the changed attributes. Return the task's summary."""
        work, can_send = self._work, self._sharing.can_send
        with state.view(view):
            work.output, sendable, summary = work.task.conclude(can_send, work.joined if work.is_joined else None)
        if self._ranks.stages > 1:
            earlier = work.history.to_send(can_send) if work.history else None
            work.news = self._sharing.wrap_news(sendable, state.update_of(view, can_send), earlier)
        return summary

    def _commit(self, state: ModuleState, view: int, has_news: bool) -> None:
        if self._ranks.is_last:
            if has_news:
                self._sharing.send_news(self._work.task.name, self._work.news)
            state.commit(view)
        elif has_news:
            self._work.output, update, earlier = self._sharing.receive_news(self._work.task.name)
            if self._work.history:
                self._work.history.take(earlier)
            state.apply(update, view)


def _route_for(work: BatchWork, route: Route) -> Route:
    """Drop the route's joins if one micro-batch is the whole batch and is not pooled with other replicas'."""
    is_pooled = bool(route.joins and route.joins.pooling and work.micro_batches)
    is_joined = work.joins is not None if work.is_taking_back else len(work.micro_batches) > 1 or is_pooled
    return route if is_joined or route.joins is None else dataclasses.replace(route, joins=None)
