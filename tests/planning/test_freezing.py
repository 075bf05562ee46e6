"""The cuts follow a model that is frozen or unfrozen during a run, and the results stay the stock Trainer's."""

import copy
import functools

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BaseFinetuning, WeightAveraging
from torch import nn

from lightning_pp.planning.freezing import FreezeWatch
from toy import on_ranks
from training import Module, loader, make_trainer, seeded

WIDTH, FROZEN = 256, 9


def batches(count, samples=512):
    return list(torch.randn(count, samples, WIDTH, generator=torch.Generator().manual_seed(0)))


class Tuned(Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(12)))
        self.validated = []

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.blocks(batch), batch)

    def validation_step(self, batch, batch_idx):
        self.log("error", F.mse_loss(self.blocks(batch), batch))

    def on_validation_end(self):
        self.validated.append(self.trainer.callback_metrics["error"].item())

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.5, momentum=0.9)


class Thaws(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.blocks[:FROZEN])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.blocks[:FROZEN], optimizer, lr=0.1)


class Freezes(L.Callback):
    def __init__(self, when):
        self.when = when

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        module.blocks[:FROZEN].requires_grad_(not self.when(trainer.fit_loop.total_batch_idx))


class Held(L.Callback):
    """After each batch, the number of weights that this stage holds."""

    def __init__(self):
        self.counts = []

    def on_train_batch_end(self, trainer, module, *_):
        self.counts.append(sum(type(p) is nn.Parameter for p in module.parameters()))


def run(layout, make_callbacks, make_module=Tuned, flags=None, **options):
    """Train in the layout and under the stock Trainer. Return both modules, and what this stage held."""
    held, modules, data = Held(), [], batches(2 * layout.replicas)
    flags = {"max_epochs": 2, "num_sanity_val_steps": 0, **(flags or {})}
    options = {"stages": layout.stages, "schedule": "1f1b", "micro_batches": 4, **options}
    for is_stock in (False, True):
        own = {**flags, "callbacks": make_callbacks() + [held] * (not is_stock)}
        if is_stock:
            trainer = make_trainer(1, layout.folder, strategy="auto", **own)
            data = [torch.cat(data[at : at + layout.replicas]) for at in range(0, len(data), layout.replicas)]
        else:
            trainer = make_trainer(layout.stages * layout.replicas, layout.folder, options, **own)
        source, sharing = L.LightningDataModule(), None if is_stock else trainer
        source.train_dataloader = functools.partial(loader, data, sharing)
        source.val_dataloader = functools.partial(loader, batches(1, 8))
        modules.append(seeded(make_module))
        trainer.fit(modules[-1], datamodule=source)
    return *modules, held.counts


def assert_as_stock(layout, make_callbacks, *args, moves, **options):
    module, stock, counts = run(layout, make_callbacks, *args, **options)
    torch.testing.assert_close(module.state_dict(), stock.state_dict(), rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(module.validated, stock.validated, rtol=1e-5, atol=1e-6)
    assert [at for at in range(1, len(counts)) if counts[at] != counts[at - 1]] == moves, counts


@pytest.mark.slow
@on_ranks((2, 1))
def test_the_cuts_follow_unfreezing(layout):
    assert_as_stock(layout, lambda: [Thaws()], moves=[2])


@pytest.mark.slow
@on_ranks((2, 2))
def test_a_sharded_optimizers_state_moves_on_every_replica(layout):
    assert_as_stock(layout, lambda: [Thaws()], moves=[2], shard_optimizer=True)


@pytest.mark.slow
@on_ranks((2, 1))
def test_the_cuts_follow_freezing_when_the_window_has_ended(layout):
    flags = {"accumulate_grad_batches": 2, "max_epochs": 3}
    assert_as_stock(layout, lambda: [Freezes(lambda at: at in (3, 4))], flags=flags, moves=[4])


@pytest.mark.slow
@on_ranks((2, 1))
def test_master_weights_move(layout):
    def callbacks():
        return [Freezes(lambda at: at == 2)]

    common = {"flags": {"precision": "bf16-true", "limit_val_batches": 0}, "master_weights": True}
    moved, _, counts = run(layout, callbacks, **common)
    kept, _, _ = run(layout, callbacks, cuts=["blocks.4"], **common)
    assert len(set(counts)) == 2
    torch.testing.assert_close(moved.state_dict(), kept.state_dict(), rtol=0, atol=0)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("rows", torch.zeros(()))

    def forward(self, hidden):
        if self.training and self.weight.requires_grad:
            self.rows += len(hidden)
        return super().forward(hidden)


@on_ranks((2, 1))
@pytest.mark.parametrize("make_callback", [Thaws, lambda: Freezes(lambda at: at >= 2)], ids=["thaws", "freezes"])
def test_buffers_and_averaged_weights_move(layout, make_callback):
    def make():
        module = Tuned()
        module.blocks = nn.Sequential(*(Counting() for _ in range(12)))
        return module

    assert_as_stock(layout, lambda: [make_callback(), WeightAveraging()], make, moves=[2], whole_batch=False)


class KeepsAverage(L.Callback):
    shadows = None

    def on_train_batch_end(self, trainer, module, *_):
        self.shadows = self.shadows or copy.deepcopy(module.blocks)
        with torch.no_grad():
            for shadow, weight in zip(self.shadows.parameters(), module.parameters(), strict=True):
                shadow.lerp_(weight, 0.5)


class SmoothsGradients(L.Callback):
    def __init__(self):
        self.earlier = {}

    def on_before_optimizer_step(self, trainer, module, optimizer):
        for name, weight in module.named_parameters():
            if weight.grad is not None:
                self.earlier[name] = weight.grad.add_(self.earlier.get(name, 0)).clone()


@pytest.mark.slow
@on_ranks((2, 1))
@pytest.mark.parametrize("hook", [KeepsAverage, SmoothsGradients])
def test_the_cuts_stay_if_a_hook_keeps_something_by_stage(layout, hook):
    assert_as_stock(layout, lambda: [Thaws(), hook()], moves=[])


@on_ranks((2, 1))
def test_the_users_cuts_stay(layout):
    assert_as_stock(layout, lambda: [Thaws()], moves=[], cuts=["blocks.7"])


@pytest.mark.parametrize(("period", "looks"), [(1, 1), (20, 4), (300, 3)])
def test_a_model_that_keeps_toggling_is_soon_left_alone(period, looks):
    layer, count = nn.Linear(1, 1), 0
    watch = FreezeWatch(layer)
    watch.note_plan()
    for step in range(1000):
        layer.requires_grad_(step // period % 2 == 0)
        if watch.is_due(closes_window=True):
            watch.note_look()
            count += 1
    assert count == looks
