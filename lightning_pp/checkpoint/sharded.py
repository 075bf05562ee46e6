"""Write and read a sharded checkpoint: a folder to which each stage writes its own tensors.

As with Lightning's FSDP strategy, `torch.distributed.checkpoint` holds "model" and "optimizer_0", and `meta.pt` the
rest. Here `meta.pt` also has the sharded entries, with None for each tensor, and the places where the tensors belong.
"""

import contextlib
import copy
import dataclasses
import functools
import io
import operator
import pickle
import weakref
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItemType

from lightning_pp.checkpoint.versions import KEY, WEIGHTS, check_version
from lightning_pp.distributed.gathering import begin_exchange
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.errors import PipelineError
from lightning_pp.placeholders.lazy import LazyWeight, lazy_tensor, values_of
from lightning_pp.placeholders.sources import Portable, Stamp, stamp_of
from lightning_pp.placeholders.tensors import Placeholder
from lightning_pp.placeholders.weights import weight_of
from lightning_pp.sharding.boxes import Box, Piece
from lightning_pp.utilities.memory import copy_for_a_thread
from lightning_pp.utilities.trees import reachable_tensors

META = "meta.pt"
UNREADABLE = (OSError, EOFError, RuntimeError, KeyError, ValueError, pickle.UnpicklingError)
_Place = tuple[Any, ...]  # the keys that lead from the checkpoint's root to a value


def is_sharded(path: Path) -> bool:
    return (path / META).is_file()


def damaged(path: Path, error: Exception) -> PipelineError:
    return PipelineError(f"The checkpoint {path} is cut short or damaged, so resume from an earlier one: {error}")


def prepare(checkpoint: dict[str, Any], folder: Path, ranks: Ranks, copies: bool) -> Callable[[], None]:
    """Agree on who writes what, and return the function that writes it. All ranks must call both.

    With `copies`, that function may run in another thread while training goes on. These are the steps of `dcp.save`,
    whose collectives could not: they depend on the default group, which is another one during a step.
    """
    sharded = {key: checkpoint[key] for key in (*WEIGHTS, "optimizer_states") if key in checkpoint}
    planner, writer, is_first = _Planner(), dcp.FileSystemWriter(folder, per_thread_copy_ahead=0), ranks.rank == 0
    own: dict[str, Any] = {}
    places, rest, everything = [], io.BytesIO(), None
    with ranks.all_or_none("while saving a checkpoint"):
        for place, part in _tensors(sharded, ()):
            tensor, path = part.values if isinstance(part, Piece) else part, _path_in_shards(place)
            if not isinstance(tensor, Placeholder) or isinstance(weight_of(tensor), LazyWeight):
                node = functools.reduce(lambda parent, key: parent.setdefault(key, {}), path[:-1], own)
                values = values_of(weight_of(tensor))
                node[path[-1]] = copy_for_a_thread(values) if copies else values
                planner.boxes.update({".".join(path): part.box} if isinstance(part, Piece) else {})
                places.append(place)
        planner.set_up_planner(own, writer.storage_meta(), is_first)
        writer.set_up_storage_writer(is_first, rank=ranks.rank)
        plan = writer.prepare_local_plan(planner.create_local_plan())
    everyone = ranks.gather((_hollow(sharded), places, plan))
    with ranks.all_or_none("while saving a checkpoint"):
        if is_first:
            plans, index = planner.create_global_plan([plan for _, _, plan in everyone])
            everything = writer.prepare_global_plan(plans)
            torch.save(_rest_of(checkpoint, sharded, [entry[:2] for entry in everyone]), rest)
    plan = planner.finish_plan(ranks.broadcast(everything, 0)[ranks.rank])
    group = ranks.group(range(ranks.size), "checkpoints", "gloo")

    def write() -> None:
        results = begin_exchange(_attempted(lambda: writer.write_data(plan, planner).wait()), group)()
        if causes := [f"rank {rank}: {result}" for rank, result in enumerate(results) if isinstance(result, str)]:
            raise PipelineError(f"The checkpoint was not saved, and any earlier one is whole. {'; '.join(causes)}")
        if is_first:
            writer.finish(index, results)
            (folder / META).write_bytes(rest.getbuffer())

    return write


