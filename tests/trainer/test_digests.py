"""Digests are equal when the bits are, whatever the layout, and only then."""

import hashlib
import logging.handlers
import os
import struct

import pytest
import torch

from lightning_pp import PPAlignStrategy
from lightning_pp.data.module import AlignedDataModule
from toy import REPLICAS, SAMPLES, STAGES, Notebook, Toy, on_ranks

# Of the toy's four micro-batches. These and the gradient, 51, are exact in float32, so every layout has their bits.
SQUARE, ABSOLUTE = [2.5, 12.5, 30.5, 56.5], [1.5, 3.5, 5.5, 7.5]
RATE = 2.0**-8


def short_hash(data):
    return hashlib.sha256(data).hexdigest()[:16]


def of_tensors(values, code="f"):
    entries = [(f"layers.{index}.weight", short_hash(struct.pack(code, value))) for index, value in values.items()]
    return short_hash("".join(map(repr, entries)).encode())


# Spelled out, since users keep digests: one that a release changes makes equal runs look different.
LOSSES = [[("absolute", a.hex()), ("square", s.hex())] for a, s in zip(ABSOLUTE, SQUARE, strict=True)]
EXPECTED = {
    "losses": short_hash(repr(LOSSES).encode()),
    "gradients": of_tensors(dict.fromkeys(range(4), 51)),
    "weights": of_tensors(dict.fromkeys(range(4), 1 - 51 * RATE)),
}


def digests(layout, module=None, samples=SAMPLES, size=8, flags=None, digest="all", **options):
    module = module or Toy(learning_rate=RATE)
    trainer, record = layout.trainer(module, flags, micro_batches=None, digest=digest, **options)
    trainer.limit_val_batches = 0
    data = AlignedDataModule(samples, global_batch_size=size, micro_batch_size=2, shuffle=False)
    trainer.fit(module, datamodule=data)
    return [output.get("digests") for output in record.training]


def changed(found):
    return {name for name in EXPECTED if found[name] != EXPECTED[name]}


@on_ranks(*STAGES, *REPLICAS, (1, 4))
def test_every_rank_of_every_layout_gets_the_digests_worked_out_by_hand(layout):
    assert digests(layout) == [EXPECTED]


@on_ranks((2, 1))
def test_only_what_is_asked_for_is_hashed(layout):
    assert digests(layout, digest="losses") == [{"losses": EXPECTED["losses"]}]
    assert digests(layout, digest=None) == [None]


@on_ranks((2, 1), (2, 2))
def test_a_digest_covers_the_whole_window(layout):
    assert digests(layout, size=4, flags={"accumulate_grad_batches": 2}) == [None, EXPECTED]


@on_ranks((2, 1), (2, 2))
@pytest.mark.parametrize("bitwise", [False, True])
def test_tied_and_frozen_weights(layout, bitwise):
    module = Toy(learning_rate=RATE)
    module.layers[3].weight = module.layers[0].weight
    module.layers[1].requires_grad_(False)
    (found,) = digests(layout, module, bitwise=bitwise)
    assert found["gradients"] == of_tensors({0: 102, 2: 51})
    assert found["weights"] == of_tensors({0: 1 - 102 * RATE, 1: 1, 2: 1 - 51 * RATE})


@on_ranks((2, 1))
def test_gradients_are_hashed_before_clipping(layout):
    (found,) = digests(layout, flags={"gradient_clip_val": 1})
    assert changed(found) == {"weights"}


@on_ranks((2, 1))
def test_other_types_are_hashed_as_they_are(layout):
    (found,) = digests(layout, flags={"precision": "64-true"})
    assert found["gradients"] == of_tensors(dict.fromkeys(range(4), 51), "d")
    (found,) = digests(layout, samples=torch.ones(8), flags={"precision": "bf16-true"})
    assert found["gradients"] == of_tensors(dict.fromkeys(range(4), 0x4000), "H")  # 2.0


def next_up(tensor):
    return torch.nextafter(tensor, torch.full_like(tensor, torch.inf))


class NudgedWeight(Toy):
    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        if (weight := self.layers[self.nudged].weight) in self.optimizers().state:
            weight.data = next_up(weight.data)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=RATE, momentum=0.5)  # its state shows what this stage holds


@on_ranks((2, 1))
@pytest.mark.parametrize("layer", [0, 3])
def test_one_bit_of_a_weight_on_any_stage_shows(layout, layer):
    module = NudgedWeight()
    module.nudged = layer
    (found,) = digests(layout, module)
    assert changed(found) == {"weights"}


@on_ranks((2, 2))
@pytest.mark.parametrize("first_sample", [1, 7])
def test_one_bit_of_an_untrained_loss_on_any_replica_shows(layout, first_sample):
    def step(module, x):
        y = module(x)
        absolute = y.abs().mean().detach()
        return {"square": y.square().mean(), "absolute": next_up(absolute) if x[0] == first_sample else absolute}

    (found,) = digests(layout, Toy(step, RATE))
    assert changed(found) == {"losses"}


@on_ranks((1, 2))
def test_the_order_of_micro_batches_shows(layout):
    (found,) = digests(layout, samples=SAMPLES.roll(2))
    assert changed(found) == {"losses"}


@on_ranks((2, 1), (1, 2))
def test_digests_are_logged_as_numbers_and_as_text(layout):
    notebook, console = Notebook(), logging.handlers.BufferingHandler(1000)
    logging.getLogger("lightning.pytorch").addHandler(console)
    found = digests(layout, samples=SAMPLES.repeat(4) / 8, flags={"logger": notebook, "log_every_n_steps": 2})
    logging.getLogger("lightning.pytorch").removeHandler(console)
    lines = [entry.getMessage() for entry in console.buffer if "Digests" in entry.getMessage()]
    assert len({step["weights"] for step in found}) == 4
    if os.environ["RANK"] != "0":
        assert not lines
        return
    pattern = "Digests after step {}: losses {losses}, gradients {gradients}, weights {weights}"
    assert lines == [pattern.format(step + 1, **found[step]) for step in (1, 3)]
    for name in EXPECTED:
        assert notebook.series[f"digest/{name}"] == [(step, int(found[step][name][:6], 16)) for step in (1, 3)]


@pytest.mark.parametrize("digest", [True, "weights"])
def test_an_unknown_digest_is_refused(digest):
    with pytest.raises(ValueError, match="None, 'losses' or 'all'"):
        PPAlignStrategy(digest=digest)
