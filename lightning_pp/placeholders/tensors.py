"""A placeholder is a tensor with a shape, dtype and device, whose values are elsewhere.

Each rank runs the user's code on the whole module but stores only a part, so the other tensors must look real and never
be read as zeros. Most have their values on another rank, and reading one is an error unless they can be fetched. A
*lazy* one has a source on this rank, a file or a deferred initialisation, and is materialized when it is used.
"""

import functools
import sys
import warnings
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from lightning_pp._compat import torch_internals
from lightning_pp.errors import UnplannedError
from lightning_pp.placeholders.sources import InFile, Source
from lightning_pp.utilities import torch_functions
from lightning_pp.utilities.call_sites import call_site, is_users_own
from lightning_pp.utilities.trees import tensors_in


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
    # If set, this is called to fetch placeholder weights that are about to be read. It returns whether it did.
    fetcher: ClassVar[Callable[[list[Tensor]], bool] | None] = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function == torch_functions.GET_GRAD:
            warn_of_missing_gradient(sys._getframe(1))
        if function in torch_functions.BOOKKEEPING:
            with torch_internals.no_subclass_overrides():
                return function(*args, **kwargs)
        first: Any = args[0] if args else None
        if isinstance(first, Placeholder) and isinstance(first.origin, str):
            answer = _without_values(function, first, args, kwargs)
            if answer is not None:
                return answer
        weights = [weight_of(tensor) for tensor in tensors_in((args, kwargs), []) if isinstance(tensor, Placeholder)]
        if not all(weight is not None for weight in weights) or not _bring(weights):
            _refuse_first(args, kwargs)
        args, kwargs = torch_internals.tree_map_only(
            PlaceholderTensor, lambda alias: alias.alias_of.detach(), (args, kwargs)
        )
        return function(*args, **kwargs)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        twin: Tensor = PlaceholderTensor(Spec.of(self), self.origin)
        if isinstance(self, nn.Parameter):
            twin = nn.Parameter(torch.empty((), dtype=self.dtype).expand(self.shape), self.requires_grad)
            make_placeholder(twin, self.origin, self.device)  # type: ignore[attr-defined]
        weight = weight_of(self)
        if weight is not None and source_of(weight) and isinstance(self, nn.Parameter):
            vars(twin).update(vars(self))
        elif weight is not None and (source_of(weight) or not isinstance(weight, Placeholder)):
            twin = self.clone()
        return memo.setdefault(id(self), twin)

    def __repr__(self) -> str:
        return f"<placeholder for {describe(self.origin)}, {Spec.of(self).shape}>"  # type: ignore[arg-type]


