"""Run a micro-batch uncut and then cut, in one process, and check that both runs agree.

A step is arbitrary Python, so only running it shows which values must cross each cut and where each parameter is used.
The dry run sends every live value to every later chunk, the part of the step between two cuts, and records which ones
are read. It compares results and gradients by fingerprint, since full copies may not fit in memory.
"""

import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pp._compat.batchnorm_internals import in_backward
from lightning_pp._compat.patching import patched
from lightning_pp._compat.torch_internals import no_overrides, storage_of
from lightning_pp.errors import OUT_OF_MEMORY, CutError, PipelineError
from lightning_pp.replay.bitwise import BitwiseChunks
from lightning_pp.replay.chunks import Chunks, Packet, Start, Work, Worker
from lightning_pp.replay.intercept import Interceptor, OpWatcher
from lightning_pp.replay.joins import Share
from lightning_pp.replay.passes import Handover, Pass
from lightning_pp.replay.plan import Route
from lightning_pp.replay.tape import ValueKey
from lightning_pp.state import cells
from lightning_pp.state.cells import tensor_name
from lightning_pp.state.views import Attribute, ModuleState
from lightning_pp.utilities.call_sites import described
from lightning_pp.utilities.fingerprints import Fingerprint
from lightning_pp.utilities.layers import METRICS
from lightning_pp.utilities.rng_state import RngState
from lightning_pp.utilities.trees import named_tensors

_FAR = 10**9


@dataclass
class Lessons:
    readers: dict[tuple[int, ValueKey], set[int]] = field(default_factory=dict)
    users: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))  # parameter or buffer -> chunks
    attributes: dict[int, dict[Attribute, Any]] = field(default_factory=dict)  # chunk -> sketches of its changes
    has_strays: bool = False

    @property
    def carried(self) -> set[tuple[int, Attribute]]:
        final = self.attributes[max(self.attributes)]
        return {(c, name) for c, own in self.attributes.items() for name in own if own[name] == final.get(name)}


@dataclass
class _Impression:
    layers: dict[str, Fingerprint] = field(default_factory=dict)
    results: dict[str, Fingerprint] = field(default_factory=dict)
    gradients: dict[str, Fingerprint] = field(default_factory=dict)


