"""Build a model that does not fit in memory, with exactly the weights that it would otherwise have had.

The user's constructor runs unchanged, but the operators and RNG state that make each large tensor are recorded, so its
memory can be freed. Parameters left without memory become lazy placeholders, whose initialisation is deferred.
"""

import contextlib
import functools
import gc
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_pp._compat import torch_internals
from lightning_pp._compat.patching import switched
from lightning_pp._compat.torch_internals import storage_of, tree_map_only, written_arguments
from lightning_pp.placeholders import paging
from lightning_pp.placeholders.lazy import make_lazy
from lightning_pp.placeholders.sources import InFile, Source, is_on_host
from lightning_pp.utilities.memory import Geometry
from lightning_pp.utilities.trees import tensors_in

_numbers = itertools.count()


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
    op: Any
    arguments: Any
    random_state: Tensor | None
    default_type: torch.dtype  # an operator's arguments leave it out


@dataclass
class _Recording:
    memory: int  # the number of the step that made it
    steps: dict[int, _Step]

    def view(self, tensor: Tensor) -> _View:
        return _View(self.memory, Geometry.of(tensor, int(tensor.storage_offset())))

    def remake(self, view: _View) -> Tensor:
        return view.geometry.over(self().untyped_storage())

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
                    memories[number] = op(*args, **kwargs).untyped_storage()
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(memories[self.memory])


class _Recorder(paging.Pager):
    def make_parameters_lazy(self) -> None:
        # Search the heap, since no hook sees every new Parameter: a copied module registers none.
        everything = gc.get_objects() if len(self._pages) > len(self._resident) else ()
        for parameter in [item for item in everything if type(item) is nn.Parameter]:
            if self.is_out(parameter) and torch_internals.is_sole_user_of_storage(parameter):
                recording = self._recording_of(parameter)
                assert recording is not None
                make_lazy(parameter, functools.partial(recording.remake, recording.view(parameter)), parameter.device)
        self.keep_all()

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
            all(map(is_on_host, inputs))
            and all(tensor.nbytes < paging.SMALLEST for tensor in given)
            and len(written) <= 1
            and all(recordings[id(tensor)] for tensor in written)
        ):
            return super().run(op, inputs, args, kwargs)

        def describe(tensor: Tensor) -> _View | _Given:
            if recording := recordings[id(tensor)]:
                return recording.view(tensor)
            return _Given(in_file if in_file and tensor is args[1] else tensor.detach().clone().clone)

        is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        random_state = (kwargs.get("generator") or torch.default_generator).get_state() if is_random else None
        step = _Step(
            op,
            tree_map_only(Tensor, describe, (args, {k: None if k == "generator" else v for k, v in kwargs.items()})),
            random_state,
            torch.get_default_dtype(),
        )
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


@contextlib.contextmanager
def sparing_memory() -> Iterator[None]:
    """Enter this around the construction of a model on the CPU, to defer the initialisation of large parameters."""
    writer = _Recorder()
    try:
        with writer.active():
            yield
    finally:
        writer.make_parameters_lazy()
