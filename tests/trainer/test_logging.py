"""`self.log`, torchmetrics and the outputs of evaluation, against a stock Trainer on whole batches."""

import io
import re

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launching import launch
from training import CLASSES, Outputs, Stack, labelled, loader, make_trainer, one_process, seeded

TRAINING, VALIDATION = labelled(3, samples=7), labelled(2, seed=2) + labelled(1, samples=3, seed=3)


class Logs(Stack):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES, average="macro")
        self.early_mean = torchmetrics.MeanMetric()
        self.scores = torchmetrics.MetricCollection(
            [
                torchmetrics.AUROC("multiclass", num_classes=CLASSES),
                torchmetrics.F1Score("multiclass", num_classes=CLASSES),
            ]
        )
        self.kept = []

    def training_step(self, batch, batch_idx):
        hidden = self.blocks[0](batch[0])
        self.log("early", hidden.square().mean(), on_epoch=True)
        self.log("peak", hidden.max(), reduce_fx="max", on_epoch=True)
        self.log("samples", float(len(hidden)), reduce_fx=torch.sum, on_epoch=True)
        self.early_mean(hidden.detach())
        for block in self.blocks[1:]:
            hidden = block(hidden)
        logits = self.head(hidden)
        self.accuracy(logits, batch[1])
        loss = F.cross_entropy(logits, batch[1])
        self.log_dict({"loss": loss, "accuracy": self.accuracy, "early_mean": self.early_mean}, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.scores.update(logits.softmax(1), batch[1])
        self.log_dict(self.scores)
        self.log("held_out", F.cross_entropy(logits, batch[1]), sync_dist=True)
        self.kept.append(logits)
        return {
            "logits": logits,
            "right": (logits.argmax(1) == batch[1]).sum(),
            "names": list(map(str, batch[1].tolist())),
        }

    def on_validation_epoch_end(self):
        self.log("kept", torch.cat(self.kept).sum())
        self.kept.clear()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end


class History(L.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, *_):
        self.seen.append(
            {name: value.clone() for name, value in trainer.callback_metrics.items() if name != "train_loss"}
        )

    on_train_end = on_validation_end = on_train_batch_end


def logs_of(ranks, **flags):
    def work(folder):
        module, history, outputs = seeded(Logs), History(), Outputs()
        trainer = make_trainer(ranks, folder, {"micro_batches": 3}, max_epochs=2, callbacks=[history, outputs], **flags)
        trainer.fit(module, loader(TRAINING), loader(VALIDATION))
        later = [run(module, loader(VALIDATION), verbose=False) for run in (trainer.test, trainer.validate)]
        merged = [(output["logits"], output["right"], list(map(int, output["names"]))) for output in outputs.validation]
        return history.seen, later, merged

    return launch(ranks, work)


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 2, 4])
def test_every_rank_logs_what_a_stock_trainer_logs(stages):
    (expected,) = logs_of(1, strategy="auto")
    assert {"early_step", "peak_epoch", "accuracy_step", "MulticlassAUROC", "kept"} <= set().union(*expected[0])
    for logged in logs_of(stages):
        torch.testing.assert_close(logged, expected, rtol=1e-5, atol=1e-6)


def test_the_progress_bar_and_tensorboard_show_the_real_loss_at_four_stages():
    class Shows(Stack):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.log("shown", loss, prog_bar=True)
            return loss

    class Bar(TQDMProgressBar):
        screen = io.StringIO()

        def init_train_tqdm(self):
            bar = super().init_train_tqdm()
            bar.sp = self.screen.write
            return bar

    def work(folder):
        logger = TensorBoardLogger(folder)
        flags = {"logger": logger, "log_every_n_steps": 1, "enable_progress_bar": True, "callbacks": [Bar()]}
        trainer = make_trainer(4, folder, {"micro_batches": 4}, **flags)
        trainer.fit(seeded(Shows), loader(labelled()))
        if trainer.is_global_zero:
            return Bar.screen.getvalue(), [e.value for e in EventAccumulator(logger.log_dir).Reload().Scalars("shown")]

    (screen, scalars), expected = launch(4, work)[0], one_process(Shows, labelled()).losses
    assert scalars == pytest.approx(expected, rel=1e-5)
    shown = dict.fromkeys(float(value) for value in re.findall(r"shown=([^,\]]+)", screen))
    assert list(shown) == pytest.approx(expected, abs=0.006)  # the bar rounds to three figures


def test_callbacks_that_monitor_a_value_agree_on_every_rank():
    def work(folder):
        best, stop = ModelCheckpoint(monitor="held_out", mode="max"), EarlyStopping("held_out", min_delta=9, patience=2)
        trainer = make_trainer(2, folder, max_epochs=9, enable_checkpointing=True, callbacks=[best, stop])
        trainer.fit(seeded(Logs), loader(TRAINING), loader(TRAINING))
        return trainer.current_epoch, best.best_model_path.rpartition("/")[2]

    assert launch(2, work) == [(3, "epoch=0-step=3.ckpt")] * 2


def test_a_request_to_stop_from_late_in_the_step_reaches_every_rank():
    class Stops(Stack):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if batch_idx == 1:
                self.trainer.should_stop = True
            return loss

    def work(folder):
        trainer = make_trainer(2, folder)
        trainer.fit(Stops(), loader(labelled(5)))
        return trainer.global_step

    assert launch(2, work) == [2, 2]
