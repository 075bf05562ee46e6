"""Keep each parameter on the stages that hold it, and move it when another needs it.

The stages that hold a parameter are not known until the first plan is made. Until then, every rank has the whole of a
model that fits. A large model stays *unsharded* instead: only rank 0 has a source for each big parameter, such as a
deferred initialisation, a file or host memory, and the other ranks have placeholders without values.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pp._compat import rnn
from lightning_pp._compat.torch_internals import broadcast_coalesced
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.distributed.transport import Transport
from lightning_pp.errors import PipelineError
from lightning_pp.placeholders import paging
from lightning_pp.placeholders.lazy import make_lazy, source_of, values_of
from lightning_pp.placeholders.tensors import Placeholder
from lightning_pp.placeholders.weights import fill, make_placeholder
from lightning_pp.planning.by_weights import plan_by_weights
from lightning_pp.planning.holders import holders_by_layer, sharing_memory
from lightning_pp.replay.plan import Plan, Request
from lightning_pp.utilities.trees import named_tensors


class Weights:
    """All ranks must call each method that moves something."""

    def __init__(self, root: nn.Module, ranks: Ranks, transport: Transport) -> None:
        self.plan: Plan | None = None
        self.layout: Plan | None = None  # where the weights are: the plan or, until there is one, a split by size
        self.is_spread = False
        self.is_large = False  # if so, no rank is ever given the whole model to train with
        self.copies: list[nn.Module] = []  # copies of the model, such as a running average, which are placed like it
        self.after_planning: Callable[[], None] | None = None
        self.root, self._ranks, self._transport = root, ranks, transport
        self._unsharded: set[str] = set()
        self._placed: dict[tuple[int, str], Tensor] = {}  # keyed by copy and by the name at the time of placing

    @property
    def is_unsharded(self) -> bool:
        return bool(self._unsharded)

    @property
    def is_whole(self) -> bool:
        """Return whether every rank has the whole model."""
        return not (self.is_spread or self._unsharded)

    def tensors(self) -> list[tuple[str, Tensor]]:
        return [entry for m in (self.root, *self.copies) for entry in named_tensors(m)]

    def placed(self) -> list[tuple[str, Tensor]]:
        """Return the tensors that some rank may lack. All ranks get the same list, whatever a hook added or renamed."""
        now = self._by_copy_and_name()
        return [(key[1], now.get(key, tensor)) for key, tensor in self._placed.items()]

    def fetchable(self) -> list[Tensor]:
        """Return the tensors that may be placeholders on some rank."""
        names = self._unsharded or (self.layout.local_only if self.layout else ())
        return [tensor for name, tensor in self.placed() if name in names]

    def check_names(self) -> None:
        now = dict(self.root.named_parameters(remove_duplicate=False)) if self._placed else {}
        for (copy, name), tensor in self._placed.items():
            if (
                not copy
                and name not in now
                and isinstance(tensor, nn.Parameter)
                and id(tensor) in map(id, now.values())
            ):
                raise PipelineError(
                    f"The parameter `{name}` has been renamed, as by pruning or a parametrization, while the model is "
                    "spread over the stages. Do that between two calls of `fit`."
                )

    def keep_on_rank_zero(self) -> None:
        """Keep the big parameters only on rank 0, and off the device. Call this before the module moves there."""
        self.is_large = True
        sharing = set().union(*self._ranks.exchange(set().union(*sharing_memory(self.root))))  # sending unties them
        for name, tensor in self.tensors():
            source = source_of(tensor)
            if paging.is_big_parameter(tensor) and name not in sharing:
                self._unsharded.add(name)
                if self._ranks.rank:
                    make_placeholder(tensor, name, self._ranks.device)
                elif source or tensor.device != self._ranks.device:
                    make_lazy(tensor, source or tensor.data.detach, self._ranks.device, name)
        self._note_placed(self._unsharded)

    def take_over(self, plan: Plan) -> None:
        """Adopt the plan of an earlier run that left the model spread over the stages."""
        self.plan, self.layout, self.is_spread, self.is_large = plan, plan, True, True
        self._note_placed(plan.holders)

    def start_alike(self) -> None:
        """Give every rank the weights of rank 0, as DDP does."""
        if self._ranks.size > 1 and not self.is_spread:
            tensors = [tensor.detach() for name, tensor in self.tensors() if name not in self._unsharded]
            broadcast_coalesced(dist.group.WORLD, [tensor for tensor in tensors if not tensor.is_cpu])
            broadcast_coalesced(self._ranks.host, [tensor for tensor in tensors if tensor.is_cpu])

    def follow_first_replica(self) -> None:
        """Give every replica the buffers of the first replica, as DDP does."""
        if self._ranks.replicas > 1:
            broadcast_coalesced(self._ranks.peers, [b for b in self.root.buffers() if not isinstance(b, Placeholder)])

    def holders_of(self, name: str) -> tuple[int, ...]:
        everyone = tuple(range(self._ranks.stages))
        return self.layout.holders.get(name, everyone) if self.layout else everyone

    def is_local_only(self, name: str) -> bool:
        return self.is_spread and self.layout is not None and name in self.layout.local_only

    def owner_of(self, name: str, replica: int) -> int:
        """Return the rank from which this replica fetches the tensor."""
        return 0 if name in self._unsharded else self._ranks.rank_of(self.holders_of(name)[0], replica)

    def spread(self, plan: Plan, optimizers: Sequence[Optimizer]) -> None:
        """Move the weights to follow a new plan. A stage that newly holds a parameter gets its optimizer state too."""
        is_new = plan.holders != (self.layout.holders if self.layout else None)
        self._move(plan, optimizers)
        if is_new:
            rnn.flatten_held(self.root)
        self.plan, then, self.after_planning = plan, self.after_planning, None
        if then is not None:
            then()
        if self.is_large:
            paging.trim_heap()

    def spread_by_size(self) -> None:
        """Spread an unsharded model by the size of its layers, for code that runs before there is a plan."""
        if self._unsharded:
            stopgap = plan_by_weights(self.root, Request(self._ranks.stages), is_training=False)
            self._move(holders_by_layer(self.root, stopgap, ()), ())

    def _move(self, plan: Plan, optimizers: Sequence[Optimizer]) -> None:
        ranks = self._ranks
        if self.layout is None:
            self._follow_last_stage()
        for name, tensor in (entry for entry in self.tensors() if entry[0] in plan.holders):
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
                if self.is_local_only(name):  # at once, or a stage would hold its old share beside its new one
                    make_placeholder(tensor, name, ranks.device)
        self.layout, self.is_spread = plan, ranks.stages > 1
        self._hand_out_unsharded(ranks.device)
        self._note_placed(plan.holders)
        for name, tensor in self.tensors() if self.is_spread else ():
            if name in plan.local_only and ranks.stage not in self.holders_of(name):
                make_placeholder(tensor, name, ranks.device)

    def reassemble(self) -> None:
        """Give every rank the whole model permanently, on the host. Optimizer state and gradients do not move."""
        self._hand_out_unsharded(torch.device("cpu"))
        for name, tensor in self.placed() if self.is_spread else ():
            holders = self.holders_of(name)
            for stage in (stage for stage in range(self._ranks.stages) if stage not in holders):
                self._copy(tensor, holders[0], stage, on_host=isinstance(tensor, Placeholder))
        self.is_spread = False

    def hand_out(self, name: str, make: Callable[[], Any]) -> Any:
        """Call `make` on rank 0. Return its result on each rank that holds this parameter, and None elsewhere."""
        ranks = self._ranks
        targets = ranks.holding(self.holders_of(name))
        if ranks.rank != 0:
            return self._transport.receive_object(0, on_host=True) if ranks.rank in targets else None
        item = make()
        for target in sorted(set(targets) - {0}):
            self._transport.send_object(item, target)
        return item if 0 in targets else None

    def merge_optimizer_state(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Merge the stages' optimizer `state_dict`s on the last stage. All stages of a replica must call this."""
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
        """Send the source stage's item to the target stage. Return it there, and None elsewhere."""
        ranks = self._ranks
        if ranks.stage == source:
            self._transport.send_object(item, ranks.rank_of(target))
        return self._transport.receive_object(ranks.rank_of(source), on_host) if ranks.stage == target else None

    def _by_copy_and_name(self) -> dict[tuple[int, str], Tensor]:
        return {(n, name): t for n, model in enumerate((self.root, *self.copies)) for name, t in named_tensors(model)}

    def _note_placed(self, names: Collection[str]) -> None:
        self._placed = {key: tensor for key, tensor in self._by_copy_and_name().items() if key[1] in names}

    def _follow_last_stage(self) -> None:
        """Broadcast the last stage's weights, since a hook may have changed them differently on each rank."""
        ranks = self._ranks
        if ranks.pipeline is None:
            return
        own = {
            (name, tensor.shape, tensor.dtype): tensor.detach()
            for name, tensor in named_tensors(self.root)
            if not isinstance(tensor, Placeholder)
            and name not in self._unsharded
            and tensor.device.type == ranks.device.type
        }
        everyone = ranks.exchange(list(own))
        shared = set(own).intersection(*everyone)
        broadcast_coalesced(ranks.pipeline, [own[key] for key in everyone[0] if key in shared])

    def _hand_out_unsharded(self, device: torch.device) -> None:
        for name, tensor in self.placed() if self._unsharded else ():
            values = self.hand_out(name, functools.partial(values_of, tensor))
            if values is None:
                make_placeholder(tensor, name, self._ranks.device)
            else:
                fill(tensor, values.to(device))
        self._unsharded = set()

    def _copy(self, tensor: Tensor, source: int, target: int, on_host: bool = False) -> None:
        data = self.pass_on(tensor.detach() if self._ranks.stage == source else None, source, target, on_host)
        if data is not None:
            with torch.no_grad():
                fill(tensor, data)
