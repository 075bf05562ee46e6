"""The paths that need CUDA: one GPU, and NCCL between two. `pytest -m gpu` runs them.

Each also runs on CPUs, which keeps the tests themselves working on machines without GPUs. Ranks are forked, so nothing
here may start CUDA in pytest's own process.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

from launching import launch
from lightning_pp.schedule.generators import GENERATORS
from training import WIDTH, Outputs, Result, Stack, assert_same, labelled, loader, make_trainer, one_process, seeded


def on_gpus(count):
    missing = pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA device(s)")
    return pytest.param("cuda", count, marks=[pytest.mark.gpu, missing])


one_or_two = pytest.mark.parametrize(("accelerator", "devices"), [on_gpus(1), on_gpus(2), ("cpu", 2)])
two = pytest.mark.parametrize(("accelerator", "devices"), [on_gpus(2), ("cpu", 2)])


def train(make_module, accelerator, devices, options=None, batches=None, resume=None, save=None, **flags):
    """Each rank's result. Replica r gets every batch whose index is r modulo the replicas."""

    def work(folder):
        module, outputs = seeded(make_module), Outputs()
        own = {"micro_batches": 4, **(options or {})}
        trainer = make_trainer(devices, folder, own, accelerator=accelerator, callbacks=[outputs], **flags)
        module.train_dataloader = lambda: loader(batches or labelled(), trainer)
        trainer.fit(module, ckpt_path=resume)
        assert trainer.strategy.root_device.type == accelerator
        assert dist.get_backend() == ("nccl" if accelerator == "cuda" else "gloo")
        if save:
            trainer.save_checkpoint(save)
        losses = [float(output["loss"]) for output in outputs.training]
        return Result(losses, tree_map_only(torch.Tensor, torch.Tensor.cpu, dict(module.state_dict())))

    return launch(devices, work)


def alone(make_module, batches, **options):
    """In a process of its own: once autograd has started its threads for the GPUs, a fork cannot use it."""
    return launch(1, lambda folder: one_process(make_module, batches, **options))[0]


def tied():
    module = Stack()
    module.blocks[3][0].weight = module.blocks[0][0].weight
    return module


@one_or_two
@pytest.mark.parametrize("schedule", GENERATORS)
def test_each_schedule_trains_as_one_process_does(accelerator, devices, schedule):
    batches = labelled(2) + labelled(1, samples=5)  # the last one changes the shapes that are sent
    assert_same(train(tied, accelerator, devices, {"schedule": schedule}, batches), alone(tied, batches))


@two
@pytest.mark.parametrize("bitwise", [False, True])
def test_replicas_train_as_one_process_does(accelerator, devices, bitwise):
    results = train(Stack, accelerator, devices, {"stages": 1, "bitwise": bitwise}, labelled(6))
    assert_same(results, alone(Stack, labelled(6), replicas=2))


@two
def test_dropout_does_not_depend_on_the_stages(accelerator, devices):
    def dropping():
        return Stack(block=lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout()))

    assert_same(train(dropping, accelerator, devices), train(dropping, accelerator, 1)[0])


@one_or_two
def test_bf16_mixed_trains_as_accumulation_does(accelerator, devices):
    pieces = [piece for inputs, labels in labelled() for piece in zip(inputs.chunk(4), labels.chunk(4), strict=True)]
    flags = {"precision": "bf16-mixed"}
    (expected,) = train(Stack, accelerator, 1, None, pieces, strategy="ddp", accumulate_grad_batches=4, **flags)
    for result in train(Stack, accelerator, devices, {"schedule": "1f1b"}, **flags):
        torch.testing.assert_close(result.weights, expected.weights, rtol=1e-5, atol=1e-6)


@one_or_two
def test_a_checkpoint_resumes_as_if_training_had_gone_on(accelerator, devices, tmp_path):
    path = tmp_path / "epoch.ckpt"
    train(tied, accelerator, devices, save=path)
    expected = alone(tied, labelled() * 2)
    resumed = train(tied, accelerator, devices, resume=path, max_epochs=2)
    assert_same(resumed, expected._replace(losses=expected.losses[3:]))


@one_or_two
def test_sync_batch_norm_sees_the_samples_of_all_replicas(accelerator, devices):
    def normalised():
        return Stack(2, lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH), nn.Tanh()))

    batches = labelled(samples=16)
    shares = [share for batch in batches for share in zip(*(part.chunk(devices) for part in batch), strict=True)]
    results = train(normalised, accelerator, devices, {"stages": 1, "micro_batches": 1}, shares, sync_batchnorm=True)
    assert_same(results, alone(normalised, batches, micro_batches=1))
