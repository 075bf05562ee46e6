"""What Lightning users do. Each habit runs unchanged under the strategy and under DDP, in test_parity.py."""

import contextlib
import copy
import csv
import io
import itertools
import pickle
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import lightning as L
import peft
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch import callbacks, loggers, profilers
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from training import CLASSES, WIDTH, Stack, labelled, plain_block

HABITS = {}


class Habit(NamedTuple):
    run: Callable
    with_replicas: bool
    ddp_is_wrong: bool


def habit(name, with_replicas=False, ddp_is_wrong=False):
    """The name is that of a row in docs/compatibility.md. What the function returns is compared too.

    Where DDP with several replicas is no reference, all replicas get the same data, and one device is the reference.
    """
    return lambda run: HABITS.setdefault(name, Habit(run, with_replicas or ddp_is_wrong, ddp_is_wrong))


def data(samples=24, seed=1):
    return DataLoader(TensorDataset(*labelled(1, samples, seed)[0]), batch_size=4)


class Net(Stack):
    def __init__(self, block=None, optimizers=None):
        super().__init__(3, block)
        self.optimizers_for, self.learning_rate = optimizers, 0.05

    def configure_optimizers(self):
        if self.optimizers_for:
            return self.optimizers_for(self)
        trained = (parameter for parameter in self.parameters() if parameter.requires_grad)
        return torch.optim.SGD(trained, lr=self.learning_rate, momentum=0.9)

    def score(self, name, batch):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log(name, loss, prog_bar=True, sync_dist=True)
        return loss

    def training_step(self, batch, batch_idx):
        return self.score("fit", batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.score("val", batch)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.score("test", batch)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch[0])


def normed_block():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH), nn.Tanh())


def fit(user, module=Net, validation=True, resume=None, **flags):
    trainer = user.trainer(**flags)
    trainer.fit(user.build(module), data(), data(8, 2) if validation else None, ckpt_path=resume)
    return trainer


def only_fit(module=Net, **flags):
    return lambda user: fit(user, module, **flags).global_step


def saved(path, *keys):
    checkpoint = torch.load(path, weights_only=False)
    return [checkpoint[key] for key in ("global_step", "state_dict", *keys)]


@habit("`fit`, `validate`, `test` and `predict` in any order, repeated")
def _(user):
    trainer, module = user.trainer(), user.build(Net)
    results = [trainer.predict(module, data(8)), trainer.test(module, data(8), verbose=False)]
    for trainer.fit_loop.max_epochs in (1, 2):
        trainer.fit(module, data(), data(8, 2))
        results += [trainer.validate(module, data(8, 3), verbose=False), trainer.predict(module, data(8))]
    return results


@habit("`ckpt_path` in each of them")
def _(user):
    keeper = partial(callbacks.ModelCheckpoint, user.folder, monitor="val", save_last=True)
    fit(user, callbacks=[keeper()], max_epochs=1)
    trainer = fit(user, callbacks=[keeper()], resume="last")
    calls = partial(trainer.validate, verbose=False), partial(trainer.test, verbose=False), trainer.predict
    return [call(user.build(Net), data(8), ckpt_path="best") for call in calls]


@habit("Several loaders", with_replicas=True)
def _(user):
    trainer, module, loaders = user.trainer(), user.build(Net), [data(8, 2), data(16, 3)]
    trainer.fit(module, data(), loaders)
    return trainer.test(module, loaders, verbose=False), trainer.predict(module, loaders)


@habit("`CombinedLoader`")
def _(user):
    class Combines(Net):
        def training_step(self, batch, batch_idx):
            return self.score("first", batch["first"]) + self.score("second", batch["second"])

    loaders = CombinedLoader({"first": data(), "second": data(8, 2)}, "max_size_cycle")
    user.trainer().fit(user.build(Combines), loaders, CombinedLoader([data(8, 3), data(8, 4)], "sequential"))


@habit("Predictions, also where replicas have unequal numbers of batches", with_replicas=True)
def _(user):
    class Rows(Net):
        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return {"logits": self(batch[0]), "names": [f"class {label}" for label in batch[1].tolist()]}

    return user.trainer().predict(user.build(Rows), [data(9), data(17, 2)])


