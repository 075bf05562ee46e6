"""Data-parallel replicas of the pipeline: what is summed and when, and what counts replicas and not ranks."""

import contextlib
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.utils.data import DataLoader

from lightning_pp.parameters import bucket_reducer
from toy import REPLICAS, SAMPLES, Notebook, Toy, both_losses, on_ranks
from training import WIDTH, Stack, labelled, one_process, seeded


def assert_as_one_process(layout, make_module, batches, **options):
    run = layout.fit(make_module, batches, **options)
    expected = one_process(make_module, batches, replicas=layout.replicas)
    torch.testing.assert_close(run.module.state_dict(), expected.weights)
    return run


class Optional(Stack):
    """Weight decay and momentum tell a gradient of None from one of zero."""

    def __init__(self):
        super().__init__()
        self.rare, self.unused = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def training_step(self, batch, batch_idx):
        hidden, labels, wanted = batch
        for index, block in enumerate(self.blocks):
            hidden = block(self.rare(hidden) if index == 1 and wanted.any() else hidden)
        return self.loss(hidden, labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)


@on_ranks(*REPLICAS)
@pytest.mark.parametrize("wanted", [(1, 1, 0, 1, 0, 0, 1, 0), (0, 0, 0, 1, 0, 0, 1, 1)], ids=["at once", "later"])
def test_a_gradient_that_is_none_on_some_replicas_or_on_all(layout, wanted):
    batches = [(*batch, torch.full((8,), bool(flag))) for batch, flag in zip(labelled(8), wanted, strict=True)]
    run = assert_as_one_process(layout, Optional, batches)
    assert not any(name.startswith("unused") for step in run.gradients for name in step)
    assert not any(name.startswith("rare") for name in run.gradients[2])


class Lookup(Stack):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(12, WIDTH, sparse=True)

    def training_step(self, batch, batch_idx):
        rows, labels, factor = batch
        return nn.functional.cross_entropy(self(self.table(rows) * factor), labels)

    def configure_optimizers(self):
        return torch.optim.SparseAdam(self.table.parameters(), lr=0.1)


@on_ranks(*REPLICAS)
@pytest.mark.cpu_only  # the emulated GPUs have no sparse tensors
def test_sparse_gradients_stay_sparse_and_keep_their_rows_of_zeros(layout):
    # In the second step rows 0 to 3 have a gradient of zero, so they move by momentum, and rows 4 to 7 have none.
    rows = [torch.arange(4) + start for start in (0, 4, 0, 8)]
    batches = [(own, own % 3, torch.full((4, 1), factor)) for own, factor in zip(rows, (1.0, 1, 0, 1), strict=True)]
    assert_as_one_process(layout, Lookup, batches)


