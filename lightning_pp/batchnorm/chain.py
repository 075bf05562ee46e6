"""Make autograd run every call's backward, in the reverse of forward order.

Each call takes a token from the call before it and hands a new one on. The last token is tied to the loss:

    token ─ A ─ token ─ B ─ token ─ C ─ token ─ tie ─ loss

So autograd reaches B even if nothing uses its output, and not before it is through with C. Tokens carry no gradient.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_pp._compat.batchnorm_internals import FunctionCall
from lightning_pp.batchnorm import kernels
from lightning_pp.batchnorm.errors import BatchNormError
from lightning_pp.batchnorm.pending_collectives import Call, PendingCollectives
from lightning_pp.batchnorm.synced_norm import SyncedNorm


class Chain:
    def __init__(self, device: torch.device) -> None:
        self._token = torch.zeros((), device=device, requires_grad=True)
        self._checkpoint: FunctionCall | None = None

    def add(
        self,
        layer: SyncedNorm,
        x: Tensor,
        call: Call,
        collectives: PendingCollectives,
        within: FunctionCall | None,
    ) -> Tensor:
        """Normalise. `within` is the outermost reentrant checkpoint, whose node stands for all the calls in it."""
        if within != self._checkpoint:
            self.link_checkpoint()
            self._checkpoint = within
        linked = call.turn is not None and torch.is_grad_enabled()
        call.has_node = x.numel() > 0 and (linked or within is not None)
        output, token = _Normalise.apply(
            x, layer.weight, layer.bias, self._token if linked else None, call, collectives
        )
        if linked:
            self._token = token
        return output

    def link(self, tensors: Sequence[Tensor]) -> None:
        """Have the backward visit these tensors' nodes, without giving them a gradient."""
        if tensors := [tensor for tensor in tensors if tensor.requires_grad]:
            with torch.enable_grad():
                self._token = _Link.apply(self._token, *tensors)

    def link_checkpoint(self) -> None:
        """Link a reentrant checkpoint that has returned since the last call."""
        if self._checkpoint is not None:
            self.link(self._checkpoint.outputs())
            self._checkpoint = None

    def tie(self, result: Any, collectives: PendingCollectives | None) -> Any:
        """Return a copy of `result` whose tensors share its memory and lead to the chain, or None if it has none."""
        tied: dict[int, Tensor] = {}
        for is_suitable in (lambda tensor: tensor.requires_grad), Tensor.is_floating_point:

            def tie_one(tensor: Tensor, is_suitable: Callable[[Tensor], bool] = is_suitable) -> Tensor:
                if is_suitable(tensor) and id(tensor) not in tied:
                    tied[id(tensor)] = _Tie.apply(tensor, self._token, collectives)
                return tied.get(id(tensor), tensor)

            copied = _map_tensors(tie_one, result)
            if tied:
                return copied
        return None


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        token: Tensor | None,
        call: Call,
        collectives: PendingCollectives,
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        ctx.call, ctx.collectives = call, collectives
        return kernels.normalise(x, weight, bias, call.statistics), x.new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise BatchNormError(
                "Synchronised batch norm has no second derivative. Leave out `create_graph=True`, or use another "
                "norm in the network that is differentiated twice."
            )
        # Unpacking may start a recomputation, or fail on a later write in place, so it waits until there is a need.
        call, saved = ctx.call, functools.cache(lambda: ctx.saved_tensors)
        sums = None if gradient is None else kernels.gradient_sums(gradient, saved()[0], call.statistics)
        totals = None if call.turn is None else ctx.collectives.share(call.turn, sums)
        gradients: list[Tensor | None] = [None] * 6
        if totals is not None and ctx.needs_input_grad[0]:
            x, weight = saved()
            gradients[0] = kernels.input_gradient(gradient, x, weight, call.statistics, totals)
        for place in 1, 2:
            if sums is not None and ctx.needs_input_grad[place]:
                gradients[place] = sums[place - 1].clone()
        return tuple(gradients)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, *tensors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.zeros_like(token)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, token: Tensor, collectives: PendingCollectives | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.collectives = collectives
        return tensor.detach()  # the tensor itself would come out as a view that must not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        if ctx.collectives is not None:
            ctx.collectives.begin_backward()
        return gradient if ctx.needs_input_grad[0] else None, None, None


def _map_tensors(function: Callable[[Tensor], Tensor], item: Any) -> Any:
    """Containers are copied only if something in them changes."""
    if isinstance(item, Tensor):
        return function(item)
    put: Callable[[Any, Any, Any], None]
    if isinstance(item, dict):
        entries, put = dict(item), type(item).__setitem__
    elif isinstance(item, (list, tuple)):
        entries, put = dict(enumerate(item)), list.__setitem__
    elif dataclasses.is_dataclass(item) and not isinstance(item, type):
        entries = {field.name: getattr(item, field.name, None) for field in dataclasses.fields(item)}
        put = object.__setattr__
    else:
        return item
    changes = {key: new for key, old in entries.items() if (new := _map_tensors(function, old)) is not old}
    if not changes:
        return item
    if isinstance(item, tuple):
        values = (entries | changes).values()
        return type(item)(*values) if hasattr(item, "_fields") else type(item)(values)
    copied = copy.copy(item)
    for key, new in changes.items():
        put(copied, key, new)
    return copied
