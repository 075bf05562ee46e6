"""Seeds, thresholds and sizes that belong to the batch as a whole, also where the first batch hides that."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from toy import on_ranks
from whole_steps import Net, assert_as_stock, both, padded, sample_mean, token_losses


def denoising(net, batch, noise):
    return F.mse_loss(net(batch["x"] + noise), noise[..., :3])


def own_generator(net, batch):
    return denoising(net, batch, torch.randn(batch["x"].shape, generator=torch.Generator().manual_seed(3)))


def kept_generator(net, batch):
    return denoising(net, batch, torch.randn(batch["x"].shape, generator=net.generator))


def reseeded_torch(net, batch):
    with torch.random.fork_rng():
        torch.manual_seed(3)
        noise = torch.randn_like(batch["x"])
    return denoising(net, batch, noise)


def reseeded_numpy(net, batch):
    np.random.seed(3)
    return denoising(net, batch, torch.tensor(np.random.randn(*batch["x"].shape), dtype=torch.float32))


def outliers_clamped(net, batch):
    losses = token_losses(net, batch) * (1 + 100 * (batch["mask"].sum(1, keepdim=True) == 1))
    return losses.clamp(max=30 * losses.mean().item() / (1 + 9 * net.global_step)).mean()


def scaled_by_a_floor(net, batch):
    gaps = (~batch["mask"]).sum(1, keepdim=True)
    return (token_losses(net, batch) * (1 + gaps) / max(1.0, gaps.max().item())).mean()


def scaled_by_the_shortest(net, batch):
    lengths = batch["mask"].sum(1)
    return (token_losses(net, batch) / (1 + min(lengths.tolist()))).mean()


class Seeded(Net):
    def __init__(self, step):
        super().__init__(step)
        self.generator = torch.Generator().manual_seed(5)


@on_ranks((2, 1))
@pytest.mark.parametrize(
    "step",
    [
        own_generator,
        kept_generator,
        reseeded_torch,
        reseeded_numpy,
        outliers_clamped,
        scaled_by_a_floor,
        scaled_by_the_shortest,
    ],
)
def test_as_stock(layout, step):
    assert_as_stock(*both(layout, lambda: Seeded(step), padded(lucky=True), validation=padded(lucky=True)))


@on_ranks((2, 1))
def test_a_batch_that_cannot_be_counted_weighs_what_it_does_in_the_stock_trainer(layout):
    class Paired(Net):
        def validation_step(self, batch, batch_idx):
            self.log("val", self.step(self, batch))

    def step(net, batch):
        return sample_mean(net, batch["first"]) + sample_mean(net, batch["second"])

    def pairs(*sizes):
        return [{"first": padded(1, a, seed=b)[0], "second": padded(1, b, seed=a + b)[0]} for a, b in sizes]

    batches, flags = pairs((12, 12), (12, 7)), {"accumulate_grad_batches": 2}
    ours, stock = both(layout, lambda: Paired(step), batches, flags, validation=pairs((12, 12), (9, 7)))
    torch.testing.assert_close(ours.update, stock.update)
    torch.testing.assert_close(ours.logs["val"], stock.logs["val"])


@on_ranks((2, 1))
def test_one_process_alone_may_read_the_loss_in_lockstep(layout):
    def step(net, batch):
        loss = sample_mean(net, batch)
        if net.local_rank == 0:
            net.seen = loss.item()
        return loss

    assert_as_stock(*both(layout, lambda: Net(step), micro_batches=1))
