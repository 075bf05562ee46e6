"""Describe what one call of a layer returned and changed, for the stages that did not run it."""

import functools
import io
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_pp._compat.torch_internals import is_sole_user_of_storage
from lightning_pp.lockstep import results
from lightning_pp.lockstep.watch import Watch
from lightning_pp.utilities.memory import is_dense

ATOMS = (int, float, str, bytes, type(None), type, torch.dtype, torch.device)
_ARGUMENT, _OBJECT, _REPEATED, _TENSOR = range(4)


class LayerCall:
    """Call these methods before the watches accept the call's changes."""

    def __init__(self, stage: int, run: Callable[[], Any], arguments: list[Any], watches: list[Watch]) -> None:
        self.stage, self.run, self.watches, self._arguments = stage, run, watches, arguments
        self.direct = [argument for argument in arguments if isinstance(argument, Tensor)]

    def describe(self, outcome: Any, storages: list[Any]) -> tuple[bytes, list[Any]]:
        """Serialise `outcome`, and add its new storages to `storages`. Existing objects are named by position."""
        parts: list[Any] = []
        known: dict[int, Any] = {id(argument): (_ARGUMENT, at) for at, argument in enumerate(self._arguments)}

        def name(value: Any) -> int | None:
            if isinstance(value, ATOMS):
                return None
            if (part := known.get(id(value))) is None and isinstance(value, Tensor):
                part, known[id(value)] = self._describe_tensor(value, storages), (_REPEATED, len(parts))
            for number, watch in enumerate(self.watches) if part is None else ():
                if id(value) in watch.positions:
                    part = _OBJECT, number, watch.positions[id(value)]
            if part is None:
                return None
            parts.append(part)
            return len(parts) - 1

        stream = io.BytesIO()
        pickler = pickle.Pickler(stream, pickle.HIGHEST_PROTOCOL)
        pickler.persistent_id = name  # type: ignore[method-assign, assignment]
        pickler.dump(outcome)
        return stream.getvalue(), parts

    def stand_in(self, skeleton: bytes, parts: list[Any], storages: list[Any]) -> Any:
        """Rebuild the outcome that `describe` serialised, with placeholders for its new tensors."""
        made: list[Any] = []
        for kind, at, *rest in parts:
            if kind == _TENSOR:
                made.append(results.stand_in(rest[0], [] if at is None else [self._inputs[at]], storages))
            elif kind == _OBJECT:
                made.append(self.watches[at].objects[rest[0]])
            else:
                made.append((self._arguments if kind == _ARGUMENT else made)[at])
        unpickler = pickle.Unpickler(io.BytesIO(skeleton))
        unpickler.persistent_load = made.__getitem__  # type: ignore[method-assign, assignment]
        return unpickler.load()

    @functools.cached_property
    def _inputs(self) -> list[Tensor]:
        return self.direct + [tensor for watch in self.watches for tensor in watch.tensors]

    def _describe_tensor(self, tensor: Tensor, storages: list[Any]) -> tuple[Any, ...]:
        at = None
        if is_dense(tensor) and not (is_sole_user_of_storage(tensor) and self._is_new(tensor)):
            storage, inputs = tensor.untyped_storage(), list(enumerate(self._inputs))
            alike = [at for at, other in inputs if is_dense(other) and other.untyped_storage() is storage]
            at = next((at for at in alike if self._inputs[at] is tensor), alike[0] if alike else None)
        return _TENSOR, at, results.describe(tensor, [] if at is None else [self._inputs[at]], storages)

    def _is_new(self, tensor: Tensor) -> bool:
        return not any(watch.has(tensor) for watch in self.watches)
