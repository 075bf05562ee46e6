"""What `delay_loss_scaling` buys: the error of a window's gradient against float64, with the delay on and off.

    python benchmarks/delayed_scaling.py

Each figure is |g - g64| / |g64| over the whole model, as the optimizer sees it in a pipeline of 2 stages, and is the
median over several windows. g64 comes from plain PyTorch, on the same weights and the whole window as one batch.
The model predicts the next byte of Python's documentation, at its initial weights. Nothing is timed.
"""

import argparse
import statistics
from fractions import Fraction
from pydoc_data.topics import topics

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from harness import on_ranks, quiet_trainer

VOCABULARY, WIDTH, CONTEXT, TOKENS = 256, 32, 4, 64  # TOKENS is the size of a micro-batch
# A precision, and a factor on the loss. A small one stands for an auxiliary loss, or for a mean over more tokens.
CASES = [("16-true", 1.0), ("16-true", 2.0**-6), ("16-mixed", 1.0), ("bf16-true", 1.0), ("bf16-mixed", 1.0)]


class NextByte(L.LightningModule):
    def __init__(self, factor):
        super().__init__()
        torch.manual_seed(0)
        self.factor = factor
        self.embedding = nn.Embedding(VOCABULARY, WIDTH // CONTEXT)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        # Weights that every type holds exactly, so that their rounding is no part of the error.
        self.bfloat16().half().float()

    def training_step(self, rows, batch_idx):
        hidden = self.embedding(rows[:, :-1]).flatten(1)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        logits = self.head(hidden)
        return self.factor * F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), rows[:, -1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


class Errors(L.Callback):
    def __init__(self, exact):
        self.exact, self.values = exact, []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        exact = self.exact[trainer.global_step]
        squares = sum((p.grad - exact[n]).square().sum() for n, p in module.named_parameters() if p.grad is not None)
        dist.all_reduce(squares)  # each stage has its own parameters' gradients
        self.values.append((squares.sqrt() / nn.utils.get_total_norm(exact.values())).item())


def draw_windows(count, micro_batches):
    rows = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode())).unfold(0, CONTEXT + 1, 1)
    return list(
        rows[torch.randint(len(rows), (count, micro_batches * TOKENS), generator=torch.Generator().manual_seed(0))]
    )


def exact_gradient(window, factor):
    module = NextByte(factor).double()
    module.training_step(window, 0).backward()
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def measure(windows, precision, factor, delayed, master_weights=False):
    errors = Errors([exact_gradient(window, factor) for window in windows])
    # On a CPU the Trainer would replace "16-mixed" by bfloat16. The scale is below the default, so no step overflows.
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**12))
    options = {"micro_batch_size": TOKENS, "cuts": ["blocks.1"], "delay_loss_scaling": delayed}
    options["master_weights"] = master_weights
    flags = {"plugins": scaled} if precision == "16-mixed" else {"precision": precision}
    trainer = quiet_trainer(options, max_epochs=1, callbacks=[errors], **flags)
    trainer.fit(NextByte(factor), DataLoader(windows, batch_size=None))
    return statistics.median(errors.values)


def run_rank(arguments):
    lines = [
        "| precision | loss factor | micro-batches | delay on | delay off | off ÷ on | master weights |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for precision, factor in CASES:
        for count in arguments.micro_batches:
            windows = draw_windows(arguments.windows, count)
            on, off = (measure(windows, precision, factor, delayed) for delayed in (True, False))
            master = f"{measure(windows, precision, factor, True, True):.1e}" if precision.endswith("true") else ""
            figures = f"{on:.1e} | {off:.1e} | {off / on:.2f} | {master}"
            lines.append(f"| {precision} | {Fraction(factor)} | {count} | {figures} |")
    if dist.get_rank() == 0:
        print(*lines, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[4, 6, 64, 100, 512], help="in a window")
    parser.add_argument("--windows", type=int, default=3, help="for each figure (default: %(default)s)")
    on_ranks(2, run_rank, parser.parse_args())


if __name__ == "__main__":
    main()
