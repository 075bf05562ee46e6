"""Show every stage the other stages' weights, gradients and optimizer state, as placeholders.

Outside lockstep a stage has only `Placeholder` objects for those weights, and no gradients or state for them. In
lockstep every stage runs the same backward and optimizer code, so all must see the same tensors. `show` sets that up,
`settle` moves new values to each weight's holders (the stages that keep it), and `hide` undoes `show`.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pp._compat.torch_internals import unobserved
from lightning_pp.lockstep.link import Link
from lightning_pp.lockstep.places import Places, Stages
from lightning_pp.parameters.placement import Weights
from lightning_pp.placeholders.tensors import Placeholder, local_device
from lightning_pp.placeholders.weights import fill, make_placeholder
from lightning_pp.utilities.memory import Geometry, is_dense
from lightning_pp.utilities.pickling import put_together, take_apart


class _Held(NamedTuple):
    name: str
    tensor: Tensor
    first: int  # the stage whose gradient and optimizer state count
    stages: Stages


class _Whole(NamedTuple):
    """Every stage gets this tensor's values. It is a sparse gradient, or a scalar such as an optimizer's step count."""

    values: Tensor
    device: str


def _summary(tensor: Tensor | None, may_be_count: bool = False) -> Geometry | _Whole | None:
    if tensor is None:
        return None
    if is_dense(tensor) and (tensor.ndim or not may_be_count):
        return Geometry.of(tensor)
    return _Whole(tensor.detach().cpu(), tensor.device.type)


class Holdings:
    """Every stage must make the same calls to these methods, with the dispatch modes off."""

    def __init__(self, link: Link, places: Places, weights: Weights, are_partial: bool) -> None:
        """The gradients of tied copies `are_partial` while they are still to be added up."""
        self._link, self._places, self._weights, self._are_partial = link, places, weights, are_partial
        self._held: list[_Held] = []
        self._originals: list[tuple[Tensor, Any, Tensor]] = []  # (tensor, its alias's storage, original data)
        self._original_state: list[tuple[Tensor, Any, Tensor]] = []  # the same for optimizer state
        self._hidden: dict[Tensor, Tensor] = {}  # gradients of tied copies, except on the first holder
        self._had_gradient: set[Tensor] = set()
        self._hooks: list[Any] = []

    def show(self) -> None:
        weights, stage = self._weights, self._places.stage
        self._held = [
            _Held(name, tensor, holders[0], frozenset(holders))
            for name, tensor in weights.tensors()
            if (holders := weights.holders_of(name))
            and (weights.is_local_only(name) or isinstance(tensor, nn.Parameter))
        ]
        own = {
            index: (Geometry.of(held.tensor), _summary(held.tensor.grad))
            for index, held in enumerate(self._held)
            if held.first == stage
        }
        everyone = self._link.exchange(("the weights", len(self._held)), own)
        for index, held in enumerate(self._held):
            geometry, gradient = everyone[held.first][index]
            tensor, old = held.tensor, held.tensor.grad if stage in held.stages else None
            if held.stages != self._places.everywhere:
                self._take(tensor, geometry, held.stages)
            if not isinstance(tensor, nn.Parameter):
                continue
            if old is not None and stage != held.first:
                self._hidden[tensor] = old
            tensor.grad = self._stand_in(old, gradient, held.first)
            if gradient is not None:
                self._had_gradient.add(tensor)
                self._settle_gradient(held)
            if tensor.requires_grad:  # a gradient may be computed on all stages, but must not stay there
                self._hooks.append(
                    tensor.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, held))
                )

    def show_state(self, optimizers: Sequence[Optimizer]) -> None:
        stage, start = self._places.stage, len(self._originals)
        states = {
            (number, index): take_apart(optimizer.state[held.tensor], torch.is_tensor)
            for number, optimizer in enumerate(optimizers)
            for index, held in enumerate(self._held)
            if held.first == stage and held.tensor in optimizer.state
        }
        own = {key: (skeleton, [_summary(t, True) for t in parts]) for key, (skeleton, parts) in states.items()}
        for first, entries in enumerate(self._link.exchange("the optimizers' state", own)):
            for (number, index), (skeleton, summaries) in entries.items():
                held, originals = self._held[index], states[number, index][1] if first == stage else None
                parts = [self._stand_in(originals and originals[at], each, first) for at, each in enumerate(summaries)]
                for part in parts if len(held.stages) > 1 else ():
                    self._places.pin(part, held.stages)
                if first != stage:
                    optimizers[number].state[held.tensor] = put_together(skeleton, parts)
        self._originals, self._original_state = self._originals[:start], self._originals[start:]

    def settle(self, optimizers: Sequence[Optimizer]) -> None:
        """Move each weight's new values, gradient and optimizer state to the stages that hold it."""
        for held in self._held:
            self._places.spread(held.tensor, held.stages)
            self._settle_gradient(held)
            for optimizer in optimizers:
                for part in take_apart(optimizer.state.get(held.tensor), torch.is_tensor)[1]:
                    self._places.spread(part, held.stages)

    def hide(self, optimizers: Sequence[Optimizer]) -> None:
        """Undo `show`, and `show_state` if given optimizers. This sends nothing, so it also works after a failure."""
        stage = self._places.stage
        if optimizers:
            self._originals, self._original_state = self._originals + self._original_state, []
        for hook in self._hooks:
            hook.remove()
        for tensor, storage, data in self._originals:
            if tensor.untyped_storage() is storage:
                tensor.data = data
        for name, tensor, first, stages in self._held:
            if stage not in stages:
                make_placeholder(tensor, name, tensor.device)
                for optimizer in optimizers:
                    optimizer.state.pop(tensor, None)
            elif self._are_partial and stage != first and isinstance(tensor, nn.Parameter):
                is_cleared = tensor.grad is None and tensor in self._had_gradient
                tensor.grad = None if is_cleared else self._hidden.get(tensor)
        self._held, self._originals, self._hidden, self._had_gradient, self._hooks = [], [], {}, set(), []

    def parameters(self) -> list[tuple[Tensor, bool]]:
        """Return each parameter, with whether this stage holds it."""
        return [(h.tensor, self._places.stage in h.stages) for h in self._held if isinstance(h.tensor, nn.Parameter)]

    def settle_gradients(self) -> None:
        for held in self._held:
            self._settle_gradient(held)

    def _take(self, tensor: Tensor, geometry: Geometry, stages: Stages) -> None:
        if self._places.stage not in stages:
            fill(tensor, self._places.pinned(None, geometry, stages))
            return
        assert not isinstance(tensor, Placeholder)
        data, alias = tensor.data, self._places.pinned(tensor, geometry, stages)
        tensor.data = alias
        self._originals.append((tensor, alias.untyped_storage(), data))

    def _stand_in(self, own: Any, summary: Geometry | _Whole | None, first: int) -> Any:
        """Return this stage's version of a tensor that stage `first` has described: itself, a copy or a placeholder."""
        is_own, stages = self._places.stage == first, frozenset([first])
        if not isinstance(summary, Geometry):
            return own if is_own else summary and summary.values.to(local_device(summary.device))
        if not is_own:
            return self._places.pinned(None, summary, stages)
        self._take(own, summary, stages)
        return own

    def _on_gradient(self, held: _Held, parameter: Tensor) -> None:
        with unobserved():
            self._settle_gradient(held)

    def _settle_gradient(self, held: _Held) -> None:
        if isinstance(held.tensor, nn.Parameter) and held.tensor.grad is not None:
            self._places.pin(held.tensor.grad, frozenset([held.first]) if self._are_partial else held.stages)
