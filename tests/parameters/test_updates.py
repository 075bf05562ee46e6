"""The sharded optimizer and master weights."""

import functools

import lightning as L
import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_pp.errors import PipelineError
from llamas import assert_same_weights, fit, state_elements
from toy import on_ranks
from training import WIDTH, Stack, labelled


class Signed(torch.optim.SGD):
    """An optimizer of the user's own, which calls its parent's step."""

    def step(self, closure=None):
        loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                parameter.grad.tanh_()
        super().step()
        return loss


class Normalised(torch.optim.SGD):
    def step(self, closure=None):
        loss = closure() if closure else None
        for parameter in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            parameter.grad.div_(parameter.grad.norm())
        super().step()
        return loss


class Adapting(torch.optim.SGD):
    """As in Prodigy, a total over all parameters sets the rate, but only later on."""

    def step(self, closure=None):
        group = self.param_groups[0]
        group["total"] = group.get("total", 0.0) + sum(p.grad.square().sum().item() for p in group["params"])
        group["lr"] *= 1 + (group["total"] > 1e12)
        return super().step(closure)


class Centred(torch.optim.SGD):
    def step(self, closure=None):
        for parameter in (p for p in self.param_groups[0]["params"] if p.ndim > 1):
            parameter.grad.sub_(parameter.grad.mean(1, keepdim=True))
        return super().step(closure)


OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "fused": functools.partial(torch.optim.AdamW, lr=0.05, eps=1e-2, amsgrad=True, fused=True),
    "foreach": functools.partial(torch.optim.RMSprop, lr=0.05, eps=1e-2, foreach=True),
    "Adagrad": functools.partial(torch.optim.Adagrad, lr=0.05, initial_accumulator_value=0.1),
    "own": functools.partial(Signed, lr=0.1, momentum=0.9),
}


class Awkward(Stack):
    """It has a tied weight, an unused one, a frozen one, a scalar, and rows that the replicas cannot share evenly."""

    def __init__(self, make_optimizer=OPTIMIZERS["SGD"]):
        super().__init__()
        self.make_optimizer, self.unused = make_optimizer, nn.Linear(WIDTH, WIDTH)
        self.blocks[3][0].weight = self.blocks[0][0].weight
        self.blocks[1][0].bias.requires_grad_(False)
        self.gain, self.row = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.ones(1, WIDTH))

    def forward(self, hidden):
        return self.gain * super().forward(hidden * self.row)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def assert_as_unsharded(layout, make_module, flags, **options):
    ranks, batches = layout.stages * layout.replicas, labelled(4 * layout.replicas)
    run = functools.partial(fit, ranks, layout.folder, make_module, batches, flags, stages=layout.stages, **options)
    (module, trainer), (expected, plain) = run(shard_optimizer=True), run()
    assert_same_weights(module, expected, rtol=1e-5, atol=1e-6)
    assert state_elements(trainer) < 0.6 * state_elements(plain)
    return trainer.strategy._run.stage.shares


@pytest.mark.slow
@on_ranks((2, 2), (1, 4), in_turn=True)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_element_wise_optimizer_gives_the_same_weights(layout, name):
    flags = {"accumulate_grad_batches": 2, "gradient_clip_val": None if name == "fused" else 0.1}
    assert assert_as_unsharded(layout, lambda: Awkward(OPTIMIZERS[name]), flags).scatters_gradients


@pytest.mark.slow
@on_ranks((2, 2))
@pytest.mark.parametrize("name", ["SGD", "fused"])
def test_loss_scaling_skips_a_step_on_all_ranks(layout, name):
    def run(**options):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-120)
        flags = {"plugins": [L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)]}
        module, _ = fit(4, layout.folder, lambda: Awkward(OPTIMIZERS[name]), labelled(8), flags, stages=2, **options)
        assert scaler.get_scale() == 2.0**7
        return module

    assert_same_weights(run(shard_optimizer=True), run(), rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@on_ranks((2, 2))
def test_a_hook_sees_whole_gradients_and_may_change_weights(layout):
    class Hooked(Awkward):
        def on_before_optimizer_step(self, optimizer):
            for parameter in (p for p in self.parameters() if p.grad is not None):
                parameter.grad.div_(1 + parameter.grad.norm())

        def on_train_batch_end(self, *arguments):
            self.head.weight.data.clamp_(-0.2, 0.2)

    assert not assert_as_unsharded(layout, Hooked, {}).scatters_gradients


@on_ranks((2, 2))
def test_bitwise_runs_keep_their_bits(layout):
    run = functools.partial(fit, 4, layout.folder, Awkward, labelled(4), stages=2, bitwise=True, micro_batches=2)
    assert_same_weights(run(shard_optimizer=True)[0], run()[0], rtol=0, atol=0)


@pytest.mark.slow
@on_ranks((2, 2))
def test_an_optimizer_that_a_hook_makes_is_sharded_too(layout):
    class Renewing(Awkward):
        def on_train_epoch_start(self):
            self.blocks[1][0].bias.requires_grad_(self.current_epoch > 0)
            self.trainer.strategy.setup_optimizers(self.trainer)

    assert assert_as_unsharded(layout, Renewing, {"max_epochs": 2}).scatters_gradients


class Manual(Awkward):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for _ in range(2):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.clip_gradients(self.optimizers(), 0.1)
            self.optimizers().step()


@pytest.mark.slow
@on_ranks((2, 2))
def test_manual_optimization(layout):
    assert_as_unsharded(layout, Manual, {})


REFUSED = {
    "Adafactor": torch.optim.Adafactor,
    "Muon": lambda parameters: torch.optim.Muon([p for p in parameters if p.ndim == 2]),
    "LBFGS": torch.optim.LBFGS,
    "Normalised": Normalised,
    "Adapting": Adapting,
    "Centred": Centred,
    "shard_optimizer=True": lambda parameters: ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.1),
}


