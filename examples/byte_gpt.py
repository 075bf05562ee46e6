"""Train a small byte-level GPT on Python's own documentation, then sample from it.

    python examples/byte_gpt.py                  # an interleaved pipeline of 2 stages
    python examples/byte_gpt.py --strategy ddp   # the same module, data-parallel

Nothing here knows about pipelines but the Trainer's `strategy`.
"""

import argparse
import re
from pydoc_data.topics import topics

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_pp import PPAlignStrategy

VOCABULARY = 256
CONTEXT = 64
BATCH_SIZE = 24
# Training windows overlap, so the one epoch reads each byte CONTEXT / TRAINING_STRIDE times, at different positions.
TRAINING_STRIDE = 19
PROMPTS = ["The ", "If the ", "A class ", "When a function "]


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)
        self.previous_share = nn.Parameter(torch.full((2, width), 0.5))

    def forward(self, hidden):
        hidden = hidden + self.attend(mix_with_previous(self.attention_norm(hidden), self.previous_share[0]))
        mixed = mix_with_previous(self.mlp_norm(hidden), self.previous_share[1])
        return hidden + self.mlp_out(F.relu(self.mlp_in(mixed)))

    def attend(self, hidden):
        query, key, value = self.query_key_value(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.attention_out(attended.transpose(1, 2).flatten(2))


def mix_with_previous(hidden, share):
    """Blend each position with the one before it, which attention would take most of a short run to learn."""
    return torch.lerp(hidden, F.pad(hidden, (0, 0, 1, -1)), share)


class ByteGPT(L.LightningModule):
    def __init__(self, width=128, heads=4, blocks=4, learning_rate=3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(blocks))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.05)
        nn.init.normal_(self.positions.weight, std=0.01)
        for block in self.blocks:
            nn.init.zeros_(block.attention_out.weight)
            nn.init.zeros_(block.mlp_out.weight)

    def forward(self, tokens):
        hidden = self.embedding(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(self.norm(hidden))

    def loss(self, batch):
        tokens, targets = batch
        return F.cross_entropy(self(tokens).flatten(0, 1), targets.flatten())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.learning_rate, (0.9, 0.95), weight_decay=0.1)
        steps = self.trainer.estimated_stepping_batches

        def warm_up_then_decay(step):
            return min((step + 1) / (0.05 * steps), 1.0, (steps - step) / (0.7 * steps))

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_decay)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    @torch.no_grad()
    def sample(self, prompt, length=200, temperature=0.6):
        tokens = list(prompt.encode())
        for _ in range(length):
            logits = self(torch.tensor([tokens[-CONTEXT:]], device=self.device))[0, -1]
            tokens.append(torch.multinomial((logits / temperature).softmax(-1), 1).item())
        return bytes(tokens).decode(errors="replace")


class PrintValidationLoss(L.Callback):
    def on_validation_end(self, trainer, module):
        module.print(f"step {trainer.global_step:4d}: validation loss {trainer.callback_metrics['val_loss']:.3f}")


def is_prose(paragraph):
    letters = sum(character.isalpha() or character == " " for character in paragraph)
    return len(paragraph) > 60 and letters > 0.85 * len(paragraph)


def read_paragraphs():
    paragraphs = (" ".join(text.split()) for topic in topics.values() for text in re.split(r"\n\s*\n", topic))
    # Topics repeat one another, and a repeated paragraph would not be held out.
    return list(dict.fromkeys(filter(is_prose, paragraphs)))


def windows(paragraphs, stride):
    text = torch.tensor(list(" ".join(paragraphs).encode()))
    rows = text.unfold(0, CONTEXT + 1, stride)
    return TensorDataset(rows[:, :-1], rows[:, 1:])


def make_loaders():
    paragraphs = read_paragraphs()
    held_out = paragraphs[::20]
    training = [paragraph for paragraph in paragraphs if paragraph not in held_out]
    return (
        DataLoader(windows(training, TRAINING_STRIDE), BATCH_SIZE, shuffle=True, drop_last=True),
        DataLoader(windows(held_out, CONTEXT), BATCH_SIZE),
    )


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategy", default="pp_align", help="the Trainer's strategy (default: %(default)s)")
    parser.add_argument("--fraction", type=float, default=1.0, help="share of the epoch to train on; try 0.02")
    parser.add_argument("--output", default="logs", help="folder for logs and the checkpoint (default: %(default)s)")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    torch.set_num_threads(1)
    L.seed_everything(0, verbose=False)

    model = ByteGPT()
    checkpoint = ModelCheckpoint(monitor="val_loss")
    trainer = L.Trainer(
        strategy=PPAlignStrategy(schedule="interleaved", micro_batches=4)
        if arguments.strategy == "pp_align"
        else arguments.strategy,
        accelerator="cpu",
        devices=2,
        max_epochs=1,
        limit_train_batches=arguments.fraction,
        val_check_interval=0.2,
        num_sanity_val_steps=0,
        log_every_n_steps=5,
        logger=TensorBoardLogger(arguments.output, name="byte_gpt"),
        callbacks=[TQDMProgressBar(), PrintValidationLoss(), checkpoint],
    )
    trainer.fit(model, *make_loaders())

    if trainer.is_global_zero:
        print(f"\nTensorBoard logs: {trainer.logger.log_dir}\nCheckpoint: {checkpoint.best_model_path}\n\nSamples:")
        model.eval()
        for prompt in PROMPTS:
            print(f"\n{model.sample(prompt)}")


if __name__ == "__main__":
    main()
