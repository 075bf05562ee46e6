"""Move checkpoints between the ranks and the disk. Only rank 0 needs access to a single-file checkpoint."""

import contextlib
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from torch import Tensor

from lightning_pp._compat import lightning_internals
from lightning_pp.checkpoint import files, sharded, versions
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.errors import PipelineError
from lightning_pp.placeholders import paging
from lightning_pp.placeholders.lazy import lazy_tensor, source_of, values_of
from lightning_pp.utilities.memory import is_dense
from lightning_pp.utilities.pickling import put_together, take_apart


def write_file(io: CheckpointIO, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
    """Save one file atomically. Lightning's own move from the temporary folder can break off across file systems."""
    if not _is_ours_to_handle(io, path):
        io.save_checkpoint(checkpoint, path, storage_options=storage_options)
        return
    with files.replacing(Path(path).expanduser()) as partial:
        io.save_checkpoint(checkpoint, partial, storage_options=storage_options)


class FolderWriter:
    """Saves sharded checkpoints, in the background if the Trainer has Lightning's `AsyncCheckpointIO`."""

    def __init__(self, ranks: Ranks) -> None:
        """All ranks must call each method."""
        self.may_defer = True
        self._ranks, self._pending = ranks, list[Future[None]]()
        self._thread = ThreadPoolExecutor(1, "lightning_pp checkpoints")

    def write(self, io: CheckpointIO, checkpoint: dict[str, Any], path: Any) -> None:
        ranks = self._ranks
        if not _is_ours_to_handle(_inner(io), path := ranks.broadcast(path, 0)):
            raise ranks.agree_on(
                PipelineError(
                    f"A sharded checkpoint needs a folder that all ranks see, and uses no CheckpointIO. To save {path} "
                    f"through {type(_inner(io)).__name__}, set `state_dict_type='full'`."
                )
            )
        self.finish()  # so that at most one copy of the state waits in memory
        folder, is_deferred = Path(path).expanduser(), self.may_defer and isinstance(io, AsyncCheckpointIO)
        with contextlib.ExitStack() as replacement:
            with ranks.all_or_none("while making the checkpoint's folder"):
                if ranks.rank == 0:
                    replacement.enter_context(files.replacing(folder)).mkdir()
            with ranks.all_or_none("while looking for the checkpoint's folder"):
                if not files.partial_of(folder).is_dir():
                    raise PipelineError(
                        f"Rank {ranks.rank} does not see rank 0's {folder.parent}. A sharded checkpoint needs a shared "
                        "disk. Without one, set `state_dict_type='full'`."
                    )
            save = sharded.prepare(checkpoint, files.partial_of(folder), ranks, copies=is_deferred)
            then_replace = replacement.pop_all()

        def complete() -> None:
            with then_replace:
                save()

        if is_deferred:
            self._pending.append(self._thread.submit(complete))
        else:
            with ranks.all_or_none("while saving a checkpoint"):
                complete()

    def after_pending(self, action: Callable[[], None]) -> None:
        """Run an action, such as removing an older checkpoint, once the latest is whole. One rank may call this."""
        if not self._pending:
            action()
            return
        save = self._pending[0]
        self._pending.append(self._thread.submit(lambda: None if save.exception() else action()))

    def finish(self, alone: bool = False) -> None:
        """Wait for the save in the background, and raise if it has failed. With `alone`, use no collectives."""
        pending, self._pending = self._pending, []
        if alone:
            wait(pending)
        elif pending:
            with self._ranks.all_or_none("while saving a checkpoint in the background"):
                for future in pending:
                    future.result()


def launch_with_last_put_back(launcher: Any, function: Any, *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
    """Restore set-aside checkpoints at launch, the strategy's only chance before Lightning finds `ckpt_path="last"`."""
    if any(isinstance(argument, str) and argument == "last" for argument in args):
        for folder in filter(lightning_internals.is_local_path, lightning_internals.checkpoint_folders(trainer)):
            files.put_back(Path(folder).expanduser())
    return type(launcher).launch(launcher, function, *args, trainer=trainer, **kwargs)


def read_file(io: CheckpointIO, path: Any, weights_only: bool | None) -> dict[str, Any]:
    if _is_ours_to_handle(_inner(io), path):
        checkpoint = files.read(Path(path).expanduser(), weights_only)
    else:
        checkpoint = io.load_checkpoint(path, weights_only=weights_only)
    versions.check_version(checkpoint)
    return checkpoint


def read(
    io: CheckpointIO, path: Any, weights_only: bool | None, ranks: Ranks, unsharded: Collection[str]
) -> dict[str, Any]:
    """Read on rank 0 and broadcast, except optimizer state and big weights in `unsharded`. All ranks must call this."""
    checkpoint: dict[str, Any] = {}
    with ranks.all_or_none("while reading the checkpoint"):
        if ranks.rank == 0:
            checkpoint = read_file(io, path, weights_only)
        entries = [entry for key in versions.WEIGHTS for entry in checkpoint.get(key, {}).items()]
        for name, item in entries:
            if name not in unsharded:
                files.materialized({name: item})
    shared = dict(checkpoint)
    if "optimizer_states" in shared:
        shared["optimizer_states"] = [{**saved, "state": {}} for saved in shared["optimizer_states"]]
    withheld = {id(item) for name, item in entries if name in unsharded and _is_big(item)}
    skeleton, tensors = take_apart(
        shared, lambda part: _is_big(part) or (isinstance(part, Tensor) and bool(source_of(part)))
    )
    skeleton, specs = ranks.broadcast((skeleton, [(t.shape, t.dtype, id(t) in withheld) for t in tensors]), 0)
    received = []
    for index, (shape, dtype, is_withheld) in enumerate(specs):
        if is_withheld:
            received.append(_stand_in(shape, dtype))
            continue
        received.append(values_of(tensors[index]).contiguous() if tensors else torch.empty(shape, dtype=dtype))
        if ranks.host is not None and received[-1].numel():
            dist.broadcast(received[-1].view(-1).view(torch.uint8), 0, ranks.host)
    return checkpoint if ranks.rank == 0 else put_together(skeleton, received)


def _inner(io: CheckpointIO) -> Any:
    return io.checkpoint_io if isinstance(io, AsyncCheckpointIO) else io


def _is_ours_to_handle(io: CheckpointIO, path: Any) -> bool:
    return type(io) is TorchCheckpointIO and lightning_internals.is_local_path(path) and "://" not in str(path)


def _is_big(item: Any) -> bool:
    return isinstance(item, Tensor) and is_dense(item) and item.nbytes >= paging.SMALLEST


def _stand_in(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return a lazy tensor of NaNs in place of a weight that rank 0 hands out once there is a plan."""
    return lazy_tensor(shape, dtype, lambda: torch.full(shape, torch.nan).to(dtype))
