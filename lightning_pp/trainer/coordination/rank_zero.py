"""Let a step print and log tensors in lockstep, where every stage runs the step but only one may hold a value.

All stages must read such a tensor together, but only rank 0 prints and has working loggers. So these wrappers read
their arguments on every rank before they make the call.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_pp._compat.patching import Patch
from lightning_pp.runtime.stage import Stage

Read = Callable[..., None]


def patched_output(trainer: Trainer, stage: Stage) -> list[Patch]:
    """Return the patches for a step that runs in lockstep."""
    module, read = trainer.lightning_module, stage.lockstep.read
    printing = module.print if stage.ranks.rank == 0 else lambda *args, **kwargs: None
    methods: list[Patch] = [
        (logger, name, _reading(read, getattr(logger, name)))
        for logger in trainer.loggers
        for name in dir(type(logger))
        if name.startswith("log_") and inspect.isfunction(getattr(type(logger), name))
    ]
    for kind in set(map(type, trainer.loggers)) if stage.weights.is_spread else ():
        if isinstance(stock := getattr(kind, "experiment", None), property):
            methods.append((kind, "experiment", property(functools.partial(_experiment, read, stock))))
    return [(module, "print", _reading(read, printing)), *methods]


def _experiment(read: Read, stock: property, logger: Any) -> Any:
    return _Experiment(stock.__get__(logger), read)


class _Experiment:
    """This proxy wraps a logger's `experiment`, such as a SummaryWriter, and reads the arguments of its calls."""

    def __init__(self, real: Any, read: Read) -> None:
        vars(self).update(real=real, read=read)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.real, name)
        return _reading(self.read, found) if inspect.isroutine(found) else found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.real, name, value)

    def __getitem__(self, key: Any) -> Any:
        return _Experiment(self.real[key], self.read)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.read(value)
        self.real[key] = value


def _reading(read: Read, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        read(args, kwargs)
        return function(*args, **kwargs)

    return call
