"""Keep a hook's in-place edits of weights in order with the other stages' reads of them.

Every stage runs the hook, at its own pace. If a weight's owner ran ahead, another stage could fetch the weight with an
edit that it has not reached itself. So each stage counts the edits, and an owner makes one only when the others have
got as far.
"""

import contextlib
import math
import sys
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence, Set
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_pp._compat.torch_internals import storage_of
from lightning_pp.distributed.failures import Failure
from lightning_pp.distributed.fetch_requests import FetchRequest
from lightning_pp.distributed.hang_report import waits_for
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.errors import PipelineError
from lightning_pp.parameters.placement import Weights
from lightning_pp.placeholders.tensors import Placeholder, is_remote, warn_of_missing_gradient
from lightning_pp.placeholders.weights import aliases_of, weight_of
from lightning_pp.utilities.memory import overlap
from lightning_pp.utilities.torch_functions import COPIES, FREEZING, GET_GRAD, SET_DATA, writes_first_argument
from lightning_pp.utilities.trees import tensors_in

_MOST_EDITS = 2**24  # in a hook


class Edits(TorchFunctionMode):
    def __init__(self, weights: Weights, ranks: Ranks, borrowed: Container[int]) -> None:
        """`borrowed` has the ids of the weights that this rank has fetched for the time being."""
        super().__init__()
        self._borrowed = borrowed
        self.progress = math.inf
        self._weights, self._ranks = weights, ranks
        self._hooks = 0
        self._by_storage: dict[int, list[Tensor]] | None = None
        self._edited: dict[int, Tensor] = {}  # keyed by id
        self._noted: set[int] = set()

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        """Enter this around a hook, on every rank."""
        self._hooks += 1
        self.note_new_memory()
        with self._from(self._hooks * _MOST_EDITS), self:
            yield

    @contextlib.contextmanager
    def noted(self) -> Iterator[set[int]]:
        """Collect the ids of the weights that hooks edit within the block."""
        self._noted = set()
        yield self._noted

    def made(self) -> set[str]:
        """Return the names of the parameters that hooks have edited on this rank since the last comparison."""
        return (
            {name for name, weight in self._weights.placed() if id(weight) in self._edited} if self._edited else set()
        )

    def compare(self, by_rank: Sequence[Set[str]]) -> Failure | None:
        """Given each rank's result of `made`, return a failure if a stage that holds an edited weight has missed it."""
        ranks, self._edited = self._ranks, {}
        for rank, names in enumerate(by_rank):
            for name in sorted(names):
                for stage in self._weights.holders_of(name):
                    if name not in by_rank[ranks.in_pipeline_of(rank, stage)]:
                        text = (
                            f"`{name}` was changed on rank {rank}, but not on stage {stage}, which holds it. Change "
                            "weights on every rank, and not under `if trainer.is_global_zero`."
                        )
                        return Failure(PipelineError, text, "in a hook", rank, 0)
        return None

    def note_new_memory(self) -> None:
        self._by_storage = None

    @property
    def is_by_stage(self) -> bool:
        return self.progress == math.inf

    def by_stage(self) -> contextlib.AbstractContextManager[None]:
        """Enter this around code that is known to read no other stage's weights."""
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
        if function == GET_GRAD and (id(args[0]) in self._borrowed or isinstance(args[0], Placeholder)):
            warn_of_missing_gradient(args[0], sys._getframe(1))
        if function == SET_DATA and args[0] is args[1]:  # as in `module.to`, when there is nothing to do
            return function(*args, **kwargs)
        if function == SET_DATA:
            for alias in aliases_of(args[0]):
                alias.alias_of = _borrowed(alias).detach()
            if isinstance(args[1], Placeholder) and not isinstance(args[0], Placeholder):
                args = args[0], _borrowed(args[1]).detach()  # torch would take its memory without a fetch
        elif function in COPIES and self._weights.is_unsharded and isinstance(args[0], Placeholder):
            args = _borrowed(args[0]), *args[1:]  # any rank may come to hold the weight, and then need its copy
        in_place = writes_first_argument(function) and function not in FREEZING
        written = (args[:1] or kwargs.get("tensor")) if in_place else kwargs.get("out")
        if written is None or self.progress == math.inf:
            return function(*args, **kwargs)
        edited = [weight for tensor in tensors_in(written) for weight in self._weights_under(tensor)]
        if function == SET_DATA:  # it changes no memory
            edited = [weight for weight in edited if weight is args[0]]
        has_values = not all(map(is_remote, edited))
        if has_values and self.progress >= self._ranks.fetch_requests.horizon:
            self._wait_for_turn()
        result = function(*args, **kwargs)
        self.progress += bool(edited)
        self._noted.update(map(id, edited))
        self._edited.update((id(weight), weight) for weight in edited if self._is_compared(weight))
        if function == SET_DATA and edited and self._by_storage is not None:
            self._by_storage[storage_of(edited[0])].append(edited[0])
        return result

    def _is_compared(self, weight: Tensor) -> bool:
        """Compare only parameters, since a mere call of the model in training mode changes buffers."""
        return self._weights.is_spread and isinstance(weight, nn.Parameter)

    def _weights_under(self, tensor: Tensor) -> list[Tensor]:
        if isinstance(tensor, Placeholder):
            return [] if (weight := weight_of(tensor)) is None else [weight]
        if self._by_storage is None:
            self._by_storage = defaultdict(list)
            for weight in (weight for weight in self._weights.fetchable() if not isinstance(weight, Placeholder)):
                self._by_storage[storage_of(weight)].append(weight)
        # All the weights of a mapped file have one storage.
        neighbours = self._by_storage.get(storage_of(tensor), ())
        return [w for w in neighbours if w is tensor or (not isinstance(w, Placeholder) and overlap(w, tensor))]

    @waits_for("the other ranks to come as far in their hooks, so that it can edit a weight that they may read")
    def _wait_for_turn(self) -> None:
        ranks = self._ranks
        everyone = ranks.exchange(FetchRequest((), self.progress))
        aside = [ranks.rank] if self._weights.is_unsharded else ranks.holding([ranks.stage])
        others = (
            request for rank, request in enumerate(everyone) if rank not in aside and type(request) is FetchRequest
        )
        ranks.fetch_requests.horizon = min((request.progress for request in others), default=math.inf)


def _borrowed(placeholder: Any) -> Tensor:
    """Return the placeholder's values. Any read, such as this indexing, fetches them."""
    return placeholder[...]
