"""Record a pass as a script. The pass itself runs as any other, also after it has turned out to be unrecordable."""

import contextlib
import contextvars
import dataclasses
import functools
import logging
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lightning_pp._compat.ambient import checkpoint_options, set_gradient_mode
from lightning_pp._compat.torch_internals import function_behind
from lightning_pp.replay.fast.checkpoints import Checkpoint
from lightning_pp.replay.fast.conditions import Conditions
from lightning_pp.replay.fast.draft import Draft, UnrecordableError, pickled, refuse_object
from lightning_pp.replay.fast.layer_calls import Carriers, LayerCall, containers_in
from lightning_pp.replay.fast.script import Build, Ending, Line, Script, Slots
from lightning_pp.replay.intercept import Call
from lightning_pp.replay.joins import Kept, keep
from lightning_pp.replay.passes import Handover, Pass
from lightning_pp.replay.plan import Route
from lightning_pp.replay.tape import CallKey, Tape, ValueKey, split_result
from lightning_pp.replay.values import Delivery, Offer
from lightning_pp.state.guards import Filled
from lightning_pp.state.views import ModuleState
from lightning_pp.utilities import torch_functions
from lightning_pp.utilities.trees import tensors_in

log = logging.getLogger("lightning.pytorch.lightning_pp")

_NEVER = torch_functions.HOOKS | torch_functions.DIFFERENTIATION
_ANSWERS = (type(None), bool, torch.dtype, torch.device)  # results that micro-batches are likely to agree on
_NUMBERS = (int, float, list)


