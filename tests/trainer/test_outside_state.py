"""Steps that keep count outside the module: in a global, a closure, a class attribute or an object there."""

import functools
import random
import warnings
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from lightning_pp.errors import PipelineError
from lightning_pp.strategy import standing_of
from toy import on_ranks
from training import CLASSES, WIDTH, Stack, labelled, unwatched

DEFAULTS = {"micro_batches": None, "schedule": "auto"}
CALLS = 0


def in_a_global():
    global CALLS
    CALLS = 0

    def advance():
        global CALLS
        CALLS += 1
        return CALLS

    return advance


def in_a_closure():
    total = 0.0

    def advance():
        nonlocal total
        total += 1.0
        return total

    return advance


def in_a_class():
    class Clock:
        ticks = 0

    def advance():
        Clock.ticks += 1
        return Clock.ticks

    return advance


def in_an_object():
    class Clock:
        def __init__(self):
            self.left = {"ticks": [100]}

        def advance(self):
            self.left["ticks"][0] -= 1
            return 100 - self.left["ticks"][0]

    clock = Clock()
    return lambda: clock.advance()


def in_a_namespace():
    state = SimpleNamespace(ticks=0)

    def advance():
        state.ticks += 1
        return state.ticks

    return advance


def in_a_list():
    entries = []
    return lambda: entries.append(None) or len(entries)


def in_a_list_that_is_rebuilt():
    entries = []

    def advance():
        nonlocal entries
        entries = [*entries, None]
        return len(entries)

    return advance


def in_a_queue(length=1000):
    waiting = list(range(length, 0, -1))
    return lambda: waiting.pop()


def in_a_full_ring():
    ring = deque(["0", "-1", "-2"], maxlen=3)
    return lambda: ring.appendleft(str(int(ring[0]) + 1)) or int(ring[0])


def in_an_array():
    counts = np.zeros(3)
    return lambda: int(np.add(counts, 1, out=counts)[0])


def in_a_tensor():
    counts = torch.zeros(3)
    return lambda: int(counts.add_(1)[0])


COUNTERS = [
    *(in_a_global, in_a_closure, in_a_class, in_an_object, in_a_list, in_a_list_that_is_rebuilt),
    *(in_a_namespace, in_a_queue, in_a_full_ring, in_an_array, in_a_tensor),
]


def counting(counter, first_batch=0, threshold=0, place="loss"):
    """Return a module whose loss or input grows with a count past the threshold, and what advances the count."""
    advance = counter()

    def factor(count):
        return 1 + 0.1 * max(0, count - threshold)

    class Counting(Stack):
        def training_step(self, batch, batch_idx):
            count = advance() if batch_idx >= first_batch and place == "input" else 0
            loss = super().training_step((batch[0] * factor(count), batch[1]), batch_idx)
            return loss * factor(advance() if batch_idx >= first_batch and place == "loss" else 0)

    return Counting, advance


@on_ranks((2, 1), (1, 1), in_turn=True)
@pytest.mark.parametrize(("first_batch", "threshold", "rows"), [(0, 50, 8), (2, 0, 8), (0, 0, 8), (0, 0, 1)])
@pytest.mark.parametrize("counter", COUNTERS)
def test_a_count_advances_once_a_batch(layout, counter, first_batch, threshold, rows):
    make, advance = counting(counter, first_batch, threshold)
    ours = layout.fit(make, labelled(5, rows), **DEFAULTS)
    assert advance() == 6 - first_batch
    alone = layout.alone(counting(counter, first_batch, threshold)[0], labelled(5, rows))
    torch.testing.assert_close(ours.module.state_dict(), alone.module.state_dict())


@on_ranks((2, 1))
@pytest.mark.parametrize("kind", ["list", "number"])
def test_a_count_that_wraps_round_advances_once_a_batch(layout, kind):
    pending, phase = [], [0]

    class Flushing(Stack):
        def training_step(self, batch, batch_idx):
            if kind == "number":
                phase[0] = (phase[0] + 1) % 3
            elif pending.append(batch_idx) or len(pending) == 3:
                pending.clear()
            return super().training_step(batch, batch_idx)

    layout.fit(Flushing, labelled(5), **DEFAULTS)
    assert (pending, phase) == (([3, 4], [0]) if kind == "list" else ([], [2]))


@on_ranks((2, 1))
def test_a_long_queue_loses_one_item_a_batch(layout):
    make, advance = counting(lambda: in_a_queue(2000))
    layout.fit(make, labelled(5), **DEFAULTS)
    assert advance() == 6


