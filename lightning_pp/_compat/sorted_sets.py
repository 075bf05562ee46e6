"""Make a model's loops over `set(names)` take the same order on every stage.

Python orders a set of strings differently in each process. Gemma 3, ModernBERT and others loop over
`set(config.layer_types)`, so their stages would make different calls, and could not overlap. Any order is one that
the stock Trainer might have taken.
"""

import contextlib
import dis
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from torch import nn

_STAND_IN = "_lightning_pp_set_in_order"
_FRAMEWORKS = ("builtins", "torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_pp")


@contextlib.contextmanager
def sets_sorted(root: nn.Module) -> Iterator[None]:
    """Let the model's methods call `set_in_order` in place of `set`, if all that they do with it is to loop."""
    with contextlib.ExitStack() as stack:
        for method in _methods_of(root):
            if (code := _redirected(method.__code__)) and "set" not in method.__globals__:
                stack.callback(method.__globals__.pop, _STAND_IN, None)
                stack.callback(setattr, method, "__code__", method.__code__)
                method.__globals__[_STAND_IN], method.__code__ = set_in_order, code
        yield


def set_in_order(items: Iterable[Any] = ()) -> Iterable[Any]:
    unique = set(items)
    return sorted(unique) if all(isinstance(item, str) for item in unique) else unique


def _methods_of(root: nn.Module) -> set[FunctionType]:
    classes = {base for kind in set(map(type, root.modules())) for base in kind.__mro__}
    own = (kind for kind in classes if kind.__module__.partition(".")[0] not in _FRAMEWORKS)
    members: Iterable[Any] = (member for kind in own for member in vars(kind).values())
    methods: list[Any] = [each for each in members if isinstance(each, (FunctionType, staticmethod, classmethod))]
    return set(filter(inspect.isfunction, map(inspect.unwrap, methods)))


@functools.cache  # the compiler keeps its work for each code object
def _redirected(code: CodeType) -> CodeType | None:
    if "set" not in code.co_names:
        return None
    steps = list(dis.get_instructions(code))
    uses = [at for at, step in enumerate(steps) if step.opcode in dis.hasname and step.argval == "set"]
    if not all(steps[at].opname == "LOAD_GLOBAL" and _is_looped_over(steps[at:]) for at in uses):
        return None
    return code.replace(co_names=tuple(_STAND_IN if name == "set" else name for name in code.co_names))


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
