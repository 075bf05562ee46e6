"""The split backward against plain autograd."""

import copy
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

import lightning_pp
from lightning_pp.errors import PipelineError
from lightning_pp.replay import split_backward
from lightning_pp.replay.split_backward import Deferral
from toy import on_ranks
from training import ACCELERATOR, Module, one_process, seeded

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


def pointwise(inputs, outputs):
    return nn.Conv1d(inputs, outputs, 1)


@pytest.mark.parametrize(("kind", "shape"), [(nn.Linear, (1, WIDTH)), (pointwise, (1, WIDTH, 1))])
def test_a_hook_after_accumulation_sees_the_whole_gradient(kind, shape):
    layer, seen = kind(WIDTH, WIDTH), []
    layer.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.squeeze().clone()))
    for _ in range(2):
        deferral = Deferral()
        deferral.backward([layer(torch.ones(shape, requires_grad=True)).sum()], [None])
        deferral.finish()
    assert_close(seen, [torch.ones(WIDTH, WIDTH), torch.full((WIDTH, WIDTH), 2.0)])


@pytest.mark.parametrize("overwritten", ["input", "gradient"])
@pytest.mark.parametrize(("kind", "shape"), [(nn.Linear, (1, WIDTH)), (pointwise, (1, WIDTH, 2))])
def test_a_tensor_that_is_overwritten_meanwhile_is_an_error(kind, shape, overwritten):
    layer, x = kind(WIDTH, WIDTH), torch.ones(shape, requires_grad=True)
    gradient, deferral = torch.ones(shape), Deferral()
    deferral.backward([layer(x)], [gradient])
    (x if overwritten == "input" else gradient).detach().mul_(2)
    with pytest.raises(PipelineError, match="changed in place"):
        deferral.finish()


def waiting_in(step, make_module, x):
    """Return the parameters whose gradients waited, having checked all gradients over two micro-batches."""
    ours, plain = seeded(make_module), seeded(make_module)
    waited = []
    for micro_batch in (x, x.flip(-1)):
        own, twin = (micro_batch.clone().requires_grad_() for _ in range(2))
        step(plain, twin).square().mean().backward()
        deferral = Deferral()
        deferral.backward([step(ours, own).square().mean()], [None])
        assert_close(own.grad, twin.grad)
        waited.append({name for name, p in ours.named_parameters() if p.grad is None})
        deferral.finish()
        gradients = ({name: p.grad for name, p in module.named_parameters()} for module in (ours, plain))
        assert_close(*gradients, check_stride=True)
    return waited[0] - waited[1]


# The layer, and the shape of its input.
CONVOLUTIONS = {
    "1d": (lambda: nn.Conv1d(4, 6, 3, stride=2), (2, 4, 9)),
    "2d": (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2)), (2, 4, 7, 6)),
    "3d": (lambda: nn.Conv3d(4, 6, 2, padding=1), (2, 4, 3, 4, 5)),
    "1d transposed": (lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1), (2, 4, 5)),
    "2d transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, (1, 0), groups=2), (2, 4, 5, 4)),
    "3d transposed": (lambda: nn.ConvTranspose3d(4, 6, 2, 2, bias=False), (2, 4, 2, 3, 2)),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5)),
    "depthwise": (lambda: nn.Conv2d(4, 8, 3, groups=4, bias=False), (2, 4, 5, 5)),
    "reflected": (lambda: nn.Conv2d(4, 6, 3, padding="same", padding_mode="reflect"), (2, 4, 5, 5)),
    "unbatched": (lambda: nn.Conv2d(4, 6, 3), (4, 5, 5)),
}


