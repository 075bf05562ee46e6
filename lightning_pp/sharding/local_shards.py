"""Keep the code between a column-wise and a row-wise layer right, although it sees only this rank's features.

Torch hands that code a plain tensor, and several things then go wrong without an error. So such a tensor is marked as a
`LocalShard`, as is everything that is computed from it, until it enters a DTensor again:

- A whole tensor that meets it, such as the weight of a norm over each head, would get only this shard's part of its
  gradient. That gradient is summed over the shards.
- Dropout would draw the same mask on every shard. Each gets a random stream of its own.
- Slicing or reducing along the divided dimension, as after a fused projection, cannot be right, and is refused.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from lightning_pp._compat import sharding_internals
from lightning_pp._compat.patching import patched
from lightning_pp._compat.torch_internals import (
    functions_wrapped,
    in_backward,
    no_overrides,
    no_subclass_overrides,
    raw_apply,
    storage_of,
    tree_map_only,
    unobserved,
)
from lightning_pp.errors import PipelineError
from lightning_pp.utilities import torch_functions
from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.fingerprints import digest_of
from lightning_pp.utilities.memory import host_bytes
from lightning_pp.utilities.rng_state import RngState, derive_seed
from lightning_pp.utilities.trees import tensors_in

_REDUCTIONS = "sum mean var std var_mean prod amax amin max min argmax argmin logsumexp softmax log_softmax cumsum sort"
# The position of the argument that names the dimensions along which a function mixes elements, and its default.
_MIXING: dict[str, tuple[int, Any]] = {
    **dict.fromkeys(_REDUCTIONS.split(), (1, None)),
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), (2, None)),
    **{"normalize": (2, 1), "topk": (2, -1), "glu": (1, -1), "roll": (2, None), "flip": (1, None)},
}
_GATHER = "Gather the values first, as `ColwiseParallel(output_layouts=Replicate())` does, or leave that layer whole."
_OVER_LAST_DIMS = ("layer_norm", "rms_norm")
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
_EXPORTS = ("__reduce_ex__", "numpy", "__array__")
_UNMARKED = ("backward", "grad", "as_subclass", "__set__")


class LocalShard(Tensor):
    mesh: ClassVar[Any] = None
    divided: int | None = None  # the dimension along which the shards differ, as far as it could be followed

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if any(kind is not LocalShard and kind is not Tensor for kind in types):
            return NotImplemented
        if name.startswith("_foreach_") and len(args[0]) > 1:  # its lists may mix shards and whole tensors
            rows = ([a[at : at + 1] if isinstance(a, (list, tuple)) else a for a in args] for at in range(len(args[0])))
            return [result for row in rows for result in function(*row, **kwargs) or ()]
        with no_subclass_overrides():
            template = torch_functions.TEMPLATES.get(function)
            is_whole = template == 0 or (template == 1 and not isinstance(args[0], LocalShard))
            is_whole = is_whole and not name.startswith("rand")
            is_whole |= (
                in_backward() and not torch.is_grad_enabled()
            )  # unlike a recomputation, a backward is left alone
            if cls.mesh is None or is_whole or function in torch_functions.BOOKKEEPING or name in _UNMARKED:
                return function(*args, **kwargs)
            return _computed(function, name, args, kwargs)


def mark(tensor: Tensor, divided: int | None) -> Tensor:
    if type(tensor) is Tensor or type(tensor) is LocalShard:
        tensor.__class__, vars(tensor)["divided"] = LocalShard, divided
    return tensor


def unmarked(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if isinstance(tensor, LocalShard) else tensor


@contextlib.contextmanager
def tracked(mesh: DeviceMesh) -> Iterator[None]:
    """Mark what leaves a sharded DTensor, and unmark what enters one."""
    stock_to, stock_from = DTensor.to_local, DTensor.from_local

    def to_local(tensor: DTensor, **options: Any) -> Tensor:
        local, (placement,) = stock_to(tensor, **options), tensor.placements
        if placement.is_replicate() or sys._getframe(1).f_code.co_name == "backward":  # which passes on a gradient
            return local
        divided = placement.dim % tensor.ndim if isinstance(placement, Shard) else None
        if divided is not None and tensor.shape[divided] % mesh.size():
            _refuse(f"divides {tensor.shape[divided]} features or positions among {mesh.size()} shards", _GATHER)
        with no_overrides():
            return mark(local if local.grad_fn else local.view_as(local), divided)  # or it is the DTensor's own

    def from_local(local_tensor: Tensor, device_mesh: Any = None, placements: Any = None, **options: Any) -> DTensor:
        if isinstance(local_tensor, LocalShard) and all(each == Replicate() for each in placements or ()):
            _refuse("takes one shard's values for the whole", "Follow each `ColwiseParallel` with a `RowwiseParallel`.")
        return stock_from(unmarked(local_tensor), device_mesh, placements, **options)

    patches = [(DTensor, "to_local", to_local), (DTensor, "from_local", staticmethod(from_local))]
    with contextlib.ExitStack() as stack:
        if mesh.size() > 1:
            stack.enter_context(patched([*patches, (LocalShard, "mesh", mesh)]))
            stack.enter_context(functions_wrapped(_apply_function))
        yield


def _apply_function(function: type, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Treat an autograd Function as one operator, unless it runs other code that we follow, as a checkpoint does."""
    shards = [tensor for tensor in tensors_in(*args) if isinstance(tensor, LocalShard)]
    if not shards or function.__module__.startswith(("torch.", "lightning_pp.")) or any(map(callable, args)):
        return apply(*args, **kwargs)
    is_recorded = torch.is_grad_enabled()
    result = apply(*(tree_map_only(Tensor, _with_summed_gradient, args) if is_recorded else args), **kwargs)
    for tensor in (tensor for tensor in tensors_in(result) if not isinstance(tensor, LocalShard)):
        mark(tensor, next((shard.divided for shard in shards if shard.shape == tensor.shape), None))
    return result


