"""Detect a layer that *leaks*: one that does something besides returning its result.

A *closed* layer is computed in one pass of the step and skipped in the others, which would miss its side effects.
Planning opens the layers that leak on its micro-batch, so that every pass runs their code. A layer may begin to leak
later, as when an auxiliary loss starts after a warm-up, so a guard also watches each call, in a cheaper way.
"""

import contextlib
import functools
import types
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_pp._compat import torch_internals
from lightning_pp._compat.torch_internals import nodes_made, storage_of, version_of
from lightning_pp.errors import LeakError, UncheckedError
from lightning_pp.state import cells
from lightning_pp.state.cells import Address, Reach
from lightning_pp.state.snapshots import ATOMS, Snapshot, parts_of
from lightning_pp.state.survivors import WatchedCall
from lightning_pp.utilities.layers import keeps_own_tensors
from lightning_pp.utilities.rng_state import host_state
from lightning_pp.utilities.trees import reachable_tensors, tensors_in

_PLAIN = ATOMS | {Tensor}
_MOST_SIGNATURES = 4  # with more for the same flags, the layer's graph depends on the data, as in a mixture of experts


class Filled(NamedTuple):
    """Wraps the result of a layer that also changed an object that it was given, such as a key-value cache."""

    result: Any
    changes: list[tuple[Address, Any, Any]]

    def repeat_on(self, arguments: list[Any]) -> None:
        places = dict(_argument_cells(arguments, Reach.OBJECTS))
        for path, old, new in self.changes:
            cells.write(places[path], cells.with_difference(cells.read(places[path]), old, new))


class Signatures:
    """Records how a stage's closed layers behaved in the batches that had a split check.

    The split check cannot see a layer begin to mix samples later. But a call that takes a new path nearly always has
    other flags set, or makes another number of autograd nodes or hooks, and those cost nothing to count.
    """

    def __init__(self) -> None:
        self.is_checked = False  # whether the current batch has a split check
        self._seen: dict[Hashable, set[tuple[int, int]]] = defaultdict(set)

    def require(self, path: str, switches: Hashable, nodes: int, hooks: int) -> None:
        seen = self._seen[path, switches]
        if len(seen) <= _MOST_SIGNATURES and (nodes, hooks) not in seen:
            if not self.is_checked:
                raise UncheckedError(f"`{path}` has begun to work in another way")
            seen.add((nodes, hooks))


class LayerParts(NamedTuple):
    keeps_its_own: bool  # whether the compiler or batch norm keeps tensors in it, and changes its graph
    modules: dict[str, nn.Module]  # those with code that is not torch's; torch's own modules do not leak
    hooks: list[dict[Any, Any]]

    @staticmethod
    def of(path: str, layer: nn.Module) -> "LayerParts":
        inner = () if torch_internals.is_compiled(layer) else layer.named_modules(prefix=path)
        modules = {name: module for name, module in inner if not _is_stock(module)}
        return LayerParts(any(map(keeps_own_tensors, layer.modules())), modules, inner_hooks(layer))


