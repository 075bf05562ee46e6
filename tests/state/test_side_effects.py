"""What a step does to its module happens once, and shows on every stage, though each pass repeats its first lines."""

import collections

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from training import WIDTH, Stack, assert_as_one_process


class Meter:
    def __init__(self):
        self.total = 0.0


class Keeps(Stack):
    def __init__(self):
        super().__init__()
        self.before = self.after = 0
        self.early, self.by_name, self.meter = [], collections.defaultdict(list), Meter()
        self.register_buffer("samples", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.before += 1
        self.samples += len(batch[0])
        self.meter.total += float(batch[0].sum())
        hidden = self.blocks[0](batch[0] / self.before)
        self.early.append(hidden.detach())
        for block in self.blocks[1:]:
            hidden = block(hidden)
        loss = self.loss(hidden, batch[1])
        self.by_name["loss"].append(loss.item())
        self.after += 1
        return loss

    def observe(self):
        return self.before, self.after, self.early, dict(self.by_name), self.meter.total


class HooksIntoAList(Stack):
    """The list is emptied at the end, which the early chunks never reach."""

    def __init__(self):
        super().__init__()
        self.features = []
        for block in self.blocks:
            block[0].register_forward_hook(lambda layer, inputs, output: self.features.append(output))

    def training_step(self, batch, batch_idx):
        hidden = batch[0]
        for block in self.blocks:
            hidden = block(hidden) + 0.1 * self.features[0]
        loss = self.loss(hidden, batch[1]) + sum(feature.square().mean() for feature in self.features)
        self.features.clear()
        return loss

    def observe(self):
        return len(self.features)


class SwitchesMode(Stack):
    """A cut falls between `eval()` and `train()`."""

    def __init__(self):
        super().__init__(4, lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), Shifts()))

    def training_step(self, batch, batch_idx):
        student = self(batch[0])
        self.eval()
        teacher = self(batch[0]).detach()
        self.train()
        return F.cross_entropy(student, batch[1]) + F.mse_loss(student, teacher)

    def observe(self):
        return [module.training for module in self.modules()]


class Shifts(nn.Module):
    def forward(self, hidden):
        return hidden + self.training


class Normalises(Stack):
    """A buffer that is written before the first cut and read after the last, and a parameter that is clamped."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.scale = nn.Parameter(torch.tensor(1.5))

    def training_step(self, batch, batch_idx):
        self.mean.data.mul_(0.5).add_(batch[0].mean(0))
        self.scale.data.clamp_(max=1.0)
        return F.cross_entropy(self(batch[0] - self.mean) * self.scale + self.mean[:3], batch[1])

    def observe(self):
        return self.mean


class MixesUp(Stack):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def training_step(self, batch, batch_idx):
        share = self.generator.beta(1, 1)
        logits = self(share * batch[0] + (1 - share) * batch[0].flip(0))
        return share * F.cross_entropy(logits, batch[1]) + (1 - share) * F.cross_entropy(logits, batch[1].flip(0))

    def observe(self):
        return self.generator.random()


class EditsItsBatch(Stack):
    def training_step(self, batch, batch_idx):
        batch[0].mul_(0.5)
        return F.cross_entropy(self(batch[0]) + batch[0][:, :3], batch[1])

    def observe(self):
        return None


@pytest.mark.parametrize("module", [Keeps, HooksIntoAList, SwitchesMode, Normalises, MixesUp, EditsItsBatch])
@pytest.mark.parametrize("layout", [{"stages": 2, "chunks": 2}, {"stages": 3, "chunks": 1}], ids=str)
def test_side_effects_are_those_of_one_process(module, layout):
    assert_as_one_process(module, observe=module.observe, whole_batch=False, **layout)


@pytest.mark.parametrize("module", [Keeps, HooksIntoAList, SwitchesMode, Normalises, EditsItsBatch])
def test_by_default_they_are_those_of_whole_batches(module):
    assert_as_one_process(module, observe=module.observe, micro_batches=None)
