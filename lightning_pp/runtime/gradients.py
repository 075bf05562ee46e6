"""Sum gradients over replicas and tied copies, once a window, and measure them as a whole."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_pp.runtime.ranks import Ranks
from lightning_pp.runtime.weights import Weights
from lightning_pp.runtime.whereabouts import waits_for
from lightning_pp.torch_private import version_of

BUCKET_BYTES = 25 * 2**20  # as in DDP


class Tally(NamedTuple):
    """What a rank tells the others about the gradients that it put into the sums."""

    present: dict[Any, int | None]  # parameter -> sparse dimensions. Absent everywhere means None.
    outdated: bool  # whether a gradient changed after its bucket had left


def sparse_everywhere(tallies: Sequence[Tally]) -> dict[Any, int | None]:
    """The parameters that have a gradient on any rank, with its sparse dimensions if it is sparse on all."""
    present: dict[Any, int | None] = {}
    for tally in tallies:
        present.update({key: present.get(key, dims) and dims for key, dims in tally.present.items()})
    return present


@dataclass
class _Bucket:
    group: Any
    tied: bool
    members: dict[int, nn.Parameter] = field(default_factory=dict)
    size: int = 0


class _Sum(NamedTuple):
    bucket: _Bucket
    flat: Tensor
    work: Any
    marks: list[tuple[Tensor | None, int]]


class Gradients:
    def __init__(self, root: nn.Module, ranks: Ranks, weights: Weights) -> None:
        self._root, self._ranks, self._weights = root, ranks, weights
        self._basis: Any = None
        self._buckets: list[_Bucket] = []
        self._sums: list[_Sum] = []
        self._final = False
        # How often each parameter's gradient grew during the last micro-batch: now, and in the window before.
        self._arrivals: Counter[int] = Counter()
        self._usual: Counter[int] | None = None

    @contextlib.contextmanager
    def summing(self) -> Iterator[None]:
        """Around a window's last batch. A bucket leaves as soon as it is complete, while the backward goes on.

        Buckets are copies and leave in one order, all of them, whatever happens. So the collectives always match,
        and a batch that must be run again only has to drop them.
        """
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

    def watch_for_last(self, final: bool) -> None:
        """Say whether the backward that begins is its chunk's last."""
        self._final = final

    def remembered(self) -> Callable[[], None]:
        """A way back to the gradients as they are now."""
        copies = {p: None if p.grad is None else p.grad.clone() for p in self._root.parameters()}

        def restore() -> None:
            for parameter, gradient in copies.items():
                parameter.grad = gradient

        return restore

    def tally(self) -> Tally:
        present, outdated = {}, False
        for bucket, _, _, marks in self._sums:
            for (index, parameter), (sent, version) in zip(bucket.members.items(), marks, strict=True):
                gradient = parameter.grad
                outdated |= gradient is not sent or (sent is not None and version_of(sent) != version)
                if gradient is not None:
                    present[index] = gradient.sparse_dim() if gradient.is_sparse else None
        return Tally(present, outdated)

    def drop(self) -> None:
        for pending in self._sums:
            pending.work.wait()
        self._sums = []

    @waits_for("the sum of the gradients")
    def collect(self, tallies: Sequence[Tally]) -> None:
        """Replace each gradient by its sum."""
        if any(tally.outdated for tally in tallies):
            self.drop()
            self._launch_rest()
        present = sparse_everywhere(tallies)
        for bucket, flat, work, _ in self._sums:
            work.wait()
            parts = flat.split([parameter.numel() for parameter in bucket.members.values()])
            for (index, parameter), part in zip(bucket.members.items(), parts, strict=True):
                if index not in present:
                    continue
                if sparse_dims := present[index]:
                    parameter.grad = _sparse_sum(parameter.grad, part.view(parameter.shape), sparse_dims, bucket.group)
                    continue
                if parameter.grad is None or parameter.grad.is_sparse:
                    parameter.grad = torch.empty_like(parameter)
                parameter.grad.copy_(part.view(parameter.shape))
        self._sums = []

    def divide(self, divisor: float) -> None:
        """A divisor of zero means that the window had no weight, and so has no gradient."""
        for parameter in self._root.parameters() if divisor != 1 else ():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.div_(divisor) if divisor else None

    @waits_for("the other stages' share of the gradients' norm")
    def norms(self, gradients: Iterable[Tensor | None], order: float = 2.0) -> Tensor:
        """Each parameter's norm, if its gradient is among those given on its first stage. Collective over a replica.

        There is one place for each parameter, so a tied weight counts once, and the total is the same in any layout.
        """
        given, named = set(map(id, gradients)), list(self._root.named_parameters())
        wide = torch.float64 if any(p.dtype in (torch.float64, torch.complex128) for _, p in named) else torch.float32
        norms = torch.zeros(len(named), dtype=wide, device=self._ranks.device)
        for position, (name, parameter) in enumerate(named):
            gradient = parameter.grad
            if (
                gradient is not None
                and id(gradient) in given
                and self._weights.holders_of(name)[0] == self._ranks.stage
            ):
                values = gradient.coalesce().values() if gradient.is_sparse else gradient
                norms[position] = torch.linalg.vector_norm(values, order, dtype=torch.promote_types(values.dtype, wide))
        if self._ranks.pipeline is not None:
            dist.all_reduce(norms, group=self._ranks.pipeline)
        return norms

    def norm(self, parameters: Iterable[Tensor]) -> Tensor:
        """The 2-norm over all stages. Collective over a replica."""
        return torch.linalg.vector_norm(self.norms(parameter.grad for parameter in parameters))

    def are_the_models(self, gradients: Iterable[Tensor]) -> bool:
        return set(map(id, gradients)) <= {id(parameter.grad) for parameter in self._root.parameters()}

    def _fill_buckets(self) -> None:
        ranks, named = self._ranks, list(enumerate(self._root.named_parameters()))
        basis = [self._weights.holders_of(name) if parameter.requires_grad else () for _, (name, parameter) in named]
        if basis == self._basis:
            return
        self._basis, self._usual = basis, None
        buckets: dict[Any, list[_Bucket]] = defaultdict(list)
        for index, (_, parameter) in reversed(named):  # roughly the order in which gradients are ready
            stages = tuple(sorted(basis[index]))
            group = ranks.group(ranks.holding(stages), "gradients")
            if group is not None and ranks.stage in stages:
                alike = buckets[stages, parameter.dtype]
                if not alike or alike[-1].size >= BUCKET_BYTES:
                    alike.append(_Bucket(group, tied=len(stages) > 1))
                alike[-1].members[index] = parameter
                alike[-1].size += parameter.numel() * parameter.element_size()
        everything = (bucket for alike in buckets.values() for bucket in alike)
        self._buckets = sorted(everything, key=lambda bucket: (bucket.tied, -min(bucket.members)))

    def _arrive(self, index: int) -> None:
        if not self._final:
            return
        self._arrivals[index] += 1
        while self._usual is not None and len(self._sums) < len(self._buckets):
            bucket = self._buckets[len(self._sums)]
            if bucket.tied or any(self._arrivals[member] < self._usual[member] for member in reversed(bucket.members)):
                return
            self._launch(bucket)

    def _launch_rest(self) -> None:
        for bucket in self._buckets[len(self._sums) :]:
            self._launch(bucket)

    def _launch(self, bucket: _Bucket) -> None:
        parameters = bucket.members.values()
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad.to_dense()).flatten() for p in parameters])
        marks = [(p.grad, 0 if p.grad is None else version_of(p.grad)) for p in parameters]
        flat = flat.detach()
        self._sums.append(_Sum(bucket, flat, dist.all_reduce(flat, group=bucket.group, async_op=True), marks))


def _sparse_sum(own: Tensor | None, total: Tensor, sparse_dims: int, group: Any) -> Tensor:
    """`total` at the entries that any rank has, also where it is zero: a sparse optimizer updates just those."""
    listed = torch.zeros(total.shape[:sparse_dims], dtype=torch.uint8, device=total.device)
    if own is not None:
        listed[tuple(own.coalesce().indices())] = 1
    dist.all_reduce(listed, dist.ReduceOp.MAX, group=group)
    indices = listed.nonzero().T
    return torch.sparse_coo_tensor(
        indices, total[tuple(indices)], total.shape, is_coalesced=True, check_invariants=False
    )
