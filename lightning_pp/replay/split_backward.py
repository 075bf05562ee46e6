"""Split a backward in two: the input gradients that earlier stages wait for, and the weight gradients of linear layers.

Running the graph twice costs a third more than one backward. So autograd runs once, and is asked for every gradient
but those of the weights in matrix products. Each such product's input and output gradient are kept, and multiplied
later. The graph is read and never changed, so it does not matter how the user's code spelled the product.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from lightning_pp._compat import torch_internals
from lightning_pp._compat.torch_internals import ACCUMULATION, CAST, PRODUCTS, TRANSPOSITION, version_of
from lightning_pp.errors import PipelineError


class _Term:
    """A term is what one matrix product adds to its weight's gradient."""

    def __init__(self, weight: Tensor, transposed: bool, x: Tensor) -> None:
        self._weight, self._transposed, self._x, self._x_version = weight, transposed, x, version_of(x)
        self._gradient: Tensor | None = None
        self._version, self._run = 0, math.inf

    def keep(self, gradients: tuple[Tensor | None, ...]) -> None:
        # A hook may start a backward of its own through this product. That later run adds its own term.
        if (run := torch_internals.current_backward()) < self._run:
            self._gradient, self._run = gradients[0], run
            self._version = 0 if self._gradient is None else version_of(self._gradient)

    def add(self) -> None:
        weight, x, gradient = self._weight, self._x, self._gradient
        del self._x, self._gradient  # the graph may outlive this, and holds the term
        if gradient is None:
            return
        if version_of(x) != self._x_version or version_of(gradient) != self._version:
            raise PipelineError(
                "The input or the output gradient of a linear layer was changed in place during the backward, before "
                "its weight gradient was taken. Make hooks and `backward` methods return new tensors, or set "
                "`schedule='interleaved'`."
            )
        left, right = (gradient.t(), x) if self._transposed else (x.t(), gradient)
        total = weight.grad
        if total is None or total.type() != x.type() or torch_internals.has_late_hooks(weight):
            torch.autograd.backward(weight, left.mm(right).to(weight))
        else:
            total.addmm_(left, right)


class Deferral:
    """A deferral runs one chunk's backward, and leaves the weight gradients of matrix products until `finish`."""

    def __init__(self) -> None:
        self._terms: list[_Term] = []

    def backward(self, roots: Sequence[Tensor | GradientEdge], gradients: Sequence[Tensor | None]) -> None:
        starts = [(get_gradient_edge(root) if isinstance(root, Tensor) else root).node for root in roots]
        leaves, products = _read_graph(starts)
        hooks = []
        for node, accumulation, transposed, x in products:
            if accumulation not in leaves:  # otherwise autograd computes that weight's whole gradient
                self._terms.append(term := _Term(accumulation.variable, transposed, x))
                hooks.append(node.register_prehook(term.keep))
        del products
        wanted = [GradientEdge(leaf, 0) for leaf in leaves] if hooks else None
        torch.autograd.backward(roots, gradients, inputs=wanted)  # type: ignore[arg-type]

    @torch.no_grad()
    def finish(self) -> None:
        while self._terms:
            self._terms.pop().add()


def _read_graph(starts: Sequence[Node]) -> tuple[dict[Node, None], list[tuple[Any, Any, bool, Tensor]]]:
    """Return the leaves whose gradients are needed at once, and the products whose weight gradients could wait."""
    leaves: dict[Node, None] = {}
    products = []
    pending: list[Any] = list(dict.fromkeys(starts))
    seen = {None, *pending}
    while pending:
        node = pending.pop()
        kind, edges = type(node), node.next_functions
        if kind is ACCUMULATION:
            leaves[node] = None
        elif kind in PRODUCTS and edges[-2][0] is not None:
            if (weight := _weight_behind(edges[-1][0])) and (x := torch_internals.plain_left_factor(node)) is not None:
                products.append((node, *weight, x))
                edges = edges[:-1]
        elif "Checkpoint" in kind.__name__:  # a reentrant one runs only in a backward that asks for everything
            return {}, []
        for earlier, _ in edges:
            if earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
    return leaves, products


def _weight_behind(node: Any) -> tuple[Any, bool] | None:
    transposed = type(node) is TRANSPOSITION
    if transposed:
        node = node.next_functions[0][0]
    if type(node) is CAST:  # inserted by autocast
        node = node.next_functions[0][0]
    if type(node) is not ACCUMULATION or not torch_internals.takes_gradient_as_it_comes(node.variable):
        return None
    return node, transposed
