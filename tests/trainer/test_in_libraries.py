"""What libraries do with a strategy object that they are given."""

import copy
import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import rank_zero_only
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler

from lightning_pp import PPAlignStrategy
from toy import on_ranks
from training import Stack, labelled, loader, make_trainer, seeded


class Counting(PPAlignStrategy):
    def __init__(self, count):
        super().__init__(micro_batches=count)
        self.count = count


def test_a_new_strategy_pickles_with_its_arguments_and_a_subclass_with_its_attributes():
    strategy = Counting(3)
    strategy.backward_loss = "other"
    twin = pickle.loads(pickle.dumps(strategy))
    assert (type(twin), twin.count, twin.backward_loss, twin._options) == (Counting, 3, "other", strategy._options)


@pytest.mark.slow
@on_ranks((2, 1))
def test_a_strategy_in_the_hyperparameters_is_saved_and_trains_again(layout):
    strategy = PPAlignStrategy(cuts=["blocks.1"], precision_plugin=MixedPrecision("bf16-mixed", "cpu"))
    module, rank = seeded(Stack), rank_zero_only.rank
    module.hparams["strategy"] = strategy
    trainer = make_trainer(2, layout.folder, strategy=strategy, enable_checkpointing=True)
    trainer.fit(module, loader(labelled()))
    torch.save(module, path := layout.folder / f"module-{rank}")
    saved = torch.load(path, weights_only=False)
    assert_close(saved.state_dict(), module.state_dict())
    checkpoint = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=False)
    for kept in saved.hparams["strategy"], checkpoint["hyper_parameters"]["strategy"], copy.deepcopy(strategy):
        assert kept.lightning_module is None
        make_trainer(2, layout.folder, strategy=kept).fit(again := seeded(Stack), loader(labelled()))
        assert_close(again.state_dict(), module.state_dict(), rtol=0, atol=0)


class Derived(DistributedSampler):
    def __init__(self, dataset):
        super().__init__(dataset, shuffle=False)
        self.length = len(dataset) // self.num_replicas

    def __len__(self):
        return self.length


SAMPLERS = {
    "defaults": lambda data: DistributedSampler(data, shuffle=False),
    "stated": lambda data: DistributedSampler(data, torch.distributed.get_world_size(), rank_zero_only.rank, False),
    "a subclass": Derived,
}


@on_ranks((2, 1), (2, 2))
@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_sampler_that_is_built_as_for_ddp_divides_the_data_among_the_replicas(layout, kind):
    batches, stock = labelled(4), DistributedSampler.__init__

    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(batches, None, sampler=SAMPLERS[kind](batches))

    layout.trainer(module := seeded(Stack))[0].fit(module, Data())
    expected = layout.alone(Stack, batches, accumulate_grad_batches=layout.replicas).module
    assert_close(module.state_dict(), expected.state_dict())
    assert DistributedSampler.__init__ is stock


@on_ranks((2, 1))
def test_a_module_may_switch_off_its_validation_step(layout):
    module = seeded(Stack)
    module.validation_step = None
    assert_close(
        layout.fit(module, labelled()).module.state_dict(), layout.alone(Stack, labelled()).module.state_dict()
    )


@on_ranks((2, 1))
@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_a_module_may_have_no_optimizer(layout, kind):
    class Unoptimized(Stack):
        def training_step(self, batch, batch_idx):
            self.log("value", loss := super().training_step(batch, batch_idx))
            return loss

        def configure_optimizers(self):
            return None

    saving = {"flags": {"enable_checkpointing": True}, "state_dict_type": kind}
    path = layout.fit(Unoptimized, labelled(), **saving).trainer.checkpoint_callback.best_model_path
    resumed = layout.fit(Unoptimized, labelled(), flags={"max_epochs": 2}, resume=path)
    assert resumed.metrics["value"] == pytest.approx(layout.alone(Unoptimized, labelled()).metrics["value"])