class Running(nn.Module):
    """Its output depends on its buffer, so the losses show whose buffer each replica had."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("centre", torch.zeros(WIDTH))

    def forward(self, hidden):
        centred = hidden - self.centre
        if self.training:
            self.centre.lerp_(hidden.detach().mean(0), 0.5)
        return self.linear(centred).tanh()


class Buffered(Stack):
    def __init__(self):
        super().__init__(block=Running)

    def validation_step(self, batch, batch_idx):
        self.log("held_out", self.training_step(batch, batch_idx), sync_dist=True, batch_size=8)


@on_ranks(*REPLICAS)
def test_buffers_follow_the_first_replica(layout):
    batches, validation = labelled(6), labelled(2, seed=2)
    expected = seeded(Buffered)
    optimizer = expected.configure_optimizers()
    for first, second in zip(batches[::2], batches[1::2], strict=True):
        optimizer.zero_grad()
        before = [buffer.clone() for buffer in expected.buffers()]
        (expected.training_step(second, 0) / 2).backward()
        for buffer, value in zip(expected.buffers(), before, strict=True):
            buffer.copy_(value)
        (expected.training_step(first, 0) / 2).backward()
        optimizer.step()
    held_out = sum(expected.eval().training_step(batch, 0) for batch in validation) / 2

    run = layout.fit(Buffered, batches, validation, micro_batches=1)
    torch.testing.assert_close(run.module.state_dict(), expected.state_dict())
    assert run.metrics["held_out"] == pytest.approx(held_out.item())
    if layout.stages == 1:  # and DDP itself agrees with that reference
        ddp = layout.fit(Buffered, batches, validation, flags={"strategy": "ddp"})
        torch.testing.assert_close(ddp.module.state_dict(), expected.state_dict())


@on_ranks(*REPLICAS)
def test_replicas_start_from_the_weights_of_rank_zero(layout):
    module = Toy()
    with torch.no_grad():
        for layer in module.layers:
            layer.weight += rank_zero_only.rank
    assert layout.fit(module, SAMPLES.split(4)).seen == [51]


@on_ranks(*REPLICAS)
def test_the_injected_sampler_deals_the_samples_to_replicas(layout):
    module = Toy(lambda module, x: {**both_losses(module, x), "rows": x}, learning_rate=0)
    trainer, run = layout.trainer(module, {"max_epochs": 2})
    trainer.fit(module, DataLoader(SAMPLES, batch_size=4), DataLoader(SAMPLES, batch_size=4))
    assert run.seen == [51, 51]  # each sample once in an epoch
    assert run.training[0]["rows"].tolist() != run.training[1]["rows"].tolist()
    assert run.validation[0]["rows"].tolist() == [[1, 3, 5, 7], [2, 4, 6, 8]][layout.replica]
    assert run.metrics["val_square"] == 25.5


@on_ranks(*REPLICAS, (4, 2))
def test_keys_that_replicas_log_in_opposite_orders_each_have_their_own_mean(layout):
    def step(module, x):
        values = {"a": x.mean(), "b": 100 * x.mean()}
        for name in "ab" if layout.replica == 0 else "ba":
            module.log(name, values[name], sync_dist=True, on_step=True, on_epoch=True)
        module.log("own", x.mean())
        module.log("total", x.sum(), sync_dist=True, reduce_fx="sum")
        return both_losses(module, x)

    metrics = layout.fit(Toy(step), SAMPLES.split(4)).metrics
    assert [metrics[name] for name in ("a_step", "a_epoch", "b_step", "b_epoch")] == [4.5, 4.5, 450, 450]
    assert (metrics["own"], metrics["total"]) == ([2.5, 6.5][layout.replica], 36)


@on_ranks(*REPLICAS)
def test_collectives_in_hooks_count_replicas(layout):
    class Gathers(Toy):
        def on_train_epoch_end(self):
            own = torch.tensor(layout.replica + 1.0, device=self.device)
            self.gathered = self.all_gather(own).tolist()
            self.log("sum", own, sync_dist=True, reduce_fx="sum")
            self.log("mean", own, sync_dist=True)

    run = layout.fit(Gathers(), SAMPLES.split(4))
    assert run.module.gathered == [1, 2]
    assert (run.metrics["sum"], run.metrics["mean"]) == (3, 1.5)


@on_ranks(*REPLICAS)
@pytest.mark.parametrize("place", [1, 4], ids=["first stage", "last stage"])
def test_all_gather_inside_the_step_counts_replicas_and_passes_gradients(layout, place):
    def step(module, x):
        for count, layer in enumerate(module.layers, 1):
            x = layer(x)
            if count == place:
                x = module.all_gather(x, sync_grads=True)
        return {"square": x.square().mean(), "rows": torch.tensor(float(len(x)))}

    run = layout.fit(Toy(step), SAMPLES.split(4), micro_batches=2)
    assert run.seen == [51]
    assert run.training[0]["micro_batch_losses"]["square"].tolist() == [16.5, 34.5]
    assert run.metrics["train_rows"] == 2


@on_ranks(*REPLICAS)
def test_torchmetrics_count_each_sample_once(layout):
    class Measured(Toy):
        def __init__(self):
            super().__init__(learning_rate=0)
            self.early, self.late, self.rows = (
                torchmetrics.SumMetric(),
                torchmetrics.SumMetric(),
                torchmetrics.CatMetric(),
            )

        def validation_step(self, x, batch_idx):
            self.early.update(x)
            self.late.update(y := self(x))
            self.rows.update(y)
            self.log_dict({"early": self.early, "late": self.late})

        def on_validation_epoch_end(self):
            self.computed = self.rows.compute().tolist()

    run = layout.fit(Measured(), SAMPLES.split(4), validation=SAMPLES.split(2))
    assert (run.metrics["early"], run.metrics["late"]) == (36, 36)
    assert sorted(run.module.computed) == SAMPLES.tolist()


COLLECTIVES = "all_reduce", "all_gather", "all_gather_object", "broadcast", "broadcast_object_list", "barrier"


@contextlib.contextmanager
def noting_collectives(events):
    """Each still takes place. The sums of gradients are those of vectors that do not block."""

    def noting(name, real):
        def call(*args, **kwargs):
            events.append("sum" if kwargs.get("async_op") and args[0].ndim else name)
            return real(*args, **kwargs)

        return call

    with mock.patch.multiple(dist, **{name: noting(name, getattr(dist, name)) for name in COLLECTIVES}):
        yield


class Marks(L.Callback):
    """Split a rank's events by batch, and mark each gradient's arrival."""

    __slots__ = ("events",)  # out of sight, since a step's write to a callback would count as its effect

    def __init__(self):
        self.events, self.batches = [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 1:  # the first batch has placed the weights
            for parameter in module.parameters():
                if type(parameter) is nn.Parameter:
                    parameter.register_post_accumulate_grad_hook(lambda _: self.events.append("gradient"))
        self.events.clear()

    def on_train_batch_end(self, *_):
        self.batches.append(list(self.events))


class Tied(Stack):
    def __init__(self):
        super().__init__()
        self.blocks[3][0].weight = self.blocks[0][0].weight


@on_ranks((1, 2), (2, 1), (2, 2))
def test_replicas_and_tied_weights_are_summed_once_a_window(layout):
    flags = {"accumulate_grad_batches": 3, "callbacks": [marks := Marks()]}
    with noting_collectives(marks.events):
        layout.fit(Tied, labelled(7 * layout.replicas), flags=flags, schedule="1f1b")
    buckets = (layout.replicas > 1) + (layout.stages > 1)
    assert [events.count("sum") for events in marks.batches] == [0, 0, buckets, 0, 0, buckets, buckets]


@on_ranks(*REPLICAS)
@pytest.mark.cpu_only  # on GPUs they wait for the stage's last transfer
def test_buckets_leave_during_the_last_backward(layout):
    with mock.patch.object(bucket_reducer, "BUCKET_BYTES", 1), noting_collectives((marks := Marks()).events):
        assert_as_one_process(layout, Stack, labelled(6), flags={"callbacks": [marks]}, schedule="1f1b")
    events = [event for event in marks.batches[-1] if event in ("sum", "gradient")]
    parameters = events.count("sum")
    assert events.count("gradient") == 4 * parameters
    assert 3 * parameters < events.index("sum") <= 3 * parameters + 4  # within a layer or two of that backward's start
    assert "gradient" in events[events.index("sum") :]


class Fickle(Stack):
    """Calls a block twice in some batches, under reentrant checkpoints, so that its gradient arrives twice."""

    def training_step(self, batch, batch_idx):
        hidden = self.blocks[2](self.blocks[1](self.blocks[0](batch[0])))
        for _ in range(2 if batch_idx == 2 else 1):
            hidden = torch.utils.checkpoint.checkpoint(self.blocks[3], hidden, use_reentrant=True)
        return self.loss(hidden, batch[1])


@on_ranks(*REPLICAS)
def test_a_gradient_that_grows_after_its_bucket_has_left_is_summed_again(layout):
    with mock.patch.object(bucket_reducer, "BUCKET_BYTES", 1):
        assert_as_one_process(layout, Fickle, labelled(8))


@on_ranks((2, 1), (2, 2))
def test_logging_adds_no_collective_and_reads_no_value_inside_the_schedule(layout):
    def run(logs):
        class Watched(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                if function.__name__ in ("item", "__float__", "tolist", "cpu", "__bool__"):
                    marks.events.append("read")
                return super().__torch_function__(function, types, args, kwargs)

        def step(module, x):
            losses = both_losses(module, x)
            if logs:
                losses["watched"] = losses["absolute"].detach().as_subclass(Watched)
                module.log("synced", losses["watched"], sync_dist=True, on_step=True, on_epoch=True)
            return losses

        marks = Marks()
        flags = {"callbacks": [marks], "logger": logs and Notebook()}
        with noting_collectives(marks.events):
            layout.fit(Toy(step, 0), [SAMPLES] * 3 * layout.replicas, flags=flags, log_micro_batch_losses=logs)
        return marks.batches[-1]

    quiet, logging = run(False), run(True)
    assert [event for event in logging if event != "read"] == quiet
    schedule = logging[: len(logging) - logging[::-1].index("gradient")]
    assert set(schedule[schedule.index("gradient") :]) <= {"gradient", "sum"}
    assert "read" not in schedule
    assert ("read" in logging) == (dist.get_rank() < layout.replicas)
