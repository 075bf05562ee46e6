"""A step that cannot be split runs once on every stage, and gives what the stock Trainer gives."""

import copy
import logging.handlers
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.checkpoint import checkpoint

from launching import errors_of, launch
from toy import on_ranks
from training import CLASSES, WIDTH, Stack, has_memory, labelled, loader, make_trainer, seeded
from whole_steps import Net, assert_as_stock, both, error_of, mixup, padded, run, sample_mean

LOCKSTEP = 4


class Effects(Net):
    """`seen` is what the step's effect has left behind."""

    def __init__(self):
        super().__init__(sample_mean)


class RateSetInTheStep(Effects):
    def training_step(self, batch, batch_idx):
        loss = sample_mean(self, batch)
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5
        return loss

    def seen(self):
        return self.trainer.optimizers[0].param_groups[0]["lr"]


class SchedulerSteppedInTheStep(RateSetInTheStep):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return optimizer

    def training_step(self, batch, batch_idx):
        loss = sample_mean(self, batch)
        self.scheduler.step()
        return loss


class Teacher(Effects):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.blocks).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        target = batch["x"]
        for block in self.teacher:
            target = block(target)
        loss = sample_mean(self, batch) + F.mse_loss(self(batch["x"]), target[..., :CLASSES])
        with torch.no_grad():
            for kept, trained in zip(self.teacher.parameters(), self.blocks.parameters(), strict=True):
                kept.lerp_(trained, 0.3)
        return loss

    def seen(self):
        return list(self.teacher.parameters())


class CarriedState(Effects):
    def __init__(self):
        super().__init__()
        self.memory, self.hidden = nn.GRU(WIDTH, WIDTH, batch_first=True), None

    def training_step(self, batch, batch_idx):
        x, hidden = self.memory(batch["x"], self.hidden)
        self.hidden = hidden.detach()
        return sample_mean(self, {**batch, "x": x})

    def seen(self):
        return self.hidden


class InitialisedFromData(Effects):
    def training_step(self, batch, batch_idx):
        if self.global_step == 0:
            with torch.no_grad():
                hidden = batch["x"]
                for block in self.blocks:
                    block[0].bias -= block[0](hidden).mean((0, 1))
                    hidden = block(hidden)
        return sample_mean(self, batch)

    def seen(self):
        return [block[0].bias for block in self.blocks]


class Queue(Effects):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(36, CLASSES))
        self.end = 0

    def training_step(self, batch, batch_idx):
        features = self(batch["x"]).mean(1)
        loss = (features @ self.queue.clone().T).logsumexp(1).mean() + sample_mean(self, batch)
        self.queue[self.end : self.end + len(features)] = features.detach()
        self.end += len(features)
        return loss

    def seen(self):
        return self.queue, self.end


class Curriculum(Effects):
    def training_step(self, batch, batch_idx):
        dataset = self.trainer.train_dataloader.dataset
        dataset.level = getattr(dataset, "level", 0) + 1
        return sample_mean(self, batch) * dataset.level

    def seen(self):
        return self.trainer.train_dataloader.dataset.level


class Batches(list, torch.utils.data.Dataset):
    pass


@on_ranks((2, 1), (3, 1), in_turn=True)
@pytest.mark.parametrize(
    "kind",
    [RateSetInTheStep, SchedulerSteppedInTheStep, Teacher, CarriedState, InitialisedFromData, Queue, Curriculum],
)
def test_an_effect_happens_once_a_batch_and_alike_on_every_stage(layout, kind):
    ours = run(layout.folder, kind, Batches(padded()), layout.stages)
    stock = run(layout.folder, kind, Batches(padded()), strategy="auto")
    assert_as_stock(ours, stock)
    torch.testing.assert_close(ours.module.seen(), stock.module.seen())


