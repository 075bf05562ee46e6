"""Most micro-batches repeat a recorded list of calls. Whatever the step does, that must not change its results."""

import contextlib
import contextvars
import functools
import os
import random
import threading
import types
import weakref
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchmetrics.classification import MulticlassAccuracy

from lightning_pp.replay.fast.setbacks import Setbacks
from lightning_pp.strategy import standing_of
from toy import on_ranks
from training import CLASSES, WIDTH, one_process
from whole_steps import Net, assert_as_stock, error_of, padded, run, token_mean

MICRO_BATCHES, BATCHES, LATE = 6, 4, 2
OPTIONS = {"micro_batches": MICRO_BATCHES, "schedule": "interleaved"}
RUNS = Counter()  # of the step's own Python in this process, by batch
HANDED = {}
LOCAL, SHARED, VARIABLE = threading.local(), types.SimpleNamespace(), contextvars.ContextVar("factor", default=1.0)
FACTOR, DEFAULT = 1.0, types.SimpleNamespace(factor=1.0)


class Counted(Net):
    def __init__(self, step, block=None):
        super().__init__(step, block)
        self.accuracy = MulticlassAccuracy(CLASSES, average="micro")
        self.register_buffer("offsets", torch.linspace(-1, 1, WIDTH))
        RUNS.clear()

    def training_step(self, batch, batch_idx):
        RUNS[batch_idx] += 1
        return super().training_step(batch, batch_idx)


def through(net, batch, call=lambda block, hidden: block(hidden)):
    hidden = batch["x"]
    for block in net.blocks:
        hidden = call(block, hidden)
    return F.cross_entropy(net.head(hidden).flatten(0, 1), batch["labels"].flatten())


def uniform(batches):
    """No micro-batch is empty, and every mask has some padding."""
    for batch in batches:
        batch["mask"][:, 0], batch["mask"][:, -1] = True, False
        batch["labels"] = batch["y"].masked_fill(~batch["mask"], -100)
    return batches


def passes_of_last_batch(layout, make_module, batches=None, flags=None, **options):
    """Compare with the stock Trainer. Return how often this rank ran the step's Python in the last batch."""
    batches = batches or uniform(padded(BATCHES))
    ours = run(layout.folder, make_module, batches, layout.stages, flags=flags, **OPTIONS | options)
    runs = RUNS[len(batches) - 1]
    assert_as_stock(ours, run(layout.folder, make_module, batches, strategy="auto", flags=flags))
    return runs


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, factor):
        ctx.factor = factor
        return hidden * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


class Memory:
    def __init__(self):
        self.states, self.calls = [], 0


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, hidden, memory):
        hidden = super().forward(hidden + sum(memory.states[-1:]) / (1 + memory.calls)).tanh()
        memory.states.append(hidden * 2)
        memory.calls += 1
        return hidden


def residuals(net, batch):
    return through(
        net, batch, lambda block, hidden: (hidden + block(hidden + net.offsets)).mul_(batch["mask"][..., None])
    )


def annealed(net, batch):
    return through(net, batch, lambda block, hidden: block(hidden) * (1 + net.global_step))


def asks_for_padding(net, batch):
    return through(net, batch if batch["mask"].all() else {**batch, "x": batch["x"] * batch["mask"][..., None]})


def frozen_view(net, batch):
    def call(block, hidden):
        with torch.no_grad():
            target = block(hidden / 2)
        return block(hidden) + target

    return through(net, batch, call)


def checkpointed(net, batch):
    def call(block, hidden):
        return checkpoint(lambda x: block(x * batch["mask"][..., None]).sin(), hidden, use_reentrant=False)

    return through(net, batch, call)


def with_a_function(net, batch):
    return through(net, batch, lambda block, hidden: Doubled.apply(block(hidden), -0.5))


def with_a_metric(net, batch):
    logits = net(batch["x"]).flatten(0, 1)
    net.accuracy(logits, batch["y"].flatten())
    net.log("accuracy", net.accuracy)
    net.log("spread", logits.square().mean())
    return F.cross_entropy(logits, batch["labels"].flatten(), net.criterion.weight)


def with_a_cache(net, batch):
    memory = Memory()
    return through(net, batch, lambda block, hidden: block(hidden, memory=memory))


def penalised(net, batch):
    return through(net, batch) + 0.01 * sum(parameter.square().sum() for parameter in net.blocks.parameters())


REPEATABLE = [token_mean, penalised, residuals, annealed, asks_for_padding, frozen_view, checkpointed, with_a_function]


