"""Provide a fast path for the commonest operator calls: those whose inputs are all on one stage, or on every stage.

Generation makes thousands of small calls for each token, so its speed is decided here.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from lightning_pp._compat import torch_internals
from lightning_pp.lockstep import results
from lightning_pp.lockstep.link import Link
from lightning_pp.lockstep.origins import Origins, rounded
from lightning_pp.lockstep.places import Places
from lightning_pp.lockstep.traits import Traits
from lightning_pp.placeholders.tensors import local_device

_NO_SHORTCUT = None, None


class Shortcut:
    def __init__(self, link: Link, places: Places) -> None:
        self._link, self._note, self._stage = link, places.note, link.stage
        self._alone = [frozenset([stage]) for stage in range(link.stages)]
        self._known: dict[Hashable, tuple[Any, ...]] = {}

    def run(self, traits: Traits, args: Any, stage: int, origins: Origins) -> tuple[Hashable, Tensor | None]:
        """Try the fast path. Return a key for `remember` or None, and the result or None if the call was not run."""
        parts: list[Any] = [id(traits), torch.is_grad_enabled(), torch.get_default_dtype()]
        numbers, is_placed, pending = [self._link.trail], False, [*args]
        for argument in pending:
            kind = type(argument)
            if kind is list:
                parts.append(len(argument))
                pending += argument
            elif kind is float:
                parts.append(kind)
                numbers.append(rounded(argument))
            elif kind is int:
                parts += kind, argument
                numbers.append(argument)
            elif kind is bool or argument is None:
                parts.append(argument)
            elif isinstance(argument, Tensor) and argument.layout is torch.strided and not argument.is_nested:
                notes = argument.untyped_storage().__dict__
                if place := notes.get("place"):
                    if stage not in place.stages:
                        return _NO_SHORTCUT
                    is_placed = True
                    numbers.append(place.number)
                elif "origin" in notes and notes["origin"][0] is origins:
                    numbers.append(notes["origin"][1])
                parts += argument.shape, argument.stride(), argument.dtype, argument.is_cpu
            else:
                return _NO_SHORTCUT
        if not is_placed:
            if torch.is_grad_enabled():
                return _NO_SHORTCUT
            result = traits.run(*args)
            origins.pass_on(hash(tuple(numbers[1:])) if len(numbers) > 1 else 0, result)
            return None, result
        key = tuple(parts)
        if (known := self._known.get(key)) is None:
            return key, None
        size, shape, strides, template = known
        self._link.trail = hash((traits.number, *numbers))
        if stage == self._stage:
            result = traits.run(*args)
            storage = result.untyped_storage()
            if result.shape != shape or result.stride() != strides or storage.nbytes() != size:
                raise results.unexpected(traits.op)
        else:
            storage = torch_internals.storage_at(0, template.device, size)
            result = template.new_empty(0).set_(storage, 0, shape, strides)
        self._note(storage, self._alone[stage])
        return key, result

    def remember(self, key: Hashable, description: Any) -> None:
        """Cache the layout of a call's result. Scalars are left out, since they may have to go to every stage."""
        if type(description) is results.New and description.geometry.shape and not description.geometry.offset:
            dtype, device, shape, strides, _ = description.geometry
            self._known[key] = (
                description.size,
                shape,
                strides,
                torch.empty(0, dtype=dtype, device=local_device(device)),
            )

    def forget(self) -> None:
        self._known.clear()
