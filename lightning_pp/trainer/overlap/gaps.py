"""Watch the *gap* between the steps of two batches of a window, in which the Trainer calls the hooks."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from lightning_pp._compat import lightning_internals
from lightning_pp._compat.torch_internals import MODULE_INTERNALS, no_overrides
from lightning_pp.trainer.coordination.hooks import written_hooks
from lightning_pp.trainer.outside.variables import EVALUATION, HOOKS, TRANSFER_HOOKS, variables_of
from lightning_pp.trainer.overlap import inputs
from lightning_pp.trainer.overlap.inputs import ALWAYS, THE_BATCH, Part
from lightning_pp.trainer.overlap.reads import Reads
from lightning_pp.trainer.overlap.watch import Change, GradientWatch, Watch
from lightning_pp.trainer.steps.calling import Setting
from lightning_pp.utilities.layers import with_gradient_hooks

_IN_A_GAP = ("on_before_backward", "on_after_backward", "on_train_batch_end", "on_train_batch_start")


class Gaps:
    def __init__(self, setting: Setting, reads: Reads) -> None:
        """Collective over the world."""
        self._trainer, self._root, self._reads = setting.trainer, setting.stage.root, reads
        self._written = written_hooks(setting.trainer, setting.stage.ranks, (*_IN_A_GAP, *TRANSFER_HOOKS))
        self.has_transfer_hooks = not self._written.isdisjoint(TRANSFER_HOOKS)
        self.read_for_batches: set[str] = set()  # by the loaders and the transfer hooks
        self._variables = variables_of(self._root, HOOKS + EVALUATION)
        self._watch: Watch | None = None
        self._values: list[Any] = []
        self._found: list[Change] = []
        self._hooks = 0

    @property
    def is_open(self) -> bool:
        return self._watch is not None

    def open(self, everything: bool) -> None:
        """Begin to watch what the step has read so far or, with `everything`, also what it might read."""
        self.close()
        root, made = self._root, self._reads.made
        self._values, self._found, self._hooks = [each.read() for each in self._variables], [], RemovableHandle.next_id
        parts = itertools.chain(
            inputs.parts_of_module(root),
            inputs.parts_of_owners(self._reads.owners(), root, None if everything else made),
            inputs.parts_of_trainer(self._trainer, None if everything else made),
            inputs.parts_of_optimizers(self._trainer),
            *(inputs.parts_below(name, read()) for name, read, _ in self._variables),
        )
        self._watch = Watch(part for part in parts if everything or _may_be_read(part, made))

    def changes(self) -> list[Change]:
        """Return what has changed since `open`. One watch can span several gaps, if no step changes the module."""
        if self._watch is None:
            return []
        # A request to stop only drops the waiting batches.
        found = self._found + [each for each in self._watch.changes() if each.name != "trainer.should_stop"]
        for (name, read, _), old in zip(self._variables, self._values, strict=True):
            new = read()
            if new is not old and not (isinstance(new, (int, float, str)) and type(new) is type(old) and new == old):
                found.append(Change(f"changes `{name}`"))
        if RemovableHandle.next_id != self._hooks and _has_hooks_since(self._hooks, self._root):
            found.append(Change("registers a hook on a module or a weight"))
        # The steps can run again, but the batches that were read ahead cannot be made again.
        return [each._replace(can_undo=False) if self._may_reach_batches(each) else each for each in found]

    def _may_reach_batches(self, change: Change) -> bool:
        if change.name.startswith("self."):  # a submodule is reached through its attribute of the module
            return not self.read_for_batches.isdisjoint((*change.reads, ".".join(change.name.split(".")[:2])))
        if ALWAYS in change.reads and change.name != THE_BATCH:  # a global or a flag, whose readers are not known
            return self.has_transfer_hooks or any(name.startswith("self.") for name in self.read_for_batches)
        return not self.read_for_batches.isdisjoint(change.reads)

    def undone(self) -> contextlib.AbstractContextManager[None]:
        watch, self._watch = self._watch, None
        assert watch is not None
        return watch.undone()

    def close(self) -> None:
        if self._watch is not None:
            self._watch.close()
        self._watch = None

    def around(self, name: str, hook: Callable[[], Any]) -> Any:
        """Make the calls of one hook."""
        if self._watch is None or name not in self._written or not self._trainer.training:
            return hook()
        with self._reads.recording(self.read_for_batches) if name in TRANSFER_HOOKS else self._in_hook(name):
            return hook()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Record what a loader reads of the module and the Trainer. `_in_hook` watches its own objects."""
        made: set[str] = set()
        with self._reads.recording(made):
            yield
        self.read_for_batches.update(name for name in made if name.startswith(("self.", "trainer.")))

    @contextlib.contextmanager
    def _in_hook(self, name: str) -> Iterator[None]:
        """Watch what only hooks must not change: the loaders and the backward change it too."""
        parts = list(inputs.parts_of_data(self._trainer))
        if name == "on_train_batch_start":
            parts += inputs.parts_below(THE_BATCH, lightning_internals.current_batch(self._trainer))
        with contextlib.closing(Watch(parts)) as data:
            with GradientWatch(self._root) as gradients:
                yield
            self._found += gradients.changes()
            # A batch that has been changed can still run again, but the loader cannot make its batches again.
            self._found += [each._replace(can_undo=each.name == THE_BATCH) for each in data.changes()]


def _has_hooks_since(first_id: int, root: nn.Module) -> bool:
    """A weight's hooks are not told apart by age, so any counts."""
    tables = (vars(module).get(name) for module in root.modules() for name in MODULE_INTERNALS if "hooks" in name)
    with no_overrides():
        return any(key >= first_id for table in tables for key in table or ()) or bool(with_gradient_hooks(root))


def _may_be_read(part: Part, made: set[str]) -> bool:
    return any(read == ALWAYS or read in made or "{}" in read for read in part.reads)