@on_ranks((2, 1))
@pytest.mark.parametrize("step", [*REPEATABLE, with_a_metric, with_a_cache], ids=lambda step: step.__name__)
def test_a_chunk_runs_the_steps_python_once_a_batch(layout, step):
    runs = passes_of_last_batch(layout, lambda: Counted(step, Remembering if step is with_a_cache else None))
    assert runs <= 2 + 2  # two chunks, and on the last stage two passes over the whole batch


@on_ranks((2, 1))
@pytest.mark.parametrize("step", [residuals, checkpointed], ids=lambda step: step.__name__)
def test_recomputation_repeats_the_recorded_calls_too(layout, step):
    assert passes_of_last_batch(layout, lambda: Counted(step), recompute=True) <= 2 * 2 + 2


class Turning(nn.Linear):
    def forward(self, hidden, angles):
        return (super().forward(hidden) * angles).tanh()


@on_ranks((3, 1))
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_value_that_every_layer_reads_is_passed_along_unless_it_has_a_gradient(layout, is_trained):
    def step(net, batch):
        with torch.set_grad_enabled(is_trained):
            angles = net.rotary(batch["x"]).cos()
        return through(net, batch, lambda block, hidden: block(hidden, angles))

    def make_module():
        modules.append(Counted(step, lambda: Turning(WIDTH, WIDTH)))
        modules[-1].rotary = nn.Linear(WIDTH, WIDTH)
        return modules[-1]

    modules = []
    passes_of_last_batch(layout, make_module, schedule="1f1b", cuts=["blocks.1", "blocks.3"])
    route = standing_of(modules[0].trainer.strategy, "training_step").compiled.route
    assert ((0, 2) in route.shortcuts) == is_trained


class Reading(nn.Linear):
    """It takes a factor by a side door."""

    factor = 1.0

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.own, self.settings = 1.0, types.SimpleNamespace(factor=1.0)

    def forward(self, hidden, default=DEFAULT):
        factors = HANDED.get("factor", 1.0), vars(LOCAL).get("factor", 1.0), getattr(SHARED, "factor", 1.0)
        factors += FACTOR, VARIABLE.get(), Reading.factor, self.own, self.settings.factor, default.factor
        return super().forward(hidden * np.prod(factors) * (1.0 if self.training else 0.5)).tanh()


DOORS = {
    "a dict": lambda block, value: HANDED.update(factor=value),
    "a thread's local": lambda block, value: setattr(LOCAL, "factor", value),
    "a namespace": lambda block, value: setattr(SHARED, "factor", value),
    "a default argument": lambda block, value: setattr(DEFAULT, "factor", value),
    "a global": lambda block, value: globals().update(FACTOR=value),
    "a context variable": lambda block, value: VARIABLE.set(value),
    "a class attribute": lambda block, value: setattr(Reading, "factor", value),
    "an attribute": lambda block, value: setattr(block, "own", value),
    "a library's object": lambda block, value: setattr(block.settings, "factor", value),
    "the training flag": lambda block, value: block.train(value == 1.0),
}


@on_ranks((2, 1))
@pytest.mark.parametrize("door", DOORS)
def test_a_switch_that_a_step_begins_to_set_around_its_layers(layout, door):
    """It begins after the script has passed its test, and leaves the graph and the step's calls as they were."""

    def step(net, batch):
        def call(block, hidden):
            DOORS[door](block, 3.0) if net.global_step >= LATE else None
            try:
                return block(hidden)
            finally:
                DOORS[door](block, 1.0) if net.global_step >= LATE else None

        return through(net, batch, call)

    passes_of_last_batch(layout, lambda: Counted(step, Reading))


class ReadingTheEnvironment(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden * float(os.environ.get("TEST_FACTOR", "1"))).tanh()


@pytest.mark.slow
@on_ranks((2, 1))
def test_a_door_that_nothing_watches_fails_the_scripts_test(layout):
    def step(net, batch):
        with patch.dict(os.environ, TEST_FACTOR="3"):
            return through(net, batch)

    assert passes_of_last_batch(layout, lambda: Counted(step, lambda: ReadingTheEnvironment(WIDTH, WIDTH))) > 4


class Masking(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, hidden):
        return super().forward(hidden * HANDED["mask"]).tanh()


def mask_in_a_global(net, batch):
    HANDED["mask"] = batch["mask"][..., None]
    return through(net, batch)


def counts_in_python(net, batch):
    count = int(batch["mask"].sum())
    return F.cross_entropy(net(batch["x"]).flatten(0, 1), batch["labels"].flatten(), reduction="sum") / count


