"""Record which attributes of the module, the Trainer and the user's callbacks a step reads.

Hooks often keep timers, counters and lists on those objects. That is harmless to steps that run ahead, unless they read
the same attribute.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_pp._compat.patching import patched
from lightning_pp.errors import UncuttableError
from lightning_pp.utilities.call_sites import Author, author_of, call_site, is_users_module

_LOGGED = {f"trainer.{kind}_metrics" for kind in ("callback", "logged", "progress_bar")}


class Reads:
    """A read is named as in `self.alpha`, in the same way on every rank."""

    def __init__(self, trainer: Trainer, is_in_step: Callable[[], bool]) -> None:
        self.made: set[str] = set()
        self.changing = set(_LOGGED)  # a step that reads one of these cannot run ahead
        self.by_chunk: set[tuple[int | None, str]] = set()
        self.submodules: set[str] = (
            set()
        )  # the paths of those whose reads are recorded too, since the step changes them
        self._chunk: Callable[[], int | None] = lambda: None
        self._trainer, self._is_in_step = trainer, is_in_step
        self._names: dict[int, str] = {}
        self._into = self.made
        self._spies: dict[type, Callable[[Any, str], Any]] = {}  # kept, since compiled code guards on them

    def owners(self) -> list[tuple[str, Any]]:
        """Return the user's objects whose reads are recorded, with their names."""
        trainer: Any = self._trainer
        candidates = (each for each in (trainer.datamodule, *trainer.callbacks) if each is not None)
        others = (each for each in candidates if is_users_module(type(each).__module__))
        return [("self", trainer.lightning_module), *((type(each).__name__, each) for each in others)]

    @contextlib.contextmanager
    def recording(self, into: set[str], chunk: Callable[[], int | None] = lambda: None) -> Iterator[None]:
        """`chunk` says which of the step's chunks is running, if any."""
        root = self._trainer.lightning_module
        inner = [(f"self.{path}", module) for path, module in root.named_modules() if path in self.submodules]
        owners = [*self.owners(), ("trainer", self._trainer), *inner]
        self._names, self._into, self._chunk = {id(owner): name for name, owner in owners}, into, chunk
        kinds = dict.fromkeys(type(owner) for _, owner in owners)
        with patched([(kind, "__getattribute__", self._spy(kind)) for kind in kinds]):
            yield

    def _spy(self, kind: type) -> Callable[[Any, str], Any]:
        if kind not in self._spies:
            stock: Any = kind.__getattribute__

            @functools.wraps(stock)
            def read(owner: Any, attribute: str) -> Any:
                if name := self._names.get(id(owner)):
                    # torch's own layers read their attributes, but its walks over the root are not the step's reads.
                    least = Author.TORCH if "." in name else Author.LIGHTNING
                    if author_of(sys._getframe(1).f_code.co_filename) >= least:
                        self._note(f"{name}.{attribute}")
                return stock(owner, attribute)

            self._spies[kind] = read
        return self._spies[kind]

    def _note(self, name: str) -> None:
        self._into.add(name)
        self.by_chunk.add((self._chunk(), name))
        if name in self.changing and self._is_in_step():
            raise UncuttableError(f"{call_site()} reads `{name}`, which changes between the batches of a window.")
