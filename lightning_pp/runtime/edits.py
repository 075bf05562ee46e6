"""Keep a hook's edits of weights in order with the other stages' reading of them.

Every stage runs the hook, at its own pace. An owner that ran ahead would lend a weight as it is after an edit that the
borrower has not come to. So each stage counts the edits, and an owner makes one only when the others have got as far.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_pp.partition.functions import FREEZING, SET_DATA, writes_first_argument
from lightning_pp.partition.ghosts import Absent, source_of, weight_of
from lightning_pp.partition.trees import tensors_in
from lightning_pp.runtime.ranks import Ranks
from lightning_pp.runtime.wants import Want
from lightning_pp.runtime.weights import Weights
from lightning_pp.runtime.whereabouts import waits_for
from lightning_pp.torch_private import storage_of

_MOST_EDITS = 2**24  # in a hook


class Edits(TorchFunctionMode):
    def __init__(self, weights: Weights, ranks: Ranks) -> None:
        super().__init__()
        self.progress = math.inf
        self._weights, self._ranks = weights, ranks
        self._hooks = 0
        self._by_storage: dict[int, Tensor] | None = None

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        """Around a hook, on every rank."""
        self._hooks += 1
        self.note_new_memory()
        with self._from(self._hooks * _MOST_EDITS), self:
            yield

    def note_new_memory(self) -> None:
        self._by_storage = None

    def by_stage(self) -> contextlib.AbstractContextManager[None]:
        """Around code that is known to read no other stage's weights."""
        return self._from(math.inf)

    @contextlib.contextmanager
    def _from(self, progress: float) -> Iterator[None]:
        before, self.progress = self.progress, progress
        try:
            yield
        finally:
            self.progress = before

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function == SET_DATA and isinstance(args[1], Absent) and not isinstance(args[0], Absent):
            args = args[0], args[1][...].detach()  # type: ignore[index]  # torch would take its memory unasked
        in_place = writes_first_argument(function) and function not in FREEZING
        written = (args[:1] or kwargs.get("tensor")) if in_place else kwargs.get("out")
        if written is None or self.progress == math.inf:
            return function(*args, **kwargs)
        edited = [weight for tensor in tensors_in(written, []) if (weight := self._weight_under(tensor)) is not None]
        has_values = any(not isinstance(weight, Absent) or source_of(weight) for weight in edited)
        if has_values and self.progress >= self._ranks.wants.horizon:
            self._wait_for_turn()
        result = function(*args, **kwargs)
        self.progress += bool(edited)
        if function == SET_DATA and edited and self._by_storage is not None:
            self._by_storage[storage_of(edited[0])] = edited[0]
        return result

    def _weight_under(self, tensor: Tensor) -> Tensor | None:
        if isinstance(tensor, Absent):
            return weight_of(tensor)
        if self._by_storage is None:
            self._by_storage = {storage_of(w): w for w in self._weights.lendable() if not isinstance(w, Absent)}
        weight = self._by_storage.get(storage := storage_of(tensor))
        return weight if weight is not None and storage_of(weight) == storage else None

    @waits_for("the other ranks to come as far in their hooks, so that it can edit a weight that they may read")
    def _wait_for_turn(self) -> None:
        ranks = self._ranks
        everyone = ranks.exchange(Want((), self.progress))
        aside = [ranks.rank] if self._weights.is_central else ranks.holding([ranks.stage])
        others = (want for rank, want in enumerate(everyone) if rank not in aside and type(want) is Want)
        ranks.wants.horizon = min((want.progress for want in others), default=math.inf)
