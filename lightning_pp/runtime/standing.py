"""Record how one kind of step runs at present, and when its next split check is due. All ranks agree on that."""

from collections import deque
from dataclasses import dataclass, field

from torch import nn

from lightning_pp.microbatch.verdict import Rung, Verdict
from lightning_pp.replay.fast.setbacks import Setbacks
from lightning_pp.replay.plan import Route
from lightning_pp.schedule.generators import Generator
from lightning_pp.schedule.programs import Program, write_programs
from lightning_pp.schedule.proof import prove_deadlock_free
from lightning_pp.state.guards import Signatures
from lightning_pp.state.views import Outline

_GROWTH, _LARGE_GROWTH = 8, 64  # how fast check intervals grow; each check of a large model must fetch its weights
_PATIENCE, _WINDOW = 8, 32  # this many unplanned checks in this many batches cost more than overlap gains


@dataclass
class CompiledRoute:
    """This holds a route and what this rank derives from it, such as its programs."""

    route: Route
    layers: dict[str, nn.Module]
    outline: Outline
    generate: Generator
    programs: dict[int, Program] = field(default_factory=dict)  # by number of micro-batches
    setbacks: Setbacks = field(default_factory=Setbacks)

    def program(self, micro_batches: int, stage: int, on_device: bool) -> Program:
        if micro_batches not in self.programs:
            placement, costs = self.route.placement, self.route.costs
            schedule = self.generate(placement, micro_batches, costs)
            programs = write_programs(schedule, placement, self.route.shortcuts, costs)
            prove_deadlock_free(programs, on_device=on_device)
            self.programs[micro_batches] = programs[stage]
        return self.programs[micro_batches]


@dataclass
class Standing:
    compiled: CompiledRoute | None = None  # None if the step runs in lockstep
    signatures: Signatures = field(default_factory=Signatures)
    verdict: Verdict | None = None  # None until a batch with several micro-batches has been checked
    why_whole: Verdict | None = None  # for the latest batch that has been kept whole
    idle_share: float | None = None  # predicted for a run in micro-batches
    is_planned: bool = False
    batches: int = 0
    doubts: deque[int] = field(default_factory=lambda: deque(maxlen=_PATIENCE))  # batches with an unplanned check
    said: set[str] = field(default_factory=set)
    _next_check: int = 0

    @property
    def is_whole(self) -> bool:
        return self.verdict is not None and self.verdict.rung is Rung.WHOLE

    @property
    def is_due(self) -> bool:
        """Return whether a split check is due. A first batch can pass by luck, so checks recur at growing intervals."""
        return self.verdict is None or (self.verdict.joining.joins is not None and self.batches >= self._next_check)

    @property
    def is_restless(self) -> bool:
        """Return whether checks have become so frequent that whole batches would be faster."""
        return len(self.doubts) == _PATIENCE and self.batches - self.doubts[0] < _WINDOW

    def note_check(self, is_large: bool, was_planned: bool) -> None:
        self.doubts.extend([] if was_planned else [self.batches])
        if self.batches >= self._next_check:
            is_soon = not self.batches and self.verdict is not None and self.verdict.is_tentative
            self._next_check = 1 if is_soon else max(1, self.batches) * (_LARGE_GROWTH if is_large else _GROWTH)
