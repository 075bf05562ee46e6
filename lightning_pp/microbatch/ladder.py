"""Choose the cheapest way to run a step that still gives the whole batch's results, and plan the step for it.

The ways form a ladder of four *rungs*: a mean over samples, sums with known denominators, last lines that need all
samples, and lockstep on the unsplit batch. This module repeats the split check until it settles on one. If the check
fails, the batch stays whole, or, where the user has asked for micro-batches, each is a batch of its own.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from lightning_pp._compat.patching import switched
from lightning_pp._compat.torch_internals import NEEDS_VALUES, FakeTensor
from lightning_pp.errors import LeakError, PipelineError, UncuttableError, UnplannedError
from lightning_pp.microbatch import comparison, doubts
from lightning_pp.microbatch.check import MustOpen, SplitCheck, Subject, Unsplittable
from lightning_pp.microbatch.doubts import Doubt
from lightning_pp.microbatch.splitting import MicroBatch, Splitter
from lightning_pp.microbatch.trial import Trial
from lightning_pp.microbatch.verdict import DECLARE, KEEP_APART, Policy, Rung, Verdict, does_not_fit
from lightning_pp.placeholders.terms import has_any, ruled_out
from lightning_pp.planning.probe import Findings
from lightning_pp.planning.step_planner import MOST_VISITS, Exploration, Joining, StepPlanner, on_trial
from lightning_pp.planning.visits import turns_of
from lightning_pp.replay.chunks import Start
from lightning_pp.replay.intercept import Interceptor
from lightning_pp.replay.joins import Share
from lightning_pp.replay.plan import LayerMap, Plan, Request, Route
from lightning_pp.state.views import SideEffects
from lightning_pp.utilities.call_sites import described
from lightning_pp.utilities.layers import find_layers, openable
from lightning_pp.utilities.rng_state import RngState

# An evaluation step that comes back to a segment more often is generating, which a pipeline only slows down.
MOST_EVALUATION_VISITS = 4
_ALWAYS_AFFORDABLE = 32 * 2**20  # bytes that a check may use, however little a dry run does
_MOST_COSTLY = 8  # micro-batches in a check that needs more than that
_COPIES = 4  # how many copies of its largest value a micro-batch keeps in a check


class Step(Subject, Protocol):
    """The ladder needs this interface from one batch of one kind of step."""

    name: str
    policy: Policy
    splitter: Splitter
    batch_seed: int

    def seed(self, index: int) -> int: ...
    def step(self, data: Any) -> Any: ...
    def dry_run(self, micro_batch: MicroBatch, output: Any) -> Start | None:
        """Take a micro-batch's output in a dry run, without logging or keeping it. Return what starts its backward."""


@dataclasses.dataclass
class OneMicroBatch:
    """This adapter presents one micro-batch as the work that a `StepPlanner` runs."""

    task: Step
    micro_batch: MicroBatch
    index: int

    def __post_init__(self) -> None:
        self.batch_seed = self.task.batch_seed

    def data(self, index: int) -> Any:
        return self.micro_batch.data

    def seed(self, index: int) -> int:
        return self.task.seed(self.index)

    def step(self, data: Any) -> Any:
        return self.task.step(data)

    def finish(self, index: int, output: Any, share: Share | None) -> Start | None:
        return self.task.dry_run(self.micro_batch, output)


class Climb(NamedTuple):
    verdict: Verdict
    exploration: Exploration | None  # the planning of one micro-batch, or None if that failed
    is_lasting: bool = True  # if this batch must stay whole: whether all later ones must too


