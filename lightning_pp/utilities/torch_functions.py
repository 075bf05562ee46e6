"""Classify torch's functions, in the form in which `__torch_function__` receives them."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_pp._compat import torch_internals
from lightning_pp._compat.old_torch import HAS_GRADIENT_TYPES
from lightning_pp.utilities.trees import tensors_in


def _getters(names: str) -> set[Any]:
    return {getattr(Tensor, name).__get__ for name in names.split()}


def _methods(names: str) -> set[Any]:
    return {getattr(owner, name) for name in names.split() for owner in (Tensor, torch) if hasattr(owner, name)}


# These need no values, so they work on a placeholder.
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
    | torch_internals.TENSOR_BOOKKEEPING
    | {Tensor.grad.__set__}  # type: ignore[union-attr]
    | ({Tensor.grad_dtype.__get__, Tensor.grad_dtype.__set__} if HAS_GRADIENT_TYPES else set())  # type: ignore[union-attr]
)
ALIASES, COPIES = _getters("data") | _methods("detach"), _methods("clone")
CASTS = frozenset({Tensor.to, Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16})
MOVES = _methods("to cpu cuda contiguous")
LOOKALIKES = _methods("empty_like zeros_like ones_like full_like")
DRAWS = _methods("normal_ uniform_ bernoulli_ random_ exponential_ geometric_ log_normal_ cauchy_")
HOOKS = frozenset({Tensor.register_hook, Tensor.register_post_accumulate_grad_hook})
DIFFERENTIATION = frozenset({torch.autograd.grad, torch.autograd.backward, Tensor.backward})
NORMS = frozenset({F.batch_norm, F.instance_norm})  # these update their statistics without advancing a version counter
# These bring a tensor's values to Python.
READS = _methods(
    "item tolist numpy equal allclose is_nonzero __bool__ __int__ __float__ __complex__ __index__ __array__ "
    "__contains__ __format__ __repr__ __reduce_ex__ __dlpack__"
)
WHOLE_READS = _methods("tolist numpy __array__")
# These take only the shape, type or device of the argument at that position.
TEMPLATES = dict.fromkeys(
    LOOKALIKES | _methods("rand_like randn_like randint_like new_empty new_zeros new_ones new_full new_tensor"), 0
) | dict.fromkeys(_methods("to type_as expand_as view_as reshape_as"), 1)
INDEXING = _methods(
    "__getitem__ __setitem__ gather index_select take take_along_dim index_add index_add_ index_put index_put_ "
    "index_copy index_copy_ scatter scatter_ scatter_add scatter_add_"
) | {F.embedding, F.scaled_dot_product_attention}  # a mask picks the keys that attention looks at
FINDING = _methods("nonzero argwhere where repeat_interleave")  # given one tensor, these return positions in it
COMPARING = _methods(
    "lt le gt ge eq ne less less_equal greater greater_equal not_equal __lt__ __le__ __gt__ __ge__ __eq__ __ne__ "
    "clamp clamp_ clip clip_ clamp_min clamp_min_ clamp_max clamp_max_ minimum maximum"
)
TABLES = {torch.isin: 1, torch.bucketize: 1, torch.searchsorted: 0}  # these look values up in that tensor argument
REARRANGING = _methods("__getitem__ chunk split tensor_split narrow cat concat concatenate stack repeat tile")
# These move or normalise elements along a dimension, which is the argument at that position or named `dim` or `dims`.
_ALONG = dict.fromkeys(_methods("flip sort argsort cumsum cumprod cummax cummin logcumsumexp softmax log_softmax"), 1)
_ALONG |= {F.softmax: 1, F.log_softmax: 1, F.normalize: 2} | dict.fromkeys(_methods("roll"), 2)
_AUGMENTED = re.compile("__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift)__")


def writes_first_argument(function: Callable[..., Any]) -> bool:
    name = getattr(function, "__name__", "")
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or bool(_AUGMENTED.fullmatch(name)) or name == "__setitem__" or function == SET_DATA


def written_by(function: Callable[..., Any], inputs: list[Tensor], kwargs: Any) -> list[Tensor]:
    """Return the tensors that a call changes in place."""
    written = inputs[:1] if writes_first_argument(function) or kwargs.get("inplace") else []
    if function in NORMS and kwargs.get("training"):
        written += inputs[1:3]
    return written + tensors_in(kwargs.get("out"))


def dims_moved(function: Any, args: Any, kwargs: Any) -> set[int]:
    """Return the dimensions of the first argument along which the call moves or mixes elements."""
    if function not in _ALONG or not args:
        return set()
    given = kwargs.get("dim", kwargs.get("dims", args[_ALONG[function] :][:1]))
    dims = [dim for item in (given if isinstance(given, (tuple, list)) else [given]) for dim in np.ravel(item)]
    if not dims and function in (torch.roll, Tensor.roll):  # it flattens the tensor first
        return set(range(args[0].ndim))
    return {int(dim) % args[0].ndim for dim in dims if isinstance(dim, np.integer) and args[0].ndim}
