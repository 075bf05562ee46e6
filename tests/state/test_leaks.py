"""Layers that hand things out by other ways than their result, above all those that begin to do so late."""

import dataclasses
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from toy import on_ranks
from training import WIDTH, Stack, assert_same, labelled, one_process, pipelined, plain_block

LATE = 2  # the first batch on which the leak happens
REGISTRY = []

SCRIPT = [torch.jit.script] if hasattr(torch.jit, "script") else []  # it is gone under newer Pythons


class Dense(nn.Linear):
    leaking = False

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.extras = {}
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, hidden, context=None):
        result = super().forward(hidden).tanh()
        if self.leaking:
            self.leak(result, context)
        return result


class Leaks(Stack):
    """Subclasses say how a block leaks, and how the step picks it up."""

    def __init__(self):
        super().__init__(block=type("Block", (Dense,), {"leak": type(self).leak}))

    def training_step(self, batch, batch_idx):
        hidden, context = batch[0], self.context()
        for block in self.blocks:
            block.leaking = batch_idx >= LATE
            hidden = block(hidden, context)
        return self.loss(hidden, batch[1]) + sum(extra.square().mean() for extra in self.collect(context, batch_idx))

    def context(self):
        return None


class IntoAList(Leaks):
    def context(self):
        return []

    def leak(self, result, context):
        context.append(result * 2)

    def collect(self, context, batch_idx):
        return context


@dataclasses.dataclass
class Cache:
    keys: list


class IntoAnObject(Leaks):
    def context(self):
        return Cache([])

    def leak(self, result, context):
        context.keys.append(result * 2)

    def collect(self, context, batch_idx):
        return context.keys if batch_idx > LATE else []


class IntoItsOwnDict(Leaks):
    def leak(self, result, context):
        self.extras["penalty"] = result * 2

    def collect(self, context, batch_idx):
        return [block.extras.pop("penalty") for block in self.blocks if block.extras]


class IntoAGlobal(Leaks):
    def context(self):
        REGISTRY.clear()

    def leak(self, result, context):
        REGISTRY.append(result * 2)

    def collect(self, context, batch_idx):
        return REGISTRY


class IntoABuffer(Leaks):
    def leak(self, result, context):
        self.mean.lerp_(result.detach().mean(0), 0.5)

    def collect(self, context, batch_idx):
        return [self.head(self.blocks[0].mean.clone())]


class ThroughAHook(Stack):
    def training_step(self, batch, batch_idx):
        features = []
        parts = [block[0] for block in self.blocks] if batch_idx >= LATE else []
        handles = [part.register_forward_hook(lambda *call: features.append(call[2])) for part in parts]
        try:
            loss = super().training_step(batch, batch_idx)
        finally:
            for handle in handles:
                handle.remove()
        return loss + sum(feature.square().mean() for feature in features)


class BackwardHooks(Stack):
    def __init__(self):
        super().__init__()
        for block in self.blocks[1:]:
            block.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] / 2,))


class WritesUnderInferenceMode(Stack):
    def training_step(self, batch, batch_idx):
        with torch.inference_mode():
            hidden, total = batch[0], torch.zeros_like(batch[0])
            for block in self.blocks:
                total += (hidden := block(hidden))
        return self.loss(total.clone(), batch[1]) + super().training_step(batch, batch_idx)


def gated(first, second):
    return first + second * second.sigmoid()


def glued_by(make_glue):
    class Glued(Stack):
        def __init__(self):
            super().__init__()
            with warnings.catch_warnings():  # TorchScript is deprecated
                warnings.simplefilter("ignore")
                self.glue = make_glue(gated)

        def forward(self, hidden):
            for block in self.blocks:
                hidden = self.glue(hidden, block(hidden))
            return self.head(hidden)

    Glued.__name__ = f"GluedBy_{make_glue.__name__}"
    return Glued


def compiler(function):
    return torch.compile(function, backend="eager")


@on_ranks((2, 1), (3, 1))
@pytest.mark.parametrize(
    "module",
    [
        *(IntoAList, IntoAnObject, IntoItsOwnDict, IntoAGlobal, IntoABuffer, ThroughAHook),
        *(BackwardHooks, WritesUnderInferenceMode, *map(glued_by, (*SCRIPT, torch.vmap, compiler))),
    ],
)
def test_trains_as_one_process(layout, module):
    torch.testing.assert_close(
        layout.fit(module, labelled(5)).module.state_dict(), one_process(module, labelled(5)).weights
    )


def test_a_layer_that_begins_to_draw_from_python_leaves_the_glue_its_numbers():
    class Draws(Leaks):
        def leak(self, result, context):
            random.random()

        def collect(self, context, batch_idx):
            return [self.head.weight * random.random()]

    assert_same(pipelined(Draws, labelled(4)), pipelined(Draws, labelled(4), stages=1)[0])


class Meter:
    def __init__(self):
        self.count = self.total = 0

    def add(self, value):
        self.count, self.total = self.count + 1, self.total + value


class Tallying(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.seen = torch.zeros(())  # no buffer

    def forward(self, hidden):
        self.seen += hidden.detach().abs().sum()
        return super().forward(hidden)


class KeepsBooks(Stack):
    def __init__(self):
        super().__init__(block=lambda: nn.Sequential(plain_block(), Tallying()))
        self.meter, self.labels, self.spreads = Meter(), np.zeros(3), []
        for block in self.blocks:
            block[0][0].register_forward_hook(lambda *call: self.spreads.append(call[2].std().item()))

    def training_step(self, batch, batch_idx):
        np.add.at(self.labels, batch[1].numpy(), 1)
        if batch_idx >= LATE:
            self.meter.add(batch[0].sum().item())
        return super().training_step(batch, batch_idx)

    def books(self):
        return vars(self.meter), self.labels, self.spreads, [block[1].seen for block in self.blocks]


@on_ranks((2, 1), (3, 1))
@pytest.mark.parametrize("whole_batch", [True, False])
def test_objects_arrays_and_hooks_count_each_batch_or_micro_batch_once_on_every_stage(layout, whole_batch):
    expected = one_process(KeepsBooks, labelled(4), 1 if whole_batch else 4, observe=KeepsBooks.books).observed
    run = layout.fit(KeepsBooks, labelled(4), micro_batches=None if whole_batch else 4, whole_batch=whole_batch)
    torch.testing.assert_close(run.module.books(), expected, rtol=1e-5, atol=1e-6)


@on_ranks((2, 1))
@pytest.mark.parametrize("counts_first", [True, False])
def test_state_that_an_early_chunk_reads_too_soon_gets_a_warning(layout, counts_first):
    class Anneals(Stack):
        calls = 0

        def training_step(self, batch, batch_idx):
            self.calls += counts_first
            loss = super().training_step((batch[0] / (1 + self.calls), batch[1]), batch_idx)
            self.calls += not counts_first
            return loss

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = layout.fit(Anneals, labelled(1), whole_batch=False)
    warned = any("reads state that a later one changes, among ['calls']" in str(w.message) for w in caught)
    assert warned == (run.trainer.is_global_zero and not counts_first)