@on_ranks((2, 1))
def test_lists_logs_and_metrics_keep_the_overlap(layout):
    class Collecting(Effects):
        def __init__(self):
            super().__init__()
            self.kept, self.accuracy = [], torchmetrics.Accuracy("multiclass", num_classes=CLASSES)

        def training_step(self, batch, batch_idx):
            logits = self(batch["x"]).transpose(1, 2)
            self.kept.append(logits.detach())
            self.accuracy.update(logits, batch["y"])
            self.log("size", logits.mean())
            return F.cross_entropy(logits, batch["y"])

    ours, stock = both(layout, Collecting)
    assert ours.rung < LOCKSTEP
    assert_as_stock(ours, stock)
    torch.testing.assert_close(torch.cat(ours.module.kept), torch.cat(stock.module.kept))


@on_ranks((2, 1), (3, 1))
@pytest.mark.parametrize(("step", "options"), [(mixup, {}), (sample_mean, {"micro_batches": 1})])
def test_the_step_runs_once_for_each_batch_and_rank(layout, step, options):
    lines = []

    def counted(net, batch):
        lines.append(("first", net.global_step))
        loss = step(net, batch)
        lines.append(("last", net.global_step))
        return loss

    run(layout.folder, lambda: Net(counted), padded(6), layout.stages, **options)
    assert [line for line in lines if line[1]] == [(end, index) for index in range(1, 6) for end in ("first", "last")]


def gradient_penalty(net, batch):
    x = batch["x"].clone().requires_grad_()
    (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    return sample_mean(net, batch) + (slope.norm(dim=-1) - 1).square().mean()


def inner_update(net, batch):
    weights = {name: weight for name, weight in net.named_parameters() if weight.requires_grad}
    slopes = torch.autograd.grad(sample_mean(net, batch), list(weights.values()), create_graph=True)
    adapted = {name: weight - 0.1 * slope for (name, weight), slope in zip(weights.items(), slopes, strict=True)}
    return torch.func.functional_call(net, adapted, batch["x"].flip(0)).square().mean()


def adversarial(net, batch):
    x = batch["x"].clone().requires_grad_()
    (slope,) = torch.autograd.grad(sample_mean(net, {**batch, "x": x}), x)
    return sample_mean(net, {**batch, "x": batch["x"] + 0.1 * slope.sign()})


def recomputed(net, batch):
    torch.manual_seed(net.trainer.fit_loop.total_batch_idx)
    hidden = batch["x"].roll(1, 0).requires_grad_()
    for index, block in enumerate(net.blocks):
        hidden = checkpoint(block, F.dropout(hidden, 0.2), use_reentrant=bool(index % 2))
    return net.head(hidden).square().mean()


def read_in_python(net, batch):
    hidden = batch["x"].roll(1, 0)
    for block in net.blocks:
        hidden = block(hidden)
        hidden = hidden / hidden.detach().cpu().numpy().std().item() * (2 if hidden.mean() > 0 else 1)
        hidden = hidden[torch.tensor(sorted(range(len(hidden)), key=hidden[:, 0, 0].tolist().__getitem__))]
    return (net.head(hidden)[:, 0] * torch.arange(len(hidden)).to(net.device)[:, None]).square().mean() / 100


def caught_error(net, batch):
    hidden = net.blocks[0](batch["x"].roll(1, 0))
    try:
        torch.linalg.cholesky(-hidden[0] @ hidden[0].T)
    except torch.linalg.LinAlgError:
        return sample_mean(net, {**batch, "x": hidden})
    raise AssertionError


def penalty_on_weights(net, batch):
    return mixup(net, batch) + 0.1 * sum(weight.abs().sum() for weight in net.blocks.parameters())


@on_ranks((2, 1), (3, 1), in_turn=True)
@pytest.mark.parametrize(
    "step", [gradient_penalty, inner_update, adversarial, recomputed, read_in_python, caught_error, penalty_on_weights]
)
def test_autograd_and_python_work_across_cuts(layout, step):
    flags = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    assert_as_stock(*both(layout, lambda: Net(step), padded(4), flags))


@on_ranks((3, 1))
def test_a_stage_has_memory_only_for_its_own_weights(layout):
    shares = []

    def step(net, batch):
        loss = mixup(net, batch)
        if net.global_step:
            shares.append(sum(has_memory(block[0].weight) for block in net.blocks))
        return loss

    run(layout.folder, lambda: Net(step), padded(), layout.stages, cuts=["blocks.1", "blocks.3"], schedule="1f1b")
    assert shares == [[1, 2, 1][rank_zero_only.rank]] * 2


@pytest.mark.slow
@on_ranks((2, 1), (3, 1), in_turn=True)
@pytest.mark.parametrize("step", [sample_mean, mixup])
@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs(layout, step, search):
    class Model(Net):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.3, max_iter=3, line_search_fn=search)

    def in_double():
        return Model(step).double()

    batches = [{**batch, "x": batch["x"].double()} for batch in padded()]
    assert_as_stock(*both(layout, in_double, batches, {"precision": "64-true"}))


