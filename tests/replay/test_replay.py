"""Random programs of layers, skips and glue, cut anywhere, against the same program run by plain autograd."""

import contextlib
import copy
import random
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_pp.errors import CutError, UnplannedError
from lightning_pp.placeholders.weights import fill, make_placeholder
from lightning_pp.planning.dry_run import DryRunner
from lightning_pp.planning.step_planner import StepPlanner
from lightning_pp.replay.chunks import Chunks, Start
from lightning_pp.replay.intercept import Interceptor
from lightning_pp.replay.plan import Request
from lightning_pp.state.views import ModuleState
from lightning_pp.utilities.rng_state import RngState

WIDTH, LAYERS = 4, 6
RNG = RngState(torch.device("cpu"))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


reverse = Reverse.apply


class Leaky(nn.Linear):
    def forward(self, hidden):
        result = super().forward(hidden)
        self.penalty = result.square().mean()
        return result


def written_in_place(module, a, b):
    a = a.clone()
    a[:, :2] += b[:, 2:]
    return a


def scratch_of_the_batch(module, a, b):
    module.scratch[:, 0] += a[:, 1]
    return b + module.scratch.clone()


def hooked(module, a, b):
    a = a * 1.0
    if a.requires_grad:
        a.register_hook(lambda gradient: gradient * 2)
    return a


def counted(module, a, b):
    module.total.add_(a.detach().mean())
    return b + module.total.clone()


GLUE = [
    lambda module, a, b: a + b,
    lambda module, a, b: a * b.sigmoid(),
    lambda module, a, b: torch.cat([a, b], dim=1)[:, 2:6],
    lambda module, a, b: a.t().contiguous().t() - b.detach(),
    lambda module, a, b: a * module.gain,
    lambda module, a, b: F.linear(a, module.layers[0].weight),
    lambda module, a, b: F.dropout(a, 0.3) + torch.randn_like(b),
    lambda module, a, b: a if a.sum().item() > 0 else b.tanh(),
    lambda module, a, b: a if random.random() < 0.5 else -b,
    lambda module, a, b: a.gather(1, b.argsort(1)) * a.shape[1],
    lambda module, a, b: a * (b > 0),
    lambda module, a, b: sum(a.max(1, keepdim=True)[:1]) + b,
    lambda module, a, b: reverse(a),
    lambda module, a, b: a.clone().unsqueeze_(0).squeeze_(0),
    written_in_place,
    scratch_of_the_batch,
    hooked,
    counted,
]
CALLS = [
    lambda layer, a: layer(a),
    lambda layer, a: layer(a).relu_(),
    lambda layer, a: a + layer(a),
    lambda layer, a: checkpoint(lambda x: layer(F.dropout(x, 0.2)), a, use_reentrant=False),
    lambda layer, a: checkpoint(layer, a, use_reentrant=True) if a.requires_grad else layer(a),
    lambda layer, a: layer(a) if a.mean() > 0 else a,
]


