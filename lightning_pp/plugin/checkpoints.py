"""Checkpoints are DDP's: one file, with the whole model under its own names."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch.plugins import CheckpointIO, TorchCheckpointIO

from lightning_pp.errors import PipelineError
from lightning_pp.plugin import private
from lightning_pp.plugin.window import Window
from lightning_pp.runtime.pipeline import Pipeline

KEY, VERSION = "lightning_pp", 1


@contextlib.contextmanager
def whole_on_rank_zero(pipeline: Pipeline) -> Iterator[None]:
    """Other stages' weights arrive in host memory, and a `state_dict` taken meanwhile keeps them."""
    weights = pipeline.weights
    weights.give_back()
    try:
        if pipeline.ranks.replica == 0:
            weights.lend([pipeline.ranks.last_stage], on_host=True)
        yield
    finally:
        weights.give_back()


def write(io: CheckpointIO, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
    """Lightning moves its file in from the temporary folder. Across file systems that is a copy, and can break off."""
    if type(io) is not TorchCheckpointIO or not private.is_local_path(path) or "://" in str(path):
        io.save_checkpoint(checkpoint, path, storage_options=storage_options)
        return
    path = os.path.expanduser(path)
    partial = os.path.join(os.path.dirname(path), f".{os.getpid()}.partial")
    try:
        io.save_checkpoint(checkpoint, partial, storage_options=storage_options)
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)


def with_window(checkpoint: dict[str, Any], window: Window) -> dict[str, Any]:
    if not (window.unit_is_saved and "optimizer_states" in checkpoint):
        return checkpoint
    return {**checkpoint, KEY: {"version": VERSION, "weight_unit": window.unit}}


def restore_window(checkpoint: Mapping[str, Any], window: Window) -> None:
    if KEY not in checkpoint:
        return
    if checkpoint[KEY]["version"] > VERSION:
        raise PipelineError(
            f"This checkpoint has format {checkpoint[KEY]['version']}, and this release of lightning-pp reads up to "
            f"{VERSION}. Upgrade lightning-pp."
        )
    window.calibrate(checkpoint[KEY]["weight_unit"], saved=True)
