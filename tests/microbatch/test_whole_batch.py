"""The split check: what it keeps whole, what it lets overlap, what it notices later, and what it says."""

import inspect
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

import whole_steps as steps
from lightning_pp import AlignedDataModule, plan
from lightning_pp.errors import PipelineError
from lightning_pp.microbatch import tail
from toy import on_ranks
from training import CLASSES, WIDTH, loader, make_trainer, one_process, seeded, unwatched
from whole_steps import Net, assert_as_stock, both, error_of, micro_batches_of, padded, run


def with_dropout():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3), nn.Tanh())


def diffusion(net, batch):
    noise, times = torch.randn_like(batch["x"]), torch.rand(len(batch["x"]), 1, 1)
    errors = (net(batch["x"] * (1 - times) + noise * times) - noise[..., :CLASSES]).square().mean(-1)
    return (errors * batch["mask"]).sum() / batch["mask"].sum()


def random_mixup(net, batch):
    share, order = float(np.random.beta(2, 2)), torch.randperm(len(batch["x"]))
    return steps.sample_mean(net, {**batch, "x": share * batch["x"] + (1 - share) * batch["x"][order]})


@on_ranks((2, 1))
@pytest.mark.parametrize(
    ("step", "block", "rung"),
    [
        (steps.sample_mean, with_dropout, 1),
        (steps.token_mean, with_dropout, 2),
        (steps.contrastive, with_dropout, 3),
        (diffusion, None, 2),
        (random_mixup, with_dropout, 4),
    ],
    ids=["dropout", "dropout and tokens", "dropout and a tail", "diffusion", "mixup"],
)
def test_being_random_neither_costs_a_step_its_overlap_nor_hides_that_it_mixes_samples(layout, step, block, rung):
    ours = run(layout.folder, lambda: Net(step, block), padded(), 2)
    assert ours.rung == rung
    assert micro_batches_of(ours) == [1 if rung == 4 else 8] * 3
    assert ours.update.isfinite().all()


def beginning_late(later):
    """From the fourth batch on, which lies between two planned checks and in the middle of a window."""
    return lambda net, batch: (later if net.trainer.fit_loop.batch_idx >= 3 else steps.token_mean)(net, batch)


def root_in_time(net, batch):
    """The same calls in every batch, so that only the gradient's forecast can show the change."""
    return steps.token_mean(net, batch) ** (0.5 if net.trainer.fit_loop.batch_idx >= 3 else 1)


def spread_in_time(net, batch):
    losses = steps.token_losses(net, batch).mean(1)
    return losses.mean() + 5 * (net.trainer.fit_loop.batch_idx >= 3) * losses.var()


@on_ranks((2, 1))
@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.parametrize(
    "step",
    [beginning_late(steps.contrastive), beginning_late(steps.mixup), root_in_time, spread_in_time],
    ids=["a tail", "mixup", "a root", "a term that was weighted with 0"],
)
def test_a_change_between_two_checks_is_caught_in_its_first_batch(layout, step, accumulated):
    assert_as_stock(*both(layout, lambda: Net(step), padded(6), {"accumulate_grad_batches": accumulated}))


@on_ranks((2, 1))
def test_a_branch_before_the_layers_that_only_a_later_batch_takes_unevenly(layout):
    def step(net, batch):
        return steps.sample_mean(net, {**batch, "x": -batch["x"]} if batch["y"][0, 0] == 0 else batch)

    batches = padded(5)
    for batch in batches[:3]:
        batch["y"][:, 0] = 1
    assert_as_stock(*both(layout, lambda: Net(step), batches))


def squeezed(net, batch):
    return F.binary_cross_entropy_with_logits(net(batch["x"]).mean((1, 2)).squeeze(), batch["y"][:, 0] / 2)


def packed_row(net, batch):
    return steps.sample_mean(net, batch) * len(batch["offsets"])


def by_column_names(net, batch):
    return steps.sample_mean(net, {name: batch[name] for name in batch["names"]})


def with_edges(net, batch):
    sources, targets = batch["edges"]
    return steps.sample_mean(net, {**batch, "x": batch["x"].index_add(0, targets, batch["x"][sources])})


def three_axes(net, batch):
    return steps.sample_mean(net, {**batch, "x": batch["x"] + batch["positions"].sum(0)[..., None]})


def with_entry(name, value, samples=12):
    return [{**batch, name: value} for batch in padded(3, samples)]


