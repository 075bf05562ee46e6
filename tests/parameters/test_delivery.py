"""Each stage of a large model reads or builds its own weights, once, and planning needs none of them."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import transformers
from lightning.pytorch.utilities import rank_zero_only
from torch import nn

from large import Deep, WithAdam, small_pages
from lightning_pp.checkpoint import sharded
from lightning_pp.distributed.transport import Transport
from lightning_pp.placeholders import construction, skipping
from lightning_pp.placeholders.lazy import source_of
from lightning_pp.placeholders.sources import InFile
from llamas import Llama, assert_same_weights, fit, texts
from toy import on_ranks
from training import WIDTH, labelled


@contextlib.contextmanager
def counted(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as method:
        yield method


def big_ones_held(trainer):
    return [p for p in trainer.optimizers[0].state if p.nbytes >= 4 * WIDTH * WIDTH]


class Pretrained(Llama):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def configure_model(self):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32).train()


def save_narrow(folder):
    module = Llama()
    module.configure_model()
    module.model.bfloat16().save_pretrained(folder, is_main_process=True)


def assert_each_reads_its_own(layout, make_module, batches, source, precision="32-true"):
    flags = {"precision": precision}
    with small_pages(), counted(*source) as reads, counted(Transport, "send_object") as sends:
        module, trainer = fit(4, layout.folder, make_module, batches, flags, stages=4, reassemble=False)
        assert (reads.call_count, sends.call_count) == (len(big_ones_held(trainer)), 0)
        trainer.strategy._run.stage.weights.reassemble()
    return module.cpu(), fit(1, layout.folder, make_module, batches, flags)[0]


@on_ranks((4, 1))
def test_weights_that_are_built_are_those_of_plain_construction(layout):
    with mock.patch.object(skipping, "WORTH_SKIPPING", 1):
        source = construction._Recording, "__call__"
        assert_same_weights(*assert_each_reads_its_own(layout, lambda: Deep(at_once=False), labelled(1), source))


def shared_folder(layout):
    if rank_zero_only.rank == 0:
        save_narrow(layout.folder / "saving")
        (layout.folder / "saving").rename(layout.folder / "model")
    while not (layout.folder / "model").exists():
        os.sched_yield()
    return layout.folder / "model"


@on_ranks((4, 1))
def test_weights_from_a_folder_are_cast_as_they_are_read(layout):
    folder = shared_folder(layout)
    assert_same_weights(*assert_each_reads_its_own(layout, lambda: Pretrained(folder), texts(1), (InFile, "__call__")))


@on_ranks((2, 1))
def test_a_rank_that_does_not_see_the_file_gets_rank_zeros_values(layout):
    folder = shared_folder(layout)
    with small_pages(), mock.patch.object(InFile, "__reduce__", return_value=(open, (folder / "elsewhere",))):
        module, _ = fit(2, layout.folder, lambda: Pretrained(folder), texts(1), stages=2)
    assert_same_weights(module, fit(1, layout.folder, lambda: Pretrained(folder), texts(1))[0])


@on_ranks((4, 1))
def test_each_stage_reads_its_own_part_of_a_sharded_checkpoint(layout):
    def run(epochs, resume=None):
        options = {"stages": 4, "reassemble": False, "state_dict_type": "sharded"}
        return fit(
            4, layout.folder, lambda: WithAdam(at_once=False), labelled(1), {"max_epochs": epochs}, resume, **options
        )

    with small_pages():
        run(1)[1].save_checkpoint(layout.folder / "saved")
        with counted(sharded._Reader, "tensor") as reads, counted(Transport, "send_object") as sends:
            trainer = run(2, layout.folder / "saved")[1]
    big = [call for call in reads.call_args_list if "blocks" in call.args[1] and call.args[1].endswith("weight")]
    assert sends.call_count == 0
    assert len(big_ones_held(trainer)) <= len(big) <= len(big_ones_held(trainer)) + 1  # a tied weight has two names


@on_ranks((2, 1))
def test_a_cast_to_the_precision_leaves_weights_lazy(layout):
    class Watched(Deep):
        def on_fit_start(self):
            self.lazy = [bool(source_of(block.weight)) and block.weight.dtype for block in self.blocks]

    def make_module():
        with construction.sparing_memory():
            return Watched()

    with small_pages():
        module, _ = fit(2, layout.folder, make_module, labelled(2), {"precision": "64-true"}, stages=2)
    assert rank_zero_only.rank or module.lazy[1:-1].count(torch.float64) >= 13
    assert_same_weights(module, fit(1, layout.folder, Watched, labelled(2), {"precision": "64-true"})[0])


@on_ranks((2, 1))
@pytest.mark.parametrize("demands", ["positive weights", "writes"])
def test_a_step_that_made_up_weights_do_not_suit_is_planned_on_the_real_ones(layout, demands):
    class Particular(Deep):
        def reset_parameters(self):
            super().reset_parameters()
            nn.init.uniform_(self.blocks[3].weight, 0.1, 0.5)

        def forward(self, hidden):
            if demands == "writes":
                self.blocks[3].weight.data.clamp_(0.2, 0.4)
            elif not (self.blocks[3].weight > 0).all():
                raise ValueError("These weights must be positive.")
            return super().forward(hidden)

    def make_module():
        return Particular(at_once=False)

    with small_pages():
        module, _ = fit(2, layout.folder, make_module, labelled(2), stages=2)
    assert_same_weights(module, fit(1, layout.folder, make_module, labelled(2))[0])