@habit("Predictions that are not one row for each sample")
def _(user):
    shapes = [
        lambda logits, index: (logits, index),
        lambda logits, index: torch.stack([logits, -logits]),
        lambda logits, index: [logits.sum(1), logits.amax(1)],
        lambda logits, index: logits.amax(),
        lambda logits, index: logits.mean(0)[:2],  # as long as a micro-batch
        lambda logits, index: [logits.amin().item(), logits.amax().item()],
    ]

    class Odd(Net):
        calls = 0

        def predict_step(self, batch, batch_idx, dataloader_idx):
            self.calls += len(batch[0])
            return shapes[dataloader_idx](self(batch[0]), batch_idx)

    return user.trainer().predict(user.build(Odd), [data(16)] * len(shapes)), user.module.calls


@habit("An evaluation step that takes another path, or generates")
def _(user):
    class Generates(Net):
        def predict_step(self, batch, batch_idx):
            hidden = batch[0]
            for _ in range(8):
                hidden = hidden.roll(1, 1) + self(hidden).mean(1, keepdim=True)
            return hidden

        def validation_step(self, batch, batch_idx):
            self.log("generated", self.predict_step(batch, batch_idx).square().mean(), sync_dist=True)

        def test_step(self, batch, batch_idx):
            self.log("short", self.blocks[0](self.blocks[2](batch[0])).mean(), sync_dist=True)

    trainer = fit(user, Generates)
    return trainer.test(user.module, data(8), verbose=False), trainer.predict(user.module, data(8))


@habit("Lists and counts that a step keeps on the module", with_replicas=True)
def _(user):
    totals = []

    class Collects(Net):
        def __init__(self):
            super().__init__()
            self.outputs, self.samples = [], 0

        def training_step(self, batch, batch_idx):
            self.samples += len(batch[0])
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.outputs.append(self(batch[0]))

        def on_validation_epoch_end(self):
            totals.append((self.samples, torch.cat(self.outputs), self.all_gather(self.outputs[0][0]).flatten()))
            self.outputs.clear()

    fit(user, Collects)
    return totals


@habit("torchmetrics, on the module or in a callback", with_replicas=True)
def _(user):
    class Measures(Net):
        def __init__(self):
            super().__init__()
            self.accuracy, self.seen = (
                torchmetrics.Accuracy("multiclass", num_classes=CLASSES),
                torchmetrics.SumMetric(),
            )

        def validation_step(self, batch, batch_idx):
            self.accuracy(logits := self(batch[0]), batch[1])
            self.seen.update(len(logits))
            self.log("accuracy", self.accuracy)
            return logits

    class Counts(L.Callback):
        def __init__(self):
            self.total = torchmetrics.SumMetric()

        def on_validation_start(self, trainer, module):
            self.late = {"rows": torchmetrics.CatMetric()}

        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.total.update(outputs)
            self.late["rows"].update(outputs)

        def on_validation_epoch_end(self, trainer, module):
            module.log("rows", float(len(self.late["rows"].compute())))

    fit(user, Measures, callbacks=[counts := Counts()])
    copies = pickle.loads(pickle.dumps(counts.total)), copy.deepcopy(user.module.seen)
    return counts.total.compute(), user.module.seen.compute(), [metric.dist_sync_fn for metric in copies]


@habit("`ModelCheckpoint`", with_replicas=True)
def _(user):
    best = callbacks.ModelCheckpoint(user.folder, "{epoch}-{val:.3f}", monitor="val", save_top_k=2, save_last=True)
    often = callbacks.ModelCheckpoint(user.folder, "{step}", every_n_train_steps=2, save_weights_only=True)
    fit(user, callbacks=[best, often], max_epochs=3).strategy.barrier()
    return {path.name: saved(path) for path in sorted(user.folder.iterdir())}, best.best_model_score