def _computed(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    shards = [tensor for tensor in tensors_in(*args, kwargs) if isinstance(tensor, LocalShard)]
    first = shards[0]
    if name in _EXPORTS:
        refuse_saving()
    if any(collective in name for collective in _COLLECTIVES):
        _refuse("passes a shard's values to a collective", "Let a parallel style or `DTensor.redistribute` do it.")
    is_divided = first.divided is not None and args and first is args[0] and first.shape[first.divided] > 1
    if is_divided and first.divided in _mixed_dims(name, args, kwargs):
        _refuse(f"calls `{name}` along the dimension that the shards divide", _GATHER)
    kept = args[:1] if torch_functions.writes_first_argument(function) else ()
    if torch.is_grad_enabled() and function not in torch_functions.TEMPLATES:
        others, kwargs = tree_map_only(Tensor, _with_summed_gradient, (args[len(kept) :], kwargs))
        args = (*kept, *others)
    with _own_stream(first.device) if _is_random(name, args, kwargs) else contextlib.nullcontext():
        result = function(*args, **kwargs)
    for tensor in tensors_in(result, kept):
        if not tensor.ndim and tensor.is_floating_point() and first.ndim:
            _refuse("reduces one shard's values to a number", f"{_GATHER} For gradients, use `gradient_norm`.")
        if not isinstance(tensor, LocalShard):
            mark(tensor, _divided_in(tensor, shards))
    return result


def _mixed_dims(name: str, args: Any, kwargs: Any) -> set[int]:
    rank = args[0].ndim
    if name in _OVER_LAST_DIMS:
        return set(range(rank - len(args[1] if len(args) > 1 else kwargs["normalized_shape"]), rank))
    position, default = _MIXING.get(name, (len(args), None))
    dims = args[position] if position < len(args) else kwargs.get("dim", kwargs.get("dims", default))
    listed = dims if isinstance(dims, (tuple, list)) else [dims]
    return {dim % rank for dim in listed if type(dim) is int and name in _MIXING}


def _divided_in(result: Tensor, shards: list[LocalShard]) -> int | None:
    """Follow the divided dimension through a view by its strides, and through an element-wise function by its shape."""
    source = shards[0]
    if source.divided is None or storage_of(result) != storage_of(source):
        return next((shard.divided for shard in shards if shard.shape == result.shape), None)
    size, stride = source.shape[source.divided], source.stride(source.divided) * source.element_size()
    dims = [(count, step * result.element_size()) for count, step in zip(result.shape, result.stride(), strict=True)]
    if result.nbytes < source.nbytes and size > 1 and (size, stride) not in dims:
        _refuse(
            "slices the dimension that the shards divide, as after a fused projection, so each would get other parts",
            f"Use a layer for each part. Or {_GATHER[0].lower()}{_GATHER[1:]}",
        )
    if result.ndim <= source.ndim and (size, stride) in dims:
        return dims.index((size, stride))
    # It has been unflattened, as into heads, and the outermost factor is the divided one.
    spanning = [dim for dim, (count, step) in enumerate(dims) if count * step == size * stride]
    return max(reversed(spanning), key=lambda dim: dims[dim][1], default=None)


def _with_summed_gradient(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, LocalShard) or not tensor.requires_grad else raw_apply(_SumGradient)(tensor)


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return sharding_internals.all_reduce(unmarked(gradient).contiguous(), LocalShard.mesh)


def _is_random(name: str, args: Any, kwargs: Any) -> bool:
    if name == "scaled_dot_product_attention":
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    if "dropout" in name:
        return bool(kwargs.get("training", True) and kwargs.get("p", True))
    return name.startswith(("rand", "bernoulli", "normal_", "uniform_", "rrelu"))


@contextlib.contextmanager
def _own_stream(device: torch.device) -> Iterator[None]:
    """Seed this shard from the state that all shards have in common, and then move that state on."""
    rng = RngState(device)
    with unobserved(), no_overrides():
        seed = derive_seed(digest_of(map(host_bytes, rng.position())), LocalShard.mesh.get_coordinate()[0])
    with rng.forked(seed):
        yield
    with unobserved(), no_overrides():
        torch.rand((), device=device)


def refuse_saving() -> NoReturn:
    remedy = "Use `trainer.save_checkpoint`, or `trainer.strategy.save_pretrained`."
    _refuse("would copy out one shard's values as a whole tensor", remedy)


def _refuse(what: str, remedy: str) -> NoReturn:
    raise PipelineError(f"Under tensor parallelism, {call_site()} {what}. {remedy}")
