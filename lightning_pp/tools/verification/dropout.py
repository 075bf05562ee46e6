"""Switch dropout off, and nothing else: `eval()` would also change batch norm and the user's own branches."""

from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from lightning_pp._compat.patching import patched

_KINDS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def without_dropout(module: nn.Module) -> AbstractContextManager[Any]:
    attend = nn.functional.scaled_dot_product_attention

    def keep(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return input.clone()

    def attend_to_all(*args: Any, dropout_p: float = 0.0, **kwargs: Any) -> Tensor:
        return attend(*(0.0 if position == 4 else arg for position, arg in enumerate(args)), **kwargs)  # type: ignore[arg-type]

    return patched(
        [
            *((nn.functional, name, keep) for name in _KINDS),
            (nn.functional, "scaled_dot_product_attention", attend_to_all),
            *((layer, "dropout", 0.0) for layer in module.modules() if isinstance(layer, nn.RNNBase)),
        ]
    )
