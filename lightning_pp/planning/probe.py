"""Run the step once, uncut, to find which layers it calls, what they cost, and which of them leak.

A later stage skips a layer and gets only its result. That is wrong if the layer *leaks*: if it also affects later code
through an attribute, a hook, a kept tensor or a host random generator. The planner opens such a layer, which means that
it treats the submodules as layers and records the code between them.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from lightning_pp._compat import torch_internals
from lightning_pp._compat.old_torch import SHOWS_SAVING_HOOKS
from lightning_pp._compat.sharding_internals import local_of
from lightning_pp._compat.torch_internals import BUFFERS, PARAMETERS, base_of, storage_of
from lightning_pp.batchnorm import OrderedSyncBatchNorm
from lightning_pp.errors import UncuttableError
from lightning_pp.planning.costs import Meter, Profile
from lightning_pp.replay.batch_draws import BatchDraws, Seeding
from lightning_pp.replay.chunks import Work
from lightning_pp.replay.intercept import Call, Handler, Interceptor, OpWatcher
from lightning_pp.replay.plan import Request
from lightning_pp.replay.tape import split_result
from lightning_pp.state import cells
from lightning_pp.state.cells import Address, Reach, tensor_name
from lightning_pp.state.guards import inner_hooks
from lightning_pp.state.rest import refuse_new_hooks, unwritten
from lightning_pp.state.views import ModuleState, Outline, SideEffects
from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.layers import holds_compiled, lineage
from lightning_pp.utilities.memory import is_dense
from lightning_pp.utilities.pickling import UNPICKLABLE
from lightning_pp.utilities.rng_state import RngState, host_state
from lightning_pp.utilities.trees import fresh_copy, reachable_tensors, tensors_in


@dataclass
class Findings:
    profile: Profile = field(init=False)
    calls: list[str] = field(default_factory=list)
    regions: list[list[str]] = field(default_factory=list)  # layers that must stay in one chunk
    # Layers that cannot be skipped and answered from the tape, because more than their result reaches later code.
    leaks: set[str] = field(default_factory=set)
    effects: SideEffects = field(default_factory=SideEffects)
    unshared: set[str] = field(default_factory=set)  # parameters that only one layer call uses
    reads_weights: bool = False  # whether the glue reads a parameter of a closed layer
    writes_weights: bool = False
    rounding: float = 0.0  # the machine epsilon of the coarsest type in use
    largest: int = 0  # bytes of the largest result of an operator


def probe(
    work: Work,
    interceptor: Interceptor,
    rng: RngState,
    layers: Mapping[str, nn.Module],
    opened: Collection[str],
    request: Request,
    draws: BatchDraws,
) -> Findings:
    """Run the step on the first micro-batch and return the findings. The module is left as it was found."""
    interceptor.leftovers.take_back()
    with interceptor.installed(layers):
        state = ModuleState(Outline(interceptor.root))
        data = fresh_copy(work.data(0))
        seeding = Seeding(rng, draws, work.seed(0), work.batch_seed)
        with state.view(0), unwritten(state.large_arrays()):
            watcher, hooks = _Probe(state, layers, opened, request, data), RemovableHandle.next_id
            try:
                with watcher.watching(), interceptor.handled_by(watcher, []), seeding.watching():
                    output = work.step(data)
                work.finish(0, output, None)  # lets `work` see the output; the probe runs no backward
            finally:
                written, hooked = watcher.undo_writes(), torch_internals.remove_hooks_since(hooks, interceptor.root)
            refuse_new_hooks(hooked)
            return watcher.conclude(written)


@dataclass
class _LayerCall:
    path: str
    own: set[int]  # storages that it may write to: its arguments', and those that it made
    made: list[weakref.ref[Tensor]] = field(default_factory=list)
    is_compiled: bool = False


class _Probe(Handler):
    def __init__(
        self, state: ModuleState, layers: Mapping[str, nn.Module], opened: Collection[str], request: Request, data: Any
    ) -> None:
        self._findings = Findings()
        self._state, self._layers, self._opened = state, layers, opened
        self._call: _LayerCall | None = None
        self._region: list[str] | None = None
        self._saving = False
        self._results: list[weakref.ref[Tensor]] = []
        self._private: dict[int, tuple[weakref.ref[Tensor], _LayerCall]] = {}  # by id: a layer's intermediates
        self._storages = {path: storage_of(tensor) for path, tensor in state.tensors.items()}
        self._users: dict[int, set[str | None]] = {storage: set() for storage in self._storages.values()}
        self._parameters = {p: (t, t.data) for p, t in state.tensors.items() if isinstance(t, nn.Parameter)}
        self._backups: dict[int, list[tuple[Tensor, Tensor]]] = {}  # by storage, for all that was written to
        input_bytes = sum(tensor.nbytes for tensor in reachable_tensors(data) if is_dense(tensor))
        storages = {self._storages[path] for path in self._parameters}
        self._meter = Meter(request.machine, storages, input_bytes, request.may_take_fast_path)
        self._defers = SHOWS_SAVING_HOOKS and not request.bitwise

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # Autograd saves detached aliases, so a tensor that outlives its layer is one that the user's code holds.
        with OpWatcher(self._op), torch.autograd.graph.saved_tensors_hooks(self._stand_in, lambda saved: saved):
            yield

    def layer(self, path: str, forward: Call, args: Any, kwargs: Any) -> Any:
        if self._call:
            return forward(*args, **kwargs)
        self._findings.calls.append(path)
        self._meter.begin_call(tensors_in(*args, kwargs))
        if self._region is not None:
            self._region.append(path)
        if path in self._opened:
            return forward(*args, **kwargs)
        places = [found for _, found in Outline(self._layers[path]).walk()]
        places += [found for value in (*args, *kwargs.values()) for _, found in cells.walk(value, (), Reach.CONTAINERS)]
        before = [(cell, cells.read(cell)) for cell in places if not isinstance(cell, Tensor)]
        draws = host_state()
        call = self._call = _LayerCall(path, {storage_of(tensor) for tensor in tensors_in(*args, kwargs)})
        call.is_compiled = holds_compiled(self._layers[path])
        try:
            result = forward(*args, **kwargs)
        finally:
            self._call = None
        changed = draws != host_state() or not all(cells.holds(cell, content) for cell, content in before)
        hooked = any(inner_hooks(self._layers[path]))
        if self._keeps_tensors(call, result, [*args, *kwargs.values()]) or changed or hooked:
            self._findings.leaks.add(path)
        return result

    def function(self, name: str, apply: Call, args: Any, kwargs: Any) -> Any:
        with self.checkpoint(None):
            return apply(*args, **kwargs)

    @contextlib.contextmanager
    def checkpoint(self, inputs: Any) -> Iterator[bool]:
        outer = self._region
        if outer is None:
            self._region = []
            self._findings.regions.append(self._region)
        try:
            yield True
        finally:
            self._region = outer

    def metric(self, name: str, method: Call, args: Any, kwargs: Any) -> Any:
        if self._call:
            self._findings.leaks.add(self._call.path)
        return method(*args, **kwargs)

    def note(self, content: Any) -> Any:
        return None  # a copy would count as a layer's work

    def results(self) -> list[weakref.ref[Tensor]]:
        return self._results

    def undo_writes(self) -> set[Address]:
        """Restore the parameters, and return the paths of all tensors that the step wrote to."""
        written = {path for path, storage in self._storages.items() if storage in self._backups}
        for path, (parameter, data) in self._parameters.items():
            if storage_of(parameter) != self._storages[path]:
                parameter.data = data
                written.add(path)
        for backups in self._backups.values():
            for data, backup in backups:
                data.copy_(backup)
        return written | set(self._state.rewritten())

    def conclude(self, written: set[Address]) -> Findings:
        findings = self._findings
        calls = Counter(findings.calls)
        findings.profile = Profile(self._meter)
        watched, glue_writes, layer_writes = frozenset(self._state.changed_attributes()), set(), set[Address]()
        for name, module in self._state.modules.items():
            if isinstance(module, OrderedSyncBatchNorm):  # its statistics also move when only other replicas call it
                layer_writes.update((name, BUFFERS, key) for key, _ in module.named_buffers(recurse=False))
        for path, storage in self._storages.items():
            users = self._users[storage]
            if path in self._parameters and len(users) == 1 and calls[next(iter(users)) or ""] == 1:
                findings.unshared.add(tensor_name(path))
            if path in self._parameters:
                findings.reads_weights |= None in users and self._layer_of(path) is not None
                findings.writes_weights |= path in written
            registered = path[1] in (BUFFERS, PARAMETERS)  # only these can be kept by one stage
            if path in written and registered and None not in users and users == {self._layer_of(path)}:
                layer_writes.add(path)
            elif path in written:
                glue_writes.add(path)
                findings.leaks.update(user for user in users if user)
            elif None in users and (layer := self._layer_of(path)) and layer not in findings.calls:
                findings.leaks.add(layer)  # the step uses the layer through methods other than `forward`
        unmoved = watched - self._state.moved_attributes()
        findings.effects = SideEffects(watched, unmoved, frozenset(glue_writes), frozenset(layer_writes))
        return findings

    def _layer_of(self, path: Address) -> str | None:
        return next((name for name in lineage(path[0]) if name in self._layers and name not in self._opened), None)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        self._saving = True
        try:
            self._meter.save(tensor)
            return tensor.detach()
        finally:
            self._saving = False

    def _op(self, op: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        if self._saving:
            return op(*args, **kwargs)
        if op.namespace in ("c10d", "_c10d_functional"):
            raise UncuttableError(f"{call_site()} calls torch.distributed. Use `self.all_gather` in its place.")
        call = self._call
        for tensor in inputs:
            if (storage := storage_of(tensor)) in self._users:
                self._users[storage].add(call.path if call else None)
            reference, maker = self._private.get(id(tensor), (None, call))
            if reference and maker and maker is not call and reference() is tensor:
                self._findings.leaks.add(maker.path)
        for storage in map(storage_of, tensors_in(torch_internals.written_arguments(op, args, kwargs))):
            if storage in self._users and storage not in self._backups:
                affected = [data for path, (_, data) in self._parameters.items() if self._storages[path] == storage]
                self._backups[storage] = [(data, data.clone()) for data in affected]
            elif call and storage not in self._users and storage not in call.own:
                self._findings.leaks.add(call.path)
        result = op(*args, **kwargs)
        outputs = [tensor for tensor in tensors_in(result) if not any(tensor is known for known in inputs)]
        self._results += map(weakref.ref, outputs)
        if call:
            borrowed = {storage_of(tensor) for tensor in inputs} if op is not torch.ops.aten.lift_fresh.default else ()
            call.own.update(storage for storage in map(storage_of, (*outputs, *inputs)) if storage not in borrowed)
            for tensor in outputs:
                call.made.append(weakref.ref(tensor))
                self._private[id(tensor)] = call.made[-1], call
        defers = self._defers and self._region is None and not (call and call.is_compiled)
        self._meter.count(op, inputs, outputs, (args, kwargs, result), call is None, defers)
        for tensor in outputs:
            if not (tensor.is_nested or storage_of(tensor) in self._users):
                self._findings.largest = max(self._findings.largest, tensor.numel() * tensor.element_size())
            if tensor.is_floating_point():
                self._findings.rounding = max(self._findings.rounding, torch.finfo(tensor.dtype).eps)
        return result

    def _keeps_tensors(self, call: _LayerCall, result: Any, arguments: list[Any]) -> bool:
        try:
            returned = tensors_in(split_result(result, arguments)[1])
        except UNPICKLABLE:
            return True
        returned += [local_of(tensor) for tensor in returned if isinstance(tensor, DTensor)]
        for tensor in returned:
            self._private.pop(id(tensor), None)
        # What a layer leaves in an object that it was given, such as a key-value cache, counts only once it is read.
        excused = {id(t) for tensor in (*returned, *reachable_tensors(arguments)) for t in (tensor, base_of(tensor))}
        return any((alive := reference()) is not None and id(alive) not in excused for reference in call.made)
