"""Hold one rank's state for one batch, across all attempts to run it."""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_pp._compat.old_python import add_note
from lightning_pp.distributed.failures import Failure
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.microbatch.ancestry import Ancestry
from lightning_pp.microbatch.assembly import Assembly
from lightning_pp.microbatch.doubts import Doubt
from lightning_pp.microbatch.joined_batch import Gather, JoinedBatch, WholeRun
from lightning_pp.microbatch.splitting import MicroBatch, SplitError
from lightning_pp.microbatch.trial import WHOLE
from lightning_pp.microbatch.verdict import Verdict, does_not_fit, unsplit
from lightning_pp.microbatch.whole_pass import WholePass
from lightning_pp.replay.batch_draws import Seeding
from lightning_pp.replay.chunks import Packet, Start
from lightning_pp.replay.joins import Joins, Share
from lightning_pp.replay.plan import Route
from lightning_pp.runtime.stage import Stage
from lightning_pp.runtime.standing import Standing
from lightning_pp.runtime.task import Mode, Task
from lightning_pp.runtime.timeline import Stopwatch
from lightning_pp.state.history import History
from lightning_pp.state.views import ModuleState
from lightning_pp.utilities.rng_state import derive_seed
from lightning_pp.utilities.trees import fresh_copy


@dataclass
class BatchWork:
    task: Task
    batch: Any  # only the last stage's batch is used
    standing: Standing
    stopwatch: Stopwatch | None = None
    is_whole: bool = False  # whether the batch is kept unsplit
    micro_batches: list[MicroBatch] = field(default_factory=list)
    refusal: Verdict | None = None  # why the batch could not be split
    failure: Failure | None = None
    error: Exception | None = None
    finished: set[int] = field(default_factory=set)
    slots: int = 0  # micro-batches in the schedule
    checks: int = 0
    is_checked: bool = False  # whether the split check has seen this batch
    needs_lockstep: bool = False  # for this batch, even if its step has a route
    output: Any = None
    news: Packet | None = None
    mode: Mode = Mode.REPLAYED  # of the current attempt
    joins: Joins | None = None  # of the current attempt
    joined: JoinedBatch | None = None  # only on the last stage
    is_taking_back: bool = False  # whether the attempt only subtracts the gradients of the last one
    history: History | None = None  # of the current attempt, if the micro-batches are the batches of a window

    @property
    def batch_seed(self) -> int:
        return self.task.batch_seed

    @property
    def is_joined(self) -> bool:
        """Return whether the loss and the side effects come from a run of the step on the whole batch."""
        return self.joins is not None and not self.joins.only_logs

    @property
    def backwards(self) -> int:
        """Return how many micro-batches have added to the gradients."""
        return 0 if self.is_joined and not (self.joined and self.joined.has_gradients) else len(self.finished)

    def split(self) -> None:
        task = self.task
        try:
            self.micro_batches = task.splitter.split_in_one(self.batch) if self.is_whole else task.split(self.batch)
        except SplitError as error:
            if not task.policy.has_whole_batches:
                raise
            self.micro_batches, self.refusal = task.splitter.split_in_one(self.batch), unsplit(error)

    def pieces_to_check(self) -> list[MicroBatch]:
        """Return the micro-batches, or smaller ones if a single one must be joined with other replicas'."""
        is_pooled_whole = self.task.pools and len(self.micro_batches) == 1
        return self.task.splitter.into(2).split(self.batch) if is_pooled_whole else self.micro_batches

    def note_failure(self, error: Exception, place: str, ranks: Ranks, micro_batch: int = 0) -> None:
        why_whole = self.refusal or (self.standing.why_whole if self.is_whole else None)
        if isinstance(error, torch.OutOfMemoryError) and why_whole:
            add_note(error, does_not_fit(self.task.name, why_whole, "the device has run out of memory"))
        self.failure, self.error = Failure.of(error, f"stage {ranks.stage}, {place}", ranks.rank, micro_batch), error

    def data(self, index: int) -> Any:
        return self.micro_batches[index].data

    def seed(self, index: int) -> int:
        return self.task.seed(index)

    def step(self, data: Any) -> Any:
        return self.task.step(data, self.mode, muted=self.is_joined or self.is_taking_back)

    def join(self, route: Route, state: ModuleState, stage: Stage, gather: Gather | None) -> None:
        """Start an attempt whose micro-batches are joined, on the last stage."""
        task, joins, rng = self.task, route.joins, stage.rng
        assert joins is not None
        batch, seed, own_seed = self.batch, self.seed(0), derive_seed(self.seed(0), "whole")

        def run_whole(assembly: Assembly, is_final: bool) -> WholeRun:
            counts, notes = is_final and not joins.only_logs, list[Any]()
            seeding = Seeding(rng, route.batch_draws, seed, task.batch_seed)
            data, view = fresh_copy(batch), WHOLE if is_final else WHOLE - 1
            ancestry = Ancestry(data, state.name_of) if gather and joins.pooling else None
            whole_pass = WholePass(route, assembly, state.modules, seeding, ancestry=ancestry)
            state.restart(view, like=len(route.segments) - 1, within=joins.split_metrics)
            with state.view(view), stage.interceptor.handled_by(whole_pass, notes), rng.forked(own_seed):
                step = functools.partial(task.step, mode=self.mode, muted=not counts)
                return WholeRun(whole_pass.run(step, data, state.changed_tensors), notes, whole_pass)

        objective = task.objective if task.training and not joins.only_logs else None
        self.joined = JoinedBatch(joins, [each.samples for each in self.micro_batches], run_whole, objective, gather)

    def finish(self, index: int, output: Any, share: Share | None) -> Start | None:
        task, joins = self.task, self.joins
        is_telling = task.training and output is not None and (index == 0 or self.is_joined)
        if joins and is_telling and (task.stated_weight(output) is not None) != joins.only_logs:
            raise Doubt("the step has begun or ceased to return a `loss_weight`", micro_batches=[index])
        if self.is_joined:
            assert joins is not None and self.joined is not None and share is not None  # noqa: PT018
            task.score(index, output, joins.split_metrics)
            self.joined.add(index, share, joins.checked)
            start = Start(functools.partial(self.joined.loss, index), task.backward) if task.training else None
        else:
            start = task.finish(index, output)
            self._join_logs(index, share)
        if self.is_taking_back:
            return start and Start(functools.partial(_negated, start), start.run)
        # A second attempt repeats every forward, whose side effects were undone, but no backward that still counts.
        is_repeated = index in self.finished
        self.finished.add(index)
        return None if is_repeated else start

    def _join_logs(self, index: int, share: Share | None) -> None:
        """Join a micro-batch's logs. On an error, fall back on the micro-batches' own logs, so training goes on."""
        joined, self.joined = self.joined, None
        if joined is not None and share is not None and not self.is_taking_back:
            with contextlib.suppress(Exception):
                joined.add(index, share, None)
                joined.loss(index)  # this frees the graph
                self.joined = joined


def _negated(start: Start) -> Any:
    loss = start.loss()
    return None if loss is None else -loss
