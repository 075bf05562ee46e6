"""Run a whole batch's backward at the stock Trainer's scale, where the user's own code takes part in it.

Delayed scaling multiplies the loss, and divides the gradients when the window ends. That changes nothing while the
backward is linear, but a hook or an autograd Function may clamp or normalise. For those, the loss keeps the stock
scale, and each weight's gradient is multiplied when it has passed the user's hooks.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from lightning_pp._compat.batchnorm_internals import in_backward
from lightning_pp._compat.patching import patched
from lightning_pp._compat.torch_internals import function_of
from lightning_pp.utilities.layers import with_gradient_hooks
from lightning_pp.utilities.trees import graph_of


def may_be_nonlinear(loss: Tensor, root: nn.Module, has_new_hooks: bool) -> bool:
    if has_new_hooks or with_gradient_hooks(root):
        return True
    functions = (function_of(node) for node in graph_of([loss]) if isinstance(node, BackwardCFunction))
    return any(not function.__module__.startswith(("lightning_pp.", "torch.")) for function in functions)


@contextlib.contextmanager
def weights_gradients_times(factor: float, weights: list[Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for weight in (weight for weight in weights if weight.requires_grad):
            stack.enter_context(
                weight.register_hook(lambda gradient: gradient if gradient is None else gradient * factor)
            )
        yield


@contextlib.contextmanager
def own_backwards(factor: float, weights: Callable[[], list[Tensor]]) -> Iterator[list[None]]:
    """Multiply the gradients of the backward passes that a step runs itself. Yield a list with an entry for each."""
    stock, calls = torch.autograd.backward, list[None]()

    @functools.wraps(stock)
    def backward(*args: Any, **kwargs: Any) -> None:
        calls.append(None)
        with weights_gradients_times(factor, [] if factor == 1 or in_backward() else weights()):
            stock(*args, **kwargs)

    with patched([(torch.autograd, "backward", backward)]):
        yield calls
