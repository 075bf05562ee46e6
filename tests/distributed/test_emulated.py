"""What only the emulated GPUs can show: waits for the device, launch order, memory and NCCL's connections."""

import contextlib
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn

import emulation
from launching import launch
from lightning_pp import PPAlignStrategy
from lightning_pp.distributed import devices
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.placeholders.tensors import Placeholder
from lightning_pp.schedule.generators import GENERATORS
from lightning_pp.schedule.machines import MACHINES
from toy import on_ranks
from training import CLASSES, WIDTH, Module, Stack, labelled, loader, make_trainer, one_process, seeded

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not emulation.library, reason="runs with TEST_DEVICE=emulated"),
]
if emulation.library:
    from emulation import cuda, nccl


class Waiting(Stack):
    """Waits for all of the device's work in each forward and each backward."""

    def __init__(self):
        super().__init__(8)

    def training_step(self, batch, batch_idx):
        hidden = batch[0]
        for block in self.blocks:
            hidden = block(hidden)
            if torch.is_grad_enabled() and hidden.is_cuda:
                torch.cuda.synchronize()
                hidden.register_hook(lambda _: torch.cuda.synchronize())
        return self.loss(hidden, batch[1])


@on_ranks((4, 1), (2, 2))
@pytest.mark.parametrize("schedule", GENERATORS)
def test_a_step_that_waits_for_its_device_stops_no_schedule(layout, schedule):
    batches = labelled(2 * layout.replicas)
    with mock.patch("lightning_pp.parameters.bucket_reducer.BUCKET_BYTES", 100):
        record = layout.fit(Waiting, batches, schedule=schedule, micro_batches=8, whole_batch=False)
    expected = one_process(Waiting, batches, 8, layout.replicas)
    torch.testing.assert_close(record.module.state_dict(), expected.weights, rtol=1e-5, atol=1e-6)


@on_ranks((2, 1))
def test_receives_do_not_queue_behind_the_kernels(layout):
    start = L.pytorch.callbacks.LambdaCallback(on_train_batch_start=lambda *_: nccl.launches.clear())
    layout.fit(Stack, labelled(2), flags={"callbacks": [start]}, schedule="interleaved")
    streams = {kind: {each.stream for each in nccl.launches if each.operator == kind} for kind in ("send", "recv_")}
    assert streams["send"] == {torch.cuda.current_stream()}
    assert len(streams["recv_"] - streams["send"]) == len(streams["recv_"]) == 1


