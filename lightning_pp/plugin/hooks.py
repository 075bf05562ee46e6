"""Let hooks call the model while it is spread out."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_pp.plugin import private
from lightning_pp.runtime.edits import Edits
from lightning_pp.runtime.pipeline import Pipeline
from lightning_pp.runtime.ranks import Ranks
from lightning_pp.runtime.wants import Want
from lightning_pp.runtime.world import is_our_group
from lightning_pp.torch_private import intercept_collectives

_LOOPS = ("train", "validation", "test", "predict")
# The next thing that all ranks do together after these is to agree on a batch, and they can lend weights there.
_BATCH_ENDS = frozenset(f"on_{loop}_batch_end" for loop in _LOOPS)
_SELDOM = frozenset(
    f"on_{span}_{end}"
    for span in (*_LOOPS, *(f"{loop}_epoch" for loop in _LOOPS), "sanity_check")
    for end in ("start", "end")
) | {"on_fit_start"}


@contextlib.contextmanager
def weights_lent_to_hooks(trainer: Trainer, pipeline: Pipeline, settle: Callable[[], None]) -> Iterator[None]:
    ranks, edits, main_thread = pipeline.ranks, pipeline.lender.edits, threading.get_ident()

    def around(name: str, hook: Callable[[], Any]) -> Any:
        if ranks.in_batch or pipeline.weights.is_whole or not (name in _BATCH_ENDS or name in _SELDOM):
            return hook()
        # No rank may run ahead into a hook that changes its weights, as averaging does around validation.
        if name in _SELDOM:
            ranks.wants.settle()
        with ranks.wants.allowed(), pipeline.lender.lending(in_step=False), edits.in_order():
            result = hook()
        if name in _SELDOM:
            _settle_edits(edits, ranks)
        return result

    def before_collective(group: Any) -> None:
        """As in a hook that samples from the model on rank 0, and then calls `torch.distributed.barrier`."""
        if group.size() == ranks.size and not is_our_group(group) and threading.get_ident() == main_thread:
            settle()

    with private.hooks_wrapped(trainer, around), intercept_collectives(before_collective):
        yield


def _settle_edits(edits: Edits, ranks: Ranks) -> None:
    everyone = ranks.wants.serve(edits.made())
    all_here = all(type(other) is Want for other in everyone)  # if not, the next exchange says so
    if all_here and (lost_edit := edits.compare([other.note for other in everyone])):
        raise ranks.agree_on(lost_edit.as_error(None))
