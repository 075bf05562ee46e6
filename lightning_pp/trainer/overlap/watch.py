"""Notice what hooks change while the steps of later batches have already run, or would have."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_pp._compat import lightning_internals
from lightning_pp._compat.torch_internals import no_overrides
from lightning_pp.state import cells
from lightning_pp.state.backups import Backups, are_same
from lightning_pp.state.snapshots import is_long
from lightning_pp.trainer.overlap.inputs import ALWAYS, Part
from lightning_pp.utilities.call_sites import Author, author_of
from lightning_pp.utilities.torch_functions import GET_GRAD

_SET_GRAD = Tensor.grad.__set__  # type: ignore[union-attr]


class Change(NamedTuple):
    clause: str  # what a hook does, as in "changes `self.alpha`"
    reads: tuple[str, ...] = (ALWAYS,)  # it matters if the step makes one of these
    can_undo: bool = False
    is_fatal: bool = True  # whether the gradients of steps that have run ahead are wrong
    why: str = ""  # in place of the usual `reason`
    name: str = ""  # of what has changed, if a `Watch` has found it

    @property
    def reason(self) -> str:
        return self.why or f"a hook {self.clause} between the steps of a window"


class Watch:
    """A watch holds the parts' contents. Close it before any of the tensors is meant to change."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self._cells: list[tuple[Part, Any]] = []
        self._tensors: dict[int, list[Part]] = {}
        for part in parts:
            if isinstance(part.content, Tensor):
                self._tensors.setdefault(id(part.content), []).append(part)
            else:  # a long container is data, and only its length is compared
                self._cells.append((part, len(part.content) if is_long(part.content) else cells.read(part.content)))
        self._backups = Backups((key, parts[0].content) for key, parts in self._tensors.items())
        self._written: list[Tensor] = []

    def changes(self) -> list[Change]:
        found = []
        for part, content in self._cells:
            if type(content) is int:
                found += [_change(part, "", False)] * (len(part.content) != content)
            elif not cells.holds(part.content, content):
                found += [_change(part, key, True) for key in _changed_keys(part, content)]
        unseen = [(name, can_undo) for name, can_undo, differs in self._backups.compare_unshared() if differs]
        for key, can_undo in dict(unseen + self._backups.changed(undo=False)).items():
            self._written.append(self._tensors[key][0].content)
            found += [_change(part, "", can_undo) for part in self._tensors[key]]
        return found

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Take back the `changes` for the block, and close the watch."""
        short = [(part.content, old) for part, old in self._cells if type(old) is not int]
        changed = [(cell, old, cells.read(cell)) for cell, old in short if not cells.holds(cell, old)]
        values = [(tensor, tensor.data, tensor.data.clone()) for tensor in self._written]
        for cell, old, _ in changed:
            cells.write(cell, old)
        self._backups.undo()
        self.close()
        try:
            yield
        finally:
            for cell, old, new in changed:
                is_dict = isinstance(cell, dict)  # the block may have set other entries
                cells.write(cell, cells.with_difference(dict(cell), *cells.difference(old, new)) if is_dict else new)
            for tensor, data, copy in values:
                tensor.data = data.copy_(copy)

    def close(self) -> None:
        self._backups.release()


def _change(part: Part, key: Any, can_undo: bool) -> Change:
    name = part.name.replace("{}", str(key))
    reads = tuple(read.replace("{}", str(key)) for read in part.reads)
    return Change(f"changes {name if ' ' in name else f'`{name}`'}", reads, can_undo, name=name)


def _changed_keys(part: Part, before: Any) -> list[Any]:
    """Setting a number to an equal one is no change. A cell that is no dict has the one key ""."""
    now = cells.with_equals_of(before, cells.read(part.content))
    if not isinstance(now, dict):
        return [] if isinstance(now, list) and cells.holds(now, before) else [""]
    gone, new = cells.difference(before, now)
    if part.is_metric:  # `compute` keeps its result, and puts copies in place of the states
        new.pop(lightning_internals.CACHED_RESULT, None)
        new = {key: value for key, value in new.items() if not _is_copy(value, before.get(key))}
    return [*gone, *new]


def _is_copy(new: Any, old: Any) -> bool:
    if isinstance(new, list) and isinstance(old, list):
        return len(new) == len(old) and all(map(_is_copy, new, old))
    return isinstance(new, Tensor) and isinstance(old, Tensor) and are_same(new, old)


def _is_ours(frame: FrameType) -> bool:
    while frame.f_code.co_name == "__torch_function__" and frame.f_back is not None:  # another mode passes it on
        frame = frame.f_back
    return author_of(frame.f_code.co_filename) is Author.OURS


class GradientWatch(TorchFunctionMode):
    """Enter this around a hook in mid-window, which would find the gradients of later batches too."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self._root = root
        self._watch: Watch | None = None
        self._gradients: list[tuple[Tensor, Tensor | None]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_first = not self._gradients and function in (GET_GRAD, _SET_GRAD) and isinstance(args[0], nn.Parameter)
        if is_first and not _is_ours(sys._getframe(1)):
            with no_overrides():
                self._gradients = [(parameter, parameter.grad) for parameter in self._root.parameters()]
            self._watch = Watch(Part("", each, ()) for _, each in self._gradients if each is not None)
        return function(*args, **kwargs or {})

    def changes(self) -> list[Change]:
        """Call this once, after the hook."""
        if self._watch is None:
            return []
        with contextlib.closing(self._watch), no_overrides():
            if self._watch.changes() or any(parameter.grad is not old for parameter, old in self._gradients):
                return [Change("changes the gradients")]
        return [Change("reads the gradients", is_fatal=False)]
