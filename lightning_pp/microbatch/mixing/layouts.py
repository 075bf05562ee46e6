"""Find how each value of a step on the whole batch follows from the same value on the micro-batches.

It may be their rows concatenated, a total that can be reduced again, or shared by all; otherwise it mixes samples.
Values can agree by luck, as when a first batch has no padding or a factor starts at zero. So a call that takes a value
that mixes samples counts as mixing them too, whether or not its own results agree. The exception is
a call that takes an index which holds nothing of other samples.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_pp.microbatch import sketches
from lightning_pp.microbatch.mixing.indices import Indices, takes_indices
from lightning_pp.microbatch.sketches import CANCELLATION
from lightning_pp.microbatch.tracing import Trace, TracedCall
from lightning_pp.replay.joins import Layout
from lightning_pp.replay.tape import CallKey, ValueKey
from lightning_pp.utilities import torch_functions


@dataclass
class Layouts:
    of: dict[ValueKey, Layout] = field(default_factory=dict)  # a value that mixes samples is not listed
    mixing: set[CallKey] = field(default_factory=set)  # the calls with such a value among their results
    blended: set[CallKey] = field(default_factory=set)  # calls that may bring one sample's values to another's row
    partial: set[CallKey] = field(default_factory=set)  # calls that some micro-batches do not make


def find_layouts(
    whole: Trace, parts: Sequence[Trace], samples: Sequence[int], tolerance: float, mixing: Collection[CallKey]
) -> Layouts:
    """`mixing` names calls that are known to mix samples."""
    found = Layouts()
    repeats = [Counter(key[:2] for key in trace.calls) for trace in (whole, *parts)]
    learned: set[CallKey] = set()  # layer calls, and calls that depend on one
    indices = Indices(found.of, found.blended)
    for key, call in whole.calls.items():
        if call.function == "layer" or any(source in learned for source, _ in call.sources):
            learned.add(key)
        others = [part.calls.get(key) for part in parts]
        own = {at: _layout(call, others, at, tolerance) if any(others) else None for at in call.outputs}
        unexplained = [at for at in own if own[at] is None and any(others) and not all(others)]
        for at in unexplained:
            outputs = [other.outputs.get(at) if other else None for other in others]
            own[at] = sketches.some_rows_of(call.outputs[at], outputs, samples, tolerance)
        mixed = [source for source in call.sources if found.of.get(source, Layout("total")).kind == "total"]
        is_indexed = takes_indices(call) and all(indices.holds(value, whole.calls[value[0]]) for value in mixed)
        loops_over_samples = any(counts[key[:2]] not in (0, repeats[0][key[:2]]) for counts in repeats)
        is_hidden = any(other and _mixes_unseen(call, other) for other in others)
        indices.note(key, call, own.values(), is_hidden)
        if key in mixing or is_hidden or not any(others) or loops_over_samples or (mixed and not is_indexed):
            found.mixing.add(key)
            continue
        found.partial.update([key] if unexplained else [])
        for position, layout in own.items():
            if layout and key in learned and _may_hide_a_move(call, position, layout, tolerance):
                layout = None
            if layout is None or call.function == "metric" or (mixed and layout.kind != "rows"):
                found.mixing.add(key)
            else:
                found.of[key, position] = layout
    return found


def _mixes_unseen(call: TracedCall, part: TracedCall) -> bool:
    """Return whether the call depends on the whole batch, in a way that need not have any effect on this one."""
    has_rows = any(output.shape for output in call.outputs.values())
    if has_rows and all(map(math.isfinite, call.numbers)) and part.numbers != call.numbers:
        return True
    if call.host_shapes and part.host_shapes and call.host_shapes != part.host_shapes:
        return True  # what happened to these rows on the host cannot be followed
    if (table := torch_functions.TABLES.get(call.function)) is not None and len(call.shapes) == len(part.shapes) > 1:
        is_by_row = call.function is torch.searchsorted and len(call.shapes[table]) > 1
        return call.shapes[table] != part.shapes[table] and not is_by_row
    sites = {total.site for total in call.thresholds}
    return any(total.site in sites for total in part.thresholds - call.thresholds)


def _may_hide_a_move(call: TracedCall, position: int, layout: Layout, tolerance: float) -> bool:
    """Return whether rows are too alike to show a reordering, as when an untrained model's batch is put in pairs."""
    output = call.outputs[position]
    if layout.kind != "rows" or call.function not in torch_functions.REARRANGING or not output.is_float:
        return False
    is_masked = call.function is Tensor.__getitem__ and len(call.shapes) > 1
    keeps_count = output.shape[layout.dim] in call.shapes[0]
    return not (is_masked or keeps_count) and output.is_flat(layout.dim, tolerance)


def _layout(call: TracedCall, others: Sequence[TracedCall | None], position: int, tolerance: float) -> Layout | None:
    present = [other for other in others if other]
    if any(position not in other.outputs for other in present):
        return None
    whole, parts = call.outputs[position], [other.outputs[position] for other in present]
    takes_rows = any(other.shapes != call.shapes for other in present)
    keeps_shape = all(part.shape == whole.shape for part in parts)
    # A layer such as a rotary embedding may be given rows only for their type and length.
    may_be_shared = keeps_shape and (not takes_rows or (call.function == "layer" and len(whole.shape) > 1))
    if may_be_shared and all(sketches.are_alike(whole, part, tolerance) for part in parts):
        return Layout("shared")
    if keeps_shape and takes_rows and call.reduction and len(call.outputs) == 1:
        weights = [other.count / call.count if call.reduction == "mean" and call.count else 1.0 for other in present]
        is_linear = call.reduction in ("sum", "mean") and call.count
        if not is_linear or sketches.is_weighted_sum(whole, parts, weights, tolerance, CANCELLATION):
            return Layout("total")
    layout = sketches.rows_of(whole, parts, tolerance)
    if layout is None or (keeps_shape and whole.shape[layout.dim]):
        return None
    # Rows that are much alike, as in an untrained model, would hide that they have changed places.
    moves_rows = any(other.shapes[0][dim:][:1] != call.shapes[0][dim:][:1] for other in present for dim in call.along)
    return None if moves_rows else layout
