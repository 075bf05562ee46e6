"""Kinds of torch functions, as `__torch_function__` is shown them."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_pp import torch_private


def _getters(names: str) -> set[Any]:
    return {getattr(Tensor, name).__get__ for name in names.split()}


def _methods(names: str) -> set[Any]:
    return {getattr(owner, name) for name in names.split() for owner in (Tensor, torch) if hasattr(owner, name)}


# Questions that a ghost can answer.
METADATA = frozenset(
    _getters("shape dtype device ndim layout requires_grad is_cpu is_cuda is_meta is_mps is_xpu is_nested is_sparse")
    | _getters("is_quantized itemsize nbytes")
    | _methods("size dim ndimension numel nelement __len__ element_size is_floating_point is_complex get_device")
)
FREEZING = frozenset({Tensor.requires_grad_, Tensor.requires_grad.__set__})  # type: ignore[attr-defined]
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
(GET_GRAD,), (GET_DATA,) = _getters("grad"), _getters("data")
BOOKKEEPING = (
    METADATA
    | FREEZING
    | _getters("grad grad_fn is_leaf retains_grad")
    | _methods("register_hook register_post_accumulate_grad_hook is_inference")
    | torch_private.TENSOR_BOOKKEEPING
    | {Tensor.grad.__set__}  # type: ignore[union-attr]
)
ALIASES, COPIES = _getters("data") | _methods("detach"), _methods("clone")
LOOKALIKES = _methods("empty_like zeros_like ones_like full_like")
DRAWS = _methods("normal_ uniform_ bernoulli_ random_ exponential_ geometric_ log_normal_ cauchy_")
_AUGMENTED = re.compile("__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift)__")


def writes_first_argument(function: Callable[..., Any]) -> bool:
    name = getattr(function, "__name__", "")
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or bool(_AUGMENTED.fullmatch(name)) or name == "__setitem__" or function == SET_DATA
