"""Models that no rank holds whole, and code outside the steps that calls a model while it is spread out."""

from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import barrier
from torch.testing import assert_close

from batchnorm.test_batchnorm_pipeline import Normed, assert_as_reference
from large import Block, Deep, in_memory, small_pages
from lightning_pp import PPAlignStrategy
from lightning_pp.errors import PipelineError
from lightning_pp.schedule.generators import GENERATORS
from lightning_pp.trainer import readiness
from toy import on_ranks
from training import WIDTH, Stack, labelled, loader, one_process, seeded

LAYOUTS = (2, 1), (4, 1), (2, 2)
NO_ROOM = {"memory_limit": 17_000}  # bytes: enough for a stage, and not for a second copy of the model as well


def on_meta(make=Deep):
    L.seed_everything(0, verbose=False)
    with torch.device("meta"):
        return make()


def in_init_module(layout):
    L.seed_everything(0, verbose=False)
    with layout.trainer(None)[0].init_module(empty_init=True):
        return Deep()


WAYS = {
    "configure_model": lambda layout: seeded(lambda: Deep(at_once=False)),
    "init_module": in_init_module,
    "meta": lambda layout: on_meta(),
    "host": lambda layout: seeded(Deep),
}


def as_from_meta():
    """The initialisers run from the innermost module outwards, and a tied weight is set through each of its modules."""
    module = Deep()
    L.seed_everything(0, verbose=False)
    for part in (*module.blocks, module.head, module):
        part.reset_parameters()
    return module


@pytest.mark.slow
@on_ranks(*LAYOUTS, in_turn=True)
@pytest.mark.parametrize("way", WAYS)
def test_a_model_that_is_never_whole_trains_as_in_one_process(layout, way):
    batches = labelled(3 * layout.replicas)
    with small_pages():
        module = Block.model = WAYS[way](layout)
        Block.most_in_memory, flags = 0, {"num_sanity_val_steps": 1}
        layout.fit(module, batches, batches, flags, memory_limit=18_000 if way == "host" else None, schedule="1f1b")
    Block.model = None
    expected = one_process(as_from_meta if way == "meta" else Deep, batches, replicas=layout.replicas)
    assert_close(module.state_dict(), expected.weights)
    assert module.blocks[0].weight is module.blocks[-1].weight


@on_ranks((4, 1))
@pytest.mark.parametrize("bitwise", [False, True])
@pytest.mark.cpu_only  # on GPUs planning may use what the plan allows
def test_no_rank_has_much_more_than_its_share_at_any_layers_call(layout, bitwise):
    with small_pages():
        module = Block.model = on_meta()
        Block.most_in_memory, cuts = 0, ["blocks.4", "blocks.8", "blocks.12"]
        layout.fit(module, labelled(), labelled(), cuts=cuts, reassemble=False, bitwise=bitwise)
    Block.model = None
    assert in_memory(module) == 4
    assert 4 <= Block.most_in_memory <= 5


@on_ranks((2, 1))
def test_a_module_that_cannot_be_initialised_is_named_on_every_rank(layout):
    def gated():
        module = Deep()
        module.blocks[3].gate = nn.Parameter(torch.ones(WIDTH))
        return module

    with pytest.raises(PipelineError, match=r"`blocks.3.gate` is on the meta device, and Block does not initialise"):
        layout.fit(on_meta(gated), labelled())


@on_ranks((2, 1), (2, 2))
def test_a_model_that_is_left_spread_out_goes_on_with_its_trainer_and_no_other(layout):
    batches = labelled(2 * layout.replicas)
    run = layout.fit(Deep, batches, batches, reassemble=False)
    reference = Deep()
    reference.load_state_dict(one_process(Deep, batches, replicas=layout.replicas).weights)
    (result,) = run.trainer.validate(run.module, loader(batches[:1] * layout.replicas), verbose=False)
    assert result["loss"] == pytest.approx(reference.training_step(batches[0], 0).item(), rel=1e-5)
    assert in_memory(run.module) < 15
    with pytest.raises(PipelineError, match="an earlier run left on another rank"):
        layout.fit(run.module, batches)


