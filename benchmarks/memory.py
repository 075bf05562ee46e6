"""Peak memory of each rank, from building a GPT to resuming it, against what one process needs to train it.

Four ranks build the model in `configure_model`, take two AdamW steps and save a sharded checkpoint. Four new ones
resume it and take a third. The figure is the kernel's high-water mark of resident memory, less that of an idle process
with the same imports, so it covers every moment. Linux only. The full size needs 10 GB of memory and 5 GB of disk.
"""

import argparse
import re
import tempfile
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import gpt
from harness import on_ranks, quiet_trainer

RANKS = 4
SIZES = {
    "quick": gpt.Size(blocks=8, width=64, tokens=8, micro_batches=RANKS),
    "tenth": gpt.Size(blocks=32, width=320, tokens=16, micro_batches=RANKS),
    "full": gpt.Size(blocks=32, width=1024, tokens=16, micro_batches=RANKS),
}


class Lazy(L.LightningModule):
    def __init__(self, size):
        super().__init__()
        self.size, self.model, self.losses = size, None, []

    def configure_model(self):
        self.model = self.model or gpt.make_model(self.size)

    def training_step(self, batch, batch_idx):
        return gpt.next_token_loss(self.model(batch[0]), batch[1])

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"].item())

    def configure_optimizers(self):
        return gpt.make_optimizer(self.parameters())


def pipelined(size, folder, resume):
    module, path = Lazy(size), Path(folder, "checkpoint")
    options = {"micro_batches": size.micro_batches, "state_dict_type": "sharded", "reassemble": False}
    trainer = quiet_trainer(options, max_epochs=3 if resume else 2)
    trainer.fit(module, DataLoader(gpt.make_batches(size, 1), batch_size=None), ckpt_path=path if resume else None)
    if not resume:
        trainer.save_checkpoint(path)
    return module.losses


def plainly(size, wrap=None):
    model, losses = gpt.make_model(size), []
    model = wrap(model) if wrap else model
    optimizer = gpt.make_optimizer(model.parameters())
    pieces = list(zip(*(part.chunk(size.micro_batches) for part in gpt.make_batches(size, 1)[0]), strict=True))
    pieces = pieces[dist.get_rank() :: dist.get_world_size()]
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(0.0)
        for tokens, targets in pieces:
            (loss := gpt.next_token_loss(model(tokens), targets) / len(pieces)).backward()
            losses[-1] += loss.item()
        optimizer.step()
    return losses


def sharded(model):
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    return model


def run_rank(job, size, folder):
    losses = {
        "idle": lambda: [],
        "one process": lambda: plainly(size),
        "DDP": lambda: plainly(size, lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True)),
        "FSDP": lambda: plainly(size, sharded),
        "build, train, save": lambda: pipelined(size, folder, resume=False),
        "resume, train": lambda: pipelined(size, folder, resume=True),
    }[job]()
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    torch.save((peak, losses), Path(folder, f"result-{dist.get_rank()}"))


def measure(name):
    size = SIZES[name]
    with torch.device("meta"):
        print(f"\nGPT of {sum(p.numel() for p in gpt.GPT(size).parameters()):,} parameters")
    with tempfile.TemporaryDirectory() as folder:

        def run(job, ranks=RANKS):
            on_ranks(ranks, run_rank, job, size, folder, start_method="spawn")
            results = [torch.load(Path(folder, f"result-{rank}")) for rank in range(ranks)]
            return [peak for peak, _ in results], results[0][1]

        (idle,), _ = run("idle", 1)
        (alone,), expected = run("one process", 1)
        print(f"  {'one process':34}{alone - idle:,.0f} MiB above an idle process's {idle:,.0f}", flush=True)
        losses = []
        for job in ("build, train, save", "resume, train", *(("DDP", "FSDP") if name == "tenth" else ())):
            peaks, own = run(job)
            losses += own if job.islower() else []
            shares = "  ".join(f"{(peak - idle) / (alone - idle):.3f}" for peak in peaks)
            print(f"  {'lightning_pp: ' * job.islower() + job:34}{shares} of that, by rank", flush=True)
        torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["tenth", "full"])
    for name in parser.parse_args().sizes:
        measure(name)


if __name__ == "__main__":
    main()
