"""Several named losses from one step, and the raw losses of each micro-batch."""

import math
import warnings

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn

from lightning_pp.errors import PipelineError
from toy import REPLICAS, SAMPLES, STAGES, Notebook, Toy, both_losses, on_ranks
from training import WIDTH, Stack, labelled, loader, one_process


def floats(losses):
    return {name: value.tolist() for name, value in losses.items()}


@on_ranks(*STAGES)
@pytest.mark.parametrize(
    ("chosen", "trained", "gradient", "weight"),
    [("square", 25.5, 51, 0.49), ("absolute", 4.5, 4.5, 0.955), ({"square": 1, "absolute": 2}, 34.5, 60, 0.4)],
    ids=["square", "absolute", "sum"],
)
def test_trains_on_the_chosen_loss_and_reports_all(layout, chosen, trained, gradient, weight):
    run = layout.fit(Toy(), backward_loss=chosen)
    (output,) = run.training
    assert run.seen == [gradient]
    assert run.module.weights == pytest.approx([weight] * 4)
    assert output["loss"] == trained
    assert floats(output["losses"]) == {"square": 25.5, "absolute": 4.5}
    assert floats(output["micro_batch_losses"]) == {"square": [2.5, 12.5, 30.5, 56.5], "absolute": [1.5, 3.5, 5.5, 7.5]}
    assert not any(values.requires_grad for values in output["micro_batch_losses"].values())
    assert run.metrics == {"train_square": 25.5, "train_absolute": 4.5}


@on_ranks(*STAGES)
def test_a_bare_tensor_is_the_loss_in_training_and_no_loss_in_evaluation(layout):
    module = Toy(lambda module, x: module(x).square().mean(), learning_rate=0)
    run = layout.fit(module, validation=[SAMPLES], backward_loss="loss")
    assert floats(run.training[0]["losses"]) == {"loss": 25.5}
    assert run.validation == [25.5]
    assert run.metrics == {"train_loss": 25.5}


@on_ranks(*STAGES)
def test_validation_and_test_report_every_loss(layout):
    module = Toy()
    trainer, run = layout.trainer(module)
    batches = [SAMPLES[:6], SAMPLES[6:]]
    (validated,), (tested,) = (
        call(module, loader(batches), verbose=False) for call in (trainer.validate, trainer.test)
    )
    assert validated == pytest.approx({"val_square": 25.5, "val_absolute": 4.5})
    assert tested == pytest.approx({"test_square": 25.5, "test_absolute": 4.5})
    for first, second in (run.validation, run.test):
        assert floats(first["micro_batch_losses"])["square"] == [2.5, 12.5, 25, 36]
        assert floats(first["losses"]) == pytest.approx({"square": 91 / 6, "absolute": 3.5})
        assert floats(second["losses"]) == {"square": 56.5, "absolute": 7.5}


@on_ranks(*STAGES)
def test_only_floating_point_scalars_are_losses_and_the_rest_is_merged(layout):
    def step(module, x):
        y = module(x)
        others = {"rows": y, "count": torch.tensor(len(x)), "name": "toy", "loss_weight": torch.tensor(2.0)}
        return {"square": y.square().mean(), "python": float(x[0]), "numpy": np.float32(x[1]), **others}

    (output,) = layout.fit(Toy(step)).training
    assert floats(output["losses"]) == {"square": 25.5, "python": 4, "numpy": 5}
    assert torch.equal(output["rows"], SAMPLES)
    assert (output["square"], output["count"], output["name"], output["loss_weight"]) == (25.5, 8, "toy", 8)


@on_ranks(*STAGES)
@pytest.mark.parametrize(
    ("chosen", "problem"),
    [("sqare", "does not return it"), ("rows", r"shape \(2,\)"), ({"square": 1, "gone": 1}, "'gone'")],
    ids=["misspelt", "vector", "in a sum"],
)
def test_a_loss_that_cannot_be_trained_on_is_an_error_that_lists_the_names(layout, chosen, problem):
    module = Toy(lambda module, x: {**both_losses(module, x), "rows": x})
    with pytest.raises(PipelineError, match=rf"{problem}.*\['square', 'absolute'\]"):
        layout.fit(module, backward_loss=chosen)


