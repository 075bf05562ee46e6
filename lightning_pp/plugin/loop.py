"""Lightning's optimization loop, for a step that runs its own backward passes."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_pp.errors import PipelineError
from lightning_pp.plugin import precision, private
from lightning_pp.plugin.digests import Digests
from lightning_pp.plugin.window import Window
from lightning_pp.shadowing import shadowed


class PipelineLoop(private.AutomaticOptimization):
    """The stock order is step, zero, backward. Ours is zero, then step and backward in one schedule."""

    def __init__(self, trainer: Trainer, window: Window, digests: Digests | None) -> None:
        super().__init__(trainer)
        self._window, self._digests = window, digests
        self._until_stepped = contextlib.ExitStack()

    @override
    def run(self, optimizer: Optimizer, batch_idx: int, kwargs: OrderedDict[str, Any]) -> dict[str, Any]:
        with self._until_stepped:
            outputs = super().run(optimizer, batch_idx, kwargs)
        digests = self._digests and self._digests.after_update()
        return {"digests": digests, **outputs} if digests else outputs

    @override
    def _make_closure(self, kwargs: OrderedDict[str, Any], optimizer: Optimizer, batch_idx: int) -> Any:
        trainer, zero_grad = self.trainer, None
        # Lightning goes by the batch's index, which misses a window's start once a callback has changed its length.
        if batch_idx == 0 or not self._window.is_open:
            with shadowed([(trainer, "accumulate_grad_batches", 1)]):
                zero_grad = self._make_zero_grad_fn(batch_idx, optimizer)

        def run_batch() -> tuple[private.ClosureResult, Tensor | None]:
            if zero_grad is not None:
                zero_grad()
                self._window.open()
            output = private.call_strategy_hook(trainer, "training_step", *kwargs.values())
            result = private.ClosureResult(output.pop("loss"), output) if output else private.ClosureResult(None)
            if self._digests and private.closes_window(trainer):
                self._digests.before_update(self._window.scores)
            if result.loss is not None:
                private.call_hook(trainer, "on_before_backward", result.loss)
                private.call_hook(trainer, "on_after_backward")
            if not (private.closes_window(trainer) and self._window.weight):
                return result, None
            device = trainer.strategy.root_device
            self._until_stepped.enter_context(precision.overflow_shared(trainer.precision_plugin, optimizer, device))
            # A loss scaler takes None for "no gradients", but earlier batches of the window may have left some.
            return result, torch.zeros((), device=device) if result.loss is None else result.loss

        return _Closure(run_batch)


class _Closure:
    def __init__(self, run_batch: Callable[[], tuple[private.ClosureResult, Tensor | None]]) -> None:
        self._run_batch = run_batch
        self._result: private.ClosureResult | None = None

    def __call__(self) -> Tensor | None:
        if self._result is not None:
            raise PipelineError(
                "The optimizer called its closure twice in one step, which `PPAlignStrategy` does not support. Choose "
                "an optimizer that needs one gradient for a step."
            )
        with torch.enable_grad():
            self._result, loss = self._run_batch()
        return loss

    def consume_result(self) -> private.ClosureResult:
        if self._result is None:
            raise PipelineError("The closure was never called. In `optimizer_step`, pass it to `optimizer.step`.")
        return self._result


@contextlib.contextmanager
def pipeline_loop(trainer: Trainer, window: Window, digests: Digests | None) -> Iterator[None]:
    epoch_loop = trainer.fit_loop.epoch_loop
    stock, ours = epoch_loop.automatic_optimization, PipelineLoop(trainer, window, digests)
    ours.optim_progress = stock.optim_progress  # it holds `global_step`
    epoch_loop.automatic_optimization = ours
    try:
        yield
    finally:
        epoch_loop.automatic_optimization = stock
