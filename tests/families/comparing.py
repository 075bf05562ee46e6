"""Train a module with default options on two stages, and under the stock Trainer, and say how the two compare."""

import contextlib
import copy
import os
import tempfile
from typing import NamedTuple

import lightning as L
import torch
from torch.utils._pytree import tree_map_only

from launching import launch
from lightning_pp.microbatch.verdict import Rung, Verdict
from lightning_pp.strategy import standing_of
from training import loader, make_trainer

# Of a tensor's norm plus a thousandth of the largest. In float64 many models still take a softmax or norm in float32.
TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-5}


class Comparison(NamedTuple):
    verdict: str  # "same", "random", or in capitals a fault
    rung: int = 0
    detail: str = ""


class Record(L.Callback):
    def __init__(self):
        self.steps = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.steps.append(
            {name: p.grad.to_dense().clone() for name, p in module.named_parameters() if p.grad is not None}
        )

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.steps[-1]["the loss"] = outputs["loss"].clone()


def train(module, batches, ranks, folder, seed=0):
    """Return each step's loss and this rank's gradients, then the buffers. Also return the verdict on splitting."""
    module, record = copy.deepcopy(module), Record()
    L.seed_everything(seed, verbose=False)
    strategy = "pp_align" if ranks > 1 else "auto"
    trainer = make_trainer(ranks, folder, strategy=strategy, callbacks=[record], gradient_clip_val=1.0)
    trainer.fit(module, loader(copy.deepcopy(batches)))
    standing = standing_of(trainer.strategy, "training_step") if ranks > 1 else None
    # A single batch that stayed whole counts, although the later ones might overlap.
    verdict = standing and (standing.why_whole or standing.verdict or Verdict(Rung.WHOLE))
    state = module.state_dict()
    return [*record.steps, {name: state[name] for name, _ in module.named_buffers() if name in state}], verdict


def worst_difference(found, expected):
    errors = [(0.0, "")]
    for number, (own, stock) in enumerate(zip(found, expected, strict=True)):
        floor = 1e-3 * max(
            [float(tensor.double().norm()) for name, tensor in stock.items() if name != "the loss"] or [0]
        )
        for name in own.keys() | stock.keys():
            ours, theirs = (each.get(name, torch.zeros(())).double() for each in (own, stock))
            error = (ours - theirs).norm() / (theirs.norm() + floor + 1e-30)
            errors.append((float(error.nan_to_num(torch.inf)), f"{name} at step {number}"))
    return max(errors)


def widened(module, batches):
    wide = tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, batches)
    return copy.deepcopy(module).double(), wide


def compare(module, batches, seconds=120, on_rank_one=None):
    """`on_rank_one(folder, dtype)` stands in for that rank's call of `train`."""
    dtype = next(module.parameters()).dtype

    def work(folder):
        is_own = on_rank_one is None or os.environ["RANK"] == "0"
        return train(module, batches, 2, folder) if is_own else on_rank_one(folder, dtype)

    with tempfile.TemporaryDirectory() as folder:
        expected, _ = train(module, batches, 1, folder)
        try:
            results = launch(2, work, seconds)
        except AssertionError as error:
            return Comparison("FAILS", detail=str(error))
        (last, verdict), (first, _) = results
        error, place = worst_difference([a | b for a, b in zip(first, last, strict=True)], expected)
        if error < TOLERANCES[dtype]:
            return Comparison("same", int(verdict.rung), verdict.reason)
        is_random = worst_difference(train(module, batches, 1, folder, seed=1)[0], expected)[0] > 0
        if not is_random and dtype is torch.float32:
            # Some shrunken models magnify rounding. A fault would not shrink with it.
            with contextlib.suppress(RuntimeError):  # not every model runs in float64
                return compare(*widened(module, batches), seconds, on_rank_one)
        return Comparison("random" if is_random else "DIFFERS", int(verdict.rung), f"{place} is off by {error:.1e}")
