"""Check the strategy's options as soon as they are given."""

import math
import numbers
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_pp._compat import lightning_internals
from lightning_pp._compat.old_torch import HAS_GRADIENT_TYPES, SHOWS_SAVING_HOOKS
from lightning_pp.data.module import AlignedDataModule
from lightning_pp.errors import PipelineError, require_whole_number
from lightning_pp.microbatch.splitting import SplitBatch, Splitter
from lightning_pp.microbatch.verdict import Policy
from lightning_pp.options import parsing
from lightning_pp.parameters.updates import NARROW
from lightning_pp.replay.plan import Request
from lightning_pp.schedule.generators import GENERATORS, SPLITTING_BACKWARD
from lightning_pp.schedule.machines import Machine
from lightning_pp.sharding.recording import is_fully_sharded


@dataclass(frozen=True)
class Options:
    stages: int | None = None
    micro_batches: int | None = None
    micro_batch_size: int | None = None
    evaluation_micro_batches: int | None = None
    schedule: str = "auto"
    chunks: int | None = None
    cuts: Sequence[str] | None = None
    split_batch: SplitBatch | None = None
    log_micro_batch_losses: bool = False
    delay_loss_scaling: bool = True
    bitwise: bool = False
    digest: str | None = None
    recompute: bool | Sequence[int] = False
    memory_limit: int | None = None
    state_dict_type: str = "full"
    reassemble: bool = True
    timeline: bool = False
    whole_batch: bool = True
    overlap_accumulation: bool = False
    shard_optimizer: bool = False
    master_weights: bool = False
    tensor_parallel_size: int = 1
    is_aligned: bool = False  # whether the data comes from an AlignedDataModule
    is_seeded: bool = False  # whether a batch in lockstep has an RNG seed of its own, as micro-batches do

    @staticmethod
    def among(arguments: Mapping[str, Any]) -> "Options":
        """Pick the options out of a call's arguments, accepting names and sizes as people spell them."""
        given = {field.name: arguments[field.name] for field in fields(Options) if field.name in arguments}
        choices: dict[str, list[Any]] = {
            "schedule": ["auto", *GENERATORS],
            "digest": [None, "losses", "all"],
            "state_dict_type": ["full", "sharded"],
        }
        given.update({name: parsing.one_of(name, given[name], choices[name]) for name in choices if name in given})
        if given.get("memory_limit") is not None:
            given["memory_limit"] = parsing.as_bytes("memory_limit", given["memory_limit"])
        return Options(**given)

    def __post_init__(self) -> None:
        for name in ("stages", "micro_batches", "micro_batch_size", "evaluation_micro_batches", "chunks"):
            require_whole_number(name, getattr(self, name), or_none=True)
        require_whole_number("tensor_parallel_size", self.tensor_parallel_size)
        if self.tensor_parallel_size > 1 and (self.bitwise or self.digest == "all"):
            raise ValueError(
                "Tensor parallelism changes the order of sums, so its bits depend on the layout. Leave out "
                "`bitwise=True` and `digest='all'`, or `tensor_parallel_size`."
            )
        if self.micro_batches is not None and self.micro_batch_size is not None:
            raise ValueError("Give either `micro_batches` or `micro_batch_size`, not both.")
        for name in (field.name for field in fields(self) if field.type is bool):
            if getattr(self, name) not in (True, False):
                raise ValueError(f"`{name}` must be True or False, not {getattr(self, name)!r}.")
        chosen = self.recompute
        if not isinstance(chosen, bool) and not (
            isinstance(chosen, (list, tuple)) and all(type(c) is int and c >= 0 for c in chosen)
        ):
            raise ValueError(f"`recompute` must be True, False or a list of chunks, such as [0, 1], not {chosen!r}.")
        if self.schedule == "1f1b" and self.chunks not in (None, 1):
            raise ValueError(f"'1f1b' has one chunk on a stage. For `chunks={self.chunks}` use 'interleaved'.")
        is_listed = isinstance(self.cuts, Collection) and not isinstance(self.cuts, str)
        if self.cuts is not None and not (is_listed and all(isinstance(cut, str) for cut in self.cuts)):
            raise ValueError(f"`cuts` must be a list of module paths, such as ['blocks.4'], not {self.cuts!r}.")
        if self.split_batch is not None and not callable(self.split_batch):
            raise ValueError(f"`split_batch` must be a function of (batch, count), not {self.split_batch!r}.")
        if self.bitwise and not self.delay_loss_scaling:
            raise ValueError("`bitwise=True` needs `delay_loss_scaling=True`: a loss's share depends on the layout.")
        if self.overlap_accumulation and not self.is_aligned:
            self._refuse_splitting()
        self._require_torch()

    def _require_torch(self) -> None:
        needs = f"needs torch 2.10 or later, and this is {torch.__version__}."
        if self.master_weights and not HAS_GRADIENT_TYPES:
            raise ValueError(f"`master_weights=True` {needs} Upgrade torch, or use a 'mixed' precision.")
        if self.schedule in SPLITTING_BACKWARD and not SHOWS_SAVING_HOOKS:
            warnings.warn(f"The split backward of {self.schedule!r} {needs} Backwards run whole.", stacklevel=1)

    def _refuse_splitting(self) -> None:
        asked = {
            f"micro_batches={self.micro_batches}": self.micro_batches not in (None, 1),
            "micro_batch_size": self.micro_batch_size is not None,
            "split_batch": self.split_batch is not None,
            "whole_batch=False": not self.whole_batch,
            "bitwise=True": self.bitwise,
        }
        for name in (name for name, is_asked in asked.items() if is_asked):
            raise ValueError(
                f"With `overlap_accumulation=True` each batch is one micro-batch, but `{name}` is about the pieces of "
                "a batch. Leave one of the two out."
            )

    def agreeing_with(self, datamodule: Any, replicas: int) -> "Options":
        """Adopt an AlignedDataModule's micro-batch size, and raise if the options conflict with the data module."""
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
        return replace(self, micro_batches=None, micro_batch_size=size, is_aligned=True, is_seeded=True)

    def request(
        self, module: nn.Module, stages: int, machine: Machine, device_memory: float = math.inf, replicas: int = 1
    ) -> Request:
        """`module` must have its final types."""
        return Request(
            stages,
            chunks=1 if self.schedule == "1f1b" else self.chunks,
            cuts=None if self.cuts is None else tuple(self.cuts),
            bitwise=self.bitwise,
            schedule=self.schedule,
            memory_limit=self.memory_limit,
            replicas=replicas,
            machine=machine,
            device_memory=device_memory,
            recompute=self.recompute if isinstance(self.recompute, bool) else tuple(self.recompute),
            shards_optimizer=self.shard_optimizer or is_fully_sharded(module),
            has_masters=self.master_weights and any(p.dtype in NARROW for p in module.parameters()),
            shards=self.tensor_parallel_size,
        )

    def splitter(self, stages: int) -> Splitter:
        return Splitter(
            self.micro_batches or max(8, 2 * stages), self.micro_batch_size, self.split_batch, self._is_wary
        )

    def evaluation_splitter(self, stages: int) -> Splitter:
        if (count := self.evaluation_micro_batches) is None:
            return self.splitter(stages)
        return Splitter(count, None, self.split_batch, self._is_wary)

    @property
    def _is_wary(self) -> bool:
        return self.whole_batch and not self.bitwise and not self.is_aligned

    @property
    def training_policy(self) -> Policy:
        if not self.whole_batch or self.bitwise:
            return Policy.WARNED if self.whole_batch else Policy.APART
        return Policy.STATED if self.micro_batches or self.micro_batch_size or self.split_batch else Policy.FREE

    @property
    def evaluation_policy(self) -> Policy:
        if not self.whole_batch:
            return Policy.APART
        return Policy.STATED if self.evaluation_micro_batches else Policy.FREE

    def fewest_samples(self, module: LightningModule) -> int:
        """Return a micro-batch's least size. The default count is lowered so that batch norm never gets one sample."""
        return 2 if self.micro_batches is None and lightning_internals.has_batch_norm_in_training(module) else 1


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
