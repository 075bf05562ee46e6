"""This is the public layer, and the conversion of a model's batch norms into it.

A converted layer changes its class and stays the same object. So it keeps its parameters, hooks and mode, and every
module that shares it still does.
"""

import functools
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from lightning_pp._compat.batchnorm_internals import BatchNormBase, never_compiled
from lightning_pp.batchnorm import root
from lightning_pp.batchnorm.errors import BatchNormError
from lightning_pp.batchnorm.synced_norm import SyncedNorm, train_on

Model = TypeVar("Model", bound=nn.Module)
_STOCK = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_REWRITE = "Derive it from `OrderedSyncBatchNorm`, and have its `forward` call `super().forward`."


class OrderedSyncBatchNorm(SyncedNorm):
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
        convert_layers(module)
        root.install_hooks(module)
        return module


def convert_layers(model: nn.Module) -> None:
    """Convert all batch norms of the model, or none if one is refused."""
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
    """Return a class that is both `original` and ours, and that pickles though no module holds it."""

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
    """With this base, a subclass comes to `F.batch_norm` whether it calls that or `super().forward`."""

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
    """This mode answers the `F.batch_norm` in a subclass's own forward, such as that of timm's BatchNormAct2d."""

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
