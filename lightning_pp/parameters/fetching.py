"""Fetch other ranks' weights for code that runs the whole model, such as planning or a hook.

A rank has only placeholders, without values, for the other stages' weights. It asks for the values in a
`Ranks.exchange`, and the owners answer when they reach their next one. So no thread is needed, and a weight is never
sent while it is being updated.
"""

import contextlib
import functools
import gc
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_pp._compat.torch_internals import is_held_by_torch, is_sole_user_of_storage, no_overrides, unobserved
from lightning_pp.distributed.fetch_requests import FetchRequest
from lightning_pp.distributed.hang_report import waits_for
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.distributed.transport import Transport
from lightning_pp.parameters.edits import Edits
from lightning_pp.parameters.placement import Weights
from lightning_pp.placeholders import paging
from lightning_pp.placeholders.lazy import make_lazy, source_of, values_of
from lightning_pp.placeholders.paging import can_spill
from lightning_pp.placeholders.sources import Source
from lightning_pp.placeholders.substitutes import can_substitute, substitutes_for
from lightning_pp.placeholders.tensors import Placeholder, is_remote
from lightning_pp.placeholders.weights import fetched_by, fill, make_placeholder
from lightning_pp.planning.by_weights import least_memory
from lightning_pp.replay.plan import Request
from lightning_pp.state.survivors import thawed
from lightning_pp.utilities.memory import is_dense
from lightning_pp.utilities.trees import tensors_in

_PAGED_SHARE = 0.6  # the rest is for an operator's results, and for small tensors


