"""The examples, run as programs. That of the CLI is in test_launch.py."""

import math
import re

import pytest
import torch
from peft import PeftModel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer, LlamaConfig, LlamaForCausalLM

from lightning_pp.checkpoint import files
from programs import ROOT, run_forked

EXAMPLES = ROOT / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["pp_align", "ddp"])
def test_the_demo_learns_and_leaves_logs_a_checkpoint_and_samples(strategy, tmp_path):
    output = run_forked(tmp_path, EXAMPLES / "byte_gpt.py", "--strategy", strategy, "--fraction", "0.03", ranks=2)
    losses = [float(loss) for loss in re.findall(r"validation loss (\S+)", output)]
    assert losses[-1] < losses[0]
    assert re.search(r"Samples:\s+The .{20}", output, re.DOTALL)
    assert list(tmp_path.rglob("events.out.tfevents.*"))
    (path,) = tmp_path.rglob("*.ckpt")
    assert all(weight.isfinite().all() for weight in torch.load(path, weights_only=True)["state_dict"].values())


@pytest.mark.slow
def test_the_auxiliary_loss_falls_with_the_main_one(tmp_path):
    output = run_forked(tmp_path, EXAMPLES / "auxiliary_loss.py", "--epochs", "3", ranks=2)
    for name in "classification", "reconstruction":
        losses = [float(loss) for loss in re.findall(rf"val_{name} (\S+)", output)]
        assert losses[2] < 0.8 * losses[0]
    assert list(tmp_path.rglob("events.out.tfevents.*"))
    assert list(tmp_path.rglob("*.ckpt"))


@pytest.mark.slow
def test_the_resnet_reads_most_held_out_digits(tmp_path):
    output = run_forked(tmp_path, EXAMPLES / "resnet_digits.py", ranks=4)
    assert float(re.search(r"held-out images: (\S+)%", output)[1]) > 95


@pytest.mark.slow
def test_the_dcgan_trains_to_the_weights_of_one_device(tmp_path):
    program = tmp_path, EXAMPLES / "dcgan.py", "--epochs", "2", "--save"
    run_forked(*program, "ours.pt", ranks=2)
    run_forked(*program, "stock.pt", "--strategy", "auto", "--devices", "1")
    ours, stock = (torch.load(tmp_path / name) for name in ("ours.pt", "stock.pt"))
    assert stock["generator.0.1.num_batches_tracked"] == 58
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)


def byte_tokenizer():
    return GPT2Tokenizer(
        {text: index for index, text in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}, []
    )


@pytest.mark.slow
def test_fine_tuning_gives_the_losses_of_one_process(tmp_path):
    """On a tiny GPT-2 with a tokenizer of single bytes, so that nothing is downloaded."""
    program = tmp_path, EXAMPLES / "finetune_gpt2.py", "--model", tiny_gpt2(tmp_path), "--steps", "4"
    outputs = [run_forked(*program, ranks=2), run_forked(*program, "--devices", "1", "--strategy", "auto")]
    ours, alone = ([float(loss) for loss in re.findall(r"loss (\d\.\d+)", output)] for output in outputs)
    assert len(ours) == 5
    assert ours == pytest.approx(alone, abs=3e-5)
    assert len({re.search("sample: .*", output)[0] for output in outputs}) == 1


def tiny_gpt2(folder):
    torch.manual_seed(0)
    byte_tokenizer().save_pretrained(folder)
    GPT2LMHeadModel(GPT2Config(vocab_size=257, n_embd=16, n_layer=4, n_head=2, eos_token_id=256)).save_pretrained(
        folder
    )
    return folder


def losses_as_on_one_device(*program, ours=(), alone=()):
    """Return the losses that the program prints."""
    outputs = run_forked(*program, *ours, ranks=2), run_forked(*program, *alone, "--devices=1", "--strategy=auto")
    found, expected = ([float(loss) for loss in re.findall(r"loss (\d\.\d+)", output)] for output in outputs)
    assert found == pytest.approx(expected, abs=3e-5)
    return found


