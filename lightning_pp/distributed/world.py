"""Map ranks to stages and replicas, and create the process groups between them."""

import atexit
import contextlib
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_pp.distributed import network
from lightning_pp.errors import PipelineError
from lightning_pp.sharding.recording import MESH_DIMENSIONS

# Groups hold threads and sockets, so every Trainer in a process shares them. The key begins with the world group.
_groups: dict[tuple[Any, ...], Any] = {}
Item = TypeVar("Item")
_NEVER_SENT = 2**20  # a gloo tag


@atexit.register
def _let_gloo_finish() -> None:
    """gloo's threads need the GIL to free a finished collective's tensors, and abort the process if Python has gone."""
    if _groups:
        time.sleep(0.1)


def is_our_group(group: Any) -> bool:
    return any(group is own for own in _groups.values())


def _new_group(members: list[int], timeout: timedelta | None, backend: str | None) -> Any:
    """Create a group that connects when it is first used, and involves only its members.

    Lightning binds the default group to a device. Torch would then split every new group from NCCL's communicator of
    all ranks. For a gloo group, only the ranks outside it would call that collective.
    """
    world: Any = dist.group.WORLD
    device, world.bound_device_id = world.bound_device_id, None
    try:
        group = dist.new_group(members, timeout=timeout, backend=backend)
    finally:
        world.bound_device_id = device
    if backend is None and isinstance(group, dist.ProcessGroup):
        group.bound_device_id = device  # a barrier would have to guess it
    return group


def count_replicas(world_size: int, stages: int, shards: int = 1) -> int:
    if world_size % shards:
        raise PipelineError(
            f"`tensor_parallel_size={shards}` does not divide the {world_size} ranks (devices times nodes). Use a "
            f"multiple of {shards} devices."
        )
    if world_size % (stages * shards):
        fits = ", ".join(str(count) for count in range(1, world_size + 1) if world_size % (count * shards) == 0)
        raise PipelineError(
            f"`stages={stages}` does not divide the {world_size} ranks (devices times nodes) into whole pipelines. "
            f"Set `stages` to one of {fits}, or use a multiple of {stages * shards} devices."
        )
    return world_size // (stages * shards)


