"""Divide the stages' gradients and compute their norms, as if they belonged to one model."""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from lightning_pp.distributed.hang_report import waits_for
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.errors import PipelineError
from lightning_pp.lockstep.session import Lockstep
from lightning_pp.parameters.placement import Weights
from lightning_pp.parameters.shares import Shares
from lightning_pp.utilities.fingerprints import Fingerprint


class Gradients:
    def __init__(
        self,
        ranks: Ranks,
        weights: Weights,
        shares: Shares,
        lockstep: Lockstep,
        optimizers: Callable[[], Sequence[Optimizer]],
    ) -> None:
        self._root, self._ranks, self._weights, self._lockstep = weights.root, ranks, weights, lockstep
        self._optimizers, self._shares = optimizers, shares
        self._shards = ranks.shards_for("norms") if ranks.shards > 1 else None

    def unregistered(self) -> list[Tensor]:
        """Return the optimizers' tensors that are not parameters of the module. Every stage has their gradients."""
        registered = set(map(id, self._root.parameters()))
        groups = (group for optimizer in self._optimizers() for group in optimizer.param_groups)
        return [t for group in groups for t in group["params"] if id(t) not in registered and t.requires_grad]

    def divide(self, divisor: float) -> None:
        """Divide all gradients. A divisor of zero means that the batches had no weight, and sets them to None."""
        _divide(self._root.parameters(), divisor)
        _divide(self.unregistered(), divisor / self._ranks.replicas)  # as under DDP, each replica has its own

    @waits_for("the other stages' share of the gradients' norm")
    def norms(self, gradients: Iterable[Tensor | None], order: float = 2.0) -> Tensor:
        """Return a vector with the norms of the given gradients. Every rank must call this.

        Each parameter has one entry, set by its first stage, so a tied weight counts once in any layout.
        """
        is_whole = self._lockstep.is_running  # in lockstep every stage sees every gradient
        if not is_whole:
            self._ranks.settle()
        shares = self._shares
        given, named = set(map(id, gradients)), list(self._root.named_parameters())
        wide = torch.float64 if any(p.dtype in (torch.float64, torch.complex128) for _, p in named) else torch.float32
        norms = torch.zeros(len(named), dtype=wide, device=self._ranks.device)
        for position, (name, parameter) in enumerate(named):
            gradient = parameter.grad
            is_counted_here = is_whole or self._weights.holders_of(name)[0] == self._ranks.stage
            is_counted_here &= name in self._weights.splits or not self._ranks.shard
            if gradient is not None and id(gradient) in given and is_counted_here:
                if shares.scatters_gradients and (shares.divides(gradient.shape) or shares.own):
                    gradient = shares.of(gradient.to_dense()) if shares.divides(gradient.shape) else None
                norms[position] = 0 if gradient is None else _norm(gradient, order, wide)
        if self._ranks.pipeline is not None and not is_whole:
            dist.all_reduce(norms, group=self._ranks.pipeline)
        for group in filter(None, (self._shards, shares.group if shares.scatters_gradients else None)):
            parts = norms.new_empty(group.size(), len(norms))
            dist.all_gather(list(parts), norms, group)
            norms = torch.linalg.vector_norm(parts, order, dim=0)
        others = [t.grad for t in self.unregistered() if t.grad is not None and id(t.grad) in given]
        return torch.cat([norms, *(_norm(gradient, order, wide).to(norms).reshape(1) for gradient in others)])

    def norm(self, parameters: Iterable[Tensor]) -> Tensor:
        """Return the gradients' 2-norm over all stages. Every rank must call this."""
        return torch.linalg.vector_norm(self.norms(parameter.grad for parameter in parameters))

    def compare_shards(self) -> None:
        """Raise unless the tensor-parallel shards agree on whole weights' gradients. Every rank must call this."""
        ranks, named = self._ranks, self._root.named_parameters()
        whole = {name: p.grad for name, p in named if p.grad is not None and name not in self._weights.splits}
        everyone = ranks.exchange(
            {name: (Fingerprint.of(g), self._root.get_parameter(name).dtype) for name, g in whole.items()}
        )
        for rank, prints in enumerate(everyone):
            firsts = everyone[rank - rank % ranks.shards]
            noise = 0.01 * max((each.norm for each, _ in firsts.values()), default=0)
            for name, (own, dtype) in prints.items():
                first, tolerance = firsts.get(name, [Fingerprint()])[0], max(1e-3, 2 * torch.finfo(dtype).eps)
                if own.distance(first) > tolerance * (first.norm + noise):
                    message = (
                        f"The tensor-parallel shards have different gradients for `{name}`, which each holds whole. "
                        "Combine it with a shard's values only in torch's operators or as an autograd Function's "
                        "argument, or leave that layer out of the plan."
                    )
                    raise ranks.agree_on(PipelineError(message))

    def are_the_models(self, gradients: Iterable[Tensor]) -> bool:
        return set(map(id, gradients)) <= {id(t.grad) for t in (*self._root.parameters(), *self.unregistered())}


def _divide(tensors: Iterable[Tensor], divisor: float) -> None:
    for tensor in tensors if divisor != 1 else ():
        if tensor.grad is not None:
            tensor.grad = tensor.grad.div_(divisor) if divisor else None


def _norm(gradient: Tensor, order: float, wide: torch.dtype) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return torch.linalg.vector_norm(values, order, dtype=torch.promote_types(values.dtype, wide))
