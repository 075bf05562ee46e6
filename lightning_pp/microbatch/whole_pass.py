"""Run the user's step once on the whole batch, without repeating the work that its micro-batches have done.

Layers, and other calls that treat each sample by itself, are skipped, and return placeholders of the whole batch's
shape. Where later code needs such a result, the call returns the micro-batches' results joined together. All other
calls, the *tail*, run for real. So the step's own Python computes the loss, the logs and the side effects, from the
lengths, counts and branches of the whole batch.
"""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_pp._compat.torch_internals import CompilerSwitch, call_without, tree_map_only
from lightning_pp.microbatch.ancestry import Ancestry
from lightning_pp.microbatch.assembly import Assembly
from lightning_pp.microbatch.doubts import FEEDS, Doubt
from lightning_pp.placeholders.tensors import PlaceholderTensor, Spec, local_device
from lightning_pp.replay.batch_draws import Seeding
from lightning_pp.replay.intercept import Call, Handler
from lightning_pp.replay.joins import Share
from lightning_pp.replay.plan import Route
from lightning_pp.replay.tape import CallKey, CallKeys, ValueKey
from lightning_pp.state.guards import Filled
from lightning_pp.utilities import torch_functions
from lightning_pp.utilities.trees import reachable_tensors, tensors_in