@habit("`OnExceptionCheckpoint`, for an exception in a step or on every rank")
def _(user):
    class Interrupts(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            raise LookupError

    with contextlib.suppress(LookupError):
        fit(user, callbacks=[Interrupts(), callbacks.OnExceptionCheckpoint(user.folder)])
    return saved(user.folder / "on_exception.ckpt", "optimizer_states")


@habit("`EarlyStopping`", with_replicas=True)
def _(user):
    return fit(user, callbacks=[callbacks.EarlyStopping("val", 10, patience=1)], max_epochs=9).current_epoch


@habit("`LearningRateMonitor`, parameter groups")
def _(user):
    def optimizers(module):
        groups = [{"params": module.head.parameters(), "lr": 0.1}, {"params": module.blocks.parameters()}]
        return torch.optim.SGD(groups, lr=0.02, momentum=0.5, weight_decay=0.1)

    fit(user, partial(Net, optimizers=optimizers), callbacks=[callbacks.LearningRateMonitor("step", True, True)])


@habit("Schedulers by step, epoch and plateau")
def _(user):
    def optimizers(module):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        steps = module.trainer.estimated_stepping_batches
        return [optimizer], [
            {"scheduler": lr_scheduler.CosineAnnealingLR(optimizer, 2 * steps), "interval": "step"},
            {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.8)},
            {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9), "monitor": "val"},
        ]

    return fit(user, partial(Net, optimizers=optimizers), max_epochs=3).optimizers[0].param_groups[0]["lr"]


@habit("Fused and foreach optimizers")
def _(user):
    for kind in ("fused", "foreach"):
        adam = partial(torch.optim.AdamW, lr=0.01, eps=1e-3, **{kind: True})
        fit(user, partial(Net, optimizers=lambda module, adam=adam: adam(module.parameters())), validation=False)


@habit("Manual optimization", with_replicas=True)
def _(user):
    class Steps(Manual):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.score("fit", batch))
            if batch_idx % 2:
                self.clip_gradients(self.optimizers(), 0.1, "norm")
                self.optimizers().step()
                self.optimizers().zero_grad()

    fit(user, Steps)


@habit("Steps that take `dataloader_iter`")
def _(user):
    class Fetches(Net):
        def training_step(self, dataloader_iter):
            return self.score("first", next(dataloader_iter)[0]) + self.score("second", next(dataloader_iter)[0])

        def score(self, name, batch):
            loss = F.cross_entropy(self(batch[0]), batch[1])
            self.log(name, loss, batch_size=len(batch[0]))
            return loss

    fit(user, Fetches, validation=False)


@habit("`LBFGS`")
def _(user):
    optimizers = partial(torch.optim.LBFGS, lr=0.1, max_iter=2)
    fit(user, partial(Net, optimizers=lambda module: optimizers(module.parameters())), max_steps=2)


@habit("`accumulate_grad_batches`, `GradientAccumulationScheduler`, clipping")
def _(user):
    fit(user, accumulate_grad_batches=3, gradient_clip_val=0.1)
    fit(user, callbacks=[callbacks.GradientAccumulationScheduler({1: 3})])


@habit("`BaseFinetuning`, unfreezing in the middle of a run", ddp_is_wrong=True)
def _(user):
    class Thaws(callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.blocks)

        def finetune_function(self, module, epoch, optimizer):
            if epoch:
                self.unfreeze_and_add_param_group(module.blocks[-epoch], optimizer, lr=0.1)

    fit(user, callbacks=[Thaws()], max_epochs=3).save_checkpoint(path := user.folder / "thawing.ckpt")
    fit(user, callbacks=[Thaws()], max_epochs=4, resume=path)


@habit("`WeightAveraging`, `EMAWeightAveraging`", with_replicas=True)
def _(user):
    def make():
        return [callbacks.EMAWeightAveraging(decay=0.5), callbacks.ModelCheckpoint(user.folder, save_last=True)]

    fit(user, callbacks=make())
    fit(user, callbacks=make(), max_epochs=3, resume="last")
    averaging = callbacks.WeightAveraging(use_buffers=False)
    trainer = fit(user, partial(Net, normed_block), callbacks=[averaging], options={"micro_batches": 1})
    results = trainer.validate(user.module, data(8), verbose=False)
    return results, saved(user.folder / "last.ckpt", "current_model_state", "averaging_state")


