"""Build the whole batch's result of a call from what its micro-batches have recorded.

When the step runs once more on the whole batch, it skips the calls that micro-batches have made, but it needs their
results. A result whose values are read, a *join*, is concatenated or reduced again, from autograd leaves whose
gradients start the micro-batches' backwards. Any other result becomes a placeholder of the right shape.
"""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_pp._compat.torch_internals import tree_map_only
from lightning_pp.microbatch.doubts import Doubt
from lightning_pp.placeholders.tensors import PlaceholderTensor, Spec
from lightning_pp.replay.joins import Joins, Kept, Layout, Share, Timing
from lightning_pp.replay.reductions import (
    Count,
    Reduction,
    combine,
    count_of,
    counted_labels,
    divided,
    may_count,
    reduction_of,
    zero_if_empty,
)
from lightning_pp.replay.tape import CallKey, Entry, Made, ValueKey
from lightning_pp.utilities.trees import tensors_in

Leaf = tuple[int, ValueKey]  # a micro-batch, and one of its joins


class Total(NamedTuple):
    """A total holds one replica's result of a reduction."""

    value: Tensor  # a mean is multiplied by its count
    size: Count  # the count, for a mean


class Pool(NamedTuple):
    """A pool holds the other replicas' totals, with which this replica's loss becomes the global batch's."""

    others: Sequence[Mapping[CallKey, Total]]
    # Sums are multiplied by this: the replica's share of the samples, if the step divides by `len(batch)`.
    scale: float


