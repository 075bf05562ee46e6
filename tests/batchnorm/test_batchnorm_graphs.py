"""Branching graphs of norms on several ranks, against `nn.BatchNorm` in one process on all ranks' samples.

The other tests of batch norm take their graphs and their reference from here.
"""

import copy
import random
from datetime import timedelta
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_pp._compat.old_python import add_note
from lightning_pp.batchnorm import OrderedSyncBatchNorm
from lightning_pp.batchnorm.chain import Chain
from lightning_pp.batchnorm.errors import BatchNormError
from toy import on_ranks

WIDTH = 3
TWO, THREE = (1, 2), (1, 3)


def join():
    """This rank's number. The timeout turns a hang into a failure."""
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=timedelta(seconds=20))
    return dist.get_rank()


class Node(NamedTuple):
    """A call of a norm on an earlier value. Value 0 is the input. The other fields hold ranks."""

    layer: str
    source: int = 0
    unused: tuple = ()  # the loss leaves this value out
    detached: tuple = ()
    skipped: tuple = ()
    empty: tuple = ()
    no_grad: tuple = ()


class Region(NamedTuple):
    reentrant: bool
    parts: list


def nodes_of(parts):
    return [node for part in parts for node in (nodes_of(part.parts) if isinstance(part, Region) else [part])]


class Graph(nn.Module):
    def __init__(self, parts, **options):
        super().__init__()
        torch.manual_seed(0)
        self.parts, self.nodes = parts, nodes_of(parts)
        self.norms = nn.ModuleDict({node.layer: nn.BatchNorm1d(WIDTH, **options) for node in self.nodes})
        self.mixers = nn.ParameterList(torch.randn(WIDTH, WIDTH) for _ in self.nodes)
        for parameter in self.norms.parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)
        self.double()

    def forward(self, x, rank=None):
        rank = dist.get_rank() if rank is None else rank
        return self.loss([x, *self.run(self.parts, rank, x)], rank)

    def run(self, parts, rank, *known):
        values = list(known)
        for part in parts:
            if isinstance(part, Region):
                values += checkpoint(self.run, part.parts, rank, *values, use_reentrant=part.reentrant)
            elif rank in part.skipped:
                values.append(values[part.source] * 2)
            else:
                inner = self.before(part, values, rank)
                with torch.set_grad_enabled(torch.is_grad_enabled() and rank not in part.no_grad):
                    output = self.norms[part.layer](inner)
                values.append(self.after(part, output, rank))
        return tuple(values[len(known) :])

    def before(self, node, values, rank):
        mixed = values[node.source] @ self.mixers[len(values) - 1]
        return mixed[:0] if rank in node.empty else mixed

    def after(self, node, output, rank):
        return (output.detach() if rank in node.detached else output).tanh()

    def loss(self, values, rank):
        used = [value for node, value in zip(self.nodes, values[1:], strict=True) if rank not in node.unused]
        return sum(((value + 1) ** 3).sum() for value in [values[0], *used])

    def together(self, inputs):
        """The reference: each rank's loss, with every norm called once on the samples of all ranks that reach it."""
        values = [[x] for x in inputs]
        for node in self.nodes:
            given = {r: self.before(node, own, r) for r, own in enumerate(values) if r not in node.skipped}
            given = {rank: x.detach() if rank in node.no_grad else x for rank, x in given.items()}
            if given:
                joint = self.norms[node.layer](torch.cat(list(given.values())))
                outputs = dict(zip(given, joint.split([len(x) for x in given.values()]), strict=True))
            for rank, own in enumerate(values):
                if rank in given:
                    own.append(
                        self.after(node, outputs[rank].detach() if rank in node.no_grad else outputs[rank], rank)
                    )
                else:
                    own.append(own[node.source] * 2)
        return [self.loss(own, rank) for rank, own in enumerate(values)]


def pair(parts, **options):
    """A converted graph and its reference."""
    join()
    reference = Graph(parts, **options)
    return OrderedSyncBatchNorm.convert(copy.deepcopy(reference)), reference


def draw(seed=0, sizes=(4, 6, 3)):
    """Every rank's input."""
    generator = torch.Generator().manual_seed(seed)
    sizes = sizes[: dist.get_world_size()]
    return [torch.randn(n, WIDTH, generator=generator, dtype=torch.float64).requires_grad_() for n in sizes]


def twins(inputs):
    return inputs[dist.get_rank()].detach().requires_grad_()


def gradients(model):
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


def assert_alike(model, reference):
    total = gradients(model)
    dist.all_reduce(total)
    assert_close(total, gradients(reference))
    assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))


def check_step(model, reference, seed=0, sizes=(4, 6, 3)):
    rank, inputs = dist.get_rank(), draw(seed, sizes)
    loss = model(x := twins(inputs))
    loss.backward()
    losses = reference.together(inputs)
    sum(losses).backward()
    assert_alike(model, reference)
    assert_close(loss, losses[rank])
    assert_close(x.grad, inputs[rank].grad)
    return x


