"""Describe what the user has asked to verify, and validate it before any process starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from torch import nn

from lightning_pp.batchnorm import OrderedSyncBatchNorm
from lightning_pp.errors import require_whole_number
from lightning_pp.strategy import PPAlignStrategy

_OUR_FLAGS = ("strategy", "devices", "num_nodes", "max_epochs", "max_steps", "limit_train_batches", "fast_dev_run")


class Pieces(Enum):
    """This enum says what one process must take as a batch to get the pipeline's results."""

    MICRO_BATCHES = auto()
    UNSPLIT = auto()  # each replica's batch, which the pipeline does not split either
    JOINED = auto()  # each replica's batch, which the pipeline joins from micro-batches
    POOLED = auto()  # the global batch, which the pipeline joins from all replicas' micro-batches

    @property
    def is_joined(self) -> bool:
        return self in (Pieces.JOINED, Pieces.POOLED)


@dataclass(frozen=True)
class Layout:
    given: dict[str, Any]
    stages: int
    replicas: int
    options: dict[str, Any]  # arguments of the strategy
    pieces: Pieces = Pieces.MICRO_BATCHES

    @classmethod
    def of(cls, given: Mapping[str, Any], shared: Mapping[str, Any]) -> "Layout":
        if not isinstance(given, Mapping):
            raise TypeError(f"A layout must be a dict, such as {{'stages': 2, 'replicas': 2}}, not {given!r}.")
        options = {"stages": 1, **shared, **given, "start_method": "fork", "reassemble": True}
        replicas = options.pop("replicas", 1)
        require_whole_number("stages", options["stages"])
        require_whole_number("replicas", replicas)
        PPAlignStrategy(**options)  # it refuses what it does not know
        if options.get("overlap_accumulation"):
            raise ValueError("`verify` follows a run batch by batch. Leave `overlap_accumulation` out of the layout.")
        return cls(dict(given), options["stages"], replicas, options)

    @property
    def may_climb(self) -> bool:
        return self.options.get("whole_batch", True) and not self.options.get("bitwise")

    @property
    def name_of_pieces(self) -> str | None:
        """Return the pieces' name for the report, or None if they are the global batches."""
        if self.pieces is Pieces.MICRO_BATCHES:
            return "micro-batches"
        return None if self.replicas == 1 or self.pieces is Pieces.POOLED else "replicas' batches"

    def keeping_apart(self) -> "Layout":
        return replace(self, options={**self.options, "whole_batch": False})


@dataclass(frozen=True)
class Job:
    module: LightningModule
    data: Any
    steps: int
    flags: dict[str, Any]  # arguments of the Trainer
    folder: Path

    @property
    def batches(self) -> int:
        return self.steps * self.flags.get("accumulate_grad_batches", 1)

    def check(self, layouts: Sequence[Layout]) -> None:
        if not isinstance(self.module, LightningModule):
            raise TypeError(f"`module` must be a `lightning.pytorch.LightningModule`, not {type(self.module)}.")
        if not self.module.automatic_optimization:
            raise ValueError(
                "`verify` does not follow manual optimization. Such a step runs in lockstep, on whole batches."
            )
        require_whole_number("steps", self.steps)
        for name in (name for name in _OUR_FLAGS if name in self.flags):
            raise ValueError(f"Leave `{name}` out of `trainer`: `verify` sets it from `layouts` and `steps`.")
        synced = any(isinstance(layer, (nn.SyncBatchNorm, OrderedSyncBatchNorm)) for layer in self.module.modules())
        if (synced or self.flags.get("sync_batchnorm")) and any(layout.replicas > 1 for layout in layouts):
            raise ValueError(
                "One process cannot repeat batch norm that is synchronised over replicas. Verify layouts with one "
                "replica, or with plain batch norm."
            )