class Guard:
    """Watches the calls of one layer during one batch."""

    def __init__(self, path: str, parts: LayerParts, signatures: Signatures | None) -> None:
        self._path, self._signatures = path, signatures
        self._keeps_its_own, self._modules, self._hooks = parts
        self.is_changed_by_others = True  # between its calls; if False, such a change counts as a leak
        self._next_hook: int | None = None
        self.reads_values = False  # whether the layer reads tensors' values into Python
        self._may_leak = bool(self._modules) or self._keeps_its_own
        self._take_snapshot()

    def call(
        self, forward: Callable[..., Any], args: Any, kwargs: Any, replayed_later: bool, free: list[Tensor]
    ) -> Any:
        """Call the layer, and raise if it leaks or writes to the `free` tensors, which each pass makes anew."""
        self._prepare()
        arguments, replayed_later = [*args, *kwargs.values()], replayed_later and self._may_leak
        given = _Arguments(arguments) if replayed_later and not _PLAIN.issuperset(map(type, arguments)) else None
        is_new = replayed_later and (given is not None or self._may_go_a_new_way(arguments))
        draws, nodes, hooks = is_new and host_state(), nodes_made(), RemovableHandle.next_id
        versions = list(map(version_of, free))
        call = functools.partial(forward, *args, **kwargs)
        is_followed = not (
            self._keeps_its_own or torch_internals.in_backward()
        )  # a recomputation only repeats a watched call
        watched = WatchedCall(call, tensors_in(arguments)) if is_new and is_followed else None
        kept, result = (watched.kept(), watched.result) if watched else ([], call())
        deed, changes = self._misdeed(given, draws), given.changes() if given else []
        if kept and not deed and set(map(id, kept)) - set(map(id, reachable_tensors(changes))):
            deed = "keeps a tensor besides returning its result"
        if versions != list(map(version_of, free)) and _has_other_writes(free, versions, arguments):
            deed = "writes to a tensor that it is not given"
        if deed:
            if watched:
                watched.take_back(kept)
            self._stop(deed)
        if self._signatures and is_followed:
            switches = (
                self._switches,
                *[each is not None and (type(each) not in (bool, float) or bool(each)) for each in arguments],
            )
            self._signatures.require(self._path, switches, nodes_made() - nodes, RemovableHandle.next_id - hooks)
        return Filled(result, changes) if changes else result

    def call_again(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Repeat a call that `call` has seen in this batch. The caller must compare its graph and its arguments."""
        self._prepare()
        result = forward(*args, **kwargs)
        if deed := self._misdeed(None, None):
            self._stop(deed)
        return result

    def _prepare(self) -> None:
        if self._next_hook != RemovableHandle.next_id and any(self._hooks):
            self._stop("has a forward hook on one of its parts")
        self._next_hook = RemovableHandle.next_id
        if self.is_changed_by_others and not self._own.is_current():
            self._take_snapshot()

    def _may_go_a_new_way(self, arguments: list[Any]) -> bool:
        """Return whether the call may take a path that is new in this batch, and so must be searched for leaks."""
        if self._signatures is None or self.reads_values:
            return True
        kind = tuple([each.shape if type(each) is Tensor else each for each in arguments])
        is_new = kind not in self._kinds
        self._kinds.add(kind)
        return is_new

    def _take_snapshot(self) -> None:
        self._kinds: set[Hashable] = set()
        self._own = Snapshot(parts_of(self._modules))
        self._switches = self._own.switches() if self._signatures else frozenset()

    def _misdeed(self, given: "_Arguments | None", draws: Any) -> str | None:
        if (self._own.restore() if self._modules else []) + (given.containers.restore() if given else []):
            return "sets an attribute or fills a container"
        if given and given.are_written():
            return "writes to a tensor in an object that it is given"
        return "draws from Python's or NumPy's generator" if draws and draws != host_state() else None

    def _stop(self, deed: str) -> NoReturn:
        raise LeakError(f"`{self._path}` {deed}, which it did not for the same micro-batch in a probe.", self._path)


class _Arguments:
    """Records the contents of a call's arguments. A layer may fill an object, since later passes can repeat that."""

    def __init__(self, arguments: list[Any]) -> None:
        captured = [value for argument in arguments for value in _captured_by(argument)]
        self.containers = Snapshot(_argument_cells(arguments + captured, Reach.CONTAINERS))
        found = _argument_cells(arguments, Reach.OBJECTS)
        self._cells = [(path, cell, cells.read(cell)) for path, cell in found if isinstance(cell, cells.CONTAINERS)]
        direct = {id(tensor) for _, tensor in _argument_cells(arguments, Reach.CONTAINERS)}
        self._versions = [(t, version_of(t)) for _, t in found if isinstance(t, Tensor) and id(t) not in direct]

    def are_written(self) -> bool:
        return any(version_of(tensor) != version for tensor, version in self._versions)

    def changes(self) -> list[tuple[Address, Any, Any]]:
        return [
            (path, *cells.difference(content, cells.read(cell)))
            for path, cell, content in self._cells
            if not cells.holds(cell, content)
        ]


def inner_hooks(layer: nn.Module) -> list[dict[Any, Any]]:
    """Return the submodules' forward hooks. Hooks exist to carry values out, so a closed layer must have none."""
    parts = [] if torch_internals.is_compiled(layer) else list(layer.modules())[1:]
    return [hooks for part in parts for hooks in torch_internals.forward_hooks(part)]


def _has_other_writes(tensors: list[Tensor], versions: list[int], arguments: list[Any]) -> bool:
    given = set(map(storage_of, tensors_in(arguments)))
    pairs = zip(tensors, versions, strict=True)
    return any(version_of(tensor) != version and storage_of(tensor) not in given for tensor, version in pairs)


def _is_stock(module: nn.Module) -> bool:
    functions = (value for value in (type(module).forward, *vars(module).values()) if callable(value))
    names = (type(module).__module__, *(getattr(function, "__module__", None) or "" for function in functions))
    return all(name.partition(".")[0] == "torch" for name in names)


def _captured_by(argument: Any) -> Iterator[Any]:
    """Yield the objects that a callback can fill: those in its closure, or the one that it is bound to."""
    if isinstance(argument, types.BuiltinMethodType):
        yield argument.__self__
    elif isinstance(argument, types.FunctionType):
        for cell in argument.__closure__ or ():
            with contextlib.suppress(ValueError):  # the variable is not assigned yet
                yield cell.cell_contents


def _argument_cells(arguments: list[Any], reach: Reach) -> list[tuple[Address, Any]]:
    others = (
        (index, argument)
        for index, argument in enumerate(arguments)
        if type(argument) not in ATOMS and not isinstance(argument, Tensor)
    )
    return [part for index, argument in others for part in cells.walk(argument, (index,), reach)]
