"""The parts of random modules. Each is ordinary code, and does its unusual thing only while it is switched on."""

import dataclasses
import os

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from training import WIDTH

GLOBAL_TERMS, FEATURES = [], {}


@dataclasses.dataclass
class Context:
    """What one run of the step has in hand."""

    module: nn.Module
    terms: list = dataclasses.field(default_factory=list)  # of the loss
    finishers: list = dataclasses.field(default_factory=list)  # called after the last layer


class Part(nn.Module):
    """`use` is the step's code, and `forward` the layer's."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def plain(self, hidden):
        return hidden + self.linear(hidden).tanh()

    def forward(self, hidden, on=False):
        return self.plain(hidden)

    def use(self, hidden, on, context):
        return self(hidden, on)

    def before_batch(self, on):
        pass

    def seen(self):
        """State that is in no `state_dict`."""
        return []


class Collector:
    def __init__(self):
        self.terms, self.count = [], 0


MANAGER = Collector()


class Leak(Part):
    """Leaves a loss in `self.store()`."""

    def forward(self, hidden, on):
        result = self.plain(hidden)
        if on:
            self.store().append(result.square().mean())
        return result

    def use(self, hidden, on, context):
        def collect():
            context.terms += self.store()
            self.store().clear()

        context.finishers.append(collect)
        return self(hidden, on)


class LeakIntoAnObject(Leak):
    def __init__(self):
        super().__init__()
        self.collector = Collector()

    def store(self):
        return self.collector.terms


class LeakIntoNestedDicts(Leak):
    def __init__(self):
        super().__init__()
        self.found = {"losses": {"auxiliary": []}, **dict.fromkeys(range(300))}

    def store(self):
        return self.found["losses"]["auxiliary"]


class LeakIntoAGlobal(Leak):
    def store(self):
        return GLOBAL_TERMS

    def use(self, hidden, on, context):
        if not hasattr(context, "has_cleared"):
            context.has_cleared = True
            GLOBAL_TERMS.clear()
        return super().use(hidden, on, context)


class LeakIntoAManager(Leak):
    """Nothing clears it before the step, so a pass that is cut short leaves its terms there."""

    def store(self):
        return MANAGER.terms


class LeakOfTheOutput(Leak):
    def forward(self, hidden, on):
        result = self.plain(hidden)
        if on:
            FEATURES[id(self)] = result
        return result

    def use(self, hidden, on, context):
        FEATURES.pop(id(self), None)
        context.finishers.append(lambda: context.terms.append(FEATURES.get(id(self), hidden).square().mean()))
        return self(hidden, on)


class LeakThroughACallback(Part):
    def forward(self, hidden, keep):
        inner = self.linear(hidden).tanh()
        if keep:
            keep(inner)
        return hidden + inner

    def use(self, hidden, on, context):
        kept = []
        context.finishers.append(lambda: context.terms.extend(each.square().mean() for each in kept))
        return self(hidden, kept.append if on else None)


class LeakOfAFactor(Part):
    """What leaks has no graph."""

    def forward(self, hidden, keep):
        if keep:
            keep(hidden.detach().abs().mean(1))
        return self.plain(hidden)

    def use(self, hidden, on, context):
        kept = []
        result = self(hidden, (lambda factor: kept.append(factor)) if on else None)
        context.finishers.append(lambda: context.terms.extend((each * result[:, 0]).mean() for each in kept))
        return result


class AddsToAnArgument(Part):
    def forward(self, hidden, totals):
        result = self.plain(hidden)
        if totals is not None:
            totals["sum"].add_(result.square().mean())
        return result

    def use(self, hidden, on, context):
        totals = {"sum": torch.zeros(())}
        context.finishers.append(lambda: context.terms.append(totals["sum"]))
        return self(hidden, totals if on else None)


class AddsToAGlobalTensor(Part):
    def forward(self, hidden, on):
        result = self.plain(hidden)
        if on:
            FEATURES[id(self)] += result.square().mean()
        return result

    def use(self, hidden, on, context):
        FEATURES[id(self)] = torch.zeros(())
        context.finishers.append(lambda: context.terms.append(FEATURES[id(self)]))
        return self(hidden, on)


class CountsItsCalls(Part):
    def __init__(self):
        super().__init__()
        self.collector = Collector()

    def forward(self, hidden, on):
        self.collector.count += on
        return self.plain(hidden)

    def seen(self):
        return self.collector.count


class Average(Part):
    rows = 1

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(self.rows, WIDTH))

    def target(self):
        return self.mean

    def forward(self, hidden, on):
        result = self.plain(hidden)
        if on:
            self.target().lerp_(result.detach().mean(0), 0.3)
        return result - self.mean[0]


class BigAverageThroughData(Average):
    rows = 9000

    def target(self):
        return self.mean.data


class AverageInAProduct(Average):
    """The backward reads the buffer, which the next micro-batch changes."""

    rows = WIDTH

    def forward(self, hidden, on):
        if on:
            self.mean.data.lerp_(hidden.detach().T @ hidden.detach() / 20, 0.3)
        return self.plain(hidden + F.linear(hidden, self.mean))


class AverageInAnArray(Part):
    def __init__(self):
        super().__init__()
        self.mean = np.zeros(WIDTH, np.float32)

    def forward(self, hidden, on):
        if on:
            self.mean[:] = 0.7 * self.mean + 0.3 * hidden.detach().mean(0).numpy()
        return self.plain(hidden - torch.tensor(self.mean))


class InitialisedFromData(Part):
    def __init__(self):
        super().__init__()
        self.shift, self.is_set = nn.Parameter(torch.zeros(WIDTH)), False

    def forward(self, hidden, on):
        if on and not self.is_set:
            self.shift.data.sub_(hidden.detach().mean(0))
            self.is_set = True
        return self.plain(hidden + self.shift)


class ShrinksItsRecurrentWeights(Part):
    """The LSTM's kernel asks to write to its weights even when it only reads them."""

    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(WIDTH, WIDTH)

    def forward(self, hidden, on):
        if on:
            self.recurrent.weight_ih_l0.data.mul_(0.9)
        return self.plain(hidden + self.recurrent(hidden[None])[0][0])