@on_ranks((2, 1))
@pytest.mark.parametrize("is_automatic", [True, False])
def test_a_step_that_takes_the_iterator(layout, is_automatic):
    class Model(Net):
        def __init__(self):
            super().__init__(sample_mean)
            self.automatic_optimization = is_automatic

        def training_step(self, dataloader_iter):
            loss = self.loss_of_next(dataloader_iter) + self.loss_of_next(dataloader_iter)
            if not is_automatic:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return {"loss": loss}

        def validation_step(self, dataloader_iter):
            self.log("val", self.loss_of_next(dataloader_iter), batch_size=1)

        def loss_of_next(self, iterator):
            return sample_mean(self, self.transfer_batch_to_device(next(iterator)[0], self.device, 0))

    ours, stock = both(layout, Model, padded(5), validation=padded(2, seed=2))
    assert len(stock.losses) == 2
    assert_as_stock(ours, stock)


@on_ranks((2, 1))
@pytest.mark.parametrize("step", [sample_mean, mixup])
def test_hooks_within_a_batch_can_use_the_whole_model(layout, step):
    class Model(Net):
        def __init__(self):
            super().__init__(step)
            self.sums = []

        def on_after_batch_transfer(self, batch, dataloader_idx):
            with torch.no_grad():
                return {**batch, "y": self(batch["x"]).argmin(-1)}

        def on_before_zero_grad(self, optimizer):
            self.sums.append(sum(weight.sum().item() for weight in self.parameters()))

    ours, stock = both(layout, Model)
    assert_as_stock(ours, stock)
    assert ours.module.sums == pytest.approx(stock.module.sums, abs=1e-5)


@on_ranks((2, 1), (3, 1))
def test_a_model_with_fewer_layers_than_stages_trains_and_names_the_idle_ranks(layout):
    said, logger = logging.handlers.BufferingHandler(100), logging.getLogger("lightning.pytorch.lightning_pp")
    logger.addHandler(said)
    logger.setLevel(logging.INFO)
    batches = list(torch.randn(3, 4, 32, generator=torch.Generator().manual_seed(0)))
    ours, stock = both(layout, BoringModel, batches, {"num_sanity_val_steps": 1}, validation=batches)
    logger.removeHandler(said)
    assert_as_stock(ours, stock)
    lines = [record.getMessage() for record in said.buffer if "idle:" in record.getMessage()]
    idle = ", ".join(map(str, range(1, layout.stages)))
    assert lines == [f"These ranks hold no layer, and idle: {idle}."] * (rank_zero_only.rank == 0)


@on_ranks((2, 1))
def test_a_logger_on_rank_0_can_read_any_stages_tensors(layout):
    def step(net, batch):
        loss = mixup(net, batch)
        net.logger.experiment.add_histogram("first", net.blocks[0](batch["x"]) + 1, net.global_step)
        net.print(net.blocks[0][0].weight)
        return loss

    loggers = [TensorBoardLogger(layout.folder, name, version=0) for name in ("ours", "stock")]
    run(layout.folder, lambda: Net(step), padded(), layout.stages, flags={"logger": loggers[0]})
    if rank_zero_only.rank == 0:
        run(layout.folder, lambda: Net(step), padded(), strategy="auto", flags={"logger": loggers[1]})
        logs = [EventAccumulator(logger.log_dir, {"histograms": 0}).Reload() for logger in loggers]
        ours, stock = ([event.histogram_value.sum for event in log.Histograms("first")] for log in logs)
        assert len(stock) == 3
        assert ours == pytest.approx(stock, rel=1e-5)


