"""Define the entry that the strategy adds to Lightning's checkpoint. It holds plain values and a format version."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lightning_pp.errors import PipelineError

KEY, VERSION = "lightning_pp", 1
WEIGHTS = "state_dict", "current_model_state"  # Lightning's entries. Weight averaging adds the second.


def check_version(checkpoint: Mapping[str, Any]) -> None:
    if KEY in checkpoint and checkpoint[KEY]["version"] > VERSION:
        raise PipelineError(
            f"This checkpoint has format {checkpoint[KEY]['version']}, and this release of lightning-pp reads up to "
            f"{VERSION}. Upgrade lightning-pp."
        )


def random_state(device: torch.device) -> dict[str, Any]:
    """Return the state of the generators that loaders and hooks draw from. Steps have their own RNG state."""
    numpy: Any = np.random.get_state(legacy=False)
    numpy["state"] = {key: np.asarray(value).tolist() for key, value in numpy["state"].items()}
    on_gpu = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"python": random.getstate(), "numpy": numpy, "torch": torch.get_rng_state(), **on_gpu}


def restore_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    if "cuda" in state and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"].clone(), device)
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"].clone())
    if state["numpy"]["bit_generator"] == np.random.get_state(legacy=False)["bit_generator"]:
        np.random.set_state(state["numpy"])