@on_ranks(*STAGES, (2, 2))
def test_the_chosen_loss_missing_from_one_late_micro_batch_is_an_error_on_every_rank(layout):
    def step(module, x):
        return {name: loss for name, loss in both_losses(module, x).items() if name == "absolute" or x[0] != 7}

    with pytest.raises(PipelineError, match=r"'square'.*\['absolute'\]"):
        layout.fit(Toy(step), [SAMPLES + 10, SAMPLES])


@on_ranks(*STAGES)
def test_another_loss_is_averaged_over_the_micro_batches_that_have_it(layout):
    def step(module, x):
        return {name: loss for name, loss in both_losses(module, x).items() if name == "square" or x[0] > 4}

    run = layout.fit(Toy(step), whole_batch=False)
    assert run.metrics == {"train_square": 25.5, "train_absolute": 6.5}
    raw = run.training[0]["micro_batch_losses"]["absolute"]
    torch.testing.assert_close(raw, torch.tensor([math.nan, math.nan, 5.5, 7.5]), equal_nan=True)


@on_ranks(*REPLICAS, (4, 2))
def test_a_key_or_a_loss_of_one_replica_is_the_mean_over_those_that_have_it(layout):
    def step(module, x):
        losses = both_losses(module, x)
        if x[0] > 4:
            module.log("rare", losses["absolute"], sync_dist=True)
            losses["mask"] = losses["square"] + 1
        return losses

    run = layout.fit(Toy(step), SAMPLES.split(4), micro_batches=2)
    assert run.metrics == {"rare": 6.5, "train_square": 25.5, "train_absolute": 4.5, "train_mask": 44.5}
    assert run.training[0]["losses"]["mask"] == 44.5
    assert run.training[0]["micro_batch_losses"]["square"].tolist() == [[2.5, 12.5], [30.5, 56.5]][layout.replica]
    assert run.seen == [51]


@on_ranks(*STAGES, (2, 2))
def test_a_callback_changes_the_loss_between_batches(layout):
    class Switch(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            trainer.strategy.backward_loss = ["square", "absolute", {"square": 1, "absolute": 2}][batch_idx]

    run = layout.fit(Toy(learning_rate=0), [SAMPLES] * 3 * layout.replicas, flags={"callbacks": [Switch()]})
    assert run.seen == [51, 4.5, 60]
    assert [output["loss"] for output in run.training] == [25.5, 4.5, 34.5]


class RoutedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.expert = nn.Linear(WIDTH, 2), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        # Nothing but its own loss reaches the router.
        return self.expert(hidden).tanh(), self.router(hidden).logsumexp(-1).square().mean()


class Routed(Stack):
    def __init__(self):
        super().__init__(block=RoutedBlock)

    def training_step(self, batch, batch_idx):
        hidden, losses = batch[0], {}
        for index, block in enumerate(self.blocks):
            hidden, losses[f"router_{index}"] = block(hidden)
        losses["task"] = self.loss(hidden, batch[1])
        return {**losses, "loss": sum(factor * losses[name] for name, factor in FACTORS.items())}


FACTORS = {"task": 1.0, **{f"router_{index}": 0.1 * (index + 1) for index in range(4)}}


@on_ranks(*STAGES, (2, 2))
def test_every_blocks_router_loss_is_trained_and_reported(layout):
    batches = labelled(3 * layout.replicas)
    run = layout.fit(Routed, batches, backward_loss=FACTORS)
    expected = one_process(Routed, batches, replicas=layout.replicas)
    torch.testing.assert_close(run.module.state_dict(), expected.weights)
    assert [output["loss"].item() for output in run.training] == pytest.approx(expected.losses)
    L.seed_everything(0, verbose=False)
    first = Routed().training_step([torch.cat(part) for part in zip(*batches[: layout.replicas], strict=True)], 0)
    torch.testing.assert_close(run.training[0]["losses"], first)
    assert set(run.metrics) == {f"train_{name}" for name in first}


@on_ranks(*STAGES)
def test_logging_the_micro_batch_losses_changes_no_bit(layout):
    plain = layout.fit(Routed, labelled())
    logged = layout.fit(Routed, labelled(), flags={"logger": (notebook := Notebook())}, log_micro_batch_losses=True)
    assert len(notebook.values("micro_batch/train_router_0/3")) == 3
    torch.testing.assert_close(logged.module.state_dict(), plain.module.state_dict(), rtol=0, atol=0)


@on_ranks(*STAGES)
@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16-true", torch.float32), ("16-true", torch.float32), ("64-true", torch.float64)]
)
def test_reported_losses_are_at_least_float32(layout, precision, dtype):
    (output,) = layout.fit(Toy(), flags={"precision": precision}).training
    assert {value.dtype for value in (output["loss"], *output["losses"].values())} == {dtype}
    raw = output["micro_batch_losses"]["square"]
    torch.testing.assert_close(raw, torch.tensor([2.5, 12.5, 30.5, 56.5], dtype=dtype), rtol=0, atol=0)


