"""`Trainer(sync_batchnorm=True)` against `nn.BatchNorm` in one process, on each round's samples of all replicas."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_pp import OrderedSyncBatchNorm
from lightning_pp.schedule.generators import GENERATORS
from toy import on_ranks
from training import CLASSES, WIDTH, Module, labelled, seeded

SYNCED = {"sync_batchnorm": True}
MICRO_BATCH = 2


def normed():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH), nn.Tanh())


class Normed(Module):
    """Every loss is a mean over the samples, so that the reference can take a round's samples as one batch."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(normed() for _ in range(4))
        self.head = nn.Linear(WIDTH, CLASSES)

    def run(self, block, hidden):
        return block(hidden)

    def training_step(self, batch, batch_idx):
        hidden = batch[0]
        for block in self.blocks:
            hidden = self.run(block, hidden)
        return F.cross_entropy(self.head(hidden), batch[1])


class Foreground(Normed):
    """A side head that sees only the samples of class 0, and is left out if there are none."""

    def __init__(self):
        super().__init__()
        self.side = normed()

    def side_loss(self, hidden, chosen):
        return self.side(hidden[chosen]).square().sum() / len(hidden) if chosen.any() else 0

    def training_step(self, batch, batch_idx):
        hidden = self.blocks[1](self.blocks[0](batch[0]))
        extra = self.side_loss(hidden, batch[1] == 0)
        return F.cross_entropy(self.head(self.blocks[3](self.blocks[2](hidden))), batch[1]) + extra


class UnusedOnOneReplica(Foreground):
    def side_loss(self, hidden, chosen):
        output = self.side(hidden)
        return output[chosen].square().sum() / len(hidden) if chosen.any() else 0


def reference(make_module, batches, replicas, accumulate=1):
    module = seeded(make_module)
    optimizer, size = module.configure_optimizers(), replicas * accumulate
    for start in range(0, len(batches), size):
        window = batches[start : start + size]
        optimizer.zero_grad()
        for first in range(0, size, replicas):
            pieces = [zip(*(t.split(MICRO_BATCH) for t in batch), strict=True) for batch in window[first:][:replicas]]
            for members in itertools.zip_longest(*pieces):
                inputs, labels = (torch.cat(column) for column in zip(*filter(None, members), strict=True))
                share = len(labels) / sum(len(batch[1]) for batch in window)
                (module.training_step((inputs, labels), 0) * share).backward()
        optimizer.step()
    return module.state_dict()


def assert_as_reference(layout, make_module, batches, plain=None, accumulate=1, flags=SYNCED, **options):
    module = seeded(make_module).double()
    batches = [(inputs.double(), labels) for inputs, labels in batches]
    flags = {**flags, "accumulate_grad_batches": accumulate, "precision": "64-true"}
    layout.fit(module, batches, flags=flags, micro_batches=None, micro_batch_size=MICRO_BATCH, **options)
    expected = reference(lambda: (plain or make_module)().double(), batches, layout.replicas, accumulate)
    assert_close(module.state_dict(), expected, rtol=1e-8, atol=1e-9)
    return module


def with_foreground(*places):
    """Batches of which only the given (batch, micro-batch) pairs hold class 0."""
    batches = [(inputs, labels.clamp(min=1)) for inputs, labels in labelled(8)]
    for batch, index in places:
        batches[batch][1][index * MICRO_BATCH :][:MICRO_BATCH] = 0
    return batches


@on_ranks((2, 2))
@pytest.mark.parametrize("schedule", GENERATORS)
def test_statistics_span_the_replicas_under_every_schedule(layout, schedule):
    module = assert_as_reference(layout, Normed, labelled(6), schedule=schedule)
    assert type(module.blocks[0][1]) is nn.BatchNorm1d


@on_ranks((1, 4), (4, 1))
def test_other_layouts(layout):
    assert_as_reference(layout, Normed, labelled(2 * layout.replicas))


@on_ranks((2, 2))
def test_without_the_flag_the_result_differs(layout):
    with pytest.raises(AssertionError, match="not close"):
        assert_as_reference(layout, Normed, labelled(6), flags={})


@on_ranks((2, 2))
@pytest.mark.parametrize("convert", [OrderedSyncBatchNorm.convert, nn.SyncBatchNorm.convert_sync_batchnorm])
def test_a_module_that_the_user_converted_needs_no_flag(layout, convert):
    assert_as_reference(layout, lambda: convert(Normed()), labelled(6), plain=Normed, flags={})