@on_ranks((1, 2))
@pytest.mark.parametrize("name", REFUSED)
def test_another_optimizer_is_refused_by_name(layout, name):
    with pytest.raises(PipelineError, match=name):
        fit(2, layout.folder, lambda: Awkward(REFUSED[name]), labelled(2), stages=1, shard_optimizer=True)


class Sum(L.LightningModule):
    """Each weight starts at 1, and has a gradient of 1 whatever its value."""

    def __init__(self, is_manual=False, make_optimizer=torch.optim.SGD):
        super().__init__()
        self.layers = nn.ModuleList(Shift() for _ in range(4))
        self.automatic_optimization, self.make_optimizer = not is_manual, make_optimizer

    def training_step(self, batch, batch_idx):
        for layer in self.layers:
            batch = layer(batch)
        if self.automatic_optimization:
            return batch.sum(1).mean()
        self.optimizers().zero_grad()
        self.manual_backward(batch.sum(1).mean())
        self.optimizers().step()
        return None

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters(), lr=2.0**-14)


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x + self.weight


@pytest.mark.slow
@on_ranks((2, 1), (2, 2))
@pytest.mark.parametrize(("precision", "is_manual"), [("bf16-true", False), ("16-true", False), ("bf16-true", True)])
def test_updates_below_the_weights_spacing_add_up(layout, precision, is_manual):
    def trained(**options):
        batches, flags = [torch.zeros(2, 4)] * 64 * layout.replicas, {"precision": precision}
        options |= {"stages": 2, "shard_optimizer": True}
        module, _ = fit(2 * layout.replicas, layout.folder, lambda: Sum(is_manual), batches, flags, **options)
        return module

    assert {value for p in trained().parameters() for value in p.tolist()} == {1.0}
    module = trained(master_weights=True).float()
    assert {value for p in module.parameters() for value in p.tolist()} == {1 - 64 * 2.0**-14}
    assert {p.grad_dtype for p in module.parameters()} == {torch.float32}
    assert {p.grad_dtype for p in module.double().parameters()} == {torch.float64}


@on_ranks((2, 1))
def test_a_hooks_change_reaches_the_master_weight(layout):
    class Reset(Sum):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                self.layers[0].weight.data[0] = 0

    flags = {"precision": "bf16-true"}
    module, _ = fit(2, layout.folder, Reset, [torch.zeros(2, 4)] * 4, flags, stages=2, master_weights=True)
    assert module.layers[0].weight.tolist() == [-2 * 2.0**-14, 1, 1, 1]


@on_ranks((2, 1))
def test_an_optimizer_that_needs_whole_parameters_gets_whole_master_weights(layout):
    run = functools.partial(fit, 2, layout.folder, lambda: Awkward(torch.optim.Adafactor), labelled(3), stages=2)
    module, trainer = run({"precision": "bf16-true"}, master_weights=True)
    assert_same_weights(module.float(), run()[0], rtol=0, atol=0.02)
    assert {v.dtype for state in trainer.optimizers[0].state.values() for v in state.values()} == {torch.float32}


@pytest.mark.slow
@on_ranks((2, 1))
@pytest.mark.parametrize("options", [{"schedule": "1f1b"}, {"schedule": "zero_bubble"}, {"bitwise": True}], ids=str)
def test_the_gradients_error_does_not_grow_with_the_micro_batches(layout, options):
    def error(count):
        (batch,), found = labelled(1, 2 * count), {}
        note = L.pytorch.callbacks.LambdaCallback(
            on_before_optimizer_step=lambda trainer, module, optimizer: found.update(
                {name: p.grad.double().cpu() for name, p in module.named_parameters() if p.grad is not None}
            )
        )
        flags, batch = {"precision": "bf16-true", "callbacks": [note]}, (batch[0].bfloat16(), batch[1] * 0)
        fit(2, layout.folder, Stack, [batch], flags, micro_batch_size=2, master_weights=True, **options)
        L.seed_everything(0, verbose=False)
        exact = Stack().bfloat16().double()
        exact.training_step((batch[0].double(), batch[1]), 0).backward()
        expected = torch.cat([exact.get_parameter(name).grad.flatten() for name in found])
        return (torch.cat([gradient.flatten() for gradient in found.values()]) - expected).norm() / expected.norm()

    assert error(512) <= 1.5 * error(4)
