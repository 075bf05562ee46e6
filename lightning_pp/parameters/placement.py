"""Keep each parameter on the stages that hold it, and move it when another needs it.

The stages that hold a parameter are not known until the first plan is made. Until then, every rank has the whole of a
model that fits. A large model stays *unsharded* instead: only rank 0 has a source for each big parameter, such as a
deferred initialisation, a file or host memory, and the other ranks have placeholders without values.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_pp._compat import rnn
from lightning_pp._compat.torch_internals import broadcast_coalesced
from lightning_pp.distributed.gathering import begin_exchange
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.distributed.transport import Transport
from lightning_pp.errors import PipelineError
from lightning_pp.parameters.delivery import deliver
from lightning_pp.placeholders import paging
from lightning_pp.placeholders.lazy import derive, make_lazy, source_of, values_of
from lightning_pp.placeholders.sources import InFile
from lightning_pp.placeholders.tensors import Placeholder
from lightning_pp.placeholders.weights import fill, make_placeholder
from lightning_pp.planning.by_weights import plan_by_weights
from lightning_pp.planning.holders import holders_by_layer, sharing_memory
from lightning_pp.replay.plan import Plan, Request
from lightning_pp.sharding.boxes import Box, Piece, Split
from lightning_pp.sharding.recording import splits_of
from lightning_pp.utilities.trees import named_tensors


class Weights:
    """All ranks must call each method that moves something."""

    def __init__(self, root: nn.Module, ranks: Ranks, transport: Transport) -> None:
        self.plan: Plan | None = None
        self.layout: Plan | None = None  # where the weights are: the plan or, until there is one, a split by size
        self.is_spread = False
        self.is_large = False  # if so, no rank is ever given the whole model to train with
        self.copies: list[nn.Module] = []  # copies of the model, such as a running average, which are placed like it
        self.splits: dict[str, Split] = {}  # the tensors that tensor parallelism divides
        self.after_planning: Callable[[], None] | None = None
        self.root, self._ranks, self._transport = root, ranks, transport
        self._unsharded: set[str] = set()
        self._is_taken_over = False
        self._placed: dict[tuple[int, str], Tensor] = {}  # keyed by copy and by the name at the time of placing

    @property
    def is_unsharded(self) -> bool:
        return bool(self._unsharded)

    @property
    def is_whole(self) -> bool:
        """Return whether every rank has the whole model."""
        return not (self.is_spread or self._unsharded or self._cut_tensors())

    def tensors(self) -> list[tuple[str, Tensor]]:
        return [entry for m in (self.root, *self.copies) for entry in named_tensors(m)]

    def by_key(self, module: nn.Module) -> dict[str, tuple[str, Tensor]]:
        """Return the tensors of a module's `state_dict` with their names here, which wrappers can make differ."""
        names = {id(tensor): name for name, tensor in named_tensors(self.root)}
        return {key: (names[id(t)], t) for key, t in module.state_dict(keep_vars=True).items() if id(t) in names}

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
                    make_lazy(tensor, source or InFile.of(tensor.data) or tensor.data.detach, self._ranks.device, name)
        self._note_placed(self._unsharded)

    def take_over(self, plan: Plan) -> None:
        """Adopt the plan of an earlier run that left the model spread over the stages."""
        self.plan, self.layout, self.is_spread, self.is_large = plan, plan, self._ranks.stages > 1, True
        self._is_taken_over = True
        self._note_placed(plan.holders)

    def start_alike(self) -> None:
        """Give every rank the weights of rank 0, as DDP does."""
        if self._ranks.size > 1 and not self._is_taken_over:
            tensors = [t.detach() for name, t in self.tensors() if name not in self._unsharded and not is_lazy(t)]
            broadcast_coalesced(dist.group.WORLD, [tensor for tensor in tensors if not tensor.is_cpu])
            broadcast_coalesced(self._ranks.host, [tensor for tensor in tensors if tensor.is_cpu])

    def cut_into_shards(self) -> None:
        """Keep only this rank's shard of what tensor parallelism divides. Call this once all ranks start alike."""
        ranks, self.splits = self._ranks, splits_of(self.root)
        tensors = dict(named_tensors(self.root))

        def cut(name: str) -> None:
            if name in self.splits and tensors[name].shape == self.splits[name].shape:
                derive(tensors[name], self.splits[name].box(ranks.shard).cut)

        if ranks.shards > 1:  # the first rank of each shard becomes the source of that shard's unsharded weights
            unsharded = {name: tensor for name, tensor in tensors.items() if name in self._unsharded}
            wanted = unsharded.keys() if 0 < ranks.rank < ranks.shards else ()
            for name, whole in deliver(unsharded, wanted, 0, ranks, self._transport):
                if name in self.splits:
                    derive(whole, self.splits[name].box(ranks.shard).cut)
                cut(name)
                make_lazy(tensors[name], source_of(whole) or whole.detach, ranks.device, name)
        for name in self.splits:
            cut(name)

    def follow_first_replica(self) -> None:
        """Give every replica the buffers of the first replica, as DDP does."""
        if self._ranks.replicas > 1:
            broadcast_coalesced(self._ranks.peers, [b for b in self.root.buffers() if not isinstance(b, Placeholder)])

    def holders_of(self, name: str) -> tuple[int, ...]:
        everyone = tuple(range(self._ranks.stages))
        return self.layout.holders.get(name, everyone) if self.layout else everyone

    def is_local_only(self, name: str) -> bool:
        return self.is_spread and self.layout is not None and name in self.layout.local_only

    def owner_of(self, name: str, rank: int) -> int:
        """Return the rank from which this one fetches the tensor."""
        ranks = self._ranks
        return rank % ranks.shards if name in self._unsharded else ranks.in_pipeline_of(rank, self.holders_of(name)[0])

    def box_of(self, name: str, tensor: Tensor) -> Box:
        """Return the part of the whole tensor that this rank's shard computes with."""
        return self.splits[name].box(self._ranks.shard) if name in self.splits else Box.around(tensor.shape)

    def whole_on_rank_zero(self, name: str, tensor: Tensor) -> Tensor | None:
        """Return a weight's values on rank 0's host, put together from its shards, and None on the other ranks."""
        ranks, whole = self._ranks, None
        is_cut = name in self.splits and tensor.shape != self.splits[name].shape
        for shard in range(ranks.shards if is_cut else 1):
            owner = self.owner_of(name, shard) if self.is_spread or self._unsharded else shard
            values = values_of(tensor) if ranks.rank == owner else None
            if owner and ranks.rank in (0, owner):
                values = (
                    self._transport.send_object(values, 0)
                    if ranks.rank
                    else self._transport.receive_object(owner, True)
                )
            if ranks.rank == 0:
                assert values is not None
                whole = Piece(values, self.splits[name].box(shard)).put_into(whole) if is_cut else values.cpu()
        return whole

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

    def leave_for(self, plan: Plan, optimizers: Sequence[Optimizer]) -> None:
        """Move the weights to a plan with other cuts. Call this between two optimizer steps, and then `spread`."""
        assert self.layout is not None
        # A buffer that no layer changes any more is on every stage again.
        released = dict.fromkeys(self.layout.local_only - plan.local_only, tuple(range(self._ranks.stages)))
        gradients = []  # nothing zeroes those of a parameter that no optimizer has yet
        for name, parameter in self.root.named_parameters():
            source, holders = self.holders_of(name)[0], plan.holders.get(name, ())
            if name in self.layout.holders and holders and source not in holders:
                gradients.append((parameter, self.pass_on(parameter.grad, source, holders[0])))
        self._move(dataclasses.replace(plan, holders={**plan.holders, **released}), optimizers)
        for parameter, gradient in gradients:
            if gradient is not None:
                parameter.grad = gradient
        rnn.flatten_held(self.root)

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
        for name, tensor in self._cut_tensors():
            piece = Piece(tensor.detach().to("cpu", copy=True), self.box_of(name, tensor))
            pieces = begin_exchange(piece, self._ranks.shards_for("reassembly", "gloo"))()
            tensor.grad = None
            fill(
                tensor, functools.reduce(lambda whole, each: each.put_into(whole), pieces[1:], pieces[0].put_into(None))
            )

    def give_up_plan(self, optimizers: Sequence[Optimizer]) -> None:
        """Give every stage all weights and optimizer state, as before the first plan."""
        if self.layout is not None:
            everywhere = dict.fromkeys(self.layout.holders, tuple(range(self._ranks.stages)))
            self._move(dataclasses.replace(self.layout, holders=everywhere), optimizers)
        self.plan, self.layout, self.is_spread, self._placed = None, None, False, {}

    def pass_on(self, item: Any, source: int, target: int, on_host: bool = False) -> Any:
        """Send the source stage's item to the target stage. Return it there, and None elsewhere."""
        ranks = self._ranks
        if ranks.stage == source:
            self._transport.send_object(item, ranks.rank_of(target))
        return self._transport.receive_object(ranks.rank_of(source), on_host) if ranks.stage == target else None

    def _cut_tensors(self) -> list[tuple[str, Tensor]]:
        tensors = named_tensors(self.root) if self.splits else ()
        return [(name, t) for name, t in tensors if name in self.splits and t.shape != self.splits[name].shape]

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
        if not self._unsharded:
            return
        ranks, placed = self._ranks, self.placed()
        held = {index for index, (name, _) in enumerate(placed) if ranks.stage in self.holders_of(name)}
        tensors = {index: tensor for index, (_, tensor) in enumerate(placed)}
        arrived = dict(deliver(tensors, held, ranks.shard, ranks, self._transport))
        with ranks.all_or_none("while reading or initialising the weights"):
            for index, (name, tensor) in enumerate(placed):
                if index not in held:
                    make_placeholder(tensor, name, ranks.device)
            for index in sorted(held, key=lambda index: -placed[index][1].nbytes):  # while there is room for a cast
                fill(placed[index][1], values_of(arrived.pop(index)).to(device))
        self._unsharded = set()

    def _copy(self, tensor: Tensor, source: int, target: int, on_host: bool = False) -> None:
        data = self.pass_on(tensor.detach() if self._ranks.stage == source else None, source, target, on_host)
        if data is not None:
            with torch.no_grad():
                fill(tensor, data)
