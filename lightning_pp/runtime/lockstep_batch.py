"""Run a batch's step in lockstep, with its backward."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pp._compat.old_python import plain_call
from lightning_pp.batchnorm import scope
from lightning_pp.replay.intercept import Handler
from lightning_pp.runtime.stage import Stage
from lightning_pp.runtime.task import Mode
from lightning_pp.runtime.work import BatchWork
from lightning_pp.schedule.actions import Action, Kind
from lightning_pp.utilities.trees import named_tensors


class LockstepBatch:
    def __init__(self, work: BatchWork, stage: Stage) -> None:
        self.notes: dict[tuple[int, int], list[Any]] = {}
        self._work, self._task, self._stage, self._norms = work, work.task, stage, stage.batch_norms

    def run(self) -> None:
        """Run each micro-batch. There is only one, unless the user has asked to treat several as separate batches."""
        work, task, lockstep, norms = self._work, self._task, self._stage.lockstep, self._norms
        task.begin(work.micro_batches)
        optimizers = self._stage.optimizers() if task.training else ()
        around = self._synced if task.optimizes else plain_call
        with lockstep.running(f"in `{task.name}`", optimizers, task.optimizes, around):
            if norms.are_synced:  # their statistics are taken with the dispatch modes off
                lockstep.read([tensor for layer in norms.layers for _, tensor in named_tensors(layer)])
            for index in range(work.slots):
                if index >= len(work.micro_batches):
                    self._stage.ranks.barrier.leave()
                if task.optimizes:
                    with scope.alone():
                        task.finish(0, self._step(0))
                else:
                    self._forward_and_backward(index)

    def _forward_and_backward(self, index: int) -> None:
        task, start = self._task, None
        forward, backward = Action(Kind.FORWARD, 0, index), Action(Kind.BACKWARD, 0, index)
        try:
            with self._norms.during(forward), self._norms_fed():
                if index < len(self._work.micro_batches):
                    start = task.finish(index, self._step(index))
        except Exception:
            if task.training:
                self._norms.abandon(backward)
            raise
        if not task.training:
            return
        with self._norms.during(backward) as roots:
            loss = start.loss() if start else None
            if start and loss is not None:
                start.run(sum((0 * root for root, _ in roots), loss))

    def _synced(self, call: Callable[[], Any]) -> Any:
        """Give a model call its own batch norm pass, as under DDP, in a step that calls backward itself."""
        return self._norms.tied(self._norms_fed()(call))

    def _step(self, index: int) -> Any:
        task, rng = self._task, self._stage.rng
        is_seeded = task.is_seeded or len(self._work.micro_batches) > 1
        with rng.preserved() if is_seeded else contextlib.nullcontext():
            if is_seeded:
                rng.seed(task.seed(index))
            with (
                self._stage.lockstep.following(None if task.takes_iterator else self._work.data(index)),
                self._stage.interceptor.handled_by(Handler(), self.notes.setdefault((index, 0), [])),
                torch.set_grad_enabled(torch.is_grad_enabled()),
            ):
                return task.step(self._work.data(index), Mode.LOCKSTEP, muted=False)

    @contextlib.contextmanager
    def _norms_fed(self) -> Iterator[None]:
        """Give every stage each synchronised batch norm's input, since each reduces with the other replicas."""
        inner = scope.current()

        def fed(layer: nn.Module, x: Tensor) -> Tensor | None:
            self._stage.lockstep.read(x)
            return inner(layer, x) if inner else None

        with scope.entered(fed) if self._norms.are_synced else contextlib.nullcontext():
            yield
