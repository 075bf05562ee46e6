"""Let the user's hooks call a model whose weights are sharded over the stages.

A hook may use the whole model, on all ranks or on only one. If every rank makes the same call and it needs no
gradients, it runs in lockstep: all stages run the same Python, and each operator runs on one of them. Otherwise the
calling rank fetches the weights that it lacks, and the other ranks serve them at their next exchange.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_pp._compat import lightning_internals
from lightning_pp._compat.old_package import LIGHTNING
from lightning_pp._compat.torch_internals import call_without, intercept_collectives
from lightning_pp.distributed.fetch_requests import FetchRequest
from lightning_pp.distributed.hang_report import waits_for
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.distributed.world import is_our_group
from lightning_pp.errors import PipelineError
from lightning_pp.lockstep.session import PeerFailure
from lightning_pp.parameters.edits import Edits
from lightning_pp.placeholders.tensors import Placeholder
from lightning_pp.runtime.stage import Stage
from lightning_pp.sharding.recording import is_tensor_parallel
from lightning_pp.trainer.coordination.counting import Counting
from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.fingerprints import digest_of
from lightning_pp.utilities.memory import host_bytes
from lightning_pp.utilities.outermost_calls import generate_methods, outermost_calls
from lightning_pp.utilities.trees import reachable_tensors

_LOOPS = ("train", "validation", "test", "predict")
# After these hooks all ranks agree on the next batch, and they can serve fetch requests there.
_BATCH_ENDS = frozenset(f"on_{loop}_batch_end" for loop in _LOOPS)
_SELDOM = frozenset(
    f"on_{span}_{end}"
    for span in (*_LOOPS, *(f"{loop}_epoch" for loop in _LOOPS), "sanity_check")
    for end in ("start", "end")
) | {"on_fit_start"}
# Fetching in these hooks costs an extra exchange, so it is allowed only if the user has written them.
_WITHIN_A_BATCH = (
    *(f"on_{loop}_batch_start" for loop in _LOOPS),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
    *("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"),
)


@contextlib.contextmanager
def weights_fetched_for_hooks(
    trainer: Trainer, stage: Stage, counting: Counting, settle: Callable[[], None]
) -> Iterator[None]:
    ranks, edits, main_thread = stage.ranks, stage.fetcher.edits, threading.get_ident()
    within_a_batch = written_hooks(trainer, ranks, _WITHIN_A_BATCH)
    methods = [(nn.Module, "__call__"), *generate_methods(trainer.lightning_module.modules())]

    def around(name: str, hook: Callable[[], Any]) -> Any:
        may_fetch = name in _BATCH_ENDS or name in _SELDOM or name in within_a_batch
        if ranks.in_batch or stage.weights.is_whole or not may_fetch:
            return hook()
        # No rank may run ahead into a hook that changes its weights, as averaging does around validation.
        if name in _SELDOM:
            ranks.fetch_requests.settle()
        # Intercepting modules takes a millisecond, and Lightning's own hooks call none at a batch's end.
        may_call = name not in _BATCH_ENDS or bool(stage.weights.splits) or _is_written(trainer, name)
        with (
            ranks.fetch_requests.allowed(),
            stage.fetcher.fetching(),
            edits.in_order(),
            stage.shards_in_hooks.watching(),
            outermost_calls(functools.partial(_call, stage), methods if may_call else ()),
        ):
            result = hook()
        if name not in _BATCH_ENDS:
            _settle_edits(edits, ranks)
        return result

    def before_collective(group: Any, name: str) -> None:
        if group is ranks.of_steps and threading.get_ident() == main_thread:
            stage.lockstep.barrier()
        counting.before_collective(group, name)
        # Serve fetches first: a hook may sample from the model on rank 0, and then call `torch.distributed.barrier`.
        if group.size() == ranks.size and not is_our_group(group) and threading.get_ident() == main_thread:
            settle()

    with lightning_internals.hooks_wrapped(trainer, around), intercept_collectives(before_collective):
        yield


def written_hooks(trainer: Trainer, ranks: Ranks, names: Iterable[str]) -> set[str]:
    """Return those of the hooks that the user has written, on any rank. Collective over the world."""
    return set().union(*ranks.exchange({name for name in names if _is_written(trainer, name)}))


def _is_written(trainer: Trainer, name: str) -> bool:
    owners = [trainer.lightning_module, trainer.datamodule, *trainer.callbacks]  # type: ignore[attr-defined]
    return any(_is_users(owner, name) for owner in owners)


def _is_users(owner: Any, name: str) -> bool:
    hook = getattr(owner, name, None)
    return hook is not None and not (getattr(hook, "__module__", None) or "").startswith(LIGHTNING)


def _call(stage: Stage, module: nn.Module, call: Any, arguments: tuple[Any, ...]) -> Any:
    """Run a hook's call of a module. If a backward may follow, fetch the weights so that the graph can read them."""
    weights, edits = stage.weights, stage.fetcher.edits
    has_graph = torch.is_grad_enabled() and call.func.__name__ != "generate"
    if weights.splits and is_tensor_parallel(module) and not _is_made_by_all(stage, module, arguments):
        raise PipelineError(
            f"{call_site()} calls a tensor-parallel module, whose shards would wait for each other. Make the call on "
            "every rank, with the same arguments within a replica, and before reading any weight in that hook."
        )
    fetchable = set(map(id, weights.fetchable()))
    is_spread = any(id(tensor) in fetchable for tensor in itertools.chain(module.parameters(), module.buffers()))
    if has_graph or not is_spread or edits.is_by_stage or not _is_made_by_all(stage, module, arguments):
        return call()

    def in_lockstep() -> Any:
        try:
            with edits.by_stage(), stage.lockstep.running("in a hook"):
                return call()
        except PeerFailure as stopped:
            raise stopped.failure.as_error(None) from None
        finally:
            edits.note_new_memory()

    return call_without(stage.shards_in_hooks, call_without, (edits, in_lockstep, (), {}), {})


@waits_for("the other ranks to call the model too, or to end their hooks")
def _is_made_by_all(stage: Stage, module: nn.Module, arguments: tuple[Any, ...]) -> bool:
    """Return whether every rank makes this call, with the same arguments on all stages of each replica."""
    ranks, tensors, note = stage.ranks, reachable_tensors(arguments), None
    if not stage.fetcher.has_borrowed and all(
        t.layout is torch.strided and not isinstance(t, Placeholder) for t in tensors
    ):
        plain = [argument for argument in arguments if isinstance(argument, (int, float, str))]
        settings = repr((plain, [part.training for part in module.modules()])).encode()
        note = call_site(), digest_of([settings, *map(host_bytes, tensors)])
    everyone = ranks.exchange(FetchRequest((), stage.fetcher.edits.progress, note))
    notes = [
        other.note if type(other) is FetchRequest and other.progress == everyone[ranks.rank].progress else None
        for other in everyone
    ]
    heads = ranks.of_heads(notes)
    return all(isinstance(note, tuple) and note == heads[ranks.replica_of(rank)] for rank, note in enumerate(notes))


def _settle_edits(edits: Edits, ranks: Ranks) -> None:
    everyone = ranks.fetch_requests.serve(edits.made())
    all_here = all(type(other) is FetchRequest for other in everyone)  # if not, the next exchange reports it
    if all_here and (lost_edit := edits.compare([other.note or set() for other in everyone])):
        raise ranks.agree_on(lost_edit.as_error(None))
