"""What `bitwise=True` costs in time and in peak memory, on the benchmark GPT.

Each mode has two ranks of its own, with one thread each, so that neither's memory counts towards the other's. The modes
take steps in turn, since a shared machine's speed drifts and only neighbouring steps compare. A step includes all that
the Trainer does, and lasts until the slower rank ends it. Memory is how far a rank's peak resident size has risen since
before it built the model.
"""

import argparse
import importlib
import logging
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import TensorDataset

from gpt import MICRO_BATCH_SIZE, Size, make_batches, make_model
from lightning_pp import PPAlignStrategy
from lightning_pp.data.module import AlignedDataModule

RANKS = 2
WARM_UP_ROUNDS = 2  # the first step plans the cuts, and the second is the first to know every message's shape
PATIENCE_SECONDS = 120
MEBIBYTE = 2**20 if sys.platform == "darwin" else 2**10  # in the unit of `ru_maxrss`


class Step(NamedTuple):
    seconds: float
    mebibytes: float
    loss: float


def peak_mebibytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MEBIBYTE


class Turns(L.Callback):
    """Before each batch, report the last one and wait to be told to go on."""

    def __init__(self, pipe):
        self.pipe, self.baseline, self.start, self.loss = pipe, peak_mebibytes(), None, None

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if self.start is not None:
            self.pipe.send(Step(time.perf_counter() - self.start, peak_mebibytes() - self.baseline, self.loss))
        self.pipe.recv()
        self.start = time.perf_counter()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.loss = outputs["loss"].item()


def run_rank(rank, pipe, rendezvous, stages, bitwise, arguments):
    # With LOCAL_RANK set, the Trainer joins these processes and does not launch its own.
    os.environ["LOCAL_RANK"], rank_zero_only.rank = str(rank), rank
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=RANKS)
    batches = make_batches(arguments.size, WARM_UP_ROUNDS + arguments.rounds + 1)
    samples = TensorDataset(*map(torch.cat, zip(*batches, strict=True)))
    data = AlignedDataModule(samples, global_batch_size=len(batches[0][0]), micro_batch_size=MICRO_BATCH_SIZE)
    trainer = L.Trainer(
        strategy=PPAlignStrategy(stages=stages, bitwise=bitwise),
        accelerator="cpu",
        devices=RANKS,
        max_epochs=1,
        callbacks=[Turns(pipe)],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(make_model(arguments.size), datamodule=data)


class Mode:
    """The ranks of one run, which take a step when they are told to."""

    def __init__(self, rendezvous, *options):
        context, self.pipes, self.processes = multiprocessing.get_context("fork"), [], []
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=run_rank, args=(rank, theirs, rendezvous, *options)))
            self.processes[-1].start()
            theirs.close()

    def step(self):
        for pipe in self.pipes:
            pipe.send(None)
        if not all(pipe.poll(PATIENCE_SECONDS) for pipe in self.pipes):
            sys.exit(f"A step did not finish in {PATIENCE_SECONDS} seconds.")
        return Step(*map(max, zip(*(pipe.recv() for pipe in self.pipes), strict=True)))

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def measure(stages, arguments):
    """Rounds of (a default step, a bitwise step)."""
    rounds, deadline = [], time.monotonic() + arguments.seconds
    with tempfile.TemporaryDirectory() as folder:
        modes = [Mode(Path(folder, str(bitwise)).as_uri(), stages, bitwise, arguments) for bitwise in (False, True)]
        try:
            for index in range(WARM_UP_ROUNDS + arguments.rounds):
                direction = 1 if index % 2 else -1
                rounds.append([mode.step() for mode in modes[::direction]][::direction])
                if index >= WARM_UP_ROUNDS and time.monotonic() > deadline:
                    break
        finally:
            for mode in modes:
                mode.close()
    if any(abs(default.loss - bitwise.loss) > 1e-4 for default, bitwise in rounds):
        sys.exit("The two modes' losses differ by more than rounding.")
    return rounds[WARM_UP_ROUNDS:]


def row(stages, rounds):
    ratios = [bitwise.seconds / default.seconds for default, bitwise in rounds]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive") if len(ratios) > 1 else ratios * 3
    times = [1000 * statistics.median(step.seconds for step in steps) for steps in zip(*rounds, strict=True)]
    default, bitwise = (step.mebibytes for step in rounds[-1])
    return (
        f"| {stages} × {RANKS // stages} | {len(rounds)} | {times[0]:.0f} | {times[1]:.0f} "
        f"| {median:.2f} ({low:.2f} to {high:.2f}) | {default:.0f} | {bitwise:.0f} | {bitwise / default:.2f} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=100, help="most rounds for a layout (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=30, help="time for a layout (default: %(default)s)")
    parser.add_argument("--quick", action="store_true", help="a smoke test: a tiny model and a few rounds")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.seconds <= 0:
        parser.error("--rounds and --seconds must be positive")
    size = arguments.size = Size(width=32, tokens=16) if arguments.quick else Size()
    if arguments.quick:
        arguments.rounds = min(arguments.rounds, 3)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    importlib.import_module("torch._dynamo")  # optimizers import it on first use, which would count as their memory
    warnings.simplefilter("ignore")
    for name in "lightning.pytorch", "lightning.fabric", "lightning_pp":
        logging.getLogger(name).setLevel(logging.ERROR)

    print(f"GPT of {size.blocks} blocks, width {size.width}; {os.cpu_count()} cores; torch {torch.__version__}\n")
    print("| stages × replicas | rounds | default, ms | bitwise, ms | ratio (quartiles) ", end="")
    print("| default, MiB | bitwise, MiB | ratio |\n|---|--:|--:|--:|--:|--:|--:|--:|", flush=True)
    for stages in (2, 1):
        print(row(stages, measure(stages, arguments)), flush=True)


if __name__ == "__main__":
    main()
