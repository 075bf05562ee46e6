"""Make Lightning's precision plugins see one model where each stage holds a part of it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins import Precision
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pp._compat.patching import patched
from lightning_pp._compat.torch_internals import NORM_FOR_CLIPPING
from lightning_pp.runtime.gradients import Gradients


@contextlib.contextmanager
def clipping_by_whole_norm(plugin: Precision, gradients: Gradients) -> Iterator[None]:
    """Clip by the whole model's norm. This patches the instance, as checkpoints key the loss scale by class name."""

    def clip_grad_by_norm(optimizer: Optimizer, clip_val: float) -> None:
        parameters = list(plugin.main_params(optimizer))
        nn.utils.clip_grads_with_norm_(parameters, clip_val, gradients.norm(parameters))

    def clip_grad_by_value(optimizer: Optimizer, clip_val: float) -> None:
        if parameters := [p for p in plugin.main_params(optimizer) if p.grad is not None]:  # a stage may have none
            nn.utils.clip_grad_value_(parameters, clip_val)

    def total_norm(tensors: list[Tensor], order: float, *rest: Any) -> Tensor:
        """Give `clip_grad_norm_` in the user's hooks the whole model's norm, instead of one stage's."""
        if gradients.are_the_models(tensors):
            tensors = [gradients.norms(tensors, float(order))]
        return nn.utils.get_total_norm(tensors, order, *rest)

    methods = [(plugin, "clip_grad_by_norm", clip_grad_by_norm), (plugin, "clip_grad_by_value", clip_grad_by_value)]
    with patched([*methods, (*NORM_FOR_CLIPPING, total_norm)]):
        yield


def scaled(plugin: Precision, loss: Tensor) -> Tensor:
    scaler = getattr(plugin, "scaler", None)
    return loss if scaler is None else scaler.scale(loss)


@contextlib.contextmanager
def overflow_shared(plugin: Precision, optimizer: Optimizer, device: torch.device) -> Iterator[None]:
    """Make the scaler find an overflow here if there is one on any rank. Collective over the world."""
    scaler = getattr(plugin, "scaler", None)
    if scaler is None:
        yield
        return
    scaler.scale(torch.zeros((), device=device))  # the scaler starts on first use, and only the last stage has a loss
    dense: list[Any] = [p.grad for p in plugin.main_params(optimizer) if p.grad is not None]
    dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in dense]
    finite = (
        torch.stack([torch.ones((), dtype=torch.bool, device=device), *(g.isfinite().all() for g in dense)])
        .all()
        .float()
    )
    dist.all_reduce(finite, dist.ReduceOp.MIN)
    # This dummy's gradient is infinite if any rank overflowed. The scaler also needs it on a stage with no gradients.
    witness = nn.Parameter(torch.zeros(1, device=device))
    witness.grad = finite.log().reshape(1)
    parameters = optimizer.param_groups[0]["params"]
    step = optimizer.step

    def dismiss() -> None:
        if parameters and parameters[-1] is witness:
            parameters.pop()

    @functools.wraps(step)
    def step_unwitnessed(*args: Any, **kwargs: Any) -> Any:
        dismiss()  # only the scaler may see the dummy: an optimizer may refuse its shape, or lack its state
        return step(*args, **kwargs)

    @contextlib.contextmanager
    def witnessed() -> Iterator[None]:
        parameters.append(witness)
        try:
            with patched([(optimizer, "step", step_unwitnessed)]):
                yield
        finally:
            dismiss()

    with patched([(scaler, "unscale_", witnessed()(scaler.unscale_)), (scaler, "step", witnessed()(scaler.step))]):
        yield
