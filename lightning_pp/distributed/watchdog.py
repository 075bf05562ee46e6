"""End the job when a rank dies, stalls or raises outside a schedule, and say what every rank was doing.

Process groups are of no use then, so a thread on each rank communicates through the store. When a main thread raises,
its rank sets an alarm key and each thread publishes its rank's state. All ranks adopt the first verdict that is stored.
"""

import contextlib
import itertools
import os
import pickle
import re
import sys
import threading
import time
import traceback
import uuid
from enum import Enum, auto
from typing import Any, NamedTuple

import torch.distributed as dist

from lightning_pp.distributed import hang_report
from lightning_pp.distributed.ranks import Ranks

# These times are in seconds.
_POLL, _QUICK_POLL = 0.5, 0.05
_ROLL_CALL = 3  # for the others to answer, or to raise the same exception
_GRACE = 5  # for the main thread to notice the verdict
_LOST_CONTACT = re.compile(r"gloo[/\\]transport|pair closure")


class _State(Enum):
    RUNNING = auto()
    CUT_OFF = auto()  # a wait ended in an error
    FAILED = auto()


class _Account(NamedTuple):
    state: _State
    text: str
    origin: object = None  # the type of its exception and the lines that led to it


class Verdict(NamedTuple):
    report: str
    all_failed: bool = False  # every rank raised its own exception, so none is waiting and the groups still work
    alike: bool = False  # every rank raised the same type of exception at the same point of the program


class Watchdog:
    def __init__(self, ranks: Ranks) -> None:
        """Start the watchdog thread. All ranks must call this."""
        self._ranks, self._main = ranks, threading.get_ident()
        assert dist.group.WORLD is not None
        # The thread needs its own connection to the store, since the main thread may block on the usual one.
        shared: Any = dist.group.WORLD.get_group_store()
        self._store: Any = dist.PrefixStore(ranks.broadcast(uuid.uuid4().hex, 0), shared.clone())
        self._own: _Account | None = None
        self._accounts: dict[int, _Account] = {}
        self._verdict: Verdict | None = None
        self._called, self._decided = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lightning-pp watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._called.set()
        self._thread.join(_POLL)

    def report(self, error: BaseException) -> Verdict:
        """Tell the other ranks of the main thread's exception, and return the shared verdict."""
        stack = list(traceback.walk_tb(error.__traceback__))[::-1]
        if is_lost_contact(error):
            self._own = _Account(_State.CUT_OFF, f"waited for {hang_report.awaited(stack) or 'other ranks'}")
        else:
            origin = type(error).__qualname__, [(frame.f_code.co_name, line) for frame, line in stack]
            text = "".join(traceback.format_exception(error)).rstrip()
            self._own = _Account(_State.FAILED, f"failed:\n{text}", origin)
        self._called.set()
        if not self._decided.wait(_ROLL_CALL + 2):  # the store's host is frozen
            self._ranks.sever()
        return self._verdict or self._judge()

    def _watch(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store is gone with its host
            while not (self._called.wait(_POLL) or self._store.check(["alarm"])):
                pass
            if not self._stopped:
                self._verdict = self._call_the_roll()
        if self._stopped:
            return
        verdict = self._verdict = self._verdict or self._judge()
        if not verdict.all_failed:
            self._ranks.sever()
        self._decided.set()
        if not self._called.wait(_GRACE):
            print(f"{verdict.report}\nRank {self._ranks.rank} is ended by force.", file=sys.stderr, flush=True)
            os._exit(1)

    @property
    def _stopped(self) -> bool:
        return self._called.is_set() and self._own is None

    def _call_the_roll(self) -> Verdict:
        store, size, deadline = self._store, self._ranks.size, time.monotonic() + _ROLL_CALL
        store.set("alarm", "")
        for polls in itertools.count():
            # If the whole machine has stood still past the deadline, the others have not had their turn yet.
            if store.check(["verdict"]) or (time.monotonic() > deadline and polls * _QUICK_POLL > 2 * _POLL):
                break
            store.set(str(self._ranks.rank), pickle.dumps(self._account()))
            self._accounts = {r: pickle.loads(store.get(str(r))) for r in range(size) if store.check([str(r)])}
            states = {account.state for account in self._accounts.values()}
            if len(self._accounts) == size and (states == {_State.FAILED} or _State.CUT_OFF in states):
                break
            time.sleep(_QUICK_POLL)
        return pickle.loads(store.compare_set("verdict", "", pickle.dumps(self._judge())))

    def _account(self) -> _Account:
        if self._own is not None:
            return self._own
        stack = list(traceback.walk_stack(sys._current_frames()[self._main]))
        if awaited := hang_report.awaited(stack):
            return _Account(_State.RUNNING, f"waited for {awaited}")
        return _Account(_State.RUNNING, f"was busy at {hang_report.position(stack)}")

    def _judge(self) -> Verdict:
        ranks = self._ranks
        accounts = {**self._accounts, ranks.rank: self._account()}
        states = {account.state for account in accounts.values()}
        if _State.FAILED in states:
            cause = "a rank raised an exception"
        elif len(accounts) < ranks.size:
            cause = "a rank does not answer. It may have been killed, as for lack of memory"
        else:
            limit = f" of {ranks.timeout.total_seconds():g} seconds" if ranks.timeout else ""
            cause = f"a rank waited for longer than the timeout{limit}"
        lines = [
            f"Rank {rank} ({ranks.place_of(rank)}) {accounts[rank].text if rank in accounts else 'did not answer'}"
            for rank in range(ranks.size)
        ]
        all_failed = len(accounts) == ranks.size and states == {_State.FAILED}
        alike = all_failed and all(account.origin == accounts[0].origin for account in accounts.values())
        return Verdict("\n".join([f"The run broke off: {cause}.", *lines]), all_failed, alike)


def is_lost_contact(error: BaseException) -> bool:
    """Return whether communication has failed. gloo raises plain RuntimeErrors, so their text is checked."""
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and bool(_LOST_CONTACT.search(str(error))))
