"""Defer Ctrl-C, SIGTERM and SLURM's requeue signal, so that all ranks act on them together between two batches."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterable, Iterator
from types import FrameType

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_pp._compat import lightning_internals
from lightning_pp._compat.patching import Patch
from lightning_pp.distributed.ranks import Ranks

log = logging.getLogger(__name__)


class Signals:
    def __init__(self, trainer: Trainer, ranks: Ranks) -> None:
        self._trainer, self._ranks = trainer, ranks
        self._requeue = lightning_internals.requeue_handler(trainer)
        self._received: set[int] = set()  # by this rank
        self._agreed: set[int] = set()

    @property
    def received(self) -> tuple[int, ...]:
        return tuple(self._received)

    def replacements(self) -> list[Patch]:
        """Return patches that replace Lightning's handlers, which would run collectives in the middle of a batch."""
        return lightning_internals.signals_redirected(self._trainer, self._receive)

    @contextlib.contextmanager
    def deferring_ctrl_c(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        if not (is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler):
            yield
            return
        signal.signal(signal.SIGINT, self._receive)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def agree(self, by_rank: Iterable[tuple[int, ...]]) -> None:
        """Record the signals that any rank has `received`."""
        for numbers in by_rank:
            self._agreed.update(numbers)
        if signal.SIGTERM in self._agreed:
            lightning_internals.set_received_sigterm(self._trainer)

    def obey(self, at_the_end: bool = False) -> None:
        """Act on the agreed signals. Call this on every rank, between batches."""
        if not self._agreed:
            return
        for number in self._agreed - {signal.SIGINT, signal.SIGTERM}:
            self._agreed.discard(number)
            self._received.discard(number)
            self._requeue(number, None)
        if signal.SIGINT in self._agreed:
            raise self._ranks.agree_on(KeyboardInterrupt())
        # Lightning's fit loop has its own places to stop at.
        if signal.SIGTERM in self._agreed and (at_the_end or self._trainer.state.fn is not TrainerFn.FITTING):
            raise self._ranks.agree_on(SIGTERMException())

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.add(number)
        advice = " Press Ctrl-C again to stop at once." if number == signal.SIGINT else ""
        name = signal.Signals(number).name
        log.warning("Rank %d received %s, and acts on it when the batch has ended.%s", self._ranks.rank, name, advice)
