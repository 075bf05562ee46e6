"""Manual optimization against the stock Trainer: on one device, and under "ddp" where there are replicas."""

import functools

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from launching import launch
from toy import on_ranks
from training import WIDTH, Stack, labelled, loader, make_trainer, plain_block, seeded
from whole_steps import assert_as_stock, both, run


def normed_block():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH), nn.Tanh())


class GAN(L.LightningModule):
    def __init__(self, block=plain_block, clips=True):
        super().__init__()
        self.automatic_optimization, self.clips = False, clips
        self.generator = nn.Sequential(*(block() for _ in range(3)))
        self.critic = nn.Sequential(*(block() for _ in range(3)), nn.Linear(WIDTH, 1))

    def training_step(self, batch, batch_idx):
        real, (for_generator, for_critic) = batch[0], self.optimizers()
        self.toggle_optimizer(for_generator)
        fake = self.generator(torch.randn_like(real))
        fooling = F.softplus(-self.critic(fake)).mean()
        self.update(for_generator, fooling)
        self.untoggle_optimizer(for_generator)
        with self.toggled_optimizer(for_critic):
            judging = F.softplus(self.critic(fake.detach())).mean() + F.softplus(-self.critic(real)).mean()
            self.update(for_critic, judging)
        self.lr_schedulers().step()
        self.log_dict({"fooling": fooling, "judging": judging}, sync_dist=True)
        return {"loss": fooling + judging}

    def update(self, optimizer, loss):
        self.manual_backward(loss)
        if self.clips:
            self.clip_gradients(optimizer, 0.05, "norm")
        optimizer.step()
        optimizer.zero_grad()

    def configure_optimizers(self):
        first = torch.optim.SGD(self.generator.parameters(), lr=0.2, momentum=0.9)
        second = torch.optim.Adam(self.critic.parameters(), lr=0.02, eps=1e-3)
        return [first, second], [torch.optim.lr_scheduler.ExponentialLR(first, 0.8)]


class Manual(Stack):
    """It steps every second batch, with a weight that the first and the last stage share."""

    def __init__(self, make_optimizer=functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)):  # noqa: B008
        super().__init__()
        self.automatic_optimization, self.make_optimizer = False, make_optimizer
        self.blocks[3][0].weight = self.blocks[0][0].weight

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        with optimizer.toggle_model(sync_grad=bool(batch_idx % 2)):
            loss = super().training_step(batch, batch_idx)
            self.manual_backward(loss)
        if batch_idx % 2:
            self.log("norm", nn.utils.clip_grad_norm_(self.parameters(), 0.1), sync_dist=True)
            optimizer.step()
            optimizer.zero_grad()
        return {"loss": loss}

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class SharpnessAware(Manual):
    def training_step(self, batch, batch_idx):
        optimizer, weights = self.optimizers(), list(self.parameters())
        self.manual_backward(loss := Stack.training_step(self, batch, batch_idx))
        norm = torch.stack([weight.grad.norm() for weight in weights]).norm()
        shifts = [0.05 * weight.grad / norm for weight in weights]
        for weight, shift in zip(weights, shifts, strict=True):
            weight.data.add_(shift)
        optimizer.zero_grad()
        self.manual_backward(Stack.training_step(self, batch, batch_idx))
        for weight, shift in zip(weights, shifts, strict=True):
            weight.data = weight.data - shift
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        return {"loss": loss}


class WithClosure(Manual):
    def __init__(self):
        super().__init__(functools.partial(torch.optim.LBFGS, lr=0.1, max_iter=2))

    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := Stack.training_step(self, batch, batch_idx))
            return loss

        return {"loss": self.optimizers().step(closure)}


MODULES = {
    "gan": GAN,
    "gan with batch norm": lambda: GAN(normed_block),
    "accumulation": Manual,
    "foreach": lambda: Manual(functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, foreach=True)),
    "fused": lambda: Manual(functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, fused=True)),
    "factored": lambda: Manual(functools.partial(torch.optim.Adafactor, lr=0.01)),
    "sharpness-aware": SharpnessAware,
    "closure": WithClosure,
}


@on_ranks((2, 1), (3, 1), in_turn=True)
@pytest.mark.parametrize("name", MODULES)
def test_as_on_one_device(layout, name):
    ours, stock = both(layout, MODULES[name], labelled(6))
    assert_as_stock(ours, stock)
    torch.testing.assert_close(ours.module.state_dict(), stock.module.state_dict())


@on_ranks((2, 1))
def test_bf16_mixed(layout):
    assert_as_stock(*both(layout, GAN, labelled(4), {"precision": "bf16-mixed"}))


@on_ranks((2, 1))
def test_a_loss_scaler_skips_the_same_steps(layout):
    def trained(**how):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21)
        flags = {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}
        return run(layout.folder, lambda: GAN(clips=False), labelled(6), flags=flags, **how), scaler.get_scale()

    (ours, our_scale), (stock, stock_scale) = trained(ranks=layout.stages), trained(strategy="auto")
    assert_as_stock(ours, stock)
    assert our_scale == stock_scale < 2**21


@pytest.mark.slow
def test_replicas_are_as_under_ddp():
    def runs(ranks, **how):
        def work(folder):
            found = [run(folder, kind, labelled(8), ranks, **how) for kind in (GAN, Manual, SharpnessAware)]
            return [each._replace(module=None) for each in found]

        return launch(ranks, work)

    ours, stock = runs(4, stages=2), runs(2, strategy="ddp_find_unused_parameters_true")
    for rank, own in enumerate(ours):
        for pair in zip(own, stock[rank % 2], strict=True):
            assert_as_stock(*pair)


@on_ranks((2, 1))
def test_a_checkpoint_has_every_optimizers_state_and_resumes(layout):
    def fit(ranks, epochs, resume=None, **flags):
        module, trainer = seeded(Manual), make_trainer(ranks, layout.folder, max_epochs=epochs, **flags)
        trainer.fit(module, loader(labelled(4)), ckpt_path=resume)
        return trainer

    fit(2, 1).save_checkpoint(path := layout.folder / "first.ckpt")
    ours = fit(2, 2, path).lightning_module
    stock = fit(1, 2, strategy="auto").lightning_module
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
