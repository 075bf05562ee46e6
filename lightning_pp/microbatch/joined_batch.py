"""Give each micro-batch's backward its share of the gradient of the whole batch's loss.

That loss is a function of the *joins*, the values that micro-batches hand over, so each backward starts from the
gradient with respect to them. A schedule such as 1F1B needs that gradient before the last forward, so it is forecast
from the first micro-batch, which is exact for a sum divided by a count that the batch gives. After the last forward,
the step runs on the whole batch and tests the forecast. If it was wrong, the batch runs again.
The test's result is read only when the batch ends, so that the host need not wait for the device.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pp.microbatch import doubts
from lightning_pp.microbatch.ancestry import under_own_keys
from lightning_pp.microbatch.assembly import Assembly, Leaf, Pool
from lightning_pp.microbatch.doubts import Doubt
from lightning_pp.microbatch.whole_pass import WholePass
from lightning_pp.replay.joins import Joins, Share, Timing
from lightning_pp.replay.reductions import Count, may_count, zero_if_empty
from lightning_pp.replay.tape import ValueKey

_TOLERANCE = 1e-5  # a correct forecast differs only by the rounding of a few scalar operations


class WholeRun(NamedTuple):
    output: Any
    notes: list[Any]
    whole_pass: WholePass


RunWhole = Callable[[Assembly, bool], WholeRun]  # the flag says whether the step's side effects are to last
Gather = Callable[[Any], list[Any]]  # takes this replica's item, and gives those of the others that have one


class JoinedBatch:
    """This object joins the micro-batches of one attempt at a batch, on the last stage."""

    def __init__(
        self,
        joins: Joins,
        samples: Sequence[int],
        run_whole: RunWhole,
        objective: Callable[[Any], Tensor | None] | None,
        gather: Gather | None = None,
    ) -> None:
        """`objective` maps the step's output to the loss to differentiate. Without it there is no backward."""
        self.whole: WholeRun | None = None
        self.pooled_output: Any = None  # the step's output with the totals of all replicas
        self.proportion: Tensor | float = 1.0  # of the actual gradients to the forecast, for `confirmed`
        self.observations: set[Hashable] = set()
        self._joins, self._samples, self._run_whole, self._objective = joins, samples, run_whole, objective
        self._gather = gather if joins.pooling else None
        self._shares: list[Share] = []
        self._roots: dict[int, dict[ValueKey, tuple[Tensor, Count]]] = {}  # by micro-batch: each join and its count
        self._gradients: dict[Leaf, Tensor] = {}
        self._outside: list[tuple[Tensor, Tensor]] = []
        self._leaves: list[Leaf] = []

    def add(self, index: int, share: Share, checked: frozenset[Hashable] | None) -> None:
        """Record the next micro-batch's forward. Raise a `Doubt` for an observation that is not in `checked`."""
        self._roots[index] = _take_roots(share)
        if index < len(self._shares):  # it is running again, so that its gradients can be subtracted
            return
        self._observe({index: doubts.observations_of(share, self._samples[index])}, checked)
        self._shares.append(share)
        if self._objective is not None and self._joins.timing is not Timing.LATE and index == 0:
            self._gradients = self._forecast()
        if index == len(self._samples) - 1:
            self._conclude(checked)

    def loss(self, index: int) -> Tensor | None:
        """Return the scalar on which to run this micro-batch's backward."""
        roots = self._roots.pop(index, {})
        terms = [
            (zero_if_empty(root, count), self._gradients[index, value] * count)
            for value, (root, count) in roots.items()
            if may_count(count)
            and (index, value) in self._gradients
            and root.shape == self._gradients[index, value].shape
        ]
        terms += self._outside if index == len(self._samples) - 1 else []
        products = [(root * gradient.conj()).real.sum() for root, gradient in terms]
        return sum(products[1:], products[0]) if products else None

    @property
    def has_gradients(self) -> bool:
        return bool(self._gradients or self._outside)

    def confirmed(self, proportion: float) -> float:
        """Given `self.proportion` as a number, return the factor that the gradients need, or raise a `Doubt`."""
        if proportion == 1 or (proportion and self._joins.timing is Timing.UP_TO_A_FACTOR):
            return proportion
        timing = Timing.UP_TO_A_FACTOR if proportion else Timing.LATE
        raise Doubt("the gradient of the loss cannot be known from the first micro-batch", timing=timing)

    def earliest_timing(self) -> Timing:
        """Return the earliest timing that would have worked. Call this after a batch with `Timing.LATE`."""
        try:
            forecast = self._forecast()
        except Doubt:
            return Timing.LATE
        factor = float(proportion({name: forecast.get(name) for name in self._leaves}, self._gradients))
        return Timing.EARLY if factor == 1 else Timing.UP_TO_A_FACTOR if factor else Timing.LATE

    def _forecast(self) -> dict[Leaf, Tensor]:
        try:
            assembly = Assembly(self._joins, self._shares[:1], self._samples)
            forecast = self._differentiate(assembly, self._run_whole(assembly, False))[0]
        except Doubt:
            raise
        except Exception as error:
            raise Doubt(f"the first micro-batch cannot stand for all: {error!r}", timing=Timing.LATE) from error
        # An infinity or a NaN could never be subtracted from the accumulated gradients again. Zeros fail the test.
        return {name: gradient.nan_to_num(0.0, 0.0, 0.0) for name, gradient in forecast.items()}

    def _conclude(self, checked: frozenset[Hashable] | None) -> None:
        assembly = Assembly(self._joins, self._shares, self._samples)
        whole = self._run_whole(assembly, True)
        seen = whole.whole_pass
        common = seen.feeds | assembly.observations
        found = [
            common
            | doubts.differences(share, seen.share, seen.path_before_tail)
            | doubts.disagreements(share, self._shares[0])
            for share in self._shares
        ]
        self._observe(dict(enumerate(found)), checked)
        if self._objective is not None:
            gradients, outside = self._differentiate(assembly, whole)
            self._leaves = list(assembly.leaves)
            if self._joins.timing is Timing.LATE:
                self._gradients = gradients
            else:
                self.proportion = proportion({name: self._gradients.get(name) for name in self._leaves}, gradients)
            self._outside = [
                (tensor, gradient / (self.proportion + (self.proportion == 0))) for tensor, gradient in outside
            ]
        self.whole = whole

    def _observe(self, by_micro_batch: Mapping[int, set[Hashable]], checked: frozenset[Hashable] | None) -> None:
        for index, found in by_micro_batch.items():
            self.observations |= found
            if checked is not None and (new := found - checked):
                # If the check can try only a few micro-batches, it also needs one that behaves differently.
                others = sorted(by_micro_batch, key=lambda other: len(new & by_micro_batch[other]))
                reason = doubts.describe(min(new, key=repr))
                raise Doubt(reason, unchecked=new, micro_batches=dict.fromkeys([index, others[0]]))

    def _differentiate(
        self, assembly: Assembly, whole: WholeRun
    ) -> tuple[dict[Leaf, Tensor], list[tuple[Tensor, Tensor]]]:
        """Return the objective's gradients with respect to the joins, and to the parameters that the tail reads."""
        assert self._objective is not None
        own, weight = sum(self._samples), 1.0
        if self._gather is not None:
            assert whole.whole_pass.ancestry is not None
            origins = whole.whole_pass.ancestry.origins
            others = self._gather((own, assembly.totals, origins))
            weight = (own + sum(samples for samples, _, _ in others)) / own
            matched = [under_own_keys(totals, theirs, origins) for _, totals, theirs in others]
            pool = Pool(matched, 1 / weight if self._joins.pooling == "shares" else 1.0)
            assembly = assembly.pooled(pool)
            whole = self._run_whole(assembly, False)
            self.pooled_output = whole.output
        loss, leaves, outside = self._objective(whole.output), assembly.leaves, list(whole.whole_pass.outside.values())
        if loss is None or (loss.requires_grad and not (leaves or outside)):
            return {}, []
        found = torch.autograd.grad(loss, [*leaves.values(), *outside] or loss, allow_unused=True)
        # Replicas' gradients are later weighted by their samples. Those of pooled totals must be summed, so undo that.
        gradients = {
            name: gradient * weight if name[1][0] in assembly.totals else gradient
            for name, gradient in zip(leaves, found, strict=False)
            if gradient is not None
        }
        return gradients, [pair for pair in zip(outside, found[len(leaves) :], strict=True) if pair[1] is not None]


