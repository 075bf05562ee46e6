"""Delegate a layer's repeated calls to its own stage, which runs them at full speed and sends the outcome to the rest.

Following each operator in Python doubles the time that `generate` takes for a token. So once a layer is being called
again and again without gradients, one call is watched. If that call needs nothing but its arguments and its own stage,
and leaves tensors only in its result, its arguments and the layer, later calls like it are *delegated*. The other
stages then skip the layer's code, and get placeholders for its result and for what it has added to a cache.
"""

import contextlib
import functools
import operator
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pp._compat import torch_internals
from lightning_pp._compat.patching import patched
from lightning_pp.errors import PipelineError
from lightning_pp.lockstep import results
from lightning_pp.lockstep.layer_call import ATOMS, LayerCall
from lightning_pp.lockstep.link import Link
from lightning_pp.lockstep.named_state import global_state
from lightning_pp.lockstep.operators import Operators
from lightning_pp.lockstep.places import Places, place_of
from lightning_pp.lockstep.traits import KNOWN, Kind, learn
from lightning_pp.lockstep.watch import Watch
from lightning_pp.replay.intercept import OpWatcher
from lightning_pp.utilities.layers import find_layers, is_sealed
from lightning_pp.utilities.memory import is_dense
from lightning_pp.utilities.pickling import UNPICKLABLE
from lightning_pp.utilities.rng_state import host_state
from lightning_pp.utilities.trees import tensors_in

_FOLLOWED_CALLS = 2  # calls of each layer, per lockstep session, before one is watched


