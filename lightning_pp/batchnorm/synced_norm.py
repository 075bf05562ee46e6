"""`SyncedNorm` is the part of the layer that the collectives work with. `layer.py` adds the conversion of a model."""

from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from lightning_pp._compat.batchnorm_internals import BatchNormBase, in_backward, never_compiled, unobserved
from lightning_pp.batchnorm import scope
from lightning_pp.batchnorm.errors import BatchNormError


class SyncedNorm(BatchNormBase):
    process_group: Any

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        if self.training:
            return train_on(self, input)
        untracked = self.running_mean is None and self.running_var is None
        return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, untracked, 0, self.eps)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")


@never_compiled
def train_on(layer: SyncedNorm, x: Tensor) -> Tensor:
    if (current := scope.current()) is not None:
        if (output := current(layer, x)) is not None:
            return output
    elif has_replicas(layer):
        raise BatchNormError(
            f"{layer} is called in training mode outside a call of a converted model, so nothing ties its backward to "
            "the loss. Pass the whole model to `OrderedSyncBatchNorm.convert`, even if it was built with this class, "
            "and call it as `model(...)`, not through `forward` or one of its parts. Or put the layer in eval mode."
        )
    mean, variance = (layer.running_mean, layer.running_var) if layer.track_running_stats else (None, None)
    if not in_backward():
        return F.batch_norm(x, mean, variance, layer.weight, layer.bias, True, count_batch(layer), layer.eps)
    # A recomputation must save as many tensors as the forward did, and move none of ours.
    with unobserved():
        mean, variance = (None if tensor is None else tensor.clone() for tensor in (mean, variance))
    return F.batch_norm(x, mean, variance, layer.weight, layer.bias, True, 0.0, layer.eps)


def has_replicas(layer: SyncedNorm) -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(layer.process_group) > 1


def count_batch(layer: SyncedNorm) -> float:
    """Return the share that this batch has in the running statistics."""
    if not layer.track_running_stats or layer.num_batches_tracked is None:
        return layer.momentum or 0.0
    layer.num_batches_tracked.add_(1)
    return 1 / float(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
