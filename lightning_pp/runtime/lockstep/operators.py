"""Run each operator on the stage that has its inputs, and give the other stages placeholders for its result."""

import functools
import pickle
from collections import defaultdict
from collections.abc import Hashable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_pp import torch_private
from lightning_pp.errors import PipelineError
from lightning_pp.partition.sites import call_site
from lightning_pp.partition.streams import Streams
from lightning_pp.partition.trees import tensors_in
from lightning_pp.runtime.lockstep import results
from lightning_pp.runtime.lockstep.link import Link
from lightning_pp.runtime.lockstep.places import Place, Places, Stages, place_of

_aten = torch.ops.aten
_MOST_DESCRIPTIONS = 20_000
_PINNED_COST = 1000  # moving a weight's byte counts as moving this many of an activation
_SMALLEST_CACHE = 2**14  # elements


class _Kind(Enum):
    VIEW = auto()  # needs no values
    EVERYWHERE = auto()
    LISTS = auto()  # treats the tensors of its lists one by one
    ALLOCATION = auto()
    PLAIN = auto()


class _Traits(NamedTuple):
    kind: _Kind
    is_composite: bool = False
    is_mutable: bool = False
    is_random: bool = False
    is_regular: bool = False  # whether the shapes of its inputs settle those of its result


@functools.cache
def _traits_of(op: Any) -> _Traits:
    if not hasattr(op, "tags"):  # a higher-order operator
        return _Traits(_Kind.PLAIN)
    tags, name, kind = set(op.tags), op.overloadpacket.__name__, _Kind.PLAIN
    if op.namespace in ("c10d", "_c10d_functional") or name in ("resize_", "resize_as_"):
        kind = _Kind.EVERYWHERE
    elif op.is_view or torch.Tag.inplace_view in tags or name == "_unsafe_view":
        kind = _Kind.VIEW
    elif name.startswith("_foreach_") or name in ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"):
        kind = _Kind.LISTS
    elif op in (_aten.zeros.default, _aten.empty.memory_format):
        kind = _Kind.ALLOCATION
    is_mutable = torch_private.is_mutable(op)
    is_dynamic = bool(tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output})
    is_regular = op.namespace == "aten" and not is_dynamic and (is_mutable or torch_private.has_results(op))
    return _Traits(
        kind, torch_private.is_composite(op), is_mutable, torch.Tag.nondeterministic_seeded in tags, is_regular
    )


