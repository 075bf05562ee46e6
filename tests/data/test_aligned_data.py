"""AlignedDataModule on several ranks, under the strategy and under stock DDP."""

import hashlib
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import Dataset, DistributedSampler, IterableDataset, TensorDataset, default_collate
from torchmetrics import CatMetric, MeanMetric

from lightning_pp.data.module import AlignedDataModule
from lightning_pp.errors import PipelineError
from toy import SAMPLES, Record, Toy, on_ranks
from training import CLASSES, WIDTH, Module, Stack, labelled, make_trainer, one_process, seeded


def aligned(train=None, size=8, micro=2, shuffle=False, **options):
    return AlignedDataModule(train, global_batch_size=size, micro_batch_size=micro, shuffle=shuffle, **options)


def fit(layout, module, data, flags=None, resume=None, **options):
    trainer, record = layout.trainer(module, flags, micro_batches=None, **options)
    trainer.fit(module, datamodule=data, ckpt_path=resume, weights_only=True)
    return record


def fit_under_ddp(layout, module, data, **flags):
    record, ranks = Record(), layout.stages * layout.replicas
    callbacks = [record, *flags.pop("callbacks", ())]
    make_trainer(ranks, layout.folder, strategy="ddp", callbacks=callbacks, **flags).fit(module, datamodule=data)
    return record


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Stream(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (self.source[index] for index in range(len(self.source)))


@on_ranks((1, 2), (2, 2))
@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("block", [[2.5, 30.5], [12.5, 56.5]]),
        ("strided", [[5, 37], [10, 50]]),
        ("contiguous", [[2.5, 12.5], [30.5, 56.5]]),
    ],
)
def test_micro_batch_losses_show_the_split(layout, split, expected):
    (outputs,) = fit(layout, Toy(), aligned(SAMPLES, split=split)).training
    assert outputs["micro_batch_losses"]["square"].tolist() == expected[layout.replica]
    assert outputs["loss"] == 25.5


@on_ranks((2, 2))
def test_no_sample_moves_between_replicas(layout):
    (outputs,) = fit(layout, Toy(), aligned(torch.arange(12.0), 12)).training
    means = [[0.5, 4.5, 8.5], [2.5, 6.5, 10.5]]  # of 0 1 | 4 5 | 8 9 and 2 3 | 6 7 | 10 11
    assert outputs["micro_batch_losses"]["absolute"].tolist() == means[layout.replica]


@on_ranks((2, 1))
@pytest.mark.parametrize("options", [{"micro_batches": None, "micro_batch_size": 4}, {"micro_batches": 2}])
def test_a_strategy_with_other_micro_batches_is_refused(layout, options):
    trainer, _ = layout.trainer(module := Toy(), **options)
    with pytest.raises(PipelineError, match="AlignedDataModule"):
        trainer.fit(module, datamodule=aligned(SAMPLES))


class Linears(Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(8)))

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


@pytest.mark.slow
@on_ranks((2, 2))
def test_strided_equals_contiguous_on_reordered_samples(layout):
    """The test of Paddle's align mode."""
    inputs, targets = torch.randn(2, 20, 8, 8, generator=torch.Generator().manual_seed(0))

    def run(layout, split, order, micro):
        dataset = TensorDataset(inputs[:, order].flatten(0, 1), targets[:, order].flatten(0, 1))
        outputs = fit(layout, seeded(Linears), aligned(dataset, micro=micro, split=split)).training
        first = outputs[0]["micro_batch_losses"]["loss"]
        return hashlib.md5(first.numpy().tobytes()).hexdigest(), [output["loss"].item() for output in outputs]

    strided = run(layout, "strided", list(range(8)), 1)
    contiguous = run(layout, "contiguous", [0, 2, 4, 6, 1, 3, 5, 7], 1)
    one_replica = run(layout._replace(stages=4, replicas=1), "block", list(range(8)), 2)
    assert strided[0] == contiguous[0]
    expected = one_process(Linears, list(zip(inputs, targets, strict=True))).losses
    for _, losses in (strided, contiguous, one_replica):
        assert losses == pytest.approx(expected, rel=0, abs=1e-5)


@on_ranks((2, 1), (2, 2), (1, 4), in_turn=True)
@pytest.mark.parametrize(("samples", "split", "wrap"), [(9, "block", list), (13, "strided", Stream)])
def test_a_last_partial_batch_is_trained_once_without_padding(layout, samples, split, wrap):
    ((inputs, labels),) = labelled(1, samples)
    data = aligned(wrap(list(zip(inputs, labels, strict=True))), split=split)
    module = fit(layout, seeded(Stack), data, {"max_epochs": 2}).module
    expected = one_process(Stack, list(zip(inputs.split(8), labels.split(8), strict=True)) * 2)
    torch.testing.assert_close(module.state_dict(), expected.weights, rtol=1e-5, atol=1e-6)


class Counting(Toy):
    def __init__(self):
        super().__init__()
        self.mean, self.all = MeanMetric(), CatMetric()

    def validation_step(self, batch, batch_idx):
        y = self(batch)
        self.mean.update(y.square())
        self.all.update(y)
        self.log("metric", self.mean)
        self.log("mean", y.square().mean(), sync_dist=True)
        self.log("largest", y.max(), reduce_fx="max", sync_dist=True)
        return {"square": y.square().mean()}

    def on_validation_epoch_end(self):
        self.counted = sorted(self.all.compute().reshape(-1).tolist())

    def predict_step(self, batch, batch_idx):
        assert len(batch)
        return self(batch)

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end


