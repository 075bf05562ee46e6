"""Compare a whole batch's tensor with those of its micro-batches, without keeping any of them.

Keeping every value of a step would take too much memory. A *sketch* keeps a tensor's shape, its norm and a few random
projections. These are linear, so sketches still show whether parts add up or concatenate to the whole.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_pp._compat.torch_internals import FakeTensor
from lightning_pp.replay.joins import Layout
from lightning_pp.utilities.memory import own_values

CANCELLATION = 0.01  # a value below this, or below this share of the largest gradient, may be all rounding
_HUGE, _STAND_IN = 1e30, 1e3  # masks hold infinities and a type's extremes, which would swamp other values


class Sketch(NamedTuple):
    shape: tuple[int, ...]
    is_float: bool
    norm: float
    # For each dimension, two random sums over all the others. They are linear, and follow a concatenation along it.
    profiles: tuple[Tensor, ...]

    @staticmethod
    def of(tensor: Tensor) -> "Sketch":
        tensor = own_values(tensor)
        is_float = tensor.is_floating_point() or tensor.is_complex()
        if tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            return Sketch((), is_float, math.nan, ())
        if isinstance(tensor, FakeTensor):  # in a plan without weights only the shapes can be compared
            return Sketch(tuple(tensor.shape), is_float, 0.0, tuple(torch.zeros(n, 2) for n in tensor.shape or [1]))
        with torch.no_grad(), torch.autocast(tensor.device.type, enabled=False):
            values = tensor.to_dense()
            values = torch.atleast_1d(values.real + values.imag if values.is_complex() else values).float()
            if values.numel() and not all(abs(bound) < _HUGE for bound in torch.aminmax(values)):
                values = values.nan_to_num(_STAND_IN / 2)
                values = torch.where(values.abs() < _HUGE, values, values.sign() * _STAND_IN)
            pairs = zip(_profiles(values, 0), _profiles(values, 1), strict=True)
            profiles = tuple(torch.stack(pair, 1).cpu() for pair in pairs)
            return Sketch(tuple(tensor.shape), is_float, torch.linalg.vector_norm(values).item(), profiles)

    def is_flat(self, dim: int, tolerance: float) -> bool:
        """Return whether the rows along `dim` are all alike, so that their order cannot be told."""
        profile = self.profiles[dim]
        return _distance(profile, profile[:1]) <= tolerance * self.norm

    def plus(self, other: "Sketch") -> "Sketch":
        """Return the sketch of the sum of both tensors. Its norm is only an upper bound."""
        profiles = tuple(own + added for own, added in zip(self.profiles, other.profiles, strict=True))
        return self._replace(norm=self.norm + other.norm, profiles=profiles)


def are_alike(first: Sketch, second: Sketch, tolerance: float, floor: float = 0.0) -> bool:
    """`floor` is added to the norm against which the difference is judged."""
    return is_weighted_sum(first, [second], [1.0], tolerance, floor)


def is_weighted_sum(
    whole: Sketch, parts: Sequence[Sketch], weights: Sequence[float], tolerance: float, floor: float = 0.0
) -> bool:
    if not whole.profiles or any(part.shape != whole.shape or not part.profiles for part in parts):
        return False
    terms = [(weight, part) for weight, part in zip(weights, parts, strict=True) if weight]
    total = sum(weight * part.profiles[0] for weight, part in terms)
    size = max(whole.norm, sum(weight * part.norm for weight, part in terms)) + floor
    return _distance(whole.profiles[0], total) <= tolerance * size


def rows_of(whole: Sketch, parts: Sequence[Sketch], tolerance: float) -> Layout | None:
    """Return the layout in which the parts, concatenated, give the whole."""
    for dim in _dims_apart(whole, parts):
        sizes = [part.shape[dim] for part in parts]
        if sum(sizes) != whole.shape[dim]:
            continue
        if not whole.shape[dim]:
            return Layout("rows", dim)
        common = math.gcd(*sizes)
        for layout in (Layout("rows", dim, blocks) for blocks in range(1, common + 1) if common % blocks == 0):
            if are_rows(whole, parts, layout, tolerance):
                return layout
    return None


def are_rows(whole: Sketch, parts: Sequence[Sketch], layout: Layout, tolerance: float, floor: float = 0.0) -> bool:
    _, dim, blocks = layout
    joined = torch.cat([part.profiles[dim].view(blocks, part.shape[dim] // blocks, 2) for part in parts], 1)
    return _distance(whole.profiles[dim], joined.flatten(0, 1)) <= tolerance * (whole.norm + floor)


def some_rows_of(
    whole: Sketch, parts: Sequence[Sketch | None], samples: Sequence[int], tolerance: float
) -> Layout | None:
    """Do as `rows_of` does, where some micro-batches did not make the call but the whole has their rows too."""
    for dim in _dims_apart(whole, [part for part in parts if part]):
        each, rest = divmod(whole.shape[dim], sum(samples))
        if rest:
            continue
        spans = whole.profiles[dim].split([each * count for count in samples])
        if all(
            part.shape[dim] == len(span) and _distance(span, part.profiles[dim]) <= tolerance * whole.norm
            for part, span in zip(parts, spans, strict=True)
            if part
        ):
            return Layout("rows", dim)
    return None


def _dims_apart(whole: Sketch, parts: Sequence[Sketch]) -> list[int]:
    """Return each dimension outside which all shapes agree."""
    if not all(sketch.profiles and len(sketch.shape) == len(whole.shape) for sketch in (whole, *parts)):
        return []
    differing = {dim for part in parts for dim, size in enumerate(part.shape) if size != whole.shape[dim]}
    return [dim for dim in range(len(whole.shape)) if differing <= {dim}]


def _distance(first: Tensor, second: Tensor | int) -> float:
    return torch.linalg.vector_norm(first - second).item() / math.sqrt(2)


def _profiles(values: Tensor, salt: int) -> list[Tensor]:
    profiles = []
    for dim in range(rank := values.ndim):
        profile = values
        while profile.ndim > 1:
            profile = profile @ _pattern(profile.shape[-1], 2 * (dim + profile.ndim - 1) + salt, values.device)
        profiles.append(profile.clone())
        if dim + 1 < rank:
            values = torch.tensordot(_pattern(len(values), 2 * dim + salt, values.device), values, 1)
    return profiles


@functools.lru_cache(maxsize=256)
def _pattern(length: int, salt: int, device: torch.device) -> Tensor:
    """Return random weights of either sign and a size near 1, so that every element counts."""
    with torch.inference_mode(False):
        drawn = torch.rand(length, generator=torch.Generator().manual_seed(salt), dtype=torch.float32, device="cpu")
        return torch.where(drawn < 0.5, 2 * drawn - 1.5, 2 * drawn - 0.5).to(device)
