"""Time what the whole batch's loss costs: the strategy's defaults against `whole_batch=False` and one process.

Each contender is a Trainer with processes of its own, one thread each. They take turns at a batch, so only one runs at
a time and neighbouring steps compare. The run fails if the defaults' losses are not those of the one process.
"""

import argparse
import math
import resource
import tempfile

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import gpt
from harness import QUIET, join, parse_race, quiet_trainer, spread
from rounds import WARM_UP_ROUNDS
from turns import Contender, TakesTurns, take_turns
from works import STAGES

DEFAULTS, APART, ALONE = "the defaults", "whole_batch=False", "one process"
LOSS_TOLERANCE = 1e-4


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


class Turns(TakesTurns):
    def on_train_batch_start(self, *arguments):
        self.wait_for_turn()

    def on_train_batch_end(self, trainer, module, outputs, *arguments):
        self.report = float(outputs["loss"]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def train(name, work, size, batches, rank, rendezvous, line):
    join(rank, 1 if name == ALONE else STAGES, rendezvous)
    flags = {"max_epochs": 1, "callbacks": [Turns(line)]}
    if name == ALONE:
        trainer = L.Trainer(accelerator="cpu", devices=1, **QUIET, **flags)
    else:
        trainer = quiet_trainer({"whole_batch": name == DEFAULTS}, **flags)
    torch.manual_seed(0)
    trainer.fit(work(size), DataLoader(batches, batch_size=None))


def race(work, arguments):
    size = gpt.Size(width=32, tokens=16) if arguments.quick else gpt.Size()
    batches = work.make_batches(size, WARM_UP_ROUNDS + arguments.rounds + 1)
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            name: Contender(1 if name == ALONE else STAGES, train, (name, work, size, batches), folder)
            for name in (DEFAULTS, APART, ALONE)
        }
        take_turns(contenders.values(), WARM_UP_ROUNDS, arguments.rounds, arguments.seconds)
    losses = ([ranks[0][0] for ranks in contenders[name].reports[:8]] for name in (DEFAULTS, ALONE))
    for step, pair in enumerate(zip(*losses, strict=True)):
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
            in_sum, peak = sum(seconds) / sum(ours), max(peak for _, peak in contender.reports[-1]) / 1024
            print(f"  {label:20}{times:26}{ratios:28}{in_sum:<10.3f}{seconds[0]:<16.1f}{peak:.0f}", flush=True)


if __name__ == "__main__":
    main()
