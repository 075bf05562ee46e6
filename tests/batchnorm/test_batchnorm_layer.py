"""The layer as a drop-in: options, shapes, types, accuracy and memory, against `nn.BatchNorm` on the whole batch."""

import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from batchnorm.test_batchnorm_graphs import TWO, join
from lightning_pp.batchnorm import OrderedSyncBatchNorm
from toy import on_ranks

STOCK = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
OPTIONS = [
    {},
    {"momentum": None},
    {"momentum": 0.4, "eps": 0.1},
    {"affine": False},
    {"bias": False},
    {"track_running_stats": False},
    {"affine": False, "track_running_stats": False},
]


def layers(shape, dtype=torch.float32, **options):
    torch.manual_seed(0)
    reference = STOCK[len(shape)](shape[1], dtype=dtype, **options)
    for parameter in reference.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    layer = OrderedSyncBatchNorm(shape[1], dtype=dtype, **options)
    layer.load_state_dict(reference.state_dict())
    return OrderedSyncBatchNorm.convert(layer), reference


def results(layer, x, gradient, rows=slice(None)):
    """The output and the input gradient."""
    x = x[rows].detach().requires_grad_()
    output = layer(x)
    output.backward(gradient[rows])
    return output.detach(), x.grad


def own_rows(cut):
    return [slice(cut), slice(cut, None)][join()]


def compare(layer, reference, x, rows):
    gradient = torch.randn_like(x)
    ours, theirs = results(layer, x, gradient, rows), results(reference, x, gradient)
    assert_close(ours, [tensor[rows] for tensor in theirs])
    assert_close(layer.state_dict(), reference.state_dict())
    for parameter, expected in zip(layer.parameters(), reference.parameters(), strict=True):
        if dist.is_initialized():
            dist.all_reduce(parameter.grad)
        assert_close(parameter.grad, expected.grad)
        parameter.grad = expected.grad = None
    return ours


def test_arguments_are_those_of_sync_batch_norm():
    def arguments(cls):
        return [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]

    assert arguments(OrderedSyncBatchNorm) == arguments(nn.SyncBatchNorm)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_in_one_process_it_is_a_plain_batch_norm(options):
    layer, reference = layers((6, 3, 2), **options)
    for training in True, True, False:
        compare(layer.train(training), reference.train(training), torch.randn(6, 3, 2), slice(None))


@pytest.mark.parametrize("reentrant", [False, True])
def test_in_one_process_recomputation_moves_statistics_once(reentrant):
    layer, reference = layers((6, 3))
    x, gradient = torch.randn(2, 6, 3)
    ours = results(lambda x: checkpoint(layer, x, use_reentrant=reentrant), x, gradient)
    assert_close(ours, results(reference, x, gradient))
    assert_close(layer.state_dict(), reference.state_dict())


@on_ranks(TWO)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("shape", [(7, 3), (7, 3, 4), (7, 3, 2, 4), (7, 3, 2, 1, 4), (7, 600)], ids=str)
def test_options_shapes_and_unequal_batches(layout, shape, options):
    join()
    layer, reference = layers(shape, torch.float64, **options)
    for cut in 3, 1, 0, 7:
        compare(layer, reference, 3 * torch.randn(shape, dtype=torch.float64) + 1, own_rows(cut))
    if reference.track_running_stats:
        compare(layer.eval(), reference.eval(), torch.randn(shape, dtype=torch.float64), own_rows(3))


class Selective(nn.Sequential):
    def forward(self, x):
        def contexts():
            return create_selective_checkpoint_contexts([torch.ops.aten.mul.Tensor])

        return checkpoint(lambda x: (self[0](x) * x).sin(), x, use_reentrant=False, context_fn=contexts)


def compare_selective(rows):
    layer, reference = layers((6, 3), torch.float64)
    x, gradient = torch.randn(2, 6, 3, dtype=torch.float64)
    ours = results(OrderedSyncBatchNorm.convert(Selective(layer)), x, gradient, rows)
    assert_close(ours, [tensor[rows] for tensor in results(lambda x: (reference(x) * x).sin(), x, gradient)])
    assert_close(layer.state_dict(), reference.state_dict())