@dataclass
class DryRunner:
    work: Work
    interceptor: Interceptor
    rng: RngState
    rounding: float
    unshared: Collection[str]  # parameters that only one layer call uses

    def dry_run(self, route: Route) -> Lessons:
        """Raise CutError unless the cut step gives the uncut step's results and gradients."""
        uncut, rounding = _uncut(route), 0.0 if route.bitwise else self.rounding
        expected, _ = self._run(uncut)
        try:
            actual, lessons = self._run(route)
        except (PipelineError, *OUT_OF_MEMORY):
            raise
        except Exception as error:
            raise CutError(
                f"The cut step fails where the uncut step does not: {described(error)}. Look for state that is kept "
                "outside the module, or choose other cuts with `PPAlignStrategy(cuts=[...])`."
            ) from error
        if (difference := _first_difference(expected, actual, rounding)) is None:
            return lessons
        if repeated := _first_difference(expected, self._run(uncut)[0], rounding):
            raise CutError(
                f"Two runs of the step on one micro-batch differ in {repeated}, so its chunks would disagree. Draw "
                "random numbers from torch, `random` or `numpy.random`, and keep changing state in attributes of the "
                "module." + " For `bitwise=True` on a GPU, set `Trainer(deterministic=True)`." * route.bitwise
            )
        raise CutError(
            f"The cut step differs from the uncut step, first in {difference}. Choose other cuts with "
            "`PPAlignStrategy(cuts=[...])`, and look there for state that is kept outside the module."
        )

    def lagging_state(self, route: Route) -> list[str]:
        """Name the state that the step changes after a cut, if cutting changes a second micro-batch's results."""
        modules, effects = dict(self.interceptor.root.named_modules()), route.effects
        paths = effects.glue_writes | {path for path in effects.watched if (0, path) not in effects.carried}
        suspects = {tensor_name(path) for path in paths if not isinstance(modules[path[0]], METRICS)}
        if not suspects or route.is_joined:  # joined micro-batches all start alike
            return []
        try:
            expected, actual = (self._run(each, forwards=2)[0] for each in (_uncut(route), route))
        except CutError:  # the second micro-batch takes another path, which will be planned when it runs
            return []
        is_lagging = _first_difference(expected, actual, self.rounding) or self._reads_late_numbers(route, modules)
        return sorted(suspects) if is_lagging else []

    def _reads_late_numbers(self, route: Route, modules: Mapping[str, nn.Module]) -> bool:
        """Try far values of the numbers that later chunks change, since a counter may matter only past a threshold."""
        unaware: dict[int, list[tuple[nn.Module, str, Any]]] = defaultdict(list)  # by how many chunks miss the change
        for name, key in route.effects.watched:
            stale = [c for c in range(len(route.segments) - 1) if (c, (name, key)) not in route.effects.carried]
            is_number = type(value := vars(modules[name]).get(key)) in (bool, int, float)
            if stale and is_number and not isinstance(modules[name], METRICS):
                unaware[stale[-1] + 1].append((modules[name], key, value))
        for chunks, numbers in unaware.items():
            expected = self._sent_by_first(chunks, route)
            for far in (0, _FAR):
                try:
                    with patched([(owner, key, type(value)(far)) for owner, key, value in numbers]):
                        actual = self._sent_by_first(chunks, route)
                except OUT_OF_MEMORY:
                    raise
                except Exception:
                    return True
                if _first_difference(expected, actual, self.rounding):
                    return True
        return False

    def _sent_by_first(self, count: int, route: Route) -> _Impression:
        root = self.interceptor.root
        try:
            with self.interceptor.installed(route.layers.modules(root)):
                state = ModuleState(route.outline(root, everywhere=True))
                with state.on_trial():
                    worker = _DryRun(route, self.work, self.interceptor, state, self.rng)
                    packets = _forward(worker, range(count + 1), count)[count].values()
                    sent = (tensor for packet in packets for tensor in packet.tensors if tensor.is_floating_point())
                    return _Impression(results={"what crosses a cut": Fingerprint.of(list(sent))})
        finally:
            self.interceptor.leftovers.take_back()

    def _run(self, route: Route, forwards: int = 1) -> tuple[_Impression, Lessons]:
        try:
            return self._run_once(route, forwards)
        finally:
            self.interceptor.leftovers.take_back()

    def _run_once(self, route: Route, forwards: int) -> tuple[_Impression, Lessons]:
        impression, root = _Impression(), self.interceptor.root

        def tap(path: str, result: Any) -> None:
            if self.interceptor.in_step and path not in route.layers.opened:
                with no_overrides():
                    impression.layers.setdefault(f"the output of `{path}`", Fingerprint.of(result))

        with self.interceptor.installed(route.layers.modules(root), tap), own_gradients(root, self.unshared) as folded:
            state = ModuleState(route.outline(root, everywhere=True))
            dry_run = _DryRun(route, _Observed(self.work, impression), self.interceptor, state, self.rng)
            # With no homes given, every parameter's gradient travels back to chunk 0, which is the longest way.
            bitwise = BitwiseChunks(dry_run, {}, root) if route.bitwise else None
            chunks = range(len(route.segments))
            with state.on_trial():
                for _ in range(forwards):
                    _forward(bitwise or dry_run, chunks)
                with state.view(chunks[-1]):
                    impression.results |= {f"`{name}`": Fingerprint.of(v) for name, v in state.side_effects().items()}
                impression.results["what it logs"] = Fingerprint.of(list(dry_run.notes.values()))
                if torch.is_grad_enabled() and forwards == 1:
                    _backward(bitwise or dry_run, chunks)
                # Follow the backward's order, so that the first gradient to differ is the nearest to the cause.
                for name, parameter in reversed(list(root.named_parameters())):
                    gradient = Fingerprint.of(bitwise.gradients.get(name) if bitwise else parameter.grad)
                    impression.gradients[f"the gradient of `{name}`"] = folded[parameter].plus(gradient)
        return impression, dry_run.lessons


