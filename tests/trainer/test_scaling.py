"""The optimizer sees the weighted mean of the gradients over the window, and clipping sees what the optimizer sees."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_pp.errors import PipelineError
from toy import REPLICAS, SAMPLES, STAGES, Notebook, Toy, on_ranks
from training import WIDTH, Module, Stack, labelled, plain_block, seeded

both_orders = pytest.mark.parametrize("delayed", [True, False], ids=["delayed", "classic"])


@on_ranks(*STAGES, in_turn=True)
@both_orders
@pytest.mark.parametrize("loss_scale", [None, 256])
@pytest.mark.parametrize("accumulated", [1, 2])
def test_the_optimizer_sees_51_and_the_log_shows_25_5(layout, delayed, loss_scale, accumulated):
    flags = {"logger": (notebook := Notebook()), "accumulate_grad_batches": accumulated}
    if loss_scale:
        flags["plugins"] = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=loss_scale))
    options = {"micro_batches": 4 // accumulated, "delay_loss_scaling": delayed, "log_micro_batch_losses": True}
    run = layout.fit(Toy(), SAMPLES.chunk(accumulated), flags=flags, **options)
    raw = [2.5, 12.5, 30.5, 56.5]
    assert run.seen == [51]
    assert run.module.weights == pytest.approx([0.49] * 4)
    assert [output["loss"] for output in run.training] == ([25.5] if accumulated == 1 else [7.5, 43.5])
    assert torch.cat([output["micro_batch_losses"]["square"] for output in run.training]).tolist() == raw
    assert notebook.series["train_square"] == [(0, 25.5)]
    assert [notebook.series[f"micro_batch/train_square/{index}"] for index in range(4)] == [[(0, x)] for x in raw]


@on_ranks(*REPLICAS)
@both_orders
def test_a_window_spans_micro_batches_batches_and_replicas(layout, delayed):
    flags = {"logger": (notebook := Notebook()), "accumulate_grad_batches": 2}
    run = layout.fit(Toy(), SAMPLES.split(2), flags=flags, micro_batches=2, delay_loss_scaling=delayed)
    assert run.seen == [51]
    assert notebook.values("train_square") == [25.5]


@on_ranks(*REPLICAS)
def test_replicas_with_unequal_batches_count_by_their_samples(layout):
    run = layout.fit(Toy(), [SAMPLES[:7], SAMPLES[7:]])
    assert run.seen == [51]
    assert run.training[0]["loss"] == 25.5


@on_ranks(*STAGES)
def test_the_order_of_hooks_and_what_each_sees(layout):
    events = []

    class Watched(Toy):
        def note(self, hook):
            events.append((hook, {p.grad.item() for p in self.parameters() if p.grad is not None}))

        def on_before_zero_grad(self, optimizer):
            self.note("zero")

        def on_after_backward(self):
            self.note("backward")

        def on_before_optimizer_step(self, optimizer):
            self.note("step")

    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    flags = {
        "accumulate_grad_batches": 2,
        "plugins": MixedPrecision("16-mixed", "cpu", scaler),
        "gradient_clip_val": 51,
    }
    run = layout.fit(Watched(), SAMPLES.split(4), flags=flags, micro_batches=2)
    assert events == [("zero", set()), ("backward", {256 * (5 + 25)}), ("backward", {256 * 51}), ("step", {51})]
    assert run.module.weights == pytest.approx([0.745] * 4)


class ClipsItself(Toy):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, gradient_clip_val=51, gradient_clip_algorithm="norm")


class ClipsWithTorch(Toy):
    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), 51)


@on_ranks(*STAGES, (2, 2))
@pytest.mark.parametrize(
    ("make_module", "flags", "clipped"),
    [
        (Toy, {"gradient_clip_val": 150}, 51),
        (Toy, {"gradient_clip_val": 51}, 25.5),
        (Toy, {"gradient_clip_val": 60, "gradient_clip_algorithm": "value"}, 51),
        (Toy, {"gradient_clip_val": 20, "gradient_clip_algorithm": "value"}, 20),
        (ClipsItself, {}, 25.5),
        (ClipsWithTorch, {}, 25.5),
    ],
    ids=["norm 150", "norm 51", "value 60", "value 20", "clip_gradients", "clip_grad_norm_"],
)
def test_clipping_comes_after_the_division_and_sees_the_whole_model(layout, make_module, flags, clipped):
    run = layout.fit(make_module, SAMPLES.chunk(layout.replicas), flags=flags)
    assert run.norms == [102]
    assert run.module.weights == pytest.approx([1 - clipped / 100] * 4)


@on_ranks((2, 1), (4, 1))
@pytest.mark.parametrize(("algorithm", "clipped"), [("norm", 10 / 2**0.5), ("value", 10)])
def test_a_stage_without_gradients_takes_part_in_clipping(layout, algorithm, clipped):
    module = Toy()
    module.layers[:2].requires_grad_(False)
    run = layout.fit(module, flags={"gradient_clip_val": 10, "gradient_clip_algorithm": algorithm})
    assert run.norms == pytest.approx([51 * 2**0.5])
    assert module.weights == pytest.approx([1, 1, 1 - clipped / 100, 1 - clipped / 100])


@on_ranks(*STAGES)
@pytest.mark.parametrize(("delayed", "gradient"), [(True, 2**-24), (False, 0)])
def test_the_delay_keeps_the_smallest_float16_gradient(layout, delayed, gradient):
    module = Toy(lambda module, x: {"square": module(x).mean()})
    batch = torch.full((4,), 2.0**-24)
    assert layout.fit(module, [batch], flags={"precision": "16-true"}, delay_loss_scaling=delayed).seen == [gradient]


@on_ranks(*STAGES)
@pytest.mark.parametrize(("delayed", "gradient"), [(True, 51), (False, 51 / 4)])
def test_a_short_last_window(layout, delayed, gradient):
    batches, flags = [2 * SAMPLES] * 4 + [SAMPLES], {"accumulate_grad_batches": 4}
    assert layout.fit(Toy(learning_rate=0), batches, flags=flags, delay_loss_scaling=delayed).seen == [204, gradient]


@on_ranks((2, 1), (2, 2))
@pytest.mark.parametrize(
    ("lengths", "gradients"), [((1, 3, 3), [459, 51]), ((3, 3, 2), [255])], ids=["longer", "shorter"]
)
def test_a_callback_changes_the_length_of_windows_within_an_epoch(layout, lengths, gradients):
    class Change(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            trainer.accumulate_grad_batches = lengths[batch_idx]

    batches = [batch for batch in (3 * SAMPLES, *SAMPLES.split(4)) for _ in range(layout.replicas)]
    assert layout.fit(Toy(learning_rate=0), batches, flags={"callbacks": [Change()]}).seen == gradients


def padded(*counts):
    """A row for each count. Its labelled tokens go on from those of the row before: 1, 2, 3 and so on. Padding is 0."""
    tokens = torch.arange(1.0, sum(counts) + 1).split(counts)
    return torch.stack([F.pad(row, (0, 128 - len(row))) for row in tokens])


def token_mean(module, x):
    y = module(x)
    return {"square": y.square().sum() / (x > 0).sum(), "loss_weight": (x > 0).sum()}


MEAN_SQUARE = 101 * 201 / 6  # of 1 to 100


@on_ranks(*STAGES)
@pytest.mark.parametrize("counts", [(1, 99, 0), (0, 1, 99)], ids=str)
@pytest.mark.parametrize("accumulated", [1, 3])
def test_loss_weight_gives_the_mean_over_tokens(layout, counts, accumulated):
    flags = {"accumulate_grad_batches": accumulated, "logger": (notebook := Notebook())}
    run = layout.fit(Toy(token_mean), padded(*counts).chunk(accumulated), flags=flags)
    assert run.seen == pytest.approx([2 * MEAN_SQUARE])
    assert notebook.values("train_square") == pytest.approx([MEAN_SQUARE])
    assert "train_loss_weight" not in notebook.series


@on_ranks(*REPLICAS, (4, 2), in_turn=True)
@pytest.mark.parametrize("counts", [(1, 0, 99, 0), (0, 0, 1, 99)], ids=str)
def test_loss_weight_gives_the_mean_over_the_tokens_of_all_replicas(layout, counts):
    batches = padded(*counts).chunk(2)
    run = layout.fit(Toy(token_mean, learning_rate=0), batches, validation=padded(*counts).chunk(4))
    assert run.seen == pytest.approx([2 * MEAN_SQUARE])
    assert run.metrics == pytest.approx({"train_square": MEAN_SQUARE, "val_square": MEAN_SQUARE})


@on_ranks(*STAGES)
@pytest.mark.parametrize("scaled", [False, True])
def test_a_window_with_no_weight_changes_no_weight(layout, scaled):
    class Restless(Toy):
        """A gradient of zero would still move its weights."""

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9, weight_decay=1)

        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)

    flags = {"plugins": MixedPrecision("16-mixed", "cpu")} if scaled else {}
    run = layout.fit(Restless(token_mean), [padded(0, 0), padded(1, 1), padded(0, 0)], flags=flags)
    assert run.module.weights == pytest.approx([1 - 0.01 * (5 + 1)] * 4)


@on_ranks(*STAGES)
def test_loss_weight_needs_the_delay(layout):
    with pytest.raises(PipelineError, match="delay_loss_scaling=True"):
        layout.fit(Toy(token_mean), [padded(1, 99)], delay_loss_scaling=False)


@on_ranks((2, 1))
@pytest.mark.parametrize("weight", [-1, float("nan"), torch.ones(2), "3"], ids=repr)
def test_a_loss_weight_that_is_no_count_is_refused(layout, weight):
    with pytest.raises(PipelineError, match="`loss_weight` must be one finite number"):
        layout.fit(Toy(lambda module, x: {"square": module(x).mean(), "loss_weight": weight}))


class Seeds(Toy):
    """Its loss is 1, so what `backward` is given is the micro-batch's weight over the power of two."""

    def __init__(self, seeds):
        super().__init__(lambda module, x: {"square": module(x).mean() / x.mean(), "loss_weight": x[0]}, 0)
        self.note = lambda loss: seeds.append(loss.item())

    def backward(self, loss):
        self.note(loss)
        loss.backward()