class WeightFetcher:
    def __init__(self, weights: Weights, ranks: Ranks, transport: Transport, request: Request) -> None:
        self._weights, self._ranks, self._transport, self._request = weights, ranks, transport, request
        self._borrowed: OrderedDict[int, tuple[Tensor, str, Source | None]] = OrderedDict()  # by id, oldest first
        self._arrivals: dict[int, Tensor] = {}
        self.edits = Edits(weights, ranks, self._borrowed)
        ranks.fetch_requests.hand_over = self._serve

    @property
    def has_room_for_all(self) -> bool:
        """Return whether the last stage has memory for the whole model. Every rank comes to the same answer."""
        plan, total = self._weights.plan, sum(tensor.nbytes for _, tensor in self._weights.tensors())
        return 2 * total + (max(plan.forecast.memory) if plan else 0) <= self._request.memory

    @property
    def has_borrowed(self) -> bool:
        return bool(self._borrowed)

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        """Fetch placeholder weights when the block reads them. The other ranks must be heading for an `exchange`."""
        try:
            with fetched_by(self._bring):
                yield
        finally:
            self.return_all()

    def substitutable(self) -> set[str]:
        """Return the names of the weights that a large model's first plan can do without."""
        weights = self._weights
        missing = (entry for entry in weights.placed() if isinstance(entry[1], Placeholder))
        names = {name for name, tensor in missing if paging.is_big_parameter(tensor) and can_substitute(tensor)}
        return names if weights.is_large and weights.plan is None else set()

    @contextlib.contextmanager
    def for_planning(self, optimizers: Sequence[Optimizer], substituted: Collection[str]) -> Iterator[None]:
        """Make every weight look real in the block, to autograd too, but keep few of a large model's in memory.

        On a GPU, weights and activations move to the host as needed, so that planning takes no more than training.
        The weights that are named in `substituted` get made-up values.
        """
        weights, device = self._weights, self._ranks.device
        pager = paging.Pager() if device.type == "cpu" else paging.Spiller(self._room_for_planning(optimizers))
        missing = {index: entry for index, entry in enumerate(weights.placed()) if isinstance(entry[1], Placeholder)}
        made_up = {id(tensor): name for name, tensor in missing.values() if name in substituted}
        stand_ins = [tensor for _, tensor in missing.values() if id(tensor) in made_up]
        missing = {index: entry for index, entry in missing.items() if id(entry[1]) not in made_up}
        is_paging = weights.is_large or device.type != "cpu"
        paged = {index for index, (_, tensor) in missing.items() if is_paging and paging.is_big_parameter(tensor)}
        big = filter(paging.is_big_parameter, weights.root.parameters())
        own = [p for p in big if can_spill(p) and is_sole_user_of_storage(p)]
        try:
            for parameter in own:
                pager.add(parameter, None, has_values=True)
            self._borrow(sorted(missing.keys() - paged))
            for tensor, values in substitutes_for(stand_ins):
                self._borrowed[id(tensor)] = tensor, made_up[id(tensor)], source_of(tensor)
                fill(tensor, values)
            for index in paged:
                name, tensor = missing[index]
                load = source_of(tensor) or functools.partial(self._fetch_one, index)
                load = load if weights.is_large else functools.cache(load)
                self._borrowed[id(tensor)] = tensor, name, source_of(tensor)
                fill(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device))
                pager.add(tensor, lambda load=load, dtype=tensor.dtype: load().to(dtype), has_values=False)  # type: ignore[misc]
            with pager.active() if paged or device.type != "cpu" else contextlib.nullcontext():
                yield
        finally:
            for index in paged:
                pager.drop(missing[index][1])
            self.return_all()
            if pager.pages > len(own):  # what only reference cycles hold must not come back to the device
                with thawed():
                    gc.collect()
            pager.keep_all()

    def _room_for_planning(self, optimizers: Sequence[Optimizer]) -> float:
        """Return the bytes that may be paged in: most of the plan's figure, less what cannot be paged out."""
        root, plan = self._weights.root, self._weights.plan
        least = least_memory(root, self._request, bool(optimizers))
        figure = plan.forecast.memory[self._ranks.stage] if plan else least
        with no_overrides():
            fixed = tensors_in([list(each.state.values()) for each in optimizers], [p.grad for p in root.parameters()])
            return _PAGED_SHARE * (figure - sum(tensor.nbytes for tensor in fixed if is_dense(tensor)))

    def borrow_all(self, on_host: bool) -> None:
        self._borrow([i for i, (_, t) in enumerate(self._weights.placed()) if isinstance(t, Placeholder)], on_host)

    def return_all(self) -> None:
        for key in list(self._borrowed):
            self._return(key)

    def _return(self, key: int) -> None:
        tensor, name, source = self._borrowed.pop(key)
        if source:
            make_lazy(tensor, source, self._ranks.device, name)
        else:
            make_placeholder(tensor, name, self._ranks.device)

    def _bring(self, needed: list[Tensor]) -> bool:
        self.edits.note_new_memory()
        indices = {id(tensor): index for index, (_, tensor) in enumerate(self._weights.placed())}
        missing = [tensor for tensor in needed if isinstance(tensor, Placeholder)]
        # A hook may go on to change a lazy weight, so that is materialized permanently instead.
        if not all(id(tensor) in indices and is_remote(tensor) for tensor in missing):
            return False
        if self.has_room_for_all and not self._weights.is_unsharded:
            self.borrow_all(on_host=False)
            return True
        for key in (id(tensor) for tensor in needed if id(tensor) in self._borrowed):
            self._borrowed.move_to_end(key)
        size, kept = sum(tensor.nbytes for tensor, _, _ in self._borrowed.values()), set(map(id, needed))
        for key, (tensor, _, _) in list(self._borrowed.items()):
            if size > paging.RESIDENT and key not in kept and not is_held_by_torch(tensor):  # a backward would read it
                size -= tensor.nbytes
                self._return(key)
        self._borrow(sorted({indices[id(tensor)] for tensor in missing}))
        return True

    def _borrow(self, indices: list[int], on_host: bool = False) -> None:
        tensors = self._weights.placed()
        with torch.inference_mode(False), torch.no_grad(), unobserved(), no_overrides():
            arrivals = self._fetch([index for index in indices if not source_of(tensors[index][1])])
            for index in indices:
                name, tensor = tensors[index]
                self._borrowed[id(tensor)] = tensor, name, source_of(tensor)
                values = arrivals.pop(index) if index in arrivals else values_of(tensor)
                fill(tensor, values.to("cpu" if on_host else self._ranks.device, tensor.dtype))

    def _fetch_one(self, index: int) -> Tensor:
        return self._fetch([index])[index]

    @waits_for("the other ranks to end their hooks or call the strategy, so that it can fetch their weights")
    def _fetch(self, indices: list[int]) -> dict[int, Tensor]:
        if indices:
            self._ranks.exchange(FetchRequest(tuple(indices), self.edits.progress))
        arrivals, self._arrivals = self._arrivals, {}
        return arrivals

    def _serve(self, fetch_requests: Mapping[int, Any]) -> None:
        """Serve the requests in the same order on all ranks, so that each blocking send meets its receive."""
        ranks, tensors = self._ranks, self._weights.placed()
        for borrower, request in fetch_requests.items():
            for index in request.indices:
                name, tensor = tensors[index]
                owner = self._weights.owner_of(name, borrower)
                if ranks.rank == owner:
                    self._transport.send_object(values_of(tensor), borrower)
                elif ranks.rank == borrower:
                    self._arrivals[index] = self._transport.receive_object(owner, on_host=True)