def test_a_spawned_run_cannot_leave_the_model_spread_out():
    with pytest.raises(ValueError, match="reassemble"):
        PPAlignStrategy(start_method="spawn", reassemble=False)


class Calls(L.Callback):
    """Calls the model in hooks, and notes a collective's result in the same hook."""

    def __init__(self, only_on_rank_zero):
        self.results, self.only_on_rank_zero = [], only_on_rank_zero

    def call(self, trainer, module, *_):
        if trainer.is_global_zero or not self.only_on_rank_zero:
            with torch.inference_mode():
                self.results.append(module(torch.ones(1, WIDTH, device=module.device)).clone())
        module.all_gather(torch.ones(1, device=module.device))

    on_fit_start = on_train_batch_end = on_validation_epoch_end = on_train_end = call


@on_ranks(*LAYOUTS, in_turn=True)
@pytest.mark.parametrize("only_on_rank_zero", [False, True])
@pytest.mark.parametrize("options", [{}, NO_ROOM], ids=["room for all", "a layer at a time"])
def test_hooks_call_the_model_while_it_is_spread_out(layout, only_on_rank_zero, options):
    batches, calls, expected = labelled(2 * layout.replicas), Calls(only_on_rank_zero), []
    with small_pages():
        run = layout.fit(Deep, batches, batches, {"callbacks": [calls]}, schedule="1f1b", **options)
    for steps in (0, 1, 2, 2, 2):
        reference = Deep()
        reference.load_state_dict(
            one_process(Deep, batches[: steps * layout.replicas], replicas=layout.replicas).weights
        )
        expected.append(reference(torch.ones(1, WIDTH)).detach())
    assert_close(calls.results, expected if run.trainer.is_global_zero or not only_on_rank_zero else [])
    assert_close(run.module.state_dict(), reference.state_dict())


@on_ranks(*LAYOUTS, in_turn=True)
@pytest.mark.parametrize("options", [{}, NO_ROOM], ids=["room for all", "a layer at a time"])
def test_a_hook_calls_torch_distributed_while_rank_zero_calls_the_model(layout, options):
    class Samples(Deep):
        def on_train_batch_end(self, *_):
            ranks, self.sample, one = self.trainer.world_size, [None], torch.ones(1, device=self.device)
            for collective in (
                barrier,
                lambda: dist.all_reduce(one),
                lambda: dist.all_gather([one.clone() for _ in range(ranks)], one),
                lambda: dist.broadcast_object_list(self.sample),
            ):
                if self.trainer.is_global_zero:
                    self.sample = [self(torch.ones(1, WIDTH, device=self.device)).detach().cpu()]
                with torch.no_grad():
                    self.blocks[14].bias += 0
                collective()

    with small_pages():
        run = layout.fit(Samples, labelled(layout.replicas), schedule="1f1b", **options)
    assert_close(run.module.sample, [run.module(torch.ones(1, WIDTH))])


@on_ranks((2, 1))
def test_a_model_from_the_meta_device_is_said_to_start_from_its_initialisers(layout):
    with mock.patch.object(readiness, "rank_zero_info") as say:
        layout.fit(Deep, labelled(1))
        assert not say.called
        layout.fit(on_meta(), labelled(1))
    count = sum(parameter.numel() for parameter in Deep().parameters())
    assert say.call_args.args[0].startswith(f"{count:,} parameters are on the meta device")


@on_ranks((2, 1))
def test_a_call_in_the_middle_of_an_update_is_refused_by_name(layout):
    class TooEarly(Stack):
        def configure_gradient_clipping(self, optimizer, *_, **__):
            self(torch.ones(1, WIDTH, device=self.device))

    with pytest.raises(PipelineError, match=r"reads `.*weight`.*hooks around a batch"):
        layout.fit(TooEarly, labelled())


@on_ranks((2, 2))
def test_a_step_that_runs_whole_borrows_weights_between_its_collectives(layout):
    class Gathers(Deep):
        def validation_step(self, batch, batch_idx):
            hidden = batch[0]
            for _ in range(6):
                hidden = self.all_gather(self.blocks[0](self.blocks[7](self.blocks[14](hidden)))).mean(0)
            self.log("size", hidden.sum())

    with small_pages():
        run = layout.fit(Gathers, labelled(2), labelled(1) * 2, schedule="1f1b", **NO_ROOM)
    hidden = labelled(1)[0][0]
    for _ in range(6):
        hidden = run.module.blocks[0](run.module.blocks[7](run.module.blocks[14](hidden)))
    assert run.metrics["size"] == pytest.approx(hidden.sum().item(), rel=1e-4)


