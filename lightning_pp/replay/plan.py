"""These classes hold the inputs and results of planning, as plain data that every rank gets a copy of."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import nn

from lightning_pp.placeholders.hoisting import Hoisting
from lightning_pp.placeholders.terms import Terms, has_any
from lightning_pp.replay.batch_draws import BatchDraws
from lightning_pp.replay.intercept import Layers
from lightning_pp.replay.joins import Joins, Timing
from lightning_pp.replay.tape import ValueKey
from lightning_pp.schedule.actions import Cost, Edge, Placement
from lightning_pp.schedule.machines import MACHINES, Machine
from lightning_pp.state.views import Outline, SideEffects


@dataclass(frozen=True)
class Request:
    """A request holds the user's options for planning."""

    stages: int
    chunks: int | None = None
    cuts: tuple[str, ...] | None = None
    bitwise: bool = False
    schedule: str = "auto"
    memory_limit: int | None = None  # bytes
    micro_batches: int = 8
    replicas: int = 1
    machine: Machine = MACHINES["cpu"]
    device_memory: float = math.inf
    recompute: bool | tuple[int, ...] = False  # all segments, or these
    shards_optimizer: bool = False
    has_masters: bool = False
    shards: int = 1
    are_batches: bool = False  # whether the micro-batches are the batches of an accumulation window

    @property
    def memory(self) -> float:
        return self.memory_limit or self.device_memory

    @property
    def gradient_bytes(self) -> int:
        """The bytes of gradient for each byte of a trained weight."""
        return 2 if self.has_masters else 1

    @property
    def training_bytes(self) -> float:
        """The bytes that training adds to each byte of a weight: its gradient, two moments, and any master weight."""
        return self.gradient_bytes + (6 if self.has_masters else 2) / self.sharers

    @property
    def may_take_fast_path(self) -> bool:
        return self.micro_batches > 2 and self.shards == 1 and not (self.bitwise or self.are_batches)

    @property
    def sharers(self) -> int:
        return self.replicas if self.shards_optimizer else 1

    def recomputes(self, segment: int) -> bool:
        chosen = self.recompute if isinstance(self.recompute, bool) else segment in self.recompute
        return chosen and self.stages > 1


class Forecast(NamedTuple):
    """A forecast holds the simulator's predictions for a training step."""

    time: float
    busy: tuple[float, ...]  # for each stage
    memory: tuple[float, ...]  # bytes
    sent: tuple[float, ...]  # bytes, for a micro-batch
    alone: float  # the time of one process
    micro_batches: int

    @property
    def idle_share(self) -> float:
        return 1 - sum(self.busy) / (self.time * len(self.busy))


@dataclass(frozen=True)
class Plan:
    """A plan says where the model lives. The cuts divide its layers into segments, and each belongs to a stage."""

    placement: Placement  # segment -> stage
    schedule: str
    forecast: Forecast
    cuts: tuple[str, ...]
    opened: frozenset[str]
    segment_of: Mapping[str, int | None]  # by layer; None for one without state, which runs wherever it is called
    recomputed: frozenset[int] = frozenset()  # the segments that must run again for their backward, so that it fits
    # Parameter or buffer -> the stages that keep it current. Several make it tied. Unlisted ones are on every stage.
    holders: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    local_only: frozenset[str] = frozenset()  # parameters and changing buffers: placeholders on other stages

    @property
    def stages(self) -> int:
        return max(self.placement) + 1

    def stage_of(self, segment: int) -> int:
        return self.placement[segment]


@dataclass(frozen=True)
class LayerMap:
    """A layer map says which modules a step treats as layers, and where each may run."""

    segment_of: Mapping[str, int | None] = field(default_factory=dict)
    opened: frozenset[str] = frozenset()
    probed: frozenset[str] = frozenset()  # the layers that a probe has seen called
    unprobed: frozenset[str] = frozenset()  # the other layers, if their first call needs planning again
    # A layer with synchronised batch norm -> the first chunk that may run it, so that all replicas meet in one chunk
    not_before: Mapping[str, int] = field(default_factory=dict)
    terms: Terms | None = None  # the weight terms that are computed right after their layers

    def modules(self, root: nn.Module) -> Layers:
        layers, terms = {path: root.get_submodule(path) for path in self.segment_of}, self.terms or {}
        return Layers(layers, self.opened, functools.partial(Hoisting, terms) if has_any(terms) else None)


@dataclass(frozen=True)
class Route:
    """A route is the execution plan of one kind of step, such as `training_step`: how it runs over the `Plan`."""

    segments: tuple[int, ...]  # chunk -> segment. A step that calls a layer twice visits its segment twice.
    placement: Placement
    layers: LayerMap = field(default_factory=LayerMap)
    effects: SideEffects = field(default_factory=SideEffects)
    # (chunk, a value that is alive at its cut) -> the chunks that read it
    readers: Mapping[tuple[int, ValueKey], frozenset[int]] = field(default_factory=dict)
    has_strays: bool = False  # whether the glue uses results of autograd that no call on the tape has made
    joins: Joins | None = None  # None if each micro-batch is a batch of its own
    batch_draws: BatchDraws = field(default_factory=BatchDraws)
    costs: tuple[Cost, ...] = field(default=(Cost(),), compare=False)  # by chunk
    recomputed: frozenset[int] = frozenset()  # the chunks that run again for their backward
    defers: bool = False  # whether its backwards leave weight gradients for later
    bitwise: bool = False  # whether it runs as BitwiseChunks
    homes: Mapping[str, int] = field(default_factory=dict)  # if so: parameter -> the first chunk that uses it

    @property
    def shortcuts(self) -> set[Edge]:
        return {(chunk, reader) for (chunk, _), readers in self.readers.items() for reader in readers}

    @property
    def is_cut(self) -> bool:
        return len(self.segments) > 1

    @property
    def is_followed(self) -> bool:
        """Return whether the step's calls are recorded on a tape."""
        return self.is_cut or self.joins is not None

    @property
    def is_joined(self) -> bool:
        """Whether the loss comes from the whole batch. If not, each micro-batch is a batch of its own."""
        return self.joins is not None and not self.joins.only_logs

    @property
    def waits_for_all(self) -> bool:
        """Return whether every forward must come before the first backward."""
        return self.joins is not None and self.joins.timing is Timing.LATE

    def outline(self, root: nn.Module, everywhere: bool = False) -> Outline:
        return Outline(root, self.layers.segment_of.keys() - self.layers.opened, self.effects, everywhere)

    def sending_everything(self) -> "Route":
        """Return a route on which each value that is alive at a cut goes to every later chunk."""
        later = [frozenset(range(chunk + 1, len(self.segments))) for chunk in range(len(self.segments))]
        return replace(self, readers={(chunk, key): later[chunk] for chunk, key in self.readers})
