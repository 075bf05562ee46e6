"""Add up the gradients of an optimizer step's micro-batches one by one, in the same order on every layout.

Floating-point sums depend on their order, so micro-batch m of replica r, out of D replicas, always comes at place
m·D + r in its batch. After each backward the replicas exchange slices, so that each adds all D terms for its own slice
of the parameters. Every sum starts from +0 and so is never -0, which makes the zeros that stand for a missing term
change no bit. Between batches the running sum is kept in `.grad`.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from typing_extensions import override

from lightning_pp.distributed.ranks import Ranks
from lightning_pp.parameters.placement import Weights
from lightning_pp.parameters.reducer import GradientReducer, Tally, sparse_everywhere
from lightning_pp.parameters.shares import gradient_type
from lightning_pp.replay.bitwise import BitwiseChunks
from lightning_pp.replay.chunks import Worker
from lightning_pp.replay.plan import Route
from lightning_pp.schedule.actions import Action, Kind


class _Sum:
    """This holds a replica's slice of the running sum, for the parameters of one dtype that one chunk uses first."""

    def __init__(
        self, parameters: dict[str, nn.Parameter], start: Mapping[str, Tensor], ranks: Ranks, group: Any
    ) -> None:
        self._parameters, self._group = parameters, group
        self._sizes = [parameter.numel() for parameter in parameters.values()]
        self._length = -(-sum(self._sizes) // ranks.replicas)
        # Allocate once per batch: new buffers for each micro-batch would fragment the heap between the activations.
        first = next(iter(parameters.values()))
        self._own = first.new_empty(ranks.replicas, self._length, dtype=gradient_type(first))
        self._own.view(-1)[sum(self._sizes) :] = 0
        self._parts = self._split(self._own.view(-1))
        self._fill(start)
        if group is not None:
            self._slice, self._terms = self._own[ranks.replica].clone(), torch.empty_like(self._own)
        self._arriving: dist.Work | None = None

    def add(self, gradients: Mapping[str, Tensor]) -> None:
        if self._group is None:
            for name in self._parts.keys() & gradients.keys():
                self._parts[name] += gradients[name].to_dense()
            return
        self._take_arrivals()
        self._fill(gradients)
        self._arriving = dist.all_to_all_single(self._terms, self._own, group=self._group, async_op=True)

    def totals(self) -> dict[str, Tensor]:
        if self._group is not None:
            self._take_arrivals()
            del self._terms
            dist.all_gather(list(self._own), self._slice, group=self._group)
        return self._parts

    def _take_arrivals(self) -> None:
        if self._arriving is not None:
            work, self._arriving = self._arriving, None
            work.wait()
            for term in self._terms:
                self._slice += term

    def _fill(self, gradients: Mapping[str, Tensor]) -> None:
        for name, part in self._parts.items():
            part.copy_(gradients[name].to_dense()) if name in gradients else part.zero_()

    def _split(self, flat: Tensor) -> dict[str, Tensor]:
        parts = flat[: sum(self._sizes)].split(self._sizes)
        return {name: part.view(p.shape) for (name, p), part in zip(self._parameters.items(), parts, strict=True)}


class OrderedReducer(GradientReducer):
    def __init__(self, root: nn.Module, ranks: Ranks, weights: Weights) -> None:
        self._root, self._ranks, self._weights = root, ranks, weights
        self._group = ranks.peers_for("gradients")
        self._resting: dict[str, int] = {}  # parameter -> the stage whose `.grad` has its running sum
        self._start: dict[str, Tensor] = {}
        self._sums: dict[int, list[_Sum]] = {}
        self._present: dict[str, int | None] = {}
        self._closes_window = False

    @override
    @contextlib.contextmanager
    def adding(self, route: Route, closes_window: bool, must_undo: bool) -> Iterator[None]:
        self._closes_window = closes_window
        parameters = dict(self._root.named_parameters())
        stages = {name: route.placement[route.homes.get(name, 0)] for name in parameters}
        if stages != self._resting:  # a new plan may have moved a running sum during gradient accumulation
            self._copy_to_holders()
        self._resting, self._start = stages, {}
        alike: dict[tuple[int, torch.dtype], dict[str, nn.Parameter]] = defaultdict(dict)
        for name, parameter in parameters.items():
            if stages[name] == self._ranks.stage:
                if parameter.grad is not None:
                    self._start[name] = parameter.grad
                if parameter.requires_grad or name in self._start:
                    alike[route.homes.get(name, 0), gradient_type(parameter)][name] = parameter
            parameter.grad = None
        self._sums, self._present = defaultdict(list), {}
        for (chunk, _), members in alike.items():
            self._sums[chunk].append(_Sum(members, self._start, self._ranks, self._group))
        self._note_present(self._start)
        yield

    @override
    def after(self, action: Action, worker: Worker) -> None:
        if action.kind is Kind.BACKWARD:
            assert isinstance(worker, BitwiseChunks)
            gradients, worker.gradients = worker.gradients, {}
            self._note_present(gradients)
            for running in self._sums[action.chunk]:
                running.add(gradients)

    @override
    def tally(self) -> Tally:
        return Tally(self._present, outdated=False)

    @override
    def drop(self) -> bool:
        self._totals()
        for name, parameter in self._root.named_parameters():
            parameter.grad = self._start.get(name)
        self._start = {}
        return True

    @override
    def collect(self, tallies: Sequence[Tally]) -> None:
        present = sparse_everywhere(tallies)
        for name, total in self._totals().items():
            parameter = self._root.get_parameter(name)
            if name in present:
                dims = present[name]
                parameter.grad = (
                    total.to_sparse(dims) if dims else torch.empty_like(parameter, dtype=total.dtype).copy_(total)
                )
        self._start = {}
        if self._closes_window:
            self._copy_to_holders()

    def _copy_to_holders(self) -> None:
        """Give each copy of a tied parameter the sum."""
        for name, parameter in self._root.named_parameters() if self._resting else ():
            for stage in (stage for stage in self._weights.holders_of(name) if stage != self._resting[name]):
                gradient = self._weights.pass_on(parameter.grad, self._resting[name], stage)
                if stage == self._ranks.stage:
                    parameter.grad = gradient

    def _totals(self) -> dict[str, Tensor]:
        sums, self._sums = self._sums, {}
        return {name: total for alike in sums.values() for one in alike for name, total in one.totals().items()}

    def _note_present(self, gradients: Mapping[str, Tensor]) -> None:
        for name, gradient in gradients.items():
            self._present[name] = self._present.get(name, True) and (gradient.is_sparse and gradient.sparse_dim())
