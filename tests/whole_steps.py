"""Steps whose results depend on all samples of a batch, and a way to hold the strategy against a stock one on them."""

import warnings
from typing import NamedTuple

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import rank_zero_only
from torch import nn

from lightning_pp.strategy import standing_of
from toy import Notebook
from training import CLASSES, WIDTH, Outputs, Stack, loader, make_trainer, seeded

TOKENS, SAMPLES = 5, 12


class Net(Stack):
    def __init__(self, step, block=None):
        super().__init__(block=block)
        for layer in (layer for layer in self.modules() if isinstance(layer, nn.Linear)):
            nn.init.xavier_normal_(layer.weight)  # by default, four layers would give nearly the same for all samples
        self.step = step
        self.temperature = nn.Parameter(torch.tensor(0.5), requires_grad=step is contrastive)
        self.criterion = nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 5.0]))

    def training_step(self, batch, batch_idx):
        return self.step(self, batch)

    def validation_step(self, batch, batch_idx):
        self.log("val", self.step(self, batch), batch_size=len(batch["x"]), sync_dist=True)


def padded(count=3, samples=SAMPLES, seed=1, lucky=False):
    """The first two rows of a batch have no labels. A `lucky` first batch has no padding, and so hides all that."""
    generator, batches = torch.Generator().manual_seed(seed), []
    for index in range(count):
        lengths = torch.randint(1, TOKENS + 1, (samples, 1), generator=generator)
        lengths[:2] = 0
        mask = (torch.arange(TOKENS) < lengths) | (lucky and index == 0)
        labels = torch.randint(CLASSES, (samples, TOKENS), generator=generator)
        x = torch.randn(samples, TOKENS, WIDTH, generator=generator) * 3
        batches.append({"x": x, "y": labels, "labels": labels.masked_fill(~mask, -100), "mask": mask})
    return batches


def token_losses(net, batch, labels="y", reduction="none"):
    return F.cross_entropy(net(batch["x"]).transpose(1, 2), batch[labels], reduction=reduction)


def sample_mean(net, batch):
    return token_losses(net, batch, reduction="mean")


def token_mean(net, batch):
    return token_losses(net, batch, "labels", "mean")


def masked_mean(net, batch):
    return (token_losses(net, batch) * batch["mask"]).sum() / batch["mask"].sum()


def selected_mean(net, batch):
    return F.cross_entropy(net(batch["x"])[batch["mask"]], batch["y"][batch["mask"]])


def summed(net, batch):
    return token_losses(net, batch, "labels", "sum") / 20


def class_weights(net, batch):
    return net.criterion(net(batch["x"]).flatten(0, 1), batch["labels"].flatten())


def two_denominators(net, batch):
    logits, padding = net(batch["x"]), ~batch["mask"]
    size = (logits.square().sum(-1) * padding).sum() / padding.sum().clamp(min=1)
    return F.cross_entropy(logits.transpose(1, 2), batch["labels"]) + size


def root_of_a_mean(net, batch):
    return F.mse_loss(net(batch["x"]), batch["x"][..., :CLASSES]).sqrt()


def dice(net, batch):
    chances, wanted = net(batch["x"]).softmax(-1), F.one_hot(batch["y"], CLASSES)
    return 1 - (2 * (chances * wanted).sum((0, 1)) / (chances + wanted).sum((0, 1))).mean()


def contrastive(net, batch):
    first, second = (F.normalize(half.mean(1), dim=1) for half in net(batch["x"]).chunk(2, 1))
    return F.cross_entropy(first @ second.T / net.temperature, torch.arange(len(first), device=first.device))


def stacked_pairs(net, batch):
    chosen, rejected = token_losses(net, batch).sum(1).chunk(2)
    return -F.logsigmoid(rejected - chosen).mean()


def hardest_half(net, batch):
    losses = token_losses(net, batch).mean(1)
    return losses.topk(len(losses) // 2).values.mean()


def mixup(net, batch):
    return sample_mean(net, {**batch, "x": 0.7 * batch["x"] + 0.3 * batch["x"].roll(1, 0)})


def standardised_inputs(net, batch):
    return sample_mean(net, {**batch, "x": batch["x"] / batch["x"].std(0)})


def branch_on_the_first_row(net, batch):
    loss = sample_mean(net, batch)
    return 3 * loss if batch["y"][0, 0] > 0 else loss


class Run(NamedTuple):
    update: torch.Tensor
    losses: list
    logs: dict
    outputs: list
    rung: int | None
    warnings: list
    module: nn.Module


def run(folder, make_module, batches, ranks=1, strategy=None, flags=None, validation=None, resume=None, **options):
    """Call it on every rank. With a stock `strategy` on one device, each rank trains by itself."""
    module, outputs, notebook, rank = seeded(make_module), Outputs(), Notebook(), rank_zero_only.rank
    start = nn.utils.parameters_to_vector(module.parameters()).detach()
    flags = {"logger": notebook, "log_every_n_steps": 1, "num_sanity_val_steps": 0, **(flags or {})}
    flags.update({"strategy": strategy} if strategy else {}, limit_val_batches=1.0 if validation else 0)
    trainer = make_trainer(ranks, folder, {"timeout": 40, **options}, callbacks=[outputs], **flags)
    data = L.LightningDataModule()
    data.train_dataloader = lambda: loader(batches, trainer if ranks > 1 else None)
    data.val_dataloader = lambda: loader(validation, trainer if ranks > 1 else None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, datamodule=data, ckpt_path=resume)
    rank_zero_only.rank = rank
    verdict = None if strategy else standing_of(trainer.strategy, "training_step").verdict
    return Run(
        nn.utils.parameters_to_vector(module.parameters()).detach() - start,
        # Stock Lightning shows hooks a loss that has been divided for accumulation.
        [
            float(output["loss"]) * (trainer.accumulate_grad_batches if strategy else 1)
            for output in outputs.training
            if output
        ],
        {name: notebook.values(name) for name in notebook.series if name != "epoch"},
        outputs.training,
        verdict and int(verdict.rung),
        [str(each.message) for each in caught if "lightning_pp" in each.filename],
        module,
    )


def micro_batches_of(ours):
    return [len(output["micro_batch_losses"]["loss"]) for output in ours.outputs]


def error_of(ours, stock):
    """Of the update, as a share of its norm."""
    return float((ours.update - stock.update).norm() / stock.update.norm())


def both(layout, make_module, batches=None, flags=None, validation=None, **options):
    """The strategy's run and that of the stock Trainer on one device."""
    common = {"batches": batches or padded(), "flags": flags, "validation": validation}
    ours = run(layout.folder, make_module, ranks=layout.stages, **common, **options)
    return ours, run(layout.folder, make_module, strategy="auto", **common)


def assert_as_stock(ours, stock):
    assert error_of(ours, stock) < 1e-4
    torch.testing.assert_close(ours.losses, stock.losses, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close({name: ours.logs[name] for name in stock.logs}, stock.logs, rtol=1e-5, atol=1e-6)
