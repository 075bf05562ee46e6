"""The Trainer of `pytorch_lightning`. Only the ranks import that package, since it takes over the log messages."""

import copy
import importlib

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.testing import assert_close

from lightning_pp import PPAlignStrategy
from lightning_pp.errors import PipelineError
from programs import run_fresh
from toy import on_ranks
from training import CLASSES, WIDTH, labelled, loader, plain_block

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def make_module(pl, has_batch_norm):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            norm = [nn.BatchNorm1d(WIDTH)] * has_batch_norm
            self.blocks = nn.Sequential(plain_block(), *norm, plain_block(), plain_block(), nn.Linear(WIDTH, CLASSES))

        def training_step(self, batch, batch_idx):
            self.log("trained", loss := F.cross_entropy(self.blocks(batch[0]), batch[1]), on_epoch=True)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("validated", F.cross_entropy(self.blocks(batch[0]), batch[1]))

        def predict_step(self, batch):
            return self.blocks(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

    torch.manual_seed(0)
    return Model()


STRATEGIES = {
    "a name": lambda: "pp_align",
    "sharded checkpoints": lambda: PPAlignStrategy(state_dict_type="sharded", schedule="zero_bubble_v"),
    "lockstep": PPAlignStrategy,
    "overlapped windows": lambda: PPAlignStrategy(overlap_accumulation=True),
}


@on_ranks((2, 1))
@pytest.mark.parametrize("case", STRATEGIES)
def test_fitting_resuming_and_predicting_give_the_stock_results(layout, case):
    pl, rank = importlib.import_module("pytorch_lightning"), rank_zero_only.rank

    def run(folder, devices, make_strategy):
        for epochs, path in (1, None), (2, folder / "last.ckpt"):
            flags = {"max_epochs": epochs, "accumulate_grad_batches": 2, "gradient_clip_val": 0.1, **QUIET}
            callbacks = [pl.callbacks.ModelCheckpoint(folder, "last"), pl.callbacks.EarlyStopping("validated")]
            trainer = pl.Trainer(devices=devices, strategy=make_strategy(), callbacks=callbacks, **flags)
            module = make_module(pl, has_batch_norm=case == "lockstep")
            trainer.fit(module, loader(labelled(4)), loader(labelled(2, seed=2)), ckpt_path=path)
        metrics = {name: trainer.callback_metrics[name] for name in ("trained_epoch", "validated")}
        return trainer, (module.state_dict(), metrics, trainer.predict(module, loader(labelled(2, seed=3))))

    trainer, ours = run(layout.folder / "ours", 2, STRATEGIES[case])
    assert_close(ours, run(layout.folder / f"stock-{rank}", 1, lambda: "auto")[1])
    assert isinstance(trainer.strategy, PPAlignStrategy)
    assert type(copy.deepcopy(trainer.strategy)) is PPAlignStrategy


@on_ranks((2, 1))
def test_a_subclass_is_refused(layout):
    class Mine(PPAlignStrategy):
        pass

    with pytest.raises(PipelineError, match=r"such as Mine needs the Trainer of `lightning\.pytorch`"):
        importlib.import_module("pytorch_lightning").Trainer(devices=2, strategy=Mine(), **QUIET)


SCRIPT = f"""
import pytorch_lightning as pl
import torch

import lightning_pp


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in range(2)))
        for weight in self.parameters():
            torch.nn.init.ones_(weight)

    def training_step(self, batch):
        return self.layers(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.25)


if __name__ == "__main__":
    assert "pp_align" in pl.strategies.StrategyRegistry
    model, strategy = Model(), lightning_pp.PPAlignStrategy(start_method="spawn")
    trainer = pl.Trainer(devices=2, strategy=strategy, max_epochs=1, enable_checkpointing=False, **{QUIET})
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(4, 1), 4))
    print([weight.item() for weight in model.parameters()])
"""


@pytest.mark.slow
def test_it_may_be_imported_first_and_may_spawn(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert "[0.75, 0.75]" in run_fresh(tmp_path, "train.py")