def weighing(*weights):
    return [torch.tensor([float(weight)]) for weight in weights]


@on_ranks(*STAGES)
def test_the_power_of_two_follows_the_weights_up_but_not_down(layout):
    seeds = []
    run = layout.fit(Seeds(seeds), weighing(1, 1000, 1000, 2, 1000))
    if run.trainer.is_global_zero:
        assert seeds == [1, 1000, 1000 / 1024, 2 / 1024, 1000 / 1024]
    assert run.seen == pytest.approx([1] * 5)


@on_ranks(*STAGES, (2, 2))
def test_a_resumed_run_has_the_same_power_of_two(layout):
    path, seeds = layout.folder / "saved.ckpt", []
    layout.fit(Seeds([]), weighing(1000, 1000)).trainer.save_checkpoint(path)
    assert torch.load(path, weights_only=True)["lightning_pp"]["weight_unit"] == 1024
    run = layout.fit(Seeds(seeds), weighing(2, 2), flags={"max_epochs": 2}, resume=path)
    if run.trainer.global_rank < layout.replicas:
        assert set(seeds) == {2 / 1024}


@on_ranks(*STAGES, *REPLICAS)
def test_the_power_of_two_rises_alike_on_every_layout_and_survives_a_resume(layout):
    path, seeds, flags = layout.folder / "saved.ckpt", [], {"accumulate_grad_batches": 2 // layout.replicas}
    layout.fit(Seeds(seeds), weighing(1, 127, 32, 32), flags=flags).trainer.save_checkpoint(path)
    run = layout.fit(Seeds(seeds), weighing(2, 2), flags={**flags, "max_epochs": 2}, resume=path)
    if run.trainer.global_rank < layout.replicas:
        assert seeds == [1, 127, 32 / 64, 32 / 64, 2 / 64, 2 / 64][layout.replica :: layout.replicas]


@on_ranks((2, 1))
def test_a_float16_run_that_resumes_with_a_short_batch_keeps_its_power_of_two(layout):
    def constant(seeds):
        module = Seeds(seeds)
        module.step = lambda module, x: {"square": module(x).mean()}
        return module

    path, seeds, flags = layout.folder / "saved.ckpt", [], {"precision": "16-true"}
    layout.fit(constant([]), [torch.ones(32)], flags=flags).trainer.save_checkpoint(path)
    run = layout.fit(constant(seeds), [torch.ones(4)], flags={**flags, "max_epochs": 2}, resume=path)
    if run.trainer.is_global_zero:
        assert seeds == [1 / 8] * 4


@on_ranks((2, 1))
def test_a_checkpoint_of_a_newer_format_is_refused(layout):
    trainer, path = layout.fit(Toy()).trainer, layout.folder / "saved.ckpt"
    trainer.save_checkpoint(path)
    if trainer.is_global_zero:
        torch.save({**torch.load(path), "lightning_pp": {"version": 2}}, path)
    with pytest.raises(PipelineError, match=r"format 2.*Upgrade"):
        layout.fit(Toy(), flags={"max_epochs": 2}, resume=path)


@pytest.mark.slow
@on_ranks(*STAGES)
def test_one_norm_and_one_logged_loss_however_32_samples_are_divided(layout):
    ((inputs, labels),) = labelled(1, 32)
    whole = seeded(Stack)
    (loss := whole.training_step((inputs, labels), 0)).backward()
    norm = nn.utils.get_total_norm([parameter.grad for parameter in whole.parameters()])
    for micro_batches, accumulated in (1, 1), (4, 1), (8, 1), (3, 2):
        flags = {"accumulate_grad_batches": accumulated, "logger": (notebook := Notebook())}
        batches = zip(inputs.chunk(accumulated), labels.chunk(accumulated), strict=True)
        run = layout.fit(Stack, batches, flags=flags, micro_batches=micro_batches)
        assert run.norms == pytest.approx([norm.item()])
        assert notebook.values("train_loss") == pytest.approx([loss.item()])


class TiedText(Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, WIDTH), nn.Linear(WIDTH, 11, bias=False)
        self.blocks = nn.ModuleList(plain_block() for _ in range(4))
        self.head.weight = self.embedding.weight

    def training_step(self, batch, batch_idx):
        tokens, labels = batch
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        loss = F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())
        return {"loss": loss, "loss_weight": (labels != -100).sum()}


