"""Find out how much memory the ranks' devices have and how fast they are, so that all ranks plan alike."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch
import torch.distributed as dist

from lightning_pp.distributed.hang_report import waits_for
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.schedule.machines import MACHINES, Machine

# What a process takes on a GPU beside its tensors: CUDA's context, kernels and workspaces, and NCCL's buffers.
RESERVED = 2 * 2**30  # bytes; an estimate
_LONG_ENOUGH = 2e-4  # seconds for one call, so that the cost of launching it no longer counts
_CALLS = 4
_MESSAGE = 4 * 2**20  # bytes
_LARGEST, _SMALLEST = 2**29, 2**19  # bytes that a measurement may take
_measured: dict[tuple[Any, int, int], Machine] = {}  # by world group, stages and bytes


def usable_memory(ranks: Ranks, devices_on_node: Sequence[torch.device]) -> float:
    """Return the bytes that the rank with the least memory can give to tensors. Collective over the world."""
    if ranks.device.type != "cuda":
        return min(ranks.exchange(psutil.virtual_memory().total / max(1, len(devices_on_node))))
    share = torch.cuda.get_device_properties(ranks.device).total_memory / max(1, devices_on_node.count(ranks.device))
    return min(ranks.exchange(share - min(RESERVED, share / 4)))


def rates(ranks: Ranks, is_reproducible: bool, room: float) -> Machine:
    """Measure a GPU's rates within `room` bytes, unless every run must get the same plan. Collective over the world."""
    nominal = MACHINES["cuda" if ranks.device.type == "cuda" else "cpu"]
    if nominal.is_host or is_reproducible or ranks.stages == 1:
        return nominal
    room = 2 ** int(math.log2(min(max(min(ranks.exchange(room)), _SMALLEST), _LARGEST)))
    if (key := (ranks.everyone, ranks.stages, room)) not in _measured:
        everyone = ranks.exchange(_device_rates(ranks.device, room))
        found = {name: statistics.median(own[name] for own in everyone) for name in everyone[0]}
        found["message"], found["message_byte"] = map(max, zip(*link_rates(ranks, min(room, _MESSAGE)), strict=True))
        # Coarse steps keep noise from changing the plan from run to run.
        coarse: dict[str, Any] = {name: 2 ** (round(2 * math.log2(seconds)) / 2) for name, seconds in found.items()}
        _measured[key] = nominal._replace(**coarse)
    return _measured[key]


@waits_for("the other ranks, to measure the links between stages")
def link_rates(ranks: Ranks, message: int = _MESSAGE) -> list[tuple[float, float]]:
    """Return the seconds for a message and for a byte, from each stage of the first replica to the next."""
    device = ranks.device if ranks.has_device_lane else torch.device("cpu")
    group, own = ranks.pipeline if ranks.has_device_lane else ranks.host, {}

    def round_trip(peer: int, is_first: bool, size: int) -> Callable[[], Any]:
        data = torch.zeros(size, dtype=torch.uint8, device=device)
        steps: list[Any] = [dist.send, dist.recv][:: 1 if is_first else -1]
        return lambda: [step(data, peer, group) for step in steps]

    for parity in (0, 1):  # a stage measures one of its two links at a time
        is_first = ranks.stage % 2 == parity
        if 0 <= (other := ranks.stage + (1 if is_first else -1)) < ranks.stages:
            small, large = (_time(round_trip(ranks.rank_of(other), is_first, n), device) / 2 for n in (1, message))
            own.update({ranks.stage: (small, max(large - small, large / 10) / message)} if is_first else {})
    everyone = ranks.exchange(own)
    return [everyone[ranks.rank_of(stage, 0, 0)][stage] for stage in range(ranks.last_stage)]


def _device_rates(device: torch.device, room: int) -> dict[str, float]:
    def product(dtype: torch.dtype, size: int) -> tuple[Callable[[], Any], float]:
        factor = torch.full((size, size), 1 / size, dtype=dtype, device=device)
        return functools.partial(torch.mm, factor, factor), 2.0 * size**3

    def traffic(size: int) -> tuple[Callable[[], Any], float]:
        return torch.zeros(size, size, dtype=torch.float32, device=device).neg_, 8.0 * size**2

    narrow = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return {
        "flop": _per_unit(functools.partial(product, torch.float32), device, room),
        "narrow_flop": _per_unit(functools.partial(product, narrow), device, room),
        "byte": _per_unit(traffic, device, room),
        "operator": _time(traffic(1)[0], device),
    }


def _per_unit(make: Callable[[int], tuple[Callable[[], Any], float]], device: torch.device, room: int) -> float:
    """Double the matrices' size until a call is long enough to time. Return the seconds for one unit of its work."""
    for size in (2**power for power in range(7, 14) if 2 * 4 * 4**power <= room):  # two float32 matrices
        call, units = make(size)
        seconds = _time(call, device)
        del call
        if seconds >= _LONG_ENOUGH:
            break
    return seconds / units


def _time(call: Callable[[], Any], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    call()  # the first call loads a kernel or makes a connection
    wait()
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    wait()
    return (time.perf_counter() - start) / _CALLS
