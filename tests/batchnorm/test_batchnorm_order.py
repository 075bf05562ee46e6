"""What the ranks agree on: the order of calls, of passes and of backwards, and the errors when they do not."""

import contextlib
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from batchnorm.test_batchnorm_graphs import CASES, TWO, WIDTH, Region, assert_alike, check_step, draw, join, pair, twins
from lightning_pp.batchnorm import OrderedSyncBatchNorm
from lightning_pp.batchnorm.errors import BatchNormError, PeerFailedError
from lightning_pp.batchnorm.registry import Order
from toy import on_ranks


class Calls(nn.Module):
    """Runs `step(self, x)`, or else calls the layers named in a string."""

    def __init__(self, names="abc"):
        super().__init__()
        for name in names:
            self.add_module(name, nn.BatchNorm1d(WIDTH).double())
        OrderedSyncBatchNorm.convert(self)

    def forward(self, step, x=None):
        x = draw()[dist.get_rank()] if x is None else x
        if callable(step):
            return step(self, x)
        for name in step:
            x = self.get_submodule(name)(x)
        return x


@contextlib.contextmanager
def collectives():
    """The names of the collectives that really ran."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names += [event.name for event in profile.events() if event.name.startswith("c10d::")]


def assert_still_usable():
    check_step(*pair(CASES["skipped by one rank"]))


@on_ranks(TWO)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_one_collective_for_each_call_and_direction_and_one_to_close(layout, reentrant):
    model, _ = pair(CASES["plain"] if reentrant is None else [Region(reentrant, CASES["plain"])])
    with collectives() as forward:
        loss = model(twins(draw()))
    with collectives() as backward:
        loss.backward()
    with collectives() as evaluation:
        model.eval()(twins(draw())).backward()
    assert (len(forward), len(backward), len(evaluation)) == (3 + 1, 3, 0)


@on_ranks(TWO)
def test_no_collective_with_one_replica(layout):
    rank = join()
    own = [dist.new_group([member]) for member in range(2)][rank]
    layer = OrderedSyncBatchNorm.convert(OrderedSyncBatchNorm(WIDTH, process_group=own).double())
    with collectives() as names:
        (output := layer(x := twins(draw()))).sum().backward()
    assert not names
    assert_close(output, nn.BatchNorm1d(WIDTH).double()(x))


@on_ranks(TWO)
@pytest.mark.parametrize("orders", [("ab", "ba"), ("abc", "bac"), ("cab", "cba"), ("aab", "aba")], ids="-".join)
@pytest.mark.parametrize("learned", [False, True])
def test_opposite_orders_name_both_layers(layout, orders, learned):
    rank, model = join(), Calls()
    if learned:
        model(orders[0])
    with pytest.raises(BatchNormError, match=r"different orders: replica . calls (`a` after `b`|`b` after `a`)"):
        model(orders[rank])
    assert_still_usable()


@on_ranks(TWO)
def test_the_learned_order_outranks_that_of_registration(layout):
    rank, model = join(), Calls()
    with pytest.raises(BatchNormError, match="register `c` before `a`"):
        model(["ca", "a"][rank])
    model = Calls()
    model("ca")
    model(["ca", "a"][rank])
    assert (model.a.num_batches_tracked, model.c.num_batches_tracked) == (2, 2)


def test_an_order_keeps_the_calls_that_a_pass_skipped():
    order = Order("abca")
    order.learn("adc")
    order.learn("c")
    assert [order.turn(*call) for call in [("a", 0), ("b", 0), ("d", 0), ("c", 0), ("a", 1)]] == [0, 1, 2, 3, 4]
    assert order.turn("b", 1) is None


@on_ranks(TWO)
@pytest.mark.parametrize("backwards", [[[0], [1]], [[1], [0]], [[0, 1]]], ids=str)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_micro_batches_in_flight(layout, backwards, reentrant):
    for case in "called twice", "first skipped":
        model, reference = pair(CASES[case] if reentrant is None else [Region(reentrant, CASES[case])])
        batches = [draw(0), draw(1)]
        batches[1][0] = batches[0][0].detach().requires_grad_()  # only its peer's samples tell rank 0's passes apart
        own = [twins(inputs) for inputs in batches]
        losses = [model(x) for x in own]
        for indices in backwards:
            sum(losses[index] for index in indices).backward()
        sum(sum(reference.together(inputs)) for inputs in batches).backward()
        assert_alike(model, reference)
        assert_close([x.grad for x in own], [inputs[dist.get_rank()].grad for inputs in batches])


@on_ranks(TWO)
@pytest.mark.parametrize("case", ["unused on one rank", "skipped by one rank", "called twice"])
def test_split_backward(layout, case):
    model, reference = pair(CASES[case])
    inputs = draw()
    loss = model(x := twins(inputs))
    loss.backward(inputs=[x], retain_graph=True)
    loss.backward(inputs=list(model.parameters()))
    sum(reference.together(inputs)).backward()
    assert_alike(model, reference)
    assert_close(x.grad, inputs[dist.get_rank()].grad)


@on_ranks(TWO)
@pytest.mark.parametrize("used", [([0], [1]), ([0, 1], [1]), ([0, 1], [0])], ids=str)
def test_backwards_of_different_passes_are_refused(layout, used):
    rank, model = join(), Calls()
    outputs = [model("ab"), model("ab")]
    with pytest.raises(BatchNormError, match="different places in the backward"):
        sum(outputs[index].sum() for index in used[rank]).backward()
    assert_still_usable()


@on_ranks(TWO)
def test_a_backward_on_one_rank_only_is_refused(layout):
    rank, model = join(), Calls()
    output = model("a")
    with pytest.raises(BatchNormError, match="in a backward through batch norm while others are in a forward"):
        output.sum().backward() if rank else model("a")
    assert_still_usable()


@on_ranks(TWO)
def test_models_that_are_built_alike_are_not_mixed_up(layout):
    rank, models = join(), [Calls(), Calls()]
    with pytest.raises(BatchNormError, match="different models"):
        models[rank]("a")


@on_ranks(TWO)
def test_a_failure_reaches_the_peer(layout):
    rank, model = join(), Calls()
    with pytest.raises([PeerFailedError, AttributeError][rank]):
        model(["ab", "az"][rank])
    assert_still_usable()


@on_ranks(TWO)
def test_a_call_while_an_exception_is_handled_is_no_failure(layout):
    join()
    try:
        raise KeyError
    except KeyError:
        assert_still_usable()


@on_ranks(TWO)
def test_an_interrupted_call_is_forgotten(layout):
    def interrupt(model, x):
        model.a(x)
        raise KeyboardInterrupt

    join()
    with pytest.raises(KeyboardInterrupt):
        Calls()(interrupt)
    assert_still_usable()


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, x):
        return layer(x)


def unlisted(model, x):
    return OrderedSyncBatchNorm(WIDTH)(x)


MISUSES = {
    "outside a call of a converted model": lambda x: OrderedSyncBatchNorm(WIDTH)(x),
    "not through `forward`": lambda x: Calls().forward("a"),
    "no submodule": lambda x: Calls()(unlisted),
    "no tensor to tie": lambda x: Calls()(lambda model, x: torch.distributions.Normal(model.a(x), 1)),
    "no second derivative": lambda x: torch.autograd.grad(Calls()("a", x).sum(), x, create_graph=True),
    "before the converted model had returned": lambda x: Calls()(lambda model, x: model.a(x).sum().backward()),
    "autograd Function behind RecomputeBackward": lambda x: Calls()(lambda model, x: Recompute.apply(model.a, x)),
    "inside a reentrant checkpoint": lambda x: checkpoint(Calls(), "a", x, use_reentrant=True),
}


@on_ranks(TWO)
@pytest.mark.parametrize("message", MISUSES)
def test_what_cannot_be_ordered_is_refused(layout, message):
    join()
    with pytest.raises(BatchNormError, match=message):
        MISUSES[message](twins(draw()))
    assert_still_usable()


@on_ranks(TWO)
@pytest.mark.parametrize("case", ["skipped by one rank", "all skipped by one rank"])
def test_a_checkpoint_around_the_whole_model(layout, case):
    model, reference = pair(CASES[case])
    inputs = draw()
    checkpoint(model, twins(inputs), use_reentrant=False).backward()
    sum(reference.together(inputs)).backward()
    assert_alike(model, reference)


@on_ranks(TWO)
def test_a_frozen_layer_on_data_needs_no_gradient(layout):
    join()
    assert not Calls().requires_grad_(False)("ab", twins(draw()).detach()).requires_grad


@on_ranks(TWO)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_graph_that_is_dropped_is_freed_at_once(layout, reentrant):
    model, _ = pair(CASES["plain"] if reentrant is None else [Region(reentrant, CASES["plain"])])
    gc.disable()
    try:
        x = twins(draw())
        alive = weakref.ref(x)
        model(x)
        del x
        assert alive() is None
    finally:
        gc.enable()
