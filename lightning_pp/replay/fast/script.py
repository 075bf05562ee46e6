"""A script lists the calls that one chunk made for one micro-batch. Running it takes the place of the user's Python.

That Python could have gone another way for another micro-batch only by looking at a call's result: at a shape, or at a
value such as `mask.all()`. So each result is compared with the recorded one, and a difference ends the run in a miss.
"""

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from lightning_pp.replay.crossing import Receive
from lightning_pp.replay.intercept import Call, Handler
from lightning_pp.replay.joins import Share
from lightning_pp.replay.passes import Handover
from lightning_pp.replay.tape import ValueKey, split_result
from lightning_pp.state.side_inputs import Watch
from lightning_pp.state.views import ModuleState

Slots = list[Any]  # the tensors and objects of one run, by number
Build = Callable[[Slots], Any]
Ending = tuple[Handover | None, Any, Share | None]  # a pass's handover, the step's output, and its share


class MissError(Exception):
    """The script does not fit this micro-batch."""

    def __init__(self, has_spent: bool = False) -> None:
        self.has_spent = has_spent  # whether a layer has run in vain


class Part(NamedTuple):
    """A part is a tensor or a module within a call's result."""

    slot: int
    look: tuple[Any, ...] | None  # that of a new tensor. None means that the slot holds this very object already.


def look_of(tensor: Tensor) -> tuple[Any, ...]:
    return type(tensor), tensor.shape, tensor.dtype, tensor.requires_grad


@dataclass(slots=True)
class Line:
    """A line is one call of a script."""

    function: Call
    args: Build
    kwargs: Build | None
    setting: Any = None  # a `Setting`, unless the call is made as the step is
    skeleton: bytes | None = None  # the pickled result without its parts; None for a lone tensor
    parts: tuple[Part, ...] = ()
    target: int | None = None  # if given, the result goes to this slot whole, since Python never looks at it
    is_costly: bool = False
    drops: tuple[int, ...] = ()  # the slots that no later line reads


@dataclass
class Script:
    path: Hashable  # the keys of its calls
    rest: tuple[Any, ...]  # the step's arguments after the batch
    constants: Slots
    inputs: list[int]  # the slots of the micro-batch's tensors
    received: list[tuple[ValueKey, int]]
    lines: list[Line]
    sent: list[ValueKey]
    ending: Callable[[Slots], Ending]
    side_inputs: Watch
    has_effects: bool  # whether it updates a metric


class Playback(Handler):
    """This handler runs a script when the step is called."""

    enters_step = False

    def __init__(self, script: Script, slots: Slots, state: ModuleState) -> None:
        self._script, self._slots, self._state = script, slots, state

    def step(self, method: Call, data: Any, rest: tuple[Any, ...]) -> None:
        if rest != self._script.rest:
            raise MissError
        run_lines(self._script.lines, self._slots)

    def node(self, name: str) -> None:
        self._state.has_code_in_backward |= name != Receive.__name__

    def metric(self, name: str, method: Call, args: Any, kwargs: Any) -> Any:
        if not self._script.has_effects:
            raise MissError
        return method(*args, **kwargs)

    def note(self, content: Any) -> Any:
        raise MissError


def run_lines(lines: list[Line], slots: Any) -> None:
    has_spent, setting, stack = False, None, contextlib.ExitStack()
    try:
        for line in lines:
            if line.setting != setting:
                stack.close()
                if (setting := line.setting) is not None:
                    setting.enter(stack)
            has_spent |= line.is_costly
            _run(line, slots)
            for slot in line.drops:
                slots[slot] = None
    except MissError:
        raise MissError(has_spent) from None
    finally:
        stack.close()


def _run(line: Line, slots: Slots) -> None:
    args, kwargs = line.args(slots), line.kwargs(slots) if line.kwargs else {}
    result = line.function(*args, **kwargs)
    if line.target is not None:
        slots[line.target] = result
        return
    skeleton, found = (None, (result,)) if type(result) is Tensor else split_result(result, [*args, *kwargs.values()])
    if skeleton != line.skeleton:
        raise MissError
    for (slot, look), part in zip(line.parts, found, strict=True):
        if look is None:
            if part is not slots[slot]:
                raise MissError
        elif look_of(part) == look:
            slots[slot] = part
        else:
            raise MissError
