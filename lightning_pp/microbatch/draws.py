"""Give each sample the same random numbers in a micro-batch as in the whole batch, so that the two can be compared.

The run on the whole batch keeps what it draws, and a run on a micro-batch gets its rows of that. Dropout cannot mix
samples, and its masks would take as much memory as the activations, so it is off where they are large or hidden in a
fused kernel. A draw from a seed that the step sets is left alone: in a real run, every micro-batch starts from it.
"""

import contextlib
import itertools
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pp._compat import torch_internals
from lightning_pp._compat.patching import patched
from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.rng_state import host_state

_aten = torch.ops.aten
_SMALLEST_MASK = 2**16  # elements


class Draws(torch_internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.place: Hashable = None  # the key of the current call, set by the pass that runs the step
        self.on_operator: Callable[[Any, Any, Any, Any], None] | None = None  # gets its arguments and its result
        self.count = 0
        self.reads = 0  # how often Python has read a tensor's value
        self.from_host: dict[int, Tensor] = {}  # by storage: tensors made from Python's or NumPy's draws, in this run
        self.after_reads: dict[int, Tensor] | None = None  # likewise, those made there since a tensor was read whole
        self.has_rows_from_host = False
        self._kept: dict[Hashable, Tensor] = {}
        self._seen: Counter[Hashable] = Counter()
        self._span: tuple[int, int, int] | None = None
        self._follows_host = True
        self._host: object = None
        self._seeds: list[int] = []

    @contextlib.contextmanager
    def running(self, samples: Sequence[int] = (), index: int = 0, follows_host: bool = True) -> Iterator[None]:
        """Enter this around a run of the whole batch or, given each micro-batch's `samples`, of micro-batch `index`."""
        starts = [0, *itertools.accumulate(samples)]
        self._span = (starts[index], starts[index + 1], starts[-1]) if samples else None
        self._seen, self.from_host, self.after_reads, self.place = Counter(), {}, None, None
        self._host, self._follows_host = host_state(), follows_host
        self._seeds = _global_seeds()

        def noted(seed: Callable[..., None]) -> Callable[..., None]:
            def reseed(*args: Any, **kwargs: Any) -> None:
                self._follows_host = False
                seed(*args, **kwargs)

            return reseed

        with patched([(module, "seed", noted(module.seed)) for module in (random, np.random)]), self:
            yield

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        """Enter this around work that is not part of the step."""
        return torch_internals.without_dispatch_mode(self)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._run(op, args, kwargs or {})
        if op is _aten.lift_fresh.default and self.after_reads is not None:
            self.after_reads[torch_internals.storage_of(result)] = result
        if self.on_operator is not None:
            self.on_operator(op, args, kwargs or {}, result)
        return result

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        self.reads += op is torch_internals.READ_NUMBER
        if op is _aten.lift_fresh.default and self._follows_host and self._host != (now := host_state()):
            self._host, self.count, result = now, self.count + 1, op(*args)
            self.from_host[torch_internals.storage_of(result)] = result
            return self._as_in_the_whole(op, (), result)
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return op(*args, **kwargs)
        if calm := torch_internals.without_dropout(op, args, kwargs):
            return op(*calm[0], **calm[1])
        self.count, result = self.count + 1, op(*args, **kwargs)
        generators = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Generator)]
        is_ours = {*_global_seeds(), *(generator.initial_seed() for generator in generators)} <= set(self._seeds)
        return self._as_in_the_whole(op, args, result) if is_ours and isinstance(result, Tensor) else result

    def _as_in_the_whole(self, op: Any, args: Any, drawn: Tensor) -> Tensor:
        # With other bounds, as in `randperm(len(x))`, it counts as a different draw.
        place = self.place, op, call_site(), *(arg for arg in args if type(arg) is int)
        self._seen[place] += 1
        key = place, self._seen[place]
        if key not in self._kept and self._span is None:
            is_mask = op is _aten.bernoulli_.float and drawn.numel() >= _SMALLEST_MASK
            self._kept[key] = drawn.new_ones(()).expand(drawn.shape) if is_mask else drawn.clone()
        kept = self._kept.get(key)
        if kept is None or kept.ndim != drawn.ndim:
            return drawn
        dims = [dim for dim in range(kept.ndim) if kept.shape[dim] != drawn.shape[dim]]
        # A micro-batch's share of a permutation would point outside it.
        if len(dims) == 1 and self._span and (args or not _is_permutation(kept)):
            (dim,), (start, end, total) = dims, self._span
            self.has_rows_from_host |= op is _aten.lift_fresh.default
            kept = kept.narrow(dim, kept.shape[dim] * start // total, kept.shape[dim] * (end - start) // total)
        return drawn.copy_(kept) if kept.shape == drawn.shape else drawn


def _global_seeds() -> list[int]:
    return [generator.initial_seed() for generator in (torch.default_generator, *torch.cuda.default_generators)]


def _is_permutation(tensor: Tensor) -> bool:
    is_list = tensor.ndim == 1 and tensor.dtype in (torch.int32, torch.int64)
    return is_list and sorted(tensor.tolist()) == list(range(len(tensor)))
