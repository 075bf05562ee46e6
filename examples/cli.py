"""A LightningCLI program. The strategy and the data module get their options from YAML or the command line.

    python examples/cli.py fit --config examples/cli.yaml
    python examples/cli.py fit --config examples/cli.yaml --trainer.strategy.schedule=zero-bubble --print_config
    python examples/cli.py fit --config examples/cli.yaml --trainer.strategy=ddp

The model learns which arm of a spiral a point lies on. It needs `pip install "jsonargparse[signatures]"`.
"""

import math

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LightningCLI
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from lightning_pp import AlignedDataModule

ARMS = 3


class Spirals(TensorDataset):
    def __init__(self, points: int, seed: int = 0) -> None:
        generator = torch.Generator().manual_seed(seed)
        arms, radii = torch.randint(ARMS, (points,), generator=generator), torch.rand(points, generator=generator)
        angles = 2 * math.pi * arms / ARMS + 4 * radii
        super().__init__(radii[:, None] * torch.stack([angles.cos(), angles.sin()], 1), arms)


class Classifier(L.LightningModule):
    def __init__(self, width: int = 64, depth: int = 4) -> None:
        super().__init__()
        self.stem = nn.Linear(2, width)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth))
        self.head = nn.Linear(width, ARMS)

    def forward(self, points: Tensor) -> Tensor:
        hidden = self.stem(points)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean(), prog_bar=True, sync_dist=True)


if __name__ == "__main__":
    LightningCLI(Classifier, AlignedDataModule)
