"""Follow the Python state that a layer can change, such as a key-value cache, quickly enough for each of its calls."""

import bisect
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pp.partition import cells
from lightning_pp.torch_private import BUFFERS, MODULE_INTERNALS, PARAMETERS

_LEAVES = (int, float, str, type(None), Tensor, torch.dtype, torch.device)


class Watch:
    """The containers within an object. Every stage finds the same ones, in the same order."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._find_cells()

    def catch_up(self) -> None:
        """With what other code has changed."""
        if not self._is_unchanged():
            self._find_cells()

    def changes(self) -> list[tuple[int, Any, Any]]:
        """For each changed cell its index, what stays of it and what is new."""
        now, suspects = [*itertools.chain.from_iterable(self._views)], range(len(self.cells))
        if list(map(len, self._views)) == list(map(len, self._contents)):
            differing = itertools.compress(itertools.count(), map(operator.is_not, now, self.items))
            ends = list(itertools.accumulate(map(len, self._views)))
            suspects = sorted({bisect.bisect_right(ends, at) for at in differing})  # type: ignore[assignment]
        return [
            (index, *cells.difference(self._contents[index], cells.read(self.cells[index])))
            for index in suspects
            if not cells.holds(self.cells[index], self._contents[index])
        ]

    def accept(self, changes: list[tuple[int, Any, Any]], writes: bool) -> None:
        """A stage that has not made the changes itself `writes` them."""
        for index, stays, new in changes:
            self._contents[index] = cells.patched(self._contents[index], stays, new)
            if writes:
                cells.write(self.cells[index], self._contents[index])
        if not all(isinstance(item, _LEAVES) for _, _, new in changes for item in _items_of(new)):
            self._find_cells()
        elif changes:
            self.items = [*itertools.chain.from_iterable(self._views)]

    def _find_cells(self) -> None:
        root, seen, found = self._root, set[int](), list[Any]()
        roots = [root]
        if isinstance(root, nn.Module):
            # torch's own modules keep no state in their attributes.
            others = [m for m in root.modules() if not type(m).__module__.startswith("torch.nn.")]
            found = [cell for m in root.modules() for cell in (vars(m)[BUFFERS], vars(m)[PARAMETERS]) if cell]
            found += [cell for m in others for cell in (vars(m), vars(m)[BUFFERS]) if cell is vars(m) or not cell]
            roots = [value for m in others for key, value in vars(m).items() if key not in MODULE_INTERNALS]
        for node in (node for node in roots if not isinstance(node, nn.Module)):
            found += [cell for _, cell in cells.walk(node, (), cells.Reach.OBJECTS, seen)]
        self._in_tuples = [part for part in found if isinstance(part, Tensor)]
        self.cells = [part for part in found if isinstance(part, cells.CONTAINERS)]
        self.is_complete = len(self.cells) + len(self._in_tuples) == len(found)  # no arrays or generators
        self._contents = [cells.read(cell) for cell in self.cells]
        self._views = [_items_of(cell) for cell in self.cells]
        self._in_tuples = list(_without(self._in_tuples, itertools.chain.from_iterable(self._views)))
        self.items = [*itertools.chain.from_iterable(self._views)]
        self.objects = [item for item in self.items if not isinstance(item, _LEAVES)]
        self.positions = {id(item): at for at, item in enumerate(self.objects)}

    def has(self, tensor: Tensor) -> bool:
        return any(map(operator.is_, itertools.chain(self.items, self._in_tuples), itertools.repeat(tensor)))

    @property
    def tensors(self) -> list[Tensor]:
        return [item for item in self.items if isinstance(item, Tensor)] + self._in_tuples

    def _is_unchanged(self) -> bool:
        now = [*itertools.chain.from_iterable(self._views)]
        return len(now) == len(self.items) and all(map(operator.is_, now, self.items))


def _items_of(cell: Any) -> Any:
    return cell.values() if isinstance(cell, dict) else cell


def _without(tensors: list[Tensor], others: Iterable[Any]) -> Iterable[Tensor]:
    taken = set(map(id, others))
    return (tensor for tensor in tensors if id(tensor) not in taken)
