"""Hash an optimizer step independently of the layout, so that two runs can be compared by comparing strings."""

from collections.abc import Mapping, Sequence

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_pp._compat import lightning_internals
from lightning_pp.runtime.stage import Stage
from lightning_pp.trainer.reporting.losses import Score
from lightning_pp.utilities.fingerprints import digest_of
from lightning_pp.utilities.memory import host_bytes

_LOGGED_DIGITS = 6  # loggers take numbers, and TensorBoard's float32 holds 24 bits


class Digests:
    """Every method is collective over the world."""

    def __init__(self, trainer: Trainer, stage: Stage, of_tensors: bool) -> None:
        self._trainer, self._stage, self._of_tensors = trainer, stage, of_tensors
        self._found: dict[str, str] = {}

    def before_update(self, window: Sequence[Score | None]) -> None:
        losses = [score and sorted((name, value.hex()) for name, value in score.losses.items()) for score in window]
        self._found = {"losses": digest_of([repr(losses).encode()])}
        if self._of_tensors:
            parameters = self._trainer.lightning_module.named_parameters()
            self._found["gradients"] = self._of_all_stages({name: p.grad for name, p in parameters if self._owns(name)})

    def after_update(self) -> dict[str, str]:
        """Log the step's digests and return them. There are none while gradients are still accumulating."""
        trainer, found, self._found = self._trainer, self._found, {}
        if found and self._of_tensors:
            parameters = trainer.lightning_module.named_parameters()
            found["weights"] = self._of_all_stages({name: p for name, p in parameters if self._owns(name)})
        if found and lightning_internals.logs_this_batch(trainer):
            numbers = {f"digest/{name}": float(int(text[:_LOGGED_DIGITS], 16)) for name, text in found.items()}
            lightning_internals.write_to_loggers(trainer, numbers)
            listing = ", ".join(f"{name} {text}" for name, text in found.items())
            rank_zero_info(f"Digests after step {trainer.global_step}: {listing}")
        return found

    def _owns(self, name: str) -> bool:
        ranks = self._stage.ranks
        return ranks.replica == 0 and self._stage.weights.holders_of(name)[0] == ranks.stage

    def _of_all_stages(self, own: Mapping[str, Tensor | None]) -> str:
        hashed = [
            (name, digest_of([host_bytes(tensor.to_dense())])) for name, tensor in own.items() if tensor is not None
        ]
        everyone = self._stage.ranks.exchange(hashed)
        return digest_of(repr(entry).encode() for entry in sorted(entry for part in everyone for entry in part))
