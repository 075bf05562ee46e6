"""Train LoRA adapters for distilgpt2 on Python's documentation, and export them for `PeftModel.from_pretrained`.

python examples/lora.py --output adapters
"""

import argparse
from pydoc_data.topics import topics

import lightning as L
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_pp import PPAlignStrategy


class Adapted(L.LightningModule):
    def __init__(self, name, output):
        super().__init__()
        model = AutoModelForCausalLM.from_pretrained(name, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        config = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["c_attn"], fan_in_fan_out=True)
        self.model, self.output = get_peft_model(model, config).train(), output

    def training_step(self, batch, batch_idx):
        return self.model(batch, labels=batch, use_cache=False).loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.print(f"step {self.global_step}: loss {outputs['loss']:.5f}")

    def on_train_end(self):
        if isinstance(self.trainer.strategy, PPAlignStrategy):  # each stage has the adapters of its own layers
            self.trainer.strategy.save_pretrained(self.model, self.output)
        else:
            self.model.save_pretrained(self.output)

    def configure_optimizers(self):
        return torch.optim.AdamW((p for p in self.parameters() if p.requires_grad), lr=1e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by name or folder")
    parser.add_argument("--output", default="adapters")
    parser.add_argument("--strategy", default="pp_align")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=12)
    arguments = parser.parse_args()
    L.seed_everything(0)

    text = " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    L.Trainer(
        strategy=arguments.strategy,
        accelerator="cpu",
        devices=arguments.devices,
        max_steps=arguments.steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Adapted(arguments.model, arguments.output), DataLoader(tokens.unfold(0, 48, 48), batch_size=8))


if __name__ == "__main__":
    main()
