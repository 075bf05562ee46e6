"""With default options a run gives what the stock Trainer gives on the same batches, whatever the loss."""

import functools
import random

import pytest
import torch

import whole_steps as steps
from launching import launch
from toy import on_ranks
from whole_steps import Net, assert_as_stock, both, error_of, padded, run

RUNGS = {
    steps.sample_mean: 1,
    steps.token_mean: 2,
    steps.masked_mean: 2,
    steps.selected_mean: 2,
    steps.summed: 2,
    steps.class_weights: 2,
    steps.two_denominators: 2,
    steps.root_of_a_mean: 2,
    steps.dice: 3,
    steps.contrastive: 3,
    steps.stacked_pairs: 4,  # `chunk(2)` fails on a micro-batch of one sample
    steps.hardest_half: 3,
    steps.mixup: 4,
    steps.standardised_inputs: 4,
    steps.branch_on_the_first_row: 2,
}
ONE_OF_EACH_KIND = [steps.token_mean, steps.two_denominators, steps.root_of_a_mean, steps.contrastive, steps.mixup]
WINDOWS = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05}
FLAGS = {"plain": {}, "windows": WINDOWS, "bf16": {"precision": "bf16-mixed", **WINDOWS}}
BF16_ROUNDING = 4 * torch.finfo(torch.bfloat16).eps


def name_of(step):
    return step.__name__


@on_ranks((2, 1), (3, 1), in_turn=True)
@pytest.mark.parametrize("step", RUNGS, ids=name_of)
def test_training_and_validation_are_the_stock_trainers_on_the_cheapest_rung(layout, step):
    ours, stock = both(layout, lambda: Net(step), validation=padded(2, seed=2))
    assert_as_stock(ours, stock)
    assert ours.rung == RUNGS[step]
    assert ours.rung == 4 or not ours.warnings
    assert len(ours.outputs[-1]["micro_batch_losses"]["loss"]) == (1 if ours.rung == 4 else 8)


@on_ranks((2, 1))
@pytest.mark.parametrize("step", ONE_OF_EACH_KIND, ids=name_of)
def test_accumulation_and_clipping(layout, step):
    assert_as_stock(*both(layout, lambda: Net(step), padded(4, lucky=True), WINDOWS))


@on_ranks((2, 1))
@pytest.mark.parametrize("step", ONE_OF_EACH_KIND, ids=name_of)
def test_bf16_mixed(layout, step):
    ours, stock = both(layout, lambda: Net(step), padded(4), FLAGS["bf16"])
    assert error_of(ours, stock) < BF16_ROUNDING
    assert (ours.rung == 4) == (RUNGS[step] == 4)


@on_ranks((2, 1))
@pytest.mark.parametrize("step", [steps.masked_mean, steps.contrastive, steps.mixup], ids=name_of)
def test_micro_batches_that_are_kept_apart_would_fail_these_comparisons(layout, step):
    ours, stock = both(layout, lambda: Net(step), padded(4), FLAGS["bf16"], whole_batch=False)
    assert not error_of(ours, stock) < 3 * BF16_ROUNDING


@on_ranks((2, 1))
@pytest.mark.parametrize(
    "options",
    [{"schedule": "1f1b"}, {"schedule": "interleaved", "recompute": True}, {"delay_loss_scaling": False}],
    ids=str,
)
@pytest.mark.parametrize("step", [steps.two_denominators, steps.root_of_a_mean, steps.contrastive], ids=name_of)
def test_stated_micro_batches_of_uneven_sizes_and_other_options(layout, step, options):
    batches = [*padded(2), *padded(2, samples=7)[1:]]
    assert_as_stock(*both(layout, lambda: Net(step), batches, micro_batches=5, **options))


