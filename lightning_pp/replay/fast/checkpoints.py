"""Repeat the lines that a step has put under `torch.utils.checkpoint`, under a checkpoint again."""

from dataclasses import dataclass, field
from typing import Any

from torch.utils.checkpoint import checkpoint

from lightning_pp.replay.fast.script import Line, Slots, run_lines


@dataclass(eq=False)
class Checkpoint:
    arguments: list[int]  # the slots of the tensors that it was given, which torch saves and takes the devices from
    preserves_rng: bool
    setting: Any
    lines: list[Line] = field(default_factory=list)
    inputs: set[int] = field(default_factory=set)  # the slots that its lines read, and earlier lines have filled
    is_complete: bool = False  # it is not if the cut falls at its first layer

    def line(self, target: int) -> Line:
        return Line(self._run, lambda slots: (slots,), None, self.setting, target=target, is_costly=True)

    def _run(self, slots: Slots) -> None:
        first, captured = [slots], {slot: slots[slot] for slot in self.inputs.difference(self.arguments)}

        def each_time(*given: Any) -> None:
            run_lines(self.lines, first.pop() if first else captured | dict(zip(self.arguments, given, strict=True)))

        given = (slots[slot] for slot in self.arguments)
        checkpoint(each_time, *given, use_reentrant=False, preserve_rng_state=self.preserves_rng)