@pytest.mark.parametrize("form", ["float32", "float64", "channels last", "autocast", "master weights"])
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_a_convolutions_weight_and_bias_wait(case, form):
    make_layer, shape = CONVOLUTIONS[case]
    dtype = {"float64": torch.float64, "master weights": torch.bfloat16}.get(form, torch.float32)

    def arranged(tensor):
        formats = {4: torch.channels_last, 5: torch.channels_last_3d} if form == "channels last" else {}
        return tensor.to(dtype, memory_format=formats.get(tensor.ndim, torch.contiguous_format))

    def make():
        layer = make_layer()
        for parameter in layer.parameters():
            parameter.data = arranged(parameter.data)
            parameter.grad_dtype = torch.float32 if form == "master weights" else dtype
        return layer

    def step(layer, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=form == "autocast"):
            return layer(x).relu_()

    x = arranged(seeded(lambda: torch.randn(shape)))
    assert waiting_in(step, make, x) == dict(make().named_parameters()).keys()


def convolutions():
    return nn.ModuleDict({name: nn.Conv2d(WIDTH, WIDTH, 3, padding=1) for name in ("first", "second")})


def chained(m, x):
    return m.second(m.first(x).tanh())


def prepared(prepare):
    """Return a step that first does something, once, to the first layer."""

    def step(m, x):
        if not vars(m).setdefault("is_prepared", False):
            m.is_prepared = True
            prepare(m.first)
        return chained(m, x)

    return step


def halved(module, gradients, *_):
    return tuple(gradient / 2 for gradient in gradients)


def hooked_cast(m, x):
    weight = m.first.weight.double()
    weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return F.conv2d(x.double(), weight)


def hooked_output(m, x):
    y = m.first(x)
    y.register_hook(lambda gradient: gradient.clamp(-0.001, 0.001))
    return m.second(y)


def shared_bias(m, x):
    """One weight is needed at once, and draws the bias along, which draws the other weight."""
    return m.first(F.conv2d(x, m.second.weight, m.first.bias)) + m.second.weight.sum()


def both(layer):
    return {f"{layer}.weight", f"{layer}.bias"}


FIRST, SECOND = both("first"), both("second")
# The step, and the parameters that must wait.
USES = {
    "called twice": (lambda m, x: m.first(m.first(x).tanh()), FIRST),
    "residual": (lambda m, x: x + chained(m, x), FIRST | SECOND),
    "no gradient for the input": (lambda m, x: chained(m, x.detach()) + x, SECOND),
    "frozen weight": (prepared(lambda layer: layer.weight.requires_grad_(False)), SECOND),
    "frozen bias": (prepared(lambda layer: layer.bias.requires_grad_(False)), {"first.weight", *SECOND}),
    "penalised weight": (lambda m, x: chained(m, x) + m.first.weight.norm(), SECOND),
    "penalised bias": (lambda m, x: chained(m, x) + m.first.bias.norm(), SECOND),
    "shared bias": (shared_bias, set()),
    "computed bias": (lambda m, x: m.second(F.conv2d(x, m.first.weight, 2 * m.first.bias)), SECOND),
    "weight norm": (prepared(nn.utils.parametrizations.weight_norm), SECOND),
    "hooked weight": (prepared(lambda layer: layer.weight.register_hook(torch.sign)), SECOND),
    "hooked bias": (prepared(lambda layer: layer.bias.register_hook(torch.sign)), SECOND),
    "hooked cast": (hooked_cast, {"first.weight"}),
    "hooked output": (hooked_output, FIRST | SECOND),
    "full backward hook": (prepared(lambda layer: layer.register_full_backward_hook(halved)), FIRST | SECOND),
    "backward pre-hook": (prepared(lambda layer: layer.register_full_backward_pre_hook(halved)), FIRST | SECOND),
    "hook on the node": (prepared(lambda layer: layer.register_backward_hook(halved)), SECOND),
    "gradient penalty": (penalised, set()),
    "backward inside a hook": (implicit, FIRST),
    "checkpoint": (CASES["checkpoint"][0], SECOND),
    "reentrant checkpoint": (CASES["reentrant checkpoint"][0], set()),
    "compiled": (CASES["compiled"][0], SECOND),
}


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("case", USES)
def test_a_convolution_waits_only_where_nothing_needs_its_gradients(case):
    step, expected_to_wait = USES[case]
    assert waiting_in(step, convolutions, seeded(lambda: torch.randn(2, WIDTH, 5, 5))) == expected_to_wait


