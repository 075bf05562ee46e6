"""The layer itself."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_pp._compat.batchnorm_internals import BatchNormBase, in_backward, never_compiled, unobserved
from lightning_pp.batchnorm import scope
from lightning_pp.batchnorm.errors import BatchNormError

Model = TypeVar("Model", bound=nn.Module)


class OrderedSyncBatchNorm(BatchNormBase):
    """Batch norm over the samples of all replicas, on CPU or CUDA, for inputs of shape (N, C, ...).

    It takes the arguments of `torch.nn.SyncBatchNorm`, and has its `state_dict`. Every rank runs the backward of every
    call, in the reverse of forward order. A rank that skips a layer takes part with no samples, and ranks that call
    layers in different orders get an error.

    Outside `PPAlignStrategy`, pass the whole model to `convert`, even if it was built with this class.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = process_group

    @staticmethod
    def convert(module: Model) -> Model:
        """Turn every batch norm in `module` into this class, in place, and return `module`.

        Parameters, buffers, hooks and modes stay as they are, and a subclass keeps what it adds. `module` gets hooks
        that tie its layers' backward to what it returns, so it should be the module that DDP wraps.
        """
        from lightning_pp.batchnorm import conversion, root

        conversion.convert_layers(module)
        root.install_hooks(module)
        return module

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
def train_on(layer: OrderedSyncBatchNorm, x: Tensor) -> Tensor:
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


def has_replicas(layer: OrderedSyncBatchNorm) -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(layer.process_group) > 1


def count_batch(layer: OrderedSyncBatchNorm) -> float:
    """Return the share that this batch has in the running statistics."""
    if not layer.track_running_stats or layer.num_batches_tracked is None:
        return layer.momentum or 0.0
    layer.num_batches_tracked.add_(1)
    return 1 / float(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