@habit("`ModelPruning`", with_replicas=True)
def _(user):
    def prune(**options):
        return callbacks.ModelPruning(amount=0.2, make_pruning_permanent=True, **options)

    saving = callbacks.ModelCheckpoint(user.folder, save_last=True)
    fit(
        user, callbacks=[prune(pruning_fn="l1_unstructured", use_lottery_ticket_hypothesis=False), saving], max_epochs=3
    )
    rows = {"pruning_norm": 2, "pruning_dim": 0, "parameter_names": ["weight"], "use_global_unstructured": False}
    fit(user, callbacks=[prune(pruning_fn="ln_structured", prune_on_train_epoch_end=False, **rows)])
    return saved(user.folder / "last.ckpt", "state_dict")


@habit("`StochasticWeightAveraging`")
def _(user):
    averaging = callbacks.StochasticWeightAveraging(0.02, swa_epoch_start=2, annealing_epochs=1)
    fit(user, partial(Net, normed_block), callbacks=[averaging], max_epochs=3, options={"micro_batches": None})
    averaging = callbacks.StochasticWeightAveraging(0.02, swa_epoch_start=2, annealing_epochs=1)
    fit(user, callbacks=[averaging, callbacks.ModelCheckpoint(user.folder, save_last=True)], max_epochs=3)
    return saved(user.folder / "last.ckpt", "callbacks")[2]["StochasticWeightAveraging"]["average_model_state"]


@habit("`ModelSummary`, with an `example_input_array`")
def _(user):
    tables = []

    class Summary(callbacks.ModelSummary):
        summarize = staticmethod(lambda *table, **_: tables.append(table))

    class Exemplified(Net):
        def __init__(self):
            super().__init__()
            self.example_input_array = torch.ones(2, WIDTH)

    return fit(user, Exemplified, callbacks=[Summary(-1)], enable_model_summary=True).strategy.broadcast(tables)


@habit("`BasePredictionWriter`", with_replicas=True)
def _(user):
    written = []

    class Writer(callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, batch, batch_idx, dataloader_idx):
            written.append((prediction, indices))

        def write_on_epoch_end(self, trainer, module, predictions, indices):
            written.append((predictions, indices))

    user.trainer(callbacks=[Writer("batch_and_epoch")]).predict(user.build(Net), data(9), return_predictions=False)
    return written


@habit("`TQDMProgressBar`, `RichProgressBar`")
def _(user):
    shown = []
    for bar in (callbacks.TQDMProgressBar(), callbacks.RichProgressBar()):
        with contextlib.redirect_stdout(io.StringIO()) as screen:
            trainer = fit(user, callbacks=[bar], enable_progress_bar=True, max_epochs=1)
        shown += [trainer.progress_bar_metrics, trainer.strategy.broadcast("fit" in screen.getvalue())]
    return shown


@habit("`ThroughputMonitor`", with_replicas=True)
def _(user):
    trainer = user.trainer(callbacks=[callbacks.ThroughputMonitor(lambda batch: len(batch[0]), window_size=2)])
    trainer.fit(user.build(Net), data())
    series = trainer.strategy.broadcast(trainer.logger.series)
    rates = {name: values[-1][1] for name, values in series.items() if name.endswith("_per_sec")}
    for name in (*rates, "train/time"):
        trainer.logger.series.pop(name, None)
        trainer.callback_metrics.pop(name, None)
    return {name: rate / rates["train/device/batches_per_sec"] for name, rate in rates.items()}


@habit("The simple, advanced and PyTorch profilers")
def _(user):
    for kind in (profilers.SimpleProfiler, profilers.AdvancedProfiler, profilers.PyTorchProfiler):
        trainer = fit(user, profiler=kind(user.folder, kind.__name__), validation=False)
    trainer.strategy.barrier()
    return [
        "training_step" in path.read_text()
        for path in user.folder.glob("*Profiler*.txt")
        if path.stem[-2:] in ("-0", "er")
    ]


@habit("`TensorBoardLogger`, `CSVLogger`")
def _(user):
    board, table = loggers.TensorBoardLogger(user.folder, version=0), loggers.CSVLogger(user.folder, "csv", version=0)
    fit(user, logger=[board, table]).strategy.barrier()
    events = EventAccumulator(board.log_dir).Reload()
    with open(f"{table.log_dir}/metrics.csv") as file:
        rows = [{name: float(row[name] or -1) for name in ("step", "fit", "val")} for row in csv.DictReader(file)]
    return rows, [[(event.step, event.value) for event in events.Scalars(name)] for name in ("fit", "val")]