class Delegation:
    def __init__(self, root: nn.Module, link: Link, places: Places, operators: Operators) -> None:
        self._root, self._link, self._places, self._operators = root, link, places, operators
        self._verdicts: dict[Hashable, bool] = {}  # by layer and kind of call
        self._watched_layers: set[str] = set()
        self._calls: Counter[int] = Counter()
        self._layers: dict[int, tuple[int | None, list[Any], Watch]] = {}  # each layer's stage, inner hooks and watch
        self._arguments: dict[int, Watch] = {}
        self._is_in_layer = False

    @contextlib.contextmanager
    def installed(self, opened: frozenset[str]) -> Iterator[None]:
        """Intercept the layers' `forward`. The patch is on their classes, so a copy of a layer does not keep it."""
        found = find_layers(self._root, opened).items()
        layers = {
            id(m): (path, m) for path, m in found if path not in opened and not is_sealed(m) and any(m.children())
        }
        thread = threading.get_ident()

        def intercepting(forward: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(forward)
            def intercepted(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                run = functools.partial(forward, module, *args, **kwargs)
                if torch.is_grad_enabled() or self._is_in_layer or id(module) not in layers:
                    return run()
                if threading.get_ident() != thread or not torch_internals.is_innermost(self._operators):
                    return run()
                self._is_in_layer = True
                try:
                    return self._call(*layers[id(module)], run, args, kwargs)
                finally:
                    self._is_in_layer = False

            return intercepted

        kinds = {type(layer) for _, layer in layers.values()}
        try:
            with patched([(kind, "forward", intercepting(kind.forward)) for kind in kinds]):
                yield
        finally:
            self._calls, self._layers, self._arguments = Counter(), {}, {}

    def keep_only(self, arguments: Iterable[Any]) -> None:
        """Stop watching all other arguments. Call this before each model call, so that unused caches can be freed."""
        for unused in self._arguments.keys() - set(map(id, arguments)):
            del self._arguments[unused]

    def _call(self, path: str, layer: nn.Module, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        self._calls[id(layer)] += 1
        if self._calls[id(layer)] <= _FOLLOWED_CALLS and path not in self._watched_layers:
            return run()
        with torch_internals.without_dispatch_mode(self._operators):
            given = (*args, *kwargs.values())
            arguments = [part for each in given for part in (each if type(each) is tuple else [each])]
            call = self._prepare(layer, run, arguments)
            key: Any = None
            verdict: bool | None = False
            if call is not None:
                kinds = (each if type(each) is bool else type(each) for each in arguments)
                key = path, call.stage, layer.training, len(args), *kwargs, *kinds
                verdict = self._verdicts.get(key)
            is_due = verdict is None and self._calls[id(layer)] > _FOLLOWED_CALLS
            if call is not None and (verdict or is_due):
                self._watched_layers.add(path)
                temporaries = self._places.supply(call.direct, frozenset([call.stage]))
                try:
                    self._operators.turn_to(call.stage, arguments)
                    return self._delegated(path, call) if verdict else self._watched(key, layer, call)
                finally:
                    self._places.give_back(temporaries)
        return run()

    def _prepare(self, layer: nn.Module, run: Callable[[], Any], arguments: list[Any]) -> LayerCall | None:
        if id(layer) not in self._layers:
            homes = {place.stages for place in map(place_of, layer.parameters()) if place}
            home = min(frozenset.intersection(*homes), default=None) if homes else None
            self._layers[id(layer)] = home, torch_internals.inner_forward_hooks(layer), Watch(layer)
        home, hooks, *watches = self._layers[id(layer)]
        if home is None or any(hooks):
            return None
        for argument in (each for each in arguments if not isinstance(each, (Tensor, *ATOMS))):
            if id(argument) not in self._arguments:
                self._arguments[id(argument)] = Watch(argument)
            watches.append(self._arguments[id(argument)])
        for watch in watches:
            watch.catch_up()
        return LayerCall(home, run, arguments, watches) if all(watch.is_complete for watch in watches) else None

    def _watched(self, key: Hashable, layer: nn.Module, call: LayerCall) -> Any:
        """Run the call operator by operator, and find out whether similar calls can be delegated."""
        fresh: weakref.WeakSet[Any] = weakref.WeakSet()
        is_local, alone, generators = True, frozenset([call.stage]), host_state()

        def watch(op: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
            nonlocal is_local
            traits, old = KNOWN.get(id(op)) or learn(op), [t for t in inputs if _storage(t) not in fresh]
            written = tensors_in(torch_internals.written_arguments(op, args, kwargs))
            written += torch_internals.statistics_written(op, args)
            is_local &= traits.kind is not Kind.EVERYWHERE and all(map(is_dense, inputs))
            is_local &= not traits.is_random or torch_internals.has_no_dropout(op, args, kwargs)
            is_local &= all(call.stage in place.stages for place in map(place_of, old) if place)
            is_local &= all(
                _storage(t) in fresh or ((p := place_of(t)) is not None and p.stages == alone) for t in written
            )
            result = op(*args, **kwargs)
            taken = set(map(_storage, inputs)) if traits.kind is not Kind.FROM_HOST else ()
            fresh.update(_storage(t) for t in tensors_in(result) if is_dense(t) and _storage(t) not in taken)
            return result

        before = global_state(layer)
        with self._operators, OpWatcher(watch):
            result = call.run()
        after = global_state(layer)
        is_local &= len(before) == len(after) and all(map(operator.is_, before, after))
        changes, storages = [watch.changes() for watch in call.watches], list[Any]()
        try:
            call.describe((result, changes), storages)
        except UNPICKLABLE:
            is_local = False
        is_local &= set(storages) == set(fresh) and generators == host_state()
        self._verdicts[key] = all(self._link.exchange("a layer's verdict", is_local))
        return result

    def _delegated(self, path: str, call: LayerCall) -> Any:
        is_own, storages, news, error = call.stage == self._link.stage, list[Any](), None, None
        if is_own:
            try:
                with self._places.left_alone():
                    result = call.run()
            except Exception as caught:
                result, error = results.portable(caught), caught
            outcome = result, error is not None, [watch.changes() for watch in call.watches]
            news = call.describe(outcome, storages)
            if any("place" in vars(storage) for storage in storages):
                raise PipelineError(
                    f"`{path}` has begun to give out a tensor that is neither new, nor its own, nor an argument, so "
                    "the other stages cannot follow. Pass that tensor to the layer as an argument."
                )
        news = self._link.tell(path, news, call.stage)
        result, has_failed, changes = outcome if is_own else call.stand_in(news[0], news[1], storages)
        for storage in storages:
            self._places.note(storage, frozenset([call.stage]))
        for watch, own in zip(call.watches, changes, strict=True):
            watch.accept(own, writes=not is_own)
        if has_failed:
            raise error or result
        return result


def _storage(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if is_dense(tensor) else type(tensor)