def selects_by_activation(net, batch):
    logits = net(batch["x"])
    chosen = logits[logits[..., 0] > logits[..., 1] - 0.5]
    return (chosen.square().sum() + logits.sum()) / len(batch["x"])


def checks_activations(net, batch):
    def call(block, hidden):
        hidden = block(hidden)
        return hidden.clamp(max=0.999) if (hidden > 0.999).any() else hidden

    return through(net, batch, call)


@on_ranks((2, 1))
@pytest.mark.parametrize(
    "step",
    [mask_in_a_global, counts_in_python, selects_by_activation, checks_activations],
    ids=lambda step: step.__name__,
)
def test_python_that_depends_on_each_micro_batch(layout, step):
    passes_of_last_batch(layout, lambda: Counted(step, Masking if step is mask_in_a_global else None))


class Scaled(torch.autograd.Function):
    factor = 1.0

    @staticmethod
    def forward(ctx, hidden, holder):
        ctx.factor, ctx.holder = Scaled.factor, holder
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor * (ctx.holder[0] if ctx.holder else 1.0), None


def sets_a_functions_class(block, hidden):
    Scaled.factor = 0.1
    skipped = Scaled.apply(hidden, None)
    Scaled.factor = 1.0
    return Scaled.apply(block(hidden), None) + skipped


def fills_a_functions_list(block, hidden):
    hidden = Scaled.apply(block(hidden), holder := [1.0])
    holder[0] = 0.5
    return hidden


@on_ranks((2, 1))
@pytest.mark.parametrize("call", [sets_a_functions_class, fills_a_functions_list], ids=lambda call: call.__name__)
def test_what_a_step_begins_to_tell_only_a_backward(layout, call):
    def usual(block, hidden):
        return Scaled.apply(block(hidden), None)

    def step(net, batch):
        return through(net, batch, call if net.global_step >= LATE else usual)

    passes_of_last_batch(layout, lambda: Counted(step))


class MaskingIfTold(nn.Linear):
    def forward(self, hidden, mask):
        return (super().forward(hidden) * (mask if HANDED["padded"] else torch.ones_like(mask))[..., None]).tanh()


@on_ranks((2, 1))
def test_a_global_that_only_a_middle_micro_batch_changes(layout):
    def step(net, batch):
        HANDED["padded"] = not batch["mask"].all()
        return through(net, {**batch, "labels": batch["y"]}, lambda block, hidden: block(hidden, batch["mask"]))

    batches = uniform(padded(BATCHES))
    for batch in batches[1:]:
        batch["mask"][4:6] = True
    passes_of_last_batch(layout, lambda: Counted(step, lambda: MaskingIfTold(WIDTH, WIDTH)), batches)


class Reporting(nn.Linear):
    def forward(self, hidden, report, mask):
        report.is_full = mask is not None and bool(mask.all())
        return super().forward(hidden).tanh()


def reads_a_report(net, batch):
    report = Memory()

    def call(block, hidden):
        hidden = block(hidden, report, batch["mask"] if block is net.blocks[0] else None)
        return hidden * 2 if report.is_full else hidden

    return through(net, batch, call)


def keeps_a_peak(net, batch):
    if batch["mask"].all():
        net.peak = getattr(net, "peak", 1.0) * 2
    return through(net, {**batch, "x": batch["x"] / getattr(net, "peak", 1.0)})