def _attempted(write: Callable[[], Any]) -> Any:
    """Return the result, or else the error as text."""
    try:
        return write()
    except Exception as error:
        # `torch.save` hides a full disk behind "unexpected pos".
        return str(error.__context__ if isinstance(error.__context__, OSError) else error)


def _rest_of(checkpoint: dict[str, Any], sharded: Collection[str], everyone: list[Any]) -> dict[str, Any]:
    """Return what goes in META, given each rank's sharded entries without their tensors, and the tensors' places."""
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
    reader = _Reader(folder.absolute(), stamp_of(folder / META))
    for place in checkpoint[KEY].pop("places"):
        name = ".".join(_path_in_shards(place))
        entry: Any = reader.read_metadata().state_dict_metadata[name]
        tensor = lazy_tensor(entry.size, entry.properties.dtype, _Saved(reader, name), name)
        functools.reduce(operator.getitem, place[:-1], checkpoint)[place[-1]] = tensor
    return checkpoint


class _Planner(DefaultSavePlanner):
    """This planner writes a tensor that has a box as that part of a larger one."""

    def __init__(self) -> None:
        super().__init__(dedup_save_to_lowest_rank=True)  # so replica 0's buffers are the ones saved
        self.boxes: dict[str, Box] = {}

    def create_local_plan(self) -> dcp.SavePlan:
        plan = super().create_local_plan()
        return dataclasses.replace(plan, items=list(map(self._placed, plan.items)))

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self.state_dict[index.fqn]

    def _placed(self, item: Any) -> Any:
        if (box := self.boxes.get(item.index.fqn)) is None:
            return item
        chunk = dcp.ChunkStorageMetadata(torch.Size(box.starts), torch.Size(box.shape))
        data = dataclasses.replace(item.tensor_data, chunk=chunk, size=torch.Size(box.whole))
        return dcp.WriteItem(MetadataIndex(item.index.fqn, box.starts), WriteItemType.SHARD, tensor_data=data)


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
    def __init__(self, folder: Path, stamp: Stamp) -> None:
        super().__init__(folder)
        self._stamp = stamp
        self._index = super().read_metadata()
        self.fs = _OpenFiles({folder / part.relative_path for part in self._index.storage_data.values()})
        for part in self._index.storage_data.values():
            if (folder / part.relative_path).stat().st_size < part.offset + part.length:
                raise EOFError(f"{part.relative_path} is too short")

    def __reduce__(self) -> Any:
        return _reader_of, (Path(self.path), self._stamp)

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


_readers: weakref.WeakValueDictionary[tuple[Path, Stamp], _Reader] = weakref.WeakValueDictionary()


def _reader_of(folder: Path, expected: Stamp) -> _Reader:
    """Return the reader that this rank's sources share, if the folder is the one that another rank has read."""
    key = folder, stamp_of(folder / META, expected)
    return _readers.get(key) or _readers.setdefault(key, _Reader(*key))


@dataclasses.dataclass
class _Saved(Portable):
    reader: _Reader
    name: str

    def __call__(self) -> Tensor:
        return self.reader.tensor(self.name)


def _path_in_shards(place: _Place) -> list[str]:
    if place[0] == "optimizer_states":
        return [f"optimizer_{place[1]}", *map(str, place[2:])]
    return ["model" if place[0] == "state_dict" else place[0], *map(str, place[1:])]


def _is_shard(node: Any) -> bool:
    return isinstance(node, Piece) or (isinstance(node, Tensor) and node.layout is torch.strided)


def _tensors(node: Any, place: _Place) -> Iterator[tuple[_Place, Tensor | Piece]]:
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
