"""Let an unchanged optimizer update only this replica's rows of each parameter, or float32 copies of 16-bit ones.

During the optimizer's step, each parameter's `.data` and `.grad` are replaced by the part that it is to update.
The parameter stays the same object, so groups, schedulers and `optimizer.state` need no change, and the state that the
optimizer makes has that part's shape and type. A float32 copy, the *master weight*, is kept in that state between
steps, so it moves and is saved with it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pp._compat.torch_internals import forget_gradient_type, no_overrides
from lightning_pp.parameters.shares import Shares
from lightning_pp.placeholders.tensors import Placeholder

MASTER = "master_weight"  # its key in a parameter's state
NARROW = (torch.bfloat16, torch.float16)


class Updates:
    def __init__(self, root: nn.Module, shares: Shares, has_masters: bool) -> None:
        self._root, self._shares, self._has_masters = root, shares, has_masters

    @property
    def are_plain(self) -> bool:
        """Whether the optimizer can simply update the parameters themselves."""
        return self._shares.count == 1 and not self._has_masters

    def has_master(self, parameter: Tensor) -> bool:
        return self._has_masters and parameter.dtype in NARROW

    def widen_gradients(self) -> None:
        """Make gradients add up in float32. Call this before each batch, since `to_empty` and the like undo it."""
        parameters: list[Any] = list(filter(self.has_master, self._root.parameters())) if self._has_masters else []
        for parameter in (each for each in parameters if each.grad_dtype is not torch.float32):
            earlier, parameter.grad, parameter.grad_dtype = parameter.grad, None, torch.float32
            parameter.grad = None if earlier is None else earlier.float()

    def narrow_gradients(self) -> None:
        for parameter in filter(self.has_master, self._root.parameters()):
            forget_gradient_type(parameter)

    @contextlib.contextmanager
    def on_own_part(self, optimizer: Optimizer) -> Iterator[None]:
        """Enter this around the optimizer's step, after its closure. Every replica must do so."""
        optimized = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        held = [p for p in self._root.parameters() if id(p) in optimized and not isinstance(p, Placeholder)]
        with contextlib.ExitStack() as stack:
            with torch.no_grad(), no_overrides():
                for parameter in held:
                    stack.enter_context(self._replaced(parameter, optimizer.state))
            yield
        with torch.no_grad(), no_overrides():
            self._shares.gather([p.data for p in held if p.requires_grad or p.grad is not None])
        for parameter in held if self._shares.scatters_gradients else ():
            parameter.grad = None  # most of its rows were never summed

    @contextlib.contextmanager
    def _replaced(self, parameter: nn.Parameter, states: Any) -> Iterator[None]:
        whole, gradient, state = parameter.data, parameter.grad, states.get(parameter, {})
        own, master = self._shares.of(whole), state.pop(MASTER, None)
        if self.has_master(parameter) and gradient is not None:
            # Where the weight is no longer its master's rounding, a hook has changed it.
            master = (
                own.float() if master is None else torch.where(master.to(own.dtype) == own, master, own, out=master)
            )
        part = own if master is None else master
        for key, value in list(state.items()):  # as Adagrad makes it, before any step
            if isinstance(value, Tensor) and value.ndim and value.shape == whole.shape != part.shape:
                state[key] = value = self._shares.of(value).clone()
            if isinstance(value, Tensor) and value.dtype == whole.dtype != part.dtype:
                state[key] = value.to(part.dtype)
        parameter.grad, parameter.data = None, part
        if gradient is not None:
            parameter.grad = self._shares.of(gradient.to_dense()) if self._shares.divides(whole.shape) else gradient
        try:
            yield
        finally:
            updated = parameter.data  # an optimizer may assign to it
            parameter.grad, parameter.data = None, whole
            parameter.grad = gradient
            if updated.data_ptr() != own.data_ptr() and gradient is not None:
                own.copy_(updated)
            if master is not None:
                states[parameter][MASTER] = updated
