"""Steps that change their ways during a run: each kind of change by itself, and random modules made of them."""

import dataclasses
import gc
import warnings

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn

import random_parts
from lightning_pp.errors import PipelineError
from lightning_pp.microbatch.verdict import Rung
from lightning_pp.runtime.standing import Standing
from lightning_pp.state.backups import Backups
from lightning_pp.state.snapshots import Snapshot, parts_of
from lightning_pp.state.survivors import WatchedCall
from toy import on_ranks
from training import WIDTH, Stack, labelled, one_process
from whole_steps import Net, assert_as_stock, both, padded, sample_mean

APART = {"whole_batch": False, "micro_batches": 2}


@dataclasses.dataclass(slots=True)
class Annealing:
    factor: float = 1.0


class Clamp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.003, 0.003)


def clamped_by_a_function(net, batch):
    return nn.functional.cross_entropy(Clamp.apply(net(batch["x"])).transpose(1, 2), batch["y"])


def clamped_by_a_hook(net, batch):
    logits = net(batch["x"])
    logits.register_hook(lambda gradient: gradient.clamp(-0.003, 0.003))
    return nn.functional.cross_entropy(logits.transpose(1, 2), batch["y"])


def reversed_by_a_hook(net, batch):
    logits = net(batch["x"])
    logits.register_hook(lambda gradient: -gradient)
    return nn.functional.cross_entropy(logits.transpose(1, 2), batch["y"])


@on_ranks((2, 1))
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    ("step", "rung"), [(clamped_by_a_function, Rung.WHOLE), (clamped_by_a_hook, Rung.WHOLE), (reversed_by_a_hook, 1)]
)
def test_a_backward_that_is_not_linear_sees_the_stock_trainers_gradient(layout, step, rung, accumulate):
    ours, stock = both(layout, lambda: Net(step), padded(4), {"accumulate_grad_batches": accumulate})
    assert_as_stock(ours, stock)
    assert ours.rung == rung


