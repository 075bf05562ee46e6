"""Train random modules, whose parts begin late or depend on the data, on random layouts.

Default options are compared with the stock Trainer, and `whole_batch=False` with plain accumulation. To try the seeds
from 0 to 999: `python tests/random_modules.py 0 1000`.
"""

import collections
import faulthandler
import os
import random
import sys
import traceback
import warnings
from typing import NamedTuple
from unittest import mock

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import rank_zero_only
from torch import nn

from launching import launch
from lightning_pp.errors import PipelineError
from random_parts import PARTS, ClampsTheGradient, Context, Part
from training import CLASSES, WIDTH, labelled, loader, make_trainer, seeded, split_rows

STEPS, SAMPLES, DEADLINE = 6, 8, 60
TRIGGERS = {
    "always": lambda step, inputs: True,
    "from step 2": lambda step, inputs: step >= 2,
    "at step 3": lambda step, inputs: step == 3,
    "at odd steps": lambda step, inputs: step % 2 == 1,
    "until step 2": lambda step, inputs: step < 2,
    "by the first row": lambda step, inputs: bool(inputs[0, 0] > 0.5),
    "late, by the largest value": lambda step, inputs: step >= 2 and bool(inputs[:, 1].max() > 1.2),
}


class NormalisedSGD(torch.optim.SGD):
    """From its third step on, it couples all parameters."""

    def step(self, closure=None):
        loss = closure() if closure else None
        (group,) = self.param_groups
        group["steps"] = group.get("steps", 0) + 1
        gradients = [parameter.grad for parameter in group["params"] if parameter.grad is not None]
        if group["steps"] > 2:
            norm = sum(gradient.square().sum() for gradient in gradients) ** 0.5
            for gradient in gradients:
                gradient.div_(norm + 0.1)
        super().step()
        return loss


class Case(NamedTuple):
    parts: list  # each a class, and the name of its trigger
    optimizer: type
    stages: int
    replicas: int
    options: dict
    flags: dict


def draw(seed):
    pick = random.Random(seed)
    parts = [(pick.choice(PARTS), pick.choice(list(TRIGGERS))) for _ in range(pick.randint(1, 3))]
    parts += [(Part, "always")] * pick.randint(1, 3)
    pick.shuffle(parts)
    stages, replicas = pick.choices([(2, 1), (3, 1), (1, 1), (2, 2)], [11, 6, 1, 2])[0]
    options = {
        "schedule": pick.choice(["auto", "gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v"]),
        "recompute": pick.random() < 0.25,
    }
    if pick.random() < 0.4 and not any(issubclass(kind, ClampsTheGradient) for kind, _ in parts):
        options.update(whole_batch=False, micro_batches=pick.choice([2, 4]))
    flags = {"accumulate_grad_batches": pick.choice([1, 1, 2]), "gradient_clip_val": pick.choice([None, None, 0.5])}
    optimizer = NormalisedSGD if pick.random() < 0.1 else torch.optim.SGD
    return Case(parts, optimizer, stages, replicas, options, flags)


class Module(L.LightningModule):
    def __init__(self, case, is_pipelined=False):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.parts = nn.ModuleList(kind() for kind, _ in case.parts)
        self.head = nn.Linear(WIDTH, CLASSES)
        self.case, self.is_pipelined, self.memory = case, is_pipelined, torch.zeros(WIDTH)

    def on_train_batch_start(self, batch, batch_idx):
        for part, (_, trigger) in zip(self.parts, self.case.parts, strict=True):
            part.before_batch(TRIGGERS[trigger](batch_idx, batch[0]))

    def training_step(self, batch, batch_idx):
        context, hidden = Context(self), self.first(batch[0])
        for part, (_, trigger) in zip(self.parts, self.case.parts, strict=True):
            hidden = part.use(hidden, TRIGGERS[trigger](batch_idx, batch[0]), context)
        loss = F.cross_entropy(self.head(hidden), batch[1])
        for finish in context.finishers:
            finish()
        return loss + 0.3 * sum(context.terms)

    def configure_optimizers(self):
        unregistered = [part.unregistered for part in self.parts if hasattr(part, "unregistered")]
        self.optimizer = self.case.optimizer([*self.parameters(), *unregistered], lr=0.05, momentum=0.9)
        return self.optimizer

    def state(self):
        seen = {f"seen {index}": torch.as_tensor(part.seen()) for index, part in enumerate(self.parts)}
        rate = torch.tensor(vars(self)["optimizer"].param_groups[0]["lr"] if "optimizer" in vars(self) else 0.05)
        return {name: value.double().clone() for name, value in {**self.state_dict(), **seen, "rate": rate}.items()}