@functools.cache
def with_two_replicas(flags, strategy):
    ranks, options = (2, {}) if strategy else (4, {"stages": 2, "micro_batches": None})
    common = {"batches": padded(8, lucky=True), "flags": FLAGS[flags], "validation": padded(2, seed=2), **options}

    def work(folder):
        runs = {s: run(folder, lambda s=s: Net(s), ranks=ranks, strategy=strategy, **common) for s in ONE_OF_EACH_KIND}
        return {step: each._replace(module=None) for step, each in runs.items()}

    return launch(ranks, work)


@pytest.mark.slow
@pytest.mark.parametrize("step", ONE_OF_EACH_KIND, ids=name_of)
@pytest.mark.parametrize("flags", ["windows", "bf16"])
def test_replicas_give_what_ddp_gives(flags, step):
    stock = with_two_replicas(flags, "ddp")[0][step]
    for ours in (of_rank[step] for of_rank in with_two_replicas(flags, None)):
        assert error_of(ours, stock) < (BF16_ROUNDING if flags == "bf16" else 1e-4)
        assert ours.logs["val"] == pytest.approx(stock.logs["val"], rel=BF16_ROUNDING if flags == "bf16" else 1e-5)


VALUES = [
    lambda logits, batch: torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["y"], reduction="none"),
    lambda logits, batch: (logits - batch["x"][..., :3]).square().mean(-1),
    lambda logits, batch: logits.softmax(-1)[..., 0],
]
MASKS = [
    lambda logits, batch: torch.ones_like(batch["mask"]),
    lambda logits, batch: batch["mask"],
    lambda logits, batch: batch["y"] > 0,
    lambda logits, batch: logits[..., 0] > logits[..., 1] - 0.05,
]
REDUCTIONS = [
    lambda values, mask: (values * mask).mean(),
    lambda values, mask: (values * mask).sum() / 30,
    lambda values, mask: (values * mask).sum() / len(values),
    lambda values, mask: (values * mask).sum() / (mask.sum() + 1),
    lambda values, mask: values[mask].sum() / max(1, int(mask.sum())),
    lambda values, mask: ((values * mask).sum(1) / mask.sum(1).clamp(min=1)).mean(),
    lambda values, mask: ((values * mask).sum(0) / mask.sum(0).clamp(min=1)).square().mean(),
    lambda values, mask: torch.where(mask, values, 0).max(),
    lambda values, mask: (values * mask).flatten().logsumexp(0),
    lambda values, mask: (values + mask).norm() / 10,
    lambda values, mask: (values + mask).var(),
    lambda values, mask: (values * mask).sum(1).cumsum(0).mean() / 20,
]
OUTER = [lambda x: x, lambda x: x, lambda x: (x + 0.1).sqrt(), torch.log1p, lambda x: (x - 1).square() / 2]
MERGES = [torch.add, torch.add, torch.mul, lambda first, second: first / (1 + second)]


def drawn_step(seed):
    draw = random.Random(seed)
    terms = [[draw.choice(kind) for kind in (VALUES, MASKS, REDUCTIONS, OUTER)] for _ in range(draw.randint(1, 3))]
    merge = draw.choice(MERGES)

    def step(net, batch):
        logits = net(batch["x"])
        return functools.reduce(
            merge, [outer(reduce(of(logits, batch), mask(logits, batch))) for of, mask, reduce, outer in terms]
        )

    return step


@on_ranks((2, 1))
@pytest.mark.parametrize("seed", range(16))
def test_a_loss_drawn_from_reductions_masks_and_outer_functions(layout, seed):
    # Seed 6 diverges to a loss of 3e5, which magnifies float32's rounding by an amount that depends on the CPU.
    flags = {"accumulate_grad_batches": 1 + seed % 2, "precision": "64-true" if seed == 6 else "32-true"}
    ours, stock = both(layout, lambda: Net(drawn_step(seed)), padded(4, 6 + seed % 5, seed, lucky=seed % 3 > 0), flags)
    assert_as_stock(ours, stock)
    assert ours.rung < 4
