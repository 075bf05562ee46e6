"""Watch what the user's Python changes between two calls, apart from their arguments.

A script repeats calls, not the Python around them. The gradient mode and autocast are recorded with each call. Any
other change that a call could feel, such as a switch on a layer or a new seed, rules a script out.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from lightning_pp._compat.ambient import is_a_checkpoints, saving_hook, settings
from lightning_pp.replay.fast.draft import UnrecordableError
from lightning_pp.state.views import ModuleState
from lightning_pp.utilities.rng_state import RngState, host_state

Modes = tuple[Any, ...]  # the gradient mode, then each device type with its autocast type or None


class Setting(NamedTuple):
    """Neighbouring calls with equal settings share one context, so that autocast casts a weight once for them."""

    modes: Modes
    usual: Modes
    rng: RngState
    seed: int | None

    def enter(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(torch.set_grad_enabled(self.modes[0]))
        for kind, dtype in set(self.modes[1:]) - set(self.usual[1:]):
            stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
        if self.seed is not None:
            stack.enter_context(self.rng.forked(self.seed))


class Conditions:
    def __init__(self, state: ModuleState, rng: RngState) -> None:
        """Construct this just before the step's first line."""
        self._state, self._rng, self._kinds = state, rng, sorted({"cpu", rng.device.type})
        self._settings, self._modes, self._host = settings(rng.device), self._read_modes(), host_state()
        self._hook, self._awaits_checkpoint = saving_hook(), False
        self.side_inputs = state.side_inputs.watch()
        self.note_position()

    def note_position(self) -> None:
        self._position = self._rng.position()

    def require_position(self) -> None:
        if not all(map(torch.equal, self._position, self._rng.position())):
            raise UnrecordableError("the step sets the state of a generator")

    def setting(self, seed: int | None) -> Setting | None:
        """Return the context that a call needs if it is made now, or None. `seed` is for a draw of the batch's."""
        if settings(self._rng.device) != self._settings or saving_hook() is not self._hook:
            raise UnrecordableError("the step changes one of torch's settings")
        modes = self._read_modes()
        if modes == self._modes and seed is None:
            return None
        return Setting(modes, self._modes, self._rng, seed)

    @contextlib.contextmanager
    def in_checkpoint(self) -> Iterator[None]:
        """Within the block, settings are relative to those with which the checkpoint was called."""
        outside, self._modes, self._awaits_checkpoint = (self._modes, self._hook), self._read_modes(), True
        try:
            yield
        finally:
            (self._modes, self._hook), self._awaits_checkpoint = outside, False

    def is_preparing_checkpoint(self) -> bool:
        """Return whether a call is torch's own, before the checkpointed function has begun."""
        if self._awaits_checkpoint and (hook := saving_hook()) is not self._hook:
            self._hook, self._awaits_checkpoint = hook if is_a_checkpoints(hook) else self._hook, False
        return self._awaits_checkpoint

    def require_same_module(self) -> None:
        if not self._state.is_as_at_start() or not self.side_inputs.is_current():
            raise UnrecordableError("the step changes an attribute or a global")

    def require_no_host_draws(self) -> None:
        if host_state() != self._host:
            raise UnrecordableError("the step draws from Python's or NumPy's generator")

    def _read_modes(self) -> Modes:
        casts = (torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in self._kinds)
        return torch.is_grad_enabled(), *zip(self._kinds, casts, strict=True)
