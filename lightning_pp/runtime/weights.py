"""Keep each parameter on the stages that hold it, and move it when another needs it."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pp.partition.ghosts import Absent, fill, vacate
from lightning_pp.partition.plan import Plan
from lightning_pp.runtime.ranks import Ranks
from lightning_pp.runtime.transport import Transport
from lightning_pp.torch_private import broadcast_coalesced


class Weights:
    """Every method is collective over a replica, unless it says otherwise."""

    def __init__(self, root: nn.Module, ranks: Ranks, transport: Transport) -> None:
        self.plan: Plan | None = None
        self.is_spread = False
        self.copies: list[nn.Module] = []  # of the model, such as a running average. Their tensors go where its own do.
        self._root, self._ranks, self._transport = root, ranks, transport
        self._whole = set(range(ranks.stages))  # the stages that have the whole model at present

    def start_alike(self) -> None:
        """Give every rank the weights of rank 0, as DDP does. Collective over the world."""
        if self._ranks.size > 1:
            tensors = [tensor.detach() for _, tensor in self._tensors()]
            broadcast_coalesced(dist.group.WORLD, [tensor for tensor in tensors if not tensor.is_cpu])
            broadcast_coalesced(self._ranks.host, [tensor for tensor in tensors if tensor.is_cpu])

    def follow_first_replica(self) -> None:
        """DDP's rule for buffers. Collective over the ranks that hold this stage."""
        if self._ranks.replicas > 1:
            broadcast_coalesced(self._ranks.peers, [b for b in self._root.buffers() if not isinstance(b, Absent)])

    def holders_of(self, name: str) -> tuple[int, ...]:
        everyone = tuple(range(self._ranks.stages))
        return self.plan.holders.get(name, everyone) if self.plan else everyone

    def spread(self, plan: Plan, optimizers: Sequence[Optimizer]) -> None:
        """Follow a new plan. A stage that newly holds a parameter gets its optimizer state too."""
        ranks = self._ranks
        for name, tensor in (entry for entry in self._tensors() if entry[0] in plan.holders):
            holders, before = plan.holders[name], self.holders_of(name)
            for stage in (stage for stage in holders if stage not in before):
                self._copy(tensor, before[0], stage)
                for optimizer in optimizers:
                    state = self.pass_on(optimizer.state.get(tensor), before[0], stage)
                    if state:
                        optimizer.state[tensor] = state
            if ranks.stage not in holders:
                for optimizer in optimizers:
                    optimizer.state.pop(tensor, None)
        self.plan, self.is_spread = plan, ranks.stages > 1
        self._whole = set(range(ranks.stages))
        self.give_back()

    def lend(self, stages: Collection[int], on_host: bool = False) -> None:
        """Give these stages the whole model, one tensor at a time, until `give_back`."""
        wanting = sorted(set(stages) - self._whole)
        for name, tensor in self._tensors() if wanting else ():
            holders = self.holders_of(name)
            for stage in (stage for stage in wanting if stage not in holders):
                self._copy(tensor, holders[0], stage, on_host and isinstance(tensor, Absent))
        self._whole.update(stages)

    def give_back(self) -> None:
        """Drop what this stage does not hold. It involves no other rank, but all must do it."""
        if self.plan is not None and self.is_spread and self._whole:
            for name, tensor in self._tensors():
                if name in self.plan.ghosted and self._ranks.stage not in self.holders_of(name):
                    vacate(tensor, name, self._ranks.device)
            self._whole = set()

    def reassemble(self) -> None:
        """Give every stage the whole model for good. Optimizer state and gradients stay where they are."""
        self.lend(range(self._ranks.stages))
        self.is_spread = False

    def merge_optimizer_state(self, saved: dict[str, Any]) -> dict[str, Any]:
        """On the last stage, the whole model's `state_dict` from each stage's. They index parameters alike."""
        ranks = self._ranks
        if not ranks.is_last:
            for entry in (*saved["state"].items(), None):
                self._transport.send_object(entry, ranks.rank_of(ranks.last_stage))
            return saved
        merged = dict(saved["state"])
        for stage in range(ranks.last_stage):
            while entry := self._transport.receive_object(ranks.rank_of(stage), on_host=True):
                merged[entry[0]] = merged.get(entry[0]) or entry[1]
        return {**saved, "state": dict(sorted(merged.items(), key=lambda item: (isinstance(item[0], str), item[0])))}

    def pass_on(self, item: Any, source: int, target: int, on_host: bool = False) -> Any:
        """The source's item on the target, and None elsewhere."""
        ranks = self._ranks
        if ranks.stage == source:
            self._transport.send_object(item, ranks.rank_of(target))
        return self._transport.receive_object(ranks.rank_of(source), on_host) if ranks.stage == target else None

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for model in (self._root, *self.copies):
            yield from model.named_parameters()
            yield from model.named_buffers()

    def _copy(self, tensor: Tensor, source: int, target: int, on_host: bool = False) -> None:
        data = self.pass_on(tensor.detach() if self._ranks.stage == source else None, source, target, on_host)
        if data is not None:
            with torch.no_grad():
                fill(tensor, data)
