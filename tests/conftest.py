import functools
import gc
import importlib
import multiprocessing
import os
import signal
from collections import defaultdict

import pytest

import emulation

DEVICE = os.environ.get("TEST_DEVICE", "cpu")  # or "emulated", or "cuda" for real GPUs
WHY_NO_DEVICE = emulation.why_unavailable() if DEVICE == "emulated" else None
if DEVICE == "emulated" and not WHY_NO_DEVICE:
    emulation.install()
import torch  # noqa: E402 - the emulated GPUs must come first

torch.set_num_threads(1)
# Optimizers import this on first use, which takes seconds. Ranks are forked, so import it once for all of them.
importlib.import_module("torch._dynamo")
# Since Python 3.14 a loader's workers would each start from a fresh import of torch.
multiprocessing.set_start_method("fork", force=True)
# A collection in a forked rank would touch every inherited object, and so copy the whole heap.
os.register_at_fork(after_in_child=gc.freeze)
# With more ranks than cores, gloo's thread spins on a lock whose holder it has just pushed off the core.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# A shell's background job ignores Ctrl-C, and so would the ranks that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


# On GPUs these run beside the tests that are marked `gpu`.
GPU_SUITES = (
    *("parity/test_parity.py", "parity/test_whole_batch_parity.py", "parity/test_evaluation_parity.py"),
    "parity/test_sharded_parity.py",
    *("checkpoint/test_resuming.py", "checkpoint/test_large_resuming.py"),
    *("parameters/test_large_models.py", "parameters/test_replicas.py"),
    *("lockstep/test_lockstep.py", "batchnorm/test_batchnorm_pipeline.py"),
)
RUNS_ALL = not os.environ.keys().isdisjoint({"TEST_ALL_CASES", "TEST_ALL_LAYOUTS"})
ONE_CASE_IN = 7  # it shares no factor with a number of layouts
STARTING_RANKS = {
    "on_ranks",
    "launch",
    "errors_of",
    "pipelined",
    "assert_as_one_process",
    "Job",
    "run_forked",
    "verify",
}
CASES_ON_GPUS = 2  # of each test in those suites
if DEVICE != "cpu":  # references are computed on the CPU, or on another rank's GPU
    torch.testing.assert_close = functools.partial(torch.testing.assert_close, check_device=False)


def pytest_collection_modifyitems(config, items):
    dropped = _on_other_turns(items)
    if DEVICE != "cpu":
        dropped |= _not_for_gpus([item for item in items if item not in dropped])
    if not RUNS_ALL and not (config.option.keyword or any("::" in argument for argument in config.args)):
        dropped |= _beyond_a_sample([item for item in items if item not in dropped])
        dropped |= {item for item in items if item.get_closest_marker("slow") and not config.option.markexpr}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
    for item in items if WHY_NO_DEVICE else ():
        item.add_marker(pytest.mark.skip(WHY_NO_DEVICE))


def pytest_terminal_summary(terminalreporter):
    if WHY_NO_DEVICE:
        terminalreporter.write_line(f"The GPU tests were skipped: {WHY_NO_DEVICE}.", yellow=True)


def _beyond_a_sample(items):
    """Of each test in a file that starts ranks, keep evenly spaced cases. Tests differ in where they begin."""
    by_test = defaultdict(list)
    for item in (item for item in items if not STARTING_RANKS.isdisjoint(vars(item.module))):
        by_test[item.function].append(item)
    return {
        item
        for test, cases in by_test.items()
        for number, item in enumerate(cases)
        if (number - len(test.__name__)) % min(len(cases), ONE_CASE_IN)
    }


def _not_for_gpus(items):
    kept, by_test = {item for item in items if item.get_closest_marker("gpu")}, defaultdict(list)
    for item in items:
        if item.path.as_posix().endswith(GPU_SUITES) and not item.get_closest_marker("cpu_only"):
            by_test[item.function].append(item)
    for cases in by_test.values():
        count = len(cases) if "TEST_ALL_LAYOUTS" in os.environ else CASES_ON_GPUS
        kept.update(cases[(len(cases) - 1) * turn // max(1, count - 1)] for turn in range(count))
    return set(items) - kept


def _on_other_turns(items):
    """Of a test whose cases take the layouts in turn, keep enough for each case and each layout to come up."""
    tables = defaultdict(lambda: defaultdict(list))
    for item in items if "TEST_ALL_LAYOUTS" not in os.environ else ():
        if layouts := getattr(item.function, "layouts_in_turn", ()):
            tables[item.function][layouts.index(item.callspec.params["layout"])].append(item)
    return {
        item
        for by_layout in tables.values()
        for layout, cases in by_layout.items()
        for case, item in enumerate(cases)
        if (case - layout) % min(len(cases), len(by_layout))
    }


def pytest_collection_finish():
    gc.freeze()  # what has been imported stays, and need not be searched again
