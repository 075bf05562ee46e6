"""Make a module compute as torch's sharding would have it, while its parameters stay plain tensors.

For the run, each module with a `Sharding` gets a subclass of its class. Its `forward` runs the parallel styles' hooks,
so that they count as part of the layer, and casts as `fully_shard`'s policy says. During such a call, a parameter that
is read as an attribute comes as a DTensor, or in the policy's type. Both are differentiable views of the plain one.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.overrides import TorchFunctionMode

from lightning_pp._compat import sharding_internals
from lightning_pp._compat.patching import patched
from lightning_pp._compat.torch_internals import in_backward, tree_map_only
from lightning_pp.errors import PipelineError
from lightning_pp.sharding import local_shards
from lightning_pp.sharding.boxes import Split
from lightning_pp.sharding.recording import SHARDINGS, Sharding, shardings_in, splits_of
from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.layers import TENSOR_PARALLEL
from lightning_pp.utilities.trees import named_tensors, tensors_in

_CHANGE_GRADIENTS = ("divide_factor", "all_reduce_hook", "custom_reduce_scatter")  # in names of FSDPModule's methods


@dataclass
class _State:
    is_active: bool = False
    mesh: DeviceMesh | None = None
    splits: dict[int, tuple[str, Split]] = field(default_factory=dict)  # by id, with the tensor's name
    in_parallel: bool = False  # whether a tensor-parallel module's `forward` is running
    in_policy: bool = False  # the same for a module that was given to `fully_shard`
    is_wrapping: bool = False


_state = _State()


def adapt(root: nn.Module) -> None:
    """Give the modules that have a sharding their subclasses. These change nothing outside `active`."""
    for module, sharding in shardings_in(root):
        has_policy, has_style = sharding.policy is not None, sharding.mesh is not None
        if has_policy or has_style or any(sharding.dtypes.values()):
            module.__class__ = _adapted(_stock_class(module), has_style, has_policy, _casts(sharding))


def restore(root: nn.Module) -> None:
    for module in root.modules():
        if isinstance(module, _Adapted):
            module.__class__ = _stock_class(module)


@contextlib.contextmanager
def active(root: nn.Module) -> Iterator[None]:
    """Enter this while the model's tensors are cut into their shards."""
    by_name, tensors = splits_of(root), dict(named_tensors(root))
    splits = {id(tensors[name]): (name, split) for name, split in by_name.items()}
    mesh = next((sharding.mesh for _, sharding in shardings_in(root) if sharding.mesh is not None), None)
    for module in root.modules():  # one that is not in the plan may share a weight with one that is
        if any(id(parameter) in splits for parameter in module.parameters(recurse=False)):
            SHARDINGS.setdefault(module, Sharding()).mesh = mesh
    adapt(root)
    with contextlib.ExitStack() as stack:
        stack.callback(restore, root)
        stack.enter_context(patched([(_state, "is_active", True), (_state, "mesh", mesh), (_state, "splits", splits)]))
        if mesh is not None:
            stack.enter_context(sharding_internals.dtensor_adjusted())
            stack.enter_context(local_shards.tracked(mesh))
        yield


def current_mesh() -> DeviceMesh | None:
    """Return the tensor-parallel mesh, if the running model has one."""
    return _state.mesh


def is_in_parallel_module() -> bool:
    return _state.in_parallel


def alone() -> contextlib.AbstractContextManager[None]:
    """Let one shard run the model by itself, as for planning. It assumes that the others have its values."""
    return (
        contextlib.nullcontext() if _state.mesh is None else sharding_internals.collectives_imagined(_state.mesh.size())
    )


def bare_shards_refused() -> contextlib.AbstractContextManager[Any]:
    """Enter this around a step, to catch a loss that takes a weight's shard for the weight."""
    return _BareShards() if _state.splits else contextlib.nullcontext()


