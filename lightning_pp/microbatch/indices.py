"""Tell an index that only follows the batch's layout from one that holds something of other samples.

`arange(len(x))` and `mask.nonzero()` differ between a batch and its parts, yet they pick each sample's own rows, and do
so in every batch. A mask such as `x < x.mean() + 5`, or an expert's `cumsum(0) <= capacity`, may pick the same rows in
the batch that is checked, and others in the next. Comparing results cannot tell the two apart, but their origin can.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from lightning_pp.microbatch.tracing import TracedCall
from lightning_pp.replay.joins import Layout
from lightning_pp.replay.tape import CallKey, ValueKey
from lightning_pp.utilities import torch_functions


def takes_indices(call: TracedCall) -> bool:
    return isinstance(call.function, str) or call.function in torch_functions.INDEXING


class Indices:
    def __init__(self, layouts: Mapping[ValueKey, Layout], drawn: Collection[CallKey]) -> None:
        """The caller fills both arguments as it goes through the step's calls."""
        self._layouts, self._drawn = layouts, drawn
        self._counted: set[CallKey] = set()  # calls that depend on sizes, and on no sample's values
        self._blended: set[CallKey] = set()  # calls that may bring one sample's values to another's row

    def holds(self, value: ValueKey, maker: TracedCall) -> bool:
        """Return whether a value that mixes samples, or is a total, is such an index."""
        key, position = value
        if value in self._layouts or key in self._drawn or key in self._blended:
            return False
        return position in maker.outputs and not maker.outputs[position].is_float

    def note(
        self, key: CallKey, call: TracedCall, others: Sequence[TracedCall | None], results: Iterable[Layout | None]
    ) -> None:
        """`results` are the layouts that comparing the call's results with the micro-batches' has suggested."""
        given = {value: self._layouts.get(value) for value in call.sources}
        positions = [maker for (maker, _), layout in given.items() if layout is None]
        has_total = Layout("total") in given.values()
        has_other_floats = any(other and other.floats != call.floats for other in others)
        is_traced = len(given) >= len(call.shapes) and not isinstance(call.function, str)  # no entry of the batch
        if has_total or has_other_floats or self._blended.intersection(positions):
            self._blended.add(key)
        elif is_traced and all(value[0] in self._counted or at == Layout("shared") for value, at in given.items()):
            self._counted.add(key)
        elif any(layout is None or layout.kind == "total" for layout in results):
            finds = call.function in torch_functions.FINDING and len(call.shapes) == 1
            gathers = takes_indices(call) and not (is_traced and len(positions) == len(given))
            if not finds and (not positions or gathers or call.reduction or call.along):
                self._blended.add(key)
