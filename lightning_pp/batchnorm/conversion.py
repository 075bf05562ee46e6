"""Turn a model's batch norms into synchronised ones.

A layer changes its class and stays the same object. So its parameters, hooks and mode stay too, and whoever shares it.
"""

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from lightning_pp._compat.batchnorm_internals import BatchNormBase, never_compiled
from lightning_pp.batchnorm.errors import BatchNormError
from lightning_pp.batchnorm.layer import OrderedSyncBatchNorm, train_on

_STOCK = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_REWRITE = "Derive it from `OrderedSyncBatchNorm`, and have its `forward` call `super().forward`."


def convert_layers(model: nn.Module) -> None:
    """All of them, or none if one is refused."""
    layers = {
        name or type(model).__name__: module
        for name, module in model.named_modules()
        if isinstance(module, BatchNormBase) and not isinstance(module, OrderedSyncBatchNorm)
    }
    classes = [_class_for(name, layer) for name, layer in layers.items()]
    for layer, converted in zip(layers.values(), classes, strict=True):
        vars(layer).setdefault("process_group", None)
        layer.__class__ = converted


def _class_for(name: str, layer: nn.Module) -> type:
    original: type = type(layer)
    if "forward" in vars(layer):
        raise BatchNormError(f"`{name}` has had its `forward` replaced. Convert the model before you wrap its layers.")
    if original in _STOCK:
        return OrderedSyncBatchNorm
    if isinstance(layer, LazyModuleMixin):
        raise BatchNormError(f"`{name}` is a {original.__name__}. Call the model once before you convert it.")
    if isinstance(layer, nn.SyncBatchNorm):
        raise BatchNormError(
            f"`{name}` is a {original.__name__}, which adds to torch's SyncBatchNorm and cannot be parted from it. "
            f"Convert the model while it still has its plain batch norms. Or: {_REWRITE}"
        )
    return _derive(original)


@functools.cache
def _derive(original: Any) -> type:
    """A class that is both `original` and ours, and that pickles though no module holds it."""

    def reduce(layer: nn.Module, protocol: int) -> Any:
        return _blank, (original,), layer.__getstate__()

    def forward(layer: OrderedSyncBatchNorm, *args: Any, **kwargs: Any) -> Any:
        if not layer.training:
            return original.forward(layer, *args, **kwargs)
        return _redirected_forward(original, layer, args, kwargs)

    members: dict[str, Any] = {"__reduce_ex__": reduce, "__module__": __name__}
    name = f"OrderedSync{original.__name__}"
    if original.forward is BatchNormBase.forward:
        return type(name, (original, OrderedSyncBatchNorm), members)
    return type(name, (original, _WithStockForward), {**members, "forward": forward})


class _WithStockForward(OrderedSyncBatchNorm):
    """So a subclass comes to `F.batch_norm` whether it calls that or `super().forward`."""

    forward = BatchNormBase.forward


def _blank(original: Any) -> Any:
    return object.__new__(_derive(original))


@never_compiled
def _redirected_forward(original: Any, layer: OrderedSyncBatchNorm, args: Any, kwargs: Any) -> Any:
    with _Redirect(original, layer) as redirect:
        output = original.forward(layer, *args, **kwargs)
    if not redirect.has_seen_a_norm:
        raise BatchNormError(
            f"{original.__name__} calls neither `super().forward` nor `F.batch_norm`, so it cannot be synchronised. "
            + _REWRITE
        )
    return output


class _Redirect(TorchFunctionMode):
    """Answers the `F.batch_norm` in a subclass's own forward, such as that of timm's BatchNormAct2d."""

    def __init__(self, original: type, layer: OrderedSyncBatchNorm) -> None:
        super().__init__()
        self.has_seen_a_norm = False
        self._original, self._layer = original, layer
        counter = layer.num_batches_tracked
        self._batches = None if counter is None else counter.clone()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.batch_norm:
            self.has_seen_a_norm = True
            if kwargs["training"]:
                return self._answer(*args, **kwargs)
        return function(*args, **kwargs)

    def _answer(self, x: Tensor, mean: Tensor | None, variance: Tensor | None, **options: Any) -> Tensor:
        layer = self._layer
        tracked = (layer.running_mean, layer.running_var) if layer.track_running_stats else (None, None)
        given, own = (mean, variance, options["weight"], options["bias"]), (*tracked, layer.weight, layer.bias)
        same_numbers = options["eps"] == layer.eps and layer.momentum in (None, options["momentum"])
        if not same_numbers or any(one is not other for one, other in zip(given, own, strict=True)):
            raise BatchNormError(
                f"{self._original.__name__} calls `F.batch_norm` with other arguments than its own parameters, "
                f"buffers and options, so it cannot be synchronised. {_REWRITE}"
            )
        # The subclass has counted the batch, as it also would in a recomputation. We count it with the peers.
        if layer.num_batches_tracked is not None and self._batches is not None:
            layer.num_batches_tracked.copy_(self._batches)
        output = train_on(layer, x)
        if layer.num_batches_tracked is not None:
            self._batches = layer.num_batches_tracked.clone()
        return output
