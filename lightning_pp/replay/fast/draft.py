"""Collect a script's lines. Number the pass's tensors, and describe arguments so that another pass can rebuild them."""

import enum
import operator
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_pp.placeholders.tensors import Placeholder
from lightning_pp.replay.fast.checkpoints import Checkpoint
from lightning_pp.replay.fast.script import Build, Line, Part, Slots, look_of
from lightning_pp.replay.tape import ValueKey
from lightning_pp.utilities.pickling import put_together, take_apart

_UNCHANGING = (int, float, complex, str, bytes, type(None), type(Ellipsis), np.number, np.bool_, enum.Enum, range)
_OF_TORCH = (torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format)
_LARGEST_SKELETON = 2**16  # bytes. Copying a larger object for each micro-batch costs more than replay.


class UnrecordableError(Exception):
    """The pass does something that a script could not repeat."""


def is_unchanging(value: Any) -> bool:
    return isinstance(value, _UNCHANGING) or type(value) in _OF_TORCH


def is_plain_tensor(value: Any) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and not value.is_nested


def pickled(value: Any, by_value: bool = False) -> tuple[bytes, list[Any]]:
    """Pickle an object without its tensors and modules, which are returned beside it."""
    try:
        skeleton, parts = take_apart(value, lambda part: isinstance(part, (Tensor, nn.Module)), by_value)
    except Exception as error:  # its own methods run
        raise UnrecordableError(f"a {type(value).__name__} cannot be pickled") from error
    if len(skeleton) > _LARGEST_SKELETON:
        raise UnrecordableError(f"a {type(value).__name__} is too large")
    return skeleton, parts


class Draft:
    """A draft gives each tensor a slot. It holds none of them, or they would count as alive at the cut."""

    def __init__(self, lasting: Collection[int]) -> None:
        """`lasting` has the ids of the tensors and modules that all passes of the batch share."""
        self.constants: Slots = []
        self.read: set[int] = set()  # the slots that templates have used since the last line
        self.received: list[tuple[ValueKey, int]] = []
        self.checkpoint: Checkpoint | None = None  # the one that new lines belong to
        self._lines: list[tuple[Line, set[int], Checkpoint | None]] = []  # each with the slots that it reads
        self._lasting = lasting
        self._slots: dict[int, tuple[Callable[[], Any], int]] = {}

    def add(self, line: Line) -> None:
        self._lines.append((line, self.read, self.checkpoint))
        self.read = set()

    def lines(self, is_optional: Callable[[Line], bool]) -> list[Line]:
        """Return the lines, each of which frees what no later one reads. Keep an optional one only for its results."""
        needed, lines = set(self.read), []
        for line, read, checkpoint in reversed(self._lines):
            made = {part.slot for part in line.parts if part.look} if line.target is None else {line.target}
            if (is_optional(line) and not made & needed) or (checkpoint and not checkpoint.is_complete):
                continue
            line.drops = tuple((made | read) - needed)
            needed |= read
            if checkpoint is None:
                lines.append(line)
            else:
                lines += [] if checkpoint.lines else [checkpoint.line(self.new())]
                checkpoint.lines.insert(0, line)
                checkpoint.inputs = (checkpoint.inputs | read) - made
        return lines[::-1]

    def receive(self, key: ValueKey, unpack: Callable[[], Tensor]) -> Tensor:
        self.received.append((key, self.new(tensor := unpack())))
        return tensor

    def new(self, holder: Any = None) -> int:
        self.constants.append(None)
        if holder is not None:
            self._slots[id(holder)] = weakref.ref(holder), len(self.constants) - 1
        return len(self.constants) - 1

    def find(self, value: Any) -> int | None:
        reference, slot = self._slots.get(id(value), (None, None))
        if reference is None or reference() is not value:
            if id(value) not in self._lasting and not isinstance(value, Placeholder):
                return None
            slot = self.new(value)
            self.constants[slot] = value
        assert slot is not None
        self.read.add(slot)
        return slot

    def parts(self, found: Iterable[Any]) -> tuple[Part, ...]:
        """Give slots to the new tensors of a result."""
        parts = []
        for part in found:
            if (slot := self.find(part)) is not None:
                parts.append(Part(slot, None))
            elif is_plain_tensor(part):
                parts.append(Part(self.new(part), look_of(part)))
            else:
                raise UnrecordableError(f"a call returns a {type(part).__name__}")
        return tuple(parts)

    def template(self, value: Any, of_object: Callable[[Any], Build]) -> Build:
        """Return a function that rebuilds `value` from the slots. `of_object` does so for anything but plain data."""
        kind = type(value)
        if is_unchanging(value):
            return lambda slots: value
        if isinstance(value, (Tensor, nn.Module)):
            return operator.itemgetter(self.slot_of(value))
        if kind in (tuple, list) or (isinstance(value, tuple) and hasattr(kind, "_make")):
            make, items = getattr(kind, "_make", kind), [self.template(item, of_object) for item in value]
            return lambda slots: make([item(slots) for item in items])
        if kind is dict and all(map(is_unchanging, value)):
            entries = [(key, self.template(item, of_object)) for key, item in value.items()]
            return lambda slots: {key: item(slots) for key, item in entries}
        if kind is slice:
            ends = self.template((value.start, value.stop, value.step), of_object)
            return lambda slots: slice(*ends(slots))
        return of_object(value)

    def copy_of(self, value: Any) -> Build:
        """Return a function that builds an object like `value` as it is now."""
        skeleton, parts = pickled(value)
        places = list(map(self.slot_of, parts))
        return lambda slots: put_together(skeleton, [slots[place] for place in places])

    def slot_of(self, value: Any) -> int:
        slot = self.find(value)
        if slot is None or (type(value) is Tensor and vars(value) and id(value) not in self._lasting):
            raise UnrecordableError(f"a {type(value).__name__} comes from no call, or has attributes")
        return slot


def refuse_object(value: Any) -> Build:
    raise UnrecordableError(f"a call is given a {type(value).__name__}")