def test_selective_checkpoint_in_one_process():
    compare_selective(slice(None))


@on_ranks(TWO)
def test_selective_checkpoint(layout):
    compare_selective(own_rows(2))


@on_ranks(TWO)
def test_memory_formats(layout):
    rows = own_rows(2)
    for shape, order in ((5, 3, 4, 2), torch.channels_last), ((5, 3, 4, 2, 2), torch.channels_last_3d):
        for tensor in compare(*layers(shape), torch.randn(shape).contiguous(memory_format=order), rows):
            assert tensor.is_contiguous(memory_format=order)
    compare(*layers((5, 3, 4)), torch.randn(4, 3, 5).permute(2, 1, 0), rows)


@on_ranks(TWO)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("mixed", [True, False])
def test_reduced_precision(layout, dtype, mixed):
    rows, shape = own_rows(5), (16, 4, 6, 6)
    layer, _ = layers(shape, torch.float32 if mixed else dtype)
    exact = nn.BatchNorm2d(4).double()
    exact.load_state_dict(layer.state_dict())
    x, gradient = (torch.randn(shape) + 3).to(dtype), torch.randn(shape).to(dtype)
    with torch.autocast("cpu", dtype, enabled=mixed):
        ours = results(layer, x, gradient, rows)
    for tensor, expected in zip(ours, results(exact, x.double(), gradient.double()), strict=True):
        assert tensor.dtype == dtype
        assert (tensor - expected[rows]).abs().max() <= torch.finfo(dtype).eps * expected.abs().max()
    assert_close(layer.running_var, exact.running_var.to(layer.running_var.dtype))


@on_ranks(TWO)
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_large_mean_costs_no_more_accuracy_than_in_batch_norm(layout, order):
    rows, shape = own_rows(5), (16, 8, 12, 12)
    layer, reference = layers(shape, momentum=1.0)
    exact = copy.deepcopy(reference).double()
    x, gradient = (torch.randn(shape) + 1e4).contiguous(memory_format=order), torch.randn(shape)
    ours = [*results(layer, x, gradient, rows), layer.running_var]
    theirs = [*(tensor[rows] for tensor in results(reference, x, gradient)), reference.running_var]
    truth = [*(tensor[rows] for tensor in results(exact, x.double(), gradient.double())), exact.running_var]
    for own, other, true in zip(ours, theirs, truth, strict=True):
        assert (own - true).abs().max() <= (other - true).abs().max()
        assert_close(own, true.float())


@on_ranks(TWO)
def test_it_saves_no_more_than_batch_norm(layout):
    def saved_bytes(layer):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda _: None):
            layer(torch.randn(4, 3, 8, 8, requires_grad=True))
        return sum(sizes)

    join()
    layer, reference = layers((4, 3, 8, 8))
    assert saved_bytes(layer) <= saved_bytes(reference)


@on_ranks(TWO)
def test_the_output_may_be_changed_in_place(layout):
    layer, reference = layers((6, 3))
    compare(
        nn.Sequential(layer, nn.ReLU(True)), nn.Sequential(reference, nn.ReLU(True)), torch.randn(6, 3), own_rows(2)
    )


@on_ranks(TWO)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_statistics_can_be_gathered_without_autograd(layout, mode):
    rows, (layer, reference) = own_rows(2), layers((6, 3))
    x = torch.randn(6, 3)
    with mode():
        assert_close(layer(x[rows]), reference(x)[rows])
    assert_close(layer.state_dict(), reference.state_dict())


@on_ranks(TWO)
def test_bad_inputs_are_refused(layout):
    rows, (layer, _) = own_rows(1), layers((1, 3))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        layer(torch.randn(1, 3)[rows])
    with pytest.raises(ValueError, match="has 3 channels, but its input has 4"):
        layer(torch.randn(2, 4))
    with pytest.raises(ValueError, match="at least 2D"):
        layer(torch.randn(3))
