"""Time a training step of one GPT in one process, under lightning_pp and under torch.distributed.pipelining.

Two ranks talk over gloo on loopback, with one thread each. A step includes zero_grad and the optimizer's step, and
lasts until the slower rank ends it. The run fails if a contender's gradients differ from one process's.
"""

import argparse
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch.utils.data import DataLoader

from gpt import MICRO_BATCH_SIZE, MICRO_BATCHES, STAGES, Size, make_batches, make_model
from lightning_pp import PPAlignStrategy
from rounds import ONE_PROCESS, OURS, TORCH, WARM_UP_ROUNDS, Rounds

CHUNKS = {"interleaved": 2, "1f1b": 1}
QUICK_SIZE = Size(width=32, tokens=16)
QUICK_ROUNDS = 3
GRACE_SECONDS = 90


def measure(schedule, arguments, group):
    chunks = CHUNKS[schedule]
    batches = make_batches(arguments.size, WARM_UP_ROUNDS + arguments.rounds + 1)
    rounds = Rounds(arguments.size, chunks, batches, arguments.seconds, group)
    trainer = L.Trainer(
        strategy=PPAlignStrategy(schedule=schedule, chunks=chunks, micro_batches=MICRO_BATCHES),
        accelerator="cpu",
        devices=STAGES,
        max_epochs=1,
        callbacks=[rounds],
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(make_model(arguments.size), DataLoader(batches, batch_size=None))
    return rounds


def median_and_quartiles(values, digits):
    low, median, high = statistics.quantiles(values, n=4, method="inclusive") if len(values) > 1 else values * 3
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def report(schedule, rounds, gradient_errors):
    def ratio(numerator, denominator):
        return median_and_quartiles([seconds[numerator] / seconds[denominator] for seconds in rounds], 3)

    print(f"\n{schedule}: medians of {len(rounds)} rounds, with quartiles")
    print(f"  {'':30}{'step, ms':28}{'speed-up':26}gradient error")
    for name in (ONE_PROCESS, TORCH, OURS):
        milliseconds = median_and_quartiles([1000 * seconds[name] for seconds in rounds], 1)
        comparison = "" if name == ONE_PROCESS else f"{ratio(ONE_PROCESS, name):26}{gradient_errors[name]:.1e}"
        print(f"  {name:30}{milliseconds:28}{comparison}".rstrip())
    print(f"  torch's time ÷ ours: {ratio(TORCH, OURS)}; above 1, ours is faster", flush=True)


def run_rank(rank, arguments, rendezvous):
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    # With LOCAL_RANK set, the Trainer joins these processes and does not launch its own.
    os.environ["LOCAL_RANK"] = str(rank)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=STAGES)
    # A group of its own, so that torch's messages never meet a receive that our strategy posted ahead.
    group = dist.new_group()
    for schedule in arguments.schedules:
        result = measure(schedule, arguments, group)
        if rank == 0:
            report(schedule, result.rounds, result.gradient_errors)
    dist.barrier(group)
    dist.destroy_process_group()


def launch(arguments):
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    limit = len(arguments.schedules) * arguments.seconds + GRACE_SECONDS
    deadline = time.monotonic() + limit
    with tempfile.TemporaryDirectory() as folder:
        ranks = mp.spawn(run_rank, (arguments, Path(folder, "rendezvous").as_uri()), STAGES, join=False)
        try:
            while not ranks.join(timeout=1):
                if time.monotonic() > deadline:
                    sys.exit(f"The benchmark did not finish in {limit:.0f} seconds.")
        finally:
            for process in ranks.processes:
                process.kill()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", nargs="+", choices=CHUNKS, default=list(CHUNKS))
    parser.add_argument("--rounds", type=int, default=100, help="most rounds for a schedule (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=100, help="time for a schedule (default: %(default)s)")
    parser.add_argument("--quick", action="store_true", help="a smoke test: a tiny model and a few rounds")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.seconds <= 0:
        parser.error("--rounds and --seconds must be positive")
    arguments.size = QUICK_SIZE if arguments.quick else Size()
    if arguments.quick:
        arguments.rounds = min(arguments.rounds, QUICK_ROUNDS)
    return arguments


def main():
    arguments = parse_arguments()
    size = arguments.size
    print(
        f"GPT of {size.blocks} blocks, width {size.width}; {MICRO_BATCHES} micro-batches of {MICRO_BATCH_SIZE} × "
        f"{size.tokens} tokens; {STAGES} stages on {os.cpu_count()} cores; torch {torch.__version__}",
        flush=True,
    )
    launch(arguments)


if __name__ == "__main__":
    main()
