"""Make a model's loops over `set(names)` take the same order on every stage.

Python orders a set of strings differently in each process. Gemma 3, ModernBERT and others loop over
`set(config.layer_types)`, so their stages would make different calls, and could not overlap. Any order is one that
the stock Trainer might have taken.
"""

import dis
import inspect
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

from lightning_pp._compat.patching import Patch

_FRAMEWORKS = ("builtins", "torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_pp")


class _LikeSet(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, set)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, set)


class SortedSet(set[Any], metaclass=_LikeSet):
    def __iter__(self) -> Iterator[Any]:
        items = list(super().__iter__())
        return iter(sorted(items) if all(isinstance(item, str) for item in items) else items)

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (list(self),)

    def __repr__(self) -> str:
        return repr(set(self))


def sorting_sets(root: nn.Module) -> list[Patch]:
    """Return patches that hide the built-in `set`, only in the files where a method of the model loops over one."""
    classes = {base for kind in set(map(type, root.modules())) for base in kind.__mro__}
    methods = [
        inspect.unwrap(method)
        for kind in classes
        if kind.__module__.partition(".")[0] not in _FRAMEWORKS
        for name, method in vars(kind).items()
        if inspect.isfunction(method) and name != "__init__"
    ]
    names = {method.__module__ for method in methods if inspect.isfunction(method) and _has_loop(method.__code__)}
    files = [sys.modules[name] for name in names if name in sys.modules]
    return [(file, "set", SortedSet) for file in files if "set" not in vars(file)]


def _has_loop(code: CodeType) -> bool:
    """Return whether a statement names `set`, and then begins a loop."""
    has_set = False
    for instruction in dis.get_instructions(code) if "set" in code.co_names else ():
        if has_set and instruction.opname == "GET_ITER":
            return True
        has_set |= instruction.opname == "LOAD_GLOBAL" and instruction.argval == "set"
        has_set &= not instruction.opname.startswith(("STORE", "POP", "RETURN"))
    return any(_has_loop(inner) for inner in code.co_consts if inspect.iscode(inner))
