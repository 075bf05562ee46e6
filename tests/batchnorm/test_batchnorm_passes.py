"""Passes as a driver such as the pipeline runs them."""

import contextlib
import functools
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from batchnorm.test_batchnorm_graphs import (
    CASES,
    THREE,
    TWO,
    Node,
    Region,
    around,
    assert_alike,
    draw,
    gradients,
    join,
    pair,
    twins,
)
from batchnorm.test_batchnorm_order import Calls, collectives
from lightning_pp.batchnorm.errors import PeerFailedError
from lightning_pp.batchnorm.passes import SyncedPass
from lightning_pp.batchnorm.registry import Registry
from lightning_pp.batchnorm.scope import alone
from toy import on_ranks

CPU = torch.device("cpu")
group = functools.cache(dist.new_group)


class Leave(BaseException):
    pass


def new_pass(model):
    return SyncedPass(Registry(model), group(), CPU)


def run_batch(model, reference):
    """F0 F1 B0 B1. The first backward takes the tail as a root, and the second ties it to the loss."""
    batches, passes, losses = [draw(0), draw(1)], [new_pass(model), new_pass(model)], []
    for synced, inputs in zip(passes, batches, strict=True):
        with synced.forward():
            losses.append(model(twins(inputs)))
    with passes[0].backward():
        torch.autograd.backward([losses[0], passes[0].tail()])
    with passes[1].backward():
        passes[1].tie(losses[1]).backward()
    sum(sum(reference.together(inputs)) for inputs in batches).backward()
    assert_alike(model, reference)


@on_ranks(TWO)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_passes_in_flight(layout, reentrant):
    for parts in CASES.values():
        run_batch(*pair(parts if reentrant is None else [Region(reentrant, parts)]))


@on_ranks(TWO)
def test_a_pass_that_leaves_early_and_has_no_other_gradient(layout):
    model, reference = pair([Node("A", unused=(0,)), Node("B", 1, skipped=(0,), unused=(0,))])
    rank, inputs, synced = dist.get_rank(), draw(), new_pass(model)
    with contextlib.suppress(Leave), synced.forward():
        loss = model(twins(inputs))
        raise Leave
    with synced.backward():
        if rank:
            synced.tie(loss).backward()
    sum(reference.together(inputs)).backward()
    assert_alike(model, reference)


@on_ranks(TWO, THREE)
def test_a_replica_sits_out(layout):
    model, reference = pair([node._replace(skipped=(1,)) for node in around(unused=(0,))])
    inputs, synced, has_samples = draw(), new_pass(model), dist.get_rank() != 1
    with synced.forward():
        loss = model(twins(inputs)) if has_samples else None
    with synced.backward():
        if has_samples:
            synced.tie(loss).backward()
    sum(reference.together(inputs)).backward()
    assert_alike(model, reference)


def fail(*_):
    raise KeyError


def fails_at(place, rank):
    """Two passes in flight, of which the first fails on one rank. Return the errors that this rank saw."""
    model, _ = pair(around(unused=(0,)))
    place, errors = place if dist.get_rank() == rank else None, []
    passes, losses = [new_pass(model), new_pass(model)], {}

    def step():
        with contextlib.ExitStack() as hooks:
            if place in ("A", "C"):
                hooks.enter_context(model.norms[place].register_forward_pre_hook(fail))
            if place == "backward of C":
                hooks.enter_context(model.norms.C.register_forward_hook(lambda _, x, y: y.register_hook(fail) and None))
            if place == "backward of A":
                hooks.enter_context(model.norms.A.register_forward_hook(lambda _, x, y: y.register_hook(fail) and None))
            loss = model(twins(draw()))
        return fail() if place == "end" else loss

    try:
        if place == "upstream":
            passes[0].abandon_forward()
        else:
            with passes[0].forward():
                losses[0] = step()
    except (KeyError, PeerFailedError) as error:
        errors.append(type(error))
        passes[0].abandon_forward()
    with passes[1].forward():
        losses[1] = model(twins(draw()))
    try:
        if place == "downstream" or 0 not in losses or errors:
            passes[0].abandon_backward()
        else:
            with passes[0].backward():
                passes[0].tie(losses[0]).backward()
    except (KeyError, PeerFailedError) as error:
        errors.append(type(error))
        passes[0].abandon_backward()
    with passes[1].backward():
        passes[1].tie(losses[1]).backward()
    return errors


@on_ranks(TWO, THREE)
@pytest.mark.parametrize("place", ["upstream", "A", "C", "end", "downstream", "backward of C", "backward of A"])
def test_a_failure_raises_on_the_peers_and_the_group_goes_on(layout, place):
    errors = fails_at(place, rank=1)
    own = [] if place.endswith("stream") else [KeyError]
    assert errors == (own if dist.get_rank() == 1 else [PeerFailedError])
    run_batch(*pair(CASES["skipped by one rank"]))


@on_ranks(TWO)
def test_a_swallowed_failure_is_raised_at_the_close(layout):
    model, _ = pair(CASES["plain"])
    synced = new_pass(model)
    if dist.get_rank():
        synced.abandon_forward()
    else:
        with pytest.raises(PeerFailedError), synced.forward(), contextlib.suppress(Exception):
            model(twins(draw()))
    run_batch(*pair(CASES["plain"]))


@on_ranks(TWO)
def test_the_driver_gives_the_order(layout):
    join()
    model = Calls()
    with alone(calls := []):
        model("ca")
    registry = Registry(model)
    registry.order.learn(registry.names[registry.number_of(layer)] for layer in calls)
    with SyncedPass(registry, group(), CPU).forward():
        model(["ca", "a"][dist.get_rank()])
    assert (model.a.num_batches_tracked, model.c.num_batches_tracked) == (2, 2)


@on_ranks(TWO)
@pytest.mark.parametrize("driver", ["alone", "no group"])
def test_without_peers_the_layer_is_a_plain_batch_norm(layout, driver):
    model, reference = pair([Region(False, CASES["plain"])])
    synced, x = SyncedPass(Registry(model), None, CPU), twins(draw())
    with collectives() as names:
        with alone() if driver == "alone" else synced.forward():
            loss = model(x)
        with alone() if driver == "alone" else synced.backward():
            synced.tie(loss).backward()
    assert not names
    reference.parts = CASES["plain"]
    reference(x).backward()
    assert_close(gradients(model), gradients(reference))
    assert_close(model.state_dict(), reference.state_dict())


@on_ranks(TWO)
def test_alone_keeps_no_tensor(layout):
    join()
    model = Calls()
    with alone():
        x = torch.randn(4, 3, dtype=torch.float64)
        alive = [weakref.ref(x), weakref.ref(model("ab", x))]
        del x
        assert [reference() for reference in alive] == [None, None]


@on_ranks(TWO)
def test_no_attribute_is_set(layout):
    def attributes():
        return [{name: id(value) for name, value in vars(module).items()} for module in model.modules()]

    model, reference = pair(CASES["skipped by one rank"])
    before, buffers = attributes(), list(model.buffers())
    run_batch(model, reference)
    assert attributes() == before
    assert all(now is then for now, then in zip(model.buffers(), buffers, strict=True))