def _forward(worker: Worker, chunks: range, count: int | None = None) -> dict[int, dict[int, Packet]]:
    """Run the first `count` chunks, or all. Return the packets that wait for the others."""
    mail: dict[int, dict[int, Packet]] = defaultdict(dict)
    for chunk in chunks[:count]:
        packets = worker.forward(chunk, 0, mail.pop(chunk, {}), chunks[chunk + 1 :])
        for target, packet in zip(chunks[chunk + 1 :], packets, strict=True):
            mail[target][chunk] = packet
    return mail


def _backward(worker: Worker, chunks: range) -> None:
    mail: dict[int, dict[int, Packet]] = defaultdict(dict)
    for chunk in reversed(chunks):
        for target, packet in enumerate(worker.backward(chunk, 0, mail.pop(chunk, {}), chunks[:chunk])):
            mail[target][chunk] = packet
        worker.weights(chunk, 0)


@contextlib.contextmanager
def own_gradients(
    root: nn.Module, unshared: Collection[str], around: Callable[[], Any] = contextlib.nullcontext
) -> Iterator[dict[nn.Parameter, Fingerprint]]:
    """Set existing gradients aside. Turn new ones of `unshared` parameters into fingerprints at once to save memory."""
    before = {parameter: parameter.grad for parameter in root.parameters()}
    folded: dict[nn.Parameter, Fingerprint] = defaultdict(Fingerprint)

    def fold(parameter: nn.Parameter) -> None:
        with around(), torch.autocast(parameter.device.type, enabled=False):
            folded[parameter], parameter.grad = folded[parameter].plus(Fingerprint.of(parameter.grad)), None

    trained = [p for name, p in root.named_parameters() if p.requires_grad and name in unshared]
    hooks = [parameter.register_post_accumulate_grad_hook(fold) for parameter in trained]
    try:
        for parameter in before:
            parameter.grad = None
        yield folded
    finally:
        for hook in hooks:
            hook.remove()
        for parameter, gradient in before.items():
            parameter.grad = gradient


def _uncut(route: Route) -> Route:
    """Return the route of the step as it is written, with its weight terms in their places."""
    layers = dataclasses.replace(route.layers, terms=None)
    return dataclasses.replace(
        route, segments=(0,), placement=(0,), layers=layers, defers=False, recomputed=frozenset(), joins=None
    )


class _Observed:
    """This wrapper of `Work` takes a fingerprint of the step's output."""

    def __init__(self, work: Work, impression: _Impression) -> None:
        self.data, self.seed, self.step = work.data, work.seed, work.step
        self.batch_seed = work.batch_seed
        self._work, self._impression = work, impression

    def finish(self, index: int, output: Any, share: Share | None) -> Start | None:
        self._impression.results["its output"] = Fingerprint.of(output)
        start = self._work.finish(index, output, share)
        return start and Start(start.loss, lambda loss: loss.backward())


