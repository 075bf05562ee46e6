"""The tape records the calls that earlier chunks made for a micro-batch, so that later chunks can replay them."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_pp.errors import CutError
from lightning_pp.placeholders.tensors import Spec
from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.labels import Label
from lightning_pp.utilities.pickling import put_together, take_apart

# A call is known by the layer call before it, its site, and how often that site has come up since. A position on the
# tape would shift whenever a branch changed.
CallKey = tuple[Any, str, int]
# The n-th tensor that a call returned or, if n is negative, a tensor from outside that it took in.
ValueKey = tuple[CallKey, int]


# Python turns `a < b` into `b > a` if only `b` is a placeholder, so these must have one name.
_COMPARISONS = frozenset(("lt", "gt", "le", "ge", "__lt__", "__gt__", "__le__", "__ge__"))


class CallKeys:
    """This class assigns keys to the calls of one run of a step."""

    def __init__(self) -> None:
        self._anchor: Any = None
        self._layer_calls: Counter[str] = Counter()
        self._site_calls: dict[str, int] = {}

    def of_layer(self, path: str) -> CallKey:
        self._layer_calls[path] += 1
        self._anchor, self._site_calls = (path, self._layer_calls[path]), {}
        return self._anchor, f"`{path}`", 0

    def of_op(self, function: Any) -> CallKey:
        name = getattr(function, "__name__", "a call")
        name = function.__self__.__name__ if name in ("__get__", "__set__") else name
        return self.named("a comparison" if name in _COMPARISONS else name)

    def named(self, name: str) -> CallKey:
        site = f"{name} at {call_site()}"
        count = self._site_calls[site] = self._site_calls.get(site, -1) + 1
        return self._anchor, site, count


class Made(NamedTuple):
    """The call made a new tensor. Tensors that share memory have one `family`: the key of the first of them."""

    spec: Spec
    family: ValueKey
    strides: tuple[int, ...] | None = None  # unless it is contiguous


class Known(NamedTuple):
    """The call returned something that the replaying pass already has."""

    among: str  # "inputs", "arguments", "values" or "modules"
    address: Any


class Entry(NamedTuple):
    key: CallKey
    numbers: tuple[Any, ...]  # the call's plain numeric arguments, on which all passes must agree
    labels: tuple[Label, ...]  # likewise for its tensors, its strings and what its containers hold
    skeleton: bytes | str | None  # the pickled result, or why there is none; None for a lone tensor
    parts: tuple[Made | Known, ...]
    adopted: tuple[int, ...]  # inputs from outside the tape that the call wrote to or made a view of
    reshaped: tuple[tuple[int, Spec], ...]  # inputs whose shape or `requires_grad` it changed

    def result(self, made: Mapping[int, Tensor], **among: Any) -> Any:
        """Rebuild the result from the tensors `made`, by position, and from what the pass has `among` its own."""
        if isinstance(self.skeleton, str):
            raise CutError(
                f"{self.key[1]} returns {self.skeleton}, so later chunks cannot have it. Return tensors and plain "
                "containers, or choose `PPAlignStrategy(cuts=[...])` so that the last chunk makes this call."
            )
        parts = [
            among[part.among][part.address] if isinstance(part, Known) and at not in made else made[at]
            for at, part in enumerate(self.parts)
        ]
        return parts[0] if self.skeleton is None else put_together(self.skeleton, parts)


class Tape(NamedTuple):
    entries: tuple[Entry, ...] = ()
    writers: tuple[tuple[ValueKey, int], ...] = ()  # family -> the last chunk that changed it in place
    next_chunk: int = 0
    resume_at: CallKey | None = None  # the call with which that chunk begins; None at the step's start and end


def split_result(result: Any, arguments: list[Any]) -> tuple[bytes | None, list[Any]]:
    """Split a call's result into a pickled skeleton and the tensors, modules and passed-in objects that it holds."""
    if isinstance(result, Tensor):
        return None, [result]
    passed = {id(argument) for argument in arguments if hasattr(argument, "__dict__") and not callable(argument)}
    return take_apart(result, lambda part: isinstance(part, (Tensor, nn.Module)) or id(part) in passed)
