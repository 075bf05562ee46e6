"""Classify handwritten digits, with the reconstruction of the image as an auxiliary loss.

    python examples/auxiliary_loss.py                 # train on both losses, in a pipeline of 2 stages
    python examples/auxiliary_loss.py --factor 0      # train on the labels alone, and only watch the other loss
    tensorboard --logdir logs

The module never calls `self.log`. Each scalar that a step returns is logged, and callbacks can monitor it.
The images are scikit-learn's copy of the UCI optical digits, by E. Alpaydin and C. Kaynak.
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_pp import PPAlignStrategy

PIXELS, CLASSES, BATCH_SIZE = 64, 10, 128


class DigitReader(L.LightningModule):
    def __init__(self, width=128):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(PIXELS, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.decoder = nn.Linear(width, PIXELS)
        self.classifier = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, CLASSES))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        code = self.encoder(images)
        reconstruction = F.mse_loss(self.decoder(code), images)  # on the first stage; the other two are on the second
        logits = self.classifier(code)
        return {
            "classification": F.cross_entropy(logits, labels),
            "reconstruction": reconstruction,
            "error_rate": (logits.argmax(1) != labels).float().mean(),
        }

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-3)


class PrintLosses(L.Callback):
    def on_validation_end(self, trainer, module):
        losses = (f"{key} {value:.4f}" for key, value in trainer.callback_metrics.items() if key.startswith("val_"))
        module.print(f"epoch {trainer.current_epoch:2d}:", *losses, sep="  ")


def make_loaders():
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels))
    training, held_out = random_split(digits, [0.8, 0.2], torch.Generator().manual_seed(0))
    return DataLoader(training, BATCH_SIZE, shuffle=True, drop_last=True), DataLoader(held_out, BATCH_SIZE)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--factor", type=float, default=5.0, help="of the auxiliary loss (default: %(default)s)")
    parser.add_argument("--epochs", type=int, default=15, help="(default: %(default)s)")
    parser.add_argument("--micro-batches", type=int, default=4, help="in a batch (default: %(default)s)")
    parser.add_argument("--output", default="logs", help="folder for logs and the checkpoint (default: %(default)s)")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    torch.set_num_threads(1)
    L.seed_everything(0, verbose=False)

    strategy = PPAlignStrategy(
        micro_batches=arguments.micro_batches,
        cuts=["classifier.0"],
        backward_loss={"classification": 1.0, "reconstruction": arguments.factor},
        log_micro_batch_losses=True,
    )
    checkpoint = ModelCheckpoint(monitor="val_classification")
    trainer = L.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=2,
        max_epochs=arguments.epochs,
        num_sanity_val_steps=0,
        log_every_n_steps=1,
        enable_progress_bar=False,
        logger=TensorBoardLogger(arguments.output, name="auxiliary_loss", default_hp_metric=False),
        callbacks=[PrintLosses(), checkpoint],
    )
    trainer.fit(DigitReader(), *make_loaders())

    if trainer.is_global_zero:
        print(f"\nTensorBoard logs: {trainer.logger.log_dir}\nBest checkpoint: {checkpoint.best_model_path}")


if __name__ == "__main__":
    main()
