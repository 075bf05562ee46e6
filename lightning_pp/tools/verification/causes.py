"""Guess why two runs diverge."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_pp.tools.verification.accumulation import Scored
from lightning_pp.tools.verification.report import Parting
from lightning_pp.trainer.reporting.losses import weighted_mean
from lightning_pp.utilities.trees import reachable_tensors

RANDOM = (
    "The step draws random numbers other than dropout's, and a whole batch would get other draws. To have this "
    "compared too, verify once with that noise switched off."
)
KEPT_APART = "The pipeline was compared with `whole_batch=False`, where one process can repeat its draws."
_STATE = (
    "state carried between micro-batches. The same micro-batch, run twice with the same seed, gave two losses, so the "
    "step reads something that it changes: a counter, a queue, a hidden state or a generator of its own. Change it in "
    "`on_train_batch_end`, which runs once a batch."
)
_REPLICAS = (
    "a loss that is not a plain mean over samples. Each replica computes it from its own share of the batch, as under "
    "DDP. With an AlignedDataModule, sums and counts span the global batch."
)
# The share of a difference that a guess may leave unexplained. Many counts of tokens are tried, so one may fit by luck.
_SUM_FIT, _TOKEN_FIT = 0.02, 0.001
_ROUNDING = 5e-7  # the relative rounding error of a loss in float32


@dataclass(frozen=True)
class Clues:
    """Clues hold what the one-process runs have shown about the step. Each list has an entry per optimizer step."""

    has_micro_batches: bool  # if not, the pieces are the replicas' batches
    has_batch_norm: bool
    carries_state: bool
    draws_random_numbers: bool
    summed: list[bool]
    token_mean: list[bool]


def of_batching(parting: Parting, clues: Clues) -> str:
    if not clues.has_micro_batches:
        return _REPLICAS + " Batch norm takes its statistics from that share too." * clues.has_batch_norm
    found = []
    if clues.summed[parting.step]:
        found.append(
            "a summed loss. The whole batch's loss is the sum of its micro-batches', and the strategy takes their "
            "mean. Return a mean over the samples, and scale the learning rate to match."
        )
    elif clues.token_mean[parting.step]:
        found.append(
            "a mean over tokens, of which the micro-batches hold different numbers. Return their count beside the "
            "loss: `{'loss': loss, 'loss_weight': count}`."
        )
    if clues.carries_state:
        found.append(_STATE)
    if clues.has_batch_norm:
        found.append(
            "batch norm, which takes its statistics from each micro-batch. That is often acceptable: a larger "
            "`micro_batch_size` brings it closer. Group norm and layer norm do not depend on the batch. A "
            "loss that mixes samples, such as a contrastive one, would be hidden behind this: verify once with batch "
            "norm in eval mode."
        )
    return " Also: ".join(found) or (
        "a loss that mixes samples, such as a contrastive one, or a layer that does. Each micro-batch sees only its "
        "own samples; `micro_batches=1` keeps a replica's together. A term that is summed, or averaged over some of "
        "the samples, looks the same."
    )


def of_pipeline(parting: Parting, clues: Clues) -> str:
    if clues.carries_state and clues.has_micro_batches:
        return f"{_STATE} Each replica has its own state, and stages read theirs in the order of the schedule."
    if parting.quantity == "buffer" and clues.has_batch_norm:
        return (
            "batch norm that a step calls twice, as a siamese network does. Its running statistics then take the "
            "micro-batches in the order of the schedule, which changes no gradient."
        )
    guess = {
        "loss": "a step that depends on its rank, the clock or state outside the module",
        "gradient": "a hook or a backward that depends on its rank, or on another stage's gradients",
        "update": "an optimizer or a hook that reads all gradients, as for a norm, where a stage has only its own "
        "(`strategy.gradient_norm()` gives the whole model's)",
        "buffer": "a buffer that is changed outside the step, or by several stages",
    }[parting.quantity]
    return f"{guess}. If your module has none, this is a fault of lightning-pp: please report it."


def is_summed(window: Sequence[Scored], whole: float, batches: int) -> bool:
    return _explains(math.fsum(scored.loss for scored in window) / batches, window, whole, _SUM_FIT)


def is_token_mean(window: Sequence[Scored], whole: float) -> bool:
    """Return whether weighting each micro-batch by a count of its labels gives the whole batch's loss."""
    losses = [scored.loss for scored in window]
    for tensors in zip(*(reachable_tensors(scored.data) for scored in window), strict=False):
        guesses = (weighted_mean(zip(losses, counts, strict=True))[0] for counts in _counts(tensors))
        if any(_explains(guess, window, whole, _TOKEN_FIT) for guess in guesses):
            return True
    return False


def _counts(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Yield counts of entries that are not padding, also without position 0, which language models do not predict."""
    if all(tensor.ndim and tensor.numel() and not tensor.is_sparse for tensor in tensors):
        for padding in {-100, -1, 0, *(tensor.flatten()[-1].item() for tensor in tensors)}:
            yield [int((tensor != padding).sum()) for tensor in tensors]
            if tensors[0].ndim > 1:
                yield [int((tensor[:, 1:] != padding).sum()) for tensor in tensors]


def _explains(guess: float, window: Sequence[Scored], whole: float, fit: float) -> bool:
    gap = abs(weighted_mean((scored.loss, scored.weight) for scored in window)[0] - whole)
    if math.isnan(gap):  # the mean of a micro-batch with no labelled token
        gap = abs(whole)
    rounding = _ROUNDING * abs(whole)
    return gap > 10 * rounding and abs(guess - whole) <= fit * gap + rounding
