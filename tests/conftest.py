import gc
import importlib
import multiprocessing
import os
import signal
from collections import defaultdict

import emulation

if os.environ.get("TEST_DEVICE") == "emulated":
    emulation.install()

import torch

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


def pytest_collection_modifyitems(config, items):
    """Of a test whose cases take the layouts in turn, keep enough for each case and each layout to come up."""
    tables = defaultdict(lambda: defaultdict(list))
    for item in items if "TEST_ALL_LAYOUTS" not in os.environ else ():
        if layouts := getattr(item.function, "layouts_in_turn", ()):
            tables[item.function][layouts.index(item.callspec.params["layout"])].append(item)
    dropped = {
        item
        for by_layout in tables.values()
        for layout, cases in by_layout.items()
        for case, item in enumerate(cases)
        if (case - layout) % min(len(cases), len(by_layout))
    }
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    gc.freeze()  # what has been imported stays, and need not be searched again
