"""Run each operator on the stage that has its inputs, and give the other stages placeholders for its result.

Every stage dispatches the same operators, but a tensor's values may be on only one of them. All stages pick the same
stage for an operator: the one to which the fewest bytes must move. That stage describes the result to the others, which
cache the description where the inputs' shapes determine it, so that later calls need no message.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_pp._compat import torch_internals
from lightning_pp._compat.sharding_internals import is_inferring_shapes
from lightning_pp.lockstep import results
from lightning_pp.lockstep.link import Link
from lightning_pp.lockstep.origins import Origins
from lightning_pp.lockstep.places import Place, Places, Stages, place_of
from lightning_pp.lockstep.shortcut import Shortcut
from lightning_pp.lockstep.sources import Sources
from lightning_pp.lockstep.traits import KNOWN, Kind, Traits, learn
from lightning_pp.utilities.memory import is_dense
from lightning_pp.utilities.rng_state import RngState
from lightning_pp.utilities.trees import tensors_in

_MOST_DESCRIPTIONS = 20_000
_PINNED_COST = 1000  # moving a weight's byte counts as moving this many of an activation
_SMALLEST_CACHE = 2**14  # elements


class Operators(torch_internals.EagerDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, link: Link, places: Places, rng: RngState) -> None:
        super().__init__()
        self.in_module = False
        self.sources: Sources | None = None
        self._link, self._places, self._rng, self._stage = link, places, rng, link.stage
        self._alone = [frozenset([stage]) for stage in range(link.stages)]
        self._current = 0  # the stage that has used a weight last
        self._descriptions: dict[Hashable, Any] = {}
        self._origins, self._shortcut = Origins(), Shortcut(link, places)

    def begin(self, is_after_failure: bool) -> None:
        self.in_module, self._current, self._origins = False, 0, Origins()
        if is_after_failure:
            self._forget()

    def turn_to(self, stage: int, arguments: Sequence[Any]) -> None:
        """Make `stage` the current one, and add the arguments to the hash. Call this before a layer of that stage."""
        self._current, self._link.trail = stage, hash((self._link.trail, self._origins.of(arguments)))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it dispatches its local tensors' operators, which come back here
        if is_inferring_shapes():  # which only some stages may have to do
            return op(*args, **kwargs or {})
        traits = KNOWN.get(id(op)) or learn(op)
        if traits.is_view:
            return traits.run(*args, **kwargs) if kwargs else traits.run(*args)
        self._link.post()  # so that the other stages catch up while this operator runs
        trail, result = self._link.trail, self._follow(op, traits, types, args, kwargs)
        if self.sources and traits.kind is not Kind.LISTS:
            self.sources.note(traits.pointwise, args, result, is_in_model=self._link.trail != trail)
        return result

    def _follow(self, op: Any, traits: Traits, types: Any, args: Any, kwargs: Any) -> Any:
        if not traits.is_pure or kwargs or types:
            return self._dispatch(op, traits, args, kwargs or {})
        key, result = self._shortcut.run(traits, args, self._current, self._origins)
        if result is None:
            result = self._dispatch(op, traits, args, {})
            if key is not None:
                self._shortcut.remember(key, self._descriptions.get(_key_of(op, traits, args, {})))
        return result

    def _forget(self) -> None:
        self._descriptions.clear()
        self._shortcut.forget()

    def _dispatch(self, op: Any, traits: Traits, args: Any, kwargs: Any) -> Any:
        kind = traits.kind
        # A composite such as `reshape` may or may not copy. Autograd decomposes these, unless it is switched off.
        if traits.is_composite and (kind is Kind.VIEW or torch.is_inference_mode_enabled()):
            with self:
                return torch_internals.decomposed(op, args, kwargs)
        if kind is Kind.EVERYWHERE:
            self._link.flush()
        if kind is Kind.FROM_HOST:
            if is_dense(args[0]) and not place_of(args[0]):
                self._origins.read_from_values(args[0])
            return op(*args)
        inputs = tensors_in(*args, kwargs)
        places = [place for place in map(place_of, inputs) if place]
        origin = self._origins.of((*args, *kwargs.values()))
        if not places:
            # A static key-value cache is allocated like this, and belongs with its layer.
            if kind is Kind.ALLOCATION and self.in_module and torch.Size(args[0]).numel() >= _SMALLEST_CACHE:
                return self._run(op, traits, args, kwargs, inputs, self._alone[self._current])
            has_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
            if has_graph and op is not torch_internals.READ_NUMBER:  # rank 0 alone may read a loss
                self._link.trail = hash((self._link.trail, origin))
            result = op(*args, **kwargs)
            self._origins.pass_on(origin, result)
            return result
        if any(type(tensor) is not nn.Parameter and torch_internals.has_own_dispatch(tensor) for tensor in inputs):
            return NotImplemented
        if kind is Kind.EVERYWHERE:
            for tensor in inputs:
                self._places.spread(tensor, self._places.everywhere)
            return op(*args, **kwargs)
        if op is torch_internals.UNSCALE:
            with self:
                return _unscale(*args)
        self._link.trail = hash((self._link.trail, origin, traits.number))
        if kind is Kind.LISTS and not kwargs.get("out"):
            return self._by_place(op, traits, args, kwargs)
        return self._place(op, traits, args, kwargs, inputs, places)

    def _place(self, op: Any, traits: Traits, args: Any, kwargs: Any, inputs: list[Tensor], places: list[Place]) -> Any:
        self._link.trail = hash((self._link.trail, *[place.number for place in places]))
        written = tensors_in(torch_internals.written_arguments(op, args, kwargs)) if traits.is_mutable else []
        written += torch_internals.statistics_written(op, args)
        if written:  # every copy must change
            everywhere = self._places.everywhere
            stages = frozenset().union(*(place.stages if place else everywhere for place in map(place_of, written)))
        else:
            stages = self._choose(inputs, places)
        if all(stages <= place.stages for place in places):
            result = self._run(op, traits, args, kwargs, inputs, stages)
        else:
            temporaries = self._places.supply(inputs, stages)
            try:
                result = self._run(op, traits, args, kwargs, inputs, stages)
            finally:
                self._places.give_back(temporaries)
        # Share scalars, so that code that runs only on rank 0, such as a logger, can read a loss.
        if (
            not self.in_module
            and type(result) is Tensor
            and not (result.ndim or written or torch_internals.in_backward())
        ):
            self._places.spread(result, self._places.everywhere)
        return result

    def _choose(self, inputs: Sequence[Tensor], places: Sequence[Place]) -> Stages:
        """Return the stage to which the fewest bytes must move."""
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

    def _run(self, op: Any, traits: Traits, args: Any, kwargs: Any, inputs: list[Tensor], stages: Stages) -> Any:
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
                raise results.unexpected(op)
        for storage in storages:
            self._places.note(storage, stages)
        return result

    def _run_and_tell(
        self, op: Any, key: Hashable, args: Any, kwargs: Any, inputs: list[Tensor], stages: Stages, storages: list[Any]
    ) -> Any:
        teller, result, error = min(stages), None, None
        news: Any = None
        generator = next((item for item in (*args, *kwargs.values()) if isinstance(item, torch.Generator)), None)
        is_random = key is None and KNOWN[id(op)].is_random
        if self._stage in stages:
            try:
                result = op(*args, **kwargs)
                position = ([generator.get_state()] if generator else self._rng.position()) if is_random else []
                news = results.describe(result, inputs, storages), [state.numpy() for state in position]
            except Exception as caught:
                error, news = caught, results.portable(caught)
        news = self._link.exchange(str(op), news if self._stage == teller else None)[teller]
        if error is not None or isinstance(news, Exception):
            raise error or news  # on every stage, so the step may catch it
        description, states = news[0], [torch.from_numpy(state) for state in news[1]]
        if states:
            generator.set_state(states[0]) if generator else self._rng.move_to(states)
        if key is not None and not results.has_values(description):
            if len(self._descriptions) >= _MOST_DESCRIPTIONS:
                self._forget()
            self._descriptions[key] = description
        return result if self._stage in stages else results.stand_in(description, inputs, storages)

    def _by_place(self, op: Any, traits: Traits, args: Any, kwargs: Any) -> Any:
        """Run a list operator once for each group of entries whose tensors are on the same stages."""
        count, groups, found = len(args[0]), defaultdict(list), dict[int, Any]()
        columns = [arg for arg in args if isinstance(arg, (list, tuple)) and arg and isinstance(arg[0], Tensor)]
        for index, row in enumerate(zip(*columns, strict=True)):
            groups[tuple(place and place.stages for place in map(place_of, row))].append(index)
        for indices in groups.values():
            part = [_rows_of(arg, indices, count) for arg in args]
            inputs = tensors_in(*part, kwargs)
            places = [place for place in map(place_of, inputs) if place]
            result = self._place(op, traits, part, kwargs, inputs, places) if places else op(*part, **kwargs)
            found.update(zip(indices, result or (), strict=False))
        return [found[index] for index in range(count)] if found else None


def _key_of(op: Any, traits: Traits, args: Any, kwargs: Any) -> Hashable:
    """Return the key under which the result's description can be cached, or None if it cannot be."""
    if not traits.is_regular or (traits.is_random and not torch_internals.has_no_dropout(op, args, kwargs)):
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
    """Replace the loss scaler's operator, which writes a flag on all stages and so would send them every gradient."""
    are_finite = torch.stack([gradient.isfinite().all().reshape(1) for gradient in gradients]).all()
    found_overflow.masked_fill_(~are_finite, 1)
    for gradient in gradients:
        gradient.mul_(inverse_scale)
