"""Train a ResNet on handwritten digits, as 2 stages × 2 replicas, with batch norm synchronised over the replicas.

    python examples/resnet_digits.py

The images are scikit-learn's copy of the UCI optical digits, by E. Alpaydin and C. Kaynak.
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

from lightning_pp import AlignedDataModule, PPAlignStrategy

CLASSES = 10


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3))
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, hidden):
        return F.relu(self.body(hidden) + self.shortcut(hidden))


class ResNet(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(convolution(1, 16, 3), Residual(16, 16), Residual(16, 32), Residual(32, 32))
        self.head = nn.Linear(32, CLASSES)
        self.accuracy = MulticlassAccuracy(CLASSES, average="micro")

    def forward(self, images):
        return self.head(self.layers(images).mean((2, 3)))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch, batch_idx):
        self.accuracy.update(self(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=4, help="(default: %(default)s)")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    L.seed_everything(0, verbose=False)

    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images, dtype=torch.float32).view(-1, 1, 8, 8) / 16, torch.tensor(labels))
    training, held_out = random_split(digits, [0.8, 0.2], torch.Generator().manual_seed(0))
    data = AlignedDataModule(training, test=held_out, global_batch_size=96, micro_batch_size=24)

    model = ResNet()
    trainer = L.Trainer(
        strategy=PPAlignStrategy(stages=2),
        accelerator="cpu",
        devices=4,
        sync_batchnorm=True,
        max_epochs=arguments.epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, data)
    (results,) = trainer.test(model, data, verbose=False)
    trainer.print(f"Accuracy on {len(held_out)} held-out images: {results['accuracy']:.1%}")


if __name__ == "__main__":
    main()
