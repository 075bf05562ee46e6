"""Replace local checkpoints atomically, and read them without filling memory, whether they are files or sharded."""

import contextlib
import os
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from lightning_pp.checkpoint import sharded
from lightning_pp.errors import PipelineError
from lightning_pp.placeholders.lazy import LazyWeight
from lightning_pp.utilities.trees import reachable_tensors


def partial_of(path: Path) -> Path:
    return path.with_name(f".{path.name[:200]}.partial")


def _previous_of(path: Path) -> Path:
    return path.with_name(f".{path.name[:200]}.previous")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. What is at `path` stays intact until the block has succeeded."""
    if path.is_dir() and not sharded.is_sharded(path) and any(path.iterdir()):
        raise IsADirectoryError(f"{path} is a folder, and no checkpoint. Choose another path.")
    partial, previous = partial_of(path), _previous_of(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove(partial)
    partial.touch()  # Lightning's writer would swallow a PermissionError
    partial.unlink()
    try:
        yield partial
        # Only a file can replace a file in one step. `read` finds a checkpoint that was set aside.
        if os.path.lexists(path) and (path.is_dir() or partial.is_dir()):
            _remove(previous)
            path.rename(previous)
        partial.replace(path)
        _remove(previous)
    finally:
        _remove(partial)


def put_back(folder: Path) -> None:
    """Restore the checkpoints that a save had set aside when it was killed. Several ranks may do this at once."""
    for previous in folder.glob(".*.previous"):
        path = previous.with_name(previous.stem.removeprefix("."))
        if not os.path.lexists(path):
            with contextlib.suppress(FileNotFoundError):
                previous.rename(path)


def read(path: Path, weights_only: bool | None) -> dict[str, Any]:
    if not path.exists() and _previous_of(path).exists():
        path = _previous_of(path)
    if not path.exists():
        raise FileNotFoundError(f"Checkpoint file not found: {path}")
    try:
        if path.is_dir():
            return sharded.read(path, weights_only)
        return torch.load(path, map_location="cpu", weights_only=weights_only, mmap=zipfile.is_zipfile(path))
    except PipelineError:
        raise
    except sharded.UNREADABLE as error:
        if "weights_only" in str(error) and "GLOBAL" in str(error):
            raise
        raise sharded.damaged(path, error) from error


def materialized(checkpoint: dict[str, Any]) -> dict[str, Any]:
    for tensor in reachable_tensors(checkpoint):
        if isinstance(tensor, LazyWeight):
            tensor.materialize()
    return checkpoint


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
