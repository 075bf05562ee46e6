"""With `overlap_accumulation=True` a run gives what the stock Trainer gives, and each hook sees what it would."""

import copy
import logging
import warnings
from argparse import Namespace
from datetime import timedelta

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import BaseFinetuning, GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.testing import assert_close

from lightning_pp import PPAlignStrategy
from lightning_pp._compat import lightning_internals
from lightning_pp._compat.patching import patched
from lightning_pp.errors import PipelineError
from lightning_pp.runtime.pipeline import Pipeline
from toy import Notebook, on_ranks
from training import CLASSES, WIDTH, Stack, labelled, loader, make_trainer, seeded

WINDOW, BATCHES = 4, 14
ALONE, OVERLAPPED = [1] * WINDOW, [1, 1, 1, 1, 4, 4, 2]  # the sizes of the groups; the first window is only watched
SCALE = [1.0]


class Rich(Stack):
    """It has batch norm, a loss that mixes samples, its `batch_idx` in the loss, metrics, logs and side effects."""

    def __init__(self):
        super().__init__(4, lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH, False), nn.BatchNorm1d(WIDTH), nn.Tanh()))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)
        self.largest = torchmetrics.CatMetric()
        self.register_buffer("seen", torch.zeros(()))
        self.kept, self.latest = [], -1

    def training_step(self, batch, batch_idx):
        logits = self(batch[0] * (1 + batch_idx / 10))
        loss = F.cross_entropy(logits, batch[1]).sqrt() + logits.std(0).mean()
        self.accuracy(logits, batch[1])
        self.largest.update(logits.detach().max())
        self.seen += len(logits)
        self.kept.append(loss.detach())
        self.latest = batch_idx
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        return {"loss": loss, "logits": logits.detach(), "index": batch_idx}

    def validation_step(self, batch, batch_idx):
        self.log("validation", F.cross_entropy(self(batch[0]), batch[1]))

    def on_train_batch_end(self, *arguments):
        largest = self.largest.compute().unique()  # the stock Trainer's ranks gather each other's copies
        self.view = [self.accuracy.compute(), largest, self.seen.clone(), len(self.kept), self.latest]


class Diary(L.Callback):
    """Writes down each hook with what it can see."""

    def __init__(self):
        self.names, self.seen = [], []

    def note(self, name, trainer, module, *more):
        ours = ("train_loss", "val_loss")
        logged = {key: value.clone() for key, value in trainer.callback_metrics.items() if key not in ours}
        self.names.append((name, trainer.fit_loop.batch_idx, trainer.global_step, trainer.is_last_batch))
        self.seen.append([logged, copy.deepcopy(getattr(module, "view", 0)), *more])

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.note("start", trainer, module, batch, batch_idx)

    def on_before_backward(self, trainer, module, loss):
        self.note("backward", trainer, module)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.note("update", trainer, module)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        own = {key: value for key, value in (outputs or {}).items() if key in ("logits", "index")}
        self.note("end", trainer, module, own, batch, batch_idx)

    def on_validation_end(self, trainer, module):
        self.note("validation", trainer, module)

    def on_train_epoch_end(self, trainer, module):
        self.note("epoch", trainer, module)


