import copy
import subprocess
import sys

import lightning as L
import pytest
import torch
from torch import nn

from launching import launch
from training import WIDTH, Stack, labelled, loader, make_trainer, seeded


class Saved(Stack):
    """Tied weights, buffers that change, a frozen layer, parameter groups and a scheduler."""

    def __init__(self, optimizer="Adam"):
        super().__init__(
            4, lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH), nn.Tanh())
        )
        self.save_hyperparameters()
        self.blocks[3][0].weight = self.blocks[0][0].weight
        self.blocks[1].requires_grad_(False)

    def configure_optimizers(self):
        groups = [{"params": self.head.parameters(), "lr": 0.02}, {"params": self.blocks.parameters()}]
        optimizer = getattr(torch.optim, self.hparams.optimizer)(groups, lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class SavesInTheRun(L.Callback):
    def on_train_end(self, trainer, module):
        trainer.save_checkpoint(f"{trainer.default_root_dir}/during.ckpt")


def checkpoints(ranks, optimizer="Adam", epochs=1, resume=None, **flags):
    """The checkpoints saved at the end of training and after it. One micro-batch keeps batch norm comparable."""

    def work(folder):
        own = {"max_epochs": epochs, "callbacks": [SavesInTheRun()], "use_distributed_sampler": False}
        trainer = make_trainer(ranks, folder, {"micro_batches": 1}, **own, **flags)
        trainer.fit(seeded(lambda: Saved(optimizer)), loader(labelled()), ckpt_path=resume)
        trainer.save_checkpoint(folder / "after.ckpt")
        return [torch.load(folder / name, weights_only=True) for name in ("during.ckpt", "after.ckpt")]

    return launch(ranks, work)[0]


def assert_alike(got, want):
    """The same structure and order throughout, and tensors that agree to rounding."""
    assert type(got) is type(want)
    if isinstance(want, torch.Tensor):
        torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-6)
    elif isinstance(want, dict):
        assert list(got) == list(want)
        assert getattr(got, "_metadata", None) == getattr(want, "_metadata", None)
        assert_alike(list(got.values()), list(want.values()))
    elif isinstance(want, (list, tuple)):
        for pair in zip(got, want, strict=True):
            assert_alike(*pair)
    else:
        assert got == want


@pytest.mark.parametrize(("stages", "optimizer"), [(2, "Adam"), (4, "Adam"), (2, "Adagrad")])
def test_a_checkpoint_is_the_one_that_ddp_writes(stages, optimizer):
    ours = checkpoints(stages, optimizer)
    assert [checkpoint.pop("lightning_pp")["version"] for checkpoint in ours] == [1, 1]
    assert_alike(ours, checkpoints(1, optimizer, strategy="ddp"))
    for weights in (checkpoint["state_dict"] for checkpoint in ours):
        assert weights["blocks.3.0.weight"].data_ptr() == weights["blocks.0.0.weight"].data_ptr()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"ranks": 4}, {"ranks": 2}),
        ({"ranks": 2}, {"ranks": 1, "strategy": "auto"}),
        ({"ranks": 1, "strategy": "ddp"}, {"ranks": 3}),
    ],
    ids=str,
)
def test_a_run_resumes_under_another_layout_or_strategy(first, second, tmp_path):
    torch.save(checkpoints(**first)[1], tmp_path / "first.ckpt")
    resumed = checkpoints(**second, epochs=2, resume=tmp_path / "first.ckpt")[1]
    unbroken = checkpoints(1, epochs=2, strategy="auto")[1]
    for part in ("state_dict", "optimizer_states", "lr_schedulers", "global_step"):
        assert_alike(resumed[part], unbroken[part])


@pytest.mark.slow
def test_a_checkpoint_opens_without_this_package(tmp_path):
    torch.save(checkpoints(2)[0], tmp_path / "ours.ckpt")
    program = "import sys, torch; sys.modules['lightning_pp'] = None; print(torch.load(sys.argv[1])['global_step'])"
    output = subprocess.run([sys.executable, "-c", program, tmp_path / "ours.ckpt"], capture_output=True, timeout=60)
    assert output.stdout == b"3\n"


def test_the_module_comes_back_plain_and_can_be_trained_again():
    def run(ranks, **flags):
        def work(folder):
            module = seeded(Saved)
            for _ in range(2):
                make_trainer(ranks, folder, {"micro_batches": 1}, **flags).fit(module, loader(labelled()))
            assert {type(tensor) for tensor in (*module.parameters(), *module.buffers())} == {
                nn.Parameter,
                torch.Tensor,
            }
            assert not any({"forward", "log"} & vars(inner).keys() for inner in module.modules())
            return copy.deepcopy(module).state_dict()

        return launch(ranks, work)

    assert_alike(run(2), run(1, strategy="auto") * 2)


def test_hooks_may_copy_and_edit_weights_that_are_spread_out():
    class Hooks(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            for parameter in module.parameters():
                parameter.data.clamp_(-0.3, 0.3)
            if batch_idx == 1:
                self.best = copy.deepcopy(module.state_dict())

        def on_train_end(self, trainer, module):
            module.load_state_dict(self.best)

    def run(ranks, **flags):
        def work(folder):
            module = seeded(Saved)
            make_trainer(ranks, folder, {"micro_batches": 1}, callbacks=[Hooks()], **flags).fit(
                module, loader(labelled())
            )
            return module.state_dict()

        return launch(ranks, work)

    assert_alike(run(2), run(1, strategy="auto") * 2)
