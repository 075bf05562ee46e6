"""What the planner chooses, and what the schedules hold."""

import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_pp
from lightning_pp.errors import PipelineError
from lightning_pp.planning.cuts import Row
from lightning_pp.planning.probe import probe
from lightning_pp.planning.search import Planner
from lightning_pp.replay.batch_draws import BatchDraws
from lightning_pp.replay.intercept import Interceptor
from lightning_pp.replay.plan import Request
from lightning_pp.utilities.layers import find_layers
from lightning_pp.utilities.rng_state import RngState
from toy import on_ranks
from training import Stack, labelled, one_process, plain_block, seeded

CPU = torch.device("cpu")


class Work:
    def __init__(self, module, batch):
        self.step, self.data = lambda data: module(data).square().mean(), lambda index: batch
        self.seed, self.finish = lambda index: 0, lambda *_: None
        self.batch_seed = 0


def plan_of(module, batch, stages=2, **options):
    layers, rng = find_layers(module, ()), RngState(CPU)
    with rng.preserved():
        findings = probe(Work(module, batch), Interceptor(module), rng, layers, (), Request(stages), BatchDraws())
    return Planner(Row(layers, (), findings), Request(stages, **options)).plan(module)


def stages_of(plan):
    return [plan.stage_of(segment) for segment in plan.segment_of.values()]


def chain(*widths):
    return nn.Sequential(*(nn.Linear(a, b) for a, b in itertools.pairwise(widths)))


def block(width):
    return nn.Sequential(nn.Linear(width, 6 * width), nn.GELU(), nn.Linear(6 * width, width))


@pytest.mark.parametrize("schedule", ["auto", "1f1b", "zero_bubble_v"])
def test_the_stage_of_a_large_head_gets_no_blocks(schedule):
    model = nn.Sequential(nn.Embedding(256, 128), *(block(128) for _ in range(8)), nn.Linear(128, 32_000))
    *blocks, head = stages_of(plan_of(model, torch.randint(256, (2, 32)), schedule=schedule))[1:]
    assert head not in blocks


def test_a_model_whose_time_is_all_overhead_is_still_spread():
    assert stages_of(plan_of(chain(*[2] * 12, 64, 64, 64), torch.ones(2, 2), schedule="1f1b"))[-2:] == [0, 1]


def test_frozen_layers_count_for_less():
    model = chain(*[512] * 13)
    model[:6].requires_grad_(False)
    assert stages_of(plan_of(model, torch.ones(256, 512), schedule="1f1b")).count(0) == 8


def test_a_cut_goes_where_little_crosses():
    for narrow_first, cut in ((True, "1"), (False, "2")):
        # The middle layer costs next to nothing, and lies between a narrow and a wide tensor.
        middle = nn.Conv1d(1, 16, 1) if narrow_first else nn.Conv1d(16, 1, 1)
        ends = [nn.Conv1d(16, 1, 33, padding=16), nn.Conv1d(16, 1, 33, padding=16)]
        ends = ends if narrow_first else [nn.Conv1d(1, 16, 33, padding=16), nn.Conv1d(1, 16, 33, padding=16)]
        batch = torch.ones(8, ends[0].in_channels, 4096, requires_grad=True)
        assert plan_of(nn.Sequential(ends[0], middle, ends[1]), batch, schedule="1f1b", micro_batches=1).cuts == (cut,)


def test_auto_splits_the_backward_of_a_large_model_and_not_of_a_small_one():
    assert plan_of(chain(*[768] * 9), torch.ones(256, 768)).schedule.startswith("zero_bubble")
    small = plan_of(chain(*[8] * 9), torch.ones(2, 8), micro_batches=16)
    assert (small.schedule, len(small.cuts)) == ("1f1b", 1)


