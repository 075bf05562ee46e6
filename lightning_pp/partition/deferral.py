"""Split a backward in two: what the chunk before waits for, and the weight gradients of linear layers.

Walking the graph twice costs a third more than one backward. So linear layers note their input and their output's
gradient in the one walk, and the two are multiplied later. Any other gradient is computed at once.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, redispatch_function

from lightning_pp import torch_private
from lightning_pp.errors import PipelineError
from lightning_pp.torch_private import raw_apply, version_of


class _Term(NamedTuple):
    """`left.T @ right` belongs in the weight's gradient."""

    weight: nn.Parameter
    left: Tensor
    right: Tensor
    versions: tuple[int, int]


class Deferral(TorchFunctionMode):
    """For one pass: its forward goes through `within` or `call`, its backward is `collecting`, then `finish`."""

    def __init__(self) -> None:
        super().__init__()
        self.terms: list[_Term] = []
        self.is_collecting = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (function is F.linear or function is torch.addmm) and not torch.compiler.is_compiling():
            return self.call(function, *args, **kwargs or {})
        if function is F.multi_head_attention_forward and not torch.compiler.is_compiling():
            with self:
                return redispatch_function(function, types, args, kwargs)
        return function(*args, **kwargs or {})

    def within(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """As `function(*args, **kwargs)`."""
        if function is F.linear and len(args) >= 2 and kwargs.keys() <= {"bias"}:
            x, weight, bias, transposed = args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias"), True
        elif function is torch.addmm and len(args) == 3 and not kwargs:  # as in transformers' Conv1D
            (bias, x, weight), transposed = args, False
        else:
            return function(*args, **kwargs)
        if not _can_defer(x, weight, bias, transposed):
            return function(*args, **kwargs)
        operands = x, weight, bias
        if torch.is_autocast_enabled(device := x.device.type):
            narrow = torch.get_autocast_dtype(device)
            operands = tuple(t if t is None or t.dtype is torch.float64 else t.to(narrow) for t in operands)  # type: ignore[assignment]
        return raw_apply(_Linear)(*operands, transposed, (weight, self))

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        self.is_collecting = True
        try:
            yield
        finally:
            self.is_collecting = False

    @torch.no_grad()
    def finish(self) -> None:
        while self.terms:
            weight, left, right, versions = self.terms.pop(0)
            if versions != (version_of(left), version_of(right)):
                raise PipelineError(
                    "The input or the output gradient of a linear layer was changed in place during the backward, "
                    "before its weight gradient was taken. Make hooks and `backward` methods return new tensors, or "
                    "set `schedule='interleaved'`."
                )
            total = weight.grad
            if total is None or total.dtype != left.dtype or total.is_sparse or torch_private.has_hooks(weight):
                torch.autograd.backward(weight, left.t().mm(right).to(weight.dtype))
            else:
                total.addmm_(left.t(), right)


def _can_defer(x: Any, weight: Any, bias: Any, transposed: bool) -> bool:
    return (
        type(weight) is nn.Parameter
        and type(x) is Tensor
        and weight.requires_grad
        and x.requires_grad
        and torch.is_grad_enabled()
        and weight.ndim == 2
        and x.numel() > 0
        and x.ndim > 1
        and x.is_floating_point()
        and x.layout is weight.layout is torch.strided
        and not x.is_nested
        and (bias is None or (type(bias) in (Tensor, nn.Parameter) and bias.shape == (weight.shape[not transposed],)))
        # Whoever recomputes or offloads activations does not want them kept.
        and torch_private.is_plain_autograd()
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, owners: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        ctx.transposed, ctx.owners = transposed, owners
        # `linear` may return a view, and one that comes out of a Function cannot be changed in place.
        return F.linear(x, weight, bias).detach() if transposed else torch.addmm(bias, x, weight)  # type: ignore[arg-type]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if gradient is None:
            return (None,) * 5
        (x, weight), (parameter, deferral) = ctx.saved_tensors, ctx.owners
        rows, inputs = gradient.reshape(-1, gradient.shape[-1]), x.reshape(-1, x.shape[-1])
        left, right = (rows, inputs) if ctx.transposed else (inputs, rows)
        of_weight = None
        if deferral.is_collecting and torch_private.only_accumulates(parameter):
            deferral.terms.append(
                _Term(parameter, left.detach(), right.detach(), (version_of(left), version_of(right)))
            )
        else:
            of_weight = left.t().mm(right)
        of_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return rows.mm(weight if ctx.transposed else weight.t()).view(x.shape), of_weight, of_bias, None, None
