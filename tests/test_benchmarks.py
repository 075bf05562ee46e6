"""The benchmarks run, at a size that measures nothing. Each fails by itself if its contenders disagree."""

import re

import pytest
import torch

from programs import ROOT, run_forked

BENCHMARKS = ROOT / "benchmarks"


@pytest.mark.slow
def test_throughput(tmp_path):
    output = run_forked(tmp_path, BENCHMARKS / "throughput.py", "--quick", "--works", "gpt-2", "tiny")
    assert output.count("torch's best") == 2


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 CUDA devices")
def test_throughput_on_gpus(tmp_path):
    output = run_forked(tmp_path, BENCHMARKS / "throughput.py", "--quick", "--works", "gpt-2", "--accelerator", "cuda")
    assert "torch's best" in output
    assert "FSDP2" in output


@pytest.mark.slow
def test_host_time(tmp_path):
    output = run_forked(tmp_path, BENCHMARKS / "host_time.py", "--quick", "--use-cache", "--schedules", "interleaved")
    assert re.search(r"2 +interleaved +2 ", output)


@pytest.mark.slow
def test_accumulation(tmp_path):
    assert "overlap_accumulation" in run_forked(tmp_path, BENCHMARKS / "accumulation.py", "--quick")


@pytest.mark.slow
def test_split_backward(tmp_path):
    assert "best whole ÷ best split" in run_forked(tmp_path, BENCHMARKS / "split_backward.py", "--quick")


@pytest.mark.slow
def test_whole_batch(tmp_path):
    assert run_forked(tmp_path, BENCHMARKS / "whole_batch.py", "--quick").count("whole_batch=False") == 2


@pytest.mark.slow
def test_generation(tmp_path):
    assert "The tokens are the same" in run_forked(tmp_path, BENCHMARKS / "generation.py", "--quick")


@pytest.mark.slow
def test_simulation(tmp_path):
    assert "SIMULATED" in run_forked(tmp_path, BENCHMARKS / "simulation.py", "--quick")


@pytest.mark.slow
def test_bitwise(tmp_path):
    assert "bitwise" in run_forked(tmp_path, BENCHMARKS / "bitwise.py", "--quick")


@pytest.mark.slow
def test_sharding(tmp_path):
    shares = re.search(r"with: (.*)", run_forked(tmp_path, BENCHMARKS / "sharding.py", "--quick"))[1]
    assert sum(map(float, shares.split())) == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_loading(tmp_path):
    output = run_forked(tmp_path, BENCHMARKS / "loading.py", "--quick", "--cases", "built", "from_pretrained")
    assert output.count("peak ÷ weights") == 2


def test_batch_norm(tmp_path):
    assert run_forked(tmp_path, BENCHMARKS / "batch_norm.py", "--quick").count("ours ÷ BatchNorm2d") == 2


@pytest.mark.slow
def test_delayed_scaling_finds_errors_of_the_size_of_each_types_rounding(tmp_path):
    output = run_forked(tmp_path, BENCHMARKS / "delayed_scaling.py", "--micro-batches", "4", "--windows", "1")
    rows = re.findall(r"^\| (\S+) \| 1 \| 4 \| (\S+) \| (\S+) \|", output, re.MULTILINE)
    assert len(rows) == 4
    for precision, *errors in rows:
        epsilon = 2**-7 if precision.startswith("bf16") else 2**-10
        assert all(epsilon / 20 < float(error) < 2 * epsilon for error in errors)