def proportion(forecast: Mapping[Leaf, Tensor | None], actual: Mapping[Leaf, Tensor]) -> Tensor | float:
    """Return the one factor by which the actual gradients differ from the forecast, or 0. This reads no device."""
    pairs = []
    for name, guess in forecast.items():
        if (known := actual.get(name, guess)) is not None:  # a missing gradient counts as zeros
            zeros = torch.zeros_like(known)
            pairs.append((zeros if guess is None else guess, actual.get(name, zeros)))
    if not pairs:
        return 1.0
    if any(a.shape != b.shape for a, b in pairs):
        return 0.0
    expected, found = (torch.cat([pair[side].flatten() for pair in pairs]) for side in (0, 1))
    is_right = torch.isclose(expected, found, rtol=_TOLERANCE, atol=0).all()
    wide = torch.promote_types(expected.dtype, torch.float64)
    expected, found = expected.to(wide), found.to(wide)
    factor = (torch.vdot(expected, found) / torch.vdot(expected, expected)).real
    fits = factor.isfinite() & torch.isclose(expected * factor, found, rtol=_TOLERANCE, atol=0).all()
    return torch.where(is_right, 1.0, torch.where(fits, factor, 0.0))


def _take_roots(share: Share) -> dict[ValueKey, tuple[Tensor, Count]]:
    """Return the joins that need gradients, and detach them in `share`, so that it does not keep the graph alive."""
    roots = {}
    for key, kept in share.kept.items():
        roots.update({(key, at): (tensor, kept.size) for at, tensor in kept.tensors.items() if tensor.requires_grad})
        values = {at: tensor.detach().requires_grad_(tensor.requires_grad) for at, tensor in kept.tensors.items()}
        share.kept[key] = kept._replace(tensors=values)
    return roots
