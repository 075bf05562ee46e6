"""Find and undo what a replayed step does outside the module: to optimizers, schedulers, datasets and callbacks.

The pipeline calls the step many times for one batch, so a side effect that is meant to happen once would be repeated.
This module takes a snapshot of those objects and restores it after each call. A change is only noted during a trial run
(one made for planning), and raises an error in a real run.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn, strided
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_pp._compat import lightning_internals
from lightning_pp._compat.patching import patched
from lightning_pp._compat.torch_internals import no_overrides, unobserved, version_of
from lightning_pp.errors import PipelineError, UncuttableError
from lightning_pp.placeholders.tensors import Placeholder
from lightning_pp.state import cells
from lightning_pp.state.cells import Reach
from lightning_pp.state.rest import TO_A_HOOK, read_only
from lightning_pp.state.snapshots import ATOMS, Snapshot, is_long
from lightning_pp.utilities.call_sites import call_site, is_users_module
from lightning_pp.utilities.trees import children

_COPIED = 256 * 2**20  # bytes of tensors and arrays that are copied, the smallest first
_OPENED = (Optimizer, LRScheduler, Dataset, Sampler)


class Surroundings:
    """An instance watches the objects outside the module for one batch."""

    def __init__(self, trainer: Trainer) -> None:
        self.effect: str | None = None  # a clause that names the first thing that a run has changed
        self._trainer, self._is_running = trainer, False
        self._steps = contextlib.ExitStack()
        self._steps.enter_context(patched([(each, "step", self._guarded(each.step)) for each in trainer.optimizers]))
        self._is_deep: bool | None = None

    @contextlib.contextmanager
    def kept(self, on_trial: bool) -> Iterator[None]:
        """Enter this around a run of the step. A trial run is rare, so it copies more, and only notes an `effect`."""
        # A gradient hook may have changed a callback's state since the last run.
        if on_trial is not self._is_deep or not self._snapshot.is_current():
            self._take_snapshot(on_trial)
        copies = self._copies if on_trial else {}
        versions, arrays = self._versions() if self._tensors else [], self._snapshot.arrays
        if copies:
            arrays = [entry for entry in arrays if id(entry[1]) not in copies]
        self._is_running = True
        try:
            with read_only(arrays) if arrays else contextlib.nullcontext():
                yield
        finally:
            self._is_running = False
            if copies or versions or not self._snapshot.is_current():
                self._undo(versions, copies, on_trial)

    def _versions(self) -> list[int]:
        with no_overrides():
            return list(map(version_of, self._tensors))

    def close(self) -> None:
        self._steps.close()

    def _guarded(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if self._is_running:
                raise UncuttableError(f"{call_site()} steps an optimizer, which is meant to happen once a batch.")
            return step(*args, **kwargs)

        return guarded

    def _take_snapshot(self, is_deep: bool) -> None:
        self._parts, self._is_deep = list(_parts_of(self._trainer, is_deep)), is_deep
        self._snapshot = Snapshot(self._parts)
        self._tensors = [tensor for _, tensor in self._snapshot.tensors]
        vars(self).pop("_copies", None)

    @functools.cached_property
    def _copies(self) -> dict[int, tuple[str, Any, Any]]:
        """Copy the long containers, and as many tensors and large arrays as there is room for. The keys are ids."""
        copies = {id(cell): (name, cell, cells.read(cell)) for name, cell in self._parts if is_long(cell)}
        room = _COPIED
        with unobserved(), no_overrides():
            for name, array in sorted(
                self._snapshot.tensors + self._snapshot.arrays, key=lambda entry: entry[1].nbytes
            ):
                if (room := room - array.nbytes) >= 0:
                    copy = array.detach().clone() if isinstance(array, Tensor) else array.tobytes()
                    copies[id(array)] = name, array, copy
        return copies

    def _undo(self, versions: list[int], copies: dict[int, tuple[str, Any, Any]], on_trial: bool) -> None:
        changed = []
        for name, cell, content in copies.values():
            if not isinstance(cell, Tensor) and not cells.holds(cell, content):
                changed.append(name)
                cells.write(cell, content)
        changed += [name for name, _ in self._snapshot.restore()]
        with no_overrides():
            pairs = zip(self._snapshot.tensors, versions, strict=True)
            for name, tensor in [entry for entry, version in pairs if version_of(entry[1]) != version]:
                changed.append(name)
                if id(tensor) in copies:
                    with unobserved():
                        tensor.data.copy_(copies[id(tensor)][2])
                elif not on_trial:
                    raise PipelineError(f"The step has begun to change {name} in place. Change it in a hook.")
        if changed and not on_trial:
            raise UncuttableError(f"The step changes {changed[0]}, which is meant to happen once a batch. {TO_A_HOOK}")
        if changed and self.effect is None:
            self.effect = f"it changes {changed[0]}, which is meant to happen once a batch"


def _parts_of(trainer: Trainer, is_deep: bool) -> Iterator[tuple[str, Any]]:
    """Yield containers, tensors and arrays, each with a name. Lists are searched only if `is_deep`."""
    module, seen, visited = trainer.lightning_module, set[int](), set[int]()
    callbacks = [c for c in trainer.callbacks if is_users_module(type(c).__module__)]  # type: ignore[attr-defined]
    loaders = [loader for loader in lightning_internals.loaders_of(trainer) if isinstance(loader, DataLoader)]
    pending = [
        *(value for value in vars(module).values() if isinstance(value, (Optimizer, LRScheduler))),
        *(config.scheduler for config in trainer.lr_scheduler_configs),
        *trainer.optimizers,
        *(part for loader in loaders for part in (loader.dataset, loader.sampler) if isinstance(part, _OPENED)),
        *callbacks,
        *filter(None, [trainer.datamodule]),  # type: ignore[attr-defined]
    ]
    for owner in pending:
        if id(owner) in visited or not hasattr(owner, "__dict__"):
            continue
        visited.add(id(owner))
        label = type(owner).__name__
        for key, value in vars(owner).items():
            if type(value) in ATOMS:
                continue
            is_data = not is_deep and type(value) is list and not isinstance(owner, Optimizer)
            for _, found in [((), value)] if is_data else _walk(owner, key, value, seen):
                if isinstance(found, (nn.Parameter, Placeholder)) or getattr(found, "layout", strided) is not strided:
                    continue
                yield f"`{label}.{key}`", found
                entries = children(found) if isinstance(found, (dict, list)) and len(found) <= 256 else None
                pending += [inner for inner in (entries or {}).values() if isinstance(inner, _OPENED)]
            pending += [value] * isinstance(value, _OPENED)
        yield f"the {label}", vars(owner)


def _walk(owner: Any, key: str, value: Any, seen: set[int]) -> Iterator[tuple[Any, Any]]:
    """Walk one attribute of `owner`, but skip an optimizer's state and its lists of parameters."""
    if isinstance(owner, Optimizer):
        if key != "param_groups":
            return iter(())
        seen.update(id(group["params"]) for group in value)
    return cells.walk(value, (key,), Reach.USERS_OBJECTS, seen, with_large_arrays=True)
