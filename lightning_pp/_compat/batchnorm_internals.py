"""These are the private names of torch's that batch norm relies on. A test fails when one of them changes."""

import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointFunction

__all__ = ["BatchNormBase"]

never_compiled: Callable[[Any], Any] = torch._disable_dynamo
# A selective checkpoint pairs the ops of its forward and its recomputation by counting, so it must see the same ones.
unobserved = _disable_current_modes


class Region(NamedTuple):
    """The backward of this running checkpoint will call `getattr(owner, attribute)` to recompute it."""

    owner: Any
    attribute: str


class FunctionCall(NamedTuple):
    """The forward of this autograd Function is running."""

    node: Any
    frame: FrameType

    @property
    def has_backward(self) -> bool:
        return any(node is not None for node, _ in self.node.next_functions)

    @property
    def region(self) -> Region | None:
        """This is None unless the Function is torch's reentrant checkpoint."""
        return Region(self.node, "run_function") if self.frame.f_code is CheckpointFunction.forward.__code__ else None

    def outputs(self) -> list[Tensor]:
        """Return the outputs of a finished reentrant checkpoint. Only these lead to its node."""
        outputs = self.frame.f_locals.get("outputs")
        return [item for item in (outputs if isinstance(outputs, tuple) else (outputs,)) if isinstance(item, Tensor)]


def enclosing_functions() -> list[FunctionCall]:
    """List the running autograd Functions, from the outermost inwards."""
    found: list[FunctionCall] = []
    if not torch.is_grad_enabled():
        for frame in _stack():
            code = frame.f_code
            if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
                context = frame.f_locals.get(code.co_varnames[0])
                if isinstance(context, BackwardCFunction):
                    found.insert(0, FunctionCall(context, frame))
    return found


def enclosing_checkpoints() -> list[Region]:
    """List the running non-reentrant checkpoints, by the hooks that each has put on autograd's stack."""
    autograd: Any = torch._C._autograd
    stack = []
    while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        autograd._push_saved_tensors_default_hooks(*hooks)
    packers = [pack for pack, _ in stack if getattr(pack, "__qualname__", "").startswith("_checkpoint_hook.")]
    return [Region(p.__closure__[p.__code__.co_freevars.index("frame")].cell_contents, "recompute_fn") for p in packers]


def module_calls() -> Iterator[FrameType]:
    """Yield the frames of the calls of modules that are running, from the innermost outwards."""
    return (frame for frame in _stack() if frame.f_code is nn.Module._call_impl.__code__)


def pre_hooks_of(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Have autograd call it when the running backward has no node left."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_ddp() -> DistributedDataParallel | None:
    return DistributedDataParallel._get_active_ddp_module()


def timeout_of(group: Any, device: torch.device) -> timedelta | None:
    return getattr(getattr(group._get_backend(device), "options", None), "_timeout", None)


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
