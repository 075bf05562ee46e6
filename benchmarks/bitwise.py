"""What `bitwise=True` costs in time and in peak memory, on the benchmark GPT.

Each mode has two ranks of its own, with one thread each, so that neither's memory counts towards the other's. The modes
take steps in turn, since a shared machine's speed drifts and only neighbouring steps compare. A step includes all that
the Trainer does, and lasts until the slower rank ends it. Memory is how far a rank's peak resident size has risen since
before it built the model.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import lightning as L
import torch
from torch.utils.data import TensorDataset

from gpt import MICRO_BATCH_SIZE, Size, make_batches, make_model
from harness import join, parse_race, quiet_trainer, spread
from lightning_pp import AlignedDataModule
from rounds import WARM_UP_ROUNDS

RANKS = 2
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
    join(rank, RANKS, rendezvous)
    batches = make_batches(arguments.size, WARM_UP_ROUNDS + arguments.rounds + 1)
    samples = TensorDataset(*map(torch.cat, zip(*batches, strict=True)))
    data = AlignedDataModule(samples, global_batch_size=len(batches[0][0]), micro_batch_size=MICRO_BATCH_SIZE)
    trainer = quiet_trainer({"stages": stages, "bitwise": bitwise}, max_epochs=1, callbacks=[Turns(pipe)])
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
        modes = [Mode(Path(folder, str(bitwise)), stages, bitwise, arguments) for bitwise in (False, True)]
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
    times = [1000 * statistics.median(step.seconds for step in steps) for steps in zip(*rounds, strict=True)]
    default, bitwise = (step.mebibytes for step in rounds[-1])
    return (
        f"| {stages} × {RANKS // stages} | {len(rounds)} | {times[0]:.0f} | {times[1]:.0f} "
        f"| {spread(ratios, 2)} | {default:.0f} | {bitwise:.0f} | {bitwise / default:.2f} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments = parse_race(parser, rounds=100, seconds=30)
    size = arguments.size = Size(width=32, tokens=16) if arguments.quick else Size()
    print(f"GPT of {size.blocks} blocks, width {size.width}; {os.cpu_count()} cores; torch {torch.__version__}\n")
    print("| stages × replicas | rounds | default, ms | bitwise, ms | ratio (quartiles) ", end="")
    print("| default, MiB | bitwise, MiB | ratio |\n|---|--:|--:|--:|--:|--:|--:|--:|", flush=True)
    for stages in (2, 1):
        print(row(stages, measure(stages, arguments)), flush=True)


if __name__ == "__main__":
    main()