class World:
    """Each rank is one *shard* of one stage of one replica. Without tensor parallelism a stage has a single shard.

    The ranks of a replica with the same shard form a pipeline. The last stage comes first, so that rank 0 has the loss.
    The ranks of a stage are neighbours, and among those the shards of a replica, whose traffic is the heaviest.

    All ranks must call the constructor together, and likewise the first request for each group.
    """

    def __init__(self, stages: int, device: torch.device, timeout: timedelta | None, shards: int = 1) -> None:
        self.everyone = dist.group.WORLD
        for key in [key for key in _groups if key[0] is not self.everyone]:  # that world has been destroyed
            del _groups[key]
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.stages, self.replicas, self.shards = stages, count_replicas(self.size, stages, shards), shards
        self.pipelines = self.replicas * shards
        self.stage, self.replica = stages - 1 - self.rank // self.pipelines, self.replica_of(self.rank)
        self.shard, self.last_stage = self.rank % shards, stages - 1
        self.is_last = self.stage == self.last_stage
        self.device, self.timeout = device, timeout
        self.has_device_lane = device.type != "cpu" and dist.get_backend() != "gloo"  # for tensors, as with NCCL
        with network.explained():
            self.host = self.group(range(self.size), "host", "gloo")
        self.pipeline = self.pipeline_for("pipeline")
        self.peers = self.peers_for("users")
        # This is the default group inside the user's step. Unlike the others, it exists for a single replica too.
        self.of_steps = self._own_among(self._peers(), "steps", None)

    def rank_of(self, stage: int, replica: int | None = None, shard: int | None = None) -> int:
        """Return a rank by its place. The replica and the shard are this rank's unless they are given."""
        replica, shard = self.replica if replica is None else replica, self.shard if shard is None else shard
        return (self.last_stage - stage) * self.pipelines + replica * self.shards + shard

    def replica_of(self, rank: int) -> int:
        return rank % self.pipelines // self.shards

    def in_pipeline_of(self, rank: int, stage: int) -> int:
        return self.rank_of(stage, self.replica_of(rank), rank % self.shards)

    def head_of(self, replica: int) -> int:
        """Return the rank whose batches and results count for the replica."""
        return self.rank_of(self.last_stage, replica, 0)

    def of_heads(self, by_rank: Sequence[Item]) -> list[Item]:
        return [by_rank[self.head_of(replica)] for replica in range(self.replicas)]

    def place_of(self, rank: int) -> str:
        shard, replica = f"shard {rank % self.shards} of ", f" of replica {self.replica_of(rank)}"
        stage = f"stage {self.last_stage - rank // self.pipelines}"
        return shard * (self.shards > 1) + stage + replica * (self.replicas > 1)

    def holding(self, stages: Iterable[int]) -> list[int]:
        return [self.in_pipeline_of(first, stage) for stage in stages for first in range(self.pipelines)]

    def pipeline_for(self, purpose: Any, backend: str | None = None, stages: Iterable[int] | None = None) -> Any:
        """Return a group of the ranks of this pipeline, or of these stages of it."""
        chosen = list(range(self.stages) if stages is None else stages)
        pipelines = [[self.in_pipeline_of(first, stage) for stage in chosen] for first in range(self.pipelines)]
        return self._own_among(pipelines, purpose, backend) if len(chosen) > 1 else None

    def peers_for(self, purpose: str, backend: str | None = None) -> Any:
        """Return a group of this rank and its counterparts in the other replicas."""
        return self._own_among(self._peers(), purpose, backend) if self.replicas > 1 else None

    def copies_for(self, purpose: str, stages: Iterable[int]) -> Any:
        """Return a group of the ranks that have this rank's shard on these stages, in all replicas."""
        members = self.holding(stages)
        by_shard = [members[shard :: self.shards] for shard in range(self.shards)]
        return self._own_among(by_shard, purpose, None) if len(members) > self.shards else None

    def shards_for(self, purpose: str, backend: str | None = None) -> Any:
        """Return a group of the shards of this stage in this replica, even if there is only one."""
        starts = range(0, self.size, self.shards)
        return self._own_among([list(range(start, start + self.shards)) for start in starts], purpose, backend)

    def mesh(self) -> DeviceMesh:
        """Return this stage's ranks as the mesh that Lightning's `ModelParallelStrategy` gives a module."""
        groups, members = [self.of_steps, self.shards_for("tensor parallel")], self.holding([self.stage])
        self.connect(groups[1])
        layout = torch.tensor(members, device="cpu").view(self.replicas, self.shards)
        return DeviceMesh.from_group(groups, self.device.type, layout, mesh_dim_names=MESH_DIMENSIONS)

    def _peers(self) -> list[list[int]]:
        return [self.holding([stage])[at :: self.shards] for stage in range(self.stages) for at in range(self.shards)]

    def _own_among(self, memberships: list[list[int]], purpose: Any, backend: str | None) -> Any:
        """Create all these groups, as every rank must, and return this rank's, or None if it is in none."""
        groups = [(members, self._group(members, purpose, backend)) for members in memberships]
        return next((group for members, group in groups if self.rank in members), None)

    def group(self, members: Iterable[int], purpose: Any, backend: str | None = None) -> Any:
        """Return a group for this purpose alone, so that no other traffic interleaves, or None for a single rank."""
        members = list(members)
        return self._group(members, purpose, backend) if len(members) > 1 else None

    def connect(self, group: Any) -> None:
        """Make a group's first call now, in one order on all ranks. Under NCCL it blocks until all members come."""
        if self.has_device_lane and isinstance(group, dist.ProcessGroup):
            dist.all_reduce(torch.zeros(1, device=self.device), group=group)

    def _group(self, members: list[int], purpose: Any, backend: str | None) -> Any:
        key = self.everyone, tuple(sorted(members)), purpose, backend, self.timeout
        if key not in _groups:
            _groups[key] = _new_group(sorted(members), self.timeout, backend)
        return _groups[key]

    def sever(self) -> None:
        """Make every wait on gloo fail, here and at the other end. Any thread may call it.

        gloo has no abort, but it closes a group's connections when a receive times out.
        """
        for group in (self.everyone, *(group for key, group in _groups.items() if key[0] is self.everyone)):
            if isinstance(group, dist.ProcessGroup) and "gloo" in dist.get_backend(group):
                for peer in set(range(group.size())) - {group.rank()}:
                    with contextlib.suppress(RuntimeError):
                        group.recv([torch.zeros(1)], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))
