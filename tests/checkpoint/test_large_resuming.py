"""Checkpoints of a model that no rank holds whole."""

import lightning as L
import pytest
import torch
from torch.testing import assert_close

from large import Deep, small_pages
from launching import launch
from lightning_pp import PPAlignStrategy
from training import WIDTH, labelled, loader, seeded


def trainer(epochs, callbacks=(), **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    strategy = PPAlignStrategy(schedule="1f1b", **options)
    return L.Trainer(
        strategy=strategy, accelerator="cpu", devices=2, max_epochs=epochs, callbacks=list(callbacks), **quiet
    )


class Queued(Deep):
    queue = None

    def get_extra_state(self):
        return torch.ones(WIDTH, WIDTH)

    def set_extra_state(self, state):
        self.queue = state


@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_every_rank_gets_state_that_is_no_parameter(kind):
    def work(folder):
        with small_pages():
            (first := trainer(1, state_dict_type=kind)).fit(Queued(at_once=False), loader(labelled(1)))
            first.save_checkpoint(folder / "last")
            trainer(2).fit(module := Queued(at_once=False), loader(labelled(1)), ckpt_path=folder / "last")
        return module.queue + 0

    assert_close(launch(2, work), [torch.ones(WIDTH, WIDTH)] * 2)


def test_a_folder_may_be_replaced_before_its_weights_have_been_read():
    def work(folder):
        again = L.pytorch.callbacks.LambdaCallback(on_train_start=lambda t, _: t.save_checkpoint(folder / "last"))
        with small_pages():
            first = trainer(1, state_dict_type="sharded", reassemble=False)
            first.fit(seeded(Deep), loader(labelled(1)))
            first.save_checkpoint(folder / "last")
            modules = [Deep(at_once=False), Deep(at_once=False)]
            for module, callbacks in zip(modules, ([], [again]), strict=True):
                resumed = trainer(2, callbacks, state_dict_type="sharded")
                resumed.fit(module, loader(labelled(1)), ckpt_path=folder / "last")
        assert_close(*(module.state_dict() for module in modules))

    launch(2, work)
