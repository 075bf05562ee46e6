"""Time a GPT's step on 2 stages × 2 replicas with and without `shard_optimizer`, and count each rank's AdamW state.

Each contender is a Trainer with processes of its own, and they take turns at a batch. The run fails if their losses
differ.
"""

import argparse
import tempfile

import torch

import gpt
from harness import join, parse_race, quiet_trainer, spread
from rounds import WARM_UP_ROUNDS
from turns import Contender, TakesTurns, take_turns

RANKS, STAGES = 4, 2


class Turns(TakesTurns):
    """This uses no hook that could see a gradient, since with one the replicas would sum all of each."""

    def batches(self, trainer, batches):
        for batch in batches:
            self.report = self.reported(trainer) if trainer.global_step else None
            self.wait_for_turn()
            yield batch

    def reported(self, trainer):
        state = sum(value.numel() for own in trainer.optimizers[0].state.values() for value in own.values())
        whole = 2 * sum(parameter.numel() for parameter in trainer.lightning_module.parameters())
        return trainer.callback_metrics["loss"].item(), state / whole


def train(is_sharded, size, batches, rank, rendezvous, line):
    join(rank, RANKS, rendezvous)
    trainer, turns = quiet_trainer({"stages": STAGES, "shard_optimizer": is_sharded}, max_epochs=1), Turns(line)
    torch.manual_seed(0)
    trainer.fit(gpt.GPT(size), turns.batches(trainer, batches[rank % 2 :: 2]))


def main():
    arguments = parse_race(argparse.ArgumentParser(description=__doc__), rounds=30, seconds=90)
    torch.set_num_threads(1)
    size = gpt.Size(width=32, tokens=16) if arguments.quick else gpt.Size(tokens=32)
    batches = gpt.make_batches(size, 2 * (WARM_UP_ROUNDS + arguments.rounds + 3))
    with tempfile.TemporaryDirectory() as folder:
        plain, sharded = (Contender(RANKS, train, (each, size, batches), folder) for each in (False, True))
        take_turns([plain, sharded], WARM_UP_ROUNDS + 1, arguments.rounds, arguments.seconds)
    losses = ([ranks[0][0] for ranks in contender.reports[1:8]] for contender in (sharded, plain))
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    ratios = [ours / its for ours, its in zip(sharded.seconds, plain.seconds, strict=True)][WARM_UP_ROUNDS + 1 :]
    print(f"step with shard_optimizer ÷ without: {spread(ratios, 3)} over {len(ratios)} rounds")
    for name, contender in (("with", sharded), ("without", plain)):
        print(f"share of the state by rank, {name}: {'  '.join(f'{share:.3f}' for _, share in contender.reports[-1])}")


if __name__ == "__main__":
    main()
