"""Let autograd accumulate gradients, and sum them over replicas and tied copies in an optimizer step's last batch.

A bucket is all-reduced as soon as it is complete, while the backward goes on, but the batch may still fail on any
rank. So buckets are copies, and all of them are reduced in one order, whatever happens. The collectives then always
match, and a batch that must be run again only has to drop their results.

On a GPU an all-reduce occupies the device until the other replicas join it, and they may come to it at another point of
the schedule. So there it begins only when no other stage can be waiting for this one, and never beside batch norm's.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from typing_extensions import override

from lightning_pp._compat.old_torch import REDUCE_SCATTER
from lightning_pp._compat.torch_internals import version_of
from lightning_pp.distributed.hang_report import waits_for
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.parameters.placement import Weights
from lightning_pp.parameters.reducer import GradientReducer, Tally, sparse_everywhere
from lightning_pp.parameters.shares import BUCKET_BYTES, Shares, gradient_type
from lightning_pp.replay.plan import Route
from lightning_pp.schedule.actions import Action, Kind


@dataclass
class _Bucket:
    group: Any
    tied: bool
    members: dict[int, nn.Parameter] = field(default_factory=dict)
    size: int = 0
    is_scattered: bool = False  # whether each replica gets only the sum of its own rows


class _Sum(NamedTuple):
    bucket: _Bucket
    flat: Tensor
    work: Any
    marks: list[tuple[Tensor | None, int]]


class BucketReducer(GradientReducer):
    def __init__(self, root: nn.Module, ranks: Ranks, weights: Weights, shares: Shares) -> None:
        self._root, self._ranks, self._weights, self._shares = root, ranks, weights, shares
        self._basis: Any = None
        self._buckets: list[_Bucket] = []
        self._sums: list[_Sum] = []
        self._start: dict[nn.Parameter, Tensor | None] | None = None
        self._final = False  # whether the running backward is its chunk's last
        self._may_launch = self._may_launch_later = False
        # These count each gradient's accumulations in the last micro-batch, for this optimizer step and the one before.
        self._arrivals: Counter[int] = Counter()
        self._usual: Counter[int] | None = None

    @override
    @contextlib.contextmanager
    def adding(self, route: Route, closes_window: bool, must_undo: bool) -> Iterator[None]:
        self._start = None
        self._may_launch, self._may_launch_later = not self._ranks.has_device_lane, closes_window and not must_undo
        if must_undo:
            self._start = {p: None if p.grad is None else p.grad.clone() for p in self._root.parameters()}
        with self._summing() if closes_window else contextlib.nullcontext():
            yield

    @override
    def before(self, action: Action, is_last_micro_batch: bool) -> None:
        self._final = is_last_micro_batch and action.kind is not Kind.FORWARD

    @override
    def after_transfers(self) -> None:
        if self._may_launch_later and not self._may_launch:
            self._may_launch = True
            self._launch_complete()

    @override
    def tally(self) -> Tally:
        present, outdated = {}, False
        for bucket, _, _, marks in self._sums:
            for (index, parameter), (sent, version) in zip(bucket.members.items(), marks, strict=True):
                gradient = parameter.grad
                outdated |= gradient is not sent or (sent is not None and version_of(sent) != version)
                if gradient is not None:
                    present[index] = gradient.sparse_dim() if gradient.is_sparse else None
        return Tally(present, outdated)

    @override
    def drop(self) -> bool:
        self._discard_sums()
        start, self._start = self._start, None
        for parameter, gradient in (start or {}).items():
            parameter.grad = gradient
        return start is not None

    @override
    @waits_for("the sum of the gradients")
    def collect(self, tallies: Sequence[Tally]) -> None:
        self._start = None
        if any(tally.outdated for tally in tallies):
            self._discard_sums()
            self._launch_rest()
        present = sparse_everywhere(tallies)
        for bucket, flat, work, _ in self._sums:
            work.wait()
            if bucket.is_scattered:
                self._take_own_rows(bucket, flat, present)
                continue
            parts = flat.split([parameter.numel() for parameter in bucket.members.values()])
            for (index, parameter), part in zip(bucket.members.items(), parts, strict=True):
                if index not in present:
                    continue
                if sparse_dims := present[index]:
                    parameter.grad = _sparse_sum(parameter.grad, part.view(parameter.shape), sparse_dims, bucket.group)
                    continue
                if parameter.grad is None or parameter.grad.is_sparse:
                    parameter.grad = torch.empty_like(parameter, dtype=flat.dtype)
                parameter.grad.copy_(part.view(parameter.shape))
        self._sums = []

    def _take_own_rows(self, bucket: _Bucket, row: Tensor, present: Container[int]) -> None:
        places = self._shares.places(row, list(bucket.members.values()), self._shares.own)
        for (index, parameter), place in zip(bucket.members.items(), places, strict=True):
            if index in present:
                parameter.grad = _dense_gradient(parameter)
                self._shares.of(parameter.grad).copy_(place)

    @contextlib.contextmanager
    def _summing(self) -> Iterator[None]:
        self._fill_buckets()
        self._sums, self._arrivals, self._final = [], Counter(), False
        handles = [
            parameter.register_post_accumulate_grad_hook(lambda _, index=index: self._arrive(index))
            for bucket in self._buckets
            for index, parameter in bucket.members.items()
            if not bucket.tied
        ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
        self._usual = self._arrivals
        self._launch_rest()

    def _discard_sums(self) -> None:
        for pending in self._sums:
            pending.work.wait()
        self._sums = []

    def _fill_buckets(self) -> None:
        ranks, named = self._ranks, list(enumerate(self._root.named_parameters()))
        basis = [self._weights.holders_of(name) if parameter.requires_grad else () for _, (name, parameter) in named]
        if basis == self._basis:
            return
        self._basis, self._usual = basis, None
        groups = {s: ranks.copies_for("gradients", s) for s in sorted({tuple(sorted(holders)) for holders in basis})}
        for group in groups.values():
            ranks.connect(group)
        buckets: dict[Any, list[_Bucket]] = defaultdict(list)
        for index, (_, parameter) in reversed(named):  # roughly the order in which gradients are ready
            stages = tuple(sorted(basis[index]))
            group = groups[stages]
            if group is not None:
                alike = buckets[stages, gradient_type(parameter)]
                if not alike or alike[-1].size >= BUCKET_BYTES:
                    is_tied = len(stages) > 1
                    alike.append(_Bucket(group, is_tied, is_scattered=self._shares.scatters_gradients and not is_tied))
                alike[-1].members[index] = parameter
                alike[-1].size += parameter.numel() * gradient_type(parameter).itemsize
        everything = (bucket for alike in buckets.values() for bucket in alike)
        self._buckets = sorted(everything, key=lambda bucket: (bucket.tied, -min(bucket.members)))

    def _arrive(self, index: int) -> None:
        if self._final:
            self._arrivals[index] += 1
            self._launch_complete()

    def _launch_complete(self) -> None:
        while self._may_launch and self._final and self._usual is not None and len(self._sums) < len(self._buckets):
            bucket = self._buckets[len(self._sums)]
            if bucket.tied or any(self._arrivals[member] < self._usual[member] for member in reversed(bucket.members)):
                return
            self._launch(bucket)

    def _launch_rest(self) -> None:
        for bucket in self._buckets[len(self._sums) :]:
            self._launch(bucket)

    def _launch(self, bucket: _Bucket) -> None:
        parameters = bucket.members.values()
        gradients = [_dense_gradient(parameter).detach() for parameter in parameters]
        marks = [(p.grad, 0 if p.grad is None else version_of(p.grad)) for p in parameters]
        if bucket.is_scattered:
            matrix = self._shares.packed(gradients)
            flat = torch.empty_like(matrix[0])
            work = getattr(dist, REDUCE_SCATTER)(flat, matrix.view(-1), group=bucket.group, async_op=True)
        else:
            flat = torch.cat([gradient.flatten() for gradient in gradients])
            work = dist.all_reduce(flat, group=bucket.group, async_op=True)
        self._sums.append(_Sum(bucket, flat, work, marks))


def _dense_gradient(parameter: nn.Parameter) -> Tensor:
    gradient = parameter.grad
    return torch.zeros_like(parameter, dtype=gradient_type(parameter)) if gradient is None else gradient.to_dense()


def _sparse_sum(own: Tensor | None, total: Tensor, sparse_dims: int, group: Any) -> Tensor:
    """Return `total` at the entries that any rank has, even zeros, since a sparse optimizer updates just those."""
    listed = torch.zeros(total.shape[:sparse_dims], dtype=torch.uint8, device=total.device)
    if own is not None:
        listed[tuple(own.coalesce().indices())] = 1
    dist.all_reduce(listed, dist.ReduceOp.MAX, group=group)
    indices = listed.nonzero().T
    return torch.sparse_coo_tensor(
        indices, total[tuple(indices)], total.shape, is_coalesced=True, check_invariants=False
    )
