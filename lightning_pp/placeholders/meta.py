"""Initialise tensors that are on the meta device, and raise for any that is left without values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor, nn

from lightning_pp._compat.torch_internals import replace_data, version_of
from lightning_pp.errors import PipelineError
from lightning_pp.placeholders.construction import sparing_memory
from lightning_pp.placeholders.lazy import make_lazy, source_of
from lightning_pp.placeholders.tensors import Placeholder
from lightning_pp.placeholders.weights import fill
from lightning_pp.utilities.trees import named_tensors

_INITIALISERS = ("reset_parameters", "_reset_parameters", "init_weights")


@dataclass
class _Void:
    """Calling this source raises. It marks a tensor to which nothing has given values."""

    complaint: str

    def __call__(self) -> NoReturn:
        raise PipelineError(self.complaint)


def leave_meta_device(root: nn.Module) -> None:
    """Give each meta tensor the values that its module's own initialiser makes from the initial seed."""
    named = dict(named_tensors(root))
    empty = {name: tensor for name, tensor in named.items() if tensor.is_meta}
    if not empty:
        return
    meta = set(map(id, empty.values()))
    modules = [m for m in _children_first(root) if any(id(t) in meta for t in (*m.parameters(), *m.buffers()))]
    # An initialiser overwrites all of its module's tensors, so set aside those that already have values.
    others = [(t, t.data) for t in named.values() if id(t) not in meta and not isinstance(t, Placeholder)]
    lazy = [(t, source, t.device) for t in named.values() if (source := source_of(t))]
    with torch.random.fork_rng(devices=[]), sparing_memory(), torch.no_grad():
        torch.default_generator.manual_seed(torch.initial_seed())
        for tensor, data in others:
            tensor.data = torch.zeros(data.shape, dtype=data.dtype, device=data.device)
        for tensor, _, device in lazy:
            fill(tensor, torch.zeros(tensor.shape, dtype=tensor.dtype, device=device))
        for tensor in empty.values():
            replace_data(tensor, torch.full(tensor.shape, _marker(tensor), dtype=tensor.dtype, device="cpu"))
        try:
            for module in modules:
                if initialiser := next((getattr(module, n) for n in _INITIALISERS if hasattr(module, n)), None):
                    initialiser()
        finally:
            for tensor, data in others:
                tensor.data = data
            for tensor, source, device in lazy:
                make_lazy(tensor, source, device)
        now = dict([*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)])
        holes = {name for name in empty if _has_marker(now[name])}
    for name in holes:
        path = name.rpartition(".")[0]
        complaint = (
            f"`{name}` is on the meta device, and {type(root.get_submodule(path)).__name__} does not initialise it. "
            "Give that module a `reset_parameters` method that does, or build the model in `configure_model`."
        )
        make_lazy(now[name], _Void(complaint), torch.device("cpu"))


def require_values(root: nn.Module) -> None:
    """Raise if a tensor has got values from neither an initialiser nor a checkpoint."""
    for tensor in (*root.parameters(), *root.buffers()):
        if isinstance(source := source_of(tensor), _Void):
            source()


def await_checkpoint(tensor: Tensor, name: str, shape: Sequence[int]) -> None:
    """Make the tensor a lazy one of this shape, which raises unless a checkpoint gives it values."""
    complaint = f"The model was left spread out, and the checkpoint lacks `{name}`. Load a whole checkpoint."
    tensor.grad = None
    fill(tensor, torch.empty((), dtype=tensor.dtype, device="cpu").expand(shape))
    make_lazy(tensor, _Void(complaint), torch.device("cpu"), name)


def _children_first(root: nn.Module) -> list[nn.Module]:
    return list(dict.fromkeys([*(m for child in root.children() for m in _children_first(child)), root]))


def _marker(tensor: Tensor) -> float:
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.nan
    return 0 if tensor.dtype is torch.bool else torch.iinfo(tensor.dtype).max - 1


def _has_marker(tensor: Tensor) -> bool:
    if tensor.dtype is torch.bool:  # bool has no spare value to serve as a marker
        return not version_of(tensor)
    return bool((tensor.isnan() if math.isnan(marker := _marker(tensor)) else tensor == marker).any())
