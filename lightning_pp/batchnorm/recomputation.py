"""Make batch norm work inside activation checkpoints.

A recomputation cannot talk to the other ranks, which recompute at other moments or not at all. So each checkpoint
is told which calls were made in it, and runs them again with the statistics that they had.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_pp._compat import batchnorm_internals
from lightning_pp.batchnorm import scope
from lightning_pp.batchnorm.chain import Chain
from lightning_pp.batchnorm.errors import BatchNormError
from lightning_pp.batchnorm.pending_collectives import Call, PendingCollectives
from lightning_pp.batchnorm.synced_norm import SyncedNorm


class EnclosingCheckpoints:
    """These are the checkpoints around the running call of a layer."""

    def __init__(self) -> None:
        functions = batchnorm_internals.enclosing_functions()
        # Inside a Function autograd is off, so only the outermost can tell whether a backward will come.
        self.reentrant = functions[0] if functions and functions[0].has_backward else None
        self._regions = [(region, False) for region in batchnorm_internals.enclosing_checkpoints()]
        for function in functions if self.reentrant else ():
            if function.region is None:
                raise BatchNormError(
                    f"A synchronised batch norm is called inside the autograd Function behind {function.node.name()}, "
                    "where its backward cannot be ordered. To recompute it, use `torch.utils.checkpoint.checkpoint`."
                )
            self._regions.append((function.region, True))

    def normalise(
        self, chain: Chain, layer: SyncedNorm, x: Tensor, call: Call, collectives: PendingCollectives
    ) -> Tensor:
        for (owner, attribute), is_reentrant in self._regions:
            if not isinstance(getattr(owner, attribute), _Recomputation):
                setattr(owner, attribute, _Recomputation(getattr(owner, attribute), is_reentrant))
            getattr(owner, attribute).calls.append((call, collectives))
        return chain.add(layer, x, call, collectives, self.reentrant)


class _Recomputation:
    """This stands in for the function that a checkpoint calls in the backward."""

    def __init__(self, function: Callable[..., Any], is_reentrant: bool) -> None:
        self.calls: list[tuple[Call, PendingCollectives]] = []
        self._function, self._is_reentrant = function, is_reentrant

    def __call__(self, *args: Any) -> Any:
        chain, remaining = Chain(self.calls[0][1].device), self.calls[::-1]

        def repeat(layer: SyncedNorm, x: Tensor) -> Tensor:
            if remaining:
                call, collectives = remaining.pop()
                if collectives.registry.layers[call.layer] is layer:
                    return EnclosingCheckpoints().normalise(chain, layer, x, call, collectives)
            raise BatchNormError(
                f"A checkpoint calls {layer} in its recomputation where its forward did not. A checkpointed function "
                "must take the same path both times."
            )

        with scope.entered(repeat):
            result = self._function(*args)
        if not self._is_reentrant:
            return result
        # A reentrant checkpoint runs a backward of its own over what it has recomputed.
        chain.link_checkpoint()
        tied = chain.tie(result, None)
        return result if tied is None else tied