class Assembly:
    """An assembly serves one whole pass. With too few shares it is a *forecast*: the first share stands for all."""

    def __init__(self, joins: Joins, shares: Sequence[Share], samples: Sequence[int], pool: Pool | None = None) -> None:
        self.leaves: dict[Leaf, Tensor] = {}  # a mean is multiplied by the micro-batch's count
        self.totals: dict[CallKey, Total] = {}
        self.observations: set[Hashable] = set()
        self._joins, self._shares, self._samples, self._pool = joins, shares, samples, pool
        self._is_forecast = len(shares) < len(samples)
        self._selections = WeakTensorKeyDictionary()  # placeholders whose number of rows depends on a mask

    def pooled(self, pool: Pool) -> "Assembly":
        return Assembly(self._joins, self._shares, self._samples, pool)

    def results(self, key: CallKey, function: Any, args: Any, kwargs: Any) -> tuple[Entry | None, Any]:
        """Return a micro-batch's tape entry and the tensors by position or, with no entry, None and the result."""
        layouts, inputs = self._joins.skipped[key], tensors_in(*args, kwargs)
        present = {index: share.entries[key] for index, share in enumerate(self._shares) if key in share.entries}
        indexes = function is Tensor.__getitem__
        selects = any(t in self._selections for t in inputs) or (
            indexes and any(t.dtype is torch.bool for t in inputs[1:])
        )
        shapes = (
            _shapes_of(key, function, args, kwargs)
            if not present or indexes or (selects and self._is_forecast)
            else None
        )
        if not present:
            return None, self._unmade(key, function, args, kwargs, shapes)
        entry, made = next(iter(present.values())), {}
        for position, part in enumerate(entry.parts):
            layout = layouts.get(position, Layout("shared"))
            if position in self._joins.joined.get(key, ()):
                made[position] = self._joined((key, position), layout, function, args, kwargs)
            elif isinstance(part, Made):
                made[position] = PlaceholderTensor(self._spec(present, position, layout), (key, position))
        if isinstance(shapes, PlaceholderTensor) and 0 in made and shapes.shape != made[0].shape:
            if not self._is_forecast and len(present) == len(self._shares):
                raise Doubt(f"{key[1]} picks other rows from the whole batch than from its parts", mixing=[key])
            made[0] = shapes if isinstance(made[0], PlaceholderTensor) else made[0]
        for tensor in made.values() if selects else ():
            self._selections[tensor] = True
        return entry, made

    def count(self, key: CallKey, function: Any, args: Any, kwargs: Any, result: Tensor) -> Tensor:
        """Record a reduction that depends only on the batch, and pool it with other replicas' if there is a pool."""
        reduction = reduction_of(function, args, kwargs)
        if reduction is None:
            return result
        count = count_of(function, args, kwargs) if reduction == "mean" else 1.0
        total = self._total(key, reduction, [_weighted(result, reduction, count)], count, result.dtype)
        return result if self._pool is None else total

    def _unmade(self, key: CallKey, function: Any, args: Any, kwargs: Any, shapes: Any) -> Any:
        if key in self._joins.joined and self._is_forecast and isinstance(shapes, PlaceholderTensor):
            raise Doubt(f"the first micro-batch does not come to {key[1]}", timing=Timing.LATE)
        if key in self._joins.joined or shapes is None:
            raise Doubt(f"only the whole batch comes to {key[1]}", mixing=[key])
        return shapes

    def _spec(self, present: Mapping[int, Entry], position: int, layout: Layout) -> Spec:
        specs = {i: part.spec for i, e in present.items() for part in e.parts[position:][:1] if isinstance(part, Made)}
        spec = next(iter(specs.values()))
        if layout.kind != "rows" or any(len(other.shape) <= layout.dim for other in specs.values()):
            return spec
        rows = sum(other.shape[layout.dim] for other in specs.values())
        rows = rows * sum(self._samples) // sum(self._samples[index] for index in specs)
        return spec._replace(shape=(*spec.shape[: layout.dim], rows, *spec.shape[layout.dim + 1 :]))

    def _joined(self, value: ValueKey, layout: Layout, function: Any, args: Any, kwargs: Any) -> Tensor:
        key, position = value
        kept = {index: share.kept[key] for index, share in enumerate(self._shares) if key in share.kept}
        if not kept or any(position not in each.tensors for each in kept.values()):
            raise Doubt(f"the micro-batches get unlike results from {key[1]}", mixing=[key])
        if layout.kind == "total":
            return self._reduced(value, kept, function, args, kwargs)
        pieces = {index: each.tensors[position] for index, each in kept.items()}
        first = next(iter(pieces.values()))
        if layout.kind == "shared":
            return self._leaf((next(iter(pieces)), value), first).clone()
        if layout.kind == "average":
            total = sum(self._samples[index] for index in pieces)
            mean = sum(piece.detach() * (self._samples[index] / total) for index, piece in pieces.items())
            return torch.as_tensor(mean).to(first.dtype)
        if self._is_forecast:
            rows = [first.shape[layout.dim] * count // self._samples[0] for count in self._samples]
            pieces = {index: _with_rows(first, layout.dim, count) for index, count in enumerate(rows)}
        leaves = [self._leaf((index, value), piece, first.requires_grad) for index, piece in pieces.items()]
        if layout.blocks == 1:
            return torch.cat(leaves, layout.dim)
        # The blocks may differ at sizes that the check has not tried.
        self.observations.add(("blocks", key[1], first.shape[layout.dim] / self._samples[next(iter(pieces))]))
        blocks = [leaf.unflatten(layout.dim, (layout.blocks, -1)) for leaf in leaves]
        return torch.cat(blocks, layout.dim + 1).flatten(layout.dim, layout.dim + 1)

    def _reduced(self, value: ValueKey, kept: Mapping[int, Kept], function: Any, args: Any, kwargs: Any) -> Tensor:
        key, position = value
        reduction, first = reduction_of(function, args, kwargs), next(iter(kept.values())).tensors[position]
        if reduction is None or any(each.reduction != reduction for each in kept.values()):
            raise Doubt(f"{key[1]} reduces in another way than it did", mixing=[key])
        pieces = {i: _weighted(each.tensors[position], reduction, each.size) for i, each in kept.items()}
        count = sum(each.size for each in kept.values())
        counted = {index for index, each in kept.items() if may_count(each.size)}
        if self._is_forecast:
            growth = sum(self._samples) / self._samples[0]
            if reduction == "mean" and not isinstance(counted_labels(function, args), PlaceholderTensor):
                exact = count_of(function, args, kwargs)
                count, growth = exact, divided(_wide(exact), _wide(count), 0.0)
            else:
                count = _wide(count) * growth
            grows = reduction in ("sum", "mean") and first.is_floating_point()
            pieces = {
                i: (pieces[0] * (growth * n / sum(self._samples))).to(pieces[0].dtype) if grows else pieces[0]
                for i, n in enumerate(self._samples)
            }
            if first.requires_grad:  # a first micro-batch with no labels must not make sqrt's slope infinite
                pieces = {i: piece.masked_fill(piece == 0, 1) for i, piece in pieces.items()}
            counted = set(pieces) if may_count(count) else set()
        leaves = [self._leaf((i, value), piece, first.requires_grad and i in counted) for i, piece in pieces.items()]
        total = self._total(key, reduction, leaves, count, first.dtype)
        return total.requires_grad_().clone() if first.requires_grad and not total.requires_grad else total

    def _total(self, key: CallKey, reduction: Reduction, pieces: list[Tensor], count: Count, dtype: Any) -> Tensor:
        own = combine("sum" if reduction == "mean" else reduction, pieces, count)
        self.totals[key] = Total(own.detach(), count)
        others = [totals[key] for totals in self._pool.others if key in totals] if self._pool else []
        values = [own, *(other.value.to(own.device) for other in others)]
        total = combine(reduction, values, count + sum(other.size for other in others))
        if self._pool and reduction == "sum" and self._pool.scale != 1:
            total = total * self._pool.scale
            return total.to(dtype) if dtype.is_floating_point else total
        return total.to(dtype)

    def _leaf(self, name: Leaf, piece: Tensor, requires_grad: bool | None = None) -> Tensor:
        leaf = piece.detach()
        if piece.requires_grad if requires_grad is None else requires_grad:
            self.leaves[name] = leaf.requires_grad_()
        return leaf


def _weighted(result: Tensor, reduction: Reduction, count: Count) -> Tensor:
    """Widen a float to 32 bits or more, and multiply a mean by its count. An empty mean gives 0, not NaN."""
    wide = result.to(torch.promote_types(result.dtype, torch.float32)) if result.is_floating_point() else result
    return zero_if_empty(wide, count) * count if reduction == "mean" else wide


def _wide(count: Count) -> Count:
    """Keep a count from taking torch's default type, which may have 16 bits."""
    return count.double() if isinstance(count, Tensor) else count


def _with_rows(tensor: Tensor, dim: int, rows: int) -> Tensor:
    return tensor.index_select(dim, torch.arange(rows, device=tensor.device) % max(1, tensor.shape[dim]))


def _shapes_of(key: CallKey, function: Any, args: Any, kwargs: Any) -> Any:
    """Return a torch function's result with placeholders for its tensors, or None if the meta device cannot run it."""
    inputs = tensors_in(*args, kwargs)
    if isinstance(function, str):
        return None
    device = inputs[0].device.type if inputs else torch.device(kwargs.get("device") or "cpu").type

    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    with contextlib.suppress(RuntimeError, TypeError, IndexError, ValueError):
        if function is Tensor.__getitem__:
            args = args[0], tuple(index for item in _as_tuple(args[1]) for index in _as_indices(item))
        given, named = tree_map_only(Tensor, on_meta, (args, kwargs))
        needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)

        def placeholder(tensor: Tensor) -> Tensor:
            spec = Spec(tuple(tensor.shape), tensor.dtype, device, needs_gradient and tensor.is_floating_point())
            return PlaceholderTensor(spec, (key, 0))

        return tree_map_only(Tensor, placeholder, function(*given, **named))
    return None


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _as_indices(item: Any) -> tuple[Any, ...]:
    """Turn a boolean mask into indices, since the meta device cannot count what a mask selects."""
    if isinstance(item, Tensor) and item.dtype is torch.bool:
        if isinstance(item, PlaceholderTensor) or not item.ndim:
            raise ValueError("the mask has no values")
        return item.nonzero(as_tuple=True)
    return (item,)
