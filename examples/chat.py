"""Fine-tune SmolLM2 to answer questions from Python's own documentation, with the loss on the answers alone.

    python examples/chat.py fit --config examples/chat.yaml
    python examples/chat.py fit --config examples/chat.yaml --trainer.strategy=auto --trainer.devices=1
    tensorboard --logdir lightning_logs

The first command runs a pipeline of 2 stages and the second one device, and TensorBoard shows the same curves for both.
The module knows nothing of pipelines. Its loss is a mean over the answers' tokens, whose number varies by row.
"""

from pydoc_data.topics import topics

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import lightning_pp  # noqa: F401  (registers "pp_align")

NO_LABEL = -100


class Chat(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch, use_cache=False).loss
        self.log("train_loss", loss, prog_bar=True)
        self.log("answer_tokens", (batch["labels"] != NO_LABEL).sum().float())
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.model(**batch, use_cache=False).loss, prog_bar=True)


class Questions(L.LightningDataModule):
    """Each topic of the language reference gives a question, and its first paragraph the answer."""

    def __init__(self, name: str, batch_size: int = 8, most_tokens: int = 80) -> None:
        super().__init__()
        self.tokenizer, self.batch_size, self.most_tokens = AutoTokenizer.from_pretrained(name), batch_size, most_tokens
        self.dialogues = []
        for text in dict.fromkeys(topics.values()):
            title, *paragraphs = (" ".join(piece.strip("*=-\n").split()) for piece in text.split("\n\n"))
            if answer := next((paragraph for paragraph in paragraphs if paragraph.endswith(".")), None):
                self.dialogues.append((f"Explain this part of Python: {title}", answer))

    def collate(self, dialogues):
        rows, labels = [], []
        for question, answer in dialogues:
            turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
            prompt = self.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
            tokens = self.tokenizer.apply_chat_template([*turns, {"role": "assistant", "content": answer}])["input_ids"]
            rows.append(torch.tensor(tokens[: self.most_tokens]))
            labels.append(rows[-1].masked_fill(torch.arange(len(rows[-1])) < len(prompt), NO_LABEL))
        return {
            "input_ids": pad_sequence(rows, batch_first=True, padding_value=self.tokenizer.eos_token_id),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=NO_LABEL),
        }

    def train_dataloader(self):
        return DataLoader(self.dialogues[self.batch_size :], self.batch_size, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(self.dialogues[: self.batch_size], self.batch_size, collate_fn=self.collate)


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("model.name", "data.name")


if __name__ == "__main__":
    CLI(Chat, Questions)
