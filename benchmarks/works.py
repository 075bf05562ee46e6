"""The work that is timed: a model, its batches, and how an expert would split it by hand."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

import gpt

STAGES = 2


@dataclass(frozen=True)
class Work:
    name: str
    micro_batches: int
    make_model: Callable
    make_batches: Callable
    loss: Callable
    parts: Callable  # of a model: what comes before its blocks, the blocks, and what comes after
    hand_cuts: tuple[tuple[int, ...], ...] = ()  # blocks in each chunk, to be tried beside equal counts


class Perceptron(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(8)))

    def forward(self, inputs):
        return self.blocks(inputs)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return gpt.make_optimizer(self.parameters())


def gpt_work(name, size, hand_cuts=()):
    return Work(
        name,
        size.micro_batches,
        lambda: gpt.make_model(size),
        lambda count: gpt.make_batches(size, count),
        gpt.next_token_loss,
        lambda model: ([model.embedding], list(model.blocks), [model.norm, model.head]),
        hand_cuts,
    )


def make_works(quick, on_gpus=False):
    size = gpt.Size(width=32, tokens=16) if quick else gpt.Size(8, 2048, 16, 1024) if on_gpus else gpt.Size()
    large_head = replace(size, width=size.width // 2, vocabulary=1_000 if quick else 16_000)
    rows = torch.randn(2, 16 * 8, 64, generator=torch.Generator().manual_seed(1))
    return {
        "gpt-8": gpt_work("GPT, 8 micro-batches", size),
        "gpt-4": gpt_work("GPT, 4 micro-batches", replace(size, micro_batches=4)),
        "gpt-2": gpt_work("GPT, 2 micro-batches", replace(size, micro_batches=2)),
        "head": gpt_work("GPT with a large head", large_head, ((8, 0), (7, 1), (0, 4, 4, 0), (4, 1, 3, 0))),
        "tiny": Work(
            "8 small linear layers",
            16,
            Perceptron,
            lambda count: [tuple(rows)] * count,
            F.mse_loss,
            lambda model: ([], list(model.blocks), []),
        ),
    }