class Fit:
    def __init__(self, layout, make, is_stock, data=None, flags=dict, resume=None, validates=False, **options):
        """`flags()` makes the Trainer's flags, and `data(trainer)` the loader."""
        self.module, self.diary, self.notebook, self.groups = seeded(make), Diary(), Notebook(), []
        own = {"accumulate_grad_batches": WINDOW, "num_sanity_val_steps": 0, "log_every_n_steps": 1, **flags()}
        own |= {"callbacks": [self.diary, *own.get("callbacks", ())], "logger": self.notebook}
        own |= {"limit_val_batches": 1.0 * validates, **({"strategy": "auto"} if is_stock else {})}
        options = {"stages": layout.stages, "overlap_accumulation": True, "timeout": 40, **options}
        ranks, rank, stock = 1 if is_stock else layout.stages * layout.replicas, rank_zero_only.rank, Pipeline.run
        self.trainer = trainer = make_trainer(ranks, layout.folder / str(is_stock), options, **own)

        def run(pipeline, task, batch, stopwatch):
            outcome = stock(pipeline, task, batch, stopwatch)
            self.groups += [len(batch) if task.overlaps else 0] * task.training
            return outcome

        source = L.LightningDataModule()
        source.train_dataloader = lambda: data(trainer) if data else loader(labelled(BATCHES, 6))
        source.val_dataloader = lambda: loader(labelled(2, 6, seed=2))
        with warnings.catch_warnings(record=True) as caught, patched([(Pipeline, "run", run)]):
            warnings.simplefilter("always")
            trainer.fit(self.module, datamodule=source, ckpt_path=resume)
        self.warnings = [str(each.message) for each in caught if "overlap_accumulation" in str(each.message)]
        rank_zero_only.rank = rank


def compare(layout, make, groups=OVERLAPPED, warning=None, **arguments):
    ours, stock = (Fit(layout, make, is_stock, **arguments) for is_stock in (False, True))
    assert_close(ours.module.state_dict(), stock.module.state_dict())
    assert ours.diary.names == stock.diary.names
    assert_close(ours.diary.seen, stock.diary.seen)
    for key in stock.notebook.series.keys() - {"epoch"}:  # every write has that, also the timeline's
        assert_close(*(torch.tensor(each.notebook.series[key]) for each in (ours, stock)))
    assert groups is None or ours.groups == groups
    if rank_zero_only.rank == 0:
        assert [warning in each for each in ours.warnings] == [True] * bool(warning), ours.warnings
    return ours, stock


def with_hooks(base=Stack, **methods):
    return type("Hooked", (base,), methods)


@pytest.mark.slow
@on_ranks((2, 1))
@pytest.mark.parametrize(
    "options", [{}, {"schedule": "1f1b", "recompute": True}, {"schedule": "auto", "timeline": True}], ids=str
)
def test_weights_logs_and_hooks_are_the_stock_trainers(layout, options):
    flags = {"max_epochs": 2, "gradient_clip_val": 0.5}
    compare(layout, Rich, [*OVERLAPPED, 4, 4, 4, 2], flags=lambda: flags, **options)


@on_ranks((2, 1))
def test_batches_of_any_size_and_none_come_from_a_stream(layout):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            for index, (inputs, labels) in enumerate(labelled(BATCHES, 6)):
                yield None if index == 9 else (inputs[: 2 + index % 4], labels[: 2 + index % 4])

    compare(layout, Rich, [*ALONE, 4, 1, 2, 2], data=lambda trainer: loader(Stream()))


@on_ranks((2, 1))
def test_an_empty_batch_runs_alone_and_a_last_batch_of_none_drops_its_window(layout):
    def step(self, batch, batch_idx):
        return Stack.training_step(self, batch, batch_idx) if len(batch[0]) else None

    batches = labelled(BATCHES, 1)
    batches[5], batches[11] = (batches[5][0][:0], batches[5][1][:0]), None
    compare(layout, with_hooks(training_step=step), [*ALONE, 1, 1, 2, 3, 2], data=lambda trainer: loader(batches))


@on_ranks((2, 1))
def test_a_later_batch_may_take_a_new_path(layout):
    def step(self, batch, batch_idx):
        hidden = first = self.blocks[0](batch[0])
        for block in self.blocks[2 if batch_idx == 6 else 1 :]:
            hidden = block(hidden)
        if batch_idx == 9:
            self.note = batch_idx
        return self.loss(hidden + first if batch_idx == 10 else hidden, batch[1])

    def end(self, *arguments):
        self.view = getattr(self, "note", 0)

    compare(layout, with_hooks(training_step=step, on_train_batch_end=end))