def none_below(limit):
    return lambda module, x: both_losses(module, x) if x[0] > limit else None


@on_ranks(*STAGES)
@pytest.mark.parametrize(("delayed", "gradient"), [(True, 87), (False, 43.5)])
def test_micro_batches_that_return_none_add_nothing(layout, delayed, gradient):
    run = layout.fit(Toy(none_below(4)), delay_loss_scaling=delayed, whole_batch=False)
    assert run.seen == [gradient]
    assert run.training[0]["loss"] == 43.5
    assert run.training[0]["micro_batch_losses"]["square"].isnan().tolist() == [True, True, False, False]


@on_ranks(*STAGES, (2, 2))
def test_a_batch_that_returns_only_none_changes_no_weight(layout):
    batches = [batch for batch in (-SAMPLES, SAMPLES, -SAMPLES) for _ in range(layout.replicas)]
    run = layout.fit(Toy(none_below(0)), batches)
    assert [bool(output) for output in run.training] == [False, True, False]
    assert run.norms == [0, 102, 0]
    assert run.module.weights == pytest.approx([0.49] * 4)


@on_ranks(*REPLICAS)
def test_a_replica_that_returns_only_none_follows_the_other(layout):
    run = layout.fit(Toy(none_below(0)), [-SAMPLES, SAMPLES], flags={"precision": "64-true"})
    assert run.seen == [51]
    torch.testing.assert_close(run.training[0]["loss"], torch.tensor(25.5, dtype=torch.float64))


@on_ranks((2, 2))
def test_a_replica_that_returns_only_none_in_validation_is_given_the_losses(layout):
    run = layout.fit(Toy(none_below(0), learning_rate=0), [SAMPLES] * 2, validation=[-SAMPLES, SAMPLES])
    assert run.validation[0]["losses"]["square"] == 25.5


@on_ranks(*STAGES, (2, 2))
def test_a_loss_that_is_not_finite_is_reported_with_its_place(layout):
    def step(module, x):
        return {**both_losses(module, x), "ratio": 1 / (x[0] - 15)}

    batches = [SAMPLES] * (2 * layout.replicas - 1) + [SAMPLES + 10]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = layout.fit(Toy(step, learning_rate=0), batches, validation=batches, whole_batch=False)
    reports = [str(warning.message) for warning in caught if "not finite" in str(warning.message)]
    assert len(reports) == (2 if run.trainer.is_global_zero else 0)
    for report, place in zip(reports, ("step 1", "batch 1 of `validation_step` at step 2"), strict=False):
        assert place in report
        assert report.endswith(f": 'ratio' is inf in micro-batch 2 of replica {layout.replicas - 1}.")
