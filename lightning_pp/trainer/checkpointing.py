"""Save and restore a run's state. The checkpoint has DDP's format, with one entry of ours."""

import contextlib
import copy
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from lightning.pytorch.plugins import CheckpointIO
from torch.optim import Optimizer

from lightning_pp.checkpoint import files, optimizer_state, save_and_load, versions
from lightning_pp.errors import PipelineError
from lightning_pp.runtime.stage import Stage
from lightning_pp.sharding.boxes import Piece
from lightning_pp.trainer.optimization.window import Window
from lightning_pp.trainer.steps.runner import Steps
from lightning_pp.utilities.call_sites import is_framework


def _warning_users(method: Callable[..., Any]) -> Callable[..., Any]:
    def read(*args: Any) -> Any:
        if not is_framework(sys._getframe(1)):
            warnings.warn(
                "This finds no optimizer state: when a large model resumes, it reaches the stages with the first "
                "batch, and replaces what is there. Read or change it in `on_before_optimizer_step`.",
                stacklevel=2,
            )
        return method(*args)

    return read


_READS = ("__contains__", "__getitem__", "__iter__", "__len__", "clear", "get", "items", "keys", "values")
_AwaitedState = type("AwaitedState", (defaultdict,), {n: _warning_users(getattr(defaultdict, n)) for n in _READS})


class Checkpoints:
    """Every method is collective over the world."""

    def __init__(self, stage: Stage, steps: Steps, window: Window, state_dict_type: str) -> None:
        self._stage, self._steps, self._window, self._sharded = stage, steps, window, state_dict_type == "sharded"
        self._ranks, self.folders = stage.ranks, save_and_load.FolderWriter(stage.ranks)
        self._shards: dict[str, Piece] = {}  # the divided entries of the `state_dict` that is being saved
        self._waiting: Sequence[Mapping[str, Any]] = ()  # optimizer states on rank 0, until there is a plan

    def state_dict(self, stock: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return the module's `state_dict`. Unless the checkpoint is sharded, rank 0's has all the weights, whole."""
        weights = self._stage.weights
        with contextlib.nullcontext() if self._sharded else whole_on_rank_zero(self._stage):
            state = stock()
        self._shards = {}
        for key, (name, tensor) in weights.by_key(weights.root).items() if weights.splits else ():
            if key in state and name in weights.splits and tensor.shape != weights.splits[name].shape:
                if self._sharded:
                    self._shards[key] = Piece(state[key], weights.box_of(name, tensor))
                elif (whole := weights.whole_on_rank_zero(name, tensor)) is not None:
                    state[key] = whole
        return state

    def optimizer_state(self, own: dict[str, Any], number: int) -> dict[str, Any]:
        self._ranks.fetch_requests.settle()
        if self._waiting:
            return {**own, "state": files.materialized(dict(self._waiting[number]["state"]))}
        if self._sharded:
            return own
        pieces = optimizer_state.in_pieces(self._stage.optimizers()[number], own, self._stage)
        return optimizer_state.merged_on_rank_zero(pieces, self._stage) or own

    def _in_pieces(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Note where this rank's parts of tensors belong, now that `on_save_checkpoint` has seen plain tensors."""
        shards, self._shards, placed = self._shards, {}, dict(checkpoint)
        if "optimizer_states" in checkpoint and not self._waiting:
            pairs = zip(self._stage.optimizers(), checkpoint["optimizer_states"], strict=False)
            placed["optimizer_states"] = [optimizer_state.in_pieces(*pair, self._stage) for pair in pairs]
        if shards and "state_dict" in checkpoint:
            state = placed["state_dict"] = copy.copy(checkpoint["state_dict"])
            renamed = {id(piece.values): piece for key, piece in shards.items() if key not in state}
            known = self._stage.weights.by_key(self._stage.root) if renamed else {}
            for key, value in state.items():
                if piece := shards.get(key) or renamed.get(id(value)):
                    state[key] = Piece(value, piece.box)
                elif key not in known and getattr(value, "shape", None) in {p.box.shape for p in renamed.values()}:
                    message = f"The checkpoint's {key!r} may be one tensor-parallel shard. In `on_save_checkpoint`"
                    raise PipelineError(f"{message}, change a divided weight's key or its tensor, but not both.")
        return placed

    def save(self, io: CheckpointIO, checkpoint: dict[str, Any], path: Any, storage_options: Any, alone: bool) -> None:
        """Write the checkpoint. `alone` means that the run broke off with the model whole, so use no collectives."""
        ranks, entry = self._ranks, dict[str, Any](version=versions.VERSION)
        if not alone:
            ranks.fetch_requests.settle()
        if "optimizer_states" in checkpoint:
            own = versions.random_state(ranks.device)
            states = [own] if alone else ranks.gather(own)[: ranks.pipelines : ranks.shards]
            entry.update(seed=self._steps.seed, random_states=states, weight_unit=self._window.unit)
        if self._sharded and not alone:
            self.folders.write(io, {**self._in_pieces(checkpoint), versions.KEY: entry}, path)
        elif ranks.rank == 0:
            ours = {versions.KEY: entry} if "optimizer_states" in checkpoint else {}
            save_and_load.write_file(io, {**checkpoint, **ours}, path, storage_options)

    def resume(self, checkpoint: Mapping[str, Any], optimizers: Sequence[Optimizer]) -> None:
        ranks, weights, saved = self._ranks, self._stage.weights, checkpoint["optimizer_states"]
        if entry := checkpoint.get(versions.KEY):
            # The learning rate finder goes back to a checkpoint from before the first batch.
            self._steps.seed, self._window.unit = entry["seed"], entry["weight_unit"] or self._window.unit
            for state in entry["random_states"][ranks.replica :][:1]:
                versions.restore_random_state(state, ranks.device)
        for optimizer, own in zip(optimizers, saved, strict=False):
            optimizer.load_state_dict({**own, "state": {}})

        def hand_out() -> None:
            self._waiting = ()
            for optimizer in optimizers:
                optimizer.state = defaultdict(dict)
            optimizer_state.hand_out(saved, optimizers, self._stage)

        if weights.is_large and weights.plan is None:
            self._waiting, weights.after_planning = saved, hand_out
            for optimizer in optimizers:
                optimizer.state = _AwaitedState(dict)
        else:
            hand_out()


@contextlib.contextmanager
def whole_on_rank_zero(stage: Stage) -> Iterator[None]:
    """Fetch the other stages' weights into rank 0's host memory. A `state_dict` taken in the block keeps them."""
    ranks, fetcher = stage.ranks, stage.fetcher
    ranks.fetch_requests.settle()
    fetcher.return_all()
    try:
        if ranks.rank == 0:
            fetcher.borrow_all(on_host=True)
        if not stage.weights.is_whole:
            ranks.fetch_requests.serve()
        yield
    finally:
        fetcher.return_all()
