"""Keep track of which stages have each tensor's values, and move values to the stages that need them.

Every stage has every tensor, with the same shape and strides. Where the values are missing, the tensor is a
*placeholder*: its storage has a size and no memory. The record is kept on the storage, so views share it, and giving a
storage its memory turns all of them into ordinary tensors. A storage with no record is on every stage.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from lightning_pp._compat import torch_internals
from lightning_pp._compat.old_torch import swap_memory
from lightning_pp.lockstep.link import Link
from lightning_pp.placeholders.tensors import local_device
from lightning_pp.utilities.memory import Geometry, is_dense

Stages = frozenset[int]
_FIRST_SWEEP = 512  # number of records at which those of freed storages are first dropped
_MARKED = 2**20  # bytes. After a failure, a placeholder up to this size is filled with NaN.


@dataclass(slots=True)
class Place:
    stages: Stages
    number: int  # the same on every stage
    is_pinned: bool  # a weight, a gradient or optimizer state. Other stages fetch it for one operator only.


def place_of(tensor: Tensor) -> Place | None:
    try:
        return vars(tensor.untyped_storage()).get("place")
    except RuntimeError:  # sparse and vmapped tensors have no storage
        return None


def without_memory(size: int, device: str) -> UntypedStorage:
    return torch_internals.storage_at(0, local_device(device), size)


class Places:
    """Every stage must make the same calls to these methods, with the dispatch modes off."""

    def __init__(self, link: Link) -> None:
        self.stage, self.everywhere = link.stage, frozenset(range(link.stages))
        self._link, self._numbers = link, itertools.count()
        self._storages: dict[int, weakref.ref[UntypedStorage]] = {}  # a WeakValueDictionary costs much more
        self._most, self._is_alone = _FIRST_SWEEP, False

    @contextlib.contextmanager
    def left_alone(self) -> Iterator[None]:
        """Enter this around code that only this stage runs."""
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False

    def note(self, storage: UntypedStorage, stages: Stages, is_pinned: bool = False) -> None:
        if len(stages) < len(self.everywhere) and storage.nbytes():
            number = next(self._numbers)
            storage.__dict__["place"] = Place(stages, number, is_pinned)
            self._storages[number] = weakref.ref(storage)
            if len(self._storages) > self._most:
                self._storages = {number: ref for number, ref in self._storages.items() if ref() is not None}
                self._most = _FIRST_SWEEP + 2 * len(self._storages)

    def pinned(self, tensor: Tensor | None, geometry: Geometry, stages: Stages) -> Tensor:
        """Return a pinned alias of the tensor on the given stages, and a placeholder on the others.

        The alias has its own storage, since a memory-mapped file's weights share one but may be on different stages.
        """
        if self.stage not in stages:
            storage = without_memory(geometry.span, geometry.device)
        else:
            assert tensor is not None
            storage = torch_internals.storage_at(torch_internals.address_of(tensor), tensor.device, geometry.span)
            vars(storage)["owner"] = vars(tensor.untyped_storage()).get("owner", tensor.untyped_storage())
        self.note(storage, stages, is_pinned=True)
        return geometry.over(storage)

    def pin(self, tensor: Tensor, stages: Stages) -> None:
        """Bring a tensor to these stages, and let the others drop it."""
        place = place_of(tensor)
        if is_dense(tensor) and not (place and place.is_pinned and place.stages == stages):
            self.spread(tensor, stages)
            tensor.data = self.pinned(tensor, Geometry.of(tensor), stages)

    def spread(self, tensor: Tensor, stages: Stages) -> None:
        """Copy the tensor's storage to those of the given stages that lack it."""
        if (place := place_of(tensor)) and not stages <= place.stages:
            if self._is_alone and self.stage in place.stages:
                return
            storage = tensor.untyped_storage()
            self._send(storage, place, stages - place.stages)
            place.stages |= stages
            if place.stages == self.everywhere:
                del vars(storage)["place"]

    def supply(self, tensors: Iterable[Tensor], stages: Stages) -> list[UntypedStorage]:
        """Bring an operator's inputs to these stages. Return the temporary copies, for `give_back` to free."""
        temporaries: dict[int, UntypedStorage | None] = {}
        for tensor in tensors:
            place = place_of(tensor)
            if place is None or stages <= place.stages or place.number in temporaries:
                continue
            if place.is_pinned:
                self._send(tensor.untyped_storage(), place, stages - place.stages)
                temporaries[place.number] = tensor.untyped_storage() if self.stage in stages - place.stages else None
            else:
                self.spread(tensor, stages)
        return [storage for storage in temporaries.values() if storage is not None]

    def give_back(self, temporaries: Iterable[UntypedStorage]) -> None:
        for storage in temporaries:
            swap_memory(storage, without_memory(storage.nbytes(), storage.device.type))

    def fill_survivors(self) -> None:
        """Give values to the placeholders that are still alive, such as outputs and what the step has kept."""
        alive = self._alive()
        places = {number: place for number, storage in alive.items() if (place := vars(storage).get("place"))}
        # The garbage collector may have run on some stages only.
        everyone = self._link.exchange("the survivors", {n: self.stage in place.stages for n, place in places.items()})
        for number in sorted(set().union(*everyone)):
            sources, targets = (
                [s for s, own in enumerate(everyone) if own.get(number) is has] for has in (True, False)
            )
            if sources and targets:
                self._carry(alive.get(number), number, sources[0], targets)
                if number in places:
                    places[number].stages |= frozenset(targets)

    def forget(self) -> None:
        """Drop all records. Give memory to the remaining placeholders, since reading one would crash the process."""
        for storage in self._alive().values():
            place = vars(storage).pop("place", None)
            if place and self.stage not in place.stages:
                # Untouched host memory costs nothing, but a device may not have room for all of a failed step.
                if storage.nbytes() <= _MARKED:
                    marked = torch.full((storage.nbytes(),), 255, dtype=torch.uint8, device=storage.device)
                    swap_memory(storage, marked.untyped_storage())
                elif storage.device.type == "cpu":
                    swap_memory(storage, UntypedStorage(storage.nbytes()))
        self._storages.clear()
        self._numbers = itertools.count()

    def _alive(self) -> dict[int, UntypedStorage]:
        return {number: storage for number, ref in self._storages.items() if (storage := ref()) is not None}

    def _send(self, storage: UntypedStorage, place: Place, targets: Stages) -> None:
        self._carry(storage, place.number, min(place.stages), sorted(targets))

    def _carry(self, storage: UntypedStorage | None, number: int, source: int, targets: list[int]) -> None:
        data = None
        if storage is not None and self.stage in targets:
            memory = torch.empty(storage.nbytes(), dtype=torch.uint8, device=storage.device)
            swap_memory(storage, memory.untyped_storage())
        if storage is not None and (self.stage == source or self.stage in targets):
            data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self._link.carry(("the values of", number), data, source, targets)