class Operators(torch_private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, link: Link, places: Places, streams: Streams) -> None:
        super().__init__()
        self.in_module = False
        self._link, self._places, self._streams, self._stage = link, places, streams, link.stage
        self._alone = [frozenset([stage]) for stage in range(link.stages)]
        self._current = 0  # the stage that has used a weight last
        self._descriptions: dict[Hashable, Any] = {}

    def begin(self, is_after_failure: bool) -> None:
        self.in_module, self._current = False, 0
        if is_after_failure:
            self._descriptions.clear()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits, kwargs = _traits_of(op), kwargs or {}
        kind = traits.kind
        # Such as `reshape`, which may or may not copy. Autograd takes these apart, unless it has been switched off.
        if traits.is_composite and (kind is _Kind.VIEW or torch.is_inference_mode_enabled()):
            with self:
                return torch_private.decomposed(op, args, kwargs)
        if kind is _Kind.VIEW:
            return op(*args, **kwargs)
        inputs = tensors_in(kwargs.values(), tensors_in(args, []))
        places = [place for place in map(place_of, inputs) if place]
        if not places:
            # A static key-value cache is allocated like this, and belongs with its layer.
            if kind is _Kind.ALLOCATION and self.in_module and torch.Size(args[0]).numel() >= _SMALLEST_CACHE:
                return self._run(op, traits, args, kwargs, inputs, self._alone[self._current])
            return op(*args, **kwargs)
        if any(type(tensor) is not nn.Parameter and torch_private.has_own_dispatch(tensor) for tensor in inputs):
            return NotImplemented
        if kind is _Kind.EVERYWHERE:
            for tensor in inputs:
                self._places.spread(tensor, self._places.everywhere)
            return op(*args, **kwargs)
        if op is torch_private.UNSCALE:
            with self:
                return _unscale(*args)
        if kind is _Kind.LISTS and not kwargs.get("out"):
            return self._by_place(op, traits, args, kwargs)
        return self._place(op, traits, args, kwargs, inputs, places)

    def _place(
        self, op: Any, traits: _Traits, args: Any, kwargs: Any, inputs: list[Tensor], places: list[Place]
    ) -> Any:
        self._link.trail = hash((self._link.trail, *[place.number for place in places]))
        written = tensors_in(torch_private.written_arguments(op, args, kwargs), []) if traits.is_mutable else []
        written += torch_private.statistics_written(op, args)
        if written:  # every copy must change
            everywhere = self._places.everywhere
            stages = frozenset().union(*(place.stages if place else everywhere for place in map(place_of, written)))
        else:
            stages = self._choose(inputs, places)
        if all(stages <= place.stages for place in places):
            result = self._run(op, traits, args, kwargs, inputs, stages)
        else:
            loans = self._places.supply(inputs, stages)
            try:
                result = self._run(op, traits, args, kwargs, inputs, stages)
            finally:
                self._places.give_back(loans)
        # So that code that runs on rank 0 alone, as a logger does, can read a loss.
        if (
            not self.in_module
            and type(result) is Tensor
            and not (result.ndim or written or torch_private.in_backward())
        ):
            self._places.spread(result, self._places.everywhere)
        return result

    def _choose(self, inputs: Sequence[Tensor], places: Sequence[Place]) -> Stages:
        """The stage for which the fewest bytes must move."""
        stage = self._current
        if not all(stage in place.stages for place in places):
            placed = [(tensor, place) for tensor in inputs if (place := place_of(tensor))]

            def cost(candidate: int) -> tuple[int, bool]:
                missing = [(tensor, place) for tensor, place in placed if candidate not in place.stages]
                size = sum(t.untyped_storage().nbytes() * (_PINNED_COST if p.is_pinned else 1) for t, p in missing)
                return size, candidate != self._current

            stage = min(sorted(frozenset().union(*(place.stages for place in places))), key=cost)
            if any(place.is_pinned for place in places):
                self._current = stage
        return self._alone[stage]

    def _run(self, op: Any, traits: _Traits, args: Any, kwargs: Any, inputs: list[Tensor], stages: Stages) -> Any:
        if len(stages) == len(self._alone):
            return op(*args, **kwargs)
        key, storages = _key_of(op, traits, args, kwargs), list[Any]()
        if key not in self._descriptions:
            result = self._run_and_tell(op, key, args, kwargs, inputs, stages, storages)
        elif self._stage not in stages:
            result = results.stand_in(self._descriptions[key], inputs, storages)
        else:
            result = op(*args, **kwargs)
            if results.describe(result, inputs, storages) != self._descriptions[key]:
                raise PipelineError(
                    f"{call_site()} calls {op}, whose result has another shape or layout than it had for inputs of the "
                    "same shapes, so the other stages cannot follow. Use `stages=1` for this model."
                )
        for storage in storages:
            self._places.note(storage, stages)
        return result

    def _run_and_tell(
        self, op: Any, key: Hashable, args: Any, kwargs: Any, inputs: list[Tensor], stages: Stages, storages: list[Any]
    ) -> Any:
        teller, result, error = min(stages), None, None
        news: Any = None
        generator = next((item for item in (*args, *kwargs.values()) if isinstance(item, torch.Generator)), None)
        is_random = key is None and _traits_of(op).is_random
        if self._stage in stages:
            try:
                result = op(*args, **kwargs)
                position = ([generator.get_state()] if generator else self._streams.position()) if is_random else []
                news = results.describe(result, inputs, storages), [state.numpy() for state in position]
            except Exception as caught:
                error, news = caught, _portable(caught)
        news = self._link.meet(str(op), news if self._stage == teller else None)[teller]
        if error is not None or isinstance(news, Exception):
            raise error or news  # on every stage, so the step may catch it
        description, states = news[0], [torch.from_numpy(state) for state in news[1]]
        if states:
            generator.set_state(states[0]) if generator else self._streams.move_to(states)
        if key is not None and not results.has_values(description):
            if len(self._descriptions) >= _MOST_DESCRIPTIONS:
                self._descriptions.clear()
            self._descriptions[key] = description
        return result if self._stage in stages else results.stand_in(description, inputs, storages)

    def _by_place(self, op: Any, traits: _Traits, args: Any, kwargs: Any) -> Any:
        """One call for each part of the lists whose tensors lie alike."""
        count, groups, found = len(args[0]), defaultdict(list), dict[int, Any]()
        columns = [arg for arg in args if isinstance(arg, (list, tuple)) and arg and isinstance(arg[0], Tensor)]
        for index, row in enumerate(zip(*columns, strict=True)):
            groups[tuple(place and place.stages for place in map(place_of, row))].append(index)
        for indices in groups.values():
            part = [_rows_of(arg, indices, count) for arg in args]
            inputs = tensors_in(kwargs.values(), tensors_in(part, []))
            places = [place for place in map(place_of, inputs) if place]
            result = self._place(op, traits, part, kwargs, inputs, places) if places else op(*part, **kwargs)
            found.update(zip(indices, result or (), strict=False))
        return [found[index] for index in range(count)] if found else None


def _key_of(op: Any, traits: _Traits, args: Any, kwargs: Any) -> Hashable:
    """Under which the result's description can be kept, or None."""
    if not traits.is_regular or (traits.is_random and not torch_private.has_no_dropout(op, args, kwargs)):
        return None
    try:
        named = (*kwargs, results.signature(tuple(kwargs.values()))) if kwargs else None
        return op, results.signature(args), named, torch.is_grad_enabled(), torch.get_default_dtype()
    except (TypeError, RuntimeError):  # a sparse tensor has no strides
        return None


def _rows_of(argument: Any, indices: list[int], count: int) -> Any:
    if isinstance(argument, (list, tuple)) and len(argument) == count:
        return [argument[index] for index in indices]
    return argument[indices] if isinstance(argument, Tensor) and argument.shape == (count,) and count > 1 else argument


def _unscale(gradients: list[Tensor], found_overflow: Tensor, inverse_scale: Tensor) -> None:
    """The loss scaler's operator writes to a flag that all stages have, and would take every gradient to them."""
    are_finite = torch.stack([gradient.isfinite().all().reshape(1) for gradient in gradients]).all()
    found_overflow.masked_fill_(~are_finite, 1)
    for gradient in gradients:
        gradient.mul_(inverse_scale)


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
