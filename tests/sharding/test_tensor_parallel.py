"""What goes wrong silently under torch's tensor parallelism is right here, or refused by name."""

import copy
import functools
import os
import pickle
from datetime import timedelta
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

from launching import errors_of
from lightning_pp import PPAlignStrategy
from lightning_pp.errors import PipelineError
from llamas import FLAGS, Llama, assert_same_weights, fit, model_plan, texts
from toy import on_ranks
from training import CLASSES, WIDTH, Module, labelled

SHARDED = {"stages": 2, "tensor_parallel_size": 2}
HOW = {"pipelined": {"micro_batches": 2}, "lockstep": {"micro_batches": 1}}


def assert_as_one_device(layout, make_module, batches, flags=FLAGS, **options):
    ranks = layout.stages * layout.replicas
    module, trainer = fit(ranks, layout.folder, make_module, batches, flags, **{**SHARDED, **options})
    assert_same_weights(module, fit(1, layout.folder, make_module, batches, flags)[0])
    return module, trainer.strategy._run.steps.pipeline.router.standings["training_step"].compiled


def without(path):
    return lambda: {name: style for name, style in model_plan().items() if name != path}


LLAMAS = {
    "a norm over each head": {"family": "qwen3"},
    "tied": {"tie_word_embeddings": True},
    "tied to a module that is not in the plan": {"tie_word_embeddings": True, "plan": without("model.embed_tokens")},
    "tied with other placements": {
        "tie_word_embeddings": True,
        "plan": lambda: {**model_plan(), "model.embed_tokens": ColwiseParallel(output_layouts=Replicate())},
    },
    "with a cache and eager attention": {"use_cache": True, "attn_implementation": "eager"},
}


@pytest.mark.slow
@on_ranks((2, 2))
@pytest.mark.parametrize("case", LLAMAS)
def test_a_llama_trains_as_on_one_device(layout, case):
    assert assert_as_one_device(layout, lambda: Llama(**LLAMAS[case]), texts(2), micro_batches=2)[1] is not None


@pytest.mark.slow
@on_ranks((2, 2))
def test_a_norm_over_each_head_in_lockstep(layout):
    assert_as_one_device(layout, lambda: Llama(family="qwen3", tie_word_embeddings=True), texts(2), micro_batches=1)


class Chain(Module):
    """The shards' values pass through the step's own code, and may cross a cut."""

    def __init__(self, between=lambda module, hidden: hidden.tanh() * module.gain):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.head, self.gain, self.between = nn.Linear(WIDTH, CLASSES), nn.Parameter(torch.tensor(1.5)), between

    def configure_model(self):
        if self.device_mesh is not None:
            plan = {f"layers.{at}": RowwiseParallel() if at % 2 else ColwiseParallel() for at in range(4)}
            parallelize_module(self, self.device_mesh["tensor_parallel"], plan)

    def forward(self, hidden):
        for at in (0, 2):
            hidden = self.layers[at + 1](self.between(self, self.layers[at](hidden)))
        return self.head(hidden)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])


@pytest.mark.slow
@on_ranks((2, 2))
@pytest.mark.parametrize("recompute", [False, True])
def test_a_shards_values_cross_a_cut(layout, recompute):
    module, route = assert_as_one_device(layout, Chain, labelled(4), cuts=["layers.1"], chunks=1, recompute=recompute)
    assert route is not None
    assert type(module.layers[0]) is nn.Linear
    assert pickle.loads(pickle.dumps(copy.deepcopy(module.layers)))[0].weight.shape == (WIDTH, WIDTH)


@pytest.mark.slow
@on_ranks((1, 2))
def test_one_stage_and_a_second_run(layout):
    module, _ = assert_as_one_device(layout, Chain, labelled(4), stages=1)
    expected = fit(1, layout.folder, lambda: copy.deepcopy(module), labelled(2))[0]
    assert_same_weights(fit(2, layout.folder, lambda: module, labelled(2), **{**SHARDED, "stages": 1})[0], expected)


@on_ranks((2, 2))
def test_manual_optimization(layout):
    class Manual(Chain):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            nn.utils.clip_grad_norm_(self.parameters(), 0.1)
            self.optimizers().step()

    assert_as_one_device(layout, Manual, labelled(3), flags={})


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))
        self.scale = nn.Parameter(torch.full((WIDTH,), 0.5))

    def forward(self, hidden):
        return hidden + self.scale * self.mlp(self.norm(hidden))


