"""Carry autograd across a cut."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_pp._compat.torch_internals import raw_apply
from lightning_pp.errors import CutError
from lightning_pp.sharding.forms import Form, with_form
from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.memory import Geometry
from lightning_pp.utilities.trees import graph_of, tensors_in

_ANCHOR = torch.empty(0, requires_grad=True)


class Receipt:
    """A receipt holds a tensor from an earlier chunk, and later the gradient to send back for it."""

    def __init__(
        self, data: Tensor, requires_grad: bool, copy: Callable[[Tensor], Tensor] | None, form: Form | None
    ) -> None:
        """Pass a `copy` function if `data` lies in a message, or in another chunk's memory."""
        self.gradient: Tensor | None = None
        self.data: Tensor | None = data
        self._requires_grad, self._copy, self._form = requires_grad, copy, form

    def unpack(self) -> Tensor:
        """Return the tensor in memory of its own. It is not an autograd leaf, so the step may change it in place."""
        if not self._requires_grad:
            return with_form(self.take(), self._form)
        with torch.enable_grad():
            return with_form(raw_apply(Receive)(_ANCHOR, self), self._form)

    def take(self) -> Tensor:
        assert self.data is not None
        data, self.data = self.data, None
        return self._copy(data) if self._copy else data


def copy_with_memory(tensor: Tensor) -> Tensor:
    """Copy the tensor with the memory before and within it, so that it keeps its offset and strides."""
    if tensor.layout is not torch.strided:
        return tensor.clone()
    geometry = Geometry.of(tensor, int(tensor.storage_offset()))
    length = geometry.offset + geometry.span // tensor.element_size() if tensor.numel() else 0
    return geometry.over(tensor.as_strided((length,), (1,), 0).clone().untyped_storage())


class Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, receipt: Receipt) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.receipt = receipt
        return receipt.take()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None]:  # type: ignore[override]
        receipt = ctx.receipt
        if gradient is not None:  # a reentrant checkpoint can bring the engine here more than once
            receipt.gradient = gradient if receipt.gradient is None else receipt.gradient + gradient
        return None, None


def refuse_gradient_across_cut(function: Any, args: Any, kwargs: Any, made_here: Callable[[Tensor], bool]) -> None:
    """Raise if the step itself differentiates through a cut, since that gradient would silently be too small."""
    if function is torch.autograd.grad and all(map(made_here, tensors_in(args[1:2]))):
        return
    if any(isinstance(getattr(node, "receipt", None), Receipt) for node in graph_of(tensors_in(args[:1]))):
        raise CutError(
            f"{call_site()} takes a gradient through layers of several chunks, which a pipeline cannot do inside "
            "a step. Choose `PPAlignStrategy(cuts=[...])` so that they lie in one chunk."
        )
