"""Tell an index that only follows the batch's layout from one that holds something of other samples.

`arange(len(x))` and `mask.nonzero()` differ between a batch and its parts, yet they pick each sample's own rows, and do
so in every batch. A mask such as `x < x.mean() + 5`, or an expert's `cumsum(0) <= capacity`, may pick the same rows in
the batch that is checked, and others in the next. Comparing results cannot tell the two apart, but their origin can.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from lightning_pp.microbatch.tracing import TracedCall
from lightning_pp.replay.joins import Layout
from lightning_pp.replay.tape import CallKey, ValueKey
from lightning_pp.utilities import torch_functions


def takes_indices(call: TracedCall) -> bool:
    return isinstance(call.function, str) or call.function in torch_functions.INDEXING


class Indices:
    def __init__(self, layouts: Mapping[ValueKey, Layout], blended: set[CallKey]) -> None:
        """The caller fills `layouts` as it goes through the step's calls, and this fills `blended`."""
        self._layouts, self._blended = layouts, blended
        self._drawn: set[CallKey] = set()  # calls that depend on random numbers, with no layer in between
        self._positions: set[CallKey] = set()  # calls whose results depend on where a sample is in the batch
        self._counted: set[CallKey] = set()  # calls that depend on sizes, and on no sample's values

    def holds(self, value: ValueKey, maker: TracedCall) -> bool:
        """Return whether a value that mixes samples, or is a total, is such an index."""
        key, position = value
        if value in self._layouts or key in self._drawn or key in self._blended:
            return False
        return position in maker.outputs and not maker.outputs[position].is_float

    def note(self, key: CallKey, call: TracedCall, results: Iterable[Layout | None], mixes_unseen: bool) -> None:
        """`results` are the layouts that comparing the call's results with the micro-batches' has suggested."""
        if not isinstance(call.function, str) and (call.is_random or any(s in self._drawn for s, _ in call.sources)):
            self._drawn.add(key)
        given = {value: self._layouts.get(value) for value in call.sources}
        unexplained = {maker for (maker, _), layout in given.items() if layout is None}
        has_positions = bool(unexplained & self._positions)
        differs = any(layout is None or layout.kind == "total" for layout in results)
        is_counted = len(given) >= len(call.shapes) and not isinstance(call.function, str)  # no entry of the batch
        is_counted &= all(value[0] in self._counted or at == Layout("shared") for value, at in given.items())
        self._counted.update([key] if is_counted else [])
        uses_positions = call.function in torch_functions.COMPARING or call.reduction or call.along
        takes_others = Layout("total") in given.values() or unexplained & self._blended
        moves_values = differs and not (is_counted or self._gives_positions(call, has_positions))
        if mixes_unseen or takes_others or moves_values or (has_positions and uses_positions):
            self._blended.add(key)
        elif differs or (has_positions and not takes_indices(call)):
            self._positions.add(key)

    def _gives_positions(self, call: TracedCall, has_positions: bool) -> bool:
        if call.function in (torch.squeeze, Tensor.squeeze):  # a single sample loses a dimension, but no value moves
            return True
        if call.function in torch_functions.FINDING and len(call.shapes) == 1:
            return True
        if call.function in torch_functions.INDEXING:
            return any(maker in self._positions for maker, _ in call.first_sources)
        return has_positions and not isinstance(call.function, str)
