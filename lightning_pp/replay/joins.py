"""Describe what micro-batches hand over so that a step's last lines can run once, on the whole batch.

Most calls of a step treat each sample by itself, so micro-batches can make them. The *tail* is the rest: the calls
that need all samples, such as a division by a token count. A *join* is a value that micro-batches hand to the tail.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from torch import Tensor

from lightning_pp.replay.reductions import Count, Reduction, count_of, reduction_of
from lightning_pp.replay.tape import CallKey, Entry, split_result
from lightning_pp.replay.values import numbers_in
from lightning_pp.utilities.torch_functions import READS
from lightning_pp.utilities.trees import tensors_in


class Layout(NamedTuple):
    """A layout says how the whole batch's value follows from those of its micro-batches."""

    # "rows" are concatenated, a "total" is reduced again, and a "shared" value is the same in all micro-batches.
    # An "average" approximates a value that would take too much memory to compute exactly.
    kind: Literal["rows", "total", "shared", "average"]
    dim: int = 0
    blocks: int = 1  # as when two views of each sample are stacked: each block lists all samples


class Timing(IntEnum):
    """The timing says when the gradient of the loss with respect to the joins is known."""

    EARLY = 0  # before the first backward
    UP_TO_A_FACTOR = 1  # before the first backward, except for a factor that is known after the last forward
    LATE = 2  # after the last forward


@dataclass(frozen=True)
class Joins:
    """This record says how one kind of step is put together from micro-batches. The split check produces it."""

    # The calls that only micro-batches make, with a layout for each of their results, by position.
    skipped: Mapping[CallKey, Mapping[int, Layout]] = field(default_factory=dict)
    joined: Mapping[CallKey, frozenset[int]] = field(default_factory=dict)  # the results that the tail needs
    repeated: frozenset[CallKey] = frozenset()  # the calls that are made again for the whole batch
    mixing: frozenset[CallKey] = frozenset()  # the repeated calls that mix samples
    parameters: frozenset[str] = frozenset()  # the tail reads these, so the last stage must hold them
    split_metrics: frozenset[str] = frozenset()  # metrics whose inputs are too large to join
    reading_layers: frozenset[str] = frozenset()  # closed layers that take Python numbers from tensors
    checked: frozenset[Hashable] = frozenset()  # the step's paths that a split check has covered: see `Doubt`
    timing: Timing = Timing.EARLY
    # How the replicas' totals are pooled under an AlignedDataModule. See `Pool`.
    pooling: Literal["sums", "shares"] | None = None
    counts: frozenset[CallKey] = frozenset()  # the totals that depend on the batch alone
    only_logs: bool = False  # if so, gradients and side effects are those of the micro-batches


class Kept(NamedTuple):
    """This is one micro-batch's contribution to a join."""

    tensors: dict[int, Tensor]  # by position among the call's results
    reduction: Reduction | None
    size: Count  # the denominator of a mean, and otherwise 1


@dataclass
class Share:
    """A share holds what is known of one micro-batch, or of the whole batch, when its step has returned."""

    entries: dict[CallKey, Entry] = field(default_factory=dict)
    kept: dict[CallKey, Kept] = field(default_factory=dict)
    reads: dict[CallKey, Any] = field(default_factory=dict)  # Python numbers that the step took from tensors
    numbers: dict[CallKey, tuple[Any, ...]] = field(default_factory=dict)  # Python numbers that it gave to calls
    inner_reads: dict[tuple[Any, str], set[Any]] = field(default_factory=dict)  # reads inside layers, by call and line
    path: set[tuple[Any, str]] = field(default_factory=set)  # sites reached, each with the layer call before it

    def note(self, key: CallKey, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        if tensors_in(*args, kwargs):  # a checkpoint makes tensors from nothing, but not when it is replayed
            self.path.add(key[:2])
        self.numbers[key] = numbers_in([*args, *kwargs.values()])
        if type(result) in (bool, int, float) and function in READS:
            self.reads[key] = result


def merged(old: Joins, new: Joins) -> Joins:
    """Return joins that cover the paths through the step of both `old` and `new`."""
    sets = {name: own | getattr(old, name) for name, own in vars(new).items() if isinstance(own, frozenset)}
    skipped = {key: {**old.skipped.get(key, {}), **new.skipped.get(key, {})} for key in (*old.skipped, *new.skipped)}
    skipped = {key: layouts for key, layouts in skipped.items() if key not in sets["repeated"]}
    none = frozenset[int]()
    joined = {key: old.joined.get(key, none) | new.joined.get(key, none) for key in (*old.joined, *new.joined)}
    joined = {key: positions for key, positions in joined.items() if key in skipped}
    return replace(new, skipped=skipped, joined=joined, timing=max(old.timing, new.timing), **sets)


def keep(joins: Joins, key: CallKey, function: Any, args: Any, kwargs: Any, result: Any) -> Kept:
    """Clone a call's joined results, which the step may later change in place. Cloning saves nothing for backward."""
    parts = split_result(result, [*args, *kwargs.values()])[1]
    tensors = {at: parts[at].clone() for at in joins.joined[key] if at < len(parts) and isinstance(parts[at], Tensor)}
    is_total = any(layout.kind == "total" for layout in joins.skipped[key].values())
    reduction = reduction_of(function, args, kwargs) if is_total else None
    return Kept(tensors, reduction, count_of(function, args, kwargs) if reduction == "mean" else 1)
