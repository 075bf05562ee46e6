"""Read a window's later batches before Lightning's loop asks for them."""

import functools
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_pp._compat import lightning_internals
from lightning_pp._compat.patching import Patch
from lightning_pp.trainer.coordination.data_fetchers import AgreeingFetcher
from lightning_pp.utilities.trees import fresh_copy


def ends_a_group(trainer: Trainer) -> bool:
    """Return whether the next batch's step must not run with the current one's."""
    return lightning_internals.closes_window(trainer) or lightning_internals.pauses_after_batch(trainer)


def later_batches(trainer: Trainer) -> Iterator[tuple[Any, Any]]:
    """Yield each batch that can run with the current one, on the device, and its position. Collective over the world.

    The batches stay in the fetcher, where the loop finds them.
    """
    fetcher: AgreeingFetcher = lightning_internals.training_fetcher(trainer)
    position, count = lightning_internals.position(trainer), 0
    while True:
        with lightning_internals.at_position(trainer, position):
            if ends_a_group(trainer) or (count == len(fetcher.ahead) and not _read_one(trainer, fetcher)):
                return
            entry = fetcher.ahead[count]
            position, count = lightning_internals.position(trainer, 1, entry.fetched.done), count + 1
        if entry.item[0] is None:  # the loop skips it
            return
        yield fresh_copy(entry.item[0]), position  # hooks may edit the loop's batch before its step runs again


def _read_one(trainer: Trainer, fetcher: AgreeingFetcher) -> bool:
    entry = fetcher.read_ahead()
    if entry is None:
        return False
    batch, *rest = entry.item
    if batch is not None:
        position = lightning_internals.position(trainer, 1, entry.fetched.done)
        # A loader may fill the same memory with each batch.
        batch = fresh_copy(lightning_internals.transferred(trainer, batch, position))
        skip = functools.partial(lightning_internals.skip_next_transfer, trainer)
        entry = entry._replace(item=(batch, *rest), on_turn=skip)
    fetcher.ahead.append(entry)
    return True


def saving_as_if_unread(trainer: Trainer) -> Patch:
    """Make a checkpoint hold the loaders' state at the loop's batch, so that resuming skips none."""

    def choose(states: list[Any]) -> list[Any]:
        ahead = getattr(lightning_internals.training_fetcher(trainer), "ahead", None)
        datamodule = trainer.datamodule  # type: ignore[attr-defined]
        if ahead and datamodule and is_overridden("state_dict", datamodule, LightningDataModule):
            rank_zero_warn(
                "This checkpoint is saved in the middle of an accumulation window, whose later batches have been read. "
                "If the data module's `state_dict` counts them, resuming skips them. Give the loader the `state_dict`."
            )
        return ahead[0].loader_states if ahead else states

    return lightning_internals.saving_loader_states(trainer, choose)