class Scaled(Part):
    scale = 1.0

    def forward(self, hidden, on=False):
        return self.scale * self.plain(hidden)


class ScaleSetAtTheEnd(Scaled):
    def use(self, hidden, on, context):
        if on:
            context.finishers.append(lambda: setattr(self, "scale", 0.5))
        return self(hidden)


class ScaleSetForAWhile(Scaled):
    def use(self, hidden, on, context):
        if on:
            self.scale = 0.5
            context.finishers.append(lambda: setattr(self, "scale", 1.0))
        return self(hidden)


class ScaleSetOnRankZero(Scaled):
    def before_batch(self, on):
        if on and is_on_the_last_stage():
            self.scale = 0.8 * self.scale


class ArraySetOnRankZero(AverageInAnArray):
    def before_batch(self, on):
        if on and is_on_the_last_stage():
            self.mean += 0.2

    def use(self, hidden, on, context):
        return self(hidden, False)


class BufferSetOnRankZero(Average):
    def before_batch(self, on):
        if on and int(os.environ["RANK"]) == 0:
            self.mean.data.add_(0.2)

    def use(self, hidden, on, context):
        return self(hidden, False)


class UnseededBasis(Part):
    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0 if is_on_the_last_stage() else 1)
        self.basis = torch.randn(WIDTH, WIDTH, generator=generator) / WIDTH

    def use(self, hidden, on, context):
        result = self(hidden + hidden @ self.basis)
        context.finishers.append(lambda: context.terms.append((result @ self.basis).square().mean()))
        return result


class Unfrozen(Part):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)

    def use(self, hidden, on, context):
        if on:
            self.requires_grad_(True)
        return self(hidden)


class FrozenForAWhile(Part):
    def use(self, hidden, on, context):
        if on:
            self.requires_grad_(False)
            context.finishers.append(lambda: self.requires_grad_(True))
        return self(hidden)


class WeightShrunkAtTheEnd(Part):
    def use(self, hidden, on, context):
        if on:
            context.finishers.append(lambda: self.linear.bias.data.mul_(0.5))
        return self(hidden)


class UnregisteredScale(Part):
    def __init__(self):
        super().__init__()
        self.unregistered = torch.ones(WIDTH, requires_grad=True)

    def use(self, hidden, on, context):
        context.finishers.append(lambda: context.terms.append(self.unregistered.square().mean()))
        return self(hidden * self.unregistered if on else hidden)

    def seen(self):
        return self.unregistered.detach()


class SetsTheRate(Part):
    def use(self, hidden, on, context):
        def decay():
            context.module.optimizer.param_groups[0]["lr"] *= 0.9

        context.finishers += [decay] * on
        return self(hidden)


class Memory(Part):
    """Keeps a value for the next run of the step."""

    def use(self, hidden, on, context):
        result = self(hidden + context.module.memory)
        if on:
            context.finishers.append(lambda: setattr(context.module, "memory", 0.1 * result.detach().mean(0)))
        return result


class Skipped(Part):
    def use(self, hidden, on, context):
        return hidden if on else self(hidden)


