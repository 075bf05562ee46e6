"""Keep the module's state after each micro-batch, where the micro-batches are the batches of an accumulation window.

The steps of those batches run before their hooks. Each hook must still find the attributes, metrics and batch norm
statistics as its own batch left them, so the module is taken back to the first batch, and then forward one at a time.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_pp._compat.torch_internals import BUFFERS, version_of
from lightning_pp.placeholders.tensors import Placeholder
from lightning_pp.state import cells
from lightning_pp.state.backups import are_same
from lightning_pp.state.cells import Address
from lightning_pp.state.views import Attribute, ModuleState, Outline, StateUpdate, find_tensor
from lightning_pp.utilities.layers import METRICS
from lightning_pp.utilities.trees import children, rebuild

BEFORE_ALL = -1
_DEEPEST = 8  # levels of containers, which may refer to each other


class History(ModuleState):
    def __init__(self, outline: Outline, chunk_of: Callable[[str], int], last_chunk: int) -> None:
        """`chunk_of` gives the last of this stage's chunks that may run a module."""
        super().__init__(outline)
        self._last_chunk = last_chunk
        self._updates: dict[int, StateUpdate] = {}  # by batch, each from the state before all
        self._early: dict[tuple[int, int], StateUpdate] = {}  # the same as earlier chunks had it, by chunk and batch
        self._copies: dict[int, tuple[Tensor, int, Tensor]] = {}
        found = ((path, find_tensor(self.modules, path)) for path in outline.layer_writes)
        self._written = [(tensor, chunk_of(path[0])) for path, tensor in found if tensor is not None]
        self._values = {(at, BEFORE_ALL): tensor.data.clone() for at, (tensor, _) in enumerate(self._written)}
        self._first = {path: data.clone() for path, (_, data) in self._data.items()}
        self._final: dict[Address, Any] | None = None  # the committed contents, which a backward may have changed too

    def note(self, chunk: int, index: int) -> None:
        """Call this after each forward."""
        for at, (tensor, last) in enumerate(self._written):
            if last == chunk:
                self._values[at, index] = tensor.data.clone()
        view, is_last = self._views.get(chunk), chunk == self._last_chunk
        if view is None:  # the step has skipped all of the chunk's layers
            return
        changes = {path: cells.difference(self._cells[path][1], content) for path, content in view.contents.items()}
        data = {path: values.clone() for path, values in view.data.items() if is_last or not self._is_metric(path)}
        update = StateUpdate(self._frozen(changes), [], data)
        if is_last:
            self._updates[index] = update
        else:
            self._early[chunk, index] = update

    def lagging(self) -> set[tuple[int, Attribute]]:
        """Return this stage's chunks that had an attribute at an older value, since later lines change it."""
        found: set[tuple[int, Attribute]] = set()
        for (chunk, index), early in self._early.items():
            last = self._updates[index]
            for path in (path for path in {*early.contents, *last.contents} if not self._is_metric(path)):
                own, true = self._content(path, early), self._content(path, last)
                if len(path) == 1 or path[1:] == (BUFFERS,):
                    keys = (key for key in {*own, *true} if not _alike(own.get(key), true.get(key)))
                    found.update((chunk, (path[0], key)) for key in keys)
                elif not _alike(own, true):
                    found.add((chunk, _attribute_of(path)))
            written = (path for path in self._rewritten if path in early.data)
            found.update((chunk, _attribute_of(p)) for p in written if not are_same(early.data[p], last.data[p]))
        return found

    def to_send(self, can_send: Callable[[Any], bool]) -> dict[int, StateUpdate]:
        """On the last stage, return the updates without what cannot be sent."""
        sent = {}
        for index, update in self._updates.items():
            contents = {}
            for path, (old, new) in update.contents.items():
                if isinstance(new, dict):
                    contents[path] = old, {key: value for key, value in new.items() if can_send((key, value))}
                elif can_send(new):
                    contents[path] = old, new
            sent[index] = update._replace(contents=contents)
        return sent

    def take(self, updates: dict[int, StateUpdate]) -> None:
        self._updates = updates

    @functools.cached_property
    def changed(self) -> set[Attribute]:
        """The module's name and the attribute's, for all that the steps have changed between the layers."""
        found = set(map(_attribute_of, self._rewritten))
        for path, keys in self._touched.items():
            is_by_key = len(path) == 1 or path[1:] == (BUFFERS,)
            found.update([(path[0], key) for key in keys] if is_by_key else [_attribute_of(path)])
        return found

    @property
    def is_empty(self) -> bool:
        return not (self._touched or self._written or self._rewritten)

    def show(self, index: int) -> None:
        """Put the module in its state after that batch. Call this only once the last batch's state is committed."""
        if self._final is None:
            self._final = {path: cells.read(self._cells[path][0]) for path in self._touched}
        is_final = index == max(self._updates, default=index)
        update = self._updates.get(index, StateUpdate({}, [], self._first))
        for path, keys in self._touched.items():
            cell, content = self._cells[path][0], self._final[path] if is_final else self._content(path, update)
            if isinstance(cell, dict):  # hooks have entries of their own there
                gone = [key for key in keys if key not in content]
                content = cells.with_difference(dict(cell), gone, {key: content[key] for key in keys if key in content})
            cells.write(cell, content)
        tensors = [(self._data[path][0], update.data[path]) for path in self._rewritten]
        tensors += [(tensor, self._values[at, index]) for at, (tensor, _) in enumerate(self._written)]
        for tensor, values in tensors:
            if tensor.shape == values.shape and tensor.layout is torch.strided and 0 not in tensor.stride():
                tensor.data.copy_(values)
            else:
                tensor.data = values.clone()

    @functools.cached_property
    def _touched(self) -> dict[Address, set[Any]]:
        """The cells that any batch has changed, each with the changed keys if it is a dict."""
        touched: dict[Address, set[Any]] = {}
        for update in self._updates.values():
            for path, (old, new) in update.contents.items():
                if path in self._cells:
                    touched.setdefault(path, set()).update((*old, *new) if isinstance(new, dict) else ())
        # A metric is put back whole, since a hook's `compute` keeps its result and replaces the states with copies.
        for path in (path for path in touched if len(path) == 1 and self._is_metric(path)):
            touched[path].update(key for key, value in self._cells[path][1].items() if not callable(value))
        return touched

    @functools.cached_property
    def _rewritten(self) -> list[Address]:
        """The tensors that any batch has changed in place, other than by a layer."""
        updates = self._updates.values()
        return [
            p for p, first in self._first.items() if any(not are_same(u.data.get(p, first), first) for u in updates)
        ]

    def _content(self, path: Address, update: StateUpdate) -> Any:
        first = self._cells[path][1] if path in self._cells else None
        return cells.with_difference(first, *update.contents[path]) if path in update.contents else first

    def _is_metric(self, path: Address) -> bool:
        return isinstance(self.modules[path[0]], METRICS)

    def _frozen(self, node: Any, depth: int = _DEEPEST) -> Any:
        """Return a copy that later steps cannot change. Batches share a tensor's for as long as it is current."""
        if type(node) in (dict, list, tuple) and depth:
            return rebuild(node, {key: self._frozen(child, depth - 1) for key, child in (children(node) or {}).items()})
        if type(node) is not Tensor:
            return node
        if id(node) not in self._copies or self._copies[id(node)][1] != version_of(node):
            self._copies[id(node)] = node, version_of(node), node.detach().clone()
        return self._copies[id(node)][2]


def _attribute_of(path: Address) -> Attribute:
    return path[0], path[2] if path[1] == BUFFERS else path[1]


def _alike(first: Any, second: Any, depth: int = _DEEPEST) -> bool:
    """Compare two passes' values. A placeholder will do for any tensor, since reading it would be an error."""
    if first is second or isinstance(first, Placeholder) or isinstance(second, Placeholder):
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.layout is torch.strided is second.layout and are_same(first, second)
    own, other = children(first), children(second)
    if own is None or other is None or not depth:
        return cells.sketch(first) == cells.sketch(second) and (type(first) is not bytes or first == second)
    return own.keys() == other.keys() and all(_alike(own[key], other[key], depth - 1) for key in own)
