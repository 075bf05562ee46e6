"""What needs no second core: the time to plan, the cost of a pass, and the simulator's view of many stages."""

import argparse
import statistics
import time
from collections import defaultdict
from dataclasses import replace

import lightning as L
import torch
from torch import nn

import gpt
from lightning_pp import plan
from lightning_pp.planning.step_planner import StepPlanner
from lightning_pp.replay.chunks import Chunks
from lightning_pp.replay.fast.setbacks import Setbacks
from lightning_pp.replay.intercept import Interceptor
from lightning_pp.replay.joins import Joins
from lightning_pp.replay.plan import Request
from lightning_pp.schedule.actions import Cost
from lightning_pp.schedule.generators import GENERATORS, place
from lightning_pp.schedule.machines import MACHINES
from lightning_pp.schedule.programs import write_programs
from lightning_pp.schedule.proof import prove_deadlock_free
from lightning_pp.state.views import ModuleState
from lightning_pp.utilities.rng_state import RngState

SCHEDULES = ("1f1b", "interleaved", "zero_bubble", "zero_bubble_v", "auto")


class Chain(L.LightningModule):
    def __init__(self, layers, width):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))

    def training_step(self, batch, batch_idx=0):
        return self.layers(batch).sum()


class Work:
    batch_seed = 0

    def __init__(self, module, interceptor):
        self.step = lambda data: interceptor.handler.step(module.training_step, data, ())
        self.data, self.seed = lambda index: torch.ones(1, 4), lambda index: 0
        self.finish = lambda index, output, share: None


def pass_cost(layers):
    """Return the seconds of each kind of pass. The last layer's chunk replays the others, unless it has a script."""
    module, rng, setbacks = Chain(layers, 4), RngState(torch.device("cpu")), Setbacks()
    interceptor = Interceptor(module)
    work, request = Work(module, interceptor), Request(2, cuts=(f"layers.{layers - 1}",), schedule="1f1b")
    route = replace(StepPlanner(work, interceptor, rng, request).cut(None, None)[1], joins=Joins())
    outline, times = route.outline(module), defaultdict(list)
    for batch in range(30):
        with interceptor.installed(route.layers.modules(module)):
            state, is_fast = ModuleState(outline), batch % 2
            chunks = Chunks(route, work, interceptor, state, rng, setbacks if is_fast else None, 8)
            with state.guarded():
                start = time.perf_counter()
                packets = [chunks.forward(0, index, {}, [1])[0] for index in range(4)]
                times["taping"] += [] if is_fast else [(time.perf_counter() - start) / len(packets)]
                for index, packet in enumerate(packets):
                    kind = "replay" if not is_fast else "script" if index else "recording"
                    times[kind].append(seconds(chunks.forward, 1, index, {0: packet}, []))
    medians = {kind: statistics.median(each) for kind, each in times.items()}
    print(f"  {layers:5} layers:", ", ".join(f"{kind} {1000 * each:.2f} ms" for kind, each in medians.items()))
    return medians


def with_measured_host(machine, costs):
    """Fit lines to the times of passes, by the number of layers, and give the machine their slopes and the offset."""
    replay, record = (
        statistics.linear_regression(list(costs), [each[kind] for each in costs.values()]).slope
        for kind in ("replay", "taping")
    )
    pass_ = costs[min(costs)]["replay"] - min(costs) * replay
    print(f"  µs to start a pass {1e6 * pass_:.0f}, tape a call {1e6 * record:.0f}, replay one {1e6 * replay:.0f}")
    return machine._replace(pass_=pass_, record=record, replay=replay, deferral=MACHINES["cpu"].deferral)


def planning_time(layers, stages, count):
    with torch.device("meta"):
        module = Chain(layers, 4096)
    start = time.perf_counter()
    found = plan(module, torch.ones(count, 1, 1).expand(count, 64, 4096), stages=stages, micro_batches=count)
    planned = time.perf_counter()
    placement = place(found.schedule, stages, (len(found.cuts) + 1) // stages)
    schedule = GENERATORS[found.schedule](placement, count, [Cost()] * len(placement))
    prove_deadlock_free(write_programs(schedule, placement))
    print(
        f"  {layers} layers, {stages} stages, {count} micro-batches: "
        f"{planned - start:.1f} s to choose {found.schedule}, {time.perf_counter() - planned:.1f} s to write and prove"
    )


def projection(size, stage_counts):
    with torch.device("meta"):
        module = gpt.GPT(size).bfloat16()
    print(
        f"  GPT of {sum(p.numel() for p in module.parameters()) / 1e9:.1f} billion parameters in bf16; "
        f"4 micro-batches for each stage, of {size.tokens} tokens"
    )
    print("  stages" + "".join(f"{name:>22}" for name in SCHEDULES))
    for stages in stage_counts:
        tokens = torch.zeros(4 * stages, size.tokens, dtype=torch.long)
        plans = [
            plan(module, (tokens, tokens), stages=stages, micro_batch_size=1, schedule=name, accelerator="cuda")
            for name in SCHEDULES
        ]
        cells = (
            f"{found.speed_up:.1f}×, {found.idle_share:.0%}, {max(s.memory for s in found.stages) / 2**30:.0f} GiB"
            for found in plans
        )
        print(f"  {stages:6}" + "".join(f"{cell:>22}" for cell in cells), flush=True)


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that the benchmark runs")
    quick = parser.parse_args().quick
    torch.set_num_threads(1)
    print("One pass")
    costs = {layers: pass_cost(layers) for layers in ((10, 40) if quick else (10, 100, 1000))}
    MACHINES["cuda"] = with_measured_host(MACHINES["cuda"], costs)
    print("Planning")
    planning_time(*(20, 4, 8) if quick else (1000, 64, 512))
    print("SIMULATED speed-up over one device, idle share, and memory of the fullest stage")
    projection(gpt.Size(8 if quick else 128, 5120, 40, 2048, 32_000), (2,) if quick else (8, 16, 64))


if __name__ == "__main__":
    main()
