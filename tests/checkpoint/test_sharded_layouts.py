"""Checkpoints and exports of runs that shard inside their stages."""

import functools
import os
import signal
import threading
import time
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

from large import small_pages
from launching import launch
from lightning_pp.checkpoint import files
from lightning_pp.errors import PipelineError
from llamas import Llama, assert_same_weights, fit, joined, texts
from toy import on_ranks
from training import Stack, labelled

LAYOUTS = {
    "plain": (1, {"stages": 4}),
    "shares": (2, {"stages": 2, "shard_optimizer": True}),
    "shards": (1, {"stages": 2, "tensor_parallel_size": 2}),
    "both": (2, {"stages": 1, "tensor_parallel_size": 2, "shard_optimizer": True}),
}
TIED = functools.partial(Llama, tie_word_embeddings=True)


def run(folder, name, epochs, resume=None, flags=None, make_module=TIED, **more):
    replicas, options = LAYOUTS[name]
    batches, flags = joined(texts(2), 2 // replicas), {"max_epochs": epochs, **(flags or {})}
    return fit(4, folder, make_module, batches, flags, resume, micro_batches=2, **options, **more)


@pytest.mark.slow
@on_ranks((2, 2))
@pytest.mark.parametrize(
    ("first", "second", "kind", "is_large"),
    [
        ("both", "plain", "full", False),
        ("both", "shares", "sharded", True),
        ("shares", "shards", "full", True),
        ("shards", "both", "sharded", False),
        ("plain", "both", "sharded", True),
    ],
)
def test_a_run_resumes_on_another_layout(layout, first, second, kind, is_large):
    path = layout.folder / "saved"
    with small_pages() if is_large else mock.patch.dict({}):
        _, trainer = run(layout.folder, first, 1, state_dict_type=kind, reassemble=not is_large)
        trainer.save_checkpoint(path)
        module, trainer = run(layout.folder, second, 3, path)
    assert trainer.strategy._run.stage.weights.is_large == is_large
    assert_same_weights(module, fit(1, layout.folder, TIED, joined(texts(2), 2), {"max_epochs": 3})[0])


@on_ranks((2, 2))
def test_the_stock_trainer_resumes_a_full_checkpoint_from_within_a_run(layout):
    saving = {"callbacks": [ModelCheckpoint(layout.folder, "saved")], "enable_checkpointing": True}
    run(layout.folder, "both", 1, flags=saving)
    stock = functools.partial(fit, 1, layout.folder, TIED, joined(texts(2), 2), {"max_epochs": 2})
    assert_same_weights(stock(layout.folder / "saved.ckpt")[0], stock()[0])


@pytest.mark.slow
@on_ranks((2, 2))
@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_master_weights_resume_with_all_their_bits(layout, kind):
    path, narrow = layout.folder / "saved", functools.partial(run, layout.folder, flags={"precision": "bf16-true"})

    def state_after(trainer):
        trainer.save_checkpoint(layout.folder / "end")
        return files.materialized(files.read(layout.folder / "end", True))["optimizer_states"][0]["state"]

    options = {"master_weights": True, "state_dict_type": kind}
    narrow("shares", 1, **options)[1].save_checkpoint(path)
    resumed, straight = (state_after(narrow("shares", 2, start, **options)[1]) for start in (path, None))
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)
    assert resumed[0]["master_weight"].dtype is resumed[0]["exp_avg"].dtype is torch.float32
    without = state_after(narrow("shards", 2, path)[1])
    assert "master_weight" not in without[0]
    torch.testing.assert_close(without[0]["exp_avg"].float(), straight[0]["exp_avg"], rtol=0, atol=0.02)


@pytest.mark.slow
@on_ranks((2, 2))
def test_a_trainer_goes_on_with_a_model_that_it_left_in_shards(layout):
    module, trainer = run(layout.folder, "shards", 1, state_dict_type="sharded", reassemble=False)
    trainer.save_checkpoint(layout.folder / "saved")
    trainer.limit_val_batches = 1
    data = torch.utils.data.DataLoader(texts(1), batch_size=None)
    results = [
        trainer.validate(module, data, ckpt_path=path, verbose=False) for path in (None, layout.folder / "saved")
    ]
    expected = fit(1, layout.folder, TIED, joined(texts(2), 2))[0]
    loss = expected.training_step(texts(1)[0], 0).item()
    assert [result[0]["validation"] for result in results] == pytest.approx([loss] * 2, rel=1e-5)


def held_back(release):
    """Let background writes begin only when `release()` returns."""
    stock = dcp.FileSystemWriter.write_data
    return mock.patch.object(dcp.FileSystemWriter, "write_data", lambda *args: (release(), stock(*args))[1])


def saving_in_the_background(folder, *callbacks):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2)
    return {"plugins": [AsyncCheckpointIO()], "callbacks": [saver, *callbacks], "enable_checkpointing": True}