@on_ranks((1, 2), (2, 2), in_turn=True)
@pytest.mark.parametrize(("samples", "call"), [(7, "validate"), (5, "fit"), (5, "test"), (1, "fit"), (1, "test")])
def test_evaluation_counts_each_sample_once(layout, samples, call):
    module, values = Counting(), SAMPLES[:samples]
    module.learning_rate = 0
    trainer, record = layout.trainer(module, micro_batches=None)
    getattr(trainer, call)(module, datamodule=aligned(SAMPLES, 4, val=values, test=Stream(values)))
    mean, loss = values.square().mean().item(), "test_square" if call == "test" else "val_square"
    expected = {"metric": mean, "mean": mean, loss: mean, "largest": samples}
    assert {name: record.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-6)
    assert module.counted == values.tolist()


@on_ranks((1, 2), (2, 2))
@pytest.mark.parametrize("samples", [5, 1])
def test_each_sample_is_predicted_once(layout, samples):
    trainer, _ = layout.trainer(module := Counting(), micro_batches=None)
    batches = trainer.predict(module, aligned(size=4, predict=SAMPLES[:samples]))
    own = [value for batch in batches if batch is not None for value in batch.tolist()]
    assert own == [value for value in SAMPLES[:samples].tolist() if (value - 1) // 2 % 2 == layout.replica]


class Augmented(Dataset):
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return torch.randn(WIDTH) + index / 10, index % CLASSES


@pytest.mark.slow
@on_ranks((2, 2))
@pytest.mark.parametrize("dataset", [Augmented(), Stream(Augmented())], ids=["map", "stream"])
def test_a_run_resumes_mid_epoch_on_another_layout(layout, dataset):
    epochs, data = {"max_epochs": 3}, aligned(dataset, shuffle=True)
    loader = data.train_dataloader()
    expected = one_process(Stack, [batch for _ in range(3) for batch in loader])
    saver = ModelCheckpoint(layout.folder, "{step}", every_n_train_steps=4)
    fit(
        layout,
        seeded(Stack),
        data,
        {"max_steps": 5, "max_epochs": -1, "callbacks": [saver], "enable_checkpointing": True},
    )
    for stages, split in ((4, "block"), (1, "contiguous")):
        other, data = layout._replace(stages=stages, replicas=4 // stages), aligned(dataset, shuffle=True, split=split)
        record = fit(other, Stack(), data, epochs, layout.folder / "step=4.ckpt")
        assert [output["loss"].item() for output in record.training] == pytest.approx(expected.losses[4:], rel=1e-5)
        torch.testing.assert_close(record.module.state_dict(), expected.weights, rtol=1e-5, atol=1e-6)


@on_ranks((1, 2))
@pytest.mark.parametrize("split", ["block", "strided"])
def test_ddp_trains_on_the_global_batches_of_its_own_sampler(layout, split):
    ((inputs, labels),) = labelled(1, 22)
    dataset, batches = TensorDataset(inputs, labels), []
    sampler = DistributedSampler(dataset, 1, 0, seed=3)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        batches += [default_collate([dataset[i] for i in rows]) for rows in torch.tensor(list(sampler)).split(8)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*padded")
        record = fit_under_ddp(layout, seeded(Stack), aligned(dataset, shuffle=True, seed=3, split=split), max_epochs=2)
    torch.testing.assert_close(record.module.state_dict(), one_process(Stack, batches).weights, rtol=1e-5, atol=1e-6)


@on_ranks((1, 2))
@pytest.mark.parametrize(("drop_last", "expected"), [(False, [[1, 2, 3, 4], [5, 5]]), (True, [[1, 2, 3, 4]])])
def test_ddp_pads_and_says_so_or_drops(layout, drop_last, expected):
    seen = []

    def step(module, batch):
        seen.append(batch.tolist())
        return module(batch).mean()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit_under_ddp(layout, Toy(step), aligned(SAMPLES[:5], 4, drop_last=drop_last))
    assert [first + second for first, second in zip(*from_all_ranks(seen), strict=True)] == expected
    said = any("padded with 1 of its own samples" in str(warning.message) for warning in caught)
    assert said == (not drop_last and os.environ["RANK"] == "0")


@on_ranks((1, 2))
def test_a_loader_that_knows_no_trainer_warns_on_several_ranks(layout):
    fit_under_ddp(layout, Toy(lambda module, x: module(x).mean()), aligned(SAMPLES))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        aligned(SAMPLES).train_dataloader()
    assert any("datamodule=data" in str(warning.message) for warning in caught) == (os.environ["RANK"] == "0")


@on_ranks((2, 2))
@pytest.mark.parametrize(
    ("dataset", "size", "message"),
    [(SAMPLES, 6, "`global_batch_size` to 4 or 8"), ([], 8, "is empty"), (Stream([]), 8, "is empty")],
)
def test_bad_input_stops_every_rank(layout, dataset, size, message):
    with pytest.raises(ValueError, match=message):
        fit(layout, Toy(), aligned(dataset, size))