class Recorder(Pass):
    def __init__(
        self,
        route: Route,
        chunk: int,
        tape: Tape,
        position: Any,
        deliveries: Mapping[ValueKey, Delivery],
        state: ModuleState,
        *rest: Any,
    ) -> None:
        draft = self._draft = Draft(state.lasting)
        noted = {k: d._replace(unpack=functools.partial(draft.receive, k, d.unpack)) for k, d in deliveries.items()}
        super().__init__(route, chunk, tape, position, noted, state, *rest)
        self.obstacle: str | None = None  # why there will be no script
        self._carriers = Carriers(draft)
        self._path: list[CallKey] = []
        self._joined: dict[CallKey, int] = {}  # the slots of this chunk's own joins
        self._rest: tuple[Any, ...] | None = None
        self._callee: Call | None = None  # of the layer, autograd Function or metric that is being called
        self._is_joined = route.is_joined
        self._has_effects = False

    def script(self, output: Any, is_sent: Callable[[ValueKey, Handover], bool]) -> Script | None:
        """Call this after `run`, with its result."""
        if self._rest is None:
            return None
        sent = [key for key in self.handover.offers if is_sent(key, self.handover)] if self.handover else []
        ending, draft = self._attempt(self._ending, output, sent), self._draft
        if self.obstacle:
            log.debug("Chunk %d cannot take the fast path: %s.", self._chunk, self.obstacle)
            return None
        path, lines = (self._chunk, hash(tuple(self._path))), draft.lines(self._is_optional)
        slots, watch = (draft.constants, self._inputs, draft.received), self._conditions.side_inputs
        return Script(path, self._rest, *slots, lines, sent, ending, watch, self._has_effects)

    def step(self, method: Call, data: Any, rest: tuple[Any, ...]) -> Any:
        self._within("layer", self._attempt, self._begin, data, rest)
        return method(data, *rest)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in torch_functions.FREEZING and isinstance(args[0], nn.Parameter):
            self.obstacle = "the step freezes a weight"
        return super().__torch_function__(function, types, args, kwargs)

    def layer(self, path: str, forward: Call, args: Any, kwargs: Any) -> Any:
        if self._inside == "function":
            self.obstacle = "an autograd Function calls a layer"
        self._callee = self._callee if self._inside else forward
        return super().layer(path, forward, args, kwargs)

    def function(self, name: str, apply: Call, args: Any, kwargs: Any) -> Any:
        self._callee = self._callee if self._inside else apply
        return super().function(name, apply, args, kwargs)

    @contextlib.contextmanager
    def checkpoint(self, inputs: Any) -> Iterator[bool]:
        with super().checkpoint(inputs) as is_real:
            is_own = is_real and not (self._inside or self.handover) and self._rest is not None
            begun = self._within("layer", self._attempt, self._begin_checkpoint, inputs) if is_own else None
            if begun is None:
                yield is_real
                return
            try:
                with self._conditions.in_checkpoint():
                    yield is_real
                begun.is_complete = True
            except Exception:
                self.obstacle = "a checkpointed function raises"
                raise
            finally:
                self._draft.checkpoint = None

    def metric(self, name: str, method: Call, args: Any, kwargs: Any) -> Any:
        if not self._last or self._replaying or self._draft.checkpoint:
            self.obstacle = "a metric is called before the last chunk, or in a checkpoint"
        self._callee, self._has_effects = self._callee if self._inside else method, True
        return super().metric(name, method, args, kwargs)

    def note(self, content: Any) -> Any:
        if self._inside or not (self._is_joined or self._replaying or self.handover):
            self.obstacle = "the chunk logs a value"
        return super().note(content)

    def _is_optional(self, line: Line) -> bool:
        # Only a split check tells that no layer reads values, and so that all fill a carrier alike.
        return self._is_joined and self._carriers.is_superseded(line)

    def _attempt(self, function: Call, *args: Any) -> Any:
        if self.obstacle is None:
            try:
                return function(*args)
            except (
                Exception
            ) as error:  # looking into the user's objects can raise anything, and replay needs none of it
                self.obstacle = str(error) or repr(error)
        return None

    def _begin(self, data: Any, rest: tuple[Any, ...]) -> None:
        self._rest, self._context, tensors = rest, contextvars.copy_context(), pickled(data)[1]
        self._conditions = Conditions(self._state, self._rng)
        self._inputs = list(map(self._draft.new, tensors))

    def _begin_checkpoint(self, inputs: Any) -> Checkpoint | None:
        draft, (preserves_rng, has_context) = self._draft, checkpoint_options(inputs)
        if has_context or draft.checkpoint:
            raise UnrecordableError("a checkpoint is nested, or has a `context_fn`")
        if torch.is_grad_enabled():
            arguments = list(map(draft.slot_of, tensors_in(inputs[0])))
            draft.checkpoint = Checkpoint(arguments, preserves_rng, self._conditions.setting(None))
        return draft.checkpoint

    def _resume_if_due(self, key: CallKey | None) -> None:
        was_replaying = self._replaying
        super()._resume_if_due(key)
        if was_replaying and not self._replaying and self._rest is not None and not self.obstacle:
            self._conditions.note_position()

    def _make(self, key: CallKey, function: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        is_idle = self.obstacle or self._rest is None or function is set_gradient_mode
        if is_idle or self._conditions.is_preparing_checkpoint():
            return super()._make(key, function, args, kwargs, run)
        replayed, is_own = self._replayed, not self._replaying
        is_free = not isinstance(function, str) and self.values.all_free(tensors_in(*args, kwargs))
        line = self._attempt(self._line, key, function, args, kwargs) if is_own else None
        try:
            result = super()._make(key, function, args, kwargs, run)
        except Exception:
            self.obstacle = "a call raises"
            raise
        if self._replayed == replayed:
            line = line if is_own else self._attempt(self._line, key, function, args, kwargs)
            self._attempt(self._complete, line, key, function, args, kwargs, result, is_free)
        elif any((key, -1 - index) in self.values.writers for index in self._tape.entries[replayed].adopted):
            self.obstacle = "an earlier chunk writes to the batch or to the module"
        return result

    def _line(self, key: CallKey, function: Any, args: Any, kwargs: Any) -> Line:
        """Begin the line of a call that is about to be made."""
        conditions, template, joins = self._conditions, self._draft.template, self._route.joins
        if function in _NEVER:
            raise UnrecordableError("the step differentiates, or puts a hook on a tensor")
        if not self._replaying:
            conditions.require_position()
        setting, callee = conditions.setting(self._seeding.next_seed(key[1])), function
        of_object: Callable[[Any], Build] = refuse_object
        if function in ("layer", "function"):
            conditions.require_same_module()
        if isinstance(function, str):
            callee = self._callee
        # A Function's backward may look into a container, or at its class, after the step has changed it.
        is_unknown = function == "function" and function_behind(callee) not in self._state.side_inputs.functions
        if is_unknown or (function == "function" and containers_in((*args, *kwargs.values()))):
            raise UnrecordableError(f"{key[1]} is given a container, or is no Function that was defined beforehand")
        if function == "layer":
            path, of_object = key[0][0], self._carriers.template
            if joins and path in joins.reading_layers:
                raise UnrecordableError(f"`{path}` reads values from tensors")
            is_watched = not self._is_joined or bool(containers_in((*args, *kwargs.values())))
            callee = LayerCall(functools.partial(self._state.guard, path), callee, is_watched, args, kwargs)
        builds = template(tuple(args), of_object), template(dict(kwargs), of_object) if kwargs else None
        return Line(callee, *builds, setting, is_costly=function == "layer")

    def _complete(
        self, line: Line, key: CallKey, function: Any, args: Any, kwargs: Any, result: Any, is_free: bool
    ) -> None:
        if function == "layer":
            assert isinstance(line.function, LayerCall)
            line.function.end_recording(args, kwargs, self._context)
            result = result.result if type(result) is Filled else result
        elif function == "metric":
            result = result[0]
        line.skeleton, found = split_result(result, [*args, *kwargs.values()])
        is_number_of_batch = is_free and function in torch_functions.READS and type(result) in _NUMBERS
        if not (found or isinstance(function, str) or type(result) in _ANSWERS or is_number_of_batch):
            raise UnrecordableError(f"the step reads {key[1]}")
        line.parts = self._draft.parts(found)
        self._draft.add(line)
        self._path.append(key)
        self._carriers.after_call()
        self._conditions.note_position()

    def _join(self, key: CallKey, function: Any, args: Any, kwargs: Any, result: Any) -> Kept:
        kept = super()._join(key, function, args, kwargs, result)
        if not self._replaying and self._rest is not None:
            self._attempt(self._add_join, key, function, (args, kwargs, result), kept)
        return kept

    def _add_join(self, key: CallKey, function: Any, call: tuple[Any, ...], kept: Kept) -> None:
        draft = self._draft
        make = functools.partial(keep, self._route.joins, key, function)  # type: ignore[arg-type]
        line = Line(make, draft.template(call, draft.copy_of), None, self._conditions.setting(None))
        if self._last:
            line.target = self._joined[key] = draft.new()
        else:  # it goes on the tape
            line.skeleton, found = split_result(kept, [])
            line.parts = draft.parts(found)
        self._draft.add(line)

    def _ending(self, output: Any, sent: list[ValueKey]) -> Callable[[Slots], Ending]:
        draft, handover, share, rng = self._draft, self.handover, self.share, self._rng
        self._conditions.require_no_host_draws()
        if not self._replaying:
            self._conditions.require_position()
        if handover is None:
            own, build = self._joined, draft.template(output, draft.copy_of)
            kept = {
                key: operator.itemgetter(own[key]) if key in own else draft.copy_of(k) for key, k in share.kept.items()
            }
            draft.read.update(own.values())
            rest = dataclasses.replace(share, kept={})
            return lambda slots: (
                None,
                build(slots),
                dataclasses.replace(rest, kept={key: each(slots) for key, each in kept.items()}),
            )
        if not self._state.is_as_at_start():
            raise UnrecordableError("the step changes an attribute")
        chosen = {key: handover.offers[key] for key in sent}
        offers = {key: (draft.template(offer.tensor, refuse_object), offer.as_of) for key, offer in chosen.items()}
        bare = handover._replace(offers={})
        return lambda slots: (
            bare._replace(
                position=rng.position(),
                offers={key: Offer(each(slots), as_of) for key, (each, as_of) in offers.items()},
            ),
            None,
            None,
        )
