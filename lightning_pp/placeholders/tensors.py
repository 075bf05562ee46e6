"""A placeholder is a tensor with a shape, dtype and device, whose values are elsewhere.

Each rank runs the user's code on the whole module but stores only a part, so the other tensors must look real and never
be read as zeros. This module has the base class, and the placeholder for the result of a call that a pass has skipped.
Weights have their own, in `weights.py` and `lazy.py`.
"""

import functools
import sys
import warnings
import weakref
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from lightning_pp._compat import torch_internals
from lightning_pp.errors import UnplannedError
from lightning_pp.utilities import torch_functions
from lightning_pp.utilities.call_sites import call_site, is_users_own
from lightning_pp.utilities.trees import tensors_in

_gradient_was_read: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # by id


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: str  # the type alone: each rank has its own index
    requires_grad: bool

    @staticmethod
    def of(tensor: Tensor) -> "Spec":
        return Spec(tuple(tensor.shape), tensor.dtype, tensor.device.type, tensor.requires_grad)


@functools.cache
def local_device(kind: str) -> torch.device:
    return torch.empty(0, device=kind).device


class Placeholder:
    """This is the base of all placeholders. `origin` is a weight's name, or an activation's key on the tape."""

    origin: Any
    has_source = False  # whether this rank can make the values by itself

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == torch_functions.GET_GRAD:
            warn_of_missing_gradient(args[0], sys._getframe(1))
        if function not in torch_functions.BOOKKEEPING:
            return cls.needing_values(function, args, kwargs or {})
        with torch_internals.no_subclass_overrides():
            return function(*args, **kwargs or {})

    @classmethod
    def needing_values(cls, function: Any, args: Any, kwargs: Any) -> Any:
        refuse(next(tensor.origin for tensor in tensors_in(*args, kwargs) if isinstance(tensor, Placeholder)))

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), type(self)(Spec.of(self), self.origin))

    def __repr__(self) -> str:
        return f"<placeholder for {describe_origin(self.origin)}, {Spec.of(self).shape}>"  # type: ignore[arg-type]


class PlaceholderTensor(Placeholder, Tensor):  # type: ignore[misc]
    """Stands for a value that an earlier chunk did not send. Reading it is an error."""

    def __new__(cls, spec: Spec, origin: Any) -> "PlaceholderTensor":
        placeholder = torch_internals.make_wrapper_subclass(
            cls, spec.shape, dtype=spec.dtype, device=local_device(spec.device), requires_grad=spec.requires_grad
        )
        placeholder.origin = origin
        return placeholder

    def __init__(self, spec: Spec, origin: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return Placeholder.needing_values(function, args, kwargs)


def is_remote(tensor: Tensor) -> bool:
    """Return whether only another rank has the tensor's values."""
    return isinstance(tensor, Placeholder) and not tensor.has_source


def was_gradient_read(weight: Tensor) -> bool:
    """Return whether the user's code has asked for the weight's gradient while another stage held it."""
    return _gradient_was_read.get(id(weight)) is weight


def warn_of_missing_gradient(weight: Tensor, reader: FrameType) -> None:
    if is_users_own(reader):
        _gradient_was_read[id(weight)] = weight
        warnings.warn(
            "This reads the gradient of a parameter that another stage holds, and finds None. A norm or another "
            "total over the model covers only this stage's share. Use `trainer.strategy.gradient_norm()`.",
            stacklevel=3,
        )


def describe_origin(origin: Any) -> str:
    if isinstance(origin, str):
        return f"`{origin}`"
    (_, site, _), _ = origin
    return f"the result of {site}"


def refuse(origin: Any) -> NoReturn:
    advice = (
        "Other stages' weights can be read in the steps, and in the hooks around a batch, an epoch or a run. A copy "
        "that a hook took of them has no values."
        if isinstance(origin, str)
        else "Choose `PPAlignStrategy(cuts=[...])` so that the two fall in one chunk. If the tensor shares memory with "
        "one that is changed in place, `.clone()` it first."
    )
    raise UnplannedError(f"{call_site()} reads {describe_origin(origin)}, whose values are on another stage. {advice}")
