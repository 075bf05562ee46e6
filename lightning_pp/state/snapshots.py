"""Detect that Python state has changed, and restore it. The comparison is quick enough for each call of a layer."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from lightning_pp._compat.torch_internals import BUFFERS, MODULE_INTERNALS, NEVER_SET, PARAMETERS, SUBMODULES
from lightning_pp.state import cells
from lightning_pp.state.cells import Address, Reach

ATOMS = frozenset((bool, int, float, str, type(None)))
_LONGEST = 1024  # items. A longer container is data, and only its length is compared.


class Snapshot:
    def __init__(self, parts: Iterable[tuple[Any, Any]]) -> None:
        """Each part is a name and a cell, a tensor or a large array. The last two are only listed."""
        self.tensors: list[tuple[Any, Tensor]] = []
        self.arrays: list[tuple[Any, Any]] = []
        self._short: list[tuple[Any, Any, Any]] = []  # each with its name and its content
        self._long: list[tuple[Any, Any, int]] = []
        self._others: list[tuple[Any, Any, Any]] = []
        for name, part in parts:
            if is_long(part):
                self._long.append((name, part, len(part)))
            elif isinstance(part, cells.CONTAINERS):
                self._short.append((name, part, cells.read(part)))
            elif isinstance(part, Tensor):
                self.tensors.append((name, part))
            elif type(part) is cells.LargeArray:
                self.arrays.append((name, part.array))
            else:
                self._others.append((name, part, cells.read(part)))
        # A layer's kernels leave the CPU caches cold, so flat lists let the comparison touch as few objects as it can.
        dicts = [cell for _, cell, _ in self._short if isinstance(cell, dict)]
        entries = [(cell, key) for cell in dicts for key in (cell.keys() - NEVER_SET if SUBMODULES in cell else cell)]
        self._dicts, self._keys = [cell for cell, _ in entries], [key for _, key in entries]
        self._sequences = [cell for _, cell, _ in self._short if not isinstance(cell, dict)]
        self._items = list(self._read())
        self._sized = [cell for _, cell, _ in (*self._short, *self._long)]
        self._lengths = list(map(len, self._sized))

    def switches(self) -> frozenset[tuple[Any, Any]]:
        """Return `(name, key)` for each entry of a dict that is True or a float other than 0."""
        dicts = ((name, content) for name, _, content in self._short if isinstance(content, dict))
        entries = ((name, key, value) for name, content in dicts for key, value in content.items())
        return frozenset((name, key) for name, key, value in entries if type(value) in (bool, float) and value)

    def is_current(self) -> bool:
        return (
            list(map(len, self._sized)) == self._lengths
            and all(map(operator.is_, self._read(), self._items))
            and (not self._others or all(cells.holds(cell, content) for _, cell, content in self._others))
        )

    def _read(self) -> Iterator[Any]:
        return itertools.chain(map(dict.get, self._dicts, self._keys), *self._sequences)

    def restore(self) -> list[tuple[Any, Any]]:
        """Undo the changes. Return each changed cell's name, with one changed key if the cell is a dict."""
        changed: list[tuple[Any, Any]] = []
        if self.is_current():
            return changed
        for name, cell, content in (*self._short, *self._others):
            if not cells.holds(cell, content):
                removed, new = cells.difference(content, dict(cell)) if isinstance(cell, dict) else ((), ())
                changed.append((name, next(iter((*new, *removed)), None)))
                cells.write(cell, content)
        for name, cell, length in self._long:
            changed += [(name, None)] * (len(cell) != length)
            while len(cell) > length and not isinstance(cell, set):
                cell.popitem() if isinstance(cell, dict) else cell.pop()
        return changed


def is_long(part: Any) -> bool:
    return isinstance(part, cells.CONTAINERS) and len(part) > _LONGEST


def parts_of(modules: Mapping[str, nn.Module], seen: set[int] | None = None) -> Iterator[tuple[Address, Any]]:
    """Yield the cells, tensors and large arrays in the modules' attributes, containers and user-defined objects."""
    seen = set() if seen is None else seen
    for name, module in modules.items():
        space = vars(module)
        yield (name,), space
        for kind in PARAMETERS, BUFFERS:
            if type(registered := space[kind]) is dict:  # TorchScript's are not
                yield (name, kind), registered
                yield from [((name, kind, key), tensor) for key, tensor in registered.items() if tensor is not None]
        for key in [key for key in space if key not in MODULE_INTERNALS]:
            if type(value := space[key]) not in ATOMS and not isinstance(value, nn.Module):
                yield from cells.walk(value, (name, key), Reach.USERS_OBJECTS, seen, with_large_arrays=True)
