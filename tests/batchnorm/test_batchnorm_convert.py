"""What `convert` keeps, and what it refuses."""

import copy
import pickle
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from batchnorm.test_batchnorm_graphs import TWO, join
from batchnorm.test_batchnorm_layer import compare, own_rows
from lightning_pp.batchnorm import OrderedSyncBatchNorm
from lightning_pp.batchnorm.errors import BatchNormError
from toy import on_ranks

convert = OrderedSyncBatchNorm.convert


class NormAct(nn.BatchNorm1d):
    """Spells out torch's forward and adds an activation, as timm's layers do."""

    def __init__(self, width):
        super().__init__(width, momentum=None)
        self.act = nn.PReLU()

    def forward(self, x):
        share = 0.0
        if self.training:
            self.num_batches_tracked.add_(1)
            share = 1 / float(self.num_batches_tracked)
        statistics = self.running_mean, self.running_var
        return self.act(F.batch_norm(x, *statistics, self.weight, self.bias, self.training, share, self.eps))


class CallsSuper(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


class OwnStart(nn.BatchNorm1d):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.constant_(self.weight, 0.5)


class Frozen(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


class ByHand(nn.BatchNorm1d):
    def forward(self, x):
        return (x - x.mean(0)) / x.std(0)


class Conditional(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, 2 * self.weight, self.bias, True)


class SyncAct(nn.SyncBatchNorm):
    pass


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_everything_but_the_class_stays():
    shared = nn.BatchNorm1d(3)
    model = nn.Sequential(shared, nn.BatchNorm2d(3).eval(), nn.BatchNorm3d(3), nn.SyncBatchNorm(3), shared)
    model[2].weight.requires_grad_(False)
    before = model.state_dict(keep_vars=True)
    assert convert(model) is model
    assert {type(layer) for layer in model} == {OrderedSyncBatchNorm}
    assert model[0] is model[4]
    assert [layer.training for layer in model] == [True, False, True, True, True]
    assert [layer.weight.requires_grad for layer in model] == [True, True, False, True, True]
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)


def test_other_norms_are_left_alone():
    model = convert(nn.Sequential(nn.InstanceNorm1d(3), nn.GroupNorm(1, 3)))
    assert [type(layer) for layer in model] == [nn.InstanceNorm1d, nn.GroupNorm]


@on_ranks(TWO)
@pytest.mark.parametrize("cls", [nn.BatchNorm1d, NormAct, CallsSuper, OwnStart, Frozen])
def test_subclasses_keep_what_they_add_through_copies_and_pickles(layout, cls):
    rows = own_rows(2)
    torch.manual_seed(0)
    reference = nn.Sequential(cls(3))
    model = convert(convert(Checkpointed(cls(3))))
    for duplicate in copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)):
        compare(model, reference, torch.randn(6, 3), rows)
        model = duplicate(model)
    assert isinstance(model[0], OrderedSyncBatchNorm)
    assert cls is nn.BatchNorm1d or isinstance(model[0], cls)
    for training in True, False:
        compare(model.train(training), reference.train(training), torch.randn(6, 3), rows)


@pytest.mark.parametrize("cls", [NormAct, CallsSuper, OwnStart])
def test_subclasses_in_one_process(cls):
    compare(convert(Checkpointed(cls(3))), nn.Sequential(cls(3)), torch.randn(6, 3), slice(None))


@pytest.mark.parametrize("cls", [ByHand, Conditional])
def test_a_subclass_with_other_arithmetic_is_refused_by_name(cls):
    with pytest.raises(BatchNormError, match=f"{cls.__name__} calls .* cannot be synchronised"):
        convert(cls(3))(torch.randn(4, 3))


def wrapped():
    layer = nn.BatchNorm1d(3)
    layer.forward = layer.forward
    return layer


@pytest.mark.parametrize(
    ("make", "message"),
    [(lambda: SyncAct(3), "is a SyncAct"), (nn.LazyBatchNorm1d, "is a LazyBatchNorm1d"), (wrapped, "has had its")],
)
def test_a_refusal_names_the_layer_and_changes_nothing(make, message):
    model = nn.Sequential(nn.BatchNorm1d(3), make())
    with pytest.raises(BatchNormError, match=f"`1` {message}"):
        convert(model)
    assert type(model[0]) is nn.BatchNorm1d


@dataclass(frozen=True)
class Box:
    content: torch.Tensor


class Pair(NamedTuple):
    name: str
    content: torch.Tensor


class Packs(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.aside = nn.BatchNorm1d(3), nn.BatchNorm1d(3)

    def forward(self, x, pack, uses_aside):
        used, aside = self.used(x), self.aside(x.exp())
        return pack(used + aside if uses_aside else used)


@on_ranks(TWO)
def test_results_are_tied_inside_containers(layout):
    rank, rows = join(), own_rows(2)
    torch.manual_seed(0)
    x, gradient = torch.randn(2, 6, 3, dtype=torch.float64)
    reference, whole = Packs().double(), x.clone().requires_grad_()
    reference(whole, lambda y: y, True).backward(gradient)
    (reference.aside(whole.exp())[:2] * -gradient[:2]).sum().backward()  # which rank 0 leaves out
    for pack, unpack in [
        (Box, lambda box: box.content),
        (lambda y: Pair("y", y), lambda pair: pair.content),
        (lambda y: {"y": [(y, None)], "count": torch.tensor(1)}, lambda result: result["y"][0][0]),
    ]:
        own = x[rows].clone().requires_grad_()
        unpack(convert(Packs().double())(own, pack, rank == 1)).backward(gradient[rows])
        assert_close(own.grad, whole.grad[rows])