def accumulate(module, batches, case):
    optimizer, window = module.configure_optimizers(), case.flags["accumulate_grad_batches"]
    for step, batch in enumerate(batches):
        module.on_train_batch_start(batch, step)
        for piece, samples in split_rows(batch, case.options["micro_batches"]):
            (module.training_step(piece, step) * samples / SAMPLES / window).backward()
        if (step + 1) % window == 0:
            if limit := case.flags["gradient_clip_val"]:
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], limit)
            optimizer.step()
            optimizer.zero_grad()


def train(case, batches, folder):
    """On every rank. The module's state when it has been trained, and the reference's at its start and its end."""
    os.environ["TEST_REPLICAS"], rank = str(case.replicas), rank_zero_only.rank
    module, options = seeded(lambda: Module(case, True)), {"stages": case.stages, **case.options}
    # All replicas get the same batches, so that one device is the reference.
    trainer = make_trainer(case.stages * case.replicas, folder, options, use_distributed_sampler=False, **case.flags)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer.fit(module, loader(batches))
    with mock.patch.dict(os.environ, RANK="0"):
        reference = seeded(lambda: Module(case))
        start = reference.state()
        if "whole_batch" in options:
            accumulate(reference, batches, case)
        else:
            make_trainer(1, folder, strategy="auto", **case.flags).fit(reference, loader(batches))
    rank_zero_only.rank = rank
    return module.state(), start, reference.state()


def difference(state, start, expected):
    """Each value is judged against how far training has moved it, so that a missed update cannot hide."""
    for name, wanted in expected.items():
        error, moved = (state[name] - wanted).norm(), (wanted - start[name]).norm()
        if not error <= 1e-3 * moved + 1e-6 * wanted.norm() + 1e-7:
            return f"{name} is off by {error:.2g} of {moved:.2g}"
    return None


def difference_if_late(part, folder, **options):
    """On both ranks. For a module with that one part, which begins at step 2."""
    options = {"schedule": "gpipe", "cuts": ["parts.1"], **options}
    flags = {"accumulate_grad_batches": 1, "gradient_clip_val": None}
    case = Case([(part, "from step 2"), (Part, "always")], torch.optim.SGD, 2, 1, options, flags)
    return difference(*train(case, labelled(4), folder))


def outcome_of(seed):
    """One of "same", "refused", "wrong", "obscure" and "hang", and the details."""
    case = draw(seed)

    def work(folder):
        faulthandler.dump_traceback_later(DEADLINE - 5, file=sys.__stderr__)
        rank_zero_only.rank = int(os.environ["RANK"])
        try:
            found = difference(*train(case, labelled(STEPS, SAMPLES, seed), folder))
        except Exception as error:
            return "refused" if isinstance(error, PipelineError) else "obscure", traceback.format_exc()
        return ("wrong", found) if found else None

    try:
        results = launch(case.stages * case.replicas, work, seconds=DEADLINE)
    except AssertionError as error:
        return "hang" if "still running" in str(error) else "obscure", str(error)
    return min(filter(None, results), default=("same", ""))


def describe(case):
    parts = ", ".join(f"{kind.__name__} {trigger}" if kind is not Part else "-" for kind, trigger in case.parts)
    return f"{parts}; {case.optimizer.__name__}, {case.stages} × {case.replicas}, {case.options}, {case.flags}"


def main(seeds):
    counts = collections.Counter()
    for seed in seeds:
        outcome, details = outcome_of(seed)
        counts[outcome] += 1
        if outcome != "same":
            print(f"{seed} {outcome}: {describe(draw(seed))}\n    {details.strip()[-400:]!r}", flush=True)
    print(dict(counts))
    return any(counts[outcome] for outcome in ("wrong", "obscure", "hang"))


if __name__ == "__main__":
    import conftest  # noqa: F401  (it prepares this process for forking)

    sys.exit(main(range(*map(int, sys.argv[1:]))))
