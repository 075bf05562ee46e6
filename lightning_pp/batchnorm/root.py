"""Without the strategy, each call of a converted model is a pass. Two hooks on the model drive it.

Lightning's "ddp" calls `training_step` by way of the module's `__call__`, so there a pass is the whole step.
"""

import itertools
import sys
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_pp._compat import batchnorm_internals
from lightning_pp.batchnorm import scope
from lightning_pp.batchnorm.errors import BatchNormError
from lightning_pp.batchnorm.passes import SyncedPass
from lightning_pp.batchnorm.registry import Order, Registry
from lightning_pp.batchnorm.synced_norm import has_replicas


@dataclass
class _Entry:
    """This records a running call of a converted model."""

    model: nn.Module
    frame: FrameType | None
    handled: BaseException | None  # what the caller was handling, which is no failure of this call
    synced: SyncedPass | None = None  # only the outermost call has one
    contexts: ExitStack = field(default_factory=ExitStack)


_entries: list[_Entry] = []
_conversions = itertools.count()
_own_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by world


def install_hooks(model: nn.Module) -> None:
    if not any(isinstance(hook, _Opener) for hook in batchnorm_internals.pre_hooks_of(model)):
        model.register_forward_pre_hook(_Opener(), prepend=True)
        model.register_forward_hook(_close, always_call=True)


class _Opener:
    """It holds only names and numbers, so the model still copies and pickles."""

    def __init__(self) -> None:
        self._order, self._label = Order(), str(next(_conversions))

    @batchnorm_internals.never_compiled
    def __call__(self, model: nn.Module, args: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            return
        _drop_interrupted()
        _entries.append(entry := _Entry(model, next(batchnorm_internals.module_calls(), None), sys.exc_info()[1]))
        if scope.current() is not None or batchnorm_internals.in_backward():
            return
        registry = Registry(model, self._order, _path_under_ddp(model) or self._label)
        if not any(layer.training and has_replicas(layer) for layer in registry.layers):
            return
        _refuse_loose_ends(model)
        device = _device_of(model)
        entry.synced = SyncedPass(registry, _group_for(registry, device), device)
        entry.contexts.enter_context(entry.synced.forward())


@batchnorm_internals.never_compiled
def _close(model: nn.Module, args: Any, output: Any) -> Any:
    if not _entries or _entries[-1].model is not model:
        return None
    entry = _entries.pop()
    if entry.synced is None:
        return None
    if (error := sys.exc_info()[1]) is not None and error is not entry.handled:
        entry.contexts.__exit__(type(error), error, error.__traceback__)
        return None
    entry.contexts.close()
    entry.synced.leave_to_user()
    return entry.synced.tie(output)


def _drop_interrupted() -> None:
    """torch runs no hook when a KeyboardInterrupt leaves a module."""
    while _entries and _entries[-1].frame is not None and _entries[-1].frame not in batchnorm_internals.module_calls():
        _entries.pop().contexts.__exit__(GeneratorExit, GeneratorExit(), None)


def _path_under_ddp(model: nn.Module) -> str | None:
    ddp = batchnorm_internals.running_ddp()
    return None if ddp is None else next((path for path, module in ddp.named_modules() if module is model), None)


def _refuse_loose_ends(model: nn.Module) -> None:
    name = type(model).__name__
    if any(function.has_backward for function in batchnorm_internals.enclosing_functions()):
        raise BatchNormError(
            f"The converted {name} is called inside a reentrant checkpoint, so its result cannot be tied to the loss. "
            "Pass the module that makes the checkpoint to `OrderedSyncBatchNorm.convert`, or `use_reentrant=False`."
        )
    ddp = batchnorm_internals.running_ddp()
    # Under manual optimisation the backward runs inside the outermost module, so only its parts can be converted.
    if ddp is None or not ddp.find_unused_parameters or not getattr(ddp.module, "automatic_optimization", True):
        return
    if {id(parameter) for parameter in ddp.parameters()} - {id(parameter) for parameter in model.parameters()}:
        raise BatchNormError(
            f"Only {name} was converted, and with `find_unused_parameters=True` a rank may leave it out while the "
            f"others wait. Pass the whole {type(ddp.module).__name__} to `OrderedSyncBatchNorm.convert`."
        )


def _device_of(model: nn.Module) -> torch.device:
    tensor = next(itertools.chain(model.parameters(), model.buffers()), None)
    if tensor is not None:
        return tensor.device
    return torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")


def _group_for(registry: Registry, device: torch.device) -> Any:
    """Avoid DDP's group. Its all-reduces start when a bucket is full, which is at another moment on each rank."""
    world = dist.group.WORLD
    group, *others = {layer.process_group or world for layer in registry.layers}
    if others:
        raise BatchNormError("The batch norms of one model have different `process_group`s. Give them all the same.")
    if group is world:
        if world not in _own_groups:
            _own_groups[world] = dist.new_group(timeout=batchnorm_internals.timeout_of(world, device))
        return _own_groups[world]
    if (ddp := batchnorm_internals.running_ddp()) is not None and ddp.process_group is group:
        raise BatchNormError(
            "Batch norm and DDP have the same `process_group`, on which their collectives could be mixed up. Give "
            "batch norm a group of its own, from `torch.distributed.new_group`."
        )
    return group