@on_ranks((2, 1))
def test_a_late_leak_keeps_the_overlap(layout):
    class Late(nn.Linear):
        on = False

        def forward(self, hidden):
            result = super().forward(hidden).tanh()
            self.penalty = result.square().mean() if self.on else 0
            return result

    class Model(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.blocks[0].on = batch_idx >= 2

    def step(net, batch):
        return sample_mean(net, batch) + net.blocks[0].penalty

    ours, stock = both(layout, lambda: Model(step, lambda: Late(WIDTH, WIDTH)), padded(4))
    assert_as_stock(ours, stock)
    assert (ours.rung, ours.warnings) == (1, [])


@on_ranks((2, 1))
def test_a_gradient_hook_may_keep_books_on_a_layer(layout):
    class Model(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 1:
                self.blocks[0].norms = []
                self.blocks[0][0].weight.register_hook(lambda gradient: self.blocks[0].norms.append(gradient.norm()))

    ours, stock = both(layout, lambda: Model(sample_mean), padded(4))
    assert_as_stock(ours, stock)
    assert (ours.rung, ours.warnings) == (1, [])


@on_ranks((2, 1))
def test_what_a_stage_derives_from_its_own_layers_gradient_stands(layout):
    class Damped(random_parts.Scaled):
        def __init__(self):
            super().__init__()
            self.scale = 1.0

    class Model(Net):
        def on_before_optimizer_step(self, optimizer):
            for block in (block for block in self.blocks if block.linear.weight.grad is not None):
                block.scale /= 1 + float(block.linear.weight.grad.norm())

    assert_as_stock(*both(layout, lambda: Model(sample_mean, Damped)))


@on_ranks((2, 1))
@pytest.mark.parametrize("options", [{}, APART], ids=["whole", "apart"])
def test_a_dataclass_with_slots_is_followed(layout, options):
    class Model(Stack):
        def __init__(self):
            super().__init__()
            self.schedule = Annealing()

        def training_step(self, batch, batch_idx):
            loss = super().training_step((self.schedule.factor * batch[0], batch[1]), batch_idx)
            self.schedule.factor *= 0.8 if batch_idx >= 1 else 1
            return loss

    run = layout.fit(Model, labelled(), **options)
    torch.testing.assert_close(run.module.state_dict(), one_process(Model, labelled(), 2 if options else 1).weights)


@on_ranks((2, 1))
def test_an_attribute_that_is_always_set_but_moves_late_reaches_the_next_micro_batch(layout):
    class Model(Stack):
        def __init__(self):
            super().__init__(block=random_parts.Scaled)
            self.blocks[0].scale = 1.0

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.blocks[0].scale *= 0.8 if batch_idx >= 1 else 1
            return loss

    run = layout.fit(Model, labelled(), **APART)
    torch.testing.assert_close(run.module.state_dict(), one_process(Model, labelled(), 2).weights)


@on_ranks((2, 1))
def test_a_sparse_tensor_on_a_callback_or_a_dataset_is_no_obstacle(layout):
    class Graph(L.Callback):
        def __init__(self):
            self.edges = torch.eye(3).to_sparse()

    run = layout.fit(Stack, labelled(), flags={"callbacks": [Graph()]}, whole_batch=False)
    torch.testing.assert_close(run.module.state_dict(), one_process(Stack, labelled()).weights)


@on_ranks((2, 1))
@pytest.mark.parametrize("make", [np.zeros, lambda shape, dtype: torch.zeros(shape).numpy()], ids=["own", "tensors"])
def test_trial_runs_leave_a_large_array_alone(layout, make):
    class Model(Net):
        def __init__(self):
            super().__init__(sample_mean)
            self.bank = make((200_000, WIDTH), np.float32)

        def training_step(self, batch, batch_idx):
            self.bank[0] += 1
            return sample_mean(self, {**batch, "x": batch["x"] * float(self.bank[0, 0])})

    ours, stock = both(layout, Model)
    assert_as_stock(ours, stock)
    assert ours.module.bank[0, 0] == 3


@on_ranks((2, 1))
def test_a_late_write_that_cannot_be_undone_is_refused_by_name(layout):
    class Model(Stack):
        def __init__(self):
            super().__init__(block=lambda: Writer(WIDTH, WIDTH))

        def on_train_batch_start(self, batch, batch_idx):
            self.blocks[0].on = batch_idx == 1

    class Writer(nn.Linear):
        on = False

        def __init__(self, *sizes):
            super().__init__(*sizes)
            self.table = torch.zeros(2**17).share_memory_()

        def forward(self, hidden):
            if self.on:
                self.table.add_(1)
            return super().forward(hidden)

    with pytest.raises(PipelineError, match=r"`blocks\.0\.table` in place, of which no copy"):
        layout.fit(Model, labelled())


@on_ranks((2, 1), (2, 2))
def test_a_step_sees_the_last_stages_attributes_and_hooks_keep_their_own(layout):
    class Model(Stack):
        factor, rank = 2.0, 0

        def on_train_batch_start(self, batch, batch_idx):
            self.rank = self.global_rank
            self.factor = 2.0 if self.rank < layout.replicas else 5.0
            if self.rank < layout.replicas:
                self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01

        def training_step(self, batch, batch_idx):
            return super().training_step((self.factor * batch[0], batch[1]), batch_idx)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5 if self._trainer else 0.01)

    batches = labelled(2 * layout.replicas)
    run = layout.fit(Model, batches)
    torch.testing.assert_close(run.module.state_dict(), one_process(Model, batches, replicas=layout.replicas).weights)
    assert run.module.factor == (2.0 if run.module.rank < layout.replicas else 5.0)


@on_ranks((2, 1))
def test_parameters_that_share_memory_stay_together_when_one_is_first_used_late(layout):
    class Model(Stack):
        def __init__(self):
            super().__init__()
            self.blocks[3][0].weight.data = self.blocks[0][0].weight.data

        def training_step(self, batch, batch_idx):
            hidden = batch[0]
            for block in self.blocks[: 3 + (batch_idx >= 1)]:
                hidden = block(hidden)
            return self.loss(hidden, batch[1])

    run = layout.fit(Model, labelled(), cuts=["blocks.2"])
    torch.testing.assert_close(run.module.state_dict(), one_process(Model, labelled()).weights)


@on_ranks((2, 1))
def test_a_late_write_through_data_is_in_the_checkpoint(layout):
    class Model(Stack):
        def __init__(self):
            super().__init__(block=random_parts.BigAverageThroughData)

        def training_step(self, batch, batch_idx):
            hidden = batch[0]
            for block in self.blocks:
                hidden = block(hidden, batch_idx >= 2)
            return self.loss(hidden, batch[1])

    saver = L.pytorch.callbacks.ModelCheckpoint(layout.folder, "saved")
    run = layout.fit(Model, labelled(), flags={"callbacks": [saver], "enable_checkpointing": True}, **APART)
    run.trainer.strategy.barrier()
    saved = torch.load(layout.folder / "saved.ckpt")["state_dict"]
    torch.testing.assert_close(saved, one_process(Model, labelled(), 2).weights)


@on_ranks((2, 1))
def test_positions_in_the_output_are_kept_and_counts_are_added(layout):
    class Model(Stack):
        def training_step(self, batch, batch_idx):
            return {"loss": super().training_step(batch, batch_idx), "index": batch_idx, "rows": len(batch[1])}

    run = layout.fit(Model, labelled(4, samples=4), **APART)
    assert [(output["index"], output["rows"]) for output in run.training] == [(index, 4) for index in range(4)]


@on_ranks((2, 1))
@pytest.mark.parametrize(("turns", "rung"), [(2, Rung.MEAN), (30, Rung.WHOLE)])
def test_a_long_loop_over_the_stages_runs_in_lockstep(layout, turns, rung):
    class Looped(Net):
        def forward(self, hidden):
            for block in [*self.blocks] * turns:
                hidden = hidden + block(hidden) / turns
            return self.head(hidden)

    ours, stock = both(layout, lambda: Looped(sample_mean), padded(2), cuts=["blocks.2"])
    assert_as_stock(ours, stock)
    assert ours.rung == rung


@pytest.mark.slow
@on_ranks((2, 2))
def test_synchronised_batch_norm_can_go_over_to_lockstep_in_the_middle_of_a_run(layout):
    class Model(Stack):
        def __init__(self):
            super().__init__(block=lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)))

        def training_step(self, batch, batch_idx):
            if batch_idx == 1 and self.needs_lockstep:
                torch.distributed.all_reduce(torch.zeros(1))
            return super().training_step(batch, batch_idx)

    weights = []
    for Model.needs_lockstep in False, True:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            run = layout.fit(Model, labelled(6), flags={"sync_batchnorm": True}, cuts=["blocks.1"], **APART)
        weights.append(run.module.state_dict())
    torch.testing.assert_close(*weights)


