"""Read the settings of this thread that change what torch's operators do. Several have no public getter."""

from typing import Any

import torch
from torch.utils.checkpoint import noop_context_fn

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
    """Return the settings other than autocast, the gradient mode and `saving_hook`, for comparison only."""
    return (
        [get() for get in _GETTERS],
        [_C._get_fp32_precision_getter(*which) for which in _PRECISIONS],
        torch.autograd.forward_ad._current_level,
        torch.cuda.current_stream() if device.type == "cuda" else None,
    )


def saving_hook() -> Any:
    """Return the function that autograd gives the tensors that it saves to, if there is one."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def is_a_checkpoints(hook: Any) -> bool:
    return getattr(hook, "__qualname__", "").startswith("_checkpoint_hook.")


def checkpoint_options(inputs: Any) -> tuple[bool, bool]:
    """Given what `intercept_checkpoints` passes on, return `preserve_rng_state`, and whether it has a `context_fn`."""
    _, preserves_rng, context_fn, *_ = inputs[0]
    return preserves_rng, context_fn is not noop_context_fn


set_gradient_mode = _C._set_grad_enabled  # `torch.no_grad` reaches a function mode as a call of this
