"""Build a model that does not fit in memory, with exactly the weights that it would otherwise have had.

The user's constructor runs unchanged, but the operators and RNG state that make each large tensor are recorded, so its
memory can be freed. Parameters left without memory become lazy placeholders, whose initialisation is deferred.
"""

import contextlib
import functools
import gc
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_pp._compat import torch_internals
from lightning_pp._compat.patching import switched, variable_set
from lightning_pp._compat.torch_internals import no_overrides, storage_of, tree_map_only, written_arguments
from lightning_pp.placeholders import paging, skipping
from lightning_pp.placeholders.lazy import make_lazy
from lightning_pp.placeholders.sources import Derived, InFile, Portable, Source, is_on_host
from lightning_pp.utilities.memory import Geometry
from lightning_pp.utilities.trees import tensors_in

_numbers = itertools.count()
_aten = torch.ops.aten
_DRAWS = (_aten.uniform_.default, _aten.normal_.default)
_OVERWRITES = (*_DRAWS, _aten.zero_.default, _aten.fill_.Scalar, _aten.copy_.default)


@dataclass
class _View:
    """Describes a tensor as a view of the storage that a recorded operator makes."""

    memory: int  # the number of the step that made it
    geometry: Geometry


@dataclass
class _Given:
    """Describes an input that no recorded operator makes."""

    source: Source


class _Step(NamedTuple):
    op: str  # its name in `torch.ops`, since an operator cannot be pickled
    arguments: Any
    random_state: Tensor | None
    default_type: torch.dtype  # an operator's arguments leave it out


@dataclass
class _Recording(Portable):
    memory: int  # the number of the step that made it
    steps: dict[int, _Step]

    def view(self, tensor: Tensor) -> _View:
        return _View(self.memory, Geometry.of(tensor, int(tensor.storage_offset())))

    def __call__(self) -> Tensor:
        """Run the recorded operators again, and return the storage as a tensor of bytes."""
        memories: dict[int, torch.UntypedStorage] = {}
        with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for number, (op, arguments, random_state, default_type) in sorted(self.steps.items()):
                arguments = tree_map_only(_View, lambda view: view.geometry.over(memories[view.memory]), arguments)
                args, kwargs = tree_map_only(_Given, lambda given: given.source(), arguments)
                if random_state is not None:
                    torch.set_rng_state(random_state)
                with switched(torch.get_default_dtype, torch.set_default_dtype, default_type):
                    memories[number] = operator.attrgetter(op)(torch.ops)(*args, **kwargs).untyped_storage()
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(memories[self.memory])


def _viewed(geometry: Geometry, memory: Tensor) -> Tensor:
    return geometry.over(memory.untyped_storage())


