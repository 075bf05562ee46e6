"""The model, data and optimizer that every contender shares."""

from dataclasses import dataclass

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

MICRO_BATCH_SIZE = 2


@dataclass(frozen=True)
class Size:
    blocks: int = 8
    width: int = 256
    heads: int = 4
    tokens: int = 128
    vocabulary: int = 256
    micro_batches: int = 8


class Embedding(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Embedding(size.tokens, size.width)

    def forward(self, tokens):
        return self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))


class Block(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.heads = size.heads
        self.attention_norm = nn.LayerNorm(size.width)
        self.query_key_value = nn.Linear(size.width, 3 * size.width)
        self.attention_out = nn.Linear(size.width, size.width)
        self.mlp_norm = nn.LayerNorm(size.width)
        self.mlp_in = nn.Linear(size.width, 4 * size.width)
        self.mlp_out = nn.Linear(4 * size.width, size.width)

    def forward(self, hidden):
        projected = self.query_key_value(self.attention_norm(hidden))
        query, key, value = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(hidden))))


class GPT(L.LightningModule):
    def __init__(self, size):
        super().__init__()
        self.embedding = Embedding(size)
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.blocks))
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(self.norm(hidden))

    def training_step(self, batch, batch_idx):
        tokens, targets = batch
        loss = next_token_loss(self(tokens), targets)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return make_optimizer(self.parameters())


def make_model(size):
    """Return a model with the same weights on every call and every rank."""
    torch.manual_seed(0)
    return GPT(size)


def make_optimizer(parameters):
    return torch.optim.AdamW(parameters, lr=1e-4)


def make_batches(size, count):
    shape = (count, size.micro_batches * MICRO_BATCH_SIZE, size.tokens + 1)
    text = torch.randint(size.vocabulary, shape, generator=torch.Generator().manual_seed(1))
    return [(rows[:, :-1].contiguous(), rows[:, 1:].contiguous()) for rows in text]


def next_token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())
