"""Indices and masks: those that follow the batch's layout keep their overlap, and those that mix samples are seen."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from toy import on_ranks
from training import WIDTH
from whole_steps import SAMPLES, TOKENS, Net, assert_as_stock, both, padded, sample_mean

OUTLIER = 50.0


class Gate(nn.Linear):
    def forward(self, x, keep):
        return super().forward(x) * keep[..., None]


def gated(step):
    net = Net(step)
    net.gate = Gate(WIDTH, WIDTH)
    return net


def with_outliers():
    """Each mask below keeps every token of the first batches. Only the fourth, which has no check, shows the mixing."""
    batches = padded(5)
    for batch in batches:
        batch["ids"] = torch.arange(SAMPLES * TOKENS).view(SAMPLES, TOKENS)
    batches[3]["x"][:4, :, 0] = OUTLIER
    batches[3]["ids"][-1, 1] = batches[3]["ids"][0, 1]
    batches[3]["ids"][6, 2] = batches[3]["ids"][5, 2]
    return batches


def below_the_mean(batch):
    return batch["x"][..., 0] < batch["x"][..., 0].mean() + 20


def below_the_median(batch):
    return batch["x"][..., 0] < batch["x"][..., 0].median() + 20


def below_a_number_that_was_read(batch):
    return batch["x"][..., 0] < batch["x"][..., 0].mean().item() + 20


def within_capacity(batch):
    return (batch["x"][..., 0] == OUTLIER).cumsum(0) <= 2


def without_duplicates(batch):
    return (batch["ids"][:, None] == batch["ids"][None]).sum(1) == 1


def unlike_the_neighbour(batch):
    ids = batch["ids"]
    return (ids != ids[torch.arange(len(ids)) - 1]) | (len(ids) == 1)


def within_capacity_row_by_row(batch):
    taken, rows = 0, []
    for index in range(len(batch["x"])):
        taken = taken + (batch["x"][index, :, 0] == OUTLIER)
        rows.append(taken <= 2)
    return torch.stack(rows)


def in_a_layer(net, batch, keep):
    return sample_mean(net, {**batch, "x": net.gate(batch["x"], keep)})


def through_a_view(net, batch, keep):
    return sample_mean(net, {**batch, "x": batch["x"] * keep[..., None]})


def in_attention(net, batch, keep):
    x, mask = batch["x"] / OUTLIER, keep.unsqueeze(1) | torch.eye(TOKENS, dtype=torch.bool)
    return sample_mean(net, {**batch, "x": F.scaled_dot_product_attention(x, x, x, mask)})


def in_the_loss(net, batch, keep):
    return F.cross_entropy(net(batch["x"])[keep], batch["y"][keep])


def by_positions(net, batch, keep):
    return in_the_loss(net, batch, torch.where(keep))


MASKS = (
    *(below_the_median, below_a_number_that_was_read, without_duplicates, unlike_the_neighbour),
    *(within_capacity, within_capacity_row_by_row),
)
USES = in_a_layer, through_a_view, in_attention, in_the_loss, by_positions


@on_ranks((2, 1))
@pytest.mark.parametrize(
    ("mask", "use"), [*((below_the_mean, use) for use in USES), *((mask, in_a_layer) for mask in MASKS)]
)
def test_a_mask_that_mixes_samples_does_not_pass_by_luck(layout, mask, use):
    batches = with_outliers()
    assert [bool(mask(batch).all()) for batch in batches] == [True, True, True, False, True]
    assert_as_stock(*both(layout, lambda: gated(lambda net, batch: use(net, batch, mask(batch))), batches))


def own_rows(batch):
    return batch["mask"][torch.arange(len(batch["mask"]))[:, None], torch.arange(TOKENS)]


def own_places_in_all_tokens(batch):
    places = torch.arange(len(batch["y"]))[:, None] * TOKENS + batch["y"]
    return batch["mask"].flatten()[places]


def found_and_marked(batch):
    found, keep = batch["mask"].nonzero(), torch.zeros_like(batch["mask"])
    keep[found[:, 0], found[:, 1]] = True
    return keep


def built_twice_where_there_is_padding(batch):
    """transformers leaves out one of its two masks for a micro-batch with no padding."""
    masks = [own_rows(batch) for _ in range(1 if batch["mask"].all() else 2)]
    return masks[0]


@on_ranks((2, 1))
@pytest.mark.parametrize(
    ("mask", "use"),
    [
        (own_rows, in_a_layer),
        (own_places_in_all_tokens, in_a_layer),
        (found_and_marked, in_a_layer),
        (built_twice_where_there_is_padding, in_attention),
    ],
)
def test_an_index_that_picks_each_samples_own_rows_keeps_the_overlap(layout, mask, use):
    ours, stock = both(layout, lambda: gated(lambda net, batch: use(net, batch, mask(batch))))
    assert_as_stock(ours, stock)
    assert [len(output["micro_batch_losses"]["loss"]) for output in ours.outputs] == [8] * 3
