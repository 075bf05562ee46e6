"""Make sure that a run ends on every rank, and find out whether the ranks can still communicate afterwards."""

import atexit
import contextlib
import functools
import signal
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_pp._compat import lightning_internals
from lightning_pp._compat.old_python import add_note
from lightning_pp._compat.patching import patched
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.distributed.watchdog import Watchdog, is_lost_contact
from lightning_pp.trainer.coordination.data_fetchers import agree_on_the_end
from lightning_pp.trainer.coordination.signals import Signals


class Supervisor:
    def __init__(self, trainer: Trainer, ranks: Ranks) -> None:
        self.signals = Signals(trainer, ranks)
        self.out_of_step = False  # if true, no collective may be started
        self._trainer, self._ranks = trainer, ranks
        self._watchdog: Watchdog | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Run the watchdog and defer signals during the block. Collective over the world."""
        self._watchdog = Watchdog(self._ranks) if self._ranks.size > 1 else None
        try:
            with patched(
                [*self.signals.replacements(), lightning_internals.loop_wrapped(self._trainer, self._run_loop)]
            ):
                yield
        finally:
            self._stop_watching()

    def settle(self) -> None:
        if not self.out_of_step:
            self._ranks.settle()

    def on_exception(self, error: BaseException) -> None:
        agreed = error is self._ranks.agreed or (isinstance(error, SIGTERMException) and self._trainer.received_sigterm)
        if self._watchdog is not None and not agreed:
            verdict = self._watchdog.report(error)
            self.out_of_step = not verdict.alike or self._ranks.in_batch
            if is_lost_contact(error):
                add_note(error, verdict.report)
            elif not verdict.all_failed:
                add_note(error, f"This happened on rank {self._ranks.rank}, {self._ranks.place_of(self._ranks.rank)}.")
            if not verdict.all_failed and (launcher := self._trainer.strategy.launcher):
                # A frozen rank cannot end itself.
                atexit.register(functools.partial(launcher.kill, getattr(signal, "SIGKILL", signal.SIGTERM)))
        self._stop_watching()

    def _run_loop(self, loop: Callable[[], Any]) -> Any:
        """Handle errors here: `Strategy.on_exception` runs after callbacks that may save, and never under spawn."""
        try:
            with self.signals.deferring_ctrl_c():
                results = loop()
                agree_on_the_end(self._ranks)
                self.signals.agree(self._ranks.exchange(self.signals.received))
                self.signals.obey(at_the_end=True)
        except BaseException as error:
            self.on_exception(error)
            raise
        self._stop_watching()
        return results

    def _stop_watching(self) -> None:
        if self._watchdog is not None:
            self._watchdog.stop()
            self._watchdog = None
