"""These are the private names of torch's that the package relies on. A test fails when one of them changes."""

import contextlib
import functools
import operator
import re
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._dynamo import eval_frame
from torch._functorch import apis
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd.function import BackwardCFunction, Function, FunctionMeta, _SingleLevelFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from lightning_pp._compat.batchnorm_internals import in_backward
from lightning_pp._compat.old_torch import COUNTS_OWN_REFERENCES, INPUT_SAVER
from lightning_pp._compat.patching import patched

__all__ = ["FakeTensor", "FakeTensorMode", "TorchDispatchMode", "in_backward", "tree_map_only"]

make_wrapper_subclass, make_subclass = Tensor._make_wrapper_subclass, Tensor._make_subclass
no_subclass_overrides = torch._C.DisableTorchFunctionSubclass
no_overrides = torch._C.DisableTorchFunction
TENSOR_BOOKKEEPING = frozenset(
    {Tensor._version.__get__, Tensor._base.__get__, torch._has_compatible_shallow_copy_type}  # type: ignore[attr-defined, union-attr]
)
# What nn.Module keeps in its own __dict__. The rest is the user's.
MODULE_INTERNALS = frozenset(vars(nn.Module()))
NEVER_SET = MODULE_INTERNALS - {"training"}  # by the user
BUFFERS, PARAMETERS, SUBMODULES = "_buffers", "_parameters", "_modules"
FANS = torch.nn.init, "_calculate_fan_in_and_fan_out"  # which `reset_parameters` calls too
NORM_FOR_CLIPPING = torch.nn.utils.clip_grad, "_get_total_norm"  # where `clip_grad_norm_` looks it up
CPU_ATTENTION, PRECISION_CAST = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, torch.ops.aten._to_copy
ATTENTIONS = (
    CPU_ATTENTION,
    *(getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention") for kind in ("flash", "efficient", "cudnn")),
)
READ_NUMBER = torch.ops.aten._local_scalar_dense.default
UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
TWISTER_WORDS = slice(24, 24 + 8 * 624)  # the bytes of a CPU generator's state that hold its words, 64 bits each
NEEDS_VALUES = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
_NODES: Any = torch._C._functions
ACCUMULATION, TRANSPOSITION, CAST = _NODES.AccumulateGrad, _NODES.TBackward0, _NODES.ToCopyBackward0
PRODUCTS = {
    _NODES.AddmmBackward0: ("_raw_saved_mat1", "_saved_mat1"),
    _NODES.MmBackward0: ("_raw_saved_self", "_saved_self"),
}
CONVOLUTION = _NODES.ConvolutionBackward0  # of every kind; its edges lead to the input, the weight and the bias
_CONVOLUTION_SETTINGS = operator.attrgetter(
    *("_saved_bias_sym_sizes_opt", "_saved_stride", "_saved_padding", "_saved_dilation"),
    *("_saved_transposed", "_saved_output_padding", "_saved_groups"),
)
lazy_clone, is_copied_on_write = torch._lazy_clone, torch._C._is_cow_tensor  # type: ignore[attr-defined]
memory_of = torch._C._data_address  # type: ignore[attr-defined]  # unlike `data_ptr`, it does not end copy-on-write
nodes_made = torch._C._autograd._get_sequence_nr  # by autograd, on this thread
current_backward = torch._C._current_graph_task_id
# Among the methods of a group. A monitored barrier has a timeout of its own to keep.
_COLLECTIVE = re.compile("^(?!__|monitored).*(reduce|gather|scatter|broadcast|barrier|all_?to_?all)")
_APPLY_OWNER = _SingleLevelFunction if isinstance(vars(Function)["apply"], classmethod) else Function
_CHECKPOINT = "_checkpoint_without_reentrant_generator"
_CHECKPOINT += "_impl" * hasattr(torch.utils.checkpoint, f"{_CHECKPOINT}_impl")  # newer releases call this one
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_BATCH_NORMS = {getattr(torch.ops.aten, f"{maker}_batch_norm").default for maker in ("native", "cudnn", "miopen")}
_handlers: list[Callable[..., Any]] = []
_wrappers: list[Callable[..., Any]] = []
_EAGER = eval_frame.DynamoStance("force_eager")


class EagerDispatchMode(TorchDispatchMode):
    """Use this mode while the compiler is off. It spares each operator the wrapper that keeps the compiler out."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def unobserved() -> AbstractContextManager[Any]:
    """Switch all dispatch modes off."""
    return _disable_current_modes() if is_observed() else contextlib.nullcontext()


def is_observed() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def beneath_python(op: Any) -> Callable[..., Any]:
    return op._op


def version_of(tensor: Tensor) -> int:
    """Return a counter that in-place writes advance."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    if version_of(tensor) != version:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def storage_of(tensor: Tensor) -> int:
    """Return a number that tensors share if they share memory. It is valid while one of them lives."""
    try:
        with no_subclass_overrides():
            return tensor.untyped_storage()._cdata
    except RuntimeError:  # sparse and vmapped tensors have no storage
        return id(tensor)


def storage_at(address: int, device: torch.device, size: int) -> torch.UntypedStorage:
    """Return a storage over memory that it does not own."""
    return torch._C._construct_storage_from_data_pointer(address, device, size)  # type: ignore[return-value]


def address_of(tensor: Tensor) -> int:
    """Return `tensor.data_ptr()`, even while lockstep has replaced that method."""
    return torch._C.TensorBase.data_ptr(tensor)


def has_own_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_sole_user_of_storage(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) <= 2  # the tensor, and that object


def is_held_by_torch(tensor: Tensor) -> bool:
    """Tell whether a graph or a view holds it."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def references_by_torch(tensor: Tensor) -> int:
    """Return how many of the references to the Python object are torch's. Call this before counting them."""
    if COUNTS_OWN_REFERENCES:
        return is_held_by_torch(tensor)
    # torch has owned the object if Python had let go of it, and now gives it back.
    tensor._fix_weakref()  # type: ignore[attr-defined]
    return 0


def saves_through_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def any_gradient_hooks(modules: list[nn.Module], parameters: list[nn.Parameter]) -> bool:
    places = (modules, "_backward_hooks"), (modules, "_backward_pre_hooks")
    with no_overrides():
        return any(
            any(map(operator.attrgetter(name), parts))
            for parts, name in (*places, (parameters, "_backward_hooks"), (parameters, "_post_accumulate_grad_hooks"))
        )


def remove_hooks_since(first_id: int, root: nn.Module) -> list[str]:
    """Remove the hooks put on parameters since `RemovableHandle.next_id` was `first_id`. Return their names."""
    names = []
    with no_overrides():
        for name, parameter in root.named_parameters() if RemovableHandle.next_id != first_id else ():
            for hooks in filter(None, (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)):
                names += [name for key in list(hooks) if key >= first_id and hooks.pop(key)]
    return names


def has_gradient_hooks(part: Tensor | nn.Module) -> bool:
    return bool(part._backward_hooks or (isinstance(part, nn.Module) and part._backward_pre_hooks))


def replace_data(tensor: Tensor, data: Tensor) -> None:
    """Do what setting `.data` does, also to or from the meta device."""
    twin = data.requires_grad_(tensor.requires_grad)
    torch._C._swap_tensor_impl(tensor, twin)  # type: ignore[attr-defined]


def has_late_hooks(parameter: Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def takes_gradient_as_it_comes(leaf: Tensor) -> bool:
    """Tell whether it is an ordinary weight, with no hook that must see its whole gradient at once."""
    return type(leaf) is nn.Parameter and not leaf._backward_hooks and leaf.layout is torch.strided


def plain_left_factor(product: Any) -> Tensor | None:
    """Return what a product's node has saved, unless it is special, or is to be recomputed or fetched back."""
    raw, saved = PRODUCTS[type(product)]
    if getattr(product, raw).unpack_hook is not None or getattr(product, "_saved_alpha", 1) != 1:
        return None
    x = getattr(product, saved)
    return x if _is_plain(x) else None


def plain_convolution(node: Any) -> tuple[Any, ...] | None:
    """Like `plain_left_factor`, but return what `convolution_backward` takes between the gradient and the mask."""
    if node._raw_saved_input.unpack_hook is not None or node._raw_saved_weight.unpack_hook is not None:
        return None
    x = node._saved_input
    return (x, node._saved_weight, *_CONVOLUTION_SETTINGS(node)) if _is_plain(x) else None


def _is_plain(x: Tensor) -> bool:
    return type(x) is Tensor and x.layout is torch.strided and x.is_floating_point()


def has_hooks_on_results(node: Any) -> bool:
    """Tell whether a hook sees the gradients that the node computes, as that of `register_backward_hook` does."""
    with node.register_hook(print) as handle:  # only a handle leads to the node's hooks
        return len(handle.hooks_dict_ref()) > 1


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that an aten operator declares that it writes to."""
    declared = op._schema.arguments if hasattr(op, "_schema") and op._schema.is_mutable else ()
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(declared)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def statistics_written(op: Any, args: tuple[Any, ...]) -> list[Tensor]:
    """Batch norm's operators change their running statistics without declaring it."""
    return [tensor for tensor in args[3:5] if tensor is not None] if op in _BATCH_NORMS and args[5] else []


def is_mutable(op: Any) -> bool:
    return op._schema.is_mutable


def has_results(op: Any) -> bool:
    return bool(op._schema.returns)


def is_composite(op: Any) -> bool:
    """Tell whether it is made of other operators."""
    return torch._C._dispatch_has_kernel(op.name()) and (
        torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)
    )


def decomposed(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def has_no_dropout(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Tell whether it is an attention operator, which counts as random, with a rate of 0."""
    position = _position_of_dropout(op)
    return position is not None and not (args[position] if position < len(args) else kwargs.get("dropout_p"))


@functools.cache
def _position_of_dropout(op: Any) -> int | None:
    return next((at for at, argument in enumerate(op._schema.arguments) if argument.name == "dropout_p"), None)


def without_dropout(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """Return the arguments that switch an operator's own dropout off, as in attention, if it has any."""
    names = [argument.name for argument in op._schema.arguments]
    rates = {"p"} if op is torch.ops.aten.native_dropout.default else {"dropout_p", "dropout"}
    if not rates.intersection(names):
        return None
    positional = [0.0 if name in rates else value for name, value in zip(names, args, strict=False)]
    return positional, {name: 0.0 if name in rates else value for name, value in kwargs.items()}


def entry_point(module: nn.Module) -> str:
    """Name the method at which to intercept the module: before the compiler, and before its backward hooks."""
    if module._compiled_call_impl is not None:
        return "_compiled_call_impl"
    return "_call_impl" if module._backward_hooks or module._backward_pre_hooks else "forward"


def awaits_first_call(module: nn.Module) -> bool:
    """Tell whether it is a lazy layer that has not run."""
    return "_initialize_hook" in vars(module)


def infer_parameters(layer: Any, args: Any, kwargs: Any) -> None:
    """Do what a lazy layer does before its first call."""
    layer._infer_parameters(layer, args, kwargs)


def forward_hooks(module: nn.Module) -> tuple[dict[Any, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks


def inner_forward_hooks(module: nn.Module) -> list[dict[Any, Any]]:
    """Return the dicts of the hooks that would run within the module's `forward`."""
    own = [hooks for inner in module.modules() if inner is not module for hooks in forward_hooks(inner)]
    return [*own, nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]


def is_compiled(module: nn.Module) -> bool:
    in_place = module._compiled_call_impl is not None
    return in_place or isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules


class CompilerSwitch:
    """Compiled functions run eagerly in the glue, where each op must be seen, and as the user wishes in layers."""

    @contextlib.contextmanager
    def off(self) -> Iterator[None]:
        self._usual = eval_frame._set_stance(_EAGER)
        try:
            yield
        finally:
            eval_frame._set_stance(self._usual)

    def call_with(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = eval_frame._set_stance(self._usual)
        try:
            return function(*args, **kwargs)
        finally:
            eval_frame._set_stance(before)


def call_without(mode: TorchFunctionMode, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call with `mode` off the stack, unless the user has stacked another mode on it."""
    depth = torch._C._len_torch_function_stack()
    if not depth or torch._C._get_function_stack_at(depth - 1) is not mode:
        return function(*args, **kwargs)
    torch._C._pop_torch_function_stack()
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._push_on_torch_function_stack(mode)


def is_innermost(mode: TorchDispatchMode) -> bool:
    return _get_current_dispatch_mode() is mode


def without_dispatch_mode(mode: TorchDispatchMode) -> AbstractContextManager[Any]:
    """Take `mode` off the stack, unless the user has stacked another mode on it. Those beneath it stay."""
    return _pop_mode_temporarily() if is_innermost(mode) else contextlib.nullcontext()


def raw_apply(function: Any) -> Callable[..., Any]:
    """Return an autograd Function's `apply`, beneath `intercept_functions`."""
    return super(_SingleLevelFunction, function).apply  # type: ignore[misc]


def function_of(node: Any) -> type:
    """Return the autograd Function that has made the node."""
    return node._forward_cls


def function_behind(value: Any) -> Any:
    """Return the autograd Function, if `value` is its `apply` in C."""
    is_apply = type(value) is types.BuiltinMethodType and value.__name__ == "apply"
    return value.__self__ if is_apply and isinstance(value.__self__, FunctionMeta) else None


def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An alias that is taken during an interception may outlive it."""
    apply = functools.partial(_wrappers[-1], function, raw_apply(function)) if _wrappers else raw_apply(function)
    if function is INPUT_SAVER:
        return raw_apply(function)(*args, **kwargs)
    return _handlers[-1](function.__name__, apply, args, kwargs) if _handlers else apply(*args, **kwargs)


@contextlib.contextmanager
def functions_wrapped(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Make each call of an autograd Function as `wrapper(function, apply, *args)`, beneath `intercept_functions`."""
    _wrappers.append(wrapper)
    try:
        with patched([(_APPLY_OWNER, "apply", classmethod(_apply))]):
            yield
    finally:
        _wrappers.pop()


@contextlib.contextmanager
def intercept_functions(
    handler: Callable[[str, Callable[..., Any], Any, Any], Any], on_node: Callable[[str], None]
) -> Iterator[None]:
    """Send each `autograd.Function.apply`, TorchScript function and `vmap` to `handler(name, call, args, kwargs)`.

    Where `Function.apply` is Python, it ends in `super().apply`, so catching that catches its aliases too. Where it is
    C, they cannot be caught. `on_node(name)` hears of every call, caught or not.
    """

    def begin_node(node: Any) -> None:
        if (function := function_of(node)) is not INPUT_SAVER:
            on_node(function.__name__)

    def scripted(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(function.name, functools.partial(run_scripted, function), args, kwargs)

    def mapped(*args: Any, **kwargs: Any) -> Any:
        return handler("vmap", vmap, args, kwargs)

    run_scripted, vmap = vars(torch.jit.ScriptFunction)["__call__"], apis.vmap_impl
    _handlers.append(handler)
    patches = [(_APPLY_OWNER, "apply", classmethod(_apply)), (BackwardCFunction, "__init__", begin_node)]
    try:
        with patched([*patches, (torch.jit.ScriptFunction, "__call__", scripted), (apis, "vmap_impl", mapped)]):
            yield
    finally:
        _handlers.pop()


@contextlib.contextmanager
def intercept_checkpoints(around: Callable[[Any], AbstractContextManager[bool]]) -> Iterator[None]:
    """Enter `around(args)` for each non-reentrant checkpoint. It yields whether to prepare the recomputation."""
    original = getattr(torch.utils.checkpoint, _CHECKPOINT)

    @functools.wraps(original)
    def generator(*args: Any, **kwargs: Any) -> Iterator[None]:
        with around((args, kwargs)) as prepare:
            yield from original(*args, **kwargs) if prepare else [None]

    with patched([(torch.utils.checkpoint, _CHECKPOINT, generator)]):
        yield


@contextlib.contextmanager
def default_group_set_to(group: Any) -> Iterator[None]:
    """`torch.distributed` then counts ranks within the group, and its collectives go there."""
    c10d = torch.distributed.distributed_c10d
    world, translate = c10d._world, c10d.get_group_rank

    def get_group_rank(other: Any, global_rank: int) -> int:
        # `get_rank(other)` would take this process's rank in the default group for its global rank.
        return other.rank() if sys._getframe(1).f_code.co_name == "get_rank" else translate(other, global_rank)

    before, world.default_pg, c10d.get_group_rank = world.default_pg, group, get_group_rank  # type: ignore[assignment]
    try:
        yield
    finally:
        world.default_pg, c10d.get_group_rank = before, translate


def intercept_collectives(before: Callable[[Any, str], None]) -> AbstractContextManager[None]:
    """Call `before(group, name)` ahead of each collective of `torch.distributed`, however its function was imported."""

    def announced(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: Any, /, *args: Any, **kwargs: Any) -> Any:
            before(group, name)
            return method(group, *args, **kwargs)

        return call

    kinds = {torch.distributed.ProcessGroup, type(torch.distributed.group.WORLD)}  # a backend may be a Python subclass
    methods = [(kind, name) for kind in kinds for name, method in vars(kind).items() if callable(method)]
    return patched([(k, name, announced(name, getattr(k, name))) for k, name in methods if _COLLECTIVE.search(name)])


def broadcast_coalesced(group: Any, tensors: list[Tensor]) -> None:
    """Broadcast from the group's first rank, with small tensors packed together. The packing copies them."""
    if tensors:
        torch.distributed._broadcast_coalesced(group, tensors, 2**17, 0)


def forget_gradient_type(parameter: Any) -> None:
    """Drop the gradient, and let its type follow the parameter's again. Only new autograd metadata does that."""
    with no_overrides():
        parameter.grad, parameter.grad_dtype = None, parameter.dtype
        if not (parameter._backward_hooks or parameter._post_accumulate_grad_hooks):  # they would be lost
            replace_data(parameter, parameter.data)