@habit("`LearningRateFinder`")
def _(user):
    finder = callbacks.LearningRateFinder(max_lr=0.1, num_training_steps=14)
    fit(user, callbacks=[finder])
    return finder.optimal_lr.results


@habit("`Tuner.lr_find`", ddp_is_wrong=True)
def _(user):
    trainer, module = user.trainer(), user.build(Net)
    finder = Tuner(trainer).lr_find(module, data(), data(8), num_training=4, update_attr=False)
    trainer.fit(module, data(), data(8))
    return finder.results


habit("`fast_dev_run`")(only_fit(fast_dev_run=2))
habit("`overfit_batches`")(only_fit(overfit_batches=2))
habit("`val_check_interval`, in batches")(only_fit(val_check_interval=2, check_val_every_n_epoch=None))
habit("`max_steps`")(only_fit(max_steps=4))


@habit("`limit_*_batches`")
def _(user):
    limits = {"limit_train_batches": 0.7, "limit_val_batches": 1, "limit_test_batches": 2, "limit_predict_batches": 1}
    trainer = fit(user, **limits)
    return trainer.test(user.module, data(), verbose=False), trainer.predict(user.module, data())


@habit("`max_time`, and `val_check_interval` as a time", with_replicas=True)
def _(user):
    class Hurries(L.Callback):
        """An hour passes in the second batch, and a day in the fourth. The later stages' clocks stand still."""

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if trainer.global_rank < user.replicas:
                hours.append({1: 1, 3: 24}.get(trainer.global_step, 0))

    hours, clock = [], time.monotonic
    time.monotonic = lambda: clock() + 3600 * sum(hours)
    try:
        flags = {"max_time": timedelta(hours=9), "val_check_interval": timedelta(minutes=30), "max_epochs": 9}
        return fit(user, callbacks=[Hurries()], **flags).global_step
    finally:
        time.monotonic = clock


@habit("A step that returns None", ddp_is_wrong=True)
def _(user):
    class Skips(Net):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else super().training_step(batch, batch_idx)

    fit(user, Skips)


@habit("LoRA through `peft`")
def _(user):
    def adapted():
        module, config = Net(), peft.LoraConfig(r=2, target_modules=r".*\.0", init_lora_weights=False)
        module.blocks = nn.ModuleList([peft.get_peft_model(nn.Sequential(*module.blocks), config)])
        return module

    fit(user, adapted)


@habit("Blocks under `torch.compile`")
def _(user):
    wrapped = itertools.cycle([True, False])

    def block():
        plain = plain_block()
        return (
            torch.compile(plain, backend="aot_eager") if next(wrapped) else plain.compile(backend="aot_eager") or plain
        )

    fit(user, partial(Net, block))


def _refused(module=Net, **flags):
    return lambda user: fit(user, module, **{name: make() for name, make in flags.items()})


class Manual(Net):
    automatic_optimization = False


def compiled_whole():
    return torch.compile(Net(), backend="eager")


# A row of the manual -> what the error must say, and a run that meets it.
REFUSED = {
    "`bitwise=True` with manual optimization": (
        "manual optimization",
        _refused(Manual, options=lambda: {"bitwise": True}),
    ),
    "`ZeroRedundancyOptimizer`": (
        "ZeroRedundancyOptimizer",
        _refused(partial(Net, optimizers=lambda module: ZeroRedundancyOptimizer(module.parameters(), torch.optim.SGD))),
    ),
    "`torch.compile` of the whole LightningModule": (
        "torch.compile",
        lambda user: user.trainer().fit(compiled_whole(), data()),
    ),
    "`ModelPruning` with weight averaging": (
        "ModelPruning with weight averaging",
        _refused(callbacks=lambda: [callbacks.ModelPruning("l1_unstructured"), callbacks.WeightAveraging()]),
    ),
    "`ModelPruning` or lazy layers, where the model is never whole": (
        "ModelPruning",
        _refused(
            callbacks=lambda: [callbacks.ModelPruning("l1_unstructured")],
            options=lambda: {"state_dict_type": "sharded"},
        ),
    ),
}
