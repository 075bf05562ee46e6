"""Whatever befalls a rank, every rank ends, and says why."""

import itertools
import os
import re
import shutil
import signal
import time
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch import nn

from jobs import Job, struck_jobs
from toy import SAMPLES, Toy
from training import WIDTH, Stack, labelled, loader, make_trainer, one_process, seeded

STAGES, TIMEOUT = 3, 6
PLACES = "forward", "backward", "optimizer", "data", "saving"
CASES = list(itertools.product(("stall", "kill", "raise"), range(STAGES), PLACES))


def strike(fault, folder):
    (folder / "struck").touch()
    if fault == "raise":
        raise ZeroDivisionError("planted")
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)


def start(folder, fault, stage, place, callbacks=()):
    """The fault strikes in the second step."""

    def work(rank):
        def visit(here, due=True):
            if due and here == place and rank == STAGES - 1 - stage and trainer.global_step >= 1:
                strike(fault, folder)

        class Block(nn.Linear):
            def forward(self, hidden):
                result = super().forward(hidden)
                visit("forward")
                result.register_hook(lambda gradient: visit("backward"))
                return result

        class Optimizer(torch.optim.SGD):
            def step(self, closure=None):
                closure()
                visit("optimizer")
                super().step()

        class Model(Stack):
            def configure_optimizers(self):
                return Optimizer(self.parameters(), lr=0.05, momentum=0.9)

            def on_save_checkpoint(self, checkpoint):
                visit("saving", trainer.global_step == 2)

        def batches():
            for batch in labelled(5):
                visit("data")
                yield batch

        keeper = ModelCheckpoint(folder, "kept", every_n_train_steps=1, enable_version_counter=False)
        options = {"cuts": ["blocks.1", "blocks.2"], "micro_batches": 2, "schedule": "1f1b"}
        options["timeout"] = TIMEOUT if fault == "stall" else 600
        trainer = make_trainer(STAGES, folder, options, callbacks=[keeper, *callbacks], enable_checkpointing=True)
        trainer.fit(seeded(lambda: Model(3, lambda: Block(WIDTH, WIDTH))), batches())

    return Job(STAGES, folder, work)


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    yield from struck_jobs(request, tmp_path_factory, test_a_fault_ends_every_rank, ("fault", "stage", "place"), start)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "stage", "place"), CASES)
def test_a_fault_ends_every_rank(jobs, fault, stage, place):
    job, rank = jobs[fault, stage, place], STAGES - 1 - stage
    assert job.finish() == [-signal.SIGKILL if (fault, r) == ("kill", rank) else 1 for r in range(STAGES)], job.errors
    took = job.ended_at - (job.folder / "struck").stat().st_mtime
    assert TIMEOUT - 1 < took < TIMEOUT + 15 if fault == "stall" else took < 15
    for other, text in enumerate(job.errors):
        if fault == "raise":
            assert re.search(r"in strike\n.*ZeroDivisionError: planted", text, re.DOTALL)
            assert re.search(rf"(This happened on rank {rank}|Rank {rank} \(stage {stage}\) failed)", text)
            if place == "forward":  # a micro-batch that raises is tried as a whole batch
                assert f"stage {stage}, in `training_step`" in text
            elif place == "backward":
                assert f"stage {stage}, in the backward of chunk {stage}, micro-batch 0" in text
        elif fault == "stall":
            assert f"longer than the timeout of {TIMEOUT} seconds" in text
            assert re.search(rf"Rank {rank} \(stage {stage}\) was busy at \S+test_faults.py:\d+ in `strike`", text)
            assert (
                len(re.findall(r"Rank \d \(stage \d\) waited for (stage|every rank|rank \d|another|the other)", text))
                == 2
            )
        elif other != rank:
            assert f"Rank {rank} (stage {stage}) did not answer" in text
    if (fault, stage, place) == ("stall", 1, "forward"):
        assert "Rank 0 (stage 2) waited for stage 1 to send the activations of micro-batch 0" in job.errors[0]
        assert "`strike`, in the forward of chunk 1, micro-batch 0" in job.errors[0]
    kept = torch.load(job.folder / "kept.ckpt")
    expected = one_process(lambda: Stack(3, lambda: nn.Linear(WIDTH, WIDTH)), labelled(5)[: kept["global_step"]])
    torch.testing.assert_close(dict(kept["state_dict"]), dict(expected.weights))


@pytest.mark.parametrize(("place", "is_saved"), [("forward", True), ("optimizer", False)])
def test_a_checkpoint_on_exception_is_whole_or_absent(tmp_path, place, is_saved):
    job = start(tmp_path, "raise", 2, place, [OnExceptionCheckpoint(tmp_path)])
    assert job.finish() == [1] * STAGES
    assert "ZeroDivisionError: planted" in job.errors[0].splitlines()[-2]
    assert (tmp_path / "on_exception.ckpt").exists() == is_saved


