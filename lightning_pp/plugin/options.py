"""Check the strategy's options as soon as they are given."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_pp.data.module import AlignedDataModule
from lightning_pp.errors import PipelineError
from lightning_pp.partition.microbatches import SplitBatch, Splitter
from lightning_pp.partition.plan import Request


@dataclass(frozen=True)
class Options:
    stages: int | None
    micro_batches: int | None
    micro_batch_size: int | None
    schedule: str
    chunks: int | None
    cuts: Sequence[str] | None
    split_batch: SplitBatch | None
    log_micro_batch_losses: bool
    delay_loss_scaling: bool
    bitwise: bool
    digest: str | None
    memory_limit: int | None

    def __post_init__(self) -> None:
        for name in ("stages", "micro_batches", "micro_batch_size", "chunks"):
            value = getattr(self, name)
            if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
                raise ValueError(f"`{name}` must be a whole number of 1 or more, or None, not {value!r}.")
        if self.micro_batches is not None and self.micro_batch_size is not None:
            raise ValueError("Give either `micro_batches` or `micro_batch_size`, not both.")
        for name in ("log_micro_batch_losses", "delay_loss_scaling", "bitwise"):
            if getattr(self, name) not in (True, False):
                raise ValueError(f"`{name}` must be True or False, not {getattr(self, name)!r}.")
        if self.schedule == "1f1b" and self.chunks not in (None, 1):
            raise ValueError(f"'1f1b' has one chunk on a stage. For `chunks={self.chunks}` use 'interleaved'.")
        if self.cuts is not None and (isinstance(self.cuts, str) or not all(isinstance(c, str) for c in self.cuts)):
            raise ValueError(f"`cuts` must be a list of module paths, such as ['blocks.4'], not {self.cuts!r}.")
        if self.split_batch is not None and not callable(self.split_batch):
            raise ValueError(f"`split_batch` must be a function of (batch, count), not {self.split_batch!r}.")
        if self.bitwise and not self.delay_loss_scaling:
            raise ValueError("`bitwise=True` needs `delay_loss_scaling=True`: a loss's share depends on the layout.")

    def agreeing_with(self, datamodule: Any, replicas: int) -> "Options":
        """An AlignedDataModule lays its samples out for one micro-batch size."""
        if not isinstance(datamodule, AlignedDataModule):
            if self.bitwise and self.micro_batches is None and self.micro_batch_size is None:
                raise PipelineError(
                    "`bitwise=True` needs the same micro-batches in every layout, but their default number depends on "
                    "the stages. State `micro_batch_size` or `micro_batches`, or use an AlignedDataModule."
                )
            return self
        size = datamodule.micro_batch_size
        if self.micro_batch_size not in (None, size):
            raise PipelineError(
                f"The strategy has `micro_batch_size={self.micro_batch_size}`, and the AlignedDataModule has {size}. "
                "State it once, in the AlignedDataModule."
            )
        count = datamodule.global_batch_size // (size * replicas)
        if self.micro_batches not in (None, count):
            raise PipelineError(
                f"The strategy has `micro_batches={self.micro_batches}`, but the AlignedDataModule gives each of "
                f"{replicas} replicas {count} micro-batches of {size} samples. Leave `micro_batches` out."
            )
        return replace(self, micro_batches=None, micro_batch_size=size)

    def request(self, stages: int) -> Request:
        cuts = None if self.cuts is None else tuple(self.cuts)
        return Request(
            stages, 1 if self.schedule == "1f1b" else self.chunks, cuts, self.bitwise, self.schedule, self.memory_limit
        )

    def splitter(self, stages: int) -> Splitter:
        return Splitter(self.micro_batches or max(8, 2 * stages), self.micro_batch_size, self.split_batch)


def loss_factors(backward_loss: str | Mapping[str, float]) -> dict[str, float]:
    factors = {backward_loss: 1.0} if isinstance(backward_loss, str) else backward_loss
    if not (
        isinstance(factors, Mapping)
        and factors
        and all(isinstance(n, str) and isinstance(f, numbers.Real) and math.isfinite(f) for n, f in factors.items())
    ):
        raise ValueError(
            "`backward_loss` must be the name of a loss, or map names to finite factors, as in "
            f"{{'task': 1.0, 'penalty': 0.1}}. It is {backward_loss!r}."
        )
    return {name: float(factor) for name, factor in factors.items()}
