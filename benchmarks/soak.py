"""Whether memory and step time stay flat over a long run in which every batch has another shape.

    python benchmarks/soak.py [--quick]

A tiny model trains on 2 stages, with dropout, logging, a metric, clipping and a validation in each tenth of the
run. The numbers of samples and of tokens are drawn anew for each batch. The exit status is 1 if, from the second
tenth to the last, a rank's memory, objects or processor time for a step have grown by more than the limits below.
"""

import argparse
import gc
import itertools
import os
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from torch import nn

from harness import on_ranks, quiet_trainer

VOCABULARY, WIDTH, PARTS = 64, 32, 10
MOST_MIB, MOST_OBJECTS, MOST_SLOWDOWN = 4, 2000, 1.2


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1)) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.length = torchmetrics.MeanMetric()

    def training_step(self, tokens, batch_idx):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        loss = F.cross_entropy(self.head(hidden).flatten(0, 1), tokens.flatten())
        self.log("size", hidden.detach().abs().mean(), on_epoch=True)
        return {"loss": loss, "loss_weight": tokens.numel()}

    def validation_step(self, tokens, batch_idx):
        self.length.update(tokens.shape[1])
        self.log("length", self.length)
        return self.training_step(tokens, batch_idx)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)


def batches():
    generator = torch.Generator().manual_seed(0)
    while True:
        samples, length = (int(torch.randint(1, most + 1, (), generator=generator)) for most in (6, 48))
        yield torch.randint(VOCABULARY, (samples, length), generator=generator)


class Row(NamedTuple):
    """Of one rank and one tenth of the run."""

    step: float  # the median, in milliseconds
    work: float  # the step's processor time, in controls
    mib: float
    objects: int


class Gauges(L.Callback):
    def __init__(self, every):
        self.every, self.steps, self.rows = every, [], []
        self.clock, self.processor = time.perf_counter(), time.process_time()

    def on_train_batch_end(self, trainer, *_):
        self.steps.append((time.perf_counter() - self.clock, time.process_time() - self.processor, control()))
        if trainer.global_step % self.every == 0:
            step, processor, unit = map(statistics.median, zip(*self.steps, strict=True))
            self.steps = []
            gc.collect()
            size = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            self.rows.append(Row(1000 * step, processor / unit, size / 2**20, len(gc.get_objects())))
        self.clock, self.processor = time.perf_counter(), time.process_time()


def control():
    """The processor time of some fixed work, which tells a slower machine from a slower step."""
    start, weight = time.thread_time(), torch.eye(WIDTH, requires_grad=True)
    (weight @ weight).tanh().sum().backward()
    return time.thread_time() - start


def run_rank(quick):
    steps = 200 if quick else 5000
    L.seed_everything(0, verbose=False)
    gauges = Gauges(steps // PARTS)
    flags = {"max_steps": steps, "val_check_interval": steps // PARTS, "gradient_clip_val": 1.0}
    trainer = quiet_trainer({"micro_batches": 2}, callbacks=[gauges], **flags)
    trainer.fit(Model(), batches(), torch.utils.data.DataLoader(list(itertools.islice(batches(), 4)), batch_size=None))
    by_rank = [None, None]
    dist.all_gather_object(by_rank, gauges.rows)
    if not trainer.is_global_zero:
        return
    print("| Steps | Step, ms | Processor time, controls | Memory, MiB | Objects |\n|---|---|---|---|---|")
    for part, rows in enumerate(zip(*by_rank, strict=True), 1):
        both = (
            " / ".join(form.format(row) for row in rows) for form in ("{0.work:.1f}", "{0.mib:.1f}", "{0.objects:,}")
        )
        print(f"| {part * gauges.every:,} | {rows[0].step:.1f} | {' | '.join(both)} |")
    is_flat = all(
        last.work <= early.work * MOST_SLOWDOWN
        and last.mib <= early.mib + MOST_MIB
        and last.objects <= early.objects + MOST_OBJECTS
        for _, early, *_, last in by_rank
    )
    if not quick:
        print("Flat." if is_flat else "Not flat.")
        if not is_flat:
            sys.exit(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="200 steps in place of 5,000: too few for a verdict")
    # Spawned, since a forked rank's memory would seem to grow as it copies what it has inherited.
    on_ranks(2, run_rank, parser.parse_args().quick, start_method="spawn")


if __name__ == "__main__":
    main()
