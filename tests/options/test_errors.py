"""Bad input gets one clear error on every rank."""

import itertools
import os
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

from launching import errors_of, launch
from lightning_pp import PPAlignStrategy
from training import WIDTH, Stack, assert_same, labelled, loader, make_trainer, one_process, pipelined, seeded


def assert_refused(pattern, make_module=Stack, ranks=2, make_loader=lambda: loader(labelled()), **options):
    def work(folder):
        make_trainer(ranks, folder, options).fit(seeded(make_module), make_loader())

    messages = errors_of(ranks, work)
    assert len(set(messages)) == 1, messages
    assert re.search(pattern, messages[0], re.DOTALL), messages[0]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"schedule": "interleave"}, "Did you mean 'interleaved'.*'gpipe'"),
        ({"schedule": "1f1b", "chunks": 2}, "use 'interleaved'"),
        ({"stages": 0}, "`stages` must be a whole number"),
        ({"micro_batches": 2.5}, "`micro_batches` must be a whole number"),
        ({"micro_batches": 2, "micro_batch_size": 2}, "not both"),
        ({"cuts": "blocks.1"}, "must be a list"),
        ({"split_batch": 4}, "must be a function"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, pattern):
    with pytest.raises(ValueError, match=pattern):
        PPAlignStrategy(**options)


def test_a_misspelt_option_does_not_vanish():
    with pytest.raises(TypeError, match="microbatches"):
        PPAlignStrategy(microbatches=4)


def test_a_world_that_the_stages_do_not_divide():
    assert_refused("`stages=2` does not divide the 3 ranks.*one of 1, 3", ranks=3, stages=2)


@pytest.mark.parametrize(
    ("cuts", "pattern"),
    [
        (["block.2"], "'block.2' is not the path of a submodule. Did you mean 'blocks.2'"),
        (["blocks.1", "blocks.2"], "makes 3 chunks.*Give 3 cuts"),
        (["blocks.1", "blocks.1.0", "head"], "are the same place"),
    ],
)
def test_bad_cuts(cuts, pattern):
    assert_refused(pattern, cuts=cuts)


@pytest.mark.parametrize("good_batches", [0, 2])
def test_a_batch_that_cannot_be_split(good_batches):
    batches = [*labelled(good_batches), (*labelled()[0], torch.ones(5))]
    assert_refused(r"batch\[2\] has length 5.*split_batch", make_loader=lambda: loader(batches), whole_batch=False)


def test_a_sampler_that_was_built_for_the_world():
    def make_loader():
        return DataLoader(labelled(4), batch_size=None, sampler=DistributedSampler(labelled(4), num_replicas=2, rank=0))

    assert_refused("among 2 ranks.*distributed_sampler_kwargs", make_loader=make_loader)


class Swallows(Stack):
    def training_step(self, batch, batch_idx):
        try:
            return super().training_step(batch, batch_idx)
        except:  # noqa: E722
            return None


class TakesAGradient(Stack):
    def training_step(self, batch, batch_idx):
        inputs = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad((self(inputs) + inputs[:, :3]).sum(), inputs, create_graph=True)
        return slope.square().mean()


class Unrepeatable(Stack):
    ticks = itertools.count(1)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0] / next(self.ticks)), batch[1])


class DependsOnTheProcess(Stack):
    def training_step(self, batch, batch_idx):
        hidden = self.blocks[0](batch[0])
        return F.cross_entropy(self(hidden * (1 + int(os.environ["RANK"]))), batch[1])


class HookOnASharedValue(Stack):
    """The hook clips the sum of two gradients, of which the chunk that registers it sees one."""

    def training_step(self, batch, batch_idx):
        first = self.blocks[0](batch[0])
        hidden = self.blocks[2](self.blocks[1](first))
        first.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
        return self.loss(self.blocks[3](hidden) + first, batch[1])


