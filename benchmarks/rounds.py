"""Paired rounds: the same two processes take one step of every contender in turn.

A shared machine's speed drifts by more than the differences that we look for, so only neighbouring steps compare. The
Trainer owns the loop, so the other contenders step from a callback at the start of each of its batches, while our clock
is stopped. Our time runs from there to the start of the next batch, and so includes all that the Trainer does.
"""

import math
import time

import lightning as L
import torch
import torch.distributed as dist

from harness import own_device

OURS = "lightning_pp"

# The first step plans the cuts and fills the optimizer's state; the second is the first to know every message's shape.
WARM_UP_ROUNDS = 2
GRADIENT_TOLERANCE = 1e-4


class Clock:
    """Times what all ranks do together, until the slowest has done."""

    def __init__(self, group):
        self.group, self.device = group, torch.get_device_module(own_device())

    def start(self):
        self.device.synchronize()
        dist.barrier(self.group)
        return time.perf_counter()

    def since(self, start):
        self.device.synchronize()
        spent = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
        dist.all_reduce(spent, dist.ReduceOp.MAX, group=self.group)
        return spent.item()

    def time(self, step, batch):
        start = self.start()
        step(*batch)
        return self.since(start)


class Rounds(L.Callback):
    """Time the Trainer's batches against `steps`, a function for each other contender."""

    def __init__(self, steps, batches, seconds, clock, reference):
        self.steps, self.batches, self.seconds, self.clock, self.reference = steps, batches, seconds, clock, reference
        self.rounds = []
        self.current_round = {}
        self.first_start = self.batch_start = None

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx > WARM_UP_ROUNDS:
            self.rounds.append({**self.current_round, OURS: self.clock.since(self.batch_start)})
            trainer.should_stop = self.clock.since(self.first_start) > self.seconds
        else:
            self.first_start = time.perf_counter()
        if trainer.should_stop or batch_idx == len(self.batches) - 1:
            return  # This batch only marks the end of the one before it.
        order = list(self.steps) if batch_idx % 2 else reversed(self.steps)
        if batch_idx >= WARM_UP_ROUNDS:
            self.current_round = {name: self.clock.time(self.steps[name], self.batches[batch_idx]) for name in order}
        self.batch_start = self.clock.start()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step == 0:
            check_gradients(OURS, module, self.reference, self.clock.group)


def check_gradients(contender, model, reference, group):
    own = [
        (relative_error(p.grad, reference[name]), name) for name, p in model.named_parameters() if p.grad is not None
    ]
    gathered = [None] * group.size()
    dist.all_gather_object(gathered, own, group)
    errors = [entry for part in gathered for entry in part]
    if missing := reference.keys() - {name for _, name in errors}:
        raise RuntimeError(f"{contender} computed no gradient for {', '.join(sorted(missing))}")
    error, name = max(errors)
    if error > GRADIENT_TOLERANCE:
        raise RuntimeError(f"{contender}'s gradient of {name} is off by {error:.2g} of the one-process gradient")


def relative_error(actual, expected):
    actual = actual.full_tensor() if hasattr(actual, "full_tensor") else actual  # FSDP2's is sharded
    return ((actual - expected).norm() / expected.norm()).nan_to_num(math.inf).item()
