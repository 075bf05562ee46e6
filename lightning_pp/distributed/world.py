"""Map ranks to stages and replicas, and create the process groups between them."""

import atexit
import contextlib
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_pp.distributed import network
from lightning_pp.errors import PipelineError

# Groups hold threads and sockets, so every Trainer in a process shares them. The key begins with the world group.
_groups: dict[tuple[Any, ...], Any] = {}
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


def count_replicas(world_size: int, stages: int) -> int:
    if world_size % stages:
        fits = ", ".join(str(count) for count in range(1, world_size + 1) if world_size % count == 0)
        raise PipelineError(
            f"`stages={stages}` does not divide the {world_size} ranks (devices times nodes) into whole pipelines. "
            f"Set `stages` to one of {fits}, or use a multiple of {stages} devices."
        )
    return world_size // stages


class World:
    """Replica r's last stage is rank r, so rank 0 has the loss, and the ranks of one stage are neighbours.

    All ranks must call the constructor together, and likewise the first request for each group.
    """

    def __init__(self, stages: int, device: torch.device, timeout: timedelta | None) -> None:
        self.everyone = dist.group.WORLD
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.stages, self.replicas = stages, count_replicas(self.size, stages)
        self.stage, self.replica = stages - 1 - self.rank // self.replicas, self.rank % self.replicas
        self.last_stage = stages - 1
        self.is_last = self.stage == self.last_stage
        self.device, self.timeout = device, timeout
        self.has_device_lane = device.type != "cpu" and dist.get_backend() != "gloo"  # for tensors, as with NCCL
        with network.explained():
            self.host = self.group(range(self.size), "host", "gloo")
        self.pipeline = self.pipeline_for("pipeline")
        self.peers = self.peers_for("users")
        # This is the default group inside the user's step. Unlike the others, it exists for a single replica too.
        self.of_steps = [self._group(self.holding([stage]), "steps", None) for stage in range(stages)][self.stage]

    def rank_of(self, stage: int, replica: int | None = None) -> int:
        return (self.last_stage - stage) * self.replicas + (self.replica if replica is None else replica)

    def place_of(self, rank: int) -> str:
        stage = f"stage {self.last_stage - rank // self.replicas}"
        return stage if self.replicas == 1 else f"{stage} of replica {rank % self.replicas}"

    def holding(self, stages: Iterable[int]) -> list[int]:
        return [self.rank_of(stage, replica) for stage in stages for replica in range(self.replicas)]

    def pipeline_for(self, purpose: str, backend: str | None = None) -> Any:
        """Return a group of the ranks of this replica."""
        pipelines = [[self.rank_of(stage, replica) for stage in range(self.stages)] for replica in range(self.replicas)]
        return [self.group(members, purpose, backend) for members in pipelines][self.replica]

    def peers_for(self, purpose: str, backend: str | None = None) -> Any:
        """Return a group of the ranks that hold this rank's stage."""
        return [self.group(self.holding([stage]), purpose, backend) for stage in range(self.stages)][self.stage]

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
