"""Read the settings of this thread that change what torch's operators do. Several have no public getter."""

from typing import Any

import torch

_C: Any = torch._C
_GETTERS = (
    torch.get_default_dtype,
    torch.is_inference_mode_enabled,
    torch.are_deterministic_algorithms_enabled,
    torch.is_autocast_cache_enabled,
    torch.is_anomaly_enabled,
    _C._len_torch_function_stack,
    _C._len_torch_dispatch_stack,
    _C._functorch.maybe_current_level,
    _C._get_cudnn_enabled,
    _C._get_cudnn_benchmark,
    _C._get_cudnn_deterministic,
    _C._get_mkldnn_enabled,
    _C._get_flash_sdp_enabled,
    _C._get_mem_efficient_sdp_enabled,
    _C._get_math_sdp_enabled,
    _C._get_cudnn_sdp_enabled,
    _C._get_sdp_priority_order,
)
_PRECISIONS = (("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn"), ("mkldnn", "matmul"))


def settings(device: torch.device) -> tuple[Any, ...]:
    """Return the settings other than autocast and the gradient mode, for comparison only."""
    return (
        [get() for get in _GETTERS],
        [_C._get_fp32_precision_getter(*which) for which in _PRECISIONS],
        _C._autograd._top_saved_tensors_default_hooks(True),
        torch.autograd.forward_ad._current_level,
        torch.cuda.current_stream() if device.type == "cuda" else None,
    )


set_gradient_mode = _C._set_grad_enabled  # `torch.no_grad` reaches a function mode as a call of this
