"""Paired rounds: the same two processes take one step of every contender in turn.

A shared machine's speed drifts by more than the differences that we look for, so only neighbouring steps compare. The
Trainer owns the loop, so the other contenders step from a callback at the start of each of its batches, while our clock
is stopped. Our time runs from there to the start of the next batch, and so includes all that the Trainer does.
"""

import math
import time

import lightning as L
import torch.distributed as dist

from peers import OneProcess, TorchPipeline

ONE_PROCESS = "one process"
TORCH = "torch.distributed.pipelining"
OURS = "lightning_pp"

# The first step plans the cuts and fills the optimizer's state; the second is the first to know every message's shape.
WARM_UP_ROUNDS = 2
GRADIENT_TOLERANCE = 1e-4


class Rounds(L.Callback):
    """Time the Trainer's batches against the other contenders' steps, and check their first gradients."""

    def __init__(self, size, chunks, batches, seconds, group):
        self.batches = batches
        self.seconds = seconds
        self.group = group
        self.peers = {ONE_PROCESS: OneProcess(size), TORCH: TorchPipeline(size, chunks, group)}
        self.rounds = []
        self.gradient_errors = {}
        self.current_round = {}
        self.fit_start = self.batch_start = None

    def on_fit_start(self, trainer, module):
        self.fit_start = time.perf_counter()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx > WARM_UP_ROUNDS:
            self.rounds.append({**self.current_round, OURS: self.longest_since(self.batch_start)})
        if self.rounds and self.longest_since(self.fit_start) > self.seconds:
            trainer.should_stop = True
        if trainer.should_stop or batch_idx == len(self.batches) - 1:
            return  # This batch only marks the end of the one before it.

        order = list(self.peers) if batch_idx % 2 else reversed(self.peers)
        self.current_round = {name: self.time_peer(name, batch_idx) for name in order}
        self.batch_start = self.start_together()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step == 0:
            self.check_gradients(TORCH, self.peers[TORCH].model)
            self.check_gradients(OURS, module)

    def time_peer(self, name, batch_idx):
        start = self.start_together()
        # Every rank needs the first step's reference gradients. After that, one process has the machine to itself.
        if name != ONE_PROCESS or batch_idx == 0 or self.group.rank() == 0:
            self.peers[name].step(*self.batches[batch_idx])
        return self.longest_since(start)

    def start_together(self):
        dist.barrier(self.group)
        return time.perf_counter()

    def longest_since(self, start):
        return max(self.gather(time.perf_counter() - start))

    def gather(self, value):
        values = [None] * self.group.size()
        dist.all_gather_object(values, value, self.group)
        return values

    def check_gradients(self, contender, model):
        reference = {name: parameter.grad for name, parameter in self.peers[ONE_PROCESS].model.named_parameters()}
        local_errors = [
            (relative_error(parameter.grad, reference[name]), name)
            for name, parameter in model.named_parameters()
            if parameter.grad is not None
        ]
        errors = [entry for rank_errors in self.gather(local_errors) for entry in rank_errors]
        if missing := reference.keys() - {name for _, name in errors}:
            raise RuntimeError(f"{contender} computed no gradient for {', '.join(sorted(missing))}")
        error, name = max(errors)
        if error > GRADIENT_TOLERANCE:
            raise RuntimeError(f"{contender}'s gradient of {name} is off by {error:.2g} of the one-process gradient")
        self.gradient_errors[contender] = error


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).nan_to_num(math.inf).item()
