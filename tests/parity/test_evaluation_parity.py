"""Steps whose results depend on how a batch is split, against a stock Trainer on whole batches."""

import csv
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.testing import assert_close
from torchmetrics.functional import auroc

from lightning_pp.strategy import standing_of
from toy import Record, on_ranks
from training import CLASSES, WIDTH, Module, Stack, labelled, loader, make_trainer, seeded

STEPS = {
    "a functional metric": lambda m, logits, labels: m.log(
        "x", auroc(logits, labels, "multiclass", num_classes=CLASSES)
    ),
    "a root of a mean": lambda m, logits, labels: m.log("x", logits.square().mean().sqrt()),
    "a count": lambda m, logits, labels: m.log("x", (labels > 0).sum().float()),
    "ignored labels": lambda m, logits, labels: {"x": F.cross_entropy(logits, labels, ignore_index=0)},
    "the first rows": lambda m, logits, labels: logits[:3],
    "a row that no micro-batch has": lambda m, logits, labels: m.log("x", logits[5].sum()),
    "means, sums and rows": lambda m, logits, labels: (
        m.log("mean", logits.mean()) or m.log("sum", logits.sum(), reduce_fx="sum") or {"rows": logits}
    ),
    "a stated weight": lambda m, logits, labels: {
        "x": F.cross_entropy(logits, labels, ignore_index=0),
        "loss_weight": (labels != 0).sum(),
    },
}


class Validated(Stack):
    def __init__(self, judge):
        super().__init__()
        self.judge = judge

    def validation_step(self, batch, batch_idx):
        return self.judge(self, self(batch[0]), batch[1])

    def predict_step(self, batch, batch_idx):
        logits = self(batch[0])
        return {"best": logits.argmax(1), "similarities": logits @ logits.T, "mean": logits.mean(0)}


def is_split(trainer, step="validation_step"):
    return standing_of(trainer.strategy, step).verdict.rung in (1, 2, 3)


def validate(layout, make, batches, **options):
    trainer, record = layout.trainer(None, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.validate(seeded(make), loader(batches), verbose=False)
    return record, " ".join(str(warning.message) for warning in caught)


def stock(layout, make, batches):
    trainer = make_trainer(1, layout.folder, strategy="auto", callbacks=[record := Record()])
    trainer.validate(seeded(make), loader(batches), verbose=False)
    return record


def assert_as_stock(record, expected):
    assert {name: record.metrics[name] for name in expected.metrics} == pytest.approx(expected.metrics, rel=1e-5)
    for output, wanted in zip(record.validation, expected.validation, strict=True):
        assert_close({key: output[key] for key in wanted} if isinstance(wanted, dict) else output, wanted)


@on_ranks((2, 1))
@pytest.mark.parametrize("name", STEPS)
def test_evaluation_gives_the_whole_batchs_results(layout, name):
    record, _ = validate(layout, lambda: Validated(STEPS[name]), labelled())
    assert_as_stock(record, stock(layout, lambda: Validated(STEPS[name]), labelled()))
    assert is_split(record.trainer) or name == "a row that no micro-batch has"


@on_ranks((2, 1))
def test_noise_does_not_keep_evaluation_batches_whole(layout):
    def judge(module, logits, labels):
        module.log("x", (logits + torch.randn_like(logits)).mean())

    assert is_split(validate(layout, lambda: Validated(judge), labelled())[0].trainer)


@on_ranks((2, 1))
@pytest.mark.parametrize("options", [{"evaluation_micro_batches": 2}, {"memory_limit": "1GB"}], ids=str)
def test_a_stated_count_and_a_memory_limit_change_no_result(layout, options):
    record, _ = validate(layout, lambda: Validated(STEPS["a count"]), labelled(), **options)
    assert_as_stock(record, stock(layout, lambda: Validated(STEPS["a count"]), labelled()))
    assert is_split(record.trainer)


@on_ranks((2, 1))
def test_predictions_that_join_samples_are_the_whole_batchs(layout):
    ours, alone = layout.trainer(None)[0], make_trainer(1, layout.folder, strategy="auto")
    results = [trainer.predict(seeded(lambda: Validated(None)), loader(labelled())) for trainer in (ours, alone)]
    assert_close(*results)
    assert is_split(ours, "predict_step")


@on_ranks((2, 1))
def test_trials_write_nothing_to_a_logger(layout):
    class Draws(Stack):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.logger.experiment.log_metrics({"drawn": 1}, step=batch_idx)
            return loss

    run = layout.fit(Draws, labelled(1), flags={"logger": CSVLogger(layout.folder)}, schedule="1f1b")
    if run.trainer.is_global_zero:
        with Path(run.trainer.logger.log_dir, "metrics.csv").open() as file:
            assert sum(bool(row["drawn"]) for row in csv.DictReader(file)) == 1


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@on_ranks((2, 1))
def test_the_split_check_leaves_no_trace_in_a_scripted_layer(layout):
    def make():
        module = Stack()
        module.blocks[3] = torch.jit.script(nn.BatchNorm1d(WIDTH))
        return module

    assert layout.fit(make, labelled(1, 16), cuts=["blocks.2"]).module.blocks[3].num_batches_tracked == 4


class OwnEncoder(nn.TransformerEncoder):
    def forward(self, hidden, src_key_padding_mask):
        return 2 * super().forward(hidden, src_key_padding_mask=src_key_padding_mask)


class Encodes(Module):
    """It pools over the padding too, where torch's fused path leaves zeros."""

    def __init__(self, norm):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0, batch_first=True)
        self.encoder = OwnEncoder(layer, 4, nn.LayerNorm(WIDTH)) if norm else nn.TransformerEncoder(layer, 4)
        self.head = nn.Linear(WIDTH, CLASSES)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)

    def training_step(self, batch, batch_idx):
        hidden = self.encoder(batch[0], src_key_padding_mask=batch[1])
        return {"loss": self.head(hidden.mean(1)).square().mean()}

    validation_step = training_step


def padded():
    """The first micro-batch has no padding."""
    padding = torch.arange(5) >= torch.tensor([5, 5, 3, 4, 5, 2, 1, 4])[:, None]
    return [(torch.randn(8, 5, WIDTH, generator=torch.Generator().manual_seed(seed)), padding) for seed in range(2)]


@on_ranks((2, 1))
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.cpu_only  # the emulated GPUs have no nested tensors
def test_torchs_encoder_is_pipelined_in_evaluation_with_its_usual_results(layout, norm):
    record, said = validate(layout, lambda: Encodes(norm), padded())
    assert_as_stock(record, stock(layout, lambda: Encodes(norm), padded()))
    assert "cannot be pipelined" not in said


@on_ranks((2, 1))
@pytest.mark.cpu_only  # the emulated GPUs have no nested tensors
def test_a_head_trains_on_torchs_encoder_in_eval_mode(layout):
    def make():
        module = Encodes(norm=True)
        module.encoder.eval().requires_grad_(False)
        return module

    assert_close(layout.fit(make, padded()).module.state_dict(), layout.alone(make, padded()).module.state_dict())
