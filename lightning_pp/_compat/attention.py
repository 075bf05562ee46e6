"""Keep torch's attention layers off their fused path, which they take only where the glue is not watched.

On that path `nn.TransformerEncoder` also leaves the padding out, and so returns zeros there. That must not change.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pp._compat.patching import patched, switched

_STOCK = nn.TransformerEncoder.forward


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    with (
        switched(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled, False) as was_fused,
        patched([(nn.TransformerEncoder, "forward", _forward)] * was_fused),
    ):
        yield


def _forward(
    encoder: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: Any = None,
) -> Tensor:
    output, first = _STOCK(encoder, src, mask, src_key_padding_mask, is_causal), encoder.layers[0]
    if src_key_padding_mask is None or mask is not None or src.ndim != 3 or first.training:
        return output
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (src, *first.parameters()))
    if needs_gradient or torch.is_autocast_enabled() or not getattr(encoder, "use_nested_tensor", False):
        return output
    if encoder.mask_check and torch.compiler.is_compiling():
        return output
    padding = src_key_padding_mask != 0
    if encoder.mask_check:  # only if all of it is at the ends
        padding = padding & (padding[:, 1:] >= padding[:, :-1]).all()
    zeros = output.new_zeros(1, 1, output.shape[-1])
    return torch.where(padding[..., None], zeros if encoder.norm is None else encoder.norm(zeros), output)