class WholePass(TorchFunctionMode, Handler):
    def __init__(
        self,
        route: Route,
        assembly: Assembly,
        modules: Mapping[str, nn.Module],
        seeding: Seeding,
        on_call: Callable[[CallKey], None] = lambda key: None,
        ancestry: Ancestry | None = None,
    ) -> None:
        super().__init__()
        assert route.joins is not None
        self.share = Share()
        self.path_before_tail: set[tuple[Any, str]] = set()
        self.feeds: set[Hashable] = set()  # where a value that mixes samples went into a per-sample call
        self.outside: dict[int, Tensor] = {}  # by id: tensors other than joins that need a gradient from the tail
        self.ancestry = ancestry
        self._joins, self._opened, self._assembly = route.joins, route.layers.opened, assembly
        self._modules, self._seeding, self._on_call = modules, seeding, on_call
        self._keys = CallKeys()
        self._inside = False
        self._path: list[tuple[Any, str]] = []  # the call sites since the last skipped call
        self._values: dict[ValueKey, Tensor] = {}
        self._mixers = WeakTensorKeyDictionary()  # each result -> the site at which it came to mix samples, or None
        self._doubt: Doubt | None = None

    def run(self, step: Callable[[Any], Any], batch: Any, changed_tensors: Callable[[], list[Tensor]]) -> Any:
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled()), CompilerSwitch().off(), self:
                output = step(batch)
        finally:
            if self._doubt is not None:  # the step may have caught it
                raise self._doubt
        self._require(reachable_tensors(output) + changed_tensors())
        return output

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        freezes = function in torch_functions.FREEZING and isinstance(args[0], nn.Parameter)
        if self._inside or function in torch_functions.METADATA or freezes:
            return function(*args, **kwargs)
        return self._within(self._call, self._keys.of_op(function), function, function, args, kwargs)

    def layer(self, path: str, forward: Call, args: Any, kwargs: Any) -> Any:
        if self._inside:
            return forward(*args, **kwargs)
        key = self._keys.of_layer(path)
        if path in self._opened:
            return forward(*args, **kwargs)
        if key not in self._joins.skipped and key not in self._joins.repeated:
            self._raise(Doubt(f"the whole batch calls `{path}`, which no check has seen"))
        result = self._within(self._call, key, "layer", forward, args, kwargs)
        if type(result) is not Filled:
            return result
        result.repeat_on([*args, *kwargs.values()])
        return result.result

    def function(self, name: str, apply: Call, args: Any, kwargs: Any) -> Any:
        if self._inside:
            return apply(*args, **kwargs)
        return self._within(self._call, self._keys.named(name), "function", apply, args, kwargs)

    @contextlib.contextmanager
    def checkpoint(self, inputs: Any) -> Iterator[bool]:
        yield self._inside

    def metric(self, name: str, method: Call, args: Any, kwargs: Any) -> Any:
        if self._inside:
            return method(*args, **kwargs)
        key = self._keys.named(f"`{name}`")
        result = self._within(self._call, key, "metric", method, args, kwargs)
        return result[0] if key in self._joins.skipped else result  # the tape has the call's arguments too

    def note(self, content: Any) -> Any:
        self._within(lambda: self._require(reachable_tensors(content)))
        return self._within(Handler.note, self, content)

    def results(self) -> list[Callable[[], Tensor | None]]:
        return list(map(weakref.ref, self._mixers))

    def _within(self, function: Call, /, *args: Any) -> Any:
        outer, self._inside = self._inside, True
        try:
            return call_without(self, function, args, {})
        finally:
            self._inside = outer

    def _call(self, key: CallKey, function: Any, run: Call, args: Any, kwargs: Any) -> Any:
        """`function` is the torch function, or a word for another kind of call."""
        joins, site = self._joins, key[1]
        self._on_call(key)
        inputs = data_inputs(function, args, kwargs)
        mixers = {mixer for tensor in inputs if (mixer := self._mixers.get(tensor))}
        with self._seeding.at(site):
            if key in joins.skipped:
                result = self._skip(key, function, args, kwargs)
            else:
                result = self._repeat(key, function, run, inputs, args, kwargs)
        self.share.note(key, function, args, kwargs, result)
        if self.ancestry:
            self.ancestry.note(key, function, args, kwargs, result, key in self._assembly.totals)
        if key in joins.mixing:  # its arguments may differ from the micro-batches'
            del self.share.numbers[key]
        self._path += [key[:2]] * bool(tensors_in(*args, kwargs))
        if key in joins.skipped:
            self.path_before_tail.update(self._path)
            self._path = []
        is_total = any(layout.kind == "total" for layout in joins.skipped.get(key, {}).values())
        mixer = site if key in joins.mixing or is_total else min(mixers, default=None)
        if key not in joins.mixing and (key in joins.skipped or key in joins.repeated):
            self.feeds.update((FEEDS, source, site) for source in mixers)
            mixer = site if is_total else None
        is_op = not isinstance(function, str)
        written = torch_functions.written_by(function, inputs, kwargs) if is_op else []
        for tensor in tensors_in(result) if is_op else reachable_tensors(result):
            if not any(tensor is given for given in inputs):
                self._mixers[tensor] = mixer
        for tensor in written if mixer else ():
            self._mixers[tensor] = mixer
        return result

    def _repeat(self, key: CallKey, function: Any, run: Call, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        self._require(inputs)
        self.outside.update(
            {id(tensor): tensor for tensor in inputs if tensor.requires_grad and tensor not in self._mixers}
        )
        if function in torch_functions.TEMPLATES:
            args, kwargs = tree_map_only(PlaceholderTensor, _lookalike, (args, kwargs))
        result = run(*args, **kwargs)
        return self._assembly.count(key, function, args, kwargs, result) if key in self._joins.counts else result

    def _skip(self, key: CallKey, function: Any, args: Any, kwargs: Any) -> Any:
        if function in torch_functions.HOOKS:
            return RemovableHandle(OrderedDict())
        try:
            entry, made = self._assembly.results(key, function, args, kwargs)
        except Doubt as doubt:
            self._raise(doubt)
        if entry is None:
            return made
        self._values.update({(key, position): tensor for position, tensor in made.items()})
        inputs, arguments = tensors_in(*args, kwargs), [*args, *kwargs.values()]
        return entry.result(made, inputs=inputs, arguments=arguments, values=self._values, modules=self._modules)

    def _require(self, tensors: list[Tensor]) -> None:
        if wanted := {tensor.origin for tensor in tensors if isinstance(tensor, PlaceholderTensor)}:
            self._raise(Doubt(f"the whole batch needs the result of {min(key[1] for key, _ in wanted)}", wanted=wanted))

    def _raise(self, doubt: Doubt) -> Any:
        self._doubt = self._doubt or doubt
        raise doubt


def data_inputs(function: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Return the tensors whose values a call may read."""
    if isinstance(function, str):
        return reachable_tensors([args, kwargs])
    template = torch_functions.TEMPLATES.get(function)
    return tensors_in(*(arg for at, arg in enumerate(args) if at != template), kwargs)


def _lookalike(placeholder: PlaceholderTensor) -> Tensor:
    spec = Spec.of(placeholder)
    return torch.empty((), dtype=spec.dtype, device=local_device(spec.device)).expand(spec.shape)