ODD_BATCHES = {
    "squeeze": (squeezed, padded(3, 8)),
    "a packed row": (
        packed_row,
        [{"x": b["x"][:1], "y": b["y"][:1], "offsets": torch.tensor([0, 2, 3, 5])} for b in padded()],
    ),
    "column names": (by_column_names, with_entry("names", ["x", "y"], 2)),
    "a graph": (with_edges, with_entry("edges", torch.tensor([[0, 1, 5, 9, 11], [11, 3, 2, 0, 4]]))),
    "three axes": (three_axes, with_entry("positions", torch.arange(45.0).view(3, 3, 5) / 20, 3)),
    "a bare int": (lambda net, batch: steps.token_mean(net, padded()[batch]), [0, 1, 2]),
}


@on_ranks((2, 1))
@pytest.mark.parametrize("name", ODD_BATCHES)
def test_a_batch_that_cannot_be_split_trains_whole(layout, name):
    step, batches = ODD_BATCHES[name]
    ours, stock = both(layout, lambda: Net(step), batches)
    assert_as_stock(ours, stock)
    assert micro_batches_of(ours) == [1] * 3
    assert len(ours.warnings) == (torch.distributed.get_rank() == 0)


@on_ranks((2, 1))
def test_batch_norm_sees_the_whole_batch(layout):
    def block():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(steps.TOKENS), nn.Tanh())

    ours, stock = both(layout, lambda: Net(steps.sample_mean, block))
    assert_as_stock(ours, stock)
    torch.testing.assert_close(ours.module.state_dict(), stock.module.state_dict())


class Logging(Net):
    def __init__(self, states_weight):
        super().__init__(None)
        self.states_weight, self.kept = states_weight, []
        self.accuracy = torchmetrics.classification.MulticlassF1Score(CLASSES, ignore_index=-100)

    def training_step(self, batch, batch_idx):
        logits, tokens = self(batch["x"]).transpose(1, 2), batch["mask"].sum()
        loss = F.cross_entropy(logits, batch["labels"])
        self.accuracy(logits, batch["labels"])
        self.log_dict({"loss": loss, "perplexity": loss.exp(), "tokens": tokens.float(), "f1": self.accuracy})
        self.log_dict({"rows": float(len(logits)), "largest": logits.max(), "median": logits.median()})
        self.kept.append(logits.detach().argmax(1))
        return {"loss": loss, "loss_weight": tokens} if self.states_weight else loss


@on_ranks((2, 1))
@pytest.mark.parametrize("states_weight", [False, True])
def test_logs_and_metrics_have_the_whole_batchs_values(layout, states_weight):
    ours, stock = both(layout, lambda: Logging(states_weight))
    assert_as_stock(ours, stock)
    assert micro_batches_of(ours) == [8] * 3
    assert not ours.warnings
    torch.testing.assert_close(torch.cat(ours.module.kept), torch.cat(stock.module.kept))
    assert states_weight or len(ours.module.kept) == 3


@on_ranks((2, 1))
def test_a_log_that_is_too_large_to_join_costs_no_overlap_and_is_named_once(layout):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tail, "LARGEST_SPARE_JOIN", 100)
        ours, stock = both(layout, lambda: Logging(False))
    assert error_of(ours, stock) < 1e-4
    assert micro_batches_of(ours) == [8] * 3
    assert ours.logs["perplexity"] == pytest.approx(stock.logs["perplexity"], rel=1e-5)
    assert ours.module.accuracy.compute() == stock.module.accuracy.compute()
    assert sum("logs 'median' as a mean" in text for text in ours.warnings) == (torch.distributed.get_rank() == 0)


@on_ranks((2, 1))
@pytest.mark.parametrize("step", [steps.token_mean, steps.contrastive], ids=["sums", "a tail"])
def test_a_micro_batchs_loss_is_what_the_step_returns_for_it_alone(layout, step):
    batch = padded(2)[1]
    ours = run(layout.folder, lambda: Net(step), [batch], 2, micro_batches=3)
    net = seeded(lambda: Net(step))
    alone = [step(net, {name: value[start : start + 4] for name, value in batch.items()}) for start in (0, 4, 8)]
    torch.testing.assert_close(ours.outputs[0]["micro_batch_losses"]["loss"], torch.stack(alone).detach())


@on_ranks((2, 1))
def test_sums_take_no_second_forward(layout):
    computed = unwatched(rows=Counter())

    class Counting(nn.Linear):
        def forward(self, hidden):
            computed.rows[net.trainer.fit_loop.batch_idx] += len(hidden)
            return super().forward(hidden)

    net = Net(steps.two_denominators, lambda: Counting(WIDTH, WIDTH))
    ours = run(layout.folder, lambda: net, padded(4), 2, schedule="1f1b", cuts=["blocks.2"])
    assert ours.rung == 2
    assert computed.rows[3] == 2 * steps.SAMPLES


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


