"""Modules that are nested in each other, as in a UNet, are opened until the stages' work is even."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_pp
from lightning_pp.planning.by_weights import plan_by_weights
from lightning_pp.replay.plan import Request
from toy import on_ranks
from training import Module


class Skip(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden):
        return torch.cat([hidden, self.inner(hidden)], 1)


def level(outer, width, depth):
    inner = level(width, 2 * width, depth - 1) if depth else nn.Conv2d(width, width, 3, padding=1)
    down = nn.Sequential(nn.Conv2d(outer, width, 3, 2, 1), nn.PReLU())
    return nn.Sequential(down, Skip(inner), nn.ConvTranspose2d(2 * width, outer, 3, 2, 1, 1))


class UNet(Module):
    def __init__(self, width=4):
        super().__init__()
        self.net = level(1, width, 3)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch), batch)


@pytest.mark.parametrize("stages", [2, 3])
def test_the_work_of_a_nested_unet_is_even(stages):
    with torch.device("meta"):
        model = UNet(32)
    plan = lightning_pp.plan(model, torch.ones(16, 1, 128, 128), stages=stages, micro_batches=8)
    assert max(stage.work_share for stage in plan.stages) < 1.2 / stages


def test_a_plan_by_weights_opens_a_nested_unet():
    memory = plan_by_weights(UNet(), Request(2), is_training=True).forecast.memory
    assert max(memory) < 0.7 * sum(memory)


@on_ranks((2, 1))
def test_a_nested_unet_trains_as_under_the_stock_trainer(layout):
    batches = list(torch.randn(3, 8, 1, 16, 16, generator=torch.Generator().manual_seed(0)))
    record = layout.fit(UNet, batches)
    torch.testing.assert_close(record.module.state_dict(), layout.alone(UNet, batches).module.state_dict())
    assert any(".inner." in name for name in record.gradients[-1])
