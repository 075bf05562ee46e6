"""Compute each weight term right after its parameter's layer, and answer the step's own calls with that result.

A penalty over `self.parameters()` comes after the last layer, so the last stage would need every weight. Moved up to
its layer, a term is ordinary glue of that layer's chunk, and only a number crosses the cuts, with its gradient. When
the step comes to the term, its partial results are placeholders, and its last call returns that number.
"""

import weakref
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_pp._compat.torch_internals import no_overrides
from lightning_pp.errors import UnplannedError
from lightning_pp.placeholders.tensors import PlaceholderTensor, Spec
from lightning_pp.placeholders.terms import Part, Term, Terms, Weight, describe, is_whole_term, setting_of
from lightning_pp.utilities import torch_functions
from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.trees import tensors_in


class TermMode(TorchFunctionMode):
    """This mode follows the glue's calls on parameters through one run of a step. It must see them before a pass."""

    def __init__(self) -> None:
        super().__init__()
        self.pauses = 0  # how many layers, checkpoints and the like are running, whose calls are no glue
        self._weights: dict[int, tuple[str, Tensor]] = {}  # by id: the parameters whose layers have run
        self._partial: dict[int, tuple[weakref.ref[Tensor], Term, Tensor]] = {}  # by id, each with its parameter

    def after_layer(self, parameters: Collection[tuple[str, nn.Parameter]]) -> None:
        """Call this with the mode off the stack, when the layer that has these parameters has returned."""
        for name, parameter in parameters:
            with no_overrides():
                is_single = parameter.numel() <= 1  # a view of it could pass for a term, and be written to
            if id(parameter) not in self._weights and not is_single:
                self._weights[id(parameter)] = name, parameter
                self._reach(name, parameter)

    def take(self, tensors: list[Tensor]) -> None:
        """Call this with tensors that go to anything other than a term's call."""
        for term in filter(None, map(self._term_of, tensors)):
            self._escape(term)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [] if self.pauses or function in torch_functions.METADATA else tensors_in(*args, kwargs)
        if inputs and (weight := self._weight_behind(inputs[0])):
            name, parameter = weight

            def part_of(tensor: Tensor) -> Part | None:
                own = self._term_of(tensor)
                return Weight(name) if tensor is parameter else own if own and own.weight == name else None

            with no_overrides():
                term = describe(function, args, kwargs, parameter, name, part_of)
            if term and (result := self._answer(term, parameter, lambda: function(*args, **kwargs))) is not None:
                return result
        self.take(inputs)
        return function(*args, **kwargs)

    def _reach(self, name: str, parameter: Tensor) -> None:
        pass

    def _answer(self, term: Term, parameter: Tensor, call: Any) -> Tensor | None:
        raise NotImplementedError

    def _escape(self, term: Term) -> None:
        raise NotImplementedError

    def _as_partial(self, result: Tensor, term: Term, parameter: Tensor) -> Tensor:
        self._partial[id(result)] = weakref.ref(result), term, parameter
        return result

    def _term_of(self, tensor: Tensor) -> Term | None:
        entry = self._partial.get(id(tensor))
        return entry[1] if entry and entry[0]() is tensor else None

    def _weight_behind(self, tensor: Tensor) -> tuple[str, Tensor] | None:
        return self._weights.get(id(self._partial[id(tensor)][2] if self._term_of(tensor) else tensor))


class Hoisting(TermMode):
    def __init__(self, terms: Terms) -> None:
        super().__init__()
        self._terms = terms
        self._results: dict[Term, Tensor] = {}
        self._ready: dict[Term, bool] = {}  # the calls of those terms -> whether their parameter was being trained

    def _reach(self, name: str, parameter: Tensor) -> None:
        with no_overrides():
            setting, is_trained = setting_of(parameter), parameter.requires_grad
        for term, spec in self._terms.get(name, {}).items():
            if is_whole_term(spec) and all(call.setting == setting for call in term.calls()):
                self._results[term] = term.compute(parameter)
                self._ready.update(dict.fromkeys(term.calls(), is_trained))

    def _answer(self, term: Term, parameter: Tensor, call: Any) -> Tensor | None:
        with no_overrides():
            is_trained = parameter.requires_grad
        if self._ready.get(term) != is_trained:
            return None
        if term in self._results:
            return self._results[term].clone()  # the step may add to it in place
        spec = self._terms[term.weight][term]
        with no_overrides():
            partial = PlaceholderTensor(spec._replace(requires_grad=is_trained and term.setting[0]), term.weight)
        return self._as_partial(partial, term, parameter)

    def _escape(self, term: Term) -> None:
        raise UnplannedError(f"{call_site()} computes with `{term.weight}` in a way that no probe has seen.")


class TermFinder(TermMode):
    """This mode lets every call run, and notes the terms whose partial results the step uses for nothing else."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: dict[Term, Spec] = {}
        self._escaped: set[str] = set()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._escaped.update(term.weight for alive, term, _ in self._partial.values() if alive() is not None)

    def found(self) -> Terms:
        terms: dict[str, dict[Term, Spec]] = {}
        for term in (term for term, spec in self._calls.items() if is_whole_term(spec)):
            terms.setdefault(term.weight, {}).update({call: self._calls[call] for call in term.calls()})
        return terms | {name: {} for name in self._escaped}

    def _answer(self, term: Term, parameter: Tensor, call: Any) -> Tensor | None:
        result = call()
        if result is parameter or self._term_of(result):  # as `float()` may return
            result = result.view_as(result)
        if not isinstance(result, Tensor):
            return result
        self._calls[term] = Spec.of(result)._replace(requires_grad=False)
        return result if is_whole_term(self._calls[term]) else self._as_partial(result, term, parameter)

    def _escape(self, term: Term) -> None:
        self._escaped.add(term.weight)
