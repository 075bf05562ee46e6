"""Keep the rest of a module as it is: all that the plan does not expect a pass to change.

Each stage runs another part of the step, so a change there would reach some stages only, and happen once for each pass.
It is undone, and reported as an error from which the batch can be planned again or run in lockstep.
"""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from lightning_pp._compat.torch_internals import remove_hooks_since
from lightning_pp.errors import PipelineError, StateError, UncuttableError
from lightning_pp.state import cells
from lightning_pp.state.backups import Backups
from lightning_pp.state.cells import Address, LargeArray, tensor_name
from lightning_pp.state.snapshots import Snapshot, parts_of
from lightning_pp.utilities.call_sites import line_of

TO_A_HOOK = "To let them overlap, make that change in a hook such as `on_train_batch_end`."
_AS_THEY_ARE = contextlib.nullcontext()


class Rest:
    def __init__(self, root: nn.Module, foreseen: Collection[int]) -> None:
        """`foreseen` has the ids of the cells, tensors and arrays that are not part of the rest."""
        self._root, self._foreseen = root, foreseen
        self._take_snapshot()
        self._backups = Backups(self._snapshot.tensors)

    @contextlib.contextmanager
    def kept(self, in_backward: bool) -> Iterator[None]:
        """Around a pass. What a gradient hook changes stays, on its own stage."""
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
            changed, tensors = self._snapshot.restore(), self._backups.changed(undo=True)
            hooked = remove_hooks_since(hooks, self._root)
            _require_undoable(tensors)  # whatever else has gone wrong
        refuse_new_hooks(hooked)
        if paths := [(*path, "" if key is None else key) for path, key in changed] + [path for path, _ in tensors]:
            raise StateError(f"The step has begun to change `{tensor_name(paths[0])}`. {TO_A_HOOK}")

    def audit(self) -> None:
        """After a batch's passes. Look for the writes that only values show."""
        _require_undoable(tensors := self._backups.changed_unseen())
        if tensors:  # the backwards have read other values than their forwards, so none of them may count
            raise UncuttableError(f"The step has begun to change `{tensor_name(tensors[0][0])}`. {TO_A_HOOK}")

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


def refuse_new_hooks(names: list[str]) -> None:
    """Each pass would add one more."""
    if names:
        raise UncuttableError(f"The step puts a gradient hook on `{names[0]}`. Register it in a hook such as `setup`.")


def _require_undoable(tensors: list[tuple[Address, bool]]) -> None:
    for path in (path for path, can_undo in tensors if not can_undo):
        raise PipelineError(
            f"The step has begun to change `{tensor_name(path)}` in place, of which no copy could be kept. Change it "
            "in a hook, or set `PPAlignStrategy(micro_batches=1)`."
        )


def can_be_frozen(array: Any) -> bool:
    """NumPy does not let an array over a tensor's memory be written to again."""
    try:
        return array.flags.writeable and array.setflags(write=True) is None
    except ValueError:
        return False


@contextlib.contextmanager
def unwritten(arrays: list[tuple[Any, Any]]) -> Iterator[None]:
    """Like `read_only`, for a single run. There is time to copy the arrays that cannot be frozen."""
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
    """For arrays that are too large to copy or compare for each pass."""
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