@on_ranks((2, 2))
def test_training_goes_on_during_a_save_which_has_the_state_of_its_start(layout):
    go, options = threading.Event(), {"stages": 2, "shard_optimizer": True, "state_dict_type": "sharded"}
    flags = saving_in_the_background(layout.folder, LambdaCallback(on_train_end=lambda *_: go.set()))
    with held_back(lambda: go.wait(20) or 1 / 0):
        fit(4, layout.folder, Stack, labelled(6), flags, **options)
    saved = files.materialized(files.read(layout.folder / "step=2.ckpt", True))
    expected = fit(4, layout.folder, Stack, labelled(4), stages=2)[0]
    torch.testing.assert_close(saved["state_dict"], expected.state_dict())


@on_ranks((2, 1))
def test_a_failed_background_save_raises_on_all_ranks_and_keeps_the_last(layout):
    calls = []

    def fail_the_second():
        calls.append(None)
        if len(calls) == 2 and dist.get_rank() == 1:
            raise OSError("No space left on device")

    with held_back(fail_the_second), pytest.raises(PipelineError, match="rank 1: No space left"):
        fit(2, layout.folder, Stack, labelled(4), saving_in_the_background(layout.folder), state_dict_type="sharded")
    assert [path.name for path in layout.folder.glob("*.ckpt*")] == ["step=2.ckpt"]


def test_a_kill_during_a_background_save_leaves_the_last_checkpoint_whole(tmp_path):
    def work(folder):
        calls = []

        def stall_the_second():
            calls.append(None)
            time.sleep(60 * (len(calls) == 2))

        kill = LambdaCallback(on_train_end=lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        with held_back(stall_the_second):
            fit(2, folder, Stack, labelled(5), saving_in_the_background(tmp_path, kill), state_dict_type="sharded")

    with pytest.raises(AssertionError):
        launch(2, work)
    assert {path.name for path in tmp_path.iterdir()} == {"step=2.ckpt", ".step=4.ckpt.partial"}
    assert files.materialized(files.read(tmp_path / "step=2.ckpt", True))["global_step"] == 2


@on_ranks((2, 2))
@pytest.mark.parametrize(("name", "reassemble"), [("plain", False), ("shards", False), ("both", True)])
def test_an_export_loads_with_from_pretrained(layout, name, reassemble):
    module, trainer = run(layout.folder, name, 1, reassemble=reassemble)
    trainer.strategy.save_pretrained(module.model, layout.folder / "export")
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        layout.folder / "export", output_loading_info=True
    )
    assert not any(report.values())
    assert_same_weights(loaded, fit(1, layout.folder, TIED, joined(texts(2), 2))[0].model)
    assert len(list((layout.folder / "export").glob("*.safetensors"))) > 4


class Adapted(Llama):
    def configure_model(self):
        if self.model is None:
            super().configure_model()
            config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"])
            self.model = peft.get_peft_model(self.model, config)


@on_ranks((2, 2))
def test_an_adapter_is_exported_from_a_hook(layout):
    export = LambdaCallback(
        on_train_end=lambda trainer, module: trainer.strategy.save_pretrained(module.model, layout.folder)
    )
    run(layout.folder, "plain", 2, flags={"callbacks": [export]}, make_module=Adapted, reassemble=False)
    base, expected = Llama(), fit(1, layout.folder, Adapted, joined(texts(2), 2), {"max_epochs": 2})[0]
    base.configure_model()
    assert_same_weights(peft.PeftModel.from_pretrained(base.model, layout.folder), expected.model)


@on_ranks((2, 2))
@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_a_hook_may_cast_what_is_saved_and_each_replica_keeps_its_generator(layout, kind):
    class Narrowing(Llama):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {key: value.half() for key, value in checkpoint["state_dict"].items()}

    _, trainer = run(layout.folder, "both", 1, make_module=Narrowing, state_dict_type=kind, reassemble=False)
    torch.manual_seed(dist.get_rank() // 2)
    trainer.save_checkpoint(layout.folder / "saved")
    saved = files.materialized(files.read(layout.folder / "saved", True))
    expected = fit(1, layout.folder, Llama, joined(texts(2), 2))[0].half().state_dict()
    torch.testing.assert_close(saved["state_dict"], dict(expected))
    assert not torch.equal(*(state["torch"] for state in saved["lightning_pp"]["random_states"]))


@on_ranks((2, 2))
def test_compiled_blocks_are_exported_under_their_plain_names(layout):
    class Compiled(Llama):
        def configure_model(self):
            super().configure_model()
            self.model.model.layers[1] = torch.compile(self.model.model.layers[1], backend="eager")

    module, trainer = run(layout.folder, "plain", 0, make_module=Compiled)
    trainer.strategy.save_pretrained(module.model, layout.folder)
    assert not any(
        transformers.AutoModelForCausalLM.from_pretrained(layout.folder, output_loading_info=True)[1].values()
    )
