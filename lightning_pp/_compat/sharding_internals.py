"""These are the private names and patches by which `fully_shard` and DTensor are redirected. Tests watch each."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed._functional_collectives as funcol
from torch import Tensor, nn
from torch.distributed import device_mesh
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, placement_types
from torch.distributed.tensor.parallel import ParallelStyle, loss

from lightning_pp._compat.old_torch import FUNCTIONAL_ALL_GATHER, REDUCE_SCATTER
from lightning_pp._compat.patching import Patch, patched

MESH_OF_MODULE = "_device_mesh"  # behind `LightningModule.device_mesh`
_FIRST_RANK: dict[str, Any] = {"_rank": 0} if "_rank" in inspect.signature(DeviceMesh).parameters else {}
_HOOKS = "_forward_pre_hooks", "_forward_hooks"


@contextlib.contextmanager
def fully_shard_redirected(handler: Callable[..., Any]) -> Iterator[None]:
    """Replace the function inside `fully_shard`'s decorator, so that it does not matter how it was imported."""

    @functools.wraps(stock := fully_shard.__wrapped__)  # type: ignore[attr-defined]
    def replacement(modules: Any, **options: Any) -> Any:
        listed: list[nn.Module] = modules if isinstance(modules, list) else [modules]
        for module in listed:
            for key in (STATE_KEY, REGISTRY_KEY):
                vars(module).pop(key, None)
            handler(module, **options)
        return modules

    decorated: Any = fully_shard
    cell = decorated.__closure__[decorated.__code__.co_freevars.index("func")]
    stock, cell.cell_contents = cell.cell_contents, replacement
    try:
        yield
    finally:
        cell.cell_contents = stock


def styles_redirected(handler: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Call `handler(apply, module, mesh)` where `parallelize_module` would apply a style by `apply(module, mesh)`."""

    def redirected(stock: Callable[..., Any]) -> Callable[..., Any]:
        return lambda style, module, mesh: handler(functools.partial(stock, style), module, mesh)

    kinds: list[type] = [ParallelStyle]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return patched([(kind, "_apply", redirected(vars(kind)["_apply"])) for kind in kinds[1:] if "_apply" in vars(kind)])


def take_hooks_since(first_id: int, module: nn.Module) -> list[list[tuple[Callable[..., Any], bool]]]:
    """Remove the newer forward pre-hooks and hooks. Return both kinds, each with whether it takes keywords."""
    vars(module).pop("_distribute_module_applied", None)
    tables = [(vars(module)[name], vars(module)[f"{name}_with_kwargs"]) for name in _HOOKS]
    return [
        [(hooks.pop(key), keywords.pop(key, False)) for key in list(hooks) if key >= first_id]
        for hooks, keywords in tables
    ]


def local_of(tensor: DTensor) -> Tensor:
    return tensor._local_tensor


def all_reduce(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    return funcol.all_reduce(tensor, "sum", (mesh, 0))


@contextlib.contextmanager
def dtensor_adjusted() -> Iterator[None]:
    """Make collectives return plain tensors. Keep `loss_parallel` on once it is, since backwards run outside it."""
    try:
        with patched([(funcol, "_maybe_wrap_tensor", funcol.wait_tensor), (loss, "_disable_custom_loss_ops", tuple)]):
            yield
    finally:
        with contextlib.suppress(KeyError):  # it was never on
            loss._disable_custom_loss_ops()


def collectives_imagined(shards: int) -> contextlib.AbstractContextManager[None]:
    """Answer DTensor's collectives as if every shard had this one's values. Other collectives are left alone."""

    def reduce(tensor: Tensor, reduceOp: str) -> Tensor:
        return tensor * (shards if reduceOp.lower() == "sum" else 1)

    def gather(tensor: Tensor, gather_dim: int) -> Tensor:
        return torch.cat([tensor] * shards, gather_dim)

    def reduce_scatter(tensor: Tensor, reduceOp: str, scatter_dim: int) -> Tensor:
        return reduce(tensor.chunk(shards, scatter_dim)[0], reduceOp).contiguous()

    def all_to_all(tensor: Tensor, gather_dim: int, shard_dim: int, *mesh: Any) -> Tensor:
        return gather(tensor.chunk(shards, shard_dim)[0], gather_dim)

    def patch(name: str, imagined: Callable[..., Tensor]) -> Patch:
        def call(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            if not isinstance(given.pop("group"), (tuple, DeviceMesh)):
                return stock(*args, **kwargs)
            return imagined(*(value for key, value in given.items() if key != "tag"))

        signature = inspect.signature(stock := getattr(funcol, name))
        return funcol, name, call

    imagined: dict[str, Any] = {
        "all_reduce": reduce,
        FUNCTIONAL_ALL_GATHER: gather,
        REDUCE_SCATTER: reduce_scatter,
    }
    return patched([*map(patch, imagined, imagined.values()), (placement_types, "shard_dim_alltoall", all_to_all)])


def meshes_seen_from(rank: int) -> contextlib.AbstractContextManager[None]:
    """Make meshes use this global rank. They would ask the default group, which in a step has only the replicas."""

    def get_local_rank(mesh: Any, mesh_dim: int | str | None = None) -> int:
        return mesh.get_coordinate()[
            mesh.mesh_dim_names.index(mesh_dim) if isinstance(mesh_dim, str) else mesh_dim or 0
        ]

    return patched([(device_mesh, "get_rank", lambda: rank), (DeviceMesh, "get_local_rank", get_local_rank)])


def mesh_without_ranks(shape: tuple[int, int], names: tuple[str, str]) -> DeviceMesh:
    """Return a mesh as its first rank sees it, in a process that has no process group."""
    layout = torch.arange(shape[0] * shape[1], device="cpu").view(shape)
    with meshes_seen_from(0):
        mesh = DeviceMesh("cpu", layout, mesh_dim_names=names, _init_backend=False, **_FIRST_RANK)
    mesh._dim_group_names = [] if _FIRST_RANK else ["", ""]  # type: ignore[list-item]
    return mesh


def is_inferring_shapes() -> bool:
    """Tell whether operators run on fake tensors, as when DTensor meets one for the first time."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
