"""Every precision against plain PyTorch, and one decision about an overflow on all ranks."""

import contextlib
import functools
import math

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from toy import SAMPLES, STAGES, Toy, on_ranks
from training import Stack, labelled, seeded, split_rows

# The type of the weights, and that of autocast.
TYPES = {
    "32-true": (torch.float32, None),
    "64-true": (torch.float64, None),
    "bf16-true": (torch.bfloat16, None),
    "16-true": (torch.float16, None),
    "bf16-mixed": (torch.float32, torch.bfloat16),
    "16-mixed": (torch.float32, torch.float16),
}


def loss_scaled(scale=256, **options):
    """On a CPU the Trainer would replace `precision="16-mixed"` by bfloat16."""
    return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale, **options))}


def scale_of(run):
    return run.trainer.precision_plugin.scaler.get_scale()


def plain_pytorch(make_module, batches, precision):
    """Four micro-batches a step, their gradients added up and then divided."""
    (dtype, autocast), module, losses = TYPES[precision], seeded(make_module), []
    optimizer = module.to(dtype).configure_optimizers()
    scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled=precision == "16-mixed")
    for batch in batches:
        optimizer.zero_grad()
        for (inputs, labels), _ in split_rows(batch, 4):
            with torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext():
                loss = module.training_step((inputs.to(dtype), labels), 0)
            scaler.scale(loss).backward()
            losses.append(loss.item())
        for parameter in module.parameters():
            if parameter.grad is not None:
                parameter.grad /= 4
        scaler.step(optimizer)
        scaler.update()
    return module.state_dict(), losses


def assert_as_plain_pytorch(layout, make_module, precision):
    flags = loss_scaled() if precision == "16-mixed" else {"precision": precision}
    # A split backward adds a product to the gradient in one kernel, which rounds once and not twice.
    run = layout.fit(make_module, labelled(), flags=flags, schedule="interleaved")
    weights, losses = plain_pytorch(make_module, labelled(), precision)
    torch.testing.assert_close(run.module.state_dict(), weights, rtol=0, atol=0)
    assert torch.cat([output["micro_batch_losses"]["loss"] for output in run.training]).tolist() == losses


@on_ranks(*STAGES)
@pytest.mark.parametrize("precision", TYPES)
def test_every_bit_is_that_of_plain_pytorch(layout, precision):
    assert_as_plain_pytorch(layout, Stack, precision)


@on_ranks((2, 2))
@pytest.mark.parametrize("precision", TYPES)
def test_replicas_sum_in_every_precision(layout, precision):
    flags = loss_scaled() if precision == "16-mixed" else {"precision": precision}
    run = layout.fit(Toy(), SAMPLES.split(4), flags=flags, micro_batches=2)
    assert run.seen == [51]
    assert run.norms == [102]
    assert {gradient.dtype for gradient in run.gradients[0].values()} == {TYPES[precision][0]}


class Optimized(Stack):
    def __init__(self, make_optimizer, frozen=0):
        super().__init__()
        self.make_optimizer = make_optimizer
        self.blocks[:frozen].requires_grad_(False)

    def configure_optimizers(self):
        return self.make_optimizer(list(self.parameters()))


OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    "fused sgd": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, fused=True),
    "fused adamw": functools.partial(torch.optim.AdamW, fused=True),
    "fused adagrad": functools.partial(torch.optim.Adagrad, fused=True),
    "muon": lambda parameters: torch.optim.Muon([p for p in parameters if p.ndim == 2]),
}


@on_ranks((2, 1))
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_step_under_the_scaler_as_in_plain_pytorch(layout, name):
    assert_as_plain_pytorch(layout, lambda: Optimized(OPTIMIZERS[name]), "16-mixed")


