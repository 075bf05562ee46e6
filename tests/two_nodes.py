"""A program for torchrun: train an epoch, save, and resume for another. It is given the number of nodes."""

import sys
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from large import WithAdam
from training import labelled, loader, make_trainer, seeded

if __name__ == "__main__":
    torch.set_num_threads(1)
    nodes = int(sys.argv[1])
    for epochs, resume in ((1, None), (2, "last")):
        module, saving = seeded(lambda: WithAdam(dropout=0.1)), ModelCheckpoint("checkpoints", save_last=True)
        flags = {"num_nodes": nodes, "max_epochs": epochs, "callbacks": [saving], "enable_checkpointing": True}
        trainer = make_trainer(2 // nodes, ".", {"micro_batches": 4}, limit_val_batches=0, **flags)
        trainer.fit(module, loader(labelled()), ckpt_path=resume)
    torch.save(module.state_dict(), Path(f"weights-{trainer.global_rank}.pt"))
