"""Where a step's time goes on each stage, for the works of throughput.py, with the default schedule."""

import argparse
import contextlib
import functools
import itertools
import time
from collections import Counter

import lightning as L
import torch.distributed as dist
from torch.utils.data import DataLoader

from harness import on_ranks, quiet_trainer
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.distributed.transport import Transport
from lightning_pp.parameters.agreement import Agreement
from lightning_pp.replay.chunks import Chunks
from lightning_pp.state.guards import Guard
from lightning_pp.state.rest import Rest
from lightning_pp.state.survivors import Leftovers
from lightning_pp.state.views import ModuleState
from lightning_pp.trainer.outside.surroundings import Surroundings
from works import STAGES, make_works

MODEL, REPLAY = "the layers' forwards", "replay, tape, guards, loss"
WATCHING = "of all this, watching the step"
CALLS = [(Guard, "__init__"), (Guard, "call"), (Rest, "__init__"), (Rest, "release"), (Surroundings, "__init__")]
CALLS += [(Agreement, "read"), (Leftovers, "note"), (ModuleState, "as_saved"), (ModuleState, "require_foreseen")]
CALLS += [(ModuleState, "unseen_writes")]
BLOCKS = [(Rest, "kept"), (Surroundings, "kept"), (Agreement, "following")]
TIMED = {
    REPLAY: [(Chunks, "forward")],
    "backwards": [(Chunks, "backward"), (Chunks, "weights")],
    "sending": [(Transport, "send")],
    "receiving and waiting": [(Transport, "take"), (Transport, "release"), (Ranks, "exchange")],
}
WARM_UP = 9  # batches, after which the split check is not due for a while
spent = Counter()


def timed(label, function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        start = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            spent[label] += time.perf_counter() - start

    return wrapper


def timed_round_block(label, function):
    """Entering and leaving the context, without the block."""

    @contextlib.contextmanager
    def wrapper(*args, **kwargs):
        start = time.perf_counter()
        try:
            with function(*args, **kwargs):
                spent[label] += time.perf_counter() - start
                try:
                    yield
                finally:
                    start = time.perf_counter()
        finally:
            spent[label] += time.perf_counter() - start

    return wrapper


class Watch(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == WARM_UP:
            spent.clear()
            self.start = time.perf_counter()

    def on_train_epoch_end(self, trainer, module):
        self.parts = {label: spent[label] for label in (MODEL, *TIMED)}
        self.parts[REPLAY] -= spent[MODEL]
        self.parts["optimizer and Trainer"] = time.perf_counter() - self.start - sum(self.parts.values())
        self.parts[WATCHING] = spent[WATCHING] - spent[MODEL]


def run_rank(names):
    for label, methods in TIMED.items():
        for owner, name in methods:
            setattr(owner, name, timed(label, getattr(owner, name)))
    for wrap, methods in (timed, CALLS), (timed_round_block, BLOCKS):
        for owner, name in methods:
            setattr(owner, name, wrap(WATCHING, getattr(owner, name)))
    for name in names:
        work, watch, steps = make_works(quick=False)[name], Watch(), 100 if name == "tiny" else 10
        model = work.make_model()
        for layer in itertools.chain(*work.parts(model)):
            layer.forward = timed(MODEL, layer.forward)
        trainer = quiet_trainer({"micro_batches": work.micro_batches}, max_epochs=1, callbacks=[watch])
        trainer.fit(model, DataLoader(work.make_batches(WARM_UP + steps), batch_size=None))
        stages = [None] * STAGES
        dist.all_gather_object(stages, watch.parts)
        if dist.get_rank() == 0:
            print(f"{work.name}: ms of a step, on the first and the last stage")
            for label in watch.parts:
                print(f"  {label:32}" + "".join(f"{1000 * parts[label] / steps:8.1f}" for parts in stages[::-1]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=list(make_works(quick=True)), default=["gpt-8", "gpt-2", "tiny"])
    on_ranks(STAGES, run_rank, parser.parse_args().works)
