"""Find the totals that a layer compares with something, and on which its output then depends.

An expert's capacity, or a limit that follows the batch's mean, changes nothing until a batch exceeds it. The layer's
results on a batch and on its parts agree until then, but the number of elements that it has summed up does not.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pp._compat.torch_internals import storage_of
from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.trees import tensors_in


def _operators(names: str) -> set[Any]:
    every = (name + ending for name in names.split() for ending in ("", "_"))
    return {getattr(torch.ops.aten, name) for name in every if hasattr(torch.ops.aten, name)}


_REDUCING = _operators(
    "sum nansum mean prod max min amax amin aminmax median nanmedian kthvalue std var std_mean var_mean "
    "linalg_vector_norm logsumexp count_nonzero bincount histc"
)
_SCANNING = _operators("cumsum cumprod cummax cummin logcumsumexp")
_RANKING = _operators("sort topk")
_COMPARING = _operators("lt le gt ge eq ne clamp clamp_min clamp_max minimum maximum relu hardtanh threshold sign")
_COPYING = _operators("copy")


class Total(NamedTuple):
    site: str
    elements: int  # how many go into each of its values
    is_compared: bool = False


class Thresholds:
    """This follows the operators of one call of a layer."""

    def __init__(self) -> None:
        self._totals: dict[int, frozenset[Total]] = {}  # by storage: those on which a tensor depends
        self._latest: int | None = None  # the storage of the latest reduction's result

    def behind(self, outputs: Iterable[Tensor]) -> set[Total]:
        return {total for total in self._of(outputs) if total.is_compared}

    def note(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        kind, inputs, outputs = getattr(op, "overloadpacket", op), tensors_in(*args, kwargs), tensors_in(result)
        # As an index or an offset, a total only says where a sample's values are.
        takes_all = torch.Tag.pointwise in getattr(op, "tags", ()) or kind in _COMPARING or kind in _COPYING
        totals = self._of(inputs if takes_all else tensors_in(args[:1])) | self.behind(inputs)
        if kind in _COMPARING and not self._asks_for_any(args):
            totals = {total._replace(is_compared=True) for total in totals}
        if self._latest in {storage_of(output) for output in outputs} and not getattr(op, "is_view", False):
            self._latest = None  # it has been changed in place, or freed and its number given to another tensor
        if outputs and (elements := _elements(kind, args, kwargs, outputs[0])):
            totals.add(Total(call_site(), elements))
            self._latest = storage_of(outputs[0]) if kind in _REDUCING else None
        self._totals.update(dict.fromkeys(map(storage_of, outputs), frozenset(totals)))

    def _of(self, tensors: Iterable[Tensor]) -> set[Total]:
        return {total for tensor in tensors for total in self._totals.get(storage_of(tensor), ())}

    def _asks_for_any(self, args: Any) -> bool:
        """`counts > 0` is how a layer skips the experts that have no tokens."""
        return len(args) == 2 and type(args[1]) is int and args[1] == 0 and storage_of(args[0]) == self._latest


def _elements(kind: Any, args: Any, kwargs: Any, output: Tensor) -> int:
    """Return how many elements an operator gathers into each value of its result, or 0 if it gathers none."""
    if kind not in _REDUCING and kind not in _SCANNING and kind not in _RANKING:
        return 0
    if args[0].is_nested or not args[0].ndim:
        return 0
    if kind in _REDUCING:
        is_histogram = kind in (torch.ops.aten.bincount, torch.ops.aten.histc)
        return int(args[0].numel() // (1 if is_histogram else max(1, output.numel())))
    if kind in _RANKING and not output.is_floating_point():  # this is how tokens are grouped by expert
        return 0
    position = 2 if kind is torch.ops.aten.topk else 1
    return int(args[0].shape[args[position] if len(args) > position else kwargs.get("dim", -1)])
