"""Steps that change their ways after the first batch. Each must still train as one process does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from training import WIDTH, Stack, assert_as_one_process, labelled, plain_block


class LateAuxiliaryLoss(Stack):
    def training_step(self, batch, batch_idx):
        hidden = [batch[0]]
        for block in self.blocks:
            hidden.append(block(hidden[-1]))
        loss = self.loss(hidden[-1], batch[1])
        return loss + hidden[1].square().mean() if batch_idx >= 2 else loss


class LateWeightPenalty(Stack):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss + 0.1 * sum(parameter.square().sum() for parameter in self.parameters()) if batch_idx == 2 else loss


class GrowingLoop(Stack):
    def training_step(self, batch, batch_idx):
        hidden = batch[0]
        for block in [*self.blocks] * (1 + batch_idx % 3):
            hidden = block(hidden)
        return self.loss(hidden, batch[1])


class SkipsByData(Stack):
    def training_step(self, batch, batch_idx):
        hidden = batch[0]
        for index, block in enumerate(self.blocks):
            if batch[0][0, index] > -0.3:
                hidden = hidden + block(hidden.tanh())
        return self.loss(hidden, batch[1])


class ReturnsEarly(Stack):
    def training_step(self, batch, batch_idx):
        hidden = batch[0]
        for index, block in enumerate(self.blocks):
            hidden = block(hidden)
            if batch[0][0, index] > 0.5:
                return hidden.square().mean()
        return self.loss(hidden, batch[1])


class Penalised(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.penalty, self.switched_on = 0.0, False

    def forward(self, hidden):
        if self.switched_on:
            self.penalty = hidden.square().mean()
        return super().forward(hidden)


class LateAttribute(Stack):
    def __init__(self):
        super().__init__(4, Penalised)

    def training_step(self, batch, batch_idx):
        for block in self.blocks:
            block.switched_on = batch_idx >= 2
        return super().training_step(batch, batch_idx) + sum(block.penalty for block in self.blocks)


class LateBufferWrite(Stack):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        if batch_idx >= 2:
            self.seen += len(batch[0])
        return super().training_step(batch, batch_idx)


class LateLayer(Stack):
    def __init__(self):
        super().__init__()
        self.adapter = plain_block()

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(self.adapter(batch[0]) if batch_idx >= 2 else batch[0]), batch[1])


@pytest.mark.parametrize(
    "module",
    [
        LateAuxiliaryLoss,
        LateWeightPenalty,
        GrowingLoop,
        SkipsByData,
        ReturnsEarly,
        LateAttribute,
        LateBufferWrite,
        LateLayer,
    ],
)
@pytest.mark.parametrize("layout", [{"stages": 2, "chunks": 2}, {"stages": 3, "chunks": 1}], ids=str)
def test_a_path_that_the_first_batch_did_not_take(module, layout):
    assert_as_one_process(module, labelled(5), whole_batch=module is not SkipsByData, **layout)


def test_a_path_that_depends_on_the_first_row_is_the_whole_batchs():
    assert_as_one_process(SkipsByData, labelled(5), micro_batches=None)


def test_a_batch_that_is_run_again_counts_once():
    """Only the third micro-batch of a later batch surprises, when two have been through their backward."""

    class Model(Stack):
        def __init__(self):
            super().__init__(4, lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)))
            self.calls = 0

        def training_step(self, batch, batch_idx):
            self.calls += 1
            early = hidden = self.blocks[0](batch[0])
            for block in self.blocks[1:]:
                hidden = block(hidden)
            loss = self.loss(hidden, batch[1])
            return loss + early[0].mean() if self.calls == 7 else loss

    assert_as_one_process(Model, labelled(3, samples=32), schedule="1f1b", observe=lambda module: module.calls)


class CountsAtTheEnd(Stack):
    """The count first matters in the middle of the second batch."""

    def __init__(self):
        super().__init__()
        self.seen = 0

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0] * (3 if self.seen > 5 else 1)), batch[1])
        self.seen += 1
        return loss


def test_a_counter_that_the_first_layers_read_only_past_a_threshold():
    assert_as_one_process(CountsAtTheEnd, whole_batch=False)
