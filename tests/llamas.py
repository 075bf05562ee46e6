"""A small Hugging Face model in a module that is written for Lightning's ModelParallelStrategy."""

import lightning as L
import torch
import transformers
from lightning.pytorch.utilities import rank_zero_only
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from training import loader, make_trainer, seeded

SIZE = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "head_dim": 4}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "initializer_range": 0.2}
FLAGS = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}


def block_plan():
    columns = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"
    rows = "self_attn.o_proj", "mlp.down_proj"
    return {**{path: ColwiseParallel() for path in columns}, **{path: RowwiseParallel() for path in rows}}


def model_plan():
    return {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
        **{f"model.layers.*.{path}": style for path, style in block_plan().items()},
    }


class Llama(L.LightningModule):
    def __init__(self, is_fully_sharded=False, family="llama", plan=model_plan, **config):
        super().__init__()
        self.is_fully_sharded, self.plan, self.model = is_fully_sharded, plan, None
        self.config = transformers.AutoConfig.for_model(family, **{**SIZE, **HEADS, "use_cache": False, **config})

    def configure_model(self):
        if self.model is not None:
            return
        torch.manual_seed(0)
        self.model, mesh = transformers.AutoModelForCausalLM.from_config(self.config), self.device_mesh
        if mesh is not None and mesh["tensor_parallel"].size() > 1:
            parallelize_module(self.model, mesh["tensor_parallel"], self.plan())
        if mesh is not None and self.is_fully_sharded:
            for part in (*self.model.model.layers, self.model):
                fully_shard(part, mesh=mesh["data_parallel"])
            self.model.set_reshard_after_forward(False)

    def training_step(self, batch, batch_idx):
        return self.model(batch, labels=batch).loss

    def validation_step(self, batch, batch_idx):
        self.log("validation", self.training_step(batch, batch_idx), sync_dist=True)

    def configure_optimizers(self):
        """With its large `eps`, this AdamW passes an error in a gradient's size on to the weights."""
        matrices, vectors = ([p for p in self.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "lr": 0.1, "weight_decay": 0.0}]
        optimizer = torch.optim.AdamW(groups, lr=0.05, eps=1e-2)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "step"}]


def texts(count):
    return list(torch.randint(1, 37, (count, 4, 6), generator=torch.Generator().manual_seed(1)))


def joined(batches, replicas):
    """The batches that one device takes for those of the replicas."""
    return [torch.cat(batches[start : start + replicas]) for start in range(0, len(batches), replicas)]


def fit(ranks, folder, make_module, batches, flags=None, resume=None, validation=None, **options):
    """Return the module and the Trainer. Without options it is the stock Trainer, on this process alone."""
    rank, module = rank_zero_only.rank, seeded(make_module)
    flags = {"limit_val_batches": 0 if validation is None else 1.0, **(flags or {})}
    trainer = make_trainer(
        ranks, folder, {"timeout": 60, **options}, **flags, **({} if options else {"strategy": "auto"})
    )
    data, shared_by = L.LightningDataModule(), trainer if options else None
    data.train_dataloader = lambda: loader(batches, shared_by)
    data.val_dataloader = lambda: loader(validation or [], shared_by)
    trainer.fit(module, datamodule=data, ckpt_path=resume)
    rank_zero_only.rank = rank
    return module, trainer


def assert_same_weights(module, expected, **tolerance):
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), **tolerance or {"rtol": 1e-4, "atol": 1e-5})


def state_elements(trainer):
    states = trainer.optimizers[0].state.values()
    return sum(value.numel() for state in states for value in state.values() if value.ndim)