@on_ranks((2, 1))
def test_items_that_a_long_queue_begins_to_lose_are_not_lost_silently(layout):
    make, _ = counting(lambda: in_a_queue(2000), first_batch=2, threshold=1000)
    with pytest.raises(PipelineError, match="take items out of `waiting`"):
        layout.fit(make, labelled(5), **DEFAULTS)


@on_ranks((2, 1), (2, 2))
@pytest.mark.parametrize("place", ["input", "loss"])
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_count_that_begins_in_the_middle_of_a_window(layout, overlaps, place):
    make, advance = counting(in_a_list, first_batch=7, place=place)
    batches = [batch for batch in labelled(12, 4) for _ in range(layout.replicas)]
    ours = layout.fit(make, batches, flags={"accumulate_grad_batches": 3}, overlap_accumulation=overlaps, **DEFAULTS)
    assert advance() == 6
    alone = layout.alone(counting(in_a_list, 7, place=place)[0], labelled(12, 4), accumulate_grad_batches=3)
    torch.testing.assert_close(ours.module.state_dict(), alone.module.state_dict())


@on_ranks((2, 1))
@pytest.mark.parametrize("first_batch", [0, 2])
def test_a_validation_step_adds_one_entry_a_batch(layout, first_batch):
    sizes = []

    class Validated(Stack):
        def validation_step(self, batch, batch_idx):
            self.log("mean", self(batch[0]).mean())
            sizes.extend([len(batch[0])] * (batch_idx >= first_batch))

    layout.fit(Validated, labelled(1), labelled(5), **DEFAULTS)
    assert sizes == [8] * (5 - first_batch)


@on_ranks((1, 1), (2, 1))
@pytest.mark.parametrize(("place", "rows"), [("closure", 8), ("class", 8), ("closure", 1)])
def test_a_list_gets_the_whole_batchs_entry(layout, place, rows):
    seen = {"sizes": []}

    class Recording(Stack):
        sizes = seen["sizes"] if place == "class" else None

        def training_step(self, batch, batch_idx):
            self.note(len(batch[0]))
            return super().training_step(batch, batch_idx)

        note = (lambda self, n: self.sizes.append(n)) if place == "class" else (lambda _, n: seen["sizes"].append(n))

    layout.fit(Recording, labelled(3, rows), **DEFAULTS)
    assert seen == {"sizes": [rows] * 3}


@on_ranks((2, 1))
@pytest.mark.parametrize("options", [{}, {"whole_batch": False}])
def test_stated_micro_batches_are_kept_with_a_warning(layout, options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = layout.fit(counting(in_a_global, threshold=1000)[0], labelled(), **options).trainer
    assert standing_of(trainer.strategy, "training_step").compiled
    assert sum("`CALLS`" in str(each.message) for each in caught) == trainer.is_global_zero


@on_ranks((2, 1))
@pytest.mark.parametrize("rows", [8, 1])
def test_a_list_that_the_step_fills_once_stays_filled(layout, rows):
    def make():
        factors, is_ready = [], False

        class Filling(Stack):
            def training_step(self, batch, batch_idx):
                nonlocal is_ready
                if not is_ready:
                    factors.extend([1.0, 2.0])
                    is_ready = True
                return super().training_step(batch, batch_idx) * (1 + sum(factors))

        return Filling()

    ours, alone = layout.fit(make, labelled(3, rows), **DEFAULTS), layout.alone(make, labelled(3, rows))
    torch.testing.assert_close(ours.module.state_dict(), alone.module.state_dict())


@on_ranks((2, 1))
def test_planning_leaves_no_cache_filled_on_one_stage_alone(layout):
    def make():
        masks = {}

        class Cached(Stack):
            def forward(self, hidden):
                if len(hidden) not in masks:
                    masks[len(hidden)] = (hidden.detach().mean(0) > 0).float()
                return super().forward(hidden * masks[len(hidden)])

        return Cached(4, lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH)))

    ours, alone = layout.fit(make, labelled(), **DEFAULTS), layout.alone(make, labelled())
    torch.testing.assert_close(ours.module.state_dict(), alone.module.state_dict())


