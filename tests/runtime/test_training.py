"""Layouts, and what crosses their cuts, against one process."""

import dataclasses
import os

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import BatchEncoding

from lightning_pp.distributed.transport import Transport
from lightning_pp.placeholders.tensors import Placeholder
from lightning_pp.schedule.actions import Kind, Message
from training import CLASSES, WIDTH, Module, Stack, assert_as_one_process, assert_same, labelled, one_process, pipelined


@pytest.mark.parametrize(
    "layout",
    [
        {"stages": 1},
        {"stages": 1, "chunks": 3},
        {"stages": 2, "schedule": "gpipe"},
        {"stages": 2, "schedule": "gpipe", "chunks": 2},
        {"stages": 2, "schedule": "1f1b"},
        {"stages": 2, "micro_batches": 1},
        {"stages": 2, "cuts": ["blocks.1", "blocks.3.1", "head"]},
        {"stages": 4, "micro_batches": 2},
        {"stages": 3, "micro_batches": 7, "schedule": "interleaved", "chunks": 2},
    ],
    ids=str,
)
def test_eleven_layers_train_on_any_layout(layout):
    assert_as_one_process(lambda: Stack(10), **layout)


def test_more_chunks_than_the_layers_allow_become_fewer():
    assert_as_one_process(lambda: Stack(2, lambda: nn.Linear(WIDTH, WIDTH)), stages=3, chunks=2)


class Holdings(L.Callback):
    """The parameters that have memory, a gradient and optimizer state on this rank."""

    def on_train_batch_end(self, trainer, module, *_):
        def readable(parameter):
            return not isinstance(parameter, Placeholder)

        state = trainer.optimizers[0].state
        module.holdings = [
            {name.rpartition(".")[0] for name, parameter in module.named_parameters() if has(parameter)}
            for has in (readable, lambda p: p.grad is not None, lambda p: p in state)
        ]


@pytest.mark.parametrize(
    ("options", "first_stage"),
    [
        ({"cuts": ["blocks.1"]}, [0]),
        ({"cuts": ["blocks.3", "blocks.1", "blocks.2"], "schedule": "interleaved"}, [0, 2]),
        ({"cuts": ["blocks.3", "blocks.1", "blocks.2"], "schedule": "zero_bubble_v"}, [1, 2]),
    ],
    ids=str,
)
def test_a_rank_holds_only_its_own_layers(options, first_stage):
    flags = {"callbacks": [Holdings()]}
    last, first = pipelined(lambda: Stack(8), labelled(), flags=flags, observe=lambda m: m.holdings, **options)
    assert first.observed == [{f"blocks.{index}.0" for index in first_stage}] * 3
    assert last.observed == [{"head", *(f"blocks.{index}.0" for index in range(8) if index not in first_stage)}] * 3


def pipelined_with_traffic(make_module, batches, **options):
    """Each rank's result, with the (message, tensors) that it took from the real transport as what it observed."""
    taken = []

    def make():
        take = Transport.take

        def noted(self, peer, name):
            packet = take(self, peer, name)
            if isinstance(name, Message):
                taken.append((name, [(tensor.dtype, tuple(tensor.shape)) for tensor in packet.tensors]))
            return packet

        Transport.take = noted  # in the forked rank alone
        return make_module()

    return pipelined(make, batches, observe=lambda module: taken, **options)


class HandsOnMore(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, hidden, mask, positions, nothing):
        assert nothing is None
        hidden = super().forward(hidden.masked_fill(mask, 0).gather(1, positions))
        return hidden, hidden > 0.3, positions.flip(1), None


def test_masks_and_positions_cross_and_get_no_gradient():
    class Model(Stack):
        def training_step(self, batch, batch_idx):
            carried = batch[0], batch[0] > 1, batch[0].argsort(1), None
            for block in self.blocks:
                carried = block(*carried)
            return self.loss(carried[0], batch[1])

    def make():
        return Model(4, HandsOnMore)

    last, first = results = pipelined_with_traffic(make, labelled(), cuts=["blocks.2"])
    assert_same(results, one_process(make, labelled()))
    assert all({torch.float32, torch.bool, torch.int64} <= dict(tensors).keys() for _, tensors in last.observed)
    assert [tensors for _, tensors in first.observed] == [[(torch.float32, (2, WIDTH))]] * 12