@on_ranks((2, 1))
def test_one_message_gives_the_line_the_cost_and_the_remedy(layout):
    ours = run(layout.folder, lambda: Net(steps.mixup), padded(), 2)
    if torch.distributed.get_rank() == 0:
        (message,) = ours.warnings
        assert f"whole_steps.py:{line_of(steps.mixup, 'roll')}" in message
        assert "idle 50% of the time" in message
        assert "`on_after_batch_transfer`" in message


@on_ranks((2, 1))
def test_where_warnings_are_errors_every_rank_raises(layout):
    trainer = make_trainer(2, layout.folder, limit_val_batches=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="lightning_pp")
        with pytest.raises((UserWarning, PipelineError), match="runs its batches whole"):
            trainer.fit(Net(steps.mixup), loader(padded()))


@on_ranks((2, 1))
def test_a_whole_batch_that_does_not_fit_is_an_error_that_lists_the_choices(layout):
    batches = padded(2, samples=512)
    limit = 1.5 * max(stage.memory for stage in plan(Net(steps.token_mean), batches[0], stages=2).stages)
    assert run(layout.folder, lambda: Net(steps.token_mean), batches, 2, memory_limit=limit, schedule="auto").rung == 2
    with pytest.raises(PipelineError, match=r"(?s)roll.*does not fit.*whole_batch=False.*accumulate_grad_batches"):
        run(layout.folder, lambda: Net(steps.mixup), batches, 2, memory_limit=limit, schedule="auto")


@on_ranks((2, 1))
def test_a_tail_recomputes_where_the_activations_do_not_fit(layout):
    def block():
        return nn.Sequential(nn.Linear(WIDTH, 256), nn.Tanh(), nn.Linear(256, WIDTH))

    batches = padded(2, samples=64)
    roomy = max(stage.memory for stage in plan(Net(steps.contrastive, block), batches[0], stages=2).stages)
    ours, stock = both(layout, lambda: Net(steps.contrastive, block), batches, memory_limit=0.6 * roomy)
    assert_as_stock(ours, stock)
    assert ours.rung == 3


@on_ranks((2, 1))
@pytest.mark.parametrize(
    ("step", "options", "warns"),
    [
        (steps.mixup, {}, True),
        (steps.dice, {"whole_batch": False}, False),
        (steps.dice, {"bitwise": True}, True),
        (steps.sample_mean, {"bitwise": True}, False),
    ],
    ids=["stated micro-batches", "whole_batch=False", "bitwise", "bitwise with a mean"],
)
def test_micro_batches_that_stay_apart_are_batches_of_their_own(layout, step, options, warns):
    ours = run(layout.folder, lambda: Net(step), padded(), 2, micro_batches=4, **options)
    torch.testing.assert_close(ours.module.state_dict(), one_process(lambda: Net(step), padded()).weights)
    is_said = warns and torch.distributed.get_rank() == 0
    assert ["% off the whole batch's" in message for message in ours.warnings] == [True] * is_said


@on_ranks((1, 2), (2, 2))
@pytest.mark.parametrize("step", [steps.token_mean, steps.two_denominators, steps.dice], ids=lambda s: s.__name__)
def test_an_aligned_data_modules_counts_span_the_global_batch(layout, step):
    batches = padded(3, samples=8)
    rows = [{name: value[row] for name, value in batch.items()} for batch in batches for row in range(8)]
    data, net = (
        AlignedDataModule(rows, global_batch_size=8, micro_batch_size=2, shuffle=False),
        seeded(lambda: Net(step)),
    )
    trainer = make_trainer(layout.stages * 2, layout.folder, {"stages": layout.stages}, limit_val_batches=0)
    trainer.fit(net, datamodule=data)
    torch.testing.assert_close(net.state_dict(), one_process(lambda: Net(step), batches, 1).weights)


@pytest.mark.parametrize(
    ("step", "rung", "micro_batches"),
    [(steps.sample_mean, 1, 8), (steps.token_mean, 2, 8), (steps.contrastive, 3, 8), (steps.mixup, 4, 1)],
)
def test_plan_reports_the_rung(step, rung, micro_batches):
    summary = plan(Net(step), padded()[1], stages=2)
    assert (summary.rung, summary.micro_batches) == (rung, micro_batches)
    assert f"Rung {rung}," in str(summary)
    assert plan(Net(step), padded()[1], stages=2, whole_batch=False).rung is None
