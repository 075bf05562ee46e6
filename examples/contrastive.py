"""Match the top half of a handwritten digit to its bottom half, with two towers and a loss like CLIP's.

    python examples/contrastive.py

Every other row of the batch is a negative. The towers overlap on micro-batches, and the loss sees the whole batch.
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

import lightning_pp  # noqa: F401  (registers "pp_align")


def tower():
    return nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 32))


class Halves(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.top, self.bottom = tower(), tower()
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def training_step(self, images, batch_idx):
        tops, bottoms = F.normalize(self.top(images[:, :32])), F.normalize(self.bottom(images[:, 32:]))
        scores, own = self.log_scale.exp() * tops @ bottoms.T, torch.arange(len(images), device=self.device)
        loss = (F.cross_entropy(scores, own) + F.cross_entropy(scores.T, own)) / 2
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.print(f"epoch {self.current_epoch}: loss {self.trainer.callback_metrics['loss']:.5f}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategy", default="pp_align")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    L.seed_everything(0)

    images = torch.tensor(load_digits().data, dtype=torch.float32) / 16
    L.Trainer(
        strategy=arguments.strategy,
        accelerator="cpu",
        devices=arguments.devices,
        max_epochs=arguments.epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Halves(), DataLoader(images - images.mean(0), batch_size=128))


if __name__ == "__main__":
    main()
