"""Indices and masks: those that follow the batch's layout keep their overlap, and those that mix samples are seen."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from toy import on_ranks
from training import CLASSES, WIDTH
from whole_steps import SAMPLES, TOKENS, Net, assert_as_stock, both, micro_batches_of, padded, sample_mean

OUTLIER = 50.0


class Gate(nn.Linear):
    def forward(self, x, keep):
        return super().forward(x) * keep[..., None]


class Masking(nn.Linear):
    """It computes its mask itself, as a router does."""

    def forward(self, batch, mask):
        return super().forward(batch["x"]) * mask(batch)[..., None]


class Experts(nn.Module):
    """It counts and sorts the tokens of all samples, but drops none."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(CLASSES, WIDTH, WIDTH) / WIDTH)

    def forward(self, x, choices):
        tokens, choices = x.flatten(0, 1), choices.flatten()
        order, counts = choices.argsort(stable=True), F.one_hot(choices, CLASSES).sum(0)
        groups = tokens[order].split(counts.tolist())
        results = [(groups[int(at)] @ self.weight[at].squeeze(0)).relu() for at in (counts > 0).nonzero()]
        return torch.cat(results)[order.argsort()].view_as(x)


def with_layer(layer, step):
    net = Net(step)
    net.gate = layer
    return net


def gated(step):
    return with_layer(Gate(WIDTH, WIDTH), step)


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


def below_an_integer_that_was_read(batch):
    return batch["x"][..., 0] < int(batch["x"][..., 0].median()) + 20


def below_the_mean_in_numpy(batch):
    values = batch["x"][..., 0].cpu().numpy()
    return torch.from_numpy(values < values.mean() + 20)


def without_duplicates_in_python(batch):
    ids = batch["ids"][:, 1].tolist()
    return torch.tensor([ids.count(each) == 1 for each in ids]).unsqueeze(1).expand(-1, TOKENS)


def not_among_the_first_tokens(batch):
    return ~torch.isin(batch["ids"] + 1000 * (batch["x"][..., 0] != OUTLIER) + TOKENS, batch["ids"][:, 0])


def not_after_an_outlier(batch):
    return ~(batch["x"][..., 0] == OUTLIER).roll(TOKENS)


def early_or_ordinary(batch):
    return (batch["x"][..., 0] == OUTLIER) * torch.arange(len(batch["x"]))[:, None] < 2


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
    *(within_capacity, within_capacity_row_by_row, below_an_integer_that_was_read, below_the_mean_in_numpy),
    *(without_duplicates_in_python, not_among_the_first_tokens, not_after_an_outlier, early_or_ordinary),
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


def outside_the_top(batch):
    values = batch["x"][..., 0]
    return values > values.flatten().topk(2).values[-1] - 30


def of_a_place_that_is_not_crowded(batch):
    is_open = (batch["x"][..., 0] == OUTLIER).sum(0) <= 2
    return is_open.expand(len(batch["x"]), -1)


def with_room_left(batch):
    """It ends in `> 0`, as a search for the experts that have any tokens does."""
    has_room = (batch["x"][..., 0] == OUTLIER).sum(0).neg_().add_(3) > 0
    return has_room.expand(len(batch["x"]), -1)


@on_ranks((2, 1))
@pytest.mark.parametrize(
    "mask",
    [
        *(within_capacity, below_the_mean, without_duplicates, outside_the_top),
        *(of_a_place_that_is_not_crowded, with_room_left),
    ],
)
def test_nor_does_one_inside_a_layer(layout, mask):
    def step(net, batch):
        return sample_mean(net, {**batch, "x": net.gate(batch, mask)})

    batches = with_outliers()
    assert [bool(mask(batch).all()) for batch in batches] == [True, True, True, False, True]
    assert_as_stock(*both(layout, lambda: with_layer(Masking(WIDTH, WIDTH), step), batches))


def assert_overlaps(ours, stock):
    assert_as_stock(ours, stock)
    assert micro_batches_of(ours) == [8] * 3


@on_ranks((2, 1))
def test_experts_without_a_capacity_keep_the_overlap(layout):
    def step(net, batch):
        return sample_mean(net, {**batch, "x": net.gate(batch["x"], batch["y"])})

    assert_overlaps(*both(layout, lambda: with_layer(Experts(), step)))


def own_rows(batch):
    return batch["mask"][torch.arange(len(batch["mask"]))[:, None], torch.arange(TOKENS)]


def own_places_in_all_tokens(batch):
    places = torch.arange(len(batch["y"]))[:, None] * TOKENS + batch["y"]
    return batch["mask"].flatten()[places]


def found_and_marked(batch):
    found, keep = batch["mask"].nonzero(), torch.zeros_like(batch["mask"])
    keep[found[:, 0], found[:, 1]] = True
    return keep


def picked_from_all_places(batch):
    places = torch.arange(batch["mask"].numel())[batch["mask"].flatten()]
    keep = torch.zeros_like(batch["mask"]).flatten()
    keep[places] = True
    return keep.view_as(batch["mask"])


def with_a_squeezed_start(batch):
    """mBART shifts its labels this way. Some of the micro-batches have one row."""
    keep = batch["mask"].clone()
    keep[:, 0] = batch["mask"][:, 1:2].squeeze()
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
        (with_a_squeezed_start, in_a_layer),
        (picked_from_all_places, in_a_layer),
        (built_twice_where_there_is_padding, in_attention),
    ],
)
def test_an_index_that_picks_each_samples_own_rows_keeps_the_overlap(layout, mask, use):
    assert_overlaps(*both(layout, lambda: gated(lambda net, batch: use(net, batch, mask(batch)))))
