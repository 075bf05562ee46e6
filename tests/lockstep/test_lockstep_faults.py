"""A rank that raises or dies in lockstep ends every rank, and each says why."""

import itertools
import re
import signal

import pytest
import torch
from torch import nn

from distributed.test_faults import strike
from jobs import Job, struck_jobs
from training import WIDTH, Stack, labelled, loader, make_trainer, seeded

STAGES, REPLICAS = 2, 2
CASES = list(itertools.product(("kill", "raise"), (0, 3), ("forward", "backward", "update", "hook")))


def start(folder, fault, victim, place):
    def work(rank):
        def visit(here):
            if here == place and rank == victim and trainer.global_step >= 1:
                strike(fault, folder)

        class Block(nn.Linear):
            def forward(self, hidden):
                result = super().forward(hidden)
                visit("forward" if result.requires_grad else "hook")
                if result.requires_grad:
                    result.register_hook(lambda gradient: visit("backward"))
                return result

        class Model(Stack):
            automatic_optimization = False

            def training_step(self, batch, batch_idx):
                self.manual_backward(super().training_step(batch, batch_idx))
                visit("update")
                self.optimizers().step()

            def generate(self):
                return self(labelled()[0][0])

            def on_train_batch_end(self, *arguments):
                with torch.no_grad():
                    self.generate()

        trainer = make_trainer(STAGES * REPLICAS, folder, {"stages": STAGES, "timeout": 600})
        trainer.fit(seeded(lambda: Model(3, lambda: Block(WIDTH, WIDTH))), loader(labelled(8)))

    return Job(STAGES * REPLICAS, folder, work)


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    yield from struck_jobs(request, tmp_path_factory, test_a_fault_ends_every_rank, ("fault", "victim", "place"), start)


@pytest.mark.parametrize(("fault", "victim", "place"), CASES)
def test_a_fault_ends_every_rank(jobs, fault, victim, place):
    job = jobs[fault, victim, place]
    codes = [-signal.SIGKILL if (fault, rank) == ("kill", victim) else 1 for rank in range(STAGES * REPLICAS)]
    assert job.finish() == codes, job.errors
    assert job.ended_at - (job.folder / "struck").stat().st_mtime < 15
    for rank, text in enumerate(job.errors):
        if fault == "raise":
            assert "ZeroDivisionError: planted" in text
        elif rank != victim:
            assert re.search(rf"Rank {victim} \(stage \d of replica \d\) did not answer", text)
