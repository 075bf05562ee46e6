"""Teach distilgpt2 to prefer a sentence to the same words in capitals, by direct preference optimization (DPO).

    python examples/dpo.py

The stages share out both the policy and its frozen reference. The loss is that of Rafailov et al., 2023.
"""

import argparse
import copy
from pydoc_data.topics import topics

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import lightning_pp  # noqa: F401  (registers "pp_align")

BETA, MOST_TOKENS = 0.1, 24


def log_likelihoods(model, pairs):
    """Return the log-probability of each text. `pairs` has the tokens as (pair, chosen or rejected, position)."""
    tokens, mask = pairs["input_ids"].flatten(0, 1), pairs["attention_mask"].flatten(0, 1)
    logits = model(tokens, attention_mask=mask, use_cache=False).logits[:, :-1]
    each = -F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="none")
    return (each * mask[:, 1:]).sum(1).view(-1, 2)


class Preferences(L.LightningModule):
    def __init__(self, name, learning_rate):
        super().__init__()
        self.policy = AutoModelForCausalLM.from_pretrained(name, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0).train()
        self.reference, self.learning_rate = copy.deepcopy(self.policy).requires_grad_(False), learning_rate

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            before = log_likelihoods(self.reference, batch)
        chosen, rejected = (BETA * (log_likelihoods(self.policy, batch) - before)).unbind(1)
        return {"loss": -F.logsigmoid(chosen - rejected).mean(), "margin": (chosen - rejected).mean()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.print(f"step {self.global_step}: loss {outputs['loss']:.5f}, margin {outputs['margin']:.3f}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.policy.parameters(), lr=self.learning_rate)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by name or folder")
    parser.add_argument("--strategy", default="pp_align")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.eos_token

    def collate(sentences):
        texts = [text for sentence in sentences for text in (sentence, sentence.upper())]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt")
        return {name: values.unflatten(0, (-1, 2)) for name, values in batch.items()}

    sentences = [each for each in " ".join(" ".join(topics.values()).split()).split(". ") if len(each) > 40]
    L.Trainer(
        strategy=arguments.strategy,
        accelerator="cpu",
        devices=arguments.devices,
        max_steps=arguments.steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Preferences(arguments.model, arguments.learning_rate), DataLoader(sentences, 4, collate_fn=collate))


if __name__ == "__main__":
    main()
