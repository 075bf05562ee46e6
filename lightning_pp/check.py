"""Check that this machine or cluster trains correctly: `python -m lightning_pp.check`.

Started by itself, it uses every GPU, two ranks on a single GPU, or two on the CPU. Under torchrun or SLURM, it uses the
ranks that they start.
"""

import argparse
import logging
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.utilities import rank_zero_only

from lightning_pp.distributed import hang_report
from lightning_pp.distributed.devices import link_rates
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.tools.check_cases import TOLERANCE, Cluster, cases, error_of

_GRACE = 3  # seconds for the other ranks to say where they are


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m lightning_pp.check", description=__doc__)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], help="by default cuda, if there is a GPU")
    parser.add_argument("--backend", choices=["gloo", "nccl"], help="by default nccl on GPUs")
    parser.add_argument("--ranks", type=int, help="how many to start, unless torchrun or SLURM has started them")
    parser.add_argument("--timeout", type=float, default=100, help="in seconds (default: %(default)s)")
    arguments = parser.parse_args()
    gpus = 0 if arguments.accelerator == "cpu" else torch.cuda.device_count()
    if not gpus and (arguments.accelerator == "cuda" or arguments.backend == "nccl"):
        parser.error("cuda and nccl need a GPU, and torch finds none. Leave that option out.")
    if (arguments.ranks is not None and arguments.ranks < 1) or not arguments.timeout > 0:
        parser.error("--ranks and --timeout must be positive.")
    common = gpus, arguments.backend, arguments.timeout
    if TorchElasticEnvironment.detect():
        rank, size, on_node = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
        return _run_rank(rank, size, on_node, *common)
    if SLURMEnvironment.detect():
        rank, size, nodes = (int(os.environ[f"SLURM_{name}"]) for name in ("PROCID", "NTASKS", "NNODES"))
        return _run_rank(rank, size, size // nodes, *common)
    return _launch(arguments.ranks or max(2, gpus), *common)


def _launch(size: int, gpus: int, backend: str | None, timeout: float) -> int:
    loopback = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(find_free_network_port()), GLOO_SOCKET_IFNAME=loopback)
    # With a CUDA build, counting the GPUs may have started the driver, and a fork could not use it.
    context: Any = multiprocessing.get_context("spawn" if torch.version.cuda or sys.platform != "linux" else "fork")
    processes = [context.Process(target=_serve, args=(rank, size, gpus, backend, timeout)) for rank in range(size)]
    try:
        for process in processes:
            process.start()
        wait([process.sentinel for process in processes], timeout + _GRACE)
        deadline = time.monotonic() + 3 * _GRACE
        for process in processes:
            process.join(max(0.0, deadline - time.monotonic()))
        codes = [process.exitcode for process in processes]
    finally:
        for process in filter(lambda process: process.is_alive(), processes):
            process.kill()
    for rank, code in enumerate(codes):
        if code is None or code < 0:
            print(f"Rank {rank} {'did not end' if code is None else f'was ended by signal {-code}'}.", file=sys.stderr)
    return int(codes != [0] * size)


def _serve(rank: int, size: int, gpus: int, backend: str | None, timeout: float) -> None:
    os.environ.update(LOCAL_RANK=str(rank), NODE_RANK="0", WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    sys.exit(_run_rank(rank, size, size, gpus, backend, timeout))


def _run_rank(rank: int, size: int, on_node: int, gpus: int, backend: str | None, timeout: float) -> int:
    vars(rank_zero_only)["rank"] = rank
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    if 0 < gpus < on_node:  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts
        os.environ["NCCL_HOSTID"] = f"lightning-pp-{rank}"
    devices = [torch.device("cuda", local % gpus) if gpus else torch.device("cpu") for local in range(on_node)]
    doing = ["connecting"]
    timer = threading.Timer(timeout, _report_hang, (rank, doing, timeout))
    timer.daemon = True
    timer.start()
    try:
        with tempfile.TemporaryDirectory() as folder:
            return int(not _check(Cluster(devices, size // on_node, rank, backend, Path(folder)), doing))
    except Exception:
        print(f"Rank {rank} failed in {doing[-1]!r}:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        return 1
    finally:
        timer.cancel()


def _check(cluster: Cluster, doing: list[str]) -> bool:
    """Print the table, and return whether every case agrees. What is running is added to `doing`."""
    say, is_right = rank_zero_only(print), True
    say(f"{'case':<16}{'stages x replicas':<20}{'error':<10}{'seconds':<9}result", flush=True)
    for case in cases(cluster.size):
        doing.append(case.name)
        start, error = time.monotonic(), error_of(case, cluster)
        is_right &= error <= TOLERANCE
        layout, result = f"{case.stages} x {cluster.size // case.stages}", "same" if error <= TOLERANCE else "DIFFERS"
        say(f"{case.name:<16}{layout:<20}{error:<10.0e}{time.monotonic() - start:<9.1f}{result}", flush=True)
    doing.append("link speeds")
    ranks = Ranks(cluster.size, cluster.device, None)
    say(f"\n{'link':<36}{'GB/s':<10}microseconds a message")
    for stage, (message, byte) in enumerate(link_rates(ranks)):
        link = f"rank {ranks.rank_of(stage + 1)} and rank {ranks.rank_of(stage)}"
        say(f"{link:<36}{1e-9 / byte:<10.1f}{1e6 * message:.0f}")
    name = torch.cuda.get_device_name(cluster.device) if cluster.device.type == "cuda" else "CPU"
    verdict = "every case gives one device's weights" if is_right else "SOME CASES DIFFER from one device"
    say(
        f"\n{cluster.size} ranks on {name}, over {dist.get_backend()}, torch {torch.__version__}: {verdict}.",
        flush=True,
    )
    return is_right


def _report_hang(rank: int, doing: list[str], timeout: float) -> None:
    """End the process from this thread, since nothing interrupts a wait for a GPU."""
    stack = list(traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0]))
    awaited = hang_report.awaited(stack)
    state = f"waited for {awaited}" if awaited else f"was busy at {hang_report.position(stack)}"
    advice = " If it is only slow, raise --timeout." * (rank == 0)
    print(
        f"{doing[-1]!r} had not ended after {timeout:g} seconds. Rank {rank} {state}.{advice}",
        file=sys.stderr,
        flush=True,
    )
    time.sleep(_GRACE / 3)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(_main())
