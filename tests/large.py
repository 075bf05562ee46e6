"""A model that counts as large, because the sizes at which weights are paged have been made tiny."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from lightning_pp._compat.torch_internals import no_overrides
from lightning_pp.placeholders import paging
from lightning_pp.placeholders.substitutes import is_substitute
from lightning_pp.placeholders.tensors import Placeholder
from training import CLASSES, WIDTH, Module


@contextlib.contextmanager
def small_pages():
    with mock.patch.object(paging, "SMALLEST", 4 * WIDTH * WIDTH), mock.patch.object(paging, "RESIDENT", 0):
        yield


def in_memory(module):
    """How many of the blocks' weights take memory on this rank."""
    weights = {block.weight for block in module.blocks}
    with no_overrides():  # or looking would bring them in
        return sum(
            not isinstance(weight, Placeholder) and weight.untyped_storage().nbytes() > 0 and not is_substitute(weight)
            for weight in weights
        )


class Block(nn.Linear):
    most_in_memory = 0
    model = None

    def forward(self, hidden):
        hidden = hidden + super().forward(hidden).tanh()
        if Block.model is not None:
            Block.most_in_memory = max(Block.most_in_memory, in_memory(Block.model))
        return hidden


class Deep(Module):
    """Sixteen blocks, the first and the last tied, with dropout, buffers, Adam and a scheduler."""

    def __init__(self, at_once=True, dropout=0.0):
        super().__init__()
        self.blocks, self.dropout = None, dropout
        if at_once:
            self.configure_model()

    def configure_model(self):
        if self.blocks is None:
            self.register_buffer("scale", torch.empty(WIDTH))
            self.blocks = nn.ModuleList(Block(WIDTH, WIDTH) for _ in range(16))
            self.blocks[-1].weight = self.blocks[0].weight
            self.head = nn.Linear(WIDTH, CLASSES)
            self.reset_parameters()

    def reset_parameters(self):
        self.scale.fill_(0.5)
        for block in self.blocks:
            nn.init.normal_(block.weight, std=0.2)

    def forward(self, hidden):
        for block in self.blocks:
            hidden = F.dropout(block(hidden), self.dropout, self.training)
        return self.head(hidden * self.scale)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx), sync_dist=True)


class WithAdam(Deep):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7), "interval": "step"}]
