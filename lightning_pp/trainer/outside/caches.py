"""Empty the `functools.lru_cache`s that a batch's earlier runs have filled with tensors, before it runs in lockstep.

Planning runs the step on one rank, and a pipelined attempt runs each layer on one stage. A mask or a position table
that only some stages have cached would be computed by the others, which lockstep takes for going different ways.
"""

import functools
import gc
from typing import Any

from torch import nn

from lightning_pp.state.side_inputs import SideInputs
from lightning_pp.utilities.trees import tensors_in

_CACHE = type(functools.cache(len))


class Caches:
    def __init__(self, root: nn.Module) -> None:
        self._root = root

    def empty_ones(self) -> list[Any]:
        """Return those that can be put back as they are now. An older entry may be a random draw, which must stay."""
        return [cache for cache in self._all if not cache.cache_info().currsize]

    @functools.cached_property
    def _all(self) -> list[Any]:
        values = SideInputs(self._root.modules()).values()
        functions = (value.__func__ if type(value) in (staticmethod, classmethod) else value for value in values)
        return [function for function in functions if type(function) is _CACHE]


def empty_of_tensors(caches: list[Any]) -> None:
    """Any other entry may stand for a file or a connection, which must not be opened again."""
    for cache in caches:
        if tensors_in(*gc.get_referents(cache)):
            cache.cache_clear()
