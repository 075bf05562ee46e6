import importlib

import torch

torch.set_num_threads(1)
# Optimizers import this on first use, which takes seconds. Ranks are forked, so import it once for all of them.
importlib.import_module("torch._dynamo")
