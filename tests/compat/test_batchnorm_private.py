"""The private names of torch that batch norm uses. A failure here points at the one that an upgrade changed."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from batchnorm.test_batchnorm_graphs import TWO, join
from lightning_pp._compat import batchnorm_internals
from toy import on_ranks


def test_a_reentrant_checkpoint_shows_its_node_its_outputs_and_its_function():
    found, have_backward = [], []

    def body(x):
        found.extend(batchnorm_internals.enclosing_functions())
        have_backward.append(found[-1].has_backward)  # while it runs: an older torch then frees an unused node
        return 2 * x

    output = checkpoint(body, x := torch.ones(1, requires_grad=True), use_reentrant=True)
    (function,) = found
    assert function.node is output.grad_fn
    assert [tensor is output for tensor in function.outputs()] == [True]
    setattr(*function.region, lambda x: 3 * x)
    output.backward()
    assert x.grad == 3
    with torch.no_grad():
        checkpoint(body, x, use_reentrant=True)
    assert have_backward == [True, False]


def test_other_checkpoints_show_beneath_other_hooks_and_can_be_redirected():
    found, repeats = [], []

    def body(x):
        with torch.autograd.graph.save_on_cpu():
            found.append(batchnorm_internals.enclosing_checkpoints())
        return x.exp()

    x = torch.ones(1, requires_grad=True)
    output = checkpoint(lambda x: checkpoint(body, x, use_reentrant=False), x, use_reentrant=False)
    inner, _ = found[0]
    original = getattr(*inner)
    setattr(*inner, lambda *args: repeats.append(batchnorm_internals.in_backward()) or original(*args))
    output.backward()
    assert repeats == [True]
    assert not batchnorm_internals.in_backward()
    assert not batchnorm_internals.enclosing_checkpoints()


def test_a_callback_runs_after_the_last_node():
    x, seen = torch.ones(1, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda _: batchnorm_internals.after_backward(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [2]


def test_hooks_and_calls_of_modules_show():
    def hook(*_):
        depths.append(len(list(batchnorm_internals.module_calls())))

    model, depths = nn.Sequential(nn.Identity()), []
    model[0].register_forward_pre_hook(hook)
    model(None)
    assert batchnorm_internals.pre_hooks_of(model[0]) == [hook]
    assert depths == [2]


@on_ranks(TWO)
def test_ddp_and_a_groups_timeout_show(layout):
    join()
    ddp, seen = DistributedDataParallel(nn.Linear(1, 1)), []
    ddp.module.register_forward_pre_hook(lambda *_: seen.append(batchnorm_internals.running_ddp()))
    ddp(torch.ones(1))
    assert seen == [ddp]
    assert (
        batchnorm_internals.timeout_of(dist.new_group(timeout=timedelta(seconds=7)), torch.device("cpu")).seconds == 7
    )
