"""Use OrderedSyncBatchNorm in place of torch's SyncBatchNorm, which would synchronise stages as well as replicas."""

import contextlib
from collections.abc import Iterator

from lightning.pytorch.plugins import LayerSync, TorchSyncBatchNorm
from torch import nn

from lightning_pp.batchnorm.layer import convert_layers
from lightning_pp.errors import PipelineError


@contextlib.contextmanager
def batch_norm_converted(module: nn.Module, layer_sync: LayerSync | None) -> Iterator[None]:
    """Convert the batch norm layers for the duration of the block. As under DDP, they are restored afterwards."""
    if layer_sync is not None and type(layer_sync) is not TorchSyncBatchNorm:
        raise PipelineError(
            f"`PPAlignStrategy` does not support the plugin {type(layer_sync).__name__}, which would synchronise "
            "layers across stages. Use `Trainer(sync_batchnorm=True)`."
        )
    for name, layer in module.named_modules():
        if hasattr(layer, "running_mean") and getattr(layer, "process_group", None) is not None:
            raise PipelineError(
                f"`{name}` has a `process_group`. Leave it out: the strategy synchronises the replicas of each stage."
            )
    before = {layer: (type(layer), "process_group" in vars(layer)) for layer in module.modules()}
    for part in [module] if layer_sync else [layer for layer in before if isinstance(layer, nn.SyncBatchNorm)]:
        convert_layers(part)
    converted = [layer for layer, (original, _) in before.items() if type(layer) is not original]
    try:
        yield
    finally:
        for layer in converted:
            layer.__class__, had_group = before[layer]
            if not had_group:
                del layer.process_group
