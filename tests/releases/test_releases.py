"""What was written against a release, or saved by one, keeps working.

A folder named by a version holds what that release wrote. In `tests`, `python -m releases.test_releases VERSION` adds
the next one.
"""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import lightning_pp
from launching import launch
from lightning_pp import AlignedDataModule, OrderedSyncBatchNorm, PPAlignStrategy
from lightning_pp._compat.patching import switched
from programs import ROOT, run_forked
from toy import on_ranks
from training import DoubledNorm, make_trainer

FOLDER = Path(__file__).parent
KINDS = ["full", "sharded"]
SAMPLES = torch.arange(40.0 * 4).view(40, 4).sin()
BATCH, SAVED_AT, STEPS, SEED = 8, 3, 7, 11
each_release = pytest.mark.parametrize("release", sorted(FOLDER.glob("[0-9]*")), ids=lambda path: path.name)
with_pickle_and_config = pytest.mark.parametrize(
    "release", sorted(path.parent for path in FOLDER.glob("*/config.yaml")), ids=lambda path: path.name
)


class Net(L.LightningModule):
    """Its weights come from no generator, so they are the same with every torch."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
        for number, parameter in enumerate(self.parameters()):
            parameter.data = (torch.arange(parameter.numel()) ** 2 + number).cos().view_as(parameter) / 2

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def plain(steps):
    module = Net()
    optimizer = module.configure_optimizers()
    for batch in (SAMPLES.split(BATCH) * 2)[:steps]:
        optimizer.zero_grad()
        module.training_step([batch], 0).backward()
        optimizer.step()
    return module.state_dict()


def data():
    return AlignedDataModule(TensorDataset(SAMPLES), global_batch_size=BATCH, micro_batch_size=2, shuffle=False)


def signatures():
    """Each public callable's parameters: name, kind and default."""
    public = {name: getattr(lightning_pp, name) for name in lightning_pp.__all__}
    public |= {"convert": OrderedSyncBatchNorm.convert, "gradient_norm": PPAlignStrategy.gradient_norm}
    public |= {"save_pretrained": PPAlignStrategy.save_pretrained}
    return {
        name: [f"{p.name} {p.kind.name} {p.default!r}" for p in inspect.signature(function).parameters.values()]
        for name, function in public.items()
    }


@each_release
def test_every_released_parameter_keeps_its_place_and_default(release):
    current = signatures()
    for name, released in json.loads((release / "signatures.json").read_text()).items():
        positional = [parameter for parameter in released if "POSITIONAL" in parameter]
        assert current[name][: len(positional)] == positional
        required = {" ".join([*entry.split()[:2], str(inspect.Parameter.empty)]) for entry in current[name]}
        assert set(released) <= set(current[name]) | required  # a parameter that was required may get a default
        assert not [new for new in set(current[name]) - set(released) if "_empty" in new], "a new one needs a default"


@on_ranks((2, 1), (1, 2))
@each_release
@pytest.mark.parametrize("kind", KINDS)
def test_a_released_checkpoint_resumes_in_the_middle_of_its_epoch(layout, release, kind):
    flags = {"max_steps": STEPS, "max_epochs": None}
    trainer, record = layout.trainer(module := Net(), flags, micro_batches=None)
    trainer.fit(module, data(), ckpt_path=release / kind)
    trainer.save_checkpoint(layout.folder / "again")
    assert len(record.training) == STEPS - SAVED_AT
    assert_close(module.state_dict(), plain(STEPS))
    assert torch.load(layout.folder / "again")["lightning_pp"]["seed"] == SEED


@each_release
def test_a_released_folder_merges(release, tmp_path):
    run_forked(tmp_path, ROOT / "lightning_pp" / "merge.py", release / "sharded", "merged")
    assert_close(torch.load(tmp_path / "merged")["state_dict"], plain(SAVED_AT))


@with_pickle_and_config
def test_a_converted_model_that_was_pickled_whole_loads(release):
    model, inputs = torch.load(release / "converted.pt", weights_only=False), SAMPLES[:, :2]
    assert all(isinstance(layer, OrderedSyncBatchNorm) for layer in model)
    assert_close(model(inputs), normed()(inputs))


@with_pickle_and_config
def test_a_config_that_the_cli_saved_trains(release, tmp_path):
    flags = "--trainer.max_steps=2", "--trainer.limit_val_batches=0", "--trainer.devices=1"
    arguments = "fit", f"--config={release / 'config.yaml'}", *flags, "--trainer.strategy.init_args.stages=1"
    run_forked(tmp_path, ROOT / "examples" / "cli.py", *arguments)
    assert torch.load(next(tmp_path.rglob("*.ckpt")))["global_step"] == 2


def normed():
    return nn.Sequential(nn.BatchNorm1d(2), DoubledNorm(2))


def record_release(folder):
    def save(scratch):
        for kind in KINDS:
            L.seed_everything(SEED, verbose=False)
            trainer = make_trainer(2, scratch, {"state_dict_type": kind}, max_steps=SAVED_AT, max_epochs=None)
            trainer.fit(Net(), data())
            trainer.save_checkpoint(kind)

    folder.mkdir(parents=True)
    with switched(os.getcwd, os.chdir, folder):  # a sharded checkpoint notes the path that it was given
        Path("signatures.json").write_text(json.dumps(signatures(), indent=1) + os.linesep)
        launch(2, save)
        torch.save(OrderedSyncBatchNorm.convert(normed()), "converted.pt")
    cli = sys.executable, ROOT / "examples" / "cli.py", "fit", f"--config={ROOT / 'examples' / 'cli.yaml'}"
    (folder / "config.yaml").write_bytes(subprocess.check_output([*cli, "--print_config"]))


if __name__ == "__main__":
    record_release(FOLDER.resolve() / sys.argv[1])
