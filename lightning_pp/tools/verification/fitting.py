"""Fit a few batches with a quiet Trainer that validates nothing and writes nothing."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, LambdaCallback
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import Strategy
from torch.utils.data import DataLoader

from lightning_pp._compat import lightning_internals
from lightning_pp.tools.verification.job import Job


def fit(
    job: Job,
    strategy: Strategy,
    callbacks: list[Callback],
    kept_batches: Callable[[], list[Any]] | None = None,
    devices: int = 1,
) -> None:
    module, data = job.module, job.data
    if data is not None and not isinstance(data, LightningDataModule):
        is_batches = isinstance(data, Sequence) and not any(isinstance(item, DataLoader) for item in data)
        loader, data = _loader(data) if is_batches else data, LightningDataModule()
        vars(data)["train_dataloader"] = lambda: loader
    if kept_batches is not None:
        data = data or LightningDataModule()
        vars(data)["train_dataloader"] = lambda: _loader(kept_batches())
        for owner in (module, data):  # the kept batches have been through these hooks, which may draw random numbers
            vars(owner).update(on_before_batch_transfer=_unchanged, on_after_batch_transfer=_unchanged)
    own = module.configure_callbacks() or []
    own = [c for c in (own if isinstance(own, Sequence) else [own]) if not isinstance(c, (Checkpoint, EarlyStopping))]
    vars(module)["configure_callbacks"] = lambda: own
    seed_everything(0, verbose=False)
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    flags: dict[str, Any] = {
        **job.flags,
        "accelerator": accelerator_of(job),
        "callbacks": [LambdaCallback(on_train_start=_excuse_monitors), *callbacks, *_listed(job, "callbacks")],
        "plugins": [LightningEnvironment(), *_listed(job, "plugins")],  # so that no cluster's variables are read
        "logger": DummyLogger(),
        "default_root_dir": job.folder,
        "limit_val_batches": 0,
        **dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False),
        "use_distributed_sampler": False,
    }
    trainer = Trainer(strategy=strategy, devices=devices, max_epochs=1, limit_train_batches=job.batches, **flags)
    with lightning_internals.forking_without_cuda() if flags["accelerator"] == "cpu" else contextlib.nullcontext():
        trainer.fit(module, datamodule=data)


def _listed(job: Job, flag: str) -> list[Any]:
    given = job.flags.get(flag) or []
    return list(given) if isinstance(given, Sequence) else [given]


def _excuse_monitors(trainer: Trainer, module: LightningModule) -> None:
    """Let schedulers run without the metric that they monitor, since there is no validation."""
    for config in trainer.lr_scheduler_configs:
        config.strict = False


def _loader(batches: Any) -> DataLoader:
    return DataLoader(batches, batch_size=None, collate_fn=_unchanged)


def _unchanged(batch: Any, dataloader_idx: int = 0) -> Any:
    return batch


def accelerator_of(job: Job) -> str:
    asked = job.flags.get("accelerator", "cpu")
    return ("cuda" if torch.cuda.device_count() else "cpu") if asked == "auto" else asked
