"""Let hooks call the model while it is spread out."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_pp.plugin import private
from lightning_pp.runtime.pipeline import Pipeline

_LOOPS = ("train", "validation", "test", "predict")
# The next thing that all ranks do together after these is to agree on a batch, and they can lend weights there.
_BATCH_ENDS = frozenset(f"on_{loop}_batch_end" for loop in _LOOPS)
_SELDOM = frozenset(
    f"on_{span}_{end}"
    for span in (*_LOOPS, *(f"{loop}_epoch" for loop in _LOOPS), "sanity_check", "fit")
    for end in ("start", "end")
)


@contextlib.contextmanager
def weights_lent_to_hooks(trainer: Trainer, pipeline: Pipeline) -> Iterator[None]:
    ranks = pipeline.ranks

    def around(name: str, hook: Callable[[], Any]) -> Any:
        if ranks.in_batch or pipeline.weights.is_whole or not (name in _BATCH_ENDS or name in _SELDOM):
            return hook()
        # No rank may run ahead into a hook that changes its weights, as averaging does around validation.
        if name in _SELDOM:
            ranks.wants.settle()
        with ranks.wants.allowed(), pipeline.lender.lending(in_step=False), pipeline.lender.edits.in_order():
            result = hook()
        if name in _SELDOM:
            ranks.wants.settle()
        return result

    with private.hooks_wrapped(trainer, around):
        yield
