"""Replace Lightning's automatic optimization loop with one for a step that runs its own backward passes."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_pp._compat import lightning_internals
from lightning_pp._compat.patching import patched
from lightning_pp.errors import PipelineError
from lightning_pp.lockstep.session import Lockstep
from lightning_pp.runtime.stage import Stage
from lightning_pp.trainer.coordination.hooks import written_hooks
from lightning_pp.trainer.optimization import precision
from lightning_pp.trainer.optimization.optimizers import updating_in_lockstep
from lightning_pp.trainer.optimization.window import Window
from lightning_pp.trainer.optimization.zeroing import zeroed_afterwards
from lightning_pp.trainer.reporting.digests import Digests
from lightning_pp.utilities.rng_state import RngState


class PipelineLoop(lightning_internals.AutomaticOptimization):
    """Lightning calls the step, `zero_grad`, then backward. This loop runs step and backward in one schedule."""

    def __init__(self, trainer: Trainer, stage: Stage, window: Window, digests: Digests | None) -> None:
        super().__init__(trainer)
        self.optim_progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress  # has `global_step`
        self._updates = Lockstep(stage.ranks, stage.weights, RngState(stage.ranks.device))
        self._window, self._digests, self._edits = window, digests, stage.fetcher.edits
        self._stage = stage
        self._zeroes_afterwards = bool(written_hooks(trainer, stage.ranks, ["on_before_zero_grad"]))
        self._until_stepped = contextlib.ExitStack()
        self._next_batch_idx = 0

    def _has_skipped_an_update(self) -> bool:
        """Return whether a window's last batch was None. Lightning then drops that window's gradients."""
        length = self.trainer.accumulate_grad_batches
        return self.trainer.fit_loop.batch_idx // length > self._next_batch_idx // length

    @override
    def run(self, optimizer: Optimizer, batch_idx: int, kwargs: OrderedDict[str, Any]) -> dict[str, Any]:
        with self._until_stepped:
            self._until_stepped.enter_context(updating_in_lockstep(optimizer, self._updates, self._stage))
            outputs = super().run(optimizer, batch_idx, kwargs)
        digests = self._digests and self._digests.after_update()
        return {"digests": digests, **outputs} if digests else outputs

    @override
    def _make_closure(self, kwargs: OrderedDict[str, Any], optimizer: Optimizer, batch_idx: int) -> Any:
        trainer = self.trainer
        if self._skip_backward:
            return super()._make_closure(kwargs, optimizer, batch_idx)
        with patched([(trainer, "accumulate_grad_batches", 1)]):
            zero_grad = self._make_zero_grad_fn(batch_idx, optimizer)
        # Lightning goes by the batch's index, which misses a window's start once a callback has changed its length.
        opens_window = batch_idx == 0 or not self._window.is_open or self._has_skipped_an_update()
        self._next_batch_idx = trainer.fit_loop.batch_idx + 1

        def run_batch(is_repeated: bool) -> tuple[lightning_internals.ClosureResult, Tensor | None]:
            if is_repeated and not opens_window:
                raise PipelineError(
                    "The optimizer called its closure again, but only the last batch of an accumulation window can be "
                    "run again. Set `accumulate_grad_batches=1`."
                )
            with contextlib.ExitStack() as stack:
                if opens_window and zero_grad is not None:
                    if self._zeroes_afterwards:
                        stack.enter_context(zeroed_afterwards(optimizer, zero_grad, self._edits))
                    else:
                        zero_grad()
                    self._window.open()
                output = lightning_internals.call_strategy_hook(trainer, "training_step", *kwargs.values())
            result = (
                lightning_internals.ClosureResult(output.pop("loss"), output)
                if output
                else lightning_internals.ClosureResult(None)
            )
            if self._digests and lightning_internals.closes_window(trainer):
                self._digests.before_update(self._window.scores)
            if result.loss is not None:
                lightning_internals.call_hook(trainer, "on_before_backward", result.loss)
                lightning_internals.call_hook(trainer, "on_after_backward")
            if not (lightning_internals.closes_window(trainer) and self._window.weight):
                return result, None
            device = trainer.strategy.root_device
            self._until_stepped.enter_context(precision.overflow_shared(trainer.precision_plugin, optimizer, device))
            # A loss scaler takes None for "no gradients", but earlier batches of the window may have left some.
            return result, torch.zeros((), device=device) if result.loss is None else result.loss

        return _Closure(run_batch)


class ClosureError(PipelineError, MisconfigurationException):
    """The optimizer's closure was not called. The second base is what the stock Trainer raises."""


class _Closure(lightning_internals.Closure):
    def __init__(self, run_batch: Callable[[bool], tuple[lightning_internals.ClosureResult, Tensor | None]]) -> None:
        super().__init__(lambda: lightning_internals.ClosureResult(None))
        self._run_batch = run_batch

    @override
    def __call__(self, *args: Any, **kwargs: Any) -> Tensor | None:
        with torch.enable_grad():
            self._result, loss = self._run_batch(self._result is not None)
        if self._result.loss is None:
            self.closure()  # with a step that returns None, this only gives Lightning's warning
        return loss

    @override
    def consume_result(self) -> lightning_internals.ClosureResult:
        try:
            return super().consume_result()
        except MisconfigurationException as error:
            raise ClosureError(*error.args) from None