class _DryRun(Chunks):
    """This worker sends every live value to every later chunk, and records which of them are read."""

    def __init__(self, route: Route, work: Any, interceptor: Interceptor, state: ModuleState, rng: RngState) -> None:
        super().__init__(route, work, interceptor, state, rng)
        self.lessons = Lessons()
        self._senders: dict[ValueKey, int] = {}
        self._constants: set[ValueKey] = set()  # the values that have no gradient
        self._reads: set[tuple[int, ValueKey]] = set()

    def forward(self, chunk: int, index: int, inbox: Mapping[int, Packet], targets: Sequence[int]) -> list[Packet]:
        """A term may leave a view of its weight alive. Send a copy, or unpacking it would count as a use."""
        packets, terms = super().forward(chunk, index, inbox, targets), self._route.layers.terms or {}
        weights = {storage_of(p) for name, p in self._interceptor.root.named_parameters() if terms.get(name)}
        return [
            Packet(header, [tensor.clone() if storage_of(tensor) in weights else tensor for tensor in tensors])
            for header, tensors in packets
        ]

    def _is_sent(self, chunk: int, target: int, key: ValueKey, handover: Handover) -> bool:
        if self._route.bitwise:
            self._senders.setdefault(key, chunk)
            self.lessons.readers.setdefault((chunk, key), set())
            return target == chunk + 1
        if handover.offers[key].as_of != chunk:  # only relayed
            return False
        self._senders[key] = chunk
        is_constant = key[1] >= 0 and not handover.offers[key].tensor.requires_grad
        self._constants.add(key) if is_constant else self._constants.discard(key)
        self.lessons.readers.setdefault((chunk, key), set())
        return True

    @contextlib.contextmanager
    def _around(self, chunk: int, current: Pass | None) -> Iterator[None]:
        # Some operators take another path when they are watched, so watch the uncut run and recomputations too.
        if current is None or in_backward():
            with OpWatcher(lambda op, inputs, args, kwargs: op(*args, **kwargs)):
                yield
            return
        root = self._interceptor.root
        names = defaultdict(list)
        for name, tensor in named_tensors(root):
            names[storage_of(tensor)].append(name)

        def read(tensor: Tensor) -> None:
            current.values.require(tensor)
            storage = storage_of(tensor)
            if key := current.values.received.get(storage):
                for sender, reader in itertools.pairwise(self._hops(key, chunk)):
                    self.lessons.readers.setdefault((sender, key), set()).add(reader)
            for name in names.get(storage, ()):
                self.lessons.users[name].add(chunk)

        def run(op: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
            with no_overrides():
                for tensor in inputs:
                    read(tensor)
                return op(*args, **kwargs)

        # Left in place, it would form a cycle that keeps the pass's tensors alive, and they would be searched for.
        with patched([(current, "on_read", read)]), OpWatcher(run):
            yield
        self.lessons.has_strays |= current.stray is not None
        changed = self._state.changed_attributes()
        self.lessons.attributes[chunk] = {name: cells.sketch(value) for name, value in changed.items()}
        if chunk == self._last:
            self._refuse_split_generators(changed)

    def _hops(self, key: ValueKey, chunk: int) -> Sequence[int]:
        """Return the last chunks that a value passes on its way to this one, which reads it."""
        if self._route.bitwise:
            return range(self._senders[key], chunk + 1)
        self._reads.add((chunk, key))
        # What every layer reads, such as rotary angles, goes along with the activations. That saves a message.
        is_relayed = key in self._constants and (chunk - 1, key) in self._reads
        return chunk - 1 if is_relayed else self._senders[key], chunk

    def _refuse_split_generators(self, changed: Mapping[Attribute, Any]) -> None:
        for name, value in changed.items():
            states = {own[name] for own in self.lessons.attributes.values() if isinstance(own.get(name), bytes)}
            if isinstance(value, cells.RANDOM_GENERATORS) and len(states) > 1:
                raise CutError(
                    f"The step draws from `{tensor_name(name)}` on both sides of a cut, so its chunks would disagree "
                    "on the next micro-batch. Draw from torch's, `random`'s or `numpy.random`'s global generator."
                )


def _first_difference(expected: _Impression, actual: _Impression, rounding: float) -> str | None:
    # Only the order of some sums differs between the runs.
    tolerance = min(0.05, max(1e-6, 2000 * rounding)) if rounding else 0.0

    def differing(want: dict[str, Fingerprint], got: dict[str, Fingerprint], noise: float = 0.0) -> str | None:
        for name, wanted in want.items():
            found = got.get(name, Fingerprint())
            if wanted.distance(found) > tolerance * (wanted.norm + noise):
                return f"{name} (norm {found.norm:.6g} against {wanted.norm:.6g})"
        return None

    # A gradient that should cancel to zero is only rounding error, so it is judged against the others.
    noise = 0.01 * max((gradient.norm for gradient in expected.gradients.values()), default=0.0)
    if result := differing(expected.results, actual.results):
        return differing(expected.layers, actual.layers) or result
    return differing(expected.gradients, actual.gradients, noise)
