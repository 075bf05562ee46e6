"""Drive synchronised batch norm from the schedule: a stage's replicas run each forward and backward together."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from lightning_pp.batchnorm import scope
from lightning_pp.batchnorm.errors import PeerFailedError
from lightning_pp.batchnorm.passes import SyncedPass
from lightning_pp.batchnorm.registry import Registry
from lightning_pp.distributed.failures import AbandonedError
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.errors import PipelineError
from lightning_pp.replay.chunks import Root
from lightning_pp.schedule.actions import Action, Kind


class BatchNorms:
    def __init__(self, root: nn.Module, ranks: Ranks) -> None:
        """Every rank must construct this, since it may create a process group."""
        self.are_synced = False  # for this batch; if true, all replicas must run the same program
        self._registry, self._device = Registry(root), ranks.device
        self.layers = self._registry.layers
        self._group = ranks.peers_for("batch norm") if self._registry.layers else None
        self._passes: dict[tuple[int, int], SyncedPass] = {}
        self._missed: dict[int, set[str]] = defaultdict(set)  # by micro-batch: the layers that this rank skipped

    def begin_batch(self) -> None:
        self.are_synced = self._group is not None and any(layer.training for layer in self._registry.layers)
        self._passes, self._missed = {}, defaultdict(set)

    @contextlib.contextmanager
    def alone(self) -> Iterator[list[str]]:
        """Run the layers without communication, as for planning. On exit, the yielded list names the layers called."""
        calls: list[nn.Module] = []
        names: list[str] = []
        with scope.alone(calls):
            yield names
        names += (self._registry.names[self._registry.number_of(layer)] for layer in dict.fromkeys(calls))

    def expect(self, names: Iterable[str]) -> None:
        """Record the order of the layers' calls, which later shows which replica has skipped a layer."""
        self._registry.order.learn(names)

    @contextlib.contextmanager
    def during(self, action: Action) -> Iterator[list[Root]]:
        """Enter this around an action. It yields extra roots, so that a backward reaches every batch norm call."""
        if not self.are_synced or action.kind is Kind.WEIGHTS:
            with scope.alone():
                yield []
            return
        try:
            if action.kind is Kind.FORWARD:
                with self._pass(action).forward():
                    yield []
                self._check_attendance(action)
            else:
                synced = self._pass(action)
                with synced.backward():
                    tail = synced.tail()
                    yield [] if tail is None else [(tail, torch.ones_like(tail))]
                del self._passes[action[1:]]
        except PeerFailedError as error:
            raise AbandonedError(str(error)) from error

    def tied(self, call: Callable[[], Any]) -> Any:
        """Call a model whose backward the user runs, and attach batch norm's synchronised backward to the result."""
        if not self.are_synced:
            return call()
        synced = SyncedPass(self._registry, self._group, self._device)
        with synced.forward():
            result = call()
        synced.leave_to_user()
        return synced.tie(result)

    def abandon(self, action: Action) -> None:
        if self.are_synced and action.kind is Kind.FORWARD:
            self._pass(action).abandon_forward()
        elif self.are_synced and action.kind is Kind.BACKWARD:
            self._passes.pop(action[1:]).abandon_backward()

    def _check_attendance(self, action: Action) -> None:
        called, missed = self._pass(action).attendance()
        if late := called & self._missed[action.micro_batch]:
            raise PipelineError(
                f"The replicas come to `{min(late)}` in different chunks, so it cannot be synchronised. Choose "
                "`PPAlignStrategy(cuts=[...])` so that optional layers lie in the chunk from which they are called."
            )
        self._missed[action.micro_batch] |= missed

    def _pass(self, action: Action) -> SyncedPass:
        if action[1:] not in self._passes:
            self._passes[action[1:]] = SyncedPass(self._registry, self._group, self._device)
        return self._passes[action[1:]]
