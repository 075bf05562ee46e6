"""Call the user's `on_before_zero_grad` where the stock loop does: after the step, and on the earlier gradients.

A schedule runs forwards and backwards together, so the hook cannot come between them. It comes after both, and the
batch's gradients are put aside for it. That takes the memory of a second set of gradients.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator

from torch import Tensor
from torch.optim import Optimizer

from lightning_pp.parameters.edits import Edits
from lightning_pp.placeholders.tensors import Placeholder


@contextlib.contextmanager
def zeroed_afterwards(optimizer: Optimizer, zero_grad: Callable[[], None], edits: Edits) -> Iterator[None]:
    """Enter this around the first batch of an accumulation window. `zero_grad` calls the user's hooks."""
    earlier = _take_gradients(optimizer)
    yield
    fresh = _take_gradients(optimizer)
    for parameter, gradient in earlier.items():
        if not isinstance(parameter, Placeholder):  # a new plan may have moved it
            parameter.grad = gradient
    with edits.noted() as edited:
        zero_grad()
    for parameter, gradient in fresh.items():
        left = parameter.grad
        parameter.grad = gradient if left is None else gradient + left if gradient.is_sparse else gradient.add_(left)
    if edited & set(map(id, fresh)):
        warnings.warn(
            "`on_before_zero_grad` changes a weight that is being trained. The stock Trainer's backward would read the "
            "changed weight, but here the backward has already run. Make the change in `on_train_batch_end`.",
            stacklevel=1,
        )


def _take_gradients(optimizer: Optimizer) -> dict[Tensor, Tensor]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    for parameter in gradients:
        parameter.grad = None
    return gradients