def test_a_convolutions_backward_is_halved_and_nothing_is_computed_twice():
    def flops(work):
        with FlopCounterMode(display=False) as counter:
            work()
        return counter.get_total_flops()

    module, x, deferral = convolutions(), torch.ones(2, WIDTH, 5, 5, requires_grad=True), Deferral()
    whole, loss = flops(chained(module, x).sum().backward), chained(module, x).sum()
    assert flops(lambda: deferral.backward([loss], [None])) == flops(deferral.finish) == whole / 2 > 0


def test_a_convolutions_input_is_freed_though_the_graph_lives():
    x, deferral = torch.ones(1, WIDTH, 2, requires_grad=True) * 2, Deferral()
    loss, reference = pointwise(WIDTH, WIDTH)(x).sum(), weakref.ref(x)
    del x
    deferral.backward([loss], [None])
    deferral.finish()
    assert reference() is None


class Convolutional(Module):
    def __init__(self, width=WIDTH, count=8):
        super().__init__()
        kinds = [nn.Conv2d, nn.ConvTranspose2d] * (count // 2)
        self.blocks = nn.Sequential(*(nn.Sequential(kind(width, width, 3, padding=1), nn.Tanh()) for kind in kinds))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.blocks(batch[0]), batch[1])


def images():
    return seeded(lambda: [tuple(torch.randn(2, 8, WIDTH, 5, 5)) for _ in range(3)])


ON_GPUS = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(ACCELERATOR == "cpu", reason="needs a GPU")])


@on_ranks((2, 1))
@pytest.mark.parametrize("accelerator", ["cpu", ON_GPUS])
@pytest.mark.parametrize("schedule", ["zero_bubble", "zero_bubble_v"])
def test_a_pipeline_defers_convolutions_and_trains_as_one_process(layout, schedule, accelerator):
    term, module = split_backward._ConvolutionTerm, seeded(Convolutional).to(memory_format=torch.channels_last)
    with mock.patch.object(term, "_add", autospec=True, side_effect=term._add) as add:
        counts = LambdaCallback(on_train_batch_start=lambda *_: add.reset_mock())  # the dry run defers too
        layout.fit(module, images(), flags={"accelerator": accelerator, "callbacks": [counts]}, schedule=schedule)
    assert add.called
    assert_close(module.state_dict(), one_process(Convolutional, images()).weights)


@pytest.mark.slow
@on_ranks((2, 1))
def test_a_backward_that_reuses_a_convolutions_input_unannounced_stays_whole(layout):
    class Inverted(torch.autograd.Function):
        """As in-place batch norm and reversible nets do, it turns its output back into its input."""

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.sinh())
            return y

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0].data.asinh_().cosh()

    class Activation(nn.Module):
        def forward(self, x):
            return Inverted.apply(x)

    def make():
        module = Convolutional()
        for block in module.blocks:
            block.insert(0, Activation())
        return module

    module = seeded(make)
    layout.fit(module, images(), schedule="zero_bubble")
    assert_close(module.state_dict(), one_process(make, images()).weights)


@pytest.mark.slow
def test_auto_counts_on_deferred_convolutions():
    def plan(**options):
        with torch.device("meta"):
            module, batch = Convolutional(128), tuple(torch.empty(2, 8, 128, 32, 32))
        return lightning_pp.plan(module, batch, stages=2, micro_batches=4, chunks=1, **options)

    chosen = plan()
    assert chosen.schedule == "zero_bubble"
    assert chosen.speed_up > 1.05 * plan(schedule="1f1b").speed_up
