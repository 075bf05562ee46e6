"""Describe a weight term: a number that the step computes from one parameter alone, such as `p.pow(2).sum()`.

A term is plain data, so that any stage can compute it, and can recognise the step's own calls as that term.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pp.placeholders.tensors import Spec

# These functions have no effect but their result, and draw no random numbers.
_PURE = (
    "abs absolute __abs__ neg __neg__ square pow __pow__ sqrt exp log log1p relu clamp clamp_min tanh sigmoid "
    "add __add__ __radd__ sub __sub__ __rsub__ mul __mul__ __rmul__ div __truediv__ dot mm matmul __matmul__ "
    "float double detach view reshape flatten ravel t "
    "sum mean norm vector_norm matrix_norm amax var std"
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    f"{owner.__name__}.{name}": getattr(owner, name)
    for owner in (Tensor, torch, torch.linalg)
    for name in _PURE.split()
    if callable(getattr(owner, name, None))
} | {name: getattr(Tensor, name).__get__ for name in ("T", "data")}
_NAMES = {function: name for name, function in _FUNCTIONS.items()}
_CONSTANTS = (int, float, bool, str, type(None), torch.dtype)
_MOST_TERMS = 4  # of one parameter. More come from a constant that keeps changing.


class Weight(NamedTuple):
    name: str


class Constant(NamedTuple):
    value: Any
    types: str  # 2 equals 2.0, but may give another type of result


class Term(NamedTuple):
    """A call whose tensors are one parameter, or the results of other such calls on it."""

    weight: str
    function: str
    args: tuple["Part", ...]
    kwargs: tuple[tuple[str, "Part"], ...]
    setting: tuple[Any, ...]  # what else decides the result: see `setting_of`

    def calls(self) -> Iterator["Term"]:
        """Yield the calls that make up the term, each after those that it needs."""
        for part in (*self.args, *(part for _, part in self.kwargs)):
            yield from part.calls() if isinstance(part, Term) else ()
        yield self

    def compute(self, parameter: Tensor) -> Tensor:
        results: dict[Any, Any] = {Weight(self.weight): parameter}

        def value(part: Part) -> Any:
            return part.value if isinstance(part, Constant) else results[part]

        for call in dict.fromkeys(self.calls()):
            results[call] = _FUNCTIONS[call.function](*map(value, call.args), **{k: value(v) for k, v in call.kwargs})
        return results[self]


Part = Weight | Constant | Term
# By parameter: the calls of its terms, with their results. One that is listed with none is computed where it is read.
Terms = Mapping[str, Mapping[Term, Spec]]


def setting_of(parameter: Tensor) -> tuple[Any, ...]:
    device = parameter.device.type
    narrow = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return torch.is_grad_enabled(), parameter.dtype, narrow


def is_whole_term(result: Spec) -> bool:
    return not result.shape


def describe(
    function: Any, args: Any, kwargs: Any, parameter: Tensor, name: str, part_of: Callable[[Any], Part | None]
) -> Term | None:
    """Return the call as a term of the named parameter, or None. `part_of` identifies the tensors that belong to it."""
    parts = [part_of(each) if isinstance(each, Tensor) else _constant(each) for each in (*args, *kwargs.values())]
    known = [part for part in parts if part is not None]
    if function not in _NAMES or len(known) < len(parts):
        return None
    named = tuple(zip(kwargs, known[len(args) :], strict=True))
    return Term(name, _NAMES[function], tuple(known[: len(args)]), named, setting_of(parameter))


def combined(known: Terms, found: Terms) -> Terms:
    """Return the terms of both. Once either has ruled out a parameter's terms, they stay out."""
    terms = {**known, **found}
    for name in known.keys() & found.keys():
        both = {**known[name], **found[name]}
        is_kept = known[name] and found[name] and sum(map(is_whole_term, both.values())) <= _MOST_TERMS
        terms[name] = both if is_kept else {}
    # A parameter that has never had a term needs no entry, which would only make equal routes differ.
    return {name: calls for name, calls in terms.items() if calls or name in known}


def has_any(terms: Terms | None) -> bool:
    return any((terms or {}).values())


def ruled_out(terms: Terms | None) -> Terms:
    return {name: {} for name in terms or ()}


def _constant(value: Any) -> Constant | None:
    items = value if type(value) is tuple else [value]
    is_plain = all(type(item) in _CONSTANTS and item == item for item in items)  # NaN differs from itself
    return Constant(value, " ".join(type(item).__name__ for item in items)) if is_plain else None
