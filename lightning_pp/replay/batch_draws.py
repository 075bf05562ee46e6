"""Give all micro-batches the same random numbers where a step draws once per batch, as when it drops a layer."""

import contextlib
from collections import Counter
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch.overrides import TorchFunctionMode

from lightning_pp.replay.tape import CallKeys
from lightning_pp.utilities.rng_state import RngState, derive_seed


class BatchDraws(NamedTuple):
    """These random draws belong to the whole batch. All others use the micro-batch's own RNG state."""

    sites: frozenset[str] = frozenset()  # call sites of torch's random functions
    on_host: bool = False  # whether all draws from Python's and NumPy's generators do


class Seeding(TorchFunctionMode):
    """This mode seeds the random generators for one run of the step."""

    def __init__(self, rng: RngState, draws: BatchDraws, seed: int, batch_seed: int) -> None:
        super().__init__()
        self._rng, self._sites, self._batch_seed = rng, draws.sites, batch_seed
        self._calls: Counter[str] = Counter()
        rng.seed(seed, batch_seed if draws.on_host else seed)

    def at(self, site: str) -> AbstractContextManager[None]:
        """Enter this around each call that the step makes, even one that is only replayed."""
        if (seed := self.next_seed(site)) is None:
            return contextlib.nullcontext()
        self._calls[site] += 1
        return self._rng.forked(seed)

    def next_seed(self, site: str) -> int | None:
        """Return the seed of the site's next call, if its draws belong to the whole batch."""
        return derive_seed(self._batch_seed, site, self._calls[site] + 1) if site in self._sites else None

    def watching(self) -> AbstractContextManager[Any]:
        """Enter this around a step if nothing else intercepts its calls and enters `at` for them."""
        return self if self._sites else contextlib.nullcontext()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.at(CallKeys().of_op(function)[1]):
            return function(*args, **kwargs or {})
