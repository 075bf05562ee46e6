"""Time a training step under lightning_pp with its defaults, against the best of torch.distributed.pipelining.

Two ranks talk over gloo on loopback, with one thread each. A step includes zero_grad and AdamW's step, and lasts until
the slower rank ends it. torch's schedules first audition, and the fastest go on to alternating rounds with ours and
with DDP. The limit is half of one process's time while both cores are busy. The run fails if a contender's gradients
differ from one process's.

With `--accelerator cuda`, two GPUs talk over NCCL, the GPT has a width of 2,048, and FSDP2 takes part too.
"""

import argparse
import os
import statistics

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from harness import on_ranks, own_device, parse_race, quiet_trainer, spread
from lightning_pp import plan
from peers import DataParallel, FullySharded, OneProcess, Split, TorchPipeline, splits
from rounds import OURS, WARM_UP_ROUNDS, Clock, Rounds, check_gradients
from works import STAGES, make_works

BUSY, ALONE, DDP, FSDP = "one process on each core", "one process", "DDP", "FSDP2"
AUDITION_SECONDS, FINALISTS = 1.0, 2
INTERLEAVED = Split("Interleaved1F1B", (2, 2, 2, 2))


class Contest:
    def __init__(self, work, arguments, group, clock):
        self.work, self.arguments, self.group, self.clock = work, arguments, group, clock
        batches = work.make_batches(WARM_UP_ROUNDS + arguments.rounds + 1)
        self.batches = [tuple(part.to(own_device()) for part in batch) for batch in batches]
        self.one = OneProcess(work)
        self.one.step(*self.batches[0])
        self.reference = {name: parameter.grad for name, parameter in self.one.model.named_parameters()}

    def checked(self, name, peer):
        peer.step(*self.batches[0])
        check_gradients(name, peer.model, self.reference, self.clock.group)
        return peer.step

    def audition(self, by_hand):
        steps, best = {}, {}
        for split in splits(self.work, by_hand):
            steps[split] = self.checked(split, TorchPipeline(self.work, split, self.group))
            times = []
            while not times or (sum(times) < AUDITION_SECONDS and len(times) < self.arguments.rounds):
                times.append(self.clock.time(steps[split], self.batches[1]))
            best[split] = min(times)
        return {split: steps[split] for split in sorted(best, key=best.get)[:FINALISTS]}

    def race(self, steps, **options):
        rounds = Rounds(steps, self.batches, self.arguments.seconds, self.clock, self.reference)
        options = {"micro_batches": self.work.micro_batches, **options}
        trainer = quiet_trainer(options, max_epochs=1, callbacks=[rounds])
        trainer.fit(self.work.make_model(), DataLoader(self.batches, batch_size=None))
        return Results(rounds.rounds)

    def with_defaults(self):
        equal, by_hand = self.audition(by_hand=False), self.audition(by_hand=True)
        others = {BUSY: self.one.step, DDP: self.checked(DDP, DataParallel(self.work, self.group))}
        if own_device().type == "cuda":
            others[FSDP] = self.checked(FSDP, FullySharded(self.work, self.group))
        results = self.race(equal | by_hand | others)
        options = {"stages": STAGES, "micro_batches": self.work.micro_batches, "accelerator": own_device().type}
        chosen = plan(self.work.make_model(), [part.cpu() for part in self.batches[0]], **options)
        # The simulator counts operations. One process's time tells how fast this machine does them.
        predicted = results.median(BUSY) / chosen.speed_up
        return [
            f"{self.work.name}: {len(results.rounds)} rounds; {chosen.schedule}, cut at {', '.join(chosen.cuts)}",
            results.line("ours", OURS),
            *(results.line(f"torch's best: {s}", s) for s in [min(equal, key=results.median)]),
            *(results.line(f"cut by hand: {s}", s) for s in sorted(by_hand, key=results.median)[:1]),
            *(results.line(name, name) for name in (DDP, FSDP) if name in others),
            results.line("limit (its share: last column)", BUSY, 1 / STAGES),
            f"  {'simulated':52}{1000 * predicted:<26.1f}{predicted / results.median(OURS):.3f}",
        ]

    def both_interleaved(self):
        def alone(*batch):
            if self.group.rank() == 0:
                self.one.step(*batch)

        theirs = self.checked(INTERLEAVED, TorchPipeline(self.work, INTERLEAVED, self.group))
        results = self.race({INTERLEAVED: theirs, ALONE: alone}, schedule="interleaved", chunks=2)
        return [
            f"{self.work.name}, both interleaved: {len(results.rounds)} rounds",
            results.line("ours", OURS),
            results.line(f"torch's {INTERLEAVED}", INTERLEAVED),
            results.line(ALONE, ALONE),
        ]


class Results:
    def __init__(self, rounds):
        self.rounds = rounds

    def median(self, name):
        return statistics.median(seconds[name] for seconds in self.rounds)

    def line(self, label, name, factor=1):
        times = spread([1000 * factor * seconds[name] for seconds in self.rounds], 1)
        ratios = spread([factor * seconds[name] / seconds[OURS] for seconds in self.rounds], 3)
        return f"  {label:52}{times:26}{ratios if name != OURS else ''}".rstrip()


def run_rank(arguments):
    # A group of its own, so that torch's messages never meet a receive that our strategy posted ahead.
    group, works = dist.new_group(), make_works(arguments.quick, on_gpus=own_device().type == "cuda")
    clock = Clock(dist.new_group(backend="gloo"))
    for name in arguments.works:
        contest = Contest(works[name], arguments, group, clock)
        lines = contest.with_defaults() + (contest.both_interleaved() if name in ("gpt-8", "tiny") else [])
        if dist.get_rank() == 0:
            print(*lines, sep="\n", flush=True)


def main():
    names = list(make_works(quick=True))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=names, default=names)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    arguments = parse_race(parser, rounds=200, seconds=45)
    if arguments.accelerator == "cuda" and torch.cuda.device_count() < STAGES:
        parser.error(f"--accelerator cuda needs {STAGES} GPUs")
    where = "GPUs" if arguments.accelerator == "cuda" else f"{os.cpu_count()} cores"
    print(f"{STAGES} stages on {where}, torch {torch.__version__}. Medians, with quartiles.")
    print(f"  {'':52}{'step, ms':26}its time ÷ ours", flush=True)
    on_ranks(STAGES, run_rank, arguments, accelerator=arguments.accelerator)


if __name__ == "__main__":
    main()
