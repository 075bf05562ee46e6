import importlib
import signal

import torch

torch.set_num_threads(1)
# Optimizers import this on first use, which takes seconds. Ranks are forked, so import it once for all of them.
importlib.import_module("torch._dynamo")
# A shell's background job ignores Ctrl-C, and so would the ranks that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)
