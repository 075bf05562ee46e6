"""Keep cuDNN's RNNs from moving their weights into one buffer at a time when that cannot work.

`flatten_parameters` only saves a copy in each call. Torch calls it whenever a module changes device, and many steps
call it too. It would fail on placeholders, and inside a step it would count as a change to the weights.
"""

from contextlib import AbstractContextManager

from torch import nn

from lightning_pp._compat.patching import patched

_STOCK = nn.RNNBase.flatten_parameters


def never_flattened() -> AbstractContextManager[None]:
    return patched([(nn.RNNBase, "flatten_parameters", lambda layer: None)])


def flatten_held(root: nn.Module) -> None:
    """Flatten the RNNs whose weights are all here. Call this when weights have been placed."""
    for layer in root.modules():
        if isinstance(layer, nn.RNNBase) and all(type(p) is nn.Parameter and p.is_cuda for p in layer.parameters()):
            _STOCK(layer)
