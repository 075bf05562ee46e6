"""Enter and leave lockstep, in which every stage runs the same code and each operator runs where its inputs are."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pp._compat.old_python import plain_call
from lightning_pp._compat.torch_internals import CompilerSwitch, unobserved
from lightning_pp.distributed import wire
from lightning_pp.distributed.failures import Failure
from lightning_pp.distributed.gathering import begin_exchange
from lightning_pp.distributed.hang_report import waits_for
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.lockstep.delegation import Delegation
from lightning_pp.lockstep.holdings import Holdings
from lightning_pp.lockstep.link import Link, Stopped
from lightning_pp.lockstep.operators import Operators
from lightning_pp.lockstep.places import Places
from lightning_pp.lockstep.reads import read_everywhere, reads_followed
from lightning_pp.lockstep.sources import Sources
from lightning_pp.parameters.placement import Weights
from lightning_pp.parameters.shares import gradient_type
from lightning_pp.utilities.outermost_calls import outermost_calls
from lightning_pp.utilities.rng_state import RngState
from lightning_pp.utilities.trees import fresh_copy

_LARGEST_SHARED_OUTPUT = 8 * 2**20  # bytes


class PeerFailure(Exception):
    """Another stage has failed in lockstep, or the stages have gone different ways."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.text)
        self.failure = failure