def test_auto_is_never_slower_in_simulation_than_a_named_schedule():
    model, batch = chain(*[512] * 13), torch.ones(128, 512)
    for stages, count in ((2, 2), (3, 8), (4, 16)):
        best = plan_of(model, batch, stages, micro_batches=count)
        assert best == plan_of(model, batch, stages, micro_batches=count)
        for name in ("gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v"):
            assert (
                best.forecast.time
                <= 1.01 * plan_of(model, batch, stages, micro_batches=count, schedule=name).forecast.time
            )


def test_a_memory_limit_moves_the_cut_and_an_impossible_one_is_an_error():
    model = nn.Sequential(nn.Embedding(8_000, 256), *(nn.Linear(256, 256) for _ in range(24)))
    batch, limit = torch.randint(8_000, (512,)), 38 * 2**20
    free, limited = (plan_of(model, batch, schedule="1f1b", memory_limit=value) for value in (None, limit))
    assert max(free.forecast.memory) > limit >= max(limited.forecast.memory)
    # Weights, gradients and two moments, in four bytes each.
    assert (
        16
        * sum(
            p.numel() for layer, s in zip(model, stages_of(limited), strict=True) if s == 0 for p in layer.parameters()
        )
        <= limit
    )
    with pytest.raises(PipelineError, match=r"No plan fits in 8.0 MiB.*memory_limit"):
        plan_of(model, batch, memory_limit=8 * 2**20)


ALIVE = weakref.WeakSet()


class Counting(nn.Linear):
    """Counts, over all such layers, the outputs that are alive."""

    peak = 0

    def forward(self, hidden):
        output = super().forward(hidden).tanh()
        ALIVE.add(output.untyped_storage())
        Counting.peak = max(Counting.peak, len(ALIVE))
        return output


@pytest.mark.slow
@on_ranks((2, 1))
def test_the_peak_of_activations_does_not_grow_with_the_micro_batches(layout):
    class Counted(Stack):
        def on_train_batch_start(self, batch, batch_idx):
            ALIVE.clear()
            Counting.peak = 0  # so the last batch counts, and no dry run

    def peak(schedule, count):
        cuts = ["blocks.2", "blocks.4", "blocks.6"] if schedule == "zero_bubble_v" else ["blocks.4"]
        module = Counted(8, lambda: Counting(8, 8))
        layout.fit(module, labelled(2, 2 * count), schedule=schedule, micro_batches=count, cuts=cuts)
        return Counting.peak

    peaks = {name: (peak(name, 8), peak(name, 32)) for name in ("1f1b", "zero_bubble", "zero_bubble_v", "gpipe")}
    assert peaks.pop("gpipe") == (4 * 8, 4 * 32)
    assert peaks["1f1b"] in ((4, 4), (8, 8))
    assert max(map(max, peaks.values())) <= 8


@on_ranks((2, 1))
@pytest.mark.parametrize("schedule", ["zero_bubble", "zero_bubble_v"])
def test_compiled_blocks_train_as_in_one_process(layout, schedule):
    module = seeded(lambda: Stack(4, lambda: torch.compile(plain_block(), backend="aot_eager")))
    layout.fit(module, labelled(), schedule=schedule)
    torch.testing.assert_close(
        list(module.state_dict().values()), list(one_process(Stack, labelled()).weights.values())
    )


@on_ranks((2, 1))
def test_a_hook_that_the_split_backward_would_pass_by_is_still_called(layout):
    class Clamped(nn.Linear):
        def forward(self, hidden):
            transposed = self.weight.t()
            transposed.register_hook(lambda gradient: gradient * 0.5)
            return F.tanh(hidden @ transposed)

    def make():
        return Stack(4, lambda: Clamped(8, 8))

    module = seeded(make)
    layout.fit(module, labelled(), schedule="zero_bubble")
    torch.testing.assert_close(module.state_dict(), one_process(make, labelled()).weights)


def test_a_step_that_needs_lockstep_is_planned_for_it():
    class Manual(Stack):
        automatic_optimization = False

    assert lightning_pp.plan(Manual(), labelled()[0], stages=2).rung == 4
