"""Make a model's loops over sets take the same order on every stage.

Python orders a set of strings differently in each process. Gemma 3, ModernBERT and others loop over
`set(config.layer_types)`, so their stages would make different calls, and could not overlap. Any order is one that
the stock Trainer might have taken.
"""

import contextlib
import dis
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from lightning_pp._compat.patching import patched

_STAND_IN = "_lightning_pp_in_order_"
_FRAMEWORKS = ("builtins", "torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_pp")


@contextlib.contextmanager
def sets_sorted(root: nn.Module) -> Iterator[None]:
    """Where a method only loops over `set(...)` or over a set in `self`, rename that to a stand-in that sorts it."""
    attributes: dict[type, set[str]] = defaultdict(set)
    for module in root.modules():
        names = [name for name, value in vars(module).items() if type(value) in (set, frozenset)]
        for kind in type(module).__mro__:
            attributes[kind].update(names)
    with contextlib.ExitStack() as stack:
        for kind, held in attributes.items():
            for method in _methods_of(kind):
                code, renamed = _redirected(method.__code__, frozenset(held), "set" not in method.__globals__)
                for name in renamed:
                    if name == "set":
                        stack.callback(method.__globals__.pop, _STAND_IN + name, None)
                        method.__globals__[_STAND_IN + name] = _set_in_order
                    else:
                        stack.enter_context(patched([(kind, _STAND_IN + name, _attribute_in_order(name))]))
                if renamed:
                    stack.callback(setattr, method, "__code__", method.__code__)
                    method.__code__ = code
        yield


def _in_order(items: Any) -> Any:
    is_unordered = isinstance(items, (set, frozenset)) and all(isinstance(item, str) for item in items)
    return sorted(items) if is_unordered else items


def _set_in_order(items: Iterable[Any] = ()) -> Any:
    return _in_order(set(items))


def _attribute_in_order(name: str) -> property:
    return property(lambda module: _in_order(getattr(module, name)))


def _methods_of(kind: type) -> list[FunctionType]:
    members = () if kind.__module__.partition(".")[0] in _FRAMEWORKS else vars(kind).values()
    methods: list[Any] = [each for each in members if isinstance(each, (FunctionType, staticmethod, classmethod))]
    return list(filter(inspect.isfunction, map(inspect.unwrap, methods)))


@functools.cache  # the compiler keeps its work for each code object
def _redirected(code: CodeType, attributes: frozenset[str], has_builtin: bool) -> tuple[CodeType, list[str]]:
    """Return the code with stand-ins, and the names that they replace."""
    names = [name for name in code.co_names if (has_builtin if name == "set" else name in attributes)]
    steps = list(dis.get_instructions(code)) if names else []

    def is_loop(at: int) -> bool:
        if steps[at].argval == "set":
            return steps[at].opname == "LOAD_GLOBAL" and _is_looped_over(steps[at:])
        is_of_self = steps[at - 1].opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and steps[at - 1].argval == "self"
        return steps[at].opname == "LOAD_ATTR" and is_of_self and steps[at + 1].opname == "GET_ITER"

    uses = [at for at, step in enumerate(steps) if step.opcode in dis.hasname and step.argval in names]
    names = [name for name in names if all(is_loop(at) for at in uses if steps[at].argval == name)]
    return code.replace(co_names=tuple(_STAND_IN + name if name in names else name for name in code.co_names)), names


def _is_looped_over(steps: Sequence[dis.Instruction]) -> bool:
    """Return whether what the first instruction loads is called, and a loop over the result begins at once."""
    depth = 0
    for step, following in itertools.pairwise(steps):
        depth += dis.stack_effect(step.opcode, step.arg)
        if depth < 1 or step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            return False
        if depth == 1 and step.opname in ("CALL", "CALL_FUNCTION"):
            return following.opname == "GET_ITER"
    return False