def test_frequent_checks_are_judged_by_the_latest_batches():
    standing = Standing(batches=100_000)
    for _ in range(8):
        assert not standing.is_restless
        standing.note_check(is_large=False, was_planned=False)
        standing.batches += 1
    assert standing.is_restless
    standing.batches += 100
    assert not standing.is_restless


KEPT = []


@pytest.mark.parametrize(
    ("keep", "count"),
    [
        (lambda given, inner, result: None, 0),
        (lambda given, inner, result: KEPT.append(given), 1),
        (lambda given, inner, result: KEPT.append({"deep": (inner,)}), 1),
        (lambda given, inner, result: KEPT.append(result), 1),
        (lambda given, inner, result: KEPT.append(inner.detach().sum()), 1),
    ],
)
@pytest.mark.parametrize("wrap", [lambda result: result, lambda result: {"a": (result, result[0]), "b": result}])
def test_a_tensor_that_python_keeps_is_told_from_those_that_autograd_saves(keep, count, wrap):
    layer, given = nn.Linear(2, 2), torch.ones(3, 2, requires_grad=True) * 2

    def call():
        inner = layer(given).tanh()
        result = layer(inner * given).sigmoid()
        keep(given, inner, result)
        return wrap(result)

    KEPT.clear()
    assert len(WatchedCall(call, [given]).kept()) == count
    assert gc.isenabled()


def test_a_kept_term_is_taken_back():
    totals, weight = {"sum": 0.0}, torch.ones(2, requires_grad=True)

    def call():
        KEPT.append(("name", weight * 2))
        totals["sum"] += weight.sum()

    KEPT[:] = ["older"]
    watched = WatchedCall(call, [])
    watched.take_back(watched.kept())
    assert (KEPT, totals) == (["older"], {"sum": 0.0})


@pytest.mark.parametrize(
    "write",
    [
        lambda tensor: tensor.add_(1),
        lambda tensor: tensor.data[5:].mul_(2),
        lambda tensor: tensor.numpy().fill(3),
        lambda tensor: setattr(tensor, "data", torch.zeros(3)),
    ],
)
def test_a_backup_takes_no_memory_until_a_write_and_then_undoes_it(write):
    tensor = torch.arange(2.0**17)
    address, backups = tensor.data_ptr(), Backups([("name", tensor)])
    tensor.sum()
    assert backups.changed(undo=True) == []
    backups.release()
    assert tensor.data_ptr() == address
    backups = Backups([("name", tensor)])
    write(tensor)
    assert backups.changed(undo=True) == [("name", True)]
    assert tensor.equal(torch.arange(2.0**17))
    assert tensor._version == 0


def test_a_kernel_that_only_asks_to_write_changes_nothing():
    layer = nn.LSTM(4, 4)
    backups = Backups(layer.named_parameters())
    layer(torch.ones(2, 1, 4))
    assert backups.changed(undo=True) == []


def test_a_snapshot_puts_back_attributes_nested_containers_and_appends_to_long_lists():
    layer = nn.Linear(1, 1)
    layer.found, layer.history = {"losses": []}, list(range(5000))
    snapshot = Snapshot(parts_of({"": layer}))
    assert snapshot.is_current()
    layer.scale = 2
    layer.found["losses"].append(layer.weight)
    layer.history.append(0)
    assert len(snapshot.restore()) == 3
    assert (hasattr(layer, "scale"), layer.found, len(layer.history)) == (False, {"losses": []}, 5000)
