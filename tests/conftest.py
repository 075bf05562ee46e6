import gc
import importlib
import os
import signal

import torch

torch.set_num_threads(1)
# Optimizers import this on first use, which takes seconds. Ranks are forked, so import it once for all of them.
importlib.import_module("torch._dynamo")
# A collection in a forked rank would touch every inherited object, and so copy the whole heap.
os.register_at_fork(after_in_child=gc.freeze)
# With more ranks than cores, gloo's thread spins on a lock whose holder it has just pushed off the core.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# A shell's background job ignores Ctrl-C, and so would the ranks that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # what has been imported stays, and need not be searched again
