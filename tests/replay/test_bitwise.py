"""`bitwise=True`: every layout has the bits of one plain PyTorch loop, and so the bits of every other layout."""

import collections
import copy
import functools
import hashlib
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from launching import launch
from lightning_pp import PPAlignStrategy
from lightning_pp.data.module import AlignedDataModule
from lightning_pp.errors import PipelineError
from lightning_pp.schedule.generators import GENERATORS
from lightning_pp.utilities.rng_state import derive_seed
from toy import Toy, on_ranks
from training import WIDTH, Module, Stack, labelled, loader, make_trainer, plain_block, seeded, unwatched

BATCH, MICRO_BATCH = 8, 2
VOCABULARY, TOKENS = 19, 5
CLIP = 0.5
LAYOUTS = (1, 1), (1, 2), (1, 4), (2, 1), (4, 1), (2, 2)


def plain(make_module, tensors, accumulate=1, clip=None, autocast=False):
    """The reference: each micro-batch's gradient by itself, and their sum from left to right."""
    module, losses = seeded(make_module), []
    optimizer = module.configure_optimizers()
    for step, window in enumerate(zip(*(tensor.split(BATCH * accumulate) for tensor in tensors), strict=True)):
        sums = {}
        for index, piece in enumerate(zip(*(tensor.split(MICRO_BATCH) for tensor in window), strict=True)):
            torch.manual_seed(derive_seed(0, step, index))
            with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
                loss = module.training_step(copy.deepcopy(piece), step * accumulate + index * MICRO_BATCH // BATCH)
            optimizer.zero_grad()
            (loss * (len(piece[0]) / MICRO_BATCH)).backward()
            sums |= {p: sums.get(p, 0) + p.grad.to_dense() for p in module.parameters() if p.grad is not None}
            losses.append(loss.item())
        for parameter, total in sums.items():
            parameter.grad = total / (len(window[0]) / MICRO_BATCH)
        if clip:
            nn.utils.clip_grad_norm_(module.parameters(), clip)
        optimizer.step()
    return module, losses


def fit(layout, make_module, tensors, flags=None, split="block", micro_batch=MICRO_BATCH, **options):
    module = seeded(make_module)
    trainer, record = layout.trainer(module, flags, **{"micro_batches": None, "bitwise": True, **options})
    sizes = {"global_batch_size": BATCH, "micro_batch_size": micro_batch}
    trainer.fit(module, datamodule=AlignedDataModule(TensorDataset(*tensors), **sizes, split=split, shuffle=False))
    return record


def hash_of(module):
    weights = (tensor.numpy().tobytes() for tensor in module.state_dict().values())
    return hashlib.sha256(b"".join(weights)).hexdigest()


def micro_batch_losses(record):
    return [loss for output in record.training for loss in output["micro_batch_losses"].get("loss", torch.ones(0))]


def assert_same_bits(layout, record, reference):
    module, losses = reference
    assert [loss.item() for loss in micro_batch_losses(record)] == losses[layout.replica :: layout.replicas]
    assert hash_of(record.module) == hash_of(module)


def assert_as_plain(layout, make_module, samples=3 * BATCH, accumulate=1, **options):
    (tensors,) = labelled(1, samples)
    record = fit(layout, make_module, tensors, {"accumulate_grad_batches": accumulate}, **options)
    assert_same_bits(layout, record, plain(make_module, tensors, accumulate))
    return record


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        attended = F.scaled_dot_product_attention(*self.project(self.norm(hidden)).chunk(3, -1), is_causal=True)
        return hidden + F.dropout(self.out(attended), 0.1)


class FeedForward(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, hidden):
        return hidden + F.dropout(super().forward(hidden).tanh(), 0.1)


class GPT(Module):
    """Eight layers, which is enough for two chunks on each of four stages."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.ModuleList(block() for block in [Attention, FeedForward] * 2)
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight

    def training_step(self, batch, batch_idx):
        (text,) = batch
        hidden = F.dropout(self.tokens(text[:, :-1]) + self.positions(torch.arange(TOKENS)), 0.1)
        for block in self.blocks:
            hidden = block(hidden)
        return F.cross_entropy(self.head(self.norm(hidden)).flatten(0, 1), text[:, 1:].flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.003)


def text(batches):
    return (torch.randint(VOCABULARY, (batches * BATCH, TOKENS + 1), generator=torch.Generator().manual_seed(2)),)


@functools.cache
def plain_gpt(steps):
    return plain(GPT, text(steps), clip=CLIP)


def assert_gpt_as_plain(layout, schedule, steps):
    chunks = 2 if schedule == "interleaved" else None
    record = fit(layout, GPT, text(steps), {"gradient_clip_val": CLIP}, schedule=schedule, chunks=chunks)
    assert len(record.norms) == steps
    assert min(record.norms) > CLIP
    assert_same_bits(layout, record, plain_gpt(steps))


@on_ranks(*LAYOUTS)
@pytest.mark.parametrize("schedule", GENERATORS)
def test_a_gpt_has_one_hash_under_every_schedule_and_layout(layout, schedule):
    assert_gpt_as_plain(layout, schedule, 3)


@pytest.mark.slow
@on_ranks(*LAYOUTS, in_turn=True)
@pytest.mark.parametrize("schedule", GENERATORS)
def test_a_gpt_ends_fifty_steps_with_one_hash(layout, schedule):
    assert_gpt_as_plain(layout, schedule, 50)


@pytest.mark.slow
@on_ranks((2, 1))
def test_without_bitwise_the_hashes_differ(layout):
    layouts = layout, layout._replace(stages=1, replicas=2)
    modules = [fit(each, GPT, text(5), {"gradient_clip_val": CLIP}, bitwise=False).module for each in layouts]
    modules.append(plain(GPT, text(5), clip=CLIP)[0])
    assert len(set(map(hash_of, modules))) == 3
    for module in modules[:2]:  # by rounding alone
        torch.testing.assert_close(module.tokens.weight, modules[2].tokens.weight, rtol=1e-5, atol=1e-6)


@on_ranks((2, 1), (2, 2))
def test_accumulation_with_a_short_last_window(layout):
    record = fit(layout, GPT, text(5), {"accumulate_grad_batches": 3, "gradient_clip_val": CLIP})
    assert_same_bits(layout, record, plain(GPT, text(5), accumulate=3, clip=CLIP))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.cross = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, memory):
        return (self.own(hidden) + self.cross(memory)).tanh() * memory


class EncoderDecoder(Stack):
    def __init__(self):
        super().__init__(7, Reader)
        self.encoder = nn.Linear(WIDTH, WIDTH)

    def training_step(self, batch, batch_idx):
        hidden, memory = batch[0], self.encoder(batch[0])
        for block in self.blocks:
            hidden = block(hidden, memory)
        return self.loss(hidden + memory, batch[1])


class SharedWeight(Stack):
    def __init__(self):
        super().__init__(8, lambda: nn.Linear(WIDTH, WIDTH))
        for index in (2, 3, 6, 7):
            self.blocks[index].weight = self.blocks[0].weight


class Transposed(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, hidden):
        """A sum over rows associates by their strides, and the result has gaps and starts at an odd address."""
        mixed = super().forward(hidden.sum(1)).unsqueeze(-1) * torch.linspace(0, 0.1, 131)
        return mixed.tanh()[..., 1::2].transpose(1, 2)


class Strided(Stack):
    def __init__(self):
        super().__init__(7, Transposed)

    def training_step(self, batch, batch_idx):
        hidden = batch[0].unsqueeze(1)
        for block in self.blocks:
            hidden = block(hidden)
        return self.loss(hidden.mean(1), batch[1])


@on_ranks((2, 1), (4, 1))
@pytest.mark.parametrize("module", [EncoderDecoder, SharedWeight, Strided])
@pytest.mark.parametrize("chunks", [1, 2])
def test_the_cuts_change_no_sum(layout, module, chunks):
    assert_as_plain(layout, module, chunks=chunks)


@on_ranks((1, 2), (2, 2), (1, 4))
@pytest.mark.parametrize(("left_over", "accumulate"), [(1, 1), (5, 2)])
def test_a_last_partial_batch_may_leave_a_replica_empty(layout, left_over, accumulate):
    assert_as_plain(layout, SharedWeight, BATCH + left_over, accumulate)


probe = unwatched(calls=collections.Counter())


class LateBranch(Stack):
    """A marked micro-batch reads an early value that did not cross the cut before."""

    def training_step(self, batch, batch_idx):
        probe.calls[batch_idx] += 1
        hidden = [batch[0]]
        for block in self.blocks:
            hidden.append(block(hidden[-1]))
        loss = self.loss(hidden[-1], batch[1])
        return loss + hidden[1].square().mean() if batch[0][-1, 0] == 0 else loss


@on_ranks((2, 1), (2, 2))
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_batch_that_takes_a_new_branch_is_summed_once(layout, accumulate):
    ((inputs, labels),) = labelled(1, 6 * BATCH)
    inputs[4 * BATCH - 1 :: BATCH, 0] = 0  # the last micro-batch, from batch 3 on: others are in the sum by then
    probe.calls.clear()
    record = fit(layout, LateBranch, (inputs, labels), {"accumulate_grad_batches": accumulate}, cuts=["blocks.3"])
    assert probe.calls[3] > probe.calls[2] == probe.calls[4]
    assert_same_bits(layout, record, plain(LateBranch, (inputs, labels), accumulate))


class LatePenalty(Stack):
    """In batch 3, the first chunk reads a weight of the last, or the last chunk one of the first."""

    def __init__(self, block):
        super().__init__()
        self.block = block

    def training_step(self, batch, batch_idx):
        def penalty(block):
            return self.blocks[block][0].weight.square().sum() if (batch_idx, block) == (3, self.block) else 0

        return penalty(3) + super().training_step(batch, batch_idx) + penalty(0)


@on_ranks((2, 1), (2, 2))
@pytest.mark.parametrize("block", [0, 3])
def test_a_weight_may_become_tied_in_the_middle_of_a_window(layout, block):
    assert_as_plain(layout, functools.partial(LatePenalty, block), 6 * BATCH, accumulate=2, cuts=["blocks.2"])


class Sparse(Stack):
    """With a frozen layer and an unused one. Weight decay would show a gradient of zeros for either."""

    def __init__(self):
        super().__init__()
        self.table, self.unused = nn.Embedding(3, WIDTH, sparse=True), plain_block()
        self.blocks[1].requires_grad_(False)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0] + self.table(batch[1])), batch[1])

    def configure_optimizers(self):
        rest = [parameter for parameter in self.parameters() if parameter is not self.table.weight]
        return torch.optim.SGD([{"params": [self.table.weight]}, {"params": rest, "weight_decay": 0.1}], lr=0.5)


@on_ranks((2, 1), (1, 2))
def test_sparse_and_absent_gradients_stay_so(layout):
    record = assert_as_plain(layout, Sparse, 4 * BATCH, accumulate=2)
    assert all(step["table.weight"].is_sparse for step in record.gradients if "table.weight" in step)


@on_ranks((1, 1), (2, 1), (2, 2))
@pytest.mark.parametrize(
    ("module", "tensors"), [(GPT, text(3)), (SharedWeight, labelled(1, 24)[0])], ids=["gpt", "tied"]
)
def test_autocast(layout, module, tensors):
    record = fit(layout, module, tensors, {"precision": "bf16-mixed"})
    assert_same_bits(layout, record, plain(module, tensors, autocast=True))
    assert hash_of(record.module) != hash_of(plain(module, tensors)[0])


class OwnAutocast(SharedWeight):
    """Lightning's autocast caches no casts of weights, but one that the step enters would."""

    def training_step(self, batch, batch_idx):
        with torch.autocast("cpu"):
            return super().training_step(batch, batch_idx)


@on_ranks((1, 1), (2, 1))
def test_autocast_inside_the_step(layout):
    assert_as_plain(layout, OwnAutocast)


class Linears(Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(8)))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


