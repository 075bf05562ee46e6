"""Split a batch into micro-batches.

A batch does not say which of its entries run over the samples, so we look for the one number of samples that
explains every entry. Where none does, or two readings are possible, the batch cannot be split.
"""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_pp.errors import PipelineError
from lightning_pp.utilities.trees import data_children, reachable_tensors, rebuild

SplitBatch = Callable[[Any, int], Any]
_DECLARE = (
    "Declare how to split it with `PPAlignStrategy(split_batch=f)`, where `f(batch, count)` returns the micro-batches."
)


class MicroBatch(NamedTuple):
    data: Any
    samples: int


class _Length(NamedTuple):
    """The length of one entry is a candidate for the number of samples."""

    path: str
    length: int
    doubt: int  # least for a tensor outside any list, most for a list


class SplitError(PipelineError):
    """The batch cannot be split, for example because an entry does not fit the number of samples."""

    @property
    def reason(self) -> str:
        """Return the cause as a clause, without the advice."""
        return str(self).removeprefix("Cannot split the batch: ").removesuffix(f". {_DECLARE}")


class Splitter:
    """A splitter splits the batches of one loader."""

    def __init__(
        self, count: int, size: int | None = None, custom: SplitBatch | None = None, wary: bool = False
    ) -> None:
        """Split into at most `count` pieces or, if `size` is given, into pieces of that many samples.

        A `wary` splitter refuses a batch that may be one packed row, with other entries that describe the row's parts.
        """
        self._count, self._size, self._custom, self._wary = count, size, custom, wary
        # Earlier batches tell whether a list runs over samples, in case its length is ambiguous later.
        self._per_sample: dict[str, bool] = {}
        self._latest_samples = 1

    def split(self, batch: Any, smallest: int = 1) -> list[MicroBatch]:
        """Return consecutive pieces, larger ones first. Lower the count if a piece would have fewer than `smallest`."""
        if is_empty(batch):
            return []
        try:
            samples, paths = self._read(batch)
            if self._wary and self._custom is None and samples > 1:
                _refuse_single_row(batch, paths)
        except SplitError:
            if self._custom is None and (self._count > 1 or self._size):
                raise
            samples, paths = None, set()
        if samples == 0:
            raise PipelineError(
                "Some entries of the batch have length 0 and others do not, so it is not clear whether it has "
                "samples. Make every entry of an empty batch empty."
            )
        count = self._count
        if samples is not None:
            self._latest_samples = samples
            count = math.ceil(samples / self._size) if self._size else max(1, min(count, samples // smallest))
        if self._custom is not None:
            pieces = list(self._custom(batch, count))
            if not pieces:
                raise PipelineError("`split_batch` returned no micro-batches. It must return a list of one or more.")
            return [MicroBatch(*pair) for pair in zip(pieces, _sizes(batch, pieces, samples), strict=True)]
        if samples is None:
            return self._uncounted(batch)
        size, longer = (self._size, 0) if self._size else divmod(samples, count)
        starts = [min(samples, index * size + min(index, longer)) for index in range(count + 1)]
        return [MicroBatch(_take(batch, "batch", paths, slice(a, b)), b - a) for a, b in itertools.pairwise(starts)]

    def into(self, count: int, size: int | None = None) -> "Splitter":
        """Return a splitter that reads batches as this one does, but makes pieces of another count or size."""
        other = copy.copy(self)
        other._count, other._size = count, size
        return other

    def split_in_one(self, batch: Any) -> list[MicroBatch]:
        """Return the batch unsplit, with its number of samples."""
        try:
            return [] if is_empty(batch) else [MicroBatch(batch, sum(piece.samples for piece in self.split(batch)))]
        except PipelineError:
            return self._uncounted(batch)

    def _uncounted(self, batch: Any) -> list[MicroBatch]:
        """Return an uncountable batch unsplit. A wary splitter weights it like the latest batch that it counted."""
        return [MicroBatch(batch, self._latest_samples if self._wary else 1)]

    def excerpt(
        self, batch: Any, micro_batches: Sequence[MicroBatch], indices: Sequence[int]
    ) -> tuple[Any, Sequence[MicroBatch]]:
        """Return a batch of only these micro-batches, and its parts. With `split_batch`, take adjacent ones instead."""
        if len(indices) == len(micro_batches):
            return batch, micro_batches
        if self._custom is not None:
            groups = Splitter(math.ceil(len(micro_batches) / len(indices)), None, self._custom).split(batch)
            whole = groups[indices[-1] * len(groups) // len(micro_batches)].data
            return whole, Splitter(len(indices), None, self._custom).split(whole)
        starts = [0, *itertools.accumulate(piece.samples for piece in micro_batches)]
        rows = [row for index in indices for row in range(starts[index], starts[index + 1])]
        return _take(batch, "batch", self._read(batch)[1], rows), [micro_batches[index] for index in indices]

    def has_two_readings(self, batch: Any) -> bool:
        """Return whether an entry to be split might have its samples in its second dimension, as position ids may."""
        if self._custom is not None:
            return False
        samples, paths = self._read(batch)
        arrays = _arrays(batch, "batch")
        is_square = (array.shape[:2] == (samples, samples) and array.ndim > 2 for p, array in arrays if p in paths)
        return any(is_square)

    def _read(self, batch: Any) -> tuple[int, set[str]]:
        """Return the number of samples, and the paths of the entries that run over them."""
        witnesses: dict[int, str] = {}
        for found in sorted(_lengths(batch, "batch"), key=lambda found: (found.doubt, found.length == 1)):
            witnesses.setdefault(found.length, found.path)
        first: SplitError | None = None
        for samples, witness in witnesses.items():
            lists: dict[str, bool] = {}
            try:
                paths = self._explain(batch, "batch", samples, witness, lists)
            except SplitError as misfit:
                first = first or misfit
                continue
            if paths:
                self._per_sample.update(lists)
                return samples, paths
        raise first or SplitError(
            f"Cannot split the batch: it is a {type(batch).__name__}, and has no tensor or list. {_DECLARE}"
        )

    def _explain(self, node: Any, path: str, samples: int, witness: str, lists: dict[str, bool]) -> set[str]:
        def misfit(length: int) -> SplitError:
            return SplitError(
                f"Cannot split the batch: {path} has length {length}, but {witness} has length {samples}, so it is "
                f"not clear whether it belongs to the samples. {_DECLARE}"
            )

        if isinstance(node, (Tensor, np.ndarray)):
            if node.ndim and node.shape[0] not in (samples, 1):
                raise misfit(node.shape[0])
            return {path} if node.ndim and node.shape[0] == samples else set()
        entries = data_children(node)
        if not entries:
            return set()
        if _is_column(node):
            if len(node) not in (samples, 1):
                raise misfit(len(node))
            return {path} if len(node) == samples else set()

        def descend() -> set[str]:
            parts = [self._explain(v, _extend(path, node, k), samples, witness, lists) for k, v in entries.items()]
            if path != "batch" and _is_sequence(node) and not any(parts) and reachable_tensors(node):
                raise misfit(len(node))
            return set().union(*parts)

        if not _may_list_samples(node, path):
            return descend()
        known = self._per_sample.get(path)
        if len(node) != samples:
            if known:
                raise misfit(len(node))
            lists[path] = False
            return descend()
        if known is not None:
            return {path} if known else descend()
        try:
            columns = descend()
        except SplitError:
            columns = set()
        if samples == 1:
            return {path}
        if columns:
            raise SplitError(
                f"Cannot split the batch: {path} has {samples} entries, each of length {samples}, so it is not clear "
                f"which of the two runs over the samples. {_DECLARE}"
            )
        lists[path] = True
        return {path}


def is_empty(batch: Any) -> bool:
    """Return whether the batch has no samples: it has lists or arrays, and all of them are empty."""
    sizes = _entry_sizes(batch)
    return next(sizes, None) == 0 and not any(sizes)


def emptied(batch: Any) -> Any:
    """Cut a batch of one sample to length 0, so that hooks find its usual entries. Return `[]` if that fails."""
    try:
        samples, paths = Splitter(1)._read(batch)
    except SplitError:
        return []
    cut = _take(batch, "batch", paths, slice(0, 0))
    return cut if samples == 1 and is_empty(cut) else []


def _entry_sizes(node: Any) -> Iterator[int]:
    if isinstance(node, (Tensor, np.ndarray)):
        if node.ndim:
            yield node.numel() if isinstance(node, Tensor) else node.size
    elif _is_column(node):
        yield len(node)
    else:
        for child in (data_children(node) or {}).values():
            yield from _entry_sizes(child)


def _is_column(node: Any) -> bool:
    """Return whether `node` is a list of strings, numbers or other scalars."""
    return _is_sequence(node) and all(getattr(item, "ndim", 0) == 0 and data_children(item) is None for item in node)


def _is_sequence(node: Any) -> bool:
    return isinstance(node, (list, tuple)) and not hasattr(node, "_fields")


def _may_list_samples(node: Any, path: str) -> bool:
    """The outermost list is `[inputs, targets]`, unless it holds records."""
    return _is_sequence(node) and (path != "batch" or all(isinstance(item, dict) for item in node))


def _lengths(node: Any, path: str, in_list: bool = False) -> Iterator[_Length]:
    if isinstance(node, (Tensor, np.ndarray)):
        if node.ndim:
            yield _Length(path, node.shape[0], int(in_list))
    elif entries := data_children(node):
        listed = _is_column(node) or _may_list_samples(node, path)
        if listed:
            yield _Length(path, len(node), 2)
        for key, child in entries.items():
            yield from _lengths(child, _extend(path, node, key), in_list or listed)


def _extend(path: str, node: Any, key: Any) -> str:
    return f"{path}[{key!r}]" if isinstance(node, (dict, list, tuple)) else f"{path}.{key}"


def _arrays(node: Any, path: str) -> Iterator[tuple[str, Tensor | np.ndarray]]:
    if isinstance(node, (Tensor, np.ndarray)):
        yield path, node
    for key, child in (data_children(node) or {}).items():
        yield from _arrays(child, _extend(path, node, key))


def _refuse_single_row(batch: Any, paths: set[str]) -> None:
    """Raise for an entry of one row, unless a split entry has rows as long, which suggests that it is broadcast."""
    arrays = dict(_arrays(batch, "batch"))
    cut = [array for path, array in arrays.items() if any(path.startswith(start) for start in paths)]
    widths = {size for array in cut for size in array.shape[1:]} - {1}
    for path, array in arrays.items():
        is_row = (
            array.ndim > 1 and array.shape[0] == 1 and max(array.shape) > 1 and not any(array is own for own in cut)
        )
        if is_row and (not widths.intersection(array.shape) or all(own.shape[1:2] in ((), (1,)) for own in cut)):
            raise SplitError(
                f"Cannot split the batch: {path} has one row, so it is not clear whether {min(paths)} runs over "
                f"samples or over the parts of that row. {_DECLARE}"
            )


def _take(node: Any, path: str, paths: set[str], span: slice | list[int]) -> Any:
    if path in paths:
        return type(node)(node[row] for row in span) if _is_sequence(node) and isinstance(span, list) else node[span]
    entries = data_children(node)
    if entries is None:
        return node
    return rebuild(node, {key: _take(child, _extend(path, node, key), paths, span) for key, child in entries.items()})


def _sizes(batch: Any, pieces: list[Any], samples: int | None) -> list[int]:
    """Count the samples in the user's pieces, along the shortest dimension that they divide. Else weigh them alike."""
    candidates = []
    for whole, *parts in zip(reachable_tensors(batch), *map(reachable_tensors, pieces), strict=False):
        for dim in range(min(tensor.ndim for tensor in (whole, *parts))):
            sizes = [part.shape[dim] for part in parts]
            if sum(sizes) == whole.shape[dim]:
                candidates.append(sizes)
    return [samples or 1] if len(pieces) == 1 else min(candidates, key=sum, default=[1] * len(pieces))