class Sequences(Module):
    """This has the plan of Lightning's own example: sequence parallelism between the layers, and a parallel loss."""

    def __init__(self):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(40, WIDTH), nn.ModuleList(Block() for _ in range(4))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 40)

    def configure_model(self):
        plan = {
            "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
            "layers.*.norm": SequenceParallel(),
            "layers.*.mlp": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
            "layers.*.mlp.0": ColwiseParallel(),
            "layers.*.mlp.2": RowwiseParallel(output_layouts=Shard(1)),
            "norm": SequenceParallel(),
            "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Shard(-1), use_local_output=False),
        }
        if self.device_mesh is not None:
            parallelize_module(self, self.device_mesh["tensor_parallel"], plan)

    def training_step(self, batch, batch_idx):
        hidden = self.embedding(batch)
        for layer in self.layers:
            hidden = layer(hidden)
        logits = self.head(self.norm(hidden))
        with loss_parallel():
            loss = F.cross_entropy(logits.reshape(-1, 40), batch.flip(1).reshape(-1))
        self.log("loss_of_step", loss)
        return loss

    def backward(self, *args, **kwargs):
        with loss_parallel():
            super().backward(*args, **kwargs)


@pytest.mark.slow
@on_ranks((2, 2))
@pytest.mark.parametrize("options", [{}, {"micro_batches": 1}, {"cuts": ["head"], "chunks": 1}], ids=str)
def test_sequence_and_loss_parallelism(layout, options):
    route = assert_as_one_device(layout, Sequences, texts(4), **options)[1]
    assert (route is None) == ("micro_batches" in options)


def gathered_over_shards(module, tensor):
    everyone = [None, None]
    dist.all_gather_object(everyone, tensor, module.device_mesh["tensor_parallel"].get_group())
    return everyone


@on_ranks((1, 2))
@pytest.mark.parametrize("how", HOW)
def test_each_shard_draws_its_own_dropout_mask(layout, how):
    masks = []

    class Dropping(nn.Dropout):
        def forward(self, hidden):
            result = super().forward(hidden)
            Chain.latest = result.detach().as_subclass(torch.Tensor).cpu().eq(0).tolist()
            return result

    def make_module():
        module = Chain(lambda module, hidden: module.dropout(hidden))
        module.dropout = Dropping()
        module.head = nn.Sequential(nn.Dropout(), module.head)  # on whole values, where the masks must be the same
        return module

    note = L.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda trainer, module, *_: masks.append(gathered_over_shards(module, Chain.latest))
    )
    fit(2, layout.folder, make_module, labelled(2, 16), {"callbacks": [note]}, **{**SHARDED, "stages": 1, **HOW[how]})
    assert len({str(mask) for shards in masks for mask in shards}) == 4


@pytest.mark.slow
@on_ranks((2, 2))
def test_hooks_initialise_and_edit_shards_as_they_would_whole_weights(layout):
    class Late(Chain):
        def on_train_start(self):
            torch.manual_seed(3)
            for layer in self.layers:
                nn.init.kaiming_uniform_(layer.weight)
                layer.bias.data.normal_()
            nn.init.orthogonal_(self.layers[0].weight)
            nn.init.trunc_normal_(self.layers[1].weight.data, std=0.3, a=-0.4, b=0.4)
            self.layers[3].reset_parameters()

        def on_before_optimizer_step(self, optimizer):
            nn.utils.clip_grad_norm_(self.parameters(), 0.1)

        def on_train_batch_end(self, *arguments):
            with torch.no_grad():
                for parameter in self.parameters():
                    parameter.mul_(0.9).clamp_(-0.5, 0.5)

    assert_as_one_device(layout, Late, labelled(2))


@pytest.mark.slow
@on_ranks((2, 2))
def test_all_shards_train_on_the_first_ones_batches(layout):
    own = labelled(3, seed=1 + rank_zero_only.rank)
    module, _ = fit(4, layout.folder, Chain, own, **SHARDED)
    assert_same_weights(module, fit(1, layout.folder, Chain, labelled(3))[0])


@pytest.mark.slow
@on_ranks((2, 2))
def test_a_hook_generates(layout):
    class Sampling(Llama):
        def on_train_end(self):
            self.tokens = self.model.generate(texts(1)[0].to(self.device), max_new_tokens=3, do_sample=False).tolist()

    module, _ = fit(4, layout.folder, Sampling, texts(1), **SHARDED)
    assert module.tokens == fit(1, layout.folder, Sampling, texts(1))[0].tokens


@pytest.mark.slow
@on_ranks((2, 2))
def test_a_step_reads_its_own_place_in_the_mesh(layout):
    class Asking(Chain):
        def training_step(self, batch, batch_idx):
            assert self.device_mesh["tensor_parallel"].get_local_rank() == self.shard
            assert (self.global_rank, self.trainer.world_size) == (0, 1)
            return super().training_step(batch, batch_idx)

        def on_train_start(self):
            Asking.shard = dist.get_rank() % 2

    assert fit(4, layout.folder, Asking, labelled(2), **SHARDED)[1].global_step == 2


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, gain):
        ctx.save_for_backward(hidden, gain)
        return hidden.as_subclass(torch.Tensor) * gain

    @staticmethod
    def backward(ctx, gradient):
        hidden, gain = ctx.saved_tensors
        return gradient * gain, (gradient * hidden).sum()


