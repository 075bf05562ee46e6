"""Both kinds of checkpoint: on other layouts, in plain Lightning, damaged, and broken off."""

import os
import resource
import signal

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from large import Deep, WithAdam, small_pages
from launching import launch
from lightning_pp import AlignedDataModule
from lightning_pp.checkpoint import files
from lightning_pp.errors import PipelineError
from programs import ROOT, run_forked
from toy import Layout, on_ranks
from training import Stack, labelled, loader, make_trainer, seeded

KINDS = ["full", "sharded"]
SAMPLES = TensorDataset(*labelled(1, 40)[0])


def train(layout, steps, resume=None, large=False, seed=0, save=None, **options):
    """Two epochs have ten steps. Return the weights."""
    L.seed_everything(seed, verbose=False)
    module = WithAdam(at_once=not large, dropout=0.1)
    saving = [ModelCheckpoint(layout.folder, "{step}", every_n_train_steps=save, save_top_k=-1)] if save else []
    flags = {"max_steps": steps, "max_epochs": None, "limit_val_batches": 0, "gradient_clip_val": 1.0}
    flags.update(callbacks=saving, enable_checkpointing=bool(save))
    trainer, _ = layout.trainer(module, flags, micro_batches=None, bitwise=True, **options)
    with small_pages() if large else torch.enable_grad():
        trainer.fit(
            module, AlignedDataModule(SAMPLES, global_batch_size=8, micro_batch_size=2, seed=3), ckpt_path=resume
        )
    return module.state_dict()


@pytest.mark.slow
@on_ranks((4, 1))
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("large", [False, True])
def test_a_run_stopped_mid_epoch_goes_on_with_the_same_bits_on_another_layout(layout, kind, large):
    unbroken = train(layout, 10, large=large, save=3, state_dict_type=kind)
    path = layout.folder / "step=3.ckpt"
    assert path.is_dir() == (kind == "sharded")
    for stages, replicas in ((2, 2), (1, 4)):
        resumed = train(Layout(stages, replicas, layout.folder), 10, path, large, seed=1)
        assert_close(resumed, unbroken, rtol=0, atol=0)


def plain(resume=None, epochs=2):
    def work(folder):
        module = seeded(WithAdam)
        trainer = make_trainer(1, folder, strategy="auto", max_epochs=epochs, limit_val_batches=0)
        trainer.fit(module, loader(labelled()), ckpt_path=resume)
        return module.state_dict()

    return launch(1, work)[0]


