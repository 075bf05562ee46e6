"""The private names behind `fully_shard` and DTensor. A failure here points at the one that an upgrade changed."""

import lightning as L
import torch
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.utils.hooks import RemovableHandle

from lightning_pp._compat import sharding_internals


def two_shards():
    return sharding_internals.mesh_without_ranks((1, 2), ("data_parallel", "tensor_parallel"))["tensor_parallel"]


def test_a_module_takes_its_mesh_from_where_we_put_it():
    module = L.LightningModule()
    setattr(module, sharding_internals.MESH_OF_MODULE, mesh := object())
    assert module.device_mesh is mesh


def test_fully_shard_is_redirected_and_leaves_the_module_plain():
    layer, calls = nn.Linear(2, 2), []
    with sharding_internals.fully_shard_redirected(lambda module, **options: calls.append((module, options))):
        assert fully_shard(layer, reshard_after_forward=False) is layer
    assert calls == [(layer, {"reshard_after_forward": False})]
    assert vars(layer).keys() == vars(nn.Linear(2, 2)).keys()


def test_a_style_can_be_applied_later_and_its_hooks_taken_off():
    layer, calls = nn.Linear(2, 4), []
    with sharding_internals.meshes_seen_from(0):
        with sharding_internals.styles_redirected(lambda *call: calls.append(call)):
            parallelize_module(layer, two_shards(), ColwiseParallel(), src_data_rank=None)
        ((apply, module, mesh),) = calls
        assert type(layer.weight) is nn.Parameter
        whole, first_id = layer.weight.detach().clone(), RemovableHandle.next_id
        apply(module, mesh)
    assert torch.equal(sharding_internals.local_of(layer.weight), whole[:2])
    assert [len(hooks) for hooks in sharding_internals.take_hooks_since(first_id, layer)] == [1, 1]
    assert [len(hooks) for hooks in sharding_internals.take_hooks_since(first_id, layer)] == [0, 0]


def test_dtensor_communicates_through_the_collectives_that_we_imagine():
    with sharding_internals.meshes_seen_from(0), sharding_internals.collectives_imagined(2):
        mesh, local = two_shards(), torch.tensor([1.0, 2.0])
        assert sharding_internals.all_reduce(local, mesh).tolist() == [2, 4]
        gathered = DTensor.from_local(local, mesh, [Shard(0)]).redistribute(placements=[Replicate()])
    assert sharding_internals.local_of(gathered).tolist() == [1, 2, 1, 2]


def test_the_parallel_loss_stays_on_until_the_run_ends():
    handlers, stock = DTensor._op_dispatcher._custom_op_handlers, funcol._maybe_wrap_tensor
    with sharding_internals.dtensor_adjusted():
        with loss_parallel():
            pass
        assert torch.ops.aten.nll_loss_backward.default in handlers
    assert torch.ops.aten.nll_loss_backward.default not in handlers
    assert funcol._maybe_wrap_tensor is stock


def test_shape_inference_can_be_told_from_a_run():
    with FakeTensorMode():
        assert sharding_internals.is_inferring_shapes()
    assert not sharding_internals.is_inferring_shapes()
