"""The losses reach loggers and callbacks without a call of `self.log`."""

import csv
import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from toy import SAMPLES, STAGES, Notebook, Toy, both_losses, on_ranks
from training import loader

RAW = {"square": [2.5, 12.5, 30.5, 56.5], "absolute": [1.5, 3.5, 5.5, 7.5]}


def read_events(logger):
    events = EventAccumulator(logger.log_dir, {"scalars": 0, "histograms": 0}).Reload()
    scalars = {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    histograms = {
        tag: [(e.step, (h := e.histogram_value).num, h.min, h.max, h.sum) for e in events.Histograms(tag)]
        for tag in events.Tags()["histograms"]
    }
    del scalars["epoch"]
    return scalars, histograms


def read_rows(logger):
    with Path(logger.log_dir, "metrics.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def column(rows, name):
    return [(int(row["step"]), float(row[name])) for row in rows if row[name]]


def board(layout):
    return TensorBoardLogger(layout.folder, default_hp_metric=False)


@on_ranks(*STAGES, (2, 2))
def test_tensorboard_has_the_hand_computed_values_under_the_documented_tags(layout):
    # Both layouts form the micro-batches 1 2, 3 4, 5 6 and 7 8, in that order. The second step doubles the samples.
    first = [SAMPLES] if layout.replicas == 1 else [SAMPLES[[0, 1, 4, 5]], SAMPLES[[2, 3, 6, 7]]]
    options = {"micro_batches": 4 // layout.replicas, "log_micro_batch_losses": True}
    flags = {"logger": (logger := board(layout))}
    run = layout.fit(Toy(learning_rate=0), first + [2 * batch for batch in first], first, flags, **options)
    if not run.trainer.is_global_zero:
        return
    scalars, histograms = read_events(logger)
    assert scalars == {
        "train_square": [(0, 25.5), (1, 102)],
        "train_absolute": [(0, 4.5), (1, 9)],
        "val_square": [(1, 25.5)],
        "val_absolute": [(1, 4.5)],
        **{f"micro_batch/train_square/{i}": [(0, x), (1, 4 * x)] for i, x in enumerate(RAW["square"])},
        **{f"micro_batch/train_absolute/{i}": [(0, x), (1, 2 * x)] for i, x in enumerate(RAW["absolute"])},
    }
    assert histograms == {
        "micro_batch/train_square": [(0, 4, 2.5, 56.5, 102), (1, 4, 10, 226, 408)],
        "micro_batch/train_absolute": [(0, 4, 1.5, 7.5, 18), (1, 4, 3, 15, 36)],
    }


@on_ranks((2, 1))
def test_micro_batch_losses_are_written_at_the_steps_of_the_other_values(layout):
    flags = {"logger": (logger := board(layout)), "log_every_n_steps": 2, "accumulate_grad_batches": 2}
    run = layout.fit(
        Toy(learning_rate=0), SAMPLES.split(4) * 5, flags=flags, micro_batches=2, log_micro_batch_losses=True
    )
    if run.trainer.is_global_zero:
        scalars, histograms = read_events(logger)
        assert scalars["train_square"] == [(1, 25.5), (3, 25.5)]
        assert scalars["micro_batch/train_square/3"] == [(1, 56.5), (3, 56.5)]
        assert [step for step, *_ in histograms["micro_batch/train_square"]] == [1, 3]


@on_ranks((2, 1))
def test_micro_batch_losses_are_logged_only_on_request(layout):
    layout.fit(Toy(), flags={"logger": (notebook := Notebook())})
    assert set(notebook.series) == {"train_square", "train_absolute", "epoch"}


@on_ranks((2, 1))
def test_the_histogram_leaves_out_what_is_not_finite(layout):
    module = Toy(lambda module, x: {**both_losses(module, x), "ratio": 4 / (x[0] - 3), "void": x[0] * math.nan})
    run = layout.fit(module, flags={"logger": (logger := board(layout))}, log_micro_batch_losses=True)
    if run.trainer.is_global_zero:
        scalars, histograms = read_events(logger)
        assert scalars["micro_batch/train_ratio/1"] == [(0, math.inf)]
        assert histograms["micro_batch/train_ratio"] == [(0, 3, -2, 2, 1)]
        assert "micro_batch/train_void" not in histograms


@on_ranks((2, 1))
def test_the_histogram_resolves_close_losses_and_takes_equal_or_huge_ones(layout):
    module = Toy(lambda module, x: {**both_losses(module, x), "close": 100 + x[0] ** 2 / 64, "huge": 1e30})
    run = layout.fit(module, flags={"logger": (logger := board(layout))}, log_micro_batch_losses=True)
    if run.trainer.is_global_zero:
        events = EventAccumulator(logger.log_dir).Reload()
        close, huge = (events.Histograms(f"micro_batch/train_{name}")[0].histogram_value for name in ("close", "huge"))
        filled = [limit for limit, count in zip(close.bucket_limit, close.bucket, strict=True) if count]
        assert filled == pytest.approx([100 + x**2 / 64 for x in (1, 3, 5, 7)], abs=0.03)  # a bin is 0.025 wide
        assert (huge.bucket_limit, huge.bucket) == ([1e30], [4])


@on_ranks(*STAGES)
def test_a_csv_file_has_training_validation_and_test(layout):
    logger = CSVLogger(layout.folder)
    run = layout.fit(Toy(learning_rate=0), validation=[SAMPLES], flags={"logger": logger}, log_micro_batch_losses=True)
    run.trainer.test(run.module, loader([SAMPLES]), verbose=False)
    if run.trainer.is_global_zero:
        rows = read_rows(logger)
        assert [column(rows, f"micro_batch/train_square/{i}") for i in range(4)] == [[(0, x)] for x in RAW["square"]]
        for prefix in "train", "val", "test":
            assert [value for _, value in column(rows, f"{prefix}_square")] == [25.5]


@on_ranks((2, 1))
def test_each_validation_loader_has_its_own_keys(layout):
    trainer, _ = layout.trainer(module := Toy())
    results = trainer.validate(module, [loader([half]) for half in SAMPLES.split(4)], verbose=False)
    assert [result[f"val_square/dataloader_idx_{index}"] for index, result in enumerate(results)] == [7.5, 43.5]


class LogsInTheStep(Toy):
    def training_step(self, batch, batch_idx):
        self.log("train_square", -1.0)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val_square", -2.0)
        return super().validation_step(batch, batch_idx)


class LogsInHooks(Toy):
    def on_train_batch_end(self, *_):
        self.log("train_square", -1.0)

    def on_validation_epoch_end(self):
        self.log("val_square", -2.0)


@on_ranks(*STAGES, (2, 2))
@pytest.mark.parametrize("make_module", [LogsInTheStep, LogsInHooks])
def test_a_key_that_the_user_logs_wins(layout, make_module):
    batches, flags = [SAMPLES] * layout.replicas, {"logger": (notebook := Notebook()), "max_epochs": 2}
    run = layout.fit(make_module(learning_rate=0), batches, batches, flags)
    assert run.metrics == {"train_square": -1, "val_square": -2, "train_absolute": 4.5, "val_absolute": 4.5}
    assert (notebook.values("train_square"), notebook.values("val_square")) == ([-1, -1], [-2, -2])


@on_ranks(*STAGES, (2, 2))
@pytest.mark.parametrize("key", ["train_absolute", "val_absolute"])
def test_checkpointing_early_stopping_and_the_scheduler_monitor_a_loss_that_is_not_trained_on(layout, key):
    class Plateau(Toy):
        def __init__(self):
            super().__init__(lambda module, x: {"square": 0 * module(x).mean(), "absolute": module.planned + 0 * x[0]})

        @property
        def planned(self):
            return [3.0, 1.0, 2.0, 2.0, 0.0][self.current_epoch]

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": key}

    best = ModelCheckpoint(monitor=key, filename=f"{{epoch}}-{{{key}:.1f}}")
    flags = {"max_epochs": 5, "enable_checkpointing": True, "callbacks": [best, EarlyStopping(key, patience=2)]}
    trainer = layout.fit(Plateau(), [SAMPLES] * layout.replicas, [SAMPLES] * layout.replicas, flags).trainer
    assert Path(best.best_model_path).name == f"epoch=1-{key}=1.0.ckpt"
    assert Path(best.best_model_path).exists()
    assert trainer.current_epoch == 4
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.01 / 4


ODD_NAMES = [
    "a/b",
    "../up",
    "a.b",
    "with space",
    'comma, "quote"',
    "two\nlines",
    "<b>bold</b>",
    "{0} %s",
    "損失",
    "step",
    "",
]


@on_ranks((2, 1))
def test_odd_loss_names_stay_text(layout):
    def step(module, x):
        loss = module(x).square().mean()
        return {name: loss + index for index, name in enumerate(ODD_NAMES)}

    flags = {"logger": (loggers := [board(layout), CSVLogger(layout.folder, name="csv")])}
    run = layout.fit(Toy(step), flags=flags, backward_loss="{0} %s", log_micro_batch_losses=True)
    assert run.metrics == {f"train_{name}": 25.5 + index for index, name in enumerate(ODD_NAMES)}
    if run.trainer.is_global_zero:
        (scalars, histograms), rows = read_events(loggers[0]), read_rows(loggers[1])
        for index, name in enumerate(ODD_NAMES):
            assert scalars[f"train_{name}"] == column(rows, f"train_{name}") == [(0, 25.5 + index)]
            assert scalars[f"micro_batch/train_{name}/0"] == [(0, 2.5 + index)]
            assert f"micro_batch/train_{name}" in histograms
        folders = {path.parent for path in layout.folder.rglob("*") if path.is_file()}
        assert folders == {Path(logger.log_dir) for logger in loggers}


@on_ranks((2, 1))
def test_a_loss_that_a_step_lacks_is_not_logged_for_that_step(layout):
    def step(module, x):
        return {name: loss for name, loss in both_losses(module, x).items() if name == "square" or x[0] < 10}

    flags = {"logger": (notebook := Notebook())}
    layout.fit(Toy(step, learning_rate=0), [SAMPLES, SAMPLES + 10, SAMPLES], flags=flags)
    assert notebook.series["train_absolute"] == [(0, 4.5), (2, 4.5)]