class StateOutsideTheModule(Stack):
    """Each pass of the cut step adds its own entry, where the uncut step adds one."""

    class Registry:
        entries = 0

    def training_step(self, batch, batch_idx):
        self.Registry.entries += 1
        logits = self(batch[0])
        factor, self.Registry.entries = self.Registry.entries, 0
        return factor * F.cross_entropy(logits, batch[1])


class TalksToTheWorld(Stack):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        torch.distributed.all_reduce(loss.detach().clone())
        return loss


class Checkpointed(Stack):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(checkpoint(self, batch[0], use_reentrant=False), batch[1])


UNCUTTABLE = {
    Swallows: "caught the signal.*except Exception",
    TakesAGradient: r"test_errors.py:\d+ takes a gradient through layers of several chunks",
    HookOnASharedValue: r"test_errors.py:\d+ puts a hook on a tensor of an earlier chunk.*as soon as",
    StateOutsideTheModule: "differs from the uncut step, first in .*cuts=",
    TalksToTheWorld: r"test_errors.py:\d+ calls torch.distributed.*self.all_gather",
}


@pytest.mark.parametrize("module", [*UNCUTTABLE, Unrepeatable], ids=lambda module: module.__name__)
def test_bitwise_refuses_a_step_that_cannot_be_cut(module):
    pattern = UNCUTTABLE.get(module, "Two runs of the step on one micro-batch differ")
    assert_refused(pattern, module, cuts=["blocks.2"], bitwise=True, micro_batches=4)


@pytest.mark.parametrize("module", UNCUTTABLE, ids=lambda module: module.__name__)
def test_by_default_such_a_step_runs_in_lockstep(module):
    reference = Stack if module in (TalksToTheWorld, StateOutsideTheModule) else module
    expected = one_process(reference, labelled(), micro_batches=1)
    assert_same(pipelined(module, labelled(), cuts=["blocks.2"], micro_batches=None), expected)


@pytest.mark.parametrize(
    ("module", "pattern"),
    [
        (Unrepeatable, "gone different ways"),
        (DependsOnTheProcess, "gone different ways.*the process or the time"),
        (Checkpointed, "'blocks.2' divides a checkpointed region"),
    ],
)
def test_a_step_that_cannot_be_run_correctly(module, pattern):
    assert_refused(pattern, module, cuts=["blocks.2"])


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_an_exception_reaches_every_rank_and_no_weight_is_lost(stage, where):
    class Faulty(nn.Linear):
        armed = False

        def forward(self, hidden):
            result = super().forward(hidden)
            if self.armed and where == "forward":
                raise ZeroDivisionError("planted")
            if self.armed:
                result.register_hook(lambda gradient: 1 / 0)
            return result

    class Model(Stack):
        def __init__(self):
            super().__init__(3, lambda: Faulty(WIDTH, WIDTH))

        def on_train_batch_start(self, batch, batch_idx):
            self.blocks[stage].armed = batch_idx == 2

    def work(folder):
        module, options = seeded(Model), {"cuts": ["blocks.1", "blocks.2"], "micro_batches": 4}
        options["whole_batch"] = where == "forward"  # or the split check would meet the hook first
        with pytest.raises((ZeroDivisionError, RuntimeError)) as caught:
            make_trainer(3, folder, options).fit(module, loader(labelled()))
        return repr(caught.value), caught.value.__notes__, module.state_dict()

    for error, notes, weights in launch(3, work):
        assert "ZeroDivisionError" in error
        # A forward that fails on a micro-batch is tried on the whole batch, where every stage runs the layer's Python.
        place = f"rank {2 - stage}, stage {stage}, in the backward of chunk {stage}, micro-batch 0"
        (note,) = notes
        assert re.fullmatch(rf"This happened on {place if where == 'backward' else '.*, in `training_step`'}\.", note)
        torch.testing.assert_close(weights, one_process(Model, labelled()[:2]).weights)