@on_ranks(*STAGES, (2, 2))
def test_padded_text_with_a_tied_head_is_clipped_as_one_batch_in_one_process(layout):
    class Copies(L.Callback):
        def on_train_end(self, trainer, module):
            weight = module.embedding.weight
            self.copies = [None] * trainer.world_size
            torch.distributed.all_gather_object(self.copies, None if weight.grad is None else weight.tolist())

    generator, lengths = torch.Generator().manual_seed(0), torch.tensor([1, 0, 16, 15, 0, 0, 2, 9])
    tokens, labels = torch.randint(11, (2, 3, 8, 16), generator=generator)
    labels[:, torch.arange(16) >= lengths[:, None]] = -100
    expected, norms = seeded(TiedText), []
    optimizer = expected.configure_optimizers()
    for batch in zip(tokens, labels, strict=True):
        optimizer.zero_grad()
        expected.training_step(batch, 0)["loss"].backward()
        norms.append(nn.utils.clip_grad_norm_(expected.parameters(), 0.1).item())
        optimizer.step()

    rows, watch = 8 // layout.replicas, Copies()
    batches = zip(tokens.view(-1, rows, 16), labels.view(-1, rows, 16), strict=True)
    run = layout.fit(TiedText, batches, flags={"gradient_clip_val": 0.1, "callbacks": [watch]}, schedule="interleaved")
    assert min(norms) > 0.1
    assert run.norms == pytest.approx(norms)
    torch.testing.assert_close(run.module.state_dict(), expected.state_dict())
    copies = [copy for copy in watch.copies if copy]
    assert copies == [copies[0]] * min(layout.stages, 2) * layout.replicas