@on_ranks((2, 1))
@pytest.mark.parametrize("step", [reads_a_report, keeps_a_peak], ids=lambda step: step.__name__)
def test_what_a_middle_micro_batch_changes_when_they_stay_apart(layout, step):
    def make_module():
        return Counted(step, (lambda: Reporting(WIDTH, WIDTH)) if step is reads_a_report else None)

    batches = uniform(padded(BATCHES))
    for batch in batches:
        batch["mask"][6:8] = True
    options = {**OPTIONS, "whole_batch": False, "schedule": "1f1b", "cuts": ["blocks.2"]}
    ours, expected = run(layout.folder, make_module, batches, 2, **options), one_process(make_module, batches, 6)
    torch.testing.assert_close(ours.module.state_dict(), expected.weights, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@on_ranks((2, 1))
def test_checkpoints_within_a_recomputed_chunk_keep_no_more_than_under_replay(layout):
    alive, counts = weakref.WeakSet(), []

    class Noting(nn.Linear):
        def forward(self, hidden):
            if len(RUNS) == BATCHES:
                alive.add(hidden.untyped_storage())
                counts[-1] = max(counts[-1], len(alive))
            return super().forward(hidden)

    def make_module():
        counts.append(0)
        module = Counted(lambda net, batch: through(net, batch, functools.partial(checkpoint, use_reentrant=False)))
        module.blocks = nn.ModuleList(Noting(WIDTH, WIDTH) for _ in range(12))
        return module

    options = {"schedule": "gpipe", "recompute": True}
    by_replay_alone(layout, make_module, **options)
    run(layout.folder, make_module, uniform(padded(BATCHES)), 2, **OPTIONS | options)
    assert 0 < counts[1] <= counts[0]


@on_ranks((2, 1))
def test_micro_batches_that_differ_in_a_branch_or_in_size(layout):
    batches = uniform(padded(BATCHES, samples=15))
    for batch in batches:
        batch["mask"][3:6] = True
    passes_of_last_batch(layout, lambda: Counted(asks_for_padding), batches)


@pytest.mark.slow
@on_ranks((2, 1))
def test_micro_batches_that_differ_in_their_text(layout):
    def step(net, batch):
        return through(
            net, {**batch, "x": batch["x"] * torch.tensor([float(n) for n in batch["names"]])[:, None, None]}
        )

    batches = uniform(padded(BATCHES))
    for index, batch in enumerate(batches):
        batch["names"] = [str(1 + (row // 8) * index) for row in range(len(batch["x"]))]
    passes_of_last_batch(layout, lambda: Counted(step), batches)


def by_replay_alone(layout, make_module, **options):
    with patch.object(Setbacks, "allows", return_value=False):
        return run(layout.folder, make_module, uniform(padded(BATCHES)), layout.stages, **OPTIONS | options)


def dropout(net, batch):
    return through(net, batch, lambda block, hidden: F.dropout(block(hidden), 0.3))


def checkpointed_dropout(net, batch):
    return through(net, batch, lambda block, x: checkpoint(lambda x: F.dropout(block(x)), x, use_reentrant=False))


def drops_layers(net, batch):
    return through(net, batch, lambda block, hidden: hidden if torch.rand([]) < 0.2 else hidden + block(hidden))


def draws_on_the_host(net, batch):
    def call(block, hidden):
        return block(hidden) * (random.random() + np.random.rand() if net.global_step >= LATE else 1.0)

    return through(net, batch, call)


def reseeds(net, batch):
    def call(block, hidden):
        torch.manual_seed(5) if net.global_step >= LATE else None
        return F.dropout(block(hidden))

    return through(net, batch, call)


def casts(net, batch):
    def call(block, hidden):
        with torch.autocast("cpu") if net.global_step >= LATE else contextlib.nullcontext():
            return block(block(hidden)).float()

    return through(net, batch, call)


@pytest.mark.slow
@on_ranks((2, 1))
@pytest.mark.parametrize("whole_batch", [True, False])
@pytest.mark.parametrize(
    "step", [dropout, checkpointed_dropout, drops_layers, draws_on_the_host, reseeds, casts], ids=lambda s: s.__name__
)
def test_random_numbers_and_rounding_are_those_of_replay(layout, step, whole_batch):
    ours = run(layout.folder, lambda: Counted(step), uniform(padded(BATCHES)), 2, whole_batch=whole_batch, **OPTIONS)
    assert error_of(ours, by_replay_alone(layout, lambda: Counted(step), whole_batch=whole_batch)) < 1e-6


def normalised_block():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(5), nn.Tanh())


@on_ranks((2, 1))
def test_a_forward_that_is_given_up_leaves_no_trace_in_batch_norm(layout):
    batches = uniform(padded(BATCHES))

    def step(net, batch):
        def call(block, hidden):
            hidden = block(hidden)
            return hidden if hidden[0, 0, 0] > 0 else -hidden

        return through(net, batch, call)

    ours = run(layout.folder, lambda: Counted(step, normalised_block), batches, 2, whole_batch=False, **OPTIONS)
    expected = one_process(lambda: Counted(step, normalised_block), batches, MICRO_BATCHES)
    torch.testing.assert_close(ours.module.state_dict(), expected.weights, rtol=1e-5, atol=1e-6)


def test_a_chunk_that_keeps_failing_is_tried_at_growing_intervals():
    setbacks, tried = Setbacks(), []
    for batch in range(20):
        setbacks.begin_batch()
        if setbacks.allows(0):
            tried.append(batch)
            setbacks.note(0)
        assert setbacks.allows(1)
    assert tried == [0, 1, 3, 7, 15]