class Ladder:
    """A ladder needs the whole model. It leaves the model and the RNG state as it found them."""

    def __init__(
        self,
        task: Step,
        batch: Any,
        micro_batches: Sequence[MicroBatch],
        interceptor: Interceptor,
        rng: RngState,
        request: Request,
        is_large: bool = False,
    ) -> None:
        self._is_large = is_large
        self._task, self._batch, self._micro_batches = task, batch, micro_batches
        self._interceptor, self._rng, self._request, self._root = interceptor, rng, request, interceptor.root
        self._exploration: Exploration | None = None
        self._check: SplitCheck | None = None

    def climb(self, plan: Plan | None, route: Route | None, known: Joining, doubt: Doubt | None, focus: int) -> Climb:
        """Run the split check, on the micro-batch `focus` and on as many others as fit."""
        chosen = [*(doubt.micro_batches if doubt else ()), focus]
        self._exploration = self._check = None
        try:
            with _exact_products():
                if self._task.policy is Policy.WARNED:
                    self._exploration = self._explore(plan, route, known, chosen[0])
                    return self._apart(Unsplittable("the step depends on how a batch is split", ""), chosen)
                return self._checked(plan, route, known, doubt, chosen)
        except Unsplittable as refusal:
            return self._unsplit(refusal, chosen)
        except Exception as error:
            is_final = isinstance(error, (PipelineError, *NEEDS_VALUES)) and self._exploration is None
            if is_final or isinstance(error, UncuttableError):
                raise  # no plan can be made, whatever the batch
            raising = Unsplittable(f"on micro-batches {described(error)}", _ANY_SIZE)
            return self._unsplit(raising, chosen)._replace(is_lasting=False)

    def _checked(
        self, plan: Plan | None, route: Route | None, known: Joining, doubt: Doubt | None, chosen: list[int]
    ) -> Climb:
        task, probed = self._task, chosen[:1]
        joining = known if known.joins else known._replace(terms=known.terms or {})
        while True:
            explorations = [self._explore(plan, route, joining, index) for index in probed]
            self._exploration = explorations[0]._replace(opened=set().union(*(e.opened for e in explorations)))
            plan, opened, findings, terms = self._exploration
            self._refuse_long_loop(plan, findings)
            if (opened, terms) != (joining.opened, joining.terms):  # the calls have other keys now
                joining = Joining(None, joining.draws, frozenset(opened), terms=terms)
            largest = max(findings.largest, findings.profile.activations.max(initial=0))
            trial, indices = self._trial(chosen, findings, _COPIES * largest)
            growth = sum(each.samples for each in self._micro_batches) / sum(trial.samples)
            self._check = check = SplitCheck(task, trial, self._root, findings.rounding, growth, self._request.stages)
            try:
                with on_trial(self._root, self._rng):
                    passed = check.run(self._uncut(joining, [e.findings for e in explorations]), joining.joins, doubt)
                if not (passed.joins.only_logs and has_any(terms)):
                    break
                joining = Joining(None, joining.draws, joining.opened)  # moving a term changes the gradients' last bits
            except MustOpen as more:
                joining = Joining(None, joining.draws, joining.opened | more.layers, terms=terms)
            except UnplannedError as error:  # the step takes another path than on the micro-batch that was probed
                if probed != indices:
                    probed = indices
                elif isinstance(error, LeakError) and (layer := openable(self._root, [error.layer])):
                    joining = Joining(None, joining.draws, joining.opened | layer, terms=terms)
                elif has_any(terms):
                    joining = Joining(None, joining.draws, joining.opened, terms=ruled_out(terms))
                else:
                    raise
        joins = passed.joins
        # With other terms the step makes other calls. If one is still unchecked, the next attempt will say so.
        has_same_terms = (joining.terms or {}) == (known.terms or {})
        if doubt and has_same_terms and (unseen := doubt.unchecked - joins.checked):
            if growth > 1 or not all(map(doubts.may_be_a_loggers, unseen)):
                return self._unsplit(Unsplittable(str(doubt), _ANY_SIZE), chosen)._replace(is_lasting=False)
            joins = dataclasses.replace(joins, checked=joins.checked | unseen)
        said = [
            f"`{task.name}` logs {key!r} as a mean over micro-batches, which is not the whole batch's value: {cause} "
            "needs too much of all samples at once. Compute it from sums and means, or with a torchmetrics `Metric`."
            for key, cause in passed.inexact_logs.items()
        ]
        if task.pools and not (joins.pooling or joins.only_logs or passed.rung is Rung.MEAN):
            said.append(
                f"The loss of `{task.name}` is not a function of sums and counts, so each replica computes it from its "
                "own samples, as under DDP. It depends on the number of replicas, in spite of the AlignedDataModule."
            )
        joining = joining._replace(joins=joins, draws=passed.draws)
        if joins.only_logs:
            verdict = Verdict(
                Rung.APART, "the step returns a `loss_weight`", "", joining._replace(draws=known.draws, terms=None)
            )
            return Climb(dataclasses.replace(verdict, warnings=tuple(said)), self._exploration)
        if passed.rung is Rung.TAIL:
            joining = joining._replace(recomputes=joining.recomputes or self._whole_bytes(False) > self._request.memory)
        return Climb(
            Verdict(passed.rung, passed.reason, "", joining, tuple(said), passed.is_tentative), self._exploration
        )

    def _refuse_long_loop(self, plan: Plan, findings: Findings) -> None:
        """Raise for a long loop over the stages: each chunk replays all earlier ones, so the time is quadratic."""
        turns = turns_of(self._root, plan, findings.calls)
        is_loop = len(turns) > 2 * len(plan.placement) and self._task.policy is Policy.FREE
        if is_loop and findings.profile.replay_share(turns) > 0.5 and self._whole_bytes(False) <= self._request.memory:
            raise Unsplittable(
                f"it goes back and forth between the stages {len(turns)} times, which is slower in micro-batches",
                "To let them overlap all the same, state `micro_batches`.",
            )

    def require_room_for_whole(self, verdict: Verdict, cause: Exception | None = None) -> None:
        needed, memory = self._whole_bytes(at_least=True), self._request.memory
        if needed > memory:
            detail = f"a stage would need at least {needed / 2**20:,.1f} of its {memory / 2**20:,.1f} MiB"
            raise PipelineError(does_not_fit(self._task.name, verdict, detail)) from cause

    def _whole_bytes(self, at_least: bool) -> float:
        """Estimate a stage's bytes with the whole batch's activations. `at_least` leaves out the optimizer's state."""
        if self._exploration is None or not self._task.training:
            return 0.0
        plan, _, findings, _ = self._exploration
        weights = [(p.nbytes, p.nbytes * p.requires_grad) for p in self._root.parameters()]
        held, trained = (sum(column) for column in zip(*weights, strict=True)) if weights else (0, 0)
        resting = held + trained if at_least else findings.profile.resting_bytes(held, trained, self._request)
        activations = findings.profile.activations.sum() * len(self._micro_batches)
        return resting / plan.stages + activations / plan.stages

    def _unsplit(self, refusal: Unsplittable, chosen: list[int]) -> Climb:
        """Keep the batch whole, unless the user has asked for micro-batches."""
        task = self._task
        states_weight = self._check is not None and self._check.states_weight
        may_be_misread = refusal.is_misread or task.splitter.has_two_readings(self._batch)
        is_asked = (
            states_weight or task.policy is Policy.WARNED or (task.policy is Policy.STATED and not may_be_misread)
        )
        if is_asked and self._exploration is not None:
            with contextlib.suppress(Exception), _exact_products():  # micro-batches that raise are tried whole
                return self._apart(refusal, chosen)
        remedy = DECLARE if may_be_misread else refusal.remedy
        return Climb(Verdict(Rung.WHOLE, str(refusal), f"{remedy} Or {KEEP_APART}."), self._exploration)

    def _apart(self, refusal: Unsplittable, chosen: list[int]) -> Climb:
        """Treat each micro-batch as a batch of its own, and warn of what that does to the gradient."""
        assert self._exploration is not None
        task, findings = self._task, self._exploration.findings
        trial, _ = self._trial(chosen, findings, findings.profile.activations.sum())
        route = self._uncut(Joining(opened=frozenset(self._exploration.opened)), [findings])
        with on_trial(self._root, self._rng):
            error = comparison.error_of_accumulation(trial, route, task)
        tolerance = comparison.gradient_tolerance(comparison.tolerance_for(findings.rounding))
        is_off = error is not None and error > tolerance
        is_users_choice = task.policy is Policy.WARNED or (self._check is not None and self._check.states_weight)
        if is_users_choice and not is_off and not (self._check and self._check.has_logs):
            return Climb(Verdict(Rung.APART), self._exploration)
        samples = sum(trial.samples)
        size = "" if error is None else f" On {samples} samples, its gradient is {error:.1%} off the whole batch's."
        option = "micro_batches`, `micro_batch_size` and `split_batch" if task.training else "evaluation_micro_batches"
        way_out = f" For the whole batch's results, leave out `{option}`, or ask for one micro-batch."
        message = f"`{task.name}` takes each micro-batch as a batch of its own, but {refusal}.{size}"
        message += "" if is_users_choice else way_out
        return Climb(Verdict(Rung.APART, str(refusal), warnings=(message,)), self._exploration)

    def _explore(self, plan: Plan | None, route: Route | None, joining: Joining, index: int) -> Exploration:
        work = OneMicroBatch(self._task, self._micro_batches[index], index)
        step_planner = StepPlanner(work, self._interceptor, self._rng, self._request, joining)
        return step_planner.explore(plan, route, MOST_VISITS if self._task.training else MOST_EVALUATION_VISITS)

    def _trial(self, chosen: Sequence[int], findings: Findings, bytes_of_one: float) -> tuple[Trial, list[int]]:
        """Make a trial of as many micro-batches as fit in the memory of one's dry run, and of at least two."""
        micro_batches, task = self._micro_batches, self._task
        spare, each = min(_ALWAYS_AFFORDABLE, self._request.memory / 4), max(1, bytes_of_one)
        count = max(2, int(spare // each), min(_MOST_COSTLY, int(findings.profile.activations.sum() // each)))
        if self._is_large or any(isinstance(parameter, FakeTensor) for parameter in self._root.parameters()):
            count = 2  # each run must fetch all the weights, or has no values to show
        # One of each size comes first, since each size must be checked.
        sizes = {each.samples: index for index, each in enumerate(micro_batches)}
        other_sizes = [index for size, index in sizes.items() if size != micro_batches[chosen[0]].samples]
        indices = sorted(list(dict.fromkeys([*chosen, *other_sizes, *range(len(micro_batches))]))[:count])
        whole, parts = task.splitter.excerpt(self._batch, micro_batches, indices)
        return Trial(task.step, whole, parts, task.batch_seed, self._interceptor, self._rng), indices

    def _uncut(self, joining: Joining, findings: Sequence[Findings]) -> Route:
        layers = find_layers(self._root, joining.opened)
        layer_map = LayerMap(dict.fromkeys(layers), joining.opened, frozenset(layers), terms=joining.terms)
        effects = functools.reduce(SideEffects.plus, (each.effects for each in findings), SideEffects())
        return Route((0,), (0,), layer_map, effects, has_strays=True, batch_draws=joining.draws)


_ANY_SIZE = "To let them overlap, make that line work on any part of a batch, of one sample too."


@contextlib.contextmanager
def _exact_products() -> Iterator[None]:
    """Switch TensorFloat-32 off, since it rounds about a thousand times as coarsely as float32."""
    convolutions, products = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    with contextlib.ExitStack() as stack:
        for backend in (convolutions, products) if torch.cuda.is_initialized() else ():
            write = functools.partial(setattr, backend, "fp32_precision")
            stack.enter_context(switched(lambda backend=backend: backend.fp32_precision, write, "ieee"))  # type: ignore[misc]
        yield
