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
