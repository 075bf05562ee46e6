"""Decide which calls of a step must run again on the whole batch, and which values micro-batches hand to them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from torch import nn

from lightning_pp.microbatch.mixing.layouts import Layouts
from lightning_pp.microbatch.tracing import Trace
from lightning_pp.replay.joins import Joins, Layout
from lightning_pp.replay.tape import CallKey, ValueKey
from lightning_pp.utilities import torch_functions

LARGEST_SPARE_JOIN = 32 * 2**20  # the most bytes of a whole batch that are joined only for a log or a metric
_LARGEST_REPEATED = 2**20  # bytes. A result that depends only on the batch is recomputed up to this size.


class Tail:
    """The tail consists of the calls that need all samples, and the earlier calls that must be repeated for them."""

    def __init__(self, trace: Trace, layouts: Layouts, growth: float, is_training: bool) -> None:
        """The real batch is `growth` times as large as the traced one."""
        self.repeated: set[CallKey] = set()
        self.joined: dict[CallKey, set[int]] = defaultdict(set)
        self.averaged: list[CallKey] = []
        self._trace, self._calls, self._layouts, self._growth = trace, trace.calls, layouts, growth
        self._is_training = is_training
        self._free: set[CallKey] = set()  # calls that depend only on the batch
        for key, call in self._calls.items():
            is_plain = not (isinstance(call.function, str) or call.is_random or call.parameters)
            if is_plain and all(source in self._free for source, _ in call.sources):
                self._free.add(key)
        self._exact = self.ancestors(key for key, _ in trace.results)
        metrics = {key: _metric_of(key) for key, call in self._calls.items() if call.function == "metric"}
        self.split_metrics = {name for key, name in metrics.items() if self._is_too_large(key)}
        self.split_metrics -= {name for key, name in metrics.items() if self.takes_mixed(key) or self._is_trained(key)}

    def find(self, wanted: Iterable[ValueKey], repeated: Collection[CallKey]) -> None:
        """Fill `repeated` and `joined`. The arguments name further values that are needed and calls to repeat."""
        pending = [*self._trace.results, *self._trace.logged, *(value for value in wanted if value[0] in self._calls)]
        for key, call in self._calls.items():
            pending += [label for label in call.labels if label[0] in self._free]
            is_small = key in self._free and call.size * self._growth <= _LARGEST_REPEATED
            is_op = not isinstance(call.function, str)
            if (
                call.function == "metric"
                or call.function in torch_functions.READS
                or key in repeated
                or is_small
                or (is_op and key in self._layouts.mixing)
            ):
                pending += self._repeat(key)
        while pending:
            key, position = value = pending.pop()
            is_joinable = value in self._layouts.of and key not in self._layouts.partial
            if key in self._free or self._calls[key].writes or not is_joinable or key in self.repeated:
                pending += self._repeat(key)
            else:
                self.joined[key].add(position)

    def joins(self) -> Joins:
        skipped: dict[CallKey, Mapping[int, Layout]] = {}
        for key, call in self._calls.items():
            if key in self.averaged:
                skipped[key] = dict.fromkeys(call.outputs, Layout("average"))
            elif key not in self.repeated:
                skipped[key] = {at: layout for at in call.outputs if (layout := self._layouts.of.get((key, at)))}
        totals = {key for key in self.repeated if self._layouts.of.get((key, 0)) == Layout("total")}
        return Joins(
            skipped,
            {key: frozenset(positions) for key, positions in self.joined.items() if key in skipped},
            frozenset(self.repeated),
            frozenset((self._layouts.mixing & self.repeated) | totals),
            frozenset(name for key in self.repeated for name in self._calls[key].parameters),
            frozenset(self.split_metrics),
            counts=frozenset(totals & self._free),
        )

    def layers(self) -> list[CallKey]:
        """Return the layer calls that lie in the tail, in order."""
        return [
            key for key, c in self._calls.items() if key in self.repeated and (c.function == "layer" or c.has_layers)
        ]

    def ancestors(self, keys: Iterable[CallKey]) -> set[CallKey]:
        """Return these calls and all the calls that they depend on."""
        found = set(keys)
        for key in reversed(self._calls):
            if key in found:
                found.update(source for source, _ in self._calls[key].sources)
        return found

    def first_to_mix(self, keys: Iterable[CallKey]) -> str:
        """Name the first call that mixes samples among those that `keys` depend on."""
        earlier = self.ancestors(keys)
        totals = {key for (key, _), layout in self._layouts.of.items() if layout.kind == "total"}
        mixing = [key for key in self._calls if key in earlier and (key in self._layouts.mixing or key in totals)]
        # An index such as `arange(len(x))` is not the cause.
        floats = {key for key in mixing if any(out.is_float for out in self._calls[key].outputs.values())}
        with_values = [key for key in mixing if key in floats or key in self._layouts.blended]
        return self.name((with_values or mixing or list(earlier))[0])

    def name(self, key: CallKey) -> str:
        call = self._calls[key]
        return f"{key[1]}, called at {call.line}," if call.function == "layer" else key[1]

    def _repeat(self, key: CallKey) -> list[ValueKey]:
        """Mark the call as repeated, or as averaged if its inputs are too large. Return the values that it needs."""
        if key in self.repeated or key in self.averaged:
            return []
        call = self._calls[key]
        if call.function == "metric":
            is_averaged = _metric_of(key) in self.split_metrics and ".compute`" not in key[1]
        else:
            is_number = bool(call.outputs) and all(not out.shape and out.is_float for out in call.outputs.values())
            is_spare = self._is_training and is_number and key not in self._exact and key not in self._free
            is_averaged = is_spare and not isinstance(call.function, str) and self._is_too_large(key)
        if is_averaged:
            self.averaged.append(key)
            self.joined[key].update(call.outputs)
            return []
        self.repeated.add(key)
        return call.sources

    def _is_too_large(self, key: CallKey) -> bool:
        rows = [source for source, at in self._calls[key].sources if (source, at) in self._layouts.of]
        return (
            sum(self._calls[source].size for source in rows if source not in self._free) * self._growth
            > LARGEST_SPARE_JOIN
        )

    def takes_mixed(self, key: CallKey) -> bool:
        return any(self._layouts.of.get(source, Layout("total")).kind == "total" for source in self._calls[key].sources)

    def _is_trained(self, key: CallKey) -> bool:
        """Return whether the metric's result reaches the step's results, other than by staying in its own state."""
        return any(source == key for other in self._exact for source, _ in self._calls[other].sources) or any(
            source == key for source, _ in self._trace.returned
        )


def bytes_of(root: nn.Module, names: Iterable[str]) -> int:
    return sum(root.get_parameter(name).nbytes for name in set(names))


def _metric_of(key: CallKey) -> str:
    return key[1].split("`")[1].rpartition(".")[0]