@on_ranks((2, 1))
def test_a_timed_validation_waits_for_the_windows_end(layout):
    flags = {"val_check_interval": timedelta(hours=1)}

    def expire(self, batch, batch_idx):
        self.trainer._last_val_time -= 3600 * (batch_idx == 5)

    ours = Fit(layout, with_hooks(Rich, on_train_batch_start=expire), False, flags=lambda: flags, validates=True)
    assert [entry[1] for entry in ours.diary.names if entry[0] == "validation"] == [7]
    assert ours.groups == OVERLAPPED


@on_ranks((2, 1))
def test_a_loader_may_fill_the_same_memory(layout):
    def data(trainer):
        memory = torch.empty(6, WIDTH)
        batches = labelled(BATCHES, 6)
        return torch.utils.data.DataLoader(batches, None, collate_fn=lambda each: (memory.copy_(each[0]), each[1]))

    ours, stock = (Fit(layout, Stack, is_stock, data) for is_stock in (False, True))
    assert_close(ours.module.state_dict(), stock.module.state_dict())
    assert ours.groups == OVERLAPPED


@on_ranks((2, 1))
def test_a_step_may_return_none_or_a_weight(layout):
    def skipping(self, batch, batch_idx):
        return None if batch_idx in (5, 8, 11) else Stack.training_step(self, batch, batch_idx)

    def weighted(self, batch, batch_idx):
        return {"loss": Stack.training_step(self, batch, batch_idx), "loss_weight": batch_idx + 1}

    def scaled(self, batch, batch_idx):
        window = range(batch_idx // WINDOW * WINDOW, min(BATCHES, (batch_idx // WINDOW + 1) * WINDOW))
        return Stack.training_step(self, batch, batch_idx) * WINDOW * (batch_idx + 1) / (sum(window) + len(window))

    compare(layout, with_hooks(training_step=skipping))
    ours = Fit(layout, with_hooks(training_step=weighted), False)
    assert_close(ours.module.state_dict(), Fit(layout, with_hooks(training_step=scaled), True).module.state_dict())
    assert ours.groups == OVERLAPPED


@on_ranks((2, 1))
@pytest.mark.parametrize(
    ("flags", "groups"),
    [
        ({"max_steps": 2}, [*ALONE, 4]),
        ({"val_check_interval": 3}, [*ALONE, 2, 2, 1, 3, 2]),
        ({"limit_train_batches": 11}, [*ALONE, 4, 3]),
    ],
    ids=str,
)
def test_a_group_ends_where_the_trainer_pauses(layout, flags, groups):
    compare(layout, Rich, groups, flags=lambda: flags, validates=True)


@on_ranks((2, 1))
@pytest.mark.parametrize("how", ["step", "hook", "-1"])
def test_a_stop_in_mid_window_leaves_the_state_of_that_batch(layout, how):
    class Stopping(Rich):
        def training_step(self, batch, batch_idx):
            output = super().training_step(batch, batch_idx)
            self.trainer.should_stop |= how == "step" and batch_idx == 9
            return output

        def on_train_batch_start(self, batch, batch_idx):
            self.trainer.should_stop |= how == "hook" and batch_idx == 9
            return -1 if how == "-1" and batch_idx == 10 else None

    groups = [*ALONE, 4, 4] + [4, 4, 4] * (how == "-1")
    compare(layout, Stopping, groups, flags=lambda: {"max_epochs": 2}, validates=True)


@on_ranks((2, 1))
def test_the_step_and_the_transfer_hooks_see_their_batchs_position(layout):
    class Placed(Stack):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + self.trainer.fit_loop.batch_idx / 10, batch[1]

        def training_step(self, batch):
            factor = 1 + self.trainer.fit_loop.total_batch_idx / 10 + self.trainer.is_last_batch
            return super().training_step((batch[0] * factor, batch[1]), 0)

    compare(layout, Placed)


@on_ranks((2, 1))
def test_gradient_hooks_get_the_stock_scale(layout):
    def make():
        module = Stack()
        module.blocks[1][0].weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
        return module

    compare(layout, make)


@pytest.mark.slow
@on_ranks((2, 1))
def test_the_windows_length_may_change_between_epochs(layout):
    def flags():
        return {"max_epochs": 3, "accumulate_grad_batches": 1, "callbacks": [GradientAccumulationScheduler({1: 7})]}

    compare(layout, Stack, [0] * 14 + [1] * 7 + [7] * 3, "is 1", flags=flags)


@on_ranks((2, 1))
def test_a_loss_scaler_skips_the_window_that_overflows(layout):
    def step(self, batch, batch_idx):
        with torch.autocast("cpu", enabled=False):
            return Stack.training_step(self, batch, batch_idx) * (1e38 if batch_idx == 6 else 1)

    def flags():
        return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")), "gradient_clip_val": 0.1}

    ours, stock = compare(layout, with_hooks(training_step=step), flags=flags)
    assert ours.trainer.scaler.get_scale() == stock.trainer.scaler.get_scale() == 2**15


class Tracked(Stack):
    """Its hooks keep things that the step does not read, and set what it reads once a window."""

    def __init__(self):
        super().__init__()
        self.mean, self.losses, self.alpha = torchmetrics.MeanMetric(), [], 1.0
        self.register_buffer("tokens", torch.zeros(()))

    def on_train_batch_start(self, batch, batch_idx):
        self.index, self.alpha = batch_idx, 1 + self.global_step / 2
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * batch_idx

    def training_step(self, batch, batch_idx):
        return self.alpha * super().training_step(batch, batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.mean.update(batch_idx)
        self.losses.append(outputs["loss"])
        self.tokens += 1
        self.view = self.mean.compute()


@on_ranks((2, 1))
def test_hooks_may_change_what_the_step_does_not_read(layout):
    compare(layout, Tracked)


class Reader(Rich):
    """Its step reads much that a hook might change."""

    def __init__(self):
        super().__init__()
        self.alpha, self.settings = 1.0, Namespace(beta=1.0)
        self.teacher = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.register_buffer("shift", torch.zeros(()))
        SCALE[0] = 1.0

    def on_train_start(self):
        self.trainer.gamma, self.trainer.shared = 1.0, {"delta": 1.0}

    def training_step(self, batch, batch_idx):
        inputs = self.teacher(batch[0]) * self.alpha * self.settings.beta + self.shift
        inputs = inputs * self.trainer.gamma * self.trainer.shared["delta"]
        inputs = inputs.sin() * SCALE[0] + self.trainer.optimizers[0].param_groups[0]["lr"]
        return super().training_step((inputs.sin(), batch[1]), batch_idx)


CHANGES = {
    "self.alpha": lambda module, batch: setattr(module, "alpha", module.alpha + 0.5),
    "self.settings": lambda module, batch: setattr(module.settings, "beta", module.settings.beta + 0.5),
    "trainer.gamma": lambda module, batch: setattr(module.trainer, "gamma", module.trainer.gamma + 0.5),
    "trainer.shared": lambda module, batch: module.trainer.shared.update(delta=module.trainer.shared["delta"] + 0.5),
    "self.shift": lambda module, batch: module.shift.add_(0.5),
    "self.teacher.weight": lambda module, batch: module.teacher.weight.data.mul_(0.9),
    "self.kept": lambda module, batch: module.kept.clear(),
    "SCALE": lambda module, batch: SCALE.insert(0, SCALE.pop() + 0.5),
    "lr": lambda module, batch: (group := module.trainer.optimizers[0].param_groups[0]).update(lr=0.9 * group["lr"]),
    "the batch": lambda module, batch: batch[0].mul_(2),
    "training": lambda module, batch: module.blocks[0].train(not module.blocks[0].training),
}


@on_ranks((2, 1))
@pytest.mark.parametrize(("name", "begins"), [("self.alpha", 1), ("the batch", 1), *((name, 6) for name in CHANGES)])
def test_a_hook_that_changes_what_the_step_reads_ends_the_overlap(layout, name, begins):
    def change(self, batch, batch_idx):
        if batch_idx >= begins:
            CHANGES[name](self, batch)

    groups = [1] + [0] * 7 if begins == 1 else [*ALONE, 4, 2, 0, 0]  # the late one runs two batches again
    flags = {"limit_train_batches": 8}
    compare(layout, with_hooks(Reader, on_train_batch_start=change), groups, name, flags=lambda: flags)


@on_ranks((2, 1))
def test_running_a_window_again_keeps_the_hooks_harmless_changes(layout):
    def start(self, batch, batch_idx):
        Tracked.on_train_batch_start(self, batch, batch_idx)
        self.alpha += batch_idx == 7

    compare(layout, with_hooks(Tracked, on_train_batch_start=start), [*ALONE, 4, 3] + [0] * 7, "self.alpha")


@on_ranks((2, 1))
def test_a_hook_that_steers_the_dataset_ends_the_overlap(layout):
    class Curriculum(list):
        noise = 0.0

        def __getitem__(self, index):
            inputs, labels = super().__getitem__(index)
            return inputs + self.noise, labels

    def end(self, outputs, batch, batch_idx):
        self.trainer.train_dataloader.dataset.dataset.noise = batch_idx / 10

    def data(trainer):
        return loader(torch.utils.data.Subset(Curriculum(labelled(6, 1)), range(6)))

    compare(layout, with_hooks(on_train_batch_end=end), [1] + [0] * 5, "Curriculum.noise", data=data)


class Steering(Stack):
    """Its batches depend on it, and not its step."""

    def __init__(self):
        super().__init__()
        self.noise, self.augment, self.alpha = 0.0, nn.LeakyReLU(0.5), 1.0
        SCALE[0] = 1.0

    def collate(self, batch):
        return batch[0] + self.noise, batch[1]

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.alpha


def collated(trainer):
    return torch.utils.data.DataLoader(labelled(8, 6), None, collate_fn=trainer.lightning_module.collate)


def augmented(self, batch, dataloader_idx):
    return self.augment(batch[0] + self.noise) * SCALE[0], batch[1]


def steering(name, begins, **methods):
    def end(self, outputs, batch, batch_idx):
        if batch_idx >= begins:
            self.alpha += name == "self.alpha"
            self.noise += name == "self.noise"
            self.augment.negative_slope += name == "self.augment.negative_slope"
            SCALE[0] += name == "SCALE"

    return with_hooks(Steering, on_train_batch_end=end, **methods)


@on_ranks((2, 1))
def test_a_hook_that_changes_what_the_loader_reads_ends_the_overlap(layout):
    compare(layout, steering("self.noise", 0), [1] + [0] * 7, "self.noise", data=collated)
    with pytest.raises(PipelineError, match=r"a hook changes `self\.noise`"):
        Fit(layout, steering("self.noise", 5), False, collated)


@on_ranks((2, 1))
def test_a_step_that_changes_what_the_loader_reads_ends_the_overlap(layout):
    def step(self, batch, batch_idx):
        self.noise = batch_idx / 10
        return Stack.training_step(self, batch, batch_idx)

    compare(layout, with_hooks(Steering, training_step=step), [1] + [0] * 7, "self.noise", data=collated)


@on_ranks((2, 1))
@pytest.mark.parametrize("name", ["self.noise", "self.augment.negative_slope", "SCALE"])
def test_a_hook_that_changes_what_a_transfer_hook_reads_ends_the_overlap(layout, name):
    def data(trainer):
        return loader(labelled(8, 6))

    compare(layout, steering(name, 0, on_after_batch_transfer=augmented), [1] + [0] * 7, name, data=data)
    with pytest.raises(PipelineError, match=f"a hook changes `{name}`"):
        Fit(layout, steering(name, 5, on_after_batch_transfer=augmented), False, data)


@on_ranks((2, 1))
def test_a_window_runs_again_after_a_change_that_its_batches_do_not_depend_on(layout):
    make = steering("self.alpha", 5, on_after_batch_transfer=augmented)
    compare(layout, make, [*ALONE, 4, 2, 0, 0], "self.alpha", data=collated)


@on_ranks((2, 1))
def test_a_window_runs_again_on_its_batches_as_they_were(layout):
    def end(self, outputs, batch, batch_idx):
        batch[0].mul_(3)
        self.alpha += batch_idx == 5

    ours, stock = (Fit(layout, with_hooks(Steering, on_train_batch_end=end), is_stock) for is_stock in (False, True))
    assert_close(ours.module.state_dict(), stock.module.state_dict())
    assert max(ours.groups) == WINDOW


@on_ranks((2, 1))
def test_an_output_may_hold_a_list_or_a_buffer_that_the_step_changes(layout):
    class Returning(Stack):
        def __init__(self):
            super().__init__()
            self.indices, self.shown = [], []
            self.register_buffer("samples", torch.zeros(1))

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.indices.append(batch_idx)
            self.samples += len(batch[0])
            return {"loss": loss, "indices": self.indices, "samples": self.samples}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.shown.append((list(outputs["indices"]), outputs["samples"].item()))

    ours, stock = (Fit(layout, Returning, is_stock) for is_stock in (False, True))
    assert ours.module.shown == stock.module.shown
    assert max(ours.groups) == WINDOW


@on_ranks((2, 1))
def test_the_cuts_follow_unfreezing(layout):
    class Wide(Stack):
        def __init__(self):
            super().__init__(12, lambda: nn.Linear(256, 256))
            self.head, self.view, self.held = nn.Linear(256, CLASSES), 0, set()

        def on_train_batch_end(self, *arguments):
            self.held.add(sum(type(each) is nn.Parameter for each in self.parameters()))

        def configure_optimizers(self):
            return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], lr=0.05, momentum=0.9)

    class Thaws(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.blocks[:9])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.blocks[:9], optimizer)

    def flags():
        return {"max_epochs": 2, "callbacks": [Thaws()]}

    batches = [(inputs.repeat(1, 256 // WIDTH), labels) for inputs, labels in labelled(8, 128)]
    arguments = {"data": lambda trainer: loader(batches), "flags": flags, "schedule": "1f1b"}
    ours, _ = compare(layout, Wide, [*ALONE, 4, 4, 4], **arguments)
    assert len(ours.module.held) == 2


@on_ranks((2, 1))
def test_a_late_read_of_what_hooks_change_ends_the_overlap(layout):
    def step(self, batch, batch_idx):
        return Stack.training_step(self, batch, batch_idx) * (self.index if batch_idx > 5 else 1)

    compare(layout, with_hooks(Tracked, training_step=step), [*ALONE] + [0] * 10, "self.index")


class Counting(Stack):
    count = 0

    def training_step(self, batch, batch_idx):
        loss = super().training_step((batch[0] * (1 + self.count), batch[1]), batch_idx)
        self.count += 1
        return loss


class Annealing(Stack):
    """Its counter has no effect at first, so planning cannot see that it is read."""

    def __init__(self):
        super().__init__()
        self.count = self.blocks[0].count = 0

    def training_step(self, batch, batch_idx):
        loss = super().training_step((batch[0] * (3 if self.count > 5 else 1), batch[1]), batch_idx)
        self.count += 1
        return loss


class AnnealingALayer(Annealing):
    def training_step(self, batch, batch_idx):
        loss = Stack.training_step(self, (batch[0] * (1 + self.blocks[0].count // 6), batch[1]), batch_idx)
        self.blocks[0].count += 1
        return loss


class Restarting(Annealing):
    def training_step(self, batch, batch_idx):
        self.count += 1
        loss = Stack.training_step(self, (batch[0] * self.count, batch[1]), batch_idx)
        if batch_idx == 5:
            self.count = 0
        return loss


class Monitoring(Stack):
    def training_step(self, batch, batch_idx):
        factor = float(self.trainer.callback_metrics.get("latest", 1.0))
        loss = super().training_step(batch, batch_idx)
        self.log("latest", loss)
        return loss * factor


class TwoViews(Rich):
    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), self(batch[0].flip(1)))

    def on_train_batch_end(self, *arguments):
        pass


class Clipping(Stack):
    def on_after_backward(self):
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad.data.clamp_(-0.01, 0.01)


class Mixing(Stack):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.share = batch[0].mean().item()
        return batch

    def training_step(self, batch, batch_idx):
        return self.share * super().training_step(batch, batch_idx)


class Manual(Stack):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class Iterating(Stack):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0], 0)


@on_ranks((2, 1))
@pytest.mark.parametrize(
    ("make", "warning"),
    [
        (Counting, "count"),
        (Annealing, "among ['count']"),
        (AnnealingALayer, "among ['blocks.0.count']"),
        (Restarting, "self.count"),
        (Monitoring, "callback_metrics"),
        (TwoViews, "two visits"),
        (Clipping, "changes the gradients"),
        (Mixing, "self.share"),
        (Manual, "manually"),
        (Iterating, "dataloader_iter"),
    ],
)
def test_what_cannot_overlap_runs_batch_by_batch(layout, make, warning):
    flags = {"accumulate_grad_batches": 1 if make in (Manual, Iterating) else WINDOW, "limit_train_batches": 10}
    ours, stock = (Fit(layout, make, is_stock, flags=lambda: flags) for is_stock in (False, True))
    assert_close(ours.module.state_dict(), stock.module.state_dict())
    assert max(ours.groups) <= 1 or make is Restarting
    assert [warning in each for each in ours.warnings] == [True] * (rank_zero_only.rank == 0), ours.warnings


BEYOND_UNDOING = {
    "changes the gradients": Clipping.on_after_backward,
    "registers a hook": lambda module: module.head.register_forward_hook(lambda *call: 2 * call[2]),
    "changes the dataset": lambda module: module.trainer.train_dataloader.dataset.reverse(),
}


@on_ranks((2, 1))
@pytest.mark.parametrize("clause", BEYOND_UNDOING)
def test_a_late_change_that_cannot_be_undone_stops_the_run(layout, clause):
    def change(self):
        if self.trainer.fit_loop.batch_idx == 5:
            BEYOND_UNDOING[clause](self)

    with pytest.raises(PipelineError, match=f"a hook {clause}"):
        Fit(layout, with_hooks(on_after_backward=change), False)


class Resumable:
    def __init__(self):
        self.batches, self.position = labelled(BATCHES, 6), 0

    def __len__(self):
        return BATCHES

    def __iter__(self):
        while self.position < BATCHES:
            self.position += 1
            yield self.batches[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@on_ranks((2, 1))
@pytest.mark.parametrize("saved_at", [5, 7])
def test_a_checkpoint_has_the_state_of_its_batch_and_resumes(layout, saved_at):
    class Saving(ModelCheckpoint):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == saved_at:
                trainer.save_checkpoint(f"{trainer.default_root_dir}/{trainer.world_size}-saved.ckpt")

    def flags():
        return {"callbacks": [Saving(save_top_k=0)], "enable_checkpointing": True}

    ours, _ = compare(layout, Rich, data=lambda trainer: Resumable(), flags=flags)
    ours.trainer.strategy.barrier()
    paths = layout.folder / "False" / "2-saved.ckpt", layout.folder / "True" / "1-saved.ckpt"
    saved = [torch.load(path) for path in paths]
    assert_close(saved[0]["state_dict"], saved[1]["state_dict"])
    for key in ("state_dict", "epoch_loop.batch_progress"):
        assert saved[0]["loops"]["fit_loop"][key] == saved[1]["loops"]["fit_loop"][key]
    resumed = [Fit(layout, Rich, path is paths[1], lambda trainer: Resumable(), resume=path) for path in paths]
    assert_close(resumed[0].module.state_dict(), resumed[1].module.state_dict())
    assert max(resumed[0].groups) > 1


@on_ranks((2, 2))
@pytest.mark.parametrize(("options", "late_change"), [({"shard_optimizer": True}, False), ({}, True)], ids=str)
def test_replicas_give_the_mean_of_their_gradients(layout, options, late_change):
    class Tied(Stack):
        def __init__(self):
            super().__init__()
            self.alpha = 1.0
            self.blocks[3][0].weight = self.blocks[0][0].weight

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx).sqrt() * self.alpha

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.alpha = 2.0 if late_change and batch_idx >= 5 else 1.0

    batches, flags = labelled(2 * BATCHES, 3), {"gradient_clip_val": 0.1}
    ours = Fit(layout, Tied, False, lambda trainer: loader(batches, trainer), lambda: flags, **options)
    module = seeded(Tied)
    optimizer = module.configure_optimizers()
    for start in range(0, len(batches), 2 * WINDOW):
        optimizer.zero_grad()
        for index, batch in list(enumerate(batches))[start : start + 2 * WINDOW]:
            module.alpha = 2.0 if late_change and index // 2 > 5 else 1.0
            (module.training_step(batch, 0) / (2 * WINDOW)).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 0.1)
        optimizer.step()
    assert_close(ours.module.state_dict(), module.state_dict())
    assert ours.groups == ([*ALONE, 4, 2] + [0] * 8 if late_change else OVERLAPPED)


@on_ranks((2, 1))
def test_master_weights_get_the_same_gradients_as_batch_by_batch(layout):
    arguments = {"flags": lambda: {"precision": "bf16-true"}, "master_weights": True, "micro_batches": 1}
    ours = Fit(layout, Stack, False, **arguments)
    plain = Fit(layout, Stack, False, **arguments, overlap_accumulation=False, delay_loss_scaling=False)
    assert_close(ours.module.state_dict(), plain.module.state_dict())
    assert ours.groups == OVERLAPPED


@on_ranks((2, 1))
@pytest.mark.parametrize(("rows", "window", "is_advised"), [(1, 16, True), (1, 1, False), (16, 4, False)])
def test_the_plan_says_when_the_option_would_gain(layout, rows, window, is_advised):
    lines, log = [], logging.getLogger("lightning.pytorch.lightning_pp")
    flags = {"accumulate_grad_batches": window}
    with patched([(log, "info", lambda text, *parts: lines.append(text % parts))]):
        Fit(layout, Stack, False, lambda trainer: loader(labelled(2, rows)), lambda: flags, overlap_accumulation=False)
    assert ("overlap_accumulation=True" in "".join(lines)) == (is_advised and rank_zero_only.rank == 0)


@pytest.mark.parametrize(
    "option",
    [{"bitwise": True}, {"micro_batches": 2}, {"micro_batch_size": 2}, {"whole_batch": False}, {"split_batch": print}],
    ids=str,
)
def test_options_that_split_a_batch_are_refused(option):
    with pytest.raises(ValueError, match=f"overlap_accumulation.*{next(iter(option))}"):
        PPAlignStrategy(overlap_accumulation=True, **option)


def test_lightning_has_the_private_names_that_the_option_uses():
    trainer = L.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    assert lightning_internals.CACHED_RESULT in vars(torchmetrics.MeanMetric())
    assert lightning_internals.training_fetcher(trainer) is None
    assert lightning_internals.current_batch(trainer) is None
    assert lightning_internals.training_loaders(trainer) == lightning_internals.loader_states(trainer) == []
    with lightning_internals.at_position(trainer, lightning_internals.position(trainer, 3, is_last=True)):
        assert (trainer.fit_loop.batch_idx, trainer.is_last_batch) == (2, True)
    assert (trainer.fit_loop.batch_idx, trainer.is_last_batch) == (-1, False)
