"""Put a handler between the user's step and its layers, metrics, autograd Functions and checkpoints."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_pp._compat import torch_internals
from lightning_pp._compat.patching import patched
from lightning_pp._compat.sharding_internals import is_inferring_shapes
from lightning_pp.placeholders.hoisting import TermMode
from lightning_pp.replay.aliases import find_aliases, late_bound
from lightning_pp.state.survivors import Leftovers
from lightning_pp.utilities.layers import METRICS
from lightning_pp.utilities.trees import detached, fresh_copy, tensors_in

Call = Callable[..., Any]


class Handler:
    """The base handler lets every call through, which runs the step uncut."""

    enters_step = True  # whether the step's own Python runs

    def step(self, method: Call, data: Any, rest: tuple[Any, ...]) -> Any:
        """Handle the call of the user's step itself, inside the contexts that the Trainer puts around it."""
        return method(data, *rest)

    def layer(self, path: str, forward: Call, args: Any, kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    def function(self, name: str, apply: Call, args: Any, kwargs: Any) -> Any:
        """Handle an `autograd.Function`, or any other call that must run once and in one piece."""
        return apply(*args, **kwargs)

    def node(self, name: str) -> None:
        """An `autograd.Function` has begun, whether or not it came by way of `function`."""

    def metric(self, name: str, method: Call, args: Any, kwargs: Any) -> Any:
        return method(*args, **kwargs)

    def checkpoint(self, inputs: Any) -> AbstractContextManager[bool]:
        return contextlib.nullcontext(True)

    def note(self, content: Any) -> Any:
        """Return what to keep of something that the step reports, or None if another pass keeps it."""
        return fresh_copy(detached(content))

    def results(self) -> Iterable[Callable[[], Tensor | None]]:
        """Return weak references to the tensors that the step has made so far."""
        return ()


_TRANSPARENT = Handler()


class Layers(dict[str, nn.Module]):
    """These are the layers to intercept, by path. With a `term_mode`, each run of a step has one made for it."""

    def __init__(
        self, layers: Mapping[str, nn.Module], opened: Collection[str], term_mode: Callable[[], TermMode] | None
    ) -> None:
        super().__init__(layers)
        self.opened, self.term_mode = opened, term_mode


class _WithTerms(Handler):
    """This handler comes before another one, which sees the step as if it had been written with its terms moved up."""

    def __init__(self, inner: Handler, layers: Layers, parameters: Mapping[str, Any], mode: TermMode) -> None:
        self._inner, self._opened, self._parameters, self._mode = inner, layers.opened, parameters, mode
        self._is_running = False  # a handler may repeat a step's calls without the step
        self._returned: list[str] = []  # the layers of a checkpoint, whose terms must wait for its end

    def step(self, method: Call, data: Any, rest: tuple[Any, ...]) -> Any:
        def rewritten(*args: Any) -> Any:
            with patched([(self, "_is_running", True)]), self._mode:
                return method(*args)

        return self._inner.step(rewritten, data, rest)

    def layer(self, path: str, forward: Call, args: Any, kwargs: Any) -> Any:
        call = self._inner.layer
        result = (
            call(path, forward, args, kwargs)
            if path in self._opened
            else self._aside(call, path, forward, args, kwargs)
        )
        if self._is_running:
            self._returned.append(path)
            self._catch_up()
        return result

    def function(self, name: str, apply: Call, args: Any, kwargs: Any) -> Any:
        return self._aside(self._inner.function, name, apply, args, kwargs)

    def node(self, name: str) -> None:
        self._inner.node(name)

    def metric(self, name: str, method: Call, args: Any, kwargs: Any) -> Any:
        return self._aside(self._inner.metric, name, method, args, kwargs)

    @contextlib.contextmanager
    def checkpoint(self, inputs: Any) -> Iterator[bool]:
        self._mode.pauses += 1
        try:
            with self._inner.checkpoint(inputs) as prepares:
                yield prepares
        finally:
            self._mode.pauses -= 1
        self._catch_up()

    def note(self, content: Any) -> Any:
        return self._aside(self._inner.note, content)

    def _aside(self, call: Call, *args: Any) -> Any:
        """Make a call whose inside is no glue. A later pass skips the layers that it calls, so those do not count."""
        mode, count = self._mode, len(self._returned)
        mode.take(tensors_in(*args))
        mode.pauses += 1
        try:
            return torch_internals.call_without(mode, call, args, {})
        finally:
            mode.pauses -= 1
            del self._returned[count:]

    def _catch_up(self) -> None:
        if self._returned and not self._mode.pauses:
            parameters = [entry for path in self._returned for entry in self._parameters[path]]
            self._returned = []
            torch_internals.call_without(self._mode, self._mode.after_layer, (parameters,), {})


class Interceptor:
    """The interceptor patches the module only during a batch, so between batches it copies and pickles as usual."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.metrics = {path: module for path, module in root.named_modules() if isinstance(module, METRICS)}
        self.handler = _TRANSPARENT
        self.leftovers = Leftovers()
        self._notes: list[Any] | None = None
        self._aliases = find_aliases(root)
        self._wrap: Callable[[Handler], Handler] = lambda handler: handler

    def look_for_aliases(self) -> None:
        """Search for aliases again. Keep the known places too, since one that has held an alias may do so again."""
        places = {(id(owner), name): (owner, name) for owner, name in (*self._aliases, *find_aliases(self.root))}
        self._aliases = list(places.values())

    @contextlib.contextmanager
    def installed(
        self, layers: Mapping[str, nn.Module], tap: Callable[[str, Any], None] | None = None
    ) -> Iterator[None]:
        """Send calls to `self.handler` within this context. `tap` gets the result of each layer that really runs."""
        replacements: list[tuple[Any, str, Any]] = [(self, "_wrap", self._wrapper_for(layers))]
        for path, module in layers.items():
            # Patch `forward`, not `__call__`, so that hooks stay outside the layer and every pass runs them.
            name = torch_internals.entry_point(module)
            forward = getattr(module, name)
            real = forward if tap is None else functools.partial(_tapped, tap, path, forward)
            replacements.append((module, name, self._redirect("layer", path, real, forward)))
        for path, module in self.metrics.items():
            for name in ("forward", "update", "compute", "reset"):
                method = getattr(module, name)
                replacements.append((module, name, self._redirect("metric", f"{path}.{name}", method, method)))
        with (
            patched(replacements),
            late_bound(self._aliases),
            torch_internals.intercept_functions(
                lambda *call: self.handler.function(*call), lambda name: self.handler.node(name)
            ),
            torch_internals.intercept_checkpoints(lambda inputs: self.handler.checkpoint(inputs)),
        ):
            yield

    @contextlib.contextmanager
    def handled_by(self, handler: Handler, notes: list[Any]) -> Iterator[None]:
        self.handler, self._notes = self._wrap(handler), notes
        try:
            yield
        except Exception:
            self.leftovers.note(handler.results())
            raise
        finally:
            self.handler, self._notes = _TRANSPARENT, None

    @property
    def in_step(self) -> bool:
        return self._notes is not None

    def note(self, content: Any) -> None:
        """Keep something that the step reports, once, however often replay or recomputation runs that line."""
        if self._notes is not None and (kept := self.handler.note(content)) is not None:
            self._notes.append(kept)

    def _wrapper_for(self, layers: Mapping[str, nn.Module]) -> Callable[[Handler], Handler]:
        if not isinstance(layers, Layers) or (term_mode := layers.term_mode) is None:
            return lambda handler: handler
        names = {id(parameter): name for name, parameter in self.root.named_parameters()}
        parameters = {
            path: [(names[id(p)], p) for p in layer.parameters(recurse=path not in layers.opened) if id(p) in names]
            for path, layer in layers.items()
        }
        return lambda handler: _WithTerms(handler, layers, parameters, term_mode())

    def _redirect(self, event: str, name: str, real: Call, original: Call) -> Call:
        def redirected(*args: Any, **kwargs: Any) -> Any:
            return getattr(self.handler, event)(name, real, args, kwargs)

        redirected.__wrapped__ = original  # type: ignore[attr-defined]  # some models inspect the signature
        return redirected


class OpWatcher(torch_internals.TorchDispatchMode):
    """This mode hands each operator to `run(op, inputs, args, kwargs)`, even inside layers."""

    supports_higher_order_operators = True

    def __init__(self, run: Callable[[Any, list[Tensor], Any, Any], Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # it dispatches its local tensors' operators, which come back here
        return op(*args, **kwargs) if is_inferring_shapes() else self._run(op, tensors_in(*args, kwargs), args, kwargs)


def _tapped(tap: Callable[[str, Any], None], path: str, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
    result = forward(*args, **kwargs)
    tap(path, result)
    return result
