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
}
SOUND = {
    "means, sums and rows": lambda m, logits, labels: (
        m.log("mean", logits.mean()) or m.log("sum", logits.sum(), reduce_fx="sum") or {"rows": logits}
    ),
    "a stated weight": lambda m, logits, labels: {
        "x": F.cross_entropy(logits, labels, ignore_index=0),
        "loss_weight": (labels != 0).sum(),
    },
    "noise": lambda m, logits, labels: m.log("x", (logits + torch.randn_like(logits)).mean()),
}


class Validated(Stack):
    def __init__(self, judge):
        super().__init__()
        self.judge, self.sizes = judge, []

    def validation_step(self, batch, batch_idx):
        self.sizes.append(len(batch[0]))
        return self.judge(self, self(batch[0]), batch[1])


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
def test_evaluation_batches_stay_whole_if_splitting_would_change_the_results(layout, name):
    record, _ = validate(layout, lambda: Validated(STEPS[name]), labelled())
    assert_as_stock(record, stock(layout, lambda: Validated(STEPS[name]), labelled()))
    assert record.module.sizes == [8] * 3


@on_ranks((2, 1))
@pytest.mark.parametrize("name", SOUND)
def test_other_evaluation_batches_are_split(layout, name):
    assert validate(layout, lambda: Validated(SOUND[name]), labelled())[0].module.sizes == [2] * 12


@on_ranks((2, 1))
@pytest.mark.parametrize(
    ("options", "size", "warns"),
    [
        ({"evaluation_micro_batches": 2}, 4, False),
        ({"memory_limit": "1GB"}, 2, True),
        ({"memory_limit": "1GB", "evaluation_micro_batches": 1}, 8, False),
    ],
    ids=str,
)
def test_a_stated_count_holds_and_a_memory_limit_turns_the_change_into_a_warning(layout, options, size, warns):
    record, said = validate(layout, lambda: Validated(STEPS["a count"]), labelled(), **options)
    assert set(record.module.sizes) == {size}
    assert ("`PPAlignStrategy(evaluation_micro_batches=1)`" in said) == (warns and record.trainer.is_global_zero)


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
            assert sum(bool(row["drawn"]) for row in csv.DictReader(file)) == 4


LOSSES = {
    "contrastive": (lambda z, y: F.cross_entropy(z @ z.T, torch.arange(len(z))), True),
    "summed": (lambda z, y: F.cross_entropy(z, y, reduction="sum"), True),
    "a mean with dropout": (lambda z, y: F.cross_entropy(z, y), False),
}


@on_ranks((2, 1))
@pytest.mark.parametrize("name", LOSSES)
def test_a_training_loss_that_depends_on_the_split_gets_a_warning(layout, name):
    class Trained(Stack):
        def training_step(self, batch, batch_idx):
            return LOSSES[name][0](F.dropout(self(batch[0]), 0.5, self.training), batch[1])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = layout.fit(Trained, labelled(1))
    warned = any("`training_step` depends on how a batch is split" in str(warning.message) for warning in caught)
    assert warned == (LOSSES[name][1] and run.trainer.is_global_zero)
    assert all(module.training for module in run.module.modules())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@on_ranks((2, 1))
def test_the_trial_in_eval_mode_leaves_a_scripted_layer_training(layout):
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
def test_torchs_encoder_is_pipelined_in_evaluation_with_its_usual_results(layout, norm):
    record, said = validate(layout, lambda: Encodes(norm), padded())
    assert_as_stock(record, stock(layout, lambda: Encodes(norm), padded()))
    assert "cannot be pipelined" not in said


@on_ranks((2, 1))
def test_a_head_trains_on_torchs_encoder_in_eval_mode(layout):
    def make():
        module = Encodes(norm=True)
        module.encoder.eval().requires_grad_(False)
        return module

    assert_close(layout.fit(make, padded()).module.state_dict(), layout.alone(make, padded()).module.state_dict())
