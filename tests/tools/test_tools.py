"""The plan without a cluster, the table at start-up, and the measured timeline."""

import json
import logging
import time

import pytest
import torch
import transformers
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from large import Deep
from lightning_pp import plan
from lightning_pp.errors import PipelineError
from llamas import Llama, assert_same_weights, fit, texts
from parity.test_hugging_face import Wrapped
from toy import on_ranks
from training import WIDTH, Stack, labelled


def test_the_table_counts_parameters_and_bytes():
    found = plan(Stack(), labelled()[0], stages=2, micro_batches=4, schedule="1F1B", cuts=["blocks.3"])
    assert [stage.layers for stage in found.stages] == [("blocks.0", "blocks.1", "blocks.2"), ("blocks.3", "head")]
    assert [stage.parameters for stage in found.stages] == [3 * 72, 72 + 27]
    assert [stage.bytes_sent for stage in found.stages] == [2 * WIDTH * 4] * 2
    assert sum(stage.work_share for stage in found.stages) == pytest.approx(1)
    assert str(found).splitlines()[2].split()[:5] == ["0", "blocks.0", "to", "2", "216"]


def test_a_model_without_weights_gets_the_plan_of_one_with_them_and_stays_as_it_was():
    make, state, batch = Deep, torch.get_rng_state(), labelled()[0]
    with torch.device("meta"):
        empty = make()
    found = plan(empty, batch, stages=2)
    assert torch.equal(state, torch.get_rng_state())
    assert all(parameter.is_meta for parameter in empty.parameters())
    assert found == plan(make(), batch, stages=2)


@pytest.mark.slow
def test_seventy_billion_parameters_are_planned_in_one_process():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_key_value_heads=8, use_cache=False))
    tokens = torch.ones(32, 512, dtype=torch.long)
    found = plan(
        Wrapped(model.bfloat16()),
        {"input_ids": tokens, "labels": tokens},
        stages=16,
        schedule="1f1b",
        accelerator="cuda",
    )
    assert sum(stage.parameters for stage in found.stages) == 68_976_648_192
    assert max(stage.work_share for stage in found.stages) < 1.15 / 16


def test_a_module_that_is_built_in_configure_model_can_be_planned():
    assert len(plan(Deep(at_once=False), labelled()[0], stages=4).stages) == 4


def resting(found):
    """Bytes for each parameter, with one sample of activations, which are next to nothing."""
    return sum(stage.memory for stage in found.stages) / sum(stage.parameters for stage in found.stages)


class Wide(Stack):
    def __init__(self):
        super().__init__(
            block=lambda: nn.Sequential(nn.Linear(WIDTH, 4096), nn.Linear(4096, 4096), nn.Linear(4096, WIDTH))
        )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 4 + 4 + 8),
        ({"precision": "bf16-mixed"}, 4 + 4 + 8 + 2),  # autocast's copies
        ({"precision": "bf16-true"}, 2 + 2 + 4),
        ({"precision": "16-true", "master_weights": True}, 2 + 4 + 12),
        ({"devices": 8, "shard_optimizer": True}, 4 + 4 + 8 / 4 + 4),  # the last is the buckets' copies
        ({"devices": 8, "shard_optimizer": True, "precision": "bf16-true", "master_weights": True}, 2 + 4 + 12 / 4 + 4),
    ],
    ids=str,
)
def test_memory_follows_the_precision_and_the_options(options, expected):
    with torch.device("meta"):
        module = Wide()
    found = plan(module, labelled(1, 1)[0], stages=2, schedule="1f1b", cuts=["blocks.2"], **options)
    assert resting(found) == pytest.approx(expected, rel=0.01)
    assert module.head.weight.dtype is torch.float32


def test_the_fastest_layout_that_fits_is_chosen():
    with torch.device("meta"):
        module = Wide()
    batch, weights = labelled(1, 16)[0], 4 * sum(p.numel() for p in module.parameters())
    found = plan(module, batch, devices=4, memory_limit=3 * weights, schedule="1f1b")
    assert sorted(layout[:2] for layout in found.ranking) == [(1, 4), (2, 2), (4, 1)]
    assert [layout.fits for layout in found.ranking] == [True, True, False]
    assert found.ranking[0].throughput > found.ranking[1].throughput
    assert len(found.stages) == found.ranking[0].stages > 1
    with pytest.raises(PipelineError, match=r"(?s)No layout fits.*does not fit"):
        plan(module, batch, devices=4, memory_limit=weights / 2, schedule="1f1b")


def test_the_table_shows_every_stage():
    assert len(str(plan(Stack(20), labelled()[0], stages=20, schedule="1f1b")).split(" blocks.")) == 21


