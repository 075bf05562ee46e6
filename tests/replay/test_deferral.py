"""The split backward against plain autograd, in one process."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from lightning_pp.errors import PipelineError
from lightning_pp.replay.split_backward import Deferral

WIDTH = 4


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.bare = (
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, WIDTH, False),
        )
        self.conv, self.attention = Conv1D(WIDTH, WIDTH), nn.MultiheadAttention(WIDTH, 2)
        self.table = nn.Embedding(WIDTH, WIDTH)


def tied(m, x):
    return F.linear(m.second(m.table(torch.arange(3)) * x), m.table.weight)


def hooked(m, x):
    m.first.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return m.second(m.first(m.first(x)))


def penalised(m, x):
    y = m.second(m.first(x).tanh())
    return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0].square()


def implicit(m, x):
    """As a deep equilibrium model does: a hook runs the layer's backward again, with other gradients."""
    y, busy = m.first(x), []

    def solve(gradient):
        if busy:
            return gradient
        busy.append(True)
        return gradient + torch.autograd.grad(y, x, 3 * gradient, retain_graph=True)[0]

    y.register_hook(solve)
    return y


def mixed(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return m.conv(m.second(m.first(x))).float()


# The step, and the weights that must wait.
CASES = {
    "Linear": (lambda m, x: m.bare(m.first(x).relu_()), {"first", "bare"}),
    "F.linear": (lambda m, x: F.linear(x, m.first.weight, m.second.bias), {"first"}),
    "matmul": (lambda m, x: x @ m.first.weight @ m.second.weight.t(), {"first", "second"}),
    "Conv1D": (lambda m, x: m.conv(x), {"conv"}),
    "attention": (lambda m, x: m.attention(x, x, x)[0], {"attention", "attention.out_proj"}),
    "called twice": (lambda m, x: m.first(m.first(x).tanh()), {"first"}),
    "scaled": (lambda m, x: torch.addmm(m.first.bias, x[0], m.first.weight, alpha=2), set()),
    "no gradient for the input": (lambda m, x: m.second(m.first(x.detach())) + x, {"second"}),
    "tied": (tied, {"second"}),
    "hooked": (hooked, {"second"}),
    "gradient penalty": (penalised, set()),
    "backward inside a hook": (implicit, {"first"}),
    "autocast": (mixed, {"first", "second", "conv"}),
    "checkpoint": (lambda m, x: m.second(checkpoint(m.first, x, use_reentrant=False)), {"second"}),
    "reentrant checkpoint": (lambda m, x: m.second(checkpoint(m.first, x, use_reentrant=True)), set()),
    "compiled": (lambda m, x: m.second(torch.compile(m.first, backend="aot_eager")(x)), {"second"}),
}


@pytest.mark.parametrize("case", CASES)
def test_weights_wait_and_then_get_autograds_gradients(case):
    step, expected_to_wait = CASES[case]
    torch.manual_seed(0)
    ours = Parts()
    plain = copy.deepcopy(ours)
    for micro_batch in range(2):
        x = torch.randn(2, 3, WIDTH, requires_grad=True)
        twin, deferral = x.detach().requires_grad_(), Deferral()
        step(plain, twin).square().sum().backward()
        deferral.backward([step(ours, x).square().sum()], [None])
        assert_close(x.grad, twin.grad)
        waiting = {
            name.rpartition(".")[0]
            for name, p in plain.named_parameters()
            if p.grad is not None and ours.get_parameter(name).grad is None
        }
        assert micro_batch or waiting >= expected_to_wait
        deferral.finish()
        assert_close(*({name: p.grad for name, p in module.named_parameters()} for module in (ours, plain)))


def test_a_hook_after_accumulation_sees_the_whole_gradient():
    layer, seen = nn.Linear(WIDTH, WIDTH), []
    layer.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
    for _ in range(2):
        deferral = Deferral()
        deferral.backward([layer(torch.ones(1, WIDTH, requires_grad=True)).sum()], [None])
        deferral.finish()
    assert_close(seen, [torch.ones(WIDTH, WIDTH), torch.full((WIDTH, WIDTH), 2.0)])


def test_a_gradient_that_is_overwritten_meanwhile_is_an_error():
    layer, x = nn.Linear(WIDTH, WIDTH), torch.ones(1, WIDTH, requires_grad=True)
    gradient, deferral = torch.ones(1, WIDTH), Deferral()
    deferral.backward([layer(x)], [gradient])
    gradient.mul_(2)
    with pytest.raises(PipelineError, match="changed in place"):
        deferral.finish()
