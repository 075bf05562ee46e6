"""Run the steps of a window's batches together, and give Lightning their results one batch at a time.

Lightning's loop is left as it is, with its counters and its order of hooks. When it asks for the step of a window's
first batch, the later batches are read ahead and all their steps run as the micro-batches of one schedule. For each
later batch, the loop then gets the result that is waiting.

That is right unless a hook between two batches changes what a step reads. So the first window runs batch by batch,
with its hooks watched, and the watch goes on afterwards. A change that comes later makes the window run again.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from lightning_pp._compat import lightning_internals
from lightning_pp._compat.patching import patched
from lightning_pp.distributed.hang_report import waits_for
from lightning_pp.errors import PipelineError
from lightning_pp.microbatch.splitting import is_empty
from lightning_pp.runtime.task import NoOverlapError, Outcome
from lightning_pp.state.history import BEFORE_ALL
from lightning_pp.trainer.optimization.window import Window
from lightning_pp.trainer.overlap import reading
from lightning_pp.trainer.overlap.conflicts import Conflicts
from lightning_pp.trainer.overlap.gaps import Gaps
from lightning_pp.trainer.overlap.reads import Reads
from lightning_pp.trainer.overlap.task import NAME, Member, WindowTraining, outcome_of
from lightning_pp.trainer.overlap.watch import Change
from lightning_pp.trainer.steps.calling import Setting, StepCall
from lightning_pp.trainer.steps.runner import Steps
from lightning_pp.utilities.trees import fresh_copy


@dataclass
class _Group:
    """A group is the batches whose steps have run together: a window, or its part before or after a validation."""

    members: Sequence[Member]
    outcome: Outcome
    opens_window: bool
    window_length: int
    given: int = 0  # batches whose results the loop has had

    @property
    def is_waiting(self) -> bool:
        return self.given < len(self.members)


class Overlap:
    """All ranks must make the same calls."""

    def __init__(self, setting: Setting, steps: Steps, window: Window) -> None:
        self._setting, self._steps, self._window = setting, steps, window
        self._trainer, self._ranks = setting.trainer, setting.stage.ranks
        self._reads = Reads(setting.trainer, lambda: setting.counting.in_step)
        self._gaps = Gaps(setting, self._reads)
        self._conflicts = Conflicts(self._reads, self._gaps.read_for_batches)
        self._group: _Group | None = None
        self._is_on, self._is_trusted, self._has_watched = True, False, False
        self._said: set[str] = set()

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        trainer = self._trainer
        if reason := self._why_never():
            self._turn_off(reason)
            yield
            return
        patches = lightning_internals.timed_validation_waits(trainer, lambda: self._is_waiting)
        with (
            patched([*patches, reading.saving_as_if_unread(trainer)]),
            lightning_internals.hooks_wrapped(trainer, self._around),
            contextlib.closing(self._gaps),
        ):
            yield

    def train(self, batch: Any, rest: tuple[Any, ...], factors: Mapping[str, float]) -> dict[str, Any] | None:
        has_samples = (self._is_on or self._is_waiting) and self._take_stock(batch, factors)
        if self._is_on and not self._is_waiting and self._trainer.accumulate_grad_batches == 1:
            self._warn("`overlap_accumulation=True` does nothing while `accumulate_grad_batches` is 1.")
        elif self._is_on and not self._is_waiting:
            try:
                self._run_group(batch, rest, factors, reads_ahead=has_samples and self._is_trusted)
            except NoOverlapError as error:
                self._turn_off(str(error))
        fetcher = lightning_internals.training_fetcher(self._trainer)  # a new one comes with each new loader
        fetcher.around_loading = self._gaps.loading if self._is_on else contextlib.nullcontext
        return self._give() if self._is_waiting else self._steps.train(batch, rest, factors)

    @property
    def _is_waiting(self) -> bool:
        return self._group is not None and self._group.is_waiting

    def _why_never(self) -> str | None:
        module = self._trainer.lightning_module
        reasons = {
            "the module optimizes manually": not module.automatic_optimization,
            "the step takes `dataloader_iter`": is_param_in_hook_signature(
                module.training_step, "dataloader_iter", explicit=True
            ),
            "an AlignedDataModule states the micro-batches": self._setting.options.is_aligned,
            "there is only one stage": self._ranks.stages == 1,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _around(self, name: str, hook: Callable[[], Any]) -> Any:
        # An epoch that ends in mid-window has no update, so the waiting results can be dropped.
        if name == "on_train_epoch_end" or (name == "on_validation_start" and not self._is_waiting):
            self._group = None
            self._gaps.close()
        return self._gaps.around(name, hook)

    @waits_for("every rank to come to its next training step")
    def _take_stock(self, batch: Any, factors: Mapping[str, float]) -> bool:
        """Agree on what the hooks have done since the last step. Return whether every replica has samples."""
        trainer, signals, group = self._trainer, self._setting.signals, self._group
        changes = self._gaps.changes()
        if group and self._gaps.is_open:
            self._has_watched = True
            if group.members[0].task.factors != factors or group.window_length != trainer.accumulate_grad_batches:
                changes.append(Change("changes `backward_loss` or `accumulate_grad_batches`", can_undo=True))
        own = self._conflicts.news(changes), trainer.should_stop, signals.received, is_empty(batch)
        news, stops, received, empty = zip(*self._ranks.exchange(own), strict=True)
        trainer.should_stop = any(stops)
        signals.agree(received)
        if conflicts := self._conflicts.among(news):
            if self._is_waiting and (fatal := [each for each in conflicts if each.is_fatal]):
                self._run_again(fatal)
            self._turn_off(conflicts[0].reason)
        if not self._is_waiting:
            self._gaps.close()
        return not any(empty)

    def _run_group(self, batch: Any, rest: tuple[Any, ...], factors: Mapping[str, float], reads_ahead: bool) -> None:
        trainer, self._group = self._trainer, None
        batches = [(batch, lightning_internals.position(trainer))]
        if reads_ahead and not reading.ends_a_group(trainer):
            batches = [(fresh_copy(batch), batches[0][1]), *self._read_ahead()]
        call, members = StepCall(self._setting, "training_step", rest), []
        for number, (data, position) in enumerate(batches):
            with lightning_internals.at_position(trainer, position):
                own_rest = tuple(batch_idx + number for batch_idx in rest)
                members.append(Member(data, own_rest, position, self._steps.training_task(call, factors)))
        with lightning_internals.at_position(trainer, members[-1].position), self._steps.measuring() as stopwatch:
            outcome = self._execute(members, stopwatch)
        self._group = _Group(members, outcome, not self._window.scores, trainer.accumulate_grad_batches)
        compiled = self._steps.pipeline.router.standings[NAME].compiled
        assert compiled is not None and outcome.history is not None  # noqa: PT018
        self._conflicts.note_run(compiled.route, outcome.history, len(members))
        self._conflicts.learn(self._ranks.exchange(self._conflicts.new_reads()))

    def _read_ahead(self) -> list[tuple[Any, Any]]:
        if self._gaps.has_transfer_hooks:
            self._gaps.open(everything=True)
        later = list(reading.later_batches(self._trainer))
        self._conflicts.unsaid += [change._replace(can_undo=False) for change in self._gaps.changes()]
        self._gaps.close()
        with_samples = next((number for number, (batch, _) in enumerate(later) if is_empty(batch)), len(later))
        return later[: min(self._ranks.exchange(with_samples))]

    def _execute(self, members: Sequence[Member], stopwatch: Any = None) -> Outcome:
        task = WindowTraining(members)
        with self._reads.recording(self._reads.made, lambda: task.chunk):
            return self._steps.execute(task, [member.batch for member in members], stopwatch)

    def _give(self) -> dict[str, Any] | None:
        """Do for the loop's current batch what remains of its step."""
        trainer, group = self._trainer, self._group
        assert group is not None and group.outcome.history is not None  # noqa: PT018
        task, outcome = group.members[group.given].task, outcome_of(group.given, group.outcome)
        if task.closes_window != lightning_internals.closes_window(trainer):
            raise self._stop("a hook moves the end of the window")
        if len(group.members) > 1 and not group.outcome.history.is_empty:
            self._gaps.close()
            group.outcome.history.show(group.given)
        group.given, was_stopping = group.given + 1, trainer.should_stop
        self._steps.report(task, outcome)
        trainer.should_stop |= was_stopping
        output = self._steps.count(task, outcome)
        self._is_trusted |= task.closes_window and self._has_watched
        if not (group.is_waiting or (self._is_on and not self._is_trusted and not reading.ends_a_group(trainer))):
            self._gaps.close()
            self._group = None
        elif not self._gaps.is_open:
            self._gaps.open(everything=not self._is_trusted)
        return output

    def _run_again(self, conflicts: Sequence[Change]) -> None:
        """Drop the waiting batches from the gradients, by running the others again on the state that they had."""
        trainer, group = self._trainer, self._group
        assert group is not None and group.outcome.history is not None  # noqa: PT018
        for conflict in (each for each in conflicts if not (each.can_undo and group.opens_window)):
            raise self._stop(conflict.reason)
        self._group = None
        self._reads.changing.clear()
        with self._gaps.undone(), patched([(trainer, "accumulate_grad_batches", group.window_length)]):
            group.outcome.history.show(BEFORE_ALL)
            trainer.optimizers[0].zero_grad()
            try:
                self._execute(group.members[: group.given])
            except NoOverlapError:
                raise self._stop(conflicts[0].reason) from None

    def _stop(self, reason: str) -> PipelineError:
        message = (
            f"`overlap_accumulation=True` has run steps ahead whose gradients would be wrong, because {reason}. Make "
            "that change in a window's first `on_train_batch_start` or its last `on_train_batch_end`, or leave the "
            "option out."
        )
        return self._ranks.agree_on(PipelineError(message))

    def _turn_off(self, reason: str) -> None:
        if self._is_on:
            self._is_on = False
            self._warn(f"In spite of `overlap_accumulation=True`, batches run one by one, because {reason}.")

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            with self._ranks.all_or_none("in `training_step`"):
                if self._ranks.rank == 0:
                    warnings.warn(message, stacklevel=1)
