"""Run a pass: one call of the user's step that computes one chunk, the part between two cuts, for one micro-batch.

Python cannot enter a function in the middle, so every pass starts the step from its first line. Up to the chunk's first
layer, calls are answered from the tape, which records what earlier chunks did. From there they really run, and are
added to the tape. At the first layer of a later chunk, the pass leaves the step by raising an exception.
"""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from lightning_pp._compat.torch_internals import CompilerSwitch, call_without
from lightning_pp.errors import ORDER_OF_SETS, CutError, UncuttableError, UnplannedError, unswallowed
from lightning_pp.replay.batch_draws import Seeding
from lightning_pp.replay.branches import ReadWatcher
from lightning_pp.replay.crossing import Receive, refuse_gradient_across_cut
from lightning_pp.replay.intercept import Call, Handler
from lightning_pp.replay.joins import Kept, Share, keep
from lightning_pp.replay.plan import Route
from lightning_pp.replay.tape import CallKey, CallKeys, Tape, ValueKey
from lightning_pp.replay.values import Delivery, Offer, Values, numbers_in
from lightning_pp.state.guards import Filled
from lightning_pp.state.views import ModuleState
from lightning_pp.utilities import torch_functions
from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.labels import Label, Labels, agree
from lightning_pp.utilities.rng_state import RngState
from lightning_pp.utilities.trees import detached, fresh_copy, reachable_tensors, tensors_in


class Handover(NamedTuple):
    tape: Tape
    position: list[Tensor]  # the RNG state
    offers: dict[ValueKey, Offer]
    wanted: set[ValueKey]  # the arguments of the call at the cut


class _Leave(BaseException):
    """This signal unwinds the user's step at a cut. It is a BaseException so that `except Exception` misses it."""


@dataclass
class _Region:
    """A region is an autograd Function or a checkpoint. The backward treats it as a whole, so no cut may divide it."""

    key: CallKey
    inputs: Any
    entries: int
    writes: int
    position: list[Tensor]
    has_layers: bool = False


