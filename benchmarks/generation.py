"""Time `generate` in lockstep against one process, with a `memory_limit` below the model's weights.

Each contender is a Trainer with processes of its own, one thread each, and they take turns at a prompt. The run fails
if their tokens differ. Growth is how far a rank's resident memory rises during a batch, sampled every 20 ms.
"""

import argparse
import tempfile

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from harness import QUIET, join, parse_race, quiet_trainer, spread
from turns import Contender, TakesTurns, take_turns
from works import STAGES

OURS, ALONE = f"{STAGES} stages", "one process"
PROMPT, NEW_TOKENS = 16, 32


class Writer(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def configure_model(self):
        self.model = AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32)

    def predict_step(self, batch):
        return self.model.generate(batch, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)


class Turns(TakesTurns):
    def on_predict_batch_start(self, *arguments):
        self.wait_for_turn()

    def on_predict_batch_end(self, trainer, module, outputs, *arguments):
        self.report = outputs.tolist()


def predict(label, name, limit, prompts, rank, rendezvous, line):
    join(rank, 1 if label == ALONE else STAGES, rendezvous)
    if label == ALONE:
        trainer = L.Trainer(accelerator="cpu", devices=1, callbacks=[Turns(line)], **QUIET)
    else:
        trainer = quiet_trainer({"memory_limit": limit}, callbacks=[Turns(line)])
    trainer.predict(Writer(name), DataLoader(prompts, batch_size=None))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="(default: %(default)s)")
    parser.add_argument("--rows", type=int, default=1, help="prompts in a batch (default: %(default)s)")
    arguments = parse_race(parser, rounds=20, seconds=120)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.quick:
            sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 2}
            LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes)).save_pretrained(folder)
        name = folder if arguments.quick else arguments.model
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        weights, words = sum(weight.nbytes for weight in model.parameters()), model.config.vocab_size
        del model
        shape = arguments.rounds + 3, arguments.rows, PROMPT
        prompts = list(torch.randint(3, words, shape, generator=torch.Generator().manual_seed(0)))
        contenders = {
            label: Contender(ranks, predict, (label, name, int(0.8 * weights), prompts), folder)
            for label, ranks in {OURS: STAGES, ALONE: 1}.items()
        }
        take_turns(contenders.values(), 2, arguments.rounds, arguments.seconds)
    for ours, alone in zip(contenders[OURS].reports, contenders[ALONE].reports, strict=True):
        if any(tokens != alone[0] for tokens in ours):
            raise RuntimeError(f"The tokens are {ours}, and in one process {alone[0]}")
    print(f"{NEW_TOKENS} new tokens, {weights / 2**20:.0f} MiB of weights, and a limit of 0.8 of that.")
    print(f"torch {torch.__version__}. Medians, with quartiles, from the third batch on. The tokens are the same.")
    print(f"  {'':14}{'batch, ms':24}{'÷ one process':24}{'first two, s':16}most growth, MiB")
    for label, contender in contenders.items():
        seconds = contender.seconds
        times = spread([1000 * each for each in seconds[2:]], 0)
        ratios = spread([own / alone for own, alone in zip(seconds, contenders[ALONE].seconds, strict=True)][2:], 2)
        growth = max(contender.growth[1:]) / 2**20
        print(f"  {label:14}{times:24}{ratios:24}{f'{seconds[0]:.1f}, {seconds[1]:.1f}':16}{growth:.1f}")


if __name__ == "__main__":
    main()
