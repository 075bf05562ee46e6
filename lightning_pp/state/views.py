"""Make a step's side effects on its module happen once, though its first lines run many times.

The step is cut into chunks, and each chunk's pass runs it from its first line, so `self.count += 1` would count once
for each chunk. Each chunk therefore works on its own *view* of the module's attributes. Only the last chunk runs the
whole step for every micro-batch in order, so its view replaces the others when the batch ends.
"""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_pp._compat import torch_internals
from lightning_pp._compat.old_package import LIGHTNING
from lightning_pp._compat.torch_internals import BUFFERS, PARAMETERS, is_compiled, storage_of, version_of
from lightning_pp.errors import StateError, UncuttableError, UnplannedError
from lightning_pp.placeholders.tensors import Placeholder
from lightning_pp.state import cells
from lightning_pp.state.backups import Suspect, are_same
from lightning_pp.state.cells import Address, Reach, tensor_name
from lightning_pp.state.guards import Guard, LayerParts, Signatures
from lightning_pp.state.rest import TO_A_HOOK, Rest
from lightning_pp.state.side_inputs import SideInputs
from lightning_pp.state.snapshots import Snapshot, parts_of
from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.layers import METRICS, glue_modules, lineage, with_gradient_hooks
from lightning_pp.utilities.trees import map_arrays, named_tensors, reachable_tensors

Attribute = tuple[str, str]  # a module's name, and an attribute of it
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_BACKWARDS = ("backward", "on_before_backward", "on_after_backward")
_FLAGS = ("", "<flags>")


class StateUpdate(NamedTuple):
    """This holds the last stage's changes to the module in one batch, which the other stages apply."""

    contents: dict[Address, tuple[Any, Any]]
    incomplete: list[Address]  # cells with contents that cannot be sent, such as hooks
    data: dict[Address, Tensor]


