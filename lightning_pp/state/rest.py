"""Protect the *rest* of a module: all the state that the plan does not expect the step to change.

The step runs in several passes, each of which computes another part of it. An unexpected change would therefore reach
only some stages, and happen once in each pass. It is undone and raised as an error, after which the batch can be
planned again or run in lockstep.
"""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_pp._compat.torch_internals import remove_hooks_since
from lightning_pp.errors import PipelineError, StateError, UncuttableError
from lightning_pp.state import cells
from lightning_pp.state.backups import Backups, Suspect
from lightning_pp.state.cells import Address, LargeArray, tensor_name
from lightning_pp.state.snapshots import Snapshot, parts_of
from lightning_pp.utilities.call_sites import line_of

TO_A_HOOK = "To let them overlap, make that change in a hook such as `on_train_batch_end`."
_AS_THEY_ARE = contextlib.nullcontext()


class Rest:
    def __init__(self, root: nn.Module, foreseen: Collection[int], compiled: Collection[int]) -> None:
        """`foreseen` has the ids of the cells, tensors and arrays that are not part of the rest."""
        self._root, self._foreseen = root, foreseen
        self._take_snapshot()
        self._backups = Backups(self._snapshot.tensors, compiled)

    @contextlib.contextmanager
    def kept(self, in_backward: bool, only_tensors: bool = False) -> Iterator[None]:
        """Enter this around a pass. Changes raise, except in a backward: a gradient hook's stay, on its own stage.

        With `only_tensors`, other changes are left for a later pass to find, since that visits the whole model.
        """
        if in_backward:
            yield
            self._backups.changed(undo=False)
            if not self._snapshot.is_current():
                self._take_snapshot()
            return
        hooks = RemovableHandle.next_id
        try:
            with read_only(self._snapshot.arrays) if self._snapshot.arrays else _AS_THEY_ARE:
                yield
        finally:
            changed, tensors = [] if only_tensors else self._snapshot.restore(), self._backups.changed(undo=True)
            hooked = remove_hooks_since(hooks, self._root)
            require_undoable(tensors)  # this error takes precedence over any other
        refuse_new_hooks(hooked)
        if paths := [(*path, "" if key is None else key) for path, key in changed] + [path for path, _ in tensors]:
            raise StateError(f"The step has begun to change `{tensor_name(paths[0])}`. {TO_A_HOOK}")

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in self._snapshot.tensors]

    def is_current(self) -> bool:
        return self._snapshot.is_current()

    def unseen_writes(self) -> list[Suspect]:
        """Look for the writes that only a comparison of values shows. Call this after a batch's passes."""
        return self._backups.compare_unshared()

    def undo(self) -> None:
        self._backups.undo()

    def release(self) -> None:
        self._backups.release()

    def _take_snapshot(self) -> None:
        parts = parts_of(dict(self._root.named_modules()))
        self._snapshot = Snapshot(
            (path, part)
            for path, part in parts
            if id(part.array if type(part) is LargeArray else part) not in self._foreseen
        )


def refuse_unseen_writes(suspects: list[Suspect]) -> None:
    require_undoable(tensors := [(path, can_undo) for path, can_undo, has_changed in suspects if has_changed])
    if tensors:  # the backwards have read other values than their forwards, so none of them may count
        raise UncuttableError(f"The step has begun to change `{tensor_name(tensors[0][0])}`. {TO_A_HOOK}")


def refuse_new_hooks(names: list[str]) -> None:
    """Raise if the step has registered gradient hooks, since each pass would add them again."""
    if names:
        raise UncuttableError(f"The step puts a gradient hook on `{names[0]}`. Register it in a hook such as `setup`.")


def require_undoable(tensors: list[tuple[Address, bool]]) -> None:
    for path in (path for path, can_undo in tensors if not can_undo):
        raise PipelineError(
            f"The step has begun to change `{tensor_name(path)}` in place, of which no copy could be kept. Change it "
            "in a hook, or set `PPAlignStrategy(micro_batches=1)`."
        )


def can_be_frozen(array: Any) -> bool:
    """Return whether read-only can be undone. NumPy refuses that for an array over a tensor's memory."""
    try:
        return array.flags.writeable and array.setflags(write=True) is None
    except ValueError:
        return False


@contextlib.contextmanager
def unwritten(arrays: list[tuple[Any, Any]]) -> Iterator[None]:
    """Like `read_only`, but also copy and compare the arrays that cannot be frozen. Use it for a single run."""
    copies = [(path, array, array.tobytes()) for path, array in arrays if not can_be_frozen(array)]
    with read_only(arrays):
        try:
            yield
        finally:
            written = [entry for entry in copies if not cells.holds(*entry[1:])]
            for _, array, content in written:
                cells.write(array, content)
    if written:
        raise UncuttableError(f"The step writes to the large array `{tensor_name(written[0][0])}`. {TO_A_HOOK}")


@contextlib.contextmanager
def read_only(arrays: list[tuple[Any, Any]]) -> Iterator[None]:
    """Freeze arrays that are too large to copy or compare for each pass, and report a write to them."""
    frozen = [array for _, array in arrays if can_be_frozen(array)]
    for array in frozen:
        array.setflags(write=False)
    try:
        yield
    except ValueError as error:
        if frozen and "read-only" in str(error):
            raise UncuttableError(f"{line_of(error)} writes to a large array. {TO_A_HOOK}") from error
        raise
    finally:
        for array in sorted(frozen, key=lambda array: array.base is not None):  # a view needs its base writable
            array.setflags(write=True)