class Pass(TorchFunctionMode, Handler):
    def __init__(
        self,
        route: Route,
        chunk: int,
        tape: Tape,
        position: list[Tensor],
        deliveries: Mapping[ValueKey, Delivery],
        state: ModuleState,
        rng: RngState,
        seeding: Seeding,
    ) -> None:
        super().__init__()
        self.values = Values(chunk, tape, deliveries, state.modules)
        self.on_read: Callable[[Tensor], None] = self.values.require
        self.handover: Handover | None = None
        self.stray: str | None = None  # the first call that was given a stray tensor: see `Values.is_stray`
        self.share = Share()  # it is complete only in the last chunk, and only if the route has joins
        self._route, self._chunk, self._tape, self._position = route, chunk, tape, position
        self._state, self._rng, self._seeding = state, rng, seeding
        self._last = chunk == len(route.segments) - 1
        self._replaying = chunk > 0
        self._replayed = 0
        self._keys, values = CallKeys(), self.values
        self._labels = Labels(lambda tensor: values.key_of(tensor) or state.name_of(tensor))
        self._inside: str | None = None  # the kind of taped call that is running; calls within it are not taped
        self._region: _Region | None = None
        self._metric_arguments: list[Any] = []
        self._compiler = CompilerSwitch()

    def run(self, step: Callable[[Any], Any], micro_batch: Any) -> Any:
        """Run the step. The last chunk returns its output, and any other chunk sets `handover`."""
        self.values.add_free(reachable_tensors(micro_batch))
        self._labels.note_batch(micro_batch)
        if self._replaying:
            self._rng.move_to(self._position)
        try:
            with unswallowed(), torch.set_grad_enabled(torch.is_grad_enabled()), self._compiler.off(), self:
                output = step(micro_batch)
        except _Leave:
            return None
        except Exception as error:
            if not isinstance(error, CutError):
                self._refuse_caught_signal()
            raise
        self._refuse_caught_signal()
        self._finish(output)
        return output

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._inside or self.handover:
            return function(*args, **kwargs)
        if function in torch_functions.METADATA:
            if args and id(args[0]) in self.values.stand_ins:
                args = (self.values.stand_ins[id(args[0])][1], *args[1:])
            return function(*args, **kwargs)
        if function in torch_functions.FREEZING and isinstance(args[0], nn.Parameter):
            return function(*args, **kwargs)
        self._inside = "op"
        try:
            key = self._keys.of_op(function)
            return self._call(key, function, args, kwargs, lambda: self._op(key, function, args, kwargs))
        finally:
            self._inside = None

    def layer(self, path: str, forward: Call, args: Any, kwargs: Any) -> Any:
        if self._inside == "function":
            self._arrive(path, None, None)
            return self._within("layer", self._compiler.call_with, forward, *args, **kwargs)
        if self._inside:
            return forward(*args, **kwargs)
        key = self._keys.of_layer(path)
        self._within("layer", self._arrive, path, key, (args, kwargs))
        if path in self._route.layers.opened:
            return forward(*args, **kwargs)
        return self._within("layer", self._closed_layer, path, key, forward, args, kwargs)

    def function(self, name: str, apply: Call, args: Any, kwargs: Any) -> Any:
        if self._inside or self.handover:
            return apply(*args, **kwargs)
        key = self._keys.named(name)
        with self._undivided(key, (args, kwargs)):
            return self._within("function", self._opaque, key, "function", lambda: apply(*args, **kwargs), args, kwargs)

    def node(self, name: str) -> None:
        self._state.has_code_in_backward |= name != Receive.__name__
        if not (self._inside or self.handover):
            raise CutError(
                f"{call_site()} calls the autograd Function {name} through an alias that the pipeline cannot follow. "
                f"Write `{name}.apply(...)` there."
            )

    @contextlib.contextmanager
    def checkpoint(self, inputs: Any) -> Iterator[bool]:
        if self._inside or self.handover:
            yield True
        else:
            with self._undivided(self._keys.named("checkpoint"), inputs):
                yield not self._replaying

    def metric(self, name: str, method: Call, args: Any, kwargs: Any) -> Any:
        """The last chunk repeats each call that earlier ones made, so its metrics are complete."""
        if self._inside == "metric" or self.handover:
            return method(*args, **kwargs)
        if self._inside:
            raise UnplannedError(
                f"{call_site()} calls the metric `{name}` inside a compiled layer or a reentrant checkpoint, where "
                "the pipeline cannot follow it. Call it from the step."
            )

        def call() -> tuple[Any, Any]:
            kept = None if self._last or name.endswith(".compute") else fresh_copy(detached((args, kwargs)))
            self._metric_arguments.append(kept)  # keeps them alive at the cut, so that later chunks can get them
            return method(*args, **kwargs), kept

        def taped() -> Any:
            result, kept = self._opaque(self._keys.named(f"`{name}`"), "metric", call, args, kwargs)
            if kept is not None and self._last:
                self._read(reachable_tensors(kept))
                method(*kept[0], **kept[1])
            return result

        return self._within("metric", taped)

    def note(self, content: Any) -> Any:
        def kept() -> Any:
            self._read(reachable_tensors(content))
            return Handler.note(self, content)

        return None if self._replaying or self.handover else self._within("note", kept)

    def results(self) -> list[Callable[[], Tensor | None]]:
        return self.values.results()

    def _closed_layer(self, path: str, key: CallKey, forward: Call, args: Any, kwargs: Any) -> Any:
        joins = self._route.joins
        watcher = ReadWatcher() if joins and path in joins.reading_layers else None

        def call() -> Any:
            guard, replayed_later = self._state.guard(path), not self._last or joins is not None
            guard.reads_values = watcher is not None
            free = self.values.free() if replayed_later else []
            with watcher or contextlib.nullcontext():
                return self._compiler.call_with(guard.call, forward, args, kwargs, replayed_later, free)

        result = self._opaque(key, "layer", call, args, kwargs)
        if watcher:
            reads = self._taped((key[0], f"the reads of {key[1]}", 0), lambda: dict(watcher.reads), (), {})
            self.share.inner_reads.update({(key[0], line): values for line, values in reads.items()})
        if type(result) is not Filled:
            return result
        if self._replaying:
            result.repeat_on([*args, *kwargs.values()])
        return result.result

    def _opaque(self, key: CallKey, kind: str, call: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """Run or replay a layer, an autograd Function or a metric as one tape entry, whatever happens inside."""
        return self._call(key, kind, args, kwargs, lambda: self._taped(key, call, args, kwargs))

    def _call(self, key: CallKey, function: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        """Every call with a key comes through here, so that its share of the joins can be kept."""
        joins, share = self._route.joins, self.share
        result = self._make(key, function, args, kwargs, run)
        if joins is None:
            return result
        share.note(key, function, args, kwargs, result)
        if key in joins.joined:
            # The share holds it until the cut, so that the last chunk can receive it.
            share.kept[key] = self._join(key, function, args, kwargs, result)
        return result

    def _make(self, key: CallKey, function: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        with self._seeding.at(key[1]):
            return run()

    def _join(self, key: CallKey, function: Any, args: Any, kwargs: Any, result: Any) -> Kept:
        joins, join = self._route.joins, (key[0], f"the join of {key[1]}", key[2])
        assert joins is not None
        make = functools.partial(keep, joins, key, function, args, kwargs, result)
        labels = self._labels.of(tensors_in(result))  # a call that depends only on the batch has no entry of its own
        return self._replay(join, [], [], labels) if self._replaying else self._record(join, [], [], labels, make, [])

    def _op(self, key: CallKey, function: Any, args: Any, kwargs: Any) -> Any:
        inputs, arguments = tensors_in(*args, kwargs), [*args, *kwargs.values()]
        labels = self._labels.of_call(args, kwargs)
        if self._replaying:
            if (entry := self._upcoming()) and entry.key == key:
                if function not in torch_functions.HOOKS:
                    return self._replay(key, inputs, arguments, labels)
                self._replayed += 1
                return RemovableHandle(OrderedDict())
            if self.values.any_taped(inputs):
                self._diverge(key)
            return self._as_free(key, function, inputs, labels, function(*args, **kwargs))
        if self.values.all_free(inputs):
            return self._free_op(key, function, inputs, labels, args, kwargs)
        if function in torch_functions.DIFFERENTIATION:
            if function is not torch.autograd.grad and self._route.is_joined:
                raise UncuttableError(f"{call_site()} runs a backward of its own. Add that loss to the step's.")
            refuse_gradient_across_cut(function, args, kwargs, self.values.made_here)
        if function in torch_functions.HOOKS and self.values.made_earlier(args[0]):
            raise CutError(
                f"{call_site()} puts a hook on a tensor of an earlier chunk, where it would see only a part of the "
                "gradient. Register the hook as soon as the tensor is made, before the next layer is called."
            )
        writes = inputs[1:3] if function in torch_functions.NORMS and kwargs.get("training") else []
        if inputs and torch_functions.writes_first_argument(function):
            self._allow_writes(inputs[:1])
            # No version counter shows these writes.
            writes = inputs[:1] if function == torch_functions.SET_DATA or inputs[0].is_inference() else []
        return self._record(key, inputs, arguments, labels, lambda: function(*args, **kwargs), writes)

    def _free_op(
        self, key: CallKey, function: Any, inputs: list[Tensor], labels: list[Label], args: Any, kwargs: Any
    ) -> Any:
        """Run an op that depends only on the batch. Every pass computes it, unless it is random and so gets taped."""
        position = self._rng.position()
        result = function(*args, **kwargs)
        if kwargs.get("generator") is None and all(map(torch.equal, position, self._rng.position())):
            return self._as_free(key, function, inputs, labels, result)
        writes = torch_functions.written_by(function, inputs, kwargs)
        return self.values.record(key, inputs, [*args, *kwargs.values()], labels, lambda: result, writes)[0]

    def _as_free(self, key: CallKey, function: Any, inputs: list[Tensor], labels: list[Label], result: Any) -> Any:
        self.values.add_free(tensors_in(result))
        self._labels.derive(key[1], function, labels, result, inputs)
        return result

    def _taped(self, key: CallKey, call: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        given = tensors_in(*args, kwargs), [*args, *kwargs.values()], self._labels.of_call(args, kwargs)
        return self._replay(key, *given) if self._replaying else self._record(key, *given, call, [])

    def _record(
        self,
        key: CallKey,
        inputs: list[Tensor],
        arguments: list[Any],
        labels: list[Label],
        call: Callable[[], Any],
        writes: list[Tensor],
    ) -> Any:
        self._read(inputs)
        if self.stray is None and any(map(self.values.is_stray, inputs)):
            self.stray = key[1]
        result, written = self.values.record(key, inputs, arguments, labels, call, writes)
        self._allow_writes(written)
        return result

    def _replay(self, key: CallKey, inputs: list[Tensor], arguments: list[Any], labels: list[Label]) -> Any:
        entry = self._upcoming()
        if entry is None or entry.key != key:
            self._diverge(key)
        if entry.numbers != numbers_in(arguments):
            self._diverge((None, f"{key[1]} with {numbers_in(arguments)}", 0), f" with {entry.numbers}")
        if not agree(entry.labels, labels):
            self._diverge(key, " with other arguments")
        self._replayed += 1
        return self.values.replay(entry, inputs, arguments)

    def _upcoming(self) -> Any:
        return self._tape.entries[self._replayed] if self._replayed < len(self._tape.entries) else None

    def _within(self, kind: str, function: Call, /, *args: Any, **kwargs: Any) -> Any:
        outer, self._inside = self._inside, kind
        try:
            return call_without(self, function, args, kwargs)
        finally:
            self._inside = outer

    def _read(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self.on_read(tensor)

    def _allow_writes(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if self.values.is_from_outside(tensor):
                self._state.check_write(tensor)

    @contextlib.contextmanager
    def _undivided(self, key: CallKey, inputs: Any) -> Iterator[None]:
        self._within("layer", self._resume_if_due, key)
        if self._replaying or self._region:
            yield
            return
        position = self._within("layer", self._rng.position)
        self._region = _Region(key, inputs, len(self.values.entries), self.values.writes, position)
        try:
            yield
        finally:
            self._region = None

    def _resume_if_due(self, key: CallKey | None) -> None:
        if self._replaying and key == self._tape.resume_at and self._upcoming() is None:
            self._replaying = False
            self.values.stop_replaying()
            self._rng.move_to(self._position)

    def _arrive(self, path: str, key: CallKey | None, inputs: Any) -> None:
        """Return if this pass must run or replay the layer. Raise `_Leave` if it belongs to a later chunk."""
        if self.handover:
            raise _Leave
        self._resume_if_due(key)
        if self._replaying:
            return
        segment, segments, region = self._route.layers.segment_of[path], self._route.segments, self._region
        if path in self._route.layers.unprobed:
            raise UnplannedError(f"{call_site()} calls `{path}`, which the same micro-batch did not call in a probe.")
        earliest = max(self._chunk, self._route.layers.not_before.get(path, 0))
        if segment is None or (segment == segments[self._chunk] and earliest == self._chunk):
            if region and segment is not None:
                region.has_layers = True
            return
        if segment not in segments[earliest:]:
            raise UnplannedError(f"{call_site()} goes back to `{path}`, which the same micro-batch did not in a probe.")
        position = self._rng.position()
        if region:
            if region.has_layers or region.writes != self.values.writes:
                raise UnplannedError(
                    f"The cut before `{path}` divides {region.key[1]}, which must run in one piece. Choose "
                    "`PPAlignStrategy(cuts=[...])` outside it, or checkpoint each layer by itself."
                )
            # The next chunk runs the region from its start.
            del self.values.entries[region.entries :]
            key, inputs, position = region.key, region.inputs, region.position
        self._hand_over(segments.index(segment, earliest), key, position, tensors_in(inputs))
        raise _Leave

    def _hand_over(self, next_chunk: int, key: CallKey | None, position: list[Tensor], wanted: list[Tensor]) -> None:
        route = self._route
        offers = self.values.offers(lambda key: route.bitwise or (self._chunk, key) in route.readers)
        entries = self._tape.entries + tuple(self.values.entries)
        tape = Tape(entries, tuple(self.values.writers.items()), next_chunk, key)
        self.handover = Handover(tape, position, offers, self.values.keys_of(wanted))

    def _finish(self, output: Any) -> None:
        """The last chunk always runs to the `return`, even if it only replays, so the results end up in one place."""
        if self._replaying and (self._upcoming() or self._tape.resume_at):
            self._diverge((None, "the end of the step", 0))
        results = reachable_tensors(output)
        if self._last:
            self._read(results + self._state.changed_tensors() + reachable_tensors(self.share.kept))
            if self._route.joins is not None:
                self._read([self._state.modules[""].get_parameter(name) for name in self._route.joins.parameters])
                self.share.path.update((None, f"a gradient hook on `{name}`") for name in self._state.hooked)
                self.share.entries = {entry.key: entry for entry in (*self._tape.entries, *self.values.entries)}
        else:
            self._hand_over(len(self._route.segments) - 1, None, self._rng.position(), results)

    def _refuse_caught_signal(self) -> None:
        if self.handover:
            raise CutError(
                f"The step caught the signal that ends a chunk at {(self.handover.tape.resume_at or '??')[1]}. Write "
                "`except Exception:` in place of a bare `except:` or `except BaseException:`."
            )

    def _diverge(self, key: CallKey, detail: str = "") -> NoReturn:
        expected = entry.key if (entry := self._upcoming()) else self._tape.resume_at
        raise CutError(
            f"The step took two paths for one micro-batch: chunk {self._chunk} came to {key[1]} where an earlier chunk "
            f"came to {expected[1] if expected else 'the end of the step'}{detail}. Before its last cut, a step must "
            "not depend on the rank, the time, an unseeded generator, or an attribute that it changes further on. "
            f"Move that code after the last layer, or count with `self.global_step`. {ORDER_OF_SETS}"
        )