def toy_job(folder, callbacks, after=lambda: None, **options):
    def work(rank):
        own = {"backward_loss": "square", "micro_batches": 2}
        trainer = make_trainer(2, folder, own, callbacks=callbacks, enable_checkpointing=True, limit_val_batches=0)
        try:
            trainer.fit(Toy(learning_rate=2.0**-8), loader([SAMPLES] * 6))
        finally:
            after()

    return Job(2, folder, work, **options)


def toy_weight(steps):
    weight = 1.0
    for _ in range(steps):
        weight -= 51 * weight**7 * 2.0**-8
    return weight


def assert_saved_after(steps, path):
    checkpoint = torch.load(path)
    assert checkpoint["global_step"] == steps
    assert [weight.item() for weight in checkpoint["state_dict"].values()] == pytest.approx([toy_weight(steps)] * 4)


class Signalled(L.Callback):
    """The signal comes in the middle of the second batch's schedule."""

    def __init__(self, number, ranks, times=1):
        self.number, self.ranks, self.times = number, ranks, times

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        def send(*_):
            while self.times:
                self.times -= 1
                signal.raise_signal(self.number)

        if batch_idx == 1 and trainer.global_rank in self.ranks:
            for parameter in module.parameters():
                parameter.register_post_accumulate_grad_hook(send)


@pytest.mark.parametrize("ranks", [(0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 1), (signal.SIGTERM, 0)])  # Lightning's exit codes
def test_a_signal_stops_every_rank_after_the_batch(tmp_path, number, code, ranks):
    job = toy_job(tmp_path, [Signalled(number, ranks), OnExceptionCheckpoint(tmp_path)])
    assert job.finish() == [code] * 2, job.errors
    assert_saved_after(2, tmp_path / "on_exception.ckpt")


@pytest.mark.slow
def test_a_second_ctrl_c_stops_at_once(tmp_path):
    job = toy_job(tmp_path, [Signalled(signal.SIGINT, (1,), times=2), OnExceptionCheckpoint(tmp_path)])
    assert job.finish(30) == [1, 1]
    assert not (tmp_path / "on_exception.ckpt").exists()


def test_slurm_requeues_after_the_batch(tmp_path):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/requeued\n')
    (tmp_path / "scontrol").chmod(0o755)

    def variables(rank, ranks):
        slurm = {"NTASKS": ranks, "NTASKS_PER_NODE": ranks, "PROCID": rank, "LOCALID": rank, "NODEID": 0, "JOB_ID": 17}
        slurm |= {"JOB_NAME": "training", "NODELIST": "127.0.0.1"}
        return {"PATH": f"{tmp_path}:{os.environ['PATH']}", **{f"SLURM_{name}": v for name, v in slurm.items()}}

    job = toy_job(tmp_path, [Signalled(signal.SIGUSR1, (1,))], variables=variables)
    assert job.finish() == [0, 0], job.errors
    assert (tmp_path / "requeued").read_text() == "requeue 17\n"
    assert_saved_after(2, tmp_path / "hpc_ckpt_1.ckpt")


def test_a_rank_that_is_killed_as_it_writes_leaves_the_older_checkpoint(tmp_path):
    def half_a_copy(source, target):
        """What moving a file to another file system comes to, if the process is killed meanwhile."""
        Path(target).write_bytes(Path(source).read_bytes()[:100])
        os.kill(os.getpid(), signal.SIGKILL)

    class Dies(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 2:
                shutil.move = half_a_copy

    keeper = ModelCheckpoint(tmp_path, "kept", every_n_train_steps=1, enable_version_counter=False)
    assert toy_job(tmp_path, [Dies(), keeper]).finish() == [-signal.SIGKILL, 1]
    assert_saved_after(2, tmp_path / "kept.ckpt")


@pytest.mark.slow
def test_the_others_do_not_wait_for_a_failed_rank_to_exit(tmp_path):
    class Fails(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            assert trainer.global_rank == 0, "planted"

    def linger():
        (tmp_path / f"left-{os.environ['RANK']}").touch()
        while not (tmp_path / "left-0").exists():
            time.sleep(0.01)

    job = toy_job(tmp_path, [Fails()], linger)
    assert job.finish(30) == [1, 1]
    assert re.search(r"Rank 1 \(stage 0\) failed:.*AssertionError: planted", job.errors[0], re.DOTALL)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_stop_on_one_rank_alone_is_an_error_and_no_hang(tmp_path, rank):
    class Stops(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_rank == rank

    job = toy_job(tmp_path, [Stops(), ModelCheckpoint(save_top_k=0)])
    assert job.finish(30) == [1, 1]
    assert all(f"rank {rank} has finished" in text and "must do so on every rank" in text for text in job.errors)
