"""What the benchmarks share: starting quiet ranks, and the flags and figures of a race."""

import logging
import os
import statistics
import sys
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from lightning.pytorch.utilities import rank_zero_only

from lightning_pp import PPAlignStrategy

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar"), False)


def on_ranks(ranks, work, *arguments, start_method="fork", accelerator="cpu"):
    """Call `work(*arguments)` on each rank of a new world."""
    with tempfile.TemporaryDirectory() as folder:
        common = ranks, Path(folder, "rendezvous"), accelerator, work, arguments
        mp.start_processes(_run, common, ranks, start_method=start_method)


def _run(rank, ranks, rendezvous, accelerator, work, arguments):
    join(rank, ranks, rendezvous, accelerator)
    work(*arguments)
    dist.barrier()
    dist.destroy_process_group()


def join(rank, ranks, rendezvous, accelerator="cpu"):
    """Become a rank with one thread, that talks over gloo on loopback or over NCCL, and prints no warnings."""
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    # With LOCAL_RANK set, the Trainer joins these processes and does not launch its own.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(LOCAL_RANK=str(rank), OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=loopback)
    rank_zero_only.rank = rank
    if accelerator == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if accelerator == "cuda" else "gloo"
    dist.init_process_group(backend, rendezvous.as_uri(), timedelta(minutes=10), world_size=ranks, rank=rank)


def own_device():
    on_gpus = dist.is_initialized() and dist.get_backend() == "nccl"
    return torch.device("cuda", dist.get_rank()) if on_gpus else torch.device("cpu")


def quiet_trainer(options, **flags):
    """For the whole world, with these options of the strategy."""
    strategy = PPAlignStrategy(**options)
    return L.Trainer(strategy=strategy, accelerator=own_device().type, devices=dist.get_world_size(), **QUIET, **flags)


def parse_race(parser, rounds, seconds):
    parser.add_argument("--rounds", type=int, default=rounds, help="most rounds in a race (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=seconds, help="time for a race (default: %(default)s)")
    parser.add_argument("--quick", action="store_true", help="a smoke test: tiny models and two rounds")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.seconds <= 0:
        parser.error("--rounds and --seconds must be positive")
    if arguments.quick:
        arguments.rounds = 2
    return arguments


def spread(values, digits):
    """The median, with the quartiles."""
    low, median, high = statistics.quantiles(values, n=4, method="inclusive") if len(values) > 1 else values * 3
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