@dataclass
class _View:
    contents: dict[Address, Any] = field(default_factory=dict)
    data: dict[Address, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class SideEffects:
    """This lists what planning has seen a step change in its module."""

    watched: frozenset[Attribute] = frozenset()  # the attributes that it changes
    unmoved: frozenset[Attribute] = frozenset()  # those of them that it has so far set only to equal values
    glue_writes: frozenset[Address] = frozenset()  # the tensors that code between layers changes in place
    layer_writes: frozenset[Address] = frozenset()  # tensors changed in place that only their own layer touches
    carried: frozenset[tuple[int, Attribute]] = frozenset()  # (chunk, an attribute that is final by that chunk's cut)

    def plus(self, new: "SideEffects") -> "SideEffects":
        """Add another probe's findings. `carried` is left out, since only a dry run can tell it."""
        watched, glue_writes = self.watched | new.watched, self.glue_writes | new.glue_writes
        moved = (self.watched - self.unmoved) | (new.watched - new.unmoved)
        return SideEffects(watched, watched - moved, glue_writes, (self.layer_writes | new.layer_writes) - glue_writes)


class Outline:
    """Lists the parts of a module in which to look for changes. It is made once for a route, and serves every batch."""

    def __init__(
        self, root: nn.Module, closed: Collection[str] = (), effects: SideEffects | None = None, everywhere: bool = True
    ) -> None:
        """Unless it is to look `everywhere`, it covers the glue's modules and the attributes in `effects`."""
        self.effects, watched = effects, None if everywhere or effects is None else effects.watched
        self.modules = dict(root.named_modules())
        self._parameters = list(root.parameters())
        self.flags = cells.Flags(list(self.modules.values()), self._parameters)
        self.watched = watched
        self.glue = self.modules.keys() if watched is None else glue_modules(root, closed).keys()
        self.visited = {name: self.modules[name] for name in (*self.glue, *(name for name, _ in watched or ()))}
        self.layer_writes = effects.layer_writes if effects else ()  # these change once a call, so they need no views
        owners = {owner for name, _ in watched or () for owner in lineage(name)}
        self.changing_layers = set(closed) if watched is None or _FLAGS in watched else owners
        self.compiled = {id(t) for m in self.modules.values() if is_compiled(m) for _, t in named_tensors(m)}
        self.layers = {path: LayerParts.of(path, self.modules[path]) for path in closed}

    @functools.cached_property
    def aliased(self) -> set[Address]:
        """Return the addresses of the tensors that share memory with another of the module's, and so must keep it."""
        tensors = [(path, part) for path, part in parts_of(self.modules) if isinstance(part, Tensor)]
        users = Counter(map(storage_of, {id(tensor): tensor for _, tensor in tensors}.values()))
        return {path for path, tensor in tensors if users[storage_of(tensor)] > 1}

    @functools.cached_property
    def parameter_names(self) -> dict[int, str]:
        own = set(map(id, self._parameters))  # these are kept alive, so their ids cannot be reused
        return {id(p): name for name, p in self.modules[""].named_parameters() if id(p) in own}

    @functools.cached_property
    def side_inputs(self) -> SideInputs:
        return SideInputs(module for parts in self.layers.values() for module in parts.modules.values())

    def has_code_in_backward(self) -> bool:
        """Return whether the module has user code for the backward. A step can still add hooks and Functions."""
        own = (getattr(type(self.modules[""]), name, None) for name in _BACKWARDS)
        is_overridden = any(method and not method.__module__.startswith(LIGHTNING) for method in own)
        return is_overridden or torch_internals.any_gradient_hooks(list(self.modules.values()), self._parameters)

    def walk(self) -> Iterator[tuple[Address, Any]]:
        yield _FLAGS, self.flags  # first, so that `_changes` can skip them
        for name, module in self.visited.items():
            yield (name,), vars(module)
            for attribute, value in vars(module).items():
                watched = self.watched is None or (name, attribute) in self.watched
                usual = name in self.glue and (
                    attribute == BUFFERS or attribute not in torch_internals.MODULE_INTERNALS
                )
                if (
                    (watched or usual)
                    and attribute != torch_internals.SUBMODULES
                    and not isinstance(value, (int, float, str))
                ):
                    yield from cells.walk(value, (name, attribute), Reach.OBJECTS if watched else Reach.USERS_OBJECTS)


class ModuleState:
    """Holds the module's state at the start of a batch, and each chunk's changes since."""

    def __init__(self, outline: Outline, signatures: Signatures | None = None) -> None:
        self.modules, self._outline, self._signatures = outline.modules, outline, signatures
        self._guards: dict[str, Guard] = {}
        self._rest: Rest | None = None
        self.has_code_in_backward = outline.has_code_in_backward()  # the user's code, such as gradient hooks
        self._cells: dict[Address, tuple[Any, Any]] = {}
        self.tensors: dict[Address, Tensor] = {}
        seen: set[int] = set()
        for path, found in outline.walk():
            if isinstance(found, Tensor):
                self.tensors[path] = found
            elif id(found) not in seen:
                seen.add(id(found))
                self._cells[path] = found, cells.read(found)
        buffers = (path for path, tensor in self.tensors.items() if not isinstance(tensor, nn.Parameter))
        written = outline.effects.glue_writes if outline.effects else buffers
        metric_states = [
            path for path in self.tensors if isinstance(self.modules[path[0]], METRICS) and path[1] != PARAMETERS
        ]
        self._data: dict[Address, tuple[Tensor, Tensor]] = {}
        for path in sorted({*written, *metric_states}, key=repr):
            tensor = find_tensor(self.modules, path)
            if tensor is not None and id(tensor) not in seen and tensor.layout is torch.strided:
                seen.add(id(tensor))
                self._data[path] = tensor, tensor.data
        self._views: dict[int, _View] = {}
        local = {path: t for path in outline.layer_writes if (t := find_tensor(self.modules, path)) is not None}
        self._layer_writes = list(local.values())
        self._savable = {p: t for p, t in local.items() if t.layout is torch.strided and p not in outline.aliased}
        self._savable |= {p: t for p, (t, _) in self._data.items() if not isinstance(self.modules[p[0]], METRICS)}
        self._backups = [(tensor, tensor.data.clone()) for tensor in self._layer_writes]

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Within the block, a view that has changed anything unforeseen raises when it ends."""
        foreseen = [*(cell for cell, _ in self._cells.values()), *(t for t, _ in self._data.values())]
        self._rest = Rest(self.modules[""], set(map(id, foreseen + self._layer_writes)), self._outline.compiled)
        try:
            yield
        finally:
            self._rest.release()
            self._rest = None

    @contextlib.contextmanager
    def on_trial(self) -> Iterator[None]:
        with self.guarded():
            try:
                yield
            finally:
                self.undo()

    @functools.cached_property
    def hooked(self) -> list[str]:
        with torch_internals.no_overrides():
            return with_gradient_hooks(self.modules[""]) if self.has_code_in_backward else []

    @property
    def side_inputs(self) -> SideInputs:
        return self._outline.side_inputs

    @functools.cached_property
    def lasting(self) -> dict[int, Any]:
        """Return the modules, and the tensors that they had when the batch began, by id."""
        tensors = (*self.tensors.values(), *self._layer_writes, *(self._rest.tensors if self._rest else ()))
        return {id(part): part for part in (*self.modules.values(), *tensors)}

    def name_of(self, tensor: Tensor) -> str | None:
        """Return the name by which every stage knows a parameter, or a tensor of a module between the layers."""
        return self._outline.parameter_names.get(id(tensor)) or self._names.get(id(tensor))

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        # Another stage may have two copies of a tensor that has two names here, or a list of another length.
        counts = Counter(map(id, self.tensors.values()))
        named = (pair for pair in self.tensors.items() if all(isinstance(key, str) for key in pair[0]))
        return {id(tensor): tensor_name(path) for path, tensor in named if counts[id(tensor)] == 1}

    def has_changes(self, chunk: int) -> bool:
        return chunk in self._views and bool(self._views[chunk].contents)

    def is_as_at_start(self) -> bool:
        """Return whether every attribute and flag is what it was when the batch began."""
        return not self._changes() and (self._rest is None or self._rest.is_current())

    def large_arrays(self) -> list[tuple[Address, Any]]:
        """Return the NumPy arrays that are too large for the views."""
        return [entry for entry in Snapshot(parts_of(self.modules)).arrays if entry[0] not in self._cells]

    def guard(self, path: str) -> Guard:
        if path not in self._guards:
            self._guards[path] = Guard(path, self._outline.layers[path], self._signatures)
        guard = self._guards[path]
        guard.is_changed_by_others = self.has_code_in_backward or path in self._outline.changing_layers
        return guard

    def undo(self) -> None:
        """Undo the batch's writes to tensors. The views need no undoing, since none is active."""
        if self._rest:
            self._rest.undo()
        for tensor, backup in self._backups:
            if tensor.layout is torch.strided and not are_same(tensor.data, backup):  # it may be an expanded constant
                tensor.data.copy_(backup)

    def unseen_writes(self) -> list[Suspect]:
        """Compare values, once a batch. Skip that if a gradient hook's writes could be taken for the step's."""
        return self._rest.unseen_writes() if self._rest and not self.has_code_in_backward else []

    def require_foreseen(self, chunk: int, are_apart: bool, unmoved: Collection[Attribute]) -> None:
        """Raise if the last chunk made unplanned changes. If micro-batches `are_apart`, early chunks may need them."""
        watched, contents = self._outline.watched, self._views[chunk].contents
        if watched is None:  # in a dry run
            return
        if _FLAGS in contents and contents[_FLAGS][1] != self._cells[_FLAGS][1][1]:
            raise UncuttableError("The step freezes or unfreezes weights. Do that in a hook.")
        for name, key in self._moved_in(contents) - (set(watched) - set(unmoved)) if are_apart else ():
            if not isinstance(self.modules[name], METRICS):
                raise StateError(f"The step has begun to change `{tensor_name((name, key))}`. {TO_A_HOOK}")

    @contextlib.contextmanager
    def view(
        self, chunk: int, carried: Callable[[Attribute], bool] = lambda attribute: True, in_backward: bool = False
    ) -> Iterator[None]:
        """Activate the chunk's view. Only changes to `carried` attributes are kept: the cut interrupted the others."""
        if chunk not in self._views:
            self._views[chunk] = _View({}, {path: data.clone() for path, (_, data) in self._data.items()})
        view = self._views[chunk]
        if self._rest is None or (in_backward and not self.has_code_in_backward):
            yield from self._shown(view, carried, in_backward)
            return
        hooks = RemovableHandle.next_id
        with self._rest.kept(in_backward):
            yield from self._shown(view, carried, in_backward)
        self.has_code_in_backward |= RemovableHandle.next_id != hooks

    def in_backward(self, chunk: int, carried: Callable[[Attribute], bool]) -> contextlib.AbstractContextManager[None]:
        """Activate the chunk's view for a backward, unless nothing that the backward runs could tell."""
        view = self._views.get(chunk)
        if self.has_code_in_backward or self._data or self._rest is None or (view and view.contents):
            return self.view(chunk, carried, in_backward=True)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def without_view(self) -> Iterator[None]:
        """Enter this in place of `view` around layers that run without the step's own code."""
        hooks = RemovableHandle.next_id
        with self._rest.kept(False, only_tensors=True) if self._rest else contextlib.nullcontext():
            yield
        self.has_code_in_backward |= RemovableHandle.next_id != hooks

    def savepoint(self, with_attributes: bool) -> Callable[[], None]:
        """Return a function that undoes the foreseen changes that are made from now on."""
        has_data = with_attributes or bool(self._outline.effects and self._outline.effects.glue_writes)
        written = (*self._layer_writes, *(tensor for tensor, _ in self._data.values() if has_data))
        contents, copies = self._changes() if with_attributes else None, [(t, t.data.clone()) for t in written]

        def restore() -> None:
            if contents is not None:
                self._replace(contents, [])
            for tensor, copy in copies:
                if tensor.shape != copy.shape:
                    tensor.data = copy
                elif tensor.layout is torch.strided and not are_same(tensor.data, copy):
                    tensor.data.copy_(copy)

        return restore

    def _shown(self, view: _View, carried: Callable[[Attribute], bool], in_backward: bool) -> Iterator[None]:
        self._show(view)
        try:
            yield
        finally:
            changes = self._changes(in_backward and _FLAGS not in view.contents)
            view.data = {path: tensor.data for path, (tensor, _) in self._data.items()}
            self._show(_View({p: self._cells[p][1] for p in changes}, {p: data for p, (_, data) in self._data.items()}))
            view.contents = {}
            for path, content in changes.items():
                if len(path) == 1:
                    removed, new = cells.difference(self._cells[path][1], content)
                    kept = {key: value for key, value in new.items() if carried((path[0], key))}
                    view.contents[path] = cells.with_difference(self._cells[path][1], removed, kept)
                elif carried(path[:2]):
                    view.contents[path] = content

    def restart(self, chunk: int, like: int, within: Collection[str]) -> None:
        """Reset a chunk's view to the batch's start, except for the modules `within`, taken from chunk `like`."""
        other = self._views.get(like, _View())

        def stays(path: Address) -> bool:
            return any(name in within for name in lineage(path[0]))

        data = {p: (other.data.get(p, own) if stays(p) else own).clone() for p, (_, own) in self._data.items()}
        self._views[chunk] = _View({path: content for path, content in other.contents.items() if stays(path)}, data)

    def moment(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """Return a context that shows the active view as it is now, and discards the changes made inside it."""
        contents = self._changes()
        copies = [(t, t.data.clone()) for t in (*(tensor for tensor, _ in self._data.values()), *self._layer_writes)]

        @contextlib.contextmanager
        def revisited() -> Iterator[None]:
            now, data = self._changes(), [(tensor, tensor.data) for tensor, _ in copies]
            self._replace(contents, [(tensor, copy.clone()) for tensor, copy in copies])
            try:
                yield
            finally:
                self._replace(now, data)

        return revisited

    def as_saved(self, is_recomputed: bool) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """After a forward, return a context that shows its backward the saved tensors that later forwards overwrite."""
        if not self._savable:
            return contextlib.nullcontext
        # A recomputation saves the tensor itself, and only later.
        chosen = (t for path, t in self._savable.items() if is_recomputed or self._may_be_saved(path, t))
        saved = [(tensor, tensor.data, version_of(tensor)) for tensor in chosen]
        for tensor, data, _ in saved:
            tensor.data = data.clone()

        @contextlib.contextmanager
        def shown() -> Iterator[None]:
            now = [(tensor, tensor.data, version_of(tensor)) for tensor, _, _ in saved]
            _set_all(saved)
            try:
                yield
            finally:
                _set_all(now)

        return shown

    def _may_be_saved(self, path: Address, tensor: Tensor) -> bool:
        """Return whether a backward may read the tensor. That of a training batch norm ignores its statistics."""
        is_unread = path[-1] in STATISTICS and self.modules[path[0]].training
        return not is_unread and (
            torch_internals.is_held_by_torch(tensor) or not torch_internals.is_sole_user_of_storage(tensor)
        )

    def _replace(self, contents: dict[Address, Any], data: list[tuple[Tensor, Tensor]]) -> None:
        self._show(_View({path: self._cells[path][1] for path in self._changes()} | contents))
        for tensor, values in data:
            tensor.data = values

    def changed_attributes(self) -> dict[Attribute, Any]:
        """Return the attributes that the active view has changed, with their values."""
        return {
            (name, key): self._outline.flags if (name, key) == _FLAGS else vars(self.modules[name]).get(key)
            for name, key in self._attributes_in(self._changes())
        }

    def side_effects(self) -> dict[str, Any]:
        """Return what the step has left in the active view, by name."""
        assert self._outline.effects is not None
        written = [(path, find_tensor(self.modules, path)) for path in self._outline.effects.glue_writes]
        return {tensor_name(path): value for path, value in (*written, *self.changed_attributes().items())}

    def moved_attributes(self) -> set[Attribute]:
        """Return the changed attributes, without those in which a number has only been replaced by an equal one."""
        return self._moved_in(self._changes())

    def _moved_in(self, changes: Mapping[Address, Any]) -> set[Any]:
        return self._attributes_in({p: cells.with_equals_of(self._cells[p][1], now) for p, now in changes.items()})

    def _attributes_in(self, changes: Mapping[Address, Any]) -> set[Any]:
        changed: set[Any] = set()
        for path, content in changes.items():
            if len(path) == 1:
                removed, new = cells.difference(self._cells[path][1], content)
                changed.update((path[0], key) for key in (*removed, *new))
            elif not isinstance(content, (dict, list)) or not cells.holds(content, self._cells[path][1]):
                changed.add(path[:2])
        return changed

    def changed_tensors(self) -> list[Tensor]:
        """Return the tensors that the active view has put on the module, and those that it may have written to."""
        new = [cells.difference(self._cells[path][1], content)[1] for path, content in self._changes(True).items()]
        return reachable_tensors(new) + [tensor for tensor, _ in self._data.values()]

    def pinned(self, output: Any) -> Any:
        """Return the output in a form that outlasts the active view, since it may hold a module's list or buffer."""
        effects = self._outline.effects
        if not (effects and (effects.watched or effects.glue_writes)):
            return output
        viewed = {id(tensor) for tensor, _ in self._data.values() if not tensor.requires_grad}
        return map_arrays(lambda array: array.clone() if id(array) in viewed else array, output)

    def rewritten(self) -> list[Address]:
        """Return the addresses of the tensors whose values the active view has changed."""
        return [path for path, (tensor, data) in self._data.items() if not are_same(tensor.data, data)]

    def rewritten_by_layers(self) -> list[str]:
        """Return the names of the tensors that closed layers have changed in place."""
        changed = {id(t) for t, backup in self._backups if t.layout is torch.strided and not are_same(t.data, backup)}
        return sorted(tensor_name(p) for p in self._outline.layer_writes if id(find_tensor(self.modules, p)) in changed)

    def update_of(self, chunk: int, can_send: Callable[[Any], bool]) -> StateUpdate:
        """Return the last chunk's changes, to be sent to the other stages."""
        view = self._views[chunk]
        # Comparing on a device would make the host wait, which costs more than sending.
        data = {p: new for p, new in view.data.items() if not (new.is_cpu and are_same(new, self._data[p][1]))}
        update = StateUpdate({}, [], data)
        for path, content in view.contents.items():
            old, new = cells.difference(self._cells[path][1], content)
            if not can_send(new):
                update.incomplete.append(path)
                if not isinstance(new, dict):
                    continue
                new = {key: value for key, value in new.items() if can_send((key, value))}
            update.contents[path] = old, new
        return update

    def commit(self, chunk: int) -> None:
        """Make the last chunk's view the module's state."""
        self._show(_View(self._views[chunk].contents))
        self._overwrite(self._views[chunk].data)

    def apply(self, update: StateUpdate, chunk: int) -> None:
        """Apply the last stage's changes. Where it could not send them, keep those that our own `chunk` made."""
        own = self._views.get(chunk, _View()).contents
        self._show(_View({path: own[path] for path in update.incomplete if path in own}))
        self._overwrite(update.data)
        for path, (old, new) in update.contents.items():
            if path in self._cells:
                cell = self._cells[path][0]
                cells.write(cell, cells.with_difference(cells.read(cell), old, new))

    def check_write(self, tensor: Tensor) -> None:
        """Raise if `tensor` shares memory with one of the module's tensors of which the views have no copy."""
        storage = storage_of(tensor)
        if not any(storage == storage_of(known) for known, _ in self._data.values()) and storage in self._storages:
            raise UnplannedError(
                f"{call_site()} changes `{tensor_name(self._storages[storage][0])}` in place, which it did not for the "
                "same micro-batch in a probe."
            )

    @functools.cached_property
    def _storages(self) -> dict[int, tuple[Address, Any]]:
        registered = {
            (name, kind, key): tensor
            for name, module in self.modules.items()
            for kind in (PARAMETERS, BUFFERS)
            for key, tensor in vars(module)[kind].items()
            if tensor is not None and (name, kind) not in self._cells
        }
        everything = registered | self.tensors
        # Keep each storage alive, or a new tensor could reuse its id. A dry run must not count this as a read.
        with torch_internals.unobserved():
            return {
                storage_of(t): (path, t.detach()) for path, t in everything.items() if not isinstance(t, Placeholder)
            }

    def _changes(self, but_flags: bool = False) -> dict[Address, Any]:
        """Return the contents of the changed cells. `but_flags` skips the flags, which take a visit to every module."""
        places = itertools.islice(self._cells.items(), but_flags, None)
        return {path: cells.read(cell) for path, (cell, base) in places if not cells.holds(cell, base)}

    def _show(self, view: _View) -> None:
        for path, content in view.contents.items():
            cells.write(self._cells[path][0], content)
        for path, data in view.data.items():
            self._data[path][0].data = data

    def _overwrite(self, changes: Mapping[Address, Tensor]) -> None:
        for path, data in changes.items():
            if path in self._data:
                tensor, original = self._data[path]
                tensor.data = original.copy_(data) if original.shape == data.shape else data.clone()


def _set_all(entries: list[tuple[Tensor, Tensor, int]]) -> None:
    for tensor, data, version in entries:
        tensor.data = data
        torch_internals.set_version(tensor, version)


def find_tensor(modules: Mapping[str, nn.Module], path: Address) -> Tensor | None:
    node: Any = modules[path[0]]
    for key in path[1:]:
        try:
            node = node[key] if isinstance(node, Collection) and not isinstance(node, nn.Module) else vars(node)[key]  # type: ignore[index]
        except (LookupError, TypeError):
            return None
    return node if isinstance(node, Tensor) and not isinstance(node, Placeholder) else None
