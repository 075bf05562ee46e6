"""Track the Python state that a layer can change, such as a key-value cache, cheaply enough to do so on every call."""

import bisect
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pp._compat.torch_internals import BUFFERS, MODULE_INTERNALS, PARAMETERS
from lightning_pp.state import cells

_LEAVES = (int, float, str, type(None), Tensor, torch.dtype, torch.device)


class Watch:
    """Track the containers ("cells") within an object. Every stage finds the same ones, in the same order."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._find_cells()

    def catch_up(self) -> None:
        """Scan the object again if other code has changed it."""
        if list(map(len, self.cells)) != self._lengths or not all(map(operator.is_, self._read(), self._items)):
            self._find_cells()

    def changes(self) -> list[tuple[int, Any, Any]]:
        """Return the index of each changed cell, with its change as `cells.difference` gives it."""
        suspects: Iterable[int] = range(len(self.cells))
        if list(map(len, self.cells)) == self._lengths:
            differing = itertools.compress(itertools.count(), map(operator.is_not, self._read(), self._items))
            suspects = sorted({bisect.bisect_right(self._starts, at) - 1 for at in differing})
        return [
            (index, *cells.difference(self._contents[index], cells.read(self.cells[index])))
            for index in suspects
            if not cells.holds(self.cells[index], self._contents[index])
        ]

    def accept(self, changes: list[tuple[int, Any, Any]], writes: bool) -> None:
        """Record the changes as seen. With `writes`, also apply them, for a stage that did not make them itself."""
        has_new_parts = has_new_length = False
        for index, old, new in changes:
            cell, start = self.cells[index], self._starts[index]
            self._contents[index] = cells.with_difference(self._contents[index], old, new)
            if writes:
                cells.write(cell, self._contents[index])
            has_new_parts |= not all(isinstance(item, _LEAVES) for item in _items_of(new))
            has_new_length |= len(cell) != self._lengths[index]
            if not has_new_length:
                self._items[start : self._starts[index + 1]] = self._readers[index]
        if has_new_parts:
            self._find_cells()
        elif has_new_length:
            self._list_items()

    def has(self, tensor: Tensor) -> bool:
        return any(map(operator.is_, itertools.chain(self._items, self._in_tuples), itertools.repeat(tensor)))

    @property
    def tensors(self) -> list[Tensor]:
        return [item for item in self._items if isinstance(item, Tensor)] + self._in_tuples

    def _read(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._readers)

    def _list_items(self) -> None:
        self._lengths, self._items = list(map(len, self.cells)), list(self._read())
        self._starts = [0, *itertools.accumulate(self._lengths)]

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
        in_tuples = [part for part in found if isinstance(part, Tensor)]
        self.cells = [part for part in found if isinstance(part, cells.CONTAINERS)]
        self.is_complete = len(self.cells) + len(in_tuples) == len(found)  # no arrays or generators
        self._contents = [cells.read(cell) for cell in self.cells]
        self._readers = list(map(_items_of, self.cells))
        self._list_items()
        taken = set(map(id, self._items))
        self._in_tuples = [tensor for tensor in in_tuples if id(tensor) not in taken]
        self.objects = [item for item in self._items if not isinstance(item, _LEAVES)]
        self.positions = {id(item): at for at, item in enumerate(self.objects)}


def _items_of(cell: Any) -> Any:
    return cell.values() if isinstance(cell, dict) else cell
