"""`verify` on sound modules, and on modules with one planted fault each."""

import copy
import os
import random
import time

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_pp import AlignedDataModule
from lightning_pp.errors import PipelineError
from lightning_pp.tools.verify import verify
from training import CLASSES, WIDTH, Stack, labelled, seeded

AGREEING = ("identical", "within rounding")
TWO_BY_TWO = {"stages": 2, "replicas": 2}


def result_of(make_module, data=None, layout=None, **options):
    options = {"micro_batches": 4, "steps": 2, "timeout": 60, **options}
    report = verify(seeded(make_module), data or labelled(), layouts=[layout or {"stages": 2}], **options)
    (result,) = report.results
    assert bool(report) == bool(result)
    return result


def assert_agrees(result):
    assert result.pipeline.verdict in AGREEING, str(result)
    assert result.micro_batching.verdict in AGREEING, str(result)
    assert result


@pytest.mark.slow
def test_a_sound_module_agrees_and_nothing_of_the_callers_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, generator = seeded(Stack), torch.Generator()
    data = DataLoader(TensorDataset(*labelled(1, 24)[0]), batch_size=8, shuffle=True, generator=generator)

    def state():
        rng = [torch.get_rng_state().tolist(), generator.get_state().tolist(), random.getstate()]
        return [*rng, np.random.get_state()[1].tolist(), dict(os.environ), set(vars(module))]

    weights, before = copy.deepcopy(module.state_dict()), state()
    report = verify(module, data, layouts=[{"stages": 2, "schedule": "1f1b"}, TWO_BY_TWO], timeout=60)
    assert report, report
    assert [(result.verdict, result.rung) for result in report.results] == [("within rounding", 1)] * 2
    assert "stages=2, replicas=2: within rounding" in str(report)
    assert state() == before
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)
    assert not torch.distributed.is_initialized()
    assert not list(tmp_path.iterdir())


class Attending(Stack):
    """Dropout of two kinds, and Adam on a bias whose gradient is nothing but rounding."""

    def __init__(self):
        super().__init__(2, lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3, batch_first=True))
        self.shift = nn.Parameter(torch.zeros(1))

    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden.reshape(-1, 2, 4))
        return self.head(hidden.flatten(1)) + self.shift

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + torch.randn_like(batch[0]), batch[1]

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05, eps=1e-12)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_dropout_adam_accumulation_and_uneven_micro_batches_raise_no_alarm(precision):
    flags = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "precision": precision}
    assert_agrees(result_of(Attending, labelled(4, samples=11), TWO_BY_TWO, trainer=flags))


def test_a_data_module_and_a_chosen_loss_are_followed():
    class Two(Stack):
        def training_step(self, batch, batch_idx):
            self.log("seen", float(self.trainer.datamodule.global_batch_size))
            logits = self(batch[0])
            return {"task": cross_entropy(logits, batch[1]), "size": logits.square().mean()}

    data = AlignedDataModule(TensorDataset(*labelled(1, 24)[0]), global_batch_size=8, micro_batch_size=2)
    options = {"micro_batches": None, "bitwise": True, "backward_loss": {"task": 1, "size": 0.5}}
    result = result_of(Two, data, TWO_BY_TWO, **options)
    assert_agrees(result)
    assert result.verdict == "identical"


def test_other_noise_is_compared_with_the_pipeline_only():
    class Noisy(Stack):
        def forward(self, hidden):
            return super().forward(hidden + torch.randn_like(hidden) * random.random())

    result = result_of(Noisy)
    assert result
    assert result.pipeline.verdict in AGREEING
    assert result.micro_batching.verdict == "not compared"


class Summed(Stack):
    def __init__(self):
        super().__init__(block=lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout()))  # it must not hide this

    def training_step(self, batch, batch_idx):
        return cross_entropy(self(batch[0]), batch[1], reduction="sum")


def normalised():
    return Stack(block=lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh()))


class Contrastive(Stack):
    def training_step(self, batch, batch_idx):
        points = self(batch[0])
        return cross_entropy(points @ points.T, torch.arange(len(points)))


class Tokens(Stack):
    def training_step(self, batch, batch_idx):
        return cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())


class Remembering(Stack):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.calls += 1
        return loss * self.calls.item()


def padded():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(CLASSES, (8, 8), generator=generator).masked_fill(torch.ones(8, 8).triu(1).bool(), -100)
    return [(torch.randn(8, 8, WIDTH, generator=generator), labels)] * 2


@pytest.mark.parametrize(
    ("make_module", "data", "cause"),
    [
        (Summed, None, "a summed loss"),
        (normalised, None, "batch norm"),
        (Contrastive, None, "a loss that mixes samples"),
        (Tokens, padded(), "a mean over tokens"),
        (Remembering, None, "state carried between micro-batches"),
    ],
)
def test_a_step_that_depends_on_the_micro_batching_is_told_why(make_module, data, cause):
    result = result_of(make_module, data, whole_batch=False)
    assert not result
    assert result.pipeline.verdict in AGREEING, str(result)
    assert result.verdict == "differs"
    assert result.micro_batching.parting.step == 0
    assert result.micro_batching.parting.parameter == "head.bias"
    assert f"Likely cause: {cause}" in str(result)
    assert "Also:" not in result.micro_batching.cause


