"""Work under `pytorch_lightning`, which is a separate copy of `lightning.pytorch` with classes of its own.

The few modules that deal with the Trainer subclass, patch and recognise Lightning's classes, so they cannot serve both
copies. Each therefore has a *twin*: the same file, loaded again beneath this module with its imports renamed. A
strategy takes its twin's class when a `pytorch_lightning` Trainer adopts it.

Importing that package here would take over Lightning's log messages, so the strategy is registered when the user does.
"""

import ast
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

NAME = "pytorch_lightning"
LIGHTNING = ("lightning.", f"{NAME}.")  # how the names of both copies' modules begin
_OURS = "lightning_pp"
_PARTS = "strategy", "trainer", "checkpoint.save_and_load", "checkpoint.optimizer_state", "_compat.lightning_internals"
TWINNED = tuple(f"{_OURS}.{part}" for part in _PARTS)
_RENAMED = {"lightning.pytorch": NAME, "lightning.fabric": "lightning_fabric"}

__path__: list[str] = []  # this lets the twins be imported, and so be unpickled in a spawned process


def introduce(strategy: Any) -> None:
    sys.meta_path.insert(0, _Finder(strategy))
    if NAME in sys.modules:
        _register(strategy, sys.modules[NAME])


def needs_twin(strategy: Any) -> bool:
    return _is_from_there(strategy.accelerator) and not _is_from_there(strategy)


def twin_of(kind: Any) -> type | None:
    """Return the twin of one of our classes, or None for a class of the user's."""
    if kind.__module__ not in TWINNED:
        return None
    twin = getattr(importlib.import_module(kind.__module__.replace(_OURS, __name__, 1)), kind.__name__)
    return kind.register(twin)  # so that `isinstance` still holds


def original_of(kind: type) -> type:
    if not kind.__module__.startswith(f"{__name__}."):
        return kind
    return getattr(sys.modules[kind.__module__.replace(__name__, _OURS, 1)], kind.__name__)


def _is_from_there(item: object) -> bool:
    return any(kind.__module__.startswith(f"{NAME}.") for kind in type(item).__mro__)


def _register(strategy: Any, package: ModuleType) -> None:
    if hasattr(package, "strategies"):
        package.strategies.DDPStrategy.register(strategy)
        strategy.register_strategies(package.strategies.StrategyRegistry)


class _Finder:
    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.startswith(f"{__name__}."):
            return _twin_spec(name)
        spec = PathFinder.find_spec(name, path, target) if name == NAME else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(package: ModuleType) -> None:
                execute(package)
                _register(self._strategy, package)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign, assignment]
        return spec


def _twin_spec(name: str) -> ModuleSpec | None:
    original = importlib.util.find_spec(name.replace(__name__, _OURS, 1))
    if original is None or original.origin is None:
        return None
    return importlib.util.spec_from_file_location(name, original.origin, loader=_TwinLoader(name, original.origin))


class _TwinLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(_Renaming().visit(ast.parse(self.get_data(self.path))), self.path, "exec", dont_inherit=True)


class _Renaming(ast.NodeTransformer):
    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.ImportFrom]:
        """Import each name by itself, since one statement may name a twinned module and a shared one."""
        statements = (ast.ImportFrom(_source_of(node.module or "", alias.name), [alias], 0) for alias in node.names)
        return [ast.copy_location(statement, node) for statement in statements]


def _source_of(module: str, name: str) -> str:
    if f"{module}.{name}.".startswith(tuple(f"{twinned}." for twinned in TWINNED)):
        return module.replace(_OURS, __name__, 1)
    return next((module.replace(new, old, 1) for new, old in _RENAMED.items() if module.startswith(new)), module)
