"""Train a DCGAN on handwritten digits, with manual optimization and two optimizers.

    python examples/dcgan.py --save pipeline.pt
    python examples/dcgan.py --save one_device.pt --strategy auto --devices 1

The first command spreads both networks over 2 stages, and the second uses one device. They save the same weights.
The images are scikit-learn's copy of the UCI optical digits, by E. Alpaydin and C. Kaynak.
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

import lightning_pp  # noqa: F401  (registers "pp_align")

NOISE, WIDTH = 16, 32


def upward(inputs, outputs, *geometry):
    return nn.Sequential(nn.ConvTranspose2d(inputs, outputs, *geometry, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def downward(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2))


class DCGAN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(
            upward(NOISE, 2 * WIDTH, 2),
            upward(2 * WIDTH, WIDTH, 4, 2, 1),
            nn.ConvTranspose2d(WIDTH, 1, 4, 2, 1),
            nn.Tanh(),
        )
        self.discriminator = nn.Sequential(
            nn.Conv2d(1, WIDTH, 4, 2, 1), nn.LeakyReLU(0.2), downward(WIDTH, 2 * WIDTH), nn.Conv2d(2 * WIDTH, 1, 2)
        )

    def training_step(self, real, batch_idx):
        for_generator, for_discriminator = self.optimizers()
        with self.toggled_optimizer(for_generator):
            fake = self.generator(torch.randn(len(real), NOISE, 1, 1, device=self.device))
            self.update(for_generator, "generator_loss", F.softplus(-self.discriminator(fake)).mean())
        with self.toggled_optimizer(for_discriminator):
            errors = F.softplus(-self.discriminator(real)) + F.softplus(self.discriminator(fake.detach()))
            self.update(for_discriminator, "discriminator_loss", errors.mean())

    def update(self, optimizer, name, loss):
        self.manual_backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        self.log(name, loss, prog_bar=True)

    def configure_optimizers(self):
        networks = self.generator, self.discriminator
        return [torch.optim.Adam(network.parameters(), lr=1e-3, betas=(0.5, 0.999)) for network in networks]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategy", default="pp_align", help="(default: %(default)s)")
    parser.add_argument("--devices", type=int, default=2, help="(default: %(default)s)")
    parser.add_argument("--epochs", type=int, default=20, help="(default: %(default)s)")
    parser.add_argument("--save", help="a file for the weights")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    L.seed_everything(0, verbose=False)

    images = torch.tensor(load_digits().images, dtype=torch.float32).unsqueeze(1) / 8 - 1
    model = DCGAN()
    trainer = L.Trainer(
        strategy=arguments.strategy,
        accelerator="cpu",
        devices=arguments.devices,
        max_epochs=arguments.epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, DataLoader(images, batch_size=64, shuffle=True))

    if trainer.is_global_zero:
        if arguments.save:
            torch.save(model.state_dict(), arguments.save)
        samples = model.generator.eval()(torch.randn(8, NOISE, 1, 1))
        for row in ((samples[:, 0] + 1) * 2.49).long().transpose(0, 1):
            print("  ".join("".join(" .:o#"[shade] for shade in digit) for digit in row))


if __name__ == "__main__":
    main()