def rotated(module, hidden):
    pairs = torch.view_as_complex(hidden.reshape(len(hidden), -1, 1, 2))
    return torch.view_as_real(pairs * (0.6 + 0.8j)).flatten(1)


@on_ranks((2, 2))
@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("between", [lambda module, hidden: Scaled.apply(hidden, module.gain), rotated], ids=["f", "c"])
def test_an_autograd_function_and_a_complex_view_take_a_shards_values(layout, between, how):
    assert_as_one_device(layout, lambda: Chain(between), labelled(2), **HOW[how])


def fused_plan():
    return {"model.layers.*.mlp.gate_up_proj": ColwiseParallel(), "model.layers.*.mlp.down_proj": RowwiseParallel()}


class Penalised(Chain):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + sum(p.square().sum() for p in self.parameters())


class Moody(Chain):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (1 + self.shard)

    def on_train_start(self):
        self.shard = dist.get_rank() % 2


REFUSED = {
    "a fused projection": (lambda: Llama(family="phi3", plan=fused_plan, eos_token_id=1), texts, "fused projection"),
    "a typo": (lambda: Llama(plan=lambda: {"model.layers.*.mlp.upp": ColwiseParallel()}), texts, "'upp'"),
    "a softmax": (lambda: Chain(lambda _, hidden: hidden.softmax(-1)), labelled, "`softmax` along"),
    "a norm": (lambda: Chain(lambda _, hidden: hidden / hidden.norm()), labelled, "to a number"),
    "a maximum": (lambda: Chain(lambda _, hidden: hidden / hidden.detach().max()), labelled, "to a number"),
    "a hidden use": (
        lambda: Chain(lambda module, hidden: hidden.as_subclass(torch.Tensor) * module.gain),
        labelled,
        "different gradients for `gain`",
    ),
    "a penalty": (Penalised, labelled, "outside its module"),
    "no plan": (lambda: Llama(plan=dict), texts, "not parallelised"),
    "other losses": (Moody, labelled, "different losses"),
}


@on_ranks((2, 2))
@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_right_is_refused(layout, case, how):
    make_module, make_batches, cause = REFUSED[case]
    with pytest.raises(PipelineError, match=cause):
        fit(4, layout.folder, make_module, make_batches(2), **SHARDED, **HOW[how])


@pytest.mark.slow
def test_a_call_on_one_shard_alone_is_refused_and_does_not_hang():
    class Peeking(Chain):
        def on_train_epoch_end(self):
            if self.global_rank == 0:
                self(torch.ones(1, WIDTH, device=self.device))

    work = functools.partial(fit, 2, make_module=Peeking, batches=labelled(1), stages=1, tensor_parallel_size=2)
    assert "Make the call on every rank" in errors_of(2, work)[0]


HOOKS = {
    "to a number": lambda module: module.layers[0].weight.norm(),
    "slices the dimension": lambda module: module.layers[0].weight.data[0].zero_(),
    "save_pretrained": lambda module: pickle.dumps(module.state_dict()),
}


@pytest.mark.parametrize("cause", HOOKS)
def test_a_hook_that_would_take_a_shard_for_the_weight_is_refused(cause):
    hook = L.pytorch.callbacks.LambdaCallback(on_train_end=lambda trainer, module: HOOKS[cause](module))
    work = functools.partial(fit, 2, make_module=Chain, batches=labelled(1), flags={"callbacks": [hook]})
    assert all(cause in error for error in errors_of(2, functools.partial(work, stages=1, tensor_parallel_size=2)))


@pytest.mark.slow
def test_transformers_own_export_does_not_write_shards_for_weights(tmp_path):
    hook = L.pytorch.callbacks.LambdaCallback(on_train_end=lambda _, module: module.model.save_pretrained(tmp_path))
    work = functools.partial(fit, 2, make_module=Llama, batches=texts(1), flags={"callbacks": [hook]})
    errors = errors_of(2, functools.partial(work, stages=1, tensor_parallel_size=2))
    assert all("trainer.strategy.save_pretrained" in error for error in errors)
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize("how", HOW)
def test_a_failure_on_one_shard_ends_the_run_and_is_named_on_all_ranks(how):
    def between(module, hidden):
        if module.global_step and os.environ["RANK"] == "1":
            raise torch.OutOfMemoryError("no room on this shard")
        return hidden

    def work(folder):
        with mock.patch("lightning_pp.distributed.ranks._SHARDS_APART", timedelta(seconds=1)):
            fit(2, folder, lambda: Chain(between), labelled(2), stages=1, tensor_parallel_size=2, **HOW[how])

    assert all("no room on this shard" in error for error in errors_of(2, work))


def test_options_that_promise_bits_are_refused():
    with pytest.raises(ValueError, match="order of sums"):
        PPAlignStrategy(tensor_parallel_size=2, bitwise=True)
