"""Move numbers between a device and the host, without making the host wait more often than it must."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_pp.utilities.trees import children, rebuild, tensors_in


def as_numbers(tree: Any) -> Any:
    """Replace the one-element tensors in plain nested containers by Python numbers, with one read of the device."""
    on_device = {id(tensor): tensor for tensor in tensors_in(tree) if not tensor.is_cpu}
    flat = [tensor.detach().reshape(()).double() for tensor in on_device.values()]
    read = dict(zip(on_device, torch.stack(flat).tolist() if flat else (), strict=True))
    return _replaced(tree, read)


def _replaced(node: Any, read: dict[int, float]) -> Any:
    if isinstance(node, Tensor):
        number = read[id(node)] if id(node) in read else node.item()
        return number if node.is_floating_point() else bool(number) if node.dtype is torch.bool else int(number)
    entries = children(node) if isinstance(node, (tuple, list, dict)) else None
    return rebuild(node, {key: _replaced(child, read) for key, child in entries.items()}) if entries else node


def uploaded(values: float | Sequence[float], dtype: torch.dtype | None, device: torch.device) -> Tensor:
    """Do what `torch.tensor` does, but without waiting for the device's earlier work."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
