"""Keep torch's attention layers off their fused path, which they take only where the glue is not watched.

On that path `nn.TransformerEncoder` also leaves the padding out, and so returns zeros there. That must not change.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pp.shadowing import shadowed


def encoders_in(root: nn.Module) -> list[nn.TransformerEncoder]:
    """Those that would leave the padding out."""
    stock = (m for m in root.modules() if isinstance(m, nn.TransformerEncoder))
    return [m for m in stock if type(m).forward is nn.TransformerEncoder.forward and m.use_nested_tensor]


@contextlib.contextmanager
def unfused(encoders: Sequence[nn.TransformerEncoder]) -> Iterator[None]:
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    wrapped = [(m, "forward", functools.partial(_forward, m, m.forward)) for m in encoders if was_enabled]
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with shadowed(wrapped):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _forward(
    encoder: nn.TransformerEncoder,
    forward: Callable[..., Tensor],
    /,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: Any = None,
) -> Tensor:
    output, first = forward(src, mask, src_key_padding_mask, is_causal), encoder.layers[0]
    if src_key_padding_mask is None or mask is not None or src.ndim != 3 or first.training:
        return output
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (src, *first.parameters()))
    if needs_gradient or torch.is_autocast_enabled():
        return output
    padding = src_key_padding_mask != 0
    if encoder.mask_check:  # only if all of it is at the ends
        padding = padding & (padding[:, 1:] >= padding[:, :-1]).all()
    zeros = output.new_zeros(1, 1, output.shape[-1])
    return torch.where(padding[..., None], zeros if encoder.norm is None else encoder.norm(zeros), output)