@pytest.mark.slow
def test_a_sharded_checkpoint_merges_into_the_one_file_and_plain_lightning_goes_on_from_it(tmp_path):
    def work(folder):
        for kind in KINDS:
            run = Layout(4, 1, folder).fit(WithAdam, labelled(), state_dict_type=kind, reassemble=False)
            run.trainer.save_checkpoint(tmp_path / kind)

    launch(4, work)
    assert len([path for path in (tmp_path / "sharded").glob("*.distcp") if path.stat().st_size]) == 4
    assert torch.load(tmp_path / "sharded" / "meta.pt", weights_only=True)["lightning_pp"]["version"] == 1
    run_forked(tmp_path, ROOT / "lightning_pp" / "merge.py", "sharded", "merged")
    merged, full = (torch.load(tmp_path / name, weights_only=True) for name in ("merged", "full"))
    assert merged.keys() == full.keys()
    assert list(merged["state_dict"]) == list(full["state_dict"])
    assert_close(merged["state_dict"], full["state_dict"], rtol=0, atol=0)
    assert_close(merged["optimizer_states"][0]["state"], full["optimizer_states"][0]["state"], rtol=0, atol=0)
    assert_close(plain(tmp_path / "merged"), plain(), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@on_ranks((2, 1))
def test_a_shuffling_loader_goes_on_with_the_next_epochs_order(layout):
    def run(epochs, resume=None):
        module = seeded(lambda: WithAdam(dropout=0.1))
        trainer, _ = layout.trainer(module, {"max_epochs": epochs, "limit_val_batches": 0})
        trainer.fit(module, DataLoader(SAMPLES, 8, shuffle=True), ckpt_path=resume)
        trainer.save_checkpoint(layout.folder / f"{epochs}.ckpt")
        return module.state_dict()

    run(1)
    assert_close(run(2, layout.folder / "1.ckpt"), run(2), rtol=0, atol=0)


@on_ranks((2, 1))
def test_a_running_average_is_saved_in_shards_and_resumed(layout):
    def run(epochs, resume=None):
        flags = {"max_epochs": epochs, "callbacks": [WeightAveraging(), ModelCheckpoint(layout.folder, "{epoch}")]}
        return layout.fit(
            Stack, labelled(), flags={**flags, "enable_checkpointing": True}, resume=resume, state_dict_type="sharded"
        )

    run(1)
    assert_close(run(2, layout.folder / "epoch=0.ckpt").module.state_dict(), run(2).module.state_dict())


@pytest.mark.slow
@on_ranks((2, 1))
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_was_left_spread_out_takes_a_checkpoints_weights(layout, kind):
    first = layout.fit(Deep, labelled(1), state_dict_type=kind)
    first.trainer.save_checkpoint(path := layout.folder / "first.ckpt")
    second = layout.fit(Deep, labelled(3), labelled(1), reassemble=False)
    (result,) = second.trainer.validate(second.module, loader(labelled(1)), ckpt_path=path, verbose=False)
    assert result["loss"] == pytest.approx(first.module.training_step(labelled(1)[0], 0).item(), rel=1e-5)


@on_ranks((2, 1))
@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_or_foreign_checkpoint_is_a_clear_error_on_every_rank(layout, kind):
    trainer = layout.fit(WithAdam, labelled(1), state_dict_type=kind).trainer
    trainer.save_checkpoint(path := layout.folder / "saved.ckpt")
    with pytest.raises(RuntimeError, match=r"Missing key.*blocks.0.0.weight"):
        layout.fit(Stack, labelled(1), resume=path)
    if trainer.is_global_zero:
        victim = max(path.glob("*.distcp")) if path.is_dir() else path
        os.truncate(victim, victim.stat().st_size // 2)
    with pytest.raises(PipelineError, match=r"saved.ckpt is cut short or damaged"):
        layout.fit(WithAdam, labelled(1), resume=path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", ["full disk", "kill"])
def test_a_save_that_breaks_off_leaves_the_previous_checkpoint_whole(kind, fault, tmp_path):
    path = tmp_path / "last.ckpt"

    def work(folder):
        layout = Layout(2, 1, folder)
        layout.fit(WithAdam, labelled(1), state_dict_type=kind).trainer.save_checkpoint(path)
        trainer = layout.fit(WithAdam, labelled(2), state_dict_type=kind).trainer
        (tmp_path / "about to save").touch()
        # The kernel refuses the write that passes this size, and kills the process unless it ignores the signal.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fault == "kill" else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))
        trainer.save_checkpoint(path)

    with pytest.raises(AssertionError, match=None if fault == "kill" else "File too large"):
        launch(2, work)
    assert (tmp_path / "about to save").exists()
    checkpoint = files.materialized(files.read(path, weights_only=True))
    assert checkpoint["global_step"] == 1
    assert all(state["step"] == 1 for state in checkpoint["optimizer_states"][0]["state"].values())


def test_a_checkpoint_that_a_kill_left_set_aside_is_found(tmp_path):
    torch.save({"global_step": 7}, tmp_path / ".last.ckpt.previous")
    assert files.read(tmp_path / "last.ckpt", weights_only=True) == {"global_step": 7}


@on_ranks((2, 1))
def test_resuming_from_the_last_finds_a_checkpoint_that_was_set_aside(layout):
    def fit(resume):
        saver = ModelCheckpoint(layout.folder, save_top_k=0, save_last=True)
        flags = {"callbacks": [saver], "enable_checkpointing": True, "max_epochs": 2 if resume else 1}
        return layout.fit(WithAdam, labelled(2), flags=flags, resume=resume, state_dict_type="sharded").trainer

    if (first := fit(None)).is_global_zero:
        (layout.folder / "last.ckpt").rename(layout.folder / ".last.ckpt.previous")
    first.strategy.barrier()
    assert fit("last").ckpt_path == str(layout.folder / "last.ckpt")


@pytest.mark.parametrize("target", ["best.ckpt", "deleted.ckpt"])
def test_a_folder_replaces_a_link_and_leaves_its_target(tmp_path, target):
    (tmp_path / "best.ckpt").mkdir()
    (tmp_path / "best.ckpt/meta.pt").write_text("best")
    (tmp_path / "last.ckpt").symlink_to(target)
    with files.replacing(tmp_path / "last.ckpt") as partial:
        partial.mkdir()
        (partial / "meta.pt").write_text("last")
    assert {path.name: (path / "meta.pt").read_text() for path in tmp_path.iterdir()} == {
        "best.ckpt": "best",
        "last.ckpt": "last",
    }


@on_ranks((2, 1))
def test_a_shard_with_damaged_contents_is_named(layout):
    trainer = layout.fit(WithAdam, labelled(1), state_dict_type="sharded").trainer
    trainer.save_checkpoint(path := layout.folder / "saved.ckpt")
    if trainer.is_global_zero:
        victim = max(path.glob("*.distcp"))
        victim.write_bytes(bytes(victim.stat().st_size))
        with pytest.raises(PipelineError, match=r"saved.ckpt is cut short or damaged"):
            files.materialized(files.read(path, weights_only=True))


def test_a_folder_that_is_no_checkpoint_is_never_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("keep")
    with pytest.raises(IsADirectoryError), files.replacing(tmp_path):
        pass
    assert (tmp_path / "notes.txt").read_text() == "keep"