def around(**b):
    return [Node("A"), Node("B", 1, **b), Node("C", 1)]


CASES = {
    "plain": around(),
    "unused on one rank": around(unused=(1,)),
    "detached on one rank": around(detached=(0,)),
    "without autograd on one rank": around(no_grad=(0,)),
    "unused on every rank": around(unused=(0, 1, 2)),
    "last unused on one rank": [Node("A"), Node("B", 1, unused=(0,))],
    "called twice": [Node("A"), Node("B", 1, unused=(0,)), Node("A", 2, unused=(0,))],
    "skipped by one rank": around(skipped=(1,)),
    "first skipped": [Node("A", skipped=(0,)), Node("B", 1)],
    "head skipped": [Node("A"), Node("head", 1, skipped=(0,))],
    "all skipped by one rank": [Node("A", skipped=(1,)), Node("B", 1, skipped=(1,))],
    "each skips another": [Node("A", skipped=(0,)), Node("B", 1, skipped=(1,)), Node("C", 2)],
    "no samples on one rank": around(empty=(1,)),
    "no samples on any rank": around(empty=(0, 1, 2)),
}
WRAPPINGS = {
    "whole": lambda parts, reentrant: [Region(reentrant, parts)],
    "each": lambda parts, reentrant: [Region(reentrant, [part]) for part in parts],
    "nested": lambda parts, reentrant: [Region(reentrant, [parts[0], Region(reentrant, parts[1:])])],
    "mixed": lambda parts, reentrant: [Region(reentrant, [parts[0], Region(not reentrant, parts[1:])])],
}


@on_ranks(TWO, THREE)
@pytest.mark.parametrize("case", CASES)
def test_as_one_process(layout, case):
    model, reference = pair(CASES[case])
    for seed in range(2):
        check_step(model, reference, seed)


@on_ranks(TWO)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_recomputation_changes_nothing_and_moves_statistics_once(layout, wrapping, reentrant):
    for parts in CASES.values():
        check_step(*pair(WRAPPINGS[wrapping](parts, reentrant), momentum=None))


@on_ranks(TWO)
def test_an_unused_output_still_gives_its_input_a_gradient(layout):
    model, reference = pair([Node("B", unused=(1,))])
    check_step(model, reference)
    assert model.mixers[0].grad.abs().min() > 1e-3


@on_ranks(TWO)
def test_an_output_that_no_rank_uses_gives_no_gradient(layout):
    model, reference = pair(CASES["unused on every rank"])
    check_step(model, reference)
    assert [p.grad is None for p in model.parameters()] == [p.grad is None for p in reference.parameters()]


@on_ranks(TWO)
def test_statistics_stay_when_no_rank_has_samples(layout):
    model, reference = pair(CASES["no samples on any rank"])
    check_step(model, reference)
    assert model.norms.B.running_mean.tolist() == [0] * WIDTH
    assert model.norms.B.running_var.tolist() == [1] * WIDTH


@on_ranks(TWO)
def test_control_without_the_chain_an_unused_output_goes_wrong(layout):
    add = Chain.add

    def add_unchained(chain, *arguments):
        return add(Chain(torch.device("cpu")), *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Chain, "add", add_unchained)
        check_step(*pair(CASES["plain"]))
        with pytest.raises(BatchNormError, match=r"Replica 1 gave samples to `norms\.B`, but its backward did not"):
            check_step(*pair(CASES["unused on one rank"]))


def random_graph(chance, ranks):
    def some(share):
        return tuple(rank for rank in range(ranks) if chance.random() < share)

    names = [chance.choice("ABCDEFGH") for _ in range(chance.randint(2, 8))]
    nodes = []
    for place, name in enumerate(names):
        # Which of a layer's several calls a rank has skipped, no rank could tell.
        skipped = some(0.2) if names.count(name) == 1 else ()
        nodes.append(Node(name, chance.randint(0, place), some(0.5), some(0.1), skipped, some(0.1)))

    def wrap(nodes, depth):
        parts = []
        while nodes:
            length = chance.randint(1, len(nodes))
            taken, nodes = nodes[:length], nodes[length:]
            parts += [Region(chance.random() < 0.5, wrap(taken, depth - 1))] if chance.random() < 0.2 * depth else taken
        return parts

    return wrap(nodes, 2)


@on_ranks(TWO, THREE)
def test_random_graphs(layout):
    join()
    for seed in range(60):
        chance = random.Random(f"{seed} {layout.replicas}")
        parts = random_graph(chance, layout.replicas)
        try:
            check_step(*pair(parts), seed, [chance.choice([0, 2, 3, 7]) for _ in range(3)])
        except Exception as error:
            add_note(error, f"seed {seed}: {parts}")
            raise
