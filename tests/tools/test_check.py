"""`python -m lightning_pp.check`."""

import os
import sys
import time
from unittest import mock

import pytest
import torch

from jobs import Job, torchrun_variables
from lightning_pp import check
from lightning_pp.schedule.generators import GENERATORS
from lightning_pp.tools import check_cases
from training import ACCELERATOR

CASES = [*GENERATORS, "lockstep", "replicas", "batch norm", "checkpoint"]
ON_GPUS = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(ACCELERATOR == "cpu", reason="needs a GPU")])


def run(folder, *flags, patch=lambda: None, ranks=1, variables=lambda rank, ranks: {}):
    """The exit codes, what rank 0 printed, and all errors."""

    def work(rank):
        sys.argv, sys.stdout = ["check", *flags], (folder / f"stdout-{rank}").open("w")
        patch()
        sys.exit(check._main())

    job = Job(ranks, folder, work, variables)
    return job.finish(280), (folder / "stdout-0").read_text(), "".join(job.errors)


def only(name):
    cases = check_cases.cases
    check.cases = lambda ranks: [case for case in cases(ranks) if case.name == name]


@pytest.mark.parametrize("accelerator", ["cpu", ON_GPUS])
def test_every_case_agrees_on_the_devices_that_it_finds(tmp_path, accelerator):
    def one_gpu():
        torch.cuda.device_count = lambda: 1
        if os.environ.get("TEST_DEVICE") == "emulated":  # there a send of any size waits
            check_cases.SAMPLE_BYTES["cuda"] = 2**12

    codes, output, errors = run(tmp_path, "--accelerator", accelerator, "--timeout", "250", patch=one_gpu)
    assert codes == [0], errors
    assert [line[:16].strip() for line in output.splitlines() if line.endswith("same")] == CASES
    assert "rank 0 and rank 1" in output
    assert ("over nccl" if accelerator == "cuda" else "over gloo") in output


def of_torchrun(rank, size):
    return {**torchrun_variables(rank, size), "TORCHELASTIC_RUN_ID": 1, "GROUP_RANK": 0, "LOCAL_WORLD_SIZE": size}


def of_slurm(rank, size):
    names = {"NTASKS": size, "NTASKS_PER_NODE": size, "NNODES": 1, "NODEID": 0, "PROCID": rank, "LOCALID": rank}
    return {f"SLURM_{name}": value for name, value in names.items()}


@pytest.mark.parametrize("variables", [of_torchrun, of_slurm])
def test_it_joins_the_ranks_of_a_launcher(tmp_path, variables):
    codes, output, errors = run(
        tmp_path, "--accelerator=cpu", patch=lambda: only("batch norm"), ranks=4, variables=variables
    )
    assert codes == [0] * 4, errors
    assert "2 x 2" in output


def test_a_wrong_gradient_is_reported(tmp_path):
    def without_division():
        only("1f1b")
        mock.patch("lightning_pp.runtime.gradients.Gradients.divide").start()

    codes, output, _ = run(tmp_path, "--accelerator=cpu", patch=without_division)
    assert codes == [1]
    assert "DIFFERS" in output


@pytest.mark.slow
def test_a_hang_is_named(tmp_path):
    def stall():
        only("gpipe")
        check_cases._Model.on_train_start = lambda module: time.sleep(100 * module.global_rank)

    codes, _, errors = run(tmp_path, "--accelerator=cpu", "--timeout=10", patch=stall)
    assert codes == [1]
    assert "'gpipe' had not ended after 10 seconds. Rank 0 waited for" in errors
    assert "Rank 1 was busy at" in errors