class Added(Part):
    def use(self, hidden, on, context):
        return self(hidden) if on else hidden


class CallsTheFirstAgain(Part):
    def use(self, hidden, on, context):
        return context.module.first(self(hidden)).tanh() if on else self(hidden)


class BorrowsAWeight(Part):
    def use(self, hidden, on, context):
        return self(hidden) @ context.module.first.weight if on else self(hidden)


class LongSkip(Part):
    def use(self, hidden, on, context):
        if on:
            context.finishers.append(lambda: context.terms.append(hidden.square().mean()))
        return self(hidden)


class WritesBehindAView(Part):
    def use(self, hidden, on, context):
        base = 2 * hidden
        half = base[:, :4]
        if on:
            base += self(hidden)
        context.terms.append(half.square().mean())
        return base / 2


class WritesToAContiguousCopy(Part):
    def use(self, hidden, on, context):
        half = (2 * hidden)[:, ::2]
        result = self(hidden)
        if on:
            context.terms.append(half.contiguous().relu_().mean())
        context.terms.append((half + 1).square().mean())
        return result


class CatchesAnError(Part):
    def use(self, hidden, on, context):
        try:
            if on:
                torch.linalg.cholesky(-hidden.T @ hidden)
        except RuntimeError:
            hidden = hidden / 2
        return self(hidden)


class Force(Part):
    def forward(self, hidden, on):
        if not on:
            return self.plain(hidden)
        position = hidden.detach().requires_grad_()
        return hidden + torch.autograd.grad(self.linear(position).tanh().sum(), position, create_graph=True)[0]


class Checkpointed(Part):
    def use(self, hidden, on, context):
        return checkpoint(self, hidden, use_reentrant=False) if on else self(hidden)


class HookedInside(Part):
    def use(self, hidden, on, context):
        if not on:
            return self(hidden)
        with self.linear.register_forward_hook(lambda *call: context.terms.append(call[2].square().mean())):
            return self(hidden)


class ReversesTheGradient(Part):
    def use(self, hidden, on, context):
        result = self(hidden)
        if on and result.requires_grad:
            result.register_hook(lambda gradient: -0.5 * gradient)
        return result


class ClampsTheGradient(Part):
    """Plain accumulation has other gradients than a whole batch, so this is for default options only."""

    def forward(self, hidden, on):
        result = self.plain(hidden)
        if on and result.requires_grad:
            result.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return result


class ClampsAWeightsGradient(ClampsTheGradient):
    handle = None

    def before_batch(self, on):
        if on and self.handle is None:
            self.handle = self.linear.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))

    def use(self, hidden, on, context):
        return self(hidden, False)


class HalvesAWeightsGradient(Part):
    is_hooked = False

    def use(self, hidden, on, context):
        if on and not self.is_hooked:
            self.is_hooked = True
            self.linear.weight.register_hook(lambda gradient: gradient / 2)
        return self(hidden)


class RunsABackward(ClampsTheGradient):
    def use(self, hidden, on, context):
        if on:
            self.linear.weight.square().sum().backward()
        return self(hidden, False)


class MixesSamples(Part):
    def forward(self, hidden, on):
        return self.plain(hidden + hidden.roll(1, 0) / 2 if on else hidden)


class NormSwitchedOn(Part):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH, eps=0.1)

    def forward(self, hidden):
        return self.norm(self.plain(hidden))

    def use(self, hidden, on, context):
        self.norm.train(on)
        return self(hidden)


class JoinsSamples(Part):
    def use(self, hidden, on, context):
        if on:
            context.finishers.append(
                lambda: context.terms.append(F.log_softmax(hidden @ hidden.T / 9, 1).diag().mean())
            )
        return self(hidden)


class MaskedMean(Part):
    def use(self, hidden, on, context):
        if on:
            mask = hidden.detach() > 0
            context.terms.append((hidden * mask).sum() / mask.sum().clamp(min=1))
        return self(hidden)


class Reduces(Part):
    def use(self, hidden, on, context):
        if on and dist.is_initialized() and context.module.is_pipelined:
            context.finishers.append(lambda: dist.all_reduce(hidden.detach().sum()))
        return self(hidden)


class ReadsTheLogFolder(Part):
    def use(self, hidden, on, context):
        if on and context.module.is_pipelined:
            context.finishers.append(lambda: context.module.trainer.log_dir)
        return self(hidden)


def is_on_the_last_stage():
    return int(os.environ["RANK"]) < int(os.environ["TEST_REPLICAS"])


PARTS = [kind for kind in list(globals().values()) if isinstance(kind, type) and issubclass(kind, Part)]
PARTS = [kind for kind in PARTS if kind not in (Leak, Scaled)]
