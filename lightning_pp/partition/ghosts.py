"""Tensors with a shape, dtype and device, whose values live on another rank. Reading one is an error."""

import functools
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from lightning_pp import torch_private
from lightning_pp.errors import UnplannedError
from lightning_pp.partition.sites import call_site, is_users_own
from lightning_pp.partition.trees import tensors_in


def _getters(names: str) -> set[Any]:
    return {getattr(Tensor, name).__get__ for name in names.split()}


def _methods(names: str) -> set[Any]:
    return {getattr(owner, name) for name in names.split() for owner in (Tensor, torch) if hasattr(owner, name)}


# Questions that a ghost can answer.
METADATA = frozenset(
    _getters("shape dtype device ndim layout requires_grad is_cpu is_cuda is_meta is_mps is_xpu is_nested is_sparse")
    | _getters("is_quantized itemsize nbytes")
    | _methods("size dim ndimension numel nelement __len__ element_size is_floating_point is_complex get_device")
)
FREEZING = frozenset({Tensor.requires_grad_, Tensor.requires_grad.__set__})  # type: ignore[attr-defined]
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
(_GET_GRAD,) = _getters("grad")
_BOOKKEEPING = (
    METADATA
    | FREEZING
    | _getters("grad grad_fn is_leaf retains_grad")
    | _methods("register_hook register_post_accumulate_grad_hook is_inference")
    | torch_private.TENSOR_BOOKKEEPING
    | {Tensor.grad.__set__}  # type: ignore[union-attr]
)
_COPIES = _getters("data") | _methods("detach clone __deepcopy__")
_AUGMENTED = re.compile("__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift)__")


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: str  # the type alone: each rank has its own index
    requires_grad: bool

    @staticmethod
    def of(tensor: Tensor) -> "Spec":
        return Spec(tuple(tensor.shape), tensor.dtype, tensor.device.type, tensor.requires_grad)


def writes_first_argument(function: Callable[..., Any]) -> bool:
    name = getattr(function, "__name__", "")
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or bool(_AUGMENTED.fullmatch(name)) or name == "__setitem__" or function == SET_DATA


@functools.cache
def local_device(kind: str) -> torch.device:
    return torch.empty(0, device=kind).device


class Absent:
    """What ghosts have in common. `origin` is a parameter's or buffer's name, or an activation's key on the tape."""

    origin: Any

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function == _GET_GRAD and is_users_own(sys._getframe(1)):
            warnings.warn(
                "This reads the gradient of a parameter that another stage holds, and finds None. A norm or another "
                "total over the model covers only this stage's share. Use `trainer.strategy.gradient_norm()`.",
                stacklevel=2,
            )
        if function in _BOOKKEEPING:
            with torch_private.no_subclass_overrides():
                return function(*args, **kwargs)
        first = args[0] if args else None
        if isinstance(first, Absent) and isinstance(first.origin, str):
            # A hook that copies or edits weights runs on every stage, and the holder's run is the one that counts.
            if function in _COPIES:
                return Ghost(Spec.of(args[0])._replace(requires_grad=False), first.origin)
            if writes_first_argument(function) or function is Tensor.cpu or _moves_nowhere(function, args, kwargs):
                return first
        _refuse_first(args, kwargs)

    def __repr__(self) -> str:
        return f"<ghost of {describe(self.origin)}, {Spec.of(self).shape}>"  # type: ignore[arg-type]


class Ghost(Absent, Tensor):  # type: ignore[misc]
    """Stands for a value that an earlier chunk computed and did not send."""

    def __new__(cls, spec: Spec, origin: Any) -> "Ghost":
        ghost = torch_private.make_wrapper_subclass(
            cls, spec.shape, dtype=spec.dtype, device=local_device(spec.device), requires_grad=spec.requires_grad
        )
        ghost.origin = origin
        return ghost

    def __init__(self, spec: Spec, origin: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        _refuse_first(args, kwargs)


def vacate(tensor: Tensor, name: str, device: torch.device) -> None:
    """Turn a parameter or buffer into a ghost. It stays the same object, so modules and optimizers keep it."""
    if not isinstance(tensor, Absent):
        # Compiled extensions go round __torch_function__. They must not find zeros.
        filler = torch.nan if tensor.is_floating_point() else -1
        tensor.grad = None
        tensor.data = torch.tensor(filler, device=device).to(tensor.dtype).expand(tensor.shape)
        tensor.__class__ = _ghost_class(type(tensor))
        tensor.origin = name  # type: ignore[attr-defined]


def fill(tensor: Tensor, data: Tensor) -> None:
    """Give a parameter or buffer its values, whether or not it was a ghost."""
    if isinstance(tensor, Absent):
        del tensor.origin
        tensor.__class__ = type(tensor).__bases__[1]
    tensor.data = data


def describe(origin: Any) -> str:
    if isinstance(origin, str):
        return f"`{origin}`"
    (_, site, _), _ = origin
    return f"the result of {site}"


def refuse(origin: Any) -> NoReturn:
    advice = (
        "While the Trainer runs, only the steps can use the whole model. Move this code into a step, or run it after "
        "the Trainer has returned."
        if isinstance(origin, str)
        else "Choose `PPAlignStrategy(cuts=[...])` so that the two fall in one chunk. If the tensor shares memory with "
        "one that is changed in place, `.clone()` it first."
    )
    raise UnplannedError(f"{call_site()} reads {describe(origin)}, whose values are on another stage. {advice}")


def _refuse_first(args: Any, kwargs: Any) -> NoReturn:
    tensors: list[Any] = tensors_in((args, kwargs), [])
    refuse(next(tensor.origin for tensor in tensors if isinstance(tensor, Absent)))


@functools.cache
def _ghost_class(real: type) -> type:
    return type(f"Ghost{real.__name__}", (Absent, real), {})


def _moves_nowhere(function: Any, args: Any, kwargs: Any) -> bool:
    if function is not Tensor.to:
        return False
    stand_in = torch.empty((), dtype=args[0].dtype, device=args[0].device)
    return not tensors_in(args[1:], []) and stand_in.to(*args[1:], **kwargs) is stand_in
