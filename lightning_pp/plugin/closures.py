"""Run an optimizer that repeats its closure, such as LBFGS, in lockstep, because it reads all gradients together."""

import ast
import contextlib
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

from lightning_pp.runtime.lockstep.session import Lockstep, PeerFailure
from lightning_pp.shadowing import shadowed


@functools.cache
def repeats_closure(kind: type[Optimizer]) -> bool:
    """Whether its `step` requires a closure, calls it in two places or calls it in a loop."""
    step = inspect.unwrap(kind.step)
    closure = inspect.signature(step).parameters.get("closure")
    if closure is None or closure.default is inspect.Parameter.empty:
        return closure is not None
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(step)))
    except (OSError, TypeError, SyntaxError):
        return False

    def calls(node: ast.AST) -> int:
        return sum(isinstance(n, ast.Call) and getattr(n.func, "id", None) == "closure" for n in ast.walk(node))

    return calls(tree) > 1 or any(calls(node) for node in ast.walk(tree) if isinstance(node, (ast.For, ast.While)))


@contextlib.contextmanager
def stepping_in_lockstep(optimizer: Optimizer, lockstep: Lockstep) -> Iterator[None]:
    """The closure itself runs as any batch does, so its micro-batches still overlap."""
    step = optimizer.step

    def in_lockstep(closure: Callable[[], Any], **kwargs: Any) -> Any:
        def paused() -> Any:
            with lockstep.paused(keeps_state=True):
                return closure()

        try:
            with lockstep.running("in the optimizer's step", [optimizer], updates=True):
                return step(closure=paused, **kwargs)
        except PeerFailure as stopped:
            raise stopped.failure.as_error(None) from None

    with shadowed([(optimizer, "step", functools.update_wrapper(in_lockstep, step))]):
        yield
