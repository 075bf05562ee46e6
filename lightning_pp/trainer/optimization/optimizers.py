"""Support optimizers that read all gradients together, as for a global norm.

Each stage holds only its own gradients, so such an optimizer would compute a different update on each. Its step
therefore runs in lockstep: every stage runs the same Python, and each operator runs on one of them.
"""

import ast
import contextlib
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

from lightning_pp._compat.old_python import add_note
from lightning_pp._compat.patching import patched
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.lockstep.session import Lockstep, PeerFailure
from lightning_pp.runtime.stage import Stage

_WITH_OWN_KERNELS = ("apex", "bitsandbytes", "deepspeed", "transformer_engine")


@functools.cache
def repeats_closure(kind: type[Optimizer]) -> bool:
    """Return whether the optimizer's `step` requires a closure, calls it in two places or calls it in a loop."""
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


def has_own_kernels(optimizer: Optimizer) -> bool:
    """Return whether the optimizer's kernels bypass torch's dispatcher, so that lockstep cannot follow them."""
    return any(kind.__module__.partition(".")[0] in _WITH_OWN_KERNELS for kind in type(optimizer).__mro__)


def may_couple_parameters(optimizer: Optimizer) -> bool:
    """Apart from LBFGS, torch's own optimizers update each parameter by itself."""
    package = getattr(inspect.unwrap(type(optimizer).step), "__module__", None) or ""
    return not (package.startswith(("torch.optim.", "torchao.")) or has_own_kernels(optimizer))


@contextlib.contextmanager
def updating_in_lockstep(optimizer: Optimizer, lockstep: Lockstep, stage: Stage) -> Iterator[None]:
    """Run the update in lockstep if the optimizer needs it. The closure stays outside, so micro-batches overlap."""
    step = optimizer.step

    def throughout(closure: Callable[[], Any], **kwargs: Any) -> Any:
        def paused() -> Any:
            with lockstep.paused(keeps_state=True):
                return closure()

        with _update(optimizer, lockstep, stage.ranks):
            return step(closure=paused, **kwargs)

    def after_the_closure(closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:

            def then_lockstep() -> Any:
                stack.close()  # in case it is called again
                loss = closure() if closure else None
                if stage.weights.is_spread:
                    stack.enter_context(_update(optimizer, lockstep, stage.ranks))
                return loss

            if closure is not None:
                return step(closure=then_lockstep, **kwargs)
            then_lockstep()  # a loss scaler has called the closure already
            return step(**kwargs)

    repeats = repeats_closure(type(optimizer))  # type: ignore[arg-type]
    replacement: Any = throughout if repeats else after_the_closure
    # An optimizer that works on parts has been shown to treat each element by itself.
    needed = (repeats or may_couple_parameters(optimizer)) and stage.updates.are_plain and not stage.weights.splits
    with patched([(optimizer, "step", functools.update_wrapper(replacement, step))] * needed):
        yield


@contextlib.contextmanager
def _update(optimizer: Optimizer, lockstep: Lockstep, ranks: Ranks) -> Iterator[None]:
    place = "in the optimizer's step"
    try:
        with lockstep.running(place, [optimizer], updates=True):
            yield
    except PeerFailure as stopped:
        ranks.break_off()
        raise stopped.failure.as_error(None) from None
    except Exception as error:
        if error is not ranks.agreed:  # the ranks have already agreed on an error from the closure
            ranks.break_off()
            add_note(error, f"This happened on rank {ranks.rank}, stage {ranks.stage}, {place}.")
        raise
