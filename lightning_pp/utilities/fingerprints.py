"""A fingerprint is a few sums over tensors, by which they can be compared later without being kept."""

import functools
import hashlib
import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pp.utilities.memory import own_values
from lightning_pp.utilities.trees import reachable_tensors

_BLOCK = 2**16  # elements
WORKSPACE = 5 * 8 * _BLOCK  # bytes that taking a fingerprint needs: three patterns and two copies, in float64


class Fingerprint(NamedTuple):
    norm: float = 0.0
    products: tuple[float, ...] = (0.0, 0.0, 0.0)  # dot products with fixed patterns, so they are additive

    @staticmethod
    def of(node: Any) -> "Fingerprint":
        square, products, blocks = torch.zeros((), dtype=torch.float64), torch.zeros(3, dtype=torch.float64), 0
        for tensor in reachable_tensors(node):
            if tensor.is_nested or tensor.is_quantized or tensor.is_meta:
                continue
            flat = own_values(tensor).to_dense().flatten()
            flat = torch.view_as_real(flat.resolve_conj()).flatten() if flat.is_complex() else flat
            patterns = _patterns()[:, : len(flat)].to(flat.device)
            for blocks, block in enumerate(flat.split(_BLOCK), blocks + 1):  # noqa: B020
                block = block.double().nan_to_num(0.0, 0.0, 0.0)
                square = square.to(block.device) + block.dot(block)
                salt = 1 + math.cos(blocks) / 2
                products = products.to(block.device) + patterns[:, : len(block)] @ block * salt
        return Fingerprint(math.sqrt(square), tuple(products.tolist()))

    def plus(self, other: "Fingerprint") -> "Fingerprint":
        return Fingerprint(self.norm + other.norm, tuple(map(operator.add, self.products, other.products)))

    def times(self, factor: float) -> "Fingerprint":
        return Fingerprint(self.norm * factor, tuple(product * factor for product in self.products))

    def distance(self, other: "Fingerprint") -> float:
        """Estimate the norm of the difference between the two fingerprints' tensors."""
        return max(abs(a - b) for a, b in zip(self.products, other.products, strict=True))


def digest_of(parts: Iterable[bytes | memoryview]) -> str:
    """Return a short hash, for comparisons that must be exact."""
    state = hashlib.sha256()
    for part in parts:
        state.update(part)
    return state.hexdigest()[:16]


@functools.cache
def _patterns() -> Tensor:
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(0)
        return torch.randn(3, _BLOCK, generator=generator, dtype=torch.float64, device="cpu")
