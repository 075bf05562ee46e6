"""Corners of the stock Trainer's behaviour: lazy layers, weight averaging and its errors."""

import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn

from lightning_pp.errors import PipelineError
from toy import on_ranks
from training import WIDTH, Stack, labelled, loader, make_trainer, seeded

DEFAULTS = {"micro_batches": None, "schedule": "auto"}
LAZY = {
    "linear": lambda: nn.Sequential(nn.LazyLinear(WIDTH), nn.Tanh()),
    "batch norm": lambda: nn.Sequential(nn.LazyLinear(WIDTH, bias=False), nn.LazyBatchNorm1d()),
}


class Counting(Stack):
    def __init__(self, block):
        super().__init__(4, block)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, hidden):
        self.calls += 1
        return super().forward(hidden)

    def validation_step(self, batch, batch_idx):
        self.log("checked", self(batch[0]).mean())


@on_ranks((2, 1))
@pytest.mark.parametrize("sanity_steps", [0, 1])
@pytest.mark.parametrize("kind", LAZY)
def test_lazy_layers_train_as_on_one_device(layout, kind, sanity_steps):
    def fit(ranks, **flags):
        module = seeded(lambda: Counting(LAZY[kind]))
        trainer = make_trainer(ranks, layout.folder, DEFAULTS, num_sanity_val_steps=sanity_steps, **flags)
        trainer.fit(module, loader(labelled()), loader(labelled(1)))
        return module.state_dict()

    torch.testing.assert_close(fit(2), fit(1, strategy="auto"), rtol=1e-5, atol=1e-5)


@on_ranks((2, 2))
def test_replicas_start_lazy_layers_alike(layout):
    module = Stack(4, LAZY["linear"])
    torch.manual_seed(layout.replica)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PL_GLOBAL_SEED", raising=False)
        record = layout.fit(module, labelled(4))
    weights = module.blocks[0][0].weight.detach()
    assert all(torch.equal(each, weights) for each in record.trainer.strategy.all_gather(weights))


@on_ranks((2, 1))
def test_a_lazy_layer_that_the_first_batch_misses_is_named(layout):
    module = Stack(4, LAZY["linear"])
    module.spare = nn.LazyLinear(2)
    with pytest.raises(PipelineError, match=r"`spare.weight` gets no shape"):
        layout.fit(module, labelled())


@on_ranks((2, 1))
def test_lazy_layers_resume(layout):
    make, batches = lambda: Stack(4, LAZY["linear"]), labelled()
    expected = layout.fit(make, batches, flags={"max_epochs": 2}).module.state_dict()
    layout.fit(make, batches).trainer.save_checkpoint(path := layout.folder / "lazy.ckpt")
    resumed = layout.fit(make, batches, flags={"max_epochs": 2}, resume=path)
    torch.testing.assert_close(resumed.module.state_dict(), expected)


@on_ranks((2, 1))
def test_a_lazy_layer_behind_a_closure_and_a_bare_lazy_parameter_are_refused(layout):
    module = Stack(4, LAZY["linear"])
    module.forward = lambda hidden: Stack.forward(module, hidden)
    with pytest.raises(PipelineError, match="through a closure"):
        layout.fit(module, labelled())
    (module := Stack()).bare = nn.UninitializedParameter()
    with pytest.raises(PipelineError, match="`bare` outside a lazy layer"):
        layout.fit(module, labelled())


@on_ranks((2, 1))
def test_the_last_epoch_of_weight_averaging_takes_a_named_loss(layout):
    class Named(Stack):
        def training_step(self, batch, batch_idx):
            return {"entropy": super().training_step(batch, batch_idx)}

    def fit(kind, **options):
        flags = {"max_epochs": 2, "callbacks": [StochasticWeightAveraging(0.02, swa_epoch_start=1)]}
        return layout.fit(lambda: kind(4, lambda: nn.BatchNorm1d(WIDTH)), labelled(), None, flags, **options).module

    named, plain = fit(Named, backward_loss="entropy", **DEFAULTS), fit(Stack, **DEFAULTS)
    torch.testing.assert_close(named.state_dict(), plain.state_dict())


@on_ranks((1, 1))
@pytest.mark.parametrize("output", [5.0, {"other": torch.ones(())}])
def test_a_step_with_no_loss_raises_what_the_stock_trainer_raises(layout, output):
    module = Stack()
    module.training_step = lambda batch, batch_idx: output
    with pytest.raises(MisconfigurationException):
        layout.fit(module, labelled())


@on_ranks((1, 1), (2, 1))
def test_an_uncalled_closure_raises_the_stock_trainers_error_and_ours(layout):
    class Forgetful(Stack):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            pass

    with pytest.raises(MisconfigurationException, match="closure hasn't been executed") as caught:
        layout.fit(Forgetful, labelled())
    assert isinstance(caught.value, PipelineError)


@on_ranks((2, 1))
def test_storage_options_reach_the_checkpoint_plugin(layout):
    class Plugin(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            self.given = path, storage_options

    trainer = layout.fit(Stack, labelled(1), flags={"plugins": [plugin := Plugin()]}).trainer
    trainer.save_checkpoint("there.ckpt", storage_options="mine")
    assert vars(plugin).get("given") == (("there.ckpt", "mine") if trainer.is_global_zero else None)
