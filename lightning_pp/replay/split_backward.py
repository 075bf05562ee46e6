"""Split a backward in two: the input gradients that earlier stages wait for, and the weight gradients.

Running the graph twice costs a third more than one backward. So autograd runs once, and is asked for every gradient
but those of the weights in matrix products and convolutions. Each such operator's input and output gradient are kept,
and give its weight's gradient later. The graph is read and never changed, so it does not matter how the user's code
spelled the operator.

A compiled block is one node, which computes all of its gradients whichever are asked for. So none of them can wait.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from lightning_pp._compat import torch_internals
from lightning_pp._compat.torch_internals import ACCUMULATION, CAST, CONVOLUTION, PRODUCTS, TRANSPOSITION, version_of
from lightning_pp.errors import PipelineError

_Leaves = dict[Node, None]
_Product = tuple[Any, Any, bool, Tensor]  # its node, its weight's leaf, whether that is transposed, and its input
_Convolution = tuple[Any, list[Node], tuple[Any, ...]]  # its node, its weight's and bias's leaves, and its arguments


class _Term(ABC):
    """A term is what one operator adds to its weight's gradient."""

    def __init__(self, x: Tensor) -> None:
        self._x, self._x_version = x, version_of(x)
        self._gradient: Tensor | None = None
        self._version, self._run = 0, math.inf

    def keep(self, gradients: tuple[Tensor | None, ...]) -> None:
        # A hook may start a backward of its own through this operator. That later run adds its own term.
        if (run := torch_internals.current_backward()) < self._run:
            self._gradient, self._run = gradients[0], run
            self._version = 0 if self._gradient is None else version_of(self._gradient)

    def add(self) -> None:
        x, gradient = self._x, self._gradient
        del self._x, self._gradient  # the graph may outlive this, and holds the term
        if gradient is None:
            return
        if version_of(x) != self._x_version or version_of(gradient) != self._version:
            raise PipelineError(
                "The input or the output gradient of a linear layer or a convolution was changed in place during the "
                "backward, before its weight gradient was taken. Make hooks and `backward` methods return new tensors, "
                "or set `schedule='interleaved'`."
            )
        self._add(x, gradient)

    @abstractmethod
    def _add(self, x: Tensor, gradient: Tensor) -> None: ...


class _ProductTerm(_Term):
    def __init__(self, weight: Tensor, transposed: bool, x: Tensor) -> None:
        super().__init__(x)
        self._weight, self._transposed = weight, transposed

    def _add(self, x: Tensor, gradient: Tensor) -> None:
        weight = self._weight
        left, right = (gradient.t(), x) if self._transposed else (x.t(), gradient)
        total = weight.grad
        if total is None or total.type() != x.type() or torch_internals.has_late_hooks(weight):
            torch.autograd.backward(weight, left.mm(right).to(weight))
        else:
            total.addmm_(left, right)


class _ConvolutionTerm(_Term):
    def __init__(self, node: Node, x: Tensor, *arguments: Any) -> None:
        super().__init__(x)
        self._arguments = list(arguments)
        self._edges = [GradientEdge(*edge) for edge in node.next_functions[1:] if edge[0] is not None]  # type: ignore[arg-type]

    def _add(self, x: Tensor, gradient: Tensor) -> None:
        edges, wanted = self._edges, (False, True, len(self._edges) == 2)
        results = torch.ops.aten.convolution_backward.default(gradient, x, *self._arguments, wanted)
        self._arguments.clear()  # they hold autocast's copy of the weight
        # Autograd undoes that cast, gives the sum its type and memory format, and calls the hooks on the way.
        torch.autograd.backward(edges, results[1 : 1 + len(edges)])


class Deferral:
    """A deferral runs one chunk's backward, and leaves the weight gradients that can wait until `finish`."""

    def __init__(self) -> None:
        self._terms: list[_Term] = []

    def backward(self, roots: Sequence[Tensor | GradientEdge], gradients: Sequence[Tensor | None]) -> None:
        starts = [(get_gradient_edge(root) if isinstance(root, Tensor) else root).node for root in roots]
        leaves, products, convolutions = _read_graph(starts)
        hooks = []
        term: _Term
        for node, _, arguments in _wholly_waiting(convolutions, leaves):
            self._terms.append(term := _ConvolutionTerm(node, *arguments))
            hooks.append(node.register_prehook(term.keep))
        for node, accumulation, transposed, x in products:
            if accumulation not in leaves:  # otherwise autograd computes that weight's whole gradient
                self._terms.append(term := _ProductTerm(accumulation.variable, transposed, x))
                hooks.append(node.register_prehook(term.keep))
        del products, convolutions
        wanted = [GradientEdge(leaf, 0) for leaf in leaves] if hooks else None
        torch.autograd.backward(roots, gradients, inputs=wanted)  # type: ignore[arg-type]

    @torch.no_grad()
    def finish(self) -> None:
        while self._terms:
            self._terms.pop().add()


def _read_graph(starts: Sequence[Node]) -> tuple[_Leaves, list[_Product], list[_Convolution]]:
    """Return the leaves whose gradients are needed at once, and the operators whose weight gradients could wait."""
    leaves: _Leaves = {}
    products, convolutions = [], []
    pending: list[Any] = list(dict.fromkeys(starts))
    seen = {None, *pending}
    ordinary: set[type] = set()
    while pending:
        node = pending.pop()
        kind, edges = type(node), node.next_functions
        if kind is ACCUMULATION:
            leaves[node] = None
        elif kind in PRODUCTS and edges[-2][0] is not None:
            if (weight := _weight_behind(edges[-1][0])) and (x := torch_internals.plain_left_factor(node)) is not None:
                products.append((node, *weight, x))
                edges = edges[:-1]
        elif kind not in ordinary:  # each kind is judged once, since most nodes come this way
            if kind is CONVOLUTION:
                if convolution := _read_convolution(node, edges):
                    convolutions.append(convolution)
                    edges = edges[:1]
            elif "Checkpoint" in kind.__name__:  # a reentrant one runs only in a backward that asks for everything
                return {}, [], []
            else:
                ordinary.add(kind)
        for earlier, _ in edges:
            if earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
    return leaves, products, convolutions


def _read_convolution(node: Any, edges: Sequence[tuple[Any, int]]) -> _Convolution | None:
    (source, _), (weight, _), (bias, _) = edges
    if source is None or weight is None:
        return None
    own = []
    for edge in (weight,) if bias is None else (weight, bias):
        if not (found := _weight_behind(edge)):
            return None
        own.append(found[0])
    arguments = torch_internals.plain_convolution(node)
    return None if arguments is None or torch_internals.has_hooks_on_results(node) else (node, own, arguments)


def _wholly_waiting(convolutions: list[_Convolution], leaves: _Leaves) -> list[_Convolution]:
    """Return those whose weight and bias can both wait, and add the others' to `leaves`.

    A CPU's kernel computes the weight's gradient even if it is asked only for the bias's, so the two stay together.
    """
    while needed := [leaf for _, own, _ in convolutions if not leaves.keys().isdisjoint(own) for leaf in own]:
        leaves.update(dict.fromkeys(needed))
        convolutions = [each for each in convolutions if not all(leaf in leaves for leaf in each[1])]
    return convolutions


def _weight_behind(node: Any) -> tuple[Any, bool] | None:
    transposed = type(node) is TRANSPOSITION
    if transposed:
        node = node.next_functions[0][0]
    if type(node) is CAST:  # inserted by autocast
        node = node.next_functions[0][0]
    if type(node) is not ACCUMULATION or not torch_internals.takes_gradient_as_it_comes(node.variable):
        return None
    return node, transposed
