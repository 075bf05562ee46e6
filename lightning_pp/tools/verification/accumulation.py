"""Provide `verify`'s reference: one process runs the micro-batches in turn, uncut, and adds up their gradients."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from typing_extensions import override

from lightning_pp._compat import lightning_internals
from lightning_pp.microbatch.splitting import MicroBatch
from lightning_pp.tools.verification.traces import Losses
from lightning_pp.trainer.optimization import precision
from lightning_pp.trainer.optimization.window import position_of, power_of_two
from lightning_pp.trainer.reporting import losses
from lightning_pp.utilities.rng_state import RngState, derive_seed, host_state
from lightning_pp.utilities.trees import fresh_copy

Split = Callable[[Any], list[list[MicroBatch]]]  # from a global batch to each replica's micro-batches


class Scored(NamedTuple):
    position: int  # its index among the micro-batches of one optimizer step
    data: Any
    weight: float
    loss: float  # the one that is trained on
    losses: dict[str, float]


class Accumulation(SingleDeviceStrategy):
    """This strategy gives each micro-batch the seed and the weight that the pipeline gives it."""

    def __init__(self, device: str, split: Split, factors: Mapping[str, float], delayed: bool) -> None:
        super().__init__(device)
        self.windows: list[list[Scored]] = []
        self.draws_random_numbers = False
        self._split, self._factors, self._delayed = split, factors, delayed
        self._seen: dict[int, int] = {}  # each replica's micro-batches so far in the window; empty between windows
        self._seed, self._unit = 0, 0.0
        self._rest: tuple[Any, ...] = ()  # the step's arguments after the batch

    @override
    def setup(self, trainer: Trainer) -> None:
        self._seed = torch.initial_seed()
        # Lightning would zero the gradients after the step, which here has already made them.
        vars(trainer.lightning_module)["optimizer_zero_grad"] = lambda *args, **kwargs: None
        super().setup(trainer)

    @override
    def training_step(self, batch: Any, *rest: Any) -> Any:
        module = self.lightning_module
        assert module is not None
        trainer = module.trainer
        if not self._seen:
            self.windows.append([])
            type(module).optimizer_zero_grad(module, trainer.current_epoch, rest[0] if rest else 0, self.optimizers[0])
        shares, work, self._rest = self._split(batch), [], rest
        for replica, micro_batches in enumerate(shares):
            first, samples = self._seen.get(replica, 0), sum(micro_batch.samples for micro_batch in micro_batches)
            self._seen[replica] = first + len(micro_batches)
            for index, micro_batch in enumerate(micro_batches, first):
                work.append((position_of(index, replica, len(shares)), micro_batch, samples))
        for index, micro_batch, samples in sorted(work, key=lambda entry: entry[0]):
            output = self._run_step(micro_batch.data, derive_seed(self._seed, trainer.global_step, index))
            if output is not None:
                self._backward(index, micro_batch, output, 1 if self._delayed else samples)
        if lightning_internals.closes_window(trainer):
            self._seen = {}
            if weight := math.fsum(scored.weight for scored in self.windows[-1]):
                for gradient in (p.grad for p in module.parameters() if p.grad is not None):
                    gradient.div_(weight / self._unit)
        # Lightning runs backward on what we return. It leads to no parameter, and calls the user's hooks once.
        return torch.tensor(self.take_losses()[None, "loss"], device=self.root_device, requires_grad=True)

    def run_again(self, data: Any) -> Tensor | None:
        """Return a micro-batch's loss, always computed with the same seed."""
        output = self._run_step(data, self._seed)
        return None if output is None else losses.trained_loss(output, self._factors).detach()

    def _run_step(self, data: Any, seed: int) -> Any:
        rng = RngState(self.root_device)
        with rng.preserved():
            rng.seed(seed)
            host, position = host_state(), rng.position()
            output = super().training_step(fresh_copy(data), *self._rest)
            self.draws_random_numbers |= host != host_state() or not all(map(torch.equal, position, rng.position()))
        return output

    def take_losses(self) -> Losses:
        window = self.windows[-1]
        each: Losses = {(s.position, name): value for s in window for name, value in s.losses.items()}
        return {**each, (None, "loss"): losses.weighted_mean((s.loss, s.weight) for s in window)[0]}

    def _backward(self, index: int, micro_batch: MicroBatch, output: Any, divisor: int) -> None:
        loss, stated = losses.trained_loss(output, self._factors), losses.stated_weight(output)
        weight = micro_batch.samples / divisor if stated is None else stated
        named = {name: torch.as_tensor(v).item() for name, v in losses.losses_in(output, self._factors).items()}
        self.windows[-1].append(Scored(index, micro_batch.data, weight, loss.item(), named))
        if weight and loss.requires_grad:
            self._unit = self._unit or power_of_two(weight)  # keeps float16 in range, and costs no bits
            plugin = self.precision_plugin
            assert self.lightning_module is not None
            plugin.backward(
                precision.scaled(plugin, loss * (weight / self._unit)), self.lightning_module, self.optimizers[0]
            )
