"""Add up the ranks' processor time for a model so narrow that Python takes nearly all of it, as it would on fast GPUs.

The model is a Hugging Face Llama of 32 layers and width 32, and a batch is 16 micro-batches of 1 x 8 tokens. Before
each batch of the Trainer's, rank 0 takes the same micro-batches through a whole copy in plain PyTorch, with the same
optimizer. The run fails if the two get different gradients.
"""

import argparse
import time

import lightning as L
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from harness import on_ranks, parse_race, quiet_trainer, spread
from rounds import WARM_UP_ROUNDS, check_gradients

MICRO_BATCHES, TOKENS, VOCABULARY = 16, 8, 128


class NarrowLlama(L.LightningModule):
    def __init__(self, layers, use_cache):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": VOCABULARY}
        self.model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, use_cache=use_cache, **sizes))

    def training_step(self, batch, batch_idx=0):
        return self.model(input_ids=batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


class Turns(L.Callback):
    def __init__(self, whole, seconds):
        self.whole, self.optimizer, self.seconds = whole, whole.configure_optimizers(), seconds
        self.group, self.rounds = dist.new_group(), []
        self.alone = self.start = self.deadline = None

    def step_alone(self, batch):
        start = time.process_time()
        self.optimizer.zero_grad()
        for row in batch.split(1):
            (self.whole.training_step(row) / len(batch)).backward()
        self.optimizer.step()
        return time.process_time() - start

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx > WARM_UP_ROUNDS:
            sums = torch.tensor([time.process_time() - self.start, self.alone, time.monotonic() > self.deadline])
            dist.all_reduce(sums, group=self.group)
            self.rounds.append(sums[:2].tolist())
            trainer.should_stop = bool(sums[2])
        else:
            self.deadline = time.monotonic() + self.seconds
        dist.barrier(self.group)
        self.alone = self.step_alone(batch) if self.group.rank() == 0 or not batch_idx else 0.0
        dist.barrier(self.group)
        self.start = time.process_time()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step == 0:
            reference = {name: parameter.grad for name, parameter in self.whole.named_parameters()}
            check_gradients("lightning_pp", module, reference, self.group)


def run_rank(arguments):
    layers, count = 4 if arguments.quick else 32, WARM_UP_ROUNDS + arguments.rounds + 1
    tokens = torch.randint(VOCABULARY, (count, MICRO_BATCHES, TOKENS), generator=torch.Generator().manual_seed(1))
    for schedule in arguments.schedules:
        turns = Turns(NarrowLlama(layers, arguments.use_cache), arguments.seconds)
        options = {"schedule": schedule, "micro_batches": MICRO_BATCHES}
        trainer = quiet_trainer(options, max_epochs=1, callbacks=[turns])
        trainer.fit(NarrowLlama(layers, arguments.use_cache), DataLoader(tokens, batch_size=None))
        if dist.get_rank() == 0:
            times = spread([1000 * alone for _, alone in turns.rounds], 0)
            ratios = spread([ours / alone for ours, alone in turns.rounds], 2)
            print(f"{dist.get_world_size():6}  {schedule:16}{len(turns.rounds):6}  {times:22}{ratios}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--schedules", nargs="+", default=["1f1b", "interleaved", "zero_bubble_v"])
    parser.add_argument("--use-cache", action="store_true", help="let the model fill a key-value cache")
    arguments = parse_race(parser, rounds=20, seconds=20)
    print(f"stages  {'schedule':16}rounds  {'one process, ms':22}all ranks' processor time ÷ one process's", flush=True)
    for stages in [2] if arguments.quick else arguments.stages:
        on_ranks(stages, run_rank, arguments)


if __name__ == "__main__":
    main()