@pytest.mark.slow
@on_ranks((2, 2))
def test_strided_has_the_bits_of_contiguous_on_reordered_samples(layout):
    """The test of Paddle's align mode, for every step and with clipping on."""
    samples, limit = torch.randn(2, 20, 8, 8, generator=torch.Generator().manual_seed(0)), 1e-4

    def run(layout, split, order, micro_batch):
        tensors = samples[:, :, order].flatten(1, 2)
        return fit(layout, Linears, tensors, {"gradient_clip_val": limit}, split, micro_batch, digest="all")

    strided = run(layout, "strided", list(range(8)), 1)
    contiguous = run(layout, "contiguous", [0, 2, 4, 6, 1, 3, 5, 7], 1)
    one_replica = run(layout._replace(stages=4, replicas=1), "block", list(range(8)), 2)
    assert min(strided.norms) > limit
    assert micro_batch_losses(strided) == micro_batch_losses(contiguous)
    assert [output["digests"] for output in strided.training] == [output["digests"] for output in contiguous.training]
    assert hash_of(strided.module) == hash_of(contiguous.module)
    losses = [[output["loss"].item() for output in record.training] for record in (strided, one_replica)]
    assert losses[0] == pytest.approx(losses[1], rel=0, abs=1e-5)


def test_bitwise_needs_delayed_scaling():
    with pytest.raises(ValueError, match="needs `delay_loss_scaling=True`"):
        PPAlignStrategy(bitwise=True, delay_loss_scaling=False)


@on_ranks((2, 1))
def test_bitwise_needs_stated_micro_batches(layout):
    with pytest.raises(PipelineError, match="State `micro_batch_size` or `micro_batches`"):
        layout.fit(Toy, bitwise=True, micro_batches=None)
    for options in ({"micro_batches": 4}, {"micro_batches": None, "micro_batch_size": 2}):
        assert layout.fit(Toy, bitwise=True, **options).seen == [51]


def test_the_number_of_threads_does_not_depend_on_the_layout():
    class Threads(Stack):
        def on_train_end(self):
            self.threads = torch.get_num_threads()

    def work(folder):
        os.environ.pop("OMP_NUM_THREADS", None)
        make_trainer(1, folder, {"bitwise": True, "micro_batches": 2}).fit(module := Threads(), loader(labelled(1)))
        return module.threads

    assert launch(1, work) == [1]
