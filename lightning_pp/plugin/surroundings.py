"""Find and undo what a trial run does outside the module: to optimizers, schedulers, datasets and callbacks."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_pp.errors import UncuttableError
from lightning_pp.partition import cells
from lightning_pp.partition.cells import Reach
from lightning_pp.partition.ghosts import Absent
from lightning_pp.partition.sites import call_site
from lightning_pp.partition.trees import children
from lightning_pp.torch_private import no_overrides, unobserved, version_of

_COPIED = 256 * 2**20  # bytes of tensors and arrays that are copied, the smallest first
_OPENED = (Optimizer, LRScheduler, Dataset, Sampler)


class Surroundings:
    def __init__(self, trainer: Trainer) -> None:
        self.effect: str | None = None  # a clause that names the first thing that a run has changed
        self._optimizers = trainer.optimizers
        self._cells: list[tuple[str, Any, Any]] = []
        arrays: list[tuple[str, Any]] = []
        for name, found in _parts_of(trainer):
            if isinstance(found, (Tensor, np.ndarray)):
                arrays.append((name, found))
            else:
                self._cells.append((name, found, cells.read(found)))
        self._arrays: list[tuple[str, Any, Any]] = []
        room = _COPIED
        with unobserved(), no_overrides():
            for name, array in sorted(arrays, key=lambda entry: entry[1].nbytes):
                room -= array.nbytes
                copy = None if room < 0 else array.detach().clone() if isinstance(array, Tensor) else array.tobytes()
                self._arrays.append((name, array, copy))

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Around a trial run. An array that is too large to copy refuses to be written to."""
        versions = {id(array): version_of(array) for _, array, _ in self._arrays if isinstance(array, Tensor)}
        with contextlib.ExitStack() as stack:
            for optimizer in self._optimizers:
                stack.callback(optimizer.register_step_pre_hook(_refuse_step).remove)
            for _, array, copy in self._arrays:
                if copy is None and isinstance(array, np.ndarray) and array.flags.writeable:
                    array.setflags(write=False)
                    stack.callback(array.setflags, write=True)
            stack.callback(self._undo, versions)
            yield

    def _undo(self, versions: dict[int, int]) -> None:
        changed = []
        with unobserved(), no_overrides():
            for name, cell, content in self._cells:
                if not cells.holds(cell, content):
                    changed.append(name)
                    cells.write(cell, content)
            for name, array, copy in self._arrays:
                if isinstance(array, Tensor) and version_of(array) != versions[id(array)]:
                    changed.append(name)
                    array.data.copy_(array.data if copy is None else copy)
                elif isinstance(copy, bytes) and not cells.holds(array, copy):
                    changed.append(name)
                    cells.write(array, copy)
        if changed and self.effect is None:
            self.effect = f"it changes {changed[0]}, which is meant to happen once a batch"


def _refuse_step(*_: Any) -> None:
    raise UncuttableError(f"{call_site()} steps an optimizer, which is meant to happen once a batch.")


def _parts_of(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    """Cells, tensors and arrays, each with a name."""
    module, seen, visited = trainer.lightning_module, set[int](), set[int]()
    callbacks = [c for c in trainer.callbacks if cells.is_users_module(type(c).__module__)]  # type: ignore[attr-defined]
    given = [trainer.train_dataloader, trainer.val_dataloaders, trainer.test_dataloaders, trainer.predict_dataloaders]
    loaders = [loader for loader in CombinedLoader(given).flattened if isinstance(loader, DataLoader)]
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
            is_state = isinstance(owner, Optimizer) and key != "param_groups"
            for _, found in () if is_state else cells.walk(value, (key,), Reach.USERS_OBJECTS, seen):
                if isinstance(found, (nn.Parameter, Absent)):
                    continue
                yield f"`{label}.{key}`", found
                entries = children(found) if isinstance(found, (dict, list)) and len(found) <= 256 else None
                pending += [inner for inner in (entries or {}).values() if isinstance(inner, _OPENED)]
                yield from ((f"`{label}.{key}`", a) for a in (entries or {}).values() if _is_large_array(a))
            pending += [value] * isinstance(value, _OPENED)
            if _is_large_array(value):
                yield f"`{label}.{key}`", value
        yield f"the {label}", vars(owner)


def _is_large_array(value: Any) -> bool:
    """`cells.walk` leaves these out."""
    return type(value) is np.ndarray and value.flags.writeable and not value.dtype.hasobject and value.nbytes > 2**14
