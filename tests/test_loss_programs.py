"""The example with an auxiliary loss and the benchmark of delayed scaling, as users start them."""

import re

from test_programs import ROOT, run


def test_the_example_lowers_both_losses(tmp_path):
    output = run(ROOT / "examples" / "auxiliary_loss.py", "--epochs", "3", folder=tmp_path)
    for name in "classification", "reconstruction":
        losses = [float(loss) for loss in re.findall(rf"val_{name} (\S+)", output)]
        assert losses[2] < 0.8 * losses[0]
    assert list(tmp_path.rglob("events.out.tfevents.*"))
    assert list(tmp_path.rglob("*.ckpt"))


def test_the_benchmark_finds_errors_of_the_size_of_each_types_rounding(tmp_path):
    output = run(ROOT / "benchmarks" / "delayed_scaling.py", "--micro-batches", "4", "--windows", "1", folder=tmp_path)
    rows = re.findall(r"^\| (\S+) \| 1 \| 4 \| (\S+) \| (\S+) \|", output, re.MULTILINE)
    assert len(rows) == 4
    for precision, *errors in rows:
        epsilon = 2**-7 if precision.startswith("bf16") else 2**-10
        assert all(epsilon / 20 < float(error) < 2 * epsilon for error in errors)
