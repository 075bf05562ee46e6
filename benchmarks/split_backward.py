"""Time a convolutional net under the zero-bubble schedules with the split backward, against schedules without it.

Each contender is a Trainer with two processes of its own, one thread each. They take turns at a batch, so only one runs
at a time and neighbouring steps compare. The run fails if a contender's gradients differ from one process's.
"""

import argparse
import statistics
import tempfile
from typing import NamedTuple

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import gpt
from harness import join, parse_race, quiet_trainer, spread
from lightning_pp import plan
from lightning_pp.planning.costs import Meter
from lightning_pp.replay.split_backward import Deferral
from rounds import WARM_UP_ROUNDS, check_gradients
from turns import Contender, TakesTurns, take_turns
from works import STAGES

BLOCKS, CLASSES, MICRO_BATCH_SIZE = 8, 10, 4


class Entry(NamedTuple):
    schedule: str
    is_split: bool

    def __str__(self):
        return f"{self.schedule}, {'split' if self.is_split else 'whole'} backward"


# Only "auto" also chooses the number of chunks.
ENTRIES = [
    *(Entry(schedule, True) for schedule in ("zero_bubble", "zero_bubble_v", "auto")),
    *(Entry(schedule, False) for schedule in ("1f1b", "interleaved", "zero_bubble_v", "auto")),
]


class Block(nn.Module):
    """Batch norm would mix the samples, so this has group norm."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.GroupNorm(4, width)
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, hidden):
        return hidden + self.second(F.silu(self.first(self.norm(hidden))))


class ResNet(L.LightningModule):
    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(BLOCKS)))
        self.head = nn.Linear(width, CLASSES)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.head(self.blocks(self.stem(batch[0])).mean((2, 3))), batch[1])

    def configure_optimizers(self):
        return gpt.make_optimizer(self.parameters())


class Turns(TakesTurns):
    def __init__(self, line, entry, reference):
        super().__init__(line)
        self.entry, self.reference, self.group = entry, reference, dist.new_group()

    def on_train_batch_start(self, *arguments):
        self.wait_for_turn()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step == 0:
            check_gradients(self.entry, module, self.reference, self.group)


def keep_backwards_whole():
    """No option does just this. The planner must know too, or it would order the actions for a split."""
    count = Meter.count
    Meter.count = lambda *arguments: count(*arguments[:-1], defers=False)
    Deferral.backward = staticmethod(torch.autograd.backward)


def train(entry, width, micro_batches, batches, reference, rank, rendezvous, line):
    join(rank, STAGES, rendezvous)
    if not entry.is_split:
        keep_backwards_whole()
    options = {"schedule": entry.schedule, "micro_batches": micro_batches}
    trainer = quiet_trainer(options, max_epochs=1, callbacks=[Turns(line, entry, reference)])
    trainer.fit(ResNet(width), DataLoader(batches, batch_size=None))


def race(micro_batches, arguments):
    width, side, samples = *((8, 8) if arguments.quick else (96, 24)), micro_batches * MICRO_BATCH_SIZE
    model = ResNet(width)
    batch = torch.randn(samples, 3, side, side), torch.randint(CLASSES, (samples,))
    chosen = plan(model, batch, stages=STAGES, micro_batches=micro_batches)
    model.training_step(batch, 0).backward()
    reference = {name: parameter.grad for name, parameter in model.named_parameters()}
    common = width, micro_batches, [batch] * (WARM_UP_ROUNDS + arguments.rounds + 1), reference
    with tempfile.TemporaryDirectory() as folder:
        contenders = {entry: Contender(STAGES, train, (entry, *common), folder) for entry in ENTRIES}
        take_turns(contenders.values(), WARM_UP_ROUNDS, arguments.rounds, arguments.seconds)
    return {entry: contender.seconds[WARM_UP_ROUNDS:] for entry, contender in contenders.items()}, chosen.schedule


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--micro-batches", nargs="+", type=int, help="a race for each (default: 2 4 8, or 2 if quick)")
    arguments = parse_race(parser, rounds=100, seconds=120)
    if min(counts := arguments.micro_batches or ([2] if arguments.quick else [2, 4, 8])) < 2:
        parser.error("--micro-batches must be 2 or more")
    torch.set_num_threads(1)
    print(f"{STAGES} stages, torch {torch.__version__}. Medians, with quartiles.")
    print(f"  {'':32}{'step, ms':28}its time ÷ the best split's", flush=True)
    for micro_batches in counts:
        seconds, chosen = race(micro_batches, arguments)
        ranking = sorted(seconds, key=lambda entry: statistics.median(seconds[entry]))
        split, whole = (next(entry for entry in ranking if entry.is_split == wanted) for wanted in (True, False))
        ratios = {e: spread([a / b for a, b in zip(seconds[e], seconds[split], strict=True)], 3) for e in seconds}
        print(f'{micro_batches} micro-batches: {len(seconds[split])} rounds; with the split, "auto" takes {chosen}')
        for entry, own in seconds.items():
            print(f"  {entry!s:32}{spread([1000 * each for each in own], 1):28}{ratios[entry]}")
        print(f"  best whole ÷ best split, {whole.schedule} ÷ {split.schedule}: {ratios[whole]}", flush=True)


if __name__ == "__main__":
    main()