class _Recorder(paging.Pager):
    def __init__(self) -> None:
        super().__init__()
        self._mapped: dict[int, int] = {}  # the sizes of tensors that may map a file, by address

    def make_parameters_lazy(self) -> None:
        is_large = self._has_paged_out or sum(self._mapped.values()) > self._budget
        # Search the heap, since no hook sees every new Parameter: a copied module registers none.
        for parameter in [item for item in gc.get_objects() if type(item) is nn.Parameter] if is_large else ():
            if self.is_out(parameter) and torch_internals.is_sole_user_of_storage(parameter):
                recording = self._recording_of(parameter)
                assert recording is not None
                view = functools.partial(_viewed, recording.view(parameter).geometry)
                make_lazy(parameter, Derived(recording, view), parameter.device)
            elif (
                _may_be_mapped(parameter) and self._mapped.get(parameter.data_ptr()) and (file := InFile.of(parameter))
            ):
                make_lazy(parameter, file, parameter.device)
        self.keep_all()

    @property
    def _has_paged_out(self) -> bool:
        return len(self._pages) > len(self._resident) or self._used > self._budget

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with no_overrides():
            if op is _aten.detach.default and _may_be_mapped(args[0]):  # as when it becomes a Parameter
                self._mapped[args[0].data_ptr()] = args[0].nbytes
            if op is torch_internals.PRECISION_CAST.default and _is_cast_on_host(args[0], kwargs):
                options = {"dtype": kwargs.get("dtype") or args[0].dtype, "device": args[0].device}
                result = self.__torch_dispatch__(_aten.empty.memory_format, types, (args[0].shape,), options)
                return self.__torch_dispatch__(_aten.copy_.default, types, (result, args[0]))
            if op in _OVERWRITES and self._defer(op, args, kwargs):
                return args[0]
            return super().__torch_dispatch__(op, types, args, kwargs)

    def _defer(self, op: Any, args: Any, kwargs: Any) -> bool:
        """Record an operator that overwrites a whole storage without running it. Return whether that was possible."""
        tensor, rest, page = args[0], args[1:], self._pages.get(storage_of(args[0]))
        if not (page and self._has_paged_out and tensor.is_contiguous() and tensor.nbytes == page.size):
            return False
        if op is _aten.copy_.default:
            if rest[0].shape != tensor.shape or (in_file := InFile.of(rest[0])) is None:
                return False
            rest = (_Given(in_file),)
        made, view = next(_numbers), Geometry.of(tensor)
        steps = {
            made: _step_of(_aten.empty.memory_format, (view.shape,), {"dtype": view.dtype, "device": "cpu"}),
            next(_numbers): _step_of(op, (_View(made, view), *rest), kwargs),
        }
        generator = kwargs.get("generator") or torch.default_generator
        if op in _DRAWS and not (tensor.numel() >= skipping.WORTH_SKIPPING and skipping.skip(op, tensor, generator)):
            tensor.untyped_storage().resize_(page.size)
            op(*args, **kwargs)
        self.add(tensor, _Recording(made, steps), has_values=False, size=page.size)
        return True

    def _recording_of(self, tensor: Tensor) -> _Recording | None:
        page = self._pages.get(storage_of(tensor))
        return page.load if page else None  # type: ignore[return-value]

    def run(self, op: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        if getattr(op, "is_view", False):
            return op(*args, **kwargs)
        # `set_` gives a tensor other memory. A generator's state is only looked for among the keywords.
        if getattr(op, "overloadpacket", None) is torch.ops.aten.set_ or torch.Generator in map(type, args):
            return super().run(op, inputs, args, kwargs)
        written = tensors_in(written_arguments(op, args, kwargs))
        recordings = {id(tensor): self._recording_of(tensor) for tensor in inputs}
        # Recording a large input would save no memory, unless it is copied from a file that can be read again.
        in_file = InFile.of(args[1]) if op is torch.ops.aten.copy_.default else None
        given = [t for t in inputs if not recordings[id(t)] and not (in_file and t is args[1])]
        if not (
            hasattr(op, "tags")  # a higher-order operator has none, and takes functions
            and all(map(is_on_host, inputs))
            and all(tensor.nbytes < paging.SMALLEST for tensor in given)
            and len(written) <= 1
            and all(recordings[id(tensor)] for tensor in written)
        ):
            return super().run(op, inputs, args, kwargs)

        def describe(tensor: Tensor) -> _View | _Given:
            if recording := recordings[id(tensor)]:
                return recording.view(tensor)
            return _Given(in_file if in_file and tensor is args[1] else tensor.detach().clone().clone)

        step = _step_of(op, *tree_map_only(Tensor, describe, (args, kwargs)))
        before = [tensor.untyped_storage().nbytes() for tensor in written]
        result = super().run(op, inputs, args, kwargs)
        if not (isinstance(result, Tensor) and is_on_host(result)):
            return result
        storage, number = result.untyped_storage(), next(_numbers)
        is_new = storage_of(result) not in map(storage_of, inputs)
        changed = recordings[id(written[0])] if written and before == [storage.nbytes()] else None
        if (changed and storage_of(result) == storage_of(written[0])) or (
            is_new and not written and storage.nbytes() >= paging.SMALLEST and storage.resizable()
        ):
            steps = {
                n: earlier for recording in recordings.values() if recording for n, earlier in recording.steps.items()
            }
            self.add(result, _Recording(changed.memory if changed else number, steps | {number: step}), has_values=True)
        return result


def _step_of(op: Any, args: Any, kwargs: Any) -> _Step:
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    random_state = (kwargs.get("generator") or torch.default_generator).get_state() if is_random else None
    keywords = {name: None if name == "generator" else value for name, value in kwargs.items()}
    return _Step(str(op), (args, keywords), random_state, torch.get_default_dtype())


def _may_be_mapped(tensor: Tensor) -> bool:
    return is_on_host(tensor) and tensor.nbytes >= paging.SMALLEST and not tensor.untyped_storage().resizable()


def _is_cast_on_host(tensor: Tensor, options: Any) -> bool:
    """Return whether `to` only converts a mapped tensor's type, as when a checkpoint is loaded."""
    others = (value for name, value in options.items() if name not in ("dtype", "device", "layout"))
    stays = torch.device(options.get("device") or "cpu").type == "cpu" and not any(others)
    return stays and _may_be_mapped(tensor) and tensor.is_contiguous()


@contextlib.contextmanager
def sparing_memory() -> Iterator[None]:
    """Enter this around the construction of a model on the CPU, to defer the initialisation of large parameters."""
    writer = _Recorder()
    try:
        # transformers would read weights in other threads, which no dispatch mode sees.
        with writer.active(), variable_set("HF_DEACTIVATE_ASYNC_LOAD", "1"):
            yield
    finally:
        writer.make_parameters_lazy()
