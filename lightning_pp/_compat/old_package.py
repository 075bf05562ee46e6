"""`pytorch_lightning` is a separate copy of Lightning. Its Trainer must know us, so that we can say what to change.

Importing it here would take over Lightning's log messages, so we wait until the user does.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

NAME = "pytorch_lightning"


def introduce(strategy: Any) -> None:
    if NAME in sys.modules:
        _register(strategy, sys.modules[NAME])
    else:
        sys.meta_path.insert(0, _Finder(strategy))


def _register(strategy: Any, package: ModuleType) -> None:
    if hasattr(package, "strategies"):
        package.strategies.Strategy.register(strategy)
        strategy.register_strategies(package.strategies.StrategyRegistry)


class _Finder:
    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == NAME else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(package: ModuleType) -> None:
                execute(package)
                _register(self._strategy, package)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign, assignment]
        return spec
