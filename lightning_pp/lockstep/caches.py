"""Make the stages' `functools.lru_cache`s of tensors alike, before they run a step in lockstep.

Planning runs the step on one rank, and a pipelined batch runs each layer on one stage. A mask or a position table that
only some stages have cached would be computed by the others, which lockstep takes for going different ways.
"""

import functools
import gc
from typing import Any

from torch import nn

from lightning_pp.distributed.ranks import Ranks
from lightning_pp.state.side_inputs import SideInputs
from lightning_pp.state.variables import variables_of
from lightning_pp.utilities.trees import tensors_in

_CACHE = type(functools.cache(len))


class Caches:
    def __init__(self, root: nn.Module, ranks: Ranks) -> None:
        self.may_differ = False
        self._root, self._ranks = root, ranks

    def align(self) -> None:
        """Empty the caches that the ranks have not filled equally often. Collective over the world."""
        if not self.may_differ or self._ranks.size == self._ranks.replicas:
            return
        self.may_differ = False
        # Any other cache may stand for a file or a connection, which must not be opened again.
        filled = {name: cache for name, cache in self._caches.items() if tensors_in(*gc.get_referents(cache))}
        everyone = self._ranks.exchange({name: cache.cache_info().misses for name, cache in filled.items()})
        for name, cache in filled.items():
            if len({misses.get(name) for misses in everyone}) > 1:
                cache.cache_clear()

    @functools.cached_property
    def _caches(self) -> dict[str, Any]:
        """Those that the step or a layer may call. What only hooks call may well be one rank's own."""
        layers = (module for module in self._root.modules() if module is not self._root)
        values = *SideInputs(layers).values(), *(variable.read() for variable in variables_of(self._root))
        functions = (value.__func__ if type(value) in (staticmethod, classmethod) else value for value in values)
        return {f"{each.__module__}.{each.__qualname__}": each for each in functions if type(each) is _CACHE}
