"""Time what the whole batch's loss costs: the strategy's defaults against `whole_batch=False` and one process.

Each contender is a Trainer with processes of its own, one thread each. They take turns at a batch, so only one runs at
a time and neighbouring steps compare. The run fails if the defaults' losses are not those of the one process.
"""

import argparse
import math
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import gpt
from harness import QUIET, join, parse_race, quiet_trainer, spread
from rounds import WARM_UP_ROUNDS
from works import STAGES

DEFAULTS, APART, ALONE = "the defaults", "whole_batch=False", "one process"
LOSS_TOLERANCE = 1e-4
PATIENCE = 300  # seconds for a batch


class TokenMean(gpt.GPT):
    """Each row's prompt, of a length of its own, has no labels."""

    @staticmethod
    def make_batches(size, count):
        batches, generator = gpt.make_batches(size, count), torch.Generator().manual_seed(2)
        for _, targets in batches:
            prompts = torch.randint(size.tokens, (len(targets), 1), generator=generator)
            targets.masked_fill_(torch.arange(size.tokens) < prompts, -100)
        return batches


class Contrastive(gpt.GPT):
    """The first half of each text must find its second half among all those of the batch."""

    make_batches = staticmethod(gpt.make_batches)

    def training_step(self, batch, batch_idx):
        first, second = (F.normalize(half.mean(1), dim=1) for half in self(batch[0]).chunk(2, 1))
        return F.cross_entropy(10 * first @ second.T, torch.arange(len(first)))


WORKS = {"token-mean": TokenMean, "contrastive": Contrastive}


class TakesTurns(L.Callback):
    """Report the last batch, and wait to be told to go on."""

    def __init__(self, line):
        self.line, self.loss = line, None

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.line.send((self.loss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
        self.line.recv()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.loss = float(outputs["loss"])


def train(name, work, size, batches, rank, rendezvous, line):
    join(rank, 1 if name == ALONE else STAGES, rendezvous)
    flags = {"max_epochs": 1, "callbacks": [TakesTurns(line)]}
    if name == ALONE:
        trainer = L.Trainer(accelerator="cpu", devices=1, **QUIET, **flags)
    else:
        trainer = quiet_trainer({"whole_batch": name == DEFAULTS}, **flags)
    torch.manual_seed(0)
    trainer.fit(work(size), DataLoader(batches, batch_size=None))


class Contender:
    def __init__(self, name, work, size, batches, folder):
        self.seconds, self.losses, self.peak, self.lines, self.processes = [], [], 0, [], []
        rendezvous = Path(tempfile.mkdtemp(dir=folder), "rendezvous")
        for rank in range(1 if name == ALONE else STAGES):
            line, other_end = multiprocessing.Pipe()
            arguments = name, work, size, batches, rank, rendezvous, other_end
            self.processes.append(multiprocessing.get_context("fork").Process(target=train, args=arguments))
            self.processes[-1].start()
            self.lines.append(line)
            other_end.close()

    def wait(self):
        if not all(line.poll(PATIENCE) for line in self.lines):
            raise RuntimeError(f"A batch took more than {PATIENCE} seconds")
        losses, peaks = zip(*(line.recv() for line in self.lines), strict=True)
        self.peak = max(peaks)
        return losses[0]

    def step(self):
        start = time.perf_counter()
        for line in self.lines:
            line.send(None)
        self.losses.append(self.wait())
        self.seconds.append(time.perf_counter() - start)


def race(work, arguments):
    size = gpt.Size(width=32, tokens=16) if arguments.quick else gpt.Size()
    batches = work.make_batches(size, WARM_UP_ROUNDS + arguments.rounds + 1)
    with tempfile.TemporaryDirectory() as folder:
        contenders = {name: Contender(name, work, size, batches, folder) for name in (DEFAULTS, APART, ALONE)}
        try:
            order, deadline = list(contenders.values()), time.perf_counter() + arguments.seconds
            for contender in order:
                contender.wait()
            for index in range(WARM_UP_ROUNDS + arguments.rounds):
                for contender in order if index % 2 else reversed(order):
                    contender.step()
                if index >= WARM_UP_ROUNDS and time.perf_counter() > deadline:
                    break
        finally:
            for process in (process for contender in contenders.values() for process in contender.processes):
                process.kill()
                process.join()
    for step, pair in enumerate(zip(contenders[DEFAULTS].losses[:8], contenders[ALONE].losses, strict=False)):
        if not math.isclose(*pair, rel_tol=LOSS_TOLERANCE):
            raise RuntimeError(f"In step {step} the loss is {pair[0]}, and in one process {pair[1]}")
    return contenders


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=list(WORKS), default=list(WORKS))
    arguments = parse_race(parser, rounds=100, seconds=240)
    torch.set_num_threads(1)
    print(f"{STAGES} stages, torch {torch.__version__}. Medians, with quartiles. The sum counts every split check.")
    print(f"  {'':20}{'step, ms':26}{'its time ÷ the defaults':28}{'÷ in sum':10}{'first batch, s':16}peak, MiB")
    for name in arguments.works:
        contenders = race(WORKS[name], arguments)
        ours = contenders[DEFAULTS].seconds
        print(f"{name}: {len(ours) - WARM_UP_ROUNDS} rounds")
        for label, contender in contenders.items():
            seconds = contender.seconds
            times = spread([1000 * each for each in seconds[WARM_UP_ROUNDS:]], 1)
            ratios = spread([each / own for each, own in zip(seconds, ours, strict=True)][WARM_UP_ROUNDS:], 3)
            in_sum, peak = sum(seconds) / sum(ours), contender.peak / 1024
            print(f"  {label:20}{times:26}{ratios:28}{in_sum:<10.3f}{seconds[0]:<16.1f}{peak:.0f}", flush=True)


if __name__ == "__main__":
    main()