class Spoil(L.Callback):
    """Put a value into one gradient on one rank, at one step, and keep the weights and the scale of each step."""

    def __init__(self, rank, value=math.inf):
        self.rank, self.value, self.weights, self.scales = rank, value, [], []

    def on_after_backward(self, trainer, module):
        self.own = [parameter for parameter in module.parameters() if parameter.grad is not None]
        if trainer.global_step == 1 and trainer.global_rank == self.rank % trainer.world_size:
            self.own[0].grad.view(-1)[0] = self.value

    def on_train_batch_end(self, trainer, *_):
        self.weights.append([parameter.tolist() for parameter in self.own])
        self.scales.append(trainer.precision_plugin.scaler.get_scale())


@on_ranks(*STAGES, (2, 2))
@pytest.mark.parametrize(
    ("name", "rank", "value", "clip"),
    [("sgd", 0, math.inf, None), ("sgd", -1, math.nan, 1.0), ("fused adamw", -1, math.inf, None)],
    ids=["last stage", "first stage, clipped", "fused"],
)
def test_an_overflow_on_one_rank_changes_no_weight_and_halves_the_scale_everywhere(layout, name, rank, value, clip):
    flags = {**loss_scaled(), "callbacks": [spoil := Spoil(rank, value)], "gradient_clip_val": clip}
    layout.fit(lambda: Optimized(OPTIMIZERS[name]), labelled(3 * layout.replicas), flags=flags)
    assert spoil.scales == [256, 128, 128]
    assert spoil.weights[0] == spoil.weights[1] != spoil.weights[2]


@on_ranks((2, 1), (2, 2))
def test_the_scale_falls_and_grows_as_in_a_stock_trainer(layout):
    def overflows_in_float16(module, x):
        return module(x).half().float().square().mean()  # the gradient at the cast is 2·x·scale / samples

    batches, options = [SAMPLES[:1]] * 5, {"scale": 2.0**16, "growth_interval": 2}
    expected = layout.alone(lambda: Toy(overflows_in_float16), batches, **loss_scaled(**options))
    run = layout.fit(
        Toy(overflows_in_float16), batches * layout.replicas, flags=loss_scaled(**options), backward_loss="loss"
    )
    assert scale_of(run) == scale_of(expected) != 2.0**16
    assert run.module.weights == expected.module.weights != [1] * 4


@on_ranks((2, 1), (4, 1))
@pytest.mark.parametrize("name", ["sgd", "fused adamw"])
def test_a_frozen_stage_follows_the_scaler(layout, name):
    def make_module():
        return Optimized(OPTIMIZERS[name], frozen=2)

    cuts = ["blocks.2"] if layout.stages == 2 else ["blocks.1", "blocks.2", "blocks.3"]
    run = layout.fit(make_module, labelled(), flags={**loss_scaled(), "callbacks": [spoil := Spoil(0)]}, cuts=cuts)
    assert spoil.scales == [256, 128, 128]
    scaler_skipped = [batch for step, batch in enumerate(labelled()) if step != 1]
    weights, _ = plain_pytorch(make_module, scaler_skipped, "16-mixed")
    torch.testing.assert_close(run.module.state_dict(), weights)


@on_ranks((2, 1))
def test_the_scale_is_saved_under_the_stock_key_and_resumed_on_every_rank(layout):
    path = layout.folder / "saved.ckpt"
    layout.fit(Stack, labelled(), flags={**loss_scaled(), "callbacks": [Spoil(0)]}).trainer.save_checkpoint(path)
    assert torch.load(path, weights_only=True)["MixedPrecision"]["scale"] == 128
    assert scale_of(layout.fit(Stack, labelled(), flags={**loss_scaled(), "max_epochs": 2}, resume=path)) == 128


@on_ranks((2, 1))
def test_the_norm_of_float16_gradients_may_exceed_float16(layout):
    module = Toy(lambda module, x: {"square": module(x).mean()})
    flags = {"precision": "16-true", "gradient_clip_val": 2.0**5}
    run = layout.fit(module, [torch.tensor([2.0**15])], flags=flags)
    assert run.norms == [2.0**16]
    assert module.weights == [torch.tensor(1 - 0.01 * 2**4).half().item()] * 4