@pytest.mark.parametrize("stages", [2, 3])
def test_a_frozen_first_stage(stages):
    def make():
        module = Stack(4)
        module.blocks[:2].requires_grad_(False)
        return module

    assert_as_one_process(make, stages=stages, cuts=["blocks.2", "blocks.3"][: stages - 1])


def test_a_batch_of_mixed_entries():
    @dataclasses.dataclass
    class Extra:
        shift: torch.Tensor

    class Model(Stack):
        def training_step(self, batch, batch_idx):
            assert batch["nothing"] is None
            inputs = batch["encoding"].inputs * batch["temperature"] + batch["extra"].shift
            return F.cross_entropy(self(inputs), torch.tensor([int(name) for name in batch["names"]]))

    def collate(inputs, labels):
        names, encoding = [str(label) for label in labels.tolist()], BatchEncoding({"inputs": inputs})
        return {
            "nothing": None,
            "names": names,
            "extra": Extra(inputs.cos()),
            "temperature": torch.tensor(2.0),
            "encoding": encoding,
        }

    def split(batch, count):
        return [(collate(x, y), len(y)) for x, y in zip(batch[0].chunk(count), batch[1].chunk(count), strict=True)]

    assert_same(
        pipelined(Model, [collate(*batch) for batch in labelled()]), one_process(Model, labelled(), split=split)
    )


def test_a_value_goes_straight_to_the_stage_that_needs_it():
    class Model(Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(WIDTH, 13), nn.Linear(WIDTH + 13, CLASSES)
            self.second, self.third = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

        def training_step(self, batch, batch_idx):
            skip = self.first(batch[0])
            hidden = self.third(self.second(batch[0]))
            return F.cross_entropy(self.last(nn.functional.pad(hidden, (0, 13))) + skip[:, :CLASSES], batch[1])

    results = pipelined_with_traffic(Model, labelled(), stages=4, cuts=["second", "third", "last"])
    assert_same(results, one_process(Model, labelled()))
    holders = {
        (message.kind, message.source, message.target)
        for result in results
        for message, tensors in result.observed
        if (torch.float32, (2, 13)) in tensors
    }
    assert holders == {(Kind.FORWARD, 0, 3), (Kind.BACKWARD, 3, 0)}


class TiedLanguageModel(Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, WIDTH, sparse=sparse), nn.Linear(WIDTH, 11, bias=False)
        self.positions = nn.Parameter(torch.randn(20, WIDTH))
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 2, 16, 0.0, batch_first=True) for _ in range(4))
        self.head.weight = self.embed.weight

    def training_step(self, tokens, batch_idx):
        hidden = self.embed(tokens[:, :-1]) + self.positions[: tokens.shape[1] - 1]
        for block in self.blocks:
            hidden = block(hidden)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())


@pytest.mark.parametrize("stages", [2, 4])
def test_lengths_that_change_and_a_short_last_batch_with_tied_weights(stages):
    generator = torch.Generator().manual_seed(0)
    batches = [torch.randint(11, shape, generator=generator) for shape in [(8, 9), (8, 17), (8, 5), (3, 9)]]
    assert_as_one_process(TiedLanguageModel, batches, stages)


@pytest.mark.parametrize("chunks", [1, 2])
def test_an_encoder_that_is_called_twice(chunks):
    class Siamese(Stack):
        def training_step(self, batch, batch_idx):
            return (self(batch[0]) - self(batch[0].flip(1))).square().mean()

    assert_as_one_process(Siamese, chunks=chunks)


@pytest.mark.slow
def test_dropout_gives_the_same_losses_on_one_two_and_four_stages():
    class Noisy(Stack):
        def training_step(self, batch, batch_idx):
            noise = torch.randn_like(batch[0])
            return F.cross_entropy(self(batch[0] + noise), batch[1]) + noise.mean()

    def make():
        return Noisy(8, lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3)))

    class Frozen(Noisy):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    (expected,) = pipelined(make, labelled(), stages=1)
    for stages in (2, 4):
        for result in pipelined(make, labelled(), stages=stages):
            assert result.losses == expected.losses
    # The control: with weights and data fixed, only fresh random numbers make the steps differ.
    assert len(set(pipelined(Frozen, labelled(1) * 3)[0].losses)) == 3


def test_weights_start_from_rank_zero():
    def make():
        torch.manual_seed(int(os.environ.get("RANK", 0)))
        return Stack()

    assert_as_one_process(make)
