"""By itself, under DistributedDataParallel and under Lightning's "ddp"."""

import copy

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader

from batchnorm.test_batchnorm_graphs import CASES, TWO, WIDTH, Graph, Region, check_step, draw, join, pair, twins
from batchnorm.test_batchnorm_layer import compare, own_rows
from lightning_pp.batchnorm import OrderedSyncBatchNorm
from lightning_pp.batchnorm.errors import BatchNormError
from toy import on_ranks

STEPS = 3
convert = OrderedSyncBatchNorm.convert


def train(model, loss_of_step):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of_step(step).backward()
        optimizer.step()


def trained_in_one_process(reference):
    train(reference, lambda step: sum(reference.together(draw(step))) / 2)
    return reference.state_dict()


@on_ranks(TWO)
@pytest.mark.parametrize(
    ("case", "find_unused"),
    [(case, find) for case in CASES for find in (False, True) if find or case != "without autograd on one rank"],
)
def test_plain_ddp(layout, case, find_unused):
    model, reference = pair(CASES[case])
    if not find_unused and "skip" in case:  # DDP needs the option for what is skipped beside the norm
        model.mixers.requires_grad_(False)
        reference.mixers.requires_grad_(False)
    # A bucket for each parameter, so that DDP's all-reduces fall between batch norm's rounds.
    ddp = DistributedDataParallel(model, find_unused_parameters=find_unused, bucket_cap_mb=1e-6)
    train(model, lambda step: ddp(twins(draw(step))))
    assert_close(model.state_dict(), trained_in_one_process(reference))


@on_ranks(TWO)
@pytest.mark.parametrize("reentrant", [False, True])
def test_plain_ddp_with_recomputation(layout, reentrant):
    model, reference = pair([Region(reentrant, [node]) for node in CASES["unused on one rank"]])
    ddp = DistributedDataParallel(model, bucket_cap_mb=1e-6)
    train(model, lambda step: ddp(twins(draw(step))))
    assert_close(model.state_dict(), trained_in_one_process(reference))


@on_ranks(TWO)
@pytest.mark.parametrize("option", ["static_graph", "gradient_as_bucket_view"])
def test_other_options_of_ddp(layout, option):
    model, reference = pair(CASES["unused on one rank"])
    ddp = DistributedDataParallel(model, **{option: True})
    train(model, lambda step: ddp(twins(draw(step))))
    assert_close(model.state_dict(), trained_in_one_process(reference))


class Automatic(L.LightningModule):
    def __init__(self, parts):
        super().__init__()
        self.graph = Graph(parts)

    def training_step(self, batch, batch_idx):
        return {"loss": self.graph(twins(draw(batch_idx)))}

    def validation_step(self, batch, batch_idx):
        if self.global_rank == 0:
            self.graph(twins(draw()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Manual(Automatic):
    def __init__(self, parts):
        super().__init__(parts)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx)["loss"])
        self.optimizers().step()


def fit(module, find_unused):
    trainer = L.Trainer(
        strategy=DDPStrategy(find_unused_parameters=find_unused),
        accelerator="cpu",
        devices=2,
        max_epochs=1,
        precision="64-true",
        use_distributed_sampler=False,
        barebones=True,
    )
    trainer.fit(module, DataLoader(range(STEPS)), DataLoader(range(1)))


@on_ranks(TWO)
@pytest.mark.parametrize(
    ("cls", "converted", "case", "find_unused"),
    [
        (Automatic, "", "unused on one rank", False),
        (Automatic, "", "head skipped", True),
        (Automatic, "graph", "unused on one rank", False),
        (Manual, "graph", "head skipped", True),
    ],
)
def test_lightning_ddp(layout, cls, converted, case, find_unused):
    join()
    module = cls(CASES[case])
    convert(module.get_submodule(converted))
    fit(module, find_unused)
    assert_close(module.graph.state_dict(), trained_in_one_process(Graph(CASES[case])))


@on_ranks(TWO)
def test_a_converted_part_that_a_rank_may_leave_out_is_refused(layout):
    model, _ = pair(CASES["plain"])
    ddp = DistributedDataParallel(nn.Sequential(nn.Linear(WIDTH, WIDTH).double(), model), find_unused_parameters=True)
    with pytest.raises(BatchNormError, match="Pass the whole Sequential"):
        ddp(twins(draw()))


@on_ranks(TWO)
def test_converted_parts_in_a_row(layout):
    rows = own_rows(2)
    torch.manual_seed(0)
    reference = nn.Sequential(nn.BatchNorm1d(3), nn.Tanh(), nn.BatchNorm1d(3)).double()
    model = nn.Sequential(*map(convert, copy.deepcopy(reference)))
    compare(model, reference, torch.randn(6, 3, dtype=torch.float64), rows)


@on_ranks(TWO)
def test_a_given_group_is_used_unless_it_is_ddps(layout):
    rows, group = own_rows(2), dist.new_group()
    torch.manual_seed(0)
    layer = convert(nn.SyncBatchNorm(3, process_group=group))
    compare(layer, nn.BatchNorm1d(3), torch.randn(6, 3), rows)
    with pytest.raises(BatchNormError, match="same `process_group`"):
        DistributedDataParallel(layer, process_group=group)(torch.randn(2, 3))
    with pytest.raises(BatchNormError, match="different `process_group`s"):
        convert(nn.Sequential(layer, nn.BatchNorm1d(3)))(torch.randn(2, 3))


@on_ranks(TWO)
def test_a_compiled_model(layout):
    model, reference = pair(CASES["unused on one rank"])
    model.compile(backend="eager")
    check_step(model, reference)
