"""Take a batch through the pipeline: share it, run the schedule, and agree on what came of it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from torch import nn
from torch.optim import Optimizer

from lightning_pp.errors import CutError, PipelineError, UnplannedError
from lightning_pp.partition.chunks import Chunks, Packet, Start
from lightning_pp.partition.exact import ExactChunks
from lightning_pp.partition.intercept import Interceptor
from lightning_pp.partition.microbatches import MicroBatch
from lightning_pp.partition.pickling import UNPICKLABLE
from lightning_pp.partition.plan import Request
from lightning_pp.partition.state import ModuleState
from lightning_pp.partition.streams import Streams
from lightning_pp.partition.trees import reachable
from lightning_pp.runtime import wire
from lightning_pp.runtime.actor import Actor
from lightning_pp.runtime.executor import FAILED, execute
from lightning_pp.runtime.failures import AbandonedError, Failure
from lightning_pp.runtime.gradients import Gradients, Tally
from lightning_pp.runtime.lending import Lender
from lightning_pp.runtime.norms import Norms
from lightning_pp.runtime.ordered_sums import OrderedSums
from lightning_pp.runtime.ranks import Ranks
from lightning_pp.runtime.router import Course, Router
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
    has_samples: bool = True


@dataclass
class _Batch:
    """The work of one batch, over as many attempts as it takes."""

    task: Task
    pieces: list[MicroBatch] = field(default_factory=list)
    failure: Failure | None = None
    error: Exception | None = None
    finished: set[int] = field(default_factory=set)
    slots: int = 0  # micro-batches in the schedule

    def data(self, index: int) -> Any:
        return self.pieces[index].data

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
        self._transport.connect((ranks.last_stage, stage) for stage in range(ranks.stages))
        self.weights = Weights(root, ranks, self._transport)
        self.lender = Lender(self.weights, ranks, self._transport, request.memory)
        self.stopwatch: Stopwatch | None = None
        self.gradients = Gradients(root, ranks, self.weights)
        self._ordered = OrderedSums(root, ranks, self.weights) if request.exact else None
        self._norms = Norms(root, ranks)
        self.router = Router(
            request,
            self.interceptor,
            self._streams,
            ranks,
            self._transport,
            self.weights,
            self.lender,
            self._norms,
            optimizers,
        )
        self._modules = dict(root.named_modules())
        self._module_names = {id(module): name for name, module in self._modules.items()}

    def run(self, task: Task, batch: Any) -> Outcome:
        """Collective over the world. If any rank fails, all raise."""
        self.ranks.in_batch = True
        work = self._share(task, batch)
        work.slots = len(work.pieces)
        self._norms.begin_batch()
        if self._norms.are_synced or (task.training and self._ordered and self.ranks.replicas > 1):
            work.slots = max(self.ranks.exchange(work.slots))
        if task.name not in self.router.courses:
            statuses = self._compare(_Status(work.failure, has_samples=bool(work.pieces)))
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
        ranks, work = self.ranks, _Batch(task)
        packet = FAILED
        try:
            if ranks.is_last:
                work.pieces = task.split(batch)
                packet = _wrap_batch(work.pieces) if ranks.stages > 1 else FAILED
        except Exception as error:
            work.pieces = []
            self._note_failure(work, error, "while splitting the batch")
        packet = self._from_last_stage(("batch", task.name), packet)
        if not ranks.is_last and packet.header is not None:
            work.pieces = wire.unwrap(packet, lambda name: _local_definitions(batch)[name])
        return work

    def _from_last_stage(self, topic: Any, packet: Packet) -> Packet:
        ranks, transport = self.ranks, self._transport
        if ranks.is_last:
            for stage in range(ranks.last_stage):
                transport.send(stage, (topic, stage), topic, packet)
            return packet
        transport.expect(ranks.last_stage, [(topic, topic)])
        return transport.take(ranks.last_stage, topic)

    def _attempt(self, work: _Batch) -> Outcome | None:
        """None if the route had to be repaired, and the batch must be run again."""
        ranks, task = self.ranks, work.task
        course = self.router.courses[task.name]
        route = course.route
        ordered = self._ordered if task.training else None
        sums = ordered or (self.gradients if task.closes_window else None)
        # Batch norm ties the replicas' backwards together, so one replica's failure breaks off those of the others.
        restore = self.gradients.remembered() if task.training and self._norms.are_synced and not ordered else None
        own_chunk = max((chunk for chunk, stage in enumerate(route.placement) if stage == ranks.stage), default=0)
        with (
            self._lent_if(not route.is_cut and not self.weights.is_whole),
            self.interceptor.installed(course.layers),
            self._streams.preserved(),
        ):
            state = ModuleState(course.outline, route.glue_writes)
            chunks = Chunks(route, work, self.interceptor, state, self._streams)
            repairable = self._execute(work, course, chunks, ordered)
            output = summary = report = news = None
            try:
                if ranks.is_last and len(work.finished) == len(work.pieces) and not work.failure:
                    output, summary, news = self._conclude(task, state, own_chunk)
                report = task.report(chunks.notes)
            except Exception as error:
                self._note_failure(work, error, "while merging the micro-batches' results")
                repairable = False
            tally = sums.tally() if sums else None
            statuses = self._compare(_Status(work.failure, repairable, report, summary, tally, news is not None))
            failed = any(status.failure for status in statuses)
            if failed:
                state.undo()
            else:
                if statuses[ranks.rank_of(ranks.last_stage)].has_news:
                    news = self._from_last_stage(("news", task.name), news or FAILED)
                if ranks.is_last:
                    state.commit(own_chunk)
                elif news is not None:
                    output, patch = wire.unwrap(news, self._modules.__getitem__)
                    state.apply(patch, own_chunk)
        self._transport.finish()
        if failed:
            if sums:
                sums.drop()
            if restore:
                restore()
            if ordered or restore:
                work.finished.clear()
            self._norms.begin_batch()
            cause = self._find_cause(work, statuses)
            assert cause is not None
            self._survey(work, cause.rank % ranks.replicas, cause)
            return None
        if sums:
            sums.collect([status.tally for status in statuses if status.tally])
        if ordered and task.closes_window:
            ordered.copy_to_holders()
        reports = [
            [status.report for status in statuses[replica :: ranks.replicas]] for replica in range(ranks.replicas)
        ]
        return Outcome(output, [status.summary for status in statuses[: ranks.replicas]], reports)

    @contextlib.contextmanager
    def _lent_if(self, needed: bool) -> Iterator[None]:
        """For a step that the last stage runs alone."""
        with contextlib.ExitStack() as stack:
            if needed:
                stack.enter_context(self.ranks.open_to_wants())
                stack.enter_context(self.lender.lending(in_step=True))
            yield

    def _execute(self, work: _Batch, course: Course, chunks: Chunks, ordered: OrderedSums | None) -> bool:
        """Run this stage's program. Return whether a survey might repair its failure."""
        ranks, task, route, failure = self.ranks, work.task, course.route, None
        worker = ExactChunks(chunks, route.homes, self.interceptor.root) if route.exact else chunks
        parts = worker, len(work.pieces), ranks, ordered or self.gradients, self._norms
        actor = Actor(*parts) if self.stopwatch is None else TimedActor(self.stopwatch, *parts)
        if self.stopwatch is not None:
            self.stopwatch.samples = sum(piece.samples for piece in work.pieces)
        if ordered:
            ordered.begin(route)
        summing = self.gradients.summing() if task.closes_window and not ordered else contextlib.nullcontext()
        with summing, ranks.meetings():
            task.begin(work.pieces)
            if work.slots:
                program = course.program(work.slots, ranks.stage)
                failure = execute(program, actor, len(work.pieces), self._transport, task.name)
        if failure is None:
            return False
        error, action = failure
        self._note_failure(work, error, f"in the {action}", action.micro_batch)
        if isinstance(error, AbandonedError):
            return route.is_cut and (action.kind is Kind.FORWARD or self._norms.are_synced)
        unplanned = isinstance(error, UnplannedError if task.training else CutError)
        return route.is_cut and action.kind is Kind.FORWARD and unplanned

    def _conclude(self, task: Task, state: ModuleState, chunk: int) -> tuple[Any, Any, Packet | None]:
        def can_send(item: Any) -> bool:
            return wire.can_wrap(item, self._module_names)

        with state.view(chunk):
            output, sendable, summary = task.conclude(can_send if self.ranks.stages > 1 else lambda item: True)
        if self.ranks.stages == 1:
            return output, summary, None
        patch = state.patch(chunk, can_send)
        has_news = sendable is not None or any(patch)
        return output, summary, wire.wrap((sendable, patch), self._module_names) if has_news else None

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
        failure, error = self.router.survey(work.task, work.pieces, replica, cause)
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


def _wrap_batch(pieces: list[MicroBatch]) -> Packet:
    with contextlib.suppress(*UNPICKLABLE):
        return wire.wrap(pieces)
    try:
        return wire.wrap(pieces, {id(found): name for name, found in _local_definitions(pieces).items()})
    except UNPICKLABLE as error:
        raise PipelineError(
            f"The batch cannot be sent to the other stages: {error}. Leave that entry out of it, in the collate "
            "function or in `on_before_batch_transfer`."
        ) from error


def _local_definitions(batch: Any) -> dict[str, Any]:
    """Classes and functions that were defined inside a function. They do not pickle, but each stage has its own."""
    found = (definition for item in reachable(batch) for definition in (item, type(item)))
    return {item.__qualname__: item for item in found if callable(item) and "<" in getattr(item, "__qualname__", "")}