def test_a_tensor_parallel_module_is_planned_by_its_shards_and_stays_as_it_was():
    module = Llama()
    whole, divided = (plan(module, texts(1)[0], stages=2, tensor_parallel_size=size) for size in (1, 2))
    share = sum(stage.parameters for stage in divided.stages) / sum(stage.parameters for stage in whole.stages)
    assert 0.5 < share < 0.52  # the norms are whole
    assert module.model is None


def test_shapes_that_depend_on_weights_need_weights():
    class Chooses(Stack):
        def training_step(self, batch, batch_idx):
            hidden = self(batch[0])
            return hidden[hidden > 0].sum()

    with pytest.raises(PipelineError, match="Give `plan` a module that has weights"):
        plan(Chooses().to("meta"), labelled()[0], stages=2)


@on_ranks((2, 1))
def test_a_run_shows_the_table_that_plan_gives(layout):
    records, handler, logger = [], logging.Handler(), logging.getLogger("lightning.pytorch")
    handler.emit = lambda record: records.append(record.getMessage().strip())
    logger.addHandler(handler)
    run = layout.fit(Stack, labelled(), schedule="auto")
    logger.removeHandler(handler)
    assert records.count(str(plan(Stack(), labelled()[0], stages=2, micro_batches=4))) == run.trainer.is_global_zero


class Slow(nn.Linear):
    def forward(self, hidden):
        time.sleep(0.02)
        return super().forward(hidden)


@on_ranks((2, 1))
def test_the_timeline_has_every_action_and_finds_the_stage_that_waits(layout):
    module, logger = Stack(), TensorBoardLogger(layout.folder, name="", version="")
    module.blocks[0] = Slow(WIDTH, WIDTH)
    run = layout.fit(module, labelled(3), flags={"logger": logger}, cuts=["head"], schedule="1f1b", timeline=True)
    if not run.trainer.is_global_zero:
        return
    events = json.loads((layout.folder / "timeline" / "step-1.json").read_text())["traceEvents"]
    spans = {(e["name"], e["args"]["chunk"], e["args"]["micro_batch"]): e for e in events if e["ph"] == "X"}
    assert spans.keys() == {(name, c, m) for name in ("forward", "backward") for c in range(2) for m in range(4)}
    assert all(spans["forward", 0, index]["dur"] >= 20_000 for index in range(4))
    logged = EventAccumulator(str(layout.folder), {"images": 0}).Reload()
    assert [image.step for image in logged.Images("timeline")] == [0, 1]
    first, last = ([event.value for event in logged.Scalars(f"timeline/idle_share/stage_{s}")] for s in range(2))
    assert sum(first) < sum(last)
    assert all(event.value <= 8 / 0.08 for event in logged.Scalars("timeline/samples_per_second"))
    assert logged.Scalars("timeline/peak_memory_mib/stage_1")[0].value > 50


class Tall(Stack):
    """Its activations outweigh all else."""

    def __init__(self):
        super().__init__(16, lambda: nn.Sequential(nn.Linear(WIDTH, 512), nn.GELU(), nn.Linear(512, WIDTH)))


@pytest.mark.slow
def test_auto_trades_time_for_memory_only_as_far_as_the_limit_asks():
    def planned(**options):
        return plan(module, labelled(1, 32 * 2**15)[0], stages=8, micro_batches=32, accelerator="cuda", **options)

    with torch.device("meta"):
        module = Stack(32, lambda: nn.Sequential(nn.Linear(WIDTH, 2048), nn.Linear(2048, 2048), nn.Linear(2048, WIDTH)))
    roomy = max(stage.memory for stage in planned(schedule="1f1b").stages)
    free, halved, least = (planned(memory_limit=share * roomy) for share in (2, 0.7, 0.4))
    assert (free.recomputed, halved.recomputed, halved.schedule) == ((), (), "v_half")
    assert least.recomputed
    assert free.speed_up > halved.speed_up > least.speed_up


@pytest.mark.slow
@on_ranks((4, 1))
def test_the_chunks_that_auto_chooses_are_recomputed(layout):
    batches, options = labelled(2, 2048), {"stages": 4, "micro_batches": 8}
    limit = 0.4 * max(stage.memory for stage in plan(Tall(), batches[0], schedule="1f1b", **options).stages)
    module, trainer = fit(4, layout.folder, Tall, batches, schedule="auto", memory_limit=limit, **options)
    chosen = trainer.strategy._run.stage.weights.plan
    route = trainer.strategy._run.steps.pipeline.router.standings["training_step"].compiled.route
    assert max(chosen.forecast.memory) <= limit
    assert set() < route.recomputed == chosen.recomputed < set(range(len(chosen.placement)))
    assert_same_weights(module, fit(1, layout.folder, Tall, batches)[0])