@on_ranks((2, 2))
def test_a_replica_with_fewer_micro_batches_takes_part_with_no_samples(layout):
    batches = [(inputs[: 8 - 4 * (i % 2)], labels[: 8 - 4 * (i % 2)]) for i, (inputs, labels) in enumerate(labelled(6))]
    assert_as_reference(layout, Normed, batches)


@on_ranks((2, 2), (1, 4))
@pytest.mark.parametrize("make_module", [Foreground, UnusedOnOneReplica])
@pytest.mark.parametrize("bitwise", [False, True])
def test_a_head_that_only_some_replicas_use(layout, make_module, bitwise):
    assert_as_reference(layout, make_module, with_foreground((0, 0), (1, 2), (4, 1), (5, 1)), bitwise=bitwise)


@pytest.mark.slow
@on_ranks((2, 2))
@pytest.mark.parametrize("cut", ["blocks.1", "blocks.2", "blocks.3"])
def test_a_head_that_one_replica_first_calls_in_the_middle_of_a_window(layout, cut):
    assert_as_reference(layout, Foreground, with_foreground((3, 3), (6, 0)), accumulate=2, cuts=[cut])


@on_ranks((2, 2))
@pytest.mark.parametrize("reentrant", [False, True])
def test_statistics_move_once_under_checkpointing(layout, reentrant):
    class Checkpointed(Normed):
        def run(self, block, hidden):
            return checkpoint(block, hidden, use_reentrant=reentrant) if hidden.requires_grad else block(hidden)

    module = assert_as_reference(layout, Checkpointed, labelled(6), plain=Normed)
    assert module.blocks[2][1].num_batches_tracked == 3 * 4


@on_ranks((2, 2))
def test_every_rank_names_two_layers_that_are_swapped(layout):
    class Swapped(Normed):
        def training_step(self, batch, batch_idx):
            first, second = (1, 0) if self.global_rank % 2 else (0, 1)
            hidden = self.blocks[second](self.blocks[first](batch[0]))
            return F.cross_entropy(self.head(self.blocks[3](self.blocks[2](hidden))), batch[1])

    with pytest.raises(Exception, match=r"different orders.*`blocks\.0\.1` after `blocks\.1\.1`"):
        layout.fit(Swapped, labelled(4), flags=SYNCED, cuts=["blocks.2"])


@on_ranks((2, 2))
def test_replicas_that_come_to_a_layer_in_different_chunks_are_refused(layout):
    class Detour(Normed):
        def training_step(self, batch, batch_idx):
            hidden = self.blocks[0](batch[0])
            if self.global_rank % 2:
                hidden = self.blocks[0](self.blocks[2](hidden))
            else:
                hidden = self.blocks[2](self.blocks[0](hidden))
            return F.cross_entropy(self.head(self.blocks[3](self.blocks[1](hidden))), batch[1])

    with pytest.raises(Exception, match=r"`blocks\.0\.1` in different chunks"):
        layout.fit(Detour, labelled(4), flags=SYNCED, cuts=["blocks.2"])


@on_ranks((2, 2))
@pytest.mark.parametrize("place", [1, 3])
@pytest.mark.parametrize("in_backward", [False, True])
def test_every_rank_shows_the_error_of_one_replica(layout, place, in_backward):
    def fail(*_):
        raise ZeroDivisionError("planted")

    class Failing(Normed):
        def run(self, block, hidden):
            hidden = block(hidden)
            if block is self.blocks[place] and self.global_step and self.global_rank % 2:
                hidden.register_hook(fail) if in_backward else fail()
            return hidden

    with pytest.raises(Exception, match="planted"):
        layout.fit(Failing, labelled(4), flags=SYNCED, cuts=["blocks.2"])


@on_ranks((2, 2))
def test_bitwise_holds_across_cuts_for_one_number_of_replicas(layout):
    modules = [seeded(Normed) for _ in range(2)]
    for module, cuts in zip(modules, (["blocks.1"], ["blocks.1", "blocks.3", "head"]), strict=True):
        layout.fit(module, labelled(6), flags=SYNCED, cuts=cuts, bitwise=True)
    assert_close(*(module.state_dict() for module in modules), rtol=0, atol=0)
