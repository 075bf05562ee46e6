"""The manual's code runs, its links lead somewhere, and it lists every option."""

import inspect
import os
import re

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from batchnorm.test_batchnorm_pipeline import Normed
from lightning_pp import PPAlignStrategy
from programs import ROOT, run_fresh
from toy import on_ranks
from training import labelled, make_trainer

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.name} {number}": block
    for page in PAGES
    for number, block in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}
# A whole program imports Lightning itself.
FRAGMENTS = [name for name, block in BLOCKS.items() if "import lightning as L" not in block]


@pytest.mark.slow
def test_the_readmes_example_trains(tmp_path):
    (tmp_path / "example.py").write_text(BLOCKS["README.md 0"])
    assert "predicted idle time" in run_fresh(tmp_path, "example.py")
    assert torch.load(next(tmp_path.rglob("*.ckpt")))["global_step"] == 32


@pytest.mark.slow
def test_the_example_of_verify_runs(tmp_path):
    (tmp_path / "example.py").write_text(BLOCKS["verify.md 0"])
    assert "rung" in run_fresh(tmp_path, "example.py").lower()


@on_ranks((4, 1))
@pytest.mark.parametrize("name", FRAGMENTS)
def test_a_fragment_runs(layout, name):
    def trainer(devices=4, **flags):
        trainers.append(make_trainer(devices, layout.folder, limit_val_batches=0, **flags))
        return trainers[-1]

    batch, trainers = labelled(1, 256)[0], []
    samples = TensorDataset(*batch)
    names = {"Trainer": trainer, "PPAlignStrategy": PPAlignStrategy, "seed_everything": L.seed_everything}
    names.update(torch=torch, GPT=Normed, model=Normed(), module=Normed(), batch=batch)
    names.update(train_set=samples, val_set=samples, train_loader=DataLoader(samples, 64))
    names.update(DistributedDataParallel=torch.nn.parallel.DistributedDataParallel)
    layout.folder.mkdir(exist_ok=True)
    os.chdir(layout.folder)
    exec(BLOCKS[name], names)
    assert sum(trainer.global_step > 0 for trainer in trainers) == BLOCKS[name].count(".fit(")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_option_is_in_the_table():
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", (ROOT / "docs" / "options.md").read_text(), re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == set(inspect.signature(PPAlignStrategy).parameters)