@on_ranks((2, 1))
@pytest.mark.parametrize("most", [None, 1])
@pytest.mark.parametrize("place", ["step", "layer"])
def test_planning_leaves_no_function_cached_on_one_stage_alone(layout, place, most):
    def make():
        ramp = functools.lru_cache(most)(lambda rows: (torch.arange(WIDTH) / WIDTH + 0.5).expand(rows, -1))
        connect = functools.cache(functools.partial(object))

        class Block(nn.Linear):
            def forward(self, hidden):
                return super().forward(hidden).tanh() * (ramp(len(hidden)) if place == "layer" else 1)

        class Mixing(Stack):
            def forward(self, hidden):
                connections.seen.add(connect())
                for block in self.blocks:
                    hidden = block(hidden - hidden.mean(0)) * (ramp(len(hidden)) if place == "step" else 1)
                return self.head(hidden)

        return Mixing(4, lambda: Block(WIDTH, WIDTH))

    connections = unwatched(seen=set())
    ours = layout.fit(make, labelled(), **DEFAULTS)
    assert len(connections.seen) == 1
    torch.testing.assert_close(ours.module.state_dict(), layout.alone(make, labelled()).module.state_dict())


@on_ranks((2, 1))
def test_a_cached_draw_outlasts_a_batch_in_lockstep(layout):
    def make():
        generator = torch.Generator().manual_seed(3)
        target = functools.cache(lambda: torch.randn(CLASSES, generator=generator))

        class Aiming(Stack):
            def training_step(self, batch, batch_idx):
                return (self(batch[0]) - target()).square().mean()

            def validation_step(self, batch, batch_idx):
                self.log("mean", self(batch[0]).mean())

        return Aiming()

    ours = layout.fit(make, labelled(), labelled(1, 1), {"max_epochs": 2}, **DEFAULTS)
    alone = layout.alone(make, labelled(), max_epochs=2)
    torch.testing.assert_close(ours.module.state_dict(), alone.module.state_dict())


@on_ranks((2, 1))
@pytest.mark.parametrize("guard", ["flag", "list"])
@pytest.mark.parametrize(("rows", "counts"), [(8, False), (1, False), (8, True)])
def test_what_the_step_does_once_is_not_done_again(layout, guard, rows, counts):
    def make():
        teacher, handles, is_ready, advance = nn.Linear(WIDTH, CLASSES).requires_grad_(False), [], False, in_a_list()

        class Distilling(Stack):
            def training_step(self, batch, batch_idx):
                nonlocal is_ready
                if not (is_ready or handles):
                    handle = teacher.register_forward_hook(lambda module, inputs, output: output.square())
                    is_ready = guard == "flag" or handles.append(handle)
                difference = self(batch[0] - batch[0].mean(0) / 2) - teacher(batch[0])
                return difference.square().mean() / (advance() if counts else 1)

        return Distilling()

    ours, alone = layout.fit(make, labelled(3, rows), **DEFAULTS), layout.alone(make, labelled(3, rows))
    torch.testing.assert_close(ours.module.state_dict(), alone.module.state_dict())


@on_ranks((2, 1), (2, 2))
@pytest.mark.parametrize("habit", ["terms", "latest", "best", "cache", "hook", "attribute"])
def test_what_keeps_no_count_costs_no_overlap(layout, habit):
    terms, latest, cache, steps, entropy = [], {"rows": 0, "loss": 0.0}, {}, [], random.SystemRandom()
    meter = SimpleNamespace(batches=0)

    class Scribbling(Stack):
        def __init__(self):
            super().__init__()
            self.meter = meter

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx) * (1 + len(steps))
            if habit == "terms":
                terms.clear()
                terms.append(loss)
                return sum(terms)
            if habit == "latest":
                latest.update(rows=len(batch[0]), loss=loss.item(), index=batch_idx, x=batch[0].clone().neg_())
                latest.update(total=int(batch[1].sum()), labels=np.array(batch[1].tolist(), np.uint8))
            if habit == "best":
                latest["loss"] = max(latest["loss"], loss.item())
            if habit == "cache":
                cache.setdefault(len(batch[0]), entropy.random())
            meter.batches += habit == "attribute"
            return loss

        def on_train_batch_end(self, *args):
            steps.extend([None] * (habit == "hook"))

    trainer = layout.fit(Scribbling, labelled(12 * layout.replicas), **DEFAULTS).trainer
    standing = standing_of(trainer.strategy, "training_step")
    assert standing.compiled
    assert standing.why_whole is None


@on_ranks((2, 1))
def test_variables_that_hold_the_module_and_its_tensors_are_left_alone(layout):
    def make():
        class Named(Stack):
            def training_step(self, batch, batch_idx):
                penalty = sum(parameter.square().sum() for parameter in parameters) / len(buffers)
                return Stack.training_step(module, batch, batch_idx) + penalty

        module = Named(4, lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH)))
        module.blocks[0].requires_grad_(False)
        parameters, buffers = list(module.parameters()), list(module.buffers())
        return module

    ours, alone = layout.fit(make, labelled(), **DEFAULTS), layout.alone(make, labelled())
    torch.testing.assert_close(ours.module.state_dict(), alone.module.state_dict())
