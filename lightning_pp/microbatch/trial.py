"""Run a step on a batch and on its micro-batches, uncut and with no lasting effect, for the split check."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pp.microbatch.assembly import Assembly
from lightning_pp.microbatch.draws import Draws
from lightning_pp.microbatch.joined_batch import WholeRun
from lightning_pp.microbatch.sketches import Sketch
from lightning_pp.microbatch.splitting import MicroBatch
from lightning_pp.microbatch.tracing import Trace, TracedPass
from lightning_pp.microbatch.whole_pass import WholePass
from lightning_pp.planning.dry_run import own_gradients
from lightning_pp.replay.batch_draws import BatchDraws, Seeding
from lightning_pp.replay.intercept import Handler, Interceptor
from lightning_pp.replay.joins import Share
from lightning_pp.replay.plan import Route
from lightning_pp.replay.tape import Tape, ValueKey
from lightning_pp.state.views import ModuleState
from lightning_pp.utilities.fingerprints import Fingerprint
from lightning_pp.utilities.rng_state import RngState, derive_seed
from lightning_pp.utilities.trees import fresh_copy, reachable_tensors

WHOLE = -1  # the view of the module in which the whole pass runs
_LATEST = 16  # how many of an attribute's tensors are compared, since a list may hold a whole epoch's


class Ran(NamedTuple):
    output: Any
    notes: list[Any]
    trace: Trace
    share: Share
    effects: dict[str, list[Sketch]]  # what it left on the module, by name


@dataclass
class Gradients:
    of_outputs: dict[ValueKey, Sketch] = field(default_factory=dict)  # the gradients of layers' outputs
    of_parameters: dict[str, Fingerprint] = field(default_factory=dict)


class Trial:
    def __init__(
        self,
        step: Callable[[Any], Any],
        whole: Any,
        parts: Sequence[MicroBatch],
        seed: int,
        interceptor: Interceptor,
        rng: RngState,
    ) -> None:
        self.whole, self.parts, self.samples = whole, parts, [part.samples for part in parts]
        self.draws = Draws()
        self.effects: dict[str, list[Sketch]] = {}  # what the latest whole pass left on the module
        self._step, self._seed, self._interceptor, self._rng = step, seed, interceptor, rng
        self._arrived: dict[int | None, dict[ValueKey, Sketch]] = defaultdict(dict)  # by part
        self._folded: dict[Any, Fingerprint] = {}

    @contextlib.contextmanager
    def on(self, route: Route, gain: float = 1.0) -> Iterator[None]:
        """Enter this around runs on `route`. Their gradients are scaled by `gain`, which is undone on reading."""
        root = self._interceptor.root
        layers = route.layers.modules(root)
        names = {name for name, _ in root.named_parameters() if torch.is_grad_enabled()}
        with self._interceptor.installed(layers), own_gradients(root, names, self.draws.paused) as self._folded:
            self._route, self.gain = route, gain
            self._state = ModuleState(route.outline(root, everywhere=True))
            self._arrived.clear()
            try:
                with self._state.on_trial():
                    yield
            finally:
                del self._state
                self._interceptor.leftovers.take_back()

    def run(self, part: int | None, rows: Callable[[ValueKey], bool] | None = None) -> Ran:
        """Trace a part, or the whole if `part` is None. With `rows`, test backwards on the outputs that it selects."""
        route, state, notes = self._route, self._state, list[Any]()
        data = fresh_copy(self.whole if part is None else self.parts[part].data)
        seeding = self._seeding(BatchDraws(route.batch_draws.sites, on_host=True), part)
        on_gradient = None if rows is None else functools.partial(self._take_gradient, part)
        traced = TracedPass(
            route, 0, Tape(), [], {}, state, self._rng, seeding, draws=self.draws, on_gradient=on_gradient
        )
        traced.rows, traced.gain = rows or traced.rows, self.gain
        state.restart(0, like=0, within=route.joins.split_metrics if route.joins and part else ())
        with state.view(0), self._interceptor.handled_by(traced, notes):
            with self.draws.running(() if part is None else self.samples, part or 0):
                output = traced.run(self._step, data)
            trace = traced.trace
            trace.returned = traced.sources_of(reachable_tensors(output))
            trace.results = trace.returned + traced.sources_of(state.changed_tensors())
            effects = self._effects() if part is None else {}
        return Ran(output, notes, trace, traced.share, effects)

    def run_plainly(self, part: int | None) -> Any:
        """Run a part, or the whole, with its full autograd graph, on the module as the previous part left it."""
        data = fresh_copy(self.whole if part is None else self.parts[part].data)
        self._seeding(BatchDraws(on_host=True), part)
        draws = self.draws.running(() if part is None else self.samples, part or 0)
        with self._state.view(0), self._interceptor.handled_by(Handler(), []), draws:
            return self._step(data)

    def run_whole_pass(self, assembly: Assembly, is_final: bool, part: int | None = None) -> WholeRun:
        """Run the whole pass. With `part`, run it like a replica that has only that part's samples."""
        route, state, notes = self._route, self._state, list[Any]()
        assert route.joins is not None
        # The real pass cannot repeat what the host's generators have drawn for each micro-batch, nor may this one.
        whole_pass = WholePass(route, assembly, state.modules, self._seeding(route.batch_draws, None), self._at)
        state.restart(WHOLE, like=0, within=route.joins.split_metrics)
        data = fresh_copy(self.whole if part is None else self.parts[part].data)
        with state.view(WHOLE), self._interceptor.handled_by(whole_pass, notes):
            with self.draws.running(follows_host=route.batch_draws.on_host):
                output = whole_pass.run(self._step, data, state.changed_tensors)
            if is_final:
                self.effects = self._effects()
        return WholeRun(output, notes, whole_pass)

    def changed_buffer(self) -> str | None:
        """Return the name of a buffer that a layer has changed by itself since the runs began."""
        return next(iter(self._state.rewritten_by_layers()), None)

    def take_gradients(self) -> tuple[Gradients, list[dict[ValueKey, Sketch]]]:
        """Return and clear the gradients: those of the whole's outputs and all parameters, then each part's."""
        names = self._interceptor.root.named_parameters()
        folded = {name: self._folded[p].times(1 / self.gain) for name, p in names if p in self._folded}
        whole = Gradients(self._arrived[None], folded)
        parts = [self._arrived[index] for index in range(len(self.parts))]
        self._arrived.clear()
        self._folded.clear()
        return whole, parts

    def _at(self, key: Any) -> None:
        self.draws.place = key

    def _seeding(self, draws: BatchDraws, part: int | None) -> Seeding:
        return Seeding(self._rng, draws, derive_seed(self._seed, "trial", str(part)), self._seed)

    def _take_gradient(self, part: int | None, value: ValueKey, gradient: Tensor) -> None:
        with self.draws.paused():
            arrived, sketch = self._arrived[part], Sketch.of(gradient / self.gain)
            arrived[value] = arrived[value].plus(sketch) if value in arrived else sketch

    def _effects(self) -> dict[str, list[Sketch]]:
        tensors = {name: reachable_tensors(value)[-_LATEST:] for name, value in self._state.side_effects().items()}
        return {name: list(map(Sketch.of, found)) for name, found in tensors.items()}
