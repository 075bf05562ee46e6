"""Find the cheapest way to get the whole batch's results from micro-batches, and test it. This is the split check.

Averaging the micro-batches' losses is wrong for many steps, such as a mean over tokens or a contrastive loss. The check
traces the step on a batch and on its micro-batches to find the *tail*, the calls that need all samples, and the
*joins*, the values that micro-batches must hand to those calls. It then runs the step that way, and compares outputs,
logs, side effects and gradients with the whole batch's.
"""

import dataclasses
import gc
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_pp._compat.torch_internals import FakeTensor
from lightning_pp.microbatch import comparison
from lightning_pp.microbatch.assembly import Assembly, Pool
from lightning_pp.microbatch.doubts import Doubt
from lightning_pp.microbatch.joined_batch import JoinedBatch
from lightning_pp.microbatch.mixing.layouts import Layouts, find_layouts
from lightning_pp.microbatch.tail import Tail, bytes_of
from lightning_pp.microbatch.trial import Ran, Trial
from lightning_pp.microbatch.verdict import DECLARE, Rung
from lightning_pp.replay.batch_draws import BatchDraws
from lightning_pp.replay.joins import Joins, Layout, Share, Timing, merged
from lightning_pp.replay.plan import Route
from lightning_pp.replay.tape import CallKey, ValueKey
from lightning_pp.state.rest import TO_A_HOOK
from lightning_pp.utilities.layers import METRICS, has_state, holds_compiled, is_sealed, lineage

_MOST_ROUNDS = 8  # each round adds the joins that the previous whole pass found missing
_COLLECTIVES = ("reduce at ", "_AllGather at ")


class Subject(Protocol):
    """The split check needs this interface from the step that it checks."""

    training: bool
    pools: bool  # whether the sums and counts in its loss span all replicas

    def loss(self, output: Any) -> Tensor | None: ...
    def stated_weight(self, output: Any) -> float | None: ...
    def logged(self, notes: list[Any]) -> dict[str, Any]: ...


class Unsplittable(Exception):
    """Micro-batches cannot give the whole batch's results. The text is a clause that says why."""

    def __init__(self, reason: str, remedy: str, is_misread: bool = False) -> None:
        super().__init__(reason)
        self.remedy, self.is_misread = remedy, is_misread


class MustOpen(Exception):
    """These layers mix samples, so the check must open them: it must trace the calls inside them one by one."""

    def __init__(self, layers: set[str]) -> None:
        self.layers = layers


@dataclasses.dataclass
class Passed:
    rung: Rung
    reason: str
    joins: Joins
    draws: BatchDraws
    inexact_logs: dict[str, str]  # key -> the call that is only averaged
    is_tentative: bool = False


