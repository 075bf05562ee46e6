"""A pass is one forward and its backward. The pipeline drives one for each chunk, and hooks do for a whole model.

    synced = SyncedPass(registry, group, device)
    with synced.forward():            # or synced.abandon_forward()
        loss = step()
    loss = synced.tie(loss)           # or take synced.tail() as one more root
    with synced.backward():           # or synced.abandon_backward()
        loss.backward()

All ranks of the group go through the same forwards and backwards in the same order, and the group carries nothing
else meanwhile. A rank that has no samples for a pass leaves both blocks empty.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_pp._compat.batchnorm_internals import unobserved
from lightning_pp.batchnorm import scope
from lightning_pp.batchnorm.agreement import Agreement
from lightning_pp.batchnorm.chain import Chain
from lightning_pp.batchnorm.errors import BatchNormError
from lightning_pp.batchnorm.pending_collectives import PendingCollectives
from lightning_pp.batchnorm.recomputation import EnclosingCheckpoints
from lightning_pp.batchnorm.registry import Registry
from lightning_pp.batchnorm.synced_norm import SyncedNorm

_FAILURES = (Exception, KeyboardInterrupt, SystemExit)  # any other BaseException is a way to end the pass early


class SyncedPass:
    def __init__(self, registry: Registry, group: Any, device: torch.device) -> None:
        """With no peer (`group` may be None), or no layer in training mode, the pass holds no round."""
        self._chain = Chain(device)
        self._collectives: PendingCollectives | None = None
        if group is not None and group.size() > 1 and any(layer.training for layer in registry.layers):
            self._collectives = PendingCollectives(registry, group, device)
            self._agreement = Agreement(self._collectives)
        self._has_peers = group is not None and group.size() > 1

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """Enter this around the forward. If a peer fails, a layer or that round raises `PeerFailedError`."""
        if self._collectives is not None:
            self._collectives.open()
        try:
            with scope.entered(self._call) if self._has_peers else scope.alone():
                yield
        except _FAILURES:
            self.abandon_forward()
            raise
        except GeneratorExit:  # dropped without being left, so the peers expect nothing
            raise
        except BaseException:
            self._close()
            raise
        self._close()

    def attendance(self) -> tuple[set[str], set[str]]:
        return (set(), set()) if self._collectives is None else self._agreement.attendance()

    def tie(self, result: Any) -> Any:
        """Return `result` such that a backward from any of its tensors reaches every batch norm of the pass."""
        if self._collectives is None or not self._collectives.calls or not torch.is_grad_enabled():
            return result
        if (tied := self._chain.tie(result, self._collectives)) is None:
            raise BatchNormError(
                f"The model returns {type(result).__name__}, in which batch norm finds no tensor to tie its backward "
                "to. Return tensors, by themselves or in tuples, lists, dicts or dataclasses."
            )
        return tied

    def tail(self) -> Tensor | None:
        """Return a scalar to add to the backward's roots, with any gradient, or None if the backward has no round."""
        if self._collectives is None or not self._collectives.calls:
            return None
        with torch.enable_grad():
            return self.tie(torch.zeros((), device=self._collectives.device))

    def leave_to_user(self) -> None:
        """Call this before `tie` if the backward will be run outside `backward`, and perhaps under DDP."""
        if self._collectives is not None and self._collectives.calls:
            self._collectives.leave_to_user()
            # DDP waits for the backward to visit every parameter, even if it brings no gradient.
            layers = self._agreement.skipped()
            self._chain.link([parameter for layer in layers for parameter in layer.parameters(recurse=False)])

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """If the block runs no backward, the chain's is run at its end. A peer's failure raises `PeerFailedError`."""
        try:
            with scope.entered(None) if self._has_peers else scope.alone():
                yield
                if self._collectives and not self._collectives.has_begun_backward and (tail := self.tail()) is not None:
                    tail.backward()
        except _FAILURES:
            self.abandon_backward()
            raise

    def abandon_forward(self) -> None:
        """Call this in place of a forward that cannot be run. It does nothing once `forward` has been left."""
        if self._collectives is not None and not self._collectives.is_closed:
            self._collectives.give_up()

    def abandon_backward(self) -> None:
        """Call this in place of a backward that cannot be run. It does nothing if the peers expect no round."""
        if self._collectives is not None:
            self._collectives.give_up_backward()

    def _call(self, layer: SyncedNorm, x: Tensor) -> Tensor:
        if self._collectives is None:
            raise BatchNormError(
                f"{layer} is in training mode, but no batch norm of the model was when the step began. Call "
                "`train()` before the step."
            )
        checkpoints = EnclosingCheckpoints()
        needs_gradient = checkpoints.reentrant is not None or (torch.is_grad_enabled() and x.requires_grad)
        with unobserved():
            call = self._agreement.call(layer, x, needs_gradient)
        return checkpoints.normalise(self._chain, layer, x, call, self._collectives)

    def _close(self) -> None:
        if self._collectives is not None:
            with unobserved():
                self._chain.link_checkpoint()
                self._agreement.close()
