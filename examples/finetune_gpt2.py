"""Fine-tune distilgpt2, as Hugging Face ships it, on Python's own documentation, and sample from it as it learns.

    python examples/finetune_gpt2.py                  # a pipeline of 2 stages
    python examples/finetune_gpt2.py --devices 1 --strategy auto    # one process, which prints the same losses

Dropout is off, since one process would draw other numbers than a pipeline.
"""

import argparse
from pydoc_data.topics import topics

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import lightning_pp  # noqa: F401  (registers "pp_align")

PROMPT = "A function definition"
BATCH_SIZE, MOST_TOKENS = 8, 48


class FineTuner(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.model = AutoModelForCausalLM.from_pretrained(name, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0).train()

    def collate(self, paragraphs):
        batch = self.tokenizer(paragraphs, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.model(**batch).loss, batch_size=(batch["labels"][:, 1:] != -100).sum())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.print(f"step {self.global_step}: loss {outputs['loss']:.5f}")

    def on_validation_end(self):
        if self.trainer.is_global_zero:  # it fetches the other stages' weights
            prompt = self.tokenizer(PROMPT, return_tensors="pt").to(self.device)
            tokens = self.model.generate(**prompt, max_new_tokens=20, pad_token_id=self.tokenizer.eos_token_id)
            loss, text = self.trainer.callback_metrics["val_loss"], self.tokenizer.decode(tokens[0])
            print(f"validation loss {loss:.5f}; sample: {text!r}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by name or folder")
    parser.add_argument("--strategy", default="pp_align")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=12)
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    pieces = (" ".join(piece.split()) for text in topics.values() for piece in text.split("\n\n"))
    paragraphs = list(dict.fromkeys(piece for piece in pieces if len(piece) > 60 and piece.endswith(".")))
    module = FineTuner(arguments.model)
    training, held_out = (
        DataLoader(part, BATCH_SIZE, collate_fn=module.collate) for part in (paragraphs[16:], paragraphs[:16])
    )
    L.Trainer(
        strategy=arguments.strategy,
        accelerator="cpu",
        devices=arguments.devices,
        max_steps=arguments.steps,
        val_check_interval=4,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(module, training, held_out)


if __name__ == "__main__":
    main()
