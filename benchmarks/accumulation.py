"""Time an accumulation window of one-row batches: `overlap_accumulation=True` against the defaults and one process.

Each contender is a Trainer with processes of its own, one thread each. They take turns at a window, so only one runs at
a time and neighbouring windows compare. The run fails if a contender's losses are not those of the one process.
"""

import argparse
import math
import resource
import tempfile

import lightning as L
import torch
from torch.utils.data import DataLoader

import gpt
from harness import QUIET, join, parse_race, quiet_trainer, spread
from turns import Contender, TakesTurns, take_turns
from works import STAGES

OVERLAPPED, DEFAULTS, ALONE = "overlap_accumulation", "the defaults", "one process"
WINDOW = 16
WARM_UP_WINDOWS = 2  # the first runs batch by batch, and the second is the first to overlap
CHECKED_WINDOWS, LOSS_TOLERANCE = 8, 1e-4


class Turns(TakesTurns):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx % WINDOW == 0:
            self.wait_for_turn()
            self.losses = []

    def on_train_batch_end(self, trainer, *arguments):
        self.losses.append(float(trainer.callback_metrics["loss"]))
        self.report = self.losses, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def train(name, size, batches, rank, rendezvous, line):
    join(rank, 1 if name == ALONE else STAGES, rendezvous)
    flags = {"max_epochs": 1, "accumulate_grad_batches": WINDOW, "callbacks": [Turns(line)]}
    if name == ALONE:
        trainer = L.Trainer(accelerator="cpu", devices=1, **QUIET, **flags)
    else:
        trainer = quiet_trainer({"overlap_accumulation": name == OVERLAPPED}, **flags)
    trainer.fit(gpt.make_model(size), DataLoader(batches, batch_size=None))


def race(size, arguments):
    shape = (WINDOW * (WARM_UP_WINDOWS + arguments.rounds + 1), 1, size.tokens + 1)
    text = torch.randint(size.vocabulary, shape, generator=torch.Generator().manual_seed(1))
    batches = [(row[:, :-1].contiguous(), row[:, 1:].contiguous()) for row in text]
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            name: Contender(1 if name == ALONE else STAGES, train, (name, size, batches), folder)
            for name in (OVERLAPPED, DEFAULTS, ALONE)
        }
        take_turns(contenders.values(), WARM_UP_WINDOWS, arguments.rounds, arguments.seconds)
    losses = {
        name: [loss for ranks in contender.reports[:CHECKED_WINDOWS] for loss in ranks[0][0]]
        for name, contender in contenders.items()
    }
    for name in (OVERLAPPED, DEFAULTS):
        for batch, pair in enumerate(zip(losses[name], losses[ALONE], strict=True)):
            if not math.isclose(*pair, rel_tol=LOSS_TOLERANCE):
                raise RuntimeError(f"With {name} the loss of batch {batch} is {pair[0]}, and in one process {pair[1]}")
    return contenders


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=gpt.Size.tokens, help="in a batch's row (default: %(default)s)")
    arguments = parse_race(parser, rounds=50, seconds=240)
    size = gpt.Size(width=32, tokens=16) if arguments.quick else gpt.Size(tokens=arguments.tokens)
    torch.set_num_threads(1)
    print(f"{STAGES} stages, torch {torch.__version__}. Medians, with quartiles.")
    contenders = race(size, arguments)
    alone = contenders[ALONE].seconds
    print(f"GPT, {WINDOW} batches of one row of {size.tokens} tokens: {len(alone) - WARM_UP_WINDOWS} rounds")
    print(f"  {'':24}{'window, ms':30}{'one process ÷ its time':28}{'first window, s':17}peak, MiB")
    for label, contender in contenders.items():
        seconds = contender.seconds
        times = spread([1000 * each for each in seconds[WARM_UP_WINDOWS:]], 1)
        ratios = spread([one / own for one, own in zip(alone, seconds, strict=True)][WARM_UP_WINDOWS:], 3)
        peak = max(peak for _, peak in contender.reports[-1]) / 1024
        print(f"  {label:24}{times:30}{ratios:28}{seconds[0]:<17.1f}{peak:.0f}", flush=True)


if __name__ == "__main__":
    main()
