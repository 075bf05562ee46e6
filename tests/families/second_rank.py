"""What the sweep's second rank runs, in an interpreter of its own. Importing this sets either interpreter up."""

import logging
import warnings

import huggingface_hub
import torch
import transformers

from families.building import build
from families.comparing import train, widened

LAYER_TYPES = [["full_attention", f"{kind}_attention"] for kind in ("sliding", "chunked", "linear")]

huggingface_hub.constants.HF_HUB_OFFLINE = True  # a few default configurations name a backbone there
logging.disable(logging.WARNING)
warnings.simplefilter("ignore")
assert transformers.LlamaModel  # this imports what all families share, once


def train_anew(family, folder, dtype):
    built = build(family)
    return train(*(widened(*built) if dtype is torch.float64 else built), 2, folder)