class _BareShards(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        bare = [_state.splits[id(t)][0] for t in tensors_in(*args, kwargs) if id(t) in _state.splits]
        if bare and not _state.is_wrapping and any(tensor.grad_fn is not None for tensor in tensors_in(result)):
            raise PipelineError(
                f"{call_site()} computes with `{bare[0]}` outside its module, and would get only this rank's shard of "
                "it. Call the module, use the optimizer's `weight_decay` for a penalty, or leave it out of the plan."
            )
        return result


class _Adapted:
    def __getattr__(self: Any, name: str) -> Any:
        value = super().__getattr__(name)  # type: ignore[misc]
        if not (_state.is_active and isinstance(value, Tensor)):
            return value
        sharding, (_, split) = SHARDINGS[self], _state.splits.get(id(value), (None, None))
        dtype = sharding.dtypes.get(name) if _state.in_policy or in_backward() else None  # as in a recomputation
        with patched([(_state, "is_wrapping", _state.in_parallel)]):
            value = value.to(dtype) if dtype and value.is_floating_point() else value
            return _distributed(value, split, sharding, name) if _state.in_parallel else value

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return object.__new__, (_stock_class(self),), self.__getstate__()


def _method(name: str) -> Callable[..., None]:
    """Replace one of FSDP's methods. Most tune communication that the strategy arranges by itself."""

    def method(*args: Any, **kwargs: Any) -> None:
        if name.endswith(_CHANGE_GRADIENTS):
            raise PipelineError(f"`{name}` is not supported: the strategy averages the gradients. Scale the loss.")

    return method


def _stock_class(module: nn.Module) -> type:
    return type(module).__bases__[1] if isinstance(module, _Adapted) else type(module)


@functools.cache
def _adapted(kind: Any, has_style: bool, is_fully_sharded: bool, casts: bool) -> type:
    @functools.wraps(kind.forward)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not _state.is_active:
            return kind.forward(module, *args, **kwargs)
        return _call(module, SHARDINGS[module], kind.forward, args, kwargs)

    members: dict[str, Any] = {"__module__": kind.__module__, **({"forward": forward} if has_style or casts else {})}
    members |= {TENSOR_PARALLEL: True} if has_style else {}
    if is_fully_sharded:
        members |= {name: _method(name) for name in vars(FSDPModule) if not name.startswith("_")}
    return type(kind.__name__, (_Adapted, kind, *[FSDPModule] * is_fully_sharded), members)


def _casts(sharding: Sharding) -> bool:
    return sharding.policy is not None and bool(sharding.policy.param_dtype or sharding.policy.output_dtype)


def _call(module: nn.Module, sharding: Sharding, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    policy, flags = sharding.policy, {"in_policy": sharding.policy, "in_parallel": sharding.mesh}
    if policy is not None and policy.cast_forward_inputs:
        args, kwargs = _cast((args, kwargs), policy.param_dtype)
    with patched([(_state, flag, True) for flag, cause in flags.items() if cause is not None]):
        for hook, takes_keywords in sharding.before:
            if takes_keywords:
                args, kwargs = hook(module, args, kwargs) or (args, kwargs)
            elif (changed := hook(module, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        result = forward(module, *args, **kwargs)
        for hook, takes_keywords in sharding.after:
            changed = hook(module, args, *[kwargs] * takes_keywords, result)
            result = result if changed is None else changed
    return result if policy is None else _cast(result, policy.output_dtype)


def _cast(tree: Any, dtype: torch.dtype | None) -> Any:
    return tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, tree) if dtype else tree


def _distributed(local: Tensor, split: Split | None, sharding: Sharding, name: str) -> Tensor:
    """Return a module's tensor as its style has placed it, or whole if it has no style."""
    if split is None and name not in sharding.placements:
        return local
    wanted, shape = sharding.placements.get(name) or (None, split.shape if split else ())
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    stored: Any = Shard(split.dim) if split else wanted if sharding.mesh and sharding.mesh.size() == 1 else Replicate()
    tensor = DTensor.from_local(local, sharding.mesh, [stored], shape=torch.Size(shape), stride=strides)
    if wanted is None:
        return tensor.full_tensor(grad_placements=[Replicate()])
    return tensor if wanted == stored else tensor.redistribute(placements=[wanted])