class SplitCheck:
    def __init__(
        self, subject: Subject, trial: Trial, root: torch.nn.Module, rounding: float, growth: float, stages: int
    ) -> None:
        """The real batch is `growth` times as large as the trial's."""
        self.has_logs = self.states_weight = False
        self._subject, self._trial, self._root, self._growth, self._stages = subject, trial, root, growth, stages
        self._tolerance = comparison.tolerance_for(rounding)
        # Delayed scaling multiplies the gradients. That changes a backward which is not linear, such as a clamp.
        self._gain = 1.0 if rounding == torch.finfo(torch.float16).eps else 2.0**16

    def run(self, route: Route, known: Joins | None, doubt: Doubt | None) -> Passed:
        """Run the check on `route`, which is uncut. `known` is what earlier checks found with the same layers open."""
        whole, parts, changed_buffer = self._trace(route)
        mixing = set(known.mixing - known.counts if known else ()) | (doubt.mixing if doubt else set())
        wanted = set(doubt.wanted if doubt else ())
        reading = frozenset(
            key[0][0]
            for key, call in whole.trace.calls.items()
            if call.function == "layer" and call.has_reads and not holds_compiled(self._root.get_submodule(key[0][0]))
        )
        for _ in range(_MOST_ROUNDS):
            layouts = find_layouts(
                whole.trace, [part.trace for part in parts], self._trial.samples, self._tolerance, mixing
            )
            tail = Tail(whole.trace, layouts, self._growth, self._subject.training)
            tail.find(wanted, known.repeated if known else ())
            self._refuse_layers(tail, layouts, whole, changed_buffer)
            joins = dataclasses.replace(tail.joins(), only_logs=self.states_weight, reading_layers=reading)
            joins, draws = merged(known, joins) if known else joins, self._batch_draws(whole, layouts, route)
            if any(isinstance(parameter, FakeTensor) for parameter in self._root.parameters()):
                return self._by_shapes(Passed(Rung.SUMS, "", joins, draws, {}), tail, whole, parts)
            try:
                passed = self._test(dataclasses.replace(route, joins=joins, batch_draws=draws), whole, tail, layouts)
            except Doubt as new:
                if new.wanted <= wanted and new.mixing <= mixing:
                    raise Unsplittable(str(new), _SIMPLIFY) from new
                wanted, mixing = wanted | new.wanted, mixing | new.mixing
                continue
            timing = max(passed.joins.timing, joins.timing, doubt.timing if doubt else Timing.EARLY)
            return self._ranked(passed, timing, tail, whole, parts)
        raise Unsplittable("the whole batch takes another way through the step than its parts", _SIMPLIFY)

    def _trace(self, route: Route) -> tuple[Ran, list[Ran], str | None]:
        trial, subject = self._trial, self._subject
        with trial.on(route):
            whole = trial.run(None)
            changed_buffer = trial.changed_buffer()
        self.has_logs = bool(whole.notes)
        self.states_weight = subject.training and subject.stated_weight(whole.output) is not None
        whole = whole._replace(
            output=comparison.Outputs.of(subject, whole.output, whole.notes), notes=[], share=Share()
        )
        parts = []
        for index in range(len(trial.parts)):
            with trial.on(route):
                part = trial.run(index)
            parts.append(part._replace(output=comparison.loss_of(subject, part.output), notes=[], share=Share()))
        return whole, parts, changed_buffer

    def _refuse_layers(self, tail: Tail, layouts: Layouts, whole: Ran, changed_buffer: str | None) -> None:
        """Raise unless the tail is a small part of the model, with no layer in it that is still closed."""
        root, calls, in_tail = self._root, whole.trace.calls, tail.layers()
        modules = {key: root.get_submodule(key[0][0]) for key in in_tail if calls[key].function == "layer"}
        sealed = {key for key in modules if any(is_sealed(root.get_submodule(p)) for p in lineage(key[0][0]))}
        stuck = [key for key in in_tail if key not in modules or (key in sealed and has_state(modules[key]))]
        # The first layers to mix samples may do so only in their last lines. Later ones lie entirely in the tail.
        behind = [key for key in modules if tail.takes_mixed(key)]
        held = [name for key in behind for name, _ in modules[key].named_parameters(prefix=key[0][0])]
        names = {*(name for key in tail.repeated for name in calls[key].parameters), *held}
        is_heavy = bytes_of(root, names) * 2 * max(2, self._stages) > sum(p.nbytes for p in root.parameters())
        if stuck or is_heavy:
            users = stuck or behind or [key for key in tail.repeated if calls[key].parameters]
            if not (stuck or tail.ancestors(users) & layouts.mixing or behind):
                raise Unsplittable(f"{tail.name(users[0])} changes the model's weights once a batch", TO_A_HOOK)
            raise Unsplittable(f"{tail.first_to_mix(users)} mixes samples before the last layers", _UNMIX)
        if openable := {key[0][0] for key in modules.keys() - sealed}:
            raise MustOpen(openable)
        if changed_buffer:
            raise Unsplittable(f"a layer changes `{changed_buffer}` once for each call", TO_A_HOOK)
        outputs = [layouts.of.get((key, at)) for key, c in calls.items() if c.function == "layer" for at in c.outputs]
        if outputs and all(layout == Layout("shared") for layout in outputs):
            raise Unsplittable("the entries that would be cut are not the ones that the layers work on", DECLARE, True)
        if kept := _outliving(whole, layouts):
            raise Unsplittable(f"the step keeps the result of {tail.name(kept)} outside the module", _TO_THE_MODULE)

    def _batch_draws(self, whole: Ran, layouts: Layouts, route: Route) -> BatchDraws:
        random = {
            key: call
            for key, call in whole.trace.calls.items()
            if call.is_random and not isinstance(call.function, str)
        }
        own = {key[1] for key in random if layouts.of.get((key, 0)) != Layout("shared")}
        on_host = not self._trial.draws.has_rows_from_host
        return BatchDraws((route.batch_draws.sites | {key[1] for key in random}) - own, on_host)

    def _test(self, route: Route, whole: Ran, tail: Tail, layouts: Layouts) -> Passed:
        """Run the micro-batches with their joins, and compare the results with the whole batch's."""
        trial, subject, joins = self._trial, self._subject, route.joins
        assert joins is not None
        trains = subject.training and not joins.only_logs

        def rows(value: ValueKey) -> bool:
            return trains and layouts.of.get(value, Layout("shared")).kind == "rows"

        late = dataclasses.replace(joins, timing=Timing.LATE)
        batch = JoinedBatch(late, trial.samples, trial.run_whole_pass, subject.loss if trains else None)
        with trial.on(route, self._gain):
            shares = [trial.run(index, rows).share for index in range(len(trial.parts))]
            found = [trial.take_gradients()]
            for index, share in enumerate(shares):
                batch.add(index, share, None)
            assert batch.whole is not None
            outputs = comparison.Outputs.of(subject, batch.whole.output, batch.whole.notes)
            effects = trial.effects
            for index in range(len(shares)):
                if (loss := batch.loss(index)) is not None:
                    (loss * self._gain).backward()
            found.append(trial.take_gradients())
            timing = batch.earliest_timing() if trains else Timing.EARLY
            pooling = self._pooling(joins, shares, outputs.loss) if trains and subject.pools else None
        averaged = [key for key in tail.averaged if whole.trace.calls[key].function != "metric"] or tail.averaged
        inexact = comparison.differing_logs(whole.output, outputs, self._tolerance, strictly=bool(averaged))
        difference = comparison.of_results(whole.output, outputs, self._tolerance) or comparison.of_effects(
            whole.effects, effects, joins.split_metrics, self._tolerance
        )
        if trains and not difference:
            expected = self._expected_gradients(route, rows)
            if gradient := comparison.of_gradients(expected, found, layouts.of, self._tolerance):
                raise Unsplittable(f"{gradient} depends on how the batch is split, or on the loss's scale", _LINEAR)
        if inexact and not subject.training:
            difference = difference or f"the logged value {inexact[0]!r}"
        if difference and not joins.only_logs:
            raise Unsplittable(f"{difference} depends on how the batch is split", _SIMPLIFY)
        joins = dataclasses.replace(joins, checked=joins.checked | batch.observations, timing=timing, pooling=pooling)
        cause = tail.name(averaged[0]) if averaged else "the step"
        return Passed(Rung.SUMS, "", joins, route.batch_draws, dict.fromkeys(inexact, cause))

    def _expected_gradients(self, route: Route, rows: Callable[[ValueKey], bool]) -> list[Any]:
        """Return the whole batch's gradients: first those from testing each layer's backward, then the loss's."""
        trial = self._trial
        with trial.on(dataclasses.replace(route, joins=None)):
            loss = self._subject.loss(trial.run(None, rows).output)
            expected = [trial.take_gradients()[0]]
            if loss is not None:
                loss.backward()
            return [*expected, trial.take_gradients()[0]]

    def _pooling(self, joins: Joins, shares: Sequence[Share], loss: float | None) -> Any:
        """Treat each micro-batch as a replica, and return the way of pooling totals that gives the whole's loss."""
        trial = self._trial
        if loss is None or any(site.startswith(_COLLECTIVES) for share in shares for _, site in share.path):
            return None
        assemblies = [Assembly(joins, [share], [count]) for share, count in zip(shares, trial.samples, strict=True)]
        for index, assembly in enumerate(assemblies):
            trial.run_whole_pass(assembly, False, index)
        others = [assembly.totals for assembly in assemblies[1:]]
        for pooling, scale in (("sums", 1.0), ("shares", trial.samples[0] / sum(trial.samples))):
            output = trial.run_whole_pass(assemblies[0].pooled(Pool(others, scale)), False, 0).output
            found = comparison.loss_of(self._subject, output)
            if found is not None and math.isclose(found, loss, rel_tol=self._tolerance / 10):
                return pooling
        return None

    def _ranked(self, passed: Passed, timing: Timing, tail: Tail, whole: Ran, parts: Sequence[Ran]) -> Passed:
        passed.joins = dataclasses.replace(passed.joins, timing=timing)
        # Check the next batch too if it will read carried state, or if a layer gives only zeros, which can hide mixing.
        outputs = [
            out for call in whole.trace.calls.values() if call.function == "layer" for out in call.outputs.values()
        ]
        passed.is_tentative = bool(_carried(whole, self._root)) or any(not out.norm for out in outputs)
        returned = [key for key, _ in whole.trace.returned]
        ancestors, calls = tail.ancestors(returned), whole.trace.calls
        totals = [
            key for key, at in passed.joins.skipped.items() if key in ancestors and Layout("total") in at.values()
        ]
        if timing is Timing.LATE:
            joined = [key for key in calls if key in ancestors and key in passed.joins.mixing]
            first = next((key for key in joined if any(out.is_float for out in calls[key].outputs.values())), None)
            passed.rung = Rung.TAIL
            passed.reason = (
                f"every forward comes before the first backward, for {tail.name(first) if first else 'the loss'}"
            )
        elif timing is Timing.UP_TO_A_FACTOR:
            passed.reason = f"the gradient of {_listed(totals)} gets its factor when the batch ends"
        elif not self._is_mean(whole, parts, totals) or passed.joins.counts & ancestors:
            passed.reason = f"each micro-batch adds its share to {_listed(totals)}"
        else:
            passed.rung = Rung.MEAN
        return passed

    def _by_shapes(self, passed: Passed, tail: Tail, whole: Ran, parts: Sequence[Ran]) -> Passed:
        """Pick a rung without weights. Shapes cannot show whether a function of several totals must wait for all."""
        ancestors = tail.ancestors(key for key, _ in whole.trace.returned)
        layouts = (passed.joins.skipped[key][at] for key in ancestors for at in passed.joins.joined.get(key, ()))
        reductions = [whole.trace.calls[key].reduction for key in ancestors & passed.joins.joined.keys()]
        if any(layout.kind == "rows" for layout in layouts):
            passed.rung, passed.joins = Rung.TAIL, dataclasses.replace(passed.joins, timing=Timing.LATE)
        elif set(reductions) == {"mean"} and not passed.joins.counts & ancestors and self._is_even(parts, ancestors):
            passed.rung = Rung.MEAN
        passed.reason = "judged from shapes alone, since the module has no weights"
        return passed

    def _is_mean(self, whole: Ran, parts: Sequence[Ran], totals: Collection[CallKey]) -> bool:
        samples, losses = self._trial.samples, [part.output for part in parts]
        if whole.output.loss is None or None in losses:
            return False
        mean = sum(loss * count for loss, count in zip(losses, samples, strict=True)) / sum(samples)
        return math.isclose(mean, whole.output.loss, rel_tol=self._tolerance / 10) and self._is_even(parts, totals)

    def _is_even(self, parts: Sequence[Ran], keys: Collection[CallKey]) -> bool:
        """Return whether each mean among these calls has the same count per sample in every micro-batch."""
        shares = [
            {part.trace.calls[key].count / count for part, count in zip(parts, self._trial.samples, strict=True)}
            for key in keys
            if all(key in part.trace.calls and part.trace.calls[key].reduction == "mean" for part in parts)
        ]
        return all(len(each) == 1 for each in shares)


