"""Run the user's collectives over the ranks that hold the same stage, which is one rank of each replica."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_pp.distributed.failures import AbandonedError
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.replay.intercept import Handler
from lightning_pp.runtime.stage import Stage
from lightning_pp.trainer.coordination.counting import Counting
from lightning_pp.utilities.call_sites import call_site


class Collectives:
    def __init__(self, ranks: Ranks, counting: Counting, stage: Stage | None) -> None:
        """`stage` is None during the `setup` hooks, which run before it is built."""
        self._ranks, self._counting, self._stage = ranks, counting, stage

    @property
    def _alone(self) -> bool:
        """Whether to skip communication. Planning runs on one rank, and assumes that all replicas have its values."""
        return self._ranks.replicas == 1 or bool(self._stage and self._stage.is_planning)

    def reduce(self, tensor: Tensor, operation: Any, stock: Callable[[Tensor, Any, Any], Tensor]) -> Tensor:
        def run(tensor: Tensor) -> Tensor:
            if self._alone:
                return tensor
            self.meet()
            return stock(tensor, self._ranks.peers, operation)

        handler = self._stage.interceptor.handler if self._stage else Handler()
        return handler.function("reduce", run, (tensor,), {})

    def all_gather(self, tensor: Tensor, sync_grads: bool) -> Tensor:
        return _AllGather.apply(tensor if sync_grads else tensor.detach(), self)

    def gather_metric_state(self, function: Callable[..., list[Tensor]] | None, tensor: Tensor) -> list[Tensor]:
        if self._alone:
            return [tensor] * self._ranks.replicas
        self.meet()
        with self._counting.as_in_hooks():
            return (function or gather_all_tensors)(tensor, group=self._ranks.peers)

    def stack(self, tensor: Tensor) -> Tensor:
        stacked = torch.stack([tensor] * self._ranks.replicas).contiguous()
        if not self._alone:
            self.meet()
            dist.all_gather(list(stacked), tensor.contiguous(), group=self._ranks.peers)
        return stacked

    def own_share(self, gradients: Tensor) -> Tensor:
        if not self._alone:
            self.meet()
            gradients = gradients.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(gradients, group=self._ranks.peers)
        return gradients[self._ranks.replica]

    def meet(self) -> None:
        if self._stage is not None:
            self._stage.lockstep.barrier()
        self._ranks.settle()
        if self._ranks.in_batch and not self._ranks.barrier.attend():
            raise AbandonedError(
                f"{call_site()} gathers or reduces over the replicas, but one of them did not make that call. Every "
                "replica must make the same calls, on the same number of micro-batches."
            )


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, collectives: Collectives) -> Tensor:
        ctx.collectives = collectives
        return collectives.stack(tensor)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.collectives.own_share(gradients), None