class Chatty(Stack):
    """Has a buffer, labels to ignore, two losses and some logs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.ones(WIDTH))

    def training_step(self, batch, batch_idx):
        logits = self(batch[0] + self.offset)
        loss = nn.functional.cross_entropy(logits, batch[1], ignore_index=0)
        self.log_dict({"ours": loss, "size": logits.detach().abs().mean()})
        return {"loss": loss, "other": logits.square().mean()}


class Rooted(Stack):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx).sqrt()


@on_ranks((2, 1), (2, 2))
@pytest.mark.parametrize(
    ("module", "options"),
    [(Stack, {}), (Chatty, {}), (Rooted, {}), (Chatty, {"whole_batch": False})],
    ids=["plain", "chatty", "rooted", "apart"],
)
def test_a_batch_reads_the_device_at_most_once(layout, module, options):
    by_batch, listening = [], contextlib.ExitStack()
    waits = L.pytorch.callbacks.LambdaCallback(
        on_train_batch_start=lambda *_: by_batch.append(listening.enter_context(cuda.waits())),
        on_train_batch_end=lambda *_: listening.close(),
    )
    trainer = make_trainer(2 * layout.replicas, layout.folder, {"stages": 2, **options}, callbacks=[waits])
    trainer.fit(seeded(module), loader(labelled(4 * layout.replicas, samples=16), trainer))
    # Replicas take the first one's buffers, which are then read again.
    allowed = (trainer.global_rank < layout.replicas) + (module is Chatty and layout.replicas > 1)
    for found in by_batch[2:]:
        assert [kind for kind, _ in found] == ["read"] * allowed, "\n".join(stack for _, stack in found)


@on_ranks((2, 1))
def test_a_hook_on_rank_zero_that_writes_through_data_reaches_every_stage(layout):
    class Shifting(Chatty):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_rank == 0 and batch_idx == 2:
                self.offset.data.mul_(2)

    class Shifted(Chatty):
        def training_step(self, batch, batch_idx):
            self.offset.fill_(1 + (batch_idx >= 2))
            return super().training_step(batch, batch_idx)

    record = layout.fit(Shifting, labelled(4, samples=16))
    expected = one_process(Shifted, labelled(4, samples=16), micro_batches=1)
    torch.testing.assert_close(record.module.state_dict(), expected.weights, rtol=1e-5, atol=1e-6)


class Wide(L.LightningModule):
    def __init__(self, is_frozen):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(384, 384), nn.Tanh()) for _ in range(8)))
        for layer in self.layers if is_frozen else ():
            layer[0].weight.requires_grad_(False)

    def training_step(self, batch, batch_idx):
        return (self.layers(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.parametrize(
    ("stages", "replicas", "recompute", "is_frozen"),
    [(4, 1, True, False), (2, 1, False, False), (2, 2, False, False), (2, 2, True, False), (4, 1, False, True)],
)
def test_start_up_and_training_keep_to_the_plans_memory(stages, replicas, recompute, is_frozen):
    def work(folder):
        options = {"stages": stages, "recompute": recompute, "schedule": "auto", "micro_batches": 4}
        trainer = make_trainer(stages * replicas, folder, options, use_distributed_sampler=False)
        with mock.patch("lightning_pp.runtime.standing._GROWTH", 2):  # so that a later split check is included
            trainer.fit(seeded(lambda: Wide(is_frozen)), loader([torch.randn(512, 384)] * 3))
        stage = trainer.strategy._run.stage
        return torch.cuda.max_memory_allocated() / stage.weights.plan.forecast.memory[stage.ranks.stage]

    ratios = launch(stages * replicas, work)
    assert 0.6 < min(ratios) <= max(ratios) <= 1.15, ratios


@on_ranks((2, 2))
def test_no_group_is_split_from_the_worlds_communicator(layout):
    before = len(nccl.splits)
    layout.fit(Stack, labelled(2), timeout=41)  # a new timeout makes new groups
    assert dist.group.WORLD.bound_device_id == torch.device("cuda", dist.get_rank())
    assert len(nccl.splits) == before


@on_ranks((2, 1))
def test_rates_are_measured_and_agreed_unless_the_run_is_bitwise(layout):
    layout.fit(Stack, labelled(1))
    ranks = Ranks(2, torch.device("cuda", dist.get_rank()), None)
    measured = devices.rates(ranks, is_reproducible=False, room=2**22)
    assert ranks.exchange(measured) == [measured] * 2
    assert measured.flop > 10 * MACHINES["cuda"].flop  # a core is no GPU
    assert devices.rates(ranks, is_reproducible=True, room=2**22) == MACHINES["cuda"]
    assert devices.usable_memory(ranks, [ranks.device] * 2) == cuda.MEMORY / 2 - devices.RESERVED


class Recurrent(Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList([nn.LSTM(WIDTH, WIDTH), nn.GRU(WIDTH, WIDTH)]), nn.Linear(WIDTH, CLASSES)

    def training_step(self, batch, batch_idx):
        hidden = batch[0].expand(3, -1, -1)
        for layer in self.layers:
            layer.flatten_parameters()
            hidden = layer(hidden)[0]
        return nn.functional.cross_entropy(self.head(hidden[-1]), batch[1])


@on_ranks((2, 1))
@pytest.mark.parametrize("reassemble", [True, False])
def test_only_a_stages_own_rnns_are_flattened_and_only_once(layout, reassemble):
    flattened = []

    def flatten(weights, *options):
        assert not any(isinstance(weight, Placeholder) for weight in weights)
        flattened.append(len(weights[0]))

    with (
        mock.patch("torch.backends.cudnn.is_acceptable", lambda tensor: tensor.is_cuda),
        mock.patch("torch.backends.cudnn.rnn.get_cudnn_mode", return_value=0),
        mock.patch("torch._use_cudnn_rnn_flatten_weight", return_value=True),
        mock.patch("torch._cudnn_rnn_flatten_weight", flatten),
    ):
        record = layout.fit(Recurrent, labelled(), cuts=["layers.1"], schedule="1f1b", reassemble=reassemble)
    assert flattened == [WIDTH * (3 if dist.get_rank() == 0 else 4)]
    losses = [output["loss"].item() for output in record.training]
    assert losses == pytest.approx(one_process(Recurrent, labelled()).losses, rel=1e-5)


@on_ranks((2, 1))
def test_a_checkpoint_has_the_gpus_generator(layout):
    def draws(**options):
        found = []
        hook = L.pytorch.callbacks.LambdaCallback(
            on_train_epoch_end=lambda *_: found.append(torch.rand(2, device="cuda"))
        )
        return layout.fit(Stack, labelled(1), flags={"callbacks": [hook], **options.pop("flags")}, **options), found

    _, expected = draws(flags={"max_epochs": 2})
    first, _ = draws(flags={"max_epochs": 1})
    first.trainer.save_checkpoint(path := layout.folder / "first.ckpt")
    _, found = draws(flags={"max_epochs": 2}, resume=path)
    assert not torch.equal(*expected)
    assert torch.equal(found[0], expected[1])


def test_two_ranks_share_one_gpu_over_gloo():
    def work(folder):
        options = {"parallel_devices": [torch.device("cuda", 0)] * 2, "process_group_backend": "gloo"}
        trainer = make_trainer(1, folder, strategy=PPAlignStrategy(**options))
        trainer.fit(module := seeded(Stack), loader(labelled()))
        return module.state_dict(), one_process(Stack, labelled()).weights

    for found, expected in launch(2, work):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)
