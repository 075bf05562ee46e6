"""A penalty over the weights is computed where the weights are, with the stock Trainer's results."""

import functools

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightning_pp
from lightning_pp.placeholders.terms import Term
from toy import on_ranks
from training import Stack, labelled


def added_in_place(net, step):
    weights = list(net.parameters())
    total = weights[0].abs().sum()
    for weight in weights:
        total += weight.abs().sum()
    return total


def mixed_with_a_number_later(net, step):
    parts = [weight.abs() for weight in net.parameters()]
    return sum((part * torch.tensor(2.0) if step >= 2 else part).sum() for part in parts)


def changed_through_a_view_later(net, step):
    for weight in net.parameters() if step == 2 else ():
        weight.data.mul_(0.5)
    return sum(weight.data.norm() for weight in net.parameters())


MOVED = {
    "squares": lambda net, step: sum(p.pow(2).sum() for p in net.parameters()),
    "stacked": lambda net, step: torch.stack([torch.linalg.norm(p.float().flatten()) for p in net.parameters()]).sum(),
    "two terms": lambda net, step: sum(p.abs().sum() + step * (p * p).mean() for p in net.parameters()).sqrt(),
    "in place": added_in_place,
    "after a warm-up": lambda net, step: sum((p**2).sum() for p in net.parameters()) if step >= 2 else 0,
    "every other step": lambda net, step: sum(torch.norm(p, 1) for p in net.parameters()) if step % 2 == 0 else 0,
}
COPIED = {
    "concatenated": lambda net, step: torch.cat([p.view(-1) for p in net.parameters()]).norm(),
    "annealed inside": lambda net, step: sum((p.abs() * (1 + step)).sum() for p in net.parameters()),
    "another use later": mixed_with_a_number_later,
    "changed later": changed_through_a_view_later,
}


class Penalised(Stack):
    def __init__(self, penalty=MOVED["squares"], recomputes=False):
        super().__init__()
        self.penalty, self.recomputes = penalty, recomputes

    def training_step(self, batch, batch_idx):
        hidden = batch[0]
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False) if self.recomputes else block(hidden)
        loss = F.cross_entropy(self.head(hidden), batch[1])
        penalty = self.penalty(self, self.global_step)
        self.log("penalty", penalty + 0.0)
        self.log("total", total := loss + 0.05 * penalty)
        return total

    def validation_step(self, batch, batch_idx):
        self.log("validated", F.cross_entropy(self(batch[0]), batch[1]) + self.penalty(self, self.global_step))


class Held(L.Callback):
    def on_train_end(self, trainer, module):
        self.names = {name for name, p in module.named_parameters() if type(p) is nn.Parameter}
        self.states = len(trainer.optimizers[0].state)
        self.overlaps = trainer.strategy._run.steps.pipeline.router.standings["training_step"].compiled is not None


def assert_as_stock(layout, make, steps=4, flags=None, **options):
    """Return how many weights the stage holds, of ten, or None if the step has ended up in lockstep."""
    batches, held, flags = labelled(steps * layout.replicas), Held(), flags or {}
    record = layout.fit(make, batches, labelled(layout.replicas), {**flags, "callbacks": [held]}, **options)
    groups = [batches[at : at + layout.replicas] for at in range(0, len(batches), layout.replicas)]
    stock = layout.alone(make, [tuple(map(torch.cat, zip(*group, strict=True))) for group in groups], **flags)
    torch.testing.assert_close(record.module.state_dict(), stock.module.state_dict(), rtol=1e-5, atol=1e-6)
    for name in ("penalty", "total") if layout.replicas == 1 else ():
        assert record.metrics[name] == pytest.approx(stock.metrics[name], rel=1e-5)
    assert held.states == len(held.names)
    return len(held.names) if held.overlaps else None


def in_halves(layout, make, **options):
    return assert_as_stock(layout, make, cuts=["blocks.2"], schedule="1f1b", **options)


@on_ranks((2, 1))
@pytest.mark.parametrize("name", MOVED)
def test_no_stage_gets_a_copy_of_another_stages_weights(layout, name):
    assert in_halves(layout, functools.partial(Penalised, MOVED[name])) in (4, 6)


@on_ranks((2, 1))
@pytest.mark.parametrize("name", COPIED)
def test_any_other_use_of_the_weights_is_still_right(layout, name):
    held = in_halves(layout, functools.partial(Penalised, COPIED[name]), steps=7 if "annealed" in name else 4)
    assert held or name == "changed later"


@on_ranks((2, 1), (2, 2))
def test_terms_with_several_chunks_and_a_window(layout):
    cuts, flags = ["blocks.1", "blocks.2", "blocks.3"], {"accumulate_grad_batches": 2}
    make = functools.partial(Penalised, MOVED["two terms"])
    assert assert_as_stock(layout, make, flags=flags, cuts=cuts, recompute=True) in (4, 6)


@on_ranks((2, 1))
def test_terms_of_checkpointed_blocks(layout):
    assert in_halves(layout, functools.partial(Penalised, recomputes=True)) in (4, 6)


@on_ranks((2, 1))
def test_the_dry_run_rules_out_a_term_that_gives_other_results(layout):
    compute = Term.compute
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Term, "compute", lambda term, weight: 2 * compute(term, weight))
        assert in_halves(layout, Penalised) in (4, 10)


def test_a_plan_counts_each_term_at_its_layer():
    class Wide(Stack):
        def training_step(self, batch, batch_idx):
            return self.blocks(batch).mean() + sum(p.pow(2).sum() for p in self.blocks.parameters())

    with torch.device("meta"):
        model = Wide()
        model.blocks = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
    assert lightning_pp.plan(model, torch.ones(16, 1024), stages=2, schedule="1f1b").cuts == ("blocks.4",)
