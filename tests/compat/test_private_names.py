"""The private names of torch and Lightning that we use. A failure here points at the one that an upgrade changed."""

import contextlib
import inspect

import lightning as L
import pytest
import torch
import torch.utils.checkpoint
import torchmetrics
from torch import nn

from lightning_pp._compat import lightning_internals, torch_internals
from lightning_pp._compat.old_torch import SHOWS_SAVING_HOOKS
from lightning_pp.replay.intercept import OpWatcher


def test_tensors_tell_their_version_base_and_storage():
    base = torch.zeros(4)
    view, before = base[1:], torch_internals.version_of(base)
    view.add_(1)
    assert torch_internals.version_of(base) > before
    assert torch_internals.base_of(view) is base
    assert (
        torch_internals.storage_of(base.data)
        == torch_internals.storage_of(view)
        != torch_internals.storage_of(base + 0)
    )
    assert torch_internals.written_arguments(torch.ops.aten.add_.Tensor, ("self", "other"), {}) == ["self"]


def test_functions_and_checkpoints_can_be_intercepted():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor):
            return 2 * tensor

    alias, seen, nodes = torch_internals.raw_apply(Double), [], []

    def around(inputs):
        seen.append("checkpoint")
        return contextlib.nullcontext(True)

    with (
        torch_internals.intercept_functions(lambda name, *_: seen.append(name), nodes.append),
        torch_internals.intercept_checkpoints(around),
    ):
        Double.apply(torch.ones(1))
        alias(torch.ones(1))
        torch.utils.checkpoint.checkpoint(torch.sin, torch.ones(1), use_reentrant=False)
    assert seen == ["Double", "checkpoint"]
    assert nodes == ["Double"]
    assert torch_internals.function_behind(alias) is Double
    assert Double.apply(torch.ones(1)) == 2


def test_modules_keep_their_parts_and_compiled_calls_where_we_look():
    names = {torch_internals.BUFFERS, torch_internals.PARAMETERS, torch_internals.SUBMODULES}
    assert names <= torch_internals.MODULE_INTERNALS
    plain, in_place = nn.Linear(1, 1), nn.Linear(1, 1)
    in_place.compile(backend="eager")
    modules = plain, in_place, torch.compile(plain, backend="eager")
    assert [torch_internals.is_compiled(module) for module in modules] == [False, True, True]


def test_lightnings_loop_has_the_seams_that_we_use():
    trainer = L.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    assert type(loop) is lightning_internals.AutomaticOptimization
    assert list(inspect.signature(loop._make_closure).parameters) == ["kwargs", "optimizer", "batch_idx"]
    assert list(inspect.signature(loop._make_zero_grad_fn).parameters) == ["batch_idx", "optimizer"]
    assert vars(trainer._accelerator_connector)["use_distributed_sampler"]
    assert vars(trainer.validate_loop)["inference_mode"]
    assert {"_forward_cache", "_to_sync"} <= vars(torchmetrics.MeanMetric()).keys()


def test_lightning_has_the_signal_handlers_that_we_shadow():
    trainer = L.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    assert all(
        callable(getattr(owner, name)) for owner, name, _ in lightning_internals.signals_redirected(trainer, print)
    )


def test_an_operators_dropout_and_a_dispatch_mode_can_be_switched_off():
    attention = torch_internals.CPU_ATTENTION.default
    assert torch_internals.without_dropout(attention, ("q", "k", "v", 0.5), {}) == (["q", "k", "v", 0.0], {})
    assert torch_internals.without_dropout(torch.ops.aten.add.Tensor, (1, 2), {}) is None
    seen = []
    with OpWatcher(lambda op, inputs, args, kwargs: seen.append(op) or op(*args, **kwargs)) as mode:
        with torch_internals.without_dispatch_mode(mode):
            torch.zeros(1)
        torch.ones(1)
    assert seen == [torch.ops.aten.ones.default]


@pytest.mark.skipif(not SHOWS_SAVING_HOOKS, reason="this torch has no split backward")
def test_a_convolutions_node_tells_its_arguments_and_its_hooks():
    layer, x = nn.ConvTranspose1d(4, 6, 3, 3, 1, 2, groups=2, dilation=4), torch.ones(1, 4, 5, requires_grad=True)
    node = layer(x).grad_fn
    assert type(node) is torch_internals.CONVOLUTION
    assert [id(leaf.variable) for leaf, _ in node.next_functions] == [id(x), id(layer.weight), id(layer.bias)]
    saved_x, weight, *settings = torch_internals.plain_convolution(node)
    assert saved_x is x
    assert weight is layer.weight
    assert settings == [(6,), (3,), (1,), (4,), True, (2,), 2]
    with torch.autograd.graph.save_on_cpu():
        assert torch_internals.plain_convolution(layer(x).grad_fn) is None
    assert not torch_internals.has_hooks_on_results(node)
    assert not torch_internals.has_hooks_on_results(node)  # asking leaves none behind
    node.register_hook(lambda *gradients: None)
    assert torch_internals.has_hooks_on_results(node)
