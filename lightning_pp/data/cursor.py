"""Track, save and restore the position of training in the data.

Workers and Lightning both fetch ahead, so the position is counted in batches that the Trainer has trained on, not in
batches handed out. The epoch is our own count: Lightning's skips a number after some kinds of resume.
"""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_pp._compat import loader_internals
from lightning_pp.data.batches import Position

VERSION = 1


class Cursor:
    def __init__(self) -> None:
        self._trainer: Trainer | None = None
        self._epoch = 0
        self._origin = 0  # how many batches had been trained when the epoch began
        self._restored = False
        self._handed_out = 0  # stands in for the Trainer's count where there is no Trainer

    def begin(self, trainer: Trainer | None) -> Position | None:
        """Return where a pass over the data starts, or None if Lightning is only finishing an exhausted epoch."""
        if trainer is not None:
            loader_internals.count_epoch_as_begun(trainer)
        progress = self._progress(trainer)
        self._restored, batch = False, progress.trained - self._origin
        if progress.continues:
            return Position(self._epoch, batch) if batch else None
        # A pass that begins in the middle of an epoch only inspects the data, and must not move the cursor.
        if batch and (progress.resuming or not progress.in_epoch):
            self._epoch, self._origin = self._epoch + 1, progress.trained
        return Position(self._epoch, 0)

    def hand_out(self, trainer: Trainer | None) -> None:
        if trainer is None:
            self._handed_out += 1
        else:
            loader_internals.count_epoch_as_begun(trainer)

    def save(self, trainer: Trainer | None, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the position of the next untrained batch, with the settings that give it a meaning."""
        progress = self._progress(trainer)
        epoch, batch = self._epoch, progress.trained - self._origin
        if batch and progress.at_end:
            epoch, batch = epoch + 1, 0
        return {"version": VERSION, "epoch": epoch, "batch": batch, **settings}

    def restore(self, trainer: Trainer | None, settings: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        if state.get("version") != VERSION:
            raise ValueError(
                f"The checkpoint's data position has format version {state.get('version')!r}, and this release of "
                f"lightning-pp reads version {VERSION}. Resume with the release that wrote it, or a later one."
            )
        progress = self._progress(trainer)
        changed = [name for name, value in settings.items() if state[name] != value]
        if changed and state["batch"] and (trainer is None or progress.continues):
            changes = ", ".join(f"`{name}` was {state[name]} and is now {settings[name]}" for name in changed)
            raise ValueError(
                f"The checkpoint was saved in the middle of an epoch, which cannot be finished in the same order: "
                f"{changes}. Change that back, or resume from a checkpoint saved at the end of an epoch."
            )
        self._epoch, self._origin, self._restored = state["epoch"], progress.trained - state["batch"], True

    def finish(self, trainer: Trainer | None) -> None:
        """End a pass over the data. With a Trainer, which may not have trained on the last batch yet, do nothing."""
        if trainer is None:
            self._epoch, self._origin = self._epoch + 1, self._handed_out

    def _progress(self, trainer: Trainer | None) -> loader_internals.Progress:
        if trainer is None:
            continues = self._restored and self._handed_out > self._origin
            progress = loader_internals.Progress(trained=self._handed_out, continues=continues)
        else:
            progress = loader_internals.progress(trainer)
        if trainer is not self._trainer:
            # Until a state is restored, a new Trainer's own counters say where it stands.
            self._trainer, self._epoch = trainer, progress.epoch
            self._origin = progress.trained - (progress.in_epoch if progress.continues else 0)
        return progress
