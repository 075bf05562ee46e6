"""Train a module under the strategy and in plain PyTorch, and compare."""

import copy
import os
import warnings
from typing import NamedTuple
from unittest import mock

import lightning as L
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader, DistributedSampler

from launching import launch
from lightning_pp import PPAlignStrategy

WIDTH, CLASSES = 8, 3
# For models this small "auto" takes the plainest schedule, which would leave the most untested.
SCHEDULE = os.environ.get("TEST_SCHEDULE", "zero_bubble_v")
ACCELERATOR = "cpu" if os.environ.get("TEST_DEVICE", "cpu") == "cpu" else "cuda"


class Module(L.LightningModule):
    """Momentum SGD passes an error in a gradient's size on to the weights, where Adam would hide it."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class Stack(Module):
    """Some blocks and a head. Subclasses change the step."""

    def __init__(self, count=4, block=None):
        super().__init__()
        self.blocks = nn.ModuleList((block or plain_block)() for _ in range(count))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)

    def loss(self, hidden, labels):
        return nn.functional.cross_entropy(self.head(hidden), labels)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])


def plain_block():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


def labelled(steps=3, samples=8, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(samples, WIDTH, generator=generator), torch.randint(CLASSES, (samples,), generator=generator))
        for _ in range(steps)
    ]


def has_memory(tensor):
    """In lockstep, another stage's tensor has a storage with none."""
    try:
        return bool(tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return False


def unwatched(**values):
    """An object in which a test can count the step's runs. The strategy would notice a counter anywhere else."""
    return mock.NonCallableMock(spec=[], **values)


def seeded(make_module):
    L.seed_everything(0, verbose=False)
    return make_module()


def make_trainer(ranks, folder, options=None, **flags):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    flags = {"accelerator": ACCELERATOR, "max_epochs": 1, "default_root_dir": folder, **quiet, **flags}
    flags.setdefault("strategy", PPAlignStrategy(**{"schedule": SCHEDULE, **(options or {})}))
    return L.Trainer(devices=ranks, **flags)


def loader(batches, trainer=None):
    """Ready-made batches in order. With a trainer, replica r gets every batch whose index is r modulo the replicas."""
    sampler = trainer and DistributedSampler(batches, shuffle=False, **trainer.strategy.distributed_sampler_kwargs)
    return DataLoader(batches, batch_size=None, sampler=sampler, collate_fn=lambda batch: batch)


class Outputs(L.Callback):
    def __init__(self):
        self.training, self.validation = [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.training.append(outputs)

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx, dataloader_idx=0):
        self.validation.append(outputs)


class Result(NamedTuple):
    losses: list
    weights: dict
    observed: object = None


def pipelined(make_module, batches, stages=2, replicas=1, flags=None, observe=None, **options):
    """Each rank's result. `observe(module)` is called when the Trainer has returned."""

    def work(folder):
        module, outputs = seeded(make_module), Outputs()
        own = {**(flags or {}), "callbacks": [outputs, *(flags or {}).get("callbacks", ())]}
        trainer = make_trainer(stages * replicas, folder, {"stages": stages, "micro_batches": 4, **options}, **own)
        data = L.LightningDataModule()
        data.train_dataloader = lambda: loader(batches, trainer)
        trainer.fit(module, datamodule=data)
        losses = [float(output["loss"]) for output in outputs.training if output]
        return Result(losses, module.state_dict(), observe and observe(module))

    return launch(stages * replicas, work)


def split_rows(batch, count):
    samples = len(tree_leaves(batch)[0])
    pieces = torch.arange(samples).tensor_split(min(count, samples))
    return [(tree_map(lambda leaf, rows=rows: leaf[rows], batch), len(rows)) for rows in pieces]


def one_process(make_module, batches, micro_batches=4, replicas=1, observe=None, split=split_rows):
    """The reference: no Trainer, and each micro-batch weighted by its samples."""
    module, losses = seeded(make_module), []
    optimizer = module.configure_optimizers()
    for step in range(len(batches) // replicas):
        pieces = [piece for batch in batches[step * replicas :][:replicas] for piece in split(batch, micro_batches)]
        optimizer.zero_grad()
        losses.append(0.0)
        for piece, samples in pieces:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # self.log has no Trainer here
                output = module.training_step(copy.deepcopy(piece), step)
            loss = (output["loss"] if isinstance(output, dict) else output) * samples / sum(n for _, n in pieces)
            loss.backward()
            losses[-1] += loss.item()
        optimizer.step()
    return Result(losses, module.state_dict(), observe and observe(module))


def assert_same(results, expected):
    for result in results:
        torch.testing.assert_close(result.losses, expected.losses, rtol=1e-5, atol=1e-6)
        torch.testing.assert_close(result.weights, expected.weights, rtol=1e-5, atol=1e-6)
        if expected.observed is not None:
            torch.testing.assert_close(result.observed, expected.observed, rtol=1e-5, atol=1e-6)


def assert_as_one_process(make_module, batches=None, stages=2, replicas=1, observe=None, **options):
    """With `micro_batches=None` the strategy chooses them, and the reference takes whole batches."""
    batches = batches or labelled(3 * replicas)
    expected = one_process(make_module, batches, options.get("micro_batches", 4) or 1, replicas, observe)
    assert_same(pipelined(make_module, batches, stages, replicas, observe=observe, **options), expected)


class DoubledNorm(nn.BatchNorm1d):
    """Released pickles name this class."""

    def forward(self, hidden):
        return 2 * super().forward(hidden)
