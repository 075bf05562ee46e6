"""Say what a rank is doing by reading its stack, which costs nothing until something has gone wrong."""

import os
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch

from lightning_pp.distributed import gathering
from lightning_pp.schedule.actions import Action, Kind, Message
from lightning_pp.utilities.call_sites import is_framework

Stack = Sequence[tuple[FrameType, int]]  # frames and their lines, from the innermost
Function = TypeVar("Function", bound=Callable[..., Any])

_DISTRIBUTED = os.path.dirname(torch.distributed.__file__) + os.sep
_waits: dict[CodeType, str] = {}


def waits_for(template: str) -> Callable[[Function], Function]:
    """Mark a function that blocks on other ranks. The template may name its arguments."""

    def mark(function: Function) -> Function:
        _waits[function.__code__] = template
        return function

    return mark


def awaited(stack: Stack) -> str | None:
    """Describe what the rank is waiting for, or return None if it is not waiting."""
    own = [frame for frame, _ in stack if not frame.f_code.co_filename.startswith(_DISTRIBUTED)]
    for frame in own:
        if frame.f_code in _waits:
            return _waits[frame.f_code].format_map({name: _word(value) for name, value in frame.f_locals.items()})
        if not is_framework(frame):
            break
    if stack and stack[0][0].f_code.co_filename == gathering.__file__:
        return "a message from every rank"
    return f"other ranks, in the collective of `{own[0].f_code.co_name}`" if len(own) < len(stack) else None


def position(stack: Stack) -> str:
    """Describe the innermost line of the user's code, and the action of the schedule that it belongs to."""
    frame, line = next((entry for entry in stack if not is_framework(entry[0])), stack[0])
    text = f"{frame.f_code.co_filename}:{line} in `{frame.f_code.co_name}`"
    for frame, _ in stack:
        if isinstance(action := frame.f_locals.get("action"), Action):
            return f"{text}, in the {action}"
    return text


def _word(value: Any) -> Any:
    if isinstance(value, Message):
        content = "activations" if value.kind is Kind.FORWARD else "gradients"
        return f"the {content} of micro-batch {value.micro_batch} (chunk {value.source} to {value.target})"
    if type(value) is tuple and value:  # the name of a message from the last stage
        return _word(value[0]) if type(value[0]) is tuple else f"the {value[0]}"
    return value
