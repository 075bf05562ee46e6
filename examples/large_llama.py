"""Fine-tune a Llama that is too large for one GPU, in mixed precision, and export it for `from_pretrained`.

    python examples/large_llama.py MODEL --plan
    torchrun --nnodes 4 --nproc-per-node 8 ... examples/large_llama.py MODEL --tokens FILE

MODEL is a folder or a name for `from_pretrained`. FILE holds a matrix of token ids, saved with `torch.save`.
"""

import argparse

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_pp import PPAlignStrategy, plan


class Llama(L.LightningModule):
    def __init__(self, name, is_pretrained=True):
        super().__init__()
        self.name, self.is_pretrained, self.model = name, is_pretrained, None

    def configure_model(self):
        if self.model is not None:
            return
        if self.is_pretrained:
            self.model = AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.bfloat16).train()
        else:
            self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(self.name))
        columns = "self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"
        styles = {
            "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
            **{f"model.layers.*.{path}": ColwiseParallel() for path in columns},
            **{f"model.layers.*.{path}": RowwiseParallel() for path in ("self_attn.o_proj", "mlp.down_proj")},
            "lm_head": ColwiseParallel(output_layouts=Replicate()),
        }
        parallelize_module(self.model, self.device_mesh["tensor_parallel"], styles)

    def training_step(self, tokens, batch_idx):
        return self.model(tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-5)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--plan", action="store_true", help="only rank the layouts, with no weights and no GPU")
    parser.add_argument("--tokens")
    parser.add_argument("--out", default="llama")
    for name, default in {"nodes": 4, "devices": 8, "stages": 4, "shards": 4, "batch": 32, "length": 4096}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    options = {"tensor_parallel_size": given.shards, "shard_optimizer": True, "master_weights": True}
    options |= {"micro_batch_size": 1, "recompute": True}
    if given.plan:
        batch, devices = torch.zeros(given.batch, given.length, dtype=torch.long), given.nodes * given.devices
        machine = {"devices": devices, "accelerator": "cuda", "memory_limit": "78GB"}
        print(plan(Llama(given.model, is_pretrained=False), batch, precision="bf16-true", **machine, **options))
        return
    trainer = L.Trainer(
        strategy=PPAlignStrategy(stages=given.stages, state_dict_type="sharded", reassemble=False, **options),
        precision="bf16-true",
        num_nodes=given.nodes,
        devices=given.devices,
        max_epochs=1,
        gradient_clip_val=1.0,
        plugins=[AsyncCheckpointIO()],
        callbacks=[ModelCheckpoint(f"{given.out}/checkpoints")],
        default_root_dir=given.out,
    )
    module = Llama(given.model)
    trainer.fit(module, DataLoader(torch.load(given.tokens, mmap=True), given.batch))
    trainer.strategy.save_pretrained(module.model, f"{given.out}/export")


if __name__ == "__main__":
    main()
