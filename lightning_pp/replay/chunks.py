"""Run chunks forward and backward, from the packets that they receive to the packets that they send.

A chunk is the part of a step between two cuts. The schedule interleaves the chunks of many micro-batches, so each
forward must keep what its backward will need. Nothing here communicates: the caller delivers the packets.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.checkpoint import checkpoint

from lightning_pp._compat.patching import patched
from lightning_pp.errors import UnplannedError
from lightning_pp.replay.batch_draws import Seeding
from lightning_pp.replay.crossing import Receipt, copy_with_memory
from lightning_pp.replay.fast.path import FastPath
from lightning_pp.replay.fast.recorder import Recorder
from lightning_pp.replay.fast.script import Ending
from lightning_pp.replay.fast.setbacks import Setbacks
from lightning_pp.replay.intercept import Handler, Interceptor
from lightning_pp.replay.joins import Share
from lightning_pp.replay.passes import Handover, Pass
from lightning_pp.replay.plan import Route
from lightning_pp.replay.split_backward import Deferral
from lightning_pp.replay.tape import Tape, ValueKey
from lightning_pp.replay.values import Delivery, Offer
from lightning_pp.sharding.forms import Form, without_form
from lightning_pp.state.views import ModuleState
from lightning_pp.utilities.rng_state import RngState
from lightning_pp.utilities.trees import fresh_copy


class Packet(NamedTuple):
    """A packet is the content of a message. Its header seldom changes, so the transport seldom sends it."""

    header: Any
    tensors: Sequence[Tensor]


Root = tuple[Tensor, Tensor]  # a tensor, and a gradient for it that comes from no message


class Start(NamedTuple):
    """A micro-batch's backward begins by calling `run` on the result of `loss()`."""

    loss: Callable[[], Tensor | None]  # it may not be known until the other micro-batches' forwards have run
    run: Callable[[Tensor], None]


class _Manifest(NamedTuple):
    """This is the header of a forward packet, whose tensors are the labelled values followed by the RNG state."""

    labels: tuple[tuple[ValueKey, int, bool, Form | None], ...]  # a value's key, `Offer.as_of`, `requires_grad`, form
    tape: Tape | None  # only the next chunk gets it


class Work(Protocol):
    """This interface supplies a batch's micro-batches and the step to run on them."""

    @property
    def batch_seed(self) -> int: ...
    def data(self, index: int) -> Any: ...
    def seed(self, index: int) -> int: ...
    def step(self, data: Any, /) -> Any: ...
    def finish(self, index: int, output: Any, share: Share | None) -> Start | None:
        """Take the step's output. Return what starts its backward, if it has one."""


class Worker(Protocol):
    """This is the interface of a stage's forward and backward. `Chunks` and its wrappers implement it."""

    def forward(self, chunk: int, index: int, inbox: Mapping[int, Packet], targets: Sequence[int]) -> list[Packet]: ...
    def backward(
        self, chunk: int, index: int, inbox: Mapping[int, Packet], targets: Sequence[int], roots: Sequence[Root] = ()
    ) -> list[Packet]: ...
    def weights(self, chunk: int, index: int) -> None: ...
    def discard(self, chunk: int, index: int) -> None: ...


@dataclass
class _Pending:
    """A forward leaves this record for its backward."""

    receipts: dict[int, list[Receipt]] = field(default_factory=dict)  # by the chunk that sent them
    edges: dict[int, list[GradientEdge | None]] = field(default_factory=dict)  # by the chunk that they went to
    start: Start | None = None
    as_saved: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext


class Chunks:
    """This worker runs one rank's chunks for one batch."""

    def __init__(
        self,
        route: Route,
        work: Work,
        interceptor: Interceptor,
        state: ModuleState,
        rng: RngState,
        setbacks: Setbacks | None = None,
        micro_batches: int = 1,
    ) -> None:
        """With `setbacks`, the batch's `micro_batches` may take the fast path."""
        may_be_fast = route.is_followed and not route.bitwise
        self._fast = (
            FastPath(route, work, micro_batches, interceptor, state, rng, setbacks)
            if setbacks and may_be_fast
            else None
        )
        self.notes: dict[tuple[int, int], list[Any]] = {}  # by micro-batch and chunk
        self._route, self._work = route, work
        self._interceptor, self._state, self._rng = interceptor, state, rng
        self._last = len(route.segments) - 1
        self._pending: dict[tuple[int, int], _Pending] = {}
        self._deferrals: dict[tuple[int, int], Deferral] = {}

    def forward(self, chunk: int, index: int, inbox: Mapping[int, Packet], targets: Sequence[int]) -> list[Packet]:
        pending, tape = _Pending(), next((each.header.tape for each in inbox.values() if each.header.tape), Tape())
        handover: Handover | None
        if chunk < tape.next_chunk:  # the step skipped all of this chunk's layers
            _, position, deliveries = self._open(inbox, pending.receipts, chunk in self._route.recomputed)
            offers = {key: Offer(delivery.unpack(), delivery.as_of) for key, delivery in deliveries.items()}
            handover = Handover(tape, position, offers, set(offers))
        else:
            self.notes[index, chunk] = []
            ending = self._by_script(chunk, index, inbox, pending) or self._by_replay(
                chunk, index, inbox, pending, targets
            )
            if self._fast:
                self._fast.conclude(chunk, index, ending)
            handover, output, share = ending
            if chunk == self._last and self._route.is_followed:
                are_apart = self._route.is_cut and not self._route.bitwise and not self._route.is_joined
                self._state.require_foreseen(chunk, are_apart, self._route.effects.unmoved)
            if chunk == self._last:
                pending.start = self._work.finish(index, output, share)
        for receipts in pending.receipts.values():
            for receipt in receipts:
                receipt.data = None
        packets = [self._pack(chunk, target, handover, pending) for target in targets if handover]
        if torch.is_grad_enabled():
            self._pending[chunk, index] = pending
        return packets

    def backward(
        self, chunk: int, index: int, inbox: Mapping[int, Packet], targets: Sequence[int], roots: Sequence[Root] = ()
    ) -> list[Packet]:
        pending = self._pending.pop((chunk, index))
        edges: list[GradientEdge | Tensor | None] = [tensor for tensor, _ in roots]
        gradients = [gradient for _, gradient in roots]
        for source, (positions, tensors) in inbox.items():
            edges += [pending.edges[source][position] for position in positions]
            gradients += tensors
        run: Callable[[Any, Any], None] = torch.autograd.backward
        if self._route.defers:
            run = self._deferrals.setdefault((chunk, index), Deferral()).backward
        with self._state.in_backward(chunk, self._carried(chunk)), pending.as_saved():
            if pending.start is not None and (loss := pending.start.loss()) is not None:
                _start(loss, pending.start, roots, run)
            elif edges:
                run(edges, gradients)
        packets = []
        for target in targets:
            found = {at: r.gradient for at, r in enumerate(pending.receipts[target]) if r.gradient is not None}
            packets.append(Packet(tuple(found), list(found.values())))
        return packets

    def weights(self, chunk: int, index: int) -> None:
        """Compute the weight gradients that a split backward has deferred."""
        if deferral := self._deferrals.pop((chunk, index), None):
            deferral.finish()

    def discard(self, chunk: int, index: int) -> None:
        self._pending.pop((chunk, index), None)
        self._deferrals.pop((chunk, index), None)

    def _open(
        self, inbox: Mapping[int, Packet], receipts: dict[int, list[Receipt]], needed_again: bool
    ) -> tuple[Tape, list[Tensor], dict[ValueKey, Delivery]]:
        tape, position = Tape(), []
        deliveries: dict[ValueKey, Delivery] = {}
        # BitwiseChunks gives each tensor memory of its own, and a plain copy would lose its strides.
        copy = (copy_with_memory if needed_again else None) if self._route.bitwise else Tensor.clone
        for source, (manifest, tensors) in inbox.items():
            receipts[source] = []
            for (key, as_of, requires_grad, form), tensor in zip(manifest.labels, tensors, strict=False):
                receipts[source].append(receipt := Receipt(tensor, requires_grad, copy, form))
                if key not in deliveries or deliveries[key].as_of < as_of:
                    deliveries[key] = Delivery(receipt.unpack, as_of)
            if manifest.tape is not None:
                tape, position = manifest.tape, list(tensors[len(manifest.labels) :])
        return tape, position, deliveries

    def _by_replay(
        self, chunk: int, index: int, inbox: Mapping[int, Packet], pending: _Pending, targets: Sequence[int]
    ) -> Ending:
        def run(is_first: bool) -> Ending:
            opened = self._open(inbox, pending.receipts if is_first else {}, chunk in self._route.recomputed)
            fast = self._fast if is_first and self._fast and self._fast.should_record(chunk, index) else None
            ending, current = self._run(chunk, index, *opened, self.notes[index, chunk] if is_first else [], bool(fast))
            if fast and isinstance(current, Recorder):
                script = current.script(
                    ending[1], lambda k, handover: any(self._is_sent(chunk, t, k, handover) for t in targets)
                )
                fast.keep(chunk, index, _headers(inbox), script)
            return ending

        if self._fast:
            self._fast.note_replay()
        with self._viewed(chunk):
            handover, output, share = self._with_saved(chunk, pending, self._perhaps_forgetfully(chunk, run))
            return handover, output if self._route.is_joined else self._state.pinned(output), share

    def _by_script(self, chunk: int, index: int, inbox: Mapping[int, Packet], pending: _Pending) -> Ending | None:
        fast = self._fast
        if fast is None or (recording := fast.recording_for(chunk, index, _headers(inbox))) is None:
            return None

        def run(is_first: bool) -> Ending:
            _, position, deliveries = self._open(inbox, pending.receipts if is_first else {}, needed_again=True)
            return fast.play(recording.script, index, position, deliveries)

        with self._viewed(chunk) if fast.needs_view(recording, index) else self._state.without_view():
            ending = fast.attempt(chunk, recording, functools.partial(self._perhaps_forgetfully, chunk, run))
            return ending and self._with_saved(chunk, pending, ending)

    def _viewed(self, chunk: int) -> contextlib.AbstractContextManager[None]:
        if (joins := self._route.joins) and not joins.only_logs:  # all micro-batches start from the same state
            self._state.restart(chunk, like=chunk, within=joins.split_metrics)
        return self._state.view(chunk, self._carried(chunk))

    def _with_saved(self, chunk: int, pending: _Pending, ending: Ending) -> Ending:
        if torch.is_grad_enabled():
            pending.as_saved = self._state.as_saved(chunk in self._route.recomputed)
        return ending

    def _run(
        self,
        chunk: int,
        index: int,
        tape: Tape,
        position: list[Tensor],
        deliveries: dict[ValueKey, Delivery],
        notes: list[Any],
        records: bool,
    ) -> tuple[Ending, Pass | None]:
        data = fresh_copy(self._work.data(index))
        seeding = Seeding(self._rng, self._route.batch_draws, self._work.seed(index), self._work.batch_seed)
        if not self._route.is_followed:
            with self._interceptor.handled_by(Handler(), notes), self._around(chunk, None), seeding.watching():
                return (None, self._work.step(data), None), None
        kind = Recorder if records else Pass
        current = kind(self._route, chunk, tape, position, deliveries, self._state, self._rng, seeding)
        with self._interceptor.handled_by(current, notes), self._around(chunk, current):
            output = current.run(self._work.step, data)
        if chunk != self._last:
            self._interceptor.leftovers.note(current.results())
        return (current.handover, output, current.share if self._route.joins else None), current

    def _perhaps_forgetfully(self, chunk: int, run: Callable[[bool], Ending]) -> Ending:
        """Call `run(True)`. If the chunk is recomputed, its backward calls `run(False)`, on the module as it was."""
        if chunk not in self._route.recomputed:
            return run(True)
        first, revisited = [True], self._state.moment()

        def each_time() -> Any:
            if first:
                return run(first.pop())
            with revisited(), self._rng.preserved():
                return run(False)

        # Stopping early would raise an exception through the user's code.
        return checkpoint(each_time, use_reentrant=False, preserve_rng_state=False, early_stop=False)

    @contextlib.contextmanager
    def _around(self, chunk: int, current: Pass | None) -> Iterator[None]:
        yield
        if current and current.stray and not self._route.has_strays:
            raise UnplannedError(f"{current.stray} uses a tensor that left a layer by another way than its result.")

    def _carried(self, chunk: int) -> Callable[[Any], bool]:
        return lambda attribute: chunk == self._last or (chunk, attribute) in self._route.effects.carried

    def _is_sent(self, chunk: int, target: int, key: ValueKey, handover: Handover) -> bool:
        readers = self._route.readers.get((chunk, key))
        if target != chunk + 1:
            return target in (readers or ()) and not self._route.bitwise
        return readers is None or target in readers or key in handover.wanted

    def _pack(self, chunk: int, target: int, handover: Handover, pending: _Pending) -> Packet:
        sent = {key: offer for key, offer in handover.offers.items() if self._is_sent(chunk, target, key, handover)}
        # Edges, not the tensors, wait for the gradients, so an output is freed as soon as it has been sent.
        plain = {key: without_form(offer.tensor) for key, offer in sent.items()}
        pending.edges[target] = [get_gradient_edge(t) if t.requires_grad else None for t, _ in plain.values()]
        labels = tuple((key, sent[key].as_of, tensor.requires_grad, form) for key, (tensor, form) in plain.items())
        tensors = [tensor.detach() for tensor, _ in plain.values()]
        if target == chunk + 1:
            return Packet(_Manifest(labels, handover.tape), tensors + handover.position)
        return Packet(_Manifest(labels, None), tensors)


def _headers(inbox: Mapping[int, Packet]) -> list[Any]:
    return [packet.header for packet in inbox.values()]


def _start(loss: Tensor, start: Start, roots: Sequence[Root], run: Callable[[Any, Any], None]) -> None:
    """The user may have overridden the module's `backward`. Redirect a plain `loss.backward()` in it to `run`."""
    loss = sum(((root * gradient).sum() for root, gradient in roots), loss)

    def backward(*args: Any, **kwargs: Any) -> None:
        Tensor.backward(loss, *args, **kwargs) if args or kwargs or not loss.requires_grad else run([loss], [None])

    with patched([(loss, "backward", backward)]):
        start.run(loss)