_UNMIX = (
    "To let them overlap, do that to the batch in the loader or in `on_after_batch_transfer`, or use a layer that "
    "treats each sample by itself, such as GroupNorm in place of batch norm. If the samples are not in the batch's "
    "first dimension, give `PPAlignStrategy(split_batch=...)`."
)
_TO_THE_MODULE = "To let them overlap, return it or keep it in an attribute of the module."
_LINEAR = (
    "To let them overlap, keep gradient hooks and `backward` methods linear and within each sample. Clip with "
    "`gradient_clip_val`, or in `on_before_optimizer_step`."
)
_SIMPLIFY = "To let them overlap, compute it from each sample's own values, with torch's operators."


def _listed(keys: Sequence[CallKey]) -> str:
    sites = list(dict.fromkeys(key[1] for key in keys))
    return (" and ".join(sites[:2]) + " and others" * (len(sites) > 2)) or "the loss"


def _carried(whole: Ran, root: torch.nn.Module) -> list[str]:
    """Return the attributes in which the step leaves tensors, except those of metrics."""
    metrics = {path for path, module in root.named_modules() if isinstance(module, METRICS)}
    return [name for name, tensors in whole.effects.items() if tensors and not metrics.intersection(lineage(name))]


def _outliving(whole: Ran, layouts: Layouts) -> CallKey | None:
    """Return a call whose result is still alive after later runs. The step would store it again in every pass."""

    def alive() -> list[CallKey]:
        return [
            value[0]
            for tensor, value in whole.trace.made
            if tensor() is not None and layouts.of.get(value) != Layout("shared")
        ]

    if alive():
        gc.collect()
    return next(iter(alive()), None)
