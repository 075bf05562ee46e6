"""Whole programs in fresh processes, as users start them."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

from launching import DEADLINE

ROOT = Path(__file__).parents[1]


def run(*arguments, folder):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=folder, env=environment, start_new_session=True, **streams
    )
    try:
        output = process.communicate(timeout=DEADLINE)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    assert process.returncode == 0, output
    return output


@pytest.mark.parametrize("strategy", ["pp_align", "ddp"])
def test_the_demo_learns_and_leaves_logs_a_checkpoint_and_samples(strategy, tmp_path):
    output = run(ROOT / "examples" / "byte_gpt.py", "--strategy", strategy, "--fraction", "0.03", folder=tmp_path)
    losses = [float(loss) for loss in re.findall(r"validation loss (\S+)", output)]
    assert losses[-1] < losses[0]
    assert re.search(r"Samples:\s+The .{20}", output, re.DOTALL)
    assert list(tmp_path.rglob("events.out.tfevents.*"))
    (path,) = tmp_path.rglob("*.ckpt")
    assert all(weight.isfinite().all() for weight in torch.load(path, weights_only=True)["state_dict"].values())


def test_the_benchmark_runs_and_its_contenders_agree(tmp_path):
    output = run(ROOT / "benchmarks" / "throughput.py", "--quick", "--works", "gpt-2", "tiny", folder=tmp_path)
    assert output.count("torch's best") == 2


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_the_parent_gets_the_trained_weights_back(start_method, tmp_path):
    (tmp_path / "train.py").write_text(f"""
import sys
sys.path.insert(0, {str(ROOT / "tests")!r})
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer
from torch.utils.data import DataLoader
from training import Stack, labelled, make_trainer, one_process, seeded

if __name__ == "__main__":
    module, options = seeded(Stack), dict(micro_batches=4, start_method={start_method!r})
    make_trainer(2, ".", options).fit(module, DataLoader(labelled(), batch_size=None))
    torch.testing.assert_close(module.state_dict(), one_process(Stack, labelled()).weights)
    print("as one process")
""")
    assert "as one process" in run("train.py", folder=tmp_path)


def test_the_resnet_reads_most_held_out_digits(tmp_path):
    output = run(ROOT / "examples" / "resnet_digits.py", folder=tmp_path)
    assert float(re.search(r"held-out images: (\S+)%", output)[1]) > 95


def test_the_batch_norm_benchmark_runs_and_agrees_with_one_process(tmp_path):
    assert run(ROOT / "benchmarks" / "batch_norm.py", "--quick", folder=tmp_path).count("ours ÷ BatchNorm2d") == 2


def test_fine_tuning_gives_the_losses_of_one_process(tmp_path):
    """On a tiny GPT-2 with a tokenizer of single bytes, so that nothing is downloaded."""
    vocabulary = {symbol: index for index, symbol in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    GPT2Tokenizer(vocabulary, []).save_pretrained(tmp_path)
    GPT2LMHeadModel(GPT2Config(vocab_size=257, n_embd=16, n_layer=4, n_head=2, eos_token_id=256)).save_pretrained(
        tmp_path
    )
    program = ROOT / "examples" / "finetune_gpt2.py", "--model", tmp_path, "--steps", "4"
    outputs = [run(*program, *flags, folder=tmp_path) for flags in ((), ("--devices", "1", "--strategy", "auto"))]
    ours, alone = ([float(loss) for loss in re.findall(r"loss (\d\.\d+)", output)] for output in outputs)
    assert len(ours) == 5
    assert ours == pytest.approx(alone, abs=3e-5)
    assert len({re.search("sample: .*", output)[0] for output in outputs}) == 1
