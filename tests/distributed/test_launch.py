"""Every way to start the ranks, and LightningCLI, in processes of their own."""

import os
import signal
import time

import pytest
import torch
import yaml
from torch.utils.data import DataLoader

from jobs import Job
from launching import DEADLINE, free_port
from lightning_pp import PPAlignStrategy
from lightning_pp._compat import lightning_internals
from lightning_pp.errors import PipelineError
from programs import ROOT, run_forked, run_fresh, started
from toy import SAMPLES, Toy
from training import make_trainer

CLI = ROOT / "examples" / "cli.py", "fit", "--trainer.enable_progress_bar=false"
CONFIG = f"--config={ROOT / 'examples' / 'cli.yaml'}"


@pytest.mark.slow
@pytest.mark.parametrize(("start_method", "devices"), [("spawn", 2), ("fork", 2), ("popen", 1)])
def test_the_parent_gets_the_trained_weights_and_the_metrics(tmp_path, start_method, devices):
    def train(rank):
        options = {"start_method": start_method, "backward_loss": "square", "timeout": 90}
        trainer, module = make_trainer(devices, tmp_path, options, limit_val_batches=0), Toy()
        with lightning_internals.forking_without_cuda():  # this process is a fork itself
            trainer.fit(module, DataLoader([SAMPLES], batch_size=None))
        torch.save((module.weights, trainer.callback_metrics), tmp_path / "result")

    job = Job(1, tmp_path, train, lambda rank, ranks: {})
    assert job.finish(DEADLINE) == [0], job.errors
    weights, metrics = torch.load(tmp_path / "result")
    assert weights == pytest.approx([1 - 0.01 * 51] * 4)
    assert metrics["train_square"].item() == pytest.approx(25.5)


def test_a_notebook_is_told_to_fork(tmp_path, monkeypatch):
    monkeypatch.setattr(lightning_internals, "IS_INTERACTIVE", True)
    with pytest.raises(PipelineError, match=r"in a notebook. Use `PPAlignStrategy\(start_method='fork'\)`"):
        make_trainer(2, tmp_path, strategy=PPAlignStrategy())


@pytest.mark.slow
def test_the_cli_example_trains_and_its_saved_config_runs_again_under_torchrun(tmp_path):
    def weights(version):
        (path,) = (tmp_path / "lightning_logs" / f"version_{version}" / "checkpoints").iterdir()
        return torch.load(path)["state_dict"]

    short = "--trainer.max_epochs=1"
    printed = run_forked(tmp_path, *CLI, CONFIG, short, "--print_config")
    run_forked(tmp_path, *CLI, CONFIG, short, ranks=2)
    saved = tmp_path / "lightning_logs" / "version_0" / "config.yaml"
    assert yaml.safe_load(printed) == yaml.safe_load(saved.read_text())
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    run_fresh(tmp_path, *torchrun, f"--master-port={free_port()}", *CLI, f"--config={saved}")
    torch.testing.assert_close(weights(1), weights(0))


@pytest.mark.slow
def test_ctrl_c_in_a_terminal_leaves_no_process_and_a_whole_checkpoint(tmp_path):
    endless = "--trainer.strategy=pp_align", "--trainer.max_epochs=-1", "--data.num_workers=1"
    saving = "--trainer.callbacks+=OnExceptionCheckpoint", f"--trainer.callbacks.dirpath={tmp_path}"
    saving += ("--trainer.callbacks+=ModelCheckpoint",)
    with started(tmp_path, *CLI, CONFIG, *endless, *saving) as process:
        deadline = time.monotonic() + 60
        while not list(tmp_path.glob("lightning_logs/*/checkpoints/*.ckpt")):
            assert process.poll() is None, process.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate(timeout=15)  # every rank and worker holds the pipes open
    assert (process.returncode, "Traceback" in errors) == (1, False), errors
    assert (tmp_path / "on_exception.ckpt").exists(), errors
    for path in tmp_path.rglob("*.ckpt"):
        assert all(weight.isfinite().all() for weight in torch.load(path)["state_dict"].values())
