"""Decide whether ranks and collectives count replicas or processes.

Code written for DDP assumes that each rank has its own data, but the stages of a replica share theirs. So inside a step
the rank, the world size and the default group count replicas. In hooks they count processes, and user code that may
confuse the two gets a warning.
"""

import contextlib
import sys
import threading
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

from lightning_pp._compat.torch_internals import default_group_set_to
from lightning_pp.distributed.failures import AbandonedError
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.distributed.world import is_our_group
from lightning_pp.errors import PipelineError, UncuttableError
from lightning_pp.utilities.call_sites import call_site, is_framework


class Counting:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._thread = ranks, threading.get_ident()
        self._in_lockstep: bool | None = None  # None outside a step
        self._said: set[str] = set()

    @property
    def in_step(self) -> bool:
        return self._in_lockstep is not None

    def step(self, in_lockstep: bool) -> contextlib.AbstractContextManager[None]:
        return self._set(in_lockstep, self._ranks.of_steps)

    def as_in_hooks(self) -> contextlib.AbstractContextManager[None]:
        """Count processes again. Enter this around our own collectives within a step."""
        return self._set(None, self._ranks.everyone)

    def before_collective(self, group: Any, name: str) -> None:
        ranks = self._ranks
        if threading.get_ident() != self._thread or (is_our_group(group) and group is not ranks.of_steps):
            return
        if self._in_lockstep is False:
            raise UncuttableError(f"{call_site()} calls torch.distributed. Use `self.all_gather` in its place.")
        if group is ranks.of_steps:
            if not ranks.barrier.attend():
                raise AbandonedError(f"{call_site()} calls torch.distributed, but another replica did not.")
        elif self.in_step and group is ranks.everyone and ranks.size > ranks.replicas:
            raise PipelineError(
                f"{call_site()} calls torch.distributed on a group of all processes, which would count each stage as a "
                "replica. Leave `group` out: in a step, the default group has one rank of each replica."
            )
        elif group is ranks.everyone and ("gather" in name or "reduce" in name):
            self._warn(
                sys._getframe(3),
                f"This collective of torch.distributed spans all {ranks.size} processes, so it counts each replica "
                f"{ranks.size // ranks.replicas} times. `self.all_gather` and `trainer.strategy.reduce` count each "
                "once.",
                through_torch=True,
            )

    def on_world_size(self, reader: FrameType) -> None:
        while reader.f_code.co_name == "world_size" and reader.f_back is not None:  # the Trainer's property
            reader = reader.f_back
        ranks = self._ranks
        self._warn(
            reader,
            f"Outside a step, `world_size` counts all {ranks.size} processes, but only {ranks.replicas} replicas get "
            "different data. To scale a rate or a count, use "
            "`trainer.strategy.distributed_sampler_kwargs['num_replicas']`.",
        )

    def on_optimizer_state(self, caller: FrameType) -> None:
        self._warn(
            caller,
            "`optimizer.state_dict()` has only this stage's share of the state. A checkpoint of the Trainer has all of "
            "it, under 'optimizer_states'.",
            through_torch=True,
        )

    def _warn(self, frame: FrameType, message: str, through_torch: bool = False) -> None:
        while through_torch and _passes_calls_on(frame) and frame.f_back is not None:
            frame = frame.f_back
        if self._ranks.size > self._ranks.replicas and message not in self._said and not is_framework(frame):
            self._said.add(message)
            if self._ranks.rank == 0:
                warnings.warn_explicit(message, UserWarning, frame.f_code.co_filename, frame.f_lineno)

    @contextlib.contextmanager
    def _set(self, in_lockstep: bool | None, group: Any) -> Iterator[None]:
        before, self._in_lockstep = self._in_lockstep, in_lockstep
        try:
            with default_group_set_to(group):
                yield
        finally:
            self._in_lockstep = before


def _passes_calls_on(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("torch.") or frame.f_code.co_name == "__torch_function__"