@on_ranks((2, 1))
def test_the_module_and_its_optimizer_can_be_copied_afterwards(layout):
    module = run(layout.folder, lambda: Net(mixup), padded(), layout.stages).module
    optimizer = module.trainer.optimizers[0]
    for twin in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        torch.testing.assert_close(twin.state_dict(), module.state_dict())
    assert len(pickle.loads(pickle.dumps(optimizer)).state) == len(optimizer.state)


def counts_replicas(net, batch):
    """The other replicas' samples are negatives, and their number scales the loss."""
    features = net(batch["x"]).mean(1)
    gathered = [torch.empty_like(features) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, features.detach())
    gathered[dist.get_rank()] = features
    count = batch["mask"].sum()
    dist.all_reduce(count)
    wanted = torch.arange(len(features), device=net.device) + net.global_rank * len(features)
    return F.cross_entropy(features @ torch.cat(gathered).T, wanted) * net.trainer.world_size * 30 / count


def gathers_with_gradients(net, batch):
    features = net(batch["x"]).mean(1)
    everyone = net.all_gather(features, sync_grads=True).flatten(0, 1)
    return F.cross_entropy(
        features @ everyone.T, torch.arange(len(features), device=net.device) + net.global_rank * len(features)
    )


@pytest.mark.slow
def test_in_a_step_ranks_are_replicas():
    def runs(ranks, **how):
        def work(folder):
            steps = counts_replicas, gathers_with_gradients
            found = [run(folder, lambda step=step: Net(step), padded(6), ranks, **how) for step in steps]
            return [each._replace(module=None) for each in found]

        return launch(ranks, work)

    ours, stock = runs(4, stages=2), runs(2, strategy="ddp")
    for rank, own in enumerate(ours):
        for pair in zip(own, stock[rank % 2], strict=True):
            assert error_of(*pair) < 1e-4


@on_ranks((2, 2))
def test_hooks_that_may_take_stages_for_replicas_get_one_warning_each(layout):
    class Model(Stack):
        def on_train_batch_end(self, *arguments):
            dist.all_reduce(torch.ones(self.trainer.world_size, device=self.device))
            self.trainer.optimizers[0].state_dict()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layout.fit(Model, labelled(6), backward_loss="loss")
    ours = [str(each.message) for each in caught if each.filename == __file__]
    topics = ["`world_size`", "This collective", "`optimizer.state_dict()`"] * (rank_zero_only.rank == 0)
    assert all(topic in message for topic, message in zip(topics, ours, strict=True))


def test_stages_that_go_different_ways_are_told_where():
    class Model(Stack):
        def training_step(self, batch, batch_idx):
            hidden = self.blocks[0](batch[0])
            if batch_idx and rank_zero_only.rank == 0:
                hidden.tolist()
                self.blocks[0][0].weight.tolist()
            return F.cross_entropy(self(hidden), batch[1])

    def work(folder):
        make_trainer(2, folder, {"micro_batches": 1}).fit(seeded(Model), loader(labelled()))

    for message in errors_of(2, work):
        assert "The stages have gone different ways" in message
        assert "test_lockstep.py" in message


def test_numbers_that_differ_between_stages_may_be_logged_but_not_trained_on():
    class Model(Stack):
        def __init__(self, mixes):
            super().__init__()
            self.mixes = mixes

        def training_step(self, batch, batch_idx):
            share = torch.tensor(np.random.default_rng().random(WIDTH), dtype=torch.float32, device=self.device)
            self.log("share", share.mean())
            return F.cross_entropy(self(batch[0] * share if self.mixes else batch[0]), batch[1])

    def work(folder, mixes):
        trainer = make_trainer(2, folder, {"micro_batches": 1})
        trainer.fit(seeded(lambda: Model(mixes)), loader(labelled()))
        return trainer.global_step

    assert launch(2, lambda folder: work(folder, False)) == [3, 3]
    assert all("gone different ways" in message for message in errors_of(2, lambda folder: work(folder, True)))