class Program(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.layers = nn.ModuleList((Leaky if rng.random() < 0.15 else nn.Linear)(WIDTH, WIDTH) for _ in range(LAYERS))
        self.gain = nn.Parameter(torch.rand(WIDTH))
        self.register_buffer("total", torch.zeros(()))
        self.lines = []
        for index in [*range(LAYERS), *rng.sample(range(LAYERS), rng.choice([0, 0, 1, 2]))]:
            self.lines.append((index, CALLS[0] if isinstance(self.layers[index], Leaky) else rng.choice(CALLS), 0))
            self.lines += [(None, rng.choice(GLUE), rng.random()) for _ in range(rng.randint(0, 3))]

    def forward(self, batch):
        self.scratch = torch.zeros_like(batch)
        values = [batch]
        for index, line, reach in self.lines:
            skip = values[int(reach * len(values))]
            values.append(line(self, values[-1], skip) if index is None else line(self.layers[index], values[-1]))
        penalties = sum(layer.penalty for layer in self.layers if isinstance(layer, Leaky))
        return (values[-1] + values[len(values) // 2]).tanh().square().mean() * self.gain.sum() + penalties


class Work:
    def __init__(self, module, batch, seed):
        self.step, self.data, self.seed = module, lambda index: batch, lambda index: seed
        self.batch_seed = seed

    def finish(self, index, output, share):
        self.loss = output.detach()
        return Start(lambda: output, lambda loss: loss.backward())


@contextlib.contextmanager
def only_what_the_stage_holds(module, plan, stage):
    foreign = {name: (p, p.data, p.grad) for name, p in module.named_parameters() if stage not in plan.holders[name]}
    for name, (parameter, _, _) in foreign.items():
        make_placeholder(parameter, name, parameter.device)
    try:
        yield
    finally:
        for parameter, data, gradient in foreign.values():
            fill(parameter, data)
            parameter.grad = gradient


def run_cut(work, interceptor, plan, route):
    """Every chunk in turn, with nothing but what the route sends it."""
    module, count = interceptor.root, len(route.segments)
    edges = sorted(route.shortcuts | {(chunk, chunk + 1) for chunk in range(count - 1)})
    with interceptor.installed(route.layers.modules(module)):
        state = ModuleState(route.outline(module))
        chunks, mail = Chunks(route, work, interceptor, state, RNG), defaultdict(dict)
        for run, order, ends in ((chunks.forward, 1, edges), (chunks.backward, -1, [edge[::-1] for edge in edges])):
            for chunk in range(count)[::order]:
                targets = [target for source, target in ends if source == chunk]
                with only_what_the_stage_holds(module, plan, route.placement[chunk]):
                    packets = run(chunk, 0, mail.pop(chunk, {}), targets)
                for target, packet in zip(targets, packets, strict=True):
                    mail[target][chunk] = packet
        for chunk in range(count):
            with only_what_the_stage_holds(module, plan, route.placement[chunk]):
                chunks.weights(chunk, 0)
        state.commit(count - 1)


def check_program(seed):
    """Return how many of the batches took a path that needed a new plan."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    module = Program(rng).double()
    reference = copy.deepcopy(module)
    cuts = sorted(rng.sample(range(1, LAYERS), rng.randint(1, LAYERS - 1)))
    stages = rng.choice([count for count in range(1, LAYERS + 1) if (len(cuts) + 1) % count == 0][-2:])
    schedule = ("interleaved", "zero_bubble", "zero_bubble_v")[seed % 3]
    request = Request(stages, None, tuple(f"layers.{cut}" for cut in cuts), schedule=schedule, recompute=seed % 4 == 1)
    interceptor = Interceptor(module)
    plan = route = None
    repairs = 0
    for step in range(3):
        batch = torch.randn(2 + step, WIDTH, dtype=torch.float64)
        work = Work(module, batch, seed + step)
        if route is None:
            plan, route = StepPlanner(work, interceptor, RNG, request).cut(None, None)
        try:
            run_cut(work, interceptor, plan, route)
        except UnplannedError:
            repairs += 1
            step_planner = StepPlanner(work, interceptor, RNG, request)
            found = step_planner.cut(plan, route)
            plan, route = step_planner.generalise(plan, route, "") if found == (plan, route) else found
            run_cut(work, interceptor, plan, route)
        RNG.seed(seed + step)
        loss = reference(batch)
        loss.backward()
        torch.testing.assert_close(work.loss, loss.detach(), rtol=1e-12, atol=1e-12)
        torch.testing.assert_close(module.total, reference.total, rtol=1e-12, atol=1e-12)
        for (name, got), want in zip(module.named_parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(got.grad, want.grad, rtol=1e-10, atol=1e-12, msg=f"seed {seed}: {name}")
    return repairs


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(0, 120, 20))
def test_a_program_cut_anywhere_gives_the_loss_and_gradients_of_the_uncut_run(first_seed, monkeypatch):
    monkeypatch.setattr(DryRunner, "lagging_state", lambda *_: [])  # there is one micro-batch, so no state can lag
    with RNG.preserved():
        repairs = sum(map(check_program, range(first_seed, first_seed + 20)))
    assert repairs > 0, "no program took a new path, so the repair of routes went untested"


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, batch):
        hidden = self.layers[0](batch)
        view = hidden[:, :2]
        view += self.layers[1](batch)[:, :2]
        return hidden.sum()


def test_a_write_to_a_view_that_crossed_apart_from_its_base_is_never_missed():
    module = Aliased()
    step_planner = StepPlanner(Work(module, torch.ones(2, WIDTH), 0), Interceptor(module), RNG, Request(2, 1))
    with pytest.raises(CutError, match=r"test_replay.py:\d+ writes to the result of __getitem__.*clone"):
        step_planner.cut(None, None)
