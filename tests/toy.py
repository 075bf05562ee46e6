"""A model whose numbers can be worked out by hand, and a way to run many tests in one launch."""

import functools
import inspect
import os
import traceback
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from torch import nn

from launching import launch
from training import Outputs, loader, make_trainer, seeded

STAGES = (1, 1), (2, 1), (4, 1)
REPLICAS = (1, 2), (2, 2)
SAMPLES = torch.arange(1.0, 9.0)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * self.weight


class Toy(L.LightningModule):
    """Four scalar weights of 1 in a chain, so y = x. Each has the gradient 2·mean(x²) for `square`."""

    def __init__(self, step=None, learning_rate=0.01):
        super().__init__()
        self.layers = nn.ModuleList(Scale() for _ in range(4))
        self.step, self.learning_rate = step or both_losses, learning_rate

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def training_step(self, batch, batch_idx):
        return self.step(self, batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.step(self, batch)

    def test_step(self, batch, batch_idx):
        return self.step(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate)

    @property
    def weights(self):
        return [layer.weight.item() for layer in self.layers]


def both_losses(module, x):
    y = module(x)
    return {"square": y.square().mean(), "absolute": y.abs().mean()}


class Record(Outputs):
    """What one rank saw of a run."""

    def __init__(self):
        super().__init__()
        self.gradients, self.norms, self.test = [], [], []

    def setup(self, trainer, module, stage):
        self.trainer, self.module = trainer, module

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradients.append({n: p.grad.clone() for n, p in module.named_parameters() if p.grad is not None})
        if hasattr(trainer.strategy, "gradient_norm"):
            self.norms.append(trainer.strategy.gradient_norm().item())

    def on_test_batch_end(self, trainer, module, outputs, batch, batch_idx, dataloader_idx=0):
        self.test.append(outputs)

    @property
    def seen(self):
        """For each step of the toy, the one gradient that all of this stage's weights have."""
        values = [[gradient.item() for gradient in step.values()] for step in self.gradients]
        assert all(own and own == pytest.approx([own[0]] * len(own), rel=1e-6, abs=0) for own in values), values
        return [own[0] for own in values]

    @property
    def metrics(self):
        return {name: value.item() for name, value in self.trainer.callback_metrics.items()}


class Notebook(Logger):
    """A logger that keeps what it is given, on every rank."""

    name, version = "notebook", 0

    def __init__(self):
        super().__init__()
        self.series = {}

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.series.setdefault(name, []).append((step, value))

    def log_hyperparams(self, params):
        pass

    def values(self, name):
        return [value for _, value in self.series.get(name, ())]


class Layout(NamedTuple):
    stages: int
    replicas: int
    folder: Path

    @property
    def replica(self):
        return rank_zero_only.rank % self.replicas

    def trainer(self, module, flags=None, **options):
        """A Trainer and its record. The toy is cut evenly, and trains on `square` unless told otherwise."""
        if isinstance(module, Toy):
            cuts = [f"layers.{index}" for index in range(4 // self.stages, 4, 4 // self.stages)]
            options = {"cuts": cuts or None, "backward_loss": "square", **options}
        options = {"stages": self.stages, "micro_batches": 4, "timeout": timedelta(seconds=40), **options}
        record, flags = Record(), {"num_sanity_val_steps": 0, "log_every_n_steps": 1, **(flags or {})}
        flags["callbacks"] = [record, *flags.get("callbacks", ())]
        return make_trainer(self.stages * self.replicas, self.folder, options, **flags), record

    def fit(self, module, batches=(SAMPLES,), validation=None, flags=None, resume=None, **options):
        """Replica r gets every batch whose index is r modulo the replicas."""
        module = module if isinstance(module, nn.Module) else seeded(module)
        trainer, record = self.trainer(module, flags, **options)
        data = L.LightningDataModule()
        data.train_dataloader = lambda: loader(list(batches), trainer)
        if validation is None:
            trainer.limit_val_batches = 0
        else:
            data.val_dataloader = lambda: loader(list(validation), trainer)
        trainer.fit(module, datamodule=data, ckpt_path=resume)
        return record

    def alone(self, make_module, batches, callbacks=(), **flags):
        """The record of a stock Trainer on one device."""
        record, rank = Record(), rank_zero_only.rank
        flags["callbacks"] = [record, *callbacks]
        trainer = make_trainer(1, self.folder, strategy="auto", limit_val_batches=0, **flags)
        trainer.fit(seeded(make_module), loader(batches))
        rank_zero_only.rank = rank
        return record


def on_ranks(*layouts, in_turn=False):
    """Run a test's body on every rank of each (stages, replicas), which it gets as `layout`.

    A file's selected tests with one number of ranks share a launch. So assert when the Trainer has returned: a rank
    that raised inside it would leave the others waiting.

    With `in_turn`, a costly test's cases take the layouts in turn, unless TEST_ALL_LAYOUTS is set.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(request, **arguments):
            if request.node not in _failures:
                _launch_alike(request.node)
            if failure := _failures.pop(request.node):
                pytest.fail(failure, pytrace=False)

        names = ["request", *inspect.signature(body).parameters]
        test.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names])
        test.body, test.layouts_in_turn = body, layouts if in_turn else ()
        test = pytest.mark.timeout(0)(test)  # the first waits for all that share its launch, and each has a deadline
        return pytest.mark.parametrize("layout", layouts, ids=lambda layout: "{}x{}".format(*layout))(test)

    return decorate


_failures = {}


def _launch_alike(first):
    def ranks(item):
        stages, replicas = item.callspec.params["layout"]
        return stages * replicas

    ours = [item for item in first.session.items if item.path == first.path and hasattr(item.function, "body")]
    items = [item for item in ours if ranks(item) == ranks(first)]

    def work(folder):
        rank, failures = int(os.environ["RANK"]), []
        for number, item in enumerate(items):
            rank_zero_only.rank = rank
            (folder / "progress").touch()
            layout = Layout(*item.callspec.params["layout"], folder / str(number))
            try:
                item.function.body(**{**item.callspec.params, "layout": layout})
                failures.append(None)
            except (Exception, pytest.fail.Exception):
                failures.append(f"rank {rank}: {traceback.format_exc()}")
        return failures

    try:
        results = launch(ranks(first), work)
    except AssertionError as error:
        results = [[f"The launch that this test shares with others broke off: {error}"] * len(items)]
    for item, failures in zip(items, zip(*results, strict=True), strict=True):
        _failures[item] = next(filter(None, failures), None)
