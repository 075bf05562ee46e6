"""Random numbers that a step draws once for its whole batch, such as a layer to drop, are alike in all its parts."""

import contextlib
from collections import Counter
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch.overrides import TorchFunctionMode

from lightning_pp.replay.tape import CallKeys
from lightning_pp.utilities.rng_state import RngState, derive_seed


class BatchDraws(NamedTuple):
    """Which draws belong to the batch. All others come from the micro-batch's own stream."""

    sites: frozenset[str] = frozenset()  # calls of torch's
    on_host: bool = False  # all of Python's and NumPy's


class Seeding(TorchFunctionMode):
    """Seeds the generators for one run of the step."""

    def __init__(self, rng: RngState, draws: BatchDraws, seed: int, batch_seed: int) -> None:
        super().__init__()
        self._rng, self._sites, self._batch_seed = rng, draws.sites, batch_seed
        self._calls: Counter[str] = Counter()
        rng.seed(seed, batch_seed if draws.on_host else seed)

    def at(self, site: str) -> AbstractContextManager[None]:
        """Enter this around each call of the step, also one that is only replayed."""
        if site not in self._sites:
            return contextlib.nullcontext()
        self._calls[site] += 1
        return self._rng.forked(derive_seed(self._batch_seed, site, self._calls[site]))

    def watching(self) -> AbstractContextManager[Any]:
        """Enter this around a step whose calls nothing else follows."""
        return self if self._sites else contextlib.nullcontext()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.at(CallKeys().of_op(function)[1]):
            return function(*args, **kwargs or {})
