"""A Hugging Face Llama that is sharded inside its stages trains to one device's weights."""

import functools

import pytest

from launching import launch
from llamas import FLAGS, Llama, assert_same_weights, fit, joined, state_elements, texts
from toy import on_ranks

SCHEDULES = {
    "1f1b": {"schedule": "1f1b"},
    "interleaved": {"schedule": "interleaved"},
    "zero_bubble": {"schedule": "zero_bubble"},
    "lockstep": {"micro_batches": 1},
}


def assert_as_one_device(ranks, folder, replicas, make_module=Llama, is_pipelined=True, **options):
    batches, validation = texts(4 * replicas), texts(replicas)
    module, trainer = fit(ranks, folder, make_module, batches, FLAGS, validation=validation, stages=2, **options)
    expected, stock = fit(1, folder, make_module, joined(batches, replicas), FLAGS, None, joined(validation, replicas))
    assert_same_weights(module, expected)
    assert trainer.callback_metrics["validation"].item() == pytest.approx(stock.callback_metrics["validation"].item())
    assert (trainer.strategy._run.steps.pipeline.router.standings["training_step"].compiled is not None) == is_pipelined
    holders = trainer.strategy._run.stage.weights.holders_of
    of_stage = sum(
        p.numel() for n, p in module.named_parameters() if trainer.strategy._run.stage.ranks.stage in holders(n)
    )
    assert state_elements(trainer) == pytest.approx(2 * of_stage / (ranks // 2), rel=0.06)


@on_ranks((2, 2))
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_shard_optimizer(layout, schedule):
    assert_as_one_device(
        4, layout.folder, 2, Llama, schedule != "lockstep", shard_optimizer=True, **SCHEDULES[schedule]
    )


@on_ranks((2, 2))
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_fully_shard(layout, schedule):
    make_module = functools.partial(Llama, is_fully_sharded=True)
    assert_as_one_device(4, layout.folder, 2, make_module, schedule != "lockstep", **SCHEDULES[schedule])


@pytest.mark.slow
@on_ranks((2, 2))
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_tensor_parallelism(layout, schedule):
    options = {"tensor_parallel_size": 2, **SCHEDULES[schedule]}
    assert_as_one_device(4, layout.folder, 1, Llama, schedule != "lockstep", **options)


@pytest.mark.slow
def test_stages_replicas_and_shards_together():
    make_module = functools.partial(Llama, is_fully_sharded=True)
    launch(8, lambda folder: assert_as_one_device(8, folder, 2, make_module, tensor_parallel_size=2))
