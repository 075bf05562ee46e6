"""Write and read a sharded checkpoint: a folder to which each stage writes its own tensors.

As with Lightning's FSDP strategy, `torch.distributed.checkpoint` holds "model" and "optimizer_0", and `meta.pt` the
rest. Here `meta.pt` also has the sharded entries, with None for each tensor, and the places where the tensors belong.
"""

import contextlib
import copy
import functools
import operator
import pickle
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem

from lightning_pp.checkpoint.versions import KEY, WEIGHTS, check_version
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.errors import PipelineError
from lightning_pp.placeholders.lazy import LazyWeight, lazy_tensor, values_of
from lightning_pp.placeholders.tensors import Placeholder
from lightning_pp.placeholders.weights import weight_of
from lightning_pp.utilities.trees import reachable_tensors

META = "meta.pt"
UNREADABLE = (OSError, EOFError, RuntimeError, KeyError, ValueError, pickle.UnpicklingError)
_Place = tuple[Any, ...]  # the keys that lead from the checkpoint's root to a value


def is_sharded(path: Path) -> bool:
    return (path / META).is_file()


def damaged(path: Path, error: Exception) -> PipelineError:
    return PipelineError(f"The checkpoint {path} is cut short or damaged, so resume from an earlier one: {error}")


def write(checkpoint: dict[str, Any], folder: Path, ranks: Ranks) -> dict[str, Any]:
    """Write this rank's tensors, and return what rank 0 must save as META. All ranks must call this."""
    sharded = {key: checkpoint[key] for key in (*WEIGHTS, "optimizer_states") if key in checkpoint}
    own: dict[str, Any] = {}
    places = []
    for place, tensor in _tensors(sharded, ()):
        weight = weight_of(tensor)
        if not isinstance(tensor, Placeholder) or isinstance(weight, LazyWeight):
            *parents, last = _path_in_shards(place)
            node = functools.reduce(lambda parent, key: parent.setdefault(key, {}), parents, own)
            node[last] = values_of(weight)
            places.append(place)
    planner = DefaultSavePlanner(dedup_save_to_lowest_rank=True)  # so replica 0's buffers are the ones saved
    writer = _Writer(folder)
    try:
        dcp.save(own, storage_writer=writer, planner=planner, process_group=ranks.host, no_dist=ranks.host is None)
    except dcp.CheckpointException as error:
        causes = "; ".join(f"rank {rank}: {cause}" for rank, (cause, _) in error.failures.items())
        raise ranks.agree_on(
            PipelineError(f"The checkpoint was not saved, and any earlier one is whole. {causes}")
        ) from None
    everyone = ranks.gather((_hollow(sharded), places))
    if not everyone:
        return {}
    outline = everyone[0][0]
    for number, optimizer in enumerate(outline.get("optimizer_states", ())):
        states = [hollow["optimizer_states"][number]["state"] for hollow, _ in everyone]
        optimizer["state"] = {key: value for state in reversed(states) for key, value in state.items() if value}
    rest = {key: value for key, value in checkpoint.items() if key not in sharded}
    for key, value in rest.items():
        if any(isinstance(tensor, Placeholder) for tensor in reachable_tensors(value)):
            raise PipelineError(
                f"The checkpoint's entry {key!r} holds weights of other stages. Make them part of the "
                "module's `state_dict`, or set `state_dict_type='full'`."
            )
    places = list(dict.fromkeys(place for _, own_places in everyone for place in own_places))
    return {**rest, KEY: {**rest[KEY], "outline": outline, "places": places}}


def read(folder: Path, weights_only: bool | None) -> dict[str, Any]:
    """Return the whole checkpoint, with lazy tensors that are read when they are used."""
    checkpoint = torch.load(folder / META, map_location="cpu", weights_only=weights_only)
    if "outline" not in checkpoint.get(KEY, ()):
        raise PipelineError(
            f"{folder} was not written by this strategy. Merge it with "
            "`python -m lightning.pytorch.utilities.consolidate_checkpoint`."
        )
    check_version(checkpoint)
    checkpoint.update(checkpoint[KEY].pop("outline"))
    reader = _Reader(folder)
    for place in checkpoint[KEY].pop("places"):
        name = ".".join(_path_in_shards(place))
        entry: Any = reader.read_metadata().state_dict_metadata[name]
        tensor = lazy_tensor(entry.size, entry.properties.dtype, functools.partial(reader.tensor, name), name)
        functools.reduce(operator.getitem, place[:-1], checkpoint)[place[-1]] = tensor
    return checkpoint


class _Writer(dcp.FileSystemWriter):
    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().write_data(*args, **kwargs)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # `torch.save` hides a full disk behind "unexpected pos"
                raise error.__context__ from None
            raise


class _OpenFiles(FileSystem):
    """Keep the files open, since a save may replace or remove the folder before its last tensor has been read."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files = {path.name: path.open("rb") for path in paths}
        for file in self._files.values():
            weakref.finalize(self, file.close)

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Generator[Any, None, None]:
        yield self._files[Path(path).name]


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._index = super().read_metadata()
        self.fs = _OpenFiles({folder / part.relative_path for part in self._index.storage_data.values()})
        for part in self._index.storage_data.values():
            if (folder / part.relative_path).stat().st_size < part.offset + part.length:
                raise EOFError(f"{part.relative_path} is too short")

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._index

    def tensor(self, name: str) -> Tensor:
        entry: Any = self._index.state_dict_metadata[name]
        target = {name: torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")}
        planner = DefaultLoadPlanner(flatten_state_dict=False)
        planner.set_up_planner(target, self._index)
        self.set_up_storage_reader(self._index, is_coordinator=False)
        try:
            self.read_data(planner.create_local_plan(), planner).wait()
        except UNREADABLE as error:
            raise damaged(Path(self.path), error) from error
        return target[name]


def _path_in_shards(place: _Place) -> list[str]:
    if place[0] == "optimizer_states":
        return [f"optimizer_{place[1]}", *map(str, place[2:])]
    return ["model" if place[0] == "state_dict" else place[0], *map(str, place[1:])]


def _is_shard(node: Any) -> bool:
    return isinstance(node, Tensor) and node.layout is torch.strided


def _tensors(node: Any, place: _Place) -> Iterator[tuple[_Place, Tensor]]:
    if _is_shard(node):
        yield place, node
    elif isinstance(node, (dict, list)):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _tensors(child, (*place, key))


def _hollow(node: Any) -> Any:
    if isinstance(node, dict):
        hollow = copy.copy(node)  # a state_dict has attributes too
        hollow.update({key: _hollow(child) for key, child in node.items()})
        return hollow
    return list(map(_hollow, node)) if isinstance(node, list) else None if _is_shard(node) else node