class PlaceholderTensor(Placeholder, Tensor):  # type: ignore[misc]
    """Stands for a value that an earlier chunk did not send, or for a copy or alias of a placeholder weight."""

    alias_of: Any = None

    def __new__(cls, spec: Spec, origin: Any) -> "PlaceholderTensor":
        placeholder = torch_internals.make_wrapper_subclass(
            cls, spec.shape, dtype=spec.dtype, device=local_device(spec.device), requires_grad=spec.requires_grad
        )
        placeholder.origin = origin
        return placeholder

    def __init__(self, spec: Spec, origin: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        _refuse_first(args, kwargs)


_aliases: weakref.WeakValueDictionary[int, PlaceholderTensor] = weakref.WeakValueDictionary()  # by id


def make_placeholder(tensor: Tensor, name: str, device: torch.device) -> None:
    """Turn a parameter or buffer into a placeholder. It stays the same object, so modules and optimizers keep it."""
    if isinstance(tensor, Placeholder):
        if not source_of(tensor) and tensor.device == device:
            return
        _make_real(tensor)
    tensor.grad = None
    _set_data(tensor, _filler(tensor, device))
    tensor.__class__ = _placeholder_class(type(tensor))
    tensor.origin = name  # type: ignore[attr-defined]


def fill(tensor: Tensor, data: Tensor) -> None:
    """Give a parameter or buffer its values, whether or not it was a placeholder."""
    if isinstance(tensor, Placeholder):
        _make_real(tensor)
    _set_data(tensor, data)


def _set_data(tensor: Tensor, data: Tensor) -> None:
    with torch_internals.no_overrides():  # this must not count as an edit by the user
        tensor.data = data


def _make_real(placeholder: Any) -> None:
    del placeholder.origin
    vars(placeholder).pop("source", None)
    placeholder.__class__ = type(placeholder).__bases__[1]


def make_lazy(tensor: Tensor, source: Source, device: torch.device, name: str = "a weight") -> None:
    make_placeholder(tensor, name, device)
    vars(tensor)["source"] = source


def lazy_tensor(shape: torch.Size, dtype: torch.dtype, source: Source, name: str = "a weight") -> Tensor:
    tensor = torch.empty((), dtype=dtype, device="cpu").expand(shape)
    make_lazy(tensor, source, tensor.device, name)
    return tensor


def source_of(tensor: Tensor) -> Source | None:
    return vars(tensor).get("source") if isinstance(tensor, Placeholder) else None


def values_of(tensor: Tensor) -> Tensor:
    """Return the tensor's values. A lazy tensor stays lazy."""
    source = source_of(tensor)
    return source().to(tensor.dtype) if source else tensor.detach()


def materialize(tensor: Tensor) -> None:
    if source_of(tensor):
        with torch.inference_mode(False):
            fill(tensor, values_of(tensor).to(tensor.device))


def warn_of_missing_gradient(reader: FrameType) -> None:
    if is_users_own(reader):
        warnings.warn(
            "This reads the gradient of a parameter that another stage holds, and finds None. A norm or another "
            "total over the model covers only this stage's share. Use `trainer.strategy.gradient_norm()`.",
            stacklevel=3,
        )


def describe(origin: Any) -> str:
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
    raise UnplannedError(f"{call_site()} reads {describe(origin)}, whose values are on another stage. {advice}")


def weight_of(placeholder: Any) -> Any:
    """Return the parameter or buffer whose values the placeholder stands for, or None."""
    return placeholder.alias_of if isinstance(placeholder, PlaceholderTensor) else placeholder


def aliases_of(weight: Tensor) -> list[PlaceholderTensor]:
    """Return the weight's live aliases. They stand for its present memory, not for what `.data` is set to later."""
    return [alias for alias in _aliases.values() if alias.alias_of is weight]


def _bring(weights: list[Tensor]) -> bool:
    absent = [weight for weight in weights if isinstance(weight, Placeholder)]
    if absent and Placeholder.fetcher is not None and Placeholder.fetcher(weights):
        return True
    for weight in absent:
        materialize(weight)
    return not any(isinstance(weight, Placeholder) for weight in weights)


def _without_values(function: Any, placeholder: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Return the result of a call on a placeholder weight, or None if the call needs the weight's values."""
    weight, spec = weight_of(placeholder), Spec.of(placeholder)._replace(requires_grad=False)
    # Nothing would tell us of `other.data = lazy.data`, so reading `.data` materializes a lazy tensor.
    if function in torch_functions.ALIASES and not (function == torch_functions.GET_DATA and source_of(placeholder)):
        return _alias(placeholder, weight)
    if function == torch_functions.SET_DATA and args[1] is not placeholder:
        for alias in aliases_of(placeholder):
            alias.alias_of = None
    if function in torch_functions.LOOKALIKES:
        return function(
            torch.empty((), dtype=placeholder.dtype, device=placeholder.device).expand(placeholder.shape),
            *args[1:],
            **kwargs,
        )
    if _moves_nowhere(function, args, kwargs) or (function == torch_functions.SET_DATA and args[1] is placeholder):
        return placeholder
    if weight is not None and source_of(weight):
        if function is not Tensor.copy_ or args[1].shape != placeholder.shape:
            return None
        if source := source_of(args[1]) or InFile.of(args[1]):
            vars(weight)["source"] = source
        else:
            fill(
                weight,
                torch.empty(placeholder.shape, dtype=placeholder.dtype, device=placeholder.device).copy_(
                    args[1].detach()
                ),
            )
        return placeholder
    if weight is not None and not isinstance(weight, Placeholder):
        return None
    # A hook that copies or edits weights runs on every stage, but only counts on the stage that holds them.
    if function in torch_functions.DRAWS:
        # The generator must advance as on the stage that holds the weight, or tied copies would get different values.
        function(
            torch.empty(placeholder.shape, dtype=placeholder.dtype, device=placeholder.device), *args[1:], **kwargs
        )
    if function in torch_functions.COPIES:
        return PlaceholderTensor(spec, placeholder.origin)
    return placeholder if torch_functions.writes_first_argument(function) or function is Tensor.cpu else None


def _alias(placeholder: Any, weight: Any) -> PlaceholderTensor:
    """Make an alias that has memory of its own, since `other.data = alias` takes the memory without telling us."""
    alias = torch_internals.make_subclass(PlaceholderTensor, _filler(placeholder, placeholder.device))
    alias.origin, alias.alias_of = placeholder.origin, weight
    _aliases[id(alias)] = alias
    return alias


def _filler(like: Tensor, device: torch.device) -> Tensor:
    """Expand one NaN or -1. Compiled extensions bypass `__torch_function__`, and must not read plausible zeros."""
    return torch.tensor(torch.nan if like.is_floating_point() else -1, device=device).to(like.dtype).expand(like.shape)


def _refuse_first(args: Any, kwargs: Any) -> NoReturn:
    tensors: list[Any] = tensors_in((args, kwargs), [])
    refuse(next(tensor.origin for tensor in tensors if isinstance(tensor, Placeholder)))


@functools.cache
def _placeholder_class(real: type) -> type:
    return type(f"Placeholder{real.__name__}", (Placeholder, real), {})


def _moves_nowhere(function: Any, args: Any, kwargs: Any) -> bool:
    if function is Tensor.cpu:
        return args[0].is_cpu
    if function is not Tensor.to or kwargs.get("memory_format") not in (None, torch.preserve_format):
        return False
    stand_in = torch.empty((), dtype=args[0].dtype, device=args[0].device)
    return not tensors_in(args[1:], []) and stand_in.to(*args[1:], **kwargs) is stand_in
