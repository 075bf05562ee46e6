"""Peak private memory and time to the first step of a large model on four stages, against one process.

Only the norms are trained, so the weights are nearly all that a rank needs. Private memory is the kernel's `RssAnon`,
sampled every few milliseconds, less what it was before the Trainer was made. It leaves out mapped files, which are the
system's cache. Times run to the end of the first batch, from the start of the process and from the end of its imports.
Linux only.
"""

import argparse
import re
import tempfile
import threading
import time
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils import logging

from harness import QUIET, on_ranks, quiet_trainer

RANKS = 4
CASES = "built", "from_pretrained", "linear layers"


def llama_config(quick):
    width = 256 if quick else 1024
    return LlamaConfig(
        vocab_size=32_000 // (1 + 3 * quick),
        hidden_size=width,
        intermediate_size=11 * width // 4,
        num_hidden_layers=12,
        num_attention_heads=16,
        num_key_value_heads=8,
        use_cache=False,
    )


class Frozen(L.LightningModule):
    def __init__(self, case, folder, quick):
        super().__init__()
        self.case, self.folder, self.quick, self.model = case, folder, quick, None

    def configure_model(self):
        torch.manual_seed(0)
        if self.case == "built":
            self.model = LlamaForCausalLM(llama_config(self.quick))
        elif self.case == "from_pretrained":
            self.model = LlamaForCausalLM.from_pretrained(Path(self.folder, "bf16"), dtype=torch.float32)
        else:
            width = 1024 if self.quick else 4096
            self.model = nn.Sequential(*(nn.Linear(width, width) for _ in range(24)))
        for parameter in self.parameters():
            parameter.requires_grad_(parameter.ndim == 1)

    def training_step(self, batch, batch_idx):
        if self.case in CASES[:2]:
            return self.model(batch, labels=batch).loss
        return self.model(nn.functional.one_hot(batch, self.model[0].in_features).float()).square().mean()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.loss, self.end = outputs["loss"].item(), time.time()

    def configure_optimizers(self):
        return torch.optim.AdamW([parameter for parameter in self.parameters() if parameter.requires_grad])


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def run_rank(case, folder, quick):
    logging.disable_progress_bar()
    dist.barrier()
    samples, start, is_done = [private_bytes()], time.time(), threading.Event()

    def sample():
        while not is_done.wait(0.005):
            samples.append(private_bytes())

    threading.Thread(target=sample, daemon=True).start()
    module, flags = Frozen(case, folder, quick), {"max_epochs": 1}
    trainer = (
        quiet_trainer({"reassemble": False, "micro_batches": RANKS}, **flags)
        if dist.get_world_size() > 1
        else L.Trainer(accelerator="cpu", **QUIET, **flags)
    )
    tokens = torch.randint(1000, (RANKS, 16), generator=torch.Generator().manual_seed(0))
    trainer.fit(module, DataLoader([tokens], batch_size=None))
    is_done.set()
    weights = sum(parameter.nbytes for parameter in module.parameters())
    result = (max(samples) - samples[0]) / weights, start, module.end, module.loss, weights
    torch.save(result, Path(folder, f"result-{dist.get_rank()}"))


def measure(case, folder, quick):
    def run(ranks):
        launched = time.time()
        on_ranks(ranks, run_rank, case, folder, quick, start_method="fork" if quick else "spawn")
        peaks, starts, ends, losses, weights = zip(
            *(torch.load(Path(folder, f"result-{r}")) for r in range(ranks)), strict=True
        )
        return peaks, (max(ends) - launched, max(ends) - min(starts)), losses[0], weights[0]

    ((alone,), its_times, expected, weights), (peaks, times, loss, _) = run(1), run(RANKS)
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    print(f"{case}, {weights / 4e6:,.0f} million parameters")
    print(f"  peak ÷ weights    {'  '.join(f'{peak:.2f}' for peak in peaks)} by rank; one process {alone:.2f}")
    for since, ours, its in zip(("launch", "imports"), times, its_times, strict=True):
        print(f"  since {since:12}{ours:.1f} s ÷ one process's {its:.1f} s = {ours / its:.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that the benchmark runs")
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        if "from_pretrained" in arguments.cases:
            LlamaForCausalLM(llama_config(arguments.quick)).bfloat16().save_pretrained(Path(folder, "bf16"))
        for case in arguments.cases:
            measure(case, folder, arguments.quick)


if __name__ == "__main__":
    main()
