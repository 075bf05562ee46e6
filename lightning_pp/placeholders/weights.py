"""Turn a parameter or buffer that another stage holds into a placeholder, and back.

Hooks run on every stage, and copy, edit and read all the weights. A copy or an edit counts only on the stage that holds
the weight, so here it does nothing. A read fetches the values where that is allowed, and is an error elsewhere.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pp._compat import torch_internals
from lightning_pp.placeholders.tensors import Placeholder, PlaceholderTensor, Spec, is_remote
from lightning_pp.utilities import torch_functions
from lightning_pp.utilities.trees import tensors_in

_fetchers: list[Callable[[list[Tensor]], bool]] = []


class WeightPlaceholder(Placeholder):
    """This mixin is put before the weight's own class. The weight stays the same object, so optimizers keep it."""

    @classmethod
    def needing_values(cls, function: Any, args: Any, kwargs: Any) -> Any:
        answer = _without_values(function, args, kwargs) if args and isinstance(args[0], WeightPlaceholder) else None
        return with_values(function, args, kwargs) if answer is None else answer

    def answer_for(self: Any, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        """Return the result of a call on this weight or on an alias of it, or None if the call needs the values."""
        if function in torch_functions.DRAWS:
            # The generator must advance as on the stage that holds the weight, or tied copies would come to differ.
            function(torch.empty(self.shape, dtype=self.dtype, device=self.device), *args[1:], **kwargs)
        if function in torch_functions.COPIES:
            return _noted(WeightAlias(Spec.of(self)._replace(requires_grad=False), self.origin))
        return args[0] if torch_functions.writes_first_argument(function) or function is Tensor.cpu else None

    def materialize(self) -> None:
        """Get the values for good, if this rank has a source for them."""

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        if isinstance(self, nn.Parameter):
            twin: Any = nn.Parameter(_filler(self, self.device), self.requires_grad)
            twin.__class__ = type(self)
            vars(twin).update(vars(self))
        else:
            has_values = (weight := weight_of(self)) is not None and not is_remote(weight)
            twin = self.clone() if has_values else WeightAlias(Spec.of(self), self.origin)
        return memo.setdefault(id(self), _noted(twin))


class WeightAlias(WeightPlaceholder, PlaceholderTensor):  # type: ignore[misc]
    """Stands for the `.data` or `.detach()` of the placeholder `alias_of` or, without one, for a copy."""

    alias_of: Any = None


_aliases: weakref.WeakValueDictionary[int, WeightAlias] = weakref.WeakValueDictionary()  # by id
_copies: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def make_placeholder(tensor: Tensor, name: str, device: torch.device, kind: type = WeightPlaceholder) -> None:
    if kind is not WeightPlaceholder or not is_remote(tensor) or tensor.device != device:
        tensor.grad = None
        fill(tensor, _filler(tensor, device))
        tensor.__class__ = _mixed(kind, type(tensor))
        vars(tensor)["origin"] = name


def fill(tensor: Tensor, data: Tensor) -> None:
    """Give a parameter or buffer its values, whether or not it was a placeholder."""
    if isinstance(tensor, Placeholder):
        del tensor.origin
        vars(tensor).pop("source", None)
        tensor.__class__ = Tensor if isinstance(tensor, PlaceholderTensor) else type(tensor).__bases__[1]
    with torch_internals.no_overrides():  # this must not count as an edit by the user
        tensor.data = data


@contextlib.contextmanager
def fetched_by(fetch: Callable[[list[Tensor]], bool]) -> Iterator[None]:
    """Within the block, call `fetch` with the weights that are about to be read. It returns whether it got them."""
    _fetchers.append(fetch)
    try:
        yield
    finally:
        _fetchers.pop()


def weight_of(tensor: Any) -> Any:
    """Return the parameter or buffer whose values the tensor stands for, or None."""
    return vars(tensor).get("alias_of") if isinstance(tensor, PlaceholderTensor) else tensor


def aliases_of(weight: Tensor) -> list[WeightAlias]:
    """Return the weight's live aliases. They stand for its present memory, not for what `.data` is set to later."""
    return [alias for alias in _aliases.values() if alias.alias_of is weight]


def live_stand_ins() -> list[Tensor]:
    """Return the live aliases and copies of placeholder weights. Only the weights' holders have their values."""
    return [tensor for tensor in (*_aliases.values(), *_copies.values()) if is_remote(tensor)]


def _noted(copy: Tensor) -> Tensor:
    _copies[id(copy)] = copy
    return copy


def with_values(function: Any, args: Any, kwargs: Any) -> Any:
    """Fetch or materialize the weights among the arguments, and make the call."""
    weights = [weight_of(tensor) for tensor in tensors_in(*args, kwargs) if isinstance(tensor, Placeholder)]
    missing = {id(weight): weight for weight in weights if isinstance(weight, WeightPlaceholder)}
    are_known = all(weight is not None for weight in weights)
    if are_known and missing and not (_fetchers and _fetchers[-1](weights)):
        for weight in missing.values():
            weight.materialize()
    if not are_known or any(isinstance(weight, Placeholder) for weight in weights):
        Placeholder.needing_values(function, args, kwargs)
    args, kwargs = torch_internals.tree_map_only(WeightAlias, lambda alias: alias.alias_of.detach(), (args, kwargs))
    return function(*args, **kwargs)


def _without_values(function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Return the result of a call on a placeholder weight, or None if the call needs the weight's values."""
    placeholder, weight = args[0], weight_of(args[0])
    if function in torch_functions.ALIASES:
        # It needs memory of its own, since `other.data = alias` takes the memory without telling us.
        alias = torch_internals.make_subclass(WeightAlias, _filler(placeholder, placeholder.device))
        alias.origin, alias.alias_of, _aliases[id(alias)] = placeholder.origin, weight, alias
        return alias
    if function == torch_functions.SET_DATA and args[1] is not placeholder:
        for alias in aliases_of(placeholder):
            alias.alias_of = None
    if function in torch_functions.LOOKALIKES:
        return function(_filler(placeholder, placeholder.device), *args[1:], **kwargs)
    if _moves_nowhere(function, args, kwargs) or (function == torch_functions.SET_DATA and args[1] is placeholder):
        return placeholder
    owner = placeholder if weight is None else weight
    return owner.answer_for(function, args, kwargs) if isinstance(owner, WeightPlaceholder) else None


def _filler(like: Tensor, device: torch.device) -> Tensor:
    """Expand one NaN or -1. Compiled extensions bypass `__torch_function__`, and must not read plausible zeros."""
    return torch.tensor(torch.nan if like.is_floating_point() else -1, device=device).to(like.dtype).expand(like.shape)


@functools.cache
def _mixed(kind: type, real: type) -> type:
    return type(f"Placeholder{real.__name__}", (kind, real), {})


def _moves_nowhere(function: Any, args: Any, kwargs: Any) -> bool:
    if function is Tensor.cpu:
        return args[0].is_cpu
    if function not in torch_functions.CASTS or kwargs.get("memory_format") not in (None, torch.preserve_format):
        return False
    stand_in = torch.empty((), dtype=args[0].dtype, device=args[0].device)
    return not tensors_in(args[1:]) and function(stand_in, *args[1:], **kwargs) is stand_in
