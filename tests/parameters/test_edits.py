"""Hooks that change weights while the model is spread out, against the same hooks under a stock Trainer."""

import warnings

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch import nn
from torch.nn.utils import parameters_to_vector, prune, vector_to_parameters
from torch.testing import assert_close

from large import Deep, small_pages
from lightning_pp.errors import PipelineError
from toy import on_ranks
from training import WIDTH, Stack, labelled, loader, seeded

NO_ROOM = {"memory_limit": 17_000, "schedule": "1f1b"}


def assert_as_alone(layout, make, **options):
    with small_pages():
        module = layout.fit(make, labelled(2), **options).module
    expected = layout.alone(make, labelled(2)).module
    assert_close(module.state_dict(), expected.state_dict())
    return module, expected


class Swaps(Stack):
    def on_train_batch_end(self, *_):
        for p, q in zip(self.blocks[0].parameters(), self.blocks[3].parameters(), strict=True):
            p.data, q.data = q.data, p.data


class LoadsOnRankZero(Stack):
    def load(self):
        if self.trainer.is_global_zero:
            self.load_state_dict({name: torch.full(t.shape, 0.1) for name, t in self.state_dict().items()})


class LoadsAtTheStart(LoadsOnRankZero):
    on_train_start = LoadsOnRankZero.load

    def __init__(self):
        super().__init__()
        self.blocks[0].append(nn.BatchNorm1d(WIDTH).eval())


class Flattens(Stack):
    def on_train_batch_end(self, *_):
        vector_to_parameters(0.9 * parameters_to_vector(self.parameters()).detach(), self.parameters())
        for parameter in self.parameters():
            parameter.data.clamp_(-0.2, 0.2)


class MovesNowhere(Stack):
    def on_train_batch_end(self, *_):
        if self.trainer.is_global_zero:
            self.blocks.to(self.device).float()


class DropsItsTeacher(Stack):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(WIDTH, WIDTH).requires_grad_(False)

    def on_train_batch_end(self, *_):
        self.teacher = None


class KeepsAnAverage(Deep):
    def __init__(self):
        super().__init__(at_once=False)

    def on_train_start(self):
        self.average = [parameter.detach().clone() for parameter in self.parameters()]

    def on_train_batch_end(self, *_):
        for average, parameter in zip(self.average, self.parameters(), strict=True):
            average.lerp_(parameter.data, 0.5)

    def on_train_end(self):
        for average, parameter in zip(self.average, self.parameters(), strict=True):
            parameter.data.copy_(average)


class SharesMemory(Deep):
    """As a tied model does after `load_state_dict(assign=True)`."""

    def __init__(self):
        super().__init__()
        self.blocks[14].weight.data = self.blocks[1].weight.data


class ClipsAfterSampling(Stack):
    def on_train_batch_end(self, *_):
        if self.trainer.is_global_zero:
            self(torch.ones(1, WIDTH))
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)


@on_ranks((2, 1))
@pytest.mark.parametrize(
    "make", [Swaps, Flattens, MovesNowhere, DropsItsTeacher, LoadsAtTheStart, KeepsAnAverage, ClipsAfterSampling]
)
def test_a_hook_has_the_effect_that_it_has_in_one_process(layout, make):
    assert_as_alone(layout, make)


@on_ranks((2, 1))
def test_parameters_that_share_memory_go_on_doing_so_in_a_large_model(layout):
    assert_as_alone(layout, SharesMemory, **NO_ROOM)


@on_ranks((2, 1))
def test_a_hook_takes_a_gradient_through_weights_that_are_borrowed_a_few_at_a_time(layout):
    class Explains(Deep):
        def __init__(self):
            super().__init__()
            self.head = nn.Sequential(nn.LayerNorm(WIDTH), self.head)

        def on_train_epoch_end(self):
            x = torch.ones(1, WIDTH, requires_grad=True)
            self.saliency = torch.autograd.grad(self(x).sum(), x)

    module, expected = assert_as_alone(layout, Explains, **NO_ROOM)
    assert_close(module.saliency, expected.saliency)


@on_ranks((1, 1), (2, 1))
def test_the_average_of_a_model_from_init_module(layout):
    def make():
        with layout.trainer(None)[0].init_module():
            return Deep()

    with small_pages():
        module = layout.fit(make, labelled(), flags={"callbacks": [EMAWeightAveraging(decay=0.5)]}).module
    expected = layout.alone(Deep, labelled(), [EMAWeightAveraging(decay=0.5)]).module
    assert_close(module.state_dict(), expected.state_dict())


@on_ranks((2, 1))
def test_a_buffer_that_only_rank_zero_has_confuses_no_fetching(layout):
    class Caches(Stack):
        def on_train_epoch_end(self):
            if self.trainer.is_global_zero:
                self.register_buffer("cache", torch.ones(3), persistent=False)

    callbacks = [EMAWeightAveraging(decay=0.5), ModelCheckpoint(layout.folder, "saved")]
    layout.fit(Caches, labelled(), flags={"callbacks": callbacks, "enable_checkpointing": True})
    expected = layout.alone(Caches, labelled(), [EMAWeightAveraging(decay=0.5)]).module
    assert_close(torch.load(layout.folder / "saved.ckpt")["state_dict"], expected.state_dict())


@on_ranks((2, 1), (2, 2))
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end"])
def test_an_edit_on_rank_zero_alone_is_refused(layout, hook):
    with pytest.raises(PipelineError, match=r"`blocks.0.0.bias` was changed on rank 0, but not on stage 0"):
        layout.fit(
            type("Loads", (LoadsOnRankZero,), {hook: lambda self, *_: self.load()}), labelled(4), schedule="1f1b"
        )


@on_ranks((3, 1))
def test_pruning_in_a_hook_works_after_the_last_batch_and_is_refused_before(layout):
    class Prunes(Stack):
        def on_train_epoch_end(self):
            for block in self.blocks:
                prune.l1_unstructured(block[0], "weight", 0.5)

    assert_as_alone(layout, Prunes)
    with pytest.raises(PipelineError, match=r"`blocks.0.0.weight` has been renamed"):
        layout.fit(Prunes, labelled(1), flags={"max_epochs": 2})


@on_ranks((2, 1))
def test_a_hook_that_comes_before_a_large_models_optimizer_state_is_warned(layout):
    class Looks(Deep):
        def on_train_start(self):
            self.at_start = len(self.trainer.optimizers[0].state)

    def resume(kind):
        with small_pages(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer, _ = layout.trainer(None, {"max_epochs": 2, "limit_val_batches": 0})
            trainer.fit(seeded(lambda: kind(at_once=False)), loader(labelled(1)), ckpt_path=layout.folder / "saved")
        return any("finds no optimizer state" in str(warning.message) for warning in caught)

    layout.fit(Deep, labelled(1)).trainer.save_checkpoint(layout.folder / "saved")
    assert [resume(Deep), resume(Looks)] == [False, True]