@on_ranks((2, 1), (2, 2), in_turn=True)
@pytest.mark.parametrize("schedule", GENERATORS)
def test_recomputation_changes_no_bit_with_dropout(layout, schedule):
    runs = [
        layout.fit(lambda: Deep(dropout=0.2), labelled(4), schedule=schedule, recompute=recompute, bitwise=True)
        for recompute in (False, True)
    ]
    assert_close(*(run.module.state_dict() for run in runs), rtol=0, atol=0)


@on_ranks((2, 1))
def test_recomputation_repeats_the_chosen_chunks_and_no_side_effect(layout):
    calls = []

    class Counts(Normed):
        def __init__(self):
            super().__init__()
            self.seen, self.blocks[0][2] = [], type("Noted", (nn.Tanh,), {"forward": noted})()

        def training_step(self, batch, batch_idx):
            self.seen.append(batch_idx)
            self.log("calls", 1.0, reduce_fx="sum")
            return super().training_step(batch, batch_idx)

        def on_train_batch_start(self, batch, batch_idx):
            calls.clear()

    def noted(layer, hidden):
        calls.append(None)
        return hidden.tanh()

    expected = one_process(Counts, labelled(2, 16)).weights
    for chosen, repeats in (([0], 2), ([1], 1)):
        run = layout.fit(Counts, labelled(2, 16), cuts=["blocks.2"], recompute=chosen)
        assert_close(run.module.state_dict(), expected)
        assert (run.module.seen, run.metrics["calls"]) == ([0] * 4 + [1] * 4, 4)
        assert run.trainer.is_global_zero or len(calls) == 4 * repeats
    with pytest.raises(PipelineError, match="names chunk 2, but the plan has chunks 0 to 1"):
        layout.fit(Counts, labelled(2, 16), cuts=["blocks.2"], recompute=[2])


@on_ranks((2, 2))
def test_synchronised_statistics_move_once_under_recomputation(layout):
    assert_as_reference(layout, Normed, labelled(6), recompute=True)


def rescale(module):
    size = module.blocks[14].weight.norm()
    for parameter in module.parameters():
        parameter.div_(size)


def shift(module):
    for first, second in zip(module.blocks[1:14], module.blocks[13:0:-1], strict=True):
        first.weight.data.mul_(0.5).add_(second.weight.data, alpha=0.25)


def replace(module):
    module.blocks[1].weight.data = module.blocks[14].weight.data
    module.blocks[14].weight.data = module.blocks[14].weight.data * 0.5


@on_ranks(*LAYOUTS, in_turn=True)
@pytest.mark.parametrize("edit", [rescale, shift, replace])
@pytest.mark.parametrize("options", [{}, NO_ROOM], ids=["room for all", "a layer at a time"])
def test_a_hook_reads_other_stages_weights_as_they_are_at_that_line(layout, edit, options):
    class Edited(Deep):
        def on_train_batch_end(self, *_):
            with torch.no_grad():
                edit(self)

    batches, expected = labelled(layout.replicas), Edited()
    with small_pages():
        run = layout.fit(Edited, batches, schedule="1f1b", **options)
    expected.load_state_dict(one_process(Deep, batches, replicas=layout.replicas).weights)
    expected.on_train_batch_end()
    assert_close(run.module.state_dict(), expected.state_dict())


@on_ranks((2, 1), (4, 1))
@pytest.mark.cpu_only  # the reference draws from the CPU's generator
def test_a_hook_that_draws_new_weights_gives_those_of_one_process_to_every_tied_copy(layout):
    class Reset(Deep):
        def on_train_epoch_end(self):
            torch.manual_seed(1)
            for block in self.blocks:
                block.weight.data.normal_()

    run, expected = layout.fit(Reset, labelled(1), schedule="1f1b"), Reset()
    expected.on_train_epoch_end()
    assert_close(*([block.weight for block in module.blocks] for module in (run.module, expected)))