class Lockstep:
    """Every stage of a replica must call each method."""

    def __init__(self, ranks: Ranks, weights: Weights, rng: RngState) -> None:
        """Every rank must construct this, since it may create process groups."""
        self.is_running = False
        self._ranks, self._weights, self._rng = ranks, weights, rng
        self._link = Link(ranks)
        self._places = Places(self._link)
        self._operators = Operators(self._link, self._places, rng)
        self._holdings = Holdings(self._link, self._places, weights, False)
        self._delegation = Delegation(weights.root, self._link, self._places, self._operators)
        self._optimizers: Sequence[Optimizer] = ()
        self._switches = contextlib.ExitStack()
        self._shards = ranks.shards_for("lockstep", "gloo") if ranks.shards > 1 else None
        self._peers = ranks.peers_for("lockstep", "gloo"), ranks.peers_for("lockstep's gradients")

    @contextlib.contextmanager
    def running(
        self, place: str, optimizers: Sequence[Optimizer] = (), updates: bool = False, around: Any = plain_call
    ) -> Iterator[None]:
        """Run the block in lockstep. If it raises on one stage, the others raise a PeerFailure.

        The block can read the state of `optimizers`. If it `updates` weights, each tied copy gets the whole gradient.
        Each outermost call of a module is made through `around(call)`.
        """
        link, self._around = self._link, around
        self._operators.begin(is_after_failure=link.failure is not None)
        link.begin()
        with _lasting():
            self._weights.spread_by_size()
        self._holdings = Holdings(link, self._places, self._weights, not updates)
        self._optimizers = _with_inner(optimizers)
        try:
            try:
                self._follow_last_stages_generators()
                self._enter()
                yield
            except (Exception, SystemExit) as error:
                self._switch_off()
                self._ranks.raise_if_alone(error)
                self._ranks.barrier.leave()  # leave first: a peer that waits there keeps its own stages waiting
                link.fail(Failure.of(error, f"stage {link.stage}, {place}", self._ranks.rank))  # type: ignore[arg-type]
                if link.is_alike:  # the error may be caught, as StopIteration is
                    failure, link.failure = link.failure, None
                    self._leave()
                    link.failure = failure
                raise
            self._leave()
        except Stopped:
            assert link.failure is not None
            self._switch_off()
            self._ranks.barrier.leave()
            raise PeerFailure(link.failure) from None
        finally:
            self._switch_off()
            with _lasting():
                self._holdings.hide(self._optimizers)
            self._places.forget()

    @contextlib.contextmanager
    def paused(self, keeps_state: bool = False) -> Iterator[None]:
        """Suspend lockstep, so that each stage works alone. With `keeps_state`, the block must not touch optimizers."""
        if not self.is_running:
            yield
            return
        if keeps_state:
            self._switch_off()
            self._holdings.settle(())
            self._holdings.hide(())
        else:
            self._leave()
            self._places.forget()
        states = [dict(optimizer.state) for optimizer in self._optimizers if keeps_state]
        try:
            yield
        except Exception as error:  # the other stages are not in lockstep, so they would not hear of it
            self._link.failure, self._link.is_alike = Failure.of(error, "", self._ranks.rank), False
            raise
        for optimizer, state in zip(self._optimizers, states, strict=False):  # a first plan drops other stages' state
            optimizer.state.update(state)
        self._follow_last_stages_generators()
        self._enter(with_state=not keeps_state)

    def read(self, *items: Any) -> None:
        """Give every stage the values of these tensors."""
        if self.is_running:
            read_everywhere(self._places, items)

    @contextlib.contextmanager
    def following(self, batch: Any) -> Iterator[None]:
        """Enter this around a step. It raises at the end if the stages have used different parts of the batch."""
        sources = self._operators.sources = Sources(self._link, batch) if self._weights.is_spread else None
        try:
            yield
        finally:
            self._operators.sources = None
        if sources:
            sources.require_agreement()

    def barrier(self) -> None:
        """Wait for the other stages before a collective over the replicas, so that all enter it or none does."""
        if self.is_running and self._weights.is_spread:
            self._link.exchange("a collective")

    def from_last_stage(self, fetch: Callable[[], Any]) -> Any:
        """Call `fetch` on every stage and return the last stage's result, since the stages' loaders may differ."""
        if self._ranks.stages == 1:
            return fetch()
        with unobserved():
            item = fetch()
            sent = self._link.exchange("a batch", wire.wrap(fresh_copy(item)) if self._ranks.is_last else None)[-1]
            return item if self._ranks.is_last else wire.unwrap(sent)

    @waits_for("the other replicas' gradients")
    def average_gradients(self) -> None:
        """Average the gradients over the replicas, as DDP does after a backward. Every rank must call this."""
        host, group = self._peers
        parameters = self._holdings.parameters() or [(p, True) for _, p in self._weights.tensors() if p.requires_grad]
        with unobserved():
            own = {index for index, (p, _) in enumerate(parameters) if p.requires_grad and p.grad is not None}
            present = sorted(set().union(*begin_exchange(own, host)()))
        for index in (index for index in present if index not in own):
            parameter = parameters[index][0]
            parameter.grad = torch.zeros_like(parameter, dtype=gradient_type(parameter))
        with unobserved(), torch.no_grad():
            self._holdings.settle_gradients()
            found = [(p.grad, is_held) for p, is_held in map(parameters.__getitem__, present) if p.grad is not None]
            gradients = [gradient for gradient, is_held in found if is_held or gradient.is_sparse]
            for work in [dist.all_reduce(g.div_(self._ranks.replicas), group=group, async_op=True) for g in gradients]:
                work.wait()

    def _enter(self, with_state: bool = True) -> None:
        enter = self._switches.enter_context
        if self._weights.is_spread:
            with _lasting():
                self._holdings.show()
            if with_state and self._optimizers:
                self._holdings.show_state(self._optimizers)
            enter(CompilerSwitch().off())
            enter(torch.autograd.set_multithreading_enabled(False))  # so that a backward has one order
            enter(reads_followed(self._places))
            assert self._weights.layout is not None
            enter(self._delegation.installed(self._weights.layout.opened))
            enter(self._operators)
        enter(outermost_calls(self._call, may_compile=not self._weights.is_spread))
        self.is_running = True

    def _switch_off(self) -> None:
        self._switches.close()
        self.is_running = False

    def _leave(self) -> None:
        self._switch_off()
        with _lasting():
            self._holdings.settle(self._optimizers)
            self._holdings.hide(self._optimizers)
        self._places.fill_survivors()

    def _call(self, module: nn.Module, call: Callable[[], Any], arguments: Any) -> Any:
        self._delegation.keep_only(arguments)
        self._operators.in_module = True
        try:
            result = self._around(call)
        finally:
            self._operators.in_module = False
        self._link.flush()
        # Share small outputs, so that rank-0-only code can read them. A key-value cache is nested deeper, and stays.
        parts = result.values() if isinstance(result, dict) else result if isinstance(result, (tuple, list)) else ()
        self.read(*filter(_is_small, (result, *parts)))
        return result

    def _follow_last_stages_generators(self) -> None:
        """Copy the last stage's RNG state to every stage and shard, since it matches that of a run on one device."""
        if self._ranks.size > self._ranks.replicas:
            own = random.getstate(), np.random.get_state(), [state.numpy() for state in self._rng.position()]
            own = begin_exchange(own, self._shards)()[0] if self._ranks.is_last else own
            python, numpy, position = self._link.exchange("the generators", own if self._ranks.is_last else None)[-1]
            random.setstate(python)
            np.random.set_state(numpy)
            self._rng.move_to([torch.from_numpy(state) for state in position])


@contextlib.contextmanager
def _lasting() -> Iterator[None]:
    """Leave inference mode, since tensors that are made in it could not be trained afterwards."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _is_small(part: Any) -> bool:
    is_strided = isinstance(part, Tensor) and part.layout is torch.strided
    return is_strided and part.untyped_storage().nbytes() <= _LARGEST_SHARED_OUTPUT


def _with_inner(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """Return the optimizers and those that they wrap, since a wrapped optimizer keeps the state."""
    inner = [value for optimizer in optimizers for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    return list({id(optimizer.state): optimizer for optimizer in (*optimizers, *inner)}.values())