@pytest.mark.parametrize(("make_module", "rung"), [(Summed, 2), (Contrastive, 3), (normalised, 4)])
def test_by_default_such_a_step_agrees_and_its_rung_is_named(make_module, rung):
    result = result_of(make_module, micro_batches=None)
    assert_agrees(result)
    assert result.rung == rung
    assert f"Rung {rung}," in str(result)


@pytest.mark.slow
def test_replicas_that_normalise_their_own_tokens_are_named():
    result = result_of(Tokens, padded(), TWO_BY_TWO, micro_batches=None)
    assert result.pipeline.verdict in AGREEING, str(result)
    assert "as under DDP" in result.micro_batching.cause


def test_a_loss_weight_mends_the_mean_over_tokens():
    class Weighted(Tokens):
        def training_step(self, batch, batch_idx):
            return {"loss": super().training_step(batch, batch_idx), "loss_weight": (batch[1] != -100).sum()}

    assert_agrees(result_of(Weighted, padded()))


class WrongLoss(Stack):
    def training_step(self, batch, batch_idx):
        is_hit = self.trainer.num_devices > 1 and torch.equal(batch[0], labelled()[1][0][4:6])
        return super().training_step(batch, batch_idx) * (1.01 if is_hit else 1)


class WrongGradient(Stack):
    def on_after_backward(self):
        gradient = self.blocks[0][0].weight.grad
        if self.trainer.world_size > 1 and self.global_step == 1 and gradient is not None:
            gradient.mul_(1.01)


class LostGradient(Stack):
    def on_after_backward(self):
        if self.trainer.world_size > 1:
            self.head.weight.grad = None


class NormOfOneStage(Stack):
    def on_before_optimizer_step(self, optimizer):
        gradients = [p.grad for p in self.parameters() if p.grad is not None]
        norm = sum(gradient.square().sum() for gradient in gradients).sqrt()
        for gradient in gradients:
            gradient.div_(norm)


class WrongBuffer(Stack):
    def __init__(self):
        super().__init__()
        self.register_buffer("ranks", torch.zeros(()))

    def on_train_batch_end(self, *args):
        self.ranks += self.trainer.world_size


@pytest.mark.parametrize(
    ("make_module", "layout", "place"),
    [
        (WrongLoss, None, (1, "loss", 2, "head.bias")),
        (WrongLoss, {**TWO_BY_TWO, "micro_batches": 2}, (1, "loss", 1, "head.bias")),
        (WrongGradient, None, (1, "gradient", None, "blocks.0.0.weight")),
        (LostGradient, None, (0, "gradient", None, "head.weight")),
        (NormOfOneStage, None, (0, "update", None, "head.bias")),
        (WrongBuffer, None, (1, "buffer", None, "ranks")),
    ],
)
def test_a_fault_of_the_pipeline_alone_is_found_where_it_was_planted(make_module, layout, place):
    result = result_of(make_module, layout=layout, whole_batch=make_module is not WrongLoss)
    assert not result
    assert result.micro_batching.verdict in AGREEING, str(result)
    parting = result.pipeline.parting
    assert (parting.step, parting.quantity, parting.micro_batch, parting.parameter) == place, str(result)


def test_a_layout_that_cannot_run_fails_with_its_error():
    result = result_of(Stack, cuts=["blocks.9"])
    assert not result
    assert result.verdict == "failed"
    assert "blocks.9" in str(result)


@pytest.mark.slow
def test_ranks_that_hang_are_ended_at_the_deadline(tmp_path):
    class Hanging(Stack):
        def on_train_start(self):
            if self.trainer.world_size > 1:
                (tmp_path / str(os.getpid())).touch()
                time.sleep(60)

    assert "had not ended after 4 seconds" in result_of(Hanging, timeout=4).pipeline.cause
    ranks = [int(path.name) for path in tmp_path.iterdir()]
    assert len(ranks) == 2
    time.sleep(0.2)
    assert all(not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie" for pid in ranks)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"layouts": {"stages": 2}}, ValueError, "list of one or more dicts"),
        ({"layouts": [2]}, TypeError, "must be a dict"),
        ({"layouts": [{"replicas": 0}]}, ValueError, "`replicas` must be"),
        ({"layouts": [{"stage": 2}]}, TypeError, "stage"),
        ({"steps": 0}, ValueError, "`steps` must be"),
        ({"trainer": {"devices": 2}}, ValueError, "Leave `devices` out"),
        ({"trainer": {"sync_batchnorm": True}, "replicas": 2}, ValueError, "synchronised over replicas"),
        ({"steps": 4}, PipelineError, "4 steps need 4 batches, and the data has 3"),
        ({"backward_loss": "lost"}, PipelineError, "(?s)does not train in one process.*Did you mean 'loss'"),
    ],
)
def test_what_cannot_be_verified_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        verify(Stack(), labelled(), **arguments)


@pytest.mark.slow
def test_a_spawned_run_trains_a_copy():
    module = seeded(Stack)
    weights = copy.deepcopy(module.state_dict())
    assert verify(module, labelled(), steps=1, start_method="spawn", timeout=120)
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)