@pytest.mark.slow
def test_lora_exports_the_adapters_of_one_device(tmp_path):
    program = tmp_path, EXAMPLES / "lora.py", "--model", tiny_gpt2(tmp_path / "model"), "--steps=4"
    assert len(losses_as_on_one_device(*program, ours=["--output=ours"], alone=["--output=alone"])) == 4
    ours, alone = (
        PeftModel.from_pretrained(GPT2LMHeadModel.from_pretrained(tmp_path / "model"), tmp_path / name).state_dict()
        for name in ("ours", "alone")
    )
    assert all(weight.any() for name, weight in ours.items() if "lora_B" in name)
    torch.testing.assert_close(ours, alone)


@pytest.mark.slow
def test_dpo_starts_at_even_odds_and_learns_as_on_one_device(tmp_path):
    options = "--model", tiny_gpt2(tmp_path / "model"), "--steps=6", "--learning-rate=0.003"
    losses = losses_as_on_one_device(tmp_path, EXAMPLES / "dpo.py", *options)
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5)
    assert losses[-1] < losses[0]


@pytest.mark.slow
def test_the_contrastive_model_learns_as_on_one_device(tmp_path):
    losses = losses_as_on_one_device(tmp_path, EXAMPLES / "contrastive.py", "--epochs=2")
    assert losses[-1] < losses[0] < math.log(128)


@pytest.mark.slow
def test_the_chat_examples_curves_are_those_of_one_device(tmp_path):
    """On a tiny Llama with a tokenizer of single bytes, so that nothing is downloaded."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}. {% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tokenizer.save_pretrained(tmp_path)
    config = LlamaConfig(
        vocab_size=257, hidden_size=16, intermediate_size=32, num_hidden_layers=4, num_attention_heads=2
    )
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    program = tmp_path, EXAMPLES / "chat.py", "fit", "--config", EXAMPLES / "chat.yaml", f"--model.name={tmp_path}"
    program += "--data.most_tokens=160", "--trainer.max_steps=4", "--optimizer.lr=0.01"
    run_forked(*program, ranks=2)
    run_forked(*program, "--trainer.devices=1", "--trainer.strategy=auto")
    ours, alone = (EventAccumulator(str(folder)).Reload() for folder in sorted(tmp_path.glob("lightning_logs/*")))
    for tag, points in {"train_loss": 4, "answer_tokens": 4, "val_loss": 1}.items():
        curves = [[event.value for event in log.Scalars(tag)] for log in (ours, alone)]
        assert len(curves[0]) == points
        assert curves[0] == pytest.approx(curves[1], abs=3e-5)


@pytest.mark.slow
def test_the_recipe_for_a_large_llama_trains_and_exports_at_small_scale(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
    (start := LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes)).bfloat16()).save_pretrained(tmp_path / "model")
    torch.save(tokens := torch.randint(64, (8, 8), generator=torch.Generator().manual_seed(0)), tmp_path / "tokens.pt")
    program = tmp_path, EXAMPLES / "large_llama.py", tmp_path / "model", "--nodes=1", "--stages=2", "--shards=2"
    program += "--batch=2", "--length=8"
    assert "tokens a second" in run_forked(*program, "--plan", "--devices=4")
    run_forked(*program, "--tokens=tokens.pt", ranks=8)
    exported = LlamaForCausalLM.from_pretrained(tmp_path / "llama" / "export")
    (folder,) = (tmp_path / "llama" / "checkpoints").iterdir()
    states = files.materialized(files.read(folder, True))["optimizer_states"][0]["state"]
    masters = [states[number]["master_weight"] for number in range(len(states))]
    torch.testing.assert_close([master.bfloat16() for master in masters], list(exported.parameters()), rtol=0, atol=0)
    # Its two updates are below bf16's spacing, and show in the master weights.
    before = start.float()(tokens, labels=tokens).loss
    torch.nn.utils.vector_to_parameters(torch.cat([master.flatten() for master in masters]), start.parameters())
    assert start(tokens, labels=tokens).loss < before - 1e-4
