"""What the stages of a replica say to each other in lockstep.

Every message begins with a meeting of all of them. So a stage that has failed, or has gone another way through the
user's code, is noticed at the next meeting, and none is left waiting.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from lightning_pp.errors import PipelineError
from lightning_pp.partition.sites import call_site
from lightning_pp.runtime.failures import Failure
from lightning_pp.runtime.gathering import all_gather_objects
from lightning_pp.runtime.ranks import Ranks
from lightning_pp.runtime.whereabouts import waits_for
from lightning_pp.torch_private import unobserved

_CAPACITY = 8192  # bytes of a message that takes one collective. The state of torch's generator fits.


class Stopped(BaseException):
    """Unwinds the user's code after another stage has failed. `except Exception` lets it by."""


class _Said(NamedTuple):
    position: Hashable
    site: str
    item: Any
    failure: Failure | None = None


class Link:
    def __init__(self, ranks: Ranks) -> None:
        """Collective over the world."""
        self.stage, self.stages = ranks.stage, ranks.stages
        self.trail = 0  # a hash of the operators so far
        self.failure: Failure | None = None  # that has ended this stretch of lockstep
        self.is_alike = True  # whether all stages had come equally far by then
        self._ranks, self._host = ranks, ranks.pipeline_for("lockstep", "gloo")

    def begin(self) -> None:
        self.trail, self.failure, self.is_alike = 0, None, True

    def meet(self, topic: Hashable, item: Any = None) -> list[Any]:
        """Every stage's item."""
        if self.failure is None:
            everyone = self._compare(_Said((topic, self.trail), call_site(), item))
        if self.failure is not None:
            raise Stopped
        return [said.item for said in everyone]

    def fail(self, failure: Failure) -> None:
        if self.failure is None:
            self._compare(_Said(self.trail, "", None, failure))

    def carry(self, topic: Hashable, data: Tensor | None, source: int, targets: Sequence[int]) -> None:
        """Copy bytes from the source stage's `data` into that of the target stages. The other stages have none."""
        self.meet(topic)
        if data is None:
            return
        is_direct = data.is_cpu or dist.get_backend(self._ranks.pipeline) != "gloo"
        group, buffer = self._host if data.is_cpu else self._ranks.pipeline, data if is_direct else data.cpu()
        last = self.stages - 1  # a group counts its members from the last stage
        if self.stage == source:
            works = [group.send([buffer], last - target, 0) for target in targets]
        else:
            works = [group.recv([buffer], last - source, 0)]
        for work in works:
            work.wait()
        if not is_direct and self.stage != source:
            data.copy_(buffer)

    @waits_for("the other stages, in lockstep")
    def _compare(self, own: _Said) -> list[_Said]:
        with unobserved():
            everyone = all_gather_objects(own, self._host, _CAPACITY)[0][::-1]
        odd = next((stage for stage, said in enumerate(everyone) if said.position != everyone[-1].position), None)
        failures = [said.failure for said in everyone if said.failure]
        self.is_alike = odd is None
        if failures:
            self.failure = failures[-1]
        elif odd is not None:
            text = (
                f"The stages have gone different ways in lockstep: stage {odd} is at {everyone[odd].site}, and stage "
                f"{self.stages - 1} at {everyone[-1].site}. Every stage must make the same calls on the model's "
                "weights and activations. Read them outside `rank_zero_only` code, as with `.tolist()` or `.numpy()`, "
                "and do not let a branch depend on the process or the time."
            )
            self.failure = Failure(PipelineError, text, "in lockstep", self._ranks.rank_of(odd), 0)
        return everyone
