"""A user's script, for test_launch.py: `launched.py START_METHOD DEVICES FOLDER`."""

import sys

import torch
from torch.utils.data import DataLoader

from toy import SAMPLES, Toy
from training import make_trainer


def train(start_method, devices, folder):
    options = {"start_method": start_method, "backward_loss": "square", "timeout": 90}
    trainer, module = make_trainer(int(devices), folder, options, limit_val_batches=0), Toy()
    trainer.fit(module, DataLoader([SAMPLES], batch_size=None))
    if trainer.is_global_zero:
        torch.save((module.weights, trainer.callback_metrics), f"{folder}/result")


if __name__ == "__main__":
    train(*sys.argv[1:])
