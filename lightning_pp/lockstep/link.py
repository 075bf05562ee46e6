"""Exchange messages between the stages of a replica in lockstep.

A stage can fail, or take another path through the user's code, and would then leave the others waiting. So every
message begins with a barrier, at which the stages pass on failures and compare a hash of the operators they have run.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pp._compat.torch_internals import unobserved
from lightning_pp.distributed.failures import Failure
from lightning_pp.distributed.gathering import begin_exchange
from lightning_pp.distributed.hang_report import waits_for
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.errors import ORDER_OF_SETS, PipelineError
from lightning_pp.utilities.call_sites import call_site

_NEWS, _TOLD_AT_ONCE = "news", 12  # a message costs its sender as much as six items cost the receivers
_CAPACITY = 8192  # bytes that fit in one send; enough for torch's RNG state


class Stopped(BaseException):
    """This unwinds the user's code after another stage has failed. `except Exception` does not catch it."""


class _Said(NamedTuple):
    position: Hashable
    site: str
    item: Any
    failure: Failure | None = None


class Link:
    def __init__(self, ranks: Ranks) -> None:
        """Every rank must construct this, since it may create a process group."""
        self.stage, self.stages = ranks.stage, ranks.stages
        self.trail = 0  # a hash of the operators so far
        self.failure: Failure | None = None  # the failure that ended this lockstep session
        self.is_alike = True  # whether all stages were at the same point at the last barrier
        self._ranks, self._host = ranks, ranks.pipeline_for("lockstep", "gloo")
        self._outbox: list[tuple[Hashable, int, Any]] = []
        self._inbox: list[tuple[Hashable, int, Any]] = []
        self._answers: Callable[[], list[_Said]] | None = None

    def begin(self) -> None:
        self.trail, self.failure, self.is_alike, self._outbox, self._inbox = 0, None, True, [], []

    def exchange(self, topic: Hashable, item: Any = None) -> list[Any]:
        """Wait for all stages at a barrier, and return every stage's item."""
        self.post()
        self._say(topic, item, call_site())
        everyone = self._listen()
        if self.failure is not None:
            raise Stopped
        return [said.item for said in everyone]

    def tell(self, topic: Hashable, item: Any, teller: int) -> Any:
        """Return the item of stage `teller` on every stage. The teller does not wait, and sends items in batches."""
        if self.stage == teller:
            self._outbox.append((topic, self.trail, item))
            if len(self._outbox) == _TOLD_AT_ONCE:
                self.post()
            return item
        if not self._inbox:
            self._inbox = self.exchange(_NEWS)[teller]
        told_topic, trail, item = self._inbox.pop(0)
        if (told_topic, trail) != (topic, self.trail):
            raise PipelineError(different_ways(self.stage, call_site(), teller, f"`{told_topic}`"))
        return item

    def flush(self) -> None:
        """Complete all pending messages. Call this before waiting for the other stages in any other way."""
        self.post()
        self._listen()
        if self.failure is not None:
            raise Stopped

    def fail(self, failure: Failure) -> None:
        with contextlib.suppress(Stopped):
            self.flush()
            self._send(_Said(self.trail, "", None, failure))
            self._listen()

    @waits_for("another stage to trade values, in lockstep")
    def carry(self, topic: Hashable, data: Tensor | None, source: int, targets: Sequence[int]) -> None:
        """Copy bytes from the source stage's `data` into that of the target stages. The other stages have none."""
        is_small = data is not None and data.is_cpu and self.stage == source and len(data) <= _CAPACITY // 2
        enclosed = self.exchange(topic, data.clone().numpy().tobytes() if data is not None and is_small else None)[
            source
        ]
        if data is None or is_small:
            return
        if enclosed is not None:
            data.copy_(torch.frombuffer(bytearray(enclosed), dtype=torch.uint8))
            return
        is_direct = data.is_cpu or self._ranks.has_device_lane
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

    def post(self) -> None:
        """Send the items that `tell` has queued."""
        if self._outbox:
            news, self._outbox = self._outbox, []
            self._say(_NEWS, news, f"`{news[0][0]}`")

    def _say(self, topic: Hashable, item: Any, site: str) -> None:
        self._listen()
        if self.failure is not None:
            raise Stopped
        self._send(_Said(topic if topic is _NEWS else (topic, self.trail), site, item))

    @waits_for("the other stages, in lockstep")
    def _send(self, own: _Said) -> None:
        with unobserved():
            self._answers = begin_exchange(own, self._host, _CAPACITY)

    @waits_for("the other stages, in lockstep")
    def _listen(self) -> list[_Said]:
        """Receive the last barrier's messages if they are still pending, and record any failure or divergence."""
        answers, self._answers = self._answers, None
        if answers is None:
            return []
        with unobserved():
            everyone = answers()[::-1]
        odd = next((stage for stage, said in enumerate(everyone) if said.position != everyone[-1].position), None)
        failures = [said.failure for said in everyone if said.failure]
        self.is_alike = odd is None
        if failures:
            self.failure = failures[-1]
        elif odd is not None:
            text = different_ways(odd, everyone[odd].site, self.stages - 1, everyone[-1].site)
            self.failure = Failure(PipelineError, text, "in lockstep", self._ranks.rank_of(odd), 0)
        return everyone


def different_ways(stage: int, site: str, other: int, others_site: str) -> str:
    return (
        f"The stages have gone different ways in lockstep: stage {stage} is at {site}, and stage {other} at "
        f"{others_site}. Every stage must make the same calls on the model's weights and activations, with the same "
        "numbers. Read them outside `rank_zero_only` code, as with `.tolist()` or `.numpy()`. Let nothing that enters "
        "the model depend on the process or the time, and keep counters and seeded generators on the module. "
        f"{ORDER_OF_SETS}"
    )
